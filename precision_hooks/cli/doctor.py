"""What this machine's devices can do, by their properties and by measurement."""

import platform
import time
from importlib import metadata
from typing import Any

import torch

from .. import __version__
from ..policy.devices import Device, available_devices, device_support
from ..policy.matmul import current_level, flag_clash
from ..policy.resolve import autocast_off, resolve_precision

_TIMED = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16, "fp64": torch.float64}
_PACKAGES = ("lightning", "pytorch-lightning", "accelerate", "transformers", "deepspeed")
_SECONDS_PER_DTYPE = 0.1


def examine() -> dict[str, Any]:
    return {
        "versions": _versions(),
        "matmul_precision": current_level(),
        "tf32_flag_clash": flag_clash(),
        "devices": {str(device): _examine(device) for device in available_devices()},
    }


def render(found: dict[str, Any]) -> str:
    lines = [", ".join(f"{name} {version}" for name, version in found["versions"].items())]
    lines.append(f"float32 matmul level: {found['matmul_precision']}")
    if getter := found["tf32_flag_clash"]:
        lines.append(f"torch's old and new TF32 flags clash: {getter} raises. set_float32_matmul_precision mends it.")
    else:
        lines.append("torch's old and new TF32 flags agree")
    for name, device in found["devices"].items():
        lines += ["", name]
        times = device.get("matmul_ms", {})
        for kind, support in device["support"].items():
            speed = f"{times[kind] / times['fp32']:.2f}x the time of fp32" if kind in times else ""
            lines.append(f"  {kind:5} {support['level']:12} {speed:26} {support['reason']}")
        if "error" in device:
            lines.append(f"  it could not be measured: {device['error']}")
        else:
            lines.append(f"  a float32 matmul of size {device['matmul_size']} takes {times['fp32']:.3g} ms")
            lines.append(f"  and keeps {device['float32_mantissa_bits']} of 23 mantissa bits")
            lines.append(f'  "auto" picks {device["auto"]}')
    return "\n".join(lines)


def mantissa_bits(device: Device) -> int:
    """Multiply 1 + 2^-k by the identity, and count the k that come back exactly."""
    exact = (1 + 2.0 ** -torch.arange(1, 24, dtype=torch.float32)).repeat(512, 23)[:, :512].to(str(device))
    with autocast_off(device.type):
        product = exact @ torch.eye(512, dtype=torch.float32, device=str(device))
    return int((product == exact)[0, :23].sum())


def _examine(device: Device) -> dict[str, Any]:
    support = device_support(device)
    size = 256 if device.type == "cpu" else 2048
    found: dict[str, Any] = {"support": {name: vars(answer) for name, answer in support.items()}}
    try:
        runnable = [name for name in _TIMED if name == "fp32" or support[name].level in ("native", "emulated")]
        return found | {
            "matmul_size": size,
            "matmul_ms": {name: _milliseconds(_TIMED[name], device, size) for name in runnable},
            "float32_mantissa_bits": mantissa_bits(device),
            "auto": str(resolve_precision("auto", device)),
        }
    except RuntimeError as error:  # such as a card whose memory is taken
        return found | {"error": str(error).partition("\n")[0]}


def _milliseconds(dtype: torch.dtype, device: Device, size: int) -> float:
    """The best of a few. Reading a value waits for any kind of device."""
    matrix = torch.full((size, size), 1 / size, dtype=dtype, device=str(device))
    (matrix @ matrix)[0, 0].item()
    times: list[float] = []
    while len(times) < 2 or (sum(times) < _SECONDS_PER_DTYPE and len(times) < 20):
        start = time.perf_counter()
        (matrix @ matrix)[0, 0].item()
        times.append(time.perf_counter() - start)
    return 1000 * min(times)


def _versions() -> dict[str, str]:
    versions = {"precision-hooks": __version__, "python": platform.python_version(), "torch": str(torch.__version__)}
    versions |= {name: str(version) for name in ("cuda", "hip") if (version := getattr(torch.version, name))}
    for package in _PACKAGES:
        try:
            versions[package] = metadata.version(package)
        except metadata.PackageNotFoundError:
            continue
    return versions | {"platform": platform.platform()}
