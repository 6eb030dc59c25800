"""A model's tensors as they are really stored. Nothing is gathered or copied."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import nn

from ...compat.distributed import FLAT_PARAMETER, Shard, flat_names, shards
from ...compat.walk import Place, is_quantized, packed_as, quantized_as, registered
from ...facts import TensorInfo

_IsTrained = Callable[[str, torch.Tensor], bool]


class LiveTensor(NamedTuple):
    """The fact about a tensor, and the tensor: under FSDP1, perhaps the flat one that it is a part of."""

    fact: TensorInfo
    tensor: torch.Tensor

    @property
    def is_whole(self) -> bool:
        return not flat_names(self.tensor)


def read_tensors(label: str | None, paths: list[Place], is_trained: _IsTrained | None = None) -> list[LiveTensor]:
    behind: dict[int, dict[str, Shard]] = {}
    for shard in shards([place.module for place in paths]):
        behind.setdefault(id(shard.module), {})[shard.key] = shard
    found: dict[object, LiveTensor] = {}
    for prefix, module, classes in paths:
        sharded = behind.get(id(module), {})
        for key, shard in sharded.items():
            if _is_new(found, shard.identity, prefix + key, classes):
                fact = describe(label, prefix + key, classes, shard.tensor, False, is_trained, packed_as(module, key))
                true = {name: getattr(shard, name) for name in ("dtype", "shape", "gathered_as", "is_kept")}
                found[shard.identity] = LiveTensor(replace(fact, **true), shard.tensor)
        for key, tensor, is_buffer in registered(module):
            if key not in sharded and key != FLAT_PARAMETER and _is_new(found, id(tensor), prefix + key, classes):
                found[id(tensor)] = LiveTensor(
                    describe(label, prefix + key, classes, tensor, is_buffer, is_trained, packed_as(module, key)),
                    tensor,
                )
    return list(found.values())


def read_named(named: Iterable[tuple[str, torch.Tensor]]) -> Iterator[TensorInfo]:
    """The same for bare pairs of name and tensor, where only the names tell of wrappers."""
    found: dict[object, LiveTensor] = {}
    for name, tensor in named:
        prefix = name.removesuffix(FLAT_PARAMETER)
        parts = [prefix + part for part in flat_names(tensor)] or [name]
        for at, part in enumerate(parts):
            if _is_new(found, (id(tensor), at), part, frozenset()):
                found[id(tensor), at] = LiveTensor(describe(None, part, frozenset(), tensor, False, None), tensor)
    return (live.fact for live in found.values())


def describe(
    label: str | None,
    name: str,
    classes: frozenset[type],
    tensor: torch.Tensor,
    is_buffer: bool,
    is_trained: _IsTrained | None,
    packed: str = "",
) -> TensorInfo:
    shape = None
    if not nn.parameter.is_lazy(tensor) and not tensor.is_nested:
        shape = tuple(getattr(tensor, "ds_shape", tensor.shape))  # ZeRO-3 leaves an empty tensor in its place
    trained = tensor.requires_grad and is_trained is not None and is_trained(name, tensor)
    kind = quantized_as(tensor) if is_quantized(tensor) else packed
    return TensorInfo(
        label, (name,), classes, tensor.dtype, shape, is_buffer, bool(kind), tensor.requires_grad, trained, kind
    )


def _is_new(found: dict[object, LiveTensor], identity: object, name: str, classes: frozenset[type]) -> bool:
    """If the tensor is known already, it gains this name."""
    if (live := found.get(identity)) is not None and name not in live.fact.names:
        fact = replace(live.fact, names=(*live.fact.names, name), classes=classes.union(live.fact.classes))
        found[identity] = LiveTensor(fact, live.tensor)
    return live is None
