"""Which layers compute in fp8, and which could. It imports neither torchao nor Transformer Engine."""

from importlib.util import find_spec
from typing import NamedTuple

from torch import nn

from ..compat.walk import derives_from, registered

_TILE = 16  # fp8 kernels need both sizes of a weight to be multiples of this


class Obstacle(NamedTuple):
    """What keeps a layer out of fp8."""

    reason: str
    cure: str  # empty if there is none


def is_fp8_class(cls: type) -> bool:
    """Whether modules of this class are torchao's or Transformer Engine's fp8 layers."""
    return is_torchao_class(cls) or is_transformer_engine_class(cls)


def is_torchao_class(cls: type) -> bool:
    return derives_from(cls, "Float8Linear")


def is_transformer_engine_class(cls: type) -> bool:
    return derives_from(cls, "TransformerEngineBaseModule")


def has_packed_fp4_weight(module: nn.Module) -> bool:
    """Whether its weight is one of torchao's NVFP4 or MXFP4 tensors, which hold two values in each byte."""
    weight = next((tensor for key, tensor, _ in registered(module) if key == "weight"), None)
    if weight is None or type(weight) is nn.Parameter:
        return False
    return "FP4" in type(weight).__name__ or "float4" in str(getattr(weight, "elem_dtype", ""))


def has_fp8_library() -> bool:
    return any(find_spec(name) is not None for name in ("torchao", "transformer_engine"))


def why_not_convertible(module: nn.Module) -> str:
    """Why torchao's conversion passes this layer by, or nothing if it can take it."""
    obstacle = obstacle_to_conversion(module)
    return obstacle.reason if obstacle else ""


def obstacle_to_conversion(module: nn.Module) -> Obstacle | None:
    if has_packed_fp4_weight(module):
        return Obstacle("its weights are packed in 4 bits, and widened for the matmul", "")
    if isinstance(module, nn.Linear):
        if module.in_features % _TILE or module.out_features % _TILE:
            reason = f"its size, {module.in_features:,} by {module.out_features:,}, is no multiple of {_TILE}"
            return Obstacle(reason, f"pad the sizes of these layers to multiples of {_TILE}")
        return None
    kind = type(module).__name__
    if hasattr(module, "kernel_size") or isinstance(module, nn.RNNBase):
        return Obstacle(f"it is a {kind}, and no nn.Linear", "")
    if any(weight.dim() == 3 for weight in module.parameters(recurse=False)):
        cure = "convert the experts with torchao.prototype.moe_training, or make an nn.Linear of each"
        return Obstacle("its experts are in one tensor, and not in an nn.Linear each", cure)
    return Obstacle(f"it is a {kind}, and no nn.Linear", f"replace each {kind} with nn.Linear layers before converting")
