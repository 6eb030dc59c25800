"""A default guard gives the same verdict at any size. `make test-sizes` runs the real one."""

import os

import pytest
import torch

from benchmarks.matmuls import speed_up_emulated
from integration_tests.sizes import CASES, MEDIUM, REAL, TOY
from precision_hooks import guard_model
from tests.support import rules

IS_REAL = bool(os.environ.get("REAL_SIZE"))
REAL_IN_CI = ["image_rotated_by_a_rounded_grid", "phase_of_a_vocoder"]


@pytest.fixture(scope="module", autouse=True)
def fast_matmuls():
    if IS_REAL:  # it lasts for the rest of the process
        speed_up_emulated()


def verdict(name, size, is_faulty):
    make, _, dtype = CASES[name]
    torch.manual_seed(0)
    net, x = make(size, is_faulty)
    optimizer = torch.optim.SGD([net.gain], 1e-3)
    quiet = dict.fromkeys(("emulated-precision", "missing-loss-scale", "low-precision-loss"), "off")
    with guard_model(net, optimizer, fail_on="never", watch_steps=1, severity=quiet) as guard:
        with torch.autocast("cpu", dtype):
            result = net(x)
        (net.gain * result.mean(dtype=torch.float32)).backward()
        optimizer.step()
    return rules(guard.report), [entry for entry in guard.report.not_checked if "shadow" in entry]


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("is_faulty", [True, False], ids=["faulty", "sound"])
@pytest.mark.parametrize("name", CASES)
def test_the_verdict_is_that_at_toy_size(name, is_faulty):
    expected = [CASES[name].rule] if is_faulty else []
    large = REAL if IS_REAL or name in REAL_IN_CI else MEDIUM
    assert [verdict(name, size, is_faulty) for size in (TOY, large)] == [(expected, [])] * 2
