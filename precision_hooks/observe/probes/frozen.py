"""16-bit weights that nothing trains, and that change all the same."""

from collections.abc import Sequence
from typing import NamedTuple

import torch

from ...compat.tensors import WeakTensor, plain
from ...facts import FrozenChange, LostMerge, TensorInfo
from ...policy.formats import is_16_bit
from ..model.tensors import LiveTensor
from ..samples import spread
from .base import EngineLimit, Monitor, ProbeContext

_MOST_TENSORS = 64
_SIDE = 64  # of the block that is sampled
_FEWEST = 16  # changed values
_FAR = 0.1  # of the usual weight. Rounding moves values this far only once it has moved most of them
_ONE_SIDED = 0.8  # rounding moves about as many values towards zero as away from it
_LIKE_A_TRAINED_WEIGHT = 0.9  # a cosine: then it is a teacher or an average
# A merge that was lost left most values as they were, and moved most of the smallest, by more than all the others.
_MOSTLY_UNCHANGED = 0.75
_SMALLEST_MOSTLY_CHANGED = 0.7


class _Followed(NamedTuple):
    fact: TensorInfo
    tensor: WeakTensor
    first: torch.Tensor


class FrozenProbe(Monitor):
    """A real update moves nearly every value that could hold it. Adding and subtracting gives many back exactly."""

    facts = (FrozenChange, LostMerge)
    looks_at_close = True
    gap = EngineLimit(
        lambda traits: traits.flattens_weights, "the weights are flattened, so frozen ones are not followed"
    )

    def __init__(self, context: ProbeContext) -> None:
        super().__init__(context)
        self._followed: list[_Followed] | None = None

    def tick(self) -> None:
        if self._followed is None:
            frozen = [] if self.gap.under(self.context.run.traits) else spread(self._frozen(), _MOST_TENSORS)
            blocks = ((fact, tensor, _block(tensor)) for fact, tensor in frozen)
            self._followed = [_Followed(fact, WeakTensor(t), block) for fact, t, block in blocks if block is not None]
            self.done = not frozen and not self._frozen()

    def verdict(self, blind_spots: Sequence[str]) -> None:
        if self.gap.under(self.context.run.traits) and self._frozen():
            self.cannot(self.gap.reason)

    def check(self, final: bool) -> None:
        moved = []
        for fact, tensor, first in self._followed or ():
            now = _block(tensor())
            if now is None or (now.shape, now.dtype) != (first.shape, first.dtype) or torch.equal(now.to(first), first):
                continue
            before, after = first.cpu().float(), now.cpu().float()
            before = before.where(after != 0, 0)  # those were pruned
            change = after - before
            if not change.any() or not change.isfinite().all():
                continue
            if not (_is_deliberate(before, change) or self._follows_trained(fact, after)):
                moved.append((fact, before, change))
        if moved:
            self._judge(*map(list, zip(*moved, strict=True)))

    def _judge(self, facts: list[TensorInfo], befores: list[torch.Tensor], changes: list[torch.Tensor]) -> None:
        before, change = (torch.cat([each.flatten() for each in part]) for part in (befores, changes))
        if (changed := int(change.count_nonzero())) < _FEWEST:
            return
        unchanged, smallest = 1 - changed / len(change), change[before.abs().argsort()[: max(4, changed // 8)]].abs()
        only_smallest_moved = (smallest > 0).float().mean() > _SMALLEST_MOSTLY_CHANGED
        if unchanged > _MOSTLY_UNCHANGED and only_smallest_moved and change.abs().mean() < smallest.mean() / 3:
            self.context.tell(LostMerge(facts, unchanged))
        else:
            steps = torch.cat(list(map(_in_steps, befores, changes, (fact.dtype for fact in facts))))
            counts = int((steps == 0).sum()), int(((steps > 0) & (steps < 2.5)).sum())
            self.context.tell(FrozenChange(facts, self.context.steps, float(change.norm() / before.norm()), *counts))

    def _frozen(self) -> list[LiveTensor]:
        narrow = (
            live for live in self.context.inventory.parameters() if is_16_bit(live.fact.dtype) and live.fact.is_float
        )
        return [live for live in narrow if not live.fact.trained and len(live.fact.shape or ()) > 1]

    def _follows_trained(self, fact: TensorInfo, values: torch.Tensor) -> bool:
        alike = (
            live for live in self.context.inventory.parameters() if live.fact.trained and live.fact.shape == fact.shape
        )
        blocks = (block for live in alike if (block := _block(live.tensor)) is not None and block.shape == values.shape)
        return any(
            torch.cosine_similarity(block.cpu().float().flatten(), values.flatten(), 0) > _LIKE_A_TRAINED_WEIGHT
            for block in blocks
        )


def _block(tensor: torch.Tensor | None) -> torch.Tensor | None:
    if (dense := plain(tensor)) is None or dense.dim() < 2 or not dense.untyped_storage().size():
        return None
    return dense.detach()[:_SIDE, :_SIDE].flatten(1)[:, :_SIDE].clone()


def _is_deliberate(before: torch.Tensor, change: torch.Tensor) -> bool:
    """A clamp, a reset of some rows or a shrinking leaves most values exactly as they were too."""
    is_changed = change != 0
    moves = change[is_changed]
    few_moved_far = is_changed.float().mean() < 0.5 and moves.abs().median() > _FAR * before.square().mean().sqrt()
    return bool(few_moved_far or (moves.sign() * before[is_changed].sign()).mean().abs() > _ONE_SIDED)


def _in_steps(before: torch.Tensor, change: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """Changes in units of the spacing, where that is below the usual change in the value's row and column."""
    sizes, spacing = change.abs(), torch.finfo(dtype).eps * 2 ** before.abs().log2().floor()
    return (sizes / spacing)[(before != 0) & (spacing < sizes.mean(1, keepdim=True) * sizes.mean(0) / sizes.mean())]
