"""Optimizers that step tensors which no model has, while the model's own parameters are left out."""

from collections.abc import Sequence
from typing import Any

import torch

from ...compat.deepspeed import is_trained_by_engine, optimized_parameters
from ...compat.tensors import WeakTensor, version
from ...facts import Key, Strays
from ..model.inventory import rate_of
from ..samples import sample
from .base import Probe, ProbeContext

_SAMPLE = 16  # values of each tensor: a write through `.data` bumps no version, but an update moves nearly all of them


class _Followed:
    """A tensor, and whether anything has given it a gradient or written to it since it was first seen."""

    def __init__(self, tensor: torch.Tensor) -> None:
        self.shape, self.has_moved = tuple(tensor.shape), False
        self._tensor, self._version, self._values = WeakTensor(tensor), version(tensor), sample(tensor, _SAMPLE)

    def look(self, *, gradient_counts: bool) -> None:
        tensor = self._tensor()
        if self.has_moved or tensor is None:
            return
        values = sample(tensor, _SAMPLE)
        differs = values is not None and self._values is not None and values.tolist() != self._values.tolist()
        self.has_moved = differs or version(tensor) != self._version or (gradient_counts and tensor.grad is not None)


class StrayProbe(Probe):
    """Finds an optimizer's tensors that are in no model and never move.

    Float32 masters lie outside the model too, and may get their gradients at any moment. But they move.
    """

    facts = (Strays,)

    def __init__(self, context: ProbeContext) -> None:
        super().__init__(context)
        self._outside: dict[int, _Followed] = {}
        self._orphans: dict[int, str] = {}  # those of them that want a gradient, with their optimizer's name
        self._unowned: dict[Key, _Followed] = {}
        self._looked_at = -1

    def update(self, optimizer: Any) -> None:
        if self.context.run.traits.hides_gradients:
            return
        ours = self.context.ownership.parameters
        for group in optimizer.param_groups:
            for tensor in (p for p in group["params"] if id(p) not in ours):
                if id(tensor) not in self._outside:
                    self._outside[id(tensor)] = _Followed(tensor)
                self._outside[id(tensor)].has_moved |= tensor.grad is not None
                if tensor.requires_grad and (group.get("lr") is None or rate_of(group)):
                    self._orphans[id(tensor)] = type(optimizer).__name__
        if self._outside and self._looked_at != self.context.steps:
            self._looked_at = self.context.steps
            for fact, tensor in self.context.inventory.parameters():
                if not fact.trained and tensor.grad is not None and fact.key not in self._unowned:
                    self._unowned[fact.key] = _Followed(tensor)

    def step(self) -> None:
        for outside in self._outside.values():
            outside.look(gradient_counts=True)

    def verdict(self, blind_spots: Sequence[str]) -> None:
        for engine in filter(is_trained_by_engine, self.context.inventory.engines()):
            self._check_engine(engine)
        orphans = {key: name for key, name in self._orphans.items() if not self._outside[key].has_moved}
        if not orphans:
            return
        for parameter in self._unowned.values():
            parameter.look(gradient_counts=False)
        still = {key for key, parameter in self._unowned.items() if not parameter.has_moved}
        unowned = [fact for fact, _ in self.context.inventory.parameters() if fact.key in still and not fact.trained]
        shapes = [self._outside[key].shape for key in orphans]
        masters = [outside.shape for outside in self._outside.values() if outside.has_moved]
        self.context.tell(Strays(next(iter(orphans.values())), shapes, unowned, masters))

    def _check_engine(self, engine: Any) -> None:
        """An engine hides the gradients, but it keeps what its optimizer was given."""
        given = {id(tensor): tensor for tensor in optimized_parameters(engine)}
        orphans = [tuple(tensor.shape) for key, tensor in given.items() if key not in self.context.ownership.parameters]
        if orphans:
            not_given = set(map(id, engine.parameters())) - set(given)
            parameters = self.context.inventory.parameters()
            left_out = [fact for fact, tensor in parameters if id(tensor) in not_given and fact.trained]
            self.context.tell(Strays(type(engine.basic_optimizer).__name__, orphans, left_out))
