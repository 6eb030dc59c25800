"""The formats that the matmuls, convolutions and attention of a run really had."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch

from ..policy.fp8 import Obstacle
from .model import Named, Site


class LayerWork(NamedTuple):
    """The forward FLOPs of one module that multiplies by weights of its own."""

    module: Named
    flops: int
    fp8_flops: int  # those of them that ran in 8 bits or fewer
    is_first_or_last: bool = False  # recipes leave these two out of fp8 on purpose
    obstacle: Obstacle | None = None  # why it is not in fp8, where that can be told


class Matmuls(NamedTuple):
    """The ops that autocast lowers, by the dtype that they ran in."""

    counts: Mapping[torch.dtype, int]
    work: Mapping[torch.dtype, int]  # FLOPs, of those inside the guarded models
    first_wrong: Site | None
    doubt: str = ""  # why this may not be the whole picture
    shares: Mapping[str, float] = {}  # as `report.flops`
    layers: Sequence[LayerWork] = ()  # only where fp8 was asked for


class MatmulWork(NamedTuple):
    """The FLOPs of the guarded models' matmuls so far, by dtype."""

    flops: Mapping[torch.dtype, int]  # less those in fp8, which is no dtype of the run
    saw_autocast: bool
    shares: Mapping[str, float] = {}  # as `report.flops`
    emulates_fp8: bool = False  # operands are rounded to 8 bits, and then multiplied by a wider kernel


class Replicas(NamedTuple):
    """What `nn.DataParallel`'s replicas computed in, and the autocast around it, if any."""

    autocast: torch.dtype | None
    work: Mapping[torch.dtype, int]


class Fp8Use(NamedTuple):
    """fp8 is a property of layers, so a run can have it beside any precision that its framework sets."""

    is_asked: bool = False
    has_layers: bool = False  # or tensors, from which fp8 matmuls are to be expected
    share: float | None = None  # of the FLOPs; None until ops have been seen
    is_emulated: bool = False

    @property
    def is_present(self) -> bool:
        return self.is_asked or self.has_layers or bool(self.share)

    @property
    def awaits_ops(self) -> bool:
        """Whether only the first pass can tell what the run is."""
        return self.is_present and self.share is None
