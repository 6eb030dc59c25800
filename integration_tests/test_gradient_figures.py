"""The gradient's error, each parameter's and where it comes in, against a float32 run without the package."""

import copy
import json
import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from integration_tests.fuzz.parts import halve
from precision_hooks import PrecisionError, Report, compare_to_float32
from tests.support import BF16, FP16, Net, points, squared_error


def relative(real, exact):
    return ((real.double() - exact.double()).norm() / exact.double().norm()).item()


def joined(net):
    return torch.cat([weight.grad.flatten() for weight in net.parameters()])


def both_runs(net, step, dtype=BF16):
    """`step` gets a model and the autocast to run it under. Returns the comparison and the float32 twin."""
    twin = copy.deepcopy(net).float()
    step(twin, lambda: torch.autocast("cpu", enabled=False))
    with compare_to_float32(net) as comparison:
        step(net, lambda: torch.autocast("cpu", dtype))
    return comparison, twin


def one_step(net, autocast):
    with autocast():
        loss = squared_error(net, points(1)[0])
    loss.backward()


def test_each_parameter_has_its_error_and_its_cosine():
    comparison, twin = both_runs(net := Net(), one_step)
    assert comparison.gradient_error == pytest.approx(relative(joined(net), joined(twin)), rel=1e-3)
    assert set(comparison.parameters) == set(dict(net.named_parameters()))
    for name, told in comparison.parameters.items():
        real, exact = (each.get_parameter(name).grad.double().flatten() for each in (net, twin))
        assert told.error == pytest.approx(relative(real, exact), rel=1e-2)
        assert 1 - told.cosine == pytest.approx(1 - F.cosine_similarity(real, exact, 0).item(), rel=0.02, abs=1e-9)
    assert sum(told.part for told in comparison.parameters.values()) == pytest.approx(1)
    assert comparison.flops == {"bfloat16": 1.0}


def test_check_holds_the_gradient_to_its_tolerance():
    comparison, _ = both_runs(Net(), one_step)
    comparison.check(gradient_tolerance=2 * comparison.gradient_error)
    with pytest.raises(PrecisionError, match=r"^the gradient's error is .* the largest parts: \w+\.weight"):
        comparison.check(1.0, gradient_tolerance=comparison.gradient_error / 2)
    with compare_to_float32(net := Net()) as forward_only, torch.autocast("cpu"):
        net(torch.randn(4, 8))
    assert (forward_only.gradient_error, forward_only.parameters) == (None, {})
    with pytest.raises(PrecisionError, match="not measured, since no backward pass"):
        forward_only.check(gradient_tolerance=1.0)


def test_a_gradient_that_is_zero_in_truth_does_not_lead_the_table():
    def step(net, autocast):
        with autocast():
            loss = (net(points(1)[0][0]).float() * torch.arange(32.0)[:, None].cos()).sum()
        loss.backward()

    comparison, _ = both_runs(nn.Sequential(nn.Linear(8, 16), nn.BatchNorm1d(16), nn.Linear(16, 4)), step)
    assert comparison.parameters["0.bias"].error > 10 and comparison.gradient_error < 0.1
    assert comparison.table.grids()[0].rows[0][0] != "0.bias"


def test_gradients_that_are_not_finite_have_no_cosine():
    with compare_to_float32(net := Net()) as comparison, torch.autocast("cpu", FP16):
        torch.amp.GradScaler("cpu", 2.0**19).scale(squared_error(net, points(1)[0])).backward()
    bad = int((~joined(net).isfinite()).sum())
    assert bad > 0 and (comparison.gradient_cosine, comparison.gradient_error) == (None, None)
    assert comparison.table.gradients_not_finite == bad and "cosine 1" not in str(comparison)
    assert any("loss scaler's first steps" in entry for entry in comparison.not_checked)
    stored = json.loads(json.dumps(comparison.report.to_dict(), allow_nan=False))
    assert Report.from_dict(stored).to_dict() == stored


@pytest.mark.parametrize("dtype", [torch.float32, BF16])
def test_accumulated_gradients_are_measured_as_they_end_up(dtype):
    x = 1 + torch.randn(128, 4, 8).to(BF16)

    def step(net, autocast):
        for chunk in x:
            with autocast():
                net(chunk.to(net.weight.dtype)).float().square().mean().backward()

    comparison, twin = both_runs(net := nn.Linear(8, 8).to(dtype), step)
    assert comparison.gradient_error == pytest.approx(relative(joined(net), joined(twin)), rel=0.05)


def test_gradients_of_separate_steps_are_not_added_up():
    errors = []

    def step(net, autocast):
        for sign in (1, -1):
            with autocast():
                (sign * squared_error(net, points(1)[0])).backward()
            errors.append(joined(net))
            net.zero_grad(set_to_none=False)

    comparison, _ = both_runs(Net(), step)
    assert comparison.gradient_error == pytest.approx(relative(errors[2], errors[0]), rel=1e-3)


class ChunkedLoss(torch.autograd.Function):
    """As fused losses do, it adds up its weight's gradient chunk by chunk, in the forward pass."""

    @staticmethod
    def forward(context, x, weight):
        loss, context.total = 0.0, torch.zeros_like(weight)
        for chunk in x.chunk(128):
            out = chunk @ weight.T
            loss += out.float().square().sum()
            context.total += 2 * out.T @ chunk
        return loss

    @staticmethod
    def backward(context, gradient):
        return None, context.total * gradient


LOSSES = {
    "by autograd": lambda net, x: sum(net(chunk).float().square().sum() for chunk in x.chunk(128)),
    "by hand": lambda net, x: ChunkedLoss.apply(x, net.weight),
}


@pytest.mark.parametrize("how", LOSSES)
def test_the_table_says_where_the_error_comes_in(how):
    x = 1 + torch.randn(512, 16).to(BF16)

    def step(net, autocast):
        LOSSES[how](net, x.to(net.weight.dtype)).backward()

    comparison, twin = both_runs(net := nn.Linear(16, 16, bias=False).to(BF16), step)
    assert comparison.gradient_error == pytest.approx(relative(joined(net), joined(twin)), rel=0.02)
    first = comparison.table.gradient_sources[0]
    assert (first.op, first.is_backward) == ("add", how == "by autograd") and first.part > 0.8
    assert "test_gradient_figures.py" in first.line and "calls of add" in str(comparison)
    assert math.fsum(source.part for source in comparison.table.gradient_sources) <= 1.001


@pytest.mark.skipif(torch.__version__ < "2.13", reason="graphs are replayed from torch 2.13 on")
def test_a_compiled_backward_pass_that_is_not_replayed_is_never_called_exact():
    net = nn.Linear(16, 16)

    @torch.compile(backend="aot_eager")
    def step(x):
        with torch.autocast("cpu", BF16):
            return halve(net(x)).float().square().mean()

    with compare_to_float32(net) as comparison:
        step(torch.randn(32, 16)).backward()
    assert comparison.gradient_error is None and comparison.not_checked
