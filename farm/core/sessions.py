"""Each worker's session: which frames count, who has fallen silent, and what is acknowledged."""

from collections.abc import Hashable
from typing import Any

from ..protocol import Ack, Cancel, Frame, Link, Reset
from .pool import Pool
from .records import Worker

REPORTS_A_SECOND = 200  # from the whole pool, which sets each worker's pace
ANSWER_SECONDS = 3.0  # for a worker that is probed


class Sessions:
    def __init__(self, pool: Pool, timeout: float) -> None:
        self._pool, self.timeout = pool, timeout
        self.clock = 0.0  # runs only while the driver does
        self._peers: dict[Hashable, Worker] = {}
        self._ready_frames: list[tuple[Hashable, Frame]] = []
        self._probed: dict[Worker, float] = {}

    def worker_at(self, peer: Hashable) -> Worker | None:
        return self._peers.get(peer)

    def open(self, worker: Worker, peer: Hashable, session: int) -> None:
        self._peers.pop(worker.peer, None)
        self._peers[peer] = worker
        worker.peer, worker.link, worker.outbox, worker.saved = peer, Link(session), [], 0
        worker.unwritten.clear()
        worker.uploading.clear()
        for accepted in worker.placing.values():
            accepted.frame = 1  # it will be reported again, and must not seem saved

    def accept(self, worker: Worker | None, peer: Hashable, frame: Frame) -> bool:
        """Whether a frame's messages count. One that shows a gap is answered with `Reset`."""
        if worker and frame.session <= worker.link.session and worker.link.is_stale(frame):
            return False
        if worker is None or frame.session > worker.link.session or not worker.link.accept(frame):
            self.reset(peer, frame.session)
            return False
        worker.heard = self.clock
        self._pool.workers.move_to_end(worker.name)
        self._probed.pop(worker, None)
        self._pool.speaking[worker] = None
        return True

    def reset(self, peer: Hashable, session: int) -> None:
        self._ready_frames.append((peer, Frame(session, 0, [Reset()])))

    def send_alone(self, worker: Worker, message: Any) -> None:
        """In a frame of its own, so that large ones are encrypted, sent and stored in overlap."""
        if worker.peer is not None:
            self._ready_frames.append((worker.peer, worker.link.stamp([message])))

    def close(self, worker: Worker) -> None:
        self._peers.pop(worker.peer, None)
        self._probed.pop(worker, None)
        worker.peer = None

    def probe(self, worker: Worker) -> None:
        """Have this worker count as silent unless it answers soon."""
        self._probed.setdefault(worker, self.clock)
        self._pool.send(worker, Cancel((), kill=False))

    def next_silent(self) -> tuple[Worker, str] | None:
        """A worker to write off, and why."""
        longest = next(iter(self._pool.workers.values()), None)
        if longest and self.clock - longest.heard > self.timeout:
            return longest, f"it was silent for {self.timeout:g} s"
        for worker, asked in self._probed.items():
            if self.clock - asked > ANSWER_SECONDS:
                return worker, "its pilot ended"
        return None

    def frames(self) -> list[tuple[Hashable, Frame]]:
        """All that there is to send."""
        pool, frames, self._ready_frames = self._pool, self._ready_frames, []
        pace = min(max(0.1, len(pool.workers) / REPORTS_A_SECOND), self.timeout / 4)
        for worker in pool.speaking:
            if worker.peer is not None:
                messages, worker.outbox = worker.outbox, []
                messages.append(_acknowledgement(worker, pace))
                frames.append((worker.peer, worker.link.stamp(messages)))
        pool.speaking.clear()
        return frames


def _acknowledgement(worker: Worker, pace: float) -> Ack:
    """An upload is heard only once it is on disk, so a slow disk slows the sender."""
    heard = worker.unwritten[0] - 1 if worker.unwritten else worker.link.heard
    if not worker.doubts:
        oldest = next(iter(worker.placing.values()), None)
        worker.saved = oldest.frame - 1 if oldest else worker.link.heard
    return Ack(heard, worker.saved, pace)
