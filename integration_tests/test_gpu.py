"""Where a run on one CUDA card differs from one on a CPU. These need torch, pytest and Accelerate, and no network."""

import os
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from accelerate import Accelerator
from torch import nn

from precision_hooks import guard_accelerator, resolve_precision, set_float32_matmul_precision, verify_bf16_support
from precision_hooks.cli.doctor import mantissa_bits
from precision_hooks.policy.devices import Device
from tests.support import (
    BF16,
    FP16,
    Net,
    adamw,
    finding,
    free_port,
    own_faults,
    points,
    python,
    random_states,
    rules,
    sgd,
    squared_error,
    unmoved,
    weights,
)

pytestmark = [pytest.mark.gpu, pytest.mark.filterwarnings("ignore::precision_hooks.PrecisionWarning")]


def is_ampere():
    return not torch.version.hip and torch.cuda.get_device_capability(0) >= (8, 0)


def train(net, mode, steps, *, guarded=True, loss=squared_error, optimizer=None, each_step=None, **options):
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


@pytest.mark.gpu(real="TF32 kernels")
@pytest.mark.parametrize("level", ["highest", "high"])
def test_real_tf32_levels(level):
    with set_float32_matmul_precision(level):
        assert mantissa_bits(Device("cuda", 0)) == (10 if level == "high" and is_ampere() else 23)


@pytest.mark.parametrize("mode", ["bf16", "fp16"])
def test_a_sound_run_is_quiet_and_bit_equal(mode):
    def run(guarded):
        torch.manual_seed(0)
        loss = lambda n, b: F.cross_entropy(n(b[0]), torch.arange(32, device="cuda"))  # noqa: E731
        net = nn.Sequential(nn.Linear(8, 64), nn.Dropout(0.2), nn.Linear(64, 2048))
        losses, report = train(net, mode, 30, guarded=guarded, loss=loss)
        return (losses, random_states()), report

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
def test_later_steps_never_wait_for_the_device(mode, monkeypatch):
    waits = []

    def forbid_waiting(step):
        torch.cuda.set_sync_debug_mode("error" if step is not None and 45 <= step < 95 else "default")
        if step == 45:  # the debug mode does not cover events
            monkeypatch.setattr(torch.cuda.Event, "synchronize", lambda event: waits.append(event))
        elif step == 95:
            monkeypatch.setattr(torch.cuda.Event, "synchronize", synchronize)

    synchronize = torch.cuda.Event.synchronize

    try:
        assert (rules(train(Net(), mode, 99, each_step=forbid_waiting)[1]), waits) == ([], [])
    finally:
        forbid_waiting(None)


@pytest.mark.parametrize(
    ("level", "allow_tf32", "expected"),
    [
        ("highest", True, "high"),
        ("high", False, "highest"),
        ("medium", False, "highest"),
    ],
)
def test_the_cards_own_tf32_flag_is_reported(level, allow_tf32, expected):
    torch.set_float32_matmul_precision(level)
    torch.backends.cuda.matmul.allow_tf32 = allow_tf32
    assert train(Net(), "no", 4)[1].matmul_precision == expected


def test_drift_of_the_cards_tf32_flag_alone():
    def library(step):
        if step == 6:
            torch.backends.cuda.matmul.allow_tf32 = False

    torch.set_float32_matmul_precision("medium")
    assert rules(train(Net(), "no", 9, each_step=library)[1]) == ["precision-drift"]


def train_with_own_scaler(net, optimizer, steps, clip=False, scale=2.0**12):
    """A scaler leaves it to a fused optimizer to unscale, so the gradients are still scaled when its step begins."""
    accelerator, scaler = Accelerator(), torch.amp.GradScaler("cuda", init_scale=scale)
    batch = [tensor.cuda() for tensor in points(1)[0]]
    with guard_accelerator(accelerator, fail_on="never") as guard:
        net = accelerator.prepare(net)
        optimizer = optimizer(net.parameters())
        for _ in range(steps):
            with torch.autocast("cuda", FP16):
                loss = squared_error(net, batch)
            scaler.scale(loss).backward()
            if clip == "unscaled":
                scaler.unscale_(optimizer)
            if clip:
                nn.utils.clip_grad_norm_(net.parameters(), 1.0)
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad()
    assert not own_faults(guard.report)
    return guard.report


@pytest.mark.parametrize(("clip", "expected"), [(False, []), ("unscaled", []), ("scaled", ["scaled-clip"])])
def test_clipping_for_a_fused_optimizer_under_a_scaler(clip, expected):
    report = train_with_own_scaler(Net(), adamw(fused=True), 8, clip)
    assert (rules(report), report.not_checked) == (expected, [])


@pytest.mark.parametrize(
    "scale",
    [
        1.0,
        2.0**12,
    ],
)
def test_lost_updates_with_a_fused_optimizer_under_a_scaler(scale):
    net = Net().half()
    before = weights(net)
    report = train_with_own_scaler(net, sgd(1e-4, fused=True), 8, scale=scale)
    assert unmoved(before, net, "norm.weight") == 1
    assert "norm.weight" in finding(report, "lost-updates").names


@pytest.fixture
def one_rank():
    """On one rank a reduction changes nothing, so torch's fake backend is exact. gloo cannot take simulated tensors."""
    from torch.testing._internal.distributed.fake_pg import FakeStore

    dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=1)
    with mock.patch.dict(os.environ, MASTER_ADDR="127.0.0.1", MASTER_PORT=free_port()):  # Lightning adds more
        yield
    dist.destroy_process_group()


@pytest.mark.filterwarnings("ignore:FSDP is switching")
@pytest.mark.parametrize(
    "loss_dtype",
    [
        torch.float32,
        FP16,
    ],
    ids=["float32", "float16"],
)
def test_fsdp_with_its_own_scaler(loss_dtype, one_rank):
    """That scaler keeps a float16 loss in float16, so the scaled loss is inf until the scale has settled."""
    from torch.distributed.fsdp import FullyShardedDataParallel, MixedPrecision
    from torch.distributed.fsdp.sharded_grad_scaler import ShardedGradScaler

    net = FullyShardedDataParallel(Net(), device_id=0, mixed_precision=MixedPrecision(FP16, FP16, FP16))
    optimizer, scaler, losses = adamw()(net.parameters()), ShardedGradScaler(), []
    x = points(1)[0][0].cuda()
    with guard_accelerator(accelerator := Accelerator(), fail_on="never") as guard:
        net = accelerator.prepare_model(net, evaluation_mode=True)  # it is wrapped already
        for _ in range(20):
            loss = (net(x).to(loss_dtype) - 20).abs().mean()
            scaler.scale(loss).backward()
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad()
            losses.append(loss.item())
    assert losses[-1] < 0.9 * losses[0] and guard.report.models
    assert (rules(guard.report), own_faults(guard.report)) == ([], [])


@pytest.mark.parametrize(
    "precision",
    [
        "bf16-mixed",
        "bf16-true",
        "16-mixed",
    ],
)
def test_fsdp_under_lightning(precision, one_rank):
    strategies = pytest.importorskip("lightning.pytorch.strategies")
    from integration_tests.support import Task, fit

    task = Task(Net(), lambda net, batch: (net(batch[0]) - 20).abs().mean().to(FP16), adamw(3e-2))
    report = fit(task, points(12), precision=precision, strategy=strategies.FSDPStrategy())
    assert task.losses[-1] < 0.9 * task.losses[0]
    assert (report.precision, report.policy["engine"], rules(report)) == (precision, "FSDP1", [])


class Fp8Matmul(torch.autograd.Function):
    """`x @ weight.T` as fp8 libraries do it."""

    @staticmethod
    def forward(context, x, weight):
        context.save_for_backward(x)
        x, weight, one = x.to(torch.float8_e4m3fn), weight.to(torch.float8_e4m3fn), torch.ones((), device=x.device)
        return torch._scaled_mm(x, weight.T, one, one, out_dtype=BF16)

    @staticmethod
    def backward(context, gradient):
        return None, gradient.float().T @ context.saved_tensors[0]


class Fp8Layer(nn.Module):
    def __init__(self, has_gate):
        super().__init__()
        self.weight, self.gate = nn.Parameter(torch.randn(64, 16) / 4), nn.Linear(8, 1) if has_gate else None

    def forward(self, x):
        out = Fp8Matmul.apply(x.repeat(1, 2), self.weight)
        with torch.autocast("cuda", enabled=False):
            return out * self.gate(x).sigmoid() if self.gate else out


@pytest.mark.parametrize("has_gate", [False, True], ids=["alone", "beside a float32 gate"])
def test_scaled_mm_counts_as_a_matmul(has_gate):
    if torch.cuda.get_device_capability(0) < (8, 9):
        pytest.skip("needs the fp8 units of compute capability 8.9")
    losses, report = train(Fp8Layer(has_gate), "bf16", 6)
    assert losses[-1] < losses[0] and (rules(report), report.not_checked) == ([], [])


@pytest.mark.gpu(real="contexts")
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
