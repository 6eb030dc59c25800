"""The backward pass of a trial, with the loss scale that a run of the plan would have."""

from collections.abc import Mapping

import torch
from torch import nn

from ...compat.walk import entries
from ...errors import PrecisionValueError
from ...shadow.distance import Distance

Gradients = dict[str, torch.Tensor]  # by the parameter's first name
_FIRST_SCALE = 2.0**16  # a GradScaler's, which it halves until the gradients are finite


class NoGradient(PrecisionValueError):
    """There is no gradient to hold the plans' against."""


def loss_in(result: object) -> torch.Tensor:
    loss = result.get("loss") if isinstance(result, Mapping) else getattr(result, "loss", result)
    if not isinstance(loss, torch.Tensor) or loss.numel() != 1:
        found = f"a tensor of shape {list(loss.shape)}" if isinstance(loss, torch.Tensor) else type(result).__name__
        raise NoGradient(f"to measure gradients, forward() must return the loss, as one number, and not {found}")
    if not loss.requires_grad:
        raise NoGradient("the loss has no gradient: forward() detaches it or runs under no_grad, or all is frozen")
    return loss


def gradients_of(model: nn.Module) -> Gradients:
    weights = (entry for entry in entries(model) if not entry.is_buffer)
    return {entry.names[0]: entry.tensor.grad.detach() for entry in weights if entry.tensor.grad is not None}


def backward(loss: torch.Tensor, scale: float, *, retain_graph: bool = False) -> None:
    (loss if scale == 1 else loss.float() * scale).backward(retain_graph=retain_graph)


def backward_as_a_run_would(model: nn.Module, loss: torch.Tensor, *, is_scaled: bool) -> float:
    """Leaves the gradients of the first step that a loss scaler would not skip, and returns that step's scale."""
    scale = _FIRST_SCALE if is_scaled else 1.0
    backward(loss, scale, retain_graph=is_scaled)
    while scale > 1 and loss.isfinite() and not _are_finite(gradients_of(model)):
        scale /= 2
        model.zero_grad()
        backward(loss, scale, retain_graph=True)
    return scale


def gradient_error(real: Gradients, scale: float, exact: Gradients) -> float:
    """A parameter that only one of the runs reached, as an expert may be, has a gradient of zero in the other."""
    distance = Distance()
    for name in {**exact, **real}:
        wanted = exact[name].to_dense() if name in exact else torch.zeros_like(real[name].to_dense())
        found = real[name].to_dense().to(wanted.dtype) / scale if name in real else torch.zeros_like(wanted)
        distance.add(found, wanted)
    if distance.error is None or distance.undefined or not distance.weight:
        raise NoGradient("in float32, the gradients are all zero, or inf or NaN, so they have no error to measure")
    return distance.error


def _are_finite(gradients: Gradients) -> bool:
    return all(gradient.to_dense().isfinite().all() for gradient in gradients.values())
