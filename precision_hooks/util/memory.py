"""Whether there is room for more shadows."""

import ctypes
import math
import platform
import re
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

import torch

_SIGNS = ("out of memory", "can't allocate memory", "not enough memory", "bad_alloc", "ALLOC_FAILED")
_ASK_EVERY = 32 << 20  # bytes
_GIVE_BACK_EVERY = 512 << 20
_CGROUP = Path("/sys/fs/cgroup")


def is_out_of_memory(error: BaseException) -> bool:
    return isinstance(error, MemoryError | torch.OutOfMemoryError) or any(sign in str(error) for sign in _SIGNS)


class Headroom:
    """Asks the system now and then whether the shadows may go on growing on the CPU."""

    def __init__(self) -> None:
        self._unasked = 0
        self._free_at_best = 0.0  # since freed pages were last given back

    def is_short(self, result: torch.Tensor, inputs: Iterable[torch.Tensor], in_use: int) -> bool:
        """Shadowing an op widens its inputs, and takes several float32 tensors of the size of its result."""
        if not result.is_cpu:
            return False
        size = 4 * result.numel()
        self._unasked += size + 4 * sum(tensor.numel() for tensor in inputs)
        if self._unasked < _ASK_EVERY:
            return False
        self._unasked, needed, free = 0, 8 * size + in_use // 4 + 4 * _ASK_EVERY, free_host_memory()
        if free < max(needed, self._free_at_best - _GIVE_BACK_EVERY):
            _give_back_freed_pages()
            self._free_at_best = free = free_host_memory()
        self._free_at_best = max(self._free_at_best, free)
        return free < needed


def _give_back_freed_pages() -> None:
    """Our small notes pin the holes that widened weights leave in glibc's heap, so each call of a model takes more."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)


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
