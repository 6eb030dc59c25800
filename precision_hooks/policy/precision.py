"""The precisions, and every way to spell one."""

from dataclasses import dataclass, field

import torch

from ..errors import PrecisionValueError, unknown

SIXTEEN_BIT_DTYPES = (torch.bfloat16, torch.float16)
AUTOMATIC = ("auto", "mixed")


@dataclass(frozen=True)
class Precision:
    """How a run stores its weights and what it computes in. `str()` is the canonical name, which parses back."""

    name: str
    weight_dtype: torch.dtype
    compute_dtype: torch.dtype
    lightning: str | None = field(repr=False)
    accelerate: str | None = field(repr=False)

    def __str__(self) -> str:
        return self.name


FP32 = Precision("32-true", torch.float32, torch.float32, "32-true", "no")
FP64 = Precision("64-true", torch.float64, torch.float64, "64-true", None)
BF16_MIXED = Precision("bf16-mixed", torch.float32, torch.bfloat16, "bf16-mixed", "bf16")
FP16_MIXED = Precision("16-mixed", torch.float32, torch.float16, "16-mixed", "fp16")
BF16_TRUE = Precision("bf16-true", torch.bfloat16, torch.bfloat16, "bf16-true", None)
FP16_TRUE = Precision("16-true", torch.float16, torch.float16, "16-true", None)
FP8 = Precision("fp8", torch.bfloat16, torch.float8_e4m3fn, "transformer-engine", "fp8")

_OTHER_SPELLINGS = {
    FP32: ("32", "fp32", "float32", "no"),
    FP64: ("64", "fp64", "float64"),
    BF16_MIXED: ("bf16",),
    FP16_MIXED: ("16", "fp16", "fp16-mixed"),
    BF16_TRUE: (),
    FP16_TRUE: ("fp16-true",),
    FP8: ("transformer-engine", "transformer-engine-float16"),
}
PRECISIONS = tuple(_OTHER_SPELLINGS)
SPELLINGS = {text: precision for precision, others in _OTHER_SPELLINGS.items() for text in (precision.name, *others)}
_AMBIGUOUS = {"bfloat16": (BF16_MIXED, BF16_TRUE), "float16": (FP16_MIXED, FP16_TRUE)}

_SHORT_DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16, "fp64": torch.float64}
DTYPES = {name: d for short, d in _SHORT_DTYPES.items() for name in (short, str(d).removeprefix("torch."))}


def parse_precision(value: object) -> Precision | str:
    """The precision that a spelling names, or "auto" or "mixed", which only a device can settle."""
    if isinstance(value, Precision):
        return value
    if value is None or value is False:
        return FP32
    if isinstance(value, torch.dtype) and value in DTYPES.values():
        return precision_of(value, value)
    text = str(value).strip().lower() if isinstance(value, str | int) else ""
    if text in _AMBIGUOUS:
        mixed, true = _AMBIGUOUS[text]
        raise PrecisionValueError(
            f"precision {value!r} could mean two things: '{mixed}' (float32 weights, {text} compute) "
            f"or '{true}' ({text} weights too)"
        )
    if text in AUTOMATIC:
        return text
    if text not in SPELLINGS:
        raise unknown("precision", value, [*SPELLINGS, *AUTOMATIC])
    return SPELLINGS[text]


def precision_of(weights: torch.dtype, compute: torch.dtype) -> Precision:
    """The name for a pair of dtypes. Where the pair has none, the compute dtype decides."""
    candidates = [precision for precision in PRECISIONS if precision.compute_dtype == compute] or [FP32]
    return next((precision for precision in candidates if precision.weight_dtype == weights), candidates[0])


def parse_dtype(value: object) -> torch.dtype:
    """The floating dtype that a name or a dtype stands for."""
    if isinstance(value, torch.dtype) and value in DTYPES.values():
        return value
    if isinstance(value, str) and (text := value.strip().lower().removeprefix("torch.")) in DTYPES:
        return DTYPES[text]
    raise unknown("dtype", value, DTYPES)


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")
