"""The simulated device itself. The `gpu` tests state what the others rely on, so a real card checks the simulation."""

import threading
from pathlib import Path
from xml.etree import ElementTree

import pytest
import torch

from integration_tests.simulated_cuda import build
from tests.support import BF16, FP16, FP32, python


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [BF16, FP16])
def test_autocast_has_cudas_rules(dtype):
    x = torch.randn(4, 4, device="cuda", requires_grad=True)
    with torch.autocast("cuda", dtype):
        product = x @ x
        shares = product.softmax(-1)
    shares[0, 0].backward()
    assert (product.dtype, shares.dtype) == (dtype, FP32) and x.grad.isfinite().all()
    torch.testing.assert_close(shares.cpu(), product.cpu().float().softmax(-1))


@pytest.mark.gpu
def test_backward_runs_on_another_thread():
    x, threads = torch.ones(1, device="cuda", requires_grad=True), []
    x.register_hook(lambda gradient: threads.append(threading.get_ident()))
    (x * 2).sum().backward()
    assert threads and threading.get_ident() not in threads


@pytest.mark.gpu(cards=2)
@pytest.mark.parametrize("other", ["cpu", "cuda:1"])
def test_devices_do_not_mix(other):
    with pytest.raises(RuntimeError, match="same device"):
        torch.ones(2, device="cuda:0") + torch.ones(2, device=other)


@pytest.mark.gpu(cards=2)
def test_each_card_has_its_own_random_state():
    def states():
        return [torch.get_rng_state(), torch.cuda.get_rng_state(0), torch.cuda.get_rng_state(1)]

    before = states()
    drawn = torch.rand(4, device="cuda:1")
    assert list(map(torch.equal, before, states())) == [True, True, False]
    torch.cuda.set_rng_state(before[2], 1)
    assert torch.equal(drawn, torch.rand(4, device="cuda:1"))


WAITS = {"item": lambda x: x.sum().item(), "copy": torch.Tensor.cpu, "mask": lambda x: x[x > 0]}


@pytest.mark.gpu
@pytest.mark.parametrize("wait", WAITS)
def test_the_debug_mode_refuses_a_wait(wait):
    x = torch.ones(2, device="cuda")
    torch.cuda.set_sync_debug_mode("error")
    try:
        torch.empty(2, pin_memory=True).copy_(x + 1, non_blocking=True)
        with pytest.raises(RuntimeError, match="synchronizing"):
            WAITS[wait](x)
    finally:
        torch.cuda.set_sync_debug_mode("default")


@pytest.mark.gpu
def test_a_graph_computes_at_each_replay_and_not_at_its_capture():
    total = torch.ones(2, device="cuda")
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        doubled = total.add_(1) * 2
    assert total.tolist() == [1, 1]
    graph.replay()
    graph.replay()
    assert (total.tolist(), doubled.tolist()) == ([3, 3], [6, 6])


@pytest.mark.parametrize(
    ("version", "reason"),
    [({"cuda": "12.8"}, "a CPU build"), ({"hip": "6.4"}, "a CPU build"), ({"__version__": "2.1.0"}, "this is 2.1.0")],
)
def test_a_torch_that_does_not_fit_is_refused(version, reason, monkeypatch):
    monkeypatch.setattr("sys.platform", "linux")
    with pytest.raises(build.Unavailable, match=reason):
        build.check_torch({"__version__": "2.13.0", "cuda": None, "hip": None, **version})


@pytest.mark.parametrize(("compiler", "reason"), [("absent++", r"there is no absent\+\+"), ("false", "does not build")])
def test_a_failed_build_gives_its_reason_and_is_not_kept(compiler, reason, tmp_path, monkeypatch):
    monkeypatch.setattr(build, "CACHE", tmp_path)
    monkeypatch.setattr(build, "check_torch", lambda version: None)
    monkeypatch.setenv("CXX", compiler)
    with pytest.raises(build.Unavailable, match=reason):
        build.library()
    assert not list(tmp_path.glob("*.so"))


SAMPLES = """
import os, pytest, torch

@pytest.mark.parametrize("size", [1, 2])
@pytest.mark.also_on_cuda(size=[2])
def test_passes(device, size):
    assert torch.ones(size, device=device).device.type == device

@pytest.mark.gpu
def test_fails():
    assert torch.ones(1, device="cuda").item() == 2

@pytest.mark.gpu(cards=3)
def test_skips(): ...

@pytest.mark.gpu
@pytest.mark.xfail(strict=True, reason="mended")
def test_was_mended(): ...

@pytest.mark.gpu
def test_crashes():
    os._exit(9)
"""


def test_the_childs_outcomes_reach_the_parent():
    try:
        build.library()
    except build.Unavailable as reason:
        pytest.skip(f"no simulated device: {reason}")
    Path("pytest.ini").write_text("[pytest]\naddopts = -p integration_tests.simulated_cuda.plugin")
    Path("test_samples.py").write_text(SAMPLES)
    log = python("-m", "pytest", "--junitxml=results.xml").stdout
    cases = ElementTree.parse("results.xml").iter("testcase")
    assert {case.get("name"): [outcome.tag for outcome in case] for case in cases} == {
        "test_passes[1-cpu]": [],
        "test_passes[2-cpu]": [],
        "test_passes[2-cuda]": [],
        "test_fails": ["failure"],
        "test_skips": ["skipped"],
        "test_was_mended": ["failure"],
        "test_crashes": ["failure"],
    }, log
    assert "assert 1.0 == 2" in log and "ended with status 9" in log
