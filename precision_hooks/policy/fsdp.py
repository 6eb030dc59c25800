"""Mixed-precision policies for both versions of FSDP, with safe defaults."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import torch

from ..errors import PrecisionValueError, unknown
from .precision import DTYPES, FP8, Precision, parse_dtype, parse_precision
from .resolve import resolve_precision

_KEYS = {1: ("param_dtype", "reduce_dtype", "buffer_dtype"), 2: ("param_dtype", "reduce_dtype", "output_dtype")}


def fsdp_policy(
    precision: object,
    *,
    version: int = 2,
    reduce_dtype: str | torch.dtype | None = torch.float32,
    buffer_dtype: str | torch.dtype | None = None,
) -> Any:
    """FSDP1's `MixedPrecision` or FSDP2's `MixedPrecisionPolicy`, from a spelling, a dtype or a dict.

    Unlike the frameworks' own policies, gradients are reduced in float32 and buffers stay as they are, unless asked.
    """
    if isinstance(version, bool) or version not in (1, 2):
        raise unknown("FSDP version", version, ["1", "2"])
    if buffer_dtype is not None and version == 2:
        raise PrecisionValueError(
            "FSDP2 never casts buffers, so it has no buffer_dtype; leave it out, or use version=1"
        )
    if isinstance(precision, Mapping):
        return with_dtypes(None, version, **_from_dict(precision, version))
    parsed = parse_precision(precision)
    chosen = parsed if isinstance(parsed, Precision) else resolve_precision(parsed)
    return with_dtypes(
        None,
        version,
        param_dtype=torch.bfloat16 if chosen == FP8 else chosen.compute_dtype,
        reduce_dtype=_dtype("reduce_dtype", reduce_dtype),
        buffer_dtype=_dtype("buffer_dtype", buffer_dtype),
    )


def with_dtypes(policy: Any, version: int, **dtypes: torch.dtype | None) -> Any:
    """A copy of the policy, or a new one, with those of the dtypes that are given and that this version has."""
    from torch.distributed.fsdp import MixedPrecision, MixedPrecisionPolicy

    base: Any = policy or (MixedPrecision() if version == 1 else MixedPrecisionPolicy())
    return dataclasses.replace(base, **{key: dtypes[key] for key in _KEYS[version] if dtypes.get(key) is not None})


def _from_dict(given: Mapping[Any, object], version: int) -> dict[str, torch.dtype | None]:
    keys = _KEYS[version]
    problems = [str(unknown(f"FSDP{version} policy key", key, keys)) for key in given if key not in keys]
    if missing := [key for key in keys if key not in given]:
        problems.insert(0, f"the FSDP{version} policy lacks {' and '.join(missing)} (None is a valid value).")
    if problems:
        raise PrecisionValueError(" Also: ".join(problems))
    return {key: _dtype(key, given[key]) for key in keys}


def _dtype(key: str, value: object) -> torch.dtype | None:
    try:
        return None if value is None else parse_dtype(value)
    except PrecisionValueError:
        raise unknown(key, value, DTYPES) from None
