"""The arguments of pickled calls, which stay in memory from when they are added until they end."""

from msgspec import Struct, field

from ..core.events import Event, StageGrew, TasksAdded
from ..core.ranges import TaskQueue, within
from ..core.records import Kind
from ..loading.kinds import Kinds, size_class
from ..requests import AddCalls, Call
from ..store.lines import LineTable, StoredLine


class Function(Struct):
    line: StoredLine
    kind: Kind
    new: TaskQueue = field(default_factory=TaskQueue)  # those that the core does not have yet
    largest: int = 0  # of their arguments, in bytes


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
        function.new.extend(tasks)
        self._counts[request.line] = tasks.stop - request.line
        return tasks

    def events(self) -> list[Event]:
        """All that has been added, as one queue a function."""
        events: list[Event] = []
        for function in self._grown.values():
            kind, tasks = function.kind, function.new
            kind.size = max(size_class(function.largest), kind.size if kind.stage.pending else 0)
            events += StageGrew(kind.stage, len(tasks)), TasksAdded(kind, tasks)
            function.new, function.largest = TaskQueue(), 0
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
            self._by_line[start] = self.functions[kind] = Function(line, kind)
        return self._by_line[start]
