"""Which modules to try in float32 under a 16-bit precision. The number of runs does not depend on the layers'."""

import math
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from ...compat.walk import entries
from ...facts import Amplification, Region
from ...policy.formats import FLOAT16, is_16_bit
from ...report.recommendation import Plan
from ...util.patterns import suggest_modules
from .setups import Setup
from .shares import Tolerances, added_errors, shares_that_matter, with_choices
from .trials import Trial, Trials

_MOST_CURES = 6  # rounds, since curing one overflow may bare the next
_SMALL_SHARE = 0.01  # of the squared error: modules that bring in less are not worth a plan
_LARGE_SHARE = 0.25  # a module that brings in more is tried apart from its equals in other layers
# What a module without FLOPs is taken to cost. It gains little alone: its input has been rounded, and the next layer
# rounds its result again.
_WITHOUT_FLOPS = 0.2
_ALL_WORK = 0.99  # with more of the FLOPs in float32, a plan is 32-true by another name
_MOST_GROUPS = 64
_SIZES = (1, 2, 4, 8, _MOST_GROUPS)  # how many groups of equal modules the plans take
_WORTH_TRYING = 0.15  # of the squared error. A plan that promises to remove less would not be shown
_WORTH_SHOWING = 0.9  # of the last plan's error. Less of a gain is within the noise of one batch


class _Group(NamedTuple):
    names: list[str]
    share: float  # that it adds to the groups before it


class Search:
    def __init__(self, trials: Trials, setup: Setup, tolerances: Tolerances) -> None:
        self._trials, self._setup, self._tolerances = trials, setup, tolerances
        self._is_true = is_16_bit(setup.precision.weight_dtype)
        tied = (entry for entry in entries(trials.model) if len(entry.slots) > 1)
        self._ties = [[name.rpartition(".")[0] for name in entry.names] for entry in tied]

    def plans(self, *, goes_on: bool = True) -> Iterator[Plan]:
        """First cure the findings and any overflow. Then add modules by their share of the error that is left.

        Unless it `goes_on`, it stops at the first plan that will do.
        """
        names: set[str] = set()
        for _ in range(_MOST_CURES + 1):
            trial = self._run(names, with_shares=goes_on)
            if trial is None:
                return
            yield trial.plan
            if trial.plan.suffices(None):
                if not goes_on:
                    trial = None if self._tolerances.allow(trial.plan) else self._run(names, with_shares=True)
                if trial is not None:
                    yield from self._more_exact(trial, names)
                return
            cures = self._cures(trial, names)
            if trial.is_ignored or not cures:
                return
            names |= cures

    def _more_exact(self, first: Trial, names: set[str]) -> Iterator[Plan]:
        last, tolerances = first.plan, self._tolerances
        groups = self._ranked(first, names)
        for size in self._sizes([group.share for group in groups], max(tolerances.ratios(last))):
            if tolerances.are_given and tolerances.allow(last) and size > 1:
                return
            chosen = names.union(*(group.names for group in groups[:size]))
            if _share_of(first.flops, _inside(chosen, first.flops)) > _ALL_WORK > first.plan.float32_flops:
                return
            trial = self._run(chosen, with_shares=False)
            if trial is None or trial.plan.float32_flops > _ALL_WORK > first.plan.float32_flops:
                return
            plan = trial.plan
            if _gains(plan, last) or (tolerances.allow(plan) and not tolerances.allow(last)):
                last = plan
                yield plan

    def _run(self, names: set[str], *, with_shares: bool) -> Trial | None:
        if self._is_true:  # a weight has one dtype, wherever it is used
            names = names.union(*(tie for tie in self._ties if not names.isdisjoint(tie))) - {""}
        patterns = suggest_modules([name for name in self._trials.names if name in names], self._trials.names)
        return self._trials.run(self._setup, patterns, with_shares=with_shares)

    def _cures(self, trial: Trial, names: set[str]) -> set[str]:
        """The modules that the findings ask for: the cheapest that are not yet in float32."""
        cures: set[str] = set()
        for fault in trial.faults:
            if fault.region is not None:
                ways = self._ways_to_cure(fault.region, is_overflow=not isinstance(fault, Amplification))
                cures.update(next((way for way in ways if not names.issuperset(way)), ()))
        return cures

    def _ways_to_cure(self, region: Region, *, is_overflow: bool) -> list[tuple[str, ...]]:
        usual = region.cure(is_true=self._is_true, is_overflow=is_overflow)
        if self._is_true:
            return [usual, region.whole]
        if not is_overflow:
            return [region.parts, usual, region.whole]
        largest = self._trials.in_float32.largest if self._trials.in_float32 else {}
        at_risk = {_layer_of(name) for name in usual if largest.get(name, 0) > FLOAT16.largest / 2}
        return [tuple(name for name in usual if _layer_of(name) in at_risk), usual, region.whole]

    def _ranked(self, trial: Trial, taken: set[str]) -> list[_Group]:
        """Equal layers, by the error that they remove for each FLOP."""
        shares = with_choices(shares_that_matter(trial, self._tolerances) or added_errors(trial.table), trial)
        classes = {row.name: row.kind for row in trial.table.rows}
        kinds: dict[object, list[str]] = {}
        for name in filter(None, classes | shares):
            kind = name if shares.get(name, 0) > _LARGE_SHARE else (re.sub(r"\d+", "#", name), classes.get(name))
            kinds.setdefault(kind, []).append(name)
        everything = (*shares, *trial.flops)
        candidates = [(names, _inside(names, everything)) for names in kinds.values()]
        covered, ranked = _inside(taken, everything), []

        def gain(inside: set[str]) -> float:
            return math.fsum(shares.get(name, 0) for name in inside - covered)

        def worth(candidate: tuple[list[str], set[str]]) -> float:
            return gain(candidate[1]) / (_share_of(trial.flops, candidate[1] - covered) or _WITHOUT_FLOPS)

        while candidates := [each for each in candidates if gain(each[1]) >= _SMALL_SHARE]:
            names, inside = max(candidates, key=worth)
            ranked.append(_Group(names, gain(inside)))
            covered |= inside
        return ranked

    def _sizes(self, shares: list[float], too_large_by: float) -> list[int]:
        """Past a tolerance, they start near the first that the shares promise to be within it."""
        sizes = tuple(size for size in _SIZES if sum(shares[:size]) >= _WORTH_TRYING)
        if too_large_by > 1:
            wanted = 1 - 1 / too_large_by**2
            first = next((size for size in range(1, len(shares)) if sum(shares[:size]) >= wanted), len(shares))
            sizes = (first - 1, first, first + 1, 2 * first + 2, _MOST_GROUPS)
        return sorted({min(size, len(shares)) for size in sizes if size > 0 and shares})


def _gains(plan: Plan, last: Plan) -> bool:
    gradient_gains = (plan.gradient_error or 0.0) < _WORTH_SHOWING * (last.gradient_error or 0.0)
    return gradient_gains or plan.error < _WORTH_SHOWING * last.error


def _share_of(flops: Counter[str], names: Iterable[str]) -> float:
    return sum(flops[name] for name in names) / max(1, flops.total())


def _layer_of(name: str) -> str:
    """The name up to its first number."""
    found = re.match(r".*?\d+", name)
    return found[0] if found else name


def _inside(names: Iterable[str], everything: Iterable[str]) -> set[str]:
    starts = tuple(f"{name}." for name in names)
    return {name for name in everything if f"{name}.".startswith(starts)}
