"""A module tree under the names that its author gave it, whatever has wrapped it since."""

import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.nn.utils.spectral_norm import SpectralNorm
from torch.nn.utils.weight_norm import WeightNorm

PARAMETERS, BUFFERS, CHILDREN = "_parameters", "_buffers", "_modules"  # keys in a module's `__dict__`
_WRAPPED = frozenset(
    {"_orig_mod", "_checkpoint_wrapped_module", "_fsdp_wrapped_module", "_forward_module", "_original_module"}
)
_WRAPPERS_OF_MODULE = ("DistributedDataParallel", "DataParallel", "DeepSpeedEngine")
_PACKED_DTYPES = (torch.int8, torch.uint8, torch.int32)
_SHARED_HOOK = -1  # torch counts its own from 0
_MAX_PATHS = 128  # to one module: nested sharing has exponentially many


class Place(NamedTuple):
    """One path to a module. `prefix` is its name and a dot, or nothing for the root."""

    prefix: str
    module: nn.Module
    classes: frozenset[type]


@dataclass(slots=True)
class Entry:
    """One tensor, with each name and each attribute that it is registered under."""

    tensor: torch.Tensor
    is_buffer: bool
    names: list[str]
    classes: frozenset[type]
    slots: list[tuple[nn.Module, str]]


def derives_from(cls: type, *names: str) -> bool:
    """Like `issubclass`, for classes of libraries that we must not import."""
    return any(base.__name__ in names for base in cls.__mro__)


def is_wrapping(module: nn.Module, key: str) -> bool:
    """Whether this child is a wrapper's content. A user's own child may be called `module` too."""
    return key in _WRAPPED or (key == "module" and derives_from(type(module), *_WRAPPERS_OF_MODULE))


def is_replica(module: nn.Module) -> bool:
    """Whether `nn.DataParallel` made this copy, for one call."""
    return "_is_replica" in vars(module)


def strip_wrappers(name: str) -> str:
    """For a name without its module. A leading `module.` stays, since it may be the user's own."""
    return ".".join(part for part in name.split(".") if part not in _WRAPPED)


def wrappers(module: nn.Module) -> Iterator[nn.Module]:
    """The module, then what it wraps, and so on down to the user's own."""
    yield module
    while inner := [child for key, child in module._modules.items() if child is not None and is_wrapping(module, key)]:
        module = inner[0]
        yield module


def is_in_ddp(module: nn.Module) -> bool:
    return any(isinstance(wrapper, nn.parallel.DistributedDataParallel) for wrapper in wrappers(module))


def unwrap(module: nn.Module) -> nn.Module:
    return list(wrappers(module))[-1]


def places(root: nn.Module) -> Iterator[Place]:
    """Every path to every module, in the order of `named_modules`. Cycles are cut, and depth is no limit."""
    visits: dict[int, int] = {}
    path: dict[int, None] = {}
    unions: dict[tuple[frozenset[type], type], frozenset[type]] = {}
    stack = [(0, Place("", root, frozenset({type(root)})))]
    while stack:
        depth, place = stack.pop()
        prefix, module, classes = place
        while len(path) > depth:
            path.popitem()
        if id(module) in path or visits.get(id(module), 0) >= _MAX_PATHS:
            continue
        visits[id(module)] = visits.get(id(module), 0) + 1
        path[id(module)] = None
        yield place
        for key, child in reversed(list(module._modules.items())):
            if child is not None:
                name = prefix if is_wrapping(module, key) else f"{prefix}{key}."
                if (above := unions.get((classes, type(child)))) is None:
                    above = unions[classes, type(child)] = classes | {type(child)}
                stack.append((depth + 1, Place(name, child, above)))


def registered(module: nn.Module) -> Iterator[tuple[str, Any, bool]]:
    """A module's own tensors: key, tensor, and whether it is a buffer."""
    for is_buffer in (False, True):
        for key, tensor in registry(module, is_buffer).items():
            if tensor is not None:
                yield key, tensor, is_buffer


def registry(module: nn.Module, is_buffer: bool) -> dict[str, Any]:
    """The live table of a module's own buffers or parameters."""
    return module._buffers if is_buffer else module._parameters


def add_shared_pre_hook(module: nn.Module, hook: Callable[..., Any]) -> None:
    """With keyword arguments, and under one key on every module: dynamo would compile equal layers apart by it."""
    module._forward_pre_hooks[_SHARED_HOOK], module._forward_pre_hooks_with_kwargs[_SHARED_HOOK] = hook, True


def remove_forward_hooks(module: nn.Module, is_meant: Callable[[Any], bool]) -> None:
    """For hooks whose handles are gone, as after pickling."""
    for hooks in (module._forward_pre_hooks, module._forward_hooks):
        for key in [key for key, hook in hooks.items() if is_meant(hook)]:
            for table in (hooks, module._forward_pre_hooks_with_kwargs, module._forward_hooks_always_called):
                table.pop(key, None)


def entries(root: nn.Module) -> list[Entry]:
    found: dict[int, Entry] = {}
    for prefix, module, classes in places(root):
        for key, tensor, is_buffer in registered(module):
            if (entry := found.get(id(tensor))) is None:
                found[id(tensor)] = Entry(tensor, is_buffer, [prefix + key], classes, [(module, key)])
            elif prefix + key not in entry.names:
                entry.names.append(prefix + key)
                entry.classes |= classes
                entry.slots.append((module, key))
    return list(found.values())


def quantized_as(tensor: torch.Tensor) -> str:
    """A quantized tensor's format, as its users call it."""
    parts = [getattr(tensor, name) for name in getattr(tensor, "__tensor_flatten__", lambda: [()])()[0]]
    data = max((part for part in parts if isinstance(part, torch.Tensor)), key=torch.numel, default=tensor)
    named = re.match("NF4|Int4", type(tensor).__name__)  # two values in each byte
    return str(getattr(tensor, "quant_type", None) or (named and named[0].lower()) or data.dtype).removeprefix("torch.")


def is_quantized(tensor: torch.Tensor) -> bool:
    """Quantized storage may show a float dtype: bitsandbytes packs into bfloat16, torchao reports the original."""
    cls = type(tensor)
    if cls is nn.Parameter or cls is torch.Tensor:
        return tensor.is_quantized or (tensor.dtype.is_floating_point and tensor.dtype.itemsize == 1)
    if derives_from(cls, "Params4bit", "Int8Params"):
        return True
    if hasattr(tensor, "__tensor_flatten__"):
        parts = [getattr(tensor, name) for name in tensor.__tensor_flatten__()[0]]
        return any(isinstance(p, torch.Tensor) and (not p.is_floating_point() or is_quantized(p)) for p in parts)
    return tensor.dtype.is_floating_point and tensor.dtype.itemsize == 1


def holds_integer_weights(module: nn.Module) -> bool:
    """Whether it is a quantized layer, of any library. A plain 8-bit float is a cast, and does not count."""
    if "_packed_params" in module._modules or "_packed_params" in vars(module):  # torch.ao's
        return True
    return any(
        tensor.dim() > 1 and (tensor.dtype in _PACKED_DTYPES or (is_quantized(tensor) and tensor.dtype.itemsize > 1))
        for _, tensor, _ in registered(module)
    )


def weight_hooks(module: nn.Module) -> Iterator[Any]:
    """The hooks of the old `weight_norm` and `spectral_norm`, whose `compute_weight` runs before `forward`."""
    return (hook for hook in module._forward_pre_hooks.values() if isinstance(hook, WeightNorm | SpectralNorm))


def packed_as(module: nn.Module, key: str) -> str:
    """The format of a weight that its layer packs. FSDP replaces the tensor, and only the layer still knows."""
    state = vars(module)
    is_packed = key == "weight" and ("quant_storage" in state or state.get("quant_state") is not None)
    return str(getattr(state.get("quant_state"), "quant_type", None) or "4-bit") if is_packed else ""
