"""Where the loop's slow work is done. What comes of it is posted back to the loop."""

from collections.abc import Iterable
from typing import Protocol

from ..threads import Failed, Job, Lane, PatientLane

# The jobs of a lane run one after another, but for lookups, of which a slow one must not hold up
# the rest. Each group of pilots has a lane too.
LOADING = "loading"  # `farm add`
LOOKUPS = "lookups"  # the inputs of tasks whose gate has opened
SERVING = "serving"  # reading inputs for workers
UPLOADS = "uploads"  # writing and placing what attempts bring back
COPYING = "copying"  # placing the large ones
QUERIES = "queries"  # long ones
DELIVERY = "delivery"  # telling subscribers
NOTES = "notes"  # telling the user, whose terminal may be stopped
WORK_LANES = LOADING, LOOKUPS, SERVING, UPLOADS, COPYING, QUERIES  # of no use after the loop
_MOST_LOOKUPS, _LOOKUP_SECONDS = 16, 0.02


def lane_of(group: str) -> str:
    return f"pilots-{group}"


class Background(Protocol):
    def run(self, lane: str, job: Job) -> None:
        """From any thread. An exception from `job` ends the run."""


class Threads:
    """A `Background` whose threads are started as they are needed."""

    def __init__(self, failed: Failed, groups: Iterable[str]) -> None:
        names = *WORK_LANES, DELIVERY, NOTES, *map(lane_of, groups)
        self._lanes: dict[str, Lane | PatientLane] = {
            LOOKUPS: PatientLane(LOOKUPS, failed, _MOST_LOOKUPS, _LOOKUP_SECONDS),
            **{name: Lane(name, failed) for name in names if name != LOOKUPS},
        }

    def run(self, lane: str, job: Job) -> None:
        self._lanes[lane].run(job)

    def close_all(self) -> None:
        for lane in self._lanes:
            self.close(lane, finish=True)

    def close(self, lane: str, finish: bool) -> None:
        """Waits for the jobs that run; with `finish`, also for those that have not begun."""
        self._lanes[lane].close(finish)
