"""For each way in: take the first fix from the printed text, apply it, and see a clean run."""

import re
import shlex

import lightning
import pytest
import torch
import transformers
from accelerate import Accelerator

from integration_tests.support import RUN, Task, hf_trainer, loader, plain_loop, trainer_with, write
from precision_hooks import PrecisionError, PrecisionGuard, guard_accelerator, guard_model, validate_param_dtypes
from tests.support import BF16, FP32, Net, adamw, llama, points, python, reset_accelerate, rules, squared_error

pytestmark = pytest.mark.filterwarnings("ignore")
STRICT = {"fail_on": "unchecked", "severity": {"emulated-precision": "off"}}


def first_fix(text):
    return re.search(r"^  fix: (.*)", text, re.MULTILINE)[1].split("; or ")[0]


def stopped(train, *arguments, **settings):
    with pytest.raises(PrecisionError) as stop:
        train(*arguments, **settings)
    return first_fix(str(stop.value))


def keywords(code):
    return eval(f"dict({code})", {"torch": torch})


def under_lightning(net, mixed, **options):
    guard = PrecisionGuard(**STRICT, **options)
    trainer = trainer_with(guard, precision="bf16-mixed" if mixed else "bf16-true")
    trainer.fit(Task(net, optimizer=adamw(1e-3)), loader(points(5)))
    return guard.report


def under_fabric(net, mixed, **options):
    guard = PrecisionGuard(**STRICT, **options)
    fabric = lightning.Fabric(accelerator="cpu", precision="bf16-mixed" if mixed else "bf16-true", callbacks=[guard])
    net, optimizer = fabric.setup(net, adamw(1e-3)(net.parameters()))
    for batch in points(5):
        fabric.backward(squared_error(net, batch))
        optimizer.step()
        optimizer.zero_grad()
    guard.close()
    return guard.report


def under_accelerate(net, mixed, **options):
    reset_accelerate()
    accelerator = Accelerator(cpu=True, mixed_precision="bf16" if mixed else "no")
    with guard_accelerator(accelerator, **STRICT, **options) as guard:
        plain_loop(*accelerator.prepare(net, adamw(1e-3)(net.parameters())), points(5, FP32 if mixed else BF16))
    return guard.report


def by_hand(net, mixed, **options):
    optimizer = adamw(1e-3)(net.parameters())
    with guard_model(net, optimizer, precision="bf16-mixed" if mixed else "bf16-true", **STRICT, **options) as guard:
        plain_loop(net, optimizer, points(5, FP32 if mixed else BF16), autocast=BF16 if mixed else None)
    return guard.report


WAYS = [under_lightning, under_fabric, under_accelerate, by_hand]


@pytest.mark.parametrize("train", WAYS)
def test_weights_in_bf16_under_a_mixed_precision(train):
    model = Net().to(BF16)
    exec(re.fullmatch(r"call (.*) before the optimizer is built", stopped(train, model, True))[1])
    assert rules(train(model, True)) == []


@pytest.mark.parametrize("train", WAYS)
def test_a_norm_that_cannot_move(train):
    options = keywords(re.match(r"pass the guard (keep_fp32=\[.*?\])", stopped(train, Net().to(BF16), False))[1])
    net = Net().to(BF16)
    assert rules(train(net, False, **options)) == [] and net.up.weight.dtype == BF16


def under_transformers(net, options=None, **settings):
    hf_trainer(net, guard := PrecisionGuard(**STRICT, **(options or {})), **settings).train()
    return guard.report


def test_a_checkpoint_that_was_loaded_in_bf16():
    llama().to(BF16).save_pretrained("tiny")
    load = transformers.AutoModelForCausalLM.from_pretrained
    fix = stopped(under_transformers, load("tiny", dtype="auto"), bf16=True)
    settings = keywords(re.fullmatch(r"load with from_pretrained\(\.\.\., (.*)\)", fix)[1])
    assert rules(under_transformers(load("tiny", **settings), bf16=True)) == []


def test_a_precision_that_the_trainer_was_not_given():
    fix = stopped(under_transformers, llama(), {"precision": "bf16"})
    settings = keywords(re.search(r"TrainingArguments\((.*)\)", fix)[1])
    assert rules(under_transformers(llama(), {"precision": "bf16"}, **settings)) == []


def test_a_setting_that_is_there_already_is_not_offered():
    with pytest.raises(PrecisionError) as stop:
        under_transformers(llama().to(BF16), {"weight_dtype": "bf16"}, bf16=True, learning_rate=1e-5)
    assert "lost-updates" in str(stop.value) and "bf16=True" not in str(stop.value)
    assert "keep_fp32" not in str(stop.value)  # it would take every weight


def test_norms_that_are_kept_survive_the_advised_load():
    net = llama().to(BF16)
    hf_trainer(net, guard := PrecisionGuard(keep_fp32="norm")).train()
    net.save_pretrained("tuned")
    settings = keywords(re.search(r"from_pretrained\(\.\.\., (.*?)\)", guard.report.headline)[1])
    again = transformers.AutoModelForCausalLM.from_pretrained("tuned", **settings)
    assert torch.equal(again.model.norm.weight, net.model.norm.weight)


def test_float32_adapters_are_not_sent_down():
    from peft import LoraConfig, get_peft_model

    net = get_peft_model(llama().to(BF16), LoraConfig(r=2, target_modules=["q_proj"]))
    report = under_transformers(net, {"precision": "bf16-true"}, bf16=True)
    assert rules(report) == [] and "base bf16, adapters fp32" in report.headline
    with pytest.raises(ValueError) as stop:
        validate_param_dtypes(net, BF16)
    validate_param_dtypes(net, BF16, **keywords(re.search(r"pass (exclude=.*)", first_fix(str(stop.value)))[1]))


@pytest.mark.parametrize("prepare", ["", "net, optimizer = (kept := Accelerator(cpu=True)).prepare(net, optimizer)"])
def test_under_run_it_is_a_flag(prepare):
    write(
        "train.py",
        f"""
        import torch
        from tests.support import BF16, Net, adamw, points, squared_error
        {"from accelerate import Accelerator" * bool(prepare)}
        torch.manual_seed(0)
        net = Net().to(BF16)
        optimizer = adamw(1e-3)(net.parameters())
        {prepare}
        for batch in points(5, BF16):
            squared_error(net, batch).backward()
            optimizer.step()
            optimizer.zero_grad()
        """,
    )
    strict = (*RUN, "--fail-on", "unchecked", "--severity", "emulated-precision=off")
    flags = shlex.split(re.match(r"add (--[^(,]*)", first_fix(python(*strict, "train.py").stderr))[1])
    fixed = python(*strict, *flags, "train.py")
    assert fixed.returncode == 0 and "5 steps, no findings" in fixed.stderr, fixed.stderr
