"""Carries out requests in the loop. One that fails, whatever the exception, fails only its asker.

A change is made before the core decides. Every answer waits for the commit after that.
"""

from collections.abc import Iterator
from functools import partial
from typing import Any

from ..core.events import CancelAsked, LimitSet
from ..core.records import Kind
from ..core.scheduler import Scheduler
from ..loading.kinds import Kinds
from ..requests import (
    AddCalls,
    AddFile,
    Cancel,
    Live,
    Query,
    Request,
    Set,
    Status,
    Stop,
    Subscribe,
    Subscriber,
)
from ..store.store import Store
from ..task import InputError
from ..threads import Job
from .adding import Adding
from .background import LOADING, QUERIES, Background
from .calls import Calls
from .mailbox import Answer, Mailbox
from .subscriptions import Subscriptions

_ALL_TASKS = range(1 << 62)
_NEVER_WAIT = Set, Status, Stop, Subscribe


class Dispatch:
    def __init__(
        self,
        store: Store,
        scheduler: Scheduler,
        mailbox: Mailbox,
        background: Background,
        *,
        adding: Adding,
        calls: Calls,
        kinds: Kinds,
        subscriptions: Subscriptions,
        live: Live,
    ) -> None:
        self._store, self._scheduler = store, scheduler
        self._mailbox, self._background = mailbox, background
        self._adding, self._calls, self._kinds = adding, calls, kinds
        self._subscriptions, self._live = subscriptions, live
        self.stop: Stop | None = None  # the more urgent of those that were asked
        self.files_to_add = 0
        self.queries: list[tuple[Query[Any], Answer]] = []  # of this step
        self._answers: list[Job] = []
        self._waiting: list[tuple[Request[Any], Answer | None]] = []  # for a batch to join

    def take_requests(self) -> None:
        requests = self._mailbox.requests
        new = [requests.popleft() for _ in range(len(requests))]
        must_wait = self._adding.awaits_file or self._adding.is_joining
        waiting, self._waiting = self._waiting, []
        for request, answer in (*waiting, *new):
            if isinstance(request, AddCalls):
                self._add_calls(request)
            elif must_wait and not isinstance(request, _NEVER_WAIT):
                self._waiting.append((request, answer))
            else:
                self._take(request, answer or _ignore)
        self._queue_calls()

    def answer_later(self, answer: Job) -> None:
        self._answers.append(answer)

    def answer(self) -> None:
        """After the commit."""
        answers, self._answers = self._answers, []
        queries, self.queries = self.queries, []
        while self._mailbox.answers:
            answers.append(self._mailbox.answers.popleft())
        for give in answers:
            give()
        for query, answer in queries:
            if query.is_long:
                self._background.run(QUERIES, partial(self._answer_long, query, answer))
            else:
                answer(*_attempt(partial(query.answer, self._store.queries, self._live)))

    def unheard_subscribers(self) -> Iterator[Subscriber]:
        """Of calls that came too late."""
        for request, _ in list(self._mailbox.requests):
            if isinstance(request, AddCalls | Subscribe):
                yield request.subscriber

    def _take(self, request: Request[Any], answer: Answer) -> None:
        if isinstance(request, Query):
            self.queries.append((request, answer))
        elif isinstance(request, AddFile):
            self.files_to_add += 1
            self._background.run(LOADING, partial(self._load_file, request, answer))
        else:
            self._answers.append(partial(answer, *_attempt(partial(self._change, request))))

    def _change(self, request: Request[Any]) -> Any:
        if isinstance(request, Cancel):
            return self._cancel(request)
        if isinstance(request, Set):
            if any(limit < 1 for limit in request.limits.values()):
                raise InputError(f"each limit must be at least 1, not as in {request.limits}")
            for stage, limit in request.limits.items():
                self._scheduler.handle(LimitSet(stage, limit))
        elif isinstance(request, Subscribe):
            self._subscriptions.to_all.append(request.subscriber)
        elif isinstance(request, Stop):
            if self.stop is None or self.stop.when_done:
                self.stop = request
        else:
            raise TypeError(f"the loop takes no {type(request).__name__}")
        return None

    def _add_calls(self, request: AddCalls) -> None:
        try:
            self._subscriptions.add(self._calls.add(request), request.subscriber)
        except Exception as error:
            self._subscriptions.abandon([request.subscriber], error)

    def _queue_calls(self) -> None:
        for event in self._calls.events():
            self._scheduler.handle(event)

    def _cancel(self, request: Cancel) -> int:
        self._queue_calls()
        kinds, work = self._kinds.by_number, self._scheduler.work
        spans: list[tuple[Kind, range]] = []
        for found in map(self._store.queries.require, request.ids):
            spans.append((kinds[found.line.kind], found.tasks))
        lines = self._store.lines.of([tasks.start for tasks in request.tasks])
        spans += zip((kinds[line.kind] for line in lines), request.tasks, strict=True)
        if request.awaited:
            spans += ((kind, _ALL_TASKS) for kind in kinds if kind.awaited)
        before = work.pending - len(work.cancelling)
        self._scheduler.handle(CancelAsked(spans, request.reach))
        return before - (work.pending - len(work.cancelling))

    def _file_added(self, answer: Answer, value: Any, error: BaseException | None) -> None:
        self.files_to_add -= 1
        answer(value, error)

    # The rest runs outside the loop.

    def _load_file(self, request: AddFile, answer: Answer) -> None:
        answer = partial(self._file_added, answer)
        _, error = _attempt(partial(self._adding.load, request, answer))
        if error:
            self._mailbox.answer_from_loop(answer, None, error)

    def _answer_long(self, query: Query[Any], answer: Answer) -> None:
        def ask() -> Any:
            with self._store.snapshot() as queries:
                return query.answer(queries, None)

        self._mailbox.answer_from_loop(answer, *_attempt(ask))


def _attempt(job: Job) -> tuple[Any, BaseException | None]:
    try:
        return job(), None
    except BaseException as error:
        return None, error


def _ignore(value: Any, error: BaseException | None) -> None:
    pass
