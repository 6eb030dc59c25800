"""Evaluation and inference are watched as training is, and only warn."""

import copy
import io
import pickle

import pytest
import torch
from torch import nn
from torch._dynamo.utils import counters

from integration_tests.planted import FAULTS, Planted, line_of, words
from integration_tests.support import RUN, Task, hf_trainer, loader, our_lines, plain_loop, trainer_with, write
from precision_hooks import PrecisionError, PrecisionGuard, guard_model
from precision_hooks.compat.calls import SUITS_COMPILE
from tests.support import (
    BF16,
    Moments,
    Net,
    device,
    finding,
    global_state,
    llama,
    points,
    python,
    rules,
    sentences,
    stack_of,
)

pytestmark = pytest.mark.filterwarnings("ignore")
IN_EVALUATION = ["positions", "moments", "overflow", "logarithm"]


def infer(net, batches, mode=torch.no_grad, dtype=BF16, call=None, **options):
    with guard_model(net.to(device()), **options) as guard, mode(), torch.autocast(device(), dtype):
        results = [(call or net)(batch.to(device())) for batch in batches]
    return results, guard.report


def assert_found(report, fault):
    found = finding(report, FAULTS[fault].rule)
    assert FAULTS[fault].module in found.names and line_of(fault) in found.evidence and found.severity == "warning"
    assert rules(report) == [found.rule] and report.not_checked == []


@pytest.mark.also_on_cuda
@pytest.mark.parametrize("fault", IN_EVALUATION)
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_a_fault_in_a_plain_loop_is_named_and_only_warns(fault, mode):
    options = {"fail_on": "warning", "severity": {"emulated-precision": "off", FAULTS[fault].rule: "error"}}
    assert_found(infer(Planted(fault), words(4), mode, FAULTS[fault].dtype, **options)[1], fault)


@pytest.mark.parametrize("stage", ["validate", "test", "predict"])
def test_lightnings_evaluation_sees_the_code_around_the_model(stage):
    def step(net, batch):
        Moments()(net(batch[0]) + 20).mean().item()

    task, guard = Task(nn.Linear(8, 16), step), PrecisionGuard()
    getattr(trainer_with(guard, precision="bf16-mixed"), stage)(task, loader(points(4)))
    assert rules(guard.report) == ["amplified-rounding"] and guard.report.not_checked == []


def test_a_value_that_leads_nowhere_is_no_finding():
    def step(net, batch):
        Moments()((output := net(batch[0])) + 20)
        return output

    trainer_with(guard := PrecisionGuard(), precision="bf16-mixed").predict(
        Task(nn.Linear(8, 16), step), loader(points(3))
    )
    assert rules(guard.report) == []


class OnlyInEvaluation(Net):
    def forward(self, x):
        return super().forward(x if self.training else Moments()(self.up(x)[:, :8] + 20))


def test_the_first_validation_of_a_fit_is_watched():
    guard, task = PrecisionGuard(), Task(OnlyInEvaluation())
    trainer_with(guard, precision="bf16-mixed").fit(task, loader(points(6)), loader(points(2)))
    assert rules(guard.report) == ["amplified-rounding"] and len(task.losses) == 6


@pytest.mark.parametrize("steps_before", [0, 5])
def test_an_evaluation_in_a_loop_that_trains_is_watched_and_so_is_the_training(steps_before):
    net = OnlyInEvaluation()
    with guard_model(net, optimizer := torch.optim.SGD(net.parameters(), 0.01), fail_on="never") as guard:
        plain_loop(net, optimizer, points(steps_before), autocast=BF16)
        with torch.no_grad(), torch.autocast("cpu"):
            [net.eval()(x) for x, _ in points(4)]
        plain_loop(net.train(), optimizer, points(2), autocast=BF16, loss=lambda net, batch: net(batch[0]).log().mean())
    assert rules(guard.report) == ["amplified-rounding", "non-finite"] and guard.report.precision == "bf16-mixed"


def faulty_llama():
    net = llama()
    net.model.layers[1].mlp.down_proj = nn.Sequential(nn.Linear(32, 32), nn.LayerNorm(32))
    nn.init.constant_(net.model.layers[1].mlp.down_proj[0].bias, 20.0)
    return net


@pytest.mark.parametrize(("make", "found"), [(llama, []), (faulty_llama, ["amplified-rounding"])])
def test_transformers_evaluate_and_generate(make, found, capsys):
    hf_trainer(make(), guard := PrecisionGuard(), bf16=True).evaluate()
    assert (rules(guard.report), guard.report.not_checked) == (found, [])
    assert "1 evaluation pass," in capsys.readouterr().err
    net = make().eval()
    tokens, report = infer(net, sentences(1), call=lambda ids: net.generate(ids, max_new_tokens=6))
    assert (rules(report), report.not_checked) == (found, [])
    with torch.autocast("cpu"):
        assert torch.equal(tokens[0], net.generate(sentences(1)[0], max_new_tokens=6))


class Logarithm(Net):
    def forward(self, x):
        return (super().forward(x) * 0 + x[:, :1] + 9).log()


def inputs(bad=(), number=12):
    return [x - 20 * (at in bad) for at, (x, _) in enumerate(points(number), 1)]


@pytest.mark.also_on_cuda
@pytest.mark.parametrize(("bad", "names_op"), [((9,), False), ((9, 10, 11, 12), True)])
def test_a_late_nan_is_told_once_with_its_pass(bad, names_op):
    found = finding(infer(Logarithm(), inputs(bad))[1], "non-finite")
    assert (
        "evaluation pass 9" in found.message
        and ("the first op that made inf or NaN is log" in found.evidence) == names_op
    )


def test_stop_on_non_finite_stops_an_evaluation():
    with pytest.raises(PrecisionError, match="evaluation pass 9"):
        infer(Logarithm(), inputs([9]), stop_on_non_finite=True)


def test_a_masks_minus_infinity_is_no_finding():
    class Masked(Net):
        def forward(self, x):
            return self.up(x).masked_fill(torch.arange(32) > 3, -torch.inf)

    report = infer(Masked(), inputs())[1]
    assert (rules(report), report.not_checked) == ([], [])


def test_later_passes_run_with_no_mode_and_no_global_hook():
    net, before = Net(), global_state()
    states = infer(net, inputs(), call=lambda x: (net(x), global_state())[1])[0]
    assert states[0]["modes"] == 1 and (states[-1]["modes"], states[-1]["module hooks"]) == (0, before["module hooks"])


def test_a_guarded_model_is_copied_and_pickled_without_us():
    with guard_model(net := nn.Sequential(nn.LSTM(8, 8))):
        torch.save(net, file := io.BytesIO())
        twin = copy.deepcopy(net)
    assert b"precision_hooks" not in file.getvalue() + pickle.dumps(twin) and vars(net).keys() == vars(twin).keys()


@pytest.mark.parametrize("how", ["before", "after", "in place", "helper"])
def test_compiled_evaluation_is_watched_and_compiles_no_more(how):
    def run(guarded):
        torch.compiler.reset()
        counters.clear()
        torch.manual_seed(0)
        net = call = stack_of(2, Moments)
        if how == "before":
            net = call = torch.compile(net, backend="aot_eager", fullgraph=True)
        guard = guard_model(net) if guarded else None
        if how == "in place":
            net.compile(backend="aot_eager")
        elif how != "before":
            call = torch.compile(net if how == "after" else lambda x: net(x), backend="aot_eager", fullgraph=True)
        with torch.no_grad(), torch.autocast("cpu"):
            results = [call(x).tolist() for x in inputs()]
        if guard:
            guard.close()
        return (results, dict(counters["stats"]), dict(counters["graph_break"])), guard and guard.report

    outcome, report = run(True)
    assert outcome == run(False)[0] and rules(report) == ["amplified-rounding"] * SUITS_COMPILE
    assert SUITS_COMPILE or "torch 2.13" in str(report.not_checked)


def test_run_guards_a_script_that_only_infers():
    write(
        "infer.py",
        """
        import torch
        from tests.support import Moments, Net, points, stack_of
        first, second = Net().eval(), stack_of(2, Moments).eval()
        with torch.inference_mode(), torch.autocast("cpu"):
            print([first(x).mean().item() for x, _ in points(9)], second(points(1)[0][0]).mean().item())
        """,
    )
    done = python(*RUN, "infer.py")
    assert done.returncode == 0 and "warning[amplified-rounding]" in done.stderr, done.stderr
    assert "10 evaluation passes" in our_lines(done)[-1] and "not checked" not in done.stderr
