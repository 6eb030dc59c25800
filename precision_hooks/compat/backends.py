"""The private side of torch's backends."""

import torch


def fp32_precision(backend: str, op: str) -> str:
    """`torch.backends.<backend>.<op>.fp32_precision`. It is read at every step, and the private getter is quicker."""
    read = getattr(torch._C, "_get_fp32_precision_getter", None)
    return str(read(backend, op) if read else getattr(getattr(torch.backends, backend), op).fp32_precision)


def onednn_supports(name: str) -> bool:
    return bool(
        torch.ops.mkldnn._is_mkldnn_bf16_supported() if name == "bf16" else torch.ops.mkldnn._is_mkldnn_fp16_supported()
    )
