"""Lightning and Fabric on two real ranks. Only the strategies' checks for a GPU are taken out."""

import os
import time
from unittest import mock

import lightning
import pytest
import torch
import torch.distributed as dist
from lightning.pytorch import strategies
from lightning.pytorch.callbacks import LambdaCallback
from lightning.pytorch.plugins import HalfPrecision
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import fp16_compress_hook
from torch.distributed.fsdp import FullyShardedDataParallel, MixedPrecision, MixedPrecisionPolicy, fully_shard
from torch.distributed.fsdp.wrap import ModuleWrapPolicy

from integration_tests.by_hand import Spy, cast_by_hand
from integration_tests.ranks.worker import deepspeed_on_cpu, variants
from integration_tests.support import Task, loader, trainer_with
from precision_hooks import PrecisionError, PrecisionGuard, fsdp_policy, validate_param_dtypes
from tests.support import BF16, FP32, Net, Waves, adamw, finding, own_faults, points, rules, squared_error

NAMES = {f"net.{name}" for name, _ in Net().named_parameters()}
WRAPPERS = {"ddp": "DistributedDataParallel", "fsdp2": "FSDP", "deepspeed": "DeepSpeedEngine"}
WRAPPERS |= dict.fromkeys(("fsdp1", "fsdp1-flat"), "FullyShardedDataParallel")


class CpuFsdp(strategies.FSDPStrategy):
    def _setup_model(self, model):
        return FullyShardedDataParallel(
            model, mixed_precision=self.mixed_precision_config, device_id=torch.device("cpu"), **self.kwargs
        )


class CpuDeepSpeed(strategies.DeepSpeedStrategy):
    root_device = torch.device("cpu", 0)
    setup_environment = strategies.DDPStrategy.setup_environment

    def setup_distributed(self):
        self.set_world_ranks()
        self._init_deepspeed_distributed()


class Sharded(Task):
    policy = None

    def configure_model(self):
        settings = {"mesh": self.device_mesh["data_parallel"], "mp_policy": self.policy or MixedPrecisionPolicy()}
        if torch.__version__ >= "2.7":  # before that, a nested unit's backward pass fails on a CPU
            fully_shard(self.net.head, **settings)
        fully_shard(self.net, **settings)


def train(kind, guard, net=None, *callbacks, policy=None, config=None, batches=None, lr=1e-2, **settings):
    torch.manual_seed(0)
    task = (Sharded if kind == "fsdp2" else Task)(net() if net else Net(dropout=0.1), optimizer=adamw(lr))
    if kind == "fsdp2":
        task.policy, strategy = policy, strategies.ModelParallelStrategy(2, 1)
    elif kind == "deepspeed":
        deepspeed_on_cpu()
        base = {"zero_optimization": {"stage": 2}, "train_micro_batch_size_per_gpu": 32}
        strategy = CpuDeepSpeed(config=base | (config or {}), process_group_backend="gloo")
    elif kind.startswith("fsdp1"):
        nested = ModuleWrapPolicy({nn.Linear})
        strategy = CpuFsdp(auto_wrap_policy=nested, use_orig_params=kind == "fsdp1", mixed_precision=policy)
    else:
        strategy = settings.pop("strategy", "ddp")
    wrappers = []
    note = LambdaCallback(on_train_start=lambda trainer, _: wrappers.extend((trainer.strategy.model, task.net)))
    trainer = trainer_with(
        guard, *callbacks, note, strategy=strategy, devices=2, use_distributed_sampler=False, **settings
    )
    trainer.fit(task, loader(batches or points(5, seed=dist.get_rank())))
    assert trainer.world_size == 2
    assert type(wrappers[kind == "fsdp2"]).__name__.startswith(WRAPPERS[kind])
    assert guard is None or not own_faults(guard.report), guard.report.not_checked
    return task


def mixed(kind):
    """FSDP's plugin has no autocast on a CPU, so there the policy does the cast."""
    policy = {"policy": fsdp_policy("bf16", version=1)} if kind.startswith("fsdp1") else {}
    return {"precision": "bf16-mixed", **policy}


@variants(*WRAPPERS)
def scenario_a_sound_run_is_quiet_and_bit_equal(kind):
    guard = PrecisionGuard()
    assert train(kind, guard, **mixed(kind)).losses == train(kind, None, **mixed(kind)).losses
    assert rules(guard.report) == []
    assert (guard.report.precision, guard.report.world_size) == ("bf16-mixed", 2)
    assert not any("rank" in entry for entry in guard.report.not_checked)


@variants("ddp", "fsdp1", "fsdp1-flat", "fsdp2")
def scenario_bf16_weights_are_named_as_the_user_spells_them(kind):
    with pytest.raises(PrecisionError) as caught:
        train(kind, PrecisionGuard(), lambda: Net().to(BF16), **mixed(kind))
    found = finding(caught.value.report, "param-dtype")
    assert (set(found.names), found.ranks) == (NAMES, (0, 1))


@variants("fsdp1", "fsdp1-flat", "fsdp2")
def scenario_validate_sees_the_storage_in_mid_step(kind):
    def look(trainer, task, loss):
        validate_param_dtypes(trainer.strategy.model, FP32)
        with pytest.raises(ValueError) as caught:
            validate_param_dtypes(trainer.strategy.model, BF16, exclude="norm")
        seen.append(set(caught.value.report.findings[0].names))

    seen = []
    policy = fsdp_policy("bf16", version=2 if kind == "fsdp2" else 1)
    train(kind, None, None, LambdaCallback(on_before_backward=look), policy=policy)
    assert seen[0] == {name for name in NAMES if "norm" not in name}


def scenario_tensor_parallel_weights_keep_their_names():
    from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

    class Split(Task):
        def configure_model(self):
            plan = {"0": ColwiseParallel(), "2": RowwiseParallel()}
            parallelize_module(self.net, self.device_mesh["tensor_parallel"], plan)

    for dtype, expected in ((FP32, []), (BF16, ["param-dtype"])):
        guard = PrecisionGuard(fail_on="never")
        task = Split(nn.Sequential(nn.Linear(8, 16), nn.GELU(), nn.Linear(16, 1)).to(dtype))
        strategy = strategies.ModelParallelStrategy(1, 2)
        trainer_with(guard, strategy=strategy, devices=2, precision="bf16-mixed").fit(task, loader(points(8)))
        assert (rules(guard.report), own_faults(guard.report)) == (expected, [])
    assert finding(guard.report, "param-dtype").names == ("net.0.weight", "net.0.bias", "net.2.weight", "net.2.bias")


def scenario_an_fsdp2_policy_names_a_default_run():
    guard = PrecisionGuard()
    train("fsdp2", guard, policy=fsdp_policy("bf16"))
    assert (guard.report.precision, rules(guard.report)) == ("bf16-mixed", [])
    assert guard.report.policy == {"engine": "FSDP2", "stored": "float32", "computed": "bfloat16", "reduced": "float32"}


def scenario_whoever_overrules_the_flag_is_named():
    own_plugin = strategies.DDPStrategy(precision_plugin=HalfPrecision("bf16-true"))
    for winner, kind, settings in (
        ("FSDP1 policy", "fsdp1", {"policy": fsdp_policy("fp16", version=1)}),
        ("DeepSpeed's JSON", "deepspeed", {"config": {"bf16": {"enabled": False}}}),
        ("HalfPrecision", "ddp", {"strategy": own_plugin}),
    ):
        with pytest.raises(PrecisionError) as caught:
            train(kind, PrecisionGuard(), precision="bf16-mixed", **settings)
        assert winner in finding(caught.value.report, "precision-ignored").message


@variants("fsdp1", "deepspeed")
def scenario_the_option_picks_the_strategys_plugin(kind):
    guard = PrecisionGuard(precision="bf16-true", fail_on="never")
    applied = train(kind, guard)
    assert type(applied.trainer.precision_plugin).__name__ == (
        "FSDPPrecision" if kind == "fsdp1" else "DeepSpeedPrecision"
    )
    assert applied.losses == train(kind, None, precision="bf16-true").losses
    assert "precision-ignored" not in rules(guard.report)


@variants("fsdp1", "fsdp2")
def scenario_a_16_bit_sum_is_found_and_the_option_ends_it(kind):
    policy = fsdp_policy("bf16", version=int(kind[-1]), reduce_dtype=BF16)
    for options, expected in (({}, ["low-precision-sum"]), ({"fsdp_reduce_dtype": "fp32"}, [])):
        guard = PrecisionGuard(**options)
        with mock.patch("precision_hooks.rules.distributed._MANY_TERMS", 2):
            train(kind, guard, policy=policy)
        assert rules(guard.report) == expected
    assert guard.report.policy["reduced"] == "float32"


def scenario_ddps_compression_counts_as_16_bit():
    guard = PrecisionGuard()
    hook = LambdaCallback(
        on_fit_start=lambda trainer, _: trainer.strategy.model.register_comm_hook(None, fp16_compress_hook)
    )
    train("ddp", None, None, hook, guard)
    assert guard.report.policy["reduced"] == "float16"


@variants("fsdp1", "fsdp1-flat", "fsdp2", "deepspeed")
def scenario_buffers_stay_exact_under_an_engine(kind):
    settings = {"precision": "bf16-true"}
    if kind.startswith("fsdp1"):  # it gives batch norm float32 inputs, so the weights must be float32
        settings = {"policy": MixedPrecision(BF16, buffer_dtype=BF16, cast_forward_inputs=True)}
    guard = PrecisionGuard()
    train(kind, guard, Waves, **settings)
    assert any("net.frequencies" in found.names for found in guard.report.findings)
    guard = PrecisionGuard(keep_fp32=["frequencies", "running_"])
    task = train(kind, guard, Waves, **settings)
    assert torch.equal(task.net.frequencies, Waves().frequencies)
    assert task.net.stats.running_mean.dtype == FP32 and task.net.stats.running_mean.any()
    assert "buffer-rounded" not in rules(guard.report)


def scenario_fsdp1_buffers_follow_the_option():
    policy = fsdp_policy("bf16", version=1, buffer_dtype=BF16)

    def net():
        made = Net()
        made.register_buffer("table", torch.logspace(0, -3, 8))
        return made

    for options, dtype in (({}, BF16), ({"fsdp_buffer_dtype": "fp32"}, FP32), ({"keep_fp32": "table"}, FP32)):
        guard = PrecisionGuard(**options)
        assert train("fsdp1", guard, net, policy=policy).net.table.dtype == dtype
        assert rules(guard.report) == ["buffer-rounded"] * (dtype == BF16)


@variants("fsdp1", "fsdp2")
def scenario_kept_parameters_stay_exact_under_a_true_precision(kind):
    def net():
        made = Net().to(BF16 if kind == "fsdp1" and lightning.__version__ < "2.5" else FP32)  # that one does not cast
        nn.init.constant_(made.norm.float().weight, 1 + 2**-12)
        return made

    if kind == "fsdp2" and torch.__version__ < "2.13":
        with pytest.raises(PrecisionError, match=r"keep_fp32 cannot be honoured(.|\n)*fix: use torch 2\.13"):
            train(kind, PrecisionGuard(keep_fp32="norm"), net, precision="bf16-true")
        return
    weight = train(kind, PrecisionGuard(keep_fp32="norm"), net, precision="bf16-true", lr=0.0).net.norm.weight
    assert weight.dtype == FP32 and set(getattr(weight, "_local_tensor", weight).tolist()) <= {1 + 2**-12}


@variants("bf16-mixed", "bf16-true")
def scenario_fp32_modules_under_ddp_equal_casts_by_hand(precision):
    batches = points(3, seed=dist.get_rank())
    guard = PrecisionGuard(fp32_modules="up")
    guarded = train("ddp", guard, Net, batches=batches, precision=precision)
    by_hand = train("ddp", None, lambda: cast_by_hand(Net(), "up"), batches=batches, precision=precision)
    assert guarded.losses == by_hand.losses and "precision-ignored" not in rules(guard.report)
    assert all(map(torch.equal, guarded.parameters(), by_hand.parameters()))


def scenario_deepspeed_refuses_to_keep_parameters_with_a_way_out():
    with pytest.raises(PrecisionError, match=r"fp32_modules cannot be honoured for 2 parameters(.|\n)*torch_autocast"):
        train("deepspeed", PrecisionGuard(fp32_modules="norm"), precision="bf16-true")


@variants("fsdp1", "fsdp2", "deepspeed")
def scenario_fp32_modules_without_parameters_work_under_any_engine(kind):
    guard, net = PrecisionGuard(fp32_modules="dropout"), Net()
    net.dropout = Spy()
    train(kind, guard, lambda: net.to(BF16), precision="bf16-true")  # Lightning 2.4 does not cast under FSDP1
    assert net.dropout.seen == {(FP32, False)} and "precision-ignored" not in rules(guard.report)


def scenario_ddp_keeps_exact_values():
    def look(trainer, task):
        seen.append(task.net.norm.weight.detach().clone())

    def net():
        made = Net()
        made.norm.weight.data += 1e-4
        return made

    seen = []
    task = train(
        "ddp", PrecisionGuard(keep_fp32="norm"), net, LambdaCallback(on_train_start=look), precision="bf16-true"
    )
    assert torch.equal(seen[0], net().norm.weight)
    assert task.net.norm.weight.dtype == FP32 and task.net.up.weight.dtype == BF16


@variants("fsdp1", "fsdp1-flat", "fsdp2", "deepspeed")
def scenario_lost_updates_are_found_or_listed(kind):
    guard = PrecisionGuard()
    train(kind, guard, lambda: Net().to(BF16), precision="bf16-true", lr=1e-4)
    if kind == "deepspeed":  # it has float32 masters
        assert rules(guard.report) == []
    elif kind == "fsdp1-flat":
        assert any(entry.startswith("lost-updates") for entry in guard.report.not_checked)
    else:
        assert "net.norm.weight" in finding(guard.report, "lost-updates").names


def scenario_different_dtypes_stop_before_the_wrapper_can_hang():
    def net():
        made = Net()
        made.head.to(BF16 if dist.get_rank() else FP32)
        return made

    with pytest.raises(PrecisionError, match="float32 on rank 0; bfloat16 on rank 1") as caught:
        train("ddp", PrecisionGuard(exclude="head"), net)
    assert finding(caught.value.report, "rank-mismatch").names == ("net.head.weight", "net.head.bias")


def scenario_a_matmul_level_on_one_rank_is_a_mismatch():
    torch.set_float32_matmul_precision("highest" if dist.get_rank() else "high")
    with pytest.raises(PrecisionError, match="matmul level: high on rank 0; highest on rank 1"):
        train("ddp", PrecisionGuard())
    train("ddp", PrecisionGuard(matmul_precision="high"))


def scenario_one_ranks_finding_stops_both_with_one_message():
    x, y = points(1)[0]
    with pytest.raises(PrecisionError) as caught:
        train("ddp", PrecisionGuard(watch_steps=1), batches=[(x, y * (torch.nan if dist.get_rank() else 1))] * 5)
    assert finding(caught.value.report, "non-finite").ranks == (1,)
    texts = [None, None]
    dist.all_gather_object(texts, str(caught.value))
    assert texts[0] == texts[1]


def scenario_a_late_finding_stays_with_its_rank():
    def change(trainer, task, outputs, batch, index):
        if index == 6 and dist.get_rank() == 1:
            torch.set_float32_matmul_precision("high")

    guard = PrecisionGuard(report_path="late.json", fail_on="warning")
    train("ddp", guard, None, LambdaCallback(on_train_batch_end=change), batches=points(10))
    dist.barrier()
    assert rules(guard.report) == ["precision-drift"] * dist.get_rank()
    with open("late.json") as shared, open("late.rank1.json") as own:
        assert "precision-drift" not in shared.read() and "precision-drift" in own.read()


@variants("absent", "disabled")
def scenario_a_rank_without_a_guard_costs_a_bounded_wait(how):
    os.environ["PRECISION_HOOKS_TIMEOUT"] = "0.5" if how == "absent" else "600"
    os.environ["PRECISION_HOOKS_DISABLE"] = str(dist.get_rank())
    guard = None if how == "absent" and dist.get_rank() else PrecisionGuard()
    assert len(train("ddp", guard).losses) == 5
    if dist.get_rank() == 0:
        reason = "only 1 of 2 ranks came" if how == "absent" else "rank 1 has PRECISION_HOOKS_DISABLE set"
        assert reason in " ".join(guard.report.not_checked)
    os.environ |= {"PRECISION_HOOKS_DISABLE": "0", "PRECISION_HOOKS_TIMEOUT": "30"}
    with pytest.raises(PrecisionError, match="param-dtype"):  # the next run is not spoiled
        train("ddp", PrecisionGuard(), lambda: Net().to(BF16), precision="bf16-mixed")


@variants("setup", "on_fit_start")
def scenario_a_slow_rank_still_stops_with_the_others(hook):
    os.environ["PRECISION_HOOKS_TIMEOUT"] = "2"
    late = LambdaCallback(**{hook: lambda *_, **__: time.sleep(5 * dist.get_rank())})
    with pytest.raises(PrecisionError) as caught:
        train("ddp", None, lambda: Net().to(BF16), late, PrecisionGuard(), precision="bf16-mixed")
    found = finding(caught.value.report, "param-dtype")
    assert (found.severity, found.ranks, caught.value.report.not_checked) == ("error", (0, 1), [])


def scenario_a_rank_that_is_slow_at_the_verdict_stops_a_step_later():
    os.environ["PRECISION_HOOKS_TIMEOUT"] = "2"
    steps, (x, y) = [], points(1)[0]
    late = LambdaCallback(
        on_train_batch_end=lambda *_: steps.append(time.sleep(3 * dist.get_rank() * (len(steps) == 2)))
    )
    with pytest.raises(PrecisionError, match=r"error\[non-finite\]"):
        train("ddp", None, None, late, PrecisionGuard(), batches=[(x, y * torch.nan)] * 9)
    assert len(steps) >= 4


def scenario_a_check_that_throws_on_one_rank_is_listed_on_both():
    from precision_hooks.facts import Model
    from precision_hooks.rules import RULES

    guard = PrecisionGuard()
    with pytest.MonkeyPatch.context() as patch:
        if dist.get_rank() == 1:
            patch.setitem(RULES["param-dtype"].checks, Model, lambda *_: 1 / 0)
        assert len(train("ddp", None, None, guard).losses) == 5
    assert ["ZeroDivisionError" in entry and "(rank 1)" in entry for entry in own_faults(guard.report)] == [True]


def scenario_rank_zero_evaluates_alone():
    guard = PrecisionGuard()
    task = train("ddp", guard)
    if dist.get_rank() == 0:
        with pytest.MonkeyPatch.context() as patch:
            patch.delenv("TORCHELASTIC_RUN_ID")
            trainer_with(alone := PrecisionGuard()).validate(task, loader(points(2)))
        assert alone.report.not_checked == []
    train("ddp", guard)
    assert guard.report.not_checked == []


def fabric_losses(guard, net):
    fabric = lightning.Fabric(
        accelerator="cpu", strategy="ddp", devices=2, precision="bf16-mixed", callbacks=[guard] if guard else []
    )
    fabric.launch()
    torch.manual_seed(0)
    model = net()
    model, optimizer = fabric.setup(model, adamw()(model.parameters()))
    assert fabric.world_size == 2 and isinstance(model._forward_module, nn.parallel.DistributedDataParallel)
    losses = []
    for batch in points(5, seed=fabric.global_rank):
        optimizer.zero_grad()
        fabric.backward(loss := squared_error(model, batch))
        optimizer.step()
        losses.append(loss.item())
    if guard:
        guard.close()
    return losses


def scenario_fabric_ddp():
    guard = PrecisionGuard()
    assert fabric_losses(guard, lambda: Net(dropout=0.1)) == fabric_losses(None, lambda: Net(dropout=0.1))
    assert (rules(guard.report), own_faults(guard.report)) == ([], [])
    with pytest.raises(PrecisionError) as caught:
        fabric_losses(PrecisionGuard(), lambda: Net().to(BF16))
    assert {f"net.{name}" for name in finding(caught.value.report, "param-dtype").names} == NAMES
