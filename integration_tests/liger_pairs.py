"""Liger's kernels against transformers' own code, in Triton's interpreter. It prints each pair's result as JSON."""

import copy
import json
import os

os.environ["TRITON_INTERPRET"] = "1"

import numpy
import torch
import torch.nn.functional as F
import triton.language as tl
from liger_kernel.ops import geglu, rms_norm
from liger_kernel.ops import layer_norm as liger_layer_norm
from liger_kernel.ops.cross_entropy import LigerCrossEntropyFunction
from liger_kernel.ops.geglu import LigerGELUMulFunction
from liger_kernel.ops.layer_norm import LigerLayerNormFunction
from liger_kernel.ops.rms_norm import LigerRMSNormFunction
from liger_kernel.ops.rope import LigerRopeFunction
from liger_kernel.ops.swiglu import LigerSiLUMulFunction
from triton.runtime import interpreter

from integration_tests.parity_pairs import IDS, attention_with, model_of, replace_forward
from precision_hooks import compare_implementations

# The interpreter lacks CUDA's libdevice, from which Liger takes these two functions.
rms_norm.rsqrt = liger_layer_norm.rsqrt = lambda x: 1 / tl.sqrt(x)
geglu.tanh = lambda x: 2 / (1 + tl.exp(-2 * x)) - 1
convert_argument = interpreter._implicit_cvt


def convert_floats_too(value):
    """As compiled kernels get them. The interpreter leaves them as Python's, which have no `.to`."""
    if isinstance(value, float):
        return tl.tensor(interpreter.TensorHandle(numpy.array([value], numpy.float32), tl.float32), tl.float32)
    return convert_argument(value)


interpreter._implicit_cvt = convert_floats_too
DTYPE = torch.float16  # the interpreter computes with NumPy, which has no bfloat16


def llama(epsilon=1e-6, offset=0.0, product=LigerSiLUMulFunction):
    reference = model_of("llama", DTYPE)
    candidate = copy.deepcopy(reference)
    layer = candidate.model.layers[1]
    replace_forward(layer.input_layernorm, lambda m, x: LigerRMSNormFunction.apply(x, m.weight, epsilon, offset))
    replace_forward(layer.mlp, lambda m, x: m.down_proj(product.apply(m.gate_proj(x), m.up_proj(x))))
    attention_with(candidate, rotate=LigerRopeFunction.apply)
    return reference, candidate, (IDS,)


def leaves(*shapes):
    return [torch.randn(shape).to(DTYPE).requires_grad_() for shape in shapes]


def layer_norm():
    return (
        lambda x, weight, bias: F.layer_norm(x, (64,), weight, bias, 1e-5),
        lambda x, weight, bias: LigerLayerNormFunction.apply(x, weight, bias, 1e-5),
        leaves((16, 64), 64, 64),
    )


def cross_entropy(smoothing=0.0):
    return (
        lambda logits, labels: F.cross_entropy(logits.float(), labels),
        lambda logits, labels: LigerCrossEntropyFunction.apply(logits * 1, labels, None, -100, 0.0, smoothing)[
            0
        ].float(),
        [*leaves((16, 96)), torch.arange(16)],
    )


PAIRS = {
    "llama": llama,
    "layer_norm": layer_norm,
    "cross_entropy": cross_entropy,
    "wrong_epsilon": lambda: llama(epsilon=1e-4),
    "gemmas_offset": lambda: llama(offset=1.0),
    "geglu_for_swiglu": lambda: llama(product=LigerGELUMulFunction),
    "smoothed_labels": lambda: cross_entropy(0.01),
}

if __name__ == "__main__":
    for name, make in PAIRS.items():
        torch.manual_seed(0)
        parity = compare_implementations(*make())
        print(json.dumps([name, parity.verdict, parity.first, parity.float32_gap, str(parity)]))
