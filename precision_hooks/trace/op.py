"""One call of an op, as listeners see it."""

from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import Any

import torch
from torch.utils.flop_counter import flop_registry

from ..compat.dispatch import callers_autocast
from ..facts import Site
from ..policy.formats import Format
from .op_table import RNNS, Kind, OpInfo

_SEQUENCES = (list, tuple)  # made once: `list | tuple` would build a union for each argument
_PLAIN_PRODUCTS = frozenset({"mm", "bmm", "addmm", "baddbmm"})


class Phase(Enum):
    FORWARD = auto()
    BACKWARD = auto()
    RECOMPUTE = auto()  # of a checkpoint, inside the backward pass


@dataclass(eq=False)
class Replay:
    """One eager run of a compiled graph, beside the real one."""

    is_exact: bool  # the real one rounds where it does
    # For each real output, by its node: where the graph's numbers hold its distance from the shadow, the replay's
    # distance from the shadow, and theirs from each other. Each begins with the gap and the size.
    distances: dict[int, tuple[slice, slice, slice]] = field(default_factory=dict)


@dataclass(slots=True, eq=False)
class Node:
    """What the op graph keeps of an op. It holds no tensor and no frame."""

    index: int
    name: str  # empty for an input
    kind: Kind
    site: Site
    phase: Phase
    dtype: torch.dtype  # of its first result
    size: int
    parents: tuple[int, ...] = ()
    sensitive: tuple[int, ...] = ()  # the parents whose error it amplifies
    is_activation: bool = False  # a layer lies upstream
    is_read: bool = False
    is_random: bool = False
    updates_input: bool = False  # it writes in place to a tensor from before the pass
    is_masked: bool = False  # a mask, or scores with one in them
    format: Format | None = None  # what it rounds to
    replay: Replay | None = None
    extremes: slice | None = None  # where the graph's numbers hold its lowest and highest value


@dataclass(slots=True)
class Op:
    """`result`, `outputs` and `node` are there once it has run."""

    info: OpInfo
    func: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    site: Site
    phase: Phase
    trains: bool  # gradients are recorded for it, or for the call of the model that it is part of
    is_compiled: bool = False  # it is from a compiled graph
    has_baked_autocast: bool = False  # that graph was traced under autocast, and has its casts as ops
    result: Any = None
    outputs: list[torch.Tensor] = field(default_factory=list)  # what it returned or wrote to
    node: Node | None = None
    _inputs: list[torch.Tensor] | None = field(default=None, init=False, repr=False)  # many listeners ask

    @property
    def name(self) -> str:
        return self.info.name

    @property
    def inputs(self) -> list[torch.Tensor]:
        """The tensors whose values it reads."""
        if self._inputs is None:
            self._inputs = self._find_inputs() if self.info.reads_values else []
        return self._inputs

    def _find_inputs(self) -> list[torch.Tensor]:
        if not self.kwargs:
            return tensors_in(self.args)
        positional = self.args[1:] if self.kwargs.get("beta") == 0 else self.args  # `addmm` then ignores its first
        keywords = [value for name, value in self.kwargs.items() if name not in self.info.written]
        return tensors_in((*positional, *keywords))

    @property
    def written(self) -> list[torch.Tensor]:
        given = self.named(self.args, self.kwargs)
        return tensors_in(given.get(name) for name in self.info.written)

    @property
    def is_under_autocast(self) -> bool:
        """Ask from inside a listener, once the op has run."""
        return self.has_baked_autocast or callers_autocast(self.outputs[0].device.type)[0]

    @property
    def draws(self) -> bool:
        """Whether it uses random numbers."""
        if self.info.kind is Kind.ATTENTION:
            return bool(self.named(self.args, self.kwargs).get("dropout_p"))
        return self.info.kind is Kind.RANDOM or self.name == "native_dropout"

    def named(self, args: Iterable[Any], kwargs: dict[str, Any]) -> dict[str, Any]:
        return dict(zip(self.info.arguments, args, strict=False)) | kwargs

    def flops(self) -> int:
        """Of a matmul or an attention: by torch's formula, or else two for each term of each value of the result."""
        result, first = self.outputs[0], self.inputs[0]
        second = self.inputs[1] if len(self.inputs) > 1 else first
        if first.is_nested:
            return result.numel()
        if self.name in _PLAIN_PRODUCTS:  # torch's formula takes as long as the op's own dispatch
            return 2 * result.numel() * self.inputs[-1].size(-2)
        formula = flop_registry.get(getattr(self.func, "overloadpacket", None))
        if formula is not None:
            with suppress(AssertionError, TypeError):  # it knows only the usual shapes
                return int(formula(*self.args, **self.kwargs, out_val=self.result))
        if self.info.kind is Kind.ATTENTION:
            return 4 * result.numel() * second.size(-2)
        terms = second.shape[1:].numel() if self.name.startswith("conv") else first.shape[-1:].numel()
        return 2 * result.numel() * terms * (8 if self.name in RNNS else 1)


def tensors_in(values: Iterable[Any]) -> list[torch.Tensor]:
    """An op's arguments nest only one deep, and this is several times as fast as pytree."""
    found = []
    for value in values:
        if isinstance(value, torch.Tensor):
            found.append(value)
        elif isinstance(value, _SEQUENCES):
            found += [item for item in value if isinstance(item, torch.Tensor)]
    return found


def flat(result: Any) -> list[Any]:
    """An op's results in order, with those that are None."""
    parts = result if isinstance(result, list | tuple) else (result,)
    return [item for part in parts for item in (part if isinstance(part, list | tuple) else (part,))]
