"""8-bit values that are used without the scale that they need."""

from collections.abc import Sequence
from typing import NamedTuple

from ..policy.formats import Format
from .model import Site


class StoredFp8(NamedTuple):
    """8-bit values from before the pass, such as a checkpoint's weights, that went into a matmul."""

    site: Site  # of the matmul
    format: Format
    largest: float  # absolute value, as stored
    smallest_factor: float  # of those that they or the matmul's result were multiplied by; 1 if there was none
    largest_result: float


class Fp8Cast(NamedTuple):
    """A cast to 8 bits. The shares are of the values that are not zero, in a sample."""

    site: Site
    format: Format
    largest: float  # absolute value of its whole result
    flushed: float  # to zero
    saturated: float  # well past the format's largest value, before any clamp
    is_backward: bool = False


class Fp8Values(NamedTuple):
    """All of both kinds in one pass."""

    stored: Sequence[StoredFp8]
    casts: Sequence[Fp8Cast]
