"""A dispatch mode that changes no result."""

import functools
from contextlib import ExitStack
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

_core: Any = torch._C

# A mode's handler runs with autocast and lazy conjugation switched off. That is right for most ops, but these call
# further ops that count on them, and would give other bits.
_USE_AUTOCAST_INSIDE = frozenset(
    {"_transformer_encoder_layer_fwd", "_native_multi_head_attention", "_trilinear", "linalg_pinv"}
    | {"affine_grid_generator"}
)


class DispatchMode(TorchDispatchMode):
    """A base for modes that leave compiled code compiled. Subclasses define `__torch_dispatch__`."""

    supports_higher_order_operators = True

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        """Without this, dynamo would give up on every function that it meets under the mode."""
        return True

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # a subclass does that itself with `torch.compiler.disable`, once and on every version


@functools.cache
def op_name(func: Any) -> str | None:
    """ATen's name; another library's op keeps its namespace. None for a view or a higher-order op."""
    if not hasattr(func, "_schema"):
        return None
    name: str = func._schema.name.removeprefix("aten::")
    return None if "::" not in name and (func.is_view or name == "_unsafe_view") else name


def redispatch(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """From a mode's handler: run the op as it would have run without the mode."""
    if (name := op_name(func)) is None:
        return func(*args, **kwargs)
    keys = []
    if name in _USE_AUTOCAST_INSIDE or "::" in name or torch.is_inference_mode_enabled():  # composite ops arrive whole
        keys = _autocast_keys_without_kernel(func)
    if args and isinstance(args[0], torch.Tensor) and args[0].is_complex():
        keys = [*keys, _core.DispatchKey.Conjugate, _core.DispatchKey.Negative]
    return _call_with(keys, func, args, kwargs) if keys else func(*args, **kwargs)


def callers_autocast(device_type: str) -> tuple[bool, bool]:
    """From inside the listener: whether the op was called under autocast, and whether with its cache."""
    with _core._RestorePythonTLSSnapshot():
        enabled = torch.amp.is_autocast_available(device_type) and torch.is_autocast_enabled(device_type)
    return enabled, enabled and torch.is_autocast_cache_enabled()


@functools.cache
def _autocast_keys_without_kernel(func: Any) -> list[Any]:
    """Where an op has an autocast kernel, that has run already, and has switched autocast off itself."""
    if not _core._dispatch_has_kernel(name := func.name()):
        return []
    keys = [key for label, key in _core.DispatchKey.__members__.items() if label.startswith("Autocast")]
    return [key for key in keys if not _core._dispatch_has_kernel_for_dispatch_key(name, key)]


def _call_with(keys: list[Any], func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Call with those of the keys back on that were on for the caller."""
    with _core._RestorePythonTLSSnapshot():
        excluded = _core._dispatch_tls_local_exclude_set()
    with ExitStack() as stack:
        for key in keys:
            if not excluded.has(key):
                stack.enter_context(_core._SetExcludeDispatchKeyGuard(key, False))
        return func(*args, **kwargs)


def place_mode(mode: Any, *, on: bool) -> bool:
    """Put a dispatch or function mode at the bottom of this thread's stack, or take it out. Returns whether it was on.

    Our modes start and stop in hooks, not in `with` blocks. At the top of the stack, the end of a user's own
    block would pop ours in place of theirs.
    """
    from torch.utils._device import DeviceContext

    if isinstance(mode, torch.overrides.TorchFunctionMode):
        size, push = _core._len_torch_function_stack, _core._push_on_torch_function_stack
        pop = _core._pop_torch_function_stack
    else:
        size, push = _core._len_torch_dispatch_stack, _core._push_on_torch_dispatch_stack
        pop = functools.partial(_core._pop_torch_dispatch_stack, None)
    before = [pop() for _ in range(size())][::-1]
    stack = [other for other in before if other is not mode]
    was_on = len(stack) < len(before)
    if on:  # `torch.device(...)` and `set_default_device` insist on the very bottom
        stack.insert(1 if stack and isinstance(stack[0], DeviceContext) else 0, mode)
    for other in stack:
        push(other)
    return was_on


def self_test() -> None:
    """Look up each name that tracing needs, so that a missing one raises here and not inside the user's op."""
    place_mode(None, on=False)
    _ = _core._RestorePythonTLSSnapshot, _core._dispatch_tls_local_exclude_set, _core._SetExcludeDispatchKeyGuard
    _ = _core._dispatch_has_kernel, _core._dispatch_has_kernel_for_dispatch_key, _core._is_fwd_grad_enabled
