"""The largest activation of a pass, which says whether float16 would do. This is the one place that says."""

import math
from collections.abc import Iterable, Iterator

import torch

from ..facts import LargestActivation
from ..policy.formats import is_8_bit, is_16_bit
from ..trace.graph import OpGraph
from ..trace.masks import FILLS, HIDDEN
from ..trace.op import Node, Phase
from ..trace.op_table import Kind
from .errors import ErrorGraph

_FILLED = 1e30  # a value this large was filled in, as before a minimum


def largest_activation(graph: ErrorGraph, dtype: torch.dtype | None = None) -> LargestActivation | None:
    """In this dtype. Without one, in 16 bits, or in any dtype if the pass has none. Only finite values count."""
    if dtype is not None and not any(node.dtype == dtype for node in graph.nodes):
        return None
    left_out = _unwritten(graph) | _flattened(graph) | _after_the_loss(graph)
    nodes = [node for node in graph.nodes if graph.counts(node.index) and node.index not in left_out]
    sizes = [(node, size) for node, size in _sizes(graph.recording.graph, nodes) if math.isfinite(size)]
    if dtype is None:
        wanted = [(node, size) for node, size in sizes if is_16_bit(node.dtype)]
    else:
        wanted = [(node, size) for node, size in sizes if node.dtype == dtype]
    if not wanted and dtype is None:
        wanted = sizes
    if not wanted:
        return None
    node, size = max(wanted, key=lambda each: each[1])
    return LargestActivation(size, node.dtype, node.site)


def largest_by_module(graph: OpGraph, dtype: torch.dtype) -> dict[str, float]:
    """Of each module's own activations in this dtype, by its name. It is inf where one has overflowed."""
    found: dict[str, float] = {}
    for node, size in _sizes(graph, (node for node in graph.nodes if node.dtype == dtype)):
        name = node.site.module.name if node.site.module else ""
        found[name] = max(found.get(name, 0.0), size)
    return found


def _unwritten(graph: ErrorGraph) -> set[int]:
    return {at for at, flag in graph.recording.unwritten.items() if graph.values(flag)[0]}


def _flattened(graph: ErrorGraph) -> set[int]:
    """The arithmetic that only a tanh or the like reads, as the cube in a GELU. An inf there does no harm."""
    flattening, needed, found = set[int](), set[int](), set[int]()
    for node in reversed(graph.nodes):
        if node.phase is not Phase.FORWARD:
            continue
        if node.index in flattening and node.index not in needed and node.name in ("add", "mul", "pow"):
            found.add(node.index)
        flattens = node.index in found or node.name in ("tanh", "sigmoid", "erf")
        (flattening if flattens else needed).update(node.parents)
    return found


def _after_the_loss(graph: ErrorGraph) -> set[int]:
    """Such as a loss scaler's product."""
    losses = set(graph.recording.losses)
    return {node.index for node in graph.nodes if node.size == 1 and not losses.isdisjoint(node.parents)}


def _sizes(graph: OpGraph, nodes: Iterable[Node]) -> Iterator[tuple[Node, float]]:
    """Of the forward pass's ops that a layer lies before. A mask's values do not count, nor 8 bits' scaled ones."""
    numbers = graph.read()
    for node in nodes:
        if not node.is_activation or node.phase is not Phase.FORWARD or is_8_bit(node.dtype):
            continue
        source = graph.nodes[node.parents[0]] if node.kind is Kind.CAST and len(node.parents) == 1 else node
        where = node.extremes or (source.extremes if source.size == node.size else None)  # a cast's are not noted
        if where is None:
            continue
        lowest, highest = numbers[where]
        if math.isnan(lowest):
            yield node, math.inf
            continue
        is_masked = node.is_masked or source.name in FILLS  # nothing in the pass may have read it
        is_filled = node.kind is not Kind.MATMUL and _FILLED <= -lowest < math.inf
        below = 0.0 if is_filled or (is_masked and lowest < HIDDEN) else -lowest
        above = 0.0 if node.kind is not Kind.MATMUL and _FILLED <= highest < math.inf else highest
        yield node, max(below, above)
