"""The classes that models pickled by version 0.1 name. They hold only data, and become `Boundary` casts as they load.

That version cast in two hooks on each module. A pickle builds a module's hooks before the module, and the module
before those that it refers back to. So an `Edge` waits until `nn.Module.__setstate__` has been called for all of them.
"""

import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from ..compat.patching import Lifetime
from ..compat.walk import PARAMETERS, registry, remove_forward_hooks
from .boundary import Boundary, DtypeSource, attach
from .own_tensors import TensorRef

_waiting: "weakref.WeakSet[Edge]" = weakref.WeakSet()  # the unpickler holds them, and lets go if a load fails
_while_loading = Lifetime()


class Slot:
    """Where a tensor is registered."""

    module: nn.Module
    key: str


class Edge:
    """The casts of one module. `siblings` are that module's own 16-bit tensors."""

    inside: Slot | torch.dtype
    outside: Slot | torch.dtype | None
    siblings: list[Slot]
    owner: nn.Module | None = None

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        if not _waiting:
            _while_loading.close()
            _while_loading.intercept(nn.Module, "__setstate__", _after_module_is_built)
        _waiting.add(self)

    @property
    def enter(self) -> "Edge":
        """The pickle asks for its two hooks by these names. The edge itself marks their places."""
        return self

    leave = enter


def _after_module_is_built(proceed: Callable[..., None], module: nn.Module, state: dict[str, Any]) -> None:
    def claim(hook: object) -> bool:
        if isinstance(hook, Edge):
            hook.owner = module
        return isinstance(hook, Edge)

    proceed(module, state)
    remove_forward_hooks(module, claim)
    for edge in list(_waiting):
        if edge.owner is not None and all(PARAMETERS in vars(slot.module) for slot in _slots(edge)):
            _waiting.discard(edge)
            attach(edge.owner, _boundary_of(edge))
    if not _waiting:
        _while_loading.close()


def _slots(edge: Edge) -> list[Slot]:
    return [each for each in (edge.inside, edge.outside, *edge.siblings) if isinstance(each, Slot)]


def _boundary_of(edge: Edge) -> Boundary:
    narrow = [_reference(slot) for slot in edge.siblings]
    outside = None if edge.outside is None else _source(edge.outside)
    return Boundary(_source(edge.inside), outside, promotes=bool(narrow), narrow=narrow, stand_ins=bool(narrow))


def _source(like: Slot | torch.dtype) -> DtypeSource:
    return like if isinstance(like, torch.dtype) else _reference(like)


def _reference(slot: Slot) -> TensorRef:
    is_buffer = slot.key in registry(slot.module, True)
    return TensorRef(slot.module, slot.key, is_buffer, getattr(slot.module, slot.key).dtype)
