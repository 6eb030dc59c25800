"""Which op first made the inf or NaN that reached a loss or a gradient.

Each result is boiled down to two numbers, which stay on the device unless they are asked for.
"""

import functools
import math
from collections.abc import Container
from typing import Any, NamedTuple

import torch

from ..compat.graph import latest_node_number, node_number, nodes
from ..compat.tensors import is_weight, norms, plain, storage_id
from ..facts import Site
from ..policy.precision import HALF
from ..trace.tracer import Op
from .finite import spoiled
from .lowered import LOWERED_OPS

_FLOATS = (*HALF, torch.float32, torch.float64)
_NEVER_MAKE_MASKS = LOWERED_OPS | {"log", "log2", "log10", "log1p", "div"}


class Origin(NamedTuple):
    op: str  # empty where the values came from outside the trace
    site: Site
    size: int = 1  # of the result


class _Record(NamedTuple):
    origin: Origin
    lowest: torch.Tensor
    highest: torch.Tensor
    parents: list[int]
    storage: int


class ForwardTrace:
    def __init__(self) -> None:
        self.by_node: dict[int, Origin] = {}  # the op that made each node of the graph, by the node's number
        self._records: list[_Record] = []
        self._writers: dict[int, int] = {}  # storage: the record of the op that last wrote to it

    def __len__(self) -> int:
        return len(self._records)

    def add(self, op: Op, site: Site) -> None:
        if (result := plain(op.result[0] if isinstance(op.result, tuple) and op.result else op.result)) is None:
            return
        if result.dtype not in _FLOATS or "empty" in op.name or "::" in op.name:
            self._writers.pop(storage_id(result), None)
            return
        parents = []
        for argument in () if op.name.endswith("_like") or op.name.startswith("new_") else op.args:
            for tensor in map(plain, argument if type(argument) is list else (argument,)):
                if tensor is None or tensor.dtype not in _FLOATS:
                    continue
                if (storage := storage_id(tensor)) not in self._writers:
                    if storage == storage_id(result) or is_weight(tensor):
                        continue
                    self._record(Origin("", site, tensor.numel()), tensor, [])
                parents.append(self._writers[storage])
        self.by_node.setdefault(latest_node_number(), origin := Origin(op.name, site, result.numel()))
        self._record(origin, result, parents)

    def origin_of(self, loss: torch.Tensor, buffers: Container[int]) -> Origin | None:
        """Follow the bad values upstream. Minus infinity counts only if arithmetic made it, since masks hold it.

        `buffers` are storages. The op that reads a bad one is blamed, as for a bad weight.
        """
        origins: list[int | None] = []
        for at, record in enumerate(self._records):
            inherited = min((origin for p in record.parents if (origin := origins[p]) is not None), default=None)
            if not record.origin.op and record.storage in buffers:
                origins.append(None)
            elif not record.highest.item() < math.inf:
                origins.append(at if inherited is None else inherited)
            elif record.lowest.item() == -math.inf:
                origins.append(at if inherited is None and record.origin.op in _NEVER_MAKE_MASKS else inherited)
            else:
                origins.append(None)
        last = self._writers.get(storage_id(loss))
        found = origins[last] if last is not None else next((o for o in reversed(origins) if o is not None), None)
        return None if found is None else self._records[found].origin

    def _record(self, origin: Origin, tensor: torch.Tensor, parents: list[int]) -> None:
        self._writers[storage := storage_id(tensor)] = len(self._records)
        self._records.append(_Record(origin, *torch.aminmax(tensor), parents, storage))


class BackwardTrace:
    """Hooks on the nodes of one graph. They go with it."""

    def __init__(self, loss: torch.Tensor, forward: dict[int, Origin]) -> None:
        self._edges: list[tuple[tuple[Origin, int, int | None], torch.Tensor]] = []  # in the order in which they ran
        self._handles = []
        for node in nodes([loss]):
            if targets := [
                None if hasattr(n, "variable") or n is None else node_number(n) for n, _ in node.next_functions
            ]:
                origin = forward.get(number := node_number(node)) or Origin(node.name(), Site(None, ""))
                self._handles.append(node.register_hook(functools.partial(self._note, origin, number, targets)))

    def origin(self) -> Origin | None:
        """The first node whose bad result reached a parameter. One that a mask has stopped on the way is harmless."""
        self.close()
        inherited: dict[int, Origin] = {}
        for origin, source, target in spoiled(self._edges):
            if target is None:
                return inherited.get(source, origin)
            inherited.setdefault(target, inherited.get(source, origin))
        return None

    def close(self) -> None:
        while self._handles:
            self._handles.pop().remove()

    def _note(self, origin: Origin, source: int, targets: list[int | None], results: Any, given: Any) -> None:
        for target, gradient in zip(targets, map(plain, results), strict=False):
            if gradient is not None and gradient.dtype in _FLOATS:
                self._edges.append(((origin, source, target), norms([gradient.detach()])[0]))
