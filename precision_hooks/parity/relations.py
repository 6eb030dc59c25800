"""How two weights' values are related: equal, rounded, transposed, scaled, or not at all."""

import math
from dataclasses import dataclass, replace
from enum import Enum, auto

import torch

from ..compat.reruns import is_wrapper
from ..compat.walk import is_quantized, quantized_as
from ..policy.formats import FLOAT32, format_of, is_8_bit, is_16_bit
from ..report.text import percent

_PASSED_THROUGH = (torch.bfloat16, torch.float16, torch.float8_e4m3fn, torch.float8_e5m2)
_GLANCE = 256  # values, which rule out most relations
WORST_QUANTIZATION = 0.25  # relative; four bits stay within half of it


class Kinship(Enum):
    EQUAL = auto()
    ROUNDED = auto()  # the candidate's values are the reference's, in fewer bits
    ROUNDED_IN_REFERENCE = auto()
    OTHER_VALUES = auto()
    OTHER_SHAPE = auto()
    MISSING = auto()  # on one side
    UNREADABLE = auto()


@dataclass(frozen=True)
class Relation:
    kinship: Kinship
    words: str = ""
    is_transposed: bool = False
    gap: float = 0.0

    @property
    def is_cast_at_most(self) -> bool:
        """Whether both are the same weight, though perhaps in other layouts."""
        return self.kinship in (Kinship.EQUAL, Kinship.ROUNDED, Kinship.ROUNDED_IN_REFERENCE)


def dense(tensor: torch.Tensor) -> torch.Tensor | None:
    """Its values as an ordinary tensor, if they can be read."""
    if tensor.is_meta:
        return None
    if not is_wrapper(tensor):
        return tensor.detach().as_subclass(torch.Tensor).to_dense()
    try:
        values = tensor.detach().dequantize()
    except (NotImplementedError, RuntimeError):
        return None
    return None if is_wrapper(values) else values


def relate(reference: torch.Tensor, candidate: torch.Tensor) -> Relation:
    if reference is candidate:
        return Relation(Kinship.EQUAL)
    if _is_packed(reference) != _is_packed(candidate):
        packed, whose = (reference, " in the reference") if _is_packed(reference) else (candidate, "")
        return Relation(Kinship.UNREADABLE, f"is quantized to {quantized_as(packed)}{whose}")
    ours, theirs = dense(reference), dense(candidate)
    if ours is None or theirs is None:
        return Relation(Kinship.UNREADABLE, "cannot be read")
    theirs = theirs.to(ours.device)
    is_quantized_here = is_wrapper(candidate) and is_quantized(candidate) and not is_wrapper(reference)
    if ours.shape == theirs.shape:
        found = _equal_or_cast(ours, theirs)
        if found is not None:
            return found
    if ours.dim() > 1 and ours.mT.shape == theirs.shape:
        found = _equal_or_cast(ours.mT, theirs)
        if found is not None:
            return replace(found, words=", and ".join(filter(None, ["transposed", found.words])), is_transposed=True)
    if ours.shape != theirs.shape:
        return Relation(Kinship.OTHER_SHAPE, f"has the shape {tuple(theirs.shape)}, not {tuple(ours.shape)}")
    found = _other_values(ours, theirs)
    if is_quantized_here and found.gap < WORST_QUANTIZATION:
        return Relation(Kinship.ROUNDED, f"rounded to {quantized_as(candidate)}")
    return found


def _is_packed(tensor: torch.Tensor) -> bool:
    """As bitsandbytes does it: the tensor shows its integers, and only its layer knows what they stand for."""
    return is_quantized(tensor) and not is_wrapper(tensor) and not is_8_bit(tensor.dtype)


def _equal_or_cast(ours: torch.Tensor, theirs: torch.Tensor) -> Relation | None:
    if format_of(ours.dtype) is None or format_of(theirs.dtype) is None:
        return Relation(Kinship.EQUAL) if ours.dtype == theirs.dtype and torch.equal(ours, theirs) else None
    if _is_rounding(ours, theirs, torch.float32):
        return Relation(Kinship.EQUAL)
    for exact, rounded, kinship, whose in (
        (ours, theirs, Kinship.ROUNDED, ""),
        (theirs, ours, Kinship.ROUNDED_IN_REFERENCE, " in the reference"),
    ):
        for dtype in dict.fromkeys((rounded.dtype, *_PASSED_THROUGH)):
            # A norm's weights that were never loaded are all ones, as trained ones would be in 8 bits.
            could_be_initial = dtype.itemsize == 1 and rounded.dtype != dtype and rounded.min() == rounded.max()
            if not could_be_initial and _is_rounding(exact, rounded, dtype):
                return Relation(kinship, f"rounded to {format_of(dtype)}{whose}")
    if is_16_bit(ours.dtype) and is_16_bit(theirs.dtype) and ours.dtype != theirs.dtype:  # both from one original
        formats = [format_of(each.dtype) or FLOAT32 for each in (ours, theirs)]
        bound, floor = sum(each.roundoff for each in formats), max(each.smallest for each in formats)
        if torch.allclose(ours.float(), theirs.float(), rtol=1.01 * bound, atol=floor):
            if theirs.dtype == torch.bfloat16:
                return Relation(Kinship.ROUNDED, "rounded to bfloat16")
            return Relation(Kinship.ROUNDED_IN_REFERENCE, "rounded to bfloat16 in the reference")
    return None


def _is_rounding(exact: torch.Tensor, rounded: torch.Tensor, dtype: torch.dtype) -> bool:
    def holds(one: torch.Tensor, other: torch.Tensor) -> bool:
        return torch.equal(one.to(dtype).float(), other.float())

    corner = (*(slice(1) for _ in range(exact.dim() - 1)), slice(_GLANCE))[: exact.dim()]
    if exact.dtype == rounded.dtype and dtype == torch.float32:
        return torch.equal(exact, rounded)
    return holds(exact[corner], rounded[corner]) and holds(exact, rounded)


def _other_values(ours: torch.Tensor, theirs: torch.Tensor) -> Relation:
    roundoff = max((format_of(each.dtype) or FLOAT32).roundoff for each in (ours, theirs))
    ours, theirs = (torch.view_as_real(each) if each.is_complex() else each.float() for each in (ours, theirs))
    if not theirs.isfinite().all():
        is_alike = torch.allclose(ours, theirs, rtol=0, atol=0, equal_nan=True)
        return Relation(Kinship.EQUAL) if is_alike else Relation(Kinship.OTHER_VALUES, "is not finite", gap=math.inf)
    size, difference = float(ours.norm()), theirs - ours
    gap = float(difference.norm()) / size if size else math.inf
    tolerance = min(max(2 * roundoff, 1e-6), gap / 4) * float(theirs.norm())
    scale, shift = float((ours * theirs).sum()) / size**2 if size else 1.0, float(difference.mean())
    if not theirs.any():
        words = "is all zeros"
    elif (theirs - scale * ours).norm() < tolerance:
        words = f"scaled by {scale:.4g}"
    elif (difference - shift).norm() < tolerance:
        words = f"shifted by {shift:.4g}"
    elif gap > 0.1 and torch.allclose(ours.flatten().sort()[0], theirs.flatten().sort()[0], rtol=2 * roundoff):
        words = "has the same values in another order"
    else:
        words = f"has other values, {percent(gap)} apart"
    return Relation(Kinship.OTHER_VALUES, words, gap=gap)
