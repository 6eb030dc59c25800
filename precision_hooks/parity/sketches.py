"""A few numbers for each row of a tensor, from which its distance to another can be estimated.

A row's values get fixed random signs, and are summed into a few columns (a count sketch). Unlike a sample, that misses
no value; unlike a norm, it sees a permutation. Rows stay apart, so pieces of a sequence can be joined later.
"""

import functools
import math
from dataclasses import dataclass

import torch
import torch.nn.functional as F

from ..compat.reruns import storage_key

_SMALL = 2048  # values. A tensor of this size is kept whole, and a larger one keeps at least about as many
_SHRINK = 32  # a large tensor keeps one value in so many, so that the sketches of all runs take less than it does
_MOST_COLUMNS = 8  # of a large tensor: enough to tell a row from all others
_LARGE = 1 << 16  # values, from which the short rows of a feature map are joined
_GRID = 64  # a gradient's sketch has this many rows and columns, which estimates a distance to a few percent
_PIECE = 1 << 22  # values that are widened at a time
_MASK = 1e18  # values below minus this stand for "never". The square of a larger one would overflow


@dataclass(eq=False)
class Sketch:
    shape: torch.Size
    values: torch.Tensor  # float32, with a line for each row
    is_padding: torch.Tensor | None = None  # for each row
    gradient: "Sketch | None" = None
    origin: object = None  # the call that first returned this tensor

    @property
    def width(self) -> int:
        return self.shape.numel() // len(self.values)


def can_sketch(tensor: torch.Tensor) -> bool:
    has_values = storage_key(tensor) is not None and not (tensor.is_meta or tensor.is_nested) and tensor.numel() > 0
    return has_values and (tensor.is_floating_point() or tensor.is_complex())


def sketch_rows(tensor: torch.Tensor, repeats: int = 1) -> Sketch:
    """`repeats` is how often its module has been called. Later calls keep less, so that a long decoding fits."""
    tensor = _as_real(tensor)
    rows = torch.atleast_2d(tensor)
    while rows.dim() > 3 and rows.size(-1) < _SHRINK and rows.numel() > _LARGE:
        rows = rows.flatten(-2)
    width, count = rows.size(-1), rows.shape[:-1].numel()
    wanted = max(1, min(_MOST_COLUMNS, width // _SHRINK), _SMALL // (count * repeats))
    return Sketch(tensor.shape, _fold_signed(rows, width if wanted >= width else 1 << int(math.log2(wanted))))


def sketch_grid(tensor: torch.Tensor) -> Sketch:
    """For a weight's gradient. The sketch of a transposed matrix is the transposed sketch."""
    tensor = _as_real(tensor.to_dense() if tensor.is_sparse else tensor)
    matrix = tensor.flatten(1) if tensor.dim() > 1 else tensor.reshape(1, -1)
    columns = _GRID if tensor.dim() > 1 else _GRID * _GRID
    narrow = _fold_signed(matrix, min(columns, matrix.size(1)))
    return Sketch(tensor.shape, _fold_signed(narrow.T, min(_GRID, len(narrow))).T)


def fold(values: torch.Tensor, columns: int) -> torch.Tensor:
    """A sketch with fewer columns, of the same rows."""
    if values.size(-1) <= columns:
        return values
    if values.size(-1) % columns:
        values = F.pad(values, (0, -values.size(-1) % columns))
    return values.unflatten(-1, (-1, columns)).sum(-2)  # type: ignore[no-any-return]


def unsigned(sketch: Sketch) -> torch.Tensor | None:
    """The rows themselves, if they were kept whole."""
    if sketch.values.size(1) != sketch.width:
        return None
    return sketch.values * _signs(sketch.width, sketch.values.device)


def _as_real(tensor: torch.Tensor) -> torch.Tensor:
    tensor = tensor.detach().as_subclass(torch.Tensor)
    return torch.atleast_2d(torch.view_as_real(tensor.resolve_conj())).flatten(-2) if tensor.is_complex() else tensor


def _fold_signed(rows: torch.Tensor, columns: int) -> torch.Tensor:
    signs = _signs(rows.size(-1), rows.device)
    if rows.numel() > _PIECE:
        rows = rows.flatten(0, -2)
    pieces = []
    for piece in rows.split(max(1, _PIECE * len(rows) // rows.numel())):
        folded = fold(piece * signs if piece.dtype == torch.float32 else piece.float().mul_(signs), columns)
        if not float(folded.abs().max()) < _MASK:
            wide = piece.float()
            folded = fold(wide.masked_fill(wide < -_MASK, 0) * signs, columns)
        pieces.append(folded.reshape(-1, columns))
    return pieces[0] if len(pieces) == 1 else torch.cat(pieces)


def _signs(width: int, device: torch.device) -> torch.Tensor:
    return _signs_on_cpu(width).to(device)


@functools.lru_cache(maxsize=32)
def _signs_on_cpu(width: int) -> torch.Tensor:
    with torch.inference_mode(False):
        bits = torch.randint(2, (width,), generator=torch.Generator().manual_seed(0), device="cpu")
        return bits.float() * 2 - 1
