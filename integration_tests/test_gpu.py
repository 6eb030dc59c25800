"""What only a CUDA device can show. These need torch, pytest and Accelerate, and no network: `make test-gpu`."""

import os

import pytest
import torch
from torch import nn

from precision_hooks import guard_accelerator, resolve_precision, set_float32_matmul_precision, verify_bf16_support
from precision_hooks.cli.doctor import mantissa_bits
from precision_hooks.policy.devices import Device
from tests.support import BF16, Net, adamw, finding, own_faults, points, python, rules, squared_error

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")]


def is_ampere():
    return not torch.version.hip and torch.cuda.get_device_capability(0) >= (8, 0)


def train(net, mode, steps, *, guarded=True, loss=squared_error, optimizer=None, each_step=None, **options):
    from accelerate import Accelerator

    accelerator, losses = Accelerator(mixed_precision=mode), []
    guard = guard_accelerator(accelerator, fail_on="never", **options) if guarded else None
    net, stepper = accelerator.prepare(net.cuda(), (optimizer or adamw(fused=True))(net.parameters()))
    batch = [tensor.cuda() for tensor in points(1)[0]]
    for step in range(steps):
        if each_step:
            each_step(step)
        accelerator.backward(value := loss(net, batch))
        stepper.step()
        stepper.zero_grad()
        losses.append(value.detach())
    if each_step:
        each_step(None)
    if guard:
        guard.close()
        assert not own_faults(guard.report)
    return torch.stack(losses).tolist(), guard and guard.report


def test_native_bf16_follows_the_card():
    assert verify_bf16_support("cuda:0") == torch.cuda.is_bf16_supported(including_emulation=False)
    assert (str(resolve_precision("auto", "cuda:0")) == "bf16-mixed") == verify_bf16_support("cuda:0")


@pytest.mark.parametrize("level", ["highest", "high"])
def test_real_tf32_levels(level):
    with set_float32_matmul_precision(level):
        assert mantissa_bits(Device("cuda", 0)) == (10 if level == "high" and is_ampere() else 23)


@pytest.mark.parametrize("mode", ["bf16", "fp16"])
def test_a_sound_run_is_quiet_and_bit_equal(mode):
    def run(guarded):
        torch.manual_seed(0)
        loss = lambda n, b: nn.functional.cross_entropy(n(b[0]), torch.arange(32, device="cuda"))  # noqa: E731
        net = nn.Sequential(nn.Linear(8, 64), nn.Dropout(0.2), nn.Linear(64, 2048))
        losses, report = train(net, mode, 30, guarded=guarded, loss=loss)
        return (losses, torch.cuda.get_rng_state().tolist()), report

    guarded, report = run(True)
    assert guarded == run(False)[0] and (rules(report), report.not_checked) == ([], [])


def test_fp16_overflow_under_a_scaler():
    net = Net()
    net.up.weight.data *= 3e5
    report = train(net, "fp16", 40)[1]
    assert rules(report) == ["non-finite", "loss-scale-collapse"] and finding(report, "non-finite").names == ("up",)


def test_lost_updates_with_a_fused_optimizer():
    loss = lambda n, b: squared_error(n, (b[0].to(BF16), b[1]))  # noqa: E731
    report = train(Net().to(BF16), "no", 4, loss=loss, optimizer=adamw(1e-5, fused=True))[1]
    assert "norm.weight" in finding(report, "lost-updates").names


@pytest.mark.parametrize("mode", ["bf16", "fp16"])
def test_later_steps_never_wait_for_the_device(mode):
    def forbid_waiting(step):
        torch.cuda.set_sync_debug_mode("error" if step is not None and 45 <= step < 95 else "default")

    try:
        assert rules(train(Net(), mode, 99, each_step=forbid_waiting)[1]) == []
    finally:
        forbid_waiting(None)


def test_no_stray_context():
    """Neither the import nor a query makes one. Work on the last card leaves the others without."""
    script = """
import torch, precision_hooks as hooks
last = torch.cuda.device_count() - 1
contexts = lambda: [card for card in range(last + 1) if torch._C._cuda_hasPrimaryContext(card)]
hooks.PrecisionError, hooks.guard_accelerator
assert not torch.cuda.is_initialized()
hooks.device_support(f"cuda:{last}")
assert contexts() == [], contexts()
hooks.resolve_precision("auto", f"cuda:{last}")
assert set(contexts()) <= {last}, contexts()
"""
    result = python("-c", script, env={"CUDA_VISIBLE_DEVICES": os.environ.get("CUDA_VISIBLE_DEVICES")})
    assert result.returncode == 0, result.stderr
