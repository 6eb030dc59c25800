"""A fused RMSNorm, held against the plain one."""

import pytest
import torch

from precision_hooks import compare_implementations


def rms_norm(x, weight):
    return (x.float() * x.float().square().mean(-1, keepdim=True).add(1e-6).rsqrt() * weight).to(x.dtype)


class FusedRMSNorm(torch.autograd.Function):
    """In your code, these two launch kernels."""

    @staticmethod
    def forward(ctx, x, weight):
        scale = x.float().square().mean(-1, keepdim=True).add(1e-6).rsqrt()
        ctx.save_for_backward(x, weight, scale)
        return (x * scale * weight).to(x.dtype)

    @staticmethod
    def backward(ctx, gradient):
        x, weight, scale = ctx.saved_tensors
        normed, weighted = x * scale, gradient.float() * weight
        columns = 1 << (x.size(-1) - 1).bit_length()  # the bug: the block's size, where it should be the row's
        into_x = scale * (weighted - normed * (weighted * normed).sum(-1, keepdim=True) / columns)
        return into_x.to(x.dtype), (gradient * normed).sum(0).to(weight.dtype)


@pytest.mark.parametrize("width", [4096, 4000])
def test_fused_rms_norm(width):
    torch.manual_seed(0)
    x = torch.randn(64, width, dtype=torch.bfloat16, requires_grad=True)
    weight = torch.randn(width, dtype=torch.bfloat16, requires_grad=True)
    compare_implementations(rms_norm, FusedRMSNorm.apply, (x, weight)).check()
