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
        cards = {device for device in devices if device.type not in ("cpu", "meta")}
        random = {card: torch.get_device_module(card).get_rng_state(card) for card in cards}
        autocast = {kind: (torch.is_autocast_enabled(kind), torch.get_autocast_dtype(kind)) for kind in _DEVICE_TYPES}
        random[torch.device("cpu")] = torch.get_rng_state()
        return cls(random, autocast, torch.is_autocast_cache_enabled(), autocast_depth(), torch.is_grad_enabled())

    def restore(self) -> None:
        for device, state in self.random.items():
            torch.set_rng_state(state) if device.type == "cpu" else torch.get_device_module(device).set_rng_state(
                state, device
            )
        for kind, (is_enabled, dtype) in self.autocast.items():
            torch.set_autocast_enabled(kind, is_enabled)
            torch.set_autocast_dtype(kind, dtype)
        torch.set_autocast_cache_enabled(self.autocast_cache)
        while (depth := autocast_depth()) != self.autocast_depth:
            torch.autocast_decrement_nesting() if depth > self.autocast_depth else torch.autocast_increment_nesting()
        torch.set_grad_enabled(self.grad_mode)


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
