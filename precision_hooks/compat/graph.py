"""The graph that a backward pass is about to walk."""

from collections.abc import Iterable, Iterator
from typing import Any

import torch


def nodes(outputs: Iterable[Any]) -> Iterator[Any]:
    """Each node once, depth first. `outputs` are tensors or gradient edges."""
    roots = (out.grad_fn if isinstance(out, torch.Tensor) else out.node for out in outputs)
    stack = [root for root in roots if root is not None]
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


def node_number(node: Any) -> int:
    """Nodes are numbered in the order in which a thread makes them."""
    return int(node._sequence_nr())


def latest_node_number() -> int:
    """From a mode's handler, that of the op's own node, if it has one."""
    return int(torch.autograd._get_sequence_nr()) - 1  # type: ignore[attr-defined]
