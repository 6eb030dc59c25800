"""There is no Gaudi here: a stand-in answers its queries, and the tests read the files that its library would."""

import os
import sys
from pathlib import Path
from types import SimpleNamespace as Stub

import pytest
import torch

from precision_hooks.enforce import gaudi
from precision_hooks.facts import Request, Settings
from precision_hooks.guard.guard import Guard
from precision_hooks.options import parse_options
from precision_hooks.policy.devices import Device
from precision_hooks.policy.precision import BF16_MIXED, FP16_MIXED
from precision_hooks.rules import RULES
from tests.support import Net, python


@pytest.fixture(autouse=True)
def first_gaudi(monkeypatch):
    monkeypatch.setattr(torch, "hpu", Stub(is_available=lambda: True, get_device_name=lambda: "GAUDI"), raising=False)
    for variable in (gaudi.LOWER_VARIABLE, gaudi.FP32_VARIABLE):
        monkeypatch.setenv(variable, "")


def guard_on_hpu(precision=BF16_MIXED, **options):
    settings = Settings(Device("hpu", 0), (Request("the Trainer", precision),), casts_model=True, runs_loop=True)
    guard = Guard(
        parse_options(options, rules=RULES), Stub(sharded=None, settings=lambda: settings, log=lambda *_: None)
    )
    guard.on_start()
    return guard


def listed(variable):
    return set(Path(os.environ[variable]).read_text().splitlines())


def test_the_lists_join_the_defaults_and_leave_the_other_list():
    guard = guard_on_hpu(fp32_ops=["softmax"], low_precision_ops=["cross_entropy", "truediv"])
    low, wide = listed(gaudi.LOWER_VARIABLE), listed(gaudi.FP32_VARIABLE)
    assert {"linear", "cross_entropy_loss", "div"} <= low and {"softmax", "exp"} <= wide and not low & wide
    assert guard.report.op_casts == {} and "Gaudi's autocast" in guard.report.changes[-1]
    guard.abort()


def test_too_late_is_said_and_our_own_casts_take_over(monkeypatch):
    monkeypatch.setitem(sys.modules, "habana_frameworks.torch", Stub())
    with pytest.warns(UserWarning, match="too late for Gaudi's autocast"):
        guard = guard_on_hpu(fp32_ops=["softmax"])
    assert guard.report.op_casts == {"softmax": 0}
    guard.abort()


def test_lists_that_were_handed_over_in_time_are_not_late(monkeypatch):
    assert gaudi.hand_over(["softmax"], [])
    monkeypatch.setitem(sys.modules, "habana_frameworks.torch", Stub())
    assert gaudi.hand_over(["softmax"], []) and not gaudi.hand_over(["mul"], [])


def test_a_precision_that_the_chip_lacks_is_refused():
    with pytest.raises(RuntimeError, match=r"unsupported-precision.*hpu cannot run 16-mixed \(GAUDI: needs Gaudi 2"):
        guard_on_hpu(FP16_MIXED).on_prepared([Net()], [], on_all_ranks=True)


def test_run_hands_the_lists_over_before_torch_is_imported():
    Path("habana_frameworks").mkdir()
    Path("train.py").touch()
    script = f"""
import os, sys
def at_import(event, args):
    if event == "import" and args[0] == "torch":
        print("softmax" in open(os.environ["{gaudi.FP32_VARIABLE}"]).read().split(), flush=True)
        os._exit(0)
sys.addaudithook(at_import)
from precision_hooks.cli import main
main(["run", "--fp32-ops", "softmax", "train.py"])
"""
    assert python("-c", script, env={"TMPDIR": os.getcwd()}).stdout == "True\n"
