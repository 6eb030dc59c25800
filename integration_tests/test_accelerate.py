"""`guard_accelerator` around a real Accelerator, alone and inside `transformers.Trainer`."""

import gc
import pickle
from pathlib import Path

import pytest
import torch
from accelerate import Accelerator

from integration_tests.support import loop
from precision_hooks import PrecisionError, PrecisionWarning, guard_accelerator
from tests.support import BF16, Net, adamw, finding, llama, points, rules, sentences, squared_error


def steps(accelerator, net, optimizer, number=4):
    for batch in points(number):
        accelerator.backward(squared_error(net, batch))
        optimizer.step()
        optimizer.zero_grad()


def test_prepare_raises_with_the_names_of_the_module_it_was_given():
    accelerator, net = Accelerator(cpu=True, mixed_precision="bf16"), Net().to(BF16)
    guard_accelerator(accelerator, exclude="norm")
    with pytest.raises(PrecisionError) as caught:
        accelerator.prepare(torch.compile(net, backend="eager"), adamw()(net.parameters()))
    found = finding(caught.value.report, "param-dtype")
    assert (found.model, found.names) == ("Net", ("up.weight", "up.bias", "head.weight", "head.bias"))


def test_many_prepares_many_models_and_patterns_over_all_of_them():
    accelerator = Accelerator(cpu=True, mixed_precision="bf16")
    with guard_accelerator(accelerator, exclude=["0.weight"], fail_on="never") as guard:
        reference, net = accelerator.prepare(Net().to(BF16)), accelerator.prepare_model(Net().to(BF16))
        accelerator.prepare(torch.nn.Sequential(torch.nn.Linear(1, 1)))
        assert rules(guard.report) == []
        steps(accelerator, net, accelerator.prepare_optimizer(adamw()(net.parameters())))
    assert rules(guard.report) == ["param-dtype"] and finding(guard.report, "param-dtype").model == "Net #2"
    assert "model: Net #2" in str(guard.report) and reference is not net


def test_without_an_optimizer_a_gradient_makes_a_parameter_trained():
    accelerator = Accelerator(cpu=True, mixed_precision="bf16")
    with guard_accelerator(accelerator):
        loss = squared_error(accelerator.prepare(Net().to(BF16)), points(1)[0])
        with pytest.raises(PrecisionError, match="6 trainable parameters"):
            accelerator.backward(loss)


def test_an_optimizer_that_was_never_prepared_still_counts_steps():
    accelerator, net = Accelerator(cpu=True), Net()
    net.norm.bias.data.fill_(torch.nan)
    with pytest.raises(PrecisionError, match="3 of 3 watched steps"), guard_accelerator(accelerator):
        steps(accelerator, accelerator.prepare(net), adamw()(net.parameters()), 50)


@pytest.mark.parametrize("mode", ["no", "bf16"])
def test_a_true_precision_asserts_and_never_casts(mode):
    options = {"precision": "bf16-true"}
    assert rules(loop(Net().to(BF16), points(4, BF16), mode, options=options).report) == []
    run = loop(Net(), points(4), mode, options=options)
    assert rules(run.report) == ["param-dtype"] and run.net.up.weight.dtype == torch.float32


def test_guarding_again_replaces_the_guard_and_takes_over_its_models():
    accelerator, net = Accelerator(cpu=True, mixed_precision="bf16"), Net().to(BF16)
    first = guard_accelerator(accelerator, matmul_precision="high")
    net = accelerator.prepare(net)
    with guard_accelerator(accelerator, fail_on="never") as second:
        assert torch.get_float32_matmul_precision() == "highest"
        steps(accelerator, net, accelerator.prepare(adamw()(net.parameters())))
    assert (rules(first.report), rules(second.report)) == ([], ["param-dtype"])


def test_a_guard_without_a_model_says_so():
    with (
        pytest.warns(PrecisionWarning, match="no model was ever guarded"),
        guard_accelerator(Accelerator(cpu=True)) as guard,
    ):
        pass
    assert guard.report.not_checked == ["every rule: no model was ever guarded"]


def test_a_guard_that_nobody_closes_ends_with_its_accelerator(capsys):
    accelerator, net = Accelerator(cpu=True), Net()
    net.norm.bias.data.fill_(torch.nan)
    guard = guard_accelerator(accelerator)
    steps(accelerator, *accelerator.prepare(net, adamw()(net.parameters())), 1)
    del accelerator
    gc.collect()
    assert "error[non-finite]" in capsys.readouterr().err
    with pytest.raises(PrecisionError):
        guard.close()


def test_the_accelerator_still_pickles():
    accelerator = Accelerator(cpu=True)
    with guard_accelerator(accelerator):
        accelerator.prepare(Net())
        assert pickle.loads(pickle.dumps(accelerator)).device == accelerator.device


def test_something_else_than_an_accelerator_is_refused():
    with pytest.raises(ValueError, match=r"needs an accelerate\.Accelerator, not Net"):
        guard_accelerator(Net())


def test_findings_reach_a_tracker_that_starts_after_prepare():
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    accelerator, net = (
        Accelerator(cpu=True, mixed_precision="bf16", log_with="tensorboard", project_dir="."),
        Net().to(BF16),
    )
    with guard_accelerator(accelerator, fail_on="never"), pytest.warns(PrecisionWarning):
        accelerator.prepare(net, adamw()(net.parameters()))
        accelerator.init_trackers("board")
        accelerator.end_training()
    events = EventAccumulator("board").Reload()
    assert events.Scalars("precision_hooks/param-dtype")[0].value == 6
    assert (
        b"are bfloat16" in events.Tensors("precision_hooks/param-dtype/text/text_summary")[0].tensor_proto.string_val[0]
    )


def test_transformers_trainer_evaluates_trains_and_resumes():
    from transformers import Trainer, TrainingArguments

    def run(net, action, **settings):
        rows = [{"input_ids": row, "labels": row} for batch in sentences(4) for row in batch]
        quiet = {"use_cpu": True, "report_to": [], "disable_tqdm": True, "per_device_train_batch_size": 2}
        trainer = Trainer(net, TrainingArguments("out", save_steps=2, **quiet, **settings), None, rows, rows)
        with guard_accelerator(trainer.accelerator, fail_on="never") as guard:
            action(trainer)
        return guard.report

    assert rules(run(llama().to(BF16), Trainer.evaluate, bf16=True)) == []
    report = run(llama(), Trainer.train, bf16=True, max_steps=4, gradient_accumulation_steps=2)
    assert (report.precision, rules(report), report.not_checked) == ("bf16-mixed", [], [])
    assert Path("out/checkpoint-2/precision_hooks.json").read_text() == '{"version": 1, "precision": "bf16-mixed"}'
    with pytest.MonkeyPatch.context() as patch:
        patch.delenv("ACCELERATE_MIXED_PRECISION", raising=False)  # transformers 4 leaves it set
        report = run(llama(), lambda trainer: trainer.train("out/checkpoint-2"), max_steps=4)
    assert "TrainingArguments(bf16=True)" in finding(report, "resume-mismatch").fix


def test_overlapping_guards_may_end_in_any_order():
    accelerators = [Accelerator(cpu=True), Accelerator(cpu=True)]
    first, second = (guard_accelerator(accelerator, matmul_precision="high") for accelerator in accelerators)
    first.abandon()
    assert torch.get_float32_matmul_precision() == "high"
    second.abandon()
    assert torch.get_float32_matmul_precision() == "highest"


def test_a_second_training_is_still_checked_lightly_and_says_what_it_missed():
    accelerator = Accelerator(cpu=True)
    with guard_accelerator(accelerator) as guard, pytest.warns(PrecisionWarning, match="precision-drift"):
        for level, number in (("highest", 9), ("high", 2)):
            net = Net()
            torch.set_float32_matmul_precision(level)
            steps(accelerator, *accelerator.prepare(net, adamw()(net.parameters())), number)
    assert guard.report.not_checked == ["the rules on steps: an optimizer was prepared after the watched steps"]
