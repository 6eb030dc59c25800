"""One pair of torch's global optimizer hooks, shared by all listeners and present only while there are any.

torch iterates over its live dict of hooks, so a guard that removed a hook of its own during a step would break it.
"""

from collections.abc import Callable
from typing import Any, Protocol

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from .patching import Undo

TWIN = "_is_precision_hooks_twin"


class StepListener(Protocol):
    def before_update(self, optimizer: Any) -> None:
        """The gradients are there, and the weights are about to change. A closure has run."""

    def after_update(self, optimizer: Any) -> None: ...


_listeners: tuple[StepListener, ...] = ()
_handles: list[Any] = []


def listen_to_steps(listener: StepListener) -> Undo:
    global _listeners
    _listeners += (listener,)
    if not _handles:
        _handles.extend((register_optimizer_step_pre_hook(_pre_hook), register_optimizer_step_post_hook(_post_hook)))

    def undo() -> None:
        global _listeners
        _listeners = tuple(other for other in _listeners if other is not listener)
        while _handles and not _listeners:
            _handles.pop().remove()

    return undo


def _pre_hook(optimizer: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    if torch.compiler.is_compiling() or TWIN in optimizer.__dict__:
        return None
    if callable(kwargs.get("closure")):
        return args, {**kwargs, "closure": _then_announce(kwargs["closure"], optimizer)}
    if len(args) > 1 and callable(args[1]):
        return (args[0], _then_announce(args[1], optimizer), *args[2:]), kwargs
    _announce(optimizer)
    return None


def _post_hook(optimizer: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    if not torch.compiler.is_compiling() and TWIN not in optimizer.__dict__:
        for listener in _listeners:
            listener.after_update(optimizer)


def _announce(optimizer: Any) -> None:
    for listener in _listeners:
        listener.before_update(optimizer)


def _then_announce(closure: Callable[..., Any], optimizer: Any) -> Callable[..., Any]:
    def run_closure(*args: Any, **kwargs: Any) -> Any:
        loss = closure(*args, **kwargs)
        _announce(optimizer)
        return loss

    return run_closure
