"""Counts down what each `after` waits for, as tasks end."""

from collections.abc import Sequence

from .ranges import RangeMap, as_ranges, within
from .records import Gate, Group, Stage, Wait


class Gates:
    def __init__(self) -> None:
        self.shut: dict[Gate, None] = {}
        self.opened: list[Gate] = []  # with tasks or relays that have yet to be let through
        self._wave = 0
        # Only the tasks and arrays that something comes after.
        self._tasks: dict[int, list[Group]] = {}
        self._arrays = RangeMap[Group]()

    def name(self, group: Group, tasks: range) -> None:
        """Have the ends of these tasks count for a group."""
        if len(tasks) == 1:
            self._tasks.setdefault(tasks.start, []).append(group)
        elif tasks:
            self._arrays.add(tasks, group)

    def relay(self, gate: Gate, group: Group) -> None:
        """Make a group wait for a gate, as it must if it has an empty array behind it."""
        group.pending += 1
        gate.relays.append(group)
        if not gate.waits:
            self.opened.append(gate)

    def arm(self, gate: Gate, after: Sequence[Group], after_any: Sequence[Group]) -> None:
        gate.groups = [*after, *after_any]
        self.shut[gate] = None
        for groups, needs_success in (after, True), (after_any, False):
            for group in groups:
                wait = Wait(gate, needs_success)
                if isinstance(group, Stage):
                    group.dependents.append(wait)
                if group.pending:
                    group.waiting.append(wait)
                    gate.waits += 1
                elif needs_success and group.spoiled:
                    gate.spoiler = group.name
        self._count_down(gate)

    def wait_again(self, stage: Stage) -> None:
        """If a stage that had ended has new members, gates that are still shut wait for it anew."""
        if stage.pending and not stage.waiting:
            for wait in stage.dependents:
                if wait.gate.waits:
                    stage.waiting.append(wait)
                    wait.gate.waits += 1

    def holds_up_others(self, stage: Stage, tasks: Sequence[int]) -> bool:
        if stage.waiting:
            return True
        return bool(self._tasks or self._arrays) and any(
            task in self._tasks or self._arrays.get(task) for task in tasks
        )

    def ended(self, stage: Stage, tasks: Sequence[int], succeeded: bool) -> None:
        self.leave(stage, succeeded, len(tasks))
        for span in as_ranges(tasks) if self._arrays else ():
            if array := self._arrays.get(span.start):
                self.leave(array, succeeded, len(span))
        for task in within(tasks, self._tasks) if self._tasks else ():
            for group in self._tasks.pop(task):
                self.leave(group, succeeded)

    def leave(self, group: Group, succeeded: bool, members: int = 1) -> None:
        group.pending -= members
        if not succeeded:
            group.spoiled = True
        while not group.pending and group.waiting:
            gate, needs_success = group.waiting.pop()
            if needs_success and group.spoiled:
                gate.spoiler = group.name
            self._count_down(gate)

    def next_wave(self) -> None:
        """Gates that open from now on are newer than those before."""
        self._wave += 1

    def _count_down(self, gate: Gate) -> None:
        gate.waits -= 1
        if not gate.waits:
            del self.shut[gate]
            gate.wave = self._wave
            self.opened.append(gate)
