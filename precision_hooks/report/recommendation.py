"""What `recommend_precision` returns, as values, as text and as a page."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from ..policy.formats import FLOAT16
from ..util.names import printable
from ..util.patterns import Patterns
from .page import HasPage, render_plans
from .text import amount, number, percent

_WIDTH = 48  # of the modules' column. Longer patterns get a line of their own
_NAME_COLUMNS = 2  # the first columns are set flush left
_CLEARLY_BETTER = 1.2  # times less error, for a plan to be offered beside the best
_NEGLIGIBLE = 1e-4  # an error below this is not worth a dearer plan
_MUCH_BETTER = 2.0  # such a plan is offered first


@dataclass(frozen=True)
class ModuleFilter:
    """A `module_filter_fn` for torchao, which pickles."""

    patterns: Patterns

    def __call__(self, module: object, name: str) -> bool:
        return self.patterns.match([name])


@dataclass(frozen=True)
class Plan:
    """A precision with some modules in float32 or in fp8. Its figures are from a run of it."""

    precision: str
    fp32_modules: list[str]
    error: float  # in the recommendation's unit; infinite if the output is not finite
    float32_flops: float  # the share of the matmuls', convolutions' and attention's
    largest: float | None = None  # of its float16 values
    findings: tuple[str, ...] = ()  # the rules' names
    gradient_error: float | None = None  # relative, of all parameters' gradients; None if they were not measured
    fp8_modules: list[str] = field(default_factory=list)  # patterns of the layers that torchao converts
    fp8_flops: float = 0.0
    cast: str = ""  # the code that has to cast the weights first, if any does

    @property
    def options(self) -> dict[str, Any]:
        """For `PrecisionGuard`, `guard_accelerator`, `guard_model` or a config file."""
        return {"precision": self.precision} | ({"fp32_modules": list(self.fp32_modules)} if self.fp32_modules else {})

    @property
    def module_filter_fn(self) -> Callable[[object, str], bool]:
        """For torchao's `convert_to_float8_training`, or as the `module_filter_func` of Accelerate's recipe."""
        return ModuleFilter(Patterns(self.fp8_modules))

    @property
    def fp8_code(self) -> str:
        """The same filter and its two uses, as code that needs nothing of this package."""
        if not self.fp8_modules:
            return ""
        regexes = [pattern.removeprefix("re:^").removesuffix("$") for pattern in self.fp8_modules]
        lines = [
            f'    r"{regex}",' if regex.isprintable() and '"' not in regex else f"    {regex!r}," for regex in regexes
        ]
        return _FP8_CODE.format("\n".join(lines))

    def suffices(self, tolerance: float | None, gradient_tolerance: float | None = None) -> bool:
        """Whether it is finite, has no finding, and is within the tolerances."""
        errors = [(self.error, tolerance), (self.gradient_error or 0.0, gradient_tolerance)]
        return not self.findings and all(math.isfinite(error) and error <= (most or math.inf) for error, most in errors)

    def after_cast(self, how: str) -> str:
        """`how` to apply it, with the cast that has to come first."""
        if not self.cast:
            return how
        inputs = "" if self.cast.startswith("for ") else " with its float inputs likewise,"
        return f"first `{self.cast}`,{inputs} then {how}"


_FP8_CODE = """\
import re

FP8_LAYERS = [
{}
]

def module_filter_fn(module, name):
    return any(re.fullmatch(pattern, name) for pattern in FP8_LAYERS)

# With torchao, before the model is wrapped or compiled:
from torchao.float8 import convert_to_float8_training
convert_to_float8_training(model, module_filter_fn=module_filter_fn)

# Or with Accelerate:
# from accelerate.utils import AORecipeKwargs
# recipe = AORecipeKwargs(module_filter_func=module_filter_fn, enable_fsdp_float8_all_gather=False)
# accelerator = Accelerator(mixed_precision="fp8", kwargs_handlers=[recipe])"""


class _Column(NamedTuple):
    title: str
    cell: Callable[[Plan], str]
    is_shown: bool = True


@dataclass(frozen=True, repr=False)
class Recommendation(HasPage):
    plans: list[Plan]  # from cheap to exact
    best: Plan
    unit: str
    tolerance: float | None
    spelling: str  # of the best plan
    notes: tuple[str, ...] = ()
    gradient_tolerance: float | None = None

    def __str__(self) -> str:
        lines = [*self._table_lines(), "", *self._paragraphs()]
        if self.best.fp8_code:
            lines += ["", *self.best.fp8_code.split("\n")]
        return "\n".join(map(printable, lines))

    __repr__ = __str__

    def _page(self, *, as_fragment: bool) -> str:
        best, code = self.plans.index(self.best), self.best.fp8_code
        return render_plans("Precisions", self._rows(), best, self._paragraphs(), as_fragment=as_fragment, code=code)

    def _table_lines(self) -> list[str]:
        rows = self._rows()
        shown = [[row[0], row[1] if len(row[1]) <= _WIDTH else "(below)", *row[2:]] for row in rows]
        widths = [max(map(len, column)) for column in zip(*shown, strict=True)]
        lines = []
        for plan, row, cells in zip([None, *self.plans], rows, shown, strict=True):
            padded = [
                cell.ljust(width) if at < _NAME_COLUMNS else cell.rjust(width)
                for at, (cell, width) in enumerate(zip(cells, widths, strict=True))
            ]
            lines.append(("> " if plan is self.best else "  ") + "   ".join(padded).rstrip())
            if cells[1] != row[1]:
                lines.append(f"{'':{widths[0] + 5}}{row[1]}")
        return lines

    def _rows(self) -> list[tuple[str, ...]]:
        plans, marks = self.plans, self._cast_marks()
        columns = [
            _Column("precision", lambda plan: plan.precision + marks.get(plan.cast, "")),
            _Column("float32 modules", lambda plan: " ".join(plan.fp32_modules) or "-"),
            _Column("error", self._error_cell),
            _Column("gradient's error", _gradient_cell, self._has_gradients),
            _Column("fp8 FLOPs", lambda plan: percent(plan.fp8_flops), any(plan.fp8_modules for plan in plans)),
            _Column("float32 FLOPs", lambda plan: percent(plan.float32_flops)),
            _Column("float16's range", _range_cell, any(plan.largest is not None for plan in plans)),
        ]
        columns = [column for column in columns if column.is_shown]
        return [tuple(column.title for column in columns), *(tuple(c.cell(plan) for c in columns) for plan in plans)]

    def _error_cell(self, plan: Plan) -> str:
        if plan.precision == "32-true" and math.isinf(plan.error):
            return "does not run"
        text = amount(plan.error, self.unit)
        return f"{text} !" if plan.findings and math.isfinite(plan.error) else text

    def _cast_marks(self) -> dict[str, str]:
        casts = dict.fromkeys(plan.cast for plan in self.plans if plan.cast)
        return {cast: f" [{at}]" for at, cast in enumerate(casts, 1)}

    @property
    def _has_gradients(self) -> bool:
        return any(plan.gradient_error is not None for plan in self.plans)

    def _paragraphs(self) -> list[str]:
        paragraphs = [self._verdict()]
        if self.best.suffices(None):
            paragraphs.append(f"Use: {self.spelling}")
        paragraphs += [f"{mark.strip()} needs `{cast}` first." for cast, mark in self._cast_marks().items()]
        rules = dict.fromkeys(rule for plan in self.plans if math.isfinite(plan.error) for rule in plan.findings)
        if rules:
            paragraphs.append(f"! marks a plan with a finding: {', '.join(rules)}.")
        return [*paragraphs, *self.notes, self._limits()]

    def _limits(self) -> str:
        limits = ["This is from one batch." if self._has_gradients else _FORWARD_ONLY]
        if any(plan.precision == "16-mixed" for plan in self.plans):
            measured = ", and was measured with one" if self._has_gradients else ""
            limits.append(f"16-mixed needs a loss scaler to train{measured}.")
        if any(plan.fp8_modules for plan in self.plans):
            limits.append("fp8 is torchao's tensorwise recipe, under bf16-mixed.")
        return " ".join(limits)

    def _verdict(self) -> str:
        best, within = self.best, self._tolerances()
        if best.precision == "32-true":
            demands = ["sound"] if not within or any(plan.findings for plan in self.plans) else []
            demands += [f"within {within}"] if within else []
            return f"No 16-bit plan that was tried is {' and '.join(demands)}."
        if within:
            has_lost_fp8 = not best.fp8_modules and any(plan.fp8_modules for plan in self.plans)
            lead = "No fp8 plan that was tried will do. " if has_lost_fp8 else ""
            return f"{lead}The cheapest plan within {within} is {_name(best)}."
        return f"The cheapest sound plan is {_name(best)}{self._offer()}."

    def _tolerances(self) -> str:
        parts = [amount(self.tolerance, self.unit)] if self.tolerance else []
        if self.gradient_tolerance:
            parts.append(f"{percent(self.gradient_tolerance)} in the gradient")
        return " and ".join(parts)

    def _offer(self) -> str:
        """The cheapest plan that does much better, in the gradient if that was measured: training feels only that."""

        def error(plan: Plan) -> float:
            return plan.error if plan.gradient_error is None else plan.gradient_error

        sound = [plan for plan in self.plans if plan.suffices(None) and plan.float32_flops < 1]
        for gain in (_MUCH_BETTER, _CLEARLY_BETTER) if error(self.best) > _NEGLIGIBLE else ():
            for plan in sound:
                if gain * error(plan) < error(self.best) and plan.gradient_error is not None:
                    return f"; {_name(plan)} would cut its gradient's error to {percent(plan.gradient_error)}"
                if gain * error(plan) < error(self.best):
                    return f"; {_name(plan)} would cut its error to {amount(plan.error, self.unit)}"
        return ""


_FORWARD_ONLY = "This is from one batch, and from the forward pass only."


def _gradient_cell(plan: Plan) -> str:
    if plan.gradient_error is None:
        return "not measured"
    return percent(plan.gradient_error) if math.isfinite(plan.gradient_error) else "inf or NaN"


def _range_cell(plan: Plan) -> str:
    if plan.largest is None:
        return ""
    if plan.largest <= FLOAT16.largest:
        return f"{number(plan.largest)} ({percent(plan.largest / FLOAT16.largest)})"
    return "harmless overflow" if plan.suffices(None) else "overflows"


def _name(plan: Plan) -> str:
    name = f"fp8 for {percent(plan.fp8_flops)} of the FLOPs" if plan.fp8_modules else plan.precision
    modules = " ".join(plan.fp32_modules)
    if not modules:
        return name
    return (
        f"{name} with {modules if len(modules) <= _WIDTH else f'{percent(plan.float32_flops)} of the FLOPs'} in float32"
    )
