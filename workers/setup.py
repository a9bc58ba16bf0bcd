"""`--setup`: a line that bash sources once, whose exports reach every task."""

import os
import shutil
import subprocess

from farm.protocol import Recipe

from .cache import Cache
from .context import WorkerContext
from .sandbox import DirectoryPool, Sandbox


def set_up(context: WorkerContext, cache: Cache) -> None:
    """Bring the setup's inputs, source its line, and check --worker-python.

    Raises OSError with what the user should be told. It is slow, so run it in a thread.
    """
    site, base = context.site, f"{context.scratch}/setup"
    directories = DirectoryPool(base, may_have_orphans=lambda: True)
    sandbox = Sandbox(directories, cache, Recipe(site.setup_files))
    sandbox.build()
    for url in site.setup_urls:
        _download(url, sandbox.root)
    brought = site.setup_files or site.setup_urls
    cwd = site.directory if context.sees_submit_directory and not brought else sandbox.root
    if site.setup:
        with open(f"{base}.sh", "wb") as script, open(f"{base}.log", "w+b") as log:
            script.write(site.setup.encode(errors="surrogateescape") + b"\n")
            script.flush()
            # The worker reaps every child, so success shows in the file and not in a status.
            line = 'source "$0.sh" && /usr/bin/env -0 >"$0.new" && /bin/mv "$0.new" "$0.env"'
            subprocess.run(
                ["bash", "-c", line, base],
                cwd=cwd,
                env=context.env,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
            )
            if not os.path.exists(f"{base}.env"):
                log.seek(max(0, log.seek(0, os.SEEK_END) - 2000))
                said = log.read().decode(errors="replace").replace(f"{base}.sh: ", "")
                raise OSError(f"--setup failed:\n{said}")
        with open(f"{base}.env", "rb") as file:
            pairs = (pair.partition(b"=") for pair in file.read().split(b"\0") if pair)
            context.env = {name: value for name, _, value in pairs}
    if name := site.worker_python:
        path = os.fsdecode(context.env.get(b"PATH", b""))
        found = shutil.which(os.path.join(cwd, name) if "/" in name else name, path=path)
        if not found:
            raise OSError(f"--worker-python: {name} is not on this node")
        probe = subprocess.run(
            [found, "-c", "print(1 + 1)"], env=context.env, capture_output=True, errors="replace"
        )
        if probe.stdout.split()[-1:] != ["2"]:
            raise OSError(f"--worker-python {name} does not work:\n{probe.stderr[-2000:]}")
        context.site = site._replace(worker_python=found)


def _download(url: str, folder: str) -> None:
    from urllib.parse import unquote, urlsplit
    from urllib.request import urlopen

    name = os.path.basename(unquote(urlsplit(url).path))
    delivered = os.path.join(os.environ.get("_CONDOR_SCRATCH_DIR", folder), name)
    if os.path.exists(delivered):
        shutil.move(delivered, f"{folder}/{name}")  # by one of HTCondor's own plug-ins
        return
    try:
        with urlopen(url, timeout=120) as source, open(f"{folder}/{name}", "wb") as file:
            shutil.copyfileobj(source, file)
    except Exception as error:
        raise OSError(f"--setup-input {url}: {error}") from error
