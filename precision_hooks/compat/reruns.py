"""The private names of torch's that are needed to run a user's code again, and to leave no trace of it."""

import functools
import sys
from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

import torch
from torch import nn
from torch.utils import _python_dispatch

from .dispatch import DispatchMode
from .frames import frames
from .patching import Lifetime

_core: Any = torch._C


class RerunMode(DispatchMode):
    """A base for the dispatch modes of a second run."""

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]


def around_backward(during: Lifetime, around: Callable[..., Any]) -> None:
    """Route `backward` and `grad` through `around`, at a point where function modes have already stepped aside."""
    during.intercept(torch.autograd, "_engine_run_backward", around)


def around_module_calls(during: Lifetime, around: Callable[..., Any]) -> None:
    during.intercept(nn.Module, "__call__", around)


def around_calls_of(during: Lifetime, module: nn.Module, around: Callable[..., Any]) -> None:
    """Like `around_module_calls`, for one module. Dynamo never meets it, unless compiled code calls that module."""
    state, slot = vars(module), "_compiled_call_impl"
    inner = getattr(state.get(slot), "inner", state.get(slot)) or module._call_impl  # past the tap of a guard
    if slot in state:
        during.on_close(state.__setitem__, slot, state[slot])
    else:
        during.on_close(state.pop, slot, None)
    state[slot] = functools.partial(around, lambda _, /, *args, **kwargs: inner(*args, **kwargs), module)


def before_compiled_calls(during: Lifetime, then: Callable[[], object]) -> None:
    """Also where a stance makes them run eagerly."""
    from torch._dynamo import eval_frame

    def enter(proceed: Callable[..., Any], callback: Any) -> Any:
        if callback:  # it is None for `torch.compiler.disable`
            then()
        return proceed(callback)

    during.intercept(eval_frame, "_callback_from_stance", enter)


def is_in_compiled_call() -> bool:
    """Also where a stance makes it run eagerly."""
    codes = (frame.f_code for frame in frames())
    return any("callback" in code.co_freevars and code.co_filename.endswith("eval_frame.py") for code in codes)


def is_in_transform() -> bool:
    """Such as `vmap` or `torch.func.grad`."""
    return bool(_core._are_functorch_transforms_active())


def outside_transforms() -> Any:
    """A block in which leaves can be made, even inside a transform."""
    from torch._functorch.pyfunctorch import temporarily_clear_interpreter_stack

    return temporarily_clear_interpreter_stack() if is_in_transform() else nullcontext()


def write_count(tensor: torch.Tensor) -> int | None:
    """None under inference mode, which does not count."""
    return None if tensor.is_inference() else tensor._version


def around_custom_functions(during: Lifetime, around: Callable[..., Any]) -> None:
    """Route each `Function.apply` through `around(proceed, *args, **kwargs)`. No mode is told of those calls."""
    original = vars(torch.autograd.Function)["apply"]

    def apply(cls: type, /, *args: Any, **kwargs: Any) -> Any:
        return around(original.__get__(None, cls), *args, **kwargs)

    during.on_close(setattr, torch.autograd.Function, "apply", original)
    torch.autograd.Function.apply = classmethod(apply)  # type: ignore[method-assign,assignment]


def around_triton_launches(during: Lifetime, around: Callable[..., Any]) -> None:
    """Route each `kernel[grid](...)` through `around(name, launch, *args, **kwargs)`."""

    def with_grid(proceed: Callable[..., Any], kernel: Any, grid: Any) -> Any:
        launch = proceed(kernel, grid)
        while not hasattr(kernel, "__name__") and hasattr(kernel, "fn"):  # an autotuner, or the interpreter
            kernel = kernel.fn
        return lambda *args, **kwargs: around(getattr(kernel, "__name__", "a kernel"), launch, *args, **kwargs)

    if jit := sys.modules.get("triton.runtime.jit"):
        during.intercept(jit.KernelInterface, "__getitem__", with_grid)


def is_mode_on(mode: object) -> bool:
    """Whether a dispatch or function mode is on this thread's stack."""
    if isinstance(mode, torch.overrides.TorchFunctionMode):
        return mode in torch.overrides._get_current_function_mode_stack()
    return any(_core._get_dispatch_stack_at(at) is mode for at in range(_core._len_torch_dispatch_stack()))


def call_kernel(func: Any, device: torch.device, args: Any, kwargs: dict[str, Any]) -> Any:
    """Call an op's kernel for a device directly, so that a mode which is on sees the ops inside it, and not the op."""
    key = getattr(_core.DispatchKey, _core._dispatch_key_for_device(device.type))
    return func.redispatch(_core.DispatchKeySet(key), *args, **kwargs)


def written_arguments(func: Any) -> tuple[tuple[int, str], ...]:
    """The position and name of each argument that an op writes to. Batch norm's schemas keep quiet about theirs."""
    if not hasattr(func, "_schema"):
        return ()
    is_batch_norm = "batch_norm" in func._schema.name and "backward" not in func._schema.name
    return tuple(
        (at, each.name)
        for at, each in enumerate(func._schema.arguments)
        if (each.alias_info is not None and each.alias_info.is_write)
        or (is_batch_norm and each.name.startswith("running_"))
    )


def arguments_by_name(func: Any, args: Any, kwargs: dict[str, Any]) -> dict[str, Any]:
    return {each.name: value for each, value in zip(func._schema.arguments, args, strict=False)} | kwargs


def storage_key(tensor: torch.Tensor) -> int | None:
    """Equal for all tensors over one storage, while it lives. None for a tensor that has no storage of its own."""
    if is_wrapper(tensor) or not _core._has_storage(tensor):
        return None
    return int(_core._storage_address(tensor))


def is_wrapper(tensor: torch.Tensor) -> bool:
    """Whether it is of a subclass that turns each op into ops on other tensors."""
    return type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__


def gradient_hooks(tensor: torch.Tensor) -> list[Callable[..., Any]]:
    """Those from `register_hook`, which can change a gradient."""
    return list((tensor._backward_hooks or {}).values())


def next_node_number() -> int:
    """Autograd numbers the nodes that each thread makes."""
    return int(_core._autograd._get_sequence_nr())


def node_number(node: Any) -> int:
    return int(node._sequence_nr())


def without_function_modes() -> Any:
    """A block whose calls no function mode sees."""
    return _core.DisableTorchFunction()


def without_dispatch_modes() -> Any:
    """A block whose ops no dispatch mode sees. Tensor subclasses work as ever."""
    return _python_dispatch._disable_current_modes()
