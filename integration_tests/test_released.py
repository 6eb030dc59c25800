"""What was written against version 0.1, or stored by it, still works. That version wrote tests/released/."""

import inspect
import json
from importlib.metadata import distribution

import pytest
import torch
from torch import nn

import precision_hooks
from integration_tests.support import Task, fit
from precision_hooks.cli.config import read_config
from precision_hooks.options import parse_options
from precision_hooks.rules import RULES
from tests.support import BF16, ROOT, finding, points

RELEASED = ROOT / "tests/released"
INTERFACE = json.loads((RELEASED / "interface.json").read_text())


@pytest.mark.parametrize("name", INTERFACE["parameters"])
def test_names_and_parameters(name):
    expected, exported = INTERFACE["parameters"][name], getattr(precision_hooks, name)
    assert name in precision_hooks.__all__
    assert not expected or list(inspect.signature(exported).parameters)[: len(expected)] == expected


def test_rules_and_entry_points():
    assert set(INTERFACE["rules"]) <= set(RULES)
    points = {point.value: point.load() for point in distribution("precision-hooks").entry_points}
    assert set(points) == {"precision_hooks.adapters.launch:lightning_callbacks", "precision_hooks.cli:main"}


def test_a_report():
    stored = json.loads((RELEASED / "report.json").read_text())
    opened = precision_hooks.Report.from_dict(stored).to_dict()
    assert stored["findings"] and all(opened[key] == stored[key] for key in stored if key != "version")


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
