"""A way to stand around the calls of one module. A forward hook would be pickled with it, and traced by dynamo."""

import sys
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from .compiler import has_compiled, never_compile
from .patching import Lifetime, Shared

_SLOT = "_compiled_call_impl"  # `Module.__call__` calls what is here; `Module.compile` fills it


class Tap:
    def __init__(self, around: Callable[..., Any], inner: Any) -> None:
        self.around: Callable[..., Any] | None = around
        self.inner = inner

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        caller = sys._getframe(1).f_locals  # a replica shares the slot, so only the call knows its module
        if self.around is None:
            return (self.inner or caller["self"]._call_impl)(*args, **kwargs)
        return self.around(caller["self"], self.inner or caller["self"]._call_impl, args, kwargs)

    def __bool__(self) -> bool:
        return bool(self.inner)

    def __reduce__(self) -> Any:
        return type(None), ()


def tap(lifetime: Lifetime, module: nn.Module, around: Callable[..., Any]) -> None:
    """Route its calls through `around(module, proceed, args, kwargs)`. Calls that dynamo inlines are not seen.

    It replaces an earlier tap. `around` may run inside a compiled call, so it must keep its own work from dynamo.
    """
    never_compile(Tap.__call__, around)
    lifetime.listen(_HIDDEN, lifetime)
    inner, state = vars(module).get(_SLOT), vars(module)
    is_read = "forward" in state or module._forward_hooks or module._forward_pre_hooks  # by dynamo, if it inlines it
    if is_read and inner is None and "_orig_mod" not in module._modules and has_compiled():
        return
    new = Tap(around, inner.inner if isinstance(inner, Tap) else inner)
    lifetime.on_close(_remove, weakref.ref(module), new)
    vars(module)[_SLOT] = new


def _remove(owner: "weakref.ref[nn.Module]", old: Tap) -> None:
    old.around = None
    if (module := owner()) is not None and vars(module).get(_SLOT) is old:
        vars(module).pop(_SLOT) if old.inner is None else vars(module).update({_SLOT: old.inner})


def _hide_from_compilers(lifetime: Lifetime) -> None:
    """TorchScript would try to compile the slot. Dynamo reads it for some modules, and those lose their tap."""
    from torch._dynamo.variables.nn_module import UnspecializedNNModuleVariable

    def read(proceed: Callable[..., Any], variable: Any, translator: Any, name: str) -> Any:
        if name == _SLOT and isinstance(found := vars(variable.value).get(_SLOT), Tap):
            _remove(weakref.ref(variable.value), found)
        return proceed(variable, translator, name)

    method = "var_getattr" if torch.__version__ < "2.14" else "tp_getattro_impl"
    lifetime.intercept(UnspecializedNNModuleVariable, method, read)
    names = torch.jit._recursive.ignored_attributes
    lifetime.on_close(setattr, torch.jit._recursive, "ignored_attributes", names)
    torch.jit._recursive.ignored_attributes = [*names, _SLOT]


_HIDDEN: Shared[object] = Shared(_hide_from_compilers)
