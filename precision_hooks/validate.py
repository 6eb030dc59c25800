"""`validate_param_dtypes`, for tests."""

from collections.abc import Iterable, Mapping
from itertools import chain, compress, repeat
from operator import attrgetter, is_not, methodcaller
from typing import Any

import torch
from torch import nn

from .errors import PrecisionValueError
from .facts import Run, Settings, Stored
from .observe.tensors import read_named, read_tensors
from .options import Options
from .patterns import Patterns
from .policy.devices import Device
from .policy.precision import dtype_name, parse_dtype
from .report import Report
from .rules.weights import unexpected
from .sharding import fsdp_classes
from .walk import is_quantized, is_wrapping, places, strip_wrappers

_values = methodcaller("values")


def validate_param_dtypes(
    model: nn.Module | Iterable[tuple[str, torch.Tensor]] | Mapping[str, torch.Tensor],
    dtype: torch.dtype | str,
    *,
    exclude: Any = (),
    buffers: bool = False,
    trainable_only: bool = False,
) -> None:
    """Raise a ValueError that names every floating-point parameter which is not stored in `dtype`.

    `model` is a module, wrapped or not, an iterable of (name, tensor), or a mapping. `exclude` takes substrings,
    globs, regexes and module classes. Integer, complex and quantized tensors are skipped.
    """
    __tracebackhide__ = True
    expected, patterns = parse_dtype(dtype), Patterns(exclude)
    if isinstance(model, nn.Module):
        if _plainly_passes(model, expected, patterns, buffers, trainable_only):
            return
        tensors = [held.fact for held in read_tensors(None, list(places(model)))]
    else:
        tensors = list(read_named(_pairs(model)))
    if not any(buffers or not tensor.is_buffer for tensor in tensors):
        hint = "" if isinstance(model, nn.Module | Mapping) else " (a generator can be used only once)"
        raise PrecisionValueError(f"there are no tensors to check{hint}")
    run = Run(Options(exclude=patterns), Settings("test", Device("cpu")))
    run.all_names = lambda: (name for tensor in tensors for name in tensor.names)

    def is_checked(tensor: Stored) -> bool:
        return buffers if tensor.is_buffer else tensor.requires_grad or not trainable_only

    if wrong := [t for t in tensors if t.dtype != expected and t.is_float and is_checked(t) and not run.excludes(t)]:
        finding = unexpected(wrong, expected, run)
        raise PrecisionValueError(str(finding), Report(precision=dtype_name(expected), findings=[finding]))


def _pairs(given: Any) -> list[tuple[str, torch.Tensor]]:
    if isinstance(given, Mapping):  # a state dict may hold extra state that is no tensor
        items: Any = [(name, value) for name, value in given.items() if isinstance(value, torch.Tensor)]
    else:
        items = list(given) if isinstance(given, Iterable) and not isinstance(given, str | torch.Tensor) else [given]
    for item in items:
        if not isinstance(item, tuple | list) or len(item) != 2 or not isinstance(item[1], torch.Tensor):
            raise PrecisionValueError(
                f"expected a module, a mapping, or pairs of name and tensor as from named_parameters(), "
                f"but got {type(item).__name__}"
            )
    return [(strip_wrappers(str(name)), tensor) for name, tensor in items]


def _plainly_passes(
    root: nn.Module, dtype: torch.dtype, exclude: Patterns, buffers: bool, trainable_only: bool
) -> bool:
    """The fast path: no Python runs for a tensor of the right dtype, and only suspects get a name.

    False means "look closely", never "fail".
    """
    modules = _all_modules(root)
    if (fsdp := fsdp_classes()) and any(issubclass(cls, fsdp) for cls in set(map(type, modules))):
        return False
    names = _Names(root, modules)
    is_empty = True
    for kind in ("_parameters", "_buffers") if buffers else ("_parameters",):
        tables = list(map(attrgetter(kind), modules))
        slots = list(chain.from_iterable(map(_values, tables)))
        dtypes = list(map(getattr, slots, repeat("dtype"), repeat(None)))  # a slot may hold None
        is_empty = is_empty and dtypes.count(None) == len(dtypes)
        if dtypes.count(dtype) + dtypes.count(None) == len(dtypes):
            continue
        owners = chain.from_iterable(map(repeat, modules, map(len, tables)))
        keys = chain.from_iterable(map(methodcaller("keys"), tables))
        for tensor, module, key in compress(zip(slots, owners, keys, strict=True), map(is_not, dtypes, repeat(dtype))):
            if tensor is None or not tensor.is_floating_point() or is_quantized(tensor):
                continue
            if trainable_only and kind == "_parameters" and not tensor.requires_grad:
                continue
            if not exclude or not names.excluded(module, key, exclude):
                return False
    return not is_empty


def _all_modules(root: nn.Module) -> list[nn.Module]:
    """Each once, level by level."""
    seen: dict[int, Any] = {id(None): None, id(root): root}
    level: Any = [root]
    while level:
        children = list(chain.from_iterable(map(_values, filter(None, map(attrgetter("_modules"), level)))))
        fresh = dict(zip(map(id, children), children, strict=True))
        for known in fresh.keys() & seen.keys():
            del fresh[known]
        seen.update(fresh)
        level = fresh.values()
    return list(seen.values())[1:]


class _Names:
    """One name for a tensor, worked out from its module upwards, and only when asked."""

    def __init__(self, root: nn.Module, modules: list[nn.Module]) -> None:
        self._root, self._modules = root, modules
        self._parents: dict[int, tuple[nn.Module, str]] = {}

    def excluded(self, module: nn.Module, key: str, exclude: Patterns) -> bool:
        if not self._parents:  # the first parent in level order wins, so no path runs in a circle
            holders = list(compress(self._modules, map(attrgetter("_modules"), self._modules)))
            self._parents = {id(c): (m, k) for m in reversed(holders) for k, c in m._modules.items()}
        parts, classes = [key], [type(module)]
        while module is not self._root:
            module, key = self._parents[id(module)]
            classes.append(type(module))
            if not is_wrapping(module, key):
                parts.append(key)
        return exclude.match([".".join(reversed(parts))], classes)
