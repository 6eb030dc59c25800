"""Which op first made the inf or NaN that reached a loss or a gradient."""

import functools
import math
import threading
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from typing import Any

import torch

from ..compat.compiler import name_of
from ..compat.dispatch import hidden_from_modes
from ..compat.graph import node_number, nodes_to_hook
from ..compat.patching import Lifetime
from ..compat.tensors import norms, plain
from ..facts import Origin
from ..trace.graph import OpGraph
from ..trace.listeners import Pass
from ..trace.modules import NOWHERE
from ..trace.op_table import Kind
from ..trace.replay_backward import Rerun
from ..util.readback import Readback
from .finite import non_finite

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
    """Hooks on the nodes of one graph, for one backward pass."""

    def __init__(self, outputs: Sequence[torch.Tensor], origin_of: Callable[[int], Origin | None]) -> None:
        """`origin_of` gives the op that made the node with a number."""
        self._edges: list[tuple[Origin, int, int | None]] = []  # in the order in which they ran
        self._norms, self._lock, self.hooks = Readback(), threading.Lock(), Lifetime()
        self._failure: Exception | None = None
        self.nodes: dict[int, Any] = {}
        self.inside: dict[int, Origin] = {}  # what is known of the ops inside compiled nodes
        for node in nodes_to_hook(outputs):
            children = [child for child, _ in node.next_functions]
            is_end = [child is None or hasattr(child, "variable") for child in children]
            targets = [None if ends else node_number(child) for child, ends in zip(children, is_end, strict=True)]
            if targets:
                number = node_number(node)
                self.nodes[number] = node
                origin = origin_of(number) or Origin(node.name(), NOWHERE)
                self.hooks.callback(node.register_hook(functools.partial(self._note, origin, number, targets)).remove)

    @classmethod
    def of_pass(cls, loss: torch.Tensor, current: Pass, *, opens_compiled: bool) -> "BackwardTrace":
        def origin_of(number: int) -> Origin | None:
            if call := current.compiled.get(number):
                return Origin(call.nodes[-1].name, call.nodes[-1].site) if call.nodes else None
            op = current.graph.by_autograd_node.get(number)
            return Origin(op.name, op.site, op.size) if op else None

        trace = cls([loss], origin_of)
        for number in current.compiled.keys() & trace.nodes.keys() if opens_compiled else ():
            look = functools.partial(trace._look_inside, number, current)
            current.compiled[number].backward.hook(trace.nodes[number], trace.hooks, look)
        return trace

    def origin(self) -> Origin | None:
        """The first node whose bad result reached a parameter. One that a mask has stopped on the way is harmless."""
        self.hooks.close()
        self.nodes.clear()
        if self._failure:
            raise self._failure
        inherited: dict[int, Origin] = {}
        for (origin, source, target), norm in zip(self._edges, self._norms.wait(), strict=True):
            if not math.isfinite(norm):
                first = inherited.get(source, self.inside.get(source, origin))
                if target is None:
                    return first
                inherited.setdefault(target, first)
        return None

    def _note(self, origin: Origin, source: int, targets: list[int | None], results: Any, given: Any) -> None:
        """This runs inside the user's backward pass, so an error waits for `origin`."""
        try:
            for target, gradient in zip(targets, map(plain, results), strict=False):
                if gradient is not None and gradient.is_floating_point() and gradient.itemsize > 1:
                    with self._lock, hidden_from_modes():
                        self._norms.add(*norms([gradient.detach()]))
                        self._edges.append((origin, source, target))
        except Exception as error:
            self._failure = error.with_traceback(None)

    def _look_inside(self, number: int, current: Pass, results: Any, given: Any) -> None:
        backward = current.compiled[number].backward

        def trace_eagerly(rerun: Rerun) -> Origin | None:
            def origin_of(at: int) -> Origin | None:
                node = rerun.nodes.get(at)
                return Origin(name_of(node), current.modules.site_of(node, backward.run)) if node else None

            trace = BackwardTrace(rerun.outputs, origin_of)
            rerun.gradients()
            return trace.origin()

        with suppress(Exception):  # then the compiled code as a whole is named
            with hidden_from_modes():
                starts_here = non_finite(enumerate(results)) and not non_finite(enumerate(given))
            if starts_here and (origin := backward.rerun(trace_eagerly)):
                around = current.compiled[number].nodes[-1].site
                self.inside[number] = origin._replace(
                    site=origin.site if origin.site.module else around._replace(line=origin.site.line)
                )
