"""The package's exceptions and its warning."""

import difflib
import sys
from collections.abc import Iterable
from typing import Any


class PrecisionError(Exception):
    """The base of every error of this package. One raised for findings holds their `Report` in `.report`."""

    def __init__(self, message: str, report: Any = None) -> None:
        super().__init__(message)
        self.report = report
        self.printed = False
        self.shown = message  # in the traceback that ends the program, where it may be in colour

    def __str__(self) -> str:
        """Short in the traceback that ends the program, so that a thousand ranks do not all repeat the findings."""
        if getattr(sys, "last_value", None) is not self:
            return super().__str__()
        return "the run stops for the findings that rank 0 has printed" if self.printed else self.shown


class PrecisionValueError(PrecisionError, ValueError):
    """A bad argument, option or file, or tensors that `validate_param_dtypes` refuses."""


class PrecisionRuntimeError(PrecisionError, RuntimeError):
    """A device that cannot do what was asked, or findings that stop a run."""


class PrecisionWarning(UserWarning):
    """A finding that does not stop the run."""

    shown = ""

    def __format__(self, spec: str) -> str:
        """`warnings` prints this, which may be in colour, and filters by the plain text."""
        return format(self.shown or str(self), spec)


class CannotCheck(Exception):
    """A known limit, not a bug: the message becomes a `not_checked` entry, without a warning."""


def add_note(error: BaseException, text: str) -> None:
    """`error.add_note`, which Python 3.10 lacks. There, only pytest and some debuggers show the notes."""
    notes = vars(error).setdefault("__notes__", [])
    if text not in notes:
        notes.append(text)


def unknown(what: str, given: object, valid: Iterable[str], *, list_all: bool = True) -> PrecisionValueError:
    """The error for a name that is not among the valid ones, with the nearest spelling."""
    choices = list(valid)
    text = str(given)[:100]
    message = f"unknown {what} {text if isinstance(given, str) else given!r:.120}."
    if nearest := difflib.get_close_matches(text.strip().lower(), choices, n=1, cutoff=0.5):
        message += f" Did you mean {nearest[0]!r}?"
    if list_all:
        message += f" Valid values: {', '.join(choices)}."
    return PrecisionValueError(message)
