"""The ops that autocast lowers to 16 bits, by ATen's names on every backend."""

import torch

from ..trace.tracer import Op

_WITH_BIAS = {"addmm", "baddbmm", "addbmm"}
_PRODUCTS = {"mm", "bmm", "linear", "matmul", "_grouped_mm"} | {
    f"_scaled{g}_mm{v}" for g in ("", "_grouped") for v in ("", "_v2")
}
_CONVOLUTIONS = {"convolution", "_convolution"}
_RNNS = {"mkldnn_rnn_layer", "_cudnn_rnn", "miopen_rnn", "_lstm_mps"}
_ATTENTIONS = {
    *(f"_scaled_dot_product_{kind}_attention" for kind in ("flash", "efficient", "cudnn")),
    *(f"_scaled_dot_product_{kind}" for kind in ("flash_attention_for_cpu", "attention_math_for_mps")),
    *("_scaled_dot_product_fused_attention_overrideable", "_flash_attention_forward", "_efficient_attention_forward"),
}
LOWERED_OPS = frozenset(_WITH_BIAS | _PRODUCTS | _CONVOLUTIONS | _RNNS | _ATTENTIONS)


def work_of(op: Op, result: torch.Tensor) -> int:
    """Multiply-adds, roughly: the result's size, times the number of terms in each of its values."""
    first = op.args[op.name in _WITH_BIAS]
    if first.is_nested:
        return result.numel()
    if op.name in _CONVOLUTIONS:
        return result.numel() * int(op.args[1].shape[1:].numel())
    if op.name in _ATTENTIONS:
        return result.numel() * 2 * int(op.args[1].size(-2))
    return result.numel() * int(first.size(-1)) * (8 if op.name in _RNNS else 1)
