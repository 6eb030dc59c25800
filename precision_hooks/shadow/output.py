"""What counts as the model's output, and whether it holds logits."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from ..compat.frames import module_calls_under_way
from ..compat.tensors import named_tensors
from ..trace.graph import OpGraph, walk
from ..trace.modules import ModuleIndex
from ..trace.op import Node, Op
from ..trace.op_table import SOFTMAXES, Kind
from .store import can_shadow

_LOSSES = frozenset({"cross_entropy_loss", "nll_loss_forward", "nll_loss2d_forward", "nll_loss_nd"})
_SOFTMAXES = SOFTMAXES | {"_log_softmax", "log_softmax"}
_ON_THE_WAY = frozenset({"clone", "contiguous", "reshape", "div", "mul"})  # a temperature, say
_MOST_HOPS = 5  # from the logits to their softmax


def outputs_of(result: Any) -> list[torch.Tensor]:
    """The floating-point tensors in what a module returned. The first is the one that stands for it."""
    found = [each for _, each in named_tensors(result) if can_shadow(each) and each.untyped_storage().nbytes()]
    logits = logits_of(result)
    return sorted(found, key=lambda each: (each is not logits, not each.dim()))


def logits_of(result: Any) -> Any:
    return result.get("logits") if isinstance(result, Mapping) else getattr(result, "logits", None)


def named_class_dim(result: Any, tensor: torch.Tensor) -> int | None:
    """If the result calls this tensor its logits: the channels of images, and else the last dimension."""
    if tensor is not logits_of(result) or not tensor.dim():
        return None
    dim = 1 if tensor.dim() == 4 else tensor.dim() - 1
    return dim if tensor.size(dim) > 1 else None


def is_outermost(module: nn.Module, modules: ModuleIndex) -> bool:
    """From its hook: whether it is a whole model, or a part that code outside any module has called."""
    if not modules.names[id(module)].name:
        return True
    return modules.graph_run is None and module_calls_under_way() - modules.calls_around <= 1


@dataclass(eq=False)
class Output:
    module: int  # its `id`
    node: int
    origin: int  # the node before any casts: a framework may widen a copy of what the loss has read
    shape: torch.Size
    values: Any  # whatever the caller keeps of it
    dim: int | None = None  # of the classes, if these are logits


class Outputs:
    """The results of outermost calls. Those that no other module goes on from are the model's output."""

    def __init__(self, graph: OpGraph) -> None:
        self.all: dict[int, Output] = {}  # by node, since a wrapper returns the same
        self._graph = graph
        self._classes: dict[int, int] = {}  # how many a softmax found in a node's result
        self._class_dims: dict[tuple[int, int], int] = {}  # by module and number of dimensions, from earlier calls

    def after_op(self, op: Op) -> None:
        if (op.name not in _LOSSES and op.name not in _SOFTMAXES) or op.node is None or not op.args:
            return
        scores = op.args[0]
        if scores.dim():
            classes = scores.size(min(1, scores.dim() - 1) if op.name in _LOSSES else op.args[1])
            for at in walk(op.node.parents[:1], self._passed_on_from, _MOST_HOPS - 1):
                self._classes.setdefault(at, classes)

    def add(self, module: nn.Module, result: Any, tensor: torch.Tensor, values: Any) -> None:
        if node := self._graph.maker(tensor):
            origin = _before_casts(self._graph.nodes, node)
            dim = named_class_dim(result, tensor)
            self.all[node.index] = Output(id(module), node.index, origin, tensor.shape, values, dim)

    def last_ones(self, among: Collection[int] | None = None) -> list[Output]:
        """`among` are the nodes that count, if not all do."""
        outputs = [each for each in self.all.values() if among is None or each.origin in among]
        for output in outputs:
            output.dim = self._class_dim(output)
        return final_outputs(outputs, self._graph.nodes)

    def _passed_on_from(self, at: int) -> tuple[int, ...]:
        node = self._graph.nodes[at]
        passes_on = node.kind is Kind.CAST or node.name in _ON_THE_WAY or node.name in _SOFTMAXES
        return node.parents[:1] if passes_on and at not in self.all else ()

    def _class_dim(self, output: Output) -> int | None:
        key, shape = (output.module, len(output.shape)), output.shape
        classes = self._classes.get(output.node) or self._classes.get(output.origin)
        if dims := [dim for dim, size in enumerate(shape) if size == classes and size > 1]:
            self._class_dims[key] = dims[-1]
        return self._class_dims.get(key, output.dim)


def final_outputs(outputs: Sequence[Output], nodes: Sequence[Node]) -> list[Output]:
    """Those of the module that was called last, and those that no other module goes on from.

    Single numbers, such as a criterion's, count only if there is nothing else. Logits leave out all others.
    """
    outputs = [each for each in outputs if each.shape] or list(outputs)
    if len({each.module for each in outputs}) > 1:
        takers = _modules_downstream(outputs, nodes)
        last_module = outputs[-1].module
        outputs = [each for each in outputs if each.module == last_module or takers[each.node] == {each.module}]
    return [each for each in outputs if each.dim is not None] or outputs


def _modules_downstream(outputs: Sequence[Output], nodes: Sequence[Node]) -> dict[int, set[int]]:
    """For each node, the modules whose outputs it leads to. Two are enough to know."""
    found = {each.node: {each.module} for each in outputs}
    for at in range(max(found), min(found), -1):
        for parent in nodes[at].parents if at in found else ():
            if len(known := found.setdefault(parent, set())) < 2:
                known |= found[at]
    return found


def _before_casts(nodes: Sequence[Node], node: Node) -> int:
    while node.kind in (Kind.CAST, Kind.COMPILED) and len(node.parents) == 1:
        node = nodes[node.parents[0]]
    return node.index
