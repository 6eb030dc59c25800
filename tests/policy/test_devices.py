"""Only the CPU is real here. For other hardware, stand-ins answer torch's property queries."""

import sys
from types import SimpleNamespace as Stub

import pytest
import torch

from precision_hooks import device_support, verify_bf16_support
from precision_hooks.policy import devices
from tests.support import python

N, E, U, Q = "native", "emulated", "unsupported", "unknown"


def levels(device):
    """For bf16, fp16, fp8, fp64 and tf32."""
    return tuple(support.level for support in device_support(device).values())


def cards(monkeypatch, kind, *properties):
    module = getattr(torch, kind)
    monkeypatch.setattr(module, "is_available", lambda: True)
    monkeypatch.setattr(module, "is_initialized", lambda: False)
    monkeypatch.setattr(module, "device_count", lambda: len(properties))
    monkeypatch.setattr(module, "get_device_properties", lambda index: properties[index])


@pytest.mark.parametrize(
    ("capability", "expected"),
    [
        ((6, 1), (E, E, U, N, U)),
        ((7, 5), (E, N, U, N, U)),
        ((8, 0), (N, N, U, N, N)),
        ((8, 9), (N,) * 5),
        ((10, 0), (N,) * 5),
    ],
)
def test_cuda(capability, expected, monkeypatch):
    cards(monkeypatch, "cuda", Stub(major=capability[0], minor=capability[1]))
    assert levels("cuda") == expected


def test_the_answer_is_about_the_card_that_was_asked_for(monkeypatch):
    cards(monkeypatch, "cuda", Stub(major=7, minor=0), Stub(major=9, minor=0))
    assert [verify_bf16_support(d) for d in ("cuda:0", torch.device("cuda", 1), 1, "cuda:2", None)] == [0, 1, 1, 0, 0]
    assert verify_bf16_support("cuda:0", allow_emulated=True) and not verify_bf16_support("cuda:2", allow_emulated=True)
    monkeypatch.setenv("LOCAL_RANK", "1")
    assert verify_bf16_support() and verify_bf16_support("cuda")


@pytest.mark.parametrize(
    ("arch", "rocm", "expected"),
    [
        ("gfx906", "6.2", (E, E, U, Q, U)),
        ("gfx90a:sramecc+:xnack-", "6.2", (N, N, U, N, U)),
        ("gfx942", "6.2", (N,) * 5),
        ("gfx950", "6.4", (N, N, U, N, N)),
        ("gfx1030", "6.4", (E, E, U, Q, U)),
        ("gfx1201", "6.3.1", (N, N, N, Q, U)),
        ("gfx1500", "9.0", (Q,) * 5),
    ],
)
def test_rocm(arch, rocm, expected, monkeypatch):
    cards(monkeypatch, "cuda", Stub(gcnArchName=arch, major=9, minor=0))
    monkeypatch.setattr(torch.version, "hip", rocm)
    assert levels("cuda") == expected


@pytest.mark.parametrize(("matrix", "expected"), [(True, (N, N, Q, U, N)), (False, (E, N, Q, U, U))])
def test_xpu(matrix, expected, monkeypatch):
    cards(monkeypatch, "xpu", Stub(has_subgroup_matrix_multiply_accumulate=matrix, has_fp16=True, has_fp64=False))
    assert levels("xpu") == expected


@pytest.mark.parametrize(("chip", "macos", "bf16"), [("Apple M4 Max", 15, N), ("Apple M2", 14, E), ("Apple M3", 13, U)])
def test_mps(chip, macos, bf16, monkeypatch):
    stub = Stub(is_available=lambda: True, get_name=lambda: chip, is_macos_or_newer=lambda major, minor: macos >= major)
    monkeypatch.setattr(torch.backends, "mps", stub)
    assert levels("mps") == (bf16, N, Q, U, Q)


@pytest.mark.parametrize(
    ("kind", "queries", "expected"),
    [
        ("npu", {"is_bf16_supported": lambda: True}, (N, N, Q, U, U)),
        ("npu", {"is_bf16_supported": lambda: False}, (U, N, Q, U, U)),
        ("npu", {}, (Q,) * 5),
        ("hpu", {"get_device_name": lambda: "GAUDI"}, (N, U, U, U, Q)),
        ("hpu", {"get_device_name": lambda: "GAUDI2"}, (N, N, N, U, Q)),
    ],
)
def test_plug_in_backends(kind, queries, expected, monkeypatch):
    monkeypatch.setattr(torch, kind, Stub(is_available=lambda: True, **queries), raising=False)
    assert levels(kind) == expected


@pytest.mark.parametrize(("kind", "bf16"), [("TPU", N), ("CPU", Q)])
def test_xla(kind, bf16, monkeypatch):
    monkeypatch.setitem(sys.modules, "torch_xla", Stub())
    monkeypatch.setitem(sys.modules, "torch_xla.runtime", Stub(device_type=lambda: kind))
    assert levels("xla")[0] == bf16


@pytest.mark.parametrize(
    ("flags", "onednn", "cap", "expected"),
    [
        ({"avx2"}, True, "", (E, E)),
        ({"avx512_bf16"}, True, "", (N, E)),
        ({"amx_bf16", "avx512_fp16"}, True, "", (N, N)),
        ({"amx_bf16", "avx512_fp16"}, False, "", (E, E)),
        ({"avx512_bf16"}, True, "avx512_core", (E, E)),
        ({"sve_bf16", "fp16_arith"}, True, "", (N, N)),
        (None, True, "", (Q, Q)),
    ],
)
def test_x86_and_arm(flags, onednn, cap, expected, monkeypatch):
    monkeypatch.setattr(devices, "_cpu_flags", lambda: flags)
    monkeypatch.setattr(devices, "_onednn_runs", lambda name: onednn)
    monkeypatch.setenv("ONEDNN_MAX_CPU_ISA", cap)
    assert levels("cpu")[:2] == expected


def test_the_real_queries_of_this_cpu():
    assert devices._cpu_flags() and devices._onednn_runs("bf16") in (True, False) and levels("cpu")[0] in (N, E)


def test_absent_and_wrong_devices():
    assert levels("hpu") == levels("npu:3") == (U,) * 5 and levels("meta") == (Q,) * 5
    with pytest.raises(ValueError, match="Did you mean 'cuda'"):
        device_support("cdua")


def test_real_emulation():
    script = """
import torch, accelerate, precision_hooks as hooks
assert (torch.ones(8, 8).bfloat16() @ torch.ones(8, 8).bfloat16())[0, 0] == 8
print(hooks.verify_bf16_support("cpu"), hooks.verify_bf16_support("cpu", allow_emulated=True))
print(hooks.resolve_precision("auto", "cpu"), hooks.resolve_precision("bf16", "cpu"))
accelerator = accelerate.Accelerator(cpu=True, mixed_precision="bf16")
with hooks.guard_accelerator(accelerator):
    accelerator.prepare(torch.nn.Linear(1, 1))
"""
    result = python("-c", script, env={"ONEDNN_MAX_CPU_ISA": "AVX2"})
    assert result.stdout == "False True\n32-true bf16-mixed\n"
    assert "cpu (emulated)" in result.stderr and result.stderr.count("warning[emulated-precision]") == 1
