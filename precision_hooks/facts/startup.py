"""What is known before the first step."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch

from ..policy.devices import Support
from ..policy.precision import Precision
from .model import TensorInfo
from .run import Request


class Requests(NamedTuple):
    """Everyone who had a say, from the user's wish to what wins."""

    chain: tuple[Request, ...]


class DeviceSupport(NamedTuple):
    precision: Precision
    support: Support
    alternatives: tuple[str, ...]


class PatternUse(NamedTuple):
    """The patterns of one option that no tensor has matched, or the ops of one list that never ran."""

    option: str
    unused: tuple[str, ...]


class RankStates(NamedTuple):
    """The different states among the ranks, each with the ranks that are in it."""

    states: list[tuple[list[int], "RankState"]]


class RankState(NamedTuple):
    settings: Mapping[str, str]
    tensors: Mapping[str, Mapping[str, tuple[str, str]]]  # model, name: what makes it the same tensor, and its dtype


class Resumed(NamedTuple):
    saved: str


class RoundedState(NamedTuple):
    """Kinds of optimizer state that the optimizer keeps in float32, and that came back with a 16-bit dtype's bits."""

    optimizer: str
    dtypes: Mapping[str, torch.dtype]
    is_cast_on_load: bool  # they now have that dtype


class GradientSum(NamedTuple):
    """How many batches a step adds up, and the trained tensors that collect them."""

    batches: int
    tensors: list[TensorInfo]
    held_in: torch.dtype | None = None  # where FSDP keeps the sum, if not in the tensors' own gradients


class BufferCasts(NamedTuple):
    """Buffers that a cast narrowed: each with its new dtype and its largest relative change."""

    casts: list[tuple[TensorInfo, torch.dtype, float]]
    made_real: Sequence[TensorInfo] = ()  # complex ones that had an imaginary part


class ZeroGradientStep(NamedTuple):
    """A simulation of the optimizer made NaN from a zero gradient in these tensors' dtype, and not in float32."""

    optimizer: str
    eps: float | None
    tensors: list[TensorInfo]
