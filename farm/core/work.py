"""Where each unfinished task is: behind a gate, being looked up, ready, lent, or being judged."""

from collections.abc import Iterable, Sequence

from ..protocol import Outcome
from .actions import Actions, Closed, Discarded, Ended, Fate
from .gates import Gates
from .lookups import Lookups
from .ranges import TaskQueue, within
from .ready import Ready
from .records import LIMITED, Gate, Kind, Loan, Lookup, Stage, Worker
from .shapes import Sizes, misfit


class Work:
    def __init__(self) -> None:
        self.actions = Actions()
        self.gates, self.lookups, self.ready = Gates(), Lookups(), Ready()
        self.loans: dict[int, tuple[Loan, ...]] = {}  # by task: one for each attempt that is out
        self.judging: dict[int, Kind] = {}  # reported, and being placed or doubted
        self.failures: dict[int, int] = {}  # failed attempts so far
        self.cancelling: dict[int, bool] = {}  # asked back for good; True to kill
        self.pending = self.ended = self.unsuccessful = self.reused = 0
        self.top_pushed: int | None = None  # the highest rank made ready since the last lending
        self.pilot_sizes: list[Sizes] = []  # of each group
        self._stages: dict[str | None, Stage] = {}
        self._limits: dict[str | None, int] = {}

    def take_actions(self) -> Actions:
        actions, self.actions = self.actions, Actions()
        return actions

    def set_limit(self, name: str, limit: int) -> None:
        self._limits[name] = limit
        if stage := self._stages.get(name):
            stage.limit = limit
        if self.top_pushed is None:
            self.top_pushed = 0  # has every worker looked at again

    def grow(self, stage: Stage, to_run: int, reused: int, junctions: Sequence[Gate]) -> None:
        self._stages[stage.name] = stage
        stage.limit = self._limits.get(stage.name)
        stage.total += to_run + reused
        stage.reused += reused
        stage.pending += to_run
        self.reused += reused
        self.pending += to_run
        for gate in junctions:
            self.gates.relay(gate, stage)
        self.gates.wait_again(stage)
        if stage.total:
            self.actions.stages.add(stage)

    def add(self, kind: Kind, tasks: TaskQueue) -> None:
        """Take tasks that their stage has counted."""
        gate = kind.gate
        if gate and gate.waits:
            gate.behind.setdefault(kind, TaskQueue()).join(tasks)
        else:
            self._let_through(kind, tasks)

    def advance(self) -> None:
        """Let through all that stands behind a gate that has opened."""
        while self.gates.opened:
            gate = self.gates.opened.pop()
            behind, gate.behind = gate.behind, {}
            for kind, tasks in behind.items():
                self._let_through(kind, tasks)
            while gate.relays:
                self.gates.leave(gate.relays.pop(), succeeded=gate.spoiler is None)

    def inputs_found(self, kind: Kind, has_files: bool) -> None:
        kind.has_files |= has_files
        tasks, next_lookups = self.lookups.finish(kind)
        self.actions.look_up += next_lookups
        self.ready.push(kind, tasks)
        self._note_ready(kind)

    def withdraw_ready(self, kind: Kind, span: range) -> list[range]:
        """Take out those of these tasks that are past their gate and not lent, and return them."""
        return [*self.ready.remove(kind, span), *self.lookups.remove(kind, span)]

    def cancel_waiting(self, kind: Kind, span: range) -> None:
        spans = self.withdraw_ready(kind, span)
        if kind.gate and (behind := kind.gate.behind.get(kind)):
            spans += behind.remove(span)
        for tasks in spans:
            self.close(kind, tasks, "cancelled", "cancelled")

    def hold(self, loan: Loan, tasks: Sequence[int]) -> None:
        worker, cores = loan.worker, loan.cores * len(tasks)
        earlier = {task: self.loans[task] for task in self.loans.keys() & tasks}
        self.loans.update(dict.fromkeys(tasks, (loan,)))
        self.loans.update((task, (*loans, loan)) for task, loans in earlier.items())
        worker.held.update(dict.fromkeys(tasks, loan))
        worker.load += cores
        if loan.rank & LIMITED:
            worker.limited += cores
        worker.ranks[loan.rank] = worker.ranks.get(loan.rank, 0) + cores
        loan.kind.stage.lent += len(tasks)

    def release(self, loan: Loan, tasks: Sequence[int]) -> None:
        worker, cores = loan.worker, loan.cores * len(tasks)
        for task in tasks:
            del worker.held[task]
            if len(loans := self.loans.pop(task)) > 1:
                self.loans[task] = tuple(other for other in loans if other != loan)
        worker.load -= cores
        if loan.rank & LIMITED:
            worker.limited -= cores
        if left := worker.ranks[loan.rank] - cores:
            worker.ranks[loan.rank] = left
        else:
            del worker.ranks[loan.rank]
        loan.kind.stage.lent -= len(tasks)

    def take_back(self, worker: Worker, task: int) -> Loan:
        """Release an attempt that has no outcome."""
        self.release(loan := worker.held[task], [task])
        worker.uploading.discard(task)
        self.actions.released.append((task, loan.number))
        return loan

    def is_out(self, task: int) -> bool:
        """Whether some attempt of it may yet become its result."""
        return task in self.loans or task in self.judging

    def requeue(self, tasks: Iterable[tuple[int, Kind]]) -> None:
        """Make tasks ready again whose last attempt is gone, unless they were being cancelled."""
        by_kind: dict[Kind, list[int]] = {}
        for task, kind in tasks:
            if self.is_out(task):
                continue
            if task in self.cancelling:
                self.close(kind, range(task, task + 1), "cancelled", "cancelled")
            else:
                by_kind.setdefault(kind, []).append(task)
        for kind, numbers in by_kind.items():
            self.ready.push_front(kind, TaskQueue(sorted(numbers)))
            self._note_ready(kind)

    def succeed(self, worker: Worker, kind: Kind, outcomes: Sequence[Outcome]) -> None:
        failures = self.failures
        self.actions.ended += [Ended(worker, o, failures.get(o.task, 0) + 1) for o in outcomes]
        self._end(kind, [outcome.task for outcome in outcomes], "succeeded")

    def fail(self, worker: Worker, kind: Kind, outcome: Outcome) -> None:
        """Count a failure against its task. It is the result, unless a retry is left."""
        task = outcome.task
        attempts = self.failures.get(task, 0) + 1
        if attempts <= kind.retries:
            self.failures[task] = attempts
            self.retry(worker, kind, outcome, Fate.RETRIED)
        else:
            self.actions.ended.append(Ended(worker, outcome, attempts))
            self._end(kind, [task], "failed")

    def discard(self, worker: Worker, outcome: Outcome, fate: Fate) -> None:
        """Keep an outcome as history only."""
        self.judging.pop(outcome.task, None)
        self.actions.discarded.append(Discarded(worker, outcome, fate))
        self.actions.released.append((outcome.task, outcome.loan))

    def retry(self, worker: Worker, kind: Kind, outcome: Outcome, fate: Fate) -> None:
        self.discard(worker, outcome, fate)
        self.requeue([(outcome.task, kind)])

    def close(self, kind: Kind, tasks: range, state: str, reason: str) -> None:
        """End tasks that no worker holds, without an attempt."""
        self.actions.closed.append(Closed(tasks, state, reason))
        self._end(kind, tasks, state)

    def _let_through(self, kind: Kind, tasks: TaskQueue) -> None:
        if kind.gate and kind.gate.spoiler is not None:
            reason = f'it comes after "{kind.gate.spoiler}", which did not succeed'
            for span in tasks.spans():
                self.close(kind, span, "skipped", reason)
        elif reason := misfit(kind, self.pilot_sizes):
            for span in tasks.spans():
                self.close(kind, span, "failed", reason)
        elif kind.lookup is Lookup.NONE:
            self.ready.push(kind, tasks)
            self._note_ready(kind)
        else:
            self.actions.look_up += self.lookups.add(kind, tasks)

    def _note_ready(self, kind: Kind) -> None:
        if self.top_pushed is None or kind.rank > self.top_pushed:
            self.top_pushed = kind.rank

    def _end(self, kind: Kind, tasks: Sequence[int], state: str) -> None:
        stage, count, succeeded = kind.stage, len(tasks), state == "succeeded"
        stage.ended[state] = stage.ended.get(state, 0) + count
        self.pending -= count
        self.ended += count
        if not succeeded:
            self.unsuccessful += count
        self.actions.stages.add(stage)
        self.gates.ended(stage, tasks, succeeded)
        for records in self.judging, self.failures, self.cancelling:
            for task in within(tasks, records) if records else ():
                del records[task]
