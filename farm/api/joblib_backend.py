"""joblib's view of a `Master`."""

from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, Protocol

import joblib


class Submitter(Protocol):
    """As much of a `Master` as joblib needs."""

    @property
    def slots(self) -> int: ...

    def submit(self, fn: Callable[[], Any], /) -> Future[Any]: ...


class FarmBackend(joblib.ParallelBackendBase):  # type: ignore[misc]
    supports_retrieve_callback = True
    default_n_jobs = -1

    def __init__(self, master: Submitter) -> None:
        super().__init__(nesting_level=0)
        self._master = master
        self._futures: set[Future[Any]] = set()

    def effective_n_jobs(self, n_jobs: int | None) -> int:
        # At 1, joblib would run the jobs in this process.
        return n_jobs if n_jobs and n_jobs > 0 else max(2, self._master.slots)

    def submit(self, func: Callable[[], Any], callback: Any = None) -> Future[Any]:
        future = self._master.submit(func)
        self._futures.add(future)
        future.add_done_callback(self._futures.discard)
        if callback:
            future.add_done_callback(callback)
        return future

    def retrieve_result_callback(self, out: Future[Any]) -> Any:
        return out.result()

    def abort_everything(self, ensure_ready: bool = True) -> None:
        for future in list(self._futures):
            future.cancel()

    def get_nested_backend(self) -> tuple[Any, None]:
        return joblib.parallel.SequentialBackend(nesting_level=1), None  # a job has one slot


def configure(master: Submitter) -> Any:
    return joblib.parallel_config(backend=FarmBackend(master), n_jobs=-1)
