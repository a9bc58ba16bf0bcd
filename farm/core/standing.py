"""How far a worker is trusted, and every way in which that can change."""

from enum import Enum, auto


class Standing(Enum):
    WORKING = "working"
    SUSPECT = "suspect"  # it has only failed, so it is lent nothing
    ON_TRIAL = "on trial"  # one of its failures is being tried on a worker that has succeeded
    CLEARED = "cleared"  # that task failed there too
    BENCHED = "benched"  # that task succeeded there
    LEAVING = "leaving"
    GONE = "gone"


class Change(Enum):
    JOINED_ON_BENCHED_HOST = auto()
    KEPT_FAILING = auto()
    DOUBT_LIFTED = auto()  # it succeeded, or no other worker could show whose fault it is
    TRIAL_BEGAN = auto()
    TRIAL_CALLED_OFF = auto()
    TRIAL_FAILED = auto()
    TRIAL_SUCCEEDED = auto()
    DISMISSED = auto()
    LEFT = auto()


# A change that is not listed for a standing leaves it as it is.
TRANSITIONS: dict[tuple[Standing, Change], Standing] = {
    (Standing.WORKING, Change.JOINED_ON_BENCHED_HOST): Standing.BENCHED,
    (Standing.WORKING, Change.KEPT_FAILING): Standing.SUSPECT,
    (Standing.SUSPECT, Change.DOUBT_LIFTED): Standing.WORKING,
    (Standing.SUSPECT, Change.TRIAL_BEGAN): Standing.ON_TRIAL,
    (Standing.SUSPECT, Change.TRIAL_FAILED): Standing.CLEARED,
    (Standing.ON_TRIAL, Change.DOUBT_LIFTED): Standing.WORKING,
    (Standing.ON_TRIAL, Change.TRIAL_CALLED_OFF): Standing.SUSPECT,
    (Standing.ON_TRIAL, Change.TRIAL_FAILED): Standing.CLEARED,
    (Standing.ON_TRIAL, Change.TRIAL_SUCCEEDED): Standing.BENCHED,
    **{(s, Change.DISMISSED): Standing.LEAVING for s in Standing if s is not Standing.GONE},
    **{(s, Change.LEFT): Standing.GONE for s in Standing},
}
USABLE = Standing.WORKING, Standing.CLEARED
