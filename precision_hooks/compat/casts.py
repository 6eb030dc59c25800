"""The private names behind the casts at a module's boundary."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import nn
from torch.nn.utils.spectral_norm import SpectralNorm
from torch.nn.utils.weight_norm import WeightNorm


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


def weight_hooks(module: nn.Module) -> Iterator[Any]:
    """The hooks of the old `weight_norm` and `spectral_norm`, whose `compute_weight` runs before `forward`."""
    return (hook for hook in module._forward_pre_hooks.values() if isinstance(hook, WeightNorm | SpectralNorm))
