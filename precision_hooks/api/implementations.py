"""`compare_implementations`: do two implementations differ by rounding or by a bug, and where?"""

import re
from collections.abc import Callable, Mapping, Sequence
from itertools import count
from typing import Any

import torch

from ..errors import PrecisionValueError
from ..parity.arguments import by_name
from ..parity.comparison import ImplementationRuns
from ..parity.names import Renames
from ..parity.runs import Implementation
from ..parity.summary import summarize_runs
from ..report.parity import Parity
from ..util.progress import progress_line


def compare_implementations(
    reference: Callable[..., Any],
    candidate: Callable[..., Any],
    args: Sequence[Any] | torch.Tensor = (),
    kwargs: Mapping[str, Any] | None = None,
    *,
    names: Mapping[str, str] | Mapping[re.Pattern[str], str] | None = None,
) -> Parity:
    """Say whether two modules or functions agree, with no tolerance to choose.

    Each is called several times: as it is, under your autocast if any, and in float32. Every call starts from the same
    random state and gets its own copy of the arguments. If the output requires grad, the backward passes are compared
    too. Weights, buffers, `.grad` and the random state are afterwards as before.

    Args:
        names: Regular expressions and their replacements, which turn the reference's names of modules and weights into
            the candidate's. They are applied in order, as by `re.sub`.
    """
    for label, function in (("reference", reference), ("candidate", candidate)):
        if not callable(function):
            raise PrecisionValueError(f"the {label} must be a module or a function, not {type(function).__name__}")
    args = (args,) if isinstance(args, torch.Tensor) else args
    if not isinstance(args, tuple | list):
        raise PrecisionValueError(f"args must be a tuple, not {type(args).__name__}; pass a dict of them as kwargs")
    if not isinstance(kwargs, Mapping | None):
        raise PrecisionValueError(f"kwargs must be a mapping, not {type(kwargs).__name__}")
    renames, numbers = _checked_names(names), count(1)
    named = by_name(reference, args)
    ours = Implementation("the reference", reference, named, kwargs or {})
    theirs = Implementation("the candidate", candidate, named, kwargs or {})
    with progress_line() as show:
        runs = ImplementationRuns(ours, theirs, renames, lambda words: show(f"run {next(numbers)}: {words}"))
        return summarize_runs(runs, runs.judge(), renames)


def _checked_names(names: object) -> Renames:
    if not isinstance(names, Mapping | None):
        raise PrecisionValueError("names must map regular expressions to their replacements, such as {'^net': 'model'}")
    renames = []
    for pattern, replacement in (names or {}).items():
        try:
            re.compile(pattern).sub(replacement, "")
        except (re.error, TypeError, IndexError) as error:
            raise PrecisionValueError(
                f"names: cannot replace {pattern!r:.80} by {replacement!r:.80}: {error}"
            ) from None
        renames.append((re.compile(pattern), replacement))
    return renames
