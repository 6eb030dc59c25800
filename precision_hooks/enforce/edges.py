"""Casts at the borders between float32 and 16-bit modules, so that a model with both still runs.

A module that owns a kept tensor computes in float32: its inputs are cast up, and its outputs back down. A 16-bit
module inside it gets the opposite casts. The hooks are plain objects, which pickle and deep-copy with the model.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.utils._pytree import tree_map

from ..policy.precision import HALF
from ..walk import Entry, is_quantized, places, registered, unwrap


class Slot(NamedTuple):
    """Where a tensor is registered. Reading dtypes through slots keeps the casts right after a later `model.to`."""

    module: nn.Module
    key: str

    def get(self) -> torch.Tensor:
        tensors: Any = self.module._parameters if self.key in self.module._parameters else self.module._buffers
        return tensors[self.key]  # type: ignore[no-any-return]


@dataclass(eq=False)
class Enter:
    """Casts the inputs, and for the length of the call the module's own 16-bit weights, to the dtype of `like`."""

    like: Slot
    siblings: tuple[Slot, ...] = ()

    def __call__(self, module: nn.Module, args: Any, kwargs: Any) -> Any:
        dtype = self.like.get().dtype
        for slot in self.siblings:
            slot.module.__dict__[slot.key] = slot.get().to(dtype)
        return _cast((args, kwargs), dtype)


@dataclass(eq=False)
class Leave:
    like: Slot | None
    siblings: tuple[Slot, ...] = ()

    def __call__(self, module: nn.Module, args: Any, result: Any) -> Any:
        for slot in self.siblings:
            slot.module.__dict__.pop(slot.key, None)
        return result if self.like is None else _cast(result, self.like.get().dtype)


def add_edges(model: nn.Module, kept: list[Entry], *, inputs_are_16_bit: bool) -> None:
    root = unwrap(model)
    for place in places(root):
        _remove_edges(place.module)
    plan = _Plan(root, kept)
    if plan.narrow(root) or inputs_are_16_bit:
        plan.visit(root, outside=plan.narrow(root), in_float32=False)


class _Plan:
    def __init__(self, root: nn.Module, kept: list[Entry]) -> None:
        self._root = root
        self._kept = {(id(module), key) for entry in kept for module, key in entry.slots}
        self._narrow: dict[int, Slot | None] = {}
        self._seen: set[int] = set()

    def narrow(self, module: nn.Module) -> Slot | None:
        """A 16-bit parameter in or below the module."""
        if id(module) not in self._narrow:
            self._narrow[id(module)] = None
            found = (*_narrow_among(_own(module)), *filter(None, map(self.narrow, module.children())))
            self._narrow[id(module)] = found[0] if found else None
        return self._narrow[id(module)]

    def visit(self, module: nn.Module, outside: Slot | None, *, in_float32: bool) -> None:
        """`outside` has the dtype that the caller computes in."""
        if id(module) in self._seen:
            return
        self._seen.add(id(module))
        own_kept = self._wide(_own(module))
        narrow = self.narrow(module)
        inside, wide = outside, in_float32
        if type(module).forward is not nn.Module.forward and (own_kept or module is not self._root):
            below = () if narrow else (slot for place in places(module) for slot in _own(place.module))
            if like := own_kept or self._wide(below):
                siblings = tuple(_narrow_among(_own(module)))
                if own_kept or not in_float32:  # even inside float32: a method other than `forward` has no edge
                    _attach(module, like, None if in_float32 else outside, siblings)
                inside, wide = like, True
            elif narrow and in_float32:
                _attach(module, narrow, outside, ())
                inside, wide = narrow, False
        for child in _children(module):
            self.visit(child, inside if wide else narrow or inside, in_float32=wide)

    def _wide(self, slots: Any) -> Slot | None:
        """A kept tensor. One without dimensions does not count, since it takes the dtype of whatever it meets."""
        kept = (slot for slot in slots if (id(slot.module), slot.key) in self._kept)
        return next((slot for slot in kept if nn.parameter.is_lazy(slot.get()) or slot.get().dim()), None)


def _is_part(parent: nn.Module, key: str, child: nn.Module) -> bool:
    """Whether the parent uses the child's tensors itself, without calling it."""
    holds_only = isinstance(child, nn.ParameterList | nn.ParameterDict) or key == "parametrizations"
    return holds_only or isinstance(parent, nn.MultiheadAttention)


def _children(module: nn.Module) -> list[nn.Module]:
    return [child for key, child in module.named_children() if not _is_part(module, key, child)]


def _own(module: nn.Module) -> Iterator[Slot]:
    parts = [part for key, child in module.named_children() if _is_part(module, key, child) for part in child.modules()]
    return (Slot(owner, key) for owner in (module, *parts) for key, _, _ in registered(owner))


def _narrow_among(slots: Iterator[Slot]) -> list[Slot]:
    parameters = (slot for slot in slots if slot.key in slot.module._parameters)
    return [slot for slot in parameters if slot.get().dtype in HALF and not is_quantized(slot.get())]


def _attach(module: nn.Module, inside: Slot, outside: Slot | None, siblings: tuple[Slot, ...]) -> None:
    module.register_forward_pre_hook(Enter(inside, siblings), with_kwargs=True)
    if outside or siblings:
        module.register_forward_hook(Leave(outside, siblings), prepend=True, always_call=bool(siblings))


def _remove_edges(module: nn.Module) -> None:
    for hooks in (module._forward_pre_hooks, module._forward_hooks):
        for key in [key for key, hook in hooks.items() if isinstance(hook, Enter | Leave)]:
            for table in (hooks, module._forward_pre_hooks_with_kwargs, module._forward_hooks_always_called):
                table.pop(key, None)


def _cast(tree: Any, dtype: torch.dtype) -> Any:
    """Tensors without dimensions stay, so that a loss keeps its precision."""

    def cast(leaf: Any) -> Any:
        fits = isinstance(leaf, torch.Tensor) and leaf.dim() > 0 and leaf.dtype in (*HALF, torch.float32)
        return leaf.to(dtype) if fits else leaf

    return tree_map(cast, tree)
