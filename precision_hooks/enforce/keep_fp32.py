"""Carry chosen tensors through a framework's cast with their exact float32 values."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import nn

from ..compat.distributed import flat_names, ignored_buffers, shards, units
from ..compat.tensors import local
from ..compat.walk import Entry, derives_from, entries, is_quantized, places, registry
from ..options import Options
from ..policy.formats import is_16_bit
from .arguments import CASTABLE


def matching(model: nn.Module, options: Options, *, buffers_only: bool = False) -> list[Entry]:
    return [
        entry
        for entry in entries(model)
        if entry.tensor.dtype in CASTABLE and (entry.is_buffer or not buffers_only)
        if _matches(entry, options) and not (is_quantized(entry.tensor) or flat_names(entry.tensor))
    ]


def in_force(model: nn.Module, options: Options) -> list[Entry]:
    """Under FSDP: the buffers that match, and the parameters that it gathers in float32 for us or for the user."""
    sharded: dict[object, Entry] = {}
    paths = {id(place.module): place for place in places(model)}
    slots, ours = set(), set()
    for shard in shards([place.module for place in paths.values()]):
        slots.add((id(shard.module), shard.key))
        place = paths.get(id(shard.module))
        if place and (shard.is_kept or shard.gathered_as == torch.float32):
            entry = sharded.setdefault(shard.identity, Entry(shard.tensor, False, [], frozenset(), []))
            entry.names.append(place.prefix + shard.key)
            entry.slots.append((shard.module, shard.key))
            entry.classes |= place.classes
            if shard.is_kept:
                ours.add(shard.identity)
    others = [e for e in matching(model, options) if e.is_buffer or slots.isdisjoint((id(m), k) for m, k in e.slots)]
    return [*others, *(entry for key, entry in sharded.items() if key in ours or _matches(entry, options))]


def in_own_groups(model: nn.Module, kept: list[Entry]) -> list[Entry]:
    """Less the parameters that FSDP holds together with others, and so cannot spare from a cast."""
    slots = {(id(module), key) for entry in kept for module, key in entry.slots}
    groups = {(id(shard.module), shard.key): shard.group for shard in shards(list(model.modules()))}
    mixed = {group for slot, group in groups.items() if slot not in slots}
    return [entry for entry in kept if mixed.isdisjoint(groups.get((id(module), key)) for module, key in entry.slots)]


def _matches(entry: Entry, options: Options) -> bool:
    in_fp32_module = options.fp32_modules.match_owner(entry.names, entry.classes)
    return in_fp32_module or options.keep_fp32.match_within(entry.names, entry.classes)


def widen(kept: list[Entry], optimizers: Iterable[Any] = ()) -> list[Entry]:
    """Cast up the tensors that came in already rounded, with any optimizer state that they have. Returns them."""
    narrow = [entry for entry in kept if is_16_bit(entry.tensor.dtype)]
    for entry in narrow:
        dtype = entry.tensor.dtype
        _put(entry, entry.tensor.data.float())
        for optimizer in optimizers:
            state = getattr(optimizer, "state", {}).get(entry.tensor, {})
            state.update({k: v.float() for k, v in state.items() if getattr(v, "dtype", None) == dtype})
    return narrow


def leave_fp8_all_gather(kept: list[Entry]) -> None:
    """torchao wraps a weight so that FSDP gathers it in 8 bits. It becomes plain again, and stays the same object."""
    for entry in kept:
        weight: Any = entry.tensor
        if derives_from(type(weight), "WeightWithDynamicFloat8CastTensor"):
            values = getattr(weight, weight.__tensor_flatten__()[0][0])
            torch.utils.swap_tensors(weight, nn.Parameter(values.detach(), weight.requires_grad))


def is_lost_on_reload(model: nn.Module, kept: list[Entry]) -> bool:
    """`save_pretrained` writes the first parameter's dtype in the config, and `from_pretrained` casts all to that."""
    ours, modules = {id(entry.tensor) for entry in kept}, [place.module for place in places(model)]
    classes = set(map(type, modules))
    if any(derives_from(cls, "PeftModel") for cls in classes):  # it saves and loads its adapters by themselves
        return False
    pretrained = {cls for cls in classes if derives_from(cls, "PreTrainedModel")}
    weights = next(([p for p in m.parameters() if p.is_floating_point()] for m in modules if type(m) in pretrained), [])
    return any(id(weight) in ours for weight in weights) and is_16_bit(weights[0].dtype)


class Stash:
    """The tensors' own float32 storage, held across a cast that gives them new storage."""

    def __init__(self, kept: list[Entry]) -> None:
        self._saved = [(entry, entry.tensor.data) for entry in kept]

    def restore(self) -> None:
        for entry, data in self._saved:
            module, key = entry.slots[0]
            now = dict(registry(module, entry.is_buffer).items()).get(key)  # TorchScript's table has no `get`
            if now is not None and is_16_bit(now.dtype):
                entry.tensor = now
                has_values = not (data.is_meta or nn.parameter.is_lazy(now)) and data.shape == now.shape
                _put(entry, data.to(now.device) if has_values else now.data.float())


def spare_buffers_from_fsdp1(model: nn.Module, kept: list[Entry]) -> None:
    """FSDP1 casts buffers at the first forward pass, except those on each unit's list."""
    slots = {(id(module), key) for entry in kept if entry.is_buffer for module, key in entry.slots}
    for unit in units((place.module for place in places(model)), 1) if slots else ():
        for entry in entries(unit):
            if any((id(module), key) in slots for module, key in entry.slots):
                ignored_buffers(unit).update(entry.names)


def _put(entry: Entry, data: torch.Tensor) -> None:
    """A parameter stays the same object, since an optimizer may hold it."""
    if entry.is_buffer and not nn.parameter.is_lazy(entry.tensor):
        entry.tensor = data
        for module, key in entry.slots:
            registry(module, True)[key] = data
        return
    if local(data) is not data:  # a DTensor does not follow its `.data`
        torch.utils.swap_tensors(entry.tensor, nn.Parameter(data, entry.tensor.requires_grad))
        return
    entry.tensor.data = data
    if entry.tensor.grad is not None:
        entry.tensor.grad = entry.tensor.grad.float()
