"""Whether the candidate is further from float32 than the reference is, and from where on."""

import statistics
from collections.abc import Mapping, Sequence
from functools import cached_property

from ..policy.formats import FLOAT32, Format, format_of
from ..report.parity import BACKWARD, FORWARD
from ..report.text import percent
from .backward import backward_order, leaves_by_pair
from .calls import MAIN
from .differences import Start
from .limits import SAME
from .pairs import Pair, RunPair
from .rows import RowDistances

_LESS_EXACT = 2  # times the reference's error. Sound pairs of pretrained models reach 1.3
_ONE_MODULE, _CARRIED_ON = 3, 1.5  # a module that is so much worse counts, if that much of it reaches the output
_ONE_GRADIENT = 4  # the same for a single parameter, among whose many one may be unlucky
_BEYOND_ROUNDING = 10  # times what the reference's error, the format and the input's error explain
_FEW_VALUES = 32  # with fewer, one side's rounding errors may happen to cancel
_ALL_NOISE = 0.25  # a gradient whose error is larger is zero in truth
_STRAY, _STRAY_FLOOR = 6, 0.05  # a row so many times worse than the typical one, and this bad, took another expert
_CHANCE_STRAYS = 4  # so many more than twice the reference's are still bad luck


class Errors:
    """`reference` and `candidate` each hold a real run against a float32 run."""

    def __init__(
        self,
        reference: RunPair,
        candidate: RunPair,
        formats: tuple[Format, Format],
        owners: Mapping[str, Sequence[str]],
    ) -> None:
        self._reference, self._candidate, self._formats, self._owners = reference, candidate, formats, owners

    def less_exact(self) -> Start | None:
        if self._is_output_worse():
            return self._forward_start()
        worse = self._worse_gradients(_LESS_EXACT, _ONE_GRADIENT)
        if not worse:
            return None
        return self._forward_start() if self._is_one_module_far_worse() else self._backward_start(worse)

    def beyond_rounding(self, *, by_typical_row: bool) -> Start | None:
        """An error that appears at once and is too large for rounding. For when there are no two float32 runs."""
        roundoff, measure = max(each.roundoff for each in self._formats), _typical if by_typical_row else _relative
        ours, theirs = self._modules
        carried = SAME  # the largest error so far, which any later module may have been handed
        for pair in self._candidate.pairs:
            if pair.name in ours and pair.name in theirs:
                error = measure(theirs[pair.name])
                if _BEYOND_ROUNDING * max(measure(ours[pair.name]), roundoff, carried) < error < float("inf"):
                    return self._forward_start(pair) if self._is_output_far(_LESS_EXACT, roundoff) else None
                carried = max(carried, error)
        if self._is_output_far(_BEYOND_ROUNDING, max(roundoff, carried)) and not by_typical_row:
            return self._forward_start()
        floor = _BEYOND_ROUNDING * max(roundoff, carried)
        worse = [] if by_typical_row else self._worse_gradients(_BEYOND_ROUNDING, _BEYOND_ROUNDING, floor)
        return self._backward_start(worse) if worse else None

    def is_by_chance_choices(self) -> bool:
        """Whether the candidate only looks worse for a few rows that rounding has sent to another expert."""
        ours, theirs = self._modules
        names = [name for name, each in theirs.items() if name in ours and len(each.squares) > 2]
        strays = {name: (_count_strays(ours[name]), _count_strays(theirs[name])) for name in names}
        first = next((name for name, (one, other) in strays.items() if other > one), None)
        if first is None or strays[first][1] > _LESS_EXACT * strays[first][0] + _CHANCE_STRAYS:
            return False
        # In a short sequence, attention spreads one stray row to most others. In a long one the typical row is safe.
        last = first if max(one for one, _ in strays.values()) <= _CHANCE_STRAYS else names[-1]
        return not _is_worse(_typical(ours[last]), _typical(theirs[last]))

    @cached_property
    def _modules(self) -> tuple[dict[str, RowDistances], dict[str, RowDistances]]:
        return self._reference.modules, self._candidate.modules

    def _is_output_far(self, factor: float, floor: float) -> bool:
        ours, theirs = self._reference.outputs, self._candidate.outputs
        return any(factor * max(ours.get(path, 0), floor) < error < float("inf") for path, error in theirs.items())

    def _is_output_worse(self) -> bool:
        outputs = self._reference.other.run.outputs
        figures = self._reference.figure, self._candidate.figure
        errors = {next(iter(outputs)): figures} if len(outputs) == 1 else {}  # as they are reported
        for path in outputs:
            ours, theirs = errors.get(path) or (self._reference.outputs.get(path), self._candidate.outputs.get(path))
            if theirs is None:
                continue
            ours = ours or 0.0
            if outputs[path].numel() < _FEW_VALUES:
                if _is_worse(ours, theirs) and self._is_more_than_luck(path, ours, theirs):
                    return True
            elif _is_worse(ours, theirs) or (theirs > _CARRIED_ON * ours and self._is_one_module_far_worse()):
                return True
        return False

    def _is_more_than_luck(self, path: str, reference_error: float, candidate_error: float) -> bool:
        """For an output of few values, such as a loss."""
        ours, theirs = (format_of(side.other.run.outputs[path].dtype) for side in (self._reference, self._candidate))
        if self._formats[0] is FLOAT32 or (theirs or FLOAT32).roundoff > (ours or FLOAT32).roundoff:
            return True
        is_far = candidate_error > max(_BEYOND_ROUNDING * reference_error, _LESS_EXACT * self._formats[0].roundoff)
        return is_far or self._is_last_large_module_worse()

    def _is_one_module_far_worse(self) -> bool:
        ours, theirs = self._modules
        errors = ((ours[name].relative, each.relative) for name, each in theirs.items() if name in ours)
        return any(other > _ONE_MODULE * max(one, self._formats[0].roundoff, SAME) for one, other in errors)

    def _is_last_large_module_worse(self) -> bool:
        ours, theirs = self._modules
        pairs = [pair for pair in self._candidate.pairs if pair.name in ours and pair.name in theirs]
        large = [pair.name for pair in pairs if next(iter(pair.other[0].outputs.values())).shape.numel() >= _FEW_VALUES]
        return bool(large) and _is_worse(ours[large[-1]].relative, theirs[large[-1]].relative)

    def _worse_gradients(self, overall: float, single: float, floor: float = SAME) -> list[str]:
        ours, theirs = self._reference.gradients, self._candidate.gradients
        errors = {name: (ours[name].relative, each.relative) for name, each in theirs.items() if name in ours}
        errors = {name: each for name, each in errors.items() if each[0] < _ALL_NOISE and ours[name].norms.any()}
        if not errors:
            return []
        sizes = {name: each.numel() for name, each in self._candidate.reference.gradients.items()}
        totals = [RowDistances.joined(side[name] for name in errors) for side in (ours, theirs)]
        our_total, their_total = (each.relative if each else 0.0 for each in totals)
        has_enough_values = sum(sizes.get(name, 0) for name in errors) >= _FEW_VALUES or not our_total
        if has_enough_values and their_total > max(overall * our_total, floor):
            return [name for name, (one, other) in errors.items() if other > max(overall * one, floor)]
        typical = statistics.median_low(one for one, _ in errors.values())
        worse = [name for name, (one, other) in errors.items() if other > max(single * max(one, typical), floor)]
        return [name for name in worse if sizes.get(name, 0) >= _FEW_VALUES or floor > SAME]

    def _forward_start(self, pair: Pair | None = None) -> Start:
        """The first module that is much worse, and by enough to matter to the output."""
        ours, theirs = ({name: each.relative for name, each in side.items()} for side in self._modules)
        worse = [
            each
            for each in self._candidate.pairs
            if each.name in ours and each.name in theirs and _is_worse(ours[each.name], theirs[each.name])
        ]
        matters = statistics.median(ours.values()) if ours else 0.0
        pair = pair or next((each for each in worse if theirs[each.name] > matters), worse[0] if worse else None)
        if pair is None:
            return Start(FORWARD, "", "no module that both call is less exact" if theirs else "")
        evidence = (
            f"the error of its output is {percent(theirs[pair.name])}, and {percent(ours[pair.name])} in the reference"
        )
        given = pair.other[0].inputs.get(MAIN)
        came_in = MAIN in pair.inputs and pair.inputs[MAIN].relative * _LESS_EXACT > theirs[pair.name]
        if came_in and given is not None and given.origin is None and pair.parent is not None:
            inputs = self._reference.by_module(lambda each: [*each.inputs.values()]).get(pair.name)
            if inputs is not None and _is_worse(inputs.relative, pair.inputs[MAIN].relative):
                evidence = f"{pair.name} is called with an error of {percent(pair.inputs[MAIN].relative)}"
                return Start(FORWARD, pair.parent.name, f"{evidence}, and {percent(inputs.relative)} in the reference")
        return Start(FORWARD, pair.name, evidence)

    def _backward_start(self, leaves: list[str]) -> Start:
        def errors(of: str) -> list[dict[str, RowDistances]]:
            def gradients(pair: Pair) -> Sequence[RowDistances]:
                if of == "outputs":
                    return pair.output_gradients
                return [*pair.compare(lambda call: {key: each.gradient for key, each in call.inputs.items()}).values()]

            return [side.by_module(gradients) for side in (self._reference, self._candidate)]

        def is_worse(sides: list[dict[str, RowDistances]], name: str) -> bool:
            return all(name in side for side in sides) and _is_worse(*(side[name].relative for side in sides))

        def words(leaf: str) -> str:
            ours, theirs = (percent(side.gradients[leaf].relative) for side in (self._reference, self._candidate))
            return f"the error of {leaf}'s gradient is {theirs}, and {ours} in the reference"

        arriving, leaving = errors("outputs"), errors("inputs")
        owned = leaves_by_pair(self._candidate.pairs, self._owners)
        worst = max(leaves, key=lambda leaf: self._candidate.gradients[leaf].relative)
        for pair in backward_order(self._candidate.pairs):
            own = [leaf for leaf in owned.get(pair, ()) if leaf in leaves]
            if is_worse(arriving, pair.name):
                return Start(BACKWARD, pair.parent.name if pair.parent else "", words(worst))
            if own or is_worse(leaving, pair.name):
                return Start(BACKWARD, pair.name, words(own[0] if own else worst))
        return Start(BACKWARD, "", words(worst))


def _is_worse(reference_error: float, candidate_error: float) -> bool:
    return candidate_error > max(_LESS_EXACT * reference_error, SAME)


def _relative(distances: RowDistances) -> float:
    return distances.relative


def _typical(distances: RowDistances) -> float:
    return float(distances.by_row.median())


def _count_strays(distances: RowDistances) -> int:
    rows, squares = distances.by_row, distances.squares
    return int(
        ((rows > max(_STRAY * _typical(distances), _STRAY_FLOOR)) & (squares > _STRAY**2 * squares.median())).sum()
    )
