"""The floating-point formats that an op can round to. To add one, give it a line here."""

import math
from dataclasses import dataclass

import torch


@dataclass(frozen=True)
class Format:
    """How finely and how far a format counts. `str()` is its name."""

    name: str
    bits: int
    mantissa_bits: int  # without the leading one
    largest: float
    smallest_normal: float

    @classmethod
    def from_dtype(cls, dtype: torch.dtype) -> "Format":
        info = torch.finfo(dtype)
        name = str(dtype).removeprefix("torch.")
        return cls(name, info.bits, round(-math.log2(info.eps)), info.max, info.smallest_normal)

    @property
    def roundoff(self) -> float:
        """The largest relative error of rounding one normal value to it."""
        return 2.0 ** -(self.mantissa_bits + 1)

    @property
    def smallest(self) -> float:
        """Its smallest positive value. Anything below half of this is flushed to zero."""
        return self.smallest_normal * 2.0**-self.mantissa_bits

    @property
    def family(self) -> str:
        """The name under which its work is counted: all 8-bit kinds are "float8"."""
        return "float8" if self.bits == 8 else self.name

    def holds(self, other: "Format") -> bool:
        """Whether each value of the other is one of its own, so that a cast to it rounds nothing."""
        has_range = self.largest >= other.largest and self.smallest <= other.smallest
        return has_range and self.mantissa_bits >= other.mantissa_bits

    def __str__(self) -> str:
        return self.name


FLOAT64 = Format.from_dtype(torch.float64)
FLOAT32 = Format.from_dtype(torch.float32)
TF32 = Format("tf32", 19, 10, FLOAT32.largest, FLOAT32.smallest_normal)  # no dtype: matmuls round their inputs to it
BFLOAT16 = Format.from_dtype(torch.bfloat16)
FLOAT16 = Format.from_dtype(torch.float16)
FLOAT8_E4M3 = Format.from_dtype(torch.float8_e4m3fn)
FLOAT8_E5M2 = Format.from_dtype(torch.float8_e5m2)

# float8_e8m0fnu is left out: it holds the exponents of block scales, and no values are rounded to it.
_BY_DTYPE = {
    torch.float64: FLOAT64,
    torch.float32: FLOAT32,
    torch.bfloat16: BFLOAT16,
    torch.float16: FLOAT16,
    torch.float8_e4m3fn: FLOAT8_E4M3,
    torch.float8_e5m2: FLOAT8_E5M2,
    torch.float8_e4m3fnuz: Format("float8_e4m3fnuz", 8, 3, 240.0, 2.0**-7),
    torch.float8_e5m2fnuz: Format("float8_e5m2fnuz", 8, 2, 57344.0, 2.0**-15),  # `finfo` gives it the wrong epsilon
}
_BITS = {dtype: each.bits for dtype, each in _BY_DTYPE.items()}


def format_of(dtype: torch.dtype | None) -> Format | None:
    """None for a dtype that holds no real floating-point values."""
    return _BY_DTYPE.get(dtype)  # type: ignore[arg-type]


def is_low_precision(dtype: torch.dtype | None) -> bool:
    """Whether it is a floating-point dtype with fewer bits than float32."""
    return _BITS.get(dtype, 32) < 32  # type: ignore[arg-type]


def is_16_bit(dtype: torch.dtype | None) -> bool:
    """For what only float16 and bfloat16 can be, such as autocast's dtype or that of trained weights."""
    return _BITS.get(dtype) == 16  # type: ignore[arg-type]


def is_8_bit(dtype: torch.dtype | None) -> bool:
    return _BITS.get(dtype) == 8  # type: ignore[arg-type]
