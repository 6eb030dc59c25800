"""What a second run of a compiled graph may do. It must change nothing, and a collective on one rank would hang."""

import weakref
from typing import Any

import torch

from ..compat.tensors import plain
from ..errors import CannotCheck
from .op import flat, tensors_in
from .op_table import STATISTICS, WAIT, Kind, OpInfo

AT_A_COLLECTIVE = "a collective"
# Libraries whose kernels only compute. Any other may have state of its own, or talk to other ranks.
_PURE = (
    "flash_attn",
    "xformers",
    "liger",
    "bitsandbytes",
    "torchao",
    "torchvision",
    "transformers::",
    "prims",
    "higher_order::triton",
)


class Fence:
    """An op may write only to what another has made since the fence was put up."""

    def __init__(self) -> None:
        self._own: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet()

    def before_op(self, info: OpInfo, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if info.kind is Kind.COLLECTIVE and info.name != WAIT:
            raise CannotCheck(AT_A_COLLECTIVE)
        if info.kind is Kind.FOREIGN and not info.name.startswith(_PURE):
            raise CannotCheck(f"{info.name}, which must not run twice")
        if isinstance(kwargs.get("generator"), torch.Generator):
            raise CannotCheck("an op with a random generator of its own")
        given = dict(zip(info.arguments, args, strict=False)) | kwargs
        written = (*info.written, *STATISTICS * bool(given.get("training") or given.get("use_input_stats")))
        if not all(storage in self._own for storage in _storages([given.get(name) for name in written])):
            raise CannotCheck("a write to one of its inputs")

    def after_op(self, args: tuple[Any, ...], result: Any) -> None:
        self._own |= _storages(flat(result)) - _storages(args)


def _storages(values: Any) -> set[torch.UntypedStorage]:
    return {dense.untyped_storage() for dense in map(plain, tensors_in(values)) if dense is not None}
