"""The manual's scripts and code blocks, run as they are printed."""

import re
import runpy
import shlex
import shutil
from pathlib import Path

import pytest
import torch

from integration_tests.hub import download
from integration_tests.support import RUN, Task, loader
from tests.support import ROOT, Net, free_port, points, python, reset_accelerate

DOCS = ROOT / "docs"
PAGES = [ROOT / "README.md", *sorted(DOCS.glob("*.md"))]


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


def example(name, capsys):
    runpy.run_path(str(DOCS / "examples" / name), run_name="__main__")
    return capsys.readouterr().out


def test_the_demo_and_the_message_in_the_readme(capsys):
    out = example("demo.py", capsys)
    unguarded, fixed = map(int, re.findall(r"After 20 steps, (\d+)% of", out))
    assert unguarded < 20 and fixed > 95
    assert blocks(ROOT / "README.md", "text")[0].split("\n\n")[1] in out and "No op blew up the rounding" in out


@pytest.mark.parametrize(
    ("name", "script"),
    [
        ("my-loss-is-nan.md", "nan.py"),
        ("is-bf16-hurting.md", "faulty.py"),
        pytest.param("is-bf16-hurting.md", "distilgpt2.py", marks=pytest.mark.hub),
    ],
)
def test_a_worked_example_prints_what_its_page_shows(name, script):
    def rough(text):
        """Measured figures differ a little from one CPU to the next."""
        return re.sub(" +", " ", re.sub(r"\d+[.,]\d+%?|\d+%", "N", text.replace(f"{DOCS / 'examples'}/", "")))

    if script == "distilgpt2.py":
        download("distilbert/distilgpt2")
        assert blocks(ROOT / "README.md", "text")[1] in (DOCS / name).read_text()
    pairs = zip(blocks(DOCS / name, "sh"), blocks(DOCS / name, "text"), strict=True)
    steps = [(command, shown) for command, shown in pairs if script in command]
    assert len(steps) == 2
    for command, shown in steps:
        result = python("-m", "precision_hooks", *shlex.split(command)[1:], cwd=DOCS / "examples")
        printed = rough(result.stderr + result.stdout)
        assert all(line in printed for line in rough(shown).splitlines()), printed


@pytest.mark.skipif(torch.__version__ < "2.13", reason="FSDP2 has several groups in a unit from torch 2.13 on")
def test_the_router_under_fsdp2():
    def run(*flags):
        ranks = ["--nproc-per-node", 2, "--master-addr", "127.0.0.1", "--master-port", free_port()]
        return python("-m", "torch.distributed.run", *ranks, *RUN, *flags, DOCS / "examples/router.py").stderr

    fix = re.search(r"fix: add (--fp32-modules \S+);", run())[1]
    after = run(*fix.split(), "--severity", "emulated-precision=off")
    assert fix in (DOCS / "fixing.md").read_text() and "added 2 float32 FSDP units" in after and "no findings" in after


def test_keep_fp32(capsys):
    assert example("keep_fp32.py", capsys).splitlines() == [
        "keep_fp32=[]: 0% of the norm's weights moved; exact frequencies: False",
        "keep_fp32=['norm', 'inv_freq']: 100% of the norm's weights moved; exact frequencies: True",
    ]


def test_op_lists(capsys):
    assert (
        example("op_lists.py", capsys)
        == "the loss is torch.float32; casts: {'cross_entropy': 0, 'div': 5, 'linear': 5}\n"
    )


@pytest.mark.parametrize(
    "page", [p for p in PAGES if p.name != "rules.md" and blocks(p, "python")], ids=lambda p: p.name
)
def test_python_blocks_run(page, monkeypatch):
    """The pages take a `model`, a LightningModule `module` and a `loader` for granted."""
    monkeypatch.setenv("ACCELERATE_USE_CPU", "1")
    for block in blocks(page, "python"):
        if "torchao" in block:
            pytest.importorskip("torchao")
        scope = {"torch": torch, "model": Net(), "module": Task(Net()), "loader": loader(points(4))}
        exec(compile(block, str(page), "exec"), scope)
        for test in [value for name, value in scope.items() if name.startswith("test_")]:
            test()
        reset_accelerate()
        assert set(scope) > {"torch", "model", "module", "loader", "__builtins__"}


def test_commands_in_the_manual_are_valid(capsys):
    from precision_hooks import cli

    shutil.copytree(DOCS / "examples", ".", dirs_exist_ok=True)
    lines = [line for page in PAGES for block in blocks(page, "sh") for line in block.replace("\\\n", "").splitlines()]
    commands = [
        shlex.split(found[1], comments=True)
        for line in lines
        if (found := re.search(r"precision[-_]hooks (\w.*)", line))
    ]
    assert {command[0] for command in commands} == {"run", "compare", "recommend", "doctor", "explain"}
    for command in commands:
        if command[0] in ("run", "compare", "recommend"):
            flags, (script, *_) = cli.run._split(command[1:])
            own = cli.run._OWN_FLAGS
            for config in flags.get("write", ()):  # for the next command to read
                Path(config).write_text("precision: bf16-mixed")
            assert (
                cli.run._checked_layers({key: flags[key] for key in flags if key not in own[command[0]]}, command[0])
                is not None
            )
            assert script == "train.py" or command[0] == "run" or (DOCS / "examples" / script).exists()
        else:
            assert cli.main(command) == 0 and capsys.readouterr().out


def test_links_lead_somewhere():
    for page in PAGES:
        for target in re.findall(r"\]\(([^)#:]+)[)#]", page.read_text()):
            assert (page.parent / target).exists(), f"{page.name}: {target}"
