"""The private side of tensors, of their graph and of the loss scaler."""

import dataclasses
import weakref
from collections.abc import Callable, Iterator, Mapping
from typing import Any, TypeVar

import torch
from torch import nn
from torch.utils import _pytree as pytree

from .distributed import once_arrived

_PLAIN = (torch.Tensor, nn.Parameter)
_Result = TypeVar("_Result")
_weak_tensors: "weakref.WeakSet[WeakTensor]" = weakref.WeakSet()


def untracked(function: Callable[..., _Result], *args: Any) -> _Result:
    """Call it out of sight of autograd, and of the user's function modes and tensor subclasses.

    No `with` block can do that: a Ctrl-C at the start of its `__exit__` would leave grad mode off.
    """
    was_enabled = torch.is_grad_enabled()
    try:
        with without_function_modes():
            torch._C._set_grad_enabled(False)
            result = function(*args)
            torch._C._set_grad_enabled(was_enabled)
            return result
    finally:
        torch._C._set_grad_enabled(was_enabled)


class WeakTensor:
    """A weak reference that lets `torch.utils.swap_tensors` work, as `Module.to` needs for a DTensor."""

    def __init__(self, tensor: torch.Tensor) -> None:
        self._ref: Callable[[], torch.Tensor | None] = weakref.ref(tensor)
        _weak_tensors.add(self)

    def __call__(self) -> torch.Tensor | None:
        return self._ref()

    @staticmethod
    def around_swap(swap: Callable[..., None], *tensors: torch.Tensor) -> None:
        held = [(each, tensor) for each in _weak_tensors for tensor in tensors if each() is tensor]
        for each, _ in held:
            each._ref = lambda: None
        swap(*tensors)
        for each, tensor in held:
            each._ref = weakref.ref(tensor)


def without_function_modes() -> Any:
    return torch._C.DisableTorchFunction()


def local(tensor: object) -> Any:
    """This rank's part of a DTensor, and anything else as it is."""
    return getattr(tensor, "_local_tensor", tensor)


def plain(tensor: Any) -> torch.Tensor | None:
    """This rank's values as an ordinary dense tensor, or None where there are none to read."""
    if type(tensor) not in _PLAIN:
        tensor = local(tensor)
        if not isinstance(tensor, torch.Tensor) or nn.parameter.is_lazy(tensor):
            return None
        if type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:
            return None
    # Sparse tensors and those inside `torch.vmap` have no storage, and forward-mode AD makes zeros without any.
    if not torch._C._has_storage(tensor) or tensor.is_meta or tensor.is_nested or tensor._is_zerotensor():
        return None
    return tensor if tensor.numel() else None


def version(tensor: torch.Tensor | None) -> int:
    """How often the tensor has been written in place."""
    return 0 if tensor is None else tensor._version


def storage_id(tensor: torch.Tensor) -> int:
    return torch._C._storage_address(tensor)  # type: ignore[attr-defined,no-any-return]


def base_of(tensor: torch.Tensor) -> torch.Tensor:
    """The tensor that this is a view of, or itself."""
    return tensor if tensor._base is None else tensor._base


def sparse_parts(tensor: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Indices and values, without coalescing."""
    return tensor._indices(), tensor._values()


def saved_factors(multiplication: Any) -> list[Any]:
    factors = (getattr(multiplication, name, None) for name in ("_saved_other", "_saved_self"))
    return [factor for factor in factors if factor is not None]


def loss_scale(scaler: Any) -> torch.Tensor:
    """The scale where it lives. The public `get_scale` waits for the device."""
    scale = scaler._scale if scaler._scale is not None else torch.tensor(scaler.get_scale(), dtype=torch.float32)
    return scale.reshape(())


def map_tensors(function: Callable[[Any], Any], tree: Any) -> Any:
    return pytree.tree_map(function, tree)


def map_in_lists(function: Callable[[Any], Any], value: Any) -> Any:
    """For an op's arguments. A closure that called itself would keep their tensors alive until a garbage collection."""
    if type(value) in (list, tuple):
        return type(value)([map_in_lists(function, item) for item in value])
    return function(value)


def norms(tensors: list[torch.Tensor]) -> Any:
    """Of tensors with one device and dtype, in one fused call. float16 could not hold its own."""
    return torch._foreach_norm(tensors, 2, dtype=torch.float32 if tensors[0].dtype == torch.float16 else None)


def is_parameter(tensor: torch.Tensor) -> bool:
    """Or a view of one."""
    return isinstance(tensor, nn.Parameter) or isinstance(tensor._base, nn.Parameter)


def named_tensors(tree: object, path: str = "") -> Iterator[tuple[str, torch.Tensor]]:
    """The readable tensors in a batch or a result, each under the expression that reaches it."""
    for keys, leaf in pytree.tree_flatten_with_path(tree, _is_leaf)[0]:
        name = path + pytree.keystr(keys)
        if (tensor := plain(once_arrived(leaf))) is not None:
            yield name, tensor
        elif name.count("[") + name.count(".") > 8:  # a cycle
            continue
        elif isinstance(leaf, Mapping):
            yield from named_tensors(dict(leaf.items()), name)
        elif dataclasses.is_dataclass(leaf) and not isinstance(leaf, type):
            for field in dataclasses.fields(leaf):
                yield from named_tensors(getattr(leaf, field.name, None), f"{name}.{field.name}")


def _is_leaf(value: object) -> bool:
    """Other classes may have registered with pytree, but without names for their parts."""
    return type(value) is not dict and not isinstance(value, list | tuple)


def is_written(tensor: torch.Tensor) -> bool:
    """Whether the tensor, or a view of it, has been written in place since it was made."""
    return not tensor.is_inference() and tensor._version > 0


def makes_new_tensors(name: str) -> bool:
    """Whether ATen has an op of this name that returns tensors, and neither views nor writes to its first argument."""
    packet = getattr(torch.ops.aten, name, None)
    schemas = [getattr(packet, overload)._schema for overload in getattr(packet, "overloads", tuple)()]
    on_tensors = [schema for schema in schemas if schema.arguments and "Tensor" in str(schema.arguments[0].type)]
    return any(str(result.type) == "Tensor" for schema in on_tensors for result in schema.returns) and all(
        schema.arguments[0].alias_info is None for schema in on_tensors
    )


def last_block(tensor: torch.Tensor, most: int) -> torch.Tensor:
    """A view of the tensor's end, with as many dimensions and about `most` values at most."""
    tensor = tensor.detach() if type(tensor) in _PLAIN else tensor.detach().as_subclass(torch.Tensor)
    for dim in range(tensor.dim()):
        rows = 1 if not tensor.stride(dim) else max(1, most * tensor.size(dim) // tensor.numel())
        if rows < tensor.size(dim):
            tensor = tensor.narrow(dim, tensor.size(dim) - rows, rows)
    return tensor


def same_rows(tensor: torch.Tensor, block: torch.Tensor) -> torch.Tensor:
    """The view of the tensor's end that has the shape of another's `last_block`."""
    return tensor.detach()[
        tuple(slice(whole - part, None) for whole, part in zip(tensor.shape, block.shape, strict=True))
    ]
