import json
import re
from pathlib import Path

import pytest
import torch

from precision_hooks import __all__ as public_names
from precision_hooks.cli import main
from precision_hooks.cli.doctor import mantissa_bits
from precision_hooks.guard import coverage
from precision_hooks.policy.devices import Device
from precision_hooks.rules import RULES, manual
from tests.support import ROOT, python


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("run --precision bf61 train.py", "Did you mean 'bf16'"),
        ("run --precison bf16 train.py", "unknown flag '--precison'. Did you mean '--precision'"),
        ("run --severity lost-update=off train.py", "Did you mean 'lost-updates'"),
        ("run --severity lost-updates train.py", "RULE=LEVEL"),
        ("run --config missing.yaml train.py", "cannot read 'missing.yaml'"),
        ("run --report-path train.py/report.json train.py", "cannot write"),
        ("run --report-path loop train.py", "Too many levels of symbolic links"),
        ("run --report-path loop/report.json train.py", "Too many levels of symbolic links"),
        ("run --report-path a\0b train.py", "report_path: expected a file's path"),
        ("run --fp32-ops softmx train.py", "Did you mean 'softmax'"),
        ("run --exclude", "--exclude needs a value"),
        ("run", "needs a script"),
        ("doctr", "Did you mean 'doctor'"),
        ("explain param-type", "Did you mean 'param-dtype'"),
    ],
)
def test_bad_usage_exits_with_two_before_the_script_starts(arguments, message, capsys):
    Path("train.py").write_text("print('started')")
    Path("loop").symlink_to("loop")
    assert main(arguments.split()) == 2
    out, err = capsys.readouterr()
    assert out == "" and message in err and len(err.splitlines()) == 1


@pytest.mark.parametrize("target", [["missing.py"], ["-m", "missing.module"]])
def test_a_missing_script(target):
    result = python("-m", "precision_hooks", "run", *target)
    assert result.returncode == 2 and "missing" in result.stderr and "Traceback" not in result.stderr


def test_help_lists_the_flags(capsys):
    assert main(["run", "--help"]) == 0 and "--low-precision-ops" in capsys.readouterr().out


def test_explain(capsys):
    assert main(["explain"]) == 0 and [line.split()[0] for line in capsys.readouterr().out.splitlines()] == list(RULES)
    assert main(["explain", "Lost-Updates"]) == 0
    assert re.findall(r"\*\*(.*?)\.\*\*", capsys.readouterr().out) == ["What", "Why", "Example", "Fix", "Known limits"]


def test_explain_lists_whole_summaries(capsys):
    assert main(["explain"]) == 0
    lines = capsys.readouterr().out.splitlines()
    assert len(lines) == len(RULES) and all(line.endswith(".") and "..." not in line for line in lines)
    assert max(map(len, lines)) <= 120


def test_the_rules_page_is_current():
    assert (ROOT / "docs/rules.md").read_text() == manual() + "\n", "run `make docs`"
    assert (ROOT / "docs/coverage.md").read_text() == coverage.manual() + "\n", "run `make docs`"


def test_doctor(capsys):
    assert main(["doctor", "--json"]) == 0
    found = json.loads(capsys.readouterr().out)
    cpu = found["devices"]["cpu"]
    assert found["versions"]["torch"] == torch.__version__ and found["tf32_flag_clash"] is None
    assert cpu["float32_mantissa_bits"] == 23 and min(cpu["matmul_ms"][name] for name in ("fp32", "bf16", "fp16")) > 0
    assert (cpu["auto"] == "bf16-mixed") == (cpu["support"]["bf16"]["level"] == "native")


def test_doctor_shows_a_clash_of_flags(capsys):
    if not hasattr(torch.backends.cudnn, "conv"):
        pytest.skip("this torch has only the old flags")
    torch.backends.cuda.matmul.fp32_precision = "tf32"
    assert (
        main(["doctor"]) == 0 and "flags clash: torch.get_float32_matmul_precision() raises" in capsys.readouterr().out
    )


def test_the_mantissa_probe_sees_lost_bits(monkeypatch):
    monkeypatch.setattr(torch.Tensor, "__matmul__", lambda a, b: torch.mm(a.half().float(), b))
    assert mantissa_bits(Device("cpu")) == 10


def test_importing_costs_nothing_and_every_public_name_loads():
    script = f"""
import sys, precision_hooks, precision_hooks.cli
from precision_hooks.adapters.launch import lightning_callbacks
large = {{"torch", "lightning", "pytorch_lightning", "accelerate", "transformers", "yaml"}}
heavy = lambda: sorted(large & set(sys.modules))
print(lightning_callbacks(), heavy())
for name in {[name for name in public_names if name != "PrecisionGuard"]}:
    getattr(precision_hooks, name)
print(heavy(), sys.modules["torch"].cuda.is_initialized())
"""
    assert python("-c", script).stdout == "[] []\n['torch'] False\n"
