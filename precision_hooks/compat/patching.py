"""Temporary changes to other libraries: wrapped functions and torch modes. Each can be undone in any order."""

import functools
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

Undo = Callable[[], None]
_INHERITED = object()


@dataclass
class _Layer:
    replaced: object
    active: bool = True


_layers: "weakref.WeakKeyDictionary[Callable[..., Any], _Layer]" = weakref.WeakKeyDictionary()


def intercept(owner: object, name: str, around: Callable[..., Any]) -> Undo:
    """Route calls of a class's method or a module's function through `around(proceed, *args, **kwargs)`.

    Patch classes, not instances: a closure on an instance would break its pickling. If someone else wraps the
    attribute after us, undoing leaves our layer in place as a plain pass-through.
    """
    proceed = getattr(owner, name)
    layer = _Layer(vars(owner).get(name, _INHERITED))

    @functools.wraps(proceed)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        return around(proceed, *args, **kwargs) if layer.active else proceed(*args, **kwargs)

    def undo() -> None:
        layer.active = False
        while (top := vars(owner).get(name)) in _layers and not _layers[top].active:  # type: ignore[index]
            if (replaced := _layers[top].replaced) is _INHERITED:  # type: ignore[index]
                delattr(owner, name)
            else:
                setattr(owner, name, replaced)

    _layers[wrapper] = layer
    setattr(owner, name, wrapper)
    return undo


def intercept_on(target: object, name: str, around: Callable[..., Any]) -> Undo:
    """Like `intercept`, for one object's method. `proceed` is bound, and the object is not kept alive."""
    reference = weakref.ref(target)

    def for_target(proceed: Callable[..., Any], self: object, /, *args: Any, **kwargs: Any) -> Any:
        if self is not reference():
            return proceed(self, *args, **kwargs)
        return around(functools.partial(proceed, self), *args, **kwargs)

    return intercept(type(target), name, for_target)


def intercept_backward(around: Callable[..., Any]) -> Undo:
    """Wrap every run of the autograd engine, however the user or the framework starts it."""
    import torch

    return intercept(torch.autograd, "_engine_run_backward", around)


def place_mode(mode: Any, *, on: bool) -> None:
    """Put a dispatch or function mode at the bottom of this thread's stack, or take it out.

    Our modes start and stop in hooks, not in `with` blocks. At the top of the stack, the end of a user's own
    block would pop ours in place of theirs.
    """
    import torch
    from torch.utils._device import DeviceContext

    core: Any = torch._C
    if isinstance(mode, torch.overrides.TorchFunctionMode):
        size, push = core._len_torch_function_stack, core._push_on_torch_function_stack
        pop = core._pop_torch_function_stack
    else:
        size, push = core._len_torch_dispatch_stack, core._push_on_torch_dispatch_stack
        pop = functools.partial(core._pop_torch_dispatch_stack, None)
    stack = [other for other in reversed([pop() for _ in range(size())]) if other is not mode]
    if on:  # `torch.device(...)` and `set_default_device` insist on the very bottom
        stack.insert(1 if stack and isinstance(stack[0], DeviceContext) else 0, mode)
    for other in stack:
        push(other)
