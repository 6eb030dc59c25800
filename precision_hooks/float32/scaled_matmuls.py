"""torch's 8-bit matmuls, which refuse float32 operands, written out."""

from typing import Any

import torch

from ..compat.reruns import arguments_by_name

SCALED_MATMULS = frozenset({"_scaled_mm", "_scaled_mm_v2", "_scaled_grouped_mm", "_scaled_grouped_mm_v2"})


def scaled_matmul(func: Any, args: Any, kwargs: dict[str, Any]) -> torch.Tensor:
    """With a scale for each tensor, row, or block of an unswizzled grid."""
    given = arguments_by_name(func, args, kwargs)
    left, right = args[:2]
    if given.get("offs") is not None or left.dim() != 2 or left.dtype != torch.float32 or given.get("contraction_dim"):
        raise NotImplementedError(f"{func.__name__} has no float32 form for grouped or packed operands")
    result = _scaled(left, given["scale_a"]) @ _scaled(right, given["scale_b"])
    if given.get("bias") is not None:
        result += given["bias"]
    return result if given.get("out") is None else given["out"].copy_(result)


def _scaled(operand: torch.Tensor, scales: Any) -> torch.Tensor:
    for scale in scales if isinstance(scales, list | tuple) else [scales]:
        if scale.numel() == 1:
            operand = operand * scale.float().reshape(())
            continue
        if scale.dtype != torch.float32 or scale.dim() != 2:
            raise NotImplementedError("a scaled matmul has no float32 form for swizzled block scales")
        for dim in range(2):
            if scale.size(dim) > 1:
                scale = scale.repeat_interleave(-(-operand.size(dim) // scale.size(dim)), dim)
                scale = scale.narrow(dim, 0, operand.size(dim))
        operand = operand * scale
    return operand
