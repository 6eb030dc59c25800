"""Which part of an op fits a memory budget: all of it, its last rows, or nothing.

The last rows are at the end of a tensor's storage, so the next op finds their shadow. They also hold the largest
positions, where rounding does the most harm.
"""

import math
from typing import Any, NamedTuple

import torch

from ..compat.tensors import map_in_lists
from ..trace.op import tensors_in
from ..trace.op_table import SOFTMAXES, OpInfo

_ALONG_ONE_DIM = SOFTMAXES | {"_log_softmax", "cumsum", "cumprod", "cat"}
_MATMULS = frozenset({"mm", "addmm", "bmm", "baddbmm"})


class Budget(NamedTuple):
    """`bytes` is for all shadows together. The others are the most values of one tensor that are shadowed."""

    bytes: float
    activation: float
    other: float  # a matmul's weights, and what is computed from the batch alone: positions, timesteps, masks
    weight: float  # the cast of a larger one is taken as it is
    sample: int


LIGHT = Budget(bytes=10 << 20, activation=1 << 17, other=1 << 19, weight=1 << 14, sample=1 << 15)
LIGHT_TAIL = LIGHT._replace(bytes=3 << 20)
FULL = Budget(math.inf, math.inf, math.inf, math.inf, 0)


def last_rows(
    info: OpInfo, args: tuple[Any, ...], result: torch.Tensor, budget: Budget
) -> tuple[tuple[Any, ...], torch.Tensor] | None:
    """The arguments and the result of a smaller call of the same op, as views of the real ones."""
    if (whole := _whole_dims(info, args, result.dim())) is None:
        return None
    kept: dict[int, int] = {}  # how many rows, by dimension counted from the end
    size = result.numel()
    for dim in sorted(range(-result.dim(), 0), key=result.stride, reverse=True):
        if size > budget.sample and result.size(dim) > 1:
            if dim in whole:
                break
            size //= result.size(dim)
            kept[dim] = max(1, min(result.size(dim), budget.sample // size))
            size *= kept[dim]

    def cut(value: Any, spare: int = 0) -> Any:
        for dim, rows in kept.items() if isinstance(value, torch.Tensor) else ():
            if dim != spare and value.dim() >= -dim and value.size(dim) == result.size(dim):
                value = value.narrow(dim, value.size(dim) - rows, rows)
        return value

    right = len(args) - 1 if info.name in _MATMULS else None
    smaller = tuple(cut(value, -2) if at == right else map_in_lists(cut, value) for at, value in enumerate(args))
    fits = size <= budget.activation and all(tensor.numel() <= budget.other for tensor in tensors_in(smaller))
    return (smaller, cut(result)) if fits else None


def _whole_dims(info: OpInfo, args: tuple[Any, ...], dims: int) -> range | None:
    """The dimensions, counted from the end, that the op needs whole. None if we cannot cut this op."""
    if info.is_pointwise:
        return range(0)
    if info.name in _MATMULS:
        return range(-1, 0)
    if info.name == "native_layer_norm":
        return range(-len(args[1]), 0)
    if info.name in _ALONG_ONE_DIM and dims:
        dim = (args[1] if len(args) > 1 else 0) % dims - dims
        return range(dim, dim + 1)
    return None


def reduce_in_pieces(function: Any, args: tuple[Any, ...], result: torch.Tensor, most: int) -> torch.Tensor | None:
    """A sum or a mean of a large 16-bit tensor, in float32, a few rows at a time."""
    source, dims = args[0], [dim % args[0].dim() for dim in (args[1] or ())] if len(args) > 1 else []
    others = [dim for dim in range(source.dim()) if dims and dim not in dims]
    if not others:
        return None
    along = max(others, key=source.size)
    if not (rows := most * source.size(along) // source.numel()):
        return None
    pieces = [function(piece, dims, True, dtype=torch.float32) for piece in source.split(rows, along)]
    return torch.cat(pieces, along).reshape(result.shape)
