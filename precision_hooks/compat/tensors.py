"""The private side of tensors, of their graph and of the loss scaler."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn


@contextmanager
def untracked() -> Iterator[None]:
    """Out of sight of autograd, and of the user's function modes and tensor subclasses."""
    with without_function_modes(), torch.no_grad():
        yield


def without_function_modes() -> Any:
    return torch._C.DisableTorchFunction()


def local(tensor: object) -> Any:
    """This rank's part of a DTensor, and anything else as it is."""
    return getattr(tensor, "_local_tensor", tensor)


def plain(tensor: object) -> torch.Tensor | None:
    """This rank's values as an ordinary dense tensor, or None where there are none to read."""
    tensor = local(tensor)
    if not isinstance(tensor, torch.Tensor):
        return None
    if type(tensor) not in (torch.Tensor, nn.Parameter) and (
        nn.parameter.is_lazy(tensor) or type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__
    ):
        return None
    if tensor.layout != torch.strided or tensor.is_meta or tensor.is_nested or not tensor.numel():
        return None
    return None if tensor._is_zerotensor() else tensor  # forward-mode AD makes these, without storage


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
    return [f for name in ("_saved_other", "_saved_self") if (f := getattr(multiplication, name, None)) is not None]


def loss_scale(scaler: Any) -> torch.Tensor:
    """The scale where it lives. The public `get_scale` waits for the device."""
    scale = scaler._scale if scaler._scale is not None else torch.tensor(scaler.get_scale(), dtype=torch.float32)
    return scale.reshape(())


def map_tensors(function: Callable[[Any], Any], tree: Any) -> Any:
    return torch.utils._pytree.tree_map(function, tree)


def norms(tensors: list[torch.Tensor]) -> Any:
    """Of tensors with one device and dtype, in one fused call. float16 could not hold its own."""
    return torch._foreach_norm(tensors, 2, dtype=torch.float32 if tensors[0].dtype == torch.float16 else None)


def is_weight(tensor: torch.Tensor) -> bool:
    """Whether it is a parameter, or a view or a cast of one."""
    return tensor.requires_grad or isinstance(tensor, nn.Parameter) or isinstance(tensor._base, nn.Parameter)
