"""An error needs proof: runs that look like a fault and are sound, each beside the fault that it looks like."""

import threading
import warnings

import optimi
import pytest
import torch
import torch.nn.functional as F
from accelerate import Accelerator
from torch import nn
from torch.utils.checkpoint import checkpoint

from integration_tests.support import Task, fit, fp16_plugin, loader, loop, trainer_with
from precision_hooks import PrecisionError, PrecisionGuard, PrecisionWarning, guard_accelerator, guard_model
from tests.support import BF16, FP16, FP32, Net, adamw, finding, points, rules, sgd, squared_error, unmoved, weights

MIXED = {"precision": "bf16-mixed"}


def severities(report):
    return [(found.rule, found.severity) for found in report.findings if found.rule != "emulated-precision"]


# param-dtype


@pytest.mark.parametrize(("kahan", "expected"), [(True, []), (False, ["param-dtype"])])
def test_an_optimizer_that_compensates(kahan, expected):
    optimizer = lambda params: optimi.AdamW(params, 1e-4, kahan_sum=kahan, triton=False)  # noqa: E731
    assert rules(loop(Net().to(BF16), points(4), "bf16", optimizer=optimizer).report) == expected


def pair(dtype=BF16):
    return nn.ModuleDict({"student": Net(), "teacher": Net().to(dtype)})


def distil(nets, batch, frozen=True):
    with torch.set_grad_enabled(not frozen):
        target = nets.teacher(batch[0].to(nets.teacher.up.weight.dtype))
    return squared_error(nets.student, (batch[0], target))


@pytest.mark.also_on_cuda
@pytest.mark.parametrize("dtype", [BF16, FP16])
def test_a_teacher_that_nobody_froze(dtype):
    settings = MIXED if dtype == BF16 else {"plugins": fp16_plugin()}
    assert rules(fit(Task(pair(dtype), distil), points(4), **settings)) == []


@pytest.mark.also_on_cuda
def test_16_bit_weights_that_get_a_gradient_stop_the_run_before_its_first_update():
    task = Task(pair(), lambda nets, batch: distil(nets, batch, frozen=False))
    before = weights(task)
    with pytest.raises(PrecisionError) as caught:
        trainer_with(PrecisionGuard(), **MIXED).fit(task, loader(points(4)))
    assert all(name.startswith("net.teacher.") for name in finding(caught.value.report, "param-dtype").names)
    assert unmoved(before, task.cpu()) == 1


def test_a_second_optimizer_is_stopped_before_its_own_first_update():
    accelerator, first, second = Accelerator(cpu=True, mixed_precision="bf16"), Net(), Net().to(BF16)
    before = weights(second)
    with pytest.raises(PrecisionError, match="param-dtype"), guard_accelerator(accelerator):
        *nets, one, other = accelerator.prepare(first, second, sgd(9)(first.parameters()), sgd(9)(second.parameters()))
        for net, optimizer in zip(nets, (one, other), strict=True):
            accelerator.backward(squared_error(net, points(1)[0]))
            optimizer.step()
    assert unmoved(before, second) == 1


@pytest.mark.parametrize("framework", ["lightning", "accelerate"])
def test_a_first_step_that_dies_is_told_with_its_likely_cause(framework):
    net = Net()
    net.head.to(BF16)
    with pytest.warns(PrecisionWarning, match=r"error\[param-dtype\]"), pytest.raises(RuntimeError, match="same dtype"):
        if framework == "lightning":
            net.head._apply = lambda function: net.head
            trainer_with(PrecisionGuard()).fit(Task(net), loader(points(2)))
        else:
            accelerator = Accelerator(cpu=True)
            with guard_accelerator(accelerator, precision="32-true"):
                accelerator.prepare(net, sgd()(net.parameters()))[0](points(1)[0][0])


@pytest.mark.parametrize(("size", "severity"), [(1, "warning"), (1000, "error")])
def test_wider_weights(size, severity):
    net = Net()
    net.extra = nn.Parameter(torch.ones(size, dtype=torch.float64))
    report = fit(Task(net, lambda net, batch: squared_error(net, batch) * net.extra.mean()), points(2))
    assert severities(report) == [("param-dtype", severity)]


# non-finite


def with_empty_mask(net, batch):
    out = net(batch[0]).float()
    return 300 * F.mse_loss(out, batch[1]) + out[out.detach() > 1e9].mean()


@pytest.mark.also_on_cuda
@pytest.mark.parametrize("scaled", [False, True])
def test_a_nan_loss_that_spoils_nothing_only_warns(scaled):
    report = fit(Task(Net(), with_empty_mask), points(4), **({"plugins": fp16_plugin()} if scaled else {}))
    assert severities(report) == [("non-finite", "warning")]


def test_an_overflow_under_a_scaler_is_still_an_error():
    net = Net()
    net.up.weight.data *= 3e5
    assert severities(fit(Task(net), points(3), plugins=fp16_plugin())) == [("non-finite", "error")]


def test_a_float16_loss_that_is_scaled_by_hand_may_overflow():
    accelerator, net, scale = Accelerator(cpu=True), Net().half(), 2.0**17
    with guard_accelerator(accelerator) as guard:
        net, optimizer = accelerator.prepare(net, sgd(0.5)(net.parameters()))
        for x, _ in points(12, FP16):
            optimizer.zero_grad()
            ((net(x) - 5).abs().mean() * scale).backward()
            if all(p.grad.div_(scale).isfinite().all() for p in net.parameters()):
                optimizer.step()
            else:
                scale /= 2
    assert scale < 2**15 and rules(guard.report) == []


def test_a_scaled_loss_may_go_to_a_gradient_penalty_first():
    net, scaler = Net(), torch.amp.GradScaler("cpu", 256.0)
    optimizer = sgd(0.01)(net.parameters())
    with guard_model(net, optimizer) as guard:
        for x, _ in points(4):
            optimizer.zero_grad()
            with torch.autocast("cpu", FP16):
                scaled = scaler.scale(net(x).float().square().mean())
            (slope,) = torch.autograd.grad(scaled, net.up.weight, create_graph=True)
            (scaled + slope.square().mean() / scaler.get_scale()).backward()
            scaler.step(optimizer)
            scaler.update()
    assert guard.report.precision == "16-mixed" and rules(guard.report) == []


def test_the_tensor_given_to_backward_need_not_be_a_loss():
    def loss(net, batch):
        logits = net(batch[0]).masked_fill(torch.arange(6) > 3, -torch.inf)
        cut = logits.detach().requires_grad_()
        value = F.cross_entropy(cut, torch.zeros(32).long())
        logits.backward(torch.autograd.grad(value, cut, retain_graph=True))
        return value

    assert rules(loop(nn.Linear(8, 6), points(4), "bf16", loss=loss).report) == []


# stale-optimizer


class Masters(torch.optim.SGD):
    """Float32 masters that get no gradient before the step, kept one for each tensor or flat."""

    def __init__(self, params, flat):
        self.low, self.flat = params, flat
        masters = [nn.utils.parameters_to_vector(params)] if flat else params
        self.high = [p.detach().float().requires_grad_() for p in masters]
        super().__init__(self.high, lr=1e-6)

    def step(self, closure=None):
        gradients = [torch.zeros_like(p) if p.grad is None else p.grad for p in self.low]
        for high, gradient in zip(
            self.high, [torch.cat([g.flatten() for g in gradients])] if self.flat else gradients, strict=True
        ):
            high.data.sub_(1e-5 * gradient)
        values = self.high[0].split([p.numel() for p in self.low]) if self.flat else self.high
        for low, high in zip(self.low, values, strict=True):
            low.data.copy_(high.view_as(low))
            low.grad = None


@pytest.mark.parametrize("flat", [False, True])
def test_masters_however_they_are_kept_and_an_idle_expert(flat):
    net = Net().to(BF16)
    net.idle_expert = nn.Linear(8, 32).to(BF16)
    assert rules(loop(net, points(4, BF16), optimizer=lambda params: Masters(params, flat)).report) == []


def test_a_stale_optimizer_beside_a_parameter_that_trains_outside_the_model():
    net, temperature = Net(), nn.Parameter(torch.ones(()))
    early = adamw()([*net.parameters(), temperature])
    net.head = nn.Linear(32, 1)
    run = loop(net, points(4), loss=lambda n, b: squared_error(n, b) * temperature, optimizer=lambda _: early)
    assert severities(run.report) == [("stale-optimizer", "error")]


# Other models in the process


@pytest.mark.parametrize("prepared", [False, True])
@pytest.mark.parametrize("when", ["first", "between"])
def test_a_side_model_is_not_judged_and_does_not_use_up_the_watch(when, prepared):
    def side_steps(number):
        for batch in points(number):
            (squared_error(side, batch) * torch.nan).backward()
            side_optimizer.step()

    accelerator, side, net = Accelerator(cpu=True, mixed_precision="bf16"), Net(), Net()
    side_optimizer, optimizer = sgd()(side.parameters()), sgd()(net.parameters())
    with guard_accelerator(accelerator, fail_on="never") as guard:
        net = accelerator.prepare(net)
        side_optimizer = accelerator.prepare(side_optimizer) if prepared else side_optimizer
        side_steps(5 * (when == "first"))
        for step, batch in enumerate(points(4)):
            accelerator.backward(squared_error(net, batch) + (torch.arange(4096).to(BF16).mean() if step == 2 else 0))
            side_steps(2 * (when == "between"))
            optimizer.step()
    assert (rules(guard.report), guard.report.not_checked) == (["integers-rounded"], [])


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_model_that_is_checkpointed_whole_is_still_ours(reentrant):
    def loss(net, batch):
        return checkpoint(net, batch[0].clone().requires_grad_(), use_reentrant=reentrant).sum() / 0

    assert severities(loop(Net(), points(3), loss=loss).report) == [("non-finite", "error")]


# precision-ignored


class HiddenKernel(torch.autograd.Function):
    """As a Triton kernel does, it computes where no mode sees it."""

    @staticmethod
    def forward(context, x):
        return torch.from_numpy(x.detach().numpy() * 2)

    @staticmethod
    def backward(context, gradient):
        return gradient * 2


def on_a_thread(net, x):
    results = []
    thread = threading.Thread(target=lambda: results.append(torch.autocast("cpu", BF16)(net.up)(x)))
    thread.start()
    thread.join(60)
    return results[0].float()


@pytest.mark.parametrize(
    ("features", "expected"),
    [
        (lambda net, x: net.up(x), [("precision-ignored", "error")]),
        (lambda net, x: HiddenKernel.apply(net.up(x)), [("precision-ignored", "warning")]),
        (on_a_thread, []),
    ],
    ids=["nothing hidden", "kernel", "thread"],
)
def test_ops_that_may_be_hidden(features, expected):
    loss = lambda net, batch: net.head(features(net, batch[0])).square().mean()  # noqa: E731
    assert severities(loop(Net(), points(4), "bf16", loss=loss).report) == expected


def test_training_under_no_grad():
    accelerator, net = Accelerator(cpu=True, mixed_precision="bf16"), nn.Linear(8, 1, bias=False)
    with guard_accelerator(accelerator) as guard:
        net, optimizer = accelerator.prepare(net, sgd()(net.parameters()))
        for x, _ in points(4):
            y = x @ torch.ones(8, 1)
            with torch.no_grad():
                net.weight.grad = (net(x) - y).mul(x).mean(0, keepdim=True)
            optimizer.step()
    assert rules(guard.report) == [] and "no backward pass was seen" in " ".join(guard.report.not_checked)


class BaseAndAdapters(nn.Module):
    """One matmul of the given width in bfloat16, and four small ones in float32."""

    def __init__(self, width):
        super().__init__()
        self.base = nn.Linear(8, width).to(BF16).requires_grad_(False)
        self.adapters = nn.Sequential(*(nn.Linear(8, 8) for _ in range(3)), nn.Linear(8, 1))

    def forward(self, x):
        return self.adapters(x + self.base(x.to(BF16)).mean())


@pytest.mark.parametrize(("width", "name"), [(256, "bf16-mixed"), (8, "32-true")])
def test_the_size_of_matmuls_decides_and_not_their_number(width, name):
    assert loop(BaseAndAdapters(width), points(4)).report.precision == name
    report = loop(BaseAndAdapters(width), points(4), options={"precision": "32-true"}).report
    assert severities(report) == [("precision-ignored", "error")] * (name != "32-true")


@pytest.mark.parametrize(
    "options", [{}, {"fp32_ops": "conv1d"}, {"keep_fp32": "typo"}, {"keep_fp32": "table"}], ids=str
)
def test_neither_a_warning_nor_an_idle_option_hides_an_error(options):
    net = nn.Sequential(nn.Linear(8, 1)).to(BF16)
    net.table = nn.Parameter(torch.ones(3, dtype=FP32), requires_grad=False)
    loss = torch.autocast("cpu", FP16)(squared_error)
    report = loop(net, points(4), loss=loss, options={"precision": "bf16-true", **options}).report
    assert ("precision-ignored", "error") in severities(report)


def test_a_run_that_ends_under_inference_mode_leaves_no_mode():
    accelerator, net = Accelerator(cpu=True), Net()
    with guard_accelerator(accelerator), warnings.catch_warnings():
        net, optimizer = accelerator.prepare(net, sgd()(net.parameters()))
        accelerator.backward(squared_error(net, points(1)[0]))
        optimizer.step()
        with torch.inference_mode():
            accelerator.end_training()
        assert torch._C._len_torch_dispatch_stack() == 0 and torch.ones(1).add(1) == 2
