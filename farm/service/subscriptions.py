"""Who waits for which tasks, and telling them once the results are committed."""

from collections.abc import Iterable, Sequence
from functools import partial

from msgspec import Struct

from ..core.actions import Closed
from ..core.ranges import RangeMap, within
from ..requests import Subscriber
from ..store.lines import LineTable, StoredLine
from ..store.rows import Row
from .background import DELIVERY, Background

_LONG_RANGE = 1000  # a longer one is held as a range

News = list[tuple[Subscriber, Iterable[Row]]]


class _Array(Struct):
    subscriber: Subscriber
    left: int


class Subscriptions:
    def __init__(self, lines: LineTable, background: Background) -> None:
        self._lines, self._background = lines, background
        self.to_all: list[Subscriber] = []
        self._tasks: dict[int, Subscriber] = {}
        self._arrays = RangeMap[_Array]()
        self._news: News = []  # not yet committed

    def __bool__(self) -> bool:
        return bool(self._tasks or self._arrays or self.to_all)

    def add(self, tasks: Sequence[int], subscriber: Subscriber) -> None:
        if len(tasks) > _LONG_RANGE and isinstance(tasks, range):
            self._arrays.add(tasks, _Array(subscriber, len(tasks)))
        else:
            self._tasks.update(dict.fromkeys(tasks, subscriber))

    def ended(self, rows: list[Row]) -> None:
        by_subscriber: dict[Subscriber, list[Row]] = {}
        for row in rows:
            subscriber = self._tasks.pop(row.task, None) or self._leave_array(row.task, 1)
            if subscriber in by_subscriber:
                by_subscriber[subscriber].append(row)
            elif subscriber:
                by_subscriber[subscriber] = [row]
        self._news += by_subscriber.items()
        self._news += ((subscriber, rows) for subscriber in self.to_all)

    def closed(self, spans: Sequence[Closed]) -> None:
        if not (self._tasks or self._arrays):
            return
        lines = self._lines.of([span.tasks.start for span in spans])
        for span, line in zip(spans, lines, strict=True):
            row_of = partial(_closed_row, line, span)
            if subscriber := self._leave_array(span.tasks.start, len(span.tasks)):
                self._news.append((subscriber, map(row_of, span.tasks)))
            by_subscriber: dict[Subscriber, list[int]] = {}
            for task in within(span.tasks, self._tasks):
                by_subscriber.setdefault(self._tasks.pop(task), []).append(task)
            self._news += ((s, map(row_of, tasks)) for s, tasks in by_subscriber.items())

    def committed(self) -> None:
        if self._news:
            quick, slow = News(), News()
            for subscriber, rows in self._news:
                (quick if subscriber.is_quick(rows) else slow).append((subscriber, rows))
            self._news = []
            if slow:
                self.tell(slow)
            _deliver(quick)

    def tell(self, news: News) -> None:
        """From any thread."""
        self._background.run(DELIVERY, partial(_deliver, news))

    def abandon(self, subscribers: Iterable[Subscriber], error: BaseException | None) -> None:
        for subscriber in subscribers:
            self._background.run(DELIVERY, partial(subscriber.abandon, error))

    def waiting(self) -> set[Subscriber]:
        """All that have not been told everything."""
        return {
            *self.to_all,
            *self._tasks.values(),
            *(array.subscriber for array in self._arrays.values()),
            *(subscriber for subscriber, _ in self._news),
        }

    def _leave_array(self, task: int, count: int) -> Subscriber | None:
        if (array := self._arrays.get(task)) is None:
            return None
        array.left -= count
        if not array.left:
            self._arrays.discard(task)
        return array.subscriber


def _closed_row(line: StoredLine, span: Closed, task: int) -> Row:
    return Row(line.id, line.count, line.spec, task, span.state, reason=span.reason)


def _deliver(news: News) -> None:
    for subscriber, rows in news:
        try:
            subscriber.ended(rows)
        except BaseException as error:
            subscriber.abandon(error)
