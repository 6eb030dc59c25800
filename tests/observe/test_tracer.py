"""Ops whose results a plain pass-through dispatch mode would change."""

from contextlib import contextmanager
from types import SimpleNamespace

import pytest
import torch
from torch import nn

from precision_hooks.observe.tracer import Tracer


@torch.library.custom_op("precision_hooks_tests::product", mutates_args=())
def product(x: torch.Tensor) -> torch.Tensor:
    return x @ x


@contextmanager
def tracing(after_op):
    tracer, listener = Tracer.current(), SimpleNamespace(before_op=lambda op: None, after_op=after_op)
    tracer.show(listener, True)
    tracer.settle()
    try:
        yield
    finally:
        tracer.show(listener, False)
        tracer.settle()


def fast_path(x):
    torch.manual_seed(0)
    with torch.no_grad():
        return nn.TransformerEncoderLayer(8, 2, 8, batch_first=True).eval()(x[None])


CALLS = {
    "encoder fast path": fast_path,
    "custom op": product,
    "bilinear": lambda x: nn.functional.bilinear(x, x, x.expand(2, 8, 8)),
    "complex pinv": lambda x: torch.linalg.pinv(torch.complex(x, x.T)),
    "einsum in inference mode": torch.inference_mode()(lambda x: torch.einsum("ij,jk->ik", x, x)),
}


@pytest.mark.parametrize("name", CALLS)
def test_the_tracer_changes_no_bit(name):
    x, seen = torch.randn(8, 8), []
    with torch.autocast("cpu"):
        expected = CALLS[name](x)
        with tracing(seen.append):
            traced = CALLS[name](x)
    assert seen and traced.dtype == expected.dtype and torch.equal(traced, expected)
