"""What one device can compute in, read from its properties.

Every answer is about the device asked for. Nothing here allocates or runs a kernel: a matmul that works does not
tell native from emulated, and torch's own `is_bf16_supported()` counts emulation and looks at the current card.
"""

import os
import platform
import re
import sys
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from importlib import import_module
from importlib.util import find_spec
from typing import Any, Literal, NamedTuple

import torch

from ..compat.backends import onednn_supports
from ..errors import PrecisionValueError, unknown

Level = Literal["native", "emulated", "unsupported", "unknown"]
DeviceLike = str | int | torch.device | None
FORMATS = ("bf16", "fp16", "fp8", "fp64", "tf32")


@dataclass(frozen=True)
class Support:
    """How a device handles one number format, and how we know."""

    level: Level
    reason: str

    def __str__(self) -> str:
        return f"{self.level} ({self.reason})"


class Device(NamedTuple):
    """Like `torch.device`, which cannot name an NPU until its backend is registered."""

    type: str
    number: int | None = None

    def __str__(self) -> str:
        return self.type if self.number is None else f"{self.type}:{self.number}"


def device_support(device: DeviceLike | Device = None) -> dict[str, Support]:
    """For each of bf16, fp16, fp8, fp64 and tf32: native, emulated, unsupported or unknown, with the reason."""
    target = parse_device(device)
    if target.type not in _BACKENDS:
        return _everything("unknown", f"nothing is known about {target.type} devices")
    try:
        return _BACKENDS[target.type](target.number or 0)
    except Exception as error:  # each backend has its own way to say that it is absent
        if (target.number or 0) >= device_count(target.type):
            return _everything("unsupported", f"{target} is not available in this process")
        return _everything("unknown", f"its properties could not be read: {error}")


def verify_bf16_support(device: DeviceLike = None, *, allow_emulated: bool = False) -> bool:
    """Whether this one device computes in bfloat16 natively, or at all with `allow_emulated`."""
    level = device_support(device)["bf16"].level
    return level == "native" or (allow_emulated and level == "emulated")


def parse_device(device: DeviceLike | Device) -> Device:
    """`None` is the current accelerator, else the CPU. A missing index is this process's own card."""
    if isinstance(device, Device):
        return device
    if device is None or isinstance(device, int):
        kind = next((kind for kind in _BACKENDS if device_count(kind)), "cpu")
        index = device
    elif match := re.fullmatch(r"([a-z][a-z0-9_]*)(?::([0-9]+))?", str(device).strip().lower()):
        kind, index = match[1], None if match[2] is None else int(match[2])
        if kind not in _BACKENDS:
            try:
                torch.device(kind)
            except RuntimeError:
                raise unknown("device", device, _BACKENDS) from None
    else:
        raise PrecisionValueError(f"{device!r} is no device; write it like 'cpu', 'cuda' or 'cuda:1'")
    if kind not in ("cuda", "xpu", "npu", "hpu"):
        return Device(kind, None if kind == "cpu" else index)
    return Device(kind, _own_index(kind) if index is None else index)


def available_devices() -> list[Device]:
    return [parse_device(f"{kind}:{index}") for kind in _BACKENDS for index in range(device_count(kind))]


def device_count(kind: str) -> int:
    if kind == "xla":  # asking the runtime would start it
        return int("torch_xla" in sys.modules)
    module = getattr(torch.backends if kind == "mps" else torch, kind, None)
    if module is None or not module.is_available():
        return 0
    return max(1, int(module.device_count())) if hasattr(module, "device_count") else 1


def _own_index(kind: str) -> int:
    """Before `set_device`, `current_device()` is card 0 on every rank, and calling it starts the runtime."""
    module = getattr(torch, kind, None)
    if module is not None and hasattr(module, "is_initialized") and module.is_initialized():
        with suppress(Exception):
            if index := int(module.current_device()):
                return index
    local_rank = os.environ.get("LOCAL_RANK", "")
    return int(local_rank) % max(1, device_count(kind)) if local_rank.isdecimal() else 0


def _everything(level: Level, reason: str) -> dict[str, Support]:
    return dict.fromkeys(FORMATS, Support(level, reason))


def _table(chip: str, **rows: tuple[Level, str]) -> dict[str, Support]:
    """One chip's answers. A format that is left out is unknown."""
    missing: tuple[Level, str] = ("unknown", "no query tells")
    return {name: Support(row[0], f"{chip}: {row[1]}") for name in FORMATS for row in [rows.get(name, missing)]}


def _native_if(present: object, feature: str, otherwise: Level) -> tuple[Level, str]:
    return ("native", f"has {feature}") if present else (otherwise, f"needs {feature}")


def _cuda(index: int) -> dict[str, Support]:
    properties = torch.cuda.get_device_properties(index)
    if torch.version.hip:
        return _rocm(properties.gcnArchName.split(":")[0])
    capability = (properties.major, properties.minor)
    return _table(
        f"compute capability {properties.major}.{properties.minor}",
        bf16=_native_if(capability >= (8, 0), "the bf16 units of 8.0 and later", "emulated"),
        fp16=_native_if(capability >= (7, 0), "the matrix units of 7.0 and later", "emulated"),
        fp8=_native_if(capability >= (8, 9), "the fp8 units of 8.9 and later", "unsupported"),
        fp64=("native", "has float64 units"),
        tf32=_native_if(capability >= (8, 0), "the TF32 units of 8.0 and later", "unsupported"),
    )


def _rocm(arch: str) -> dict[str, Support]:
    rocm = tuple(map(int, re.findall(r"[0-9]+", str(torch.version.hip))[:2]))
    cdna = arch.startswith(("gfx908", "gfx90a", "gfx94", "gfx95"))
    if not cdna and not arch.startswith(("gfx8", "gfx90", "gfx10", "gfx11", "gfx12")):
        return _table(arch)
    matrix = _native_if(cdna or arch.startswith(("gfx11", "gfx12")), "CDNA or RDNA3+ matrix units", "emulated")
    fp8_from = {"gfx94": (0, 0), "gfx95": (6, 5), "gfx120": (6, 3)}
    fp8 = any(arch.startswith(family) and rocm >= version for family, version in fp8_from.items())
    return _table(
        arch,
        bf16=matrix,
        fp16=matrix,
        fp8=_native_if(fp8, "fp8 units (gfx94x; gfx95x on ROCm 6.5; gfx120x on ROCm 6.3)", "unsupported"),
        tf32=_native_if(arch.startswith(("gfx94", "gfx95")), "the TF32 units of gfx94x and gfx95x", "unsupported"),
        **({"fp64": _native_if(True, "float64 units", "unknown")} if cdna else {}),
    )


def _xpu(index: int) -> dict[str, Support]:
    properties: Any = torch.xpu.get_device_properties(index)
    matrix = getattr(properties, "has_subgroup_matrix_multiply_accumulate", False)
    # Storage and conversion are not enough for speed: without matrix units a 16-bit matmul goes through float32.
    bf16 = matrix and getattr(properties, "has_bfloat16_conversions", True)
    return _table(
        "XPU",
        bf16=_native_if(bf16, "matrix units and bf16 conversions", "emulated"),
        fp16=_native_if(properties.has_fp16, "fp16", "unsupported"),
        fp64=_native_if(properties.has_fp64, "fp64", "unsupported"),
        tf32=_native_if(matrix, "matrix units", "unsupported"),
    )


def _mps(index: int) -> dict[str, Support]:
    mps: Any = torch.backends.mps
    if not mps.is_available():
        raise RuntimeError("MPS is not available")
    chip = mps.get_name() if hasattr(mps, "get_name") else ""
    bf16: tuple[Level, str]
    if not mps.is_macos_or_newer(14, 0):
        bf16 = ("unsupported", "needs macOS 14")
    elif chip:
        bf16 = _native_if(not re.search(r"\bM[12]\b", chip), "an M3 or later", "emulated")
    else:
        bf16 = ("emulated", "it runs, but this torch does not name the chip, and M1 and M2 only emulate it")
    return _table(chip or "MPS", bf16=bf16, fp16=("native", "has fp16"), fp64=("unsupported", "Metal has no float64"))


def _plugin_backend(kind: str, package: str) -> Any:
    if not hasattr(torch, kind) and find_spec(package.split(".")[0]):
        import_module(package)
    if not getattr(torch, kind).is_available():
        raise RuntimeError(f"{kind} is not available")
    return getattr(torch, kind)


def _npu(index: int) -> dict[str, Support]:
    return _table(
        "Ascend",
        bf16=_native_if(_plugin_backend("npu", "torch_npu").is_bf16_supported(), "a 910B1 or later", "unsupported"),
        fp16=("native", "has fp16"),
        fp64=("unsupported", "it silently computes float64 in float32"),
        tf32=("unsupported", "its HF32 is set through torch.npu"),
    )


def _hpu(index: int) -> dict[str, Support]:
    chip = _plugin_backend("hpu", "habana_frameworks.torch").get_device_name()
    later = _native_if(chip.strip().upper() != "GAUDI", "Gaudi 2 or later", "unsupported")
    fp64: tuple[Level, str] = ("unsupported", "it silently computes float64 in float32")
    return _table(chip, bf16=("native", "has bf16"), fp16=later, fp8=later, fp64=fp64)


def _xla(index: int) -> dict[str, Support]:
    kind = str(import_module("torch_xla.runtime").device_type())
    if kind.upper() != "TPU":
        return _table(f"XLA on {kind}")
    return _table("TPU", bf16=("native", "has bf16"), tf32=("unsupported", "its level is set through torch_xla"))


_CPU_FLAGS = {
    "bf16": ("avx512_bf16", "amx_bf16", "bf16", "sve_bf16", "svebf16"),
    "fp16": ("avx512_fp16", "amx_fp16", "fp16_arith", "asimdhp"),
}
_CAPS_BELOW_BF16 = ("SSE41", "AVX", "AVX2", "AVX2_VNNI", "AVX512_CORE", "AVX512_CORE_VNNI")
_CPU_CAPS = {"bf16": _CAPS_BELOW_BF16, "fp16": (*_CAPS_BELOW_BF16, "AVX512_CORE_BF16")}


def _cpu(index: int) -> dict[str, Support]:
    return _table(
        f"{platform.machine()} CPU",
        bf16=_cpu_half("bf16"),
        fp16=_cpu_half("fp16"),
        fp8=("emulated", "has no fp8 units"),
        fp64=("native", "has float64 units"),
        tf32=("unsupported", "float32 matmuls keep every bit"),
    )


def _cpu_half(name: str) -> tuple[Level, str]:
    """Native takes the instructions, and a oneDNN that is allowed to use them."""
    flags = _cpu_flags()
    cap = os.environ.get("ONEDNN_MAX_CPU_ISA") or os.environ.get("DNNL_MAX_CPU_ISA", "")
    if cap.upper() in _CPU_CAPS[name]:
        return "emulated", f"ONEDNN_MAX_CPU_ISA={cap} keeps oneDNN from {name} instructions"
    if flags is None:
        return "unknown", "this torch cannot read the CPU's flags"
    if not (found := [flag for flag in _CPU_FLAGS[name] if flag in flags]):
        return "emulated", f"has no {name} instructions"
    if not _onednn_runs(name):
        return "emulated", f"has {found[0]}, but oneDNN is switched off or does not use it"
    return "native", f"has {found[0]}"


def _cpu_flags() -> set[str] | None:
    if hasattr(torch.cpu, "get_capabilities"):
        return {name for name, present in torch.cpu.get_capabilities().items() if present is True}
    with suppress(OSError), open("/proc/cpuinfo") as lines:
        return next((set(line.split()) for line in lines if line.startswith(("flags", "Features"))), None)
    return None


def _onednn_runs(name: str) -> bool:
    onednn: Any = torch.backends.mkldnn
    return bool(onednn.is_available() and onednn.enabled and onednn_supports(name))


# In the order in which `device=None` looks for one.
_BACKENDS: dict[str, Callable[[int], dict[str, Support]]] = {
    "cuda": _cuda,
    "xpu": _xpu,
    "npu": _npu,
    "hpu": _hpu,
    "mps": _mps,
    "xla": _xla,
    "cpu": _cpu,
}
