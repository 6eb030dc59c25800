"""Hooks on autograd's graph, for one backward pass."""

from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch

from ..compat.dispatch import hidden_from_modes
from ..compat.graph import nodes
from ..compat.patching import Lifetime
from ..compat.tensors import plain

# Under any dispatch mode these take another formula, which gives other bits. So they run unseen, without a shadow.
_CHANGED_BY_MODES = ("ProdBackward", "CumprodBackward", "Linalg")


def hook_graph(outputs: Any, on_gradient: Callable[[torch.Tensor], None] | None, during: Lifetime) -> None:
    """A parameter's gradient is shown as it arrives: before it is added to an earlier one, or averaged across ranks."""

    def arrives(gradients: Any) -> None:
        if on_gradient and (gradient := plain(gradients[0])) is not None:
            on_gradient(gradient)

    for node in list(nodes(outputs)):
        if isinstance(getattr(node, "variable", None), torch.nn.Parameter):
            during.on_close(node.register_prehook(arrives).remove)
        elif node.name().startswith(_CHANGED_BY_MODES):
            _hide(node, during)


def _hide(node: Any, during: Lifetime) -> None:
    hiding = ExitStack()

    def begin(gradients: Any) -> None:
        hiding.enter_context(hidden_from_modes())

    during.on_close(hiding.close)
    during.on_close(node.register_prehook(begin).remove)
    during.on_close(node.register_hook(lambda *gradients: hiding.close()).remove)
