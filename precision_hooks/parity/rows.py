"""How far apart two lists of sketches are, where each side may hold the same rows in other pieces.

A KV cache, chunked prefill, padding, packing and micro-batches all cut up and move the same rows. So where the shapes
differ, each row is compared with the nearest of the other side's, and nothing has to know which axis is the sequence.
"""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import torch

from .sketches import Sketch, fold

_SEARCH_COLUMNS = 16  # that the search for the nearest row looks at
_MOST_PAIRS = 1 << 28  # of rows, in one search. Past that, evenly spaced rows are compared
_PAIRS_AT_A_TIME = 1 << 21
_REPAIRS = 128  # rows that are searched for again at a time, where an earlier module's pairing does not fit
_FITS = 1e-10  # the squared distance within which a row has surely found its partner: ten times float32's noise


@dataclass(frozen=True)
class RowDistances:
    """For each row, the squared distance between the two sides, and the squared norm of the reference's."""

    squares: torch.Tensor
    norms: torch.Tensor

    @classmethod
    def between(cls, reference: torch.Tensor, other: torch.Tensor) -> "RowDistances":
        """Rows that are not finite in the reference have no distance."""
        squares, norms = (reference - other).square().sum(-1), reference.square().sum(-1)
        if not math.isfinite(squares.sum()):
            is_defined = norms.isfinite()
            squares, norms = squares.nan_to_num(math.inf, math.inf).where(is_defined, 0), norms.where(is_defined, 0)
        return cls(squares, norms)

    @classmethod
    def joined(cls, parts: Iterable["RowDistances"]) -> "RowDistances | None":
        parts = list(parts)
        if len(parts) < 2:
            return parts[0] if parts else None
        return cls(torch.cat([part.squares for part in parts]), torch.cat([part.norms for part in parts]))

    @property
    def relative(self) -> float:
        squares, norms = float(self.squares.sum()), float(self.norms.sum())
        return math.sqrt(squares / norms) if norms else float(squares > 0)

    @property
    def by_row(self) -> torch.Tensor:
        """Each row's relative distance. A row of zeros is measured by the others."""
        return (self.squares / self.norms.where(self.norms > 0, self.norms.mean())).nan_to_num(0, math.inf).sqrt()


class RowMatcher:
    """Remembers how rows paired up for each layout of pieces, since the next module's most likely pair up alike."""

    def __init__(self) -> None:
        self._partners: dict[object, torch.Tensor] = {}

    def distances(
        self, reference: Sequence[Sketch], other: Sequence[Sketch], *, in_any_order: bool = False
    ) -> RowDistances | None:
        """None where the two have no rows of equal length."""
        in_order = not in_any_order and len(reference) == len(other) and all(map(_have_same_rows, reference, other))
        widths = {each.width for each in reference} & {each.width for each in other}
        if not widths or (not in_order and len({each.width for each in (*reference, *other)}) > 1):
            return None
        if in_order:
            return RowDistances.joined(map(_in_order, reference, other))
        columns = min(each.values.size(1) for each in (*reference, *other))
        ours, theirs = (torch.cat([_rows(each, each, columns) for each in side]) for side in (reference, other))
        if not len(ours) or not len(theirs):
            return None
        layout = tuple(tuple(len(each.values) for each in side) for side in (reference, other)), len(ours), len(theirs)
        found = []
        if len(ours) <= len(theirs):  # the longer side has padding, or has computed some rows twice
            found.append(RowDistances.between(*self._pair_up(ours, theirs, (layout, "reference"))))
        if len(ours) >= len(theirs):
            found.append(RowDistances.between(*reversed(self._pair_up(theirs, ours, (layout, "other")))))
        return max(found, key=lambda each: each.relative)

    def _pair_up(self, rows: torch.Tensor, pool: torch.Tensor, layout: object) -> tuple[torch.Tensor, torch.Tensor]:
        rows = rows[:: math.ceil(len(rows) * len(pool) / _MOST_PAIRS)]
        if layout not in self._partners:
            self._partners[layout] = _nearest(rows, pool)
            return rows, pool[self._partners[layout]]
        partners = self._partners[layout]
        now = RowDistances.between(rows, pool[partners])
        misfits = (now.squares > _FITS * now.norms).nonzero()[:, 0]
        for batch in misfits[now.squares[misfits].argsort(descending=True)].split(_REPAIRS) if len(misfits) else ():
            nearest = _nearest(rows[batch], pool)
            is_better = RowDistances.between(rows[batch], pool[nearest]).squares < now.squares[batch] / 4
            if not is_better.any():
                break
            partners[batch[is_better]] = nearest[is_better]
        return rows, pool[partners]


def _have_same_rows(reference: Sketch, other: Sketch) -> bool:
    """A flattened batch has the same rows. Transposed axes, and another place for the padding, have not."""
    if len(reference.values) != len(other.values) or reference.width != other.width:
        return False
    if len(reference.shape) == len(other.shape) and reference.shape != other.shape:
        return False
    if reference.is_padding is None or other.is_padding is None:
        return True
    return torch.equal(reference.is_padding, other.is_padding)


def _in_order(reference: Sketch, other: Sketch) -> RowDistances:
    columns = min(reference.values.size(1), other.values.size(1))
    return RowDistances.between(_rows(reference, reference, columns), _rows(other, reference, columns))


def _rows(sketch: Sketch, padded_as: Sketch, columns: int) -> torch.Tensor:
    values = fold(sketch.values.cpu().double(), columns)
    return values if padded_as.is_padding is None else values[~padded_as.is_padding]


def _nearest(rows: torch.Tensor, pool: torch.Tensor) -> torch.Tensor:
    rows, pool = (fold(each, _SEARCH_COLUMNS).nan_to_num(0, 0, 0) for each in (rows, pool))
    lengths = pool.square().sum(-1)
    pieces = rows.split(max(1, _PAIRS_AT_A_TIME // len(pool)))
    return torch.cat([torch.addmm(lengths, piece, pool.T, alpha=-2).argmin(-1) for piece in pieces])
