"""Counts a pass's forward matmul, convolution and attention FLOPs by format, and by module."""

import weakref
from collections import Counter, defaultdict
from enum import Enum, auto
from typing import Any, NamedTuple

import torch
from torch import nn

from ..compat.tensors import plain
from ..facts import Named
from ..policy.formats import format_of, is_8_bit
from ..policy.fp8 import is_transformer_engine_class
from .op import Op, Phase, tensors_in
from .op_table import LAYERS, Kind, rounds_to

FLOAT8, FLOAT4 = "float8", "float4"
_ADD_A_TERM = frozenset({"addmm", "baddbmm", "addbmm", "addmv"})  # their first argument is no factor
_SCALE_OR_MOVE = frozenset({"mul", "div", "ldexp", "clone", "constant_pad_nd", "index_select", "index", "cat"})


class Work(NamedTuple):
    format: str
    flops: int


class _Holds(Enum):
    ROUNDED = auto()  # 8-bit values in a wider dtype, perhaps scaled
    CORRECTION = auto()  # `rounded - x`, which a straight-through estimator adds to `x`
    ZEROS = auto()  # `x - x.detach()`, which it adds to the rounded values


class FlopCount:
    """Give it every op. Formats go by their family's name, such as "float8" or "bfloat16".

    A matmul whose operands were both just rounded to 8 bits counts as float8, whichever kernel multiplies them.
    """

    def __init__(self) -> None:
        self.by_format: Counter[str] = Counter()
        self.by_module: defaultdict[Named | None, Counter[str]] = defaultdict(Counter)  # by innermost module
        self.emulates_fp8 = False
        self._holds: weakref.WeakKeyDictionary[torch.UntypedStorage, _Holds] = weakref.WeakKeyDictionary()
        self._saw_8_bits = False

    def add(self, op: Op) -> Work | None:
        """Returns what it has counted for the op, if anything."""
        if op.phase is not Phase.FORWARD or not op.outputs:
            return None
        if op.info.kind in LAYERS:
            return self._count(op)
        if op.info.kind is Kind.CAST and not self._saw_8_bits:
            self._saw_8_bits = is_8_bit(source_of_cast(op).dtype)
        if self._saw_8_bits:
            self._follow(op)
        return None

    def add_module(self, module: nn.Module, named: Named | None, result: Any) -> Work | None:
        """For Transformer Engine's layers, whose kernels show no op. Each notes whether its last call was in fp8."""
        if not (hasattr(module, "fp8_meta") and is_transformer_engine_class(type(module))):
            return None
        weights = sum(weight.numel() for weight in module.parameters(recurse=False) if weight.dim() == 2)
        outputs = tensors_in(result if isinstance(result, tuple | list) else (result,))
        if not (weights and outputs):
            return None
        layer: Any = module
        if layer.fp8:
            name = FLOAT4 if "FP4" in type(layer.fp8_meta.get("recipe")).__name__ else FLOAT8
        else:
            name = _family(outputs[0].dtype)
        rows = outputs[0].shape[:-1].numel()
        return self._note(named, name, 2 * rows * weights // getattr(layer, "num_gemms", 1))  # a row meets one expert

    def shares(self) -> dict[str, float]:
        """Each format's share of the FLOPs, the largest first."""
        total = self.by_format.total()
        return {name: flops / total for name, flops in self.by_format.most_common() if flops}

    def _count(self, op: Op) -> Work | None:
        operands = factors_of(op)
        if not (operands and operands[0].is_floating_point()):
            return None
        multiplies_in = rounds_to(op.info, op.inputs, op.outputs[0])
        is_packed = format_of(operands[0].dtype) is None
        name = _family(operands[0].dtype) if is_packed or multiplies_in is None else multiplies_in.family
        if name != FLOAT8 and self._saw_8_bits and all(self._held_by(each) is _Holds.ROUNDED for each in operands):
            name, self.emulates_fp8 = FLOAT8, True
        return self._note(op.site.module, name, op.flops() * (2 if name == FLOAT4 else 1))  # two values in each byte

    def _note(self, module: Named | None, name: str, flops: int) -> Work:
        self.by_format[name] += flops
        self.by_module[module][name] += flops
        return Work(name, flops)

    def _follow(self, op: Op) -> None:
        if (result := plain(op.outputs[0])) is None:
            return
        if holds := self._made_by(op):
            self._holds[result.untyped_storage()] = holds
        elif op.info.written:
            self._holds.pop(result.untyped_storage(), None)

    def _made_by(self, op: Op) -> _Holds | None:
        if op.info.kind is Kind.CAST:
            return self._held_by(source_of_cast(op))
        if op.name in _SCALE_OR_MOVE:
            return _Holds.ROUNDED if _Holds.ROUNDED in map(self._held_by, op.inputs) else None
        inputs = op.inputs if op.name in ("add", "sub") else []
        if len(inputs) != 2:
            return None
        held = set(map(self._held_by, inputs))
        if _Holds.CORRECTION in held or held == {_Holds.ROUNDED, _Holds.ZEROS}:
            return _Holds.ROUNDED
        if op.name == "sub" and _Holds.ROUNDED in held:
            return _Holds.CORRECTION
        return _Holds.ZEROS if op.name == "sub" and _is_one_tensor(*inputs) else None

    def _held_by(self, tensor: torch.Tensor) -> _Holds | None:
        if is_8_bit(tensor.dtype):
            return _Holds.ROUNDED
        dense = plain(tensor)
        return None if dense is None else self._holds.get(dense.untyped_storage())


def factors_of(op: Op) -> list[torch.Tensor]:
    """The two tensors that a matmul or a convolution multiplies, or an attention's queries and keys."""
    return tensors_in(op.args[1:] if op.name in _ADD_A_TERM else op.args)[:2]


def source_of_cast(op: Op) -> torch.Tensor:
    return op.inputs[-1] if op.name == "copy" else op.inputs[0]


def _family(dtype: torch.dtype) -> str:
    if known := format_of(dtype):
        return known.family
    return str(dtype).removeprefix("torch.").partition("_")[0]  # as for float4_e2m1fn_x2


def _is_one_tensor(first: torch.Tensor, second: torch.Tensor) -> bool:
    return plain(first) is not None and plain(second) is not None and first.is_set_to(second)
