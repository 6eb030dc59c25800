"""Each rule on a real run: the damage and the finding are there, and with the printed fix both are gone."""

import ast
import copy
import re

import pytest
import torch
import torch.nn.functional as F
from accelerate import AutocastKwargs
from lightning.pytorch.accelerators import CPUAccelerator
from lightning.pytorch.callbacks import Callback, LambdaCallback
from lightning.pytorch.plugins import MixedPrecision
from torch import nn

from integration_tests.support import Task, fit, fp16_plugin, loop
from precision_hooks import set_float32_matmul_precision
from tests.support import (
    BF16,
    FP16,
    FP32,
    Net,
    Waves,
    adamw,
    finding,
    language_loss,
    llama,
    points,
    rules,
    sentences,
    sgd,
    squared_error,
    unmoved,
    weights,
)


def printed(found, option):
    """The value that a fix gives for an option."""
    return ast.literal_eval(re.search(rf"{option}=(\[.*?\](?=;|$| \()|\".*?\")", found.fix)[1])


def dtypes_out_of(layer):
    seen = []
    layer.register_forward_hook(lambda module, inputs, output: seen.append(output.dtype))
    return seen


@pytest.mark.also_on_cuda
def test_param_dtype():
    def run(net):
        before = weights(net)
        return fit(Task(net, optimizer=adamw(1e-5)), points(4), precision="bf16-mixed"), unmoved(before, net)

    report, stuck = run(Net().to(BF16))
    found = finding(report, "param-dtype")
    assert stuck > 0.8 and rules(report) == ["param-dtype"] and "model.to(torch.float32)" in found.fix
    assert re.match(r"\d+% of the update to \d tensors is lost", found.evidence[0])
    report, stuck = run(Net().to(BF16).to(FP32))
    assert stuck < 0.01 and rules(report) == []


def test_weight_dtype_declares_16_bit_weights_and_the_other_rules_still_judge():
    report = fit(
        Task(Net().to(BF16), optimizer=adamw(1e-5)), points(4), precision="bf16-mixed", options={"weight_dtype": "bf16"}
    )
    assert rules(report) == ["lost-updates"]


@pytest.mark.parametrize(("dtype", "severity"), [(BF16, "warning"), (FP16, "error")])
@pytest.mark.also_on_cuda
def test_a_few_16_bit_adapters_only_warn_unless_a_scaler_refuses_them(dtype, severity):
    net = Net(width=256).to(dtype).requires_grad_(False)
    net.head.requires_grad_()
    settings = {"precision": "bf16-mixed"} if dtype == BF16 else {"plugins": fp16_plugin()}
    found = finding(fit(Task(net), points(1), max_steps=0, max_epochs=0, **settings), "param-dtype")
    assert (found.severity, found.names) == (severity, ("net.head.weight", "net.head.bias"))


def test_precision_ignored_by_a_plugin_for_another_device():
    def run(**settings):
        net = Net()
        seen = dtypes_out_of(net.up)
        return fit(Task(net), points(4), accelerator=CPUAccelerator(), **settings), seen[0]

    report, computed = run(precision="bf16-mixed")
    assert (rules(report), computed) == (["precision-ignored"], FP32)
    assert 'MixedPrecision("bf16-mixed", "cpu")' in finding(report, "precision-ignored").fix
    report, computed = run(plugins=MixedPrecision("bf16-mixed", "cpu"))
    assert (rules(report), computed) == ([], BF16)


@pytest.mark.also_on_cuda
def test_precision_ignored_by_a_call_that_skips_forward():
    def run(fixed):
        net, holder = Net(), []
        seen = dtypes_out_of(net.up)

        def loss(model, batch):
            with holder[0].accelerator.autocast() if fixed else torch.enable_grad():
                return model.up(batch[0]).float().square().mean()

        report = loop(
            net, points(4), "bf16", loss=loss, around=lambda r: holder.append(r) or torch.enable_grad()
        ).report
        return report, seen[0]

    report, computed = run(fixed=False)
    found = finding(report, "precision-ignored")
    assert computed == FP32 and found.names == ("up",) and "accelerator.autocast()" in found.fix
    assert __file__ in found.evidence[0] and found.severity == "error"
    report, computed = run(fixed=True)
    assert (rules(report), computed) == ([], BF16)


@pytest.mark.parametrize(
    ("launcher", "mode", "settings", "severity", "winner"),
    [
        (None, "fp16", {}, "error", "no fp16 on a CPU"),
        (None, "bf16", {"kwargs_handlers": [AutocastKwargs(enabled=False)]}, "error", "AutocastKwargs"),
        ("bf16", "no", {}, "error", "the script's Accelerator"),
        ("fp16", "bf16", {}, "warning", "the script's Accelerator"),
        ("BF16", None, {}, "error", "'BF16'"),
        ("auto", None, {}, "error", "'auto'"),
        (None, "no", {"options": {"precision": "bf16"}}, "error", "the framework's default"),
    ],
)
def test_precision_ignored_by_accelerates_settings(launcher, mode, settings, severity, winner, monkeypatch):
    if launcher:
        monkeypatch.setenv("ACCELERATE_MIXED_PRECISION", launcher)
    report = loop(Net(), points(4), mode, **settings).report
    found = finding(report, "precision-ignored")
    assert rules(report) == ["precision-ignored"] and found.severity == severity and winner in found.message


def test_unused_pattern():
    def run(pattern):
        net = Net()
        return fit(Task(net), points(1), precision="bf16-true", options={"keep_fp32": pattern}), net.norm.weight.dtype

    report, dtype = run("LayerNorm")
    assert dtype == BF16 and "'LayerNorm' matched no tensor" in finding(report, "unused-pattern").message
    report, dtype = run("norm")
    assert dtype == FP32 and rules(report) == []


@pytest.mark.also_on_cuda
def test_lost_updates_and_buffer_rounded_on_a_llama():
    def run(**options):
        torch.manual_seed(0)
        net = llama()
        before, exact = weights(net), net.model.rotary_emb.inv_freq.clone()
        report = fit(Task(net, language_loss, adamw(1e-3)), sentences(6), precision="bf16-true", options=options)
        return report, unmoved(before, net, "norm"), torch.equal(net.model.rotary_emb.inv_freq.float(), exact)

    report, stuck, is_exact = run()
    lost, rounded = finding(report, "lost-updates"), finding(report, "buffer-rounded")
    assert stuck == 1 and not is_exact and lost.message.startswith("100% of the update to 5 tensors")
    assert all("norm" in name for name in lost.names) and all("inv_freq" in name for name in rounded.names)
    for keep in (printed(lost, "keep_fp32") + printed(rounded, "keep_fp32"), ["norm", "inv_freq"]):
        report, stuck, is_exact = run(keep_fp32=keep)
        assert stuck < 0.01 and is_exact and rules(report) == []


class Compensated(torch.optim.Optimizer):
    """Sign descent that carries what rounding drops, or rounds at random, or does neither."""

    def __init__(self, params, lr, how):
        super().__init__(params, {"lr": lr})
        self.how = how

    @torch.no_grad()
    def step(self, closure=None):
        with torch.enable_grad():
            closure and closure()
        for group in self.param_groups:
            for p in group["params"]:
                exact = p.float() + self.state[p].get("carry", 0) - group["lr"] * p.grad.float().sign()
                if self.how == "random":
                    gap = exact.abs().log2().floor().exp2() * torch.finfo(p.dtype).eps
                    exact = exact + gap * (torch.rand_like(exact) - 0.5)
                p.copy_(exact)
                if self.how == "carry":
                    self.state[p]["carry"] = exact - p.float()


@pytest.mark.parametrize("how", ["carry", "random", "neither"])
@pytest.mark.also_on_cuda
def test_lost_updates_goes_by_what_the_optimizer_does(how):
    optimizer = lambda params: Compensated(params, 1e-4, how)  # noqa: E731
    report = loop(Net().to(BF16), points(4, BF16), optimizer=optimizer).report
    assert (rules(report), report.not_checked) == (["lost-updates"] * (how == "neither"), [])


@pytest.mark.parametrize(
    "optimizer",
    [
        sgd(1e-4, momentum=0.9),
        adamw(1e-5, fused=True),
        lambda p: torch.optim.RMSprop(p, 1e-6),
        lambda p: torch.optim.Adafactor(p, 1e-5),
    ],
    ids=["sgd", "fused", "rmsprop", "adafactor"],
)
@pytest.mark.also_on_cuda
def test_lost_updates_with_other_optimizers(optimizer):
    assert (
        "up.weight" in finding(loop(Net().to(BF16), points(4, BF16), optimizer=optimizer).report, "lost-updates").names
    )


@pytest.mark.parametrize(("peak", "expected"), [(1e-5, ["lost-updates"]), (3e-2, [])])
def test_lost_updates_waits_for_a_hand_written_warm_up(peak, expected):
    def warm_up(run):
        run.optimizer.param_groups[0]["lr"] = peak * min(1, (run.step / 30) ** 3)

    assert rules(loop(Net().to(BF16), points(36, BF16), optimizer=adamw(0.0), before_step=warm_up).report) == expected


def test_lost_updates_in_a_large_embedding_with_few_rows_in_use():
    net = nn.Embedding(50_000, 16).to(BF16)
    report = loop(net, sentences(3), loss=lambda n, b: n(b).float().sum(), optimizer=adamw(1e-5)).report
    assert finding(report, "lost-updates").names == ("weight",)


class HandWrittenAverage(Callback):
    def __init__(self, dtype):
        self.dtype = dtype

    def on_train_start(self, trainer, task):
        self.shadow = copy.deepcopy(task.net).to(self.dtype).requires_grad_(False)
        self.first = weights(self.shadow)

    @torch.no_grad()
    def on_train_batch_end(self, trainer, task, *_):
        for mine, theirs in zip(self.shadow.parameters(), task.net.parameters(), strict=True):
            mine.mul_(0.9995).add_(theirs.to(self.dtype), alpha=0.0005)


@pytest.mark.parametrize(("dtype", "expected"), [(BF16, ["stalled-average"]), (FP32, [])])
@pytest.mark.also_on_cuda
def test_stalled_average_in_a_callback(dtype, expected):
    average = HandWrittenAverage(dtype)
    report = fit(Task(Net(), optimizer=adamw(2e-3)), points(60), average, precision="bf16-mixed")
    assert rules(report) == expected
    assert (unmoved(average.first, average.shadow, "weight") > 0.8) == bool(expected)


@pytest.mark.parametrize(("share", "expected"), [(1e-4, ["stalled-average"]), (1, []), (0.5, [])])
def test_stalled_average_inside_the_model(share, expected):
    pair = nn.ModuleDict({"student": Net()})
    pair.teacher = copy.deepcopy(pair.student).to(BF16).requires_grad_(False)
    pair.forward = pair.student.forward

    @torch.no_grad()
    def follow(run):
        for mine, theirs in zip(pair.teacher.parameters(), pair.student.parameters(), strict=True):
            mine.lerp_(theirs.to(BF16), share)

    report = loop(pair, points(40), each_step=follow).report
    assert rules(report) == expected
    assert all(name.startswith("teacher.") for found in report.findings for name in found.names)


@pytest.mark.also_on_cuda
def test_running_statistics_in_16_bits():
    def run(**options):
        net = Waves()
        report = fit(Task(net), points(3), precision="bf16-true", options={"exclude": "frequencies", **options})
        return report, net.stats.running_var.dtype

    report, dtype = run()
    found = finding(report, "buffer-rounded")
    assert dtype == BF16 and found.names == ("net.stats.running_mean", "net.stats.running_var")
    report, dtype = run(keep_fp32=printed(found, "keep_fp32"))
    assert dtype == FP32 and rules(report) == []


@pytest.mark.parametrize("values", [torch.arange(1000.0), torch.tensor([301.0, 555, 777, 12, 903])], ids=["all", "few"])
@pytest.mark.also_on_cuda
def test_input_rounded(values):
    def run(steps):
        seen = []

        def loss(net, batch):
            seen.append(batch[2]["t"].float().cpu())
            return squared_error(net, batch)

        batch = (*points(1)[0], {"t": steps, "price": torch.rand(64) * 1e4, "pixels": torch.arange(256.0)})
        return fit(Task(Net(), loss), [batch] * 2, precision="bf16-true"), torch.equal(seen[0], values)

    report, is_exact = run(values)
    assert not is_exact and finding(report, "input-rounded").names == ("batch[2]['t']",)
    report, is_exact = run(values.long())
    assert is_exact and rules(report) == []


FEATURES = {
    "a series": (lambda: 5000 + 10 * torch.rand(32, 24), "distinct values became 2"),
    "one column": (lambda: torch.randn(64, 3) * torch.tensor([1, 0.02, 1]) + torch.tensor([0, 48.85, 0]), "column 1"),
    "series at many levels": (lambda: 2e3 * torch.arange(1, 9)[:, None] + torch.rand(8, 96), "a typical sample"),
    "centred": (lambda: 10 * torch.rand(32, 24) - 5, None),
    "pixels": (lambda: 255 * torch.rand(2, 3, 32, 32), None),
    "slow cosines": (lambda: (torch.arange(64.0)[:, None] * torch.logspace(0, -4, 16)).cos(), None),
    "a constant": (lambda: torch.full((32, 24), 1234.567), None),
}


@pytest.mark.parametrize("kind", FEATURES)
def test_input_rounded_for_real_values(kind):
    make, text = FEATURES[kind]
    report = fit(Task(Net()), [(*points(1)[0], make())] * 2, precision="bf16-true")
    assert rules(report) == ["input-rounded"] * bool(text)
    assert not text or text in finding(report, "input-rounded").message


@pytest.mark.parametrize("precision", ["bf16-true", "bf16-mixed"])
def test_a_complex_buffer_that_loses_its_imaginary_part(precision):
    net = Net()
    net.register_buffer("turn", torch.polar(torch.ones(8), torch.arange(8.0)))
    report = fit(Task(net), points(1), precision=precision)
    assert rules(report) == ["buffer-rounded"] * (not net.turn.is_complex()) and net.turn.is_complex() == (
        "mixed" in precision
    )


POSITIONS = {
    "arange": lambda dtype: torch.arange(4096, dtype=dtype),
    "cast": lambda dtype: torch.arange(4096).to(dtype),
    "promotion": lambda dtype: torch.arange(4096) * torch.ones(1, dtype=dtype),
    "cumsum": lambda dtype: torch.ones(4096, dtype=dtype).cumsum(0),
    "linspace": lambda dtype: torch.linspace(0, 4095, 4096, dtype=dtype),
    "grid": lambda dtype: torch.arange(4096.0)[:, None].expand(4096, 3).to(dtype),
    "no_grad": torch.no_grad()(lambda dtype: torch.arange(4096.0).to(dtype)),
}


@pytest.mark.parametrize("way", POSITIONS)
@pytest.mark.parametrize("dtype", [BF16, FP32])
@pytest.mark.also_on_cuda(way=["arange", "cast", "promotion"])
def test_integers_rounded(way, dtype):
    class Positions(nn.Module):
        def forward(self, x):
            with x.device:
                self.distinct = POSITIONS[way](dtype).unique().numel()
            return x

    net = nn.Sequential(Net(), Positions())
    report = loop(net, points(1)).report
    if dtype == FP32:
        assert (net[1].distinct, rules(report)) == (4096, [])
    else:
        found = finding(report, "integers-rounded")
        assert net[1].distinct < 800 and re.match(r"4,096 positions became 76\d", found.message)
        assert found.names == ("1",) and __file__ in found.evidence[0]


LOSSES = {
    "cross_entropy": lambda logits, labels: F.cross_entropy(logits, labels, reduction="none"),
    "logsumexp": lambda logits, labels: logits.logsumexp(-1) - logits.gather(1, labels[:, None])[:, 0],
    "log of softmax": lambda logits, labels: -(logits.softmax(-1) + 1e-9).log().gather(1, labels[:, None])[:, 0],
}


@pytest.mark.parametrize("way", LOSSES)
@pytest.mark.parametrize("dtype", [BF16, FP32])
@pytest.mark.also_on_cuda
def test_low_precision_loss(way, dtype, device):
    errors = []

    def loss(net, batch):
        logits, labels = net(batch[0]), torch.arange(32, device=device)
        each = LOSSES[way](logits.to(dtype), labels)
        errors.append((each - LOSSES[way](logits.double(), labels)).abs().max().item())
        return each.mean()

    report = loop(nn.Linear(8, 2048).to(BF16), points(1, BF16), loss=loss).report
    assert (errors[0] > 0.01, rules(report)) == (dtype == BF16, ["low-precision-loss"] * (dtype == BF16))


@pytest.mark.parametrize(("settings", "fails"), [({}, True), ({"eps": 1e-4}, False), ({"fused": True}, False)])
@pytest.mark.also_on_cuda
def test_eps_underflow(settings, fails):
    net = nn.Embedding(48, 4).half()
    optimizer = adamw(1e-2, **settings)
    report = loop(net, sentences(1), loss=lambda n, b: n(b).float().sum(), optimizer=optimizer).report
    assert ("eps-underflow" in rules(report), not net.weight.isfinite().all()) == (fails, fails)


@pytest.mark.parametrize("early", [True, False])
@pytest.mark.also_on_cuda
def test_stale_optimizer(early):
    net = Net()
    made_early = adamw()(net.parameters())
    net.head = nn.Linear(32, 1)
    before = weights(net)
    report = loop(net, points(4), optimizer=(lambda _: made_early) if early else adamw()).report
    assert (unmoved(before, net, "head"), rules(report)) == (early, ["stale-optimizer"] * early)
    assert not early or finding(report, "stale-optimizer").names == ("head.weight", "head.bias")


@pytest.mark.parametrize(
    ("around", "clear", "stale"),
    [
        (lambda run: run.accelerator.autocast(), False, True),
        (lambda run: torch.autocast("cpu", enabled=False), False, True),
        (lambda run: run.accelerator.autocast(), True, False),
        (None, False, False),
    ],
    ids=["open block", "disabled block", "cleared by hand", "fixed"],
)
@pytest.mark.also_on_cuda
def test_step_under_autocast(around, clear, stale):
    net = nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 1))
    run = loop(net, points(5), "bf16", around=around, each_step=lambda _: clear and torch.clear_autocast_cache())
    assert (len(set(run.losses)) == 1, rules(run.report)) == (stale, ["step-under-autocast"] * stale)


def test_a_step_under_autocast_without_its_cache_is_sound():
    handlers = [AutocastKwargs(cache_enabled=False)]
    run = loop(Net(), points(5), "bf16", around=lambda run: run.accelerator.autocast(), kwargs_handlers=handlers)
    assert len(set(run.losses)) == 5 and rules(run.report) == []


@pytest.mark.also_on_cuda
def test_missing_loss_scale():
    def run(factor=1, **settings):
        net, zeros = Net(), []
        note = LambdaCallback(
            on_before_optimizer_step=lambda *_: zeros.append((net.up.weight.grad == 0).float().mean())
        )
        task = Task(net, lambda n, b: squared_error(n, b) * 1e-7 * factor, sgd(1e-3))
        return "missing-loss-scale" in rules(fit(task, points(2), note, **settings)), zeros[0] > 0.8

    assert run(precision="16-true") == (True, True)
    assert run(plugins=fp16_plugin()) == (False, False)
    assert run(2.0**16, precision="16-true") == (False, False)


@pytest.mark.parametrize("how", ["norm", "value", "unscaled first", "mean", "none"])
def test_scaled_clip_with_the_users_own_scaler(how):
    from accelerate import Accelerator

    from precision_hooks import guard_accelerator

    accelerator, scaler, net = Accelerator(cpu=True), torch.amp.GradScaler("cpu", init_scale=2.0**22), Net()
    optimizer, losses = sgd(0.02)(net.parameters()), []
    with guard_accelerator(accelerator, severity={"emulated-precision": "off"}, fail_on="never") as guard:
        net = accelerator.prepare(net)
        for batch in points(25):
            with torch.autocast("cpu", FP16):
                losses.append(squared_error(net, batch))
            scaler.scale(losses[-1]).backward()
            if how == "unscaled first":
                scaler.unscale_(optimizer)
            if how == "value":
                nn.utils.clip_grad_value_(net.parameters(), 1.0)
            elif how == "mean":
                torch._foreach_div_([p.grad for p in net.parameters()], 4)
            elif how != "none":
                nn.utils.clip_grad_norm_(net.parameters(), 1.0)
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad()
    wrong = how in ("norm", "value")
    assert (losses[-1] > 0.99 * losses[0], rules(guard.report)) == (wrong, ["scaled-clip"] * wrong)
    assert guard.report.precision == "16-mixed"


@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.also_on_cuda
def test_non_finite_and_loss_scale_collapse(fused):
    def run(**settings):
        net = Net()
        net.up.weight.data *= 3e5
        before = weights(net)
        return fit(Task(net, optimizer=adamw(fused=fused)), points(39), **settings), unmoved(before, net, "head")

    report, stuck = run(plugins=fp16_plugin())
    assert stuck == 1 and rules(report) == ["non-finite", "loss-scale-collapse"]
    assert finding(report, "non-finite").names == ("net.up",) and 'precision="bf16-mixed"' in report.findings[-1].fix
    report, stuck = run(precision="bf16-mixed")
    assert stuck == 0 and rules(report) == []


def test_non_finite_blames_the_cause_and_not_a_harmless_infinity_before_it():
    class Harmless(nn.Module):
        def forward(self, x):
            masked = x.masked_fill(torch.arange(8) > 3, -torch.inf).softmax(-1)
            return masked + torch.full_like(x, torch.nan).nan_to_num() + (x / 0).isinf()

    class Root(nn.Module):
        def forward(self, x):
            return (x - 5).sqrt()

    assert rules(loop(nn.Sequential(Harmless(), Net()), points(3)).report) == []
    found = finding(loop(nn.Sequential(Harmless(), Root(), Net()), points(3)).report, "non-finite")
    assert (found.names, found.evidence[0], found.severity) == (
        ("1",),
        "the first op that made inf or NaN is sqrt",
        "error",
    )


@pytest.mark.also_on_cuda
def test_non_finite_in_only_some_steps_is_a_warning():
    (x, y), good = points(1)[0], points(2)
    found = finding(loop(Net(), [*good, (x * torch.inf, y)]).report, "non-finite")
    assert (found.severity, found.message) == ("warning", "the loss was inf or NaN in 1 of 3 watched steps")


@pytest.mark.parametrize("dtype", [BF16, FP16])
@pytest.mark.parametrize("on_a_copy", [False, True])
@pytest.mark.also_on_cuda
def test_drift_by_a_cast_down_and_back(dtype, on_a_copy):
    net = Net()
    before = weights(net)

    def evaluate(run):
        if run.step % 5 == 4:
            (copy.deepcopy(net) if on_a_copy else net).to(dtype).float()

    report = loop(net, points(20), optimizer=adamw(1e-6), each_step=evaluate).report
    assert (unmoved(before, net, "norm.weight"), rules(report)) == (
        not on_a_copy,
        ["precision-drift"] * (not on_a_copy),
    )
    assert on_a_copy or f"to {str(dtype)[6:]} and back before step 6" in finding(report, "precision-drift").message


@pytest.mark.parametrize(
    ("meddle", "names"),
    [
        (lambda net: net.head.bfloat16().float(), ("head.weight", "head.bias")),
        (lambda net: net.load_state_dict(copy.deepcopy(net).bfloat16().state_dict()), tuple(weights(Net()))),
        (lambda net: net.load_state_dict(copy.deepcopy(net).state_dict()), None),
        (lambda net: net.norm.reset_parameters(), None),
    ],
    ids=["one layer", "in place", "an exact reload", "a reset"],
)
def test_drift_between_two_steps(meddle, names):
    net = Net()
    report = loop(net, points(9), each_step=lambda run: run.step == 6 and meddle(net)).report
    assert [found.names for found in report.findings] == ([names] if names else [])


def test_ops_before_the_first_module_call_are_watched_too():
    def loss(net, batch):
        return torch.arange(4096).to(BF16).mean() * 0 + squared_error(net, batch)

    assert rules(loop(Net(), points(3), loss=loss).report) == ["integers-rounded"]


def test_drift_of_a_dtype_but_not_of_an_export():
    net = Net()
    report = loop(
        net, points(12), "bf16", optimizer=sgd(0.01), each_step=lambda run: run.step == 6 and net.head.to(BF16)
    ).report
    assert finding(report, "precision-drift").names == ("head.weight", "head.bias")
    net = Net()
    assert rules(loop(net, points(12), "bf16", each_step=lambda run: run.step == 11 and net.half()).report) == []


@pytest.mark.parametrize("restores", [False, True])
@pytest.mark.also_on_cuda
def test_drift_of_the_matmul_level(restores):
    def library(run):
        if run.step == 7:
            with set_float32_matmul_precision("highest") if restores else torch.enable_grad():
                torch.set_float32_matmul_precision("medium")

    assert rules(loop(Net(), points(10), each_step=library).report) == ["precision-drift"] * (not restores)
    assert (torch.get_float32_matmul_precision() == "highest") == restores


@pytest.mark.parametrize("keep", [False, True])
def test_drift_of_autocast(keep):
    net = Net()
    seen = dtypes_out_of(net.up)
    save = lambda run: run.step == 18 and run.accelerator.unwrap_model(run.net, keep_fp32_wrapper=keep)  # noqa: E731
    report = loop(net, points(20), "bf16", each_step=save).report
    assert (seen[-1], rules(report)) == ((BF16, []) if keep else (FP32, ["precision-drift"]))


@pytest.mark.also_on_cuda
def test_resume_mismatch_under_lightning():
    saving = LambdaCallback(on_train_end=lambda trainer, _: trainer.save_checkpoint("last.ckpt"))
    fit(Task(Net()), points(2), saving, precision="bf16-mixed")
    assert torch.load("last.ckpt", weights_only=True)["precision_hooks"] == {"version": 1, "precision": "bf16-mixed"}
    found = finding(fit(Task(Net()), points(2), ckpt_path="last.ckpt", max_epochs=2), "resume-mismatch")
    report = fit(Task(Net()), points(2), ckpt_path="last.ckpt", max_epochs=2, precision=printed(found, "precision"))
    assert (rules(report), report.not_checked) == ([], [])


@pytest.mark.parametrize(("mode", "expected"), [("no", ["resume-mismatch"]), ("bf16", [])])
@pytest.mark.also_on_cuda
def test_resume_mismatch_under_accelerate(mode, expected):
    loop(Net(), points(1), "bf16", each_step=lambda run: run.accelerator.save_state("state"))
    resume = lambda run: run.accelerator.load_state("state") or torch.enable_grad()  # noqa: E731
    assert rules(loop(Net(), points(2), mode, around=resume).report) == expected


def test_low_precision_sum():
    def run(precision):
        net, seen = Net().to(BF16).float(), []
        note = LambdaCallback(on_before_optimizer_step=lambda *_: seen.append(net.head.bias.grad.item()))
        task = Task(net, lambda n, b: n(b[0]).float().mean())
        return fit(task, points(512), note, precision=precision, accumulate_grad_batches=512), seen[0]

    report, total = run("bf16-true")
    assert total == 0.5 and "over 512 terms" in finding(report, "low-precision-sum").message
    report, total = run(printed(finding(report, "low-precision-sum"), "precision"))
    assert total == 1 and rules(report) == []


@pytest.mark.also_on_cuda
def test_low_precision_sum_in_a_loop_that_accumulates_by_itself():
    def loss(net, batch):
        for _ in range(63):
            squared_error(net, batch).backward()
        return squared_error(net, batch)

    assert rules(loop(Net().to(BF16), points(1, BF16), loss=loss).report) == ["low-precision-sum"]
