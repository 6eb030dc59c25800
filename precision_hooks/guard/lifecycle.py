"""The phases of a guard, and the ways between them."""

from enum import Enum, auto


class GuardPhase(Enum):
    SETUP = auto()  # the options are applied, and there is no model yet
    READY = auto()  # a model has passed the checks that need no step
    WATCHING = auto()  # the first steps are watched closely
    MONITORING = auto()  # later steps get light checks
    FINISHED = auto()  # training has ended; the options that change the run still hold
    DISABLED = auto()  # nothing is checked; those options hold here too
    CLOSED = auto()  # everything is put back


_ENDS = {GuardPhase.DISABLED, GuardPhase.CLOSED}
TRANSITIONS = {
    GuardPhase.SETUP: {GuardPhase.READY, GuardPhase.FINISHED, *_ENDS},
    GuardPhase.READY: {GuardPhase.WATCHING, GuardPhase.FINISHED, *_ENDS},
    GuardPhase.WATCHING: {GuardPhase.MONITORING, GuardPhase.FINISHED, *_ENDS},
    GuardPhase.MONITORING: {GuardPhase.FINISHED, *_ENDS},
    GuardPhase.FINISHED: _ENDS,
    GuardPhase.DISABLED: {GuardPhase.CLOSED},
    GuardPhase.CLOSED: set(),
}


class Lifecycle:
    """Only the guard moves it on. Its other parts read it."""

    def __init__(self) -> None:
        self.phase = GuardPhase.SETUP

    @property
    def is_early(self) -> bool:
        """Whether a finding may still stop the run."""
        return self.phase in (GuardPhase.SETUP, GuardPhase.READY, GuardPhase.WATCHING)

    @property
    def is_checking(self) -> bool:
        return self.phase not in _ENDS

    def enter(self, phase: GuardPhase) -> bool:
        """Returns False, and stays, where the table has no such way: events may come twice, or after the end."""
        if is_allowed := phase in TRANSITIONS[self.phase]:
            self.phase = phase
        return is_allowed
