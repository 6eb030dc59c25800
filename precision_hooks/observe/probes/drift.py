"""What changes after training has begun."""

import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.nn.utils.rnn import pad_sequence

from ...compat.tensors import WeakTensor, plain, version
from ...facts import Change, Key, RunningStatistics, TensorInfo
from ...policy.formats import is_16_bit
from ...policy.matmul import current_level
from ...policy.precision import SIXTEEN_BIT_DTYPES, dtype_name
from ..model.tensors import LiveTensor
from ..samples import sample, spread
from .base import EngineLimit, Monitor, Probe, ProbeContext

_MOST_TENSORS = 256


class SettingsProbe(Monitor):
    facts = (Change,)

    def __init__(self, context: ProbeContext) -> None:
        super().__init__(context)
        self._level = context.run.options.matmul_precision
        self._autocast = ""
        self._device_type = device = context.run.settings.device.type
        self._device = device if torch.amp.is_autocast_available(device) else None
        self._told: set[str] = set()

    def tick(self) -> None:
        level, steps = current_level(self._device_type), self.context.step - 1
        if level != self._level:
            if self._level:
                self._tell(Change("matmul", self._level, level, steps))
            self._level = level
        if (autocast := self._describe_autocast()) != self._autocast:
            if self._autocast:
                self._tell(Change("autocast", self._autocast, autocast, steps))
            self._autocast = autocast

    def _describe_autocast(self) -> str:
        """Lightning's manual optimization steps inside autocast, but its steps end outside."""
        left_open = self._device is not None and torch.is_autocast_enabled(self._device)
        return self.context.host.autocast() + (" inside an open block" if left_open else "")

    def _tell(self, change: Change) -> None:
        if change.kind not in self._told:
            self._told.add(change.kind)
            self.context.tell(change)


class WeightsProbe(Monitor):
    """Looks at the weights only at light checks, and when something has touched them between two steps.

    A cast gives a parameter new storage, which weak references to the old tell of; a write raises its version.
    """

    facts = (Change,)
    gap = EngineLimit(
        lambda traits: traits.flattens_weights, "the weights are flattened, so a cast down and back is not seen"
    )

    def __init__(self, context: ProbeContext) -> None:
        super().__init__(context)
        self._dtypes: dict[Key, torch.dtype] = {}
        self._off_grid: set[Key] = set()
        self._storages: list[weakref.ref[Any]] = []
        self._freed: list[object] = []
        self._sample: Callable[[], torch.Tensor | None] = lambda: None
        self._version = 0
        self._last_touched = -2
        self._saw_round_trip = False

    def update(self, optimizer: Any) -> None:
        if not self._freed and self._version == version(self._sample()):
            return
        self._compare_dtypes(self.context.step)
        self._find_round_trip()
        # A run that touches its weights at every step waits for the next light check.
        self._follow(self._weights() if self.context.steps - self._last_touched > 1 else [])
        self._last_touched = self.context.steps

    def backward(self, loss: torch.Tensor, batch: object) -> None:
        """A loss scaler would die of float16 gradients before the update."""
        self.interrupted()

    def interrupted(self) -> None:
        if self._freed:
            self._compare_dtypes(self.context.step)

    def tick(self) -> None:
        if self.context.progress.steps == 1:
            self.check(final=False)
        self._version = version(self._sample())

    def verdict(self, blind_spots: Sequence[str]) -> None:
        if self.gap.under(self.context.run.traits) and any(not is_16_bit(live.fact.dtype) for live in self._weights()):
            self.cannot(self.gap.reason)
        if self.context.steps == self.context.run.options.watch_steps > 1:  # a warm-up's first step moves nothing
            self.check(final=False)

    def check(self, final: bool) -> None:
        if not final:  # after the last step, casts are for export
            self._compare_dtypes(self.context.step - 1)
        if not final and not self._freed:
            followed = spread(self._weights(), _MOST_TENSORS)
            unsure = [live for live in followed if live.fact.key not in self._off_grid and live.fact.size >= 8]
            self._off_grid |= {fact.key for fact, grid in self._grids(unsure) if grid is None}
            self._follow(followed)

    def _weights(self) -> list[LiveTensor]:
        return [h for h in self.context.inventory.parameters() if h.fact.is_float and h.fact.shape is not None]

    def _follow(self, weights: Sequence[LiveTensor]) -> None:
        weights = [] if self.context.run.traits.flattens_weights else spread(weights, _MOST_TENSORS)
        dense = [(live, values) for live in weights if (values := plain(live.tensor)) is not None]
        self._freed = []
        self._storages = [weakref.ref(values.untyped_storage(), self._freed.append) for _, values in dense]
        self._sample = next((WeakTensor(live.tensor) for live, _ in dense if live.fact.trained), lambda: None)
        self._version = version(self._sample())

    def _compare_dtypes(self, step: int) -> None:
        changed: dict[tuple[torch.dtype, torch.dtype], list[TensorInfo]] = {}
        for fact, _ in self._weights():
            if (before := self._dtypes.setdefault(fact.key, fact.dtype)) != fact.dtype:
                changed.setdefault((before, fact.dtype), []).append(fact)
                self._dtypes[fact.key] = fact.dtype
        for (before, after), facts in changed.items():
            self.context.tell(Change("dtype", dtype_name(before), dtype_name(after), step, facts))

    def _find_round_trip(self) -> None:
        """Trained float32 values never return to a 16-bit grid by chance."""
        were_off = [] if self._saw_round_trip else [h for h in self._weights() if h.fact.key in self._off_grid]
        suspects = {id(fact): grid for fact, grid in self._grids(were_off) if grid}
        varied = (h for h in were_off if id(h.fact) in suspects and not _is_reset(h))
        if grid := next((suspects[id(live.fact)] for live in varied), None):
            self._saw_round_trip = True
            rounded = [fact for fact, found in self._grids(self._weights()) if found]
            self.context.tell(Change("round trip", "float32", dtype_name(grid), self.context.step, rounded))

    def _grids(self, weights: Sequence[LiveTensor]) -> list[tuple[TensorInfo, torch.dtype | None]]:
        """For each trained float32 tensor, the 16-bit dtype that holds a sample of it exactly."""
        wide = [live for live in weights if live.fact.trained and live.fact.dtype == torch.float32]
        if self.context.run.traits.flattens_weights:
            return []
        taken = [(live.fact, values) for live in wide if (values := sample(live.tensor, 64)) is not None]
        if not taken:
            return []
        table = pad_sequence([values.to(taken[0][1].device) for _, values in taken], batch_first=True).cpu()
        fits = {dtype: (table.to(dtype) == table).all(1).tolist() for dtype in SIXTEEN_BIT_DTYPES}
        return [
            (fact, next((d for d in SIXTEEN_BIT_DTYPES if fits[d][at]), None)) for at, (fact, _) in enumerate(taken)
        ]


def _is_reset(live: LiveTensor) -> bool:
    """Zeros, ones and the like fit any grid."""
    values = sample(live.tensor, 64)
    return values is None or len(values.unique()) <= 3


class StatisticsProbe(Probe):
    """16-bit running statistics: buffers that training updates without an optimizer."""

    facts = (RunningStatistics,)

    def __init__(self, context: ProbeContext) -> None:
        super().__init__(context)
        self._first = self._read()

    def step(self) -> None:
        now = self._read()
        changed = [
            fact
            for key, (fact, values) in now.items()
            if is_16_bit(fact.dtype) and key in self._first and self._first[key][0].shape == fact.shape
            if not torch.equal(self._first[key][1].to(values).nan_to_num(), values.nan_to_num())
        ]
        self.context.tell(RunningStatistics(changed))
        self.done = True

    def _read(self) -> dict[Key, tuple[TensorInfo, torch.Tensor]]:
        run = self.context.run
        vectors = [
            h
            for h in self.context.inventory.tensors
            if h.fact.is_buffer and h.fact.is_float and len(h.fact.shape or ()) == 1
        ]
        if not run.traits.casts_buffers:
            vectors = [live for live in vectors if is_16_bit(live.fact.dtype)]
        samples = ((live, sample(live.tensor, 32)) for live in spread(vectors, 4096))
        return {live.fact.key: (live.fact, values) for live, values in samples if values is not None}
