"""`lost-updates` over a whole run: what the first step hides, and the sound runs that look the same."""

import gc
import math
import re
from contextlib import nullcontext

import optimi
import pytest
import torch
from accelerate import Accelerator
from torch import nn

from integration_tests.support import loop, train_under
from precision_hooks import guard_accelerator
from precision_hooks.facts import LostShare
from precision_hooks.guard.reporter import Reporter
from tests.support import (
    BF16,
    FP32,
    Net,
    adamw,
    finding,
    language_loss,
    llama,
    points,
    random_states,
    rules,
    squared_error,
    unmoved,
    weights,
)

both_frameworks = pytest.mark.parametrize("framework", ["lightning", "accelerate"])


@pytest.fixture
def lost_share(monkeypatch):
    """The share that the latest run's closing line gives, with all its digits."""
    shares, sign_off = [], Reporter.sign_off
    monkeypatch.setattr(Reporter, "sign_off", lambda *args: shares.append(args[2].get(LostShare)) or sign_off(*args))
    return lambda: shares[-1] and shares[-1].share


def layer(dtype=BF16):
    """At a rate of 3e-4, Adam's first step is just over half the gap between these weights' values."""
    net = nn.Linear(16, 16, bias=False)
    nn.init.uniform_(net.weight, 0.07, 0.12)
    return net.to(dtype)


def noise(steps, dtype=BF16):
    return [((x / 100).to(dtype), y) for x, y in torch.randn(steps, 2, 4, 16)]


def schedule(rate, declared=None):
    def set_rate(index, optimizer):
        optimizer.param_groups[0].update({"lr": rate(index + 1)} | ({"initial_lr": declared} if declared else {}))

    return set_rate


class Dithered(torch.optim.Optimizer):
    """Sign descent with stochastic rounding, which the decay either shares or misses."""

    def __init__(self, params, lr, weight_decay=0.0, rounds_decay_first=False):
        super().__init__(params, {"lr": lr, "weight_decay": weight_decay, "rounds_decay_first": rounds_decay_first})

    @torch.no_grad()
    def step(self, closure=None):
        with torch.enable_grad():
            closure and closure()
        for group in self.param_groups:
            for p in group["params"]:
                decayed = (p if group["rounds_decay_first"] else p.float()) * (1 - group["lr"] * group["weight_decay"])
                exact = decayed.float() - group["lr"] * p.grad.float().sign()
                gap = exact.abs().log2().floor().exp2() * torch.finfo(p.dtype).eps
                p.copy_(exact + gap * (torch.rand_like(exact) - 0.5))


@both_frameworks
@pytest.mark.also_on_cuda
def test_updates_that_survive_only_the_first_step_are_told_once(framework, lost_share):
    net, stayed = layer(), []
    last = weights(net)

    def compare(index, optimizer):
        stayed.append(unmoved(last, net))
        last.update(weights(net))

    options = {"check_every": 10}
    report = train_under(framework, net, noise(60), optimizer=adamw(3e-4), each_step=compare, options=options)
    assert stayed[0] == 0 and min(stayed[20:]) > 0.9 and lost_share() > 0.7
    assert re.match(r"\d\d% of all updates in 20 steps were lost", finding(report, "lost-updates").message)


@pytest.mark.parametrize(
    ("rate", "factor"),
    [(2e-4, lambda step: 1), (3e-4, lambda step: min(step / 20, (200 - step) / 180))],
    ids=["constant", "warm-up and decay"],
)
def test_the_share_of_lost_updates_is_that_of_a_float32_optimizer_fed_the_same_gradients(rate, factor, lost_share):
    net = llama().to(BF16)
    masters = [p.detach().float() for p in net.parameters()]
    reference, before, sums = adamw(rate)(masters), [], torch.zeros(2)

    def step_reference(run):
        for optimizer in (run.optimizer, reference):
            optimizer.param_groups[0]["lr"] = rate * factor(run.step)
        before[:] = weights(net).values()
        for wide, p in zip(masters, net.parameters(), strict=True):
            wide.copy_(p.detach()).grad = p.grad.float()
        reference.step()

    def add_up(run):
        for wide, old, new in zip(masters, before, net.parameters(), strict=True):
            size = (wide - old).abs()
            sums.add_(torch.stack([size[old == new].sum(), size.sum()]))

    text = torch.randint(48, (200, 2, 16))
    loop(net, text, loss=language_loss, optimizer=adamw(rate), before_step=step_reference, each_step=add_up)
    true = (sums[0] / sums[1]).item()
    print(f"estimated {lost_share():.1%}; true {true:.1%}")
    assert 0.25 < true < 0.6 and abs(lost_share() - true) < 0.1


def test_keep_fp32_is_offered_with_its_cost_only_where_it_wins_back_most():
    def fix(rate):
        run = loop(llama().to(BF16), torch.randint(48, (3, 2, 16)), loss=language_loss, optimizer=adamw(rate))
        return finding(run.report, "lost-updates").fix

    assert fix(1e-3).startswith("pass the guard keep_fp32=['norm'] (adds 320 B of weights")
    assert "keep_fp32" not in fix(1e-4)


SOUND = {
    "float32": lambda: (layer(FP32), noise(60, FP32), {"optimizer": adamw(3e-4)}),
    "kahan": lambda: (layer(), noise(60), {"optimizer": lambda p: optimi.AdamW(p, 1e-5, triton=False)}),
    "stochastic rounding": lambda: (layer(), noise(60), {"optimizer": lambda p: Dithered(p, 1e-5)}),
    "a long warm-up": lambda: (
        layer(),
        noise(150),
        {"optimizer": adamw(0.0), "each_step": schedule(lambda step: 3e-3 * min(1, step / 120) ** 3)},
    ),
    "a warm-up in stairs": lambda: (
        layer(),
        noise(90),
        {"optimizer": adamw(3e-3), "each_step": schedule(lambda step: 3e-3 if step > 70 else 1e-4, 3e-3)},
    ),
    "a decay to zero": lambda: (
        layer(),
        noise(150),
        {"optimizer": adamw(3e-3), "each_step": schedule(lambda step: 3e-3 * math.exp(-step / 15))},
    ),
    "converged": lambda: (Net().to(BF16), points(700, BF16), {"optimizer": adamw(4e-3)}),
    "sparse gradients": lambda: (
        nn.Embedding(500, 8, sparse=True).to(BF16),
        torch.randint(500, (60, 16)),
        {"optimizer": lambda p: torch.optim.SparseAdam(p, 0.1), "loss": lambda n, b: n(b).float().square().sum()},
    ),
}


@pytest.mark.parametrize("case", SOUND)
def test_sound_runs_stay_quiet(case, lost_share):
    net, batches, settings = SOUND[case]()
    report = train_under("accelerate", net, batches, options={"check_every": 10}, **settings)
    assert (rules(report), report.not_checked) == ([], [])
    assert (lost_share() is None) == (case == "float32")
    assert lost_share() == 0 or case not in ("kahan", "stochastic rounding")


def test_a_run_that_resumes_in_the_tail_of_a_decay_stays_quiet(lost_share):
    def tail(run):
        run.optimizer.param_groups[0].update(lr=1e-4 * (1 - run.step / 60), initial_lr=3e-3)

    assert rules(loop(layer(), noise(60), optimizer=adamw(3e-3), before_step=tail).report) == [] and lost_share() > 0.9


@both_frameworks
@pytest.mark.also_on_cuda
def test_a_first_update_without_a_gradient_is_tried_again(framework):
    def run(first_gradient):
        steps = iter(range(12))
        loss = lambda net, batch: squared_error(net, batch) * (next(steps) >= first_gradient)  # noqa: E731
        return train_under(framework, layer(), noise(12), loss=loss, optimizer=adamw(1e-6))

    report = run(5)
    assert finding(report, "lost-updates").message.startswith("100% of the update") and report.not_checked == []
    assert run(12).not_checked == ["lost-updates: no update with a finite, non-zero gradient was seen"]


@both_frameworks
@pytest.mark.parametrize(
    ("optimizer", "is_lost", "is_told"),
    [
        (lambda p: Dithered(p, 1e-3, 0.2, rounds_decay_first=True), True, True),
        (lambda p: Dithered(p, 1e-3, 0.02, rounds_decay_first=True), True, False),
        (lambda p: Dithered(p, 1e-3, 0.2), False, False),
    ],
    ids=["lost", "too little so far", "kept"],
)
def test_weight_decay_that_misses_the_stochastic_rounding(framework, optimizer, is_lost, is_told):
    net = nn.Embedding(64, 32).to(BF16)
    idle = net.weight[32:].detach().double().norm()  # rows that only the decay touches
    loss = lambda net, batch: net(batch).float().sum()  # noqa: E731
    report = train_under(framework, net, [torch.arange(32)] * 50, loss=loss, optimizer=optimizer)
    assert (net.weight[32:].double().norm() > 0.999 * idle) == is_lost
    expected = "the weight decay of 1 tensor is lost to rounding in bfloat16: it should have taken 1.0% off"
    assert [found.message[: len(expected)] for found in report.findings if found.rule == "lost-updates"] == [
        expected
    ] * is_told


@pytest.mark.parametrize(("fused", "expected"), [(False, ["lost-updates"]), (True, [])])
def test_the_printed_fix_keeps_the_weight_decay(fused, expected):
    def mean(decay, options):
        torch.manual_seed(0)
        net, slopes = nn.ParameterList([torch.full((64, 64), 1.5, dtype=BF16)]), torch.randn(40, 64, 64)
        optimizer = adamw(3e-2, weight_decay=decay, fused=fused)
        run = loop(net, slopes, loss=lambda n, b: (n[0] * b).sum(), optimizer=optimizer, options=options)
        return net[0].double().mean().item(), run.report

    (decayed, report), (plain, _) = mean(0.01, {}), mean(0.0, False)
    assert rules(report) == expected and 1 - decayed / plain == pytest.approx(0.012 * fused, abs=0.002)


@pytest.mark.also_on_cuda
def test_sampling_changes_neither_the_weights_nor_the_random_state():
    def run(options):
        torch.manual_seed(0)
        net = Net(dropout=0.2).to(BF16)
        loop(net, points(40, BF16), optimizer=lambda p: Dithered(p, 1e-3, 0.5), options=options)
        return [p.tolist() for p in net.parameters()], random_states()

    assert run({"check_every": 7}) == run(False)


def test_sampled_steps_add_no_graph_to_a_step_that_is_compiled_whole():
    def run(guarded):
        torch._dynamo.reset()
        torch.manual_seed(0)
        accelerator, net, graphs = Accelerator(cpu=True), layer(), []
        with guard_accelerator(accelerator, check_every=10) if guarded else nullcontext():
            net, optimizer = accelerator.prepare(net, torch.optim.SGD(net.parameters(), 20.0, weight_decay=1e-3))

            @torch.compile(backend=lambda graph, inputs: graphs.append(graph) or graph.forward)
            def step(batch):
                accelerator.backward(squared_error(net, batch))
                optimizer.step()
                optimizer.zero_grad()

            for batch in noise(25):
                step(batch)
        return net.weight.tolist(), len(graphs)

    assert run(True) == run(False)


def test_memory_grows_neither_with_the_steps_nor_with_the_tensors():
    def held(side, steps):
        def measure(run):
            if run.step == steps - 1:
                tensors = [t for t in gc.get_referrers(torch.Tensor) if type(t) is torch.Tensor]
                tensors = filter(torch._C._has_storage, tensors)  # other tests leave some without
                state = {id(value) for value in run.optimizer.state[net[0]].values()}
                sizes.append(sum(t.untyped_storage().nbytes() for t in tensors if id(t) not in state))

        gc.collect()
        net, sizes = nn.ParameterList([torch.ones(side, side, dtype=BF16)]), []
        loop(net, range(steps), loss=lambda n, b: n[0].float().sum(), each_step=measure, options={"check_every": 10})
        return sizes[0]

    few = held(64, 25)
    assert held(64, 205) <= few + 32_000 and held(512, 25) <= few + 32_000


@pytest.mark.gpu
@pytest.mark.parametrize("rate_is_a_tensor", [False, True])
def test_sampled_steps_never_wait_for_the_device(rate_is_a_tensor, monkeypatch):
    """The run has a warm-up, first gradients of zero, weight decay and an average, so that every probe has work."""
    net, waits = layer().cuda(), []
    average = net.weight.detach().clone()
    rate = torch.tensor(1e-6, device="cuda") if rate_is_a_tensor else 1e-6
    steps, synchronize = iter(range(60)), torch.cuda.Event.synchronize
    monkeypatch.setattr(torch.cuda.Event, "synchronize", lambda event: waits.append(event) or synchronize(event))

    class Descent(torch.optim.Optimizer):
        @torch.no_grad()
        def step(self, closure=None):
            for p in self.param_groups[0]["params"]:
                p.sub_(self.param_groups[0]["lr"] * p.grad.sign())

    def loss(net, batch):
        average.lerp_(net.weight.detach(), 0.5)
        return squared_error(net, batch) * (next(steps) >= 5)

    accelerator, batches = Accelerator(), [(x.cuda(), y.cuda()) for x, y in noise(60)]
    with pytest.warns(match="lost-updates"), guard_accelerator(accelerator, check_every=50) as guard:
        net, optimizer = accelerator.prepare(net, Descent(net.parameters(), {"lr": rate, "weight_decay": 0.1}))
        try:
            for step, batch in enumerate(batches, 1):
                is_between_checks = step > 3 and step % 50
                torch.cuda.set_sync_debug_mode("error" if is_between_checks else "default")
                waits.clear()
                optimizer.param_groups[0]["lr"] += 1e-6 * (step < 10)
                accelerator.backward(loss(net, batch))
                optimizer.step()
                optimizer.zero_grad()
                assert not (waits and is_between_checks)
        finally:
            torch.cuda.set_sync_debug_mode("default")
    assert (rules(guard.report), guard.report.not_checked) == (["lost-updates"], [])
