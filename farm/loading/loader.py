"""Turns lines into a `Batch`: all of them, or none and an `InputError`.

This is slow, so it is done outside the loop, and the run goes on meanwhile. A batch is no part of
the run until it is accepted, and there is one at a time.
"""

import threading
from collections.abc import Iterable, Sequence
from math import inf

from ..core.events import LoanFound
from ..core.records import Kind, Lookup
from ..core.shapes import Demand
from ..files.contents import Contents
from ..files.inputs import InputFinder
from ..placeholders import member
from ..protocol import Entry
from ..store.lines import NewLine
from ..store.store import Store
from ..task import Limits, Line, RunError, Task
from .batch import Batch
from .checks import encode, with_defaults
from .dependencies import Clause, Dependencies, Graph, Names
from .kinds import Kinds
from .late_inputs import LateInputs
from .reading import Reading
from .reuse import Reuse

_ADDED = "a task from `farm add`, which --fresh would forget"


class Loader:
    def __init__(
        self,
        store: Store,
        contents: Contents,
        directory: str,
        stopped: threading.Event,
        *,
        fresh: bool = False,
        may_be_blind: bool = False,
    ) -> None:
        """`may_be_blind` says that some worker may not see `directory`, the submit directory."""
        self._store, self._contents, self._directory = store, contents, directory
        self._stopped, self._fresh, self._may_be_blind = stopped, fresh, may_be_blind
        self.kinds = Kinds()
        self.inherited: dict[Names, Sequence[Entry]] = {}  # what the tasks before brought back
        self._graph, self._new_graph = Graph(), Graph()
        self._has_old_loans = store.attempts.had_loans

    def load(
        self,
        lines: Iterable[Line],
        defaults: Task | None = None,
        *,
        added: bool = False,
        with_earlier_added: bool = False,
        awaited: bool = False,
    ) -> Batch:
        """`added` lines come back in a later start that is loaded `with_earlier_added`."""
        store, batch, finder = self._store, self._begin(), self._finder()
        dependencies = Dependencies(self._graph, store, self.kinds, batch)
        reading = Reading(
            store,
            finder,
            self.kinds,
            dependencies,
            batch,
            awaited=awaited,
            may_be_blind=self._may_be_blind,
        )
        for line in lines:
            if self._stopped.is_set():
                raise RunError("the run was stopped")
            if defaults and isinstance(line.item, Task):
                line = line._replace(item=with_defaults(line.item, defaults))
            reading.take(line, added)
        if with_earlier_added and not self._fresh:
            for spec in store.lines.added_earlier():
                reading.take(Line(_ADDED, 0, member(spec, None)), added=True)
            reading.take(Line(_ADDED, 0, Limits(store.lines.added_limits())), added=True)
        store.lines.finish()
        self._sift(batch, reading, dependencies, Reuse(store, finder))
        dependencies.finish()
        self._new_graph = dependencies.new
        self._find_loans(batch, finder)
        return batch

    def load_function(self, name: str) -> Batch:
        """A line for the calls of a function, which starts empty and which no later start claims.

        It has a stage of its own, since durations are learned by stage.
        """
        batch = self._begin()
        kind = self.kinds.add(Kind(self.kinds.stage(name), awaited=True))
        spec = encode(Task(call=name))
        new = NewLine(Task(call=name, count=0), spec, key=0, content=0, files=b"", kind=kind)
        batch.tasks.append(self._store.lines.add(new))
        self._store.lines.finish()
        self._find_loans(batch, self._finder())
        return batch

    def accept(self, batch: Batch) -> None:
        """Make the last batch part of the run. This is quick."""
        self._store.lines.accept(list(batch.columns), batch.memberships)
        self._graph.add(self._new_graph)
        self._has_old_loans = False

    def late_inputs(self) -> LateInputs:
        """One that sees files as they are now."""
        return LateInputs(self._store, self._finder(), self.inherited, self._may_be_blind)

    def _finder(self) -> InputFinder:
        return InputFinder(self._contents, self._directory)

    def _begin(self) -> Batch:
        self._store.lines.begin()
        self._store.files.free_destinations()
        self._new_graph = Graph()
        return Batch()

    def _sift(
        self, batch: Batch, reading: Reading, dependencies: Dependencies, reuse: Reuse
    ) -> None:
        """Find which of the batch's tasks have to run."""
        for clause in dependencies.in_order(reading.tasks):
            for kind, tasks in reading.tasks.pop(clause, {}).items():
                to_run, latest = tasks, 0
                if self._store.lines.resumed:
                    to_run, latest = reuse.sift(tasks, self._too_old(clause))
                growth = batch.stages[kind.stage]
                growth.to_run += len(to_run)
                growth.reused += len(tasks) - len(to_run)
                batch.reused += len(tasks) - len(to_run)
                if kind.stage.name:
                    dependencies.sifted(kind.stage.name, inf if to_run else latest)
                if to_run:
                    batch.to_run[kind] = to_run
        for need in {kind.need for kind in batch.to_run}:
            batch.demand = batch.demand.plus(Demand(need, need.memory // need.cpus))

    def _too_old(self, clause: Clause | None) -> float:
        """The latest loan whose results cannot be reused after this clause."""
        if self._fresh:
            return inf
        return clause.latest if clause else 0

    def _find_loans(self, batch: Batch, finder: InputFinder) -> None:
        """With the first tasks: what pilots hold stays theirs, unless it has changed."""
        if not self._has_old_loans:
            return
        found: dict[tuple[int, int], LoanFound] = {}  # by loan and kind
        for attempt, number, worker, group, pilot in Reuse(self._store, finder).loans(self._fresh):
            empty = LoanFound(self.kinds.by_number[number], [], attempt.loan, worker, group, pilot)
            found.setdefault((attempt.loan, number), empty).tasks.append(attempt.task)
        batch.loans, late_inputs = list(found.values()), self.late_inputs()
        for loan in batch.loans:
            if loan.kind.lookup is not Lookup.NONE:
                loan.kind.has_files |= late_inputs.look_up(loan.tasks, loan.kind.lookup)
