"""The package as users get it, away from the checkout."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from harness import ROOT, lines


def run(*argv, **options):
    done = subprocess.run(argv, capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_an_installed_copy_runs_a_task_file(farm, tmp_path, source):
    copy, env, pip = tmp_path / "copy", tmp_path / "env", [sys.executable, "-m", "pip"]
    shutil.copytree(ROOT, copy, ignore=shutil.ignore_patterns(".*", "build", "*.egg-info"))
    if source == "wheel":
        run(*pip, "wheel", "--no-deps", "--wheel-dir", tmp_path, copy)
        (package,) = tmp_path.glob("bundlefarm-*.whl")
    else:
        git = ["git", "-C", copy, "-c", "user.name=test", "-c", "user.email=test@localhost"]
        for words in ["init"], ["add", "."], ["commit", "--no-gpg-sign", "-m", "test"]:
            run(*git, *words)
        package = f"git+{copy.as_uri()}"
    run(sys.executable, "-m", "venv", "--without-pip", env)
    run(*pip, "--python", env / "bin/python", "install", "--no-compile", package)
    shutil.rmtree(copy)

    Path("workers.py").write_text("def answer(): return 42")
    farm.write({"cmd": "echo hello > out", "sandbox": True}, {"call": "workers:answer"})
    run(env / "bin/farm", "run", "tasks.jsonl")
    assert lines("out") == ["hello"] and '"value":42' in run(env / "bin/farm", "results")
    run(env / "bin/farm", "report", "-o", "report.html")
    (installed,) = env.glob("lib/*/site-packages/farm")
    assert (installed / "py.typed").exists() and (installed / "pilots/pilot.sh").exists()
