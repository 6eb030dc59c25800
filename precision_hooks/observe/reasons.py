"""Why a stretch of the run is watched, and at which steps.

To add a reason, name it here, say in `Scheduler` when its window opens, and put it in the `watches` of some probes.
"""

from enum import Enum, auto

_FIRST_LOOK = 100  # looks double from here, since a run changes fastest at its start
_FIRST_AVERAGE_STEP = 20  # the weights have left an average behind, and runs that only try the code have ended
_SECOND_AVERAGE_STEP = 1000  # most averages that start late have started
_AVERAGE_GROWTH = 4


class Reason(Enum):
    FIRST_STEPS = auto()  # the first `watch_steps` steps
    EVALUATION = auto()  # the first passes of each kind without gradients
    LONGER_INPUT = auto()  # a batch that is much longer than those watched so far
    LATER_LOOK = auto()  # one pass, every `watch_every` steps
    NON_FINITE = auto()  # a few steps after an inf or NaN, to find its op if it comes again
    AVERAGES = auto()  # the ops between two steps, where moving averages are updated


def next_look(after: int, watch_every: int) -> int:
    """The first step after this one that gets a later look: 100, 200, 400, ..., then each multiple of `watch_every`."""
    early = _FIRST_LOOK
    while early <= after:
        early *= 2
    return min(early, watch_every) if after < watch_every else (after // watch_every + 1) * watch_every


def next_average_step(after: int, *, has_average: bool) -> int:
    """20, 1,000, 4,000, and so on. A 16-bit average that has been seen is followed closely, as its decay may rise."""
    if after < _FIRST_AVERAGE_STEP:
        return _FIRST_AVERAGE_STEP
    return 2 * after if has_average else max(_SECOND_AVERAGE_STEP, _AVERAGE_GROWTH * after)
