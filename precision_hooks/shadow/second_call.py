"""One op's second call: as much of it as the budget allows, on the shadows of its arguments."""

from dataclasses import dataclass, field
from typing import Any

import torch

from ..compat.tensors import is_parameter, plain, storage_id
from ..policy.precision import HALF
from ..trace.graph import OpGraph
from ..trace.op import Op, Phase, tensors_in
from ..trace.op_table import AMPLIFYING, SOFTMAXES, Kind, kind_in
from .measure import MASK, may_be, measure
from .rerun import rerun
from .sampling import Budget, last_rows, reduce_in_pieces
from .store import Store, can_shadow, wide

_COPIED = 1 << 16  # values: `native_batch_norm` writes to its running statistics without saying so


@dataclass
class SecondCall:
    """After `run`, `shadows` stand for `reals`. Where there are none, the real results stand for themselves."""

    op: Op
    store: Store
    graph: OpGraph
    reals: list[torch.Tensor] = field(default_factory=list)
    shadows: list[torch.Tensor] = field(default_factory=list)
    input_readings: tuple[slice, ...] = ()
    _met_shadow: bool = False
    _missed_shadow: bool = False

    @property
    def mixes_lost_shadows(self) -> bool:
        return self._met_shadow and self._missed_shadow

    def run(self, inputs: list[torch.Tensor], results: list[torch.Tensor], budget: Budget) -> None:
        op, info, result = self.op, self.op.info, results[0]
        if info.kind is Kind.CAST and is_parameter(inputs[-1]) and result.numel() > budget.weight:
            return
        if self._fits(inputs, result, budget):
            self._call(op.args, results)
        elif info.name in ("mean", "sum") and result.numel() <= budget.activation and op.args[0].dtype in HALF:
            reduced = reduce_in_pieces(op.func, op.args, result, int(budget.other))
            self.reals, self.shadows = [result], [] if reduced is None else [reduced]
        elif smaller := last_rows(info, op.args, result, budget):
            self._call(smaller[0], [smaller[1]])

    def _fits(self, inputs: list[torch.Tensor], result: torch.Tensor, budget: Budget) -> bool:
        sizes = [tensor.numel() for tensor in inputs]
        if (largest := max((*sizes, result.numel()))) > budget.other or sum(sizes) > 2 * budget.other:
            return False
        if largest <= budget.activation:
            return True
        activations = [tensor.numel() for tensor in inputs if self.graph.is_activation(tensor)]
        makes_one = activations or kind_in(self.op.info, self.op.args) is Kind.MATMUL
        return not makes_one or max((*activations, result.numel())) <= budget.activation

    def _call(self, args: tuple[Any, ...], reals: list[torch.Tensor]) -> None:
        info, given = self.op.info, [self._shadow_of(value) for value in args]
        keywords = {name: self._shadow_of(value) for name, value in self.op.kwargs.items()}
        if self.op.phase is Phase.FORWARD and kind_in(info, args) in AMPLIFYING:
            self.input_readings = tuple(
                measure(self.graph.numbers, real, shadow, without_masks=info.name != "div")[0]
                for real, shadow in zip(args[:3], given, strict=False)
                if plain(real) is not None
                and can_shadow(real)
                and (info.kind is Kind.ATTENTION or self.store.has(real))
            )
        if info.name in SOFTMAXES and self._met_shadow and may_be(args[0].amin() <= MASK):
            given[0] = torch.where(args[0] <= MASK, args[0], given[0])
        if info.is_in_place:
            given[0] = given[0].clone()
        result = rerun(self.op, given, keywords, reals)
        if result is not None and info.name in ("add", "sub"):
            result = self._follow_mask(args, result)
        borrowed = set() if info.is_in_place else set(map(storage_id, tensors_in(given)))
        results = tensors_in(result if isinstance(result, tuple) else (result,))
        if info.kind is Kind.ATTENTION or len(results) != len(reals):  # the later ones may not line up
            results = results[: 3 if info.kind is Kind.ATTENTION and "backward" in info.name else 1]
        self.reals, self.shadows = reals, [each.clone() if storage_id(each) in borrowed else each for each in results]

    def _shadow_of(self, value: Any) -> Any:
        if isinstance(value, list | tuple):
            return [self._shadow_of(item) for item in value]
        if not isinstance(value, torch.Tensor):
            return wide(value) if isinstance(value, torch.dtype) else value
        if not self.op.info.reads_values:  # its storage may have been freed
            return torch.empty_like(value, dtype=wide(value.dtype))
        if value.numel() and can_shadow(value):
            if (shadow := self.store.read(value)) is not None:
                self._met_shadow = True
                return shadow
            self._missed_shadow |= self.graph.is_activation(value)
        if value.dtype in HALF:
            return value.float()
        return value.clone() if value.numel() <= _COPIED and not self.op.info.is_pointwise else value

    def _follow_mask(self, args: tuple[Any, ...], result: torch.Tensor) -> torch.Tensor:
        """A mask is meant to swallow the scores that it is added to. In float32 it might not."""
        operands = [value for value in args[:2] if plain(value) is not None]
        masks = [value for value in operands if not self.graph.is_activation(value)]
        if (len(operands), len(masks)) != (2, 1) or masks[0].dim() < 2 or not masks[0].is_floating_point():
            return result
        hidden = masks[0].abs() >= -MASK
        if not may_be(hidden.any()):
            return result
        return torch.where(hidden, getattr(torch, self.op.info.name)(*operands), result)
