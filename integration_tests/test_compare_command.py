"""`precision-hooks compare` around unchanged scripts."""

import json
import re
import shlex
import textwrap
from pathlib import Path

import pytest
import torch

from integration_tests.test_output_figures import nats
from precision_hooks import Report
from precision_hooks.cli import main
from precision_hooks.compat.calls import SUITS_COMPILE
from tests.support import ROOT, free_port, llama, python

COMPARE = ("-m", "precision_hooks", "compare")


def script(text):
    Path("train.py").write_text("import sys, torch\nfrom tests.support import *\n" + textwrap.dedent(text))
    return "train.py"


@pytest.mark.skipif(not SUITS_COMPILE, reason="graphs are replayed from torch 2.13 on")
def test_a_plain_loop_ends_before_its_first_update_and_compiled_code_stays_compiled():
    train = script("""
        def backend(graph, inputs):
            compiled = torch._dynamo.lookup_backend("aot_eager")(graph, inputs)
            return lambda *args: print("ran compiled") or compiled(*args)
        net = torch.compile(Net(), backend=backend)
        optimizer = torch.optim.SGD(net.parameters(), lr=0.1)
        with torch.no_grad(), torch.autocast("cpu"):
            torch.nn.Conv1d(1, 1, 1)(torch.ones(1, 4))
        print("arguments", sys.argv[1:])
        for batch in points(3):
            with torch.autocast("cpu"):
                loss = squared_error(net, batch)
            loss.backward()
            print("went on")
            optimizer.step()
    """)
    done = python(*COMPARE, "--html", "out/page.html", "--report-path", "report.json", train, "--html", "theirs")
    assert done.returncode == 0 and "went on" not in done.stdout and "Warning" not in done.stderr, done.stderr
    assert "arguments ['--html', 'theirs']" in done.stdout and "ran compiled" in done.stdout
    assert re.search(r"gradients +\S+% from float32's, cosine", done.stdout) and re.search(
        r"\n  up ~ +bfloat16", done.stdout
    )
    assert done.stdout.splitlines()[-1].startswith("No op blew up") and "Conv1d" not in done.stdout
    assert "<svg" in Path("out/page.html").read_text() and json.loads(Path("report.json").read_text())["comparison"]


def test_the_example_fails_and_passes_with_the_printed_flag():
    example = ROOT / "docs/examples/faulty.py"
    faulty = python(*COMPARE, example)
    assert faulty.returncode == 1 and "warning[amplified-rounding]" in faulty.stdout, faulty.stderr
    fixed = python(*COMPARE, *shlex.split(re.search(r"fix: add (.*?);", faulty.stdout)[1]), example)
    assert fixed.returncode == 0 and "warning[" not in fixed.stdout, fixed.stdout + fixed.stderr


def test_ranks_that_lightning_starts_end_too():
    train = script("""
        from integration_tests.support import Task, loader, trainer_with
        class Loud(Task):
            def on_before_optimizer_step(self, optimizer):
                print("went on", flush=True)
        trainer_with(devices=2, strategy="ddp", precision="bf16-mixed").fit(Loud(Net()), loader(points(4)))
    """)
    done = python(*COMPARE, train, env={"MASTER_PORT": free_port()})
    assert done.returncode == 0 and "went on" not in done.stdout, done.stderr
    assert done.stdout.count("against float32") == 1 and "net.up" in done.stdout


def test_a_script_without_a_backward_pass_is_judged_by_its_outputs():
    done = python(*COMPARE, script("stack_of(1, Moments).bfloat16()(points(1, BF16)[0][0])"))
    assert done.returncode == 1 and "sub in layers.0.norm" in done.stdout and "no backward pass" in done.stderr


def test_loading_and_the_guards_own_checks_leave_no_mark_on_the_table():
    done = python(
        *COMPARE,
        script("""
            torch.empty(4, dtype=BF16, device="meta").add_(1)
            net = Net().bfloat16()
            net.register_buffer("table", torch.rand(8))
            with torch.no_grad():
                print(net(points(1, BF16)[0][0]).mean().item())
        """),
    )
    assert "\nbfloat16 against float32" in done.stdout and "by their share" in done.stdout, done.stdout + done.stderr


def test_a_script_that_fails_keeps_its_status():
    done = python(*COMPARE, script("sys.exit(7)"))
    assert (done.returncode, done.stdout) == (7, "")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [([], "compare needs a script"), (["--html", ".", "train.py"], "it is a folder"), (["--htm", "x", "y"], "flag")],
)
def test_bad_usage(arguments, message, capsys):
    assert main(["compare", *arguments]) == 2 and message in capsys.readouterr().err


def test_under_the_trainer_of_transformers_the_output_and_its_shares_are_measured():
    train = script("""
        from integration_tests.support import hf_trainer
        torch.manual_seed(0)
        trainer = hf_trainer(net := llama(initializer_range=0.3), bf16=True)
        ids = trainer.train_dataset[0]["input_ids"]
        trainer.train_dataset = [{"input_ids": ids, "labels": ids}] * 8
        torch.save((net.state_dict(), torch.as_tensor(ids)[None]), "run.pt")
        trainer.train()
    """)
    done = python(*COMPARE, "--report-path", "report.json", "--tolerance", "1e-4", train)
    assert done.returncode == 1 and "failed: the output's error is" in done.stderr, done.stdout + done.stderr
    weights, ids = torch.load("run.pt")
    (net := llama()).load_state_dict(weights)
    with torch.autocast("cpu"):
        real = net(ids).logits
    table = Report.from_dict(json.loads(Path("report.json").read_text())).comparison
    assert table.output_error == pytest.approx(nats(real, net(ids).logits), rel=0.02) and abs(table.unexplained) < 0.1


def test_a_script_in_which_nothing_can_be_measured_fails():
    done = python(*COMPARE, script("print(1)"))
    assert done.returncode == 1 and "failed: nothing could be measured" in done.stderr
