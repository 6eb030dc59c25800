"""Ops whose results a plain pass-through dispatch mode would change."""

import functools
import inspect
import re
from contextlib import nullcontext

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing._internal.two_tensor import TwoTensor
from torch.utils._python_dispatch import TorchDispatchMode

from precision_hooks.compat import capture, composites, dispatch
from tests.trace.support import tracing


@torch.library.custom_op("precision_hooks_tests::product", mutates_args=())
def product(x: torch.Tensor) -> torch.Tensor:
    return x @ x


class PassThrough(TorchDispatchMode):
    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        return func(*args, **(kwargs or {}))


def fast_path(x):
    torch.manual_seed(0)
    with torch.no_grad():
        return nn.TransformerEncoderLayer(32, 2, 8, batch_first=True).eval()(x[None])


def smoothed_losses(x):
    target = torch.arange(32) % 7
    return torch.stack([F.cross_entropy(x, target, row.abs(), ignore_index=3, label_smoothing=0.9) for row in x])


def count_writes(x):
    written = x.detach().clone()
    with torch.inference_mode():
        F.dropout(written, 1.0, inplace=True)
    return torch.tensor(written._version)


CALLS = {
    "encoder fast path": fast_path,
    "custom op": lambda x: product(x.detach()),
    "bilinear": lambda x: F.bilinear(x, x, x.expand(2, 32, 32)),
    "affine_grid": lambda x: F.affine_grid(x[None, :2, :3], [1, 1, 5, 5], align_corners=False),
    "pinv": torch.linalg.pinv,
    "pinverse": torch.pinverse,
    "complex pinv": lambda x: torch.linalg.pinv(torch.complex(x, x.T)),
    "cdist": lambda x: torch.cdist(x, x.T),
    "eigvals": lambda x: torch.linalg.eigvals(x.repeat(4, 4).sin().cumsum(0).triu(-9)).abs(),
    "eigvalsh": torch.linalg.eigvalsh,
    "svdvals": torch.linalg.svdvals,
    "matrix_norm": lambda x: torch.linalg.matrix_norm(x.view(4, 16, 16), "nuc"),
    "matmul with a batch of one": lambda x: x.view(4, 32, 8)[:, :5, :5] @ x[None, :5, :5],
    "linear with a wider bias": lambda x: F.linear(x.view(4, 8, 32).transpose(0, 1).half(), x.half(), x[0]),
    "linear on strided input": lambda x: F.linear(x.view(2, 2, 8, 32).transpose(0, 2), x, x[0]),
    "max_pool1d with channels last": lambda x: F.max_pool1d(x.view(2, 16, 32).transpose(1, 2), 2),
    "cross_entropy with weights and smoothing": smoothed_losses,
    "einsum in inference mode": torch.inference_mode()(lambda x: torch.einsum("ij,jk->ik", x, x)),
    "chunk in inference mode": torch.inference_mode()(lambda x: x.chunk(2)[0] + 1),
    "a write in inference mode": count_writes,
    "a tensor subclass": lambda x: torch.linalg.svdvals(TwoTensor(x.detach(), x.detach()) @ x.detach()).a,
}


def outcome(call, x, watch):
    with watch:
        try:
            result = call(x)
        except RuntimeError as error:
            return str(error)
    gradient = torch.autograd.grad(result.sum().abs(), x)[0].tolist() if result.grad_fn else None
    return result.dtype, result.stride(), result.tolist(), gradient


@pytest.mark.parametrize("requires_grad", [False, True])
@pytest.mark.parametrize("autocast", [False, True])
@pytest.mark.parametrize("name", CALLS)
def test_the_tracer_changes_no_bit(name, autocast, requires_grad):
    x, seen = torch.randn(32, 32, requires_grad=requires_grad), []
    with torch.autocast("cpu", enabled=autocast, cache_enabled=False):
        assert outcome(CALLS[name], x, tracing(seen.append)) == outcome(CALLS[name], x, nullcontext())
    assert seen


@pytest.mark.parametrize("name", ["bilinear", "pinverse", "svdvals", "einsum in inference mode"])
def test_under_the_users_own_mode_it_changes_no_bit_either(name):
    x = torch.randn(32, 32)
    with torch.autocast("cpu"), PassThrough():
        assert outcome(CALLS[name], x, tracing(lambda op: None)) == outcome(CALLS[name], x, nullcontext())


def test_an_op_that_would_take_another_path_is_shown_whole():
    x, seen = torch.randn(2, 4, 4), []
    with tracing(lambda op: seen.append(op.name)):
        torch.linalg.svdvals(x), x @ x[:1], x @ x
    assert seen == ["linalg_svdvals", "matmul", "bmm"]


def kernels():
    return set(torch._C._dispatch_get_registrations_for_dispatch_key("PythonTLSSnapshot"))


TORCHS_OWN = kernels()


def test_no_kernel_is_left_behind():
    with tracing(lambda op: None):
        assert "aten::linear" in kernels()
    assert kernels() == TORCHS_OWN
    assert not torch._C._dispatch_has_kernel("precision_hooks::run_pending")


def test_a_torch_that_lacks_a_name_is_refused_before_any_op(monkeypatch):
    modules = (capture, composites, dispatch)
    names = {name for module in modules for name in re.findall(r"_core\.(_\w+)", inspect.getsource(module))}
    for name in sorted(name for name in names if "torch_function" not in name):  # those serve function modes
        with monkeypatch.context() as patch:
            patch.delattr(torch._C, name)
            for cached in (value for module in modules for value in vars(module).values()):
                if isinstance(cached, functools._lru_cache_wrapper):
                    cached.cache_clear()
            with pytest.raises(AttributeError, match=name), tracing(print):
                pass
    assert kernels() == TORCHS_OWN
