"""Kernels that only a GPU, or a CPU with native bfloat16, has. Each computes in float32 and rounds its results once."""

import warnings
from contextlib import contextmanager

import torch
import torch.nn.functional as F
from torch.utils._pytree import tree_map_only

from tests.support import BF16, FP32


@contextmanager
def kernels(**functions):
    with torch.library._scoped_library("aten", "IMPL") as library, warnings.catch_warnings():
        warnings.simplefilter("ignore")
        for name, function in functions.items():
            library.impl(name, function, "CPU")
        yield


def cast(tree, old, new):
    return tree_map_only(torch.Tensor, lambda tensor: tensor.to(new) if tensor.dtype == old else tensor, tree)


def onednn_lstm():
    def widened(name):
        original = torch.library.get_kernel(f"aten::{name}", "CPU")

        def kernel(*args):
            result = original.call_boxed(torch.DispatchKeySet(torch.DispatchKey.CPU), *cast(args, BF16, FP32))
            return result if "backward" in name else cast(result, FP32, args[0].dtype)

        return kernel

    return kernels(**{name: widened(name) for name in ("mkldnn_rnn_layer", "mkldnn_rnn_layer_backward")})


def flash_attention():
    """CUDA's, for which `is_causal` counts from the lower right corner."""

    def forward(query, key, value, dropout_p=0.0, is_causal=False, return_debug_mask=False, *, scale=None):
        assert query.dtype != FP32
        rows, columns = query.size(-2), key.size(-2)
        mask = torch.ones(rows, columns, dtype=torch.bool).tril(columns - rows) if is_causal else None
        result = F.scaled_dot_product_attention(*cast((query, key, value), BF16, FP32), mask, dropout_p, scale=scale)
        spare = [torch.zeros(0) for _ in range(6)]
        return result.to(query.dtype), *spare[:3], rows, columns, *spare[3:]

    return kernels(_scaled_dot_product_flash_attention=forward)
