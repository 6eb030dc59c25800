"""Finds results that lost their variation to rounding after the last layer, and totals that stall."""

import math
from collections import Counter
from collections.abc import Iterator, Sequence

from ..facts import RoundedResult, RunningSum
from ..policy.formats import is_low_precision
from ..shadow.results import FEWEST_VALUES
from ..trace.graph import walk
from ..trace.op import Node
from ..trace.op_table import LAYERS, NORMS, Kind
from .errors import ErrorGraph
from .stretches import roundings, since_last_layer

_NOTICEABLE = 0.02  # of a result's spread: less is not worth a closer look
_FAR_OFF = 0.25  # of a single number, before the values that it was made from are judged
_LARGE = 4  # nearer to zero, a narrow spread is normal: probabilities, cosines, unit norms
_LARGE_LOGARITHM = 16  # an untrained model's log-probabilities are all near -10
_FLOAT32_NOISE = 2e-6  # a spread below this, relative to the values, is none
_LONG_SUM = 32  # terms
_LARGEST_VALUE = 1e30  # anything beyond is a mask
# A length is read for its size. Behind a norm layer, all lengths are equal in truth.
_LENGTHS = frozenset({"linalg_vector_norm", "norm", "sqrt", "std", "var"})
_SQUARES = frozenset({"pow", "square", "abs"})
_DIFFERENCES = frozenset({"sub", "rsub"})


def rounded_results(graph: ErrorGraph) -> Iterator[RoundedResult]:
    told: set[str] = set()
    for at, numbers in graph.recording.spreads.items():
        found = _damage(graph, at, numbers)
        if found and found.rounding.site.line not in told:
            told.add(found.rounding.site.line)
            yield found


def running_sums(graph: ErrorGraph) -> Iterator[RunningSum]:
    """Small 16-bit totals that outlast the pass, and that it has added to."""
    for node in (graph.nodes[at] for at in graph.recording.survivors):
        if node.name == "add" and is_low_precision(node.dtype) and node.size <= FEWEST_VALUES and node.is_activation:
            earlier = [graph.nodes[at] for at in node.parents if graph.nodes[at].dtype == node.dtype]
            is_repeated = any((each.name, each.site.line) == ("add", node.site.line) for each in earlier)
            if node.updates_input or is_repeated or any(each.kind is Kind.INPUT for each in earlier):
                yield RunningSum(graph.call(node.index))


def has_exact_zeros(graph: ErrorGraph) -> bool:
    """A difference of large rounded values, as in DPO's first step. Only a later step shows if it ever moves."""
    differences = (node for node in graph.nodes if node.name == "sub" and node.is_activation)
    return any(_largest_rounding(graph, node.index) for node in differences if graph.values(node.extremes) == [0, 0])


def _damage(graph: ErrorGraph, at: int, numbers: slice) -> RoundedResult | None:
    gap, spread, is_one_number = graph.values(numbers)
    if not gap > _NOTICEABLE * spread:
        return None
    if not is_one_number:
        return _lost_spread(graph, at, numbers)
    if found := _long_sum(graph, at, gap, spread):
        return found
    if gap > _FAR_OFF * spread:
        reduced = graph.recording.reduced_spreads
        for node in since_last_layer(graph.nodes, at):
            if node.index in reduced and (found := _lost_spread(graph, node.index, reduced[node.index])):
                return found
    return None


def _lost_spread(graph: ErrorGraph, at: int, numbers: slice) -> RoundedResult | None:
    gap, spread, _ = graph.values(numbers)
    if (largest := _largest_rounding(graph, at)) is None:
        return None
    rounding, size = largest
    scale = _size(graph, graph.nodes[at]) or size / 100  # rounding may have left only zeros
    if not spread > _FLOAT32_NOISE * scale or not graph.occurs_in_compiled_code(at, [rounding.index], may_doubt=False):
        return None
    stretch = since_last_layer(graph.nodes, at)
    first, lines = roundings(stretch)[0], tuple(node.site.line for node in stretch)
    return RoundedResult(graph.call(rounding.index), graph.call(first.index), size, gap / spread, 0, lines)


def _size(graph: ErrorGraph, node: Node) -> float:
    """A cast's own values are not noted, and a mask's do not count."""
    ends = graph.values(node.extremes) or [end for at in node.parents for end in graph.values(graph.nodes[at].extremes)]
    return max((abs(end) for end in ends if abs(end) < _LARGEST_VALUE), default=0.0)


def _largest_rounding(graph: ErrorGraph, at: int) -> tuple[Node, float] | None:
    """Since the last layer, if it is far enough from zero, and with its size."""
    stretch = since_last_layer(graph.nodes, at)
    has_logarithm = any("log" in node.name or "entropy" in node.name for node in stretch)
    least = _LARGE_LOGARITHM if has_logarithm else _LARGE
    units = _units(graph, stretch)
    sizes = [(node, _size(graph, node)) for node in roundings(stretch) if node.is_activation]
    large = [(node, size) for node, size in sizes if size > least * units[node.index]]
    return max(large, key=lambda each: each[1], default=None)


def _units(graph: ErrorGraph, stretch: Sequence[Node]) -> dict[int, float]:
    """What counts as 1 in each op's result. A share is no further from zero in percent, or as a count.

    An offset is what moves values far from zero. Once they are subtracted, their differences matter in any unit.
    """
    units = dict.fromkeys((node.index for node in stretch), 1.0)
    for node in stretch:
        inputs = [graph.nodes[at] for at in node.parents if graph.nodes[at].is_activation]
        unit = max((units.get(each.index, 1.0) for each in inputs), default=1.0)
        before, size = max((_size(graph, each) for each in inputs), default=0.0), _size(graph, node)
        if _is_length(node, inputs) or node.name in NORMS:  # either undoes what lay before it
            units |= {each.index: math.inf for each in since_last_layer(graph.nodes, node.index)}
            unit = max(1.0, size)
        elif before and (node.name in ("mul", "div") or (node.name == "sum" and _are_shares(graph, inputs))):
            unit = max(1.0, unit * size / before) if before <= unit else 1.0
        elif node.name == "add" and len(inputs) == 1:
            unit = 1.0
        units[node.index] = unit
    for node in stretch:
        if node.name in _DIFFERENCES and node.is_activation:
            subtracted = (each for each in since_last_layer(graph.nodes, node.index) if each.name not in NORMS)
            units |= {each.index: 1.0 for each in subtracted}
    return units


def _is_length(node: Node, inputs: Sequence[Node]) -> bool:
    return node.name in _LENGTHS or (node.name in ("sum", "mean") and any(each.name in _SQUARES for each in inputs))


def _are_shares(graph: ErrorGraph, nodes: Sequence[Node]) -> bool:
    ends = [end for node in nodes for end in graph.values(node.extremes)]
    return bool(ends) and min(ends) >= 0 and max(ends) <= 1


def _long_sum(graph: ErrorGraph, at: int, gap: float, size: float) -> RoundedResult | None:
    nodes = graph.nodes

    def single_numbers_before(each: int) -> list[int]:
        return [at for at in nodes[each].parents if nodes[at].kind not in LAYERS and nodes[at].size == 1]

    above = (nodes[each] for each in walk([at], single_numbers_before))
    sums = [node for node in above if node.name == "add" and is_low_precision(node.dtype)]
    if not sums or not size:
        return None
    line, terms = Counter(node.site.line for node in sums).most_common(1)[0]
    chain = [node for node in sums if node.site.line == line]
    total, call = max(_size(graph, node) for node in chain), graph.call(chain[0].index)
    has_cancelled = _size(graph, chain[0]) < total / 2
    if terms < _LONG_SUM or has_cancelled:
        return None
    return RoundedResult(call, call, total, gap / size, terms, (line,))
