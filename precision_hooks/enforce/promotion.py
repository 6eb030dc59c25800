"""Let float32 and 16-bit tensors meet in the ops that refuse a mix.

Casting at the op leaves every parameter and buffer where it is, so whatever a module writes to them stays written.
"""

import functools
import re
from typing import Any

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from ..compat.tensors import makes_new_tensors
from ..policy.formats import is_16_bit
from ..policy.ops import canonical
from .arguments import CASTABLE

_AUTOCAST_OPS = re.compile(r"linear|r?matmul|(add|b|addb|badd)?mm|conv(_transpose)?\dd|scaled_dot_product_attention")
_STATISTICS_OPS = re.compile(r"(batch|instance)_norm")
_STRICT_OPS = re.compile(
    r"_?(layer|group|rms|weight)_norm|bilinear|einsum|tensordot|(add)?mv|v?dot|inner|cross|cdist|prelu"
    r"|multi_head_attention_forward|(lstm|gru|rnn_tanh|rnn_relu)(_cell)?|grid_sample|embedding_bag|lerp"
    r"|index_(put|add|copy|reduce)|(masked_)?scatter(_add|_reduce)?|linalg_(multi_dot|vecdot|cross)"
)


class Promotion(TorchFunctionMode):
    """An op that would refuse its arguments' dtypes runs in float32, and its result is cast to `dtype`.

    The 16-bit `parameters` are cast up for any other op that computes with them, too. With `lowers`, such an op
    runs in `dtype` instead.
    """

    def __init__(self, dtype: torch.dtype, parameters: list[torch.Tensor], *, lowers: bool = False) -> None:
        super().__init__()
        self._dtype, self._parameters, self._lowers = dtype, parameters, lowers

    def __torch_function__(self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        kind = _kind(getattr(func, "__name__", ""))
        if kind == "other" or (kind == "computes" and not self._parameters):
            return func(*args, **kwargs)
        tensors = _floats([*args, *kwargs.values()])
        if kind == "writes":
            fits = args[0].dtype in CASTABLE
            return _call(func, args, kwargs, tensors, args[0].dtype)[0] if fits else func(*args, **kwargs)
        narrow = [tensor for tensor in tensors if is_16_bit(tensor.dtype)]
        if not narrow or kwargs.get("inplace") or kwargs.get("max_norm") is not None:  # the last two write
            return func(*args, **kwargs)
        own = [tensor for tensor in narrow if any(tensor is parameter for parameter in self._parameters)]
        if kind == "computes":
            return func(*args, **kwargs) if "out" in kwargs else _call(func, args, kwargs, own, torch.float32)[0]
        is_mixed = len(narrow) < len(tensors)
        if not (is_mixed or own) or (kind == "autocast" and _has_autocast(narrow[0])):
            return func(*args, **kwargs)
        if self._lowers and kind != "statistics":
            return _call(func, args, kwargs, tensors, self._dtype)[0]
        others = {key: value for key, value in kwargs.items() if key != "out"}
        result, copies = _call(func, args, others, narrow, torch.float32)
        for original, cast in copies if kind == "statistics" else ():
            if original.dim() == 1 and not original.requires_grad and not isinstance(original, nn.Parameter):
                original.data.copy_(cast)
        if kwargs.get("out") is not None:
            return kwargs["out"].copy_(result)
        return _swap(result, [(tensor, tensor.to(self._dtype)) for tensor in _floats([result])])


def _call(
    func: Any, args: tuple[Any, ...], kwargs: dict[str, Any], tensors: list[torch.Tensor], dtype: torch.dtype
) -> tuple[Any, list[tuple[torch.Tensor, torch.Tensor]]]:
    """Call with these of the arguments cast. Returns the result, and each of them with its copy."""
    copies = [(tensor, tensor.to(dtype)) for tensor in tensors if tensor.dtype != dtype]
    if not copies:
        return func(*args, **kwargs), copies
    return func(*_swap(args, copies), **{key: _swap(value, copies) for key, value in kwargs.items()}), copies


def _swap(value: Any, copies: list[tuple[torch.Tensor, torch.Tensor]]) -> Any:
    if type(value) in (list, tuple):
        return type(value)([_swap(item, copies) for item in value])
    for original, cast in copies if isinstance(value, torch.Tensor) else ():
        if value is original:
            return cast
    return value


def _floats(values: list[Any]) -> list[torch.Tensor]:
    groups = [value if type(value) in (list, tuple) else (value,) for value in values]
    return [item for group in groups for item in group if isinstance(item, torch.Tensor) and item.dtype in CASTABLE]


def _has_autocast(tensor: torch.Tensor) -> bool:
    return not tensor.is_meta and torch.is_autocast_enabled(tensor.device.type)


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _kind(function_name: str) -> str:
    return _classify(function_name)


@functools.cache
def _classify(function_name: str) -> str:
    """All but `computes` and `other` refuse a mix of dtypes.

    Autocast settles that for its own ops, `statistics` update running ones, and `writes` work in place.
    """
    name = canonical(function_name)
    for kind, ops in (("autocast", _AUTOCAST_OPS), ("statistics", _STATISTICS_OPS), ("strict", _STRICT_OPS)):
        if ops.fullmatch(name.removesuffix("_")):
            return "writes" if name.endswith("_") else kind
    if function_name == "__setitem__":
        return "writes"
    if function_name in ("__get__", "__set__"):  # an attribute, such as `.data`
        return "other"
    is_functional = hasattr(nn.functional, name) and not name.startswith("_") and not name.endswith("_")
    return "computes" if is_functional or makes_new_tensors(name) else "other"
