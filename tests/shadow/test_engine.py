"""The shadow is exact, changes nothing, keeps to its budget, and never takes the run down with it."""

import copy
import gc
import math
import weakref

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from precision_hooks import compare_to_float32
from precision_hooks.shadow import engine, second_call
from precision_hooks.shadow.sampling import LIGHT
from precision_hooks.shadow.store import Store
from precision_hooks.trace.tracer import Tracer
from precision_hooks.util import memory
from tests.shadow.cases import features, head, waves
from tests.shadow.support import found, record, recording, summary_of
from tests.support import BF16, FP16, Net, language_loss, llama, points, sentences, squared_error


def gradients(net):
    return torch.cat([p.grad.flatten() for p in net.parameters()]).double()


@pytest.mark.also_on_cuda
@pytest.mark.parametrize("checkpointing", [None, True, False])
def test_the_shadow_is_the_float32_run(checkpointing, device):
    net, ids = llama().to(device).train(), sentences(1)[0].to(device)
    exact = copy.deepcopy(net)
    if checkpointing is not None:
        net.gradient_checkpointing_enable({"use_reentrant": checkpointing})
    (expected := language_loss(exact, ids)).backward()
    table = record(lambda: language_loss(net, ids), full=True, model=net, device=device)[0].table
    assert table.float32_loss == pytest.approx(expected.item(), rel=1e-6) and table.loss != table.float32_loss
    cosine = torch.cosine_similarity(gradients(net), gradients(exact), 0).item()
    assert 1 - table.gradient_cosine == pytest.approx(1 - cosine, rel=0.2)


def test_running_statistics_and_ops_with_effects_run_once():
    calls = []

    @torch.library.custom_op("shadow_test::noted", mutates_args=())
    def noted(x: torch.Tensor) -> torch.Tensor:
        calls.append(x.dtype)
        return x + 1

    net = nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(8), nn.Embedding(4, 8, max_norm=0.1))
    plain, x = copy.deepcopy(net), torch.randn(16, 8)

    def step(net):
        return (net[:2](x) + noted(net[0](x).detach())).sum() + net[2](torch.arange(4)).sum()

    record(lambda: step(net), full=True)
    assert calls == [BF16]
    with torch.autocast("cpu"):
        step(plain)
    assert all(torch.equal(value, plain.state_dict()[key]) for key, value in net.state_dict().items())


@pytest.mark.parametrize("full", [False, True])
@pytest.mark.parametrize("op", [torch.prod, lambda x: x.cumprod(1).sum(), torch.linalg.det], ids=["prod", "cum", "det"])
def test_gradients_whose_formula_depends_on_dispatch_modes_keep_their_bits(op, full):
    def step():
        found.append(torch.autograd.grad(op(x), x)[0])
        return op(x)

    x, found = (torch.rand(6, 6) + 0.5).requires_grad_(), []
    with torch.autocast("cpu"):
        step()
    record(step, full=full)
    assert torch.equal(*found) and (not full or torch.equal(x.grad, found[0]))


def test_views_and_writes_in_place_share_a_shadow():
    store, real = Store(math.inf), torch.zeros(4, 6, dtype=BF16)
    store.write(real, exact := torch.rand(4, 6))
    assert torch.equal(store.read(real.T[1:, ::2]), exact.T[1:, ::2])
    real[:, 2] = 1
    store = Store(math.inf)
    store.write(real[:, 2], torch.full((4,), 1.001))
    assert store.read(real)[0].tolist() == pytest.approx([0, 0, 1.001, 0, 0, 0])
    assert store.read(real.view(FP16)) is None


def test_a_write_that_no_op_made_is_taken_afresh():
    store, real = Store(math.inf), torch.zeros(1000)
    store.write(real, torch.full((1000,), 0.001))
    real.numpy()[:] = 5
    assert torch.equal(store.read(real), real)


def test_no_real_tensor_is_kept_alive_and_its_shadow_goes_with_it():
    with recording(full=True) as recorder:
        store, tensor = recorder.shadow.store, torch.rand(1000).to(BF16).exp()
        alive = weakref.ref(tensor.untyped_storage())
        assert store.has(tensor) and store.bytes == 4000
        del tensor
        gc.collect()
        assert alive() is None and not store.has(torch.ones(1)) and store.bytes == 0


def test_a_float32_run_computes_nothing(monkeypatch):
    monkeypatch.setattr(second_call, "rerun", None)
    with recording() as recorder:
        loss = squared_error(Net(), points(1)[0])
    assert summary_of(recorder, loss).faults == () and recorder.shadow.measured == {}


class Sizes:
    """Notes the largest tensor that the shadow computes, and the most that it holds."""

    def __init__(self, monkeypatch):
        self.largest = self.held = 0
        write = Store.write

        def noting(store, tensor, values, picks=None):
            write(store, tensor, values, picks)
            self.largest, self.held = max(self.largest, values.numel()), max(self.held, store.bytes)

        monkeypatch.setattr(Store, "write", noting)


def wide(*shape):
    return torch.randn(*shape).to(BF16) @ torch.eye(shape[-1]).requires_grad_()


def two_moments():
    x = (wide(4096, 2) / 4 + 3).repeat(1, 64) * torch.linspace(0.95, 1.05, 128).to(BF16)
    x = x + torch.randn_like(x) / 4
    mean = x.mean(-1, keepdim=True)
    return ((x - mean) * ((x * x).mean(-1, keepdim=True) - mean * mean + 1e-3).abs().rsqrt()).float().square().mean()


LARGE = {
    "cos": lambda: (wide(20_000, 2).sum(1, keepdim=True) + waves(torch.arange(2e4).to(BF16), 64)).square().mean(),
    "layer_norm": lambda: F.layer_norm((wide(2, 4096, 2) + 0).repeat(1, 1, 64) / 8 + 40, (128,)).square().mean(),
    "sub": two_moments,
}


@pytest.mark.parametrize("op", LARGE)
def test_a_fault_in_large_tensors_is_found_in_a_sample(op, monkeypatch):
    sizes = Sizes(monkeypatch)
    assert found(record(LARGE[op])[0]) == [("Amplification", op)]
    assert sizes.largest <= LIGHT.kept and sizes.held <= LIGHT.bytes


@pytest.mark.parametrize("hide", [lambda x: x.nan_to_num(0.0), lambda x: x.masked_fill(~x.isfinite(), 0)])
def test_an_overflow_in_tensors_beyond_the_budget_is_found(hide):
    def step():
        images = 300 * torch.rand(2, 1, 300, 300).to(FP16)
        return hide(F.group_norm(F.conv2d(images, torch.full((1, 1, 1, 1), 300.0)), 1)).float().mean()

    assert found(record(step, FP16)[0]) == [("HiddenOverflow", "convolution")]


def test_what_is_held_stays_within_the_budget_and_a_fault_is_still_found(monkeypatch):
    def step():
        x = time = waves((1000 * torch.rand(4096)).to(BF16)).requires_grad_()
        for _ in range(100):
            x = x.tanh() + 0.1
        return (x + time).square().mean()

    sizes = Sizes(monkeypatch)
    assert found(record(step)[0]) == [("Amplification", "cos")]
    assert 0.9 * LIGHT.bytes < sizes.held <= LIGHT.bytes


def compare_net():
    torch.manual_seed(0)
    with compare_to_float32(net := Net()) as comparison, torch.autocast("cpu"):
        squared_error(net, points(1)[0]).backward()
    return comparison, gradients(net)


def failing_once(function, error, when=lambda *args: True):
    left = [error]

    def call(*args, **kwargs):
        if left and when(*args):
            raise left.pop()
        return function(*args, **kwargs)

    return call


@pytest.mark.parametrize("who", ["the shadow", "the real op", "the system"])
def test_a_lack_of_memory_ends_in_a_lighter_comparison(who, monkeypatch):
    expected, error = compare_net()[1], torch.OutOfMemoryError("CUDA out of memory")
    if who == "the shadow":
        monkeypatch.setattr(second_call, "rerun", failing_once(second_call.rerun, error))
    elif who == "the real op":
        from precision_hooks.trace import tracer

        is_gelu = lambda function, *rest: function is torch.ops.aten.gelu.default  # noqa: E731
        monkeypatch.setattr(tracer, "redispatch", failing_once(tracer.redispatch, error, is_gelu))
    else:
        monkeypatch.setattr(memory, "_ASK_EVERY", 1)
        monkeypatch.setattr(memory, "free_host_memory", lambda: 0)
    comparison, got = compare_net()
    head = comparison.modules["head"]
    assert torch.equal(got, expected) and comparison.findings == [] and "memory ran short" in str(comparison)
    assert head.share is None and 0 < head.error_at_least < 0.05
    assert (head.error is None) == (comparison.gradient_cosine is None) == (who != "the real op")  # the shares go first


def test_freed_pages_are_given_back_as_they_pile_up_and_before_memory_counts_as_short(monkeypatch):
    gigabyte, free, given_back = 1 << 30, [], []

    def give_back(really=memory._give_back_freed_pages):
        really()
        given_back.append(free[-1])
        free.append(8 * gigabyte)

    monkeypatch.setattr(memory, "_ASK_EVERY", 1)
    monkeypatch.setattr(memory, "free_host_memory", lambda: free[-1])
    monkeypatch.setattr(memory, "_give_back_freed_pages", give_back)
    headroom = memory.Headroom()
    for left in (8, 7.9, 7, 0):
        free.append(left * gigabyte)
        assert not headroom.is_short(torch.ones(4), [], 0)
    assert given_back == [7 * gigabyte, 0]


def test_the_free_memory_is_a_number_of_bytes():
    assert memory.free_host_memory() > 1 << 20


def test_a_bug_in_the_shadow_does_not_reach_the_run(monkeypatch):
    expected = compare_net()[1]
    monkeypatch.setattr(engine, "measure", failing_once(engine.measure, KeyError("bug")))
    comparison, got = compare_net()
    assert torch.equal(got, expected) and "the comparison itself failed with KeyError" in comparison.not_checked[0]
    assert "could not" in str(comparison).splitlines()[-1] and Tracer.current().sessions == ()


def test_an_op_that_refuses_float32_is_taken_afresh_and_named(monkeypatch):
    def refuse(op, *rest, rerun=second_call.rerun):
        if op.name == "gelu":
            raise RuntimeError("only bfloat16")
        return rerun(op, *rest)

    monkeypatch.setattr(second_call, "rerun", refuse)
    assert compare_net()[0].not_checked == ["the float32 shadow is lost where gelu would not run in float32 (in Net)"]


@pytest.mark.gpu
@pytest.mark.parametrize("full", [False, True])
def test_a_gpu_is_not_waited_for_until_the_end(full):
    net, batch = Net(dropout=0.1).cuda(), [tensor.cuda() for tensor in points(1)[0]]
    torch.cuda.set_sync_debug_mode("error")
    try:
        with recording(full=full) as recorder:
            with torch.autocast("cuda", FP16), torch.device("cuda"):
                loss = squared_error(net, batch) + head(features() + waves((4000 * torch.rand(64)).half()))
            if full:
                torch.cuda.set_sync_debug_mode("default")  # the output is measured as the backward pass begins
                loss.register_hook(lambda gradient: torch.cuda.set_sync_debug_mode("error"))
                loss.backward()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    result = summary_of(recorder, loss.detach())
    assert (found(result), result.limits) == ([("Amplification", "cos")], ())
