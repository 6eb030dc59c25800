"""The user's batch as single sequences without padding, each with the sampler's log-probabilities."""

from dataclasses import dataclass
from typing import Any

import torch

from ...errors import PrecisionValueError

_ABOVE_ZERO = 1e-4  # a certain token's log-probability may round to this


@dataclass(frozen=True)
class Episode:
    ids: torch.Tensor
    log_probs: torch.Tensor  # of its last tokens, in float64 on the CPU

    @property
    def prompt_length(self) -> int:
        return len(self.ids) - len(self.log_probs)


def episodes_of(sequences: Any, log_probs: Any, attention_mask: Any) -> list[Episode]:
    ids, given = _table("sequences", sequences), _table("log_probs", log_probs)
    if ids.is_floating_point() or ids.is_complex():
        raise PrecisionValueError(f"sequences must hold token ids, not {ids.dtype}")
    if not given.is_floating_point():
        raise PrecisionValueError(f"log_probs must be floating-point numbers, not {given.dtype}")
    if len(given) != len(ids):
        raise PrecisionValueError(f"there are {len(ids):,} sequences, but log_probs for {len(given):,}")
    if given.size(1) >= ids.size(1):
        raise PrecisionValueError(
            f"log_probs are for {given.size(1):,} tokens, and the sequences have {ids.size(1):,}. They must be "
            "shorter: the sequences include the prompt, and nothing predicts the first token"
        )
    mask = torch.ones_like(ids) if attention_mask is None else _table("attention_mask", attention_mask)
    if mask.shape != ids.shape:
        raise PrecisionValueError(f"attention_mask has the shape {tuple(mask.shape)}, and sequences {tuple(ids.shape)}")
    mask, given = mask.bool().cpu(), given.cpu().double()
    is_scored = (mask & (mask.cumsum(1) > 1))[:, -given.size(1) :]
    _check_values(given, is_scored)
    rows = zip(ids, mask, given, is_scored, strict=True)
    return [Episode(row[kept.to(row.device)], values[scored]) for row, kept, values, scored in rows if scored.any()]


def _table(name: str, value: Any) -> torch.Tensor:
    try:
        table = torch.as_tensor(value).detach()
    except (TypeError, ValueError, RuntimeError) as error:
        raise PrecisionValueError(f"{name} must be a tensor, or lists of equal length; pad them ({error})") from None
    if table.dim() not in (1, 2) or not table.numel():
        raise PrecisionValueError(f"{name} must have the shape (batch, tokens), not {tuple(table.shape)}")
    return torch.atleast_2d(table)  # type: ignore[no-any-return]


def _check_values(log_probs: torch.Tensor, is_scored: torch.Tensor) -> None:
    if not is_scored.any():
        raise PrecisionValueError("attention_mask leaves no token that has a log-probability")
    for is_bad, what, hint in (
        (~log_probs.isfinite(), "not finite", "if that is padding, pass an attention_mask"),
        (log_probs > _ABOVE_ZERO, "positive", "logits, probabilities and losses are no log-probabilities"),
    ):
        places = (is_bad & is_scored).nonzero().tolist()
        if places:
            row, column = places[0]
            raise PrecisionValueError(
                f"{len(places):,} of the log_probs are {what}, first log_probs[{row}, {column}] = "
                f"{log_probs[row, column]:.4g}; {hint}"
            )
