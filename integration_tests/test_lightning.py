"""The callback under real Trainers."""

import copy
import json
import pickle
import warnings
from pathlib import Path
from types import SimpleNamespace

import lightning
import pytest
import pytorch_lightning
import torch
from lightning.pytorch.callbacks import LambdaCallback
from lightning.pytorch.plugins import Precision
from lightning.pytorch.tuner import Tuner

from integration_tests.support import SILENT, Steps, Task, fit, fp16_plugin, loader, trainer_with
from precision_hooks import PrecisionError, PrecisionGuard, PrecisionWarning, Report, resolve_precision
from tests.support import BF16, FP32, Net, adamw, finding, points, python, rules, unmoved, weights

NO_EMULATION = {"severity": {"emulated-precision": "off"}}


class OldTask(Steps, pytorch_lightning.LightningModule):
    pass


BOTH = pytest.mark.parametrize(("package", "task_class"), [(lightning, Task), (pytorch_lightning, OldTask)])


@BOTH
def test_bf16_weights_stop_a_mixed_run_before_step_one(package, task_class):
    task = task_class(Net().to(BF16))
    with pytest.raises(PrecisionError, match="6 trainable parameters are bfloat16, but bf16-mixed") as caught:
        trainer_with(PrecisionGuard(report_path="out/report.json"), package=package, precision="bf16-mixed").fit(
            task, loader(points(3))
        )
    assert task.losses == [] and isinstance(caught.value, RuntimeError)
    assert pickle.loads(pickle.dumps(caught.value)).report == caught.value.report
    assert Report.from_dict(json.loads(Path("out/report.json").read_text())) == caught.value.report


@pytest.mark.parametrize("precision", ["32-true", "bf16-mixed"])
def test_a_healthy_run_prints_a_first_and_a_last_line(precision, capsys):
    guard, task = PrecisionGuard(**NO_EMULATION), Task(Net())
    with warnings.catch_warnings():
        warnings.simplefilter("error", PrecisionWarning)
        trainer = trainer_with(guard, precision=precision, num_sanity_val_steps=1)
        trainer.fit(task, loader(points(5)), loader(points(2)))
        trainer.test(task, loader(points(1)), verbose=False)
    assert [line for line in capsys.readouterr().err.splitlines() if "precision_hooks" in line] == [
        str(guard.report),
        "precision_hooks: 5 steps, no findings" + ", 100% of ops shadowed in step 1" * (precision != "32-true"),
    ]
    assert str(guard.report).startswith(f"precision_hooks: {precision} on cpu (")


@BOTH
@pytest.mark.parametrize("precision", ["bf16-mixed", "bf16-true", "16-true", "64-true"])
def test_the_option_equals_the_trainers_own_flag(precision, package, task_class):
    def run(guard, **settings):
        torch.manual_seed(0)
        task, trainer = task_class(Net(), optimizer=adamw(eps=1e-3)), trainer_with(guard, package=package, **settings)
        trainer.fit(task, loader(points(4)))
        return task.losses, type(trainer.precision_plugin)

    guard = PrecisionGuard(precision=precision)
    assert run(guard) == run(None, precision=precision)
    assert guard.report.headline.endswith(f"changed the run: applied {precision}")


def test_applied_fp16_keeps_its_scaler_over_two_fits():
    guard, task = PrecisionGuard(precision="fp16"), Task(Net())
    trainer = trainer_with(guard)
    trainer.fit(task, loader(points(6)))
    scaler, first = trainer.precision_plugin.scaler, guard.report
    trainer.fit_loop.max_epochs = 2
    trainer.fit(task, loader(points(6)))
    assert trainer.precision_plugin.scaler is scaler and scaler.is_enabled()
    assert guard.report is not first and (guard.report.precision, rules(guard.report)) == ("16-mixed", [])


def test_auto_takes_what_is_native_and_yields_to_the_trainer():
    assert fit(Task(Net()), points(3), options={"precision": "auto"}).precision == str(resolve_precision("auto", "cpu"))
    report = fit(Task(Net()), points(3), options={"precision": "auto"}, precision="64-true")
    assert (report.precision, rules(report), report.changes) == ("64-true", [], [])


@pytest.mark.parametrize("settings", [{"precision": "64-true"}, {"plugins": Precision()}], ids=["flag", "plugin"])
def test_the_option_does_not_overrule_the_trainer(settings):
    report = fit(Task(Net()), points(3), options={"precision": "bf16"}, **settings)
    assert rules(report) == ["precision-ignored"] and report.changes == []


def test_the_matmul_level_holds_for_the_run_only():
    levels = []
    note = LambdaCallback(on_train_batch_start=lambda *_: levels.append(torch.get_float32_matmul_precision()))
    report = fit(Task(Net()), points(4), note, options={"matmul_precision": "Medium"})
    assert (levels, torch.get_float32_matmul_precision()) == (["medium"] * 4, "highest")
    assert (report.matmul_precision, rules(report)) == ("medium", [])


def test_modules_from_configure_model_are_checked():
    class Late(Task):
        def configure_model(self):
            self.net = Net().to(BF16)

    assert "net.up.weight" in finding(fit(Late(None), points(1), precision="bf16-mixed"), "param-dtype").names


@pytest.mark.parametrize("stage", ["validate", "test", "predict"])
def test_evaluation_alone_never_raises_for_weights(stage):
    guard = PrecisionGuard(precision="bf16", exclude="typo")
    getattr(trainer_with(guard), stage)(Task(Net().to(BF16)), loader(points(1)))
    assert (guard.report.precision, rules(guard.report)) == ("bf16-mixed", ["unused-pattern"])


def test_an_untrained_parameter_of_another_dtype_warns_in_a_true_run():
    class Stubborn(torch.nn.Linear):
        def _apply(self, function, recurse=True):
            return self

    net = Net()
    net.extra = Stubborn(2, 2, bias=False).requires_grad_(False)
    found = finding(fit(Task(net), points(1), precision="bf16-true"), "param-dtype")
    assert (found.severity, found.names) == ("warning", ("net.extra.weight",))


@pytest.mark.parametrize("exclude", ["head", "net.h*", "re:head\\.", torch.nn.Linear])
def test_exclusions_are_honoured(exclude):
    net = Net()
    net.head.to(BF16)
    assert rules(fit(Task(net), points(3), precision="bf16-mixed", options={"exclude": exclude})) == []


@pytest.mark.parametrize(
    ("options", "outcome"),
    [
        ({}, "warns"),
        ({"fail_on": "warning"}, "raises"),
        ({"severity": {"lost-updates": "error"}}, "raises"),
        ({"severity": {"lost-updates": "error"}, "fail_on": "never"}, "warns"),
        ({"severity": {"lost-updates": False}}, "quiet"),
        ({"watch_steps": 0}, "quiet"),
    ],
)
def test_what_a_finding_does(options, outcome):
    guard = PrecisionGuard(**{**options, "severity": {**NO_EMULATION["severity"], **options.get("severity", {})}})
    task = Task(Net(), optimizer=adamw(1e-5))
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        try:
            trainer_with(guard, precision="bf16-true").fit(task, loader(points(8)))
        except PrecisionError:
            assert outcome == "raises"
    told = [str(warning.message) for warning in caught if warning.category is PrecisionWarning]
    assert (len(task.losses), len(told)) == {"warns": (8, 1), "raises": (3, 0), "quiet": (8, 0)}[outcome]


def test_a_late_finding_only_warns():
    change = LambdaCallback(
        on_train_batch_start=lambda t, m, b, index: index == 6 and torch.set_float32_matmul_precision("high")
    )
    guard = PrecisionGuard(fail_on="warning", severity={"precision-drift": "error"}, report_path="report.json")
    with pytest.warns(PrecisionWarning, match="from highest to high by step 7"):
        trainer_with(guard, change).fit(Task(Net()), loader(points(9)))
    assert [found["severity"] for found in json.loads(Path("report.json").read_text())["findings"]] == ["warning"]


def test_a_run_shorter_than_the_watch_is_judged_at_its_end():
    x, y = points(1)[0]
    with pytest.raises(PrecisionError, match="in 1 of 1 watched step"):
        trainer_with(PrecisionGuard()).fit(Task(Net()), loader([(x, y / 0)]))


def test_disabling_ends_the_checks_and_keeps_the_changes(monkeypatch):
    monkeypatch.setenv("PRECISION_HOOKS_DISABLE", "1")
    guard, net = PrecisionGuard(precision="bf16-true", keep_fp32="norm", exclude="typo"), Net()
    trainer_with(guard).fit(Task(net, optimizer=adamw(1e-6)), loader(points(4)))
    assert (net.up.weight.dtype, net.norm.weight.dtype, guard.report.findings) == (BF16, FP32, [])
    assert guard.report.not_checked == ["every rule: PRECISION_HOOKS_DISABLE is set"]


def test_an_unwritable_report_path_is_said_at_the_start():
    Path("file").touch()
    task = Task(Net())
    with pytest.raises(ValueError, match=r"cannot write .*report\.json"):
        trainer_with(PrecisionGuard(report_path="file/report.json")).fit(task, loader(points(1)))
    assert task.losses == []


def test_a_tuners_trial_is_no_run(capsys):
    guard, task = PrecisionGuard(matmul_precision="high"), Task(Net())
    task.lr = 0.1
    trainer = trainer_with(guard)
    Tuner(trainer).lr_find(task, loader(points(30)), num_training=20)
    assert guard.report == Report() and "precision_hooks" not in capsys.readouterr().err
    assert torch.get_float32_matmul_precision() == "highest"
    trainer.fit(task, loader(points(4)))
    assert (guard.report.precision, guard.report.findings, guard.report.not_checked) == ("32-true", [], [])


def test_the_callback_pickles_in_mid_run_and_leaves_no_state_in_checkpoints():
    guard, copies = PrecisionGuard(exclude=(name for name in ["norm"])), []
    note = LambdaCallback(on_train_batch_end=lambda *_: copies.append(copy.deepcopy(pickle.loads(pickle.dumps(guard)))))
    trainer = trainer_with(guard, note, plugins=fp16_plugin())
    trainer.fit(Task(Net()), loader(points(2)))
    trainer.save_checkpoint("last.ckpt")
    assert copies[-1].report.precision == "16-mixed"
    assert b"precision_hooks\n" not in Path("last.ckpt").read_bytes()  # how a pickle names a module
    for made in copies:
        made.close()


def test_only_one_of_two_guards_runs(capsys):
    first, second = PrecisionGuard(), PrecisionGuard()
    trainer_with(first, second).fit(Task(Net()), loader(points(4)))
    assert capsys.readouterr().err.count("precision_hooks:") == 2 and second.report is first.report


class FromYaml(Steps):
    def __init__(self):
        super().__init__(Net())

    def train_dataloader(self):
        return loader(points(3))


class NewFromYaml(FromYaml, lightning.LightningModule):
    pass


class OldFromYaml(FromYaml, pytorch_lightning.LightningModule):
    pass


@pytest.mark.parametrize("package", ["lightning.pytorch", "pytorch_lightning"])
@pytest.mark.parametrize(("spelling", "name"), [("16", "16-mixed"), ("no", "32-true"), ("bf16-true", "bf16-true")])
def test_lightning_cli(package, spelling, name, monkeypatch):
    Path("mine.yaml").write_text(f"""
trainer:
  callbacks:
    - class_path: precision_hooks.PrecisionGuard
      init_args:
        precision: {spelling}
        exclude: norm
        keep_fp32: [head]
        watch_steps: 2
        severity:
          lost-updates: off
""")
    monkeypatch.setattr("sys.argv", ["train.py"])
    cli_class = __import__(f"{package}.cli", fromlist=["cli"]).LightningCLI
    task_class = NewFromYaml if package == "lightning.pytorch" else OldFromYaml
    defaults = {**SILENT, "max_epochs": 1, "accelerator": "cpu", "limit_val_batches": 0}
    cli = cli_class(task_class, args=["fit", "--config", "mine.yaml"], trainer_defaults=defaults)
    (guard,) = [callback for callback in cli.trainer.callbacks if isinstance(callback, PrecisionGuard)]
    assert (guard.report.precision, rules(guard.report)) == (name, [])
    assert "class_path: precision_hooks.PrecisionGuard" in Path("config.yaml").read_text()


def test_the_help_of_lightning_cli_gives_each_option_with_its_default(monkeypatch, capsys):
    from lightning.pytorch.cli import LightningCLI

    from precision_hooks.options import OPTIONS

    monkeypatch.setattr("sys.argv", ["train.py"])
    with pytest.raises(SystemExit):
        LightningCLI(NewFromYaml, args=["fit", "--trainer.callbacks.help", "precision_hooks.PrecisionGuard"])
    text = " ".join(capsys.readouterr().out.split())
    entries = {name: text.rpartition(f".{name} ")[2].partition("--trainer")[0] for name in OPTIONS}
    assert all(option["help"] in text for option in OPTIONS.values())
    defaults = {"watch_steps": "3", "check_every": "100", "fail_on": "error", "log_findings": "True"}
    assert all(f"default: {default})" in entries[name] for name, default in defaults.items()), entries


def test_findings_can_be_kept_out_of_the_loggers():
    from lightning.pytorch.loggers import CSVLogger

    table = CSVLogger("table")
    report = fit(Task(Net().to(BF16)), points(1), options={"log_findings": False}, precision="bf16-mixed", logger=table)
    assert "param-dtype" in rules(report) and not Path(table.log_dir, "metrics.csv").exists()


def test_findings_reach_tensorboard_and_csv():
    from lightning.pytorch.loggers import CSVLogger, TensorBoardLogger
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    board, table = TensorBoardLogger("board"), CSVLogger("table")
    with pytest.raises(PrecisionError):
        trainer = trainer_with(PrecisionGuard(), precision="bf16-mixed", logger=[board, table])
        trainer.fit(Task(Net().to(BF16)), loader(points(1)))
    events = EventAccumulator(board.log_dir).Reload()
    assert events.Scalars("precision_hooks/param-dtype")[0].value == 6
    assert b"are bfloat16" in events.Tensors("precision_hooks/param-dtype/text_summary")[0].tensor_proto.string_val[0]
    assert "precision_hooks/param-dtype" in Path(table.log_dir, "metrics.csv").read_text()


def test_a_warning_does_not_tear_the_progress_bar(capsys, monkeypatch):
    import sys

    from lightning.pytorch.callbacks import TQDMProgressBar

    monkeypatch.setattr(sys, "stderr", sys.stdout)
    with warnings.catch_warnings():
        warnings.simplefilter("always", PrecisionWarning)
        warnings.showwarning = lambda message, *_: print(message, file=sys.stderr)
        trainer = trainer_with(PrecisionGuard(), TQDMProgressBar(), precision="bf16-true", enable_progress_bar=True)
        trainer.fit(Task(Net(), optimizer=adamw(1e-5)), loader(points(5)))
    before, _, after = capsys.readouterr().out.partition("warning[lost-updates]")
    assert "Epoch 0" in before and before.endswith("\r") and "Epoch 0" in after


def test_fabric():
    def run(guard, net, **settings):
        fabric = lightning.Fabric(accelerator="cpu", callbacks=[guard] if guard else [], **settings)
        torch.manual_seed(0)
        net = net()
        before, model = weights(net), fabric.setup_module(net)
        optimizer, losses = fabric.setup_optimizers(adamw(1e-4)(model.parameters())), []
        for x, y in points(5):
            optimizer.zero_grad()
            fabric.backward(loss := (model(x) - y).square().mean())
            optimizer.step()
            losses.append(loss.item())
        if guard:
            guard.close()
        return losses, unmoved(before, net, "norm.weight")

    guard = PrecisionGuard(precision="bf16")
    assert run(guard, Net) == run(None, Net, precision="bf16-mixed") and rules(guard.report) == []
    assert guard.report.not_checked == []
    with pytest.raises(PrecisionError, match=r'Fabric\(precision="bf16-true"\)'):
        run(PrecisionGuard(), lambda: Net().to(BF16), precision="bf16-mixed")
    with pytest.warns(PrecisionWarning, match="lost-updates"):
        assert run(PrecisionGuard(), Net, precision="bf16-true")[1] == 1
    assert run(PrecisionGuard(keep_fp32="norm", severity={"lost-updates": "off"}), Net, precision="bf16-true")[1] == 0


def test_a_learning_rate_finder_inside_fit_is_no_resume():
    task = Task(Net())
    task.lr = 0.1
    report = fit(task, points(30), lightning.pytorch.callbacks.LearningRateFinder(num_training_steps=20))
    assert (report.findings, report.not_checked) == ([], [])


def test_a_fabric_loop_may_announce_any_hook_at_any_time():
    def announce():
        for name in ("on_train_epoch_start", "setup", "close", "report", "state_dict", "on_after_optimizer_step"):
            fabric.call(name)
            fabric.call(name, 1, 2, 3, loss=4)
        fabric.call("on_own_hook")

    guard, heard = PrecisionGuard(), []
    fabric = lightning.Fabric(
        accelerator="cpu", callbacks=[guard, SimpleNamespace(on_own_hook=lambda: heard.append(1))]
    )
    announce()
    net, optimizer = fabric.setup(net := Net(), adamw()(net.parameters()))
    announce()
    with pytest.raises(PrecisionError, match="3 of 3 watched steps"):
        for x, _ in points(3):
            fabric.backward(net(x).sum() / 0)
            optimizer.step()
    guard.close()
    announce()
    assert len(heard) == 3


@pytest.mark.parametrize(("used", "other"), [("lightning", "pytorch_lightning"), ("pytorch_lightning", "lightning")])
def test_the_other_package_is_never_imported(used, other):
    script = f"""
import sys
from precision_hooks import PrecisionGuard
guard = PrecisionGuard()
import {used} as package
package.Trainer(callbacks=[guard], logger=False)
print(isinstance(guard, package.Callback), {other!r} in sys.modules)
"""
    result = python("-c", script)
    assert result.stdout == "True False\n", result.stderr
