"""Takes jobs from the ledger and sees each attempt through: staging, start, limits and end."""

import signal
import time
from collections.abc import Iterator, Sequence
from functools import partial
from heapq import heappop, heappush
from itertools import islice
from math import inf

from farm.protocol import BLOB, OUTPUT, Cause, Entry, Failure, Outcome

from .attempt import Attempt, Source, Surroundings, describe_error
from .cache import Cache
from .calls import Calls
from .commands import Commands
from .family import Family, resident_bytes, tree
from .ledger import Job, Ledger
from .loop import Loop
from .sandbox import Sandbox, Yard
from .uploads import Uploads

WEIGH_SECONDS = 0.25  # between looks at the memory of tasks that state theirs
# A batch system may signal a task a moment before its worker. That is eviction, not failure.
DOUBT_SECONDS = 1.0
PAUSE_EVERY_SECONDS = 60  # nothing starts during a doubt, unless such ends are usual here
_SIGNALLED = {code for n in (signal.SIGTERM, signal.SIGKILL) for code in (-n, 128 + n)}
# Files are fetched for this many jobs beyond those that could start, and this many bytes.
AHEAD_JOBS, AHEAD_BYTES = 64, 256 << 20
_CANCELLED = Failure(Cause.WORKER, "cancelled")


class Runner:
    def __init__(
        self,
        loop: Loop,
        family: Family,
        around: Surroundings,
        ledger: Ledger,
        gpus: list[str],
        most: int,
    ) -> None:
        self._loop, self._family, self._around, self._ledger = loop, family, around, ledger
        self.cache = Cache(f"{around.scratch}/cache", self._needed_now)
        self._yard = Yard(around.scratch, family.may_have_strays)
        self.uploads = Uploads(ledger)
        self.attempts: dict[int, Attempt] = {}  # by slot
        self.alarm = inf  # when `attend` is next needed
        self.halted = False
        self._commands = Commands(loop, family, around, self.cache, self._ended)
        self._calls = Calls(loop, family, around, self.cache, ledger, self._ended, self._deliver)
        self._slots, self._gpus = list(range(most)), gpus
        self._most = most
        self._paused_until = -inf
        self._fetched_ahead = self._since_fetch = 0  # jobs; files are asked for in batches
        self._blocked_at: float | None = None  # since when a slot has waited for files
        self._in_doubt: list[tuple[float, Job, Outcome, list[Source], Sandbox | None]] = []

    def start_what_may(self, now: float) -> None:
        ledger, started = self._ledger, 0
        while ledger.to_kill:
            job = ledger.to_kill.pop()
            for attempt in self.attempts.values():
                self._calls.break_up(attempt)
                if attempt.job is job:
                    self._end(attempt, _CANCELLED, now)
        if now < self._paused_until:
            return
        ledger.staging = 0
        while self._slots and not self.halted and len(self.uploads.waiting) <= 2 * self._most:
            if (next_job := ledger.start(time.monotonic(), self._is_staged)) is None:
                break
            started += bool(next_job.recipe.files)
            self._start(next_job)
        if started or not ledger.staging:
            self._blocked_at = now if ledger.staging else None
        self._since_fetch += started
        if ledger.staging or self._since_fetch > self._fetched_ahead // 2:
            self._fetch_ahead()

    def attend(self, now: float) -> None:
        """Look after whatever has an alarm set."""
        for attempt in list(self.attempts.values()):
            if attempt.alarm <= now:
                self._check(attempt, now)
        while self._in_doubt and self._in_doubt[0][0] <= now:
            self.uploads.deliver(*self._in_doubt.pop(0)[1:], now)
        alarms = [attempt.alarm for attempt in self.attempts.values()]
        self.alarm = min([inf, *alarms, *(doubt[0] for doubt in self._in_doubt[:1])])

    def halt(self, now: float) -> None:
        """End all that runs. Its tasks go back to the master, with no outcome."""
        self.halted = True
        self._in_doubt.clear()
        for attempt in list(self.attempts.values()):
            self._calls.break_up(attempt)
            self._end(attempt, _CANCELLED, now)

    def _needs(self, job: Job) -> Sequence[Entry]:
        around, recipe = self._around, job.recipe
        if not around.sees_submit_directory or around.is_sandboxed(recipe):
            return recipe.files
        return [entry for entry in recipe.files if entry.kind == BLOB]

    def _needed_now(self) -> Iterator[Entry]:
        yield from self._around.site.setup_files
        soon = islice(self._ledger.upcoming(), self._most + AHEAD_JOBS)
        for job in (*self._ledger.running.values(), *soon):
            yield from self._needs(job)

    def _is_staged(self, job: Job) -> bool:
        if not job.recipe.files or self.cache.obtain(job.task, self._needs(job)):
            return True
        self._ledger.staging = min(len(self._slots), self._ledger.waiting)
        self._blocked_at = self._blocked_at or time.monotonic()
        return False

    def _fetch_ahead(self) -> None:
        size, free, recipe = 0, len(self._slots), None
        self._since_fetch = self._fetched_ahead = 0
        for number, job in enumerate(islice(self._ledger.upcoming(), free + AHEAD_JOBS)):
            if job.recipe is not recipe:
                recipe, needs = job.recipe, self._needs(job)
                if number > free and (size := size + sum(e.size for e in needs)) > AHEAD_BYTES:
                    break
                self.cache.obtain(job.task, needs)
            self._fetched_ahead += 1

    def _start(self, job: Job) -> None:
        now, gpus = time.monotonic(), job.terms.need.gpus
        waited = now - (self._blocked_at or now)
        attempt = Attempt(job, heappop(self._slots), self._gpus[:gpus], waited)
        del self._gpus[:gpus]
        self.attempts[attempt.slot], attempt.began = attempt, now
        error = None
        if self._around.is_sandboxed(job.recipe) and not job.recipe.refusal:
            try:
                attempt.sandbox = Sandbox(self._yard, self.cache, job.recipe)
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
        failure, code = attempt.verdict, None
        if job.recipe.refusal:
            failure = Failure(Cause.START, job.recipe.refusal, certain=True)
        elif error:
            reason = f"the worker could not make its sandbox: {describe_error(error)}"
            failure = Failure(Cause.WORKER, reason)
        elif not failure:
            if self._around.lacks_descriptors and not job.recipe.function:
                self._calls.dismiss(attempt.slot)
            try:
                (self._calls if job.recipe.function else self._commands).start(attempt)
            except Exception as trouble:
                name = getattr(trouble, "filename", None) or "it"
                failure = Failure(Cause.START, f"cannot start {name}: {describe_error(trouble)}")
                code = 127 if isinstance(trouble, FileNotFoundError) else 126
        if failure:
            started = now + self._around.clock_offset
            self._ended(attempt, Outcome(job.task, job.loan, failure, code, started), [])
            return
        if job.terms.timeout or job.terms.need.memory:
            attempt.alarm = self._next_check(attempt, now)
        self.alarm = min(self.alarm, attempt.alarm)

    def _next_check(self, attempt: Attempt, now: float) -> float:
        terms = attempt.job.terms
        # All at the same moments, so that many tasks wake the worker no more often than one.
        weighing = (now // WEIGH_SECONDS + 1) * WEIGH_SECONDS if terms.need.memory else inf
        return min(weighing, attempt.began + (terms.timeout or inf))

    def _check(self, attempt: Attempt, now: float) -> None:
        terms = attempt.job.terms
        limit = terms.need.memory
        if attempt.verdict:
            attempt.end(attempt.verdict, now)
        elif terms.timeout and now >= attempt.began + terms.timeout:
            reason = f"timeout: it ran for more than {terms.timeout:g} s"
            attempt.end(Failure(Cause.TIMEOUT, reason), now)
        elif limit and resident_bytes(tree(attempt.pid), limit) > limit:
            attempt.end(_too_much(limit), now)
            attempt.kill()
        else:
            attempt.alarm = self._next_check(attempt, now)
            self._calls.break_up(attempt)

    def _end(self, attempt: Attempt, verdict: Failure, now: float) -> None:
        attempt.end(verdict, now)
        self.alarm = min(self.alarm, attempt.alarm)

    def _ended(self, attempt: Attempt, outcome: Outcome | None, sources: list[Source]) -> None:
        job, sandbox, now = attempt.job, attempt.sandbox, time.monotonic()
        del self.attempts[attempt.slot]
        heappush(self._slots, attempt.slot)
        self._gpus += attempt.gpus
        self._ledger.vacate(job)
        if sandbox:
            sandbox.move_back()
        if attempt.verdict:
            attempt.pid = 0
            attempt.kill()
        if outcome is None or attempt.verdict is _CANCELLED:
            if outcome and not self.halted:
                self._ledger.abandon(job, now)
            if sandbox:
                sandbox.remove()
            return
        if job.recipe.function and isinstance(job.data, str):
            self.cache.discard(bytes.fromhex(job.data))  # large arguments, of this call alone
        limit = job.terms.need.memory
        if attempt.verdict or 0 < limit < (outcome.max_rss_bytes or 0):
            outcome = outcome._replace(failure=attempt.verdict or _too_much(limit))
        if sandbox:
            outcome = self._collect(sandbox, outcome, sources)
        if outcome.exit_code in _SIGNALLED and not attempt.verdict:
            self._in_doubt.append((now + DOUBT_SECONDS, job, outcome, sources, sandbox))
            self.alarm = min(self.alarm, now + DOUBT_SECONDS)
            if now > self._paused_until + PAUSE_EVERY_SECONDS:
                self._paused_until = now + DOUBT_SECONDS
        elif sources or sandbox:
            self.uploads.deliver(job, outcome, sources, sandbox, now)
        else:
            self._ledger.finish([(job, outcome)], now)

    def _collect(self, sandbox: Sandbox, outcome: Outcome, sources: list[Source]) -> Outcome:
        failure = outcome.failure
        try:
            for digest in sandbox.spoiled():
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
