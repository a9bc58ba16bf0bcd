import shutil
import subprocess

import pytest
from harness import Farm

POOL_PROBES = {"htcondor": ["condor_status", "-schedd"], "slurm": ["sinfo"]}


def pytest_addoption(parser):
    parser.addoption("--require-pools", action="store_true", help="fail where a pool is missing")


def pool_is_up(name):
    probe = POOL_PROBES[name]
    return shutil.which(probe[0]) and not subprocess.run(probe, capture_output=True).returncode


def pytest_collection_modifyitems(config, items):
    for name in POOL_PROBES:
        needing = [item for item in items if item.get_closest_marker(name)]
        if needing and not pool_is_up(name):
            if config.getoption("--require-pools"):
                raise pytest.UsageError(f"no {name} pool answers")
            for item in needing:
                item.add_marker(pytest.mark.skip(f"no {name} pool answers on this machine"))


@pytest.fixture
def farm(tmp_path, monkeypatch):
    """The command, in a submit directory of its own. What it leaves behind fails the test."""
    directory, scratch = tmp_path / "submit", tmp_path / "scratch"
    directory.mkdir()
    scratch.mkdir()
    monkeypatch.chdir(directory)
    monkeypatch.setenv("TMPDIR", str(scratch))
    monkeypatch.setattr("tempfile.tempdir", None)
    monkeypatch.delenv("PYTHONDONTWRITEBYTECODE", raising=False)
    farm = Farm(directory, scratch)
    yield farm
    farm.finish()


@pytest.fixture
def run(tmp_path, monkeypatch):
    """A run in this process, whose submit directory is the current one."""
    from in_process import Run

    monkeypatch.chdir(tmp_path)
    run = Run(tmp_path)
    yield run
    run.db.close()
