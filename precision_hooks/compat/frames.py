"""What Python's stack tells of the calls that are under way."""

import sys
from collections.abc import Iterator
from types import FrameType

import torch

MODULE_CALL = "_call_impl"  # the function whose `self` is the module that is being called


def frames() -> Iterator[FrameType]:
    """From the caller outwards."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        yield frame
        frame = frame.f_back


def compiled_calls() -> int:
    return sum(frame.f_code.co_name == "compile_wrapper" for frame in frames())


def is_training() -> bool:
    """Grad mode is off inside an autograd Function too, as in reentrant checkpointing; so is forward-mode AD."""
    return torch.is_grad_enabled() or not (torch._C._is_fwd_grad_enabled() or torch.is_inference_mode_enabled())


def is_recomputing() -> bool:
    """In the backward pass: whether this op belongs to a checkpoint's forward, not to a hook or a custom backward."""
    if torch.is_grad_enabled():
        return True
    for frame in frames():  # a `no_grad` block in that forward, or not?
        if frame.f_code.co_name == "_engine_run_backward":
            break
        if frame.f_code.co_name == MODULE_CALL or "checkpoint" in frame.f_globals.get("__name__", ""):
            return True
    return False
