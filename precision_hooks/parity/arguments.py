"""Each run's own copy of the arguments."""

import copy
import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from ..compat import reruns
from ..compat.walk import unwrap
from ..float32.copies import is_narrow, widened
from .outputs import named_values


def by_name(function: Callable[..., Any], args: Sequence[Any]) -> dict[str, Any]:
    """Positional arguments, under the names that the user will read."""
    names = parameter_names(unwrap(function).forward if isinstance(function, nn.Module) else function, len(args))
    return {f"argument {name}": value for name, value in zip(names, args, strict=False)}


def parameter_names(function: Callable[..., Any], count: int) -> list[str]:
    """Of at least so many positional parameters. Those that have no name get their number."""
    try:
        parameters = list(inspect.signature(function).parameters.values())
    except (TypeError, ValueError):  # it is built in, or TorchScript
        parameters = []
    names = [each.name for each in parameters if each.kind in (each.POSITIONAL_ONLY, each.POSITIONAL_OR_KEYWORD)]
    return [*names, *map(str, range(len(names), count))]


class Arguments:
    """A deep copy, in which tensors keep their strides and still share what they shared. Modules are not copied."""

    def __init__(self, args: Mapping[str, Any], kwargs: Mapping[str, Any], *, in_float32: bool) -> None:
        """`args` are from `by_name`."""
        self.leaves: dict[str, torch.Tensor] = {}  # the copies that take a gradient, by name
        self.shared: list[str] = []  # the arguments that could not be copied
        self.storages: set[int | None] = set()  # of the copies
        self._in_float32 = in_float32
        self._wholes: dict[tuple[int | None, torch.dtype], torch.Tensor] = {}
        named = {**args, **{f"argument {name}": value for name, value in kwargs.items()}}
        self._memo: dict[int, Any] = {}
        for name, argument in named.items():
            for path, value in named_values(argument, name):
                if isinstance(value, torch.Tensor):
                    self._copy_tensor(value, path)
                elif isinstance(value, nn.Module) or callable(value):
                    self._memo[id(value)] = value
        copies = {name: self._copy(name, value) for name, value in named.items()}
        self.kwargs = {name: copies.pop(f"argument {name}") for name in kwargs}
        self.args = tuple(copies.values())

    def _copy(self, name: str, value: Any) -> Any:
        try:
            with _CopyingTensors(self._copy_tensor):
                return copy.deepcopy(value, self._memo)
        except (TypeError, RuntimeError, copy.Error):  # such as a lock, a file or a process group
            self.shared.append(name)
            return value

    def _copy_tensor(self, tensor: torch.Tensor, name: str | None = None) -> torch.Tensor:
        with reruns.without_function_modes():
            return self._copy_tensor_once(tensor, name)

    def _copy_tensor_once(self, tensor: torch.Tensor, name: str | None) -> torch.Tensor:
        if id(tensor) not in self._memo:
            duplicate = self._copy_values(tensor.detach())
            if isinstance(tensor, nn.Parameter):
                duplicate = nn.Parameter(duplicate, requires_grad=False)
            if tensor.requires_grad and name is not None:
                self.leaves[name] = duplicate.requires_grad_()
                duplicate = duplicate if tensor.is_leaf else duplicate.clone()  # only a leaf may not be written to
            self._memo[id(tensor)] = duplicate
            self.storages.add(reruns.storage_key(duplicate))
        return self._memo[id(tensor)]  # type: ignore[no-any-return]

    def _copy_values(self, tensor: torch.Tensor) -> torch.Tensor:
        dtype = widened(tensor.dtype) if self._in_float32 and is_narrow(tensor.dtype) else tensor.dtype
        storage = reruns.storage_key(tensor)
        is_ordinary = storage is not None and not (tensor.is_nested or tensor.is_conj() or tensor.is_quantized)
        # A batch may be a slice of a whole data set.
        if not is_ordinary or (tensor.is_contiguous() and tensor.untyped_storage().nbytes() > 16 * tensor.nbytes):
            return tensor.to(dtype, copy=True)
        if (storage, tensor.dtype) not in self._wholes:
            whole = torch.empty(0, dtype=tensor.dtype, device=tensor.device).set_(tensor.untyped_storage())
            self._wholes[storage, tensor.dtype] = whole.to(dtype, copy=True)
        return (
            self._wholes[storage, tensor.dtype].as_strided(tensor.shape, tensor.stride(), tensor.storage_offset()).data
        )


class _CopyingTensors(TorchFunctionMode):
    """For the tensors inside other objects, such as a cache's. `deepcopy` refuses those that have a graph."""

    def __init__(self, copy_tensor: Callable[[torch.Tensor], torch.Tensor]) -> None:
        super().__init__()
        self._copy_tensor = copy_tensor

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return self._copy_tensor(args[0]) if func is torch.Tensor.__deepcopy__ else func(*args, **(kwargs or {}))
