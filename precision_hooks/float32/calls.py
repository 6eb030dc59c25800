"""Above autograd: torch functions, custom Functions and kernels get stand-ins for tensors from before the run.

Ops alone would be too late. Autograd refuses a float32 gradient for a 16-bit tensor, and attention compares its
arguments' dtypes before any op runs.
"""

import threading
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.overrides import TorchFunctionMode

from ..compat import reruns
from ..compat.patching import Lifetime
from .copies import Float32Copies, is_narrow, widened
from .ops import Float32Ops
from .trees import map_leaves

# These still describe the user's own tensor: code may assert a buffer's dtype, and a pointer must suit its dtype.
_DESCRIPTIONS = frozenset(
    {"dtype", "itemsize", "nbytes", "element_size", "data_ptr", "untyped_storage", "storage", "__hash__", "shape"}
)
_FROM_PYTHON_NUMBERS = (torch.tensor, torch.as_tensor, torch.asarray, Tensor.new_tensor)  # they round before any op
_CASTS = (Tensor.float, Tensor.to, Tensor.type_as, Tensor.type)
_TAKE_FLOAT32 = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


class Float32Calls(TorchFunctionMode):
    def __init__(self, ops: Float32Ops, copies: Float32Copies) -> None:
        super().__init__()
        self._ops, self._sandbox, self._copies = ops, ops.sandbox, copies
        self._thread = threading.get_ident()

    def start(self, during: Lifetime) -> None:
        reruns.around_module_calls(during, self._call_module)
        reruns.around_custom_functions(during, self._apply)
        reruns.around_triton_launches(during, self._launch)
        reruns.around_backward(during, self._run_backward)
        during.enter_context(self)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, getattr(func, "__name__", "")
        if name == "__get__":  # of a property
            name = getattr(func.__self__, "__name__", name)
        if name in _DESCRIPTIONS:
            return func(*args, **kwargs)
        if func is Tensor.view and isinstance(args[-1], torch.dtype):  # its bits are meant
            return func(*args, **kwargs)
        args, kwargs = self._replace_all(args, kwargs)
        if func in _FROM_PYTHON_NUMBERS and kwargs.get("dtype") is not None:
            kwargs["dtype"] = widened(kwargs["dtype"])
        if func is nn.functional.scaled_dot_product_attention and args and not args[0].is_cpu:
            with sdpa_kernel(_TAKE_FLOAT32):  # the code may allow only kernels that refuse it
                return func(*args, **kwargs)
        result = func(*args, **kwargs)
        if func in _CASTS and result is args[0] and self._would_have_copied(func, args, kwargs):
            return result.clone()
        return result

    def _would_have_copied(self, func: Any, args: Any, kwargs: dict[str, Any]) -> bool:
        """Code that was written for 16 bits may write to `x.float()`, and go on to use `x`."""
        to_float32 = func is Tensor.float or any(each is torch.float32 for each in (*args[1:], kwargs.get("dtype")))
        has_narrow_values = bool(self._copies) or self._ops.casts > 0
        return to_float32 and has_narrow_values and not (args[0].is_leaf and args[0].requires_grad)

    def _replace_all(self, args: Any, kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
        with reruns.without_function_modes():
            return map_leaves(self._replace, args), map_leaves(self._replace, kwargs)

    def _replace(self, value: Any) -> Any:
        if not isinstance(value, Tensor):
            return value
        if is_narrow(value.dtype) and not self._sandbox.is_registered(value):
            self._ops.note_narrow_value()
        if id(value) in self._sandbox.stand_ins:
            return self._sandbox.stand_in(value)
        if value.grad_fn is not None:
            return self._sandbox.stand_in(value) if self._sandbox.has_older_graph(value) else value
        if is_narrow(value.dtype) and not reruns.is_wrapper(value) and not nn.parameter.is_lazy(value):
            return self._sandbox.stand_in(value)
        return value

    def _call_module(self, proceed: Callable[..., Any], module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        if reruns.is_mode_on(self._ops):
            self._sandbox.adopt(module)
        elif module in self._sandbox and threading.get_ident() != self._thread:
            self._ops.rounded[f"it calls {type(module).__name__} on another thread, whose ops cannot be seen"] = None
        return proceed(module, *args, **kwargs)

    def _apply(self, proceed: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if reruns.is_mode_on(self._ops):
            args, kwargs = self._replace_all(args, kwargs)
        return proceed(*args, **kwargs)

    def _launch(self, name: str, launch: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if reruns.is_mode_on(self._ops):
            self._ops.kernels[name] = None
        return self._apply(launch, *args, **kwargs)

    def _run_backward(self, proceed: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """A function mode steps aside for all of `backward()`, but a checkpoint runs its forward pass in there."""
        if not reruns.is_mode_on(self._ops) or reruns.is_mode_on(self):
            return proceed(*args, **kwargs)
        with self:
            return proceed(*args, **kwargs)
