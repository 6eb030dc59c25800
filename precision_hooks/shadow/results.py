"""What leaves a step, held against its own spread: rounding that is small beside a value may be large beside that."""

from collections import Counter
from collections.abc import Iterator

import torch

from ..compat.tensors import base_of, last_block, plain
from ..facts import RoundedResult, RunningSum
from ..policy.precision import HALF
from ..trace.graph import walk
from ..trace.op import Node, Op
from ..trace.op_table import LAYERS, Kind
from .errors import ErrorGraph
from .store import can_shadow
from .tail import Tail, roundings, since_last_layer

_FEWEST = 8  # values
_MOST_RESULTS = 256
_LARGE = 4  # nearer to zero, a narrow spread is normal: probabilities, cosines, unit norms
_LARGE_LOGARITHM = 16  # an untrained model's log-probabilities are all near -10
_FLOAT32_NOISE = 2e-6
_LONG_SUM = 32  # terms


class Results:
    def __init__(self, tail: Tail) -> None:
        self._tail, self._graph = tail, tail.graph
        self._left: dict[int, slice] = {}  # by the node that made it: the gap, the spread, and whether it is one number
        self._reduced: dict[int, slice] = {}  # the same, of what a single number was made from

    def after_op(self, op: Op) -> None:
        is_reduction = op.node and op.node.size == 1 and op.name in ("mean", "sum") and op.args[0].numel() > 1
        if is_reduction and len(self._reduced) < _MOST_RESULTS:
            self._note(self._reduced, op.args[0])

    def leaves(self, tensor: torch.Tensor) -> None:
        if len(self._left) < _MOST_RESULTS:
            self._note(self._left, base_of(tensor))

    def note_survivors(self) -> None:
        for tensor in self._tail.store.latest(_MOST_RESULTS // 4):
            self._note(self._left, tensor)

    def facts(self, graph: ErrorGraph) -> Iterator[RoundedResult]:
        told: set[str] = set()
        for at, numbers in self._left.items():
            gap, spread, is_number = graph.values(numbers)
            if not gap > 0.02 * spread:
                continue
            stretch = since_last_layer(graph.nodes, at)
            if not is_number:
                found = self._lost_spread(graph, at, numbers)
            elif not (found := _long_sum(graph, at, gap, spread)) and gap > 0.25 * spread:
                before = (
                    self._lost_spread(graph, n.index, self._reduced[n.index])
                    for n in stretch
                    if n.index in self._reduced
                )
                found = next(filter(None, before), None)
            if found and found.rounding.site.line not in told:
                told.add(found.rounding.site.line)
                yield found

    def has_exact_zeros(self, graph: ErrorGraph) -> bool:
        """A difference of large rounded values, as in DPO's first step. Only a later step shows if it ever moves."""
        zeros = (n for n in graph.nodes if n.name == "sub" and n.is_activation and graph.values(n.extremes) == [0, 0])
        return any(_largest_rounding(graph, node.index) for node in zeros)

    def _note(self, table: dict[int, slice], tensor: torch.Tensor) -> None:
        node = self._graph.writer(tensor) if plain(tensor) is tensor and can_shadow(tensor) else None
        if node is None or not node.is_activation or node.index in table or tensor.is_complex():
            return
        for real in (tensor.detach(), last_block(tensor, self._tail.budget.sample or 1)):
            if real.numel() <= self._tail.budget.other and (shadow := self._tail.store.read(real)) is not None:
                is_outside = node.site.module is None or not node.site.module.name
                figures = _gap_and_spread(real, shadow, by_channel=is_outside)
                table[node.index] = self._graph.numbers.add(*figures, real.numel() == 1)
                return

    def _lost_spread(self, graph: ErrorGraph, at: int, numbers: slice) -> RoundedResult | None:
        gap, spread, _ = graph.values(numbers)
        if not (found := _largest_rounding(graph, at)) or not spread > _FLOAT32_NOISE * _scale(graph, at, found[1]):
            return None
        if not graph.is_suffered(at, [found[0].index], may_doubt=False):
            return None
        stretch = since_last_layer(graph.nodes, at)
        calls = (graph.call(node.index) for node in (found[0], roundings(stretch)[0]))
        return RoundedResult(next(calls), next(calls), found[1], gap / spread, 0, tuple(n.site.line for n in stretch))


def _gap_and_spread(real: torch.Tensor, shadow: torch.Tensor, *, by_channel: bool) -> torch.Tensor:
    """Of all values, or of the channel where their ratio is worst. For a single number, its size is the spread."""
    gaps = (real - shadow).nan_to_num(0, 0, 0)
    if real.numel() == 1:
        return torch.stack([gaps.abs().sum(), shadow.abs().sum()])
    ways = [(gaps.reshape(1, -1), shadow.reshape(1, -1))]
    for dim in {1, real.dim() - 1} if by_channel and real.dim() > 1 else ():
        if real.numel() >= 4 * _FEWEST * real.size(dim):
            ways.append((gaps.movedim(dim, 0).flatten(1), shadow.movedim(dim, 0).flatten(1)))
    figures = torch.cat([torch.stack([gap.square().mean(1).sqrt(), exact.std(1)], 1) for gap, exact in ways])
    worst = figures.index_select(0, (figures[:, 0] / figures[:, 1]).nan_to_num(0, 0).argmax()[None])[0]
    return worst if real.numel() >= _FEWEST else worst * (real == 0).all()  # so few may lie close by chance


def _size(graph: ErrorGraph, node: Node) -> float:
    """A cast's own values are not noted, and a mask's do not count."""
    ends = graph.values(node.extremes) or [end for at in node.parents for end in graph.values(graph.nodes[at].extremes)]
    return max((abs(end) for end in ends if abs(end) < 1e30), default=0.0)


def _scale(graph: ErrorGraph, at: int, largest: float) -> float:
    return _size(graph, graph.nodes[at]) or largest / 100


def _largest_rounding(graph: ErrorGraph, at: int) -> tuple[Node, float] | None:
    """Since the last layer, if it is far enough from zero."""
    stretch = since_last_layer(graph.nodes, at)
    least = _LARGE_LOGARITHM if any("log" in node.name or "entropy" in node.name for node in stretch) else _LARGE
    sizes = [(node, _size(graph, node)) for node in roundings(stretch) if node.is_activation]
    return max((each for each in sizes if each[1] > least), key=lambda each: each[1], default=None)


def _long_sum(graph: ErrorGraph, at: int, gap: float, size: float) -> RoundedResult | None:
    nodes = graph.nodes
    above = walk(
        [at], lambda each: (p for p in nodes[each].parents if nodes[p].kind not in LAYERS and nodes[p].size == 1)
    )
    sums = [nodes[each] for each in above if nodes[each].name == "add" and nodes[each].dtype in HALF]
    line, terms = Counter(node.site.line for node in sums).most_common(1)[0] if sums else ("", 0)
    if terms < _LONG_SUM:
        return None
    chain = [node for node in sums if node.site.line == line]
    total, call = max(_size(graph, node) for node in chain), graph.call(chain[0].index)
    has_cancelled = _size(graph, chain[0]) < total / 2
    return None if has_cancelled or not size else RoundedResult(call, call, total, gap / size, terms, (line,))


def running_sums(graph: ErrorGraph, survivors: list[int]) -> Iterator[RunningSum]:
    """Small 16-bit totals that outlast the pass, and that it has added to."""
    for node in (graph.nodes[at] for at in survivors):
        if node.name == "add" and node.dtype in HALF and node.size <= _FEWEST and node.is_activation:
            earlier = [graph.nodes[at] for at in node.parents if graph.nodes[at].dtype == node.dtype]
            is_repeated = any((each.name, each.site.line) == ("add", node.site.line) for each in earlier)
            if node.updates_input or is_repeated or any(each.kind is Kind.INPUT for each in earlier):
                yield RunningSum(graph.call(node.index))
