"""Hooks on composite ops, for the two things about them that a dispatch mode cannot put right by itself.

A mode sees only the parts of a composite op, and so:

- It cannot tell that the op has switched autocast off for its parts. The hook notes that.
- A few ops choose other parts when any mode is on. The hook hands those to the mode whole, and the mode runs them.

The hooks are kernels for `PythonTLSSnapshot`, a dispatch key that only modes and tensor subclasses switch on. Other
calls never meet them, and no Python function is replaced, so dynamo and TorchScript see no change.
"""

import functools
import operator
import threading
from collections.abc import Callable
from typing import Any

import torch

from .compiler import skip_with_callees
from .distributed import is_distributed_tensor
from .patching import Lifetime, Shared
from .wrappers import WrapperTensor

_core: Any = torch._C


def _always(*args: Any) -> bool:
    return True


def _broadcasts_one_matrix(left: torch.Tensor, right: torch.Tensor) -> bool:
    return left.dim() == right.dim() == 3 and (left.size(0) == 1) != (right.size(0) == 1)


def _promotes_its_bias(features: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None = None) -> bool:
    return bias is not None and bias.dtype != weight.dtype


def _smooths_with_weights(
    logits: Any, target: Any, weight: Any = None, reduction: int = 1, ignore_index: int = -100, smoothing: float = 0.0
) -> bool:
    return weight is not None and smoothing > 0


# These ask `isTensorSubclassLike`, which is true of every tensor under a mode, and then take a path that can give
# other bits, dtypes or strides. The function says for which arguments.
_TAKE_ANOTHER_PATH: dict[str, Callable[..., bool]] = {
    "linalg_eigvals": _always,
    "linalg_eigvalsh": _always,
    "linalg_svdvals": _always,  # and through it `matrix_norm`, `cond` and `matrix_rank`
    "ctc_loss.Tensor": _always,
    "max_pool1d": _always,
    "matmul": _broadcasts_one_matrix,
    "matmul.out": _broadcasts_one_matrix,
    "linear": _promotes_its_bias,
    "cross_entropy_loss": _smooths_with_weights,
}
# Autocast would lower the matmuls inside these ops' parts. Their hooks are on even before the first op under autocast.
_HIDE_MATMULS = ("pinverse", "cdist", "bilinear")
_ALWAYS_HOOKED = {f"aten::{name}" for name in (*_TAKE_ANOTHER_PATH, *_HIDE_MATMULS)}
_FREQUENT = frozenset({"linear", "matmul"})  # their parts need no hook, and a model would meet up to three a layer


class _Calls(threading.local):
    """The innermost hooked call that is under way on this thread."""

    excluded: Any = None  # the dispatch keys that were off for it
    whole: Any = None  # its op, if that is on its way to the mode in one piece
    pending: Callable[[], None] | None = None


_calls = _Calls()


def callers_excluded_keys() -> Any:
    """From a mode's handler: the dispatch keys that were off when the op was called."""
    if _calls.excluded is not None:
        return _calls.excluded
    with _core._RestorePythonTLSSnapshot():
        return _core._dispatch_tls_local_exclude_set()


def in_hooked_call() -> bool:
    return _calls.excluded is not None


def arrived_whole(func: Any) -> bool:
    """From a mode's handler: whether autograd has yet to see this op."""
    return _calls.whole is func


@functools.cache
def autocast_keys() -> tuple[Any, ...]:
    return tuple(key for label, key in _core.DispatchKey.__members__.items() if label.startswith("Autocast"))


def is_autocast_on(*, for_caller: bool) -> bool:
    """On any device: now, or, from a mode's handler, where the op was called."""
    excluded = callers_excluded_keys() if for_caller else _core._dispatch_tls_local_exclude_set()
    return bool((_autocast_key_set() - excluded).highestPriorityTypeId() != _core.DispatchKey.Undefined)


@functools.cache
def _autocast_key_set() -> Any:
    return functools.reduce(operator.or_, map(_core.DispatchKeySet, autocast_keys()))


def has_kernel(name: str, key: Any) -> bool:
    return bool(_core._dispatch_has_kernel(name) and _core._dispatch_has_kernel_for_dispatch_key(name, key))


def is_composite(name: str) -> bool:
    return has_kernel(name, _core.DispatchKey.CompositeImplicitAutograd)


def _with_autocast_kernels() -> set[str]:
    return {name for key in autocast_keys() for name in _core._dispatch_get_registrations_for_dispatch_key(key.name)}


def _make_hook(qualified: str) -> Callable[..., Any]:
    namespace, _, name = qualified.partition("::")
    packet, _, overload = name.partition(".")
    func, name = (
        getattr(getattr(getattr(torch.ops, namespace), packet), overload or "default"),
        qualified.removeprefix("aten::"),
    )
    takes_another_path: Callable[..., bool] = _TAKE_ANOTHER_PATH.get(name, lambda *args: False)
    casts = [key for key in autocast_keys() if has_kernel(func.name(), key)]
    hooked = _core.DispatchKeySet(_core.DispatchKey.PythonTLSSnapshot)
    onwards = _core._dispatch_keyset_full_after(_core.DispatchKey.PythonTLSSnapshot)
    to_the_mode = _core._dispatch_keyset_full_after(_core.DispatchKey.Python).add(_core.DispatchKey.Python)

    def proceed(keys: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if takes_another_path(*args):
            is_plain = not any(is_distributed_tensor(type(each)) or isinstance(each, WrapperTensor) for each in args)
            if is_plain and _only_our_mode_is_on() and not any(map(keys.has, casts)):  # autocast will call it again
                _calls.whole = func
                return func.redispatch(keys & to_the_mode, *args, **kwargs)
        elif name in _FREQUENT:
            with _core._ExcludeDispatchKeyGuard(hooked):
                return func.redispatch(keys & onwards, *args, **kwargs)
        return func.redispatch(keys & onwards, *args, **kwargs)

    @skip_with_callees
    def hook(keys: Any, *args: Any, **kwargs: Any) -> Any:
        before = _calls.excluded, _calls.whole
        _calls.excluded, _calls.whole = _core._dispatch_tls_local_exclude_set(), None
        try:
            return _with_snapshot(lambda: proceed(keys, args, kwargs))
        finally:
            _calls.excluded, _calls.whole = before

    return hook


def _only_our_mode_is_on() -> bool:
    """Under another mode or a `torch.func` transform, the op takes the other path with us or without."""
    if _core._len_torch_dispatch_stack() != 1 or _core._are_functorch_transforms_active():
        return False
    return _core._get_dispatch_stack_at(0) in COMPOSITE_HOOKS.listeners


def _with_snapshot(call: Callable[[], Any]) -> Any:
    """Run a call under torch's own kernel for the hooked key, which saves the keys for modes to look up.

    Python can reach that kernel only through an op that has no hook, so we bring one.
    """
    results = []
    _calls.pending = lambda: results.append(call())
    try:
        torch.ops.precision_hooks.run_pending.default.redispatch(_snapshot_keys())
    finally:
        _calls.pending = None
    return results.pop()


@functools.cache
def _snapshot_keys() -> Any:
    return _core.DispatchKeySet(_core.DispatchKey.PythonTLSSnapshot).add(_core.DispatchKey.CPU)


def _run_pending() -> None:
    if _calls.pending is not None:
        _calls.pending()


def self_test() -> None:
    """With the hooks installed: use each name that only a hooked call would use."""
    _only_our_mode_is_on()
    is_autocast_on(for_caller=False)
    _ = _core._dispatch_get_registrations_for_dispatch_key
    _ = _core._are_functorch_transforms_active, _core._get_dispatch_stack_at, _core._ExcludeDispatchKeyGuard
    _with_snapshot(callers_excluded_keys)


class _Hooks:
    """Kernels that stay until a lifetime ends."""

    def __init__(self, lifetime: Lifetime) -> None:
        self._lifetime = lifetime
        self._hooked: set[str] = set()
        self._libraries: dict[str, torch.library.Library] = {}

    def add(self, names: set[str]) -> None:
        for name in filter(is_composite, names - self._hooked):
            self._hooked.add(name)
            namespace = name.partition("::")[0]
            if namespace not in self._libraries:
                self._libraries[namespace] = torch.library.Library(namespace, "IMPL")
                self._lifetime.on_close(self._libraries[namespace]._destroy)
            hook = _atens_hook(name) if namespace == "aten" else _make_hook(name)
            self._libraries[namespace].impl(name, hook, "PythonTLSSnapshot", with_keyset=True)


def _install(lifetime: Lifetime) -> None:
    ours = torch.library.Library("precision_hooks", "FRAGMENT")
    lifetime.on_close(ours._destroy)
    ours.define("run_pending() -> ()")
    ours.impl("run_pending", _run_pending, "CPU")
    _Hooks(lifetime).add(_ALWAYS_HOOKED)


def _install_for_autocast(lifetime: Lifetime) -> None:
    def register(proceed: Callable[..., Any], library: Any, *args: Any, **kwargs: Any) -> Any:
        """A library may be imported in the middle of a forward pass."""
        result = proceed(library, *args, **kwargs)
        if str(kwargs.get("dispatch_key", "".join(args[2:3]))).startswith(("Autocast", "CompositeImplicit")):
            hooks.add(_with_autocast_kernels() - _ALWAYS_HOOKED)
        return result

    hooks = _Hooks(lifetime)
    hooks.add(_with_autocast_kernels() - _ALWAYS_HOOKED)
    lifetime.intercept(torch.library.Library, "impl", register)


_atens_hook = functools.cache(_make_hook)
COMPOSITE_HOOKS: Shared[object] = Shared(_install)  # its listeners are the modes that take ops whole
AUTOCAST_HOOKS: Shared[object] = Shared(_install_for_autocast)  # a mode adds these once it has met autocast
