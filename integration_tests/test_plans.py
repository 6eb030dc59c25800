"""Plans as they will be applied, for training and for fp8; each against a run that uses none of that code."""

import copy
import pickle
import re
import shlex
import sys
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from integration_tests.support import Task, plain_loop, write
from integration_tests.test_recommend import RECOMMEND, nats, offset_llama, relative
from precision_hooks import PrecisionError, guard_model, recommend_precision
from precision_hooks.api.planning import setups
from precision_hooks.policy.devices import Support
from tests.support import BF16, FP16, Net, llama, points, python, reset_accelerate, rules, sentences

pytestmark = pytest.mark.filterwarnings("ignore")
MIXED = {"precisions": ["bf16-mixed"]}


def applied(plan, net):
    """A copy, with nothing but the plan's line, filter and options."""
    net = copy.deepcopy(net)
    exec(plan.cast or plan.fp8_code, {"model": net, "torch": torch})
    guard_model(net, **plan.options, fail_on="never").close()
    return net


def autocast_of(plan):
    dtype = FP16 if plan.precision.startswith("16") else BF16
    return torch.autocast("cpu", dtype, enabled=not plan.precision.endswith("true"))


def gradient_of(net, loss, scale=1.0):
    net.zero_grad()
    (loss * scale).backward()
    return torch.cat([p.grad.double().flatten() for p in net.parameters() if p.grad is not None]) / scale


def mlp(width=32, depth=3):
    return nn.Sequential(*(layer for _ in range(depth) for layer in (nn.Linear(width, width), nn.GELU())))


@pytest.mark.parametrize("precision", ["bf16-mixed", "bf16-true", "16-true"])
@pytest.mark.parametrize("stored", [torch.float32, BF16])
def test_each_plan_is_what_its_line_and_options_give(stored, precision):
    net, ids = offset_llama().to(stored), sentences(1)[0]
    exact = copy.deepcopy(net).float()(ids).logits
    found = recommend_precision(net, lambda: net(ids), tolerance=1e-5, precisions=[precision])
    assert found.best.precision == "32-true" and ("true" in precision or len(found.plans) > 2)
    for plan in found.plans:
        with autocast_of(plan):
            assert plan.error == pytest.approx(nats(applied(plan, net)(ids).logits, exact), rel=1e-3, abs=1e-6)
        assert not plan.cast or f"needs `{plan.cast}` first" in str(found)
    assert bool(found.plans[0].cast) == (precision == "16-true" or (precision, stored) == ("bf16-true", torch.float32))


@pytest.mark.parametrize("frozen", [False, True])
def test_weights_that_train_in_16_bits_get_the_cast_that_the_guard_asks_for(frozen):
    net, x = mlp(depth=6).to(BF16).requires_grad_(not frozen), torch.randn(64, 32).to(BF16)
    net[-2].requires_grad_()
    best = recommend_precision(net, lambda: net(x).float().square().mean(), gradient_tolerance=0.5, **MIXED).best
    assert (best.cast == "model.float()") != frozen
    exec(best.cast, {"model": net})
    optimizer = torch.optim.SGD([p for p in net.parameters() if p.requires_grad], 0.1)
    with guard_model(net, optimizer, **best.options) as guard:
        plain_loop(net, optimizer, [(x, x.float())] * 3, autocast=BF16)
    assert rules(guard.report) == []


def test_a_model_that_enters_autocast_itself():
    class Own(nn.Sequential):
        def forward(self, x):
            with torch.autocast("cpu", BF16):
                return super().forward(x).float()

    net, x = Own(*mlp()), torch.randn(64, 32)
    found, truth = recommend_precision(net, lambda: net(x)), relative(net(x), nn.Sequential(*net)(x))
    assert found.best.options == {"precision": "bf16-mixed"} and "own code computes in bfloat16" in str(found)
    for plan in (plan for plan in found.plans if not plan.fp32_modules):
        assert plan.error == pytest.approx(truth, rel=1e-3)
        assert ("precision-ignored" in plan.findings) == (plan.precision != "bf16-mixed")


def test_a_model_that_asserts_a_buffers_dtype_gets_only_its_weights_cast():
    class Strict(nn.Sequential):
        def forward(self, x):
            assert self.table.dtype == BF16
            return super().forward(x * self.table).float().square().mean()

    net, x = Strict(*mlp()).to(BF16), torch.randn(64, 32)
    net.register_buffer("table", torch.randn(32).to(BF16))
    found = recommend_precision(net, lambda: net(x), gradient_tolerance=0.05, **MIXED)
    exact, planned = applied(found.plans[-1], net), applied(found.best, net)
    with torch.autocast("cpu"):
        loss = planned(x)
    truth = relative(gradient_of(planned, loss), gradient_of(exact, exact(x)))
    assert found.best.precision == "bf16-mixed" and found.best.gradient_error == pytest.approx(truth, rel=1e-3)


def test_a_float64_model_needs_a_cast_for_autocast_to_reach_it():
    net, x = mlp().double(), torch.randn(64, 32).double()
    best = recommend_precision(net, lambda: net(x), **MIXED).best
    assert best.cast == "model.float()" and best.error > 1e-3


def test_a_routers_changed_choices_are_in_the_error():
    class Mixture(nn.Module):
        def __init__(self):
            super().__init__()
            self.router, self.experts = nn.Linear(32, 8), nn.ModuleList(nn.Linear(32, 32) for _ in range(8))

        def forward(self, x):
            picks = self.router(x).argmax(-1)
            return torch.stack([expert(x) for expert in self.experts], 1)[torch.arange(len(x)), picks]

    net, x = Mixture(), torch.randn(2048, 32)
    found = recommend_precision(net, lambda: net(x), tolerance=0.01, **MIXED)
    with torch.autocast("cpu"):
        real = net(x)
    assert found.plans[0].error == pytest.approx(relative(real, net(x)), rel=1e-3) and found.plans[0].error > 0.02
    assert found.best.fp32_modules == ["router"]


def test_random_numbers_are_the_same_in_the_reference():
    class Noisy(nn.Linear):
        def forward(self, x):
            y = super().forward(x)
            return F.dropout(y + torch.randn_like(y), 0.2)

    net, x = Noisy(32, 32), torch.randn(64, 32)
    assert 0.001 < recommend_precision(net, lambda: net(x), **MIXED).plans[0].error < 0.01


@pytest.mark.parametrize("runs_out", ["always", "in 16 bits", "in float16"])
def test_a_lack_of_memory_is_told_as_that(runs_out):
    def forward():
        dtype = torch.get_autocast_dtype("cpu") if torch.is_autocast_enabled("cpu") else None
        if {"always": True, "in 16 bits": dtype, "in float16": dtype == FP16}[runs_out]:
            raise RuntimeError("DefaultCPUAllocator: can't allocate memory")
        return net(x)

    net, x = Net(), torch.randn(64, 8)
    if runs_out == "in float16":
        text = str(recommend_precision(net, forward))
        assert "Memory ran out while measuring a plan in 16-mixed" in text and "does not run" not in text
    else:
        with pytest.raises(PrecisionError, match=r"memory ran out.*smaller batch"):
            recommend_precision(net, forward)


def test_lightning_gets_no_float16_on_a_cpu():
    task, x = Task(Net()), torch.randn(64, 8)
    found = recommend_precision(task, lambda: task.net(x), tolerance=1e-3)
    assert "16-mixed" not in {plan.precision for plan in found.plans} and "16-mixed was not tried" in str(found)


def test_each_plans_gradient_error_is_what_a_run_of_it_gives():
    net, ids = offset_llama(), sentences(1)[0]
    exact = gradient_of(net, net(ids, labels=ids).loss)
    before = [p.grad for p in net.parameters()]
    found = recommend_precision(net, lambda: net(ids, labels=ids), gradient_tolerance=0.012)
    assert all(p.grad is kept for p, kept in zip(net.parameters(), before, strict=True))
    assert found.best.gradient_error <= 0.012 < found.plans[0].gradient_error and "gradient's error" in str(found)
    for plan in found.plans[:-1]:
        with autocast_of(plan):
            loss = (planned := applied(plan, net))(ids, labels=ids).loss
        scales = [2.0**power for power in range(16, 0, -1)] if plan.precision == "16-mixed" else [1.0]
        runs = (torch.autograd.grad(loss * s, list(planned.parameters()), retain_graph=True) for s in scales)
        flat = (torch.cat([g.double().flatten() for g in run]) / s for run, s in zip(runs, scales, strict=True))
        real = next(gradient for gradient in flat if gradient.isfinite().all())
        assert plan.gradient_error == pytest.approx(relative(real, exact), rel=1e-3)


def test_candidates_come_from_where_the_gradients_error_comes_in():
    class Sloppy(torch.autograd.Function):
        @staticmethod
        def forward(context, x):
            return x.clone()

        @staticmethod
        def backward(context, gradient):
            offset = 100 * gradient.abs().max()
            return (gradient + offset) - offset

    class Layer(nn.Linear):
        def forward(self, x):
            return Sloppy.apply(super().forward(x))

    net, x = (
        nn.Sequential(*(nn.Linear(32, 32, bias=False) for _ in range(7)), Layer(32, 32, bias=False)),
        torch.randn(64, 32),
    )
    found = recommend_precision(net, lambda: (net(x).float() - x).square().mean(), gradient_tolerance=0.03, **MIXED)
    assert found.plans[0].gradient_error > 0.1 and found.best.float32_flops == 1 / 8


@pytest.mark.parametrize(
    ("forward", "settings", "message"),
    [
        (lambda net, x: net(x), {}, r"must return the loss.*shape \[64, 1\]"),
        (lambda net, x: net(x).sum().item(), {}, "must return the loss.*float"),
        (lambda net, x: net(x).sum().detach(), {}, "has no gradient"),
        (lambda net, x: 0 * net(x).sum(), {}, "all zero"),
        (None, {"gradient_tolerance": 0}, "gradient_tolerance must be a number above 0"),
    ],
)
def test_bad_input_for_gradients(forward, settings, message):
    net, x = Net(), torch.randn(64, 8)
    with pytest.raises(PrecisionError, match=message):
        recommend_precision(net, lambda: forward(net, x), **{"gradient_tolerance": 0.1} | settings)
    assert all(p.grad is None for p in net.parameters())


def wide_llama(**config):
    pytest.importorskip("torchao")
    return llama(hidden_size=64, intermediate_size=64, use_cache=False, initializer_range=0.1, **config).eval()


def test_each_fp8_plan_is_what_torchao_and_its_printed_filter_give():
    convert_to_float8_training = pytest.importorskip("torchao.float8").convert_to_float8_training

    net, ids = wide_llama(num_hidden_layers=3), sentences(1)[0]
    exact, classes = net(ids).logits, list(map(type, net.modules()))
    found = recommend_precision(net, lambda: net(ids), precisions=["fp8"])
    plans = [plan for plan in found.plans if plan.precision == "fp8"]
    assert list(map(type, net.modules())) == classes and len(plans) > 2 and found.best is plans[0]
    assert [plan.fp8_flops for plan in plans] == sorted((plan.fp8_flops for plan in plans), reverse=True)
    assert found.best.fp8_code in str(found) and "module_filter_fn" in found.to_html()
    for plan in plans:
        converted = convert_to_float8_training(
            copy.deepcopy(net), module_filter_fn=pickle.loads(pickle.dumps(plan.module_filter_fn))
        )
        with torch.autocast("cpu"):
            assert torch.equal(logits := applied(plan, net)(ids).logits, converted(ids).logits)
        layers = sum(m.weight.numel() for m in converted.modules() if type(m).__name__ == "Float8Linear")
        assert plan.error == pytest.approx(nats(logits, exact), rel=1e-3)
        assert plan.fp8_flops == pytest.approx(layers / (3 * (7 * 64 * 64 + 2 * 16 * 64) + 64 * 48), rel=0.02)


def test_the_layers_that_do_the_most_harm_stay_out_of_fp8():
    """All have the same error of their own. Only two reach the output at full strength."""
    pytest.importorskip("torchao")

    class Branches(nn.ModuleList):
        def forward(self, x):
            return sum(layer(x) * (1.0 if at in (3, 4) else 0.05) for at, layer in enumerate(self))

    net, x = Branches(nn.Linear(32, 32) for _ in range(8)), torch.randn(64, 32)
    best = recommend_precision(net, lambda: net(x), tolerance=0.01, precisions=["fp8"]).best
    assert [name for name in "01234567" if not best.module_filter_fn(None, name)] == ["3", "4"]


def test_the_printed_filter_works_under_accelerate():
    net, ids = wide_llama(), sentences(1)[0]
    found = recommend_precision(net, lambda: net(ids, labels=ids), precisions=["fp8"], gradient_tolerance=0.1)
    definition, _, uses = found.best.fp8_code.partition("# With torchao")
    accelerate = re.sub(r"(?m)^# ", "", uses.partition("Accelerate:\n")[2]).replace("(mixed", "(cpu=True, mixed")
    exact, scope = gradient_of(net, net(ids, labels=ids).loss), {}
    reset_accelerate()
    exec(f"from accelerate import Accelerator\n{definition}{accelerate}", scope)
    net, optimizer = scope["accelerator"].prepare(net, torch.optim.SGD(net.parameters(), 0.1))
    real = gradient_of(net, net(ids, labels=ids).loss)
    assert found.best.fp8_flops > 0 and found.best.gradient_error == pytest.approx(relative(real, exact), rel=0.05)
    assert {id(p) for p in net.parameters()} == {id(p) for p in optimizer.param_groups[0]["params"]}


def test_a_model_that_is_in_fp8_already_is_measured_without_it_too():
    from integration_tests.test_kept import layers, to_fp8

    pytest.importorskip("torchao")
    plain, x = layers(), torch.randn(64, 8)
    net = to_fp8(copy.deepcopy(plain))
    found, wanted = (recommend_precision(m, lambda m=m: m(x), precisions=["fp8"]) for m in (net, plain))
    assert [plan.error for plan in found.plans] == pytest.approx([plan.error for plan in wanted.plans], abs=1e-5)


@pytest.mark.parametrize("lacks", ["torchao", "device", "layers"])
def test_bad_input_for_fp8(lacks, monkeypatch):
    pytest.importorskip("torchao")
    net, x = (Net() if lacks == "layers" else mlp()), torch.randn(64, 8 if lacks == "layers" else 32)
    if lacks == "torchao":
        monkeypatch.setitem(sys.modules, "torchao.float8.float8_linear", None)
    if lacks == "device":
        levels = {1: Support("unsupported", "it lacks fp8 units"), 2: Support("native", "")}
        monkeypatch.setattr(setups, "support_for", lambda dtype, device: levels[dtype.itemsize])
    message = {"torchao": "pip install torchao", "device": "lacks fp8 units", "layers": "no multiple of 16"}[lacks]
    before = copy.deepcopy(net)
    with pytest.raises(PrecisionError, match=message):
        recommend_precision(net, lambda: net(x), precisions=["fp8"])
    found = recommend_precision(net, lambda: net(x), precisions=["fp8", "bf16-mixed"])
    assert found.best.precision == "bf16-mixed" and message in str(found)
    assert repr(net) == repr(before) and torch.equal(net(x), before(x))


SCRIPT = """
import torch
from torch import nn

torch.manual_seed(0)
model = nn.Sequential(nn.Linear(8, 32), nn.GELU(), nn.Linear(32, 4)).to(torch.bfloat16)
optimizer = torch.optim.SGD(model.parameters(), 0.1)
for x in torch.randn(4, 64, 8):
    with torch.autocast("cpu", torch.bfloat16):
        loss = (model(x).float() - x[:, :4]).square().mean()
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
"""


def test_the_command_exits_1_past_the_tolerance_and_its_advice_is_accepted():
    write("train.py", SCRIPT)
    missed = python(*RECOMMEND, "--gradient-tolerance", "1e-7", "--precisions", "bf16-mixed", "train.py")
    assert missed.returncode == 1 and "No 16-bit plan" in missed.stdout, missed.stderr
    done = python(*RECOMMEND, "--precisions", "bf16-mixed", "--severity", "emulated-precision=off", "train.py")
    advice = re.search(r"Use: first `(.*)`.* (precision-hooks run .*)", done.stdout)
    assert done.returncode == 0 and "gradient's error" in done.stdout, done.stderr
    write("train.py", SCRIPT.replace("optimizer =", f"{advice[1]}\noptimizer ="))
    assert "4 steps, no findings" in python("-m", "precision_hooks", *shlex.split(advice[2])[1:]).stderr


LIGHTNING_SCRIPT = """
import torch, lightning
from torch import nn

class Task(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.body, self.head = nn.Sequential(nn.Linear(8, 32), nn.GELU()), nn.Linear(32, 8)

    def training_step(self, x):
        return (self.head(self.body(x)).float() - x.float()).square().mean()

    def validation_step(self, x):
        self.body(x + 1)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)

task = Task()
x = torch.randn(64, 8).bfloat16().float()
batches = torch.utils.data.DataLoader([x], None)
if __name__ == "__main__":
    lightning.Trainer(accelerator="cpu", precision="bf16-true", logger=False, max_epochs=1).fit(task, batches, batches)
"""


def test_the_command_repeats_lightnings_step_from_the_weights_before_its_cast():
    write("train.py", LIGHTNING_SCRIPT)
    done, scope = python(*RECOMMEND, "train.py"), {"__name__": "script"}
    exec(LIGHTNING_SCRIPT, scope)
    task, x = scope["task"], scope["x"]
    exact = gradient_of(task, task.training_step(x))
    with torch.autocast("cpu"):
        loss = task.training_step(x)
    truths = {
        "bf16-mixed": gradient_of(task, loss),
        "bf16-true": gradient_of(task.to(BF16), task.training_step(x.to(BF16))),
    }
    for precision, real in truths.items():
        row = re.search(rf"{precision} +- +\S+% +(\S+)%", done.stdout)
        assert row and float(row[1]) == pytest.approx(100 * relative(real, exact), abs=0.006), done.stdout + done.stderr


@pytest.mark.parametrize(
    "words",
    [
        ["compare", "--html", "train.py"],
        ["recommend", "--write", "train.py"],
        ["run", "--report-path", "train.py"],
        ["compare", "--html", "out", "--report-path", "out"],
    ],
    ids=" ".join,
)
def test_no_output_path_replaces_another_file(words, capsys):
    from precision_hooks.cli import main

    write("train.py", SCRIPT)
    before, hook = Path("train.py").read_text(), nn.Module.__call__
    assert main([*words, "train.py"]) == 2 and Path("train.py").read_text() == before and nn.Module.__call__ is hook
    assert re.search("something else in it|its own file", capsys.readouterr().err)


def test_a_guard_does_not_write_its_report_over_a_file_that_came_later(capsys):
    net = Net()
    with guard_model(net, report_path="result.json"):
        Path("result.json").write_text(mine := '{"accuracy": 0.9}')
        plain_loop(net, torch.optim.SGD(net.parameters(), 0.1), points(4))
    assert Path("result.json").read_text() == mine and "something else in it" in capsys.readouterr().err
