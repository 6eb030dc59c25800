"""What a framework's cast does to the values of buffers."""

import torch
from torch import nn

from ...compat.distributed import ignored_buffers, units
from ...compat.walk import Place, entries
from ...facts import BufferCasts, TensorInfo
from ...policy.formats import is_16_bit
from ...policy.precision import SIXTEEN_BIT_DTYPES
from ..samples import sample, size_for
from .tensors import LiveTensor

_MASKED = -1e4


def rounding_errors(model: nn.Module) -> dict[str, dict[torch.dtype, float]]:
    """Before the cast: for each wide buffer, the largest relative change that each 16-bit dtype would make.

    A complex buffer with an imaginary part is listed with none.
    """
    wide = [e for e in entries(model) if e.is_buffer and e.tensor.dtype in (torch.float32, torch.float64)]
    errors = {}
    for entry in wide:
        if (values := sample(entry.tensor, size_for(len(wide)))) is not None:
            values = values[(values > _MASKED) & (values != 0) & values.isfinite()]
            relative = {
                dtype: ((values.to(dtype) - values) / values).abs().clamp(max=1) for dtype in SIXTEEN_BIT_DTYPES
            }
            errors[entry.names[0]] = {dtype: float(r.max()) if len(r) else 0.0 for dtype, r in relative.items()}
    for entry in (e for e in entries(model) if e.is_buffer and e.tensor.is_complex()):
        if (values := sample(entry.tensor, 4096)) is not None and values.imag.any():
            errors[entry.names[0]] = {}
    return errors


def buffer_casts(
    errors: dict[str, dict[torch.dtype, float]], tensors: list[LiveTensor], paths: list[Place]
) -> BufferCasts:
    """After the cast: the buffers that are 16-bit now, or that FSDP1 will cast at the first forward pass."""
    planned = _fsdp1_buffer_dtypes(paths)
    casts: list[tuple[TensorInfo, torch.dtype, float]] = []
    buffers = [item.fact for item in tensors if item.fact.is_buffer and item.fact.name in errors]
    for fact in (fact for fact in buffers if errors[fact.name]):
        dtype = fact.dtype if is_16_bit(fact.dtype) else planned.get(fact.name)
        if dtype is not None and is_16_bit(dtype):
            casts.append((fact, dtype, errors[fact.name][dtype]))
    return BufferCasts(casts, [fact for fact in buffers if not errors[fact.name] and not fact.dtype.is_complex])


def _fsdp1_buffer_dtypes(paths: list[Place]) -> dict[str, torch.dtype | None]:
    """The innermost unit decides for each buffer."""
    is_unit = {id(unit): unit for unit in units((place.module for place in paths), 1)}
    planned: dict[str, torch.dtype | None] = {}
    for prefix, module, _ in paths:
        if unit := is_unit.get(id(module)):
            for name in (entry.names[0] for entry in entries(module) if entry.is_buffer):
                planned[prefix + name] = None if name in ignored_buffers(unit) else unit.mixed_precision.buffer_dtype
    return planned
