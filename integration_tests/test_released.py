"""What was written against a release, or stored by it, still works.

Version 0.1 wrote the files in tests/released/, and each later release those in the folder with its number.
"""

import inspect
import json
from importlib.metadata import distribution

import pytest
import torch
from torch import nn

import precision_hooks
from integration_tests.support import Task, fit
from precision_hooks.cli import main
from precision_hooks.cli.config import read_config
from precision_hooks.options import parse_options
from precision_hooks.rules import RULES
from tests.support import BF16, ROOT, finding, points

RELEASED = ROOT / "tests/released"
INTERFACE = json.loads((RELEASED / "interface.json").read_text())
SECOND = RELEASED / "0.2.0"
SECOND_INTERFACE = json.loads((SECOND / "interface.json").read_text())
THIRD = RELEASED / "0.3.0"
THIRD_INTERFACE = json.loads((THIRD / "interface.json").read_text())
LATER_INTERFACES = pytest.mark.parametrize("interface", [SECOND_INTERFACE, THIRD_INTERFACE], ids=["0.2", "0.3"])
SIGNATURES = [*INTERFACE["parameters"].items(), *SECOND_INTERFACE["names"].items(), *THIRD_INTERFACE["names"].items()]


@pytest.mark.parametrize(("name", "expected"), SIGNATURES)
def test_names_and_parameters(name, expected):
    exported = getattr(precision_hooks, name)
    assert name in precision_hooks.__all__
    assert not expected or list(inspect.signature(exported).parameters)[: len(expected)] == expected


@LATER_INTERFACES
def test_rules_and_entry_points(interface):
    assert {*INTERFACE["rules"], *interface["rules"]} <= set(RULES)
    points = {point.value: point.load() for point in distribution("precision-hooks").entry_points}
    assert set(points) == set(interface["entry_points"])


@LATER_INTERFACES
def test_commands_and_flags(interface, capsys):
    assert main(["run", "--help"]) == 0
    flags = capsys.readouterr().out.split()
    assert all(f"--{name.replace('_', '-')}" in flags for name in interface["options"])
    with pytest.raises(SystemExit):
        main(["--help"])
    assert set(interface["commands"]) <= set(capsys.readouterr().out.split())


@LATER_INTERFACES
def test_a_comparisons_attributes(interface):
    with precision_hooks.compare_to_float32(net := nn.Linear(8, 1)) as comparison, torch.autocast("cpu"):
        net(points(1)[0][0]).sum().backward()
    assert all(getattr(comparison, name) is not None for name in interface["comparison"])
    assert comparison.modules[""].dtype == BF16 and 0 < comparison.modules[""].error < comparison.modules[""].largest
    assert all(getattr(comparison.modules[""], name) is not None for name in interface.get("module_comparison", ()))


def test_a_recommendations_attributes():
    net, x = nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 4)), points(1)[0][0]
    found = precision_hooks.recommend_precision(net, lambda: net(x), precisions=["bf16-mixed"], tolerance=0.5)
    assert all(getattr(found, name) is not None for name in THIRD_INTERFACE["recommendation"])
    assert all(hasattr(found.best, name) for name in THIRD_INTERFACE["plan"])
    assert str(parse_options(found.best.options, rules=RULES).precision) == "bf16-mixed"


@pytest.mark.parametrize("folder", [RELEASED, SECOND, THIRD], ids=["0.1", "0.2", "0.3"])
def test_a_report(folder):
    stored = json.loads((folder / "report.json").read_text())
    opened = precision_hooks.Report.from_dict(stored)
    assert opened.to_dict() == stored and stored["findings"][0]["message"] in str(opened)
    assert stored["findings"][0]["rule"] in opened._repr_html_()


def test_a_config_and_an_op_list():
    config = read_config(RELEASED / "precision.yaml", lambda name, value: None)
    options = parse_options(config, {"fp32_ops": RELEASED / "fp32_ops.txt"}, rules=RULES)
    assert (options.severity, options.fp32_ops) == ({"lost-updates": "error"}, ("cross_entropy", "div"))


def test_a_checkpoints_entry():
    task = Task(nn.Sequential(nn.Linear(8, 8), nn.LayerNorm(8), nn.Linear(8, 1)))
    report = fit(task, points(2), ckpt_path=RELEASED / "lightning.ckpt", max_epochs=2)
    assert "written under bf16-true" in finding(report, "resume-mismatch").message


def test_a_model_that_was_pickled_with_keep_fp32():
    net, x = torch.load(RELEASED / "kept_model.pt", weights_only=False), points(1, BF16)[0][0]
    normed = nn.functional.layer_norm(net[0](x).float(), (8,), net[1].weight, net[1].bias.float()).to(BF16)
    assert torch.equal(net(x), nn.functional.linear(normed.float(), net[2].weight, net[2].bias).to(BF16))


def test_a_config_of_the_second_release():
    options = parse_options(read_config(SECOND / "precision.yaml", lambda name, value: None), rules=RULES)
    assert (options.compare, options.stop_on_non_finite, options.log_findings) == ("full", True, False)
    assert (options.fail_on, options.fp32_modules) == ("unchecked", ("lm_head", "*.router"))
    assert options.severity == {"amplified-rounding": "error", "double-unscale": "off"}


def test_a_model_that_was_pickled_with_fp32_modules():
    stored = torch.load(SECOND / "fp32_modules_model.pt", weights_only=False)
    torch.testing.assert_close(stored["model"](stored["input"]), stored["output"])
    assert torch.float32 in {weight.dtype for weight in stored["model"].parameters()}


def test_a_config_that_recommend_wrote_in_the_third_release():
    options = parse_options(read_config(THIRD / "precision.yaml", lambda name, value: None), rules=RULES)
    assert (str(options.precision), options.fp32_modules) == ("bf16-mixed", ("3.norm",))
