"""The casts of version 0.1. Nothing makes them any more, but models that it pickled name and run these classes."""

from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn

from ..compat.tensors import map_tensors
from ..compat.walk import registry
from ..policy.precision import HALF


@dataclass(eq=False)
class Slot:
    """Where a tensor is registered."""

    module: nn.Module
    key: str

    def get(self) -> torch.Tensor:
        return getattr(self.module, self.key)  # type: ignore[no-any-return]


Like = Slot | torch.dtype


@dataclass(eq=False)
class Edge:
    """`siblings` are the module's own 16-bit weights. For the length of a call, float32 copies stand in for them."""

    inside: Like
    outside: Like | None
    siblings: list[Slot]
    _covered: list[tuple[Slot, Any]] = field(default_factory=list)

    def enter(self, module: nn.Module, args: Any, kwargs: Any) -> Any:
        dtype = _dtype(self.inside)
        for slot in self.siblings:
            self._covered.append((slot, slot.module.__dict__.get(slot.key)))  # FSDP1 keeps its views there
            slot.module.__dict__[slot.key] = slot.get().to(dtype)
        return _cast((args, kwargs), dtype)

    def leave(self, module: nn.Module, args: Any, result: Any) -> Any:
        while self._covered:
            slot, view = self._covered.pop()
            if slot.key in (buffers := registry(slot.module, True)):  # running statistics, which the call has updated
                buffers[slot.key].data.copy_(slot.get())
            if view is None:
                del slot.module.__dict__[slot.key]
            else:
                slot.module.__dict__[slot.key] = view
        return result if self.outside is None else _cast(result, _dtype(self.outside))


def _dtype(like: Like) -> torch.dtype:
    return like if isinstance(like, torch.dtype) else like.get().dtype


def _cast(tree: Any, dtype: torch.dtype) -> Any:
    """Tensors without dimensions stay, so that a loss keeps its precision."""

    def cast(leaf: Any) -> Any:
        fits = isinstance(leaf, torch.Tensor) and leaf.dim() > 0 and leaf.dtype in (*HALF, torch.float32)
        return leaf.to(dtype) if fits else leaf

    return map_tensors(cast, tree)
