"""Calls of modules and of compiled code, anywhere in the process."""

import threading
from collections.abc import Callable
from contextlib import suppress
from typing import Any, Protocol

import torch
from torch import nn

from .capture import RECORDINGS, is_capturing
from .events import HOOK_KEY
from .frames import compiled_calls, compiled_frame, local_values, threads_in_compiled_calls
from .patching import LOCK, Lifetime, Shared

_TABLES: Any = nn.modules.module
_SET_ONCE_BEGUN = "saved_dynamic_layer_stack_depth"  # a variable of each compiled call
SUITS_COMPILE = torch.__version__ >= "2.13"  # before, a mode or a hook that comes and goes makes dynamo compile again


class CompiledCallListener(Protocol):
    def before_compiled_call(self, own_frames: int) -> None:
        """The last chance to change the modes. `own_frames` is how many of `compiled_calls()` are this one."""

    def after_compiled_call(self) -> None:
        """The call is still one of `compiled_calls()`, but modes may change. Never called unless `SUITS_COMPILE`."""


class ModuleListener(Protocol):
    def before_module(self, module: nn.Module, args: Any) -> None: ...

    def after_module(self, module: nn.Module, result: Any) -> None: ...


def _on_compiled_call(lifetime: Lifetime, then: Callable[[int], object]) -> None:
    """Dynamo calls one of these two just before it notes the dispatch keys."""

    def enter(proceed: Callable[..., Any], *callback: Any) -> Any:
        if (callback[0] if callback else compiled_calls()) and not is_capturing():  # a callback of None is `disable`
            then(0 if callback else 1)
        return proceed(*callback)

    name = "_callback_from_stance" if torch.__version__ < "2.8" else "_is_skip_guard_eval_unsafe_stance"
    lifetime.intercept(_dynamo(), name, enter)


def _announce(own_frames: int, told: tuple[object, ...]) -> None:
    """Also to the listeners that the first ones add."""
    while listener := next((each for each in COMPILED_CALLS.listeners if each not in told), None):
        told += (listener,)
        listener.before_compiled_call(own_frames)


def compiled_result() -> Any:
    """From `after_compiled_call`."""
    frame = compiled_frame()
    return None if frame is None else local_values(frame).get("result")


def _hook_compiled_calls(lifetime: Lifetime) -> None:
    def ending(proceed: Callable[[bool], bool], value: bool) -> bool:
        """A compiled call puts this flag back, then the dispatch keys, and last the frame evaluator."""
        frame = compiled_frame()
        if frame and _SET_ONCE_BEGUN in local_values(frame) and not is_capturing():
            with LOCK:
                if not ending_threads:
                    while_ending.intercept(_dynamo(), "_maybe_set_eval_frame", leave)
                ending_threads.add(threading.get_ident())
        return proceed(value)

    def leave(proceed: Callable[[Any], Any], callback: Any) -> Any:
        if threading.get_ident() in ending_threads:
            with LOCK:
                ending_threads.discard(threading.get_ident())
                if not ending_threads:
                    while_ending.close()
            for listener in COMPILED_CALLS.listeners:
                listener.after_compiled_call()
        return proceed(callback)

    ending_threads: set[int] = set()
    while_ending = lifetime.child()
    _on_compiled_call(lifetime, lambda own_frames: _announce(own_frames, ()))
    if SUITS_COMPILE:
        lifetime.intercept(_dynamo(), "set_skip_guard_eval_unsafe", ending)


class _ModuleHooks:
    """torch's global module hooks. Dynamo would trace them, so they are off while a compiled call is under way."""

    def __init__(self, lifetime: Lifetime) -> None:
        self._hooks, self._is_open = lifetime.child(), True
        self._blockers: set[object] = {*threads_in_compiled_calls()}
        lifetime.on_close(setattr, self, "_is_open", False)
        lifetime.listen(COMPILED_CALLS, self)
        lifetime.listen(RECORDINGS, self._run_without)
        if hasattr(_TABLES, "_has_any_global_hook"):  # or torch would warn of ours at each compiled module
            lifetime.intercept(_TABLES, "_has_any_global_hook", lambda ask: self._run_without(ask))
        self._blockers &= threads_in_compiled_calls()  # one may have left before its end could be heard
        self._update()

    def before_compiled_call(self, own_frames: int) -> None:
        module, _ = _compiled_in_place(own_frames)
        if module is not None:
            _before_module(module, ())
        if _dynamo()._stance.stance != "force_eager":
            self._blockers.add(threading.get_ident())
            self._update()

    def after_compiled_call(self) -> None:
        module, result = _compiled_in_place(1)
        if module is not None:
            _after_module(module, (), result)
        if compiled_calls() <= 1:
            self._blockers.discard(threading.get_ident())
            self._update()

    def _run_without(self, run: Callable[[], Any]) -> Any:
        try:
            self._blockers.add(run)
            self._update()
            return run()
        finally:
            self._blockers.discard(run)
            self._update()

    def _update(self) -> None:
        with LOCK:
            if self._blockers or not self._is_open:
                self._hooks.close()
            elif HOOK_KEY not in _TABLES._global_forward_hooks_always_called:
                self._hooks.insert(_TABLES._global_forward_pre_hooks, HOOK_KEY, _before_module)
                self._hooks.insert(_TABLES._global_forward_hooks, HOOK_KEY, _after_module)
                self._hooks.insert(_TABLES._global_forward_hooks_always_called, HOOK_KEY, True)


def _compiled_in_place(own_frames: int) -> tuple[nn.Module | None, Any]:
    """After `module.compile()` its hooks are inside the compiled call. The module, and its result if it has one yet."""
    frame = compiled_frame() if own_frames else None
    caller = frame and frame.f_back
    while caller is not None and str(caller.f_globals.get("__name__")).startswith("precision_hooks."):  # a tap
        caller = caller.f_back
    if frame is None or caller is None or caller.f_code.co_name != "_wrapped_call_impl":
        return None, None
    return local_values(caller)["self"], local_values(frame).get("result")


def _before_module(module: nn.Module, args: Any) -> None:
    for listener in () if is_capturing() else MODULE_CALLS.listeners:
        listener.before_module(module, args)


def _after_module(module: nn.Module, args: Any, result: Any) -> None:
    for listener in () if is_capturing() else MODULE_CALLS.listeners:
        listener.after_module(module, result)


def before_calls(lifetime: Lifetime, then: Callable[[nn.Module | None], object]) -> None:
    """Call `then` with each module that is about to run, or with None before a compiled function.

    It comes before the module's hooks, so a listener that `then` adds sees the whole of this call.
    """

    def module_call(proceed: Callable[..., Any], module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        if not is_capturing():
            then(module)
        return proceed(module, *args, **kwargs)

    lifetime.intercept(nn.Module, "__call__", module_call)

    def compiled_call(own_frames: int) -> None:
        known = COMPILED_CALLS.listeners
        then(None)
        _announce(own_frames, known)

    with suppress(AttributeError):
        _on_compiled_call(lifetime, compiled_call)


def _dynamo() -> Any:
    from torch._dynamo import eval_frame

    return eval_frame


COMPILED_CALLS: Shared[CompiledCallListener] = Shared(_hook_compiled_calls)
MODULE_CALLS: Shared[ModuleListener] = Shared(_ModuleHooks)
