"""One op's second call: as much of it as the budget allows, on the shadows of its arguments."""

from dataclasses import dataclass, field
from typing import Any

import torch

from ..compat.tensors import plain, storage_id
from ..policy.precision import HALF
from ..trace.graph import OpGraph
from ..trace.op import Op, flat, tensors_in
from ..trace.op_table import SOFTMAXES, STATISTICS, Kind, kind_in
from .measure import MASK, may_be
from .rerun import rerun
from .sampling import Budget, last_rows, reduce_in_pieces
from .store import Store, can_shadow, wide


@dataclass
class SecondCall:
    """An op that writes to what it reads is called again before its real call, and any other after it."""

    op: Op
    store: Store
    graph: OpGraph
    given: list[tuple[Any, Any]] = field(default_factory=list)  # its first arguments, and what stood for them
    is_too_large: bool = False
    met_shadow: bool = False
    missed_shadow: bool = False  # of an activation
    _part: torch.Tensor | None = None  # of the real result, if only that was computed
    _returned: Any = None
    _written: list[torch.Tensor] = field(default_factory=list)

    def run(self, budget: Budget) -> "SecondCall":
        op, result = self.op, (self.op.outputs or self.op.written)[0]
        if self._fits(result, budget):
            self._call(op.args, op.outputs or op.written)
        elif op.name in ("mean", "sum") and result.numel() <= budget.activation and not op.info.written:
            is_narrow = op.args[0].dtype in HALF
            self._returned = reduce_in_pieces(op.func, op.args, result, int(budget.other)) if is_narrow else None
            self.is_too_large = self._returned is None
        elif result.numel() and (smaller := last_rows(op.info, op.args, result, budget)):
            self._call(smaller[0], [smaller[1]])
            self._part = smaller[1]
        else:
            self.is_too_large = True
        return self

    def pairs(self) -> list[tuple[torch.Tensor, torch.Tensor]]:
        """Once the real op has run too: its results, each with its shadow."""
        reals = flat(self.op.result) if self._part is None else [self._part]
        found = [*zip(reals, flat(self._returned), strict=False)]
        if self._written and self._part is None:
            found += zip(self.op.written, self._written, strict=True)
        tensors = {
            id(real): (real, shadow) for real, shadow in found if plain(real) is real is not None and shadow is not None
        }
        return [(real, shadow) for real, shadow in tensors.values() if can_shadow(real)]

    def _fits(self, result: torch.Tensor, budget: Budget) -> bool:
        inputs = self.op.inputs
        sizes = [tensor.numel() for tensor in inputs]
        if (largest := max((*sizes, result.numel()))) > budget.other or sum(sizes) > 2 * budget.other:
            return False
        if largest <= budget.activation:
            return True
        activations = [tensor.numel() for tensor in inputs if self.graph.is_activation(tensor)]
        makes_one = activations or kind_in(self.op.info, self.op.args) is Kind.MATMUL
        return not makes_one or max((*activations, result.numel())) <= budget.activation

    def _call(self, args: tuple[Any, ...], reals: list[torch.Tensor]) -> None:
        info = self.op.info
        given = [self._argument(name, value) for name, value in zip(info.arguments, args, strict=False)]
        keywords = {name: self._argument(name, value, is_output=True) for name, value in self.op.kwargs.items()}
        self.given = [] if info.written else list(zip(args[:3], given, strict=False))
        if info.name in SOFTMAXES and self.met_shadow and may_be(args[0].amin() <= MASK):
            given[0] = torch.where(args[0] <= MASK, args[0].detach(), given[0])
        result = rerun(self.op, given, keywords, reals)
        if result is not None and info.name in ("add", "sub"):
            result = self._follow_mask(args, result)
        borrowed = set() if info.written else set(map(storage_id, tensors_in(given)))
        self._returned = [t.clone() if torch.is_tensor(t) and storage_id(t) in borrowed else t for t in flat(result)]
        if info.written and not info.is_in_place and not keywords.get("rounding_mode"):
            self._written = tensors_in(map(self.op.named(given, keywords).get, info.written))

    def _argument(self, name: str, value: Any, *, is_output: bool = False) -> Any:
        if name == "block_mask":
            return value
        if isinstance(value, list | tuple):
            return (tuple if type(value) is tuple else list)(
                self._argument(name, item, is_output=is_output) for item in value
            )
        if not isinstance(value, torch.Tensor):
            return wide(value) if isinstance(value, torch.dtype) else value
        if name not in self.op.info.written and name not in STATISTICS:
            return self._shadow_of(value)
        return (
            value.new_empty(0, dtype=wide(value.dtype))
            if is_output and name not in STATISTICS
            else self._shadow_of(value).clone()
        )

    def _shadow_of(self, value: torch.Tensor) -> torch.Tensor:
        if not self.op.info.reads_values:  # its storage may have been freed
            return torch.empty_like(value, dtype=wide(value.dtype))
        if value.numel() and can_shadow(value):
            if (shadow := self.store.read(value)) is not None:
                self.met_shadow = True
                return shadow
            self.missed_shadow |= self.graph.is_activation(value)
        return value.detach().to(wide(value.dtype))

    def _follow_mask(self, args: tuple[Any, ...], result: torch.Tensor) -> torch.Tensor:
        """A mask is meant to swallow the scores that it is added to. In float32 it might not."""
        operands = [value.detach() for value in args[:2] if plain(value) is not None]
        masks = [value for value in operands if not self.graph.is_activation(value)]
        if (len(operands), len(masks)) != (2, 1) or masks[0].dim() < 2 or not masks[0].is_floating_point():
            return result
        hidden = masks[0].abs() >= -MASK
        if not may_be(hidden.any()):
            return result
        return torch.where(hidden, getattr(torch, self.op.name)(*operands), result)


def is_weight_cast(op: Op, graph: OpGraph) -> bool:
    """Autocast's: the float32 weight itself can stand for its result."""
    if op.name not in ("_to_copy", "to") or op.node is None or op.node.dtype not in HALF:
        return False
    source: torch.Tensor = op.args[0]
    is_alike = (
        type(source) in (torch.Tensor, torch.nn.Parameter)
        and source.dtype == torch.float32
        and source.stride() == op.result.stride()
    )
    return is_alike and source.is_contiguous() and source.device == op.result.device and graph.is_weight(source)
