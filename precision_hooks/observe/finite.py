"""Whether tensors hold inf or NaN: as a flag that is read without waiting, or by a full look that waits."""

import math
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple, TypeVar

import torch

from ..compat.tensors import norms, plain, sparse_parts
from ..facts import Key, TensorInfo
from .model.inventory import Inventory
from .optimizer.simulator import innermost
from .samples import Later

_HAVE_INF = frozenset({torch.float16, torch.bfloat16, torch.float32, torch.float64, torch.complex64, torch.complex128})
_Label = TypeVar("_Label")


class Flag:
    """Whether all of some numbers, which may still be on their devices, are finite."""

    def __init__(self, numbers: Iterable[torch.Tensor]) -> None:
        self._is_finite = True
        self._unread: list[Later | torch.Tensor] = []
        for number in numbers:
            if number.is_cpu:
                self._is_finite = self._is_finite and math.isfinite(number.item())
            else:  # other devices cannot copy in the background
                self._unread.append(Later(number) if number.device.type in ("cuda", "xpu", "npu") else number)

    @classmethod
    def of(cls, tensors: Iterable[torch.Tensor | None]) -> "Flag":
        """One fused norm for each device and dtype. Values whose squares are beyond float32 count as infinite."""
        groups: dict[object, list[torch.Tensor]] = {}
        for tensor in tensors:
            if (values := _values(tensor)) is not None:
                groups.setdefault((values.device, values.dtype), []).append(values)
        return cls(torch.stack(norms(group)).sum() for group in groups.values())

    @classmethod
    def largest_of(cls, tensors: Iterable[torch.Tensor]) -> "Flag":
        """For weights, where minus infinity may be meant, as in a table of forbidden transitions."""
        groups: dict[object, list[torch.Tensor]] = {}
        for values in map(_values, tensors):
            if values is not None and not values.is_complex():
                groups.setdefault((values.device, values.dtype), []).append(values.amax())
        return cls(torch.stack(group).amax() for group in groups.values())

    def get(self, *, wait: bool) -> bool | None:
        """None if the answer has not arrived."""
        while self._unread:
            number = self._unread[-1]
            if (value := number.get(wait=wait) if isinstance(number, Later) else number if wait else None) is None:
                return None
            self._is_finite = self._is_finite and math.isfinite(value.item())
            self._unread.pop()
        return self._is_finite


def spoiled(labelled: Iterable[tuple[_Label, Any]], *, masks_pass: bool = False) -> list[_Label]:
    """The labels of the tensors that hold NaN or inf. With `masks_pass`, minus infinity does not count."""
    labels: list[_Label] = []
    groups: dict[object, dict[int, torch.Tensor]] = {}
    for label, tensor in labelled:
        if (values := _values(tensor)) is not None and values.untyped_storage().size():  # FSDP frees it under a view
            values = torch.view_as_real(values.resolve_conj()) if values.is_complex() else values
            end = values.amax() if masks_pass else torch.stack(torch.aminmax(values)).abs().amax()
            groups.setdefault((values.device, values.dtype), {})[len(labels)] = end
            labels.append(label)
    read = (zip(ends, torch.stack([*ends.values()]).tolist(), strict=True) for ends in groups.values())
    return [labels[at] for at in sorted(at for pairs in read for at, largest in pairs if not largest < math.inf)]


class Damage(NamedTuple):
    """The tensors that outlast a step, and hold inf or NaN."""

    weights: list[TensorInfo]
    statistics: list[TensorInfo]
    state: list[TensorInfo]  # the parameters whose optimizer state does


def bad_buffers(inventory: Inventory) -> list[TensorInfo]:
    return spoiled((held for held in inventory.held if held.fact.is_buffer and held.fact.is_float), masks_pass=True)


def bad_weights(inventory: Inventory) -> list[TensorInfo]:
    floats = (held for held in inventory.parameters() if not held.fact.is_quantized)
    return spoiled(((fact, getattr(tensor, "ds_tensor", tensor)) for fact, tensor in floats), masks_pass=True)


def find_damage(inventory: Inventory, meant: set[Key]) -> Damage:
    """`meant` are buffers that began with such values, as a quantizer's range does."""
    statistics = [fact for fact in bad_buffers(inventory) if fact.key not in meant]
    state = {fact.key: fact for fact in spoiled(_optimizer_state(inventory), masks_pass=True)}
    return Damage(bad_weights(inventory), statistics, list(state.values()))


def _optimizer_state(inventory: Inventory) -> Iterator[tuple[TensorInfo, torch.Tensor]]:
    facts = {id(tensor): fact for fact, tensor in inventory.parameters()}
    for optimizer in inventory.optimizers:
        for parameter, state in getattr(innermost(optimizer), "state", {}).items():
            for value in state.values() if id(parameter) in facts and isinstance(state, dict) else ():
                if isinstance(value, torch.Tensor) and value.dim():
                    yield facts[id(parameter)], value


def _values(tensor: torch.Tensor | None) -> torch.Tensor | None:
    if tensor is None:
        return None
    values = plain(sparse_parts(tensor)[1] if tensor.is_sparse else tensor)
    return values if values is not None and values.dtype in _HAVE_INF else None
