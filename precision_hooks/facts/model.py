"""What a model holds."""

from collections.abc import Collection
from dataclasses import dataclass
from typing import Literal, NamedTuple

import torch

from .engine import Engine

Key = tuple[str | None, str]  # a tensor's model and name, which outlast a cast


@dataclass(frozen=True, slots=True)
class Named:
    """A tensor or a module: all its names, and the classes of the modules at and above it."""

    model: str | None
    names: tuple[str, ...]
    classes: Collection[type]

    @property
    def name(self) -> str:
        return self.names[0]

    @property
    def key(self) -> Key:
        return self.model, self.name


@dataclass(frozen=True, slots=True)
class TensorInfo(Named):
    """A parameter or buffer as it is really stored, whatever a wrapper shows."""

    dtype: torch.dtype
    shape: tuple[int, ...] | None  # None until a lazy module has run
    is_buffer: bool = False
    is_quantized: bool = False
    requires_grad: bool = False
    trained: bool = False
    quantized_as: str = ""  # such as "nf4"
    gathered_as: torch.dtype | None = None  # by FSDP
    is_kept: bool = False  # in a float32 unit of ours

    @property
    def is_float(self) -> bool:
        return self.dtype.is_floating_point and not self.is_quantized

    @property
    def size(self) -> int:
        return torch.Size(self.shape or ()).numel()


class Model(NamedTuple):
    label: str
    tensors: list[TensorInfo]
    engine: Engine | None = None
    loader: Literal["transformers", "peft", None] = None
    settled: bool = True  # no more optimizers are expected
    unproven: Collection[Key] = ()  # an optimizer holds them, but only a gradient would show that they are trained
    compensated: Collection[Key] = ()  # 16-bit, under an optimizer that makes up for rounding
    is_guess: bool = False  # the run has ended before any gradient
    loaded_as: torch.dtype | None = None  # what its config says, if it has one


class Site(NamedTuple):
    """Where an op ran: the innermost module, and the user's line."""

    module: Named | None
    line: str
    is_guarded: bool = True  # False outside the models that the guard's options reach
