"""Optimizer state that is there before the first update, and has fewer bits than the optimizer gives it."""

import weakref
from collections.abc import Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import torch

from ...errors import CannotCheck
from ...facts import RoundedState
from ...policy.formats import is_16_bit
from ...policy.precision import SIXTEEN_BIT_DTYPES
from ..optimizer.simulator import OptimizerSimulator, innermost
from ..samples import sample, spread
from .base import Monitor, ProbeContext

_SIZE = 256
_MOST_TENSORS = 32
_FEWEST_VALUES = 8  # different ones: zeros and a constant fit any dtype
_Entries = list[tuple[torch.Tensor, torch.Tensor]]  # parameters, each with a sample of one kind of state


class _Suspect(NamedTuple):
    """Float32 state that a 16-bit dtype holds exactly."""

    optimizer: "weakref.ref[Any]"
    key: str
    dtype: torch.dtype


class LoadedStateProbe(Monitor):
    """A kept gradient, or a copy of 16-bit weights, is round by design. State that was rounded is so only once.

    As a monitor, it leaves nothing unchecked in a run that watches no step and did not resume.
    """

    facts = (RoundedState,)

    def __init__(self, context: ProbeContext) -> None:
        super().__init__(context)
        self._seen: set[int] = set()
        self._suspects: list[_Suspect] = []

    def update(self, optimizer: Any) -> None:
        is_loaded = (
            self.context.progress.has_resumed and self.context.steps_before != 1
        )  # then momentum is just one gradient
        if id(optimizer) in self._seen or not is_loaded or innermost(optimizer) is not optimizer:
            return
        self._seen.add(id(optimizer))
        narrowed: dict[str, torch.dtype] = {}
        for key, entries in _entries(optimizer).items():
            dtype = _fits([value for _, value in entries])
            if dtype and self._may_be_one_gradient(key, entries, dtype):
                self.cannot("the loaded momentum has 16 bits: it was rounded, or saved after a single step")
            elif dtype:
                self._suspects.append(_Suspect(weakref.ref(optimizer), key, dtype))
            elif all(is_16_bit(value.dtype) for _, value in entries) and self._starts_wide(
                optimizer, entries[0][0], key
            ):
                narrowed[key] = entries[0][1].dtype
        if narrowed:
            self.context.tell(RoundedState(type(optimizer).__name__, narrowed, is_cast_on_load=True))

    def step(self) -> None:
        rounded: dict[str, dict[str, torch.dtype]] = {}
        suspects, self._suspects = self._suspects, []
        for suspect in suspects:
            optimizer = suspect.optimizer()
            entries = None if optimizer is None else _entries(optimizer).get(suspect.key)
            if entries and _fits([value for _, value in entries], fewest=0):
                self._suspects.append(suspect)
            elif entries:
                rounded.setdefault(type(optimizer).__name__, {})[suspect.key] = suspect.dtype
        for name, dtypes in rounded.items():
            self.context.tell(RoundedState(name, dtypes, is_cast_on_load=False))

    def verdict(self, blind_spots: Sequence[str]) -> None:
        self.done = True

    def _may_be_one_gradient(self, key: str, entries: _Entries, dtype: torch.dtype) -> bool:
        """SGD's momentum starts as a copy of the gradient, which autocast can leave with 16 bits."""
        if key != "momentum_buffer" or self.context.steps_before:
            return False
        gradients = [values for parameter, _ in entries if (values := sample(parameter.grad, _SIZE)) is not None]
        return _fits(gradients) == dtype

    def _starts_wide(self, optimizer: Any, parameter: torch.Tensor, key: str) -> bool:
        """Whether a fresh optimizer keeps this state in float32."""
        group = next((g for g in optimizer.param_groups if any(p is parameter for p in g["params"])), None)
        with suppress(CannotCheck):  # the check on lost updates lists an optimizer that cannot be copied
            if group is not None:
                simulator = OptimizerSimulator(optimizer, group, parameter.device)
                return self.context.simulations.keeps_wide(simulator, parameter, key)
        return False


def _entries(optimizer: Any) -> dict[str, _Entries]:
    entries: dict[str, _Entries] = {}
    for parameter, state in spread(list(getattr(optimizer, "state", {}).items()), _MOST_TENSORS):
        for key, value in state.items() if isinstance(state, dict) else ():
            values = sample(value, _SIZE)
            if values is not None and values.is_floating_point() and len(values) > 1:
                entries.setdefault(key, []).append((parameter, values))
    return entries


def _fits(samples: list[torch.Tensor], fewest: int = _FEWEST_VALUES) -> torch.dtype | None:
    """The 16-bit dtype that holds all the float32 values among these exactly."""
    if not (wide := [values.cpu() for values in samples if values.dtype == torch.float32]):
        return None
    values = torch.cat(wide).nan_to_num(0, 0, 0)
    fitting = (dtype for dtype in SIXTEEN_BIT_DTYPES if torch.equal(values.to(dtype).float(), values))
    return next(fitting, None) if len(values.unique()) >= fewest else None
