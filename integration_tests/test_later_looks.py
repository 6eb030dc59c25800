"""A pass is looked at again all through the run: its findings, its curves, and what a look may cost."""

import copy
import json
from pathlib import Path

import pytest
import torch
from accelerate import Accelerator
from accelerate.tracking import GeneralTracker
from lightning.pytorch.loggers import TensorBoardLogger
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch import nn

from integration_tests.support import Task, fit, fp16_plugin, hf_trainer, loop, plain_loop
from precision_hooks import PrecisionGuard, Report, guard_accelerator, guard_model
from precision_hooks.observe.passes import StepTrace
from precision_hooks.observe.probes.shadow import ShadowProbe
from tests.support import BF16, FP16, Net, adamw, device, finding, llama, points, rules, sgd, squared_error, weights


def steps_of(report):
    return [row["step"] for row in report.history]


def guarded(net, batches, *, autocast=BF16, optimizer=None, loss=squared_error, scaler=None, **options):
    optimizer = (optimizer or adamw())(net.to(device()).parameters())
    with guard_model(net, optimizer, fail_on="never", **options) as guard:
        losses = plain_loop(net, optimizer, batches, autocast=autocast, loss=loss, scaler=scaler)
    return guard.report, losses


def while_changing(steps, change):
    for step, batch in enumerate(points(steps), 1):
        with torch.no_grad():
            change(step)
        yield batch


def test_the_default_steps_and_the_closing_line(capsys):
    report, _ = guarded(Net(), points(410))
    assert (steps_of(report), rules(report), report.not_checked) == ([1, 100, 200, 400], [], [])
    assert capsys.readouterr().err.splitlines()[-1].endswith("100% of ops shadowed in steps 1, 100, 200 and 400")


@pytest.mark.parametrize("options", [{"watch_every": 0}, {"watch_every": 5, "check_every": 0}])
def test_no_later_looks(options):
    assert steps_of(guarded(Net(), points(12), **options)[0]) == [1]


def test_a_float32_run_has_none():
    report, _ = guarded(Net(), points(12), autocast=None, watch_every=5)
    assert (report.history, report.not_checked) == ([], [])


@pytest.mark.parametrize("value", [-1, 2.5, "often", True])
def test_a_bad_interval(value):
    with pytest.raises(ValueError, match="watch_every: expected a whole number"):
        guard_model(Net(), watch_every=value)


@pytest.mark.parametrize("compare", ["light", "full"])
@pytest.mark.also_on_cuda
def test_looks_change_nothing(compare):
    def run(guard):
        torch.manual_seed(0)
        net = Net(dropout=0.2).to(device())
        if guard:
            return guarded(net, points(24), watch_every=5, compare=compare)[1], weights(net)
        return plain_loop(net, adamw()(net.parameters()), points(24), autocast=BF16), weights(net)

    torch.testing.assert_close(run(True), run(False), rtol=0, atol=0)


def test_each_row_is_true():
    net, copies = Net(), {}
    batches = while_changing(10, lambda step: copies.update({step: copy.deepcopy(net)}))
    report, _ = guarded(net, batches, watch_every=5, compare="full")
    assert steps_of(report) == [1, 5, 10]
    for row in report.history:
        then, batch, passes = copies[row["step"]], points(1)[0], []
        for enabled in (True, False):
            with torch.autocast("cpu", BF16, enabled=enabled):
                output, loss = then(batch[0]).float(), squared_error(then, batch)
            passes.append((output, torch.cat([g.flatten() for g in torch.autograd.grad(loss, then.parameters())])))
        errors = [((real - exact).norm() / exact.norm()).item() for real, exact in zip(*passes, strict=True)]
        assert [row["output_error"], row["gradient_error"]] == pytest.approx(errors, rel=0.02)
        assert row["largest_activation"] >= passes[0][0].abs().max().item()
    assert Report.from_dict(json.loads(json.dumps(report.to_dict()))).history == report.history
    assert report.to_html().count("<polyline") >= 3 and "step 10:" in report._repr_html_()


def test_lost_updates_are_a_curve():
    report, _ = guarded(
        Net().to(BF16), points(40, BF16), autocast=None, optimizer=adamw(1e-4), watch_every=20, check_every=20
    )
    assert ["lost_updates" in row for row in report.history] == [False, True, True]
    assert 0.3 < report.history[-1]["lost_updates"] <= 1


def test_a_fault_that_comes_late_is_told_once_with_its_step():
    net = Net()
    batches = while_changing(30, lambda step: step == 12 and net.up.bias.add_(300))
    found = finding(guarded(net, batches, watch_every=5, optimizer=sgd(1e-4))[0], "amplified-rounding")
    assert found.severity == "warning" and "first seen in step 15" in found.evidence


def test_a_resumed_run_goes_by_the_frameworks_step():
    from lightning.pytorch.callbacks import ModelCheckpoint

    settings = {"precision": "bf16-mixed", "options": {"watch_every": 10}}
    saver = ModelCheckpoint("saved", save_last=True)
    fit(Task(Net()), points(13), saver, enable_checkpointing=True, **settings)
    resumed = fit(Task(Net()), points(13), ckpt_path=saver.last_model_path, max_epochs=2, **settings)
    assert steps_of(resumed) == [14, 20]


def test_only_one_pass_of_a_step_is_looked_at():
    modes = []

    def loss(net, batch):
        modes.append(torch._C._len_torch_dispatch_stack())
        return squared_error(net, batch)

    report = loop(
        Net(), points(28), "bf16", loss=loss, gradient_accumulation_steps=4, options={"watch_every": 6}
    ).report
    assert steps_of(report) == [1, 6] and modes[16:] == [0, 0, 0, 0, 1, 0, 0, 0, 0, 0, 0, 0]


@pytest.mark.skipif(torch.__version__ < "2.13", reason="compiled code is not watched")
@pytest.mark.parametrize("compiled_from", [1, 7])
def test_a_look_never_recompiles_and_enters_no_code_that_was_compiled_later(compiled_from):
    torch.compiler.reset()
    graphs, net, losses = [], Net(), []
    compiled = torch.compile(net, backend=lambda graph, inputs: graphs.append(graph) or (lambda *args: graph(*args)))

    def loss(net, batch):
        losses.append(squared_error(compiled if len(losses) + 1 >= compiled_from else net, batch))
        return losses[-1]

    report, _ = guarded(net, points(25), loss=loss, watch_every=5)
    assert len(graphs) == 1 and steps_of(report) == ([1, 5, 10, 15, 20, 25] if compiled_from == 1 else [1, 5])
    assert ["after its first steps" in entry for entry in report.not_checked] == [True] * (compiled_from > 1)


@pytest.mark.parametrize("error", [ZeroDivisionError("planted"), torch.OutOfMemoryError("out of memory")])
def test_a_look_that_fails_is_one_entry_and_the_last(error, monkeypatch):
    tries = []

    def fail(probe, op):
        tries.append(probe.context.step)
        raise error

    net = Net()
    batches = while_changing(30, lambda step: step == 7 and monkeypatch.setattr(ShadowProbe, "after_op", fail))
    report, losses = guarded(net, batches, watch_every=5)
    assert tries == [10] and len(losses) == 30 and steps_of(report) == [1, 5]
    assert len(report.not_checked) == 1 and report.not_checked[0].startswith("later looks: ")


def test_there_is_no_look_after_the_first_steps_have_failed(monkeypatch):
    tries = []
    monkeypatch.setattr(ShadowProbe, "after_op", lambda probe, op: tries.append(probe.context.step) or 1 / 0)
    report, _ = guarded(Net(), points(12), watch_every=5)
    assert tries == [1] and any(entry.startswith("later looks: ") for entry in report.not_checked)


def test_a_window_that_cannot_open_does_not_reach_the_run(monkeypatch):
    batches = while_changing(
        25, lambda step: step == 7 and monkeypatch.setattr(StepTrace, "__enter__", lambda _: 1 / 0)
    )
    report, losses = guarded(Net(), batches, watch_every=5)
    assert len(losses) == 25 and steps_of(report) == [1, 5]
    assert len(report.not_checked) == 1 and report.not_checked[0].startswith("later looks")


def test_an_evaluation_just_before_a_look_is_still_checked():
    net = Net()
    batches = while_changing(12, lambda step: step == 10 and net(torch.full((4, 8), torch.nan)))
    report, _ = guarded(net, batches, watch_every=5)
    assert "evaluation pass 1" in finding(report, "non-finite").message and steps_of(report) == [1, 5, 10]


# Trends


@pytest.mark.parametrize(("start", "growth", "warns"), [(300, 1.2, True), (20_000, 1.0, False), (3, 1.2, False)])
def test_float16_headroom(start, growth, warns):
    net, x = Net(), points(1)[0][0]
    net.up.weight.data *= start / (x @ net.up.weight.T).abs().max().item()
    batches = while_changing(28, lambda step: net.up.weight.mul_(growth))
    report, losses = guarded(net, batches, autocast=FP16, scaler=torch.amp.GradScaler("cpu"), watch_every=5)
    assert rules(report) == ["float16-headroom"] * warns and torch.tensor(losses).isfinite().all()
    if warns:
        found, largest = report.findings[-1], {row["step"]: row["largest_activation"] for row in report.history}
        assert largest[25] == pytest.approx(start * growth**25, rel=0.02)
        assert found.names == ("up",) and f"{largest[25]:,.0f} in step 25" in found.message
        assert f"grown {largest[25] / largest[1]:,.0f}-fold" in str(found) and "bfloat16" in found.fix


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.qkv, self.out = nn.Linear(8, 48), nn.Linear(16, 1)

    def forward(self, x):
        query, key, value = self.qkv(x).chunk(3, -1)
        return self.out((query @ key.T).softmax(-1) @ value)


@pytest.mark.parametrize("drifts", [True, False])
def test_gradient_rounded(drifts):
    def drift(step):
        if drifts and step == 8:
            net.qkv.bias[16:32] += 1000
            net.qkv.weight[:32] *= 5

    net = Attention()
    batches = while_changing(20, drift)
    options = {"watch_every": 5, "compare": "full", "severity": {"amplified-rounding": "off"}}
    report, _ = guarded(net, batches, optimizer=sgd(1e-3), **options)
    assert rules(report) == ["gradient-rounded"] * drifts
    assert not drifts or "step 10 " in report.findings[-1].message


def test_a_gradient_that_vanishes_as_the_run_converges_is_no_finding():
    report, losses = guarded(nn.Linear(8, 1), points(300), optimizer=sgd(0.2), watch_every=50, compare="full")
    assert report.history[-1]["gradient_error"] > 0.3 and losses[-1] < 1e-4 and rules(report) == []


# Loggers


def curve_in(folder, name="precision_hooks/output_error"):
    (events,) = {path.parent for path in Path(folder).rglob("events.*")}
    return [(event.step, pytest.approx(event.value)) for event in EventAccumulator(str(events)).Reload().Scalars(name)]


def curve_of(report):
    return [(row["step"], row["output_error"]) for row in report.history]


def test_curves_reach_lightnings_loggers():
    logger = TensorBoardLogger("board")
    report = fit(Task(Net()), points(12), logger=logger, plugins=fp16_plugin(), options={"watch_every": 5})
    assert curve_of(report) == curve_in("board") and len(report.history) == 3


class Broken(GeneralTracker):
    name, requires_logging_directory, tracker = "broken", False, None

    def log(self, values, step=None):
        raise ConnectionError("the server is down")


@pytest.mark.parametrize("logs", [True, False])
def test_curves_reach_accelerates_trackers_even_beside_one_that_throws(logs):
    accelerator = Accelerator(cpu=True, mixed_precision="bf16", log_with=[Broken(), "tensorboard"], project_dir="board")
    with guard_accelerator(accelerator, watch_every=5, log_findings=logs) as guard:
        net, optimizer = accelerator.prepare(net := Net(), adamw()(net.parameters()))
        accelerator.init_trackers("run")
        plain_loop(net, optimizer, points(12))
        accelerator.end_training()
    assert steps_of(guard.report) == [1, 5, 10]
    assert guard.report.not_checked == ["loggers: Broken raised ConnectionError: the server is down"] * logs
    if logs:
        assert curve_of(guard.report) == curve_in("board")
    else:
        with pytest.raises(KeyError):
            curve_in("board")


def test_curves_reach_the_loggers_of_transformers_at_their_own_steps():
    settings = {"bf16": True, "max_steps": 12, "logging_steps": 10, "report_to": ["tensorboard"]}
    hf_trainer(llama(), guard := PrecisionGuard(watch_every=5), **settings).train()
    assert curve_of(guard.report) == curve_in("out", "train/precision_hooks/output_error")
    assert steps_of(guard.report) == [1, 5, 10]
