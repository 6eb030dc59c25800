"""Where, in the forward pass, two float32 runs start to differ."""

from collections.abc import Callable, Sequence
from functools import cached_property

import torch

from .calls import MAIN, Call
from .limits import Limits
from .pairs import Pair

_LARGE = 1e-2  # a row that is this far off, with no trace further on, was never meant to be compared
_OWN_DOING = 30  # a module whose output is so many times further apart than its input has made the gap itself
_SAME_CAUSE = 100  # an earlier gap that is so many times smaller has nothing to do with a later one
_NEARLY_ALL = 0.9  # of the rows


class ForwardDifferences:
    """Two implementations may divide the work otherwise, so a module can differ and the model be the same."""

    def __init__(self, pairs: Sequence[Pair], limits: Limits, *, outputs_agree: bool) -> None:
        self._all, self._limits, self._outputs_agree = pairs, limits, outputs_agree
        self._pairs = [pair for pair in pairs if pair.gap is not None]
        self.first, self.undone = self._scan(lambda pair: limits.of_module(pair.name))
        if self.first is not None:
            earlier = self._scan(lambda pair: limits.of_module(pair.name, finest=True))[0]
            if earlier is not None and (earlier.gap or 0) * _SAME_CAUSE > (self.first.gap or 0):
                self.first = earlier

    def culprit(self, pair: Pair) -> Pair | None:
        """The innermost module around this one whose inputs agree. None if it was called with other inputs."""
        enclosing = (each for each in (pair, *pair.ancestors()) if each.gap is not None)
        return next((each for each in enclosing if not self.has_other_inputs(each, pair.gap or 0)), None)

    def input_gaps(self, pair: Pair) -> dict[str, float]:
        given = pair.reference[0].inputs
        return {key: each.relative for key, each in pair.inputs.items() if not self._table_of(given.get(key))}

    def has_other_inputs(self, pair: Pair, gap: float) -> bool:
        limit = max(self._limits.of_module(pair.name, finest=True), min(gap, 1) / _OWN_DOING)
        return any(each > limit for each in self.input_gaps(pair).values())

    def other_positions(self, pair: Pair) -> Pair | None:
        """The module, given other positions, that has computed a table for this one."""
        tables = (self._table_of(sketch) for key, sketch in pair.reference[0].inputs.items() if key != MAIN)
        return next(filter(None, tables), None)

    def is_harmless(self, pair: Pair) -> bool:
        """For one whose difference reaches no result: whether something explains that, other than luck."""
        if other_integers(pair) or any(call.returns_integers for call in pair.reference):  # picks in another order
            return True
        if self.has_other_inputs(pair, pair.gap or 0):  # its parent's business, and that one's result agrees
            return True
        limit = self._limits.of_module(pair.name)
        if (pair.worst_output.by_row > limit).double().mean() < _NEARLY_ALL:  # padding, most likely
            return True
        reordered = pair.compare(lambda call: call.outputs, in_any_order=True)
        if reordered and all(each.relative <= limit for each in reordered.values()):
            return True
        others = [each for each in self._all if each is not pair and pair not in each.ancestors()]
        return pair.parent is None or any(map(_has_other_code, others))

    def _scan(self, limit_of: Callable[[Pair], float]) -> tuple[Pair | None, list[Pair]]:
        suspect, undone = None, []
        for pair in self._pairs:
            differs = (pair.gap or 0) > limit_of(pair)
            if suspect is None:
                suspect = pair if differs and pair not in self._tables.values() else None
            elif not differs and suspect.worst_output.by_row.max() > _LARGE and self._undoes(pair, suspect):
                undone.append(suspect)
                suspect = None
        if suspect is not None and self._outputs_agree and suspect.worst_output.by_row.max() > _LARGE:
            return None, [*undone, suspect]
        return suspect, undone

    def _undoes(self, pair: Pair, suspect: Pair) -> bool:
        """A layer that is still all zeros, or that only reads its input's dtype, agrees whatever it is given."""
        if pair in suspect.ancestors():
            return True
        is_blind = bool(pair.reference[0].integers) or not pair.outputs[0].norms.any()
        return not is_blind and MAIN in pair.inputs and pair.inputs[MAIN].relative > _LARGE

    def _table_of(self, sketch: object) -> Pair | None:
        return self._tables.get(getattr(sketch, "origin", None))

    @cached_property
    def _tables(self) -> dict[object, Pair]:
        """Rotary tables for other positions. Only differences of positions count, so they are judged where used."""
        calls = [call for pair in self._all for call in pair.reference]
        as_main = {sketch.origin for call in calls for key, sketch in call.inputs.items() if key == MAIN}
        beside = {sketch.origin for call in calls for key, sketch in call.inputs.items() if key != MAIN} - as_main
        return {
            call: pair
            for pair in self._pairs
            if pair.reference[0] in beside and not [*pair.reference[0].module.parameters()] and other_integers(pair)
            for call in pair.reference
        }


def other_integers(pair: Pair) -> list[str]:
    """The names of the ids or positions that differ between the two sides."""

    def values(calls: list[Call], name: str) -> torch.Tensor:
        return torch.cat([call.integers[name].flatten().cpu().long() for call in calls if name in call.integers])

    if not pair.other:
        return []
    ours, theirs = pair.reference[0].integers, pair.other[0].integers
    names = [(name, name) for name in ours if name in theirs] or list(zip(ours, theirs, strict=False))
    found = []
    for name, other_name in names:
        one, other = values(pair.reference, name), values(pair.other, other_name)
        is_in_order = len(pair.reference) == len(pair.other) and len(one) == len(other)
        if not (torch.equal(one, other) if is_in_order else torch.equal(one.unique(), other.unique())):
            found.append(name)
    return found


def _has_other_code(pair: Pair) -> bool:
    def code(call: Call) -> object:
        return getattr(call.module.forward, "__code__", None)

    return not pair.other or code(pair.reference[0]) is not code(pair.other[0])
