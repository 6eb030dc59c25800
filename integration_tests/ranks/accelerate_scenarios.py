"""Accelerate and `transformers.Trainer` on two real ranks, with its CPU backend passed off as a GPU one."""

import os
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from accelerate import Accelerator, DeepSpeedPlugin, DistributedType, FullyShardedDataParallelPlugin, PartialState

from integration_tests.ranks.worker import deepspeed_on_cpu, variants
from precision_hooks import PrecisionError, fsdp_policy, guard_accelerator, validate_param_dtypes
from tests.support import (
    BF16,
    FP32,
    Net,
    adamw,
    finding,
    llama,
    own_faults,
    points,
    reset_accelerate,
    rules,
    sentences,
    squared_error,
)

NAMES = {name for name, _ in Net().named_parameters()}
WRAPPERS = {"ddp": "DistributedDataParallel", "fsdp1": "FullyShardedDataParallel", "fsdp2": "FSDP"}
WRAPPERS |= dict.fromkeys(("zero1", "zero2", "zero3"), "DeepSpeedEngine")


def as_if_on_gpus(kind):
    reset_accelerate()
    for name in ("ACCELERATE_USE_FSDP", "ACCELERATE_USE_DEEPSPEED", "ACCELERATE_USE_CPU"):
        os.environ.pop(name, None)
    os.environ["ACCELERATE_TORCH_DEVICE"] = "cpu"
    backend = DistributedType.MULTI_CPU if kind == "ddp" else DistributedType.MULTI_GPU
    PartialState._prepare_backend = lambda *args, **kwargs: ("gloo", backend)
    if kind.startswith("zero"):
        deepspeed_on_cpu()


def deepspeed_config(kind, **more):
    stage = {"stage": int(kind[-1]), "stage3_param_persistence_threshold": 0, "reduce_bucket_size": 10_000}
    return {"zero_optimization": stage, "train_micro_batch_size_per_gpu": 2, "gradient_accumulation_steps": 1, **more}


def accelerator_for(kind, mode="bf16", policy=None, config=None, **settings):
    as_if_on_gpus(kind)
    if kind.startswith("fsdp"):
        only = {"sync_module_states": False, "use_orig_params": True} if kind == "fsdp1" else {}
        settings["fsdp_plugin"] = FullyShardedDataParallelPlugin(
            fsdp_version=int(kind[-1]), mixed_precision_policy=policy, cpu_ram_efficient_loading=False, **only
        )
    elif kind.startswith("zero"):
        settings["deepspeed_plugin"] = DeepSpeedPlugin(deepspeed_config(kind, **(config or {})), zero3_init_flag=False)
    accelerator = Accelerator(mixed_precision=mode, **settings)
    assert accelerator.num_processes == 2
    return accelerator


def prepare(accelerator, kind, net=None):
    torch.manual_seed(0)
    net = net() if net else Net(dropout=0.1)
    net.dtype = FP32  # under FSDP2, Accelerate 1.6 asks every model for this
    model, optimizer = accelerator.prepare(net, adamw()(net.parameters()))
    assert type(model).__name__.startswith(WRAPPERS[kind])
    return model, optimizer


def steps(accelerator, model, optimizer, number=5, dtype=FP32):
    losses = []
    for batch in points(number, dtype, seed=dist.get_rank()):
        accelerator.backward(loss := squared_error(model, batch))
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    return losses


def train(kind, options, net=None, **settings):
    """`options=None` leaves the guard out."""
    accelerator = accelerator_for(kind, **settings)
    dtype = BF16 if kind.startswith("zero") else FP32
    if options is None:
        return steps(accelerator, *prepare(accelerator, kind, net), dtype=dtype), None
    with guard_accelerator(accelerator, **options) as guard:
        losses = steps(accelerator, *prepare(accelerator, kind, net), dtype=dtype)
    assert not own_faults(guard.report), guard.report.not_checked
    return losses, guard.report


@variants(*WRAPPERS)
def scenario_a_sound_run_is_quiet_and_bit_equal(kind):
    losses, report = train(kind, {})
    assert losses == train(kind, None)[0]
    assert (rules(report), report.precision, report.policy["computed"]) == ([], "bf16-mixed", "bfloat16")
    assert report.policy["stored"] == ("bfloat16 with float32 masters" if "zero" in kind else "float32")
    assert not any("rank" in entry for entry in report.not_checked)


@variants(*WRAPPERS)
def scenario_a_planted_nan_is_named(kind):
    def net():
        made = Net()
        made.norm.bias.data[0] = torch.nan
        return made

    with pytest.raises(PrecisionError) as caught:
        train(kind, {"watch_steps": 1}, net)
    found = finding(caught.value.report, "non-finite")
    assert (found.names, found.ranks) == (("norm",), (0, 1))


def scenario_bf16_weights_stop_ddp_before_step_one():
    with pytest.raises(PrecisionError) as caught:
        train("ddp", {}, lambda: Net().to(BF16))
    assert set(finding(caught.value.report, "param-dtype").names) == NAMES


def scenario_an_optimizer_prepared_later_still_stops_step_one():
    accelerator = accelerator_for("ddp")
    with pytest.raises(PrecisionError, match="param-dtype"), guard_accelerator(accelerator):
        model = accelerator.prepare(Net().to(BF16))
        first = model.module.up.weight.clone()
        steps(accelerator, model, accelerator.prepare(adamw()(model.parameters())))
    assert torch.equal(model.module.up.weight, first)


@variants("fsdp1", "fsdp2", "zero1", "zero3")
def scenario_validate_reads_the_storage(kind):
    accelerator = accelerator_for(kind)
    model, _ = prepare(accelerator, kind)
    stored, other = (BF16, FP32) if "zero" in kind else (FP32, BF16)
    model(points(1, stored)[0][0])  # FSDP now shows its bf16 copies
    validate_param_dtypes(model, stored)
    with pytest.raises(ValueError) as caught:
        validate_param_dtypes(model, other)
    assert set(caught.value.report.findings[0].names) == NAMES


@variants("fsdp1", "fsdp2", "zero2")
def scenario_an_engine_that_overrules_is_named(kind):
    os.environ["ACCELERATE_MIXED_PRECISION"] = "bf16"
    settings = {"config": {"bf16": {"enabled": False}}}
    if "fsdp" in kind:
        settings = {"policy": fsdp_policy("fp16", version=int(kind[-1]))}
    with pytest.raises(PrecisionError) as caught:
        train(kind, {}, **settings)
    winner = "DeepSpeed's JSON" if "zero" in kind else f"{kind.upper()} policy"
    assert winner in finding(caught.value.report, "precision-ignored").message


def scenario_deepspeeds_json_names_a_default_run():
    _, report = train("zero2", {}, mode=None, config={"bf16": {"enabled": True}})
    assert (report.precision, rules(report)) == ("bf16-mixed", [])


@variants("fsdp1", "fsdp2")
def scenario_the_reduce_dtype_follows_the_option(kind):
    for options, expected in (({}, ["low-precision-sum"]), ({"fsdp_reduce_dtype": "float32"}, [])):
        with mock.patch("precision_hooks.rules.distributed._MANY_TERMS", 2):
            _, report = train(kind, options)
        assert rules(report) == expected
    assert report.policy["reduced"] == "float32" and "FSDP reduces in float32" in report.headline


def scenario_rank_zero_prepares_and_samples_alone():
    accelerator = accelerator_for("ddp")
    with guard_accelerator(accelerator) as guard:
        if accelerator.is_main_process:
            judge = accelerator.prepare_model(Net().to(BF16), evaluation_mode=True)
        model, optimizer = prepare(accelerator, "ddp")
        for _ in range(5):
            steps(accelerator, model, optimizer, 1)
            if accelerator.is_main_process:
                with torch.no_grad():
                    judge(points(1)[0][0])
                    model.module(points(1)[0][0])
    assert (rules(guard.report), guard.report.not_checked) == ([], [])


def scenario_ranks_with_different_numbers_of_batches():
    os.environ["PRECISION_HOOKS_TIMEOUT"] = "1"
    accelerator = accelerator_for("ddp")
    with guard_accelerator(accelerator) as guard:
        model, optimizer = prepare(accelerator, "ddp")
        with model.join():
            losses = steps(accelerator, model, optimizer, 1 if dist.get_rank() else 5)
    assert len(losses) == (1 if dist.get_rank() else 5) and rules(guard.report) == []
    assert "only 1 of 2 ranks came" in " ".join(guard.report.not_checked)
    total = torch.ones(1)
    dist.all_reduce(total)
    assert total.item() == 2


@variants("closed", "left open")
def scenario_a_run_that_one_rank_did_alone_spoils_no_later_one(how):
    accelerator, alone = accelerator_for("ddp"), None
    if accelerator.is_main_process:
        os.environ["PRECISION_HOOKS_TIMEOUT"] = "0.2"
        alone, probe = guard_accelerator(own := Accelerator()), Net()
        steps(own, own.prepare_model(probe, evaluation_mode=True), adamw()(probe.parameters()), 2)
        if how == "closed":
            alone.close()
    os.environ["PRECISION_HOOKS_TIMEOUT"] = "30"
    with pytest.raises(PrecisionError) as caught, guard_accelerator(accelerator):
        prepare(accelerator, "ddp", lambda: Net().to(BF16))
    assert (finding(caught.value.report, "param-dtype").ranks, caught.value.report.not_checked) == ((0, 1), [])
    if alone:
        alone.close()


@variants("zero1", "zero3")
def scenario_deepspeeds_scaled_loss_is_not_the_loss(kind):
    accelerator = accelerator_for(kind, "fp16", config={"fp16": {"enabled": True, "initial_scale_power": 20}})
    with guard_accelerator(accelerator) as guard:
        model, optimizer = prepare(accelerator, kind)
        for x, _ in points(4, torch.float16):
            accelerator.backward((model(x) - 5).abs().mean())
            optimizer.step()
    assert (guard.report.precision, rules(guard.report), own_faults(guard.report)) == ("16-mixed", [], [])


def steps_with_a_late_nan(accelerator, model, optimizer, dtype=FP32):
    for step, (x, y) in enumerate(points(12, dtype), start=1):
        accelerator.backward(squared_error(model, (x, y * (torch.nan if (step, dist.get_rank()) == (8, 1) else 1))))
        optimizer.step()
        optimizer.zero_grad()


@variants("ddp", "fsdp2", "zero2")
def scenario_a_late_nan_on_one_rank_is_told_and_hangs_nothing(kind):
    accelerator = accelerator_for(kind)
    with guard_accelerator(accelerator) as guard:
        steps_with_a_late_nan(accelerator, *prepare(accelerator, kind), BF16 if "zero" in kind else FP32)
    if dist.get_rank() == 1 or kind != "zero2":  # DeepSpeed hides the gradients
        assert finding(guard.report, "non-finite").message == "inf or NaN appeared in step 8"
    assert not own_faults(guard.report)


@variants("ddp", "fsdp1", "fsdp2")
def scenario_all_ranks_stop_before_a_bad_update(kind):
    accelerator = accelerator_for(kind)
    with (
        pytest.raises(PrecisionError, match="gradients of step 8"),
        guard_accelerator(accelerator, stop_on_non_finite=True),
    ):
        steps_with_a_late_nan(accelerator, *(prepared := prepare(accelerator, kind)))
    assert all(getattr(p, "_local_tensor", p).isfinite().all() for p in prepared[0].parameters())


def scenario_deepspeed_cannot_stop_and_says_so_before_step_one():
    accelerator = accelerator_for("zero2")
    with guard_accelerator(accelerator, stop_on_non_finite=True), pytest.warns(UserWarning, match="cannot work"):
        prepare(accelerator, "zero2")


def scenario_a_rank_that_fails_is_not_waited_for():
    os.environ["PRECISION_HOOKS_TIMEOUT"] = "600"
    accelerator = accelerator_for("ddp")
    with pytest.raises(KeyError), guard_accelerator(accelerator) as guard:
        model, optimizer = prepare(accelerator, "ddp")
        if dist.get_rank() == 0:
            with model.no_sync():
                steps(accelerator, model.module, optimizer)
            assert "rank 1 has ended its run" in " ".join(guard.report.not_checked)
        raise KeyError


def scenario_pipeline_stages_do_not_disagree():
    accelerator = accelerator_for("ddp")
    stage = torch.nn.ModuleDict({f"stage{dist.get_rank()}": Net(), "frozen": torch.nn.Linear(3, 4 + dist.get_rank())})
    stage.frozen.requires_grad_(False).to(BF16 if dist.get_rank() else FP32)
    with guard_accelerator(accelerator, exclude="stage1") as guard:
        accelerator.prepare_model(stage, evaluation_mode=True)
        optimizer = accelerator.prepare(adamw()(stage.parameters()))
        with accelerator.autocast():
            loss = squared_error(stage[f"stage{dist.get_rank()}"], points(1)[0])
        accelerator.backward(loss)
        optimizer.step()
    assert rules(guard.report) == [] and ["in none of DDP" in entry for entry in guard.report.not_checked] == [True]


@variants("ddp", "fsdp2", "zero2")
def scenario_transformers_trainer(kind):
    from transformers import Trainer, TrainingArguments

    def train_llama(dtype):
        as_if_on_gpus(kind)
        settings = {"use_cpu": True} if kind == "ddp" else {}
        if kind == "fsdp2":
            os.environ |= {
                "ACCELERATE_USE_FSDP": "true",
                "FSDP_VERSION": "2",
                "FSDP_CPU_RAM_EFFICIENT_LOADING": "false",
            }
        elif kind == "zero2":
            settings["deepspeed"] = deepspeed_config(kind, bf16={"enabled": True})
            settings |= {"bf16": True, "use_cpu": True}
        os.environ["ACCELERATE_MIXED_PRECISION"] = "bf16"
        quiet = {"report_to": [], "save_strategy": "no", "disable_tqdm": True, "optim": "adamw_torch"}
        arguments = TrainingArguments("out", max_steps=4, per_device_train_batch_size=2, **quiet, **settings)
        rows = [{"input_ids": row, "labels": row} for batch in sentences(8) for row in batch]
        trainer = Trainer(llama().to(dtype), arguments, train_dataset=rows)
        with guard_accelerator(trainer.accelerator) as guard:
            trainer.train()
        assert type(trainer.model_wrapped).__name__.startswith(WRAPPERS[kind])
        return guard.report

    report = train_llama(FP32)
    assert (report.world_size, report.precision, own_faults(report)) == (2, "bf16-mixed", [])
    assert set(rules(report)) <= {"buffer-rounded"}  # DeepSpeed before 0.20 does round the rotary frequencies
    if kind == "ddp":
        with pytest.raises(PrecisionError, match=r"from_pretrained\(\.\.\., dtype=torch.float32\)"):
            train_llama(BF16)
