"""`resume-mismatch` for optimizer state that came back with fewer bits."""

from pathlib import Path

import pytest
import torch
from lightning.pytorch.callbacks import LambdaCallback
from torch import nn

from integration_tests.support import Task, fit, loop
from precision_hooks import guard_accelerator
from tests.support import BF16, FP16, FP32, Net, adamw, finding, llama, points, rules, sentences, sgd

both_frameworks = pytest.mark.parametrize("framework", ["lightning", "accelerate"])


class WithMasters(torch.optim.Optimizer):
    """Keeps float32 masters in its state, which torch casts to the weights' dtype when it loads them."""

    def __init__(self, params, lr=1e-2):
        super().__init__(params, {"lr": lr})

    @torch.no_grad()
    def step(self, closure=None):
        with torch.enable_grad():
            closure and closure()
        for p in self.param_groups[0]["params"]:
            master = self.state[p].setdefault("master", p.to(FP32, copy=True))
            p.copy_(master.sub_(p.grad, alpha=self.param_groups[0]["lr"]))


class RestoresMasters(WithMasters):
    def load_state_dict(self, saved):
        super().load_state_dict(saved)
        for at, state in saved["state"].items():
            p = self.param_groups[0]["params"][at]
            self.state[p]["master"] = state["master"].to(p.device)


class KeepsGradient(torch.optim.SGD):
    """Under autocast, the last gradient has 16 bits by design."""

    def step(self, closure=None):
        super().step(closure)
        for p in self.param_groups[0]["params"]:
            self.state[p]["last_gradient"] = p.grad.to(BF16).float()


def linears():
    """Under autocast, all its gradients have 16 bits."""
    return nn.Sequential(nn.Linear(8, 32), nn.GELU(), nn.Linear(32, 1))


def with_island():
    """The scale's gradient is computed in float32."""
    return nn.Sequential(nn.RMSNorm(8), linears())


def store_in(dtype, path):
    """Rewrite a checkpoint as a script does that saves space."""
    saved = torch.load(path, weights_only=False)
    for state in saved.get("optimizer_states", [saved])[0]["state"].values():
        state.update({key: value.to(dtype) for key, value in state.items() if key != "step"})
    torch.save(saved, path)


def resume(framework, *, stored=FP32, optimizer=None, dtype=FP32, steps=4, net=Net):
    if framework == "lightning":
        precision = "bf16-true" if dtype == BF16 else "bf16-mixed"
        saving = LambdaCallback(on_train_end=lambda trainer, _: trainer.save_checkpoint("last.ckpt"))
        fit(Task(net(), optimizer=optimizer), points(steps), saving, precision=precision)
        store_in(stored, "last.ckpt")
        task = Task(net(), optimizer=optimizer)
        return fit(task, points(steps), ckpt_path="last.ckpt", max_epochs=2, precision=precision)
    mode, batches = "no" if dtype == BF16 else "bf16", points(steps, dtype)
    save = lambda run: run.accelerator.save_state("state")  # noqa: E731
    load = lambda run: run.accelerator.load_state("state") or torch.enable_grad()  # noqa: E731
    loop(net().to(dtype), batches, mode, optimizer=optimizer, each_step=save)
    store_in(stored, "state/optimizer.bin")
    return loop(net().to(dtype), batches, mode, optimizer=optimizer, around=load).report


@both_frameworks
@pytest.mark.parametrize(("stored", "name"), [(BF16, "bfloat16"), (FP16, "float16")])
@pytest.mark.also_on_cuda(stored=[BF16])
def test_state_that_was_saved_in_16_bits(framework, stored, name):
    found = finding(resume(framework, stored=stored), "resume-mismatch")
    assert found.message == f"AdamW's state came back from the checkpoint rounded to {name}: exp_avg, exp_avg_sq"


@both_frameworks
def test_masters_that_torch_casts_as_it_loads_them(framework):
    found = finding(resume(framework, optimizer=WithMasters, dtype=BF16), "resume-mismatch")
    assert found.message.endswith("rounded to bfloat16: master") and "load_state_dict" in found.fix
    assert rules(resume(framework, optimizer=RestoresMasters, dtype=BF16)) == []


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"dtype": BF16, "optimizer": adamw(3e-2)},
        {"optimizer": lambda p: KeepsGradient(p, 0.01)},
        {"optimizer": lambda p: torch.optim.Adam(p), "steps": 1},
        {"optimizer": lambda p: torch.optim.Rprop(p, 2**-7)},
    ],
    ids=["float32", "16-bit by design", "a kept gradient", "one step", "round step sizes"],
)
@both_frameworks
def test_sound_resumes_stay_quiet(framework, settings):
    report = resume(framework, **settings)
    assert (rules(report), report.not_checked) == ([], [])


@pytest.mark.parametrize(("steps", "stored", "expected"), [(1, FP32, []), (4, BF16, ["resume-mismatch"])])
def test_momentum_after_one_step_is_as_round_as_its_gradient(steps, stored, expected):
    assert rules(resume("lightning", net=linears, optimizer=sgd(momentum=0.9), steps=steps, stored=stored)) == expected


@pytest.mark.parametrize(
    ("settings", "found", "unchecked"),
    [
        ({"net": linears, "steps": 1}, [], ["resume-mismatch"]),
        ({"net": linears}, [], []),
        ({"stored": BF16, "net": with_island}, ["resume-mismatch"], []),
    ],
    ids=["one step", "four steps", "rounded, beside float32 gradients"],
)
def test_momentum_where_the_number_of_steps_is_unknown(settings, found, unchecked):
    report = resume("accelerate", optimizer=sgd(momentum=0.9), **settings)
    assert (rules(report), [entry.partition(":")[0] for entry in report.not_checked]) == (found, unchecked)


def test_rounded_state_under_transformers_trainer():
    from transformers import Trainer, TrainingArguments

    def run(checkpoint=None):
        rows = [{"input_ids": row, "labels": row} for batch in sentences(4) for row in batch]
        arguments = TrainingArguments("out", use_cpu=True, report_to=[], disable_tqdm=True, save_steps=3, max_steps=5)
        trainer = Trainer(llama(), arguments, None, rows)
        with guard_accelerator(trainer.accelerator, fail_on="never") as guard:
            trainer.train(checkpoint)
        return guard.report

    assert rules(run()) == rules(run("out/checkpoint-3")) == []
    store_in(BF16, Path("out/checkpoint-3/optimizer.pt"))
    assert "exp_avg" in finding(run("out/checkpoint-3"), "resume-mismatch").message
