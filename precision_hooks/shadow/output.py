"""What counts as the model's output, and how far it is from float32's."""

import math
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from ..compat.frames import module_calls_under_way
from ..compat.tensors import named_tensors
from ..report.table import NATS, RELATIVE
from ..trace.graph import OpGraph, walk
from ..trace.modules import ModuleIndex
from ..trace.op import Op
from ..trace.op_table import SOFTMAXES, Kind
from .measure import MASK
from .store import can_shadow

_MOST_CALLS = 8  # of one module
_LIKELY = 0.1  # a probability
_PIECE = 1 << 21  # values
_LOSSES = frozenset({"cross_entropy_loss", "nll_loss_forward", "nll_loss2d_forward", "nll_loss_nd"})
_ON_THE_WAY = frozenset({"clone", "contiguous", "reshape", "div", "mul"})  # a temperature, say


def outputs_of(result: Any) -> list[torch.Tensor]:
    """The floating-point tensors in what a module returned. The first is the one that stands for it."""
    found = [each for _, each in named_tensors(result) if can_shadow(each) and each.untyped_storage().nbytes()]
    logits = _logits_of(result)
    return sorted(found, key=lambda each: (each is not logits, not each.dim()))


def _logits_of(result: Any) -> Any:
    return result.get("logits") if isinstance(result, Mapping) else getattr(result, "logits", None)


def is_outermost(module: nn.Module, modules: ModuleIndex) -> bool:
    """From its hook: whether it is a whole model, or a part that code outside any module has called."""
    depth = module_calls_under_way() - modules.calls_around
    return not modules.names[id(module)].name or (depth <= 1 and modules.graph_run is None)


@dataclass(eq=False)
class Output:
    module: int  # its `id`
    node: int
    shape: torch.Size
    is_named_logits: bool
    values: Any  # whatever the caller keeps of it
    dim: int | None = None  # of the classes, if these are logits


class Outputs:
    """The results of outermost calls. Those that no other module goes on from are the model's output."""

    def __init__(self, graph: OpGraph) -> None:
        self.all: dict[int, Output] = {}  # by node, since a wrapper returns the same
        self.is_full = False
        self._graph, self._calls = graph, Counter[int]()
        self._classes: dict[int, int] = {}  # of each softmax

    def after_op(self, op: Op) -> None:
        if op.node and op.args and (op.name in _LOSSES or op.name in SOFTMAXES or op.name.endswith("log_softmax")):
            dim = min(1, op.args[0].dim() - 1) if op.name in _LOSSES else op.args[1]
            self._classes[op.node.index] = op.args[0].size(dim) if op.args[0].dim() else 1

    def add(self, module: nn.Module, result: Any, tensor: torch.Tensor, values: Any) -> None:
        if not self.is_full and (node := self._graph.maker(tensor)):
            self.all[node.index] = Output(id(module), node.index, tensor.shape, tensor is _logits_of(result), values)
            self._calls[id(module)] += 1
            self.is_full = self._calls[id(module)] == _MOST_CALLS

    def last_ones(self, among: set[int] | None = None) -> list[Output]:
        nodes, outputs = self._graph.nodes, [each for at, each in self.all.items() if among is None or at in among]
        upstream = {
            module: set(walk((each.node for each in outputs if each.module == module), lambda at: nodes[at].parents))
            for module in {each.module for each in outputs}
        }
        last = [each for each in outputs if each.module == outputs[-1].module] if outputs else []
        last += [
            o for o in outputs if o not in last and not any(o.node in upstream[m] for m in upstream if m != o.module)
        ]
        for output in last:
            output.dim = self._class_dim(output)
        return [each for each in last if each.dim is not None] or last

    def _class_dim(self, output: Output) -> int | None:
        nodes, dims = self._graph.nodes, range(len(output.shape))

        def before(at: int) -> list[int]:
            passes_on = at in self._classes or nodes[at].kind is Kind.CAST or nodes[at].name in _ON_THE_WAY
            return list(nodes[at].parents[:1]) if passes_on and at != output.node else []

        fed = [size for at, size in self._classes.items() if at > output.node and output.node in walk([at], before, 5)]
        named = [1 if len(dims) == 4 else len(dims) - 1] * (output.is_named_logits and len(dims) > 0)
        found = [dim for size in fed for dim in reversed(dims) if output.shape[dim] == size] + named
        return found[0] if found and output.shape[found[0]] > 1 else None


@dataclass
class Distance:
    """Over any number of outputs."""

    unit: str = RELATIVE
    squares: float = 0.0
    weight: float = 0.0  # rows, or the squared norm of float32's values
    kl: float = 0.0
    worst_likely: float = 0.0
    other_picks: float = 0.0

    @property
    def error(self) -> float:
        if not math.isfinite(self.squares):
            return math.inf
        return math.sqrt(self.squares / self.weight) if self.weight else 0.0

    def add(self, real: torch.Tensor, exact: torch.Tensor, dim: int | None) -> torch.Tensor:
        """Returns the gradient of half the squared error, in the place of `exact`."""
        rows = [(torch.view_as_real(each) if each.is_complex() else each) for each in (real, exact)]
        rows = [torch.atleast_2d(each if dim is None else each.movedim(dim, -1)) for each in rows]
        along = max(range(rows[0].dim() - 1), key=rows[0].size)
        step = max(1, _PIECE * rows[0].size(along) // rows[0].numel())
        for part, wanted in zip(*(each.split(step, along) for each in rows), strict=True):
            wanted.copy_((self._add_values if dim is None else self._add_logits)(part.to(wanted.dtype), wanted))
        return exact

    def _add_values(self, real: torch.Tensor, exact: torch.Tensor) -> torch.Tensor:
        counts = exact.isfinite() & ~((exact <= MASK * MASK * MASK) | (real == torch.finfo(torch.float16).min))
        gap = (real - exact).where(counts, 0)
        self.squares += gap.double().square().sum().item()
        self.weight += exact.where(counts, 0).double().square().sum().item()
        return gap

    def _add_logits(self, real: torch.Tensor, exact: torch.Tensor) -> torch.Tensor:
        logs = exact.log_softmax(-1)
        chances = logs.exp()
        gap = real.log_softmax(-1).sub_(logs).where(chances > 0, 0)
        weighted = chances.nan_to_num_(0) * gap
        self.unit, self.weight = NATS, self.weight + gap.shape[:-1].numel()
        self.squares += (weighted * gap).sum().item()
        self.kl += (gap.expm1() * chances - weighted).sum().item()  # as -sum(p * gap), without the cancellation
        self.worst_likely = max(self.worst_likely, gap.where(chances >= _LIKELY, 0).abs().max().item())
        self.other_picks += (real.argmax(-1) != exact.argmax(-1)).sum().item()
        return weighted.sub_(chances * weighted.sum(-1, keepdim=True))
