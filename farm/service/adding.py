"""Adds tasks to the run: a batch is loaded in the asker's thread, and then joins in the loop."""

import os
import threading
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import suppress
from itertools import islice
from queue import Empty, SimpleQueue
from typing import NamedTuple

from ..core import events
from ..core.events import Event
from ..core.scheduler import Scheduler
from ..loading.batch import Batch
from ..loading.loader import Loader
from ..requests import Add, Added, AddFile, AddFunction, RunEnded, Subscriber
from ..store.store import Store
from ..task import InputError
from ..threads import WAKE_SECONDS
from ..transport.spool import read_spool
from .descriptions import Descriptions
from .mailbox import Answer, Mailbox
from .subscriptions import Subscriptions

EVENTS_A_STEP = 5000

AnyAdd = Add | AddFile | AddFunction


class _Loaded(NamedTuple):
    batch: Batch
    request: AnyAdd
    answer: Answer
    finished: SimpleQueue[None]


class Adding:
    def __init__(
        self,
        store: Store,
        loader: Loader,
        scheduler: Scheduler,
        mailbox: Mailbox,
        *,
        subscriptions: Subscriptions,
        descriptions: Descriptions,
        incoming: str,
        stopped: threading.Event,
        check: Callable[[Batch], None],
        from_file: bool,
    ) -> None:
        """`check` may refuse a batch. With `from_file`, the first is the run's task file."""
        self._store, self._loader, self._scheduler = store, loader, scheduler
        self._mailbox, self._subscriptions = mailbox, subscriptions
        self._descriptions, self._incoming = descriptions, incoming
        self._stopped, self._check, self._from_file = stopped, check, from_file
        self.has_tasks = False  # some batch has joined
        self._turn = threading.Lock()  # to load
        self._loaded: deque[_Loaded] = deque()
        self._events: Iterator[Event] | None = None  # of the first of those, once it is accepted

    @property
    def is_busy(self) -> bool:
        return self._turn.locked() or self.is_joining

    @property
    def is_joining(self) -> bool:
        """Whether a batch is waiting for the loop, or the core has only part of one."""
        return bool(self._loaded)

    @property
    def awaits_file(self) -> bool:
        return self._from_file and not self.has_tasks

    def load(self, request: AnyAdd, answer: Answer) -> None:
        """The slow part, from any thread but the loop's. Unless it raises, the loop will answer."""
        try:
            with self._turn:  # Ctrl-C may come at any point, so the loop is handed no lock
                self._await_last_batch()
                batch = self._load(request)
                self._check(batch)
                self._tell_of_reused(batch, _subscriber(request))
                self._loaded.append(_Loaded(batch, request, answer, SimpleQueue()))
        finally:
            self._mailbox.wake()  # also after a failure, for which the run's end may have waited

    def join_some(self) -> Callable[[], object] | None:
        """At the start of a step, while the store has all that the core knows.

        Once a batch has joined or been refused, returns what to call after the commit.
        """
        batch, request, answer, _ = self._loaded[0]
        if self._events is None:
            if refusal := self._refusal(batch):
                return self._finish(lambda: answer(None, refusal))
            self._accept(batch, request)
            self._events = self._later_events(batch)
        count = 0
        for event in islice(self._events, EVENTS_A_STEP):
            self._scheduler.handle(event)
            count += 1
        if count == EVENTS_A_STEP:
            return None
        self.has_tasks = True
        idle = [name for name in batch.limits if not self._loader.kinds.stage(name).total]
        added = Added(batch.total, batch.reused, batch.tasks, idle)
        return self._finish(lambda: answer(added, None))

    def _await_last_batch(self) -> None:
        while last := list(self._loaded):
            if self._stopped.is_set():
                raise RunEnded
            with suppress(Empty):
                last[0].finished.get(timeout=WAKE_SECONDS)

    def _load(self, request: AnyAdd) -> Batch:
        if isinstance(request, AddFunction):
            return self._loader.load_function(request.name)
        if isinstance(request, AddFile):
            path = os.path.join(self._incoming, os.path.basename(request.name))
            return self._loader.load(read_spool(path), added=True)
        return self._loader.load(
            request.lines,
            request.defaults,
            with_earlier_added=self.awaits_file,
            awaited=request.subscriber is not None,
        )

    def _tell_of_reused(self, batch: Batch, subscriber: Subscriber | None) -> None:
        subscribers = [*self._subscriptions.to_all, *([subscriber] if subscriber else ())]
        if batch.reused and subscribers:
            for rows in self._store.queries.attempted(self._store.lines.batch_positions):
                self._subscriptions.tell([(each, rows) for each in subscribers])

    def _refusal(self, batch: Batch) -> InputError | None:
        """What only the loop can tell, since the run went on while the batch was loaded."""
        if self._scheduler.stopping:
            return InputError("the run is ending. Put the tasks in its file, and run that again")
        for stage, growth in batch.stages.items():
            if not stage.may_grow:
                return InputError(
                    f'{growth.origin}: what comes after stage "{stage.name}" has already started. '
                    "Use a new stage"
                )
        return None

    def _accept(self, batch: Batch, request: AnyAdd) -> None:
        handle = self._scheduler.handle
        self._loader.accept(batch)
        if isinstance(request, AddFile) and batch.limits:
            self._store.lines.keep_added_limits(batch.limits)
        if subscriber := _subscriber(request):
            for tasks in batch.to_run.values():
                for part in tasks.parts():
                    self._subscriptions.add(part, subscriber)
        for name, limit in batch.limits.items():
            handle(events.LimitSet(name, limit))
        handle(events.DemandGrew(batch.demand))
        for stage, growth in batch.stages.items():
            handle(events.StageGrew(stage, growth.to_run, growth.reused, growth.junctions))

    def _later_events(self, batch: Batch) -> Iterator[Event]:
        for group, tasks, junction, progress in batch.named:
            ended, spoiled, _ = progress or self._store.attempts.progress(tasks)
            yield events.GroupNamed(group, tasks, ended, spoiled, junction)
        yield from batch.gates
        for kind, queue in batch.to_run.items():
            yield events.TasksAdded(kind, queue)
        for loan in batch.loans:
            self._descriptions.describe(loan.number, loan.kind, loan.tasks, blind=True)
            yield loan

    def _finish(self, answer: Callable[[], object]) -> Callable[[], object]:
        self._events = None
        self._loaded.popleft().finished.put(None)
        return answer


def _subscriber(request: AnyAdd) -> Subscriber | None:
    return request.subscriber if isinstance(request, Add) else None
