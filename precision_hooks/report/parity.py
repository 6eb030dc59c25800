"""What `compare_implementations` returns, as values, as text and as a page."""

import math
import numbers
import textwrap
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Final, Literal

from ..errors import PrecisionRuntimeError, PrecisionValueError
from ..util.names import printable, summarize
from .page import HasPage, render_verdict
from .parity_chart import gap_chart
from .text import NATS, NOT_MEASURED, RELATIVE, Grid, aligned, percent

Verdict = Literal["identical", "rounding", "less-exact", "different"]
Where = Literal["weights", "forward", "backward"]
IDENTICAL: Final = "identical"
ROUNDING: Final = "rounding"
LESS_EXACT: Final = "less-exact"
DIFFERENT: Final = "different"
WEIGHTS: Final = "weights"
FORWARD: Final = "forward"
BACKWARD: Final = "backward"

_MOST_LINES = 29
_WIDTH = 118
_GRADIENTS_SHOWN = _KINDS_OF_WEIGHT_SHOWN = 3
_COLUMNS = ("gap", "in float32", "reference's error", "candidate's error")
_LEGEND = {
    "gap": "between the two, each run as it is",
    "in float32": "between the two, each run in float32. A bug shows here, and rounding does not",
    "reference's error": "between the reference as it is and in float32",
    "candidate's error": "the same for the candidate",
}


@dataclass(frozen=True)
class Gaps:
    """A gap is between the two implementations, and an error is from float32. What was not measured is None."""

    gap: float | None
    float32_gap: float | None
    reference_error: float | None
    candidate_error: float | None

    def cells(self, unit: str = RELATIVE) -> tuple[str, ...]:
        figures = self.gap, self.float32_gap, self.reference_error, self.candidate_error
        return tuple(figure(each, unit) for each in figures)


@dataclass(frozen=True, repr=False, kw_only=True)
class Parity(Gaps, HasPage):
    """Whether two implementations agree. Its own four figures are the output's, in `unit`; all others are relative."""

    verdict: Verdict
    where: Where | None = None
    first: str | None = None  # empty for the outermost module, and for code outside any
    first_kind: str = ""  # that module's class
    evidence: str = ""
    unit: str = RELATIVE
    modules: Mapping[str, Gaps] = field(default_factory=dict)  # in the order in which they returned
    gradient: Gaps | None = None  # of all parameters and arguments together
    gradients: Mapping[str, Gaps] = field(default_factory=dict)
    weights: Mapping[str, str] = field(default_factory=dict)  # those that differ, and how
    remarks: Sequence[str] = ()
    not_checked: list[str] = field(default_factory=list)

    def check(self, tolerance: float | None = None) -> None:
        """Raise for "different", and for "less-exact" unless the candidate's error is within the tolerance."""
        __tracebackhide__ = True  # pytest shows the caller's line
        check_tolerance(tolerance)
        errors = [self.candidate_error]
        if self.where == BACKWARD and self.gradient is not None:
            errors.append(self.gradient.candidate_error)
        is_within = tolerance is not None and all(each is not None and each <= tolerance for each in errors)
        if self.verdict == DIFFERENT or (self.verdict == LESS_EXACT and not is_within):
            raise PrecisionRuntimeError(str(self))

    def __str__(self) -> str:
        head = [printable(self._headline()), *labelled(self._summary())]
        table = ["", *aligned(self._grid(self._telling_modules()))]
        rest = labelled([("not checked", entry) for entry in self.not_checked])
        return fit([*head, *table, *(["", *rest] if rest else [])])

    __repr__ = __str__

    def _page(self, *, as_fragment: bool) -> str:
        curves = {name: (each.gap, each.float32_gap) for name, each in self.modules.items()}
        chart = gap_chart(curves, self._first_module())
        telling = self._telling_modules()
        grid = self._grid([*telling, *(name for name in self.modules if name not in telling)])
        is_bad = self.verdict in (LESS_EXACT, DIFFERENT)
        parts = self._headline(), self._summary(), chart, grid, _LEGEND, self.not_checked
        return render_verdict("Two implementations", *parts, is_bad=is_bad, as_fragment=as_fragment)

    def _headline(self) -> str:
        same = "the same in float32, " if self.float32_gap is not None else ""
        if self.verdict == IDENTICAL:
            return f"identical: the outputs{' and the gradients' if self.gradient else ''} are equal, bit for bit"
        if self.verdict == ROUNDING:
            if self.candidate_error is None:
                return "rounding: the gap is no larger than rounding makes it"
            return f"rounding: {same}{'and ' if same else ''}the candidate is about as exact as the reference"
        if self.verdict == LESS_EXACT:
            return f"less-exact: {same}{'but ' if same else ''}the candidate rounds more than the reference"
        if not same:
            return "different: the gap is far more than rounding makes it, so this is a bug and not precision"
        return "different: they differ in float32 too, so this is a bug and not precision"

    def _summary(self) -> list[tuple[str, str]]:
        lines = []
        if self.where == WEIGHTS:
            lines.append(("starts", f"in the weights, at {self.first}"))
        elif self.where is not None:
            place = f"{self.first} ({self.first_kind})" if self.first else "the outermost code"
            lines.append(("starts", f"in the {self.where} pass, in {place}"))
        if self.evidence:
            lines.append(("evidence", self.evidence))
        kinds: dict[str, list[str]] = {}
        for name in sorted(self.weights, key=lambda name: name != self.first):
            kinds.setdefault(self.weights[name], []).append(name)
        shown = list(kinds.items())[:_KINDS_OF_WEIGHT_SHOWN]
        lines += [("weights", f"{summarize(names, 90)}: {how}") for how, names in shown]
        if len(kinds) > len(shown):
            lines.append(("weights", f"{len(self.weights) - sum(len(names) for _, names in shown):,} more differ"))
        return [*lines, *(("note", remark) for remark in self.remarks)]

    def _first_module(self) -> str | None:
        if self.first is None or self.where != WEIGHTS:
            return self.first
        return self.first.rpartition(".")[0]

    def _telling_modules(self) -> list[str]:
        """Those around the start of a forward gap, or else the one where the candidate is at its worst."""
        names, first = [name for name in self.modules if name], self._first_module()
        if first in names and self.where != BACKWARD:
            at = names.index(first)
            before = [name for name in names[:at] if not name.startswith(f"{first}.")]
            return [*before[-1:], *names[at : at + 2]]

        def times_worse(name: str) -> float:
            each = self.modules[name]
            return (each.candidate_error or 0) / each.reference_error if each.reference_error else 0.0

        return [max(names, key=times_worse)] if names and self.verdict == ROUNDING else []

    def _grid(self, modules: Sequence[str]) -> Grid:
        rows = [("the output", *self.cells(self.unit))]
        if self.gradient is not None:
            rows.append(("all gradients", *self.gradient.cells()))
        if self.where == BACKWARD:
            rows += [(f"gradient of {name}", *self.gradients[name].cells()) for name in self._telling_gradients()]
        rows += [(name, *self.modules[name].cells()) for name in modules if name]
        return Grid(("what", *_COLUMNS), rows, len(rows))

    def _telling_gradients(self) -> list[str]:
        inside = [name for name in self.gradients if self.first and name.startswith(f"{self.first}.")]
        return sorted(inside or self.gradients, key=lambda name: -(self.gradients[name].gap or 0))[:_GRADIENTS_SHOWN]


def check_tolerance(tolerance: object) -> None:
    is_number = isinstance(tolerance, numbers.Real) and not isinstance(tolerance, bool)
    if tolerance is not None and not (is_number and 0 < float(tolerance) < math.inf):  # type: ignore[arg-type]
        raise PrecisionValueError(f"the tolerance must be a number above 0, not {tolerance!r:.60}")


def figure(value: float | None, unit: str = RELATIVE) -> str:
    """Small figures are told apart by their exponent, and large relative ones read best in percent."""
    if value is None:
        return NOT_MEASURED
    if not math.isfinite(value):
        return "inf or NaN"
    if not value:
        return "0"
    digits = f"{value:.2g}" if value >= 1e-3 else f"{value:.1e}".replace("e-0", "e-")
    if unit == NATS:
        return f"{digits} nats"
    return percent(value) if value >= 1e-3 else digits


def labelled(pairs: Sequence[tuple[str, str]]) -> list[str]:
    def lines(label: str, words: str) -> Iterator[str]:
        indents = {"initial_indent": f"  {label + ':':13}", "subsequent_indent": " " * 15}
        yield from textwrap.wrap(printable(words), _WIDTH, break_on_hyphens=False, break_long_words=False, **indents)  # type: ignore[arg-type]

    return [line for label, words in pairs for line in lines(label, words)]


def fit(lines: list[str]) -> str:
    """On one screen."""
    if len(lines) > _MOST_LINES:
        lines = [*lines[: _MOST_LINES - 1], "  (`.not_checked` has the rest)"]
    return "\n".join(lines)
