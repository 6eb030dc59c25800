"""One real update, on small blocks of the weights: taken without waiting, and replayed in float32 later."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from ...compat.tensors import plain, sparse_parts
from ...facts import TensorInfo
from ..model.tensors import LiveTensor
from .simulator import OptimizerSimulator, isolated
from .state import BLOCK_SIZE, Block, sample_state

_GOLDEN_RATIO = 0.618034  # its multiples fill the unit interval evenly


class Movement(NamedTuple):
    """Sums of absolute values over a whole tensor, or over all those that it was picked to stand for."""

    intended: float = 0.0  # what a float32 optimizer would have moved
    lost: float = 0.0  # the part of that on weights which stayed as they were
    gradient: float = 0.0

    def plus(self, other: "Movement", times: float = 1.0) -> "Movement":
        return Movement(*(mine + times * theirs for mine, theirs in zip(self, other, strict=True)))

    @property
    def share(self) -> float:
        return self.lost / self.intended if self.intended else 0.0


@dataclass
class UpdateSample:
    fact: TensorInfo
    stands_for: float  # this many weights
    block: Block
    before: torch.Tensor
    gradient: torch.Tensor
    is_sparse: bool
    state: dict[Any, Any]
    after: torch.Tensor | None = None

    @property
    def as_given(self) -> torch.Tensor:
        """The gradient, in the layout in which the optimizer got it."""
        return self.gradient.to_sparse(1) if self.is_sparse else self.gradient

    def read_result(self, parameter: torch.Tensor | None) -> None:
        weights = plain(parameter)
        if weights is not None and weights.dtype == self.before.dtype and weights.untyped_storage().size():
            after = self.block.of(weights)
            self.after = after.to(self.before.device) if after.shape == self.before.shape else None


def pick(tensors: Sequence[LiveTensor], most: int, turn: int) -> Iterator[tuple[LiveTensor, float]]:
    """Tensors by their size, others at each turn, with the number of weights that each stands for."""
    tensors, total = sorted(tensors, key=lambda live: live.fact.size), sum(live.fact.size for live in tensors)
    while tensors and most and tensors[-1].fact.size * most >= total:  # too large a part to be left to chance
        live = tensors.pop()
        total, most = total - live.fact.size, most - 1
        yield live, live.fact.size
    position = turn * _GOLDEN_RATIO % 1
    for live in tensors:
        position += live.fact.size * most / total
        if position >= 1:
            position -= 1
            yield live, total / most


def take(
    live: LiveTensor,
    optimizer: Any,
    *,
    stands_for: float = 1,
    turn: int = 0,
    values: int = BLOCK_SIZE,
    with_state: bool = True,
    may_wait: bool = False,
) -> UpdateSample | None:
    """Just before the update."""
    weights, gradient = plain(live.tensor), live.tensor.grad
    if weights is None or gradient is None or not weights.untyped_storage().size():
        return None
    if gradient.is_sparse:
        indices, entries = sparse_parts(gradient)
        if len(indices) > 1 or not len(entries):
            return None
        block = Block(weights.shape, turn, values, indices[0, :32].clone())
        slopes, stands_for = block.of_rows(entries), stands_for * min(1, len(entries) / len(weights))
    elif (dense := plain(gradient)) is not None:
        block = Block(weights.shape, turn, values)
        slopes = block.of(dense)
        if may_wait and dense.dim() == 2 and not slopes.any():
            rows = dense[:, 0].nonzero()[:32, 0]  # few of an embedding's rows have a gradient
            if len(rows):
                block = Block(weights.shape, turn, values, rows)
                slopes = block.of(dense)
    else:
        return None
    slopes = slopes.to(torch.float32, copy=gradient.is_sparse)
    if (scale := getattr(optimizer, "grad_scale", None)) is not None:  # a fused optimizer unscales by itself
        slopes = slopes / scale.to(slopes.device, non_blocking=not slopes.is_cpu)
    state = sample_state(optimizer.state.get(live.tensor, {}), block) if with_state else {}
    return UpdateSample(live.fact, stands_for, block, block.of(weights), slopes, gradient.is_sparse, state)


def replay(simulator: OptimizerSimulator, samples: list[UpdateSample]) -> list[Movement]:
    """A change is lost if it is too small for the weight's dtype, and the real weight did stay. This waits."""
    weights = [sample.before.float() for sample in samples]
    with isolated(*(weight.device for weight in weights)):
        changes = simulator.changes(weights, [s.as_given for s in samples], states=[s.state for s in samples])
    movements = []
    for sample, weight, change in zip(samples, weights, changes, strict=True):
        before, size = sample.before, change.abs()
        stayed = ((weight + change).to(before.dtype) == before) & (sample.after == before)
        sums = torch.stack([size, size * stayed, sample.gradient.abs()]).reshape(3, -1).mean(1).tolist()
        movements.append(Movement().plus(Movement(*sums), sample.stands_for))
    return movements
