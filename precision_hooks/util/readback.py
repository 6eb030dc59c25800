"""Numbers on their way from a device to the host."""

import math
from typing import Any

import torch

_PAGE = 512  # a lone number takes 512 bytes on a GPU, so they are stacked
_COPY_IN_BACKGROUND = ("cuda", "xpu", "npu")


class Readback:
    """A list of scalars, wherever they live. Only `wait` waits for a device."""

    def __init__(self, *scalars: torch.Tensor | float) -> None:
        self._values: list[float] = []
        self._loose: dict[object, dict[int, torch.Tensor]] = {}  # by device and dtype, then by place
        self._pages: list[tuple[list[int], torch.Tensor, Any]] = []  # places, values, and the event of their copy
        if scalars and self.add(*scalars) and self._loose:
            self._send()

    def add(self, *scalars: torch.Tensor | float) -> slice:
        """Returns their place in the list."""
        first = len(self._values)
        for scalar in scalars:
            if isinstance(scalar, torch.Tensor) and not scalar.is_cpu:
                (page := self._loose.setdefault((scalar.device, scalar.dtype), {}))[len(self._values)] = scalar
                scalar = math.nan
                if len(page) == _PAGE:
                    self._send()
            self._values.append(float(scalar))
        return slice(first, len(self._values))

    def poll(self) -> list[float] | None:
        """None until all have arrived."""
        self._send()
        return self.wait() if all(event and event.query() for _, _, event in self._pages) else None

    def wait(self) -> list[float]:
        self._send()
        while self._pages:
            places, page, event = self._pages.pop()
            if event and not event.query():
                event.synchronize()
            for place, value in zip(places, page.tolist(), strict=True):
                self._values[place] = float(value)
        return self._values

    def get(self, *, wait: bool) -> list[float] | None:
        return self._values if not (self._pages or self._loose) else self.wait() if wait else self.poll()

    def _send(self) -> None:
        while self._loose:
            scalars = self._loose.popitem()[1]
            page, event = torch.stack(list(scalars.values())), None
            if (device := page.device).type in _COPY_IN_BACKGROUND:
                backend = torch.get_device_module(device)
                pinned = torch.empty(page.shape, dtype=page.dtype, device="cpu", pin_memory=True)
                page, event = pinned.copy_(page, non_blocking=True), backend.Event()
                event.record(backend.current_stream(device))
            self._pages.append((list(scalars), page, event))
