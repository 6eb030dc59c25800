"""Whether the loss is finite, and if not, which op first made the values that spoiled it."""

import math
from collections.abc import Iterable
from typing import Any, NamedTuple

import torch

from ...compat.tensors import plain, storage_id
from ...facts import Losses, Site
from ...policy.precision import HALF
from ..inventory import parameters_of
from ..samples import is_finite
from ..tensors import LiveTensor
from ..tracer import Op
from .base import Need, Probe, ProbeContext
from .matmuls import LOWERED_OPS

_FLOATS = (*HALF, torch.float32, torch.float64)
_NEVER_MAKE_MASKS = LOWERED_OPS | {"log", "log2", "log10", "log1p", "div"}


class _Record(NamedTuple):
    """An op's result, boiled down to two numbers that stay on the device unless the loss is bad."""

    op: str
    site: Site
    lowest: torch.Tensor
    highest: torch.Tensor
    parents: list[int]
    size: int


class NonFiniteProbe(Probe):
    facts = (Losses,)
    needs = (Need.BACKWARD,)

    def __init__(self, context: ProbeContext) -> None:
        super().__init__(context)
        self._records: list[_Record] = []
        self._writers: dict[int, int] = {}  # storage: the record of the op that last wrote to it
        self._steps: list[bool] = []
        self._finite: bool | None = None
        self._origin: _Record | None = None
        self._spoiled = False

    def op(self, op: Op) -> None:
        result = plain(op.result[0] if isinstance(op.result, tuple) and op.result else op.result)
        if result is None:
            return
        if result.dtype not in _FLOATS or "empty" in op.name or "::" in op.name or not self.context.may_compute(result):
            self._writers.pop(storage_id(result), None)
            return
        parents = []
        for argument in op.args:
            for item in argument if type(argument) is list else (argument,):
                if (tensor := plain(item)) is not None and (at := self._writers.get(storage_id(tensor))) is not None:
                    parents.append(at)
        self._writers[storage_id(result)] = len(self._records)
        self._records.append(_Record(op.name, self.context.site(), *torch.aminmax(result), parents, result.numel()))

    def backward(self, loss: torch.Tensor) -> None:
        if (values := plain(loss)) is not None and values.numel() == 1 and self.context.may_compute(values):
            finite = bool(values.isfinite().all())
            self._finite = finite and self._finite is not False
            if not finite and self._origin is None:
                self._origin = self._trace_back(values)
        self._records, self._writers = [], {}

    def unscale(self) -> None:
        """While a scale settles, gradients overflow in sound runs too. They count only if activations went bad."""
        if self._origin and self._origin.size > 1:
            self._look_at(held.tensor.grad for held in self._parameters())

    def update(self, optimizer: Any) -> None:
        if self.context.scaler is None:
            self._look_at(parameter.grad for parameter in parameters_of(optimizer))

    def step(self) -> None:
        self._look_at(getattr(held.tensor, "ds_tensor", held.tensor) for held in self._parameters())
        if self._finite is not None:
            self._steps.append(self._finite)
        self._finite, self._records, self._writers = None, [], {}

    def verdict(self) -> None:
        self.step()
        site, op = (self._origin.site, self._origin.op) if self._origin else (None, "")
        self.context.tell(Losses(tuple(self._steps), site, op, self._spoiled))
        if self.context.steps and not self._steps:
            self.cannot("no backward pass from a loss was seen in the watched steps")

    def _parameters(self) -> Iterable[LiveTensor]:
        return self.context.inventory.parameters() if self._finite is False else ()

    def _look_at(self, tensors: Iterable[torch.Tensor | None]) -> None:
        if self._finite is False and not self._spoiled:
            self._spoiled = not all(map(is_finite, tensors))

    def _trace_back(self, loss: torch.Tensor) -> _Record | None:
        """Follow the bad values upstream. Minus infinity counts only if arithmetic made it, since masks hold it."""
        origins: list[int | None] = []
        for at, record in enumerate(self._records):
            inherited = min((origin for p in record.parents if (origin := origins[p]) is not None), default=None)
            if not record.highest.item() < math.inf:
                origins.append(at if inherited is None else inherited)
            elif record.lowest.item() == -math.inf:
                origins.append(at if inherited is None and record.op in _NEVER_MAKE_MASKS else inherited)
            else:
                origins.append(None)
        last = self._writers.get(storage_id(loss))
        found = origins[last] if last is not None else next((o for o in reversed(origins) if o is not None), None)
        return None if found is None else self._records[found]
