"""`precision-hooks run` and `compare` on scripts that use no framework."""

import json
import re
import textwrap
from pathlib import Path

import pytest
import torch

from integration_tests.support import RUN, our_lines, write
from tests.support import free_port, python

QUIET = (*RUN, "--severity", "emulated-precision=off")
START = """
import sys, torch
from tests.support import BF16, Net, points, squared_error
torch.manual_seed(0)

def train(net, optimizer, loss=squared_error, autocast=True, dtype=torch.float32):
    for batch in points(5, dtype):
        with torch.autocast("cpu", BF16, enabled=autocast):
            value = loss(net, batch)
        optimizer.zero_grad()
        value.backward()
        optimizer.step()
    print(value.item())
"""


def script(body):
    write("train.py", START + textwrap.dedent(body))


SOUND = {
    "a teacher, and a cast after the optimizer": (
        ["Net"],
        """
        teacher, net = Net().bfloat16(), Net().double()
        optimizer = torch.optim.AdamW(net.parameters())
        net.float()
        train(net, optimizer, lambda net, batch: squared_error(net, (batch[0], teacher(batch[0]).detach())))
        """,
    ),
    "two models, and no call of forward": (
        ["Linear", "Net"],
        """
        first, net = torch.nn.Linear(8, 8), Net()
        optimizer = torch.optim.AdamW([*first.parameters(), *net.parameters()])
        train(net, optimizer, lambda net, batch: squared_error(net.forward, (first(batch[0]), batch[1])))
        """,
    ),
    "objects that the collector has frozen": (
        ["Linear", "Net"],
        """
        import gc
        parts = {"first": torch.nn.Linear(8, 8), "rest": [Net()]}
        gc.freeze()
        optimizer = torch.optim.AdamW([*parts["first"].parameters(), *parts["rest"][0].parameters()])
        train(parts, optimizer, lambda it, batch: squared_error(it["rest"][0], (it["first"](batch[0]), batch[1])))
        """,
    ),
    "a compiled model": (
        ["Net"],
        """
        net = torch.compile(Net(), backend="aot_eager", fullgraph=True)
        train(net, torch.optim.AdamW(net.parameters()))
        print(torch._dynamo.utils.counters["stats"]["unique_graphs"])
        """,
    ),
    "a compiled function": (
        ["Net"],
        """
        net = Net()
        loss = torch.compile(squared_error, backend="aot_eager", fullgraph=True)
        train(net, torch.optim.AdamW(net.parameters()), loss)
        print(torch._dynamo.utils.counters["stats"]["unique_graphs"])
        """,
    ),
}


@pytest.mark.parametrize("case", SOUND)
def test_a_sound_script_is_quiet_and_prints_the_same(case):
    models, body = SOUND[case]
    script(body + "assert not {'lightning', 'accelerate', 'transformers'} & set(sys.modules)")
    guarded = python(*QUIET, "--precision", "bf16", "--fail-on", "warning", "--report-path", "report.json", "train.py")
    assert (guarded.returncode, guarded.stdout) == (0, python("train.py").stdout), guarded.stderr
    assert json.loads(Path("report.json").read_text())["models"] == models
    assert "5 steps, no findings" in our_lines(guarded)[-1] and "Warning" not in guarded.stderr


@pytest.mark.parametrize("compiled", [False, True] if torch.__version__ >= "2.13" else [False])
def test_inference_guards_the_models_that_are_called_and_no_other(compiled):
    """An idle engine's weights may be unmapped, so they must not be read."""
    script(
        f"""
        import gc
        idle, first, net = torch.nn.Bilinear(64, 64, 64), torch.nn.Linear(8, 8), Net()
        gc.freeze()
        infer = lambda x: net(first(x))
        infer = torch.compile(infer, backend="aot_eager") if {compiled} else infer
        with torch.no_grad():
            for batch in points(3):
                infer(batch[0])
        """
    )
    result = python(*QUIET, "--report-path", "report.json", "train.py")
    assert sorted(json.loads(Path("report.json").read_text())["models"]) == ["Linear", "Net"], result.stderr


def test_a_fault_stops_it_before_the_first_step():
    script("net = Net().bfloat16(); train(net, torch.optim.AdamW(net.parameters()))")
    result = python(*QUIET, "--precision", "bf16", "train.py")
    assert (result.returncode, result.stdout) == (1, "") and "error[param-dtype]" in result.stderr
    assert "Traceback" not in result.stderr and "ccelerator" not in result.stderr


def test_each_model_of_a_sweep_gets_a_run():
    script("for net in (Net(), Net()): train(net, torch.optim.SGD(net.parameters()))")
    assert python(*QUIET, "train.py").stderr.count("5 steps, no findings") == 2


@pytest.mark.parametrize(("fail_on", "status"), [("error", 0), ("warning", 1)])
def test_an_optimizer_of_bare_tensors_guards_nothing(fail_on, status):
    script(
        """
        net, image = Net(), torch.zeros(8, requires_grad=True)
        train(net, torch.optim.Adam([image]), lambda net, batch: net(image).sum())
        """
    )
    result = python(*QUIET, "--fail-on", fail_on, "train.py")
    assert result.returncode == status and "no model was guarded" in result.stderr


@pytest.mark.parametrize("follows", [True, False])
def test_a_loop_before_a_framework_is_left_alone(follows):
    """If no framework follows after all, the loop's errors fail the command at its end."""
    script(
        f"""
        from accelerate import Accelerator
        probe = Net().bfloat16()
        train(probe, torch.optim.AdamW(probe.parameters()))
        if {follows}:
            net = Net()
            accelerator = Accelerator(mixed_precision="bf16")
            train(*accelerator.prepare(net, torch.optim.AdamW(net.parameters())), autocast=False)
        """
    )
    result = python(*QUIET, "--precision", "bf16", "train.py")
    assert (result.returncode, len(result.stdout.split())) == ((0, 2) if follows else (1, 1)), result.stderr


def test_compare():
    script("net = Net(); train(net, torch.optim.AdamW(net.parameters()))")
    result = python("-m", "precision_hooks", "compare", "--fp32-modules", "head", "train.py")
    assert result.returncode == 0 and "cosine" in result.stdout and "32-true" not in result.stderr, result.stderr
    assert not re.search(r"^head +bfloat16", result.stdout, re.MULTILINE) and "up" in result.stdout


RANKS = """
    import torch.distributed as dist
    from torch.distributed.fsdp import fully_shard
    from integration_tests.ranks.worker import fsdp2_on_cpu
    from precision_hooks import fsdp_policy
    dist.init_process_group("gloo")
    fsdp2_on_cpu()
    net = Net().to(dtype := getattr(torch, sys.argv[2]))
    if sys.argv[1] == "ddp":
        net = torch.nn.parallel.DistributedDataParallel(net)
    else:
        fully_shard(net, mesh=dist.device_mesh.init_device_mesh("cpu", (2,)), mp_policy=fsdp_policy("bf16", version=2))
    train(net, torch.optim.AdamW(net.parameters()), autocast=dtype != BF16, dtype=dtype)
    dist.barrier()
    dist.destroy_process_group()
"""


def torchrun(*arguments, body=RANKS):
    script(body)
    ranks = ["--nproc-per-node", "2", "--master-addr", "127.0.0.1", "--master-port", free_port()]
    return python("-m", "torch.distributed.run", *ranks, *arguments)


@pytest.mark.parametrize("wrapper", ["ddp", "fully_shard"])
def test_under_torchrun(wrapper):
    sound = torchrun(*QUIET, "--precision", "bf16", "train.py", wrapper, "float32")
    assert sound.returncode == 0 and "PrecisionWarning" not in sound.stderr, sound.stderr
    assert "2 ranks" in our_lines(sound)[0] and "5 steps, no findings" in our_lines(sound)[-1]
    stopped = torchrun(*QUIET, "--precision", "bf16", "train.py", wrapper, "bfloat16")
    assert stopped.returncode == 1 and stopped.stderr.count("error[param-dtype]") == 1, stopped.stderr
    compared = torchrun("-m", "precision_hooks", "compare", "train.py", wrapper, "float32")
    assert compared.returncode == 0 and compared.stdout.count("loss") >= 1, compared.stderr


def test_compare_tells_a_failure_of_another_rank_and_waits_for_rank_0():
    body = """
        import time, torch.distributed as dist
        dist.init_process_group("gloo")
        net = Net()
        try:
            train(net, torch.optim.AdamW(net.parameters()), autocast=dist.get_rank() == 1)
        finally:
            time.sleep(5 if dist.get_rank() == 0 else 0)
            dist.destroy_process_group()
    """
    flags = ["--tolerance", "1e-5", "--html", "page.html"]
    result = torchrun("-m", "precision_hooks", "compare", *flags, "train.py", body=body)
    assert result.returncode == 1 and Path("page.html").exists(), result.stderr
    assert result.stderr.count("precision_hooks: failed") == 1, result.stderr
    assert "failed on rank 1: the output's error is" in result.stderr


def test_keep_fp32_comes_before_ddp():
    result = torchrun(*QUIET, "--keep-fp32", "norm", "train.py", "ddp", "bfloat16")
    assert result.returncode == 0 and "keeps 2 tensors in float32" in our_lines(result)[0], result.stderr
    assert "lost-updates" not in result.stderr and "5 steps" in our_lines(result)[-1]


def test_a_script_that_calls_deepspeed_itself():
    pytest.importorskip("deepspeed")
    write(
        "train.py",
        """
        import deepspeed, torch
        from integration_tests.ranks.worker import deepspeed_on_cpu
        from tests.support import BF16, Net, points, squared_error
        deepspeed_on_cpu()
        config = {"train_batch_size": 2, "gradient_accumulation_steps": 2, "bf16": {"enabled": True}}
        optimizer = torch.optim.AdamW((net := Net()).parameters())
        config["zero_optimization"] = {"stage": 2}
        engine = deepspeed.initialize(model=net, optimizer=optimizer, config=config)[0]
        for at, (x, y) in enumerate(points(14, BF16)):
            engine.backward(squared_error(engine, (x, y / (at != 10))))
            engine.step()
        """,
    )
    one_rank = {"RANK": "0", "LOCAL_RANK": "0", "WORLD_SIZE": "1", "MASTER_PORT": free_port()}
    done = python(*RUN, "train.py", env=one_rank)
    assert done.returncode == 0 and "DeepSpeed stores bfloat16" in done.stderr, done.stderr
    assert "inf or NaN appeared in step 6" in done.stderr and "precision_hooks: 7 steps" in done.stderr


@pytest.mark.parametrize("command", ["compare", "recommend"])
def test_a_command_that_ends_the_script_lets_gloo_free_its_tensors(command):
    """The script keeps the GIL from gloo's thread, as a busy machine may. Without a pause at exit, Python aborts."""
    script(
        """
        import time, torch.distributed as dist
        dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
        net = Net()
        try:
            train(net, torch.optim.AdamW(net.parameters()))
        finally:
            sys.setswitchinterval(60)
            dist.all_reduce_coalesced([torch.ones(1) for _ in range(2000)], async_op=True)
            until = time.monotonic() + 0.2
            while time.monotonic() < until:
                pass
        """
    )
    result = python("-m", "precision_hooks", command, "train.py")
    assert result.returncode == 0 and "bf" in result.stdout, result.stderr


def test_a_script_that_is_ended_early_can_destroy_its_group_and_free_its_model():
    """DDP holds the GIL as it joins gloo's thread, which needs the GIL for as long as it has tensors to free."""
    script(
        """
        import torch.distributed as dist
        dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)

        def keep_gloo_busy(*_):
            sys.setswitchinterval(60)
            dist.all_reduce_coalesced([torch.ones(1) for _ in range(20_000)], async_op=True)

        net = torch.nn.parallel.DistributedDataParallel(Net())
        net.module.head.weight.register_hook(keep_gloo_busy)
        try:
            train(net, torch.optim.AdamW(net.parameters()))
        except SystemExit:
            dist.destroy_process_group()
        del net
        """
    )
    result = python("-m", "precision_hooks", "recommend", "train.py")
    assert result.returncode == 0 and "bf" in result.stdout, result.stderr
