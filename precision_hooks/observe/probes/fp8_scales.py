"""Whether 8-bit values get their scale: those that are stored, and those that are cast."""

import math
import weakref
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import nn

from ...compat.tensors import plain
from ...facts import Site, Unchecked
from ...facts.fp8 import Fp8Cast, Fp8Values, StoredFp8
from ...policy.formats import Format, format_of, is_8_bit
from ...policy.fp8 import has_packed_fp4_weight, is_transformer_engine_class
from ...trace.flops import factors_of, source_of_cast
from ...trace.graph import OpGraph
from ...trace.listeners import Pass
from ...trace.op import Op, Phase
from ...trace.op_table import Kind
from ...util.readback import Readback
from ..reasons import Reason
from ..samples import sample
from .base import Need, Probe, ProbeContext

_SAMPLE = 1024  # values of each cast, which gives its shares to within 3%
_MOST_CASTS = 2048  # whose samples are kept: 8 MB
_WELL_PAST = 1.25  # times a format's largest value. Block scales that are powers of two go 1.14 times past it by design
_LIMITS = (448.0, 240.0, 57344.0)  # of the 8-bit formats: a clamp to one of these prepares a cast
_PACKED = "the scales of packed 4-bit values are not followed"
_KEEP_THE_SIZE = frozenset({"clone", "cat", "index", "index_select", "constant_pad_nd", "add"})


@dataclass(eq=False)
class _Stored:
    """One stored tensor on its way through the pass. Slices are places in the probe's numbers."""

    dtype: torch.dtype
    codes: slice
    factors: list[float | slice] = field(default_factory=list)
    site: Site | None = None  # of its matmul, once it has reached one
    result: slice | None = None


class _Cast(NamedTuple):
    site: Site
    dtype: torch.dtype
    codes: slice
    values: torch.Tensor  # a sample of what was cast
    is_backward: bool


class Fp8ScaleProbe(Probe):
    """Follows stored 8-bit tensors into their matmuls, and samples casts to 8 bits, in the first pass that has any."""

    facts = (Fp8Values,)
    needs = (Need.OPS,)
    watches = (Reason.FIRST_STEPS, Reason.EVALUATION, Reason.LATER_LOOK)

    def __init__(self, context: ProbeContext) -> None:
        super().__init__(context)
        self._graph = OpGraph()
        self._numbers = Readback()
        self._stored: list[_Stored] = []
        self._casts: list[_Cast] = []
        self._sources: weakref.WeakKeyDictionary[torch.UntypedStorage, _Stored] = weakref.WeakKeyDictionary()
        self._before_clamp: weakref.WeakKeyDictionary[torch.UntypedStorage, torch.Tensor] = weakref.WeakKeyDictionary()
        self._unreadable: set[str] = set()

    def pass_started(self, current: Pass) -> None:
        self._graph = current.graph

    def before_write(self, op: Op) -> None:
        if op.name == "clamp":
            self._note_clamp(op, op.args[0])

    def after_op(self, op: Op) -> None:
        if not op.outputs:
            return
        if op.name == "clamp" and not op.info.written:
            self._note_clamp(op, op.outputs[0])
        elif op.info.kind is Kind.CAST and is_8_bit(op.outputs[0].dtype) and not is_8_bit(source_of_cast(op).dtype):
            self._note_cast(op)
        elif op.phase is Phase.FORWARD and (self._sources or _reads_8_bits(op)):
            self._follow(op)
        if op.info.kind is Kind.MATMUL and "_scaled_" in op.name and not is_8_bit(op.args[0].dtype):
            self._unreadable.add(_PACKED)

    def after_module(self, module: nn.Module, result: Any) -> None:
        if hasattr(module, "fp8_meta") and is_transformer_engine_class(type(module)):
            self._unreadable.add("Transformer Engine casts and scales inside its own kernels")
        elif has_packed_fp4_weight(module):
            self._unreadable.add(_PACKED)

    def pass_ended(self, results: Sequence[torch.Tensor]) -> None:
        for reason in self._unreadable:
            self.context.tell(Unchecked(("missing-fp8-scale",), reason))  # by name, since the run may have no fp8 else
        if self._stored or self._casts:
            numbers = self._numbers.wait()
            stored = [_read_stored(each, each.site, numbers) for each in self._stored if each.site]
            self.context.tell(Fp8Values(stored, _read_casts(self._casts, numbers)))
            self.done = True

    def step(self) -> None:
        self.done = True

    def _note_clamp(self, op: Op, result: torch.Tensor) -> None:
        limit, dense = op.named(op.args, op.kwargs).get("max"), plain(result)
        if isinstance(limit, int | float) and limit in _LIMITS and dense is not None:
            self._before_clamp[dense.untyped_storage()] = _sample(op.args[0])

    def _note_cast(self, op: Op) -> None:
        source, result = plain(source_of_cast(op)), plain(op.outputs[0])
        if source is None or result is None:
            return
        values = self._before_clamp.pop(source.untyped_storage(), None)
        if len(self._casts) < _MOST_CASTS and source.is_floating_point():
            values = _sample(source) if values is None else values
            is_backward = op.phase is Phase.BACKWARD
            self._casts.append(_Cast(op.site, result.dtype, self._note_codes(result), values, is_backward))

    def _follow(self, op: Op) -> None:
        if (result := plain(op.outputs[0])) is None:
            return
        if op.info.kind is Kind.MATMUL:
            stored = self._enter_matmul(op, result)
        elif op.info.kind is Kind.CAST or op.name in _KEEP_THE_SIZE:
            stored = next(filter(None, map(self._source_of, op.inputs)), None)
        elif op.name in ("mul", "div"):
            stored = self._scale(op)
        else:
            stored = None
        if stored and (stored.site is None or _is_at_or_above(op.site, stored.site)):
            self._sources[result.untyped_storage()] = stored
        elif op.info.written:
            self._sources.pop(result.untyped_storage(), None)

    def _enter_matmul(self, op: Op, result: torch.Tensor) -> _Stored | None:
        scales = op.args[2:4] if "_scaled_" in op.name else ()
        for index, operand in reversed(list(enumerate(factors_of(op)))):
            stored = self._source_of(operand)
            if stored and stored.site is None:
                stored.site, stored.result = op.site, self._numbers.add(_sample(result).float().abs().amax())
                if scales:
                    self._note_factor(stored, scales[index])
                return stored
        return None

    def _scale(self, op: Op) -> _Stored | None:
        first, second = op.args[:2]
        stored, factor = self._source_of(first), second
        if stored is None and op.name == "mul":
            stored, factor = self._source_of(second), first
        if stored and (stored.site is None or _is_at_or_above(op.site, stored.site)):
            self._note_factor(stored, factor, divides=op.name == "div")
        return stored

    def _note_factor(self, stored: _Stored, factor: object, *, divides: bool = False) -> None:
        if isinstance(factor, int | float):
            stored.factors.append(1 / factor if divides and factor else factor)
        elif (values := sample(factor, _SAMPLE)) is None:
            stored.factors.append(0.0)  # a scale that cannot be read is taken to be right
        else:
            sizes = values.float().abs()
            stored.factors.append(self._numbers.add(1 / sizes.amin() if divides else sizes.amax()))

    def _source_of(self, tensor: object) -> _Stored | None:
        if (dense := plain(tensor)) is None:
            return None
        if is_8_bit(dense.dtype) and dense.untyped_storage() not in self._sources and self._is_from_before(dense):
            self._stored.append(_Stored(dense.dtype, self._note_codes(dense)))
            self._sources[dense.untyped_storage()] = self._stored[-1]
        return self._sources.get(dense.untyped_storage())

    def _is_from_before(self, tensor: torch.Tensor) -> bool:
        writer = self._graph.writer(tensor)
        return writer is None or writer.kind is Kind.INPUT or self._graph.is_weight(tensor)

    def _note_codes(self, tensor: torch.Tensor) -> slice:
        """Of its largest positive and negative values. Few ops take 8-bit floats, but their bytes sort as they do."""
        return self._numbers.add(tensor.view(torch.int8).amax(), tensor.view(torch.uint8).amax())


def _reads_8_bits(op: Op) -> bool:
    return op.info.kind in (Kind.CAST, Kind.MATMUL) and any(is_8_bit(tensor.dtype) for tensor in op.inputs)


def _is_at_or_above(site: Site, matmul: Site) -> bool:
    """A layer or its callers may apply its scale. What another module multiplies by, as a norm does, is no scale."""
    if site.module is None or matmul.module is None or not site.module.name:
        return True
    return f"{matmul.module.name}.".startswith(f"{site.module.name}.")


def _sample(tensor: torch.Tensor) -> torch.Tensor:
    values = sample(tensor, _SAMPLE)
    return torch.zeros(1) if values is None else values


def _format(dtype: torch.dtype) -> Format:
    found = format_of(dtype)
    assert found is not None
    return found


def _largest(codes: Sequence[float], dtype: torch.dtype) -> float:
    """The largest absolute value that these codes stand for. A NaN is the trace of a value that was too large."""
    magnitude = max(int(code) & 0x7F for code in codes if code >= 0)
    value = torch.tensor(magnitude, dtype=torch.uint8, device="cpu").view(dtype).float().item()
    return value if math.isfinite(value) else _format(dtype).largest


def _read_stored(stored: _Stored, site: Site, numbers: list[float]) -> StoredFp8:
    factors = [numbers[factor][0] if isinstance(factor, slice) else abs(factor) for factor in stored.factors]
    largest_result = numbers[stored.result][0] if stored.result else 0.0
    largest = _largest(numbers[stored.codes], stored.dtype)
    return StoredFp8(site, _format(stored.dtype), largest, min([1.0, *factors]), largest_result)


def _read_casts(casts: list[_Cast], numbers: list[float]) -> list[Fp8Cast]:
    found = []
    for cast in casts:
        target, sizes = _format(cast.dtype), cast.values.cpu().float().abs()
        sizes = sizes[(sizes > 0) & sizes.isfinite()]
        flushed = (sizes <= target.smallest / 2).sum().item() / max(1, len(sizes))
        saturated = (sizes > _WELL_PAST * target.largest).sum().item() / max(1, len(sizes))
        largest = _largest(numbers[cast.codes], cast.dtype)
        found.append(Fp8Cast(cast.site, target, largest, flushed, saturated, cast.is_backward))
    return found
