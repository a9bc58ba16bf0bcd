"""`farm run --dry-run`: checks the tasks as a run would, and prints them."""

import os
import shutil
import sys
import tempfile
import threading
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing
from typing import IO

from ..api.progress import say
from ..core.records import divide_up
from ..files.contents import Contents
from ..loading.batch import Batch
from ..loading.checks import encode, with_defaults
from ..loading.loader import Loader
from ..pilots.backend import Backend, PilotRequest
from ..service.groups import pass_on_options
from ..store.database import open_scratch
from ..store.store import Store
from ..task import Line, Task
from .execute import say_idle_limits


def dry_run(lines: Iterable[Line], defaults: Task | None, backends: Sequence[Backend]) -> int:
    with closing(open_scratch()) as db, tempfile.TemporaryFile() as spool:
        store, stopped = Store(db), threading.Event()
        loader = Loader(store, Contents(store.files, "", stopped), os.getcwd(), stopped)
        batch = loader.load(_spooled(lines, defaults, spool))
        pass_on_options(batch, backends, say)
        stages = {stage.name for stage, growth in batch.stages.items() if growth.to_run}
        say_idle_limits([name for name in batch.limits if name not in stages])
        spool.seek(0)
        shutil.copyfileobj(spool, sys.stdout.buffer)
    for backend in backends:
        for line in _submission(backend, batch).splitlines():
            sys.stdout.buffer.write(os.fsencode(f"# {line}\n"))
    return 0


def _spooled(lines: Iterable[Line], defaults: Task | None, spool: IO[bytes]) -> Iterator[Line]:
    for line in lines:
        item = line.item
        if defaults and isinstance(item, Task):
            item = with_defaults(item, defaults)
        yield line._replace(item=item)
        spool.write(encode(item) + b"\n")


def _submission(backend: Backend, batch: Batch) -> str:
    shape = backend.sizes.shape_for(batch.demand)
    count = min(backend.workers, backend.max_idle, divide_up(batch.total, shape.slots))
    request = PilotRequest("farm-RUN", "", "", *shape, script=str, runtime=str)
    return backend.describe(request, max(1, count))
