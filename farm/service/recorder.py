"""Writes down what the core has decided, and commits it."""

import time
from collections.abc import Callable, Sequence
from typing import Any

from ..core.actions import Actions, Bundle, Closed, Ended
from ..core.records import Stage, Worker
from ..files.diagnosis import cause_of_text
from ..files.placing import Placed
from ..protocol import Outcome
from ..store.attempts import Attempt, ClosedSpan, StageCounts
from ..store.rows import Row
from ..store.store import Store
from ..store.workers import JoinedWorker, SentBundle
from .calls import Calls
from .descriptions import Description, Descriptions
from .live import Totals
from .subscriptions import Subscriptions

LAZY_SECONDS = 1.0  # between commits of what no promise depends on
MOST_UNWRITTEN = 500  # results


class Recorder:
    def __init__(
        self,
        store: Store,
        descriptions: Descriptions,
        calls: Calls,
        subscriptions: Subscriptions,
        totals: Totals,
    ) -> None:
        self._store, self._calls, self._subscriptions = store, calls, subscriptions
        self._described, self._totals = descriptions.by_attempt, totals
        self.placed: dict[tuple[int, int], Placed] = {}  # by task and loan, until it is recorded
        self.must_commit = False  # before anything is sent
        # Not yet written, since a statement for each step would slow a call's round trip.
        self._stages: set[Stage] = set()
        self._results: list[Attempt] = []
        self._bundles: list[SentBundle] = []
        self._figures_at = 0.0

    def joined(self, worker: Worker, is_local: bool, submitted: float | None) -> None:
        name, slots = worker.name, worker.room.cpus
        self._store.workers.joined(
            JoinedWorker(name, worker.host, worker.group, worker.pilot, is_local, slots, submitted)
        )
        self._totals.workers.add(name)

    def record(self, actions: Actions) -> None:
        store = self._store
        if actions.discarded:
            store.attempts.add_history(
                self._attempt(worker, outcome, self._described[outcome[:2]], fate.value, 0)
                for worker, outcome, fate in actions.discarded
            )
        if actions.released:
            store.attempts.drop_loans(actions.released)
            for attempt in actions.released:
                self._described.pop(attempt, None)
        if actions.ended:
            self._record_results(actions.ended)
        if actions.closed:
            self._record_closed(actions.closed)
        for worker, reason, planned in actions.left:
            store.workers.left(worker.name, reason, planned)
        self._stages |= actions.stages

    def lent(self, bundle: Bundle) -> None:
        """Once it has been described."""
        store, loan = self._store, bundle.number
        worker, size = store.workers.numbers[bundle.worker.name], 0
        for _, tasks in bundle.lots:
            size += len(tasks)
            if self._described[tasks[0], loan].is_stored:
                fingerprints = ((t, self._described[t, loan].fingerprint) for t in tasks)
                store.attempts.add_loans(loan, worker, fingerprints)
                self.must_commit = True
        self._bundles.append(SentBundle(loan, worker, time.time(), size))
        self._totals.bundles += 1

    def flush(self) -> None:
        """Bring the store up to the core, before it is asked or committed."""
        self._calls.write_counts()
        self._store.attempts.set_stages([_counts(stage) for stage in self._stages])
        self._store.attempts.add_results(self._results)
        self._store.workers.add_bundles(self._bundles)
        self._stages, self._results, self._bundles = set(), [], []

    def commit(
        self, now: float, figures: Callable[[], dict[str, Any]], force: bool = False
    ) -> None:
        """If something that is about to be sent depends on it, and otherwise now and then."""
        changed = self._stages or self._bundles or self._store.has_changes
        is_due = force or (changed and now - self._figures_at > LAZY_SECONDS)
        if is_due:
            self._store.set_figures(figures())
            self._figures_at = now
        if is_due or self.must_commit:
            self.flush()
            self._store.commit()
            self.must_commit = False
        elif len(self._results) > MOST_UNWRITTEN:
            self.flush()

    def _record_results(self, results: Sequence[Ended]) -> None:
        store, is_awaited = self._store, bool(self._subscriptions)
        attempts, rows, stored = list[Attempt](), list[Row](), list[int]()
        for ended in results:
            worker, outcome = ended.worker, ended.outcome
            description = self._described.pop((outcome.task, outcome.loan))
            state = "failed" if outcome.failure else "succeeded"
            attempt = self._attempt(worker, outcome, description, state, ended.attempts)
            attempts.append(attempt)
            if is_awaited:
                rows.append(_row(description, attempt, worker, attempt.value or outcome.value))
            if description.is_stored:
                stored.append(outcome.task)
            else:
                del self._calls.by_task[outcome.task]
        self._results += attempts
        if stored:
            store.attempts.drop_loans_of(stored)
            store.files.disown((a.task, a.loan) for a in attempts if a.reason is None)
            self.must_commit = True
        self._subscriptions.ended(rows)

    def _attempt(
        self, worker: Worker, outcome: Outcome, description: Description, state: str, attempts: int
    ) -> Attempt:
        self._totals.task_seconds += outcome.seconds
        attempt = Attempt(
            outcome.task,
            state,
            outcome.loan,
            description.fingerprint,
            self._store.workers.numbers.get(worker.name),
            attempts,
            outcome.exit_code,
            outcome.started,
            outcome.seconds,
            outcome.cpu_seconds,
            outcome.staging_seconds,
            outcome.max_rss_bytes,
        )
        if description.is_stored:
            attempt.value = outcome.value or None
        if outcome.failure:
            attempt.reason = _as_text(outcome.failure.text)
        if self.placed and (placed := self.placed.pop((outcome.task, outcome.loan), None)):
            attempt.stdout, attempt.stderr = placed.stdout, placed.stderr
            attempt.value = placed.value or attempt.value
            attempt.files, attempt.cause = placed.files, placed.cause
            if not placed.is_reusable:
                attempt.fingerprint = 0
        return attempt

    def _record_closed(self, spans: Sequence[Closed]) -> None:
        reasons = {span.reason: _as_text(span.reason) for span in spans}
        causes = {reason: cause_of_text(reason) for reason in reasons}
        self._store.attempts.add_closed(
            ClosedSpan(tasks, state, reasons[why], None if state == "cancelled" else causes[why])
            for tasks, state, why in spans
        )
        for span in spans if self._calls.by_task else ():
            self._calls.forget(span.tasks)
        self._subscriptions.closed(spans)
        self.must_commit = True


def _row(description: Description, attempt: Attempt, worker: Worker, value: Any) -> Row:
    line = description.line
    return Row(
        line.id,
        line.count,
        line.spec,
        attempt.task,
        attempt.state,
        attempt.exit_code,
        attempt.reason,
        attempt.attempts,
        attempt.stdout,
        attempt.stderr,
        attempt.files,
        value,
        attempt.started,
        attempt.seconds,
        attempt.cpu_seconds,
        attempt.max_rss_bytes,
        worker.name,
        worker.host,
    )


def _counts(stage: Stage) -> StageCounts:
    succeeded, *others = (
        stage.ended.get(state, 0) for state in ("succeeded", "failed", "skipped", "cancelled")
    )
    name = stage.name or ""
    return StageCounts(
        stage.order, name, stage.total, stage.reused, succeeded + stage.reused, *others
    )


def _as_text(words: str) -> str:
    """A file's name in them may be no valid text, which the store could not hold."""
    return words.encode(errors="backslashreplace").decode()
