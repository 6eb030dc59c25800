"""The phases of a guard, and the ways between them."""

from enum import Enum, auto


class Phase(Enum):
    SETUP = auto()  # the options are applied, and there is no model yet
    READY = auto()  # a model has passed the checks that need no step
    WATCHING = auto()  # the first steps are watched closely
    MONITORING = auto()  # later steps get light checks
    FINISHED = auto()  # training has ended; the options that change the run still hold
    DISABLED = auto()  # nothing is checked; those options hold here too
    CLOSED = auto()  # everything is put back


_ENDS = {Phase.DISABLED, Phase.CLOSED}
TRANSITIONS = {
    Phase.SETUP: {Phase.READY, Phase.FINISHED, *_ENDS},
    Phase.READY: {Phase.WATCHING, Phase.FINISHED, *_ENDS},
    Phase.WATCHING: {Phase.MONITORING, Phase.FINISHED, *_ENDS},
    Phase.MONITORING: {Phase.FINISHED, *_ENDS},
    Phase.FINISHED: _ENDS,
    Phase.DISABLED: {Phase.CLOSED},
    Phase.CLOSED: set(),
}


class Lifecycle:
    """Only the guard moves it on. Its other parts read it."""

    def __init__(self) -> None:
        self.phase = Phase.SETUP

    @property
    def is_early(self) -> bool:
        """Whether a finding may still stop the run."""
        return self.phase in (Phase.SETUP, Phase.READY, Phase.WATCHING)

    @property
    def is_checking(self) -> bool:
        return self.phase not in _ENDS

    def enter(self, phase: Phase) -> bool:
        """Returns False, and stays, where the table has no such way: events may come twice, or after the end."""
        if is_allowed := phase in TRANSITIONS[self.phase]:
            self.phase = phase
        return is_allowed
