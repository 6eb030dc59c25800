"""Sums, norms and spreads of tensors that are too large to widen at once."""

from collections.abc import Iterator
from typing import Any

import torch

from .picks import Picks, count, everything, replaced, take
from .sampling import Budget, Reader
from .store import wide

# The result over all values is the same op's over the results of their pieces.
_REPEATABLE = frozenset({"sum", "nansum", "prod", "linalg_vector_norm", "norm", "logsumexp"})
_SPREADS = frozenset({"var", "std", "var_mean", "std_mean"})


def can_reduce_in_pieces(name: str, given: dict[str, Any]) -> bool:
    counts_values = given.get("ord", given.get("p")) == 0
    return (name in _REPEATABLE and not counts_values) or name in _SPREADS or name == "mean"


def reduced_dims(given: dict[str, Any]) -> list[int]:
    dims, wanted = given["self"].dim(), given.get("dim")
    wanted = [wanted] if isinstance(wanted, int) else wanted
    return [dim % dims for dim in wanted] if wanted and dims else list(range(dims))


def reduce_in_pieces(
    name: str, given: dict[str, Any], shape: torch.Size, reader: Reader, budget: Budget
) -> list[torch.Tensor]:
    """The op's results, where even one row of its input is too long for one call."""
    source, dims = given["self"], reduced_dims(given)
    if name in _REPEATABLE:
        return [_reduce(name, given, everything(source.shape), reader, budget).view(shape)]
    mean, variance = moments(source, dims, budget, reader)
    if name == "mean":
        return [mean.view(shape)]
    terms = source.numel() // mean.numel()
    correction = int(given["unbiased"]) if "unbiased" in given else given.get("correction")
    variance = variance * (terms / (terms - (1 if correction is None else correction)))
    return [(variance.sqrt() if "std" in name else variance).view(shape), mean.view(shape)]


def moments(
    source: torch.Tensor, dims: list[int], budget: Budget, reader: Reader | None = None, picks: Picks | None = None
) -> tuple[torch.Tensor, torch.Tensor]:
    """The mean and the variance over these dimensions, which stay. Without a reader, of the real values."""
    picks = picks or everything(source.shape)
    dim, pieces = _pieces(picks, budget)
    if dim is None:
        values = reader.read(source, picks) if reader else take(source, picks).to(wide(source.dtype))
        mean = values.mean(dims, keepdim=True)
        return mean, (values - mean).square_().mean(dims, keepdim=True)
    found = [(len(piece[dim]) / len(picks[dim]), *moments(source, dims, budget, reader, piece)) for piece in pieces]
    if dim not in dims:
        return torch.cat([each[1] for each in found], dim), torch.cat([each[2] for each in found], dim)
    mean = torch.stack([share * own for share, own, _ in found]).sum(0)
    return mean, torch.stack([share * (spread + (own - mean).square()) for share, own, spread in found]).sum(0)


def _reduce(name: str, given: dict[str, Any], picks: Picks, reader: Reader, budget: Budget) -> torch.Tensor:
    dims, (dim, pieces) = reduced_dims(given), _pieces(picks, budget)
    if dim is None:
        values = reader.read(given["self"], picks)
    else:
        values = torch.cat([_reduce(name, given, piece, reader, budget) for piece in pieces], dim)
    if "norm" in name:
        order = given.get("ord", given.get("p"))
        return torch.linalg.vector_norm(values, 2 if order is None else order, dims, keepdim=True)  # type: ignore[no-any-return]
    for each in dims:
        values = getattr(torch.ops.aten, name)(values, each, True)
    return values


def _pieces(picks: Picks, budget: Budget) -> tuple[int | None, Iterator[Picks]]:
    """The first dimension that can be cut, and the pieces. None if these places fit in one call."""
    size, most = count(picks), int(budget.work) // 3
    if size <= most:
        return None, iter(())
    dim = next(dim for dim, index in enumerate(picks) if len(index) > 1)
    index = picks[dim]
    step = max(1, len(index) * most // size)
    return dim, (replaced(picks, dim, index[start : start + step]) for start in range(0, len(index), step))
