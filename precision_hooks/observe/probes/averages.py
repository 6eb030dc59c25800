"""Moving averages of the weights in 16 bits, known by the ops that update them.

An average is a tensor whose new values are made from its own old ones and from one trained weight, and from nothing
else. A rollout engine may unmap its tensors at any moment, so values are sampled only inside the op that touches them.
"""

import weakref
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, Generic, NamedTuple, TypeVar

import torch

from ...compat.tensors import plain
from ...compat.walk import places
from ...facts import Average, Key, TensorInfo
from ...policy.formats import is_16_bit
from ...trace.op import Op
from ..model.tensors import read_tensors
from ..reasons import Reason
from ..samples import sample
from .base import Need, Probe, ProbeContext

_SIZE = 256  # values of each tensor
_MOST_TENSORS = 4096  # with three samples each, they take some 10 MB
_FAR = 8  # gaps between neighbouring values. An average that lags by less is as good as its dtype allows
_NEAR = 0.7  # an average's distance from its weight, beside their size. A gradient or a difference is at about 1

_COPIES = frozenset({"copy", "_to_copy", "clone"})
_LINEAR = _COPIES | {"lerp", "add", "sub", "rsub", "mul", "div", "neg"}
_Value = TypeVar("_Value")


@dataclass(eq=False)
class _Candidate:
    """A 16-bit tensor with a trained one's shape, and what the updates since have made of it."""

    old: torch.Tensor
    fact: TensorInfo | None  # None outside every known module
    new: torch.Tensor | None = None
    weight: "_Weight | None" = None


class _Weight(NamedTuple):
    fact: TensorInfo
    values: torch.Tensor


class _Lineage(NamedTuple):
    """What a tensor's values are made from."""

    candidate: _Candidate | None = None
    weight: _Weight | None = None


_MIXED = _Lineage()  # something else went into it: a gradient, noise, a compensation term


class _ByPlace(Generic[_Value]):
    """Keyed by where a tensor's values lie, so `.data` and `detach` find the same entry. It keeps no tensor alive."""

    def __init__(self) -> None:
        self._storages: weakref.WeakKeyDictionary[torch.UntypedStorage, dict[object, _Value]]
        self._storages = weakref.WeakKeyDictionary()

    def get(self, tensor: torch.Tensor) -> _Value | None:
        return self._storages.get(tensor.untyped_storage(), {}).get((tensor.storage_offset(), tensor.shape))

    def set(self, tensor: torch.Tensor, value: _Value) -> None:
        self._storages.setdefault(tensor.untyped_storage(), {})[tensor.storage_offset(), tensor.shape] = value


class AverageProbe(Probe):
    facts = (Average,)
    watches = (Reason.AVERAGES,)
    needs = (Need.OPS, Need.WHOLE_WEIGHTS)
    ops = _LINEAR | {f"_foreach_{name}" for name in _LINEAR}

    def __init__(self, context: ProbeContext) -> None:
        super().__init__(context)
        self._step = context.step
        self._known: _ByPlace[TensorInfo] = _ByPlace()
        self._shapes: set[torch.Size] = set()  # of the trained weights
        self._lineages: _ByPlace[_Lineage] = _ByPlace()
        self._before_write: list[_Lineage] = []  # one for each result of the op that is running
        self._candidates: weakref.WeakSet[_Candidate] = weakref.WeakSet()
        self._averages: dict[_Candidate, None] = {}  # those that a weight has gone into
        held = (read_tensors(label, list(places(module))) for label, module in context.host.other_modules().items())
        for fact, tensor in (*(live for tensors in held for live in tensors), *context.inventory.tensors):
            if fact.is_float and (dense := plain(tensor)) is not None:
                self._known.set(dense, fact)
                if fact.trained:
                    self._shapes.add(dense.shape)

    def before_write(self, op: Op) -> None:
        if op.name in (self.ops or ()):
            self._before_write = [self._combine(op, operands) for operands in _operands(op)]
        else:
            for written in filter(self._may_follow, op.written):
                self._lineages.set(written, _MIXED)

    def after_op(self, op: Op) -> None:
        lineages = self._before_write if op.info.written else [self._combine(op, each) for each in _operands(op)]
        for result, lineage in zip(op.outputs, lineages, strict=False):
            if not self._may_follow(result) or self._trained(result):
                continue
            self._lineages.set(result, lineage)
            candidate = lineage.candidate
            if candidate and lineage.weight and result.dtype == candidate.old.dtype:
                candidate.new, candidate.weight = sample(result, _SIZE), lineage.weight
                self._averages[candidate] = None

    def verdict(self, blind_spots: Sequence[str]) -> None:
        """Count the values that are far from their weights, and those of them that the update left as they were."""
        far = stuck = 0
        followers: dict[Key, TensorInfo] = {}
        is_named = False
        for average in self._averages:
            assert average.new is not None and average.weight is not None
            old, new, weights = (each.cpu().float() for each in (average.old, average.new, average.weight.values))
            if not (new - weights).norm() < _NEAR * max(new.norm(), weights.norm()):
                continue
            gap = new.abs().log2().floor().exp2() * torch.finfo(average.old.dtype).eps
            is_far = (new != 0) & ((weights - new).abs() > _FAR * gap)
            far += int(is_far.sum())
            stuck += int((is_far & (old == new)).sum())
            follower = average.fact or replace(average.weight.fact, dtype=average.old.dtype)
            followers[follower.key] = follower
            is_named |= average.fact is not None
        if followers:
            self.context.tell(Average(list(followers.values()), far, stuck, self._step, is_named))

    def _may_follow(self, tensor: torch.Tensor) -> bool:
        return plain(tensor) is tensor and tensor.shape in self._shapes

    def _trained(self, tensor: torch.Tensor) -> TensorInfo | None:
        fact = self._known.get(tensor)
        return fact if fact and fact.trained else None

    def _combine(self, op: Op, operands: list[Any]) -> _Lineage:
        tensors = [each for each in operands if isinstance(each, torch.Tensor) and each.numel() > 1]
        is_switched_off = op.name.endswith(("lerp", "mul")) and _is_zero(operands[-1])  # a decay of exactly 1
        if is_switched_off or _is_zero(op.kwargs.get("alpha")) or not all(map(self._may_follow, tensors)):
            return _MIXED
        is_part_of_model = op.trains and any(tensor.requires_grad for tensor in tensors)
        is_optimizers = op.info.written == op.info.arguments[:1] and bool(tensors) and bool(self._trained(tensors[0]))
        if is_part_of_model or is_optimizers:
            return _MIXED
        if op.name.endswith("copy") and op.info.written:
            tensors = tensors[1:]
        lineages = [self._lineage_of(tensor) for tensor in tensors]
        candidates = {each.candidate for each in lineages if each.candidate}
        weights = {each.weight.fact.key: each.weight for each in lineages if each.weight}
        if not lineages or any(each is _MIXED for each in lineages) or len(candidates) > 1 or len(weights) > 1:
            return _MIXED
        return _Lineage(next(iter(candidates), None), next(iter(weights.values()), None))

    def _lineage_of(self, tensor: torch.Tensor) -> _Lineage:
        if fact := self._trained(tensor):
            values = sample(tensor, _SIZE)
            return _MIXED if values is None else _Lineage(weight=_Weight(fact, values))
        if (known := self._lineages.get(tensor)) is not None:
            return known
        if not is_16_bit(tensor.dtype) or len(self._candidates) >= _MOST_TENSORS:
            return _MIXED
        if (old := sample(tensor, _SIZE)) is None:
            return _MIXED
        lineage = _Lineage(_Candidate(old, self._known.get(tensor)))
        self._candidates.add(lineage.candidate)  # type: ignore[arg-type]
        self._lineages.set(tensor, lineage)
        return lineage


def _operands(op: Op) -> Iterator[list[Any]]:
    """For each result. A foreach op has one for each item of its lists."""
    if not op.name.startswith("_foreach"):
        yield list(op.args)
        return
    for at in range(len(op.args[0])):
        yield [each[at] if isinstance(each, list | tuple) else each for each in op.args]


def _is_zero(value: object) -> bool:
    return isinstance(value, int | float) and value == 0
