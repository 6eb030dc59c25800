"""Phrases that several rules share, in the words of the framework in use."""

from collections.abc import Iterable

import torch

from ..facts import Named, Run
from ..policy.precision import Precision, dtype_name, precision_of
from ..util.patterns import suggest


def ask_for(precision: Precision, run: Run) -> str:
    """The code that asks this framework for a precision."""
    return run.settings.wording.ask_for(precision)


def mixed(dtype: torch.dtype, run: Run) -> str:
    """The way to float32 weights with 16-bit compute."""
    return f"use {ask_for(precision_of(torch.float32, dtype), run)} with float32 weights"


def option_for(option: str, items: Iterable[Named], run: Run) -> str | None:
    """`keep_fp32=["norm"]`: the option with patterns that match these tensors and no others, if there are any."""
    patterns = suggest([item.name for item in items], run.all_names())
    return f"{option}={patterns!r}" if patterns else None


def either(*ways: str | None) -> str:
    return "; or ".join(filter(None, ways))


def dtypes(values: Iterable[torch.dtype]) -> str:
    return " and ".join(map(dtype_name, dict.fromkeys(values)))


def are(number: int) -> str:
    return "is" if number == 1 else "are"
