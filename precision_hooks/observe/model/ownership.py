"""Which backward passes and optimizers belong to the guarded models. A process may train others beside them."""

import weakref
from typing import Any

from torch import nn

from ...compat.distributed import gradient_holders
from ...compat.graph import function_of, nodes
from .inventory import Inventory, parameters_of


class Ownership:
    def __init__(self, inventory: Inventory) -> None:
        self.saw_backward = False
        self._inventory = inventory
        self._ours: set[int] = set()  # the ids of our parameters; empty until they are needed
        self._others: set[int] = set()  # and of those that other backward passes have reached
        self._verdicts: weakref.WeakKeyDictionary[Any, bool] = weakref.WeakKeyDictionary()
        self.unmanaged: weakref.WeakSet[Any] = weakref.WeakSet()  # ours, though the framework never got them

    @property
    def parameters(self) -> set[int]:
        if not self._ours:
            modules = [place.module for paths in self._inventory.paths.values() for place in paths]
            own = (p for module in modules for p in module.parameters(recurse=False))
            self._ours = set(map(id, (*own, *gradient_holders(modules))))
        return self._ours

    def clear_cache(self) -> None:
        self._ours = set()

    def owns_backward(self, outputs: Any) -> bool:
        """A reentrant checkpoint hides its parameters from the graph, so one that shows nobody's counts as ours."""
        ours = self.parameters
        for node in nodes(outputs):
            if not node.next_functions and id(getattr(node, "variable", None)) in ours:
                self.saw_backward = True
                return True
        graph = list(nodes(outputs))
        leaves = {id(node.variable) for node in graph if isinstance(getattr(node, "variable", None), nn.Parameter)}
        is_opaque = any("Checkpoint" in getattr(function_of(node), "__name__", "") for node in graph)
        if not leaves <= self._others:  # a cast, a lazy module or FSDP may have made them since we last looked
            self._inventory.clear_cache()
            self.clear_cache()
            if not leaves.isdisjoint(self.parameters):
                self.saw_backward = True
                return True
        self._others.update(leaves)
        self.saw_backward = self.saw_backward or (is_opaque and not leaves)
        return is_opaque and not leaves

    def owns_optimizer(self, optimizer: Any) -> bool:
        """It holds our parameters; or it holds nobody's, as with float32 masters, and steps after our backward pass."""
        if (verdict := self._verdicts.get(optimizer)) is not None:
            return verdict
        known, held = self._inventory.optimizers, set(map(id, parameters_of(optimizer)))
        if held.isdisjoint(self.parameters):
            if not self.saw_backward:
                return False
            if not held.isdisjoint(self._others) or (optimizer not in known and self._has_managed_optimizer()):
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

    def is_foreign(self, optimizer: Any) -> bool:
        """By what is known already, which is quick enough for every step."""
        return not self._verdicts.get(optimizer, optimizer in self._inventory.optimizers)

    def _has_managed_optimizer(self) -> bool:
        if len(self.unmanaged) == len(self._inventory.optimizers):
            return False
        managed = (known for known in self._inventory.optimizers if known not in self.unmanaged)
        return any(self._others.isdisjoint(map(id, parameters_of(known))) for known in managed)
