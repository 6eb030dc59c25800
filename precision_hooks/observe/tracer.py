"""A dispatch mode that shows each op to a listener, and changes no result."""

import functools
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any, NamedTuple

import torch
from torch.utils._python_dispatch import TorchDispatchMode

_core: Any = torch._C
SUITS_COMPILE = torch.__version__ >= "2.13"  # on 2.9, a mode that comes and goes makes dynamo compile again

# A mode's handler runs with autocast and lazy conjugation switched off. That is right for most ops, but these call
# further ops that count on them, and would give other bits.
_USE_AUTOCAST_INSIDE = frozenset(
    {"_transformer_encoder_layer_fwd", "_native_multi_head_attention", "_trilinear", "linalg_pinv"}
    | {"affine_grid_generator"}
)
_AUTOCAST_KEYS = [key for name, key in _core.DispatchKey.__members__.items() if name.startswith("Autocast")]
_LAZY_SIGN_KEYS = [_core.DispatchKey.Conjugate, _core.DispatchKey.Negative]


class Op(NamedTuple):
    """One call. `name` is ATen's; other libraries' ops keep their namespace."""

    name: str
    function: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    result: Any


class Tracer(TorchDispatchMode):
    supports_higher_order_operators = True

    def __init__(self, listener: Callable[[Op], None]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._listener = listener
        self._known: dict[Any, tuple[str, bool, list[Any]]] = {}

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        """Without this, dynamo would give up on every function that it meets under the mode."""
        return True

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def __torch_dispatch__(self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None) -> Any:
        if (known := self._known.get(func)) is None:
            known = self._known[func] = _describe(func)
        name, is_view, keys = known
        kwargs = kwargs or {}
        if not is_view and torch.is_inference_mode_enabled():  # there, composite ops arrive whole
            keys = _autocast_keys_without_kernel(func)
        if not is_view and args and isinstance(args[0], torch.Tensor) and args[0].is_complex():
            keys = keys + _LAZY_SIGN_KEYS
        result = _call_with(keys, func, args, kwargs) if keys else func(*args, **kwargs)
        if not is_view:
            self._listener(Op(name, func, args, kwargs, result))
        return result

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # done above, once and on every version


def callers_autocast(device_type: str) -> tuple[bool, bool]:
    """From inside the listener: whether the op was called under autocast, and whether with its cache."""
    with _core._RestorePythonTLSSnapshot():
        enabled = torch.amp.is_autocast_available(device_type) and torch.is_autocast_enabled(device_type)
    return enabled, enabled and torch.is_autocast_cache_enabled()


def _describe(func: Any) -> tuple[str, bool, list[Any]]:
    if not hasattr(func, "_schema"):  # a higher-order op
        return str(func), True, []
    full_name = func._schema.name
    name = full_name.removeprefix("aten::")
    if name in _USE_AUTOCAST_INSIDE or name == full_name:
        return name, False, _autocast_keys_without_kernel(func)
    return name, func.is_view or name == "_unsafe_view", []


@functools.cache
def _autocast_keys_without_kernel(func: Any) -> list[Any]:
    """Where an op has an autocast kernel, that has run already, and has switched autocast off itself."""
    if not _core._dispatch_has_kernel(name := func.name()):
        return []
    return [key for key in _AUTOCAST_KEYS if not _core._dispatch_has_kernel_for_dispatch_key(name, key)]


def _call_with(keys: list[Any], func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Call with those of the keys back on that were on for the caller."""
    with _core._RestorePythonTLSSnapshot():
        excluded = _core._dispatch_tls_local_exclude_set()
    with ExitStack() as stack:
        for key in keys:
            if not excluded.has(key):
                stack.enter_context(_core._SetExcludeDispatchKeyGuard(key, False))
        return func(*args, **kwargs)
