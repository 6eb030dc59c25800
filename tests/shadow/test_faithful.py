"""The shadow is the float32 run, whatever the shapes, the buffers and the order of calls, or else it says so."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.checkpoint import checkpoint

from precision_hooks import compare_to_float32
from tests.shadow.support import recording
from tests.support import BF16


class Then(nn.Linear):
    def __init__(self, function):
        super().__init__(16, 16)
        self.function = function

    def forward(self, x):
        return self.function(super().forward(x))


def told_and_true(function):
    net, x = Then(function).to(BF16), torch.randn(64, 16).to(BF16)
    exact = copy.deepcopy(net).float().requires_grad_(False)(x.float())
    with compare_to_float32(net) as comparison, torch.no_grad():
        real = net(x)
    assert comparison.not_checked == []
    return comparison.output_error, ((real.double() - exact).norm() / exact.norm()).item()


def offset(value, shape):
    def function(y):
        added = y.new_full(shape, value)
        return 100 * y + added - added

    return function


def reused_buffer(y):
    buffer, total = y.new_empty(64, 16), 0
    for width in (16, 5, 11):
        torch.mul(y[:, :width], 3, out=buffer[:, :width])
        total = total + buffer.tanh()
    return total


def partly_cleared(y):
    y = y + 100 - 100
    y[:, 0].zero_()
    y[:, 1].copy_(torch.zeros(64))
    return y


PROGRAMS = {
    **{
        f"offset of {value} as {shape}": offset(value, shape)
        for value in (101_376, -101_376)
        for shape in [(16,), (1, 16)]
    },
    "offset before a softmax": lambda y: (100 * y + y.new_full((1, 16), -20_480)).softmax(-1),
    "causal mask": lambda y: (y + y.new_full((64, 16), -9984).triu(1)).softmax(-1),
    "reused buffer": reused_buffer,
    "a part is cleared": partly_cleared,
}


@pytest.mark.parametrize("name", PROGRAMS)
def test_the_output_error_is_true(name):
    told, true = told_and_true(PROGRAMS[name])
    assert told == pytest.approx(true, rel=1e-3)


CHOOSERS = {
    "max pool": lambda y: F.max_pool2d(y[None], 4),
    "max": lambda y: y.max(0).values,
    "amax": lambda y: y.amax(0),
    "sort": lambda y: y.sort(0).values,
    "maximum": lambda y: torch.maximum(y[:32], y[32:]),
    "clamp": lambda y: y.clamp(7.5, 8.5),
    "abs": lambda y: (y - 8).abs(),
    "in a checkpoint": lambda y: checkpoint(lambda y: y.max(0).values.square(), y, use_reentrant=False),
}


@pytest.mark.parametrize("name", CHOOSERS)
def test_a_gradient_goes_where_the_shadows_own_choice_went(name):
    net, x = Then(lambda y: CHOOSERS[name](y + 8)).to(BF16), torch.randn(64, 16).to(BF16)
    output = (wide := copy.deepcopy(net).float())(x.float())
    (output * (seed := torch.randn_like(output))).sum().backward()
    with compare_to_float32(net) as comparison:
        (net(x) * seed).sum().backward()
    real, exact = (torch.cat([p.grad.flatten().float() for p in each.parameters()]) for each in (net, wide))
    assert comparison.gradient_error == pytest.approx(((real - exact).norm() / exact.norm()).item(), rel=1e-3)
    assert comparison.gradient_error > 0.02


def test_a_mask_is_marked_by_what_reads_it():
    def marked(then):
        with recording() as recorder:
            then(nn.Linear(4, 4)(torch.randn(4, 4)) + torch.full((4, 4), -1e9).triu(1))
        return [node.name for node in recorder.current.graph.nodes if node.is_masked]

    assert marked(lambda scores: (scores / 2).softmax(-1)) == ["full", "triu", "add", "div"]
    assert marked(torch.tanh) == []


def test_the_cast_of_a_weight_keeps_its_shadow_when_the_weight_moves_on():
    weight = nn.Parameter(torch.randn(8, 8))
    before = weight.detach().clone()
    with recording() as recorder, torch.no_grad():
        cast = weight.to(BF16)
        weight.mul_(2)
    assert torch.equal(recorder.shadow.store.read(cast), before)


def test_attention_is_shadowed_without_the_function_that_others_replace_or_its_settings(monkeypatch):
    def attend(y):
        with sdpa_kernel(SDPBackend.FLASH_ATTENTION):
            return F.scaled_dot_product_attention(*[y.view(1, 2, 32, 16)] * 3, is_causal=True)

    calls, plain = [], F.scaled_dot_product_attention
    monkeypatch.setattr(F, "scaled_dot_product_attention", lambda *a, **k: calls.append(a[0].dtype) or plain(*a, **k))
    told, true = told_and_true(attend)
    assert told == pytest.approx(true, rel=1e-3) and calls == [torch.float32, BF16]


@pytest.mark.skipif(torch.__version__ < "2.9", reason="it has no CPU kernel")
def test_the_rows_that_a_grouped_matmul_leaves_unwritten_count_for_nothing():
    weights, offsets = torch.randn(2, 16, 16).to(BF16), torch.tensor([8, 24], dtype=torch.int32)

    def experts(y):
        torch.full((64, 16), 3e4, dtype=y.dtype)  # the next result may get this memory
        return torch._grouped_mm(y, weights.to(y.dtype), offsets)[:24]

    told, true = told_and_true(experts)
    assert told == pytest.approx(true, rel=1e-3)


@pytest.mark.parametrize("stored", [torch.float32, BF16])
def test_weights_that_fsdp_rounds_make_the_error_a_lower_bound(stored, one_rank):
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

    net = nn.Sequential(nn.Linear(16, 16)).to(stored)
    fully_shard(net, mesh=init_device_mesh("cpu", (1,)), mp_policy=MixedPrecisionPolicy(param_dtype=BF16))
    with compare_to_float32(net) as comparison:
        net(torch.randn(8, 16).to(BF16))
    is_rounded = stored != BF16
    assert (comparison.output_error is None, "FSDP has rounded" in str(comparison.not_checked)) == (is_rounded,) * 2
