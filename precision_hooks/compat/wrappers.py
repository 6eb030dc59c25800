"""A base for tensor subclasses of our own."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

import torch

if TYPE_CHECKING:
    from typing_extensions import Self


class WrapperTensor(torch.Tensor):
    """Has a shape and no memory. A subclass defines `__torch_dispatch__`, and a tracer sees the ops inside that."""

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @classmethod
    def blank(cls, shape: Sequence[int], like: torch.Tensor, *, requires_grad: bool) -> "Self":
        return torch.Tensor._make_wrapper_subclass(
            cls, tuple(shape), dtype=like.dtype, device=like.device, requires_grad=requires_grad
        )

    def __repr__(self) -> str:  # type: ignore[override]
        return f"{type(self).__name__}({tuple(self.shape)}, {self.dtype})"
