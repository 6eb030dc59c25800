"""The step that fails is explained: a NaN that comes once and late, and an exception in a watched pass."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

from integration_tests.support import Task, fp16_plugin, hf_trainer, loader, trainer_with
from precision_hooks import PrecisionError, PrecisionGuard, guard_model
from precision_hooks.compat.saved import shows_hooks
from tests.support import BF16, FP16, Net, device, finding, llama, points

BAD_STEP = 9
needs_saved_values = pytest.mark.skipif(not shows_hooks(), reason="this torch cannot tell which are safe to read")


def once(function, bad, good):
    """A loss that hands `function` the bad value in one late step only. Every step has the same graph."""
    return lambda net, x, step: function(net(x).float(), bad if step == BAD_STEP else good).mean()


FAULTS = {
    "exp": once(lambda out, shift: (out + shift).exp() - out, 200.0, 0.0),
    "log": once(lambda out, scale: -(out.sigmoid() * scale).log(), 0.0, 1.0),
    "div": once(lambda out, scale: out / (out.abs().detach() * scale + scale), 0.0, 1.0),
    "sqrt": once(lambda out, shift: (out.square() + shift).sqrt() * 2, -100.0, 1.0),
    "acos": once(lambda out, scale: (out.tanh() * 0.1 + scale).acos(), 2.0, 0.0),
    "softmax": once(lambda out, fill: (out.view(8, 4) + fill).softmax(-1).square(), -torch.inf, 0.0),
    "nll_loss": once(
        lambda out, label: F.cross_entropy(out.view(8, 4), torch.full((8,), label).to(out.device)), -100, 1
    ),
    "mean": once(lambda out, least: out[out > least].mean() * 2, 1e9, -1e9),
    "var": once(lambda out, rows: out[:rows].var(0), 1, 4),
}


def train(net, loss, autocast=None, **options):
    net, x = net.to(device()), points(1)[0][0].to(device())
    optimizer = torch.optim.SGD(net.parameters(), 1e-3)
    with guard_model(net, optimizer, fail_on="never", **options) as guard:
        for step in range(1, BAD_STEP + 3):
            with torch.autocast(device(), autocast, enabled=autocast is not None):
                value = loss(net, x, step)
            value.backward()
            optimizer.step()
            optimizer.zero_grad()
    return finding(guard.report, "non-finite")


@needs_saved_values
@pytest.mark.parametrize("autocast", [None, BF16])
@pytest.mark.parametrize("op", FAULTS)
def test_a_single_late_nan_gets_its_op_and_its_line(op, autocast):
    found = train(Net(), FAULTS[op], autocast)
    assert f"step {BAD_STEP}" in found.message and f"the first op that made inf or NaN is {op}" in found.evidence
    assert any("test_failing_step.py" in text for text in found.evidence)
    assert ("overflows" in found.fix, "divisor" in found.fix) == (op == "exp", op == "div")


@needs_saved_values
def test_an_entropy_with_a_probability_of_zero_names_the_log():
    found = train(Net(), once(lambda out, scale: -(p := out.sigmoid() * scale) * p.log(), 0.0, 1.0))
    assert "the first op that made inf or NaN is log" in found.evidence


@needs_saved_values
def test_a_float16_layer_that_overflows_once():
    net = Net()
    net.up.weight.data *= 100
    found = train(net, lambda net, x, step: net(x * (2e3 if step == BAD_STEP else 1)).float().mean(), FP16)
    assert found.names == ("up",) and "linear" in found.evidence[0]


def test_a_bad_target_blames_no_op():
    loss = once(lambda out, target: F.mse_loss(out.exp(), torch.full_like(out, target)), torch.nan, 1.0)
    found = train(Net(), loss)
    assert not any("first op" in text for text in found.evidence) and "batch" in str(found)


def test_nan_that_is_added_to_a_loss_is_not_put_on_a_layer():
    found = train(Net(), once(lambda out, shift: out + torch.full_like(out, shift), torch.nan, 0.0))
    assert not any("first op" in text for text in found.evidence)


def test_nan_that_comes_in_unsaved_is_not_put_on_the_next_exp():
    found = train(Net(), once(lambda out, shift: (out + shift).exp(), torch.nan, 0.0))
    assert not any("is exp" in text for text in found.evidence) and "division" not in found.fix


@needs_saved_values
@pytest.mark.parametrize("reentrant", [False, True])
def test_a_checkpoint_is_named_and_not_run_again(reentrant):
    calls = []

    def part(out, shift):
        calls.append(shift)
        return (out + shift).exp()

    found = train(Net(), once(lambda *args: checkpoint(part, *args, use_reentrant=reentrant), 200.0, 0.0))
    assert "checkpoint" in found.evidence[0] and calls.count(200.0) == 2  # the forward pass, and the real backward


@pytest.mark.skipif(torch.__version__ < "2.13", reason="compiled code is not watched")
def test_compiled_code_is_named_as_a_region():
    torch.compiler.reset()
    part = torch.compile(lambda out, shift: (out + shift).exp(), backend="aot_eager")
    found = train(Net(), once(part, torch.tensor(200.0), torch.tensor(0.0)))
    assert found.evidence[0] == "the first op that made inf or NaN is one in compiled code"


@needs_saved_values
@pytest.mark.also_on_cuda
def test_stop_on_non_finite_names_the_op_of_that_step():
    with pytest.raises(PrecisionError, match="the first op that made inf or NaN is exp"):
        train(Net(), FAULTS["exp"], stop_on_non_finite=True)


def lengths_from(mask_dtype):
    """A clip's length overflows in float16, and is nonsense as an integer."""

    def loss(net, audio):
        frames = net(audio.unflatten(1, (-1, 400))).float().log_softmax(-1).transpose(0, 1)
        lengths = (torch.ones_like(audio, dtype=mask_dtype).sum(-1) / 400).long()
        return F.ctc_loss(frames, torch.ones(2, 3, dtype=torch.long), lengths, torch.full((2,), 3))

    return loss


def in_a_loop(net, loss, batch):
    with guard_model(net), torch.autocast("cpu", FP16):
        loss(net, batch)


def under_lightning(net, loss, batch):
    trainer_with(PrecisionGuard(), plugins=fp16_plugin()).fit(Task(net, loss), loader([batch] * 2))


@pytest.mark.parametrize("run", [in_a_loop, under_lightning])
def test_an_exception_gets_the_finding_as_a_note(run):
    with pytest.raises(RuntimeError, match="input_lengths") as caught:
        run(nn.Linear(400, 8), lengths_from(FP16), torch.randn(2, 80_000))
    (note,) = caught.value.__notes__
    assert (
        type(caught.value) is RuntimeError and "hidden-overflow" in note and "hidden-overflow" not in str(caught.value)
    )


def test_an_exception_in_a_sound_pass_gets_no_note():
    def loss(net, batch):
        raise KeyError(net(batch[0]).dtype)

    with pytest.raises(KeyError) as caught:
        under_lightning(Net(), loss, points(1)[0])
    assert not hasattr(caught.value, "__notes__")


@pytest.mark.parametrize("call", ["train", "evaluate"])
def test_a_note_under_the_trainer_of_transformers(call):
    def check_length(module, args, output):
        length = torch.ones(70_000, dtype=FP16).sum().long().item()
        if length != 70_000:
            raise ValueError("a bad length")

    net = llama()
    net.lm_head.register_forward_hook(check_length)
    with pytest.raises(ValueError, match="a bad length") as caught:
        getattr(hf_trainer(net, PrecisionGuard(), bf16=True), call)()
    assert "hidden-overflow" in caught.value.__notes__[0]
