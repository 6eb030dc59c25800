"""Measures what leaves a step against its own spread: rounding that is small beside a value may be large there."""

import torch

from ..compat.tensors import base_of, plain
from ..trace.op import Node, Op
from .pairs import Pair, latest_pairs, pair
from .post_layer import PostLayerShadow
from .store import can_shadow

FEWEST_VALUES = 8  # fewer may lie close together by chance
_FEWEST_IN_A_CHANNEL = 32
_MOST_RESULTS = 256
_MOST_SURVIVORS = 64


class ResultMeter:
    """By the node that made a result, it notes the gap, the spread, and whether the result is one number."""

    def __init__(self, shadow: PostLayerShadow) -> None:
        self.left: dict[int, slice] = {}
        self.reduced: dict[int, slice] = {}  # of what a single number was made from
        self._shadow, self._graph = shadow, shadow.graph

    def after_op(self, op: Op) -> None:
        is_reduction = op.name in ("mean", "sum") and op.node and op.node.size == 1 and op.args[0].numel() > 1
        if is_reduction and len(self.reduced) < _MOST_RESULTS:
            self._note(self.reduced, op.args[0])

    def leaves(self, tensor: torch.Tensor) -> None:
        if len(self.left) < _MOST_RESULTS:
            self._note(self.left, base_of(tensor))

    def note_survivors(self) -> None:
        for node, found in latest_pairs(self._shadow, _MOST_SURVIVORS):
            if node.is_activation and node.index not in self.left:
                self.left[node.index] = self._measure(node, found)

    def _note(self, notes: dict[int, slice], tensor: torch.Tensor) -> None:
        if plain(tensor) is not tensor or not can_shadow(tensor) or tensor.is_complex():
            return
        node = self._graph.writer(tensor)
        if node and node.is_activation and node.index not in notes and (found := pair(self._shadow, tensor)):
            notes[node.index] = self._measure(node, found)

    def _measure(self, node: Node, found: Pair) -> slice:
        is_outside = node.site.module is None or not node.site.module.name
        figures = _gap_and_spread(found.real, found.exact, by_channel=is_outside)
        return self._graph.numbers.add(*figures, found.real.numel() == 1)


def _gap_and_spread(real: torch.Tensor, shadow: torch.Tensor, *, by_channel: bool) -> torch.Tensor:
    """Of all values, or of the channel where their ratio is worst. For a single number, its size is the spread."""
    gaps = (real.to(shadow.dtype) - shadow).nan_to_num(0, 0, 0)
    if real.numel() == 1:
        return torch.stack([gaps.abs().sum(), shadow.abs().sum()])
    ways = [(gaps.reshape(1, -1), shadow.reshape(1, -1))]
    for dim in {1, real.dim() - 1} if by_channel and real.dim() > 1 else ():
        if real.numel() >= _FEWEST_IN_A_CHANNEL * real.size(dim):
            ways.append((gaps.movedim(dim, 0).flatten(1), shadow.movedim(dim, 0).flatten(1)))
    figures = torch.cat([torch.stack([gap.square().mean(1).sqrt(), exact.std(1)], 1) for gap, exact in ways])
    worst = figures.index_select(0, (figures[:, 0] / figures[:, 1]).nan_to_num(0, 0).argmax()[None])[0]
    if real.numel() < FEWEST_VALUES:  # so few count only if nothing is left of them
        return worst * (real == 0).all()
    return worst
