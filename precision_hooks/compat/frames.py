"""What Python's stack tells of the calls that are under way."""

import ctypes
import gc
import inspect
import sys
from collections.abc import Iterator
from types import CodeType, FrameType
from typing import Any

import torch

MODULE_CALL = "_call_impl"  # the function whose `self` is the module that is being called
_COMPILED_CALL = "compile_wrapper"


def frames(innermost: FrameType | None = None) -> Iterator[FrameType]:
    """From the caller outwards."""
    frame: FrameType | None = innermost or sys._getframe(1)
    while frame is not None:
        yield frame
        frame = frame.f_back


def local_values(frame: FrameType) -> dict[str, Any]:
    """Before Python 3.13, `f_locals` leaves a copy on the frame, which would keep deleted tensors alive."""
    kept = frame.f_locals
    values = dict(kept)
    is_ours_alone = type(kept) is dict and sys.getrefcount(kept) <= 3  # and nobody's `locals()`
    if is_ours_alone and frame.f_code.co_flags & inspect.CO_OPTIMIZED and frame.f_trace is None:
        for name in (*frame.f_code.co_varnames, *frame.f_code.co_cellvars, *frame.f_code.co_freevars):
            kept.pop(name, None)
        ctypes.pythonapi.PyFrame_LocalsToFast(ctypes.py_object(frame), 0)  # or a trace function would get a new copy
    return values


def method_owners() -> Iterator[Any]:
    """The `self` of each method that is under way, from the innermost."""
    return (local_values(frame).get("self") for frame in frames() if frame.f_code.co_varnames[:1] == ("self",))


def module_calls_under_way() -> int:
    return sum(frame.f_code.co_name == MODULE_CALL for frame in frames())


def outermost_module() -> object:
    """Of those whose call is under way on this thread."""
    calls = [frame for frame in frames() if frame.f_code.co_name == MODULE_CALL]
    return local_values(calls[-1]).get("self") if calls else None


def compiled_calls() -> int:
    return sum(frame.f_code.co_name == _COMPILED_CALL for frame in frames())


def threads_in_compiled_calls() -> set[int]:
    """Python 3.11 locks its list of threads as it makes their frames, so a garbage collection there can deadlock."""
    collects = gc.isenabled()
    try:
        gc.disable()
        return {thread for thread, frame in sys._current_frames().items() if _is_in_compiled_call(frame)}
    finally:
        if collects:
            gc.enable()


def _is_in_compiled_call(innermost: FrameType) -> bool:
    return any(frame.f_code.co_name == _COMPILED_CALL for frame in frames(innermost))


def compiled_frame() -> FrameType | None:
    """That of the innermost compiled call."""
    return next((frame for frame in frames() if frame.f_code.co_name == _COMPILED_CALL), None)


def in_subclass_dispatch() -> bool:
    """From a mode's handler: whether the op was called by a tensor subclass's `__torch_dispatch__`."""
    return any(_is_subclass_dispatch(frame.f_code) for frame in frames())


def _is_subclass_dispatch(code: CodeType) -> bool:
    """Libraries install it under names of their own, as torchao's `_dispatch__torch_dispatch__`."""
    return code.co_name.endswith("__torch_dispatch__") and code.co_varnames[:1] != ("self",)


def records_gradients() -> bool:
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
