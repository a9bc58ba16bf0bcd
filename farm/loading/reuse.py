"""Decides which results and loans of an earlier start still stand, and drops the rest."""

import os
from typing import NamedTuple

from ..core.ranges import TaskQueue
from ..files.digests import task_fingerprint
from ..files.inputs import InputFinder
from ..placeholders import member
from ..protocol import unpack
from ..store.attempts import Earlier, EarlierLoan
from ..store.store import Store
from ..task import InputError


class Sifted(NamedTuple):
    to_run: TaskQueue
    latest_loan: int  # among those that are reused


class Reuse:
    def __init__(self, store: Store, finder: InputFinder) -> None:
        self._store, self._finder = store, finder

    def sift(self, tasks: TaskQueue, newer_than: float) -> Sifted:
        """A result is reused only if its loan is later than `newer_than`: those of all that it
        comes after."""
        to_run, latest = TaskQueue(), 0
        for part in tasks.parts():
            rest = part
            for page in self._store.attempts.successes(part):
                kept = {r.task: r.loan for r in page if r.loan > newer_than and self._stands(r)}
                self._store.attempts.drop_results([r.task for r in page if r.task not in kept])
                if not kept:
                    continue
                latest = max(latest, *kept.values())
                if isinstance(rest, range):
                    for task in kept:
                        if task > rest.start:
                            to_run.extend(range(rest.start, task))
                        rest = range(task + 1, rest.stop)
                else:
                    rest = [task for task in rest if task not in kept]
            to_run.extend(rest)
        return Sifted(to_run, latest)

    def loans(self, fresh: bool) -> list[EarlierLoan]:
        """Those that were for what their tasks are now."""
        valid, void = [], []
        for loan in self._store.attempts.take_loans(self._store.lines.first):
            if not fresh and self._stands(loan.attempt):
                valid.append(loan)
            else:
                void.append((loan.attempt.task, loan.attempt.loan))
        self._store.attempts.drop_loans(void)
        return valid

    def _stands(self, earlier: Earlier) -> bool:
        files = earlier.files
        if files is None:
            assert earlier.spec
            try:
                files = self._finder.watched(member(earlier.spec, earlier.index))
            except InputError:
                return False
        if earlier.fingerprint != task_fingerprint(earlier.content, files):
            return False
        return not earlier.brought or all(map(self._exists, unpack(earlier.brought)))

    def _exists(self, path: str) -> bool:
        return os.path.exists(os.path.join(self._finder.directory, path))
