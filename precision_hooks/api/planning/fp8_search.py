"""Which layers to leave out of fp8. The number of runs does not depend on the layers'."""

import itertools
import math
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence

from ...report.recommendation import Plan
from ...util.patterns import Patterns
from . import fp8_layers
from .setups import Setup
from .shares import Tolerances, shares_that_matter, with_choices
from .trials import Trial, Trials

_BLOCK = re.compile(r"(?P<block>(?P<stack>.*?)\d+)(?P<kind>\..*|)")  # as in `layers.` `3` `.mlp.up`
_PARTS = (0.5, 0.25, 0.1)  # without a tolerance: how much of the squared error that fp8 adds each plan aims to keep
_MOST_TRIES = 4  # to come close to a tolerance
_AIM = 0.97  # of the tolerance, since the shares predict an error only to a few percent
_CLOSE_ENOUGH = 0.9  # of the tolerance


def layers_for_fp8(trials: Trials, fp32_modules: Sequence[str]) -> list[str]:
    """Those that torchao can convert, that the model calls, and that are not to stay in float32."""
    kept, flops = Patterns(fp32_modules), trials.flops
    return [name for name in fp8_layers.convertible(trials.model) if flops[name] and not kept.match_module([name])]


class Fp8Search:
    """Starts from a plan in bf16-mixed, and from all layers in fp8. Then it takes those out that do the most harm."""

    def __init__(self, trials: Trials, setup: Setup, base: Plan, tolerances: Tolerances) -> None:
        self._trials, self._setup, self._base, self._tolerances = trials, setup, base, tolerances

    def plans(self, layers: Sequence[str]) -> Iterator[Plan]:
        whole = self._run(layers, with_shares=True)
        if whole is None:
            return
        yield whole.plan
        if not self._tolerances.allow(self._base) or (
            self._tolerances.are_given and self._tolerances.allow(whole.plan)
        ):
            return
        order, parts = self._ranked(whole, layers)
        if self._tolerances.are_given:
            yield from self._up_to_the_tolerance(whole.plan, order, parts)
            return
        for size in sorted({_size_for(parts, part) for part in _PARTS} - {0, len(order)}, reverse=True):
            if trial := self._run(order[:size], with_shares=False):
                yield trial.plan

    def _up_to_the_tolerance(self, whole: Plan, order: list[str], parts: list[float]) -> Iterator[Plan]:
        """Squared errors add up, so each try interpolates between the nearest plans on either side."""
        low, high = 0, len(order)  # so many layers are within the tolerance, and so many are not
        squares = {low: self._square(self._base), high: self._square(whole)}
        for _ in range(_MOST_TRIES):
            if high - low < 2:
                return
            size = (low + high) // 2  # where a finding or an overflow leaves nothing to interpolate
            if 1 < squares[high] < math.inf:
                step = (max(_AIM**2, (1 + squares[low]) / 2) - squares[low]) / (squares[high] - squares[low])
                size = _size_for(parts, parts[low] + step * (parts[high] - parts[low]))
            size = min(max(size, low + 1), high - 1)
            trial = self._run(order[:size], with_shares=False)
            if trial is None:
                return
            yield trial.plan
            squares[size] = self._square(trial.plan)
            if not self._tolerances.allow(trial.plan):
                high = size
            elif squares[size] > _CLOSE_ENOUGH**2 and squares[0] < _CLOSE_ENOUGH**2:
                return
            else:
                low = size

    def _square(self, plan: Plan) -> float:
        return max(self._tolerances.ratios(plan)) ** 2

    def _ranked(self, whole: Trial, layers: Sequence[str]) -> tuple[list[str], list[float]]:
        """The layers, from the least harm for each FLOP; and which part of all their harm the first 0, 1, ... do."""
        shares = shares_that_matter(whole, self._tolerances)
        if any(shares.get(name, 0.0) > 0 for name in layers):
            shares = with_choices(shares, whole)
            harm = _steadied({name: shares.get(name, 0.0) for name in layers})
            order = sorted(layers, key=lambda name: harm[name] / whole.flops[name] if whole.flops[name] else 0.0)
        else:  # a layer's own error says nothing of its effect, so that is no stand-in
            self._trials.note(
                "The fp8 layers' shares were not measured, so the first and last ones are left out first."
            )
            harm, middle = dict.fromkeys(layers, 1.0), (len(layers) - 1.5) / 2
            order = [name for _, name in sorted(enumerate(layers), key=lambda each: abs(each[0] - middle))]
        total = math.fsum(harm.values())
        return order, list(itertools.accumulate((harm[name] / total for name in order), initial=0.0))

    def _run(self, layers: Sequence[str], *, with_shares: bool) -> Trial | None:
        return self._trials.run(self._setup, self._base.fp32_modules, set(layers), with_shares=with_shares)


def _steadied(shares: dict[str, float]) -> dict[str, float]:
    """One batch's share of one layer is noisy, and may be negative, which is no gain.

    So its size is averaged with what the totals of its block and of its kind predict, which ranks better.
    """
    places = {name: _BLOCK.fullmatch(name) for name in shares}
    by_block: dict[str, float] = defaultdict(float)
    by_kind: dict[tuple[str, str], float] = defaultdict(float)
    by_stack: dict[str, float] = defaultdict(float)
    for name, place in places.items():
        if place:
            by_block[place["block"]] += abs(shares[name])
            by_kind[place["stack"], place["kind"]] += abs(shares[name])
            by_stack[place["stack"]] += abs(shares[name])

    def predicted(name: str) -> float:
        place = places[name]
        if not place or not by_stack[place["stack"]]:
            return abs(shares[name])
        return by_block[place["block"]] * by_kind[place["stack"], place["kind"]] / by_stack[place["stack"]]

    return {name: (abs(share) + predicted(name)) / 2 for name, share in shares.items()}


def _size_for(parts: list[float], part: float) -> int:
    """The most layers that do no more than this part of the harm."""
    return max(0, sum(each <= part for each in parts) - 1)
