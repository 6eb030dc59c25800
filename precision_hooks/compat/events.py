"""torch's process-wide events. Each has one hook, however many guards listen, and none while nobody does."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from types import SimpleNamespace
from typing import Any, Protocol

import torch
from torch.nn.modules.module import register_module_forward_hook, register_module_forward_pre_hook
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from .capture import RECORDINGS, is_capturing
from .frames import compiled_calls
from .patching import Shared, Undo, intercept

SIMULATED = "_is_simulated_by_precision_hooks"  # an attribute of optimizers whose steps are no events


class StepListener(Protocol):
    def before_update(self, optimizer: Any) -> None:
        """The gradients are there, and the weights are about to change. A closure has run."""

    def after_update(self, optimizer: Any) -> None: ...


def _hook_steps(undo: ExitStack) -> None:
    def announce(optimizer: Any, loss: Any = None) -> Any:
        for listener in STEPS.listeners:
            listener.before_update(optimizer)
        return loss

    def before(optimizer: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if is_capturing() or SIMULATED in optimizer.__dict__:
            return None
        if not callable(closure := kwargs.get("closure", args[1] if len(args) > 1 else None)):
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

    undo.callback(register_optimizer_step_pre_hook(before).remove)
    undo.callback(register_optimizer_step_post_hook(after).remove)


def _hook_backward(undo: ExitStack) -> None:
    def run(proceed: Callable[..., Any], outputs: Any, *args: Any, **kwargs: Any) -> Any:
        with ExitStack() as stack:
            for around in () if is_capturing() else BACKWARD.listeners:
                stack.enter_context(around(outputs, kwargs.get("accumulate_grad", True)))
            return proceed(outputs, *args, **kwargs)

    undo.callback(intercept(torch.autograd, "_engine_run_backward", torch.compiler.disable(run)))


def _hook_scaling(undo: ExitStack) -> None:
    def scale(proceed: Callable[..., Any], scaler: Any, outputs: Any) -> Any:
        for listener in () if is_capturing() else SCALING.listeners:
            listener(scaler, outputs)
        return proceed(scaler, outputs)

    classes = [torch.amp.GradScaler]
    for cls in classes:  # FSDP's scaler, for one, never calls its parent's `scale`
        classes += cls.__subclasses__()
        if "scale" in vars(cls):
            undo.callback(intercept(cls, "scale", scale))


class CallListener(Protocol):
    def before_module(self, module: torch.nn.Module) -> None: ...

    def after_module(self, module: torch.nn.Module, args: Any, result: Any) -> None: ...

    def before_compiled_module(self) -> None: ...

    def before_compiled_call(self, own_frames: int) -> None:
        """`own_frames` is how many of the compiled calls on the stack are this one."""


def _hook_modules(undo: ExitStack) -> None:
    def before(module: torch.nn.Module, args: Any) -> None:
        for listener in () if is_capturing() else MODULE_CALLS.listeners:
            listener.before_module(module)

    def after(module: torch.nn.Module, args: Any, result: Any) -> None:
        for listener in () if is_capturing() else MODULE_CALLS.listeners:
            listener.after_module(module, args, result)

    def compiled_module(proceed: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        for listener in () if is_capturing() else MODULE_CALLS.listeners:
            listener.before_compiled_module()
        return proceed(*args, **kwargs)

    def compiled_call(proceed: Callable[[Any], Any], callback: Any) -> Any:
        for listener in MODULE_CALLS.listeners if callback and not is_capturing() else ():  # None is `disable`
            listener.before_compiled_call(0)
        return proceed(callback)

    def register() -> None:
        hooks.enter_context(register_module_forward_pre_hook(before))
        hooks.enter_context(register_module_forward_hook(after, always_call=True))

    @contextmanager
    def without_hooks() -> Iterator[None]:
        hooks.close()
        try:
            yield
        finally:
            hooks.close()  # an inner recording has put them back
            if without_hooks in RECORDINGS.listeners:
                register()

    hooks = undo.enter_context(ExitStack())
    if torch.__version__ < "2.8":
        undo.callback(intercept(_dynamo(), "_callback_from_stance", compiled_call))
    undo.callback(intercept(_dynamo().OptimizedModule, "__call__", compiled_module))
    undo.callback(RECORDINGS.add(without_hooks))
    register()


def _hook_compiled_calls(undo: ExitStack) -> None:
    def compiled_call(proceed: Callable[[], bool]) -> bool:
        """Dynamo asks this just before it notes the dispatch keys: the last chance to change a mode."""
        for listener in COMPILED_CALLS.listeners if compiled_calls() and not is_capturing() else ():
            listener.before_compiled_call(1)
        return proceed()

    if torch.__version__ >= "2.8":
        undo.callback(intercept(_dynamo(), "_is_skip_guard_eval_unsafe_stance", compiled_call))


def before_calls(then: Callable[[torch.nn.Module | None], object]) -> Undo:
    """Call `then` with each module that is about to run, or with None before a compiled function.

    It comes before the module's hooks, so a listener that `then` adds sees the whole of this call.
    """

    def module_call(proceed: Callable[..., Any], module: torch.nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        if not is_capturing():
            then(module)
        return proceed(module, *args, **kwargs)

    def compiled_call(proceed: Callable[..., Any], *callback: Any) -> Any:
        if (callback[0] if callback else compiled_calls()) and not is_capturing():
            known = COMPILED_CALLS.listeners
            then(None)
            for listener in (listener for listener in COMPILED_CALLS.listeners if listener not in known):
                listener.before_compiled_call(0 if callback else 1)
        return proceed(*callback)

    entry = "_callback_from_stance" if torch.__version__ < "2.8" else "_is_skip_guard_eval_unsafe_stance"
    undo = ExitStack()
    undo.callback(intercept(torch.nn.Module, "__call__", module_call))
    with suppress(AttributeError):
        undo.callback(intercept(_dynamo(), entry, compiled_call))
    return undo.close


def after_first_pass(then: Callable[[], object]) -> Undo:
    """Call `then` when a backward pass has ended, or, if none came first, before an optimizer changes the weights."""
    depth = 0

    @contextmanager
    def around(outputs: Any, trains: bool) -> Iterator[None]:
        nonlocal depth
        depth += 1
        try:
            yield
        finally:
            depth -= 1
        if trains and not depth:
            then()

    steps: Any = SimpleNamespace(before_update=lambda optimizer: depth or then(), after_update=lambda optimizer: None)
    undo = ExitStack()
    undo.callback(BACKWARD.add(around))
    undo.callback(STEPS.add(steps))
    return undo.close


def _dynamo() -> Any:
    from torch._dynamo import eval_frame

    return eval_frame


STEPS: Shared[StepListener] = Shared(_hook_steps)
# Around every run of the autograd engine: its outputs, and False for `torch.autograd.grad`.
BACKWARD: Shared[Callable[[Any, bool], AbstractContextManager[object]]] = Shared(_hook_backward)
SCALING: Shared[Callable[[Any, Any], None]] = Shared(_hook_scaling)  # the loss scaler, and what it is about to scale
MODULE_CALLS: Shared[CallListener] = Shared(_hook_modules)  # dynamo would trace these hooks: leave before it does
COMPILED_CALLS: Shared[CallListener] = Shared(_hook_compiled_calls)
