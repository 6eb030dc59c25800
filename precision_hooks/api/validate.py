"""`validate_param_dtypes`, for tests."""

import os
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from itertools import pairwise
from pathlib import Path
from typing import Any

import torch
from torch import nn

from ..compat.distributed import fsdp_classes, has_fsdp
from ..compat.walk import BUFFERS, CHILDREN, PARAMETERS, is_quantized, is_wrapping, places, registered, strip_wrappers
from ..errors import PrecisionValueError
from ..facts import Run, Settings, TensorInfo
from ..observe.model.tensors import read_named, read_tensors
from ..options import Options
from ..policy.devices import Device
from ..policy.precision import dtype_name, parse_dtype
from ..report import Report
from ..rules.weights import unexpected
from ..util.checkpoints import read_checkpoint
from ..util.patterns import Patterns

_Path = list[tuple[str, nn.Module]]  # from the root down, each module with its key
_MAX_DEPTH = 100  # of the fast path, which recurses


def validate_param_dtypes(
    model: nn.Module | Iterable[tuple[str, torch.Tensor]] | Mapping[str, torch.Tensor] | str | os.PathLike[str],
    dtype: torch.dtype | str,
    *,
    exclude: Any = (),
    buffers: bool = False,
    trainable_only: bool = False,
) -> None:
    """Raise a ValueError that names every floating-point parameter which is not stored in `dtype`.

    `model` is a module, wrapped or not, an iterable of (name, tensor), a mapping, or the path of a checkpoint.
    `exclude` takes substrings, globs, regexes and module classes. Integer, complex and quantized tensors are skipped.
    """
    __tracebackhide__ = True
    expected, patterns = parse_dtype(dtype), Patterns(exclude)
    if isinstance(model, nn.Module):
        excused = partial(_is_excused, dtype=expected, exclude=patterns, buffers=buffers, trainable_only=trainable_only)
        if _plainly_passes(model, expected, excused, buffers):
            return
        tensors = [live.fact for live in read_tensors(None, list(places(model)))]
    elif isinstance(model, str | os.PathLike):
        if trainable_only:
            raise PrecisionValueError("a checkpoint does not say which tensors are trainable; use exclude instead")
        tensors = list(read_named(_pairs(read_checkpoint(Path(os.path.expanduser(model))))))
    else:
        tensors = list(read_named(_pairs(model)))
    if not any(buffers or not tensor.is_buffer for tensor in tensors):
        hint = "" if isinstance(model, nn.Module | Mapping) else " (a generator can be used only once)"
        raise PrecisionValueError(f"there are no tensors to check{hint}")
    run = Run(
        Options(exclude=patterns), Settings(Device("cpu")), all_names=lambda: (n for t in tensors for n in t.names)
    )

    def is_checked(tensor: TensorInfo) -> bool:
        return buffers if tensor.is_buffer else tensor.requires_grad or not trainable_only

    if wrong := [t for t in tensors if t.dtype != expected and t.is_float and is_checked(t) and not run.excludes(t)]:
        finding = unexpected(wrong, expected, run, is_file=isinstance(model, str | os.PathLike))
        raise PrecisionValueError(str(finding), Report(precision=dtype_name(expected), findings=[finding]))


def _pairs(given: Any) -> list[tuple[str, torch.Tensor]]:
    if isinstance(given, Mapping):  # a state dict may hold extra state that is no tensor
        items: Any = [(name, value) for name, value in given.items() if isinstance(value, torch.Tensor)]
    else:
        items = list(given) if isinstance(given, Iterable) and not isinstance(given, torch.Tensor) else [given]
    for item in items:
        if not isinstance(item, tuple | list) or len(item) != 2 or not isinstance(item[1], torch.Tensor):
            raise PrecisionValueError(
                f"expected a module, a mapping, a checkpoint's path, or pairs of name and tensor "
                f"as from named_parameters(), but got {type(item).__name__}"
            )
    return [(strip_wrappers(str(name)), tensor) for name, tensor in items]


def _plainly_passes(root: nn.Module, dtype: torch.dtype, is_excused: Callable[[_Path], bool], buffers: bool) -> bool:
    """The fast path. False means "look closely", never "fail".

    Its time goes into cache misses, so it touches each module once, in the order in which they were made, and
    builds a name only for a suspect.
    """
    if fsdp_classes() and torch.distributed.is_initialized() and has_fsdp(place.module for place in places(root)):
        return False
    has_tensors, seen = False, set()

    def all_pass(children: Mapping[str, nn.Module | None], path: _Path) -> bool:
        nonlocal has_tensors
        for key, module in children.items():
            if module is None:
                continue
            attributes = module.__dict__  # nn.Module's `__getattr__` makes a dot slower than this
            is_suspect = buffers and attributes[BUFFERS]
            if parameters := attributes[PARAMETERS]:
                for tensor in parameters.values():
                    if tensor is not None:
                        has_tensors = True
                        if tensor.dtype is not dtype:
                            is_suspect = True
            if is_suspect and not is_excused([*path, (key, module)]):
                return False
            if (below := attributes[CHILDREN]) and (identity := id(module)) not in seen:
                seen.add(identity)
                if len(path) > _MAX_DEPTH or not all_pass(below, [*path, (key, module)]):
                    return False
        return True

    return all_pass({"": root}, []) and has_tensors


def _is_excused(path: _Path, *, dtype: torch.dtype, exclude: Patterns, buffers: bool, trainable_only: bool) -> bool:
    """Whether each odd tensor of the path's last module is skipped, or excluded under this one of its names."""
    wrong = [
        key
        for key, tensor, is_buffer in registered(path[-1][1])
        if tensor.dtype is not dtype and tensor.dtype.is_floating_point and not is_quantized(tensor)
        if (buffers if is_buffer else tensor.requires_grad or not trainable_only)
    ]
    if not wrong:
        return True
    prefix = "".join([f"{key}." for (_, parent), (key, _) in pairwise(path) if not is_wrapping(parent, key)])
    return all(exclude.match([prefix + key], (type(module) for _, module in path)) for key in wrong)
