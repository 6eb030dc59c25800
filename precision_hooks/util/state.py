"""torch's state that a second run of some code must neither change nor differ in."""

import operator
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

import torch

_DEVICE_TYPES = tuple(filter(torch.amp.is_autocast_available, ("cpu", "cuda", "xpu", "mps")))


class RunState(NamedTuple):
    """Random numbers, autocast and grad mode."""

    random: dict[torch.device, torch.Tensor]
    autocast: dict[str, tuple[bool, torch.dtype]]
    autocast_cache: bool
    autocast_depth: int
    grad_mode: bool

    @classmethod
    def now(cls, devices: Iterable[torch.device]) -> "RunState":
        """With the random state of these devices and of the CPU."""
        random = {device: random_state(device) for device in {*devices, torch.device("cpu")}}
        return cls.without_random()._replace(random=random)

    @classmethod
    def without_random(cls) -> "RunState":
        autocast = {kind: (torch.is_autocast_enabled(kind), torch.get_autocast_dtype(kind)) for kind in _DEVICE_TYPES}
        return cls({}, autocast, torch.is_autocast_cache_enabled(), autocast_depth(), torch.is_grad_enabled())

    def restore(self) -> None:
        restore_random_state(self.random)
        for kind, (is_enabled, dtype) in self.autocast.items():
            torch.set_autocast_enabled(kind, is_enabled)
            torch.set_autocast_dtype(kind, dtype)
        torch.set_autocast_cache_enabled(self.autocast_cache)
        while (depth := autocast_depth()) != self.autocast_depth:
            if depth > self.autocast_depth:
                torch.autocast_decrement_nesting()
            else:
                torch.autocast_increment_nesting()
        torch.set_grad_enabled(self.grad_mode)


def random_state(device: torch.device) -> torch.Tensor:
    if device.type in ("cpu", "meta"):
        return torch.get_rng_state()
    return torch.get_device_module(device).get_rng_state(device)  # type: ignore[no-any-return]


def restore_random_state(states: dict[torch.device, torch.Tensor]) -> None:
    """Only of generators that were drawn from. To set a card's state reseeds cuDNN's dropout, even to itself."""
    for device, state in states.items():
        if torch.equal(random_state(device), state):
            continue
        if device.type in ("cpu", "meta"):
            torch.set_rng_state(state)
        else:
            torch.get_device_module(device).set_rng_state(state, device)


def autocast_depth() -> int:
    """Both calls are made from C, so that no Ctrl-C can come between them."""
    up_and_down = torch.autocast_increment_nesting, torch.autocast_decrement_nesting
    return min(map(operator.methodcaller("__call__"), up_and_down))  # type: ignore[no-any-return]


@contextmanager
def autocast_off_everywhere() -> Iterator[None]:
    """Unlike `torch.autocast`, it leaves the cache of cast weights as it is."""
    before = {kind: torch.is_autocast_enabled(kind) for kind in _DEVICE_TYPES}
    try:
        for kind in before:
            torch.set_autocast_enabled(kind, False)
        yield
    finally:
        for kind, was_enabled in before.items():
            torch.set_autocast_enabled(kind, was_enabled)
