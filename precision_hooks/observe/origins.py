"""Which op first made the inf or NaN that reached a loss or a gradient."""

import functools
import math
import threading
from collections.abc import Iterable
from typing import Any

import torch

from ..compat.dispatch import hidden_from_modes
from ..compat.graph import node_number, nodes
from ..compat.tensors import norms, plain
from ..facts import Origin
from ..trace.graph import OpGraph
from ..trace.modules import NOWHERE
from ..trace.op_table import Kind
from ..util.readback import Readback

_NEVER_MAKE_MASKS = frozenset({"log", "log2", "log10", "log1p", "div"})  # nor do matmuls


def forward_origin(graph: OpGraph, loss: torch.Tensor, buffers: Iterable[torch.Tensor]) -> Origin | None:
    """Follow the bad values upstream. Minus infinity counts only if arithmetic made it, since masks hold it.

    The op that reads a bad buffer is blamed, as for a bad weight.
    """
    origins: list[int | None] = []
    of_buffers, _ = graph.writers(buffers), graph.read()
    for node in graph.nodes:
        inherited = min((origin for at in node.parents if (origin := origins[at]) is not None), default=None)
        lowest, highest = graph.extremes(node) or (-math.inf, 0)
        makes_no_mask = node.name in _NEVER_MAKE_MASKS or node.kind in (Kind.MATMUL, Kind.ATTENTION)
        if not node.dtype.is_floating_point or (node.kind is Kind.INPUT and node.index in of_buffers):
            origins.append(None)
        elif not highest < math.inf or (lowest == -math.inf and makes_no_mask and node.extremes):
            origins.append(node.index if inherited is None else inherited)
        else:
            origins.append(inherited if lowest == -math.inf else None)
    last = graph.writer(loss)
    found = origins[last.index] if last else next((origin for origin in reversed(origins) if origin is not None), None)
    return None if found is None else Origin(graph.nodes[found].name, graph.nodes[found].site, graph.nodes[found].size)


class BackwardTrace:
    """Hooks on the nodes of one graph. They go with it."""

    def __init__(self, loss: torch.Tensor, graph: OpGraph) -> None:
        self._edges: list[tuple[Origin, int, int | None]] = []  # in the order in which they ran
        self._norms, self._handles, self._lock = Readback(), [], threading.Lock()
        for node in list(nodes([loss])):
            children = [child for child, _ in node.next_functions]
            if targets := [
                None if child is None or hasattr(child, "variable") else node_number(child) for child in children
            ]:
                op = graph.by_autograd_node.get(number := node_number(node))
                origin = Origin(op.name, op.site, op.size) if op else Origin(node.name(), NOWHERE)
                self._handles.append(node.register_hook(functools.partial(self._note, origin, number, targets)))

    def origin(self) -> Origin | None:
        """The first node whose bad result reached a parameter. One that a mask has stopped on the way is harmless."""
        while self._handles:
            self._handles.pop().remove()
        inherited: dict[int, Origin] = {}
        for (origin, source, target), norm in zip(self._edges, self._norms.wait(), strict=True):
            if not math.isfinite(norm):
                if target is None:
                    return inherited.get(source, origin)
                inherited.setdefault(target, inherited.get(source, origin))
        return None

    def _note(self, origin: Origin, source: int, targets: list[int | None], results: Any, given: Any) -> None:
        for target, gradient in zip(targets, map(plain, results), strict=False):
            if gradient is not None and gradient.is_floating_point() and gradient.itemsize > 1:
                with self._lock, hidden_from_modes():
                    self._edges.append((origin, source, target))
                    self._norms.add(*norms([gradient.detach()]))
