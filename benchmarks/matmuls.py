"""On a CPU without native bf16, torch's 16-bit matmuls are so slow that they would hide our cost."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch.utils._pytree import tree_map_only

from precision_hooks import verify_bf16_support

_ATTENTION = "_scaled_dot_product_flash_attention_for_cpu"
_PRODUCTS = ("mm", "addmm", "bmm", "baddbmm", "mm.out", "addmm.out", "bmm.out", "convolution", "convolution_backward")
_KERNELS = (*_PRODUCTS, _ATTENTION, f"{_ATTENTION}_backward")
_LIBRARY = torch.library.Library("aten", "IMPL")


@functools.cache
def speed_up_emulated() -> bool:
    """For the rest of the process, they compute in float32 and round their results. Returns whether they now do."""
    is_emulated = not verify_bf16_support("cpu") and hasattr(torch.library, "get_kernel")  # older torch stays slow
    for name in _KERNELS if is_emulated else ():
        _LIBRARY.impl(name, _through_float32(name), "CPU")
    return is_emulated


def _through_float32(name: str) -> Callable[..., Any]:
    original, keys = torch.library.get_kernel(f"aten::{name}", "CPU"), torch.DispatchKeySet(torch.DispatchKey.CPU)

    def kernel(*args: Any, **kwargs: Any) -> Any:
        if (dtype := args[0].dtype).itemsize != 2:
            return original.call_boxed(keys, *args, **kwargs)
        out = kwargs.get("out")
        args, kwargs = tree_map_only(torch.Tensor, torch.Tensor.float, (args, kwargs))
        result = original.call_boxed(keys, *args, **kwargs)
        if name == _ATTENTION:
            return result[0].to(dtype), result[1]
        return tree_map_only(torch.Tensor, lambda each: each.to(dtype), result) if out is None else out.copy_(result)

    return kernel
