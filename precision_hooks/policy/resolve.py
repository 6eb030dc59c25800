"""From what was asked to what this device will run."""

import re
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext

import torch

from ..errors import PrecisionRuntimeError
from .devices import Device, DeviceLike, Support, device_support, parse_device
from .precision import (
    BF16_MIXED,
    FP8,
    FP16_MIXED,
    FP32,
    PRECISIONS,
    Precision,
    dtype_name,
    parse_dtype,
    parse_precision,
)

_FORMATS = {torch.bfloat16: "bf16", torch.float16: "fp16", torch.float64: "fp64", FP8.compute_dtype: "fp8"}
_UNSUPPORTED = re.compile(r"not[ _](implemented|supported)|unsupported|(doesn't|does not) support", re.IGNORECASE)


def resolve_precision(precision: object = "auto", device: DeviceLike | Device = None) -> Precision:
    """One `Precision` for any spelling. Raises if the device cannot run it; emulation is allowed.

    "auto" takes the first of bf16-mixed, 16-mixed and 32-true that is native and passes a real matmul.
    "mixed" does the same, but raises in place of 32-true.
    """
    parsed, target = parse_precision(precision), parse_device(device)
    if isinstance(parsed, Precision):
        _require(parsed.compute_dtype, str(parsed), target)
        return parsed
    reasons = []
    for candidate in (BF16_MIXED, FP16_MIXED):
        support = support_for(candidate.compute_dtype, target)
        if support.level == "native" and _matmul_runs(candidate.compute_dtype, target):
            return candidate
        reasons.append(f"{candidate} {'failed a matmul' if support.level == 'native' else f'is {support}'}")
    if parsed == "mixed":
        raise PrecisionRuntimeError(f"{target} has no native mixed precision: {'; '.join(reasons)}")
    return FP32


def supported_precisions(device: DeviceLike | Device = None) -> tuple[str, ...]:
    """The canonical names of the precisions that this device can run, natively or not."""
    target = parse_device(device)
    return tuple(str(p) for p in PRECISIONS if support_for(p.compute_dtype, target).level != "unsupported")


def get_dtype(dtype: str | torch.dtype | None = None, device: DeviceLike = None) -> torch.dtype:
    """The dtype for a name such as "bf16"; `None` is float32. Raises if the device cannot compute in it."""
    parsed = torch.float32 if dtype is None else parse_dtype(dtype)
    _require(parsed, dtype_name(parsed), parse_device(device))
    return parsed


@contextmanager
def set_default_dtype(dtype: str | torch.dtype) -> Iterator[None]:
    """Make this torch's default dtype inside a `with` block."""
    previous = torch.get_default_dtype()
    torch.set_default_dtype(parse_dtype(dtype))
    try:
        yield
    finally:
        torch.set_default_dtype(previous)


def support_for(dtype: torch.dtype, device: Device) -> Support:
    if dtype not in _FORMATS:
        return Support("native", "every device has float32")
    return device_support(device)[_FORMATS[dtype]]


@contextmanager
def autocast_off(device_type: str) -> Iterator[None]:
    with torch.autocast(device_type, enabled=False) if torch.amp.is_autocast_available(device_type) else nullcontext():
        yield


def _require(dtype: torch.dtype, asked: str, device: Device) -> None:
    if (support := support_for(dtype, device)).level == "unsupported":
        raise PrecisionRuntimeError(
            f"{device} cannot run {asked} ({support.reason}). It can run: {', '.join(supported_precisions(device))}."
        )


def _matmul_runs(dtype: torch.dtype, device: Device) -> bool:
    """Only "unsupported" is an answer. Any other error, such as out of memory, is the caller's to see."""
    try:
        with autocast_off(device.type):
            ones = torch.ones(8, 8, dtype=dtype, device=str(device))
            return bool(torch.matmul(ones, ones)[0, 0].item() == 8)
    except (RuntimeError, TypeError) as error:
        if isinstance(error, NotImplementedError) or _UNSUPPORTED.search(str(error)):
            return False
        raise
