"""The master's threads: none dies unnoticed, and none takes a signal meant for the main thread."""

import signal
import sys
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from math import inf
from queue import Empty, SimpleQueue

# For waits in a user's thread. Python runs a signal's handler only once the main thread wakes, and
# the kernel may have given the signal to a thread of some library.
WAKE_SECONDS = 0.25
_SIGNALS = signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2
_MUST_START_EARLY = sys.version_info[:2] == (3, 12)  # no thread starts in `atexit`, where runs end

Job = Callable[[], object]
Failed = Callable[[BaseException], object]


def start_thread(name: str, job: Job, failed: Failed) -> threading.Thread:
    """`failed` is told of whatever `job` raises.

    The thread blocks signals. After Ctrl-Z, the kernel hands a pending one to whichever thread
    wakes first, and a main thread that waits for a lock would never learn of it.
    """

    def run() -> None:
        signal.pthread_sigmask(signal.SIG_BLOCK, _SIGNALS)
        _try(job, failed)

    thread = threading.Thread(target=run, name=f"farm-{name}", daemon=True)
    thread.start()
    return thread


@contextmanager
def taking_signals() -> Iterator[None]:
    """For code that may start processes, which would inherit the blocked signals."""
    before = signal.pthread_sigmask(signal.SIG_UNBLOCK, _SIGNALS)
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


class Lane:
    """Runs jobs one after another, in a thread that is started when it is first needed.

    `failed` is told of whatever a job raises, and the lane goes on.
    """

    def __init__(self, name: str, failed: Failed) -> None:
        self._name, self._failed = name, failed
        self._jobs: SimpleQueue[Job | None] = SimpleQueue()
        self._thread: threading.Thread | None = None
        self._starting = threading.Lock()
        self._is_closed = self._is_dropping = False
        if _MUST_START_EARLY:
            self._start()

    def run(self, job: Job) -> None:
        self._jobs.put(job)
        if self._thread is None:
            self._start()

    def close(self, finish: bool) -> None:
        """Waits for the job that runs; with `finish`, also for those that have not begun."""
        with self._starting:
            self._is_closed, self._is_dropping = True, not finish
        self._jobs.put(None)
        if self._thread:
            self._thread.join()

    def _start(self) -> None:
        with self._starting:
            if self._thread is None and not self._is_closed:
                self._thread = start_thread(self._name, self._work, self._failed)

    def _work(self) -> None:
        while (job := self._jobs.get()) and not self._is_dropping:
            _try(job, self._failed)
            del job  # or what it holds would be kept until the next one


class PatientLane:
    """A `Lane` in which a job that has run for `patience` seconds no longer holds up the next."""

    def __init__(self, name: str, failed: Failed, most_threads: int, patience: float) -> None:
        self._name, self._failed = name, failed
        self._most_threads, self._patience = most_threads, patience
        self._jobs: deque[Job] = deque()
        self._changed = threading.Condition(threading.Lock())
        self._threads: list[threading.Thread] = []
        self._idle = 0
        self._latest = 0  # the thread that began the latest job
        self._next_at = 0.0  # when another may begin beside that one
        self._is_timed = False  # an idle thread waits for that moment
        self._is_closed = False
        if _MUST_START_EARLY:
            self._start()

    def run(self, job: Job) -> None:
        with self._changed:
            if not self._is_closed:
                self._jobs.append(job)
                self._call_thread()

    @property
    def is_idle(self) -> bool:
        return not self._jobs and self._idle == len(self._threads)

    @property
    def is_current(self) -> bool:
        """Whether one of its own jobs is asking."""
        return threading.current_thread() in self._threads

    def await_turn(self) -> None:
        """Wait until the jobs so far have ended or run for `patience`, but no longer than that."""
        if not self.is_idle and not self.is_current:
            turn: SimpleQueue[None] = SimpleQueue()
            self.run(lambda: turn.put(None))
            with suppress(Empty):
                turn.get(timeout=self._patience)

    def close(self, finish: bool, seconds: float = inf) -> None:
        """As for a `Lane`, but it waits at most `seconds`, and never in one of its own jobs."""
        with self._changed:
            self._is_closed = True
            if not finish:
                self._jobs.clear()
            self._changed.notify_all()
        deadline = time.monotonic() + seconds
        for thread in () if self.is_current else self._threads:
            while thread.is_alive() and time.monotonic() < deadline:
                thread.join(WAKE_SECONDS)

    def _call_thread(self) -> None:
        if not self._idle and len(self._threads) < self._most_threads:
            self._start()
        elif not self._is_timed:
            self._changed.notify()

    def _start(self) -> None:
        try:
            self._threads.append(start_thread(self._name, self._work, self._failed))
            self._idle += 1
        except RuntimeError:  # there can be no more threads, so jobs must wait their turn
            if not self._threads:
                raise

    def _work(self) -> None:
        while job := self._take():
            _try(job, self._failed)
            del job
            with self._changed:
                self._idle += 1
                if self._latest == threading.get_ident():
                    self._next_at = 0.0
                    if self._is_timed and not self._jobs:
                        self._changed.notify_all()

    def _take(self) -> Job | None:
        with self._changed:
            while not self._jobs or (seconds := self._next_at - time.monotonic()) > 0:
                if self._is_closed and not self._jobs:
                    self._changed.notify_all()
                    return None
                if self._jobs and not self._is_timed:
                    self._is_timed = True
                    self._changed.wait(seconds)
                    self._is_timed = False
                else:
                    self._changed.wait()
            self._idle -= 1
            self._latest, self._next_at = threading.get_ident(), time.monotonic() + self._patience
            job = self._jobs.popleft()
            if self._jobs:
                self._call_thread()
            return job


def _try(job: Job, failed: Failed) -> None:
    try:
        job()
    except BaseException as error:
        failed(error)
