"""Whether tensors hold inf or NaN: as a flag that is read without waiting, or by a full look that waits."""

import math
import time
from collections.abc import Container, Iterable, Iterator
from typing import Any, NamedTuple, TypeVar

import torch

from ..compat.distributed import own_part
from ..compat.tensors import norms, plain, sparse_parts
from ..facts import Key, TensorInfo
from ..policy.devices import Device
from ..util.readback import Readback
from .model.inventory import Inventory
from .optimizer.simulator import innermost

_HAVE_INF = frozenset({torch.float16, torch.bfloat16, torch.float32, torch.float64, torch.complex64, torch.complex128})
_PATIENCE = 2.0  # seconds: a forward pass's queued kernels take less
_Label = TypeVar("_Label")


def all_finite(flag: Readback, *, wait: bool) -> bool | None:
    """None if the answer has not arrived."""
    values = flag.get(wait=wait)
    return None if values is None else math.isfinite(sum(values))


def is_responsive(device: Device) -> bool:
    """Whether it finishes its queued work soon. After an error it may be broken, or stuck in a collective."""
    deadline = time.monotonic() + _PATIENCE
    try:
        flag = Readback(torch.zeros((), device=str(device)))
        while flag.poll() is None and time.monotonic() < deadline:
            time.sleep(0.01)
        return flag.poll() is not None
    except RuntimeError:
        return False


def norm_flag(tensors: list[Any]) -> Readback:
    """One fused norm for each device and dtype. Values whose squares are beyond float32 count as infinite."""
    kinds = {(type(tensor), tensor.dtype, tensor.device, tensor.layout) for tensor in tensors}
    is_uniform = len(kinds) == 1 and kinds.pop()[::3] == (torch.Tensor, torch.strided) and tensors[0].dtype in _HAVE_INF
    flag = Readback()
    for group in [tensors] if is_uniform else _grouped(tensors):  # this runs at every step
        flag.add(sum(map(float, norms(group))) if group[0].is_cpu else torch.stack(norms(group)).sum())
    return flag


def gradients_of(optimizer: Any) -> list[torch.Tensor]:
    return [grad for group in optimizer.param_groups for p in group["params"] if (grad := p.grad) is not None]


def maximum_flag(tensors: Iterable[torch.Tensor]) -> Readback:
    """For weights, where minus infinity may be meant, as in a table of forbidden transitions."""
    real = (group for group in _grouped(tensors) if not group[0].is_complex())
    return Readback(*(torch.stack([values.amax() for values in group]).amax() for group in real))


def non_finite(labelled: Iterable[tuple[_Label, Any]], *, masks_pass: bool = False) -> list[_Label]:
    """The labels of the tensors that hold NaN or inf. With `masks_pass`, minus infinity does not count."""
    labels, ends = [], Readback()
    for label, tensor in labelled:
        if (values := _values(tensor)) is not None and values.untyped_storage().size():  # FSDP frees it under a view
            values = torch.view_as_real(values.resolve_conj()) if values.is_complex() else values
            ends.add(values.amax() if masks_pass else torch.stack(torch.aminmax(values)).abs().amax())
            labels.append(label)
    return [label for label, largest in zip(labels, ends.wait(), strict=True) if not largest < math.inf]


class Damage(NamedTuple):
    """The tensors that outlast a step, and hold inf or NaN."""

    weights: list[TensorInfo]
    statistics: list[TensorInfo]
    state: list[TensorInfo]  # the parameters whose optimizer state does


def bad_buffers(inventory: Inventory) -> list[TensorInfo]:
    return non_finite(
        (live for live in inventory.tensors if live.fact.is_buffer and live.fact.is_float), masks_pass=True
    )


def bad_weights(inventory: Inventory, exempt: Container[Key] = ()) -> list[TensorInfo]:
    """A flat parameter of FSDP1's may hold packed weights beside others."""
    packed = {id(tensor) for fact, tensor in inventory.parameters() if fact.is_quantized}
    floats = (live for live in inventory.parameters() if id(live.tensor) not in packed and live.fact.key not in exempt)
    return non_finite(((fact, own_part(tensor)) for fact, tensor in floats), masks_pass=True)


def find_damage(inventory: Inventory, exempt: Container[Key]) -> Damage:
    statistics = [fact for fact in bad_buffers(inventory) if fact.key not in exempt]
    state = {fact.key: fact for fact in non_finite(_optimizer_state(inventory), masks_pass=True)}
    return Damage(bad_weights(inventory, exempt), statistics, list(state.values()))


def _optimizer_state(inventory: Inventory) -> Iterator[tuple[TensorInfo, torch.Tensor]]:
    facts = {id(tensor): fact for fact, tensor in inventory.parameters()}
    for optimizer in inventory.optimizers:
        for parameter, state in getattr(innermost(optimizer), "state", {}).items():
            for value in state.values() if id(parameter) in facts and isinstance(state, dict) else ():
                if isinstance(value, torch.Tensor) and value.dim():
                    yield facts[id(parameter)], value


def _grouped(tensors: Iterable[torch.Tensor | None]) -> Iterable[list[torch.Tensor]]:
    groups: dict[object, list[torch.Tensor]] = {}
    for values in map(_values, tensors):
        if values is not None:
            groups.setdefault((values.device, values.dtype), []).append(values)
    return groups.values()


def _values(tensor: torch.Tensor | None) -> torch.Tensor | None:
    if tensor is None:
        return None
    values = plain(sparse_parts(tensor)[1] if tensor.is_sparse else tensor)
    return values if values is not None and values.dtype in _HAVE_INF else None
