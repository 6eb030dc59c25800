"""The 16-bit tensors of a module that computes in float32, over the length of one call."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from ..compat.walk import registry
from ..policy.formats import is_16_bit


@dataclass(eq=False)
class TensorRef:
    """Where a tensor is registered. Reading its dtype from there keeps the casts right after a later `model.to`."""

    module: nn.Module
    key: str
    is_buffer: bool
    last_dtype: torch.dtype  # for when it is gone, as after pruning

    def get(self) -> Any:
        table = registry(self.module, self.is_buffer)
        return table[self.key] if self.key in table else vars(self.module).get(self.key)  # FSDP1's views are there

    def dtype(self) -> torch.dtype:
        tensor = self.get()
        return self.last_dtype if tensor is None else tensor.dtype


class OwnTensors:
    """Keeps a module's 16-bit tensors in the dtype that they are stored in, whatever the call assigns to them.

    With `stand_ins`, reading a parameter gives a float32 copy. That is for code that `Promotion` cannot reach: the
    backward pass of an autograd Function, or a check of dtypes in Python.
    """

    def __init__(self, refs: list[TensorRef], *, stand_ins: bool) -> None:
        self._narrow = [(ref, ref.dtype()) for ref in refs if ref.get() is not None and is_16_bit(ref.dtype())]
        self._stand_ins = []
        for ref, _ in self._narrow if stand_ins else ():
            state = vars(ref.module)
            original = getattr(ref.module, ref.key)
            if not ref.is_buffer and is_16_bit(original.dtype):
                before, covered = original.detach().clone(), state.get(ref.key)
                state[ref.key] = original.float()
                self._stand_ins.append((ref, original, before, covered, state[ref.key]))

    def finish(self) -> None:
        for ref, original, before, covered, stand_in in self._stand_ins:
            # It is compared by value, since a write through `.data` is not counted.
            after = stand_in.detach().to(before.dtype)
            original.data.copy_(torch.where(after == before, original.detach(), after))
            if covered is not None:
                vars(ref.module)[ref.key] = covered
            elif ref.key in vars(ref.module):
                del vars(ref.module)[ref.key]
        for ref, dtype in self._narrow:
            if (tensor := ref.get()) is None or tensor.dtype != torch.float32:
                continue
            if ref.is_buffer:
                setattr(ref.module, ref.key, tensor.to(dtype))
            else:
                tensor.data = tensor.data.to(dtype)
