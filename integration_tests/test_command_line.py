"""`precision-hooks run` around unchanged scripts, through the real launchers."""

import json
import shutil
from pathlib import Path

import pytest

from integration_tests.support import RUN, launch, our_lines, write
from tests.support import ROOT, free_port, python

EXAMPLES = ROOT / "docs" / "examples"


def test_the_example_script_with_the_example_config():
    shutil.copytree(EXAMPLES, ".", dirs_exist_ok=True)
    stopped = launch("--config", "precision.yaml", "train.py", "--dtype", "bfloat16")
    assert stopped.returncode == 1 and "final loss" not in stopped.stdout
    assert "error[param-dtype]: 4 trainable parameters" in stopped.stderr and "precision_hooks/" not in stopped.stderr
    assert "param-dtype" in Path("precision-report.json").read_text()


def test_two_ranks_stop_with_one_message():
    stopped = launch(EXAMPLES / "train.py", "--dtype", "bfloat16", ranks=2)
    assert stopped.returncode != 0 and stopped.stderr.count("error[param-dtype]") == 1
    assert len(our_lines(stopped)) == 1 and "2 ranks" in our_lines(stopped)[0] and "ranks: 0, 1" in stopped.stderr


def test_flags_beat_the_file_and_the_file_beats_the_script():
    write(
        "config.yaml", "precision: fp16\nfail_on: never\nseverity: {unused-pattern: off}\nreport_path: out/report.json"
    )
    write(
        "train.py",
        """
        import os, torch, accelerate, precision_hooks
        os.chdir("/")
        accelerator = accelerate.Accelerator()
        precision_hooks.guard_accelerator(accelerator, fail_on="error", exclude="typo")
        model = torch.nn.Linear(2, 2).bfloat16()
        accelerator.prepare(model, torch.optim.SGD(model.parameters()))
        print(accelerator.mixed_precision)
        """,
    )
    result = launch(
        "--config", "config.yaml", "--precision=BF16", "--severity", "emulated-precision=off", "train.py", mode="no"
    )
    assert (result.returncode, result.stdout) == (0, "bf16\n"), result.stderr
    report = json.loads(Path("out/report.json").read_text())
    assert ([found["rule"] for found in report["findings"]], report["changes"]) == (
        ["param-dtype"],
        ["applied bf16-mixed"],
    )


@pytest.mark.parametrize("target", [["project/train.py"], ["-m", "project.train"]])
def test_the_script_sees_what_it_would_see_alone(target):
    write("project/sibling.py", "")
    write(
        "project/train.py",
        """
        import atexit, importlib.util, pickle, sys
        class Own: pass
        atexit.register(lambda: print(type(pickle.loads(pickle.dumps(Own())))))
        print(sys.argv, __name__, __file__, __package__, sys.path[0], bool(importlib.util.find_spec("sibling")))
        print("accelerate" in sys.modules, "lightning" in sys.modules)
        sys.exit(7)
        """,
    )
    arguments = [*target, "--precision", "mine", "-m", "--help", "two words"]
    guarded, alone = python(*RUN, *arguments), python(*arguments)
    assert (guarded.returncode, guarded.stdout) == (7, alone.stdout) and "__main__.Own" in alone.stdout


@pytest.mark.parametrize("flags", [["--keep-fp32", "class:LayerNorm"], ["--config", "config.yaml"]])
def test_a_class_pattern_as_a_flag_and_in_yaml(flags):
    write("config.yaml", "keep_fp32:\n  - class: LayerNorm\n")
    write(
        "train.py",
        """
        import lightning, tests.support
        net = lightning.Fabric(accelerator="cpu", precision="bf16-true").setup(tests.support.Net())
        print(net.norm.weight.dtype, net.up.weight.dtype)
        """,
    )
    assert python(*RUN, *flags, "train.py").stdout == "torch.float32 torch.bfloat16\n"


def test_a_script_without_a_model_is_said_to_be():
    write("empty.py", "")
    result = python(*RUN, "--report-path", "report.json", "empty.py")
    assert result.returncode == 0 and "no model was guarded" in result.stderr
    assert "no model was guarded" in json.loads(Path("report.json").read_text())["not_checked"][0]


def test_a_short_run_inside_a_function_is_judged_at_the_end():
    write(
        "train.py",
        """
        import torch, accelerate
        def main():
            accelerator, model = accelerate.Accelerator(), torch.nn.Linear(2, 2)
            model, optimizer = accelerator.prepare(model, torch.optim.SGD(model.parameters()))
            accelerator.backward(model(torch.ones(2)).sum() / 0)
            optimizer.step()
        main()
        """,
    )
    result = python(*RUN, "train.py")
    assert result.returncode == 1 and result.stderr.count("error[non-finite]") == 1


LIGHTNING_SCRIPT = """
    import sys, torch
    from integration_tests.support import Task, loader, trainer_with
    from tests.support import Net, points

    if __name__ == "__main__":
        torch.set_float32_matmul_precision("high")
        trainer = trainer_with(strategy=sys.argv[1], devices=2, precision="bf16-mixed", use_distributed_sampler=False)
        trainer.fit(Task(Net().bfloat16()), loader(points(4)))
"""


@pytest.mark.parametrize("strategy", ["ddp", "ddp_spawn"])
def test_an_unchanged_lightning_script_on_two_ranks(strategy):
    write("train.py", LIGHTNING_SCRIPT)
    result = python(*RUN, "--report-path", "report.json", "train.py", strategy, env={"MASTER_PORT": free_port()})
    assert result.returncode == 1 and result.stderr.count("error[param-dtype]") == 1, result.stderr
    report = json.loads(Path("report.json").read_text())
    found = {finding["rule"]: finding["ranks"] for finding in report["findings"]}
    assert report["world_size"] == 2 and found["param-dtype"] == [0, 1]
    assert ("precision-drift" in found) == (strategy == "ddp_spawn")  # its ranks lose the matmul level


def test_a_sound_spawned_run_is_quiet_and_bit_equal():
    write(
        "train.py",
        """
        import torch
        from integration_tests.support import Task, loader, trainer_with
        from precision_hooks import PrecisionGuard
        from tests.support import Net, points

        class Checked(Task):
            def on_train_start(self):
                assert self.trainer.world_size == 2
                assert isinstance(self.trainer.strategy.model, torch.nn.parallel.DistributedDataParallel)

        if __name__ == "__main__":
            for guard in (PrecisionGuard(), None):
                torch.manual_seed(0)
                task = Checked(Net())
                trainer_with(guard, strategy="ddp_spawn", devices=2).fit(task, loader(points(10)))
                print(task.net.head.weight.tolist())
        """,
    )
    result = python("train.py", env={"MASTER_PORT": free_port()})
    guarded, unguarded = [line for line in result.stdout.splitlines() if line.startswith("[[")]
    assert guarded == unguarded and "PrecisionWarning" not in result.stderr
    assert our_lines(result) == [
        "precision_hooks: 32-true on cpu (native), float32 matmul: highest, 2 ranks",
        "precision_hooks: 5 steps, no findings",
    ]


def test_the_entry_points_reach_every_package_and_do_nothing_otherwise():
    write(
        "train.py",
        """
        import lightning, lightning_fabric, pytorch_lightning, sys, torch
        owners = [lightning.Trainer(logger=False).callbacks, pytorch_lightning.Trainer(logger=False).callbacks]
        owners += [lightning.Fabric()._callbacks, lightning_fabric.Fabric()._callbacks]
        print([sum("Guard" in type(callback).__name__ for callback in callbacks) for callbacks in owners])
        print("precision_hooks.guard.guard" in sys.modules)
        model = torch.nn.Linear(2, 2).bfloat16()
        lightning.Fabric(precision="bf16-mixed").setup(model, torch.optim.SGD(model.parameters()))
        """,
    )
    alone, guarded = python("train.py"), python(*RUN, "train.py")
    assert (alone.returncode, alone.stdout) == (0, "[0, 0, 0, 0]\nFalse\n")
    assert (guarded.returncode, guarded.stdout) == (
        1,
        "[1, 1, 1, 1]\nTrue\n",
    ) and "error[param-dtype]" in guarded.stderr


@pytest.mark.parametrize("victim", [0, 1])
def test_a_rank_that_dies_before_a_sync_point_hangs_nobody(victim):
    """Without a launcher, nobody kills the survivor, and rank 0 takes the store with it."""
    write(
        "train.py",
        f"""
        import os, sys, torch, accelerate, precision_hooks
        rank = int(os.fork() == 0)
        os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE="2", LOCAL_WORLD_SIZE="2")
        accelerator, model = accelerate.Accelerator(cpu=True), torch.nn.Linear(2, 2)
        with precision_hooks.guard_accelerator(accelerator) as guard:
            _, optimizer = accelerator.prepare(model, torch.optim.SGD(model.parameters()))
            accelerator.wait_for_everyone()
            if rank == {victim}:
                os._exit(0)
            for _ in range(5):
                accelerator.backward(model(torch.ones(2)).sum())
                optimizer.step()
        print(accelerator.num_processes, guard.report.not_checked, flush=True)
        os._exit(0)
        """,
    )
    result = python("train.py", env={"MASTER_PORT": free_port(), "PRECISION_HOOKS_TIMEOUT": "3"}, timeout=120)
    last = result.stdout.splitlines()[-1]  # some builds of gloo print too
    assert last.startswith("2 [") and "each rank only warns" in last, result.stderr
