"""Float32 counterparts of the matmuls that take 8-bit operands with their scales, or one matrix for each group."""

from typing import Any

import torch

from ..errors import CannotCheck
from ..policy.formats import format_of

Given = dict[str, Any]
_BLOCKS = (16, 32, 128)  # the sizes of a block of values that shares one scale, beside one value and a whole dimension
_SMALL = 1 << 20  # values; only a full comparison has more


def scaled(name: str, given: Given, results: list[torch.Tensor]) -> torch.Tensor:
    """`_scaled_mm` and its second version."""
    left = given["self"] * _spread_out(scale_of(given, "a"), given["self"])
    right = given["mat2"] * _spread_out(scale_of(given, "b"), given["mat2"])
    product: torch.Tensor = left @ right
    return product if given.get("bias") is None else product + given["bias"]


def scaled_grouped(name: str, given: Given, results: list[torch.Tensor]) -> torch.Tensor:
    """With a scale for each row of the left matrices and each column of the right ones."""
    left, right = given["self"], given["mat2"]
    of_left, of_right = scale_of(given, "a"), scale_of(given, "b")
    if left.dim() == right.dim() == 2:  # the groups lie along the sum, and each has its own scales
        of_left, of_right = of_left.view(-1, left.size(0)), of_right.view(-1, right.size(1))
        product = grouped(name, given | {"bias": None}, results) * of_left[:, :, None] * of_right[:, None, :]
        return product if given.get("bias") is None else product + given["bias"]
    scaled_parts = {"self": left * of_left.unsqueeze(-1), "mat2": right * of_right.unsqueeze(-2)}
    return grouped(name, given | scaled_parts, results)


def grouped(name: str, given: Given, results: list[torch.Tensor]) -> torch.Tensor:
    """`_grouped_mm`. What lies past the last offset is zero here, where the real kernel leaves it unwritten.

    Reading the offsets waits for the device, so there a small matrix is multiplied whole for each group, and masked.
    """
    left, right, offsets = given["self"], given["mat2"], given.get("offs")
    if offsets is None:
        product: torch.Tensor = left @ right
    elif left.dim() == right.dim() == 2:
        product = torch.stack([rows.mT @ _only(right, places) for rows, places in _groups(left.mT, offsets)])
    elif left.dim() == 2:
        product = _by_rows(left, right, offsets)
    else:
        product = _by_rows(right.mT, left.mT, offsets).mT
    return product if given.get("bias") is None else product + given["bias"]


def unwritten(given: Given) -> torch.Tensor | None:
    """The places of a grouped matmul's result that lie past the last offset, as a mask that broadcasts to it."""
    left, right, offsets = given["self"], given["mat2"], given.get("offs")
    if offsets is None or left.dim() == right.dim():
        return None
    if left.dim() == 2:
        return (torch.arange(left.size(0), device=left.device) >= offsets[-1])[:, None]  # type: ignore[no-any-return]
    return torch.arange(right.size(1), device=left.device) >= offsets[-1]  # type: ignore[no-any-return]


def check_layout(given: Given, results: list[torch.Tensor]) -> None:
    """Raises for a scaled matmul whose real arguments cannot be turned into plain values here."""
    if any(format_of(given[name].dtype) is None for name in ("self", "mat2")):
        raise CannotCheck("multiplies packed 4-bit values")
    scales = [each for side in "ab" for each in listed(given[f"scale_{side}"])]
    if "swizzle_a" in given:
        is_swizzled = any(given["swizzle_a"]) or any(given["swizzle_b"])
    else:
        is_swizzled = any(scale.itemsize == 1 for scale in scales)
    if is_swizzled or len(scales) > 2 or list(given.get("contraction_dim") or (1, 0)) not in ([1, 0], [-1, -2]):
        raise CannotCheck("has block scales in a layout that only its kernel reads")
    if given.get("scale_result") is not None and results[0].itemsize == 1:
        raise CannotCheck("scales an 8-bit result")


def scale_of(given: Given, side: str) -> torch.Tensor:
    return listed(given[f"scale_{side}"])[0].float()


def block_size(scales: int, values: int) -> int:
    """Along a dimension with this many of each."""
    if scales in (1, values):
        return values // scales
    for size in _BLOCKS:
        if scales == -(-values // size):
            return size
    raise CannotCheck("has block scales in a layout that only its kernel reads")


def listed(value: Any) -> list[torch.Tensor]:
    return list(value) if isinstance(value, list | tuple) else [value]


def _spread_out(scale: torch.Tensor, matrix: torch.Tensor) -> torch.Tensor:
    """So that it broadcasts to the matrix."""
    if scale.numel() == 1:
        return scale.reshape(())
    if scale.dim() != 2:
        raise CannotCheck("has block scales in a layout that only its kernel reads")
    for dim, values in enumerate(matrix.shape):
        if scale.size(dim) not in (1, values):
            scale = scale.repeat_interleave(block_size(scale.size(dim), values), dim).narrow(dim, 0, values)
    return scale


def _by_rows(rows: torch.Tensor, matrices: torch.Tensor, offsets: torch.Tensor) -> torch.Tensor:
    product = rows.new_zeros(rows.size(0), matrices.size(-1))
    for (part, places), matrix in zip(_groups(rows, offsets), matrices, strict=True):
        product[places if isinstance(places, slice) else ...] += part @ matrix
    return product


def _groups(rows: torch.Tensor, offsets: torch.Tensor) -> Any:
    """Each group's rows, and their places: a slice of them, or all of them with the others set to zero."""
    if offsets.is_cpu or rows.numel() > _SMALL:
        ends = offsets.tolist()
        places: Any = map(slice, [0, *ends[:-1]], ends)
    else:
        group = torch.searchsorted(
            offsets, torch.arange(len(rows), device=rows.device, dtype=offsets.dtype), right=True
        )
        places = ((group == each)[:, None] for each in range(len(offsets)))
    return ((_only(rows, each), each) for each in places)


def _only(rows: torch.Tensor, places: slice | torch.Tensor) -> torch.Tensor:
    return rows[places] if isinstance(places, slice) else rows.where(places, 0)
