"""Hooks on autograd's graph, for one backward pass."""

from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch

from ..compat.dispatch import hidden_from_modes
from ..compat.tensors import plain
from .errors import Graph

# Under any dispatch mode these take another formula, which gives other bits. So they run unseen, without a shadow.
_SHY = ("ProdBackward", "CumprodBackward", "Linalg")


def hook_graph(outputs: Any, on_gradient: Callable[[torch.Tensor], None] | None, undo: ExitStack) -> None:
    """A parameter's gradient is shown as it arrives: before it is added to an earlier one, or averaged across ranks."""

    def arrives(gradients: Any) -> None:
        if on_gradient and (gradient := plain(gradients[0])) is not None:
            on_gradient(gradient)

    roots = (output.grad_fn for output in outputs if getattr(output, "grad_fn", None) is not None)
    for node in Graph.walk(roots, lambda node: (earlier for earlier, _ in node.next_functions if earlier)):
        if isinstance(getattr(node, "variable", None), torch.nn.Parameter):
            undo.callback(node.register_prehook(arrives).remove)
        elif node.name().startswith(_SHY):
            _hide(node, undo)


def _hide(node: Any, undo: ExitStack) -> None:
    hiding = ExitStack()

    def begin(gradients: Any) -> None:
        hiding.enter_context(hidden_from_modes())

    undo.callback(hiding.close)
    undo.callback(node.register_prehook(begin).remove)
    undo.callback(node.register_hook(lambda *gradients: hiding.close()).remove)
