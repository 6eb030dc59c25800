"""Moving averages of the weights in 16 bits, known by how their values change from one look to the next."""

import gc
import math
import weakref
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import nn

from ...compat.tensors import WeakTensor, base_of, local, plain, storage_id, version
from ...compat.walk import places
from ...facts import Average, Key, TensorInfo
from ...policy.precision import HALF
from ..model.tensors import LiveTensor, read_tensors
from ..samples import is_sample, sample, spread
from .base import Need, Probe, ProbeContext

_SIZE = 256
_MOST_COPIES = 64
_MOST_WEIGHTS = 512
_FIRST_SEARCH = 20  # a search visits all of Python's objects, so short runs are spared it, and long ones have few
_SEARCH_GROWTH = 50
_EXTRA_SEARCHES = 3  # for an average that is made of new tensors at every step
_FAR = 8  # gaps between neighbouring values


class _Copy(NamedTuple):
    """A 16-bit tensor that nobody trains, with the shape of one that is trained."""

    tensor: WeakTensor
    fact: TensorInfo | None  # None outside every known module
    shape: tuple[int, ...]
    version: int
    values: torch.Tensor
    is_new: bool  # no earlier search has met it


class _Look(NamedTuple):
    step: int
    copies: list[_Copy]
    weights: dict[Key, tuple[TensorInfo, torch.Tensor]]
    versions: dict[Key, tuple[TensorInfo, int]]  # of all the named copies, sampled or not


class AverageProbe(Probe):
    """Taking a look never waits for the device. Looks are compared at the checks."""

    facts = (Average,)
    needs = (Need.WHOLE_WEIGHTS,)
    is_light = True

    def __init__(self, context: ProbeContext) -> None:
        super().__init__(context)
        self._looks: list[_Look] = []
        self._loose: list[WeakTensor] = []
        self._met: weakref.WeakKeyDictionary[torch.UntypedStorage, int] = weakref.WeakKeyDictionary()  # at this step
        self._next_search, self._extra_searches = _FIRST_SEARCH, _EXTRA_SEARCHES

    def tick(self) -> None:
        if self.context.steps in (1, _FIRST_SEARCH):
            self._looks.append(self._look())

    def check(self, final: bool) -> None:
        paired = [(look, list(_pairs(look))) for look in self._looks if look.step < self.context.steps - 1]
        followers = [copy for _, pairs in paired for copy, _ in pairs if copy.fact is None]
        if paired and paired[-1][0] is self._looks[-1]:  # what resembles no weight is dropped until the next search
            self._loose = list({id(copy.tensor()): copy.tensor for copy in followers}.values())
        if self._extra_searches and any(copy.tensor() is None for copy in followers):
            self._next_search, self._extra_searches = self.context.steps, self._extra_searches - 1
        if not paired or (final and not any(pairs for _, pairs in paired)):
            return
        self._looks = [now := self._look()]
        for before, pairs in reversed(paired):
            if (average := _compare(before, pairs, now)).has_stalled:
                self.context.tell(average)
                self.done = True
                return

    def _look(self) -> _Look:
        trained = [live for live in self.context.inventory.tensors if live.fact.trained and live.fact.is_float]
        shapes, named = {live.fact.shape for live in trained}, self._named()
        if self.context.steps >= self._next_search:
            self._next_search = self.context.steps * _SEARCH_GROWTH
            self._loose = list(map(WeakTensor, self._search(trained, named)))
        named = [live for live in named if live.fact.shape in shapes and _may_be_average(live.tensor)]
        loose = [(None, tensor) for ref in self._loose if (tensor := ref()) is not None and _may_be_average(tensor)]
        copies = [
            _Copy(WeakTensor(tensor), fact, tuple(tensor.shape), version(tensor), values, self._is_new(tensor))
            for fact, tensor in (*spread(named, _MOST_COPIES), *loose)
            if (values := sample(tensor, _SIZE)) is not None
        ]
        copied = {copy.shape for copy in copies}
        weights = {
            fact.key: (fact, values)
            for fact, tensor in spread([live for live in trained if live.fact.shape in copied], _MOST_WEIGHTS)
            if (values := sample(tensor, _SIZE)) is not None
        }
        return _Look(self.context.steps, copies, weights, {h.fact.key: (h.fact, version(h.tensor)) for h in named})

    def _is_new(self, tensor: torch.Tensor) -> bool:
        return self._met.get(_whole_storage(tensor), self.context.steps) == self.context.steps

    def _named(self) -> list[LiveTensor]:
        """The untrained 16-bit tensors of the guarded models, and of the modules that callbacks hold."""
        ours, others = self.context.inventory.tensors, self.context.host.other_modules()
        known = {id(live.tensor) for live in ours} if others else set()
        extra = [
            h for label, m in others.items() for h in read_tensors(label, list(places(m))) if id(h.tensor) not in known
        ]
        return [
            live for live in (*ours, *extra) if live.fact.dtype in HALF and live.fact.is_float and not live.fact.trained
        ]

    def _search(self, trained: list[LiveTensor], named: list[LiveTensor]) -> list[torch.Tensor]:
        """Any other tensor in the process that could be an average: in a list, a dict or a module of its own."""
        shapes, kinds = (
            {h.fact.shape for h in trained},
            {torch.Tensor, nn.Parameter, *(type(h.tensor) for h in trained)},
        )
        tensors = (item for item in gc.get_referrers(*kinds) if type(item) in kinds)
        if not (found := [t for t in tensors if _may_be_average(t) and tuple(t.shape) in shapes]):
            return []
        states = (
            s for optimizer in self.context.inventory.optimizers for s in getattr(optimizer, "state", {}).values()
        )
        known = [live.tensor for live in (*trained, *named)] + [live.tensor.grad for live in trained]
        known += [value for state in states if isinstance(state, dict) for value in state.values()]
        taken = set(map(_storage, known))
        found = [tensor for tensor in found if _storage(tensor) not in taken and not is_sample(local(tensor))]
        for tensor in found:
            self._met.setdefault(_whole_storage(tensor), self.context.steps)
        written, unwritten = ([t for t in found if bool(version(t)) == is_written] for is_written in (True, False))
        return [*spread(written, _MOST_COPIES), *spread(unwritten, _MOST_COPIES)]  # so that batches crowd nothing out


def _may_be_average(tensor: torch.Tensor) -> bool:
    """`is_leaf` rebuilds a view's graph, and may raise for one whose base has been written to."""
    with suppress(RuntimeError):  # the process may hold any tensor, even one whose dtype Python has no name for
        if tensor.dtype in HALF and plain(tensor) is not None and not tensor.is_inference():
            return not tensor.requires_grad or (base_of(tensor) is tensor and tensor.is_leaf)
    return False


def _storage(tensor: object) -> int | None:
    return None if (dense := plain(tensor)) is None else storage_id(dense)


def _whole_storage(tensor: torch.Tensor) -> torch.UntypedStorage:
    dense = plain(tensor)
    return (tensor if dense is None else dense).untyped_storage()


def _pairs(look: _Look) -> Iterator[tuple[_Copy, Key]]:
    """Each copy that resembles a trained tensor, with that tensor."""
    for shape, size in {(copy.shape, len(copy.values)): None for copy in look.copies}:
        copies = [copy for copy in look.copies if (copy.shape, len(copy.values)) == (shape, size)]
        keys = [key for key, (fact, values) in look.weights.items() if (fact.shape, len(values)) == (shape, size)]
        matches = _closest([copy.values for copy in copies], [look.weights[key][1] for key in keys])
        yield from ((copy, keys[at]) for copy, at in zip(copies, matches, strict=True) if at is not None)


def _closest(samples: list[torch.Tensor], others: list[torch.Tensor]) -> list[int | None]:
    """For each sample, the other one that it correlates with most, if that is more than chance would give."""
    if not others:
        return [None] * len(samples)
    left, right = (torch.stack([values.cpu() for values in side]).double() for side in (samples, others))
    left, right = (nn.functional.normalize(side - side.mean(1, keepdim=True)) for side in (left, right))
    correlations, places = (left @ right.T).nan_to_num().max(1)
    least = min(0.95, max(0.5, 4 / math.sqrt(left.shape[1])))
    return [at if value > least else None for value, at in zip(correlations.tolist(), places.tolist(), strict=True)]


def _successor(copy: _Copy, before: _Look, now: _Look) -> _Copy | None:
    """The same tensor, or the one that has taken its place."""
    if (tensor := copy.tensor()) is not None:
        return next((other for other in now.copies if other.tensor() is tensor), None)
    old = {id(other.tensor()) for other in before.copies}
    new = [c for c in now.copies if (c.shape, len(c.values)) == (copy.shape, len(copy.values))]
    new = [other for other in new if other.is_new and id(other.tensor()) not in old]
    (at,) = _closest([copy.values], [other.values for other in new])
    return None if at is None else new[at]


def _compare(before: _Look, pairs: list[tuple[_Copy, Key]], now: _Look) -> Average:
    """Count the values that are far from their weights, and were off before: a hard copy would have changed them."""
    far = stuck = 0
    followers, is_named = {}, False
    for copy, key in pairs:
        if key not in now.weights or (later := _successor(copy, before, now)) is None:
            continue
        (fact, weights), old_weights = now.weights[key], before.weights[key][1]
        if later.values.dtype != copy.values.dtype or not later.values.shape == weights.shape == copy.values.shape:
            continue
        old, new, old_weights, weights = (t.cpu().float() for t in (copy.values, later.values, old_weights, weights))
        is_same = old == new
        if is_same.all() and (later.tensor() is not copy.tensor() or later.version - copy.version < 2):
            continue  # a frozen copy. A write through `.data` leaves the version, but changes the values near zero
        if len(new.unique()) <= 3:  # the signs of the weights, say
            continue
        gap = new.abs().log2().floor().exp2() * torch.finfo(later.values.dtype).eps
        is_far = (new != 0) & ((weights - new).abs() > _FAR * gap) & ((old_weights - old).abs() > gap)
        far, stuck = far + int(is_far.sum()), stuck + int((is_far & is_same).sum())
        follower = later.fact or replace(fact, dtype=later.values.dtype)
        followers[follower.key], is_named = follower, is_named or later.fact is not None
    if is_named:
        written = (f for key, (f, count) in now.versions.items() if count - before.versions.get(key, (f, count))[1] > 1)
        followers = {fact.key: fact for fact in (*written, *followers.values()) if fact.key in now.versions}
    return Average(list(followers.values()), far, stuck, now.step - before.step, is_named)
