"""The casts around one module's `forward`. They are plain objects, which pickle and deep-copy with the model.

`forward` is wrapped, and not hooked, so that a call's state lives in its own frame and ends in a `with` block. That
holds through exceptions, recursion, threads and graph breaks.
"""

import functools
import inspect
from contextlib import nullcontext
from dataclasses import dataclass, field
from types import FunctionType, MethodType
from typing import Any

import torch
from torch import nn

from ..compat.walk import add_shared_pre_hook, remove_forward_hooks, weight_hooks
from ..facts.kept import BOUNDARY
from .arguments import CastArguments
from .own_tensors import OwnTensors, TensorRef
from .promotion import Promotion

_INNER = "_precision_hooks_forward"  # the key of the wrapped `forward` in a module's `__dict__`
_MODULE = "_precision_hooks_module"  # a keyword argument
_DYNAMO_LOSES_OWNERS = torch.__version__ < "2.13"  # it cannot read from the object that a method is bound to
_DEVICE_TYPES = tuple(filter(torch.amp.is_autocast_available, ("cpu", "cuda", "xpu", "mps", "hpu", "xla")))

DtypeSource = TensorRef | torch.dtype


@dataclass(eq=False)
class Boundary:
    """A module computes in the dtype of `inside`, and its results go back to that of `outside`, if there is one."""

    inside: DtypeSource
    outside: DtypeSource | None = None
    casts_arguments: bool = True
    promotes: bool = False  # whether its code meets tensors of the other width
    narrow: list[TensorRef] = field(default_factory=list)  # a float32 module's own 16-bit tensors
    stand_ins: bool = False  # for those
    without_autocast: bool = False  # one of `fp32_modules`
    is_plain_linear: bool = False  # an fp8 layer among those, which computes as the `nn.Linear` that it was
    # For 16-bit code that a float32 module's results reach, where no autocast casts them:
    lowers_input: bool = False
    lowers_ops: bool = False
    lowers_result: bool = False

    def promotion(self) -> Promotion:
        if self.lowers_ops:
            return Promotion(_dtype(self.inside), [], lowers=True)
        parameters = [ref.get() for ref in self.narrow if not ref.is_buffer]
        return Promotion(_dtype(self.inside), [tensor for tensor in parameters if tensor is not None])


@dataclass(eq=False)
class Wrapper:
    """What a wrapped `forward` is bound to.

    Dynamo shares compiled code between equal layers only if `forward` is a bound method. Pickle stores such a method
    as its owner's attribute, so the owner cannot be the module, whose class has the plain `forward`.
    """

    module: nn.Module

    @property
    def forward(self) -> MethodType:
        function: Any = FunctionType(_forward.__code__, globals(), "forward")
        function.__signature__ = inspect.signature(type(self.module).forward)  # transformers reads it
        return MethodType(function, self)

    def __reduce__(self) -> tuple[Any, ...]:
        return Wrapper, (self.module,)


def wrap_forward(module: nn.Module) -> None:
    """Until a boundary is attached, the wrapper passes calls through."""
    state = vars(module)
    if _INNER not in state:
        state[_INNER] = state.get("forward")
        state["forward"] = Wrapper(module).forward
        add_shared_pre_hook(module, functools.partial(_pass_module, module))


def attach(module: nn.Module, boundary: Boundary) -> None:
    wrap_forward(module)
    vars(module)[BOUNDARY] = boundary
    for hook in weight_hooks(module):
        hook.compute_weight = functools.partial(_compute_weight, hook)


def detach(module: nn.Module) -> None:
    """If something else has wrapped `forward` since, our wrapper stays as a plain pass-through."""
    state = vars(module)
    if state.pop(BOUNDARY, None) is None:
        return
    for hook in weight_hooks(module):
        vars(hook).pop("compute_weight", None)
    if isinstance(getattr(state.get("forward"), "__self__", None), Wrapper):
        remove_forward_hooks(module, lambda hook: getattr(hook, "func", None) is _pass_module)
        state["forward"] = state.pop(_INNER)
        if state["forward"] is None:
            del state["forward"]


def is_fp32_module(module: nn.Module) -> bool:
    boundary = vars(module).get(BOUNDARY)
    return boundary is not None and boundary.without_autocast and _dtype(boundary.inside) == torch.float32


def _forward(owner: Wrapper | nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    """Accelerate binds this function anew, to the module itself."""
    if (module := kwargs.pop(_MODULE, None)) is None:
        module = owner.module if isinstance(owner, Wrapper) else owner
    forward = getattr(module, _INNER, None) or functools.partial(type(module).forward, module)
    boundary = getattr(module, BOUNDARY, None)
    if boundary is None:
        return forward(*args, **kwargs)
    if boundary.is_plain_linear:
        forward = functools.partial(nn.Linear.forward, module)
    if not boundary.casts_arguments:
        if boundary.lowers_input:
            args, kwargs = _lower_first(args, kwargs, _dtype(boundary.inside))
        with boundary.promotion() if boundary.promotes or boundary.lowers_ops else nullcontext():
            result = forward(*args, **kwargs)
        if boundary.lowers_result:
            return CastArguments((), {}, torch.float32, scalars=False).finish(result, _dtype(boundary.inside))
        return result
    # After a graph break this frame, or the rest of it, runs eagerly, and the helpers must not be compiled alone.
    begin = _begin if torch.compiler.is_compiling() else _begin_eagerly
    try:
        call, own, promotion = begin(boundary, args, kwargs)
    finally:  # dynamo cannot resume inside a `try`. After a break, casts and writes would be in different graphs
        result = None
    devices = [kind for kind in _DEVICE_TYPES if boundary.without_autocast and torch.is_autocast_enabled(kind)]
    try:
        with _autocast_off(devices[:1]), _autocast_off(devices[1:]), promotion:  # the CPU and an accelerator
            result = forward(*call.args, **call.kwargs)
    finally:
        end = _end if torch.compiler.is_compiling() else _end_eagerly
        result = end(boundary, call, own, result, under_autocast=bool(devices))
    return result


def _lower_first(args: Any, kwargs: Any, dtype: torch.dtype) -> Any:
    """The others may be float32 on purpose, as a router's weights are."""
    values = [*args, *kwargs.values()]
    if values and isinstance(values[0], torch.Tensor) and values[0].dtype == torch.float32:
        values[0] = values[0].to(dtype)
    return values[: len(args)], dict(zip(kwargs, values[len(args) :], strict=True))


def _begin(boundary: Boundary, args: Any, kwargs: Any) -> tuple[CastArguments, OwnTensors, Any]:
    call = CastArguments(args, kwargs, _dtype(boundary.inside), scalars=boundary.without_autocast)
    own = OwnTensors(boundary.narrow, stand_ins=boundary.stand_ins)
    return call, own, boundary.promotion() if boundary.promotes or call.has_other_objects else nullcontext()


def _end(boundary: Boundary, call: CastArguments, own: OwnTensors, result: Any, *, under_autocast: bool) -> Any:
    own.finish()
    if under_autocast:  # which casts the result where it needs to
        return call.finish(result, None)
    if boundary.outside is None:  # its parent is float32, but others may call it too
        return call.finish(result, call.came_in() if boundary.without_autocast else None)
    return call.finish(result, _dtype(boundary.outside))


_begin_eagerly, _end_eagerly = torch.compiler.disable(_begin), torch.compiler.disable(_end)


def _autocast_off(devices: list[str]) -> Any:
    return torch.autocast(devices[0], enabled=False) if devices else nullcontext()


def _pass_module(owner: nn.Module, module: nn.Module, args: Any, kwargs: Any) -> Any:
    """Tell `forward` which module was called, where its wrapper cannot.

    `nn.DataParallel` copies a module's `__dict__`, so a replica's wrapper is the original's. Having a hook also keeps
    `nn.TransformerEncoderLayer` off its fused path, which does not call its children.
    """
    is_traced = _DYNAMO_LOSES_OWNERS and torch.compiler.is_compiling()
    if (is_traced and isinstance(module.forward, MethodType)) or module is not owner:  # Lightning may swap it out
        return args, {**kwargs, _MODULE: module}
    return None


def _compute_weight(hook: Any, module: nn.Module, *args: Any, **kwargs: Any) -> Any:
    with getattr(module, BOUNDARY).promotion():
        return type(hook).compute_weight(hook, module, *args, **kwargs)


def _dtype(source: DtypeSource) -> torch.dtype:
    return source if isinstance(source, torch.dtype) else source.dtype()
