"""The graph that a backward pass is about to walk."""

import heapq
import sys
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import torch

from ..errors import CannotCheck

# Once Python has seen a node, freeing it recurses into the next. This many fit a stack of 4 MB, half the usual.
_MAX_DEPTH = 4096


class TooDeep(CannotCheck):
    """The graph is deeper than is safe to walk."""


def nodes(outputs: Iterable[Any]) -> Iterator[Any]:
    """Each node once, in the order in which they run. `outputs` are tensors or gradient edges."""
    roots = (out.grad_fn if isinstance(out, torch.Tensor) else out.node for out in outputs)
    depths = {root: 0 for root in roots if root is not None}
    waiting = sorted((-node_number(root), id(root), root) for root in depths)
    while waiting:
        *_, node = heapq.heappop(waiting)
        yield node
        depth = depths[node] + 1
        if depth > _MAX_DEPTH:
            raise TooDeep(f"autograd's graph is over {_MAX_DEPTH:,} nodes deep, which is not safe to walk")
        for child, _ in node.next_functions:
            if child is not None and depths.get(child, 0) < depth:
                if child not in depths:
                    heapq.heappush(waiting, (-node_number(child), id(child), child))
                depths[child] = depth


def compiles_autograd() -> bool:
    """Whether a backward pass that starts now is compiled as a whole, with the hooks on its nodes."""
    return bool(getattr(sys.modules.get("torch._dynamo.compiled_autograd"), "compiled_autograd_enabled", False))


def nodes_to_hook(outputs: Iterable[Any]) -> list[Any]:
    """All nodes, for whoever means to put hooks on some. Raises `CannotCheck` where a hook could change the run."""
    if compiles_autograd():
        raise CannotCheck("under compiled autograd, a look at the backward pass would change what is compiled")
    return list(nodes(outputs))


def nearest_leaves(outputs: Iterable[Any]) -> list[torch.Tensor]:
    """A quick look for the first leaves behind the outputs."""
    level: list[Any] = [getattr(output, "grad_fn", None) for output in outputs]
    for _ in range(16):
        level = [child for node in level[:8] if node is not None for child, _ in node.next_functions]
        if leaves := [node.variable for node in level if type(node) is torch._C._functions.AccumulateGrad]:  # type: ignore[attr-defined]
            return leaves
    return []


def is_inside_a_parameter(tensor: torch.Tensor) -> bool:
    """Whether a Function has taken it out of a weight of a tensor subclass, as torchao's MXFP8 layers do."""
    for leaf in nearest_leaves([tensor]):
        if isinstance(leaf, torch.nn.Parameter) and hasattr(leaf, "__tensor_flatten__"):
            parts = (getattr(leaf, name) for name in leaf.__tensor_flatten__()[0])
            if tensor.untyped_storage() in [part.untyped_storage() for part in parts if type(part) is torch.Tensor]:
                return True
    return False


def gradients(outputs: Sequence[torch.Tensor], inputs: Sequence[torch.Tensor], seeds: Sequence[torch.Tensor]) -> Any:
    """`torch.autograd.grad`, out of sight of whoever has patched it. An unused input gets None."""
    engine = torch.autograd.Variable._execution_engine
    return engine.run_backward(tuple(outputs), tuple(seeds), False, False, tuple(inputs), True, accumulate_grad=False)


def function_of(node: Any) -> type | None:
    """The `autograd.Function` that made this node, if one did."""
    return getattr(node, "_forward_cls", None)


def node_number(node: Any) -> int:
    """Nodes are numbered in the order in which a thread makes them."""
    return int(node._sequence_nr())


def running_node_number() -> int | None:
    """In a backward pass: that of the node whose results this thread is computing, or adding to earlier ones."""
    node = torch._C._current_autograd_node()
    return None if node is None else node_number(node)


def backward_call_number() -> int:
    """Each run of the engine has its own, a nested one too."""
    return torch._C._current_graph_task_id()


def latest_node_number() -> int:
    """From a mode's handler, that of the op's own node, if it has one."""
    return int(torch.autograd._get_sequence_nr()) - 1  # type: ignore[attr-defined]
