"""The graph that a backward pass is about to walk."""

from collections.abc import Iterable, Iterator
from typing import Any

import torch


def nodes(outputs: Iterable[Any]) -> Iterator[Any]:
    """Each node once, depth first. `outputs` are tensors or gradient edges."""
    roots = (out for out in outputs if not isinstance(out, torch.Tensor) or out.requires_grad)
    stack = [(torch.autograd.graph.get_gradient_edge(r) if isinstance(r, torch.Tensor) else r).node for r in roots]
    seen = set(stack)
    while stack:
        yield (node := stack.pop())
        for child, _ in node.next_functions:
            if child is not None and child not in seen:
                seen.add(child)
                stack.append(child)


def function_of(node: Any) -> type | None:
    """The `autograd.Function` that made this node, if one did."""
    return getattr(node, "_forward_cls", None)
