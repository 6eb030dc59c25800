"""`guard_model` around loops that no framework runs."""

import gc
import weakref

import pytest
import torch

from integration_tests.support import plain_loop
from precision_hooks import PrecisionError, guard_model
from tests.support import (
    BF16,
    FP16,
    FP32,
    Net,
    adamw,
    device,
    finding,
    points,
    random_states,
    rules,
    squared_error,
    weights,
)

pytestmark = pytest.mark.filterwarnings("ignore::precision_hooks.PrecisionWarning")


def made(dtype=FP32, lr=1e-2, **settings):
    torch.manual_seed(0)
    net = Net(**settings).to(device(), dtype)
    return net, adamw(lr)(net.parameters())


@pytest.mark.also_on_cuda
@pytest.mark.parametrize("is_given", [True, False], ids=["optimizer", "no optimizer"])
@pytest.mark.parametrize(("autocast", "name"), [(None, "32-true"), (BF16, "bf16-mixed"), (FP16, "16-mixed")])
def test_a_sound_loop_is_quiet_and_bit_equal(autocast, name, is_given, capsys):
    def train(net, optimizer):
        scaler = torch.amp.GradScaler(device()) if autocast == FP16 else None
        return plain_loop(net, optimizer, points(12), autocast=autocast, scaler=scaler), random_states()

    alone = train(*made(dropout=0.1))
    net, optimizer = made(dropout=0.1)
    with guard_model(net, optimizer if is_given else None) as guard:
        assert train(net, optimizer) == alone
    assert (guard.report.precision, rules(guard.report), guard.report.not_checked) == (name, [], [])
    first, last = capsys.readouterr().err.splitlines()
    assert f"{name} on {device()}" in first and "12 steps" in last


def test_weights_of_the_wrong_dtype_stop_it_at_once():
    net, optimizer = made(BF16)
    with pytest.raises(PrecisionError, match=r"6 trainable parameters are bfloat16"):
        guard_model(net, optimizer, precision="bf16-mixed")


def test_without_an_optimizer_it_stops_before_the_first_update():
    net, optimizer = made(BF16)
    before = weights(net)
    with pytest.raises(PrecisionError, match="param-dtype"), guard_model(net, precision="bf16-mixed"):
        plain_loop(net, optimizer, points(3), autocast=BF16)
    torch.testing.assert_close(weights(net), before, rtol=0, atol=0)


def test_a_precision_is_checked_and_not_applied():
    net, optimizer = made()
    with pytest.raises(PrecisionError) as stop, guard_model(net, optimizer, precision="bf16"):
        plain_loop(net, optimizer, points(5))
    fix = finding(stop.value.report, "precision-ignored").fix
    assert 'torch.autocast("cpu", torch.bfloat16)' in fix and "ccelerator" not in str(stop.value)


def test_float16_without_a_scaler_is_told():
    net, optimizer = made()
    with guard_model(net, optimizer, fail_on="never") as guard:
        plain_loop(
            net, optimizer, points(4), autocast=FP16, loss=lambda net, batch: net(batch[0]).float().mean() * 1e-7
        )
    assert "GradScaler" in " ".join(found.fix for found in guard.report.findings)


def test_a_late_nan_is_told_with_its_step():
    net, optimizer = made()
    spoiled = (points(1)[0][0] * float("nan"), points(1)[0][1])
    with guard_model(net, optimizer) as guard:
        plain_loop(net, optimizer, [*points(9), spoiled, *points(8)])
    assert "step 10" in str(finding(guard.report, "non-finite"))


def test_keep_fp32_and_lost_updates():
    def report(**options):
        net, optimizer = made(BF16, lr=1e-3)
        with guard_model(net, optimizer, **options) as guard:
            plain_loop(net, optimizer, points(4, BF16))
        return guard.report, net.norm.weight.dtype

    lost, kept = report(), report(keep_fp32="norm")
    assert (finding(lost[0], "lost-updates").names, lost[1]) == (("norm.weight",), BF16)
    assert (rules(kept[0]), kept[1]) == ([], FP32)


def test_a_large_teacher_that_nobody_froze_does_not_decide_the_precision():
    def distil(both, batch):
        with torch.no_grad():
            target = both["teacher"](batch[0])
        return squared_error(both["student"], (batch[0], target))

    both = torch.nn.ModuleDict({"student": Net(), "teacher": Net(width=64).to(BF16)})
    optimizer = adamw()(both.parameters())
    with guard_model(both, optimizer) as guard:
        plain_loop(both, optimizer, points(6), autocast=BF16, loss=distil)
    assert (guard.report.precision, rules(guard.report), guard.report.not_checked) == ("bf16-mixed", [], [])


def test_two_optimizers_count_one_step(capsys):
    net, _ = made()
    both = [torch.optim.SGD(net.head.parameters()), torch.optim.AdamW([*net.up.parameters(), *net.norm.parameters()])]
    with guard_model(net, both) as guard:
        for x, y in points(6):
            (net(x) - y).square().mean().backward()
            for optimizer in both:
                optimizer.step()
                optimizer.zero_grad()
    assert rules(guard.report) == [] and "6 steps, no findings" in capsys.readouterr().err


def test_updates_by_hand_are_said_to_be_unchecked():
    net, _ = made()
    with guard_model(net) as guard:
        for x, _ in points(4):
            net(x).sum().backward()
            with torch.no_grad():
                for parameter in net.parameters():
                    parameter -= 1e-3 * parameter.grad
    assert "no step of a torch.optim.Optimizer was seen" in guard.report.not_checked[0]


def test_guarding_again_replaces_the_guard_and_keeps_no_model_alive(capsys):
    net, optimizer = made()
    guard_model(net, optimizer, precision="bf16")
    guard = guard_model(net, optimizer)
    plain_loop(net, optimizer, points(5))
    alive = weakref.ref(net)
    del net, optimizer
    gc.collect()
    assert alive() is None and rules(guard.report) == [] and "5 steps, no findings" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("arguments", "message"),
    [((Net,), "torch.nn.Module, not type"), ((Net(), "bf16"), "an optimizer, or a list of them, not str")],
)
def test_bad_arguments(arguments, message):
    with pytest.raises(ValueError, match=message):
        guard_model(*arguments)
