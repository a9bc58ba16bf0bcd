"""Takes jobs from the ledger and sees each attempt through: staging, start, limits and end."""

import signal
import time
from collections.abc import Iterator, Sequence
from functools import partial
from heapq import heappop, heappush
from itertools import islice
from math import inf
from typing import NamedTuple

from farm.protocol import BLOB, OUTPUT, Cause, Entry, Failure, Outcome

from .attempt import Attempt, Source, describe_error
from .cache import Cache
from .calls import Calls
from .commands import Commands
from .context import WorkerContext
from .ledger import Job, Ledger
from .loop import Loop
from .processes import ChildProcesses, process_tree, resident_bytes
from .sandbox import DirectoryPool, Sandbox
from .uploads import Uploads

MEMORY_CHECK_SECONDS = 0.25  # between looks at the memory of tasks that state theirs
# A batch system may signal a task a moment before its worker. That is eviction, not failure.
HOLD_SECONDS = 1.0
PAUSE_EVERY_SECONDS = 60  # nothing starts during a hold, unless such ends are usual here
_SIGNALLED = {code for n in (signal.SIGTERM, signal.SIGKILL) for code in (-n, 128 + n)}
# Files are fetched for this many jobs beyond those that could start, and this many bytes.
AHEAD_JOBS, AHEAD_BYTES = 64, 256 << 20
_CANCELLED = Failure(Cause.WORKER, "cancelled")


class _HeldResult(NamedTuple):
    """The result of a task that a signal ended, kept back in case the worker is being evicted."""

    until: float
    job: Job
    outcome: Outcome
    sources: list[Source]
    sandbox: Sandbox | None


class Runner:
    def __init__(
        self,
        loop: Loop,
        children: ChildProcesses,
        context: WorkerContext,
        ledger: Ledger,
        gpus: list[str],
        slot_count: int,
    ) -> None:
        self._loop, self._children, self._context, self._ledger = loop, children, context, ledger
        self.cache = Cache(f"{context.scratch}/cache", self._needed_now)
        self._directories = DirectoryPool(context.scratch, children.may_have_orphans)
        self.uploads = Uploads(ledger)
        self.attempts: dict[int, Attempt] = {}  # by slot
        self.check_at = inf  # when `check_due` is next needed
        self.halted = False
        self._commands = Commands(loop, children, context, self.cache, self._ended)
        self._calls = Calls(loop, children, context, self.cache, ledger, self._ended, self._deliver)
        self._free_slots, self._free_gpus = list(range(slot_count)), gpus
        self._slot_count = slot_count
        self._paused_until = -inf
        self._fetched_ahead = self._since_fetch = 0  # jobs; files are asked for in batches
        self._blocked_at: float | None = None  # since when a slot has waited for files
        self._held_back: list[_HeldResult] = []

    def start_ready(self, now: float) -> None:
        """Stop the attempts that were cancelled, and start as many jobs as may start."""
        ledger = self._ledger
        while ledger.to_kill:
            job = ledger.to_kill.pop()
            for attempt in self.attempts.values():
                self._calls.split_batch(attempt)
                if attempt.job is job:
                    self._end(attempt, _CANCELLED, now)
        if now < self._paused_until:
            return
        ledger.staging = started_with_files = 0
        while (
            self._free_slots
            and not self.halted
            and len(self.uploads.waiting) <= 2 * self._slot_count
        ):
            if (next_job := ledger.start(time.monotonic(), self._is_staged)) is None:
                break
            if next_job.recipe.files:
                started_with_files += 1
            self._start(next_job)
        if started_with_files or not ledger.staging:
            self._blocked_at = now if ledger.staging else None
        self._since_fetch += started_with_files
        if ledger.staging or self._since_fetch > self._fetched_ahead // 2:
            self._fetch_ahead()

    def check_due(self, now: float) -> None:
        """Check the attempts whose time has come, and release results that were held back."""
        for attempt in list(self.attempts.values()):
            if attempt.check_at <= now:
                self._check(attempt, now)
        while self._held_back and self._held_back[0].until <= now:
            held = self._held_back.pop(0)
            self.uploads.deliver(held.job, held.outcome, held.sources, held.sandbox, now)
        self.check_at = min((attempt.check_at for attempt in self.attempts.values()), default=inf)
        if self._held_back:
            self.check_at = min(self.check_at, self._held_back[0].until)

    def halt(self, now: float) -> None:
        """End all that runs. Its tasks go back to the master, with no outcome."""
        self.halted = True
        self._held_back.clear()
        for attempt in list(self.attempts.values()):
            self._calls.split_batch(attempt)
            self._end(attempt, _CANCELLED, now)

    def _needs(self, job: Job) -> Sequence[Entry]:
        context, recipe = self._context, job.recipe
        if not context.sees_submit_directory or context.is_sandboxed(recipe):
            return recipe.files
        return [entry for entry in recipe.files if entry.kind == BLOB]

    def _needed_now(self) -> Iterator[Entry]:
        yield from self._context.site.setup_files
        soon = islice(self._ledger.upcoming(), self._slot_count + AHEAD_JOBS)
        for job in (*self._ledger.running.values(), *soon):
            yield from self._needs(job)

    def _is_staged(self, job: Job) -> bool:
        if not job.recipe.files or self.cache.obtain(job.task, self._needs(job)):
            return True
        self._ledger.staging = min(len(self._free_slots), self._ledger.waiting)
        self._blocked_at = self._blocked_at or time.monotonic()
        return False

    def _fetch_ahead(self) -> None:
        size, free, recipe = 0, len(self._free_slots), None
        self._since_fetch = self._fetched_ahead = 0
        for number, job in enumerate(islice(self._ledger.upcoming(), free + AHEAD_JOBS)):
            if job.recipe is not recipe:
                recipe, needs = job.recipe, self._needs(job)
                if number > free:
                    size += sum(entry.size for entry in needs)
                if size > AHEAD_BYTES:
                    break
                self.cache.obtain(job.task, needs)
            self._fetched_ahead += 1

    def _start(self, job: Job) -> None:
        now, gpus = time.monotonic(), job.terms.need.gpus
        waited = now - self._blocked_at if self._blocked_at else 0.0
        attempt = Attempt(job, heappop(self._free_slots), self._free_gpus[:gpus], waited)
        del self._free_gpus[:gpus]
        self.attempts[attempt.slot], attempt.began = attempt, now
        error = None
        if self._context.is_sandboxed(job.recipe) and not job.recipe.refusal:
            try:
                attempt.sandbox = Sandbox(self._directories, self.cache, job.recipe)
                if attempt.sandbox.is_large:
                    self._loop.defer(attempt.sandbox.build, partial(self._launch, attempt))
                    return
                attempt.sandbox.build()
            except Exception as trouble:
                error = trouble
        self._launch(attempt, error)

    def _launch(self, attempt: Attempt, error: BaseException | None) -> None:
        job, now = attempt.job, time.monotonic()
        attempt.staging_seconds += now - attempt.began
        attempt.began = now
        failure, code = attempt.stop_reason, None
        if job.recipe.refusal:
            failure = Failure(Cause.START, job.recipe.refusal, certain=True)
        elif error:
            reason = f"the worker could not make its sandbox: {describe_error(error)}"
            failure = Failure(Cause.WORKER, reason)
        elif not failure:
            if self._context.lacks_descriptors and not job.recipe.function:
                self._calls.dismiss(attempt.slot)
            try:
                (self._calls if job.recipe.function else self._commands).start(attempt)
            except Exception as trouble:
                name = getattr(trouble, "filename", None) or "it"
                failure = Failure(Cause.START, f"cannot start {name}: {describe_error(trouble)}")
                code = 127 if isinstance(trouble, FileNotFoundError) else 126
        if failure:
            started = now + self._context.clock_offset
            self._ended(attempt, Outcome(job.task, job.loan, failure, code, started), [])
            return
        if job.terms.timeout or job.terms.need.memory:
            attempt.check_at = self._next_check(attempt, now)
        self.check_at = min(self.check_at, attempt.check_at)

    def _next_check(self, attempt: Attempt, now: float) -> float:
        terms = attempt.job.terms
        # All at the same moments, so that many tasks wake the worker no more often than one.
        memory_check = (
            (now // MEMORY_CHECK_SECONDS + 1) * MEMORY_CHECK_SECONDS if terms.need.memory else inf
        )
        return min(memory_check, attempt.began + (terms.timeout or inf))

    def _check(self, attempt: Attempt, now: float) -> None:
        terms = attempt.job.terms
        limit = terms.need.memory
        if attempt.stop_reason:
            attempt.end(attempt.stop_reason, now)
        elif terms.timeout and now >= attempt.began + terms.timeout:
            reason = f"timeout: it ran for more than {terms.timeout:g} s"
            attempt.end(Failure(Cause.TIMEOUT, reason), now)
        elif limit and resident_bytes(process_tree(attempt.pid), limit) > limit:
            attempt.end(_too_much(limit), now)
            attempt.kill()
        else:
            attempt.check_at = self._next_check(attempt, now)
            self._calls.split_batch(attempt)

    def _end(self, attempt: Attempt, stop_reason: Failure, now: float) -> None:
        attempt.end(stop_reason, now)
        self.check_at = min(self.check_at, attempt.check_at)

    def _ended(self, attempt: Attempt, outcome: Outcome | None, sources: list[Source]) -> None:
        job, sandbox, now = attempt.job, attempt.sandbox, time.monotonic()
        del self.attempts[attempt.slot]
        heappush(self._free_slots, attempt.slot)
        self._free_gpus += attempt.gpus
        self._ledger.vacate(job)
        if sandbox:
            sandbox.move_back()
        if attempt.stop_reason:
            attempt.pid = 0
            attempt.kill()
        if outcome is None or attempt.stop_reason is _CANCELLED:
            if outcome and not self.halted:
                self._ledger.abandon(job, now)
            if sandbox:
                sandbox.remove()
            return
        if job.recipe.function and isinstance(job.data, str):
            self.cache.discard(bytes.fromhex(job.data))  # large arguments, of this call alone
        limit = job.terms.need.memory
        if attempt.stop_reason or 0 < limit < (outcome.max_rss_bytes or 0):
            outcome = outcome._replace(failure=attempt.stop_reason or _too_much(limit))
        if sandbox:
            outcome = self._collect(sandbox, outcome, sources)
        if outcome.exit_code in _SIGNALLED and not attempt.stop_reason:
            self._held_back.append(_HeldResult(now + HOLD_SECONDS, job, outcome, sources, sandbox))
            self.check_at = min(self.check_at, now + HOLD_SECONDS)
            if now > self._paused_until + PAUSE_EVERY_SECONDS:
                self._paused_until = now + HOLD_SECONDS
        elif sources or sandbox:
            self.uploads.deliver(job, outcome, sources, sandbox, now)
        else:
            self._ledger.finish([(job, outcome)], now)

    def _collect(self, sandbox: Sandbox, outcome: Outcome, sources: list[Source]) -> Outcome:
        failure = outcome.failure
        try:
            for digest in sandbox.modified_cache_files():
                self.cache.discard(digest)
            files, missing = sandbox.collect()
            sources += [Source(OUTPUT, name, path) for name, path in files.items()]
            if missing:
                reason = f'it did not write its output "{missing[0]}"'
                failure = failure or Failure(Cause.OUTPUT, reason)
        except Exception as error:
            reason = f"its sandbox cannot be read: {describe_error(error)}"
            failure = failure or Failure(Cause.OUTPUT, reason)
        return outcome._replace(failure=failure, sandboxed=True)

    def _deliver(self, job: Job, outcome: Outcome, sources: list[Source]) -> None:
        self.uploads.deliver(job, outcome, sources, None, time.monotonic())


def _too_much(limit: int) -> Failure:
    return Failure(Cause.MEMORY, f"memory: it used more than its {limit >> 20:,}M")
