"""What `recommend_precision` returns, as values, as text and as a page."""

import math
from dataclasses import dataclass
from typing import Any

from ..util.names import printable
from .page import render_plans
from .table import FLOAT16_LIMIT, amount, number, percent

_COLUMNS = ("precision", "float32 modules", "error", "float32 FLOPs", "float16's range")
_WIDTH = 48  # of the modules' column. Longer patterns get a line of their own


@dataclass(frozen=True)
class Plan:
    """A precision with some modules in float32. Its figures are from a run of it."""

    precision: str
    fp32_modules: list[str]
    error: float  # in the recommendation's unit; infinite if the output is not finite
    float32_flops: float  # the share of the matmuls', convolutions' and attention's
    largest: float | None = None  # of its float16 values
    findings: tuple[str, ...] = ()  # the rules' names

    @property
    def options(self) -> dict[str, Any]:
        """For `PrecisionGuard`, `guard_accelerator`, `guard_model` or a config file."""
        return {"precision": self.precision} | ({"fp32_modules": list(self.fp32_modules)} if self.fp32_modules else {})

    def suffices(self, tolerance: float | None) -> bool:
        return math.isfinite(self.error) and not self.findings and self.error <= (tolerance or math.inf)


@dataclass(frozen=True, repr=False)
class Recommendation:
    plans: list[Plan]  # from cheap to exact
    best: Plan
    unit: str
    tolerance: float | None
    spelling: str  # of the best plan
    notes: tuple[str, ...] = ()

    def __str__(self) -> str:
        rows = self._rows()
        width = max(len(row[1]) for row in rows if len(row[1]) <= _WIDTH)
        lines = []
        for plan, (precision, modules, *figures) in zip([None, *self.plans], rows, strict=True):
            mark, is_long = "> " if plan is self.best else "  ", len(modules) > width
            shown = "(below)" if is_long else modules
            lines.append("{}{:12}{:{}}  {:>14}{:>15}{:>19}".format(mark, precision, shown, width, *figures).rstrip())
            lines += [f"{'':14}{modules}"] * is_long
        return "\n".join(map(printable, [*lines, "", *self._paragraphs()]))

    __repr__ = __str__

    def to_html(self) -> str:
        """One self-contained page."""
        return self._page(as_fragment=False)

    def _repr_html_(self) -> str:
        return self._page(as_fragment=True)

    def _page(self, *, as_fragment: bool) -> str:
        best = self.plans.index(self.best)
        return render_plans("Precisions", self._rows(), best, self._paragraphs(), as_fragment=as_fragment)

    def _rows(self) -> list[tuple[str, ...]]:
        def row(plan: Plan) -> tuple[str, ...]:
            error = amount(plan.error, self.unit) + " !" * bool(plan.findings and math.isfinite(plan.error))
            used = "" if plan.largest is None else "harmless overflow" if plan.suffices(None) else "overflows"
            if plan.largest is not None and plan.largest <= FLOAT16_LIMIT:
                used = f"{number(plan.largest)} ({percent(plan.largest / FLOAT16_LIMIT)})"
            return plan.precision, " ".join(plan.fp32_modules) or "-", error, percent(plan.float32_flops), used

        return [_COLUMNS, *map(row, self.plans)]

    def _paragraphs(self) -> list[str]:
        scaler = " 16-mixed needs a loss scaler to train." * any(plan.precision == "16-mixed" for plan in self.plans)
        limits = f"This is from one batch, and from the forward pass only.{scaler}"
        rules = dict.fromkeys(rule for plan in self.plans if math.isfinite(plan.error) for rule in plan.findings)
        marked = [f"! marks a plan with a finding: {', '.join(rules)}."] * bool(rules)
        return [self._verdict(), f"Use: {self.spelling}", *marked, *self.notes, limits]

    def _verdict(self) -> str:
        best = self.best
        if best.precision == "32-true":
            return f"No 16-bit plan that was tried is {'within the tolerance' if self.tolerance else 'sound'}."
        if self.tolerance:
            return f"The cheapest plan within {amount(self.tolerance, self.unit)} is {_name(best)}."
        others = [plan for plan in self.plans if plan.error < best.error / 1.2 and plan.float32_flops < 1]
        sound = (plan for plan in others if plan.suffices(None))
        gain = min(sound, key=lambda plan: (plan.error > best.error / 2, plan.float32_flops), default=None)
        offer = gain and f"; {_name(gain)} would cut its error to {amount(gain.error, self.unit)}"
        return f"The cheapest sound plan is {_name(best)}{offer or ''}."


def _name(plan: Plan) -> str:
    modules = " ".join(plan.fp32_modules)
    part = modules if len(modules) <= _WIDTH else f"{percent(plan.float32_flops)} of the FLOPs"
    return plan.precision + f" with {part} in float32" * bool(modules)
