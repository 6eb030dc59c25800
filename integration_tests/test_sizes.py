"""A default guard gives the same verdict at any size. `make test-sizes` runs the real one."""

import os

import pytest
import torch
from torch import nn

from benchmarks.matmuls import speed_up_emulated
from integration_tests.sizes import CASES, MEDIUM, REAL, TOY, Model, linear
from precision_hooks import guard_model
from tests.support import rules

IS_REAL = bool(os.environ.get("REAL_SIZE"))
REAL_IN_CI = ["image_rotated_by_a_rounded_grid", "phase_of_a_vocoder"]


@pytest.fixture(scope="module", autouse=True)
def fast_matmuls():
    if IS_REAL:  # it lasts for the rest of the process
        speed_up_emulated()


def verdict(name, size, is_faulty, *, compiled=False):
    make, _, dtype = CASES[name]
    torch.manual_seed(0)
    net, x = make(size, is_faulty)
    if compiled:
        torch.compiler.reset()
        net.compile(backend="aot_eager")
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


@pytest.mark.filterwarnings("ignore")
def test_a_fault_that_a_sample_cannot_prove_is_not_passed_in_silence():
    def regress(layer, x):
        features = layer(x).float()[:128, :16] / 10 + 1
        return torch.linalg.solve((features @ features.T).float() + torch.eye(128) / 20, x[:128, :1])

    net = Model(regress, linear(512, 512))
    optimizer = torch.optim.SGD([net.gain], 1e-3)
    with guard_model(net, optimizer, watch_steps=1) as guard:
        with torch.autocast("cpu"):
            result = net(torch.randn(1024, 512))
        (net.gain * result.mean()).backward()
        optimizer.step()
    assert any("solve" in entry and "too little to tell" in entry for entry in guard.report.not_checked)


@pytest.mark.skipif(torch.__version__ < "2.13", reason="graphs are replayed from torch 2.13 on")
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "name", CASES if IS_REAL else ["offset_keys_in_causal_attention", "offset_before_a_greedy_choice"]
)
def test_so_it_is_in_compiled_code(name):
    assert verdict(name, MEDIUM, True, compiled=True) == ([CASES[name].rule], [])
    assert verdict(name, MEDIUM, False, compiled=True) == ([], [])


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "compiled", [False, pytest.param(True, marks=pytest.mark.skipif(torch.__version__ < "2.13", reason="as above"))]
)
def test_the_sampled_error_of_a_model_is_near_the_true_one(compiled):
    blocks = [nn.Sequential(nn.LayerNorm(128), nn.Linear(128, 128), nn.GELU()) for _ in range(6)]
    net, x = nn.Sequential(*blocks), torch.randn(4, 512, 128)
    exact, optimizer = net(x), torch.optim.SGD(net[-1][0].parameters(), 1e-3)
    net[:-1].requires_grad_(False)
    for block in blocks if compiled else ():
        block.compile(backend="aot_eager")
    with guard_model(net, optimizer, watch_steps=1, severity={"emulated-precision": "off"}) as guard:
        with torch.autocast("cpu"):
            result = net(x)
        result.float().mean().backward()
        optimizer.step()
    true = ((result - exact).norm() / exact.norm()).item()
    assert guard.report.history[0]["output_error"] == pytest.approx(true, rel=0.15)
