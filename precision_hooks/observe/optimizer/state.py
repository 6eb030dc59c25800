"""A small block of a parameter, and the part of an optimizer's state that belongs to it. Nothing here waits."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch

from ...compat.tensors import local, plain
from ...errors import CannotCheck
from .simulator import is_plain

BLOCK_SIZE = 1024
_SHORT = 4  # a dimension up to this long, such as a kernel's, is kept whole


class Block:
    """Evenly spaced rows and columns. A dimension is cut by its length alone, so factored state fits the block too."""

    def __init__(
        self, shape: torch.Size, turn: int, values: int = BLOCK_SIZE, rows: torch.Tensor | None = None
    ) -> None:
        """Each `turn` gives other places. `rows` picks those of a sparse gradient."""
        side = round(values ** (1 / max(1, sum(length > _SHORT for length in shape))))
        strides = {length: math.ceil(length / side) for length in shape if length > side}
        self._slices = {length: slice(turn % stride, None, stride) for length, stride in strides.items()}
        self._shape, self._rows = shape, rows

    def of(self, tensor: torch.Tensor) -> torch.Tensor:
        """A copy of the block, from a tensor whose dimensions are among the parameter's."""
        index = self._index(tensor.shape)
        if self._rows is not None and tensor.shape[:1] == self._shape[:1]:
            return tensor.detach()[(slice(None), *index[1:])][self._rows.to(tensor.device)]
        return tensor.detach()[index].clone(memory_format=torch.contiguous_format)

    def of_rows(self, values: torch.Tensor) -> torch.Tensor:
        """The same, from a sparse gradient's values, whose first rows are the block's."""
        return values[
            (slice(len(self._rows)) if self._rows is not None else slice(None), *self._index(values.shape)[1:])
        ]

    def places(self, shape: torch.Size, device: torch.device) -> torch.Tensor:
        """Where the block's values are in a flattened tensor of this shape."""
        places = torch.zeros((), dtype=torch.int64, device=device)
        for length, part in zip(shape, self._index(shape), strict=True):
            places = places[..., None] * length + torch.arange(*part.indices(length), device=device)
        return places

    def _index(self, shape: torch.Size) -> tuple[slice, ...]:
        if any(length > BLOCK_SIZE and length not in self._shape for length in shape):
            raise CannotCheck("its state is laid out unlike the weights")
        return tuple(self._slices.get(length, slice(None)) for length in shape)


class _Quantized(NamedTuple):
    """Codes with a scale for each run of values, as torchao and bitsandbytes keep them."""

    codes: torch.Tensor
    scales: torch.Tensor
    table: torch.Tensor | None  # the value of each code, unless the codes are float8
    shape: torch.Size
    values_per_scale: int

    def decode(self, block: Block) -> torch.Tensor:
        places, codes = block.places(self.shape, self.codes.device), self.codes.reshape(-1).view(torch.uint8)
        if len(codes) < self.shape.numel():  # two to a byte, the first in the high half
            picked = codes[places // 2].long() // (16 - 15 * (places % 2)) % 16
        else:
            picked = codes[places]
        values = picked.view(self.codes.dtype).float() if self.table is None else self.table[picked.long()]
        return values * self.scales.reshape(-1)[places // self.values_per_scale]


def sample_state(state: Mapping[Any, Any], block: Block) -> dict[Any, Any]:
    """One parameter's state, as a float32 optimizer would hold it for the block alone."""
    state = dict(state)
    for number in "12":
        if f"qmap{number}" in state and f"absmax{number}" in state:  # bitsandbytes
            codes, scales, table = (state.pop(f"{key}{number}") for key in ("state", "absmax", "qmap"))
            run = 1 << (math.ceil(codes.numel() / scales.numel()) - 1).bit_length()  # the last run may be short
            state[f"state{number}"] = _Quantized(codes, scales, table, codes.shape, run)
    return {key: _sample(value, block) for key, value in state.items()}


def _sample(value: Any, block: Block) -> Any:
    value = local(value)
    if isinstance(value, torch.Tensor) and all(hasattr(value, name) for name in ("codes", "scale", "block_size")):
        packed: Any = value  # torchao
        value = _Quantized(packed.codes, packed.scale, getattr(packed, "qmap", None), packed.shape, packed.block_size)
    if isinstance(value, _Quantized):
        return value.decode(block)
    if (dense := plain(value)) is not None:
        part = block.of(dense)
        return part.float() if part.is_floating_point() else part
    if isinstance(value, dict):
        return {key: _sample(item, block) for key, item in value.items()}
    if type(value) in (list, tuple):
        return type(value)(_sample(item, block) for item in value)
    if not is_plain(value):
        kind = "sparse tensor" if getattr(value, "is_sparse", False) else type(value).__name__
        raise CannotCheck(f"its state holds a {kind}")
    return value
