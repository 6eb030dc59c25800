"""Rounding that shows in choices, results and frozen weights; and sound runs that look like those."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from integration_tests.planted import Planted, own_loss, words
from integration_tests.support import Task, fit, loader, loop, plain_loop, trainer_with
from precision_hooks import PrecisionGuard, compare_to_float32, guard_model
from tests.support import BF16, Net, device, finding, points, rules, sgd, squared_error

pytestmark = pytest.mark.filterwarnings("ignore")


def layer(outputs=1, weight=0.5, bias=0.0):
    made = nn.Linear(16, outputs)
    nn.init.normal_(made.weight, std=weight)
    nn.init.constant_(made.bias, bias)
    return made


def infer(net, after, *, mode=torch.no_grad, rows=256, passes=3):
    """`after` gets the layer's 16-bit result. What it returns is kept."""
    with guard_model(net.to(device())) as guard, mode(), torch.autocast(device(), BF16):
        kept = [after(net(x)) for x in torch.randn(passes, rows, 16, device=device())]
    assert guard.report.not_checked == [] and len(kept) == passes
    return guard.report


EDGES = torch.linspace(0.99, 1, 64)
CHOICES = {
    "argsort": (layer, {"bias": 6.0}, lambda y: y.sigmoid().flatten().argsort(descending=True, stable=True)),
    "ascending sort": (layer, {"bias": 6.0}, lambda y: y.sigmoid().flatten().sort().indices),
    "topk": (layer, {"outputs": 64, "bias": 6.0}, lambda y: y.sigmoid().topk(2).indices),
    "argmax": (layer, {"outputs": 8, "weight": 0.1}, lambda y: (y + 300).argmax(-1)),
    "max": (layer, {"outputs": 8, "weight": 0.1}, lambda y: (y + 300).max(-1).indices),
    "threshold": (layer, {"bias": 4.0}, lambda y: y.sigmoid().float() > 0.9995),
    "pixels": (layer, {}, lambda y: (y.sigmoid() * 4000).long()),
    "round": (layer, {}, lambda y: (y.sigmoid() * 4000).round_().long()),
    "bucketize": (layer, {"bias": 6.0}, lambda y: torch.bucketize(y.sigmoid().float(), EDGES.to(y.device))),
}


@pytest.mark.also_on_cuda
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("name", CHOICES)
def test_a_changed_choice_is_found_and_the_cast_cures_it(name, mode):
    make, settings, choose = CHOICES[name]
    found = finding(infer(make(**settings), choose, mode=mode), "decision-rounded")
    assert f"at {__file__}:{choose.__code__.co_firstlineno}" in found.evidence and ".float()" in found.fix
    assert rules(infer(make(**settings), lambda y: choose(y.float()), mode=mode)) == []


def test_the_share_is_that_of_the_choices_made_both_ways():
    net, x = layer(8, 0.1), torch.randn(512, 16)
    with compare_to_float32(net) as comparison, torch.no_grad(), torch.autocast("cpu"):
        picks = ((y := net(x)) + 100).argmax(-1)
    (choice,) = comparison.table.choices
    cured = y.float().gather(1, picks[:, None])[:, 0] < y.float().amax(-1)
    assert choice.differ == (picks != net(x).argmax(-1)).float().mean().item() and choice.what == "picks"
    assert choice.curable == cured.float().mean().item() and f"({cured.sum()} of 512)" in comparison.findings[0].message
    assert "of picks differ from float32's" in str(comparison)


SOUND = {
    "a temperature before a top-50": ({"outputs": 1000}, lambda y: (y / 0.7).topk(50).indices),
    "a temperature before a sort": ({"outputs": 1000}, lambda y: (y / 0.7).sort(descending=True).indices),
    "a 16-bit softmax in a router": ({"outputs": 8, "weight": 0.1}, lambda y: y.softmax(-1).topk(2)),
    "8-bit quantization": ({"outputs": 64}, lambda y: (y / y.abs().max() * 127).round().clamp(-127, 127)),
    "an image": ({"outputs": 64}, lambda y: ((y.tanh() / 2 + 0.5).clamp(0, 1) * 255).round().to(torch.uint8)),
    "an untrained classifier": ({"weight": 0.005}, lambda y: (y.sigmoid(), y.sigmoid() > 0.5)),
    "untrained log-probabilities": ({"outputs": 500, "weight": 0.005}, lambda y: y.log_softmax(-1)[:, 0].tolist()),
    "a cosine with itself": ({"outputs": 64}, lambda y: (F.normalize(y) * F.normalize(y)).sum(-1).clamp(-1, 1)),
    "a mean that is zero": ({}, lambda y: (10 * y - (10 * y).mean()).mean().item()),
    "a scale": ({"outputs": 4}, lambda y: (y * 1000).float()),
    "a layer that is itself far from zero": ({"bias": 100.0}, lambda y: y.float()),
}


@pytest.mark.parametrize("rows", [1, 4, 256])
@pytest.mark.parametrize("name", SOUND)
def test_what_only_looks_like_it_is_quiet(name, rows):
    assert rules(infer(layer(**SOUND[name][0]), SOUND[name][1], rows=rows)) == []


def test_a_policy_ratio_that_rounding_clips():
    def run(is_faulty):
        def loss(net, batch):
            with torch.no_grad():
                for _ in range(300):  # a generation
                    net(batch[0]).softmax(-1).multinomial(1)
                before = chances(net(batch).float() if not is_faulty else net(batch))
            ratio = (chances(net(batch).float()) - before).exp()
            return -ratio.clamp(0.99, 1.01).mean()

        def chances(logits):
            return logits.log_softmax(-1)[..., 0]

        return rules(loop(layer(64), list(torch.randn(4, 8, 64, 16)), "bf16", loss=with_bf16_results(loss)).report)

    def with_bf16_results(loss):
        return lambda net, batch: loss(lambda x: net(x).to(BF16), batch)

    assert (run(True), run(False)) == (["decision-rounded"], [])


RESULTS = {
    "returned": lambda y: (y * 1300 + 101_000).float(),
    "read back": lambda y: (y * 1300 + 101_000).float().tolist(),
    "as an array": lambda y: (y * 1300 + 101_000).float().cpu().numpy(),
    "one channel": lambda y: y * y.new_tensor([1, 1300]) + y.new_tensor([0, 101_000]),
    "summed": lambda y: sum(y[:, 0].sigmoid().repeat(4)).item(),
}


@pytest.mark.also_on_cuda
@pytest.mark.parametrize("name", RESULTS)
def test_a_rounded_result_is_found_and_the_cast_cures_it(name):
    assert rules(infer(layer(2, 0.25), RESULTS[name])) == ["result-rounded"]
    assert rules(infer(layer(2, 0.25), lambda y: RESULTS[name](y.float()))) == []


def test_its_figure_is_the_error_beside_the_spread():
    net, x = layer(1, 0.25), torch.randn(256, 16)
    with compare_to_float32(net) as comparison, torch.no_grad(), torch.autocast("cpu"):
        pressure = (y := net(x)) * 1300 + 101_000
    exact = y.double() * 1300 + 101_000
    assert f"by {(pressure - exact).square().mean().sqrt() / exact.std():.0%} of its" in comparison.findings[0].message


@pytest.mark.parametrize(
    ("dtype", "batches", "found"), [(BF16, 200, True), (BF16, 20, False), (torch.float32, 200, False)]
)
def test_a_total_over_many_batches(dtype, batches, found):
    total = torch.zeros((), dtype=dtype)
    task, guard = Task(Net(), lambda net, batch: total.add_(net(batch[0]).abs().mean())), PrecisionGuard()
    trainer_with(guard, precision="bf16-mixed").test(task, loader(points(batches)), verbose=False)
    assert rules(guard.report) == ["result-rounded"] * found


@pytest.mark.parametrize("is_faulty", [True, False])
def test_a_dpo_margin_that_stays_at_zero(is_faulty):
    reference, margins = copy.deepcopy(policy := layer(64)), []

    def loss(net, batch):
        def chances(model):
            logits = model(batch)
            return (logits if is_faulty else logits.float()).log_softmax(-1)[..., 0].sum(-1)

        with torch.no_grad():
            before = chances(reference)
        gain = chances(net) - before
        margins.append((margin := gain[:2] - gain[2:]).float().mean().item())
        return -F.logsigmoid(0.1 * margin.float()).mean()

    report = fit(Task(policy, loss, sgd(1e-4)), [torch.randn(4, 100, 16)] * 4, precision="bf16-mixed")
    assert (rules(report), set(margins) == {0}) == (["result-rounded"] * is_faulty, is_faulty)


class Adapted(nn.Module):
    def __init__(self, dtype=BF16):
        super().__init__()
        self.base = nn.Linear(8, 128).to(dtype).requires_grad_(False)
        self.wide = nn.Linear(128, 128).to(dtype).requires_grad_(False)
        self.down, self.up = nn.Linear(128, 4, bias=False), nn.Linear(4, 128, bias=False)
        nn.init.zeros_(self.up.weight)

    def forward(self, x):
        x = self.base(x).relu()
        return (self.wide(x) + self.up(self.down(x))).mean(-1, keepdim=True)

    def delta(self):
        return (self.up.weight @ self.down.weight).detach()


def merge_and_unmerge(net, step):
    net.wide.weight.data += net.delta().to(BF16)
    net.wide.weight.data -= net.delta().to(BF16)


def merge_for_good(net, step):
    if step % 40 == 39:
        net.wide.weight.data += net.delta()
        nn.init.zeros_(net.up.weight)


def prune(net, step):
    net.wide.weight.data *= net.wide.weight.abs() > step / 4000


def follow_a_trainer(net, step, direction=torch.randn(128, 2) @ torch.randn(2, 128)):  # noqa: B008
    net.wide.weight.data += 1e-3 * direction


def frozen_run(after_step, steps=120, rate=1e-2):
    net = Adapted()
    each_step = lambda run: after_step(net, run.step)  # noqa: E731
    return loop(net, points(steps), "bf16", optimizer=lambda p: torch.optim.Adam(p, rate), each_step=each_step).report


@pytest.mark.parametrize("every", [1, 8])
def test_frozen_weights_that_wander(every):
    found = finding(frozen_run(lambda net, step: step % every or merge_and_unmerge(net, step)), "frozen-weights-drift")
    assert found.names == ("wide.weight",)


@pytest.mark.parametrize("change", [merge_for_good, prune, follow_a_trainer])
def test_frozen_weights_that_are_meant_to_change(change):
    assert rules(frozen_run(change)) == []


def test_a_teacher_that_follows_its_student():
    student = Net(128)
    both = nn.ModuleList([student, teacher := copy.deepcopy(student).to(BF16).requires_grad_(False)])
    sync = lambda run: run.step % 10 or teacher.load_state_dict(student.state_dict())  # noqa: E731
    report = loop(both, points(120), "no", loss=lambda _, batch: squared_error(student, batch), each_step=sync).report
    assert rules(report) == []


def test_a_merge_that_is_lost():
    net = Adapted()
    with guard_model(net, optimizer := torch.optim.Adam([net.down.weight, net.up.weight], 1e-5)) as guard:
        plain_loop(net, optimizer, points(10), autocast=BF16)
        before = net.wide.weight.clone()
        net.wide.weight.data += net.delta()
    unchanged = (net.wide.weight == before)[:64, :64].float().mean()
    assert f"left {unchanged:.1%} of their values unchanged" in finding(guard.report, "lost-updates").message


@pytest.mark.parametrize("way", ["lightning", "accelerate", "evaluation"])
def test_a_longer_batch_is_watched_too(way):
    batches = [*words(6, 200), *words(1, 280), *words(2, 100)]
    if way == "lightning":
        report = fit(Task(Planted("positions"), own_loss), batches, precision="bf16-mixed")
    elif way == "accelerate":
        report = loop(Planted("positions"), batches, "bf16", loss=own_loss).report
    else:
        with guard_model(net := Planted("positions")) as guard, torch.no_grad(), torch.autocast("cpu"):
            [net(batch) for batch in batches]
        report = guard.report
    assert "280 positions" in finding(report, "integers-rounded").message


def test_twice_the_length_is_watched_once_and_only_warns():
    modes = []

    def loss(net, batch):
        value = net(batch)
        modes.append(torch._C._len_torch_dispatch_stack())
        return value

    batches = [*words(4, 20), *words(2, 30), *words(2, 40), *words(1, 70)]
    loop(Planted(), batches, "bf16", loss=loss)
    assert modes == [1, 1, 1, 0, 0, 0, 1, 0, 0]
