"""Real Trainers, Accelerators and launchers around the small models."""

import os
import textwrap
import warnings
from contextlib import nullcontext
from pathlib import Path
from types import SimpleNamespace

import lightning
import torch
from accelerate import Accelerator
from accelerate.utils import send_to_device
from lightning.pytorch.plugins import MixedPrecision
from torch.utils.data import DataLoader

from precision_hooks import PrecisionGuard, guard_accelerator
from tests.support import adamw, device, free_port, own_faults, python, reset_accelerate, sentences, squared_error

RUN = ("-m", "precision_hooks", "run")
SILENT = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False, "enable_model_summary": False}


class Steps:
    """The body of a LightningModule, for either package."""

    def __init__(self, net, loss=squared_error, optimizer=None):
        super().__init__()
        self.net, self.loss, self.optimizer, self.losses = net, loss, optimizer, []

    def training_step(self, batch, index):
        loss = self.loss(self.net, batch)
        self.losses.append(loss.item())
        return loss

    def validation_step(self, batch, index):
        return self.loss(self.net, batch)

    test_step = predict_step = validation_step

    def configure_optimizers(self):
        return (self.optimizer or adamw())([p for p in self.parameters() if p.requires_grad])


class Task(Steps, lightning.LightningModule):
    pass


def as_is(batch):
    return batch


def loader(batches):
    return DataLoader(batches, batch_size=None, collate_fn=as_is)


def trainer_with(*callbacks, package=lightning, **settings):
    defaults = {"accelerator": device(), "devices": 1, "max_epochs": 1, "num_sanity_val_steps": 0}
    callbacks = [callback for callback in callbacks if callback is not None]
    return package.Trainer(**{**SILENT, **defaults, **settings}, callbacks=callbacks)


def fp16_plugin():
    """On a CPU, the plain `16-mixed` flag would give bf16."""
    return MixedPrecision("16-mixed", device(), torch.amp.GradScaler(device()))


def fit(task, batches, *callbacks, options=None, ckpt_path=None, **settings):
    """Train under a guard that never stops the run, and return its report."""
    guard = PrecisionGuard(**{"fail_on": "never", **(options or {})})
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        trainer_with(*callbacks, guard, **settings).fit(task, loader(batches), ckpt_path=ckpt_path)
    assert not own_faults(guard.report), guard.report.not_checked
    return guard.report


def loop(net, batches, mode="no", *, loss=squared_error, optimizer=None, options=None, each_step=None, **more):
    """A plain Accelerate loop. `options=False` leaves the guard out."""
    reset_accelerate()
    around, before_step = more.pop("around", None), more.pop("before_step", None)
    accelerator = Accelerator(cpu=device() == "cpu", mixed_precision=mode, **more)
    run = SimpleNamespace(accelerator=accelerator, losses=[], report=None)
    guard = (
        nullcontext() if options is False else guard_accelerator(accelerator, **{"fail_on": "never", **(options or {})})
    )
    with warnings.catch_warnings(), guard:
        warnings.simplefilter("ignore")
        made = (optimizer or adamw())([p for p in net.parameters() if p.requires_grad])
        run.net, run.optimizer = accelerator.prepare(net, made)
        with around(run) if around else nullcontext():
            for run.step, batch in enumerate(batches):
                with accelerator.accumulate(run.net):
                    value = loss(run.net, batch if device() == "cpu" else send_to_device(batch, device()))
                    accelerator.backward(value)
                    if before_step:
                        before_step(run)
                    run.optimizer.step()
                    run.optimizer.zero_grad()
                run.losses.append(value.item())
                if each_step:
                    each_step(run)
    if options is not False:
        run.report = guard.report
        assert not own_faults(run.report), run.report.not_checked
    return run


def launch(*arguments, ranks=1, mode="bf16", **settings):
    many = ["--multi_gpu", "--main_process_ip", "127.0.0.1", "--main_process_port", free_port()] * (ranks > 1)
    flags = ["--num_processes", ranks, "--num_machines", 1, "--dynamo_backend", "no", "--mixed_precision", mode, *many]
    env = {"ACCELERATE_USE_CPU": "1", **settings.pop("env", {})}
    return python("-m", "accelerate.commands.launch", *flags, *RUN, *arguments, env=env, **settings)


def our_lines(result):
    return [line for line in result.stderr.splitlines() if line.startswith("precision_hooks: ")]


def train_under(framework, net, batches, *, loss=squared_error, optimizer=None, each_step=None, options=None):
    """The same run under either framework, in the dtype that the weights have. Returns the report.

    `each_step(index, optimizer)` is called after each step.
    """
    if framework == "accelerate":
        after = each_step and (lambda run: each_step(run.step, run.optimizer))
        return loop(net, batches, loss=loss, optimizer=optimizer, each_step=after, options=options).report
    ended = each_step and (lambda trainer, task, outputs, batch, index: each_step(index, trainer.optimizers[0]))
    callback = lightning.pytorch.callbacks.LambdaCallback(on_train_batch_end=ended)
    precision = "bf16-true" if next(net.parameters()).dtype == torch.bfloat16 else "32-true"
    return fit(Task(net, loss, optimizer), batches, callback, options=options, precision=precision)


def plain_loop(net, optimizer, batches, *, autocast=None, loss=squared_error, scaler=None):
    """No framework. Returns the losses."""
    losses = []
    for batch in batches:
        with torch.autocast(device(), autocast, enabled=autocast is not None):
            value = loss(net, send_to_device(batch, device()))
        optimizer.zero_grad()
        (scaler.scale(value) if scaler else value).backward()
        scaler.step(optimizer) if scaler else optimizer.step()
        if scaler:
            scaler.update()
        losses.append(value.item())
    return losses


def training_settings(**settings):
    """For `TrainingArguments`, and TRL's subclasses of it."""
    quiet = {"output_dir": "out", "report_to": [], "disable_tqdm": True, "save_strategy": "no"}
    small = {"max_steps": 4, "per_device_train_batch_size": 2, "learning_rate": 1e-3, "use_cpu": device() == "cpu"}
    return {**quiet, **small, "dataloader_pin_memory": False, **settings}


def hf_trainer(net, *callbacks, cls=None, **settings):
    from transformers import Trainer, TrainingArguments

    reset_accelerate()
    os.environ.pop("ACCELERATE_MIXED_PRECISION", None)  # transformers 4 leaves the last Trainer's there
    rows = [{"input_ids": ids, "labels": ids} for ids in sentences(1)[0]] * 4
    source = {"model": net} if isinstance(net, torch.nn.Module) else {"model_init": net}
    arguments = TrainingArguments(**training_settings(**settings))
    arguments._n_gpu = min(arguments.n_gpu, 1)  # or it would take every card, with nn.DataParallel
    return (cls or Trainer)(**source, args=arguments, train_dataset=rows, eval_dataset=rows, callbacks=list(callbacks))


def write(name, text):
    Path(name).parent.mkdir(exist_ok=True)
    Path(name).write_text(textwrap.dedent(text))
