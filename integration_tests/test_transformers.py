"""`PrecisionGuard` among the callbacks of `transformers.Trainer`, and `guard_accelerator` on its Accelerator."""

import gc
import pickle
import warnings

import pytest
import torch
import transformers

from integration_tests.support import RUN, hf_trainer, our_lines, write
from precision_hooks import PrecisionError, PrecisionGuard, guard_accelerator
from tests.support import BF16, FP32, finding, llama, python, rules, weights

pytestmark = pytest.mark.filterwarnings("ignore::precision_hooks.PrecisionWarning")
WAYS = ["callback", "accelerator"]


def guarded(way, net, options=None, *callbacks, **settings):
    guard = PrecisionGuard(**(options or {})) if way == "callback" else None
    trainer = hf_trainer(net, *callbacks, *filter(None, [guard]), **settings)
    return trainer, guard or guard_accelerator(trainer.accelerator, **(options or {}))


@pytest.mark.also_on_cuda
def test_a_sound_run_is_bit_equal_and_has_two_lines(capsys):
    def train(*callbacks):
        torch.manual_seed(0)
        trainer = hf_trainer(llama(), *callbacks, bf16=True, eval_strategy="steps", eval_steps=2)
        trainer.train()
        return weights(trainer.model)

    guard = PrecisionGuard()
    torch.testing.assert_close(train(guard), train(), rtol=0, atol=0)
    first, last = [line for line in capsys.readouterr().err.splitlines() if line.startswith("precision_hooks: ")]
    assert "bf16-mixed" in first and "4 steps" in last
    assert (rules(guard.report), guard.report.not_checked, guard.report.models) == ([], [], ["LlamaForCausalLM"])


@pytest.mark.parametrize("way", WAYS)
def test_each_train_stops_again_until_the_fault_is_fixed(way):
    trainer, guard = guarded(way, llama().to(BF16), bf16=True)
    reports = []
    for _ in range(2):
        with pytest.raises(PrecisionError, match="param-dtype"):
            trainer.train()
        reports.append(guard.report)
        assert rules(guard.report) == ["param-dtype"] and trainer.state.global_step == 0
    assert reports[0] is not reports[1]
    trainer.model.float()
    trainer.train()
    assert (rules(guard.report), guard.report.not_checked, trainer.state.global_step) == ([], [], 4)
    trainer.model.to(BF16)
    with pytest.raises(PrecisionError, match="param-dtype"):
        trainer.train()


@pytest.mark.parametrize("way", WAYS)
def test_an_evaluation_goes_on_with_the_report(way, capsys):
    trainer, guard = guarded(way, llama().to(BF16), {"fail_on": "never"}, bf16=True)
    trainer.train()
    trainer.evaluate()
    trainer.predict(trainer.eval_dataset)
    assert rules(guard.report).count("param-dtype") == 1 and guard.report.not_checked == []
    assert capsys.readouterr().err.count("precision_hooks: ") == 2


@pytest.mark.parametrize("way", WAYS)
def test_the_steps_of_every_train_are_counted(way, capsys):
    """The first one's scheduler holds on to the optimizer's `step`."""
    trainer, _guard = guarded(way, llama(), gradient_accumulation_steps=2)
    for _ in range(3):
        trainer.train()
    assert capsys.readouterr().err.count("precision_hooks: 4 steps, no findings") == 3


def test_a_closed_handle_guards_no_later_train():
    trainer, guard = guarded("accelerator", llama(), bf16=True)
    guard.close()
    trainer.model.to(BF16)
    assert trainer.train().global_step == 4 and rules(guard.report) == []


def test_a_callback_and_a_handle_share_one_run(capsys):
    trainer, guard = guarded("callback", llama(), bf16=True)
    with guard_accelerator(trainer.accelerator) as handle:
        trainer.train()
    assert handle.report is guard.report and capsys.readouterr().err.count("precision_hooks: ") == 2


def test_everything_is_put_back_when_training_dies():
    class Dies(transformers.TrainerCallback):
        def on_step_end(self, *args, **kwargs):
            raise ZeroDivisionError

    gc.collect()
    train = transformers.Trainer.train
    trainer, guard = guarded("callback", llama(), {"matmul_precision": "medium"}, Dies())
    with pytest.raises(ZeroDivisionError):
        trainer.train()
    assert torch.get_float32_matmul_precision() == "highest" and not torch.nn.modules.module._global_forward_hooks
    assert pickle.loads(pickle.dumps(guard)).report.models == ["LlamaForCausalLM"]
    del trainer, guard
    gc.collect()
    assert transformers.Trainer.train is train


def test_the_precision_option_is_checked():
    trainer, guard = guarded("callback", llama(), {"precision": "bf16"})
    with pytest.raises(PrecisionError, match=r"TrainingArguments\(bf16=True\)"):
        trainer.train()
    assert rules(guard.report) == ["precision-ignored"]


@pytest.mark.parametrize("logs", [True, False])
def test_findings_reach_the_trainers_loggers(logs):
    class Logger(transformers.TrainerCallback):
        def on_log(self, args, state, control, logs, **kwargs):
            seen.extend(key for key in logs if key == "precision_hooks/param-dtype")

    seen, options = [], {"fail_on": "never", "log_findings": logs}
    guarded("callback", llama().to(BF16), options, Logger(), bf16=True, logging_steps=1)[0].train()
    assert len(seen) == logs


def test_kept_tensors_resume_unrounded():
    settings = {"save_strategy": "steps", "save_steps": 4, "lr_scheduler_type": "constant"}
    first, _ = guarded("callback", llama().to(BF16), {"keep_fp32": "norm"}, **settings)
    first.train()
    saved = first.model.model.norm.weight.detach().clone()
    assert saved.dtype == FP32 and not torch.equal(saved, saved.to(BF16).float())

    class Compares(transformers.TrainerCallback):
        def on_train_begin(self, *args, model, **kwargs):
            resumed.append(model.model.norm.weight.detach().clone())

    resumed = []
    second, guard = guarded("callback", llama().to(BF16), {"keep_fp32": "norm"}, Compares(), max_steps=8)
    second.train(resume_from_checkpoint=True)
    assert torch.equal(resumed[0], saved) and "resume-mismatch" not in rules(guard.report)


@pytest.mark.parametrize("way", WAYS)
def test_a_model_and_an_accelerator_that_are_made_inside_train(way):
    """As in a hyperparameter search."""

    class Searches(transformers.Trainer):
        def _hp_search_setup(self, trial):
            self.create_accelerator_and_postprocess()

    trainer, guard = guarded(way, lambda: llama().to(BF16), cls=Searches, bf16=True)
    for _ in range(2):
        with pytest.raises(PrecisionError, match="param-dtype"):
            trainer.train()
    assert guard.report.models == ["LlamaForCausalLM"]


def test_a_subclass_with_a_loop_of_its_own():
    class OwnLoop(transformers.Trainer):
        def train(self):
            model, optimizer = self.accelerator.prepare(self.model, torch.optim.AdamW(self.model.parameters()))
            self.callback_handler.on_train_begin(self.args, self.state, self.control)
            for batch in self.get_train_dataloader():
                self.accelerator.backward(model(**batch).loss)
                optimizer.step()
            self.callback_handler.on_train_end(self.args, self.state, self.control)

    trainer, guard = guarded("callback", llama().to(BF16), cls=OwnLoop, bf16=True)
    with pytest.raises(PrecisionError, match="param-dtype"):
        trainer.train()
    trainer.model.float()
    trainer.train()
    assert (rules(guard.report), guard.report.not_checked) == ([], [])


def test_the_cast_of_a_full_evaluation_is_named():
    trainer, guard = guarded("callback", llama(), bf16=True, bf16_full_eval=True)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        trainer.evaluate()
    with pytest.raises(PrecisionError):
        trainer.train()
    assert "bf16_full_eval=True" in finding(guard.report, "param-dtype").fix


def test_under_run_the_callback_is_the_one_guard():
    write(
        "train.py",
        """
        from integration_tests.support import hf_trainer
        from precision_hooks import PrecisionGuard
        from tests.support import llama
        hf_trainer(llama(), guard := PrecisionGuard(exclude="typo")).train()
        print([finding.rule for finding in guard.report.findings])
        """,
    )
    result = python(*RUN, "--precision", "bf16", "--severity", "emulated-precision=off", "train.py")
    assert result.returncode == 0 and result.stdout.splitlines()[-1] == "['unused-pattern']", result.stderr
    assert len(our_lines(result)) == 2 and "applied bf16-mixed" in our_lines(result)[0]
