"""Where each unfinished task is (behind a gate, ready or lent), and what its end sets free."""

from collections.abc import Iterable, Sequence

from ..protocol import Outcome, Room
from .ready import Ready
from .records import STRIDE, Actions, Gate, Group, Kind, Loan, Stage, Worker


class Work:
    def __init__(self) -> None:
        self.actions = Actions()
        self.ready = Ready()
        self.stages: dict[str | None, Stage] = {}
        self.line_groups: dict[int, Group] = {}  # only those that something comes after
        self.task_groups: dict[int, Group] = {}
        self.gates: dict[Gate, None] = {}  # those still shut
        self.loans: dict[int, Loan] = {}
        self.failures: dict[int, int] = {}  # failed attempts so far
        self.cancelling: dict[int, bool] = {}  # lent tasks asked back for good; True to kill
        self.pending = self.ended = self.unsuccessful = self.reused = 0
        self.top_pushed: int | None = None  # the highest rank made ready since the last lending
        # The most that any worker to come can offer, and for how long.
        self.largest: Room | None = None
        self.walltime: float | None = None
        self._dropped: set[int] = set()  # cancelled behind a gate
        self._wave = 0
        self._opened: list[Gate] = []

    def stage(self, name: str | None) -> Stage:
        if name not in self.stages:
            self.stages[name] = Stage(name, order=len(self.stages))
        return self.stages[name]

    def take_actions(self) -> Actions:
        actions, self.actions = self.actions, Actions()
        return actions

    def set_limit(self, name: str, limit: int) -> None:
        self.stage(name).limit = limit
        self.top_pushed = self.top_pushed or 0  # has every worker looked at again

    def add(self, kind: Kind, tasks: Sequence[int], reused: int = 0) -> None:
        """Take new tasks. Call `advance` once all groups that they belong to are watched."""
        stage = kind.stage
        stage.total += len(tasks) + reused
        stage.reused += reused
        self.reused += reused
        stage.pending += len(tasks)
        self.pending += len(tasks)
        self.actions.stages.add(stage)
        gate = kind.gate or Gate(waits=0)
        gate.blocks.append((kind, tasks))
        if not gate.waits:
            self._opened.append(gate)

    def relay(self, gate: Gate | None, group: Group) -> None:
        """Make a group wait for a gate, as it must if it has an empty array behind it."""
        if gate:
            group.pending += 1
            gate.relays.append(group)
            if not gate.waits:
                self._opened.append(gate)

    def arm(self, gate: Gate, after: Sequence[Group], after_any: Sequence[Group]) -> None:
        gate.groups = [*after, *after_any]
        self.gates[gate] = None
        for groups, strict in (after, True), (after_any, False):
            for group in groups:
                if group.pending:
                    group.gates.append((gate, strict))
                    gate.waits += 1
                elif strict and group.spoiled:
                    gate.spoiler = group.name
        self._count_down(gate)

    def rejoin(self, group: Group, gates: Iterable[tuple[Gate, bool]]) -> None:
        """A group that had ended has new members, so gates that are still shut wait for it anew."""
        if group.pending and not group.gates:
            for gate, strict in gates:
                group.gates.append((gate, strict))
                gate.waits += 1

    def advance(self) -> None:
        """Make ready, or skip, all that stands behind a gate that has opened."""
        while self._opened:
            gate = self._opened.pop()
            blocks, gate.blocks = gate.blocks, []
            for kind, tasks in blocks:
                if self._dropped:
                    tasks = [task for task in tasks if task not in self._dropped]
                if gate.spoiler is not None:
                    reason = f'it comes after "{gate.spoiler}", which did not succeed'
                    self.close(kind, tasks, "skipped", reason)
                elif reason := self._too_large(kind):
                    self.close(kind, tasks, "failed", reason)
                else:
                    self._push(kind, tasks)
            while gate.relays:
                self._leave(gate.relays.pop(), gate.spoiler is None)

    def hold(self, loan: Loan, tasks: Sequence[int]) -> None:
        worker, cores = loan.worker, loan.cores * len(tasks)
        entries = dict.fromkeys(tasks, loan)
        self.loans.update(entries)
        worker.held.update(entries)
        worker.load += cores
        worker.limited += cores if loan.rank & 2 else 0
        worker.ranks[loan.rank] = worker.ranks.get(loan.rank, 0) + cores
        loan.kind.stage.lent += len(tasks)

    def release(self, task: int) -> Loan:
        loan = worker, _, kind, cores, rank = self.loans.pop(task)
        del worker.held[task]
        worker.load -= cores
        if rank & 2:
            worker.limited -= cores
        if left := worker.ranks[rank] - cores:
            worker.ranks[rank] = left
        else:
            del worker.ranks[rank]
        kind.stage.lent -= 1
        return loan

    def requeue(self, tasks: Iterable[tuple[int, Kind]]) -> None:
        """Make released tasks ready again, but for those that were being cancelled."""
        by_kind: dict[Kind, list[int]] = {}
        for task, kind in tasks:
            if task in self.cancelling:
                self.close(kind, [task], "cancelled", "cancelled")
            else:
                by_kind.setdefault(kind, []).append(task)
        for kind, numbers in by_kind.items():
            self._push(kind, sorted(numbers))

    def settle(self, worker: Worker, kind: Kind, outcome: Outcome) -> None:
        """Count an attempt: it is the task's result, unless a retry is left."""
        task = outcome.task
        failures = self.failures.get(task, 0)
        if outcome.failure is not None and failures < kind.retries:
            self.failures[task] = failures + 1
            self.retry(worker, kind, outcome, "retried")
        else:
            self.actions.ended.append((worker, outcome, failures + 1))
            self._end(kind, (task,), "succeeded" if outcome.failure is None else "failed")

    def retry(self, worker: Worker, kind: Kind, outcome: Outcome, why: str) -> None:
        self.actions.tried.append((worker, outcome, why))
        self.actions.released.append(outcome.task)
        self.requeue([(outcome.task, kind)])

    def close(self, kind: Kind, tasks: Sequence[int], state: str, reason: str) -> None:
        """End tasks that no worker holds, without an attempt."""
        if tasks:
            self.actions.closed.append((tasks, state, reason))
            self._end(kind, tasks, state)

    def withdraw(self, kind: Kind, task: int) -> None:
        """Cancel a task that is ready, or behind a gate."""
        if kind.gate and (kind.gate.waits or kind.gate.blocks):  # or open, and not yet advanced
            self._dropped.add(task)
        else:
            self.ready.remove(task)
        self.close(kind, [task], "cancelled", "cancelled")

    def is_ready(self, kind: Kind) -> bool:
        """Whether such tasks go to the ready queue, neither waiting nor ended unrun."""
        gate = kind.gate
        return not (gate and (gate.waits or gate.spoiler is not None)) and not self._too_large(kind)

    def count_behind(self, gate: Gate) -> int:
        dropped = self._dropped
        return sum(
            len(t) - (len(dropped.intersection(t)) if dropped else 0) for _, t in gate.blocks
        )

    def is_awaited(self, kind: Kind, tasks: Sequence[int]) -> bool:
        lines, members = self.line_groups, self.task_groups
        return bool(kind.awaited or kind.stage.limit or kind.stage.gates) or (
            bool(lines or members) and any(t // STRIDE in lines or t in members for t in tasks)
        )

    def _too_large(self, kind: Kind) -> str:
        if self.largest and not self.largest.holds(kind.need):
            options = ("cpus", "--slots"), ("memory", "--memory"), ("gpus", "--gpus")
            for (name, option), need, most in zip(options, kind.need, self.largest, strict=True):
                if need > most:
                    shown = [f"{n >> 20:,}M" if name == "memory" else n for n in (need, most)]
                    return (
                        f"larger than any worker: it needs {name} {shown[0]}, and a worker has "
                        f"{shown[1]}. Ask for less, or raise {option}"
                    )
        if self.walltime and kind.timeout > self.walltime:
            return (
                f"longer than any worker lives: its timeout is {kind.timeout:g} s, and the "
                f"walltime {self.walltime:g} s. Lower the timeout, or raise --walltime"
            )
        return ""

    def _push(self, kind: Kind, tasks: Sequence[int]) -> None:
        self.ready.push(kind, tasks)
        if self.top_pushed is None or kind.rank > self.top_pushed:
            self.top_pushed = kind.rank

    def _end(self, kind: Kind, tasks: Sequence[int], state: str) -> None:
        stage, ok = kind.stage, state == "succeeded"
        stage.ended[state] = stage.ended.get(state, 0) + len(tasks)
        self.pending -= len(tasks)
        self.ended += len(tasks)
        self.unsuccessful += 0 if ok else len(tasks)
        self.actions.stages.add(stage)
        self._leave(stage, ok, len(tasks))
        if self.line_groups or self.task_groups or self.failures or self.cancelling:
            for task in tasks:
                self.failures.pop(task, None)
                self.cancelling.pop(task, None)
                for group in self.line_groups.get(task // STRIDE), self.task_groups.get(task):
                    if group:
                        self._leave(group, ok)

    def _leave(self, group: Group, ok: bool, members: int = 1) -> None:
        group.pending -= members
        if not ok:
            group.spoiled = True
        while not group.pending and group.gates:
            gate, strict = group.gates.pop()
            if strict and group.spoiled:
                gate.spoiler = group.name
            self._count_down(gate)

    def _count_down(self, gate: Gate) -> None:
        gate.waits -= 1
        if not gate.waits:
            del self.gates[gate]
            gate.wave = self._wave
            self._opened.append(gate)

    def next_wave(self) -> None:
        """Gates that open from now on are newer than those before."""
        self._wave += 1
