"""What changes after training has begun."""

import weakref
from typing import Any

import torch

from ...facts import Change, Stored
from ...policy.matmul import current_level
from ...policy.precision import HALF, dtype_name
from ..samples import sample, spread
from ..tensors import Held
from .base import Probe, Scene

_Key = tuple[str | None, str]


class SettingsProbe(Probe):
    rules = ("precision-drift",)
    is_light = True

    def __init__(self, scene: Scene) -> None:
        super().__init__(scene)
        self._level = scene.run.options.matmul_precision
        self._autocast = ""
        device = scene.run.settings.device.type
        self._device = device if torch.amp.is_autocast_available(device) else None
        self._told: set[str] = set()

    def tick(self) -> None:
        level = current_level()
        self._level = self._level or level
        self._autocast = self._autocast or self._describe_autocast()
        if level != self._level:
            self._tell(Change("matmul", self._level, level, self.scene.steps))
        if (autocast := self._describe_autocast()) != self._autocast:
            self._tell(Change("autocast", self._autocast, autocast, self.scene.steps))

    def _describe_autocast(self) -> str:
        """Lightning's manual optimization steps inside autocast, but its steps end outside."""
        left_open = self._device is not None and torch.is_autocast_enabled(self._device)
        return self.scene.surroundings.autocast() + (" inside an open block" if left_open else "")

    def _tell(self, change: Change) -> None:
        if change.kind not in self._told:
            self._told.add(change.kind)
            self.scene.tell(change)


class WeightsProbe(Probe):
    """A cast gives a parameter new storage. Weak references to some of the old tell of it, at no cost per step."""

    rules = ("precision-drift",)
    is_light = True

    def __init__(self, scene: Scene) -> None:
        super().__init__(scene)
        self._dtypes: dict[_Key, torch.dtype] = {}
        self._grids: dict[_Key, torch.dtype | None] = {}
        self._storages: list[weakref.ref[Any]] = []
        self._freed: list[object] = []
        self._last_freed = -2
        self._told: set[str] = set()
        if scene.run.is_sharded and scene.run.engine:
            self.cannot(f"{scene.run.engine.name} moves the weights itself, so a cast down and back is not seen")

    @property
    def wants_update(self) -> bool:
        return bool(self._freed)

    def update(self, optimizer: Any) -> None:
        if not self._freed:
            return
        self._compare_dtypes()
        self._find_round_trip()
        if self.scene.steps - self._last_freed > 1:
            self._watch_storages()
        else:  # this run replaces its storage at every step: wait for the next light check
            self._storages, self._freed = [], []
        self._last_freed = self.scene.steps

    def tick(self) -> None:
        if self.scene.steps == 1:
            self.check(final=False)

    def verdict(self) -> None:
        if self.scene.steps == self.scene.run.options.watch_steps > 1:  # a warm-up's first step moves nothing
            self.check(final=False)

    def check(self, final: bool) -> None:
        if not final:  # after the last step, casts are for export
            self._compare_dtypes()
        if not final and not self._freed:
            self._grids = {_key(held.fact): _grid(held) for held in spread(self._float32(), 16)}
            self._watch_storages()

    def _weights(self) -> list[Held]:
        return [
            held for held in self.scene.inventory.parameters() if held.fact.is_float and held.fact.shape is not None
        ]

    def _float32(self) -> list[Held]:
        wide = [held for held in self._weights() if held.fact.trained and held.fact.dtype == torch.float32]
        return [] if self.scene.run.is_sharded else wide

    def _watch_storages(self) -> None:
        self._freed = []
        ordinary = [
            h.tensor for h in self._weights() if type(h.tensor) is torch.nn.Parameter and not h.tensor.is_sparse
        ]
        watched = [] if self.scene.run.is_sharded else spread(ordinary, 256)
        self._storages = [weakref.ref(tensor.untyped_storage(), self._freed.append) for tensor in watched]

    def _compare_dtypes(self) -> None:
        changed: dict[tuple[torch.dtype, torch.dtype], list[Stored]] = {}
        for fact, _ in self._weights():
            if (before := self._dtypes.setdefault(_key(fact), fact.dtype)) != fact.dtype:
                changed.setdefault((before, fact.dtype), []).append(fact)
                self._dtypes[_key(fact)] = fact.dtype
        for (before, after), facts in changed.items():
            self.scene.tell(
                Change("dtype", dtype_name(before), dtype_name(after), self.scene.steps + bool(self._freed), facts)
            )

    def _find_round_trip(self) -> None:
        """Trained float32 values never lie on a 16-bit grid by chance."""
        weights = self._float32()
        were_off = [held for held in weights if self._grids.get(_key(held.fact), torch.float32) is None]
        grids = [grid for held in were_off if (held.fact.size >= 8 and (grid := _grid(held)))]
        if grids and "round trip" not in self._told:
            self._told.add("round trip")
            rounded = [held.fact for held in weights if _grid(held)]
            self.scene.tell(Change("round trip", "float32", dtype_name(grids[0]), self.scene.steps + 1, rounded))


def _key(fact: Stored) -> _Key:
    return fact.model, fact.name


def _grid(held: Held) -> torch.dtype | None:
    """The 16-bit dtype that holds all the sampled values exactly."""
    values = sample(held.tensor, 64)
    return next((dtype for dtype in HALF if values is not None and torch.equal(values, values.to(dtype).float())), None)
