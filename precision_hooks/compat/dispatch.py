"""A dispatch mode that changes no result."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import torch
from torch.utils import _python_dispatch

from . import composites
from .capture import is_capturing
from .composites import arrived_whole, autocast_keys, callers_excluded_keys, has_kernel, is_composite
from .patching import Lifetime
from .wrappers import WrapperTensor

_core: Any = torch._C
_Result = TypeVar("_Result")


class DispatchMode(_python_dispatch.TorchDispatchMode):
    """A base for modes that leave compiled code compiled. Subclasses define `__torch_dispatch__`."""

    supports_higher_order_operators = True

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        """Without this, dynamo would give up on every function that it meets under the mode."""
        return True

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # a subclass does that itself with `torch.compiler.disable`, once and on every version


class Schema(NamedTuple):
    name: str  # ATen's; another library's op keeps its namespace
    arguments: tuple[str, ...]
    written: tuple[str, ...]
    is_view: bool


def schema_of(func: Any) -> Schema | None:
    """None for a higher-order op."""
    if not hasattr(func, "_schema"):
        return None
    name, arguments = func._schema.name.removeprefix("aten::"), func._schema.arguments
    written = tuple(each.name for each in arguments if each.alias_info is not None and each.alias_info.is_write)
    is_view = "::" not in name and (func.is_view or name == "_unsafe_view")
    return Schema(name, tuple(each.name for each in arguments), written, is_view)


def wraps_plain_tensors(cls: type) -> bool:
    """Whether it is a tensor subclass that holds no values itself, and turns each op into ops on tensors that do."""
    is_torchs = cls.__module__.startswith(("torch.nested", "torch._subclasses"))
    return issubclass(cls, WrapperTensor) or (hasattr(cls, "__tensor_flatten__") and not is_torchs)


@functools.cache
def may_copy(view_op: Any) -> bool:
    """`to`, `reshape` and the like count as views. They arrive whole under inference mode and inside a subclass."""
    return is_composite(view_op.name())


def is_copy_by_view_op(args: tuple[Any, ...], result: object) -> bool:
    if type(result) is not torch.Tensor:
        return False
    return type(args[0]) in (torch.Tensor, torch.nn.Parameter) and not _core._is_alias_of(result, args[0])


def redispatch(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """From a mode's handler: run the op as it would have run without the mode.

    A handler runs with autocast, lazy conjugation and the like switched off. A kernel that calls further ops counts on
    them, so they go back to how the caller had them.
    """
    if arrived_whole(func):
        return _call_excluding(callers_excluded_keys(), func, args, kwargs)
    spent = _spent_keys(func, torch.is_inference_mode_enabled())
    if spent is None or _python_dispatch.is_in_torch_dispatch_mode():  # another mode switches them off in any case
        return func(*args, **kwargs)
    return _call_excluding(callers_excluded_keys() | spent, func, args, kwargs)


def _call_excluding(keys: Any, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    with _core._ForceDispatchKeyGuard(_core._dispatch_tls_local_include_set(), keys):
        return func(*args, **kwargs)


@functools.cache
def _spent_keys(func: Any, in_inference_mode: bool) -> Any:
    """The dispatch keys that have done their work on an op when a mode sees it. None if it calls no further ops."""
    if not hasattr(func, "_schema") or not _core._dispatch_has_kernel(func.name()):
        return None
    key, name = _core.DispatchKey, func.name()
    is_elementwise = torch.Tag.pointwise in func.tags and has_kernel(name, key.CPU)
    if (func.is_view or is_elementwise) and not is_composite(name):
        return None
    skipped = list(autocast_keys())
    if in_inference_mode:  # no autograd kernel has run, so the op's parts still mark views and count writes
        skipped.append(key.ADInplaceOrView)
    unspent = [each for each in skipped if not has_kernel(name, each)]
    unspent += [key.Conjugate, key.Negative, key.ZeroTensor, key.Python, key.PythonTLSSnapshot]
    above_the_mode = _core._dispatch_keyset_full() - _core._dispatch_keyset_full_after(key.Python)
    return functools.reduce(_core.DispatchKeySet.remove, unspent, above_the_mode)


def callers_autocast(device_type: str) -> tuple[bool, bool]:
    """From inside the listener: whether the op was called under autocast, and whether with its cache."""
    with _core._RestorePythonTLSSnapshot():
        enabled = torch.amp.is_autocast_available(device_type) and torch.is_autocast_enabled(device_type)
    return enabled, enabled and torch.is_autocast_cache_enabled()


def place_mode(mode: Any, *, on: bool) -> bool:
    """Put a dispatch or function mode at the bottom of this thread's stack, or take it out. Returns whether it was on.

    Our modes start and stop in hooks, not in `with` blocks. At the top of the stack, the end of a user's own
    block would pop ours in place of theirs.
    """
    size, push, pop = _stack(isinstance(mode, torch.overrides.TorchFunctionMode))
    before = [pop() for _ in range(size())][::-1]
    stack = [other for other in before if other is not mode]
    was_on = len(stack) < len(before)
    if on:  # the mode of `set_default_device` insists on the very bottom
        default = getattr(torch._GLOBAL_DEVICE_CONTEXT, "device_context", None)
        stack.insert(int(bool(stack) and stack[0] is default), mode)
    for other in stack:
        push(other)
    return was_on


def dispatch_modes() -> list[Any]:
    return [_core._get_dispatch_stack_at(at) for at in range(_core._len_torch_dispatch_stack())]


def suspend_modes(during: Lifetime, keep: object = None) -> None:
    """Take all dispatch and function modes but one off this thread's stacks."""

    def replace(of_functions: bool, modes: list[Any]) -> None:
        size, push, pop = _stack(of_functions)
        for _ in range(size()):
            pop()
        for mode in modes:
            push(mode)

    for of_functions, modes in ((False, dispatch_modes()), (True, torch.overrides._get_current_function_mode_stack())):
        during.on_close(replace, of_functions, modes)
        replace(of_functions, [mode for mode in modes if mode is keep])


def _stack(of_functions: bool) -> tuple[Callable[[], int], Callable[[Any], None], Callable[[], Any]]:
    if of_functions:
        return _core._len_torch_function_stack, _core._push_on_torch_function_stack, _core._pop_torch_function_stack
    pop = functools.partial(_core._pop_torch_dispatch_stack, None)
    return _core._len_torch_dispatch_stack, _core._push_on_torch_dispatch_stack, pop


def hidden_from_modes() -> Any:
    """A block whose ops no dispatch mode sees, ours or the user's."""
    return _core._DisableTorchDispatch()


def without_subclass_overrides() -> Any:
    """A block in which no tensor subclass's `__torch_function__` is called."""
    return _core.DisableTorchFunctionSubclass()


def with_lazy_conjugation(function: Callable[[], _Result]) -> _Result:
    """A mode's handler runs without it, and kernels on complex values count on it."""
    keys = _core._dispatch_tls_local_exclude_set().remove(_core.DispatchKey.Conjugate)
    return _call_excluding(keys.remove(_core.DispatchKey.Negative), function, (), {})  # type: ignore[no-any-return]


def self_test() -> None:
    """With the composite hooks on: use each name that tracing needs, so that a missing one raises now."""
    place_mode(None, on=False)
    _ = _core._is_fwd_grad_enabled, _core._get_dispatch_mode, _core._TorchDispatchModeKey, is_capturing()
    _ = schema_of(torch.ops.aten.mm.default), _python_dispatch.is_in_torch_dispatch_mode()
    _ = _core._is_alias_of, _core._DisableTorchDispatch, _core._InferenceMode, _core._set_grad_enabled
    composites.self_test()
    _call_excluding(_spent_keys(torch.ops.aten.matmul.default, True), lambda: None, (), {})


def with_autograd(function: Callable[[], _Result]) -> _Result:
    """Call it with gradients recorded for us alone, even inside a mode's handler, inference mode or a checkpoint."""
    key = _core.DispatchKey
    recording = (key.AutogradFunctionality, key.AutogradOther, key.ADInplaceOrView)
    excluded = functools.reduce(_core.DispatchKeySet.remove, recording, _core._dispatch_tls_local_exclude_set())
    included = _core._dispatch_tls_local_include_set().add(key.ADInplaceOrView)
    as_they_are = torch.autograd.graph.saved_tensors_hooks(torch.Tensor.detach, lambda tensor: tensor)
    was_enabled = torch.is_grad_enabled()
    try:
        with _core._InferenceMode(False), _core._ForceDispatchKeyGuard(included, excluded), as_they_are:
            return function()
    finally:
        _core._set_grad_enabled(was_enabled)
