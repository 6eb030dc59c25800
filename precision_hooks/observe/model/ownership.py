"""Which backward passes and optimizers belong to the guarded models. A process may train others beside them."""

import threading
import weakref
from typing import Any

from torch import nn

from ...compat.distributed import gradient_holders
from ...compat.graph import TooDeep, function_of, nearest_leaves, nodes
from .inventory import Inventory, parameters_of


class Ownership:
    def __init__(self, inventory: Inventory) -> None:
        self._backward_thread: int | None = None  # of our latest backward pass
        self.caller: int | None = None  # the thread that has called a model of ours to train it since then
        self._inventory = inventory
        self._ours: set[int] = set()  # the ids of our parameters; empty until they are needed
        self._others: set[int] = set()  # and of those that other backward passes have reached
        self._verdicts: weakref.WeakKeyDictionary[Any, bool] = weakref.WeakKeyDictionary()
        self.unmanaged: weakref.WeakSet[Any] = weakref.WeakSet()  # ours, though the framework never got them

    @property
    def saw_backward(self) -> bool:
        return self._backward_thread is not None

    @property
    def parameters(self) -> set[int]:
        if not self._ours:
            modules = self._inventory.all_modules()
            own = (p for module in modules for p in module.parameters(recurse=False))
            self._ours = set(map(id, (*own, *gradient_holders(modules))))
        return self._ours

    def clear_cache(self) -> None:
        self._ours = set()

    def owns_backward(self, outputs: Any) -> bool:
        """A graph may hide parameters, in a reentrant checkpoint or deep down. If it shows nobody's, it is ours."""
        caller, self.caller = self.caller, None
        if caller is not None and caller == self._backward_thread == threading.get_ident() and not self._others:
            return True  # as at nearly every step: ours was just called, and nothing else trains here
        ours, leaves, is_opaque = self.parameters, set(), False
        if not ours.isdisjoint(map(id, nearest_leaves(outputs))):
            return self._note_backward()
        try:
            for node in nodes(outputs):
                if (leaf := getattr(node, "variable", None)) is None:
                    is_opaque = is_opaque or "Checkpoint" in getattr(function_of(node), "__name__", "")
                elif id(leaf) in ours:
                    return self._note_backward()
                elif isinstance(leaf, nn.Parameter):
                    leaves.add(id(leaf))
        except TooDeep:
            is_opaque = True
        if not leaves <= self._others:  # a cast, a lazy module or FSDP may have made them since we last looked
            self._inventory.clear_cache()
            self.clear_cache()
            if not leaves.isdisjoint(self.parameters):
                return self._note_backward()
        self._others.update(leaves)
        return is_opaque and not leaves and self._note_backward()

    def owns_optimizer(self, optimizer: Any) -> bool:
        """Ours holds our parameters; or nobody's, as with float32 masters, and steps after our backward pass."""
        if (verdict := self._verdicts.get(optimizer)) is not None:
            return verdict
        known, stepped = self._inventory.optimizers, set(map(id, parameters_of(optimizer)))
        if stepped.isdisjoint(self.parameters):
            if self._backward_thread != threading.get_ident():
                return False
            if not stepped.isdisjoint(self._others) or (optimizer not in known and self._has_managed_optimizer()):
                return self._verdicts.setdefault(optimizer, False)
        if optimizer not in known:
            if not self._has_managed_optimizer():
                self.unmanaged.add(optimizer)
            self._inventory.add_optimizer(optimizer)
        return self._verdicts.setdefault(optimizer, True)

    def adopt(self, optimizer: Any) -> None:
        """The user has said that this one is ours, and steps it by hand."""
        self._verdicts[optimizer] = True
        self.unmanaged.add(optimizer)

    def knows(self, optimizer: Any) -> bool:
        """Whether it is known to be ours. This is quick enough for every step."""
        verdict = self._verdicts.get(optimizer)
        return optimizer in self._inventory.optimizers if verdict is None else verdict

    def _note_backward(self) -> bool:
        self._backward_thread = threading.get_ident()
        return True

    def _has_managed_optimizer(self) -> bool:
        if len(self.unmanaged) == len(self._inventory.optimizers):
            return False
        managed = (known for known in self._inventory.optimizers if known not in self.unmanaged)
        return any(self._others.isdisjoint(map(id, parameters_of(known))) for known in managed)
