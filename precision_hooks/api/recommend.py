"""`recommend_precision`: the cheapest precision, and the fewest float32 modules, that a model needs."""

import math
import re
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from torch import nn

from ..compat.walk import derives_from, entries
from ..errors import PrecisionValueError
from ..facts import Amplification
from ..policy.devices import parse_device
from ..policy.precision import FP32, HALF, Precision, parse_precision
from ..policy.resolve import support_for
from ..report.recommendation import Plan, Recommendation
from ..report.table import FLOAT16_LIMIT, Table
from ..util.patterns import suggest_modules
from .compare import checked_tolerance
from .trials import Trial, Trials

_MOST_CURES = 6  # rounds
_SMALL_SHARE, _LARGE_SHARE = 0.01, 0.25
# What a module without FLOPs is taken to cost. It gains little alone: its input has been rounded, and the next layer
# rounds its result again.
_WITHOUT_FLOPS = 0.2
_SIZES = (1, 2, 4, 8, 64)  # how many kinds of module the plans take
_DRAWS = "The model draws random numbers, which may differ between dtypes; model.eval() gives surer figures."


def recommend_precision(
    model: nn.Module,
    forward: Callable[[], object],
    *,
    tolerance: float | None = None,
    precisions: Iterable[object] = ("bf16-mixed", "16-mixed"),
) -> Recommendation:
    """Try each precision with more and more modules in float32, and measure each plan against float32.

    `forward` takes no arguments, enters no autocast, and calls the model. It is called several times, from the same
    random state. `tolerance` is in the unit of `output_error`. The model is left as it was.
    """
    if not isinstance(model, nn.Module):
        raise PrecisionValueError(f"recommend_precision takes a torch.nn.Module, not {type(model).__name__}")
    if isinstance(forward, nn.Module) or not callable(forward):
        raise PrecisionValueError("forward must be a function without arguments, such as `lambda: model(batch)`")
    is_lightnings = derives_from(type(model), "LightningModule")
    return recommend(
        model, forward, checked_tolerance(tolerance), checked_precisions(precisions), _spell_for(is_lightnings)
    )


def checked_precisions(precisions: Any) -> list[Precision]:
    given = precisions if isinstance(precisions, Iterable) and not isinstance(precisions, str) else [precisions]
    parsed = [parse_precision(each) for each in given]
    usable = [each for each in parsed if isinstance(each, Precision) and each.compute_dtype in HALF]
    if not usable or any(each not in (*usable, FP32) for each in parsed):
        raise PrecisionValueError("the precisions to try are among bf16-mixed, 16-mixed, bf16-true and 16-true")
    return list(dict.fromkeys(usable))


def recommend(
    model: nn.Module,
    forward: Callable[[], object],
    tolerance: float | None,
    precisions: list[Precision],
    spell: Callable[[Plan], str],
    on_run: Callable[[], object] = lambda: None,
) -> Recommendation:
    trials, plans = Trials(model, forward, on_run), []
    notes = [_DRAWS] * trials.draws
    for precision in precisions:
        support = support_for(precision.compute_dtype, parse_device(trials.device))
        if support.level == "unsupported":
            notes.append(f"{precision} was not tried, since this device cannot run it ({support.reason}).")
            continue
        try:
            plans += _unbeaten(list(_Search(model, trials, precision, tolerance).plans()))
        except RuntimeError as error:  # float32 has run, so it is an op that refuses the dtype
            notes.append(f"The model does not run in {precision}: {str(error).partition(chr(10))[0][:200]}")
    plans = [*sorted(plans, key=lambda plan: plan.float32_flops), Plan(str(FP32), [], 0.0, 1.0)]
    best = next(plan for plan in plans if plan.suffices(tolerance))
    if (best.largest or 0) > FLOAT16_LIMIT / 2:
        notes.append("It uses over half of float16's range, so an overflow may do harm on another batch.")
    return Recommendation(plans, best, trials.unit, tolerance, spell(best), tuple(notes))


class _Search:
    """For one precision. The number of its runs does not depend on the number of layers."""

    def __init__(self, model: nn.Module, trials: Trials, precision: Precision, tolerance: float | None) -> None:
        self._trials, self._precision, self._tolerance = trials, precision, tolerance
        self._is_true = precision.weight_dtype in HALF
        self._ties = [[name.rpartition(".")[0] for name in e.names] for e in entries(model) if len(e.slots) > 1]

    def plans(self) -> Iterator[Plan]:
        """First cure the findings and any overflow. Then add modules by their share of the error that is left."""
        names: set[str] = set()
        for attempt in range(_MOST_CURES + 1):
            trial = self._run(names, compares=True)
            yield trial.plan
            if trial.plan.suffices(None):
                break
            if attempt == _MOST_CURES or not (more := self._cures(trial, names)):
                return
            names |= more
        error, table = trial.plan.error, trial.comparison.table if trial.comparison else Table()
        ranked = self._ranked(table, names)
        for size in self._sizes([share for _, share in ranked], error):
            if self._tolerance and error <= self._tolerance and size > 1:
                return
            plan = self._run(names.union(*(group for group, _ in ranked[:size])), compares=False).plan
            if plan.float32_flops == 1 and trial.plan.float32_flops < 1:  # that is 32-true
                return
            if plan.error < 0.9 * error or (
                plan.suffices(self._tolerance) and not error <= (self._tolerance or math.inf)
            ):
                error = plan.error
                yield plan

    def _run(self, names: set[str], *, compares: bool) -> Trial:
        if self._is_true:  # a weight has one dtype, wherever it is used
            names = names.union(*(tie for tie in self._ties if not names.isdisjoint(tie))) - {""}
        patterns = suggest_modules([name for name in self._trials.names if name in names], self._trials.names)
        return self._trials.run(self._precision, patterns, compares=compares)

    def _cures(self, trial: Trial, names: set[str]) -> set[str]:
        """The modules that the findings ask for: the cheapest that are not yet in float32."""
        more: set[str] = set()
        for fault in trial.comparison.faults if trial.comparison else ():
            if (region := fault.region) is None:
                continue
            is_overflow = not isinstance(fault, Amplification)
            choices = [region.cure(is_true=self._is_true, is_overflow=is_overflow), region.whole]
            if not self._is_true:
                large = {
                    _layer_of(name) for name in choices[0] if self._trials.largest.get(name, 0) > FLOAT16_LIMIT / 2
                }
                choices.insert(
                    0, tuple(n for n in choices[0] if _layer_of(n) in large) if is_overflow else region.parts
                )
            more.update(next((choice for choice in choices if not names.issuperset(choice)), ()))
        return more

    def _ranked(self, table: Table, taken: set[str]) -> list[tuple[list[str], float]]:
        """Equal layers, by the error that they remove for each FLOP. Each comes with the share that it adds."""
        shares = {row.name: row.share for row in table.rows if row.share and row.model == table.rows[-1].model}
        flops, total = self._trials.flops, max(1, self._trials.flops.total())
        kinds: dict[object, list[str]] = {}
        for row in (row for row in table.rows if row.name and row.name in shares):
            stands_out = shares[row.name] > _LARGE_SHARE
            kinds.setdefault(row.name if stands_out else (re.sub(r"\d+", "#", row.name), row.kind), []).append(row.name)
        groups = [(names, _inside(names, (*shares, *flops))) for names in kinds.values()]
        covered, ranked = _inside(taken, (*shares, *flops)), []

        def gain(inside: set[str]) -> float:
            return math.fsum(shares.get(name, 0) for name in inside - covered)

        def worth(group: tuple[list[str], set[str]]) -> float:
            cost = sum(flops[name] for name in group[1] - covered) / total
            return gain(group[1]) / (cost or _WITHOUT_FLOPS)

        while groups := [group for group in groups if gain(group[1]) >= _SMALL_SHARE]:
            names, inside = max(groups, key=worth)
            ranked.append((names, gain(inside)))
            covered |= inside
        return ranked

    def _sizes(self, shares: list[float], error: float) -> list[int]:
        """With a tolerance, they start near the first that the shares promise to be within it."""
        sizes, wanted = _SIZES, 1 - ((self._tolerance or error) / error) ** 2 if error else 0
        if self._tolerance and error > self._tolerance:
            first = next((size for size in range(1, len(shares)) if sum(shares[:size]) >= wanted), len(shares))
            sizes = (first - 1, first, first + 1, 2 * first + 2, 64)
        return sorted({min(size, len(shares)) for size in sizes} - {0, -1})


def _layer_of(name: str) -> str:
    """Up to its first number: the layer that it is in."""
    return found[0] if (found := re.match(r".*?\d+", name)) else name


def _inside(names: Iterable[str], everything: Iterable[str]) -> set[str]:
    starts = tuple(f"{name}." for name in names)
    return {name for name in everything if f"{name}.".startswith(starts)}


def _unbeaten(plans: list[Plan]) -> list[Plan]:
    def beats(one: Plan, other: Plan) -> bool:
        is_as_good = one.error <= other.error and one.float32_flops <= other.float32_flops
        return one is not other and is_as_good and one.suffices(None) >= other.suffices(None)

    kept: list[Plan] = []
    for plan in plans:
        if not any(beats(other, plan) for other in kept):
            kept = [*(other for other in kept if not beats(plan, other)), plan]
    return kept


def _spell_for(is_lightnings: bool) -> Callable[[Plan], str]:
    def spell(plan: Plan) -> str:
        options = ", ".join(f"{name}={value!r}" for name, value in plan.options.items())
        if is_lightnings:
            return f"Trainer(callbacks=[PrecisionGuard({options})])"
        precision = checked_precisions([plan.precision])[0] if plan.precision != str(FP32) else FP32
        how = f", and torch.autocast with {precision.compute_dtype}" * (
            precision.compute_dtype != precision.weight_dtype
        )
        return f"guard_model(model, {options}){how}" + f", and model.to({precision.weight_dtype})" * (
            precision.weight_dtype in HALF
        )

    return spell
