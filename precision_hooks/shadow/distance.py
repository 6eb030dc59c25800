"""How far an output is from float32's: in nats for logits, and else relative. This is the one place that says."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch

from ..report.text import NATS, RELATIVE

_LIKELY = 0.1  # the probability from which a token's own error is worth telling
_PIECE = 1 << 21  # values that are widened at a time
_NO_VALUE = -1e12  # an output this low stands for "never", as does float16's lowest value


@dataclass
class Distance:
    """Over any number of outputs."""

    unit: str = RELATIVE
    squares: float = 0.0
    weight: float = 0.0  # rows of logits, or the squared norm of float32's values
    total: float = 0.0  # rows of logits, or values
    undefined: float = 0.0  # of those, how many are NaN or +inf in float32 too, and so have no distance
    kl_sum: float = 0.0
    other_picks: float = 0.0
    worst_likely: float = 0.0

    @property
    def error(self) -> float | None:
        """None where nothing could be counted."""
        if not math.isfinite(self.squares):
            return math.inf
        if self.weight:
            return math.sqrt(self.squares / self.weight)
        if self.undefined == self.total:
            return None
        return math.inf if self.squares else 0.0  # float32's values are all zero

    @property
    def kl_divergence(self) -> float | None:
        return self.kl_sum / self.weight if self._has_probabilities else None

    @property
    def top_picks_differ(self) -> float | None:
        return self.other_picks / self.weight if self._has_probabilities else None

    @property
    def worst_likely_token(self) -> float | None:
        return self.worst_likely if self._has_probabilities else None

    @property
    def _has_probabilities(self) -> bool:
        return self.unit == NATS and self.weight > 0 and math.isfinite(self.squares)

    def add(self, real: torch.Tensor, exact: torch.Tensor, class_dim: int | None = None) -> None:
        """With a `class_dim` they are logits. This waits for the device."""
        self.include(distance_sums(real, exact, class_dim).tolist(), are_logits=class_dim is not None)

    def include(self, sums: Sequence[float], *, are_logits: bool) -> None:
        """Add what `distance_sums` gave."""
        squares, weight, total, undefined, kl_sum, other_picks, worst_likely = sums
        self.unit = NATS if are_logits else self.unit
        self.squares += squares
        self.weight += weight
        self.total += total
        self.undefined += undefined
        self.kl_sum += kl_sum
        self.other_picks += other_picks
        self.worst_likely = max(self.worst_likely, worst_likely)


def distance(real: torch.Tensor, exact: torch.Tensor, class_dim: int | None = None) -> float | None:
    found = Distance()
    found.add(real, exact, class_dim)
    return found.error


def distance_sums(
    real: torch.Tensor, exact: torch.Tensor, class_dim: int | None, *, leave_gradient: bool = False
) -> torch.Tensor:
    """The numbers of a `Distance`, on the tensors' device.

    With `leave_gradient`, `exact` is overwritten with the gradient of half the squared error.
    """
    dtype = torch.float32 if exact.device.type == "mps" else torch.float64  # Apple's GPUs have no float64
    sums = torch.zeros(7, dtype=dtype, device=exact.device)
    for real_piece, exact_piece in _pieces(real.detach(), exact.detach(), class_dim):
        wide = torch.promote_types(exact_piece.dtype, torch.float32)
        compare = _compare_values if class_dim is None else _compare_logits
        gradient = compare(real_piece.to(exact.device, wide), exact_piece.to(wide), sums)
        if leave_gradient:
            exact_piece.copy_(gradient)
    return sums


def _pieces(
    real: torch.Tensor, exact: torch.Tensor, class_dim: int | None
) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
    """Views with the classes last."""

    def as_rows(tensor: torch.Tensor) -> torch.Tensor:
        tensor = torch.view_as_real(tensor) if tensor.is_complex() else tensor
        return torch.atleast_2d(tensor if class_dim is None else tensor.movedim(class_dim, -1))  # type: ignore[no-any-return]

    real, exact = as_rows(real), as_rows(exact)
    if real.numel():
        along = max(range(real.dim() - 1), key=real.size)
        step = max(1, _PIECE * real.size(along) // real.numel())
        yield from zip(real.split(step, along), exact.split(step, along), strict=True)


def _compare_values(real: torch.Tensor, exact: torch.Tensor, sums: torch.Tensor) -> torch.Tensor:
    is_defined = exact < math.inf
    counts = is_defined & (exact > _NO_VALUE) & (real != torch.finfo(torch.float16).min)
    gap = (real - exact).where(counts, 0)
    sums[0] += gap.to(sums.dtype).square().sum()
    sums[1] += exact.where(counts, 0).to(sums.dtype).square().sum()
    sums[2] += exact.numel()
    sums[3] += (~is_defined).sum()
    return gap


def _compare_logits(real: torch.Tensor, exact: torch.Tensor, sums: torch.Tensor) -> torch.Tensor:
    logs = exact.log_softmax(-1)
    is_defined = ~logs[..., 0].isnan()
    chances = logs.exp().nan_to_num_(0)
    gap = real.log_softmax(-1).sub_(logs).where(chances > 0, 0)
    weighted = chances * gap
    sums[0] += (weighted * gap).sum()
    sums[1] += is_defined.sum()
    sums[2] += is_defined.numel()
    sums[3] += (~is_defined).sum()
    sums[4] += (gap.expm1() * chances - weighted).sum()  # as -sum(p * gap), without the cancellation
    sums[5] += ((real.argmax(-1) != exact.argmax(-1)) & is_defined).sum()
    sums[6] = sums[6].maximum(gap.where(chances >= _LIKELY, 0).abs().max())
    return weighted.sub_(chances * weighted.sum(-1, keepdim=True))
