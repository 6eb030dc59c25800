"""The output's error, the shares and the largest activation, each against a run without the package."""

import copy
import math
import re
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from integration_tests.support import Task, fit, loop, plain_loop
from precision_hooks import PrecisionError, PrecisionWarning, compare_to_float32, guard_model
from precision_hooks.compat.calls import SUITS_COMPILE
from precision_hooks.shadow import output_meter
from precision_hooks.shadow.distance import Distance, distance
from tests.support import BF16, FP16, Moments, Net, llama, points, rules, sentences, stack_of


def relative(real, exact):
    return ((real.double() - exact.double()).norm() / exact.double().norm()).item()


def nats(real, exact):
    real, exact = real.double().log_softmax(-1), exact.double().log_softmax(-1)
    return (exact.exp() * (real - exact).square()).sum(-1).mean().sqrt().item()


def test_a_distance_is_relative_or_in_nats_and_changes_nothing():
    exact = 3 * torch.randn(4, 7, 50)
    real, before = exact.to(BF16), exact.clone()
    assert distance(real, exact) == pytest.approx(relative(real, exact), rel=1e-5)
    assert distance(real.mT, exact.mT, 1) == pytest.approx(nats(real, exact), rel=1e-3)
    assert torch.equal(exact, before) and Distance().error is None
    assert distance(torch.full((3,), math.inf), torch.ones(3)) == math.inf
    assert distance(torch.full((3,), math.nan), torch.full((3,), math.nan)) is None
    assert distance(torch.tensor([1.5, -math.inf]), torch.tensor([1.0, -math.inf])) == 0.5


class Shifted(nn.Linear):
    def forward(self, x, shift):
        return (super().forward(x) + shift) - shift


@pytest.mark.parametrize("most_taped", [0, 1 << 30])
@pytest.mark.parametrize("shifts", [[0] * 10 + [4] * 10, [4] * 10 + [0] * 10])
def test_every_call_counts_in_any_order(shifts, most_taped, monkeypatch):
    monkeypatch.setattr(output_meter, "_MOST_TAPED", most_taped)
    net, x = Shifted(8, 8).to(BF16), torch.randn(16, 8).to(BF16)
    exact = torch.stack([copy.deepcopy(net).float()(x.float(), shift) for shift in shifts])
    with compare_to_float32(net) as comparison, torch.no_grad():
        real = torch.stack([net(x, shift) for shift in shifts])
    assert comparison.output_error == pytest.approx(relative(real, exact), rel=1e-3)
    assert comparison.modules[""].share == pytest.approx(1, abs=0.01)


def test_every_step_of_a_block_counts():
    net, reals, exacts = Net(), [], []
    optimizer = torch.optim.SGD(net.parameters(), 0.1)
    batches = [scale * torch.randn(32, 8) for scale in (1, 30, 0.1)]
    twin, twins_optimizer = copy.deepcopy((net, optimizer))

    def step(net, optimizer, x):
        with torch.autocast("cpu"):
            out = net(x)
        out.float().square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
        return out.detach()

    for x in batches:
        exacts.append(twin(x).detach())
        step(twin, twins_optimizer, x)
    with compare_to_float32(net) as comparison:
        reals = [step(net, optimizer, x) for x in batches]
    assert comparison.output_error == pytest.approx(relative(torch.cat(reals), torch.cat(exacts)), rel=1e-3)


def test_a_reused_buffer_gives_each_module_its_own_error():
    class Into(nn.Module):
        def forward(self, x, half, shift):
            return half.copy_((x + shift) - shift)

    class Both(nn.Module):
        def __init__(self):
            super().__init__()
            self.fine, self.coarse, self.last = Into(), Into(), nn.Identity()

        def forward(self, x):
            buffer = x.new_zeros(2, *x.shape)
            first = self.fine(x, buffer[0], 0.0)
            self.coarse(x, buffer[1], 16.0)
            return self.last(first)

    with compare_to_float32(net := Both()) as comparison:
        net(torch.randn(64).to(BF16))
    assert comparison.modules["last"].error == comparison.modules["fine"].error < comparison.modules["coarse"].error / 5


@pytest.mark.skipif(not SUITS_COMPILE, reason="graphs are replayed from torch 2.13 on")
@pytest.mark.parametrize("way", ["wrapper", "function"])
def test_a_model_that_is_called_through_compiled_code(way):
    torch.compiler.reset()
    net, x = Net(), torch.randn(32, 8)
    exact, compiled = net(x), torch.compile(net if way == "wrapper" else lambda x: net(x), backend="aot_eager")
    with compare_to_float32(net) as comparison, torch.autocast("cpu"):
        real = compiled(x)
    assert comparison.output_error == pytest.approx(relative(real, exact), rel=1e-3)
    assert comparison.modules[""].error == pytest.approx(relative(real, exact), rel=1e-3)


def test_logits_count_though_a_criterion_follows_and_a_copy_is_returned():
    class Classifier(nn.Module):
        def __init__(self):
            super().__init__()
            self.net, self.criterion = nn.Linear(8, 10), nn.CrossEntropyLoss()

    whole, x, y = Classifier(), 9 * torch.randn(32, 8), torch.randint(10, (32,))
    with compare_to_float32(whole) as comparison, torch.autocast("cpu"):
        whole.criterion(logits := whole.net(x), y)
    assert comparison.output_unit == "nats" and "from float32's, as net returns it" in str(comparison)
    assert comparison.output_error == pytest.approx(nats(logits, whole.net(x)), rel=1e-2)


@pytest.mark.parametrize("rows", [slice(None), slice(1)])
def test_nan_never_passes_a_check(rows):
    x = torch.randn(4, 8)
    x[rows] = math.nan
    with compare_to_float32(net := Net()) as comparison, torch.autocast("cpu"):
        net(x)
    assert (comparison.output_error is None) == (rows == slice(None))
    assert any("inf or NaN in float32 too" in entry for entry in comparison.not_checked)
    assert comparison.modules["head"].error is None and "No op blew up" not in str(comparison)
    for tolerance in (None, 1.0):
        with pytest.raises(PrecisionError):
            comparison.check(tolerance)


@pytest.mark.parametrize("bad", [0, -1, math.nan, "0.1", True])
def test_a_bad_tolerance_is_refused(bad):
    with compare_to_float32(net := Net()) as comparison:
        net(torch.randn(4, 8))
    with pytest.raises(PrecisionError, match="the gradient tolerance must be a number above 0"):
        comparison.check(gradient_tolerance=bad)


class Routed(nn.Module):
    def __init__(self, uses_picks=True):
        super().__init__()
        self.router, self.experts, self.uses_picks = nn.Linear(8, 16), nn.Embedding(16, 8), uses_picks
        nn.init.constant_(self.router.bias, 4)

    def forward(self, x):
        best, picks = self.router(x).max(-1)
        return self.experts(picks) * best[:, None] if self.uses_picks else best


def test_a_figure_says_when_it_leaves_out_a_choice():
    def compared(net):
        with compare_to_float32(net) as comparison, torch.autocast("cpu"):
            net(x)
        return comparison

    net, x = Routed(), torch.randn(512, 8)
    with torch.autocast("cpu"):
        picks = net.router(x).max(-1).indices
    differ = (picks != net.router(x).argmax(-1)).float().mean().item()
    (entry,) = (comparison := compared(net)).not_checked
    assert f"leave out that {differ:.1%} of the picks (in Routed) differ" in entry
    assert "not counting choices or draws that differ" in str(comparison)
    with pytest.warns(PrecisionWarning, match="within the tolerance, but its error leaves out choices"):
        comparison.check(1.0)
    assert compared(Routed(uses_picks=False)).not_checked == []


@pytest.mark.parametrize(
    ("draw", "told"),
    [
        (lambda y: y + torch.randn_like(y), "randn_like .* draws in bfloat16"),
        (lambda y: y * y.float().sigmoid().bernoulli(), "bernoulli .* may come out otherwise"),
        (lambda y: y * y.sign(), "sign .* may come out otherwise"),
        (lambda y: y + torch.randn(y.shape), None),
        (lambda y: F.dropout(y, 0.5), None),
    ],
)
def test_a_figure_says_when_it_takes_a_draw_that_is_not_float32s(draw, told):
    class Noisy(nn.Linear):
        def forward(self, x):
            return draw(super().forward(x))

    with compare_to_float32(net := Noisy(8, 8)) as comparison, torch.autocast("cpu"):
        net(torch.randn(32, 8))
    assert re.search(told, *comparison.not_checked) if told else comparison.not_checked == []


def test_shares_are_shown_only_where_they_explain_the_error():
    def compared(offset):
        torch.manual_seed(0)
        with compare_to_float32(net := stack_of(3, Moments, offset)) as comparison, torch.autocast("cpu"):
            net(points(1)[0][0])
        return comparison

    assert sum(module.share for module in compared(0).modules.values()) == pytest.approx(1, abs=0.05)
    behind_a_jump = compared(20)
    assert behind_a_jump.findings and {module.share for module in behind_a_jump.modules.values()} == {None}
    assert "no shares" in str(behind_a_jump)


@pytest.mark.skipif(not hasattr(torch, "_grouped_mm"), reason="this torch has no grouped matmul")
def test_rows_that_a_grouped_matmul_leaves_unwritten_are_no_activation():
    class Experts(nn.Module):
        def __init__(self):
            super().__init__()
            self.weight = nn.Parameter(torch.randn(2, 16, 16).to(BF16))

        def forward(self, x):
            stale = torch.full((32, 16), 1e30, dtype=BF16)  # the allocator is likely to hand this out again
            del stale
            rows = torch._grouped_mm(x, self.weight, offs=torch.tensor([8, 16], dtype=torch.int32))
            return (rows * 0.5)[:16].clone()

    with compare_to_float32(net := Experts()) as comparison, torch.no_grad():
        out = net(torch.randn(32, 16).to(BF16))
    assert comparison.table.largest == 2 * out.abs().max().item()


def test_masks_and_what_a_tanh_flattens_are_no_activation():
    class Masked(nn.Linear):
        def forward(self, x):
            self.scores = super().forward(x)
            masked = self.scores.masked_fill(x[:, :1] > x, -30_000)
            return masked.softmax(-1) * (0.5 * self.scores**3).tanh()

    with compare_to_float32(net := Masked(8, 8)) as comparison, torch.autocast("cpu", FP16):
        net(10 * torch.randn(32, 8))
    assert comparison.table.largest == net.scores.abs().max().item()


@pytest.mark.parametrize("compare", ["light", "full"])
def test_a_guard_measures_the_output_too(compare):
    net, (ids,) = llama(), sentences(1)
    exact = net(ids).logits
    with torch.autocast("cpu"):
        real = net(ids).logits
    report = loop(
        net, [ids] * 3, "bf16", loss=lambda net, ids: net(ids, labels=ids).loss, options={"compare": compare}
    ).report
    assert report.history[0]["output_error"] == pytest.approx(nats(real, exact), rel=0.02)
    assert ("gradient_error" in report.history[0]) == (compare == "full")


def test_a_guard_measures_the_part_that_a_lightning_module_calls():
    net, x = Net(), points(1)[0][0]
    exact = net(x)
    with torch.autocast("cpu"):
        real = net(x)
    report = fit(Task(net), points(3), precision="bf16-mixed")
    assert report.history[0]["output_error"] == pytest.approx(relative(real, exact), rel=0.02)


def test_an_overflow_that_ends_the_step_with_an_exception_is_told():
    net, mask = nn.Linear(8, 8), torch.ones(2, 96_000, dtype=FP16)
    with pytest.raises(RuntimeError), guard_model(net, fail_on="never") as guard, torch.autocast("cpu", FP16):
        frames = net(torch.randn(300, 2, 8)).float().log_softmax(-1)
        F.ctc_loss(frames, torch.ones(2, 4, dtype=torch.long), (mask.sum(-1) / 320).long(), torch.full((2,), 4))
    assert rules(guard.report) == ["hidden-overflow"] and "the cast to int64 hid it" in str(guard.report)


def test_a_guards_curve_calls_an_error_without_the_changed_choices_a_lower_bound():
    x = torch.randn(512, 8)
    (row,) = loop(Routed(), [(x, x)] * 3, "bf16").report.history
    assert "output_error" not in row and row["output_error_at_least"] > 0


def test_a_comparison_adds_what_it_found_to_an_exception():
    with pytest.raises(RuntimeError) as caught, compare_to_float32(net := Net()), torch.autocast("cpu", FP16):
        net(1e5 * torch.randn(32, 8)).flatten().softmax(0).multinomial(1)
    assert "probability tensor" in str(caught.value) and "cast in up gave inf or NaN" in caught.value.__notes__[0]


@torch.library.custom_op("output_figure_tests::through_8_bits", mutates_args=())
def through_8_bits(x: torch.Tensor) -> torch.Tensor:
    return x.to(torch.float8_e4m3fn).float()


def test_a_kernel_that_may_round_between_float32_and_float32_is_not_called_exact():
    class Hidden(nn.Linear):
        def forward(self, x):
            return through_8_bits(super().forward(x))

    with compare_to_float32(net := Hidden(8, 8)) as comparison, torch.no_grad():
        net(torch.randn(4, 8))
    assert comparison.output_error is None and "through_8_bits may round out of sight" in comparison.not_checked[0]
    assert "nothing was lost" not in str(comparison)
    with pytest.raises(PrecisionError, match="the output's error is not measured"):
        comparison.check(1e-6)


class OnAnotherThread(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(16, 16)

    def forward(self, x):
        with ThreadPoolExecutor(1) as pool:
            return pool.submit(torch.autocast("cpu", BF16)(self.layer), x).result().float() * 2


def test_a_module_whose_child_ran_on_another_thread_is_never_called_exact():
    net, x = nn.Sequential(OnAnotherThread(), nn.Tanh()), torch.randn(32, 16)
    with compare_to_float32(net) as comparison:
        result = net(x)
    assert relative(result, (2 * net[0].layer(x)).tanh()) > 1e-3
    assert comparison.output_error is None and comparison.not_checked
    assert not any(told.error == 0 for told in comparison.modules.values())


@pytest.mark.parametrize("compare", ["light", "full"])
def test_a_guards_curve_leaves_out_an_error_that_began_on_another_thread(compare):
    net = nn.Sequential(OnAnotherThread().requires_grad_(False), nn.Linear(16, 16))
    optimizer = torch.optim.SGD(net[1].parameters(), 0.01)
    with guard_model(net, optimizer, compare=compare, fail_on="never") as guard:
        plain_loop(net, optimizer, [torch.randn(32, 16)] * 4, autocast=BF16, loss=lambda net, x: net(x).float().std())
    assert guard.report.history and not any("output_error" in row for row in guard.report.history)
    assert any("other threads" in entry for entry in guard.report.not_checked)
