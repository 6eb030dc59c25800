"""Casts at the borders between float32 and 16-bit modules, so that a model with both still runs.

A module that owns a kept tensor computes in float32: its inputs are cast up, and its outputs back down. A 16-bit
module inside it gets the opposite casts. The hooks are plain objects, which pickle and deep-copy with the model.
"""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn

from ..compat.distributed import FLAT_PARAMETER, shards
from ..compat.tensors import map_tensors
from ..compat.walk import Entry, is_quantized, places, registered, registry, remove_forward_hooks, unwrap
from ..policy.precision import HALF


@dataclass(eq=False)
class Slot:
    """Where a tensor is registered. Reading dtypes through slots keeps the casts right after a later `model.to`."""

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


def add_boundary_casts(model: nn.Module, kept: list[Entry], *, engine_dtype: torch.dtype | None = None) -> None:
    """With `engine_dtype`, every parameter computes in that dtype, however it is stored."""
    root = unwrap(model)
    for place in places(root):
        remove_forward_hooks(place.module, lambda hook: isinstance(getattr(hook, "__self__", None), Edge))
    plan = _Plan(model, kept, engine_dtype)
    plan.visit(root, outside=plan.narrow(root), in_float32=False)


class _Plan:
    def __init__(self, model: nn.Module, kept: list[Entry], engine_dtype: torch.dtype | None) -> None:
        self._root, self._engine_dtype = unwrap(model), engine_dtype
        self._kept = {(id(module), key) for entry in kept for module, key in entry.slots}
        self._sharded: dict[int, list[str]] = {}
        for shard in shards([place.module for place in places(model)]):
            self._sharded.setdefault(id(shard.module), []).append(shard.key)
        self._narrow: dict[int, Like | None] = {}
        self._seen: set[int] = set()

    def narrow(self, module: nn.Module) -> Like | None:
        """The dtype of a 16-bit parameter in or below the module."""
        if id(module) not in self._narrow:
            self._narrow[id(module)] = None
            found = (*self._own_narrow(module), *filter(None, map(self.narrow, module.children())))
            self._narrow[id(module)] = (self._engine_dtype or found[0]) if found else None
        return self._narrow[id(module)]

    def visit(self, module: nn.Module, outside: Like | None, *, in_float32: bool) -> None:
        """`outside` is what the caller computes in."""
        if id(module) in self._seen:
            return
        self._seen.add(id(module))
        narrow, own_kept = self.narrow(module), self._first_kept(_parts(module))
        inside = outside if in_float32 else narrow or outside
        if type(module).forward is not nn.Module.forward and (own_kept or module is not self._root):
            if wide := own_kept or (None if narrow else self._first_kept(module.modules())):
                if own_kept or not in_float32:  # inside float32 too, since only `forward` has the outer edge
                    siblings = self._own_narrow(module) + _narrow_statistics(module)
                    _attach(module, Edge(wide, None if in_float32 else outside, siblings))
                inside, in_float32 = wide, True
            elif narrow and in_float32:
                _attach(module, Edge(narrow, outside, []))
                inside, in_float32 = narrow, False
        for key, child in module.named_children():
            if not _is_part(module, key, child):
                self.visit(child, inside, in_float32=in_float32)

    def _first_kept(self, modules: Iterable[nn.Module]) -> Slot | None:
        """A tensor without dimensions does not count, since it takes the dtype of whatever it meets."""
        for module in modules:
            for key, tensor, _ in registered(module):
                if (id(module), key) in self._kept and (nn.parameter.is_lazy(tensor) or tensor.dim()):
                    return Slot(module, key)
        return None

    def _own_narrow(self, module: nn.Module) -> list[Slot]:
        found = []
        for part in _parts(module):
            keys = [
                key
                for key, tensor, is_buffer in registered(part)
                if not is_buffer and key != FLAT_PARAMETER and not is_quantized(tensor)
                if tensor.dtype in HALF or (self._engine_dtype and tensor.is_floating_point())
            ]
            found += [Slot(part, key) for key in dict.fromkeys((*keys, *self._sharded.get(id(part), ())))]
        return found


def _narrow_statistics(module: nn.Module) -> list[Slot]:
    """A norm's kernel wants them in the dtype of its weights."""
    tensors = registered(module) if getattr(module, "track_running_stats", False) else ()
    return [Slot(module, key) for key, tensor, is_buffer in tensors if is_buffer and tensor.dtype in HALF]


def _is_part(parent: nn.Module, key: str, child: nn.Module) -> bool:
    """Whether the parent uses the child's tensors itself, without calling it."""
    holds_only = isinstance(child, nn.ParameterList | nn.ParameterDict) or key == "parametrizations"
    return holds_only or isinstance(parent, nn.MultiheadAttention)


def _parts(module: nn.Module) -> list[nn.Module]:
    children = (child for key, child in module.named_children() if _is_part(module, key, child))
    return [module, *(part for child in children for part in child.modules())]


def _attach(module: nn.Module, edge: Edge) -> None:
    module.register_forward_pre_hook(edge.enter, with_kwargs=True)
    module.register_forward_hook(edge.leave, prepend=True, always_call=bool(edge.siblings))


def _dtype(like: Like) -> torch.dtype:
    return like if isinstance(like, torch.dtype) else like.get().dtype


def _cast(tree: Any, dtype: torch.dtype) -> Any:
    """Tensors without dimensions stay, so that a loss keeps its precision."""

    def cast(leaf: Any) -> Any:
        fits = isinstance(leaf, torch.Tensor) and leaf.dim() > 0 and leaf.dtype in (*HALF, torch.float32)
        return leaf.to(dtype) if fits else leaf

    return map_tensors(cast, tree)
