"""Two runs side by side: each module's calls in one, with its calls in the other."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import nn

from ..shadow.distance import Distance, distance
from .calls import MAIN, Call
from .outputs import holds_numbers, padding_of
from .rows import RowDistances, RowMatcher
from .runs import Leaf, RunRecord
from .sketches import Sketch

_NEVER = -1e12  # an output this low stands for minus infinity


@dataclass(frozen=True)
class NamedRun:
    """A run, with the names that its modules and leaves share with the other runs'."""

    run: RunRecord
    modules: Mapping[nn.Module, str]
    leaves: Mapping[Leaf, str]
    transposed: frozenset[str] = frozenset()  # the leaves that it stores transposed
    unmeasured: frozenset[str] = frozenset()  # parts of its fused weights, which were found only after it had run

    @cached_property
    def gradients(self) -> dict[str, torch.Tensor]:
        found = {}
        for leaf, sketch in self.run.gradients.items():
            name = leaf if isinstance(leaf, str) else self.leaves.get(leaf)
            if name is not None:
                found[name] = sketch.values.T if name in self.transposed else sketch.values
        return found


@dataclass(eq=False)
class Pair:
    """One call on each side, or all the calls that together see the same rows. `other` may be empty."""

    name: str
    reference: list[Call]
    other: list[Call]
    matcher: RowMatcher
    parent: "Pair | None" = None

    @cached_property
    def outputs(self) -> list[RowDistances]:
        """Of each result that both return."""
        return list(self.compare(lambda call: call.outputs, or_the_first=True).values())

    @cached_property
    def inputs(self) -> dict[str, RowDistances]:
        return self.compare(lambda call: call.inputs)

    @cached_property
    def output_gradients(self) -> list[RowDistances]:
        return list(self.compare(lambda call: _gradients(call.outputs), or_the_first=True).values())

    @cached_property
    def gap(self) -> float | None:
        """That of the result that differs most."""
        return max((each.relative for each in self.outputs), default=None)

    @property
    def worst_output(self) -> RowDistances:
        return max(self.outputs, key=lambda each: each.relative)

    @cached_property
    def _is_routed(self) -> bool:
        """Whether it gets rows that have been sorted by their experts. One other pick then moves all of them."""
        call = self.reference[0]
        is_flat = MAIN in call.inputs and len(call.inputs[MAIN].shape) == 2
        parent = call.parent
        return is_flat and parent is not None and parent.parent is not None and bool(parent.integers and parent.inputs)

    def ancestors(self) -> Iterator["Pair"]:
        pair = self.parent
        while pair is not None:
            yield pair
            pair = pair.parent

    def compare(
        self,
        sketches_of: Callable[[Call], Mapping[str, Sketch | None]],
        *,
        or_the_first: bool = False,
        in_any_order: bool = False,
    ) -> dict[str, RowDistances]:
        """With `or_the_first`, a tensor on one side goes with the first of a mapping on the other."""
        ours, theirs = (_by_key(map(sketches_of, calls)) for calls in (self.reference, self.other))
        if or_the_first and ours and theirs and ours.keys().isdisjoint(theirs):
            theirs = {next(iter(ours)): next(iter(theirs.values()))}
        shared, in_any_order = [key for key in ours if key in theirs], in_any_order or self._is_routed
        found = {key: self.matcher.distances(ours[key], theirs[key], in_any_order=in_any_order) for key in shared}
        return {key: each for key, each in found.items() if each is not None and len(each.squares)}


class RunPair:
    """`other` is measured against `reference`."""

    def __init__(self, reference: NamedRun, other: NamedRun, matcher: RowMatcher, logits: Sequence[str]) -> None:
        self.reference, self.other, self._matcher, self._logits = reference, other, matcher, logits

    @cached_property
    def pairs(self) -> list[Pair]:
        """In the order in which the reference's calls returned."""
        theirs = _by_name(self.other)
        of_call: dict[Call, Pair] = {}
        for name, calls in _by_name(self.reference).items():
            for group, others in _group(calls, theirs.get(name, [])):
                of_call |= dict.fromkeys(group, Pair(name, group, others, self._matcher))
        for call, pair in of_call.items():
            parent = call.parent
            while parent is not None and (parent not in of_call or of_call[parent].name == pair.name):
                parent = parent.parent
            if parent is not None and call is pair.reference[0] and pair not in of_call[parent].ancestors():
                pair.parent = of_call[parent]
        return list(dict.fromkeys(of_call[call] for call in self.reference.run.calls if call in of_call))

    @cached_property
    def modules(self) -> dict[str, RowDistances]:
        """Of each module's first result, over all its calls."""
        return self.by_module(lambda pair: pair.outputs)

    def by_module(self, distances_of: Callable[[Pair], Sequence[RowDistances]]) -> dict[str, RowDistances]:
        parts: dict[str, list[RowDistances]] = {}
        for pair in self.pairs:
            parts.setdefault(pair.name, []).extend(distances_of(pair)[:1])
        joined = {name: RowDistances.joined(each) for name, each in parts.items()}
        return {name: each for name, each in joined.items() if each is not None}

    @cached_property
    def gradients(self) -> dict[str, RowDistances]:
        """Of each leaf. A gradient that never arrived is zero."""
        if not (self.reference.run.seeded and self.other.run.seeded):
            return {}
        ours, theirs = self.reference.gradients, self.other.gradients
        found = {}
        for name in ours | theirs:
            if name in self.reference.unmeasured or name in self.other.unmeasured:
                continue
            zeros = torch.zeros_like(ours[name] if name in ours else theirs[name])
            one, other = (side.get(name, zeros).cpu().double().reshape(1, -1) for side in (ours, theirs))
            if one.shape == other.shape:
                found[name] = RowDistances.between(one, other)
        return found

    @cached_property
    def outputs(self) -> dict[str, float]:
        """The relative distance of each floating-point output. One that has none is absent."""
        found = {}
        for path, ours, theirs in self._output_tensors():
            gaps = [distance(theirs, ours)] if holds_numbers(ours) else []
            if gaps and ours.is_floating_point() and not _NEVER < ours.min() <= ours.max() < math.inf:
                gaps.append(distance(ours, theirs))  # the first leaves those places out
            if any(gap is not None for gap in gaps):
                found[path] = max(gap for gap in gaps if gap is not None)
        return found

    @cached_property
    def figure(self) -> float | None:
        """In nats over the logits, if there are any, and else the largest relative distance."""
        logits = self._logits
        if not logits:
            return max(self.outputs.values(), default=None)
        total = Distance()
        for path, ours, theirs in self._output_tensors():
            if path in logits:
                total.add(theirs, ours, 1 if ours.dim() == 4 else -1)  # an image's classes are its channels
        return total.error

    def unequal_outputs(self, *, only_integers: bool = False) -> list[str]:
        tensors = (each for each in self._output_tensors() if not (only_integers and holds_numbers(each[1])))
        return [path for path, ours, theirs in tensors if not _are_equal(ours, theirs)]

    def _output_tensors(self) -> Iterator[tuple[str, torch.Tensor, torch.Tensor]]:
        """Without their padding."""
        for path, ours in self.reference.run.outputs.items():
            theirs = self.other.run.outputs[path].to(ours.device)
            is_padding = padding_of(ours, self.reference.run.is_padding)
            if is_padding is not None:
                ours, theirs = (each[~is_padding.to(ours.device)] for each in (ours, theirs))
            yield path, ours, theirs


def _are_equal(one: torch.Tensor, other: torch.Tensor) -> bool:
    if one.dtype.itemsize == 1 or other.dtype.itemsize == 1:  # the 8-bit floats cannot be compared as they are
        one, other = one.float(), other.float()
    return bool(((one == other) | (one.isnan() & other.isnan())).all())


def _gradients(sketches: Mapping[str, Sketch]) -> dict[str, Sketch | None]:
    return {key: sketch.gradient for key, sketch in sketches.items()}


def _by_key(calls: Iterator[Mapping[str, Sketch | None]]) -> dict[str, list[Sketch]]:
    found: dict[str, list[Sketch]] = {}
    for sketches in calls:
        for key, sketch in sketches.items():
            if sketch is not None:
                found.setdefault(key, []).append(sketch)
    return found


def _by_name(named: NamedRun) -> dict[str, list[Call]]:
    found: dict[str, list[Call]] = {}
    for call in named.run.calls:
        if call.module in named.modules:
            found.setdefault(named.modules[call.module], []).append(call)
    return found


def _group(ours: list[Call], theirs: list[Call]) -> list[tuple[list[Call], list[Call]]]:
    """Call by call where they are alike. A module that serves at several depths is joined for each depth."""

    def sizes(calls: list[Call]) -> list[list[int]]:
        return [[each.shape.numel() for each in call.outputs.values()][:1] for call in calls]

    if sizes(ours) == sizes(theirs):
        return [([one], [other]) for one, other in zip(ours, theirs, strict=True)]
    depths = {call.occurrence for call in ours}
    if theirs and depths != {call.occurrence for call in theirs}:
        return [(ours, theirs)]
    return [
        ([call for call in ours if call.occurrence == depth], [call for call in theirs if call.occurrence == depth])
        for depth in sorted(depths)
    ]
