"""The workers, filed by what they need, so that no decision has to look at them all."""

from collections import OrderedDict
from collections.abc import Iterator
from math import log2
from typing import Any

from ..protocol import Leave
from .records import Worker
from .standing import Change


class Pool:
    def __init__(self) -> None:
        self.workers: OrderedDict[str, Worker] = OrderedDict()  # the longest silent first
        self.usable: OrderedDict[Worker, None] = OrderedDict()
        self.idle: OrderedDict[Worker, None] = OrderedDict()  # with a free core
        self.hungry: OrderedDict[Worker, None] = OrderedDict()  # with a short backlog
        self.recalled: dict[Worker, float] = {}  # asked to give back, and when
        self.speaking: dict[Worker, None] = {}  # with something to be sent
        self.cpus = 0
        self._counted: dict[Worker, int] = {}
        self._backlogs: dict[int, OrderedDict[Worker, None]] = {}

    def send(self, worker: Worker, message: Any) -> None:
        if worker.peer is not None:
            worker.outbox.append(message)
            self.speaking[worker] = None

    def dismiss(self, worker: Worker) -> None:
        """Tell a worker to leave. `file` it afterwards."""
        worker.undergo(Change.DISMISSED)
        self.send(worker, Leave())

    def file(self, worker: Worker) -> None:
        """Call after any change to a worker's load or standing."""
        cpus = worker.room.cpus if worker.usable else 0
        self.cpus += cpus - self._counted.pop(worker, 0)
        if cpus:
            self._counted[worker] = cpus
        backlog = worker.load - cpus
        for index, belongs in (
            (self.usable, True),
            (self.idle, backlog < 0),
            (self.hungry, backlog < worker.low),
        ):
            if cpus and belongs:
                index[worker] = None
            else:
                index.pop(worker, None)
        bucket = None
        if cpus and backlog > 0 and worker not in self.recalled:
            bucket = int(4 * log2(backlog / cpus * worker.task_seconds))  # 19% apart
        if bucket != worker.bucket:
            if worker.bucket is not None:
                del self._backlogs[worker.bucket][worker]
                if not self._backlogs[worker.bucket]:
                    del self._backlogs[worker.bucket]
            if bucket is not None:
                self._backlogs.setdefault(bucket, OrderedDict())[worker] = None
            worker.bucket = bucket

    @property
    def has_backlog(self) -> bool:
        return bool(self._backlogs)

    def longest_backlogs(self) -> Iterator[Worker]:
        for bucket in sorted(self._backlogs, reverse=True):
            yield from self._backlogs[bucket]
