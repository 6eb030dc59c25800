"""The float32 counterparts of kernels are torch's own functions, forward and backward."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from precision_hooks.errors import CannotCheck
from precision_hooks.shadow.counterparts import counterpart_of
from precision_hooks.trace.op_table import info_of

LOWER_RIGHT = torch.ones(5, 7, dtype=torch.bool).tril(2)
BIAS = torch.randn(5, 7)


def call(name, **given):
    return counterpart_of(info_of(getattr(torch.ops.aten, name).default))(name, given, [])


@pytest.mark.parametrize(
    ("name", "settings", "mask"),
    [
        ("_scaled_dot_product_efficient_attention", {}, None),
        ("_scaled_dot_product_efficient_attention", {"is_causal": True}, LOWER_RIGHT.tril()),
        ("_scaled_dot_product_cudnn_attention", {"attn_bias": BIAS}, BIAS),
        ("_scaled_dot_product_flash_attention", {"is_causal": True}, LOWER_RIGHT),
        ("_efficient_attention_forward", {"custom_mask_type": 1}, LOWER_RIGHT.tril()),
        ("_efficient_attention_forward", {"custom_mask_type": 2}, LOWER_RIGHT),
        ("_flash_attention_forward", {"is_causal": True, "window_size_left": 1}, LOWER_RIGHT.triu(1)),
    ],
)
def test_attention(name, settings, mask):
    parts = [torch.randn(2, heads, length, 8, requires_grad=True) for heads, length in ((4, 5), (2, 7), (2, 7))]
    expected = F.scaled_dot_product_attention(*parts, mask, scale=0.3, enable_gqa=True)
    seed, lay_out = torch.randn_like(expected), lambda t: t.transpose(1, 2) if "forward" in name else t
    given = dict(zip(("query", "key", "value"), map(lay_out, parts), strict=True), scale=0.3, **settings)
    torch.testing.assert_close(call(name, **given)[0], lay_out(expected))
    found = call(name.removesuffix("_forward") + "_backward", **given, grad_out_=lay_out(seed))
    torch.testing.assert_close(found[:3], list(map(lay_out, torch.autograd.grad(expected, parts, seed))))


def test_sequences_of_different_lengths_are_refused():
    with pytest.raises(CannotCheck, match="different lengths"):
        call(
            "_flash_attention_forward", cum_seq_q=torch.tensor([0, 3]), **dict.fromkeys(("query", "key", "value"), BIAS)
        )


@pytest.mark.parametrize(("mode", "make"), [(1, nn.RNN), (2, nn.LSTM), (3, nn.GRU)])
def test_cudnns_rnns(mode, make):
    rnn, x = make(3, 4, 2, bidirectional=True, batch_first=True), torch.randn(2, 5, 3, requires_grad=True)
    expected, state, weights = rnn(x)[0], torch.zeros(4, 2, 4), list(rnn.parameters())
    given = {"input": x, "weight": weights, "weight_stride0": 4, "hx": state, "cx": state if mode == 2 else None}
    given |= {
        "mode": mode,
        "num_layers": 2,
        "batch_first": True,
        "dropout": 0.0,
        "bidirectional": True,
        "batch_sizes": [],
    }
    torch.testing.assert_close(call("_cudnn_rnn", **given)[0], expected)
    found = call("_cudnn_rnn_backward", **given, grad_output=expected.detach(), grad_hy=None, grad_cy=None)
    torch.testing.assert_close((found[0], *found[3:]), torch.autograd.grad(expected, (x, *weights), expected))


def test_cudnns_batch_norm():
    norm, x, seed = nn.BatchNorm1d(3), torch.randn(8, 3, requires_grad=True), torch.randn(8, 3)
    found = call("cudnn_batch_norm_backward", input=x, grad_output=seed, weight=norm.weight, epsilon=norm.eps)
    torch.testing.assert_close(found, list(torch.autograd.grad(norm(x), (x, norm.weight, norm.bias), seed)))


def test_attention_backward_takes_the_merged_output_and_log_sum_exp_of_a_ring():
    query, key, value = (torch.randn(1, 2, 8, 4, requires_grad=True) for _ in range(3))
    out = F.scaled_dot_product_attention(query, key, value)
    seed, log_sum = torch.randn_like(out), (query @ key.mT / 2).logsumexp(-1)
    expected = torch.autograd.grad(out, (query, key), seed)
    given = {"query": query, "out": out, "logsumexp": log_sum, "grad_out": seed}
    with torch.no_grad():
        chunks = zip(key.chunk(2, 2), value.chunk(2, 2), strict=True)
        parts = [call("_scaled_dot_product_flash_attention_backward", **given, key=k, value=v) for k, v in chunks]
    torch.testing.assert_close((parts[0][0] + parts[1][0], torch.cat([parts[0][1], parts[1][1]], 2)), expected)
