"""`compare_rollout`: does rounding explain the gap between a sampler's log-probabilities and the trainer's?"""

import math
import numbers
from collections.abc import Callable, Sequence
from typing import Any

import torch

from ..errors import PrecisionValueError
from ..parity.rollout.episodes import episodes_of
from ..parity.rollout.trainer import TrainersModel
from ..parity.rollout.verdict import RolloutCheck
from ..report.rollout import Rollout
from ..util.progress import progress_line


def compare_rollout(
    model: Callable[..., Any],
    sequences: torch.Tensor | Sequence[Sequence[int]],
    log_probs: torch.Tensor | Sequence[Sequence[float]],
    *,
    attention_mask: torch.Tensor | Sequence[Sequence[int]] | None = None,
    temperature: float = 1.0,
) -> Rollout:
    """Say whether rounding explains the gap to a sampler of any engine, and if not, what does.

    Args:
        model: The trainer's, or a function from ids to logits. It is called several times, with one sequence at a time
            and without its padding: as it is, under your autocast if any, and in float32. It is left as it was.
        sequences: The prompts and their completions, of shape (batch, tokens).
        log_probs: The sampler's, for the last tokens of each sequence.
        attention_mask: Of the shape of `sequences`, with 0 for padding on either side.
        temperature: What the trainer divides the logits by.
    """
    if not callable(model):
        raise PrecisionValueError(f"the model must be a module or a function, not {type(model).__name__}")
    if isinstance(temperature, bool) or not isinstance(temperature, numbers.Real) or not 0 < temperature < math.inf:
        raise PrecisionValueError(f"the temperature must be a number above 0, not {temperature!r:.60}")
    episodes = episodes_of(sequences, log_probs, attention_mask)
    with progress_line() as show:
        return RolloutCheck(TrainersModel(model, float(temperature), show), episodes).result()
