"""What goes wrong long after the watched steps, and what the guard says of the run as a whole."""

import gc
import warnings

import pytest
import torch
from accelerate import Accelerator
from lightning.pytorch.callbacks import LambdaCallback
from torch import nn

from integration_tests.support import Task, fp16_plugin, loader, trainer_with
from precision_hooks import PrecisionError, PrecisionGuard, PrecisionWarning, guard_accelerator
from tests.support import (
    BF16,
    FP16,
    Net,
    Waves,
    adamw,
    device,
    finding,
    own_faults,
    points,
    rules,
    sgd,
    squared_error,
    weights,
)

pytestmark = pytest.mark.parametrize("framework", ["lightning", "accelerate"])
NO_EMULATION = {"severity": {"emulated-precision": "off"}}


def train(framework, net, batches, *, mode="bf16", loss=squared_error, optimizer=None, before_step=None, **options):
    """`before_step` gets the number of the step that is about to begin. An error carries the report."""
    optimizer, before_step, options = optimizer or adamw(), before_step or (lambda step: None), NO_EMULATION | options
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        try:
            if framework == "lightning":
                guard = PrecisionGuard(**options)
                hook = LambdaCallback(on_train_batch_start=lambda trainer, task, batch, index: before_step(index + 1))
                settings = (
                    {"plugins": fp16_plugin()} if mode == "fp16" else {"precision": {"bf16": "bf16-mixed"}.get(mode)}
                )
                trainer_with(hook, guard, **settings).fit(Task(net, loss, optimizer), loader(batches))
            else:
                accelerator = Accelerator(cpu=device() == "cpu", mixed_precision=mode)
                if mode == "fp16" and device() == "cpu":  # as it would be on a GPU
                    accelerator.native_amp, accelerator.scaler = True, torch.amp.GradScaler("cpu")
                with guard_accelerator(accelerator, **options) as guard:
                    model, stepper, data = accelerator.prepare(net, optimizer(net.parameters()), loader(batches))
                    for step, batch in enumerate(data, start=1):
                        before_step(step)
                        accelerator.backward(loss(model, batch))
                        stepper.step()
                        stepper.zero_grad()
        except Exception as error:
            error.guard = guard
            raise
    assert not own_faults(guard.report), guard.report.not_checked
    return guard.report


def with_bad_batch(step, steps, factor=torch.inf):
    batches = points(steps)
    batches[step - 1] = (batches[0][0] * factor, batches[0][1])
    return batches


class Root(nn.Module):
    """Its slope is infinite once `epsilon` is 0, and its value stays finite."""

    epsilon = 1e-3

    def forward(self, x):
        return x + ((x - x.detach()).float().square() + self.epsilon).sqrt().to(x.dtype)


def from_step(first, owner, **values):
    return lambda step: step == first and vars(owner).update(values)


@pytest.mark.also_on_cuda
def test_one_bad_batch_ruins_the_weights(framework):
    found = finding(train(framework, Net(), with_bad_batch(12, 20)), "non-finite")
    assert (found.severity, found.message) == ("warning", "inf or NaN appeared in step 12")
    assert "the batch of step 12 brought them in" in found.evidence and len(found.names) == 6
    assert any(text.startswith("optimizer state gone bad") for text in found.evidence)


def test_the_finding_comes_within_a_step_and_also_when_the_run_dies(framework):
    def die(step):
        if step == 13:
            raise KeyError

    with pytest.raises(KeyError) as caught:
        train(framework, Net(), with_bad_batch(12, 20, 1e6), mode="fp16", before_step=die)
    assert "step 12" in finding(caught.value.guard.report, "non-finite").message


def test_a_late_backward_pass_goes_first(framework):
    net = nn.Sequential(nn.Linear(8, 8), Root(), nn.Linear(8, 1))
    found = finding(train(framework, net, points(12), before_step=from_step(9, net[1], epsilon=0)), "non-finite")
    assert found.evidence[0].startswith("the backward pass of step 9 went first")


@pytest.mark.also_on_cuda
def test_the_op_of_a_backward_pass_is_named_in_the_first_step(framework):
    net = nn.Sequential(nn.Linear(8, 8), Root(), nn.Linear(8, 1))
    net[1].epsilon = 0
    found = finding(train(framework, net, points(5)), "non-finite")
    assert found.evidence[0].endswith("the backward pass of sqrt") and found.names[0].endswith("1")
    assert __file__ in found.evidence[-1]


@pytest.mark.also_on_cuda
def test_a_backward_pass_that_makes_a_scaler_skip_every_step_is_named(framework):
    net = nn.Sequential(nn.Linear(8, 8), Root(), nn.Linear(8, 1))
    report = train(framework, net, points(50), mode="fp16", before_step=from_step(9, net[1], epsilon=0))
    assert rules(report) == ["loss-scale-collapse"] and "the backward pass of sqrt" in str(report)


@pytest.mark.parametrize(("last", "message"), [(20, "the update of step 8 went first"), (8, "by step 8")])
def test_an_update_goes_first(last, message, framework):
    def optimizer(params):
        made.append(torch.optim.SGD(params, 0.01))
        return made[0]

    made = []
    blow_up = lambda step: step == 8 and made[0].param_groups[0].update(lr=torch.inf)  # noqa: E731
    assert message in str(train(framework, Net(), points(last), optimizer=optimizer, before_step=blow_up))


@pytest.mark.also_on_cuda
def test_an_overflow_that_recurs_under_a_scaler_gets_its_op(framework):
    class Gain(nn.Module):
        gain = 1.0

        def forward(self, x):
            return x * self.gain

    net = nn.Sequential(nn.Linear(8, 8), Gain(), nn.Linear(8, 1))
    found = finding(
        train(framework, net, points(16), mode="fp16", before_step=from_step(11, net[1], gain=1e6)), "non-finite"
    )
    assert (found.message, found.evidence[0]) == (
        "inf or NaN appeared in step 11",
        "the first op that made inf or NaN is mul",
    )
    assert found.names[0].endswith("1") and __file__ in found.evidence[-1]


def test_an_op_outside_the_guarded_model_is_blamed(framework):
    encoder = nn.Conv1d(1, 1, 1).requires_grad_(False)
    encoder.weight.fill_(6e4)

    def loss(net, batch):
        with torch.no_grad():
            latents = encoder.half()(batch[0][:, None].half())[:, 0].float()
        return squared_error(net, (latents, batch[1]))

    found = finding(train(framework, Net(), points(5), mode="fp16", loss=loss, fail_on="never"), "non-finite")
    assert found.evidence[0].endswith("convolution") and found.names == ()


def test_a_bad_batch_in_the_watched_steps_is_not_blamed_on_an_op(framework):
    found = finding(train(framework, Net(), with_bad_batch(1, 4), fail_on="never"), "non-finite")
    assert found.evidence[0] == "the batch of step 1 brought them in"


def test_running_statistics_that_a_skipped_step_spoils_are_named(framework):
    found = finding(train(framework, Waves(), with_bad_batch(12, 20, 1e6), mode="fp16"), "non-finite")
    assert all("running_" in name for name in found.names) and found.names


@pytest.mark.also_on_cuda
def test_skipped_steps_masks_and_buffers_that_begin_infinite_are_no_finding(framework):
    net = Net()
    net.register_buffer("lowest_seen", torch.full((2,), torch.inf))
    net.forbidden = nn.Parameter(torch.tensor([0, -torch.inf]))
    loss = lambda n, b: 3e3 * squared_error(n, b) + n.forbidden.softmax(0)[0]  # noqa: E731
    report = train(framework, net, points(30), mode="fp16", loss=loss, check_every=7, stop_on_non_finite=True)
    assert (rules(report), report.not_checked) == ([], [])


def test_reopening_is_bounded_and_memory_does_not_grow(framework):
    def loss(net, batch):
        modes.append(torch._C._len_torch_dispatch_stack())
        if len(modes) in (100, 200):
            gc.collect()
            tensors.append(sum(type(item) is torch.Tensor for item in gc.get_objects()))
        return squared_error(net, batch) + (torch.nan if len(modes) % 10 == 0 else 0)

    modes, tensors = [], []
    assert rules(train(framework, Net(), points(200), mode="no", loss=loss, watch_every=0)) == ["non-finite"]
    assert any(modes[10:14]) and not any(modes[60:]) and tensors[1] <= tensors[0]


def test_after_a_resume_steps_count_as_the_framework_counts_them(framework):
    if framework == "lightning":
        saving = LambdaCallback(on_train_end=lambda trainer, _: trainer.save_checkpoint("last.ckpt"))
        trainer_with(PrecisionGuard(), saving).fit(Task(Net()), loader(points(10)))
        with pytest.warns(PrecisionWarning, match="appeared in step 16"):
            trainer = trainer_with(PrecisionGuard(), max_epochs=2)
            trainer.fit(Task(Net()), loader(with_bad_batch(6, 10)), ckpt_path="last.ckpt")
        return
    from transformers import Trainer, TrainingArguments

    class Model(Net):
        def forward(self, x):
            return {"loss": super().forward(x).mean() * (torch.nan if trainer.state.global_step == 15 else 1)}

    for steps, checkpoint in ((10, None), (20, "out/checkpoint-10")):
        arguments = TrainingArguments("out", use_cpu=True, report_to=[], disable_tqdm=True, max_steps=steps)
        trainer = Trainer(Model(), arguments, train_dataset=[{"x": torch.ones(8)}] * 8)
        with guard_accelerator(trainer.accelerator) as guard, warnings.catch_warnings():
            warnings.simplefilter("ignore")
            trainer.train(checkpoint)
    assert finding(guard.report, "non-finite").message == "inf or NaN appeared in step 16"


# stop_on_non_finite


@pytest.mark.also_on_cuda
@pytest.mark.parametrize("step", [2, 12])
def test_the_run_stops_with_its_weights_whole(step, framework):
    net, before = Net(), {}
    with pytest.raises(PrecisionError, match=rf"gradients of step {step} are inf or NaN in 6 tensors") as caught:
        note = lambda _: before.update(weights(net))  # noqa: E731
        train(framework, net, with_bad_batch(step, 20), before_step=note, stop_on_non_finite=True)
    assert all(torch.equal(value.cpu(), before[name].cpu()) for name, value in weights(net).items())
    found = finding(caught.value.report, "non-finite")
    assert found.severity == "error" and f"the batch of step {step} brought them in" in found.evidence


def test_an_update_that_makes_nan_is_raised_just_after(framework):
    steps = []
    with pytest.raises(PrecisionError, match="the update of step 1 made inf or NaN"):
        optimizer = sgd(torch.inf)
        train(framework, Net(), points(9), optimizer=optimizer, before_step=steps.append, stop_on_non_finite=True)
    assert steps == [1]


# Before the crash


def test_a_cast_of_the_live_weights_is_told_before_the_scaler_dies_of_it(framework):
    net = Net()
    with pytest.raises(ValueError, match="unscale FP16") as caught:
        train(framework, net, points(12), mode="fp16", before_step=lambda step: step == 9 and net.head.to(FP16))
    assert "from float32 to float16 by step 9" in finding(caught.value.guard.report, "precision-drift").message


@pytest.mark.parametrize("twice", [False, True])
def test_gradients_that_are_unscaled_twice(twice, framework):
    def optimizer(params):
        made = adamw()(params := list(params))
        scalers = [item for item in gc.get_objects() if type(item) is torch.amp.GradScaler]
        divide = lambda: [p.grad.div_(scalers[0].get_scale() if twice else 4) for p in params]  # noqa: E731
        made.step = lambda *args, step=made.step, **kwargs: (divide(), step(*args, **kwargs))[1]
        return made

    gc.collect()
    assert rules(train(framework, Net(), points(12), mode="fp16", optimizer=optimizer)) == ["double-unscale"] * twice


# Silence means checked


def our_lines(capsys):
    return [
        line.removeprefix("precision_hooks: ")
        for line in capsys.readouterr().err.splitlines()
        if "precision_hooks: " in line
    ]


def test_the_closing_line(framework, capsys):
    train(framework, Net(), points(7))
    assert our_lines(capsys)[1:] == ["7 steps, no findings, 100% of ops shadowed in step 1"]
    train(framework, Net(), with_bad_batch(6, 7), watch_steps=0)
    unchecked, closing = our_lines(capsys)[1:]
    assert unchecked.startswith("not checked: ") and "integers-rounded" in unchecked and "scaled-clip" not in unchecked
    assert closing == f"7 steps, 1 warning, {unchecked.split(': ')[1].count(',') + 1} rules not checked"


def test_failing_on_what_was_not_checked(framework):
    assert train(framework, Net(), points(4), fail_on="unchecked").not_checked == []
    with pytest.raises(PrecisionError, match=r"not checked: .* watch_steps is 0"):
        train(framework, Net(), points(4), fail_on="unchecked", watch_steps=0)


@pytest.mark.parametrize("dtype", [BF16, torch.float32])
def test_an_evaluation_alone_has_nothing_unchecked(dtype, framework):
    if framework == "lightning":
        guard = PrecisionGuard(**NO_EMULATION)
        trainer_with(guard, precision="bf16-true" if dtype == BF16 else "32").test(Task(Net()), loader(points(2)))
    else:
        with guard_accelerator(accelerator := Accelerator(cpu=True), **NO_EMULATION) as guard, torch.no_grad():
            accelerator.prepare(Net().to(dtype))(points(1, dtype)[0][0])
    assert (guard.report.findings, guard.report.not_checked) == ([], [])
