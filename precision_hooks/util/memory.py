"""Whether there is room for more shadows."""

import math
import re
from contextlib import suppress
from pathlib import Path

import torch

_SIGNS = ("out of memory", "can't allocate memory", "not enough memory", "bad_alloc", "ALLOC_FAILED")
_ASK_EVERY = 32 << 20  # bytes
_CGROUP = Path("/sys/fs/cgroup")


def is_out_of_memory(error: BaseException) -> bool:
    return isinstance(error, MemoryError | torch.OutOfMemoryError) or any(sign in str(error) for sign in _SIGNS)


class Headroom:
    """Asks the system now and then whether the shadows may go on growing on the CPU."""

    def __init__(self) -> None:
        self._unasked = 0

    def is_short(self, result: torch.Tensor, in_use: int) -> bool:
        """Shadowing an op takes several float32 tensors of the size of its result."""
        size = 4 * result.numel() if result.is_cpu else 0
        self._unasked += size
        if self._unasked < _ASK_EVERY:
            return False
        self._unasked = 0
        return free_host_memory() < 8 * size + in_use // 4 + 4 * _ASK_EVERY


def allocated_bytes(device: torch.device) -> int:
    """Of tensors on an accelerator. Nobody counts those on the host."""
    count = None if device.type == "meta" else getattr(torch.get_device_module(device), "memory_allocated", None)
    return 0 if count is None else int(count(device))


def free_host_memory() -> float:
    """In bytes. A device raises when it is full, but Linux ends the process, so we have to ask ahead."""
    free = math.inf
    with suppress(OSError, KeyError):
        free = 1024 * _table(Path("/proc/meminfo"))["MemAvailable"]
    for limit, used, details in (
        ("memory.max", "memory.current", "memory.stat"),
        ("memory/memory.limit_in_bytes", "memory/memory.usage_in_bytes", "memory/memory.stat"),
    ):
        with suppress(OSError, ValueError):  # the limit may be "max"
            left = int((_CGROUP / limit).read_text()) - int((_CGROUP / used).read_text())
            free = min(free, left + _table(_CGROUP / details).get("inactive_file", 0))
    return free


def _table(path: Path) -> dict[str, int]:
    return {name: int(number) for name, number in re.findall(r"(\w+):? +(\d+)", path.read_text())}
