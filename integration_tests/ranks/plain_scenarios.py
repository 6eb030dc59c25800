"""Loops without a framework on two real ranks: every engine, with and without compile."""

import io
import os
from contextlib import redirect_stderr
from unittest.mock import patch

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.distributed.tensor import Replicate, Shard
from torch.distributed.tensor.debug import CommDebugMode
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, SequenceParallel, parallelize_module

from integration_tests.planted import FAULTS, Planted, line_of, words
from integration_tests.ranks.worker import deepspeed_on_cpu, variants
from precision_hooks import compare_to_float32, fsdp_policy, guard_model
from precision_hooks.guard.coverage import coverage
from precision_hooks.guard.ranks.store import SyncPoints
from precision_hooks.rules import RULES
from precision_hooks.trace.interpreter import SealedRun
from tests.support import BF16, FP16, Net, finding, language_loss, llama, points, rules, sentences, squared_error

COLUMNS = ("ddp", "fsdp1", "fsdp2", "tp", "tp+fsdp2", "zero2", "zero3")
COMPILED = ("ddp+compile", "fsdp2+compile", "tp+compile", "tp+fsdp2+compile")
HEADINGS = {"ddp": "DDP", "fsdp1": "FSDP1", "fsdp2": "FSDP2", "tp": "tensor parallel", "zero": "DeepSpeed"}


def policy(dtype, **more):
    return fsdp_policy("bf16-mixed" if dtype == BF16 else "16-mixed", **more)


def deepspeed_engine(net, stage, dtype, optimizer=None, **more):
    import deepspeed

    deepspeed_on_cpu()
    half = {"bf16": {"enabled": True}} if dtype == BF16 else {"fp16": {"enabled": True, "initial_scale_power": 4}}
    config = {"zero_optimization": {"stage": stage, "reduce_bucket_size": 10_000}, "train_micro_batch_size_per_gpu": 1}
    optimizer = optimizer or torch.optim.AdamW(net.parameters(), 1e-3)
    return deepspeed.initialize(model=net, optimizer=optimizer, config=config | half | more)[0]


def wrap(net, column, dtype):
    kinds = column.split("+")
    mesh = init_device_mesh("cpu", (1, 2) if "tp" in kinds else (2, 1), mesh_dim_names=("dp", "tp"))
    for block in net.blocks:
        if "tp" in kinds:
            parallelize_module(block.mlp, mesh["tp"], {"up": ColwiseParallel(), "down": RowwiseParallel()})
        if "compile" in kinds and "ddp" not in kinds:
            block.compile(backend="aot_eager")
    for part in (*net.blocks, net) if "fsdp2" in kinds else ():
        fully_shard(part, mesh=mesh["dp"], mp_policy=policy(dtype))
    if "fsdp1" in kinds:
        settings = {"device_id": torch.device("cpu"), "use_orig_params": True}
        return FullyShardedDataParallel(net, mixed_precision=policy(dtype, version=1), **settings)
    if "ddp" in kinds:
        net.head = nn.Sequential(nn.Linear(16, 300), nn.Linear(300, 1024))
        net = nn.parallel.DistributedDataParallel(net, bucket_cap_mb=1)  # it splits a compiled graph at that head
        return torch.compile(net, backend="aot_eager") if "compile" in kinds else net
    return deepspeed_engine(net, int(column[-1]), dtype) if column.startswith("zero") else net


def train(net, batches, loss, *, autocast=None, guarded=True, between=lambda step: None, **options):
    is_engine = hasattr(net, "global_steps")
    optimizer = None if is_engine else torch.optim.SGD(net.parameters(), 1e-3)
    guard, losses = guarded and guard_model(net, optimizer, fail_on="never", **options), []
    for step, batch in enumerate(batches):
        with torch.autocast("cpu", autocast, enabled=autocast is not None):
            losses.append((value := loss(net, batch)).item())
        if is_engine:
            net.backward(value)
            net.step()
        else:
            (64 * value).backward()
            optimizer.step()
            optimizer.zero_grad()
        between(step)
    if guard:
        guard.close()
    return losses, guard and guard.report


def planted(column, fault=None, **options):
    torch.compiler.reset()
    torch.manual_seed(0)
    dtype = FAULTS[fault].dtype if fault else BF16
    autocast = None if "fsdp" in column or "zero" in column else dtype
    net = wrap(Planted(fault), column, dtype)
    return train(net, words(3), lambda net, batch: net(batch), autocast=autocast, **options)


@variants(*COLUMNS, *COMPILED)
def scenario_every_planted_fault_is_named(column):
    for fault, (rule, module, _) in FAULTS.items():
        found = finding(planted(column, fault)[1], rule)
        if fault == "slope" and column.startswith("tp") and column in COMPILED:  # its graph holds a collective
            assert "compiled code" in found.evidence[0]
        else:
            assert module in found.names and line_of(fault) in found.evidence, found


@variants(*COLUMNS, *COMPILED)
def scenario_a_sound_run_is_quiet_and_unchanged(column):
    losses, report = planted(column)
    assert losses == planted(column, guarded=False)[0] and rules(report) == []
    unchecked = {name for entry in report.not_checked for name in entry.partition(":")[0].split(", ")}
    heading = next(heading for start, heading in HEADINGS.items() if column.startswith(start))
    words = {name: coverage(name, heading)[0] for name in RULES}
    assert (
        {name for name in RULES if words[name] == "no"} <= unchecked <= {name for name in RULES if words[name] != "yes"}
    )


def sharded_llama(change=lambda net: None):
    torch.compiler.reset()
    torch.manual_seed(0)
    change(net := llama())
    for layer in net.model.layers:
        layer.compile(backend="aot_eager")
        fully_shard(layer, mp_policy=policy(BF16))
    return fully_shard(net, mp_policy=policy(BF16))


def scenario_a_compiled_llama_under_fsdp2():
    def plant(net):
        net.model.layers[1].mlp.down_proj = nn.Sequential(nn.Linear(32, 32), nn.LayerNorm(32))
        nn.init.constant_(net.model.layers[1].mlp.down_proj[0].bias, 20.0)

    report = train(sharded_llama(), sentences(4), language_loss)[1]
    assert (rules(report), report.not_checked) == ([], [])
    found = finding(train(sharded_llama(plant), sentences(4), language_loss)[1], "amplified-rounding")
    assert found.names == ("model.layers.1.mlp.down_proj.1",) and "modeling_llama.py" in found.evidence[0]


def scenario_a_replay_that_fails_on_one_rank_hangs_nothing():
    with pytest.MonkeyPatch.context() as patch:
        if dist.get_rank():
            patch.setattr(SealedRun, "run_node", lambda *args: 1 / 0)
        losses, report = planted("fsdp2+compile")
    assert losses == planted("fsdp2+compile", guarded=False)[0] and "ZeroDivisionError" in str(report.not_checked)


@variants("colwise", "rowwise", "sequence")
def scenario_compare_measures_a_dtensor_and_adds_no_collective(style):
    def run(compared):
        torch.manual_seed(0)
        net, x = nn.Sequential(nn.LayerNorm(8), nn.Linear(8, 64), nn.GELU(), nn.Linear(64, 8)), torch.randn(1, 32, 8)
        exact = [net[:end](x).detach() for end in (3, 4)]
        plan = {"1": ColwiseParallel(), "3": RowwiseParallel()}
        if style == "sequence":
            x, plan = (
                x.chunk(2, 1)[dist.get_rank()],
                {"0": SequenceParallel(), "1": ColwiseParallel(input_layouts=Shard(1))},
            )
            plan["3"] = RowwiseParallel(output_layouts=Replicate())
        parallelize_module(net, init_device_mesh("cpu", (2,)), plan)
        net[2].register_forward_hook(lambda module, args, result: hidden.append(result.detach()))
        with CommDebugMode() as collectives, compared(net) as comparison:
            with torch.autocast("cpu", BF16):
                output = net(x).float()
            output.square().sum().backward()
        return exact, output, collectives.get_total_counts(), comparison

    hidden = []
    exact, output, collectives, comparison = run(compare_to_float32)
    _, alone, expected, _ = run(lambda net: torch.autocast("cpu", enabled=False))
    assert collectives == expected and torch.equal(output, alone)
    assert comparison.output_error == pytest.approx(comparison.modules[""].error, rel=0.01)
    if style == "rowwise":
        whole = ((output - exact[1]).norm() / exact[1].norm()).item()
        assert whole / 3 < comparison.modules[""].error <= whole * 1.1 and "this rank's part" in str(comparison)
    else:
        own = exact[0].chunk(2, -1)[dist.get_rank()]
        assert comparison.modules["2"].error == pytest.approx(((hidden[0] - own).norm() / own.norm()).item(), rel=0.01)


class Timed(Net):
    def forward(self, x, *, steps):
        return super().forward(x) + steps.mean() / 1000


@variants("fsdp1", "fsdp2")
def scenario_fsdps_own_cast_of_an_input_is_seen(column):
    (net := Timed()).blocks = []
    timesteps = torch.randint(1000, (256,), generator=torch.Generator().manual_seed(0)).float()
    report = train(
        wrap(net, column, BF16), points(3), lambda net, batch: net(batch[0], steps=timesteps).float().mean()
    )[1]
    assert finding(report, "input-rounded").names == ("kwargs['steps']",)


def scenario_a_cast_down_and_back_is_seen_under_fsdp2():
    net = fully_shard(Net(), mp_policy=policy(BF16))
    report = train(net, points(8), squared_error, between=lambda step: step == 5 and net.bfloat16().float())[1]
    assert "went from float32 to bfloat16 and back" in finding(report, "precision-drift").message


@variants("fsdp1", "fsdp1+no_sync", "fsdp2", "fsdp2+no_sync", "fsdp2+no_sync+float32")
def scenario_a_sum_counts_in_the_dtype_in_which_it_is_held(kind):
    net, reduce = nn.Linear(1, 2, bias=False), "float32" if kind.endswith("float32") or "fsdp1" in kind else "bfloat16"
    if "fsdp1" in kind:
        mixed = policy(BF16, version=1, reduce_dtype=reduce)
        net = FullyShardedDataParallel(net, mixed_precision=mixed, device_id=torch.device("cpu"))
    else:
        fully_shard(net, mp_policy=policy(BF16, reduce_dtype=reduce))
    with guard_model(net, optimizer := torch.optim.SGD(net.parameters(), 1e-3), fail_on="never") as guard:
        for batch in range(300):
            syncs = batch == 299 or "no_sync" not in kind
            if "fsdp2" in kind:
                net.set_requires_gradient_sync(syncs)
            with net.no_sync() if "fsdp1" in kind and not syncs else torch.enable_grad():
                net(torch.ones(1, 1)).sum().backward()
        gradient = next(net.parameters()).grad
        total = getattr(gradient, "_local_tensor", gradient).max().item()
        optimizer.step()
    assert rules(guard.report) == ["low-precision-sum"] * (total != 300), total


def scenario_deepspeeds_skipped_steps_count_and_a_fixed_scale_that_overflows_is_told():
    engine = deepspeed_engine(
        Net(), 2, FP16, fp16={"enabled": True, "loss_scale": 2**30}, gradient_accumulation_steps=2
    )
    report = train(engine, points(24, FP16), squared_error)[1]
    assert engine.skipped_steps == 12 and "8 skipped steps" in finding(report, "loss-scale-collapse").evidence[0]


def scenario_deepspeeds_optimizer_may_be_stale():
    optimizer = torch.optim.AdamW((net := Net()).parameters())
    net.head = nn.Linear(32, 1)
    report = train(deepspeed_engine(net, 0, BF16, optimizer, bf16={"enabled": False}), points(3), squared_error)[1]
    assert finding(report, "stale-optimizer").names == ("head.weight", "head.bias")


def scenario_a_rank_that_has_joined_is_waited_for_once():
    os.environ["PRECISION_HOOKS_TIMEOUT"], waits = "1", []
    net = nn.parallel.DistributedDataParallel(Net())
    optimizer, wait = torch.optim.SGD(net.parameters(), 1e-3), SyncPoints._wait

    def note_wait(points, ready, patience):
        has_come = wait(points, ready, patience)
        waits.extend([] if has_come else [patience])
        return has_come

    noting, said = patch.object(SyncPoints, "_wait", note_wait), io.StringIO()
    with noting, redirect_stderr(said), guard_model(net, optimizer) as guard, net.join():
        for step, batch in enumerate(points(2 if dist.get_rank() else 12), 1):
            squared_error(net, batch).backward()
            optimizer.step()
            assert ("does not wait" in said.getvalue()) == (step >= 3)
    assert sum(waits) == (0 if dist.get_rank() else 1) and rules(guard.report) == []


@variants("step", "eval")
def scenario_a_pipelines_shape_inference_is_no_pass(method):
    """It runs a stage on uninitialised memory, which torch fills with NaN under deterministic algorithms."""
    from torch.distributed.pipelining import PipelineStage, ScheduleGPipe

    if not hasattr(ScheduleGPipe, method) or torch.__version__.startswith("2.9."):  # on gloo, that one aborts unguarded
        return
    rank, (x, y) = dist.get_rank(), points(1)[0]
    part = nn.Linear(8, 1) if rank else nn.Sequential(nn.Linear(8, 8), nn.LayerNorm(8))
    optimizer, stage = torch.optim.SGD(part.parameters(), 1e-3), PipelineStage(part, rank, 2, torch.device("cpu"))
    schedule = ScheduleGPipe(stage, 2, loss_fn=nn.functional.mse_loss)
    torch.use_deterministic_algorithms(True)
    try:
        with guard_model(part, optimizer, stop_on_non_finite=True) as guard:
            for _ in range(4):
                with torch.set_grad_enabled(method == "step"):
                    getattr(schedule, method)(target=y) if rank else getattr(schedule, method)(x)
                if method == "step":
                    optimizer.step()
    finally:
        torch.use_deterministic_algorithms(False)
    assert rules(guard.report) == []


def scenario_a_stop_that_cannot_work_does_not_raise_in_evaluation():
    net = Net()
    with guard_model(net, stop_on_non_finite=True) as guard, torch.no_grad():
        net(torch.full((4, 8), torch.nan if dist.get_rank() else 0.0))
    assert rules(guard.report) == ["non-finite"] * dist.get_rank()
