"""Backward passes and optimizer steps, anywhere in the process. Each has one hook, and none while nobody listens."""

import importlib
import threading
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any, NamedTuple, Protocol

import torch

from .capture import is_capturing
from .compiler import never_compile, outside_dynamo
from .patching import Lifetime, Shared

SIMULATED = "_is_simulated_by_precision_hooks"  # an attribute of optimizers whose steps are no events
HOOK_KEY = -2  # in torch's tables of hooks, which counts its own from 0
_scaled: dict[int, tuple[Any, Any]] = {}  # by thread: the latest scaler, and the loss that it was given


class StepListener(Protocol):
    def before_update(self, optimizer: Any) -> None:
        """The gradients are there, and the weights are about to change. A closure has run."""

    def after_update(self, optimizer: Any) -> None: ...


def _hook_steps(lifetime: Lifetime) -> None:
    def announce(optimizer: Any, loss: Any = None) -> Any:
        for listener in STEPS.listeners:
            listener.before_update(optimizer)
        return loss

    def before(optimizer: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if is_capturing() or SIMULATED in optimizer.__dict__:
            return None
        closure = kwargs.get("closure", args[1] if len(args) > 1 else None)
        if not callable(closure):
            return announce(optimizer)

        def run_closure(*args: Any, **kwargs: Any) -> Any:
            return announce(optimizer, closure(*args, **kwargs))

        if "closure" in kwargs:
            return args, {**kwargs, "closure": run_closure}
        return (args[0], run_closure, *args[2:]), kwargs

    def after(optimizer: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if not is_capturing() and SIMULATED not in optimizer.__dict__:
            for listener in STEPS.listeners:
                listener.after_update(optimizer)

    tables = importlib.import_module("torch.optim.optimizer")
    lifetime.insert(tables._global_optimizer_pre_hooks, HOOK_KEY, before)
    lifetime.insert(tables._global_optimizer_post_hooks, HOOK_KEY, after)


class BackwardCall(NamedTuple):
    """One run of the autograd engine."""

    outputs: tuple[Any, ...]  # tensors or gradient edges
    trains: bool  # False for `torch.autograd.grad`
    is_nested: bool  # inside another, as with reentrant checkpointing
    scaler: Any
    loss: torch.Tensor | None  # the first output, without a scaler's factor


def note_scaling(scaler: Any, loss: Any) -> None:
    """This loss is about to be scaled for a backward pass."""
    if isinstance(loss, torch.Tensor):
        _scaled[threading.get_ident()] = scaler, loss


def _hook_backward(lifetime: Lifetime) -> None:
    def run(proceed: Callable[..., Any], outputs: Any, *args: Any, **kwargs: Any) -> Any:
        if is_capturing():
            return proceed(outputs, *args, **kwargs)
        first = outputs[0] if outputs and isinstance(outputs[0], torch.Tensor) else None
        scaler, loss = _scaled.pop(threading.get_ident(), (None, first))
        call = BackwardCall(outputs, kwargs.get("accumulate_grad", True), in_backward(), scaler, loss)
        with Lifetime() as during:
            afterwards = [listener(call, during) for listener in BACKWARD.listeners]
            result = proceed(outputs, *args, **kwargs)
        for then in filter(None, afterwards):
            then()
        return result

    def scale(proceed: Callable[..., Any], scaler: Any, outputs: Any) -> Any:
        if not is_capturing():
            note_scaling(scaler, outputs)
        return proceed(scaler, outputs)

    in_backward()  # so that a missing name raises here
    lifetime.on_close(_scaled.clear)
    lifetime.intercept(torch.autograd, "_engine_run_backward", outside_dynamo(run))
    never_compile(vars(torch.autograd)["_engine_run_backward"])
    classes = [torch.amp.GradScaler]
    for cls in classes:  # FSDP's scaler, for one, never calls its parent's `scale`
        classes += cls.__subclasses__()
        if "scale" in vars(cls):
            lifetime.intercept(cls, "scale", scale)


def _hook_read_backs(lifetime: Lifetime) -> None:
    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def read(proceed: Callable[..., Any], tensor: torch.Tensor, /, *args: Any, **kwargs: Any) -> Any:
        for listener in () if is_capturing() else READ_BACKS.listeners:
            listener(tensor)
        return proceed(tensor, *args, **kwargs)

    for method in ("tolist", "numpy"):
        lifetime.intercept(torch.Tensor, method, read)
        never_compile(getattr(torch.Tensor, method))


def in_backward() -> bool:
    return torch._C._current_graph_task_id() != -1


def after_first_pass(lifetime: Lifetime, then: Callable[[], object]) -> None:
    """Call `then` when a backward pass has ended, or, if none came first, before an optimizer changes the weights."""

    steps: Any = SimpleNamespace(before_update=lambda _: in_backward() or then(), after_update=lambda _: None)
    lifetime.listen(BACKWARD, lambda call, during: then if call.trains and not call.is_nested else None)
    lifetime.listen(STEPS, steps)


STEPS: Shared[StepListener] = Shared(_hook_steps)
# A listener gets the lifetime of the pass, and may return a function to call once that has ended without an error.
BACKWARD: Shared[Callable[[BackwardCall, Lifetime], Callable[[], object] | None]] = Shared(_hook_backward)
READ_BACKS: Shared[Callable[[torch.Tensor], object]] = Shared(_hook_read_backs)  # those that show no op
