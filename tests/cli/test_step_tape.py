"""A step that is run again from the tape gives the loss and the gradients of the same code, in any precision."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from precision_hooks.api.planning.gradients import NoGradient
from precision_hooks.cli.step_tape import StepTape
from precision_hooks.compat.patching import Lifetime
from tests.support import BF16, FP16, Net


class Doubled(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        return x.clone()

    @staticmethod
    def backward(context, gradient):
        return 2 * gradient


def two_calls(net, x):
    return F.softplus(net(x) - net(x.flip(0))).mean()


def writes(net, x):
    total, rows = torch.zeros(()), torch.zeros(2, 16, 1)
    for at in range(2):
        rows[at] = net(x + at)
    rows[0].mul_(3)
    total += rows.square().mean()
    return total


def reads_a_weight(net, x):
    return (net.up(x) @ net.head.weight.T).square().mean() + net.up.weight.norm()


def logs_and_evaluates(net, x):
    y = net(x)
    seen = y.detach().sum().item()
    with torch.no_grad():
        net(x * seen)
    return Doubled.apply(y).float().square().mean()


def without_autocast(net, x):
    y = net(x)
    with torch.autocast("cpu", enabled=False):
        return (y.float().T @ x).square().mean()


def gradient_penalty(net, x):
    x = x.clone().requires_grad_()
    (slope,) = torch.autograd.grad(net(x).sum(), x, create_graph=True)
    return slope.square().mean()


def taped(step, net, x):
    with Lifetime() as during, torch.autocast("cpu", BF16):
        tape = StepTape(net, "cpu", during, wraps_forward=False)
        during.intercept(nn.Module, "__call__", tape.call_module)
        loss = step(net, x)
    return tape.replay_of(loss)


@pytest.mark.parametrize("dtype", [None, FP16])
@pytest.mark.parametrize(
    "step", [two_calls, writes, reads_a_weight, logs_and_evaluates, without_autocast, gradient_penalty]
)
def test_a_replay_equals_the_code(step, dtype):
    def result(function):
        net.zero_grad()
        with torch.autocast("cpu", dtype, enabled=dtype is not None):
            loss = function()
        loss.backward()
        return [loss, *(p.grad for p in net.parameters())]

    net, x = Net(), torch.randn(16, 8)
    replay = taped(step, net, x)
    for _ in range(2):
        torch.testing.assert_close(result(replay), result(lambda: step(net, x)), rtol=0, atol=0)


def test_a_call_that_the_loss_does_not_need_is_left_out():
    net, calls = Net(), []
    replay = taped(logs_and_evaluates, net, torch.randn(16, 8))
    net.register_forward_hook(lambda *_: calls.append(1))
    replay()
    assert calls == [1]


def test_a_discriminators_loss_on_detached_results_is_not_the_models():
    net, critic = Net(), nn.Linear(1, 1)
    with Lifetime() as during:
        tape = StepTape(net, "cpu", during, wraps_forward=False)
        during.intercept(nn.Module, "__call__", tape.call_module)
        fake = net(torch.randn(16, 8))
        losses = [critic(torch.ones(1)).sum(), critic(fake.detach()).sum(), critic(fake).sum()]
    assert list(map(tape.leads_to, losses)) == [False, False, True]


def test_a_loss_that_got_past_the_tape_is_refused():
    def step(net, x):
        rows = torch.zeros(2, 16, 1)
        rows[0].copy_(net(x))
        return (rows + net(x)).mean()

    with pytest.raises(NoGradient, match="cannot be run again"):
        taped(step, Net(), torch.randn(16, 8))()
