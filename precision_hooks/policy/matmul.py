"""The float32 matmul level, through torch's two sets of TF32 flags.

torch 2.9 added `fp32_precision` settings beside the old flags. Once the two disagree, the old getters raise, and
Lightning and inductor still call them. So we read the new settings, and write in an order that suits both.
"""

from collections.abc import Callable
from dataclasses import dataclass
from types import TracebackType
from typing import Any

import torch

from ..compat.backends import fp32_precision
from ..errors import unknown

LEVELS = ("highest", "high", "medium")
_BACKENDS: dict[str | None, tuple[str, ...]] = {"cpu": ("mkldnn",), "cuda": ("cuda",)}


def _find_leaves() -> list[Any]:
    """The new settings: CUDA matmul, oneDNN matmul, cuDNN convolution and cuDNN RNN. None before torch 2.9."""
    backends: Any = torch.backends
    if not hasattr(backends.cudnn, "conv"):
        return []
    return [backends.cuda.matmul, backends.mkldnn.matmul, backends.cudnn.conv, backends.cudnn.rnn]


_LEAVES = _find_leaves()


def parse_level(level: object) -> str:
    if not isinstance(level, str) or level.strip().lower() not in LEVELS:
        raise unknown("matmul precision", level, LEVELS)
    return level.strip().lower()


def current_level(device_type: str | None = None) -> str:
    """The level in force on one kind of device, or else the lowest on any, whichever flags set it. Never raises."""
    if not _LEAVES:
        return torch.get_float32_matmul_precision()
    for backend in _BACKENDS.get(device_type, ("mkldnn", "cuda")):  # this runs at every step
        if fp32_precision(backend, "matmul") in ("tf32", "bf16"):
            return "medium" if fp32_precision("mkldnn", "matmul") == "bf16" else "high"
    return "highest"


def cudnn_uses_tf32(*, is_rnn: bool) -> bool:
    """For float32 convolutions or RNNs. Unlike for matmuls, that is torch's default."""
    if not _LEAVES:
        return bool(torch.backends.cudnn.allow_tf32)
    return fp32_precision("cuda", "rnn" if is_rnn else "conv") == "tf32"


def flag_clash() -> str | None:
    """The first of torch's old getters that the present mix of flags breaks."""
    getters: dict[str, Callable[[], object]] = {
        "torch.get_float32_matmul_precision()": torch.get_float32_matmul_precision,
        "torch.backends.cuda.matmul.allow_tf32": lambda: torch.backends.cuda.matmul.allow_tf32,
        "torch.backends.cudnn.allow_tf32": lambda: torch.backends.cudnn.allow_tf32,
    }
    for name, getter in getters.items():
        try:
            getter()
        except RuntimeError:
            return name
    return None


@dataclass(frozen=True)
class SavedLevel:
    """Every flag as it was. Leaving a `with` block puts them back."""

    level: str
    cudnn_tf32: bool
    leaves: tuple[str, ...]

    @classmethod
    def now(cls) -> "SavedLevel":
        leaves = tuple(leaf.fp32_precision for leaf in _LEAVES)
        _write_leaves(("ieee",) * len(leaves))  # in this state the old getters give the old flags
        try:
            level = torch.get_float32_matmul_precision()
            try:
                cudnn_tf32 = bool(torch.backends.cudnn.allow_tf32)
            except RuntimeError:  # it disagrees with "ieee"
                cudnn_tf32 = True
        finally:
            _write_leaves(leaves)
        return cls(level, cudnn_tf32, leaves)

    def restore(self) -> None:
        torch.set_float32_matmul_precision(self.level)
        torch.backends.cudnn.allow_tf32 = self.cudnn_tf32
        _write_leaves(self.leaves)

    def __enter__(self) -> None:
        return None

    def __exit__(self, kind: type | None, error: BaseException | None, traceback: TracebackType | None) -> None:
        self.restore()


def set_float32_matmul_precision(level: str = "high") -> SavedLevel:
    """Set the level for matmuls and cuDNN together. Call it plainly, or use it as a `with` block that restores."""
    level = parse_level(level)
    saved = SavedLevel.now()
    torch.set_float32_matmul_precision(level)
    torch.backends.cudnn.allow_tf32 = level != "highest"
    if level == "highest":  # or cuDNN would inherit TF32 from the global setting
        for leaf in _LEAVES[2:]:
            leaf.fp32_precision = "ieee"
    return saved


def _write_leaves(values: tuple[str, ...]) -> None:
    for leaf, value in zip(_LEAVES, values, strict=True):
        leaf.fp32_precision = value
