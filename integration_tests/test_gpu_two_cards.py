"""One process on two cards: `nn.DataParallel`, and a model that is split between them."""

from contextlib import nullcontext

import pytest
import torch
from accelerate import Accelerator
from torch import nn

from precision_hooks import guard_accelerator
from tests.support import (
    BF16,
    FP16,
    FP32,
    Net,
    adamw,
    finding,
    llama,
    own_faults,
    points,
    random_states,
    reset_accelerate,
    rules,
    sentences,
    squared_error,
    weights,
)

pytestmark = [pytest.mark.gpu(cards=2), pytest.mark.filterwarnings("ignore::UserWarning")]


def train(net, mode, optimizer, *, dtype=FP32, guarded=True):
    """The net stays on the cards where it is."""
    reset_accelerate()
    accelerator = Accelerator(mixed_precision=mode, device_placement=False)
    with guard_accelerator(accelerator, fail_on="never") if guarded else nullcontext() as guard:
        net, optimizer = accelerator.prepare(net, optimizer(net.parameters()))
        for batch in points(6, dtype):
            accelerator.backward(squared_error(net, [tensor.cuda() for tensor in batch]))
            optimizer.step()
            optimizer.zero_grad()
    assert not guarded or not own_faults(guard.report)
    return guard and guard.report


def outputs_of(layer):
    """The cards and dtypes that the layer and its replicas have computed on."""
    seen = set()
    layer.register_forward_hook(lambda module, inputs, output: seen.add((output.device.index, output.dtype)))
    return seen


def train_in_parallel(mode):
    net = Net().cuda()
    seen = outputs_of(net.up)
    return train(nn.DataParallel(net, [0, 1]), mode, adamw()), seen


@pytest.mark.parametrize(("mode", "dtype"), [("no", FP32), ("fp16", FP16)])
def test_a_sound_data_parallel_run_is_quiet(mode, dtype):
    report, seen = train_in_parallel(mode)
    assert seen == {(0, dtype), (1, dtype)} and rules(report) == []


def test_a_float32_head_after_data_parallel_is_no_error():
    """The head's matmul is then the only one on the main thread."""

    class Float32Head(nn.Linear):
        def forward(self, x):
            with torch.autocast("cuda", enabled=False):
                return super().forward(x.float())

    net = nn.Sequential(nn.DataParallel(Net(), [0, 1]), Float32Head(1, 1)).cuda()
    seen = outputs_of(net[0].module.up)
    report = train(net, "fp16", adamw())
    assert seen == {(0, FP16), (1, FP16)} and [found for found in report.findings if found.severity == "error"] == []


def test_data_parallel_computes_in_float16_under_bf16():
    report, seen = train_in_parallel("bf16")
    if seen != {(0, FP16), (1, FP16)}:
        pytest.skip("this torch passes autocast's dtype on to the replicas")
    assert [(found.rule, found.severity) for found in report.findings] == [("precision-ignored", "warning")]
    assert "float16" in finding(report, "precision-ignored").message.replace("bfloat16", "")


def train_with_transformers(net, **settings):
    """With no launcher, the Trainer wraps the model in `nn.DataParallel`, and prepares only the optimizer."""
    transformers = pytest.importorskip("transformers")
    rows = [{"input_ids": row, "labels": row} for batch in sentences(8) for row in batch]
    quiet = {"report_to": [], "disable_tqdm": True, "save_strategy": "no", "dataloader_pin_memory": False}
    arguments = transformers.TrainingArguments("out", max_steps=4, per_device_train_batch_size=1, **quiet, **settings)
    trainer = transformers.Trainer(net, arguments, train_dataset=rows)
    seen = outputs_of(net.lm_head)
    with guard_accelerator(trainer.accelerator, fail_on="never") as guard:
        trainer.train()
    assert {card for card, _ in seen} >= {0, 1} and not own_faults(guard.report)
    return guard.report, {dtype for _, dtype in seen}


def test_transformers_trainer_guards_its_model():
    report, _ = train_with_transformers(llama())
    assert report.models and (report.precision, rules(report)) == ("32-true", [])


def test_transformers_trainer_with_bf16_weights():
    report, _ = train_with_transformers(llama().to(BF16), bf16=True)
    assert "lm_head.weight" in finding(report, "param-dtype").names


def test_transformers_trainer_computes_in_float32_under_bf16():
    report, computed = train_with_transformers(llama(), bf16=True)
    if computed != {FP32}:
        pytest.skip("this transformers applies autocast under nn.DataParallel")
    assert [(found.rule, found.severity) for found in report.findings] == [("precision-ignored", "warning")]


class Split(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Linear(8, 8).to("cuda:0", BF16), Net(dropout=0.2).to("cuda:1", BF16)

    def forward(self, x):
        return self.second(self.first(x).to("cuda:1")).to("cuda:0")


class NoisySGD(torch.optim.SGD):
    """Draws random numbers on each weight's card, as stochastic rounding does."""

    @torch.no_grad()
    def step(self, closure=None):
        for group in self.param_groups:
            for p in group["params"]:
                p.copy_(p.float() - group["lr"] * p.grad + (torch.rand_like(p, dtype=FP32) - 0.5) * p.abs() / 128)


@pytest.mark.parametrize(
    "optimizer",
    [
        adamw(3e-2),
        lambda params: NoisySGD(params, 1e-3),
    ],
    ids=["adamw", "random"],
)
def test_a_model_on_two_cards_keeps_the_random_state_of_each(optimizer):
    def run(guarded):
        torch.manual_seed(0)
        report = train(net := Split(), "no", optimizer, dtype=BF16, guarded=guarded)
        return ({name: value.tolist() for name, value in weights(net).items()}, random_states()), report

    (trained, states), report = run(guarded=True)
    (expected, expected_states), _ = run(guarded=False)
    assert [state == other for state, other in zip(states, expected_states, strict=True)] == [True] * len(states)
    assert trained == expected and (report.precision, rules(report), report.not_checked) == ("bf16-true", [], [])


def test_lost_updates_on_both_cards():
    names = finding(train(Split(), "no", adamw(1e-5), dtype=BF16), "lost-updates").names
    assert {"first.weight", "second.up.weight"} <= set(names)
