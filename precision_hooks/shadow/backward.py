"""Hooks on autograd's graph, for one backward pass that is shadowed."""

import re
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch

from ..compat.dispatch import hidden_from_modes
from ..compat.graph import node_number, nodes
from ..compat.patching import Lifetime
from ..trace.graph import OpGraph
from ..trace.modules import NOWHERE
from ..trace.op import Phase

# Under any dispatch mode these take another formula, which gives other bits. So they run unseen, without a shadow.
_CHANGED_BY_MODES = re.compile(r"(Prod|Cumprod|Linalg(?!VectorNorm|Cross)\w+)Backward")


def hook_graph(
    outputs: Any, graph: OpGraph, on_gradient: Callable[[torch.Tensor], None] | None, during: Lifetime
) -> None:
    """A parameter's gradient is shown as it arrives: before it is added to an earlier one, or averaged across ranks."""

    def arrives(gradients: Any) -> None:
        if on_gradient and gradients[0] is not None:
            on_gradient(gradients[0])

    for node in list(nodes(outputs)):
        if isinstance(getattr(node, "variable", None), torch.nn.Parameter):
            during.on_close(node.register_prehook(arrives).remove)
        elif _CHANGED_BY_MODES.match(node.name()):
            _hide(node, graph, during)


def _hide(node: Any, graph: OpGraph, during: Lifetime) -> None:
    hiding, name, forward = ExitStack(), node.name(), graph.by_autograd_node.get(node_number(node))

    def begin(gradients: Any) -> None:
        hiding.enter_context(hidden_from_modes())

    def end(results: Any, given: Any) -> None:
        with hiding:
            graph.add_unseen(name, forward.site if forward else NOWHERE, Phase.BACKWARD, given, results)

    during.on_close(hiding.close)
    during.on_close(node.register_prehook(begin).remove)
    during.on_close(node.register_hook(end).remove)
