"""The arguments of pickled calls, which stay in memory from when they are added until they end."""

from msgspec import Struct

from ..core.events import Event, StageGrew, TasksAdded
from ..core.ranges import TaskQueue, within
from ..core.records import Kind
from ..loading.kinds import Kinds, size_class
from ..requests import AddCalls, Call
from ..store.lines import LineTable, StoredLine


class Function(Struct):
    line: StoredLine
    kind: Kind
    added: int  # past its last task
    queued: int  # past the last that the core has
    largest: int = 0  # of the arguments of the others, in bytes


class Calls:
    def __init__(self, lines: LineTable, kinds: Kinds) -> None:
        self._lines, self._kinds = lines, kinds
        self.by_task: dict[int, Call] = {}
        self.functions: dict[Kind, Function] = {}
        self._by_line: dict[int, Function] = {}
        self._grown: dict[int, Function] = {}  # since the core was last told
        self._counts: dict[int, int] = {}  # of the lines that have grown since they were written

    def add(self, request: AddCalls) -> range:
        function = self._grown[request.line] = self._function(request.line)
        tasks = range(request.first, request.first + len(request.calls))
        for task, call in zip(tasks, request.calls, strict=True):
            self.by_task[task] = call
            if len(call.arguments) > function.largest:
                function.largest = len(call.arguments)
        function.added = tasks.stop
        return tasks

    def events(self) -> list[Event]:
        """All that has been added, as one range a function."""
        events: list[Event] = []
        for line, function in self._grown.items():
            kind, tasks = function.kind, range(function.queued, function.added)
            kind.size = max(size_class(function.largest), kind.size if kind.stage.pending else 0)
            events += StageGrew(kind.stage, len(tasks)), TasksAdded(kind, TaskQueue(tasks))
            function.queued, function.largest = function.added, 0
            self._counts[line] = function.added - line
        self._grown.clear()
        return events

    def write_counts(self) -> None:
        self._lines.set_counts(self._counts)
        self._counts.clear()

    def forget(self, tasks: range) -> None:
        for task in within(tasks, self.by_task):
            del self.by_task[task]

    def _function(self, start: int) -> Function:
        if start not in self._by_line:
            (line,) = self._lines.of([start])
            kind = self._kinds.by_number[line.kind]
            self._by_line[start] = self.functions[kind] = Function(line, kind, start, start)
        return self._by_line[start]
