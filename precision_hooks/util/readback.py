"""Numbers on their way from a device to the host."""

import math
from typing import Any

import torch

_PAGE = 512  # a lone number takes 512 bytes on a GPU, so they are stacked
_HAVE_STREAMS = ("cuda", "xpu", "npu")


class Readback:
    """A list of scalars, wherever they live. Only `wait` waits for a device."""

    def __init__(self, *scalars: torch.Tensor | float) -> None:
        self._values: list[float] = []
        # By device, dtype and stream, and then by place.
        self._loose: dict[tuple[torch.device, torch.dtype, Any], dict[int, torch.Tensor]] = {}
        self._pages: list[tuple[list[int], torch.Tensor, Any]] = []  # places, values, and the event of their copy
        self.add(*scalars)
        self._send()

    def add(self, *scalars: torch.Tensor | float) -> slice:
        """Returns their place in the list. Call it on the stream that computes them."""
        first = len(self._values)
        for scalar in scalars:
            if isinstance(scalar, torch.Tensor) and not scalar.is_cpu:
                page = self._loose.setdefault((scalar.device, scalar.dtype, _current_stream(scalar.device)), {})
                page[len(self._values)] = scalar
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
        if not (self._pages or self._loose):
            return self._values
        return self.wait() if wait else self.poll()

    def _send(self) -> None:
        """Each page is gathered on the stream that wrote it. Another, such as FSDP's, would not wait for that."""
        while self._loose:
            (device, dtype, stream), scalars = self._loose.popitem()
            if stream is None:
                self._pages.append((list(scalars), torch.stack(list(scalars.values())), None))
                continue
            backend = torch.get_device_module(device)
            page, event = torch.empty(len(scalars), dtype=dtype, device="cpu", pin_memory=True), backend.Event()
            with backend.stream(stream):
                page.copy_(torch.stack(list(scalars.values())), non_blocking=True)
                event.record(stream)
            self._pages.append((list(scalars), page, event))


def _current_stream(device: torch.device) -> Any:
    return torch.get_device_module(device).current_stream(device) if device.type in _HAVE_STREAMS else None
