"""What a full comparison shows beside its findings: the modules' outputs, the loss and the gradients."""

import dataclasses
import math
import os
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import torch

from ..compat.distributed import once_arrived
from ..compat.tensors import local, plain
from ..facts import Fault, Key, Named
from ..policy.precision import HALF, dtype_name
from ..report.table import Row, Table
from ..trace.graph import extremes
from ..trace.op import Node
from ..trace.op_table import Kind
from .engine import Measured, Shadow
from .errors import ErrorGraph
from .jumps import FAR_OFF
from .measure import MASK, may_be, measure
from .shares import Shares
from .store import can_shadow

_NO_ACTIVATION = -1e30  # but a mask
_COUNTED = 1 << 14  # about this many values of each piece of a gradient tell how many underflow


class _Output(NamedTuple):
    module: Named
    kind: str
    dtype: torch.dtype
    writer: int | None
    reading: slice | None
    extremes: slice
    is_replayed: bool


@dataclass
class Tally:
    shadow: Shadow
    loss: tuple[Node | None, slice] | None = None
    outputs: list[_Output] = field(default_factory=list)
    gradients: list[slice] = field(default_factory=list)
    gradient_makers: list[Node | None] = field(default_factory=list)  # None for one that was not followed

    def add_output(self, module: Named, kind: str, real: torch.Tensor, *, is_replayed: bool) -> None:
        numbers, node = self.shadow.graph.numbers, self.shadow.graph.maker(real)
        measured = self.shadow.measured.get(node.index if node else -1, Measured())
        reading = measured.result  # beyond the budget, the op's sample stands for the whole
        if measured.values != real.numel() and (shadow := self.shadow.store.read(real)) is not None:
            reading = measure(numbers, real, shadow)[0]
        values = real.abs() if real.is_complex() else real
        mask = max(_NO_ACTIVATION, torch.finfo(values.dtype).min)
        if may_be(values.amin() <= mask):
            values = values.masked_fill(values <= mask, 0)
        self.outputs.append(
            _Output(
                module,
                kind,
                real.dtype,
                node.index if node else None,
                reading,
                numbers.add(*extremes(values)),
                is_replayed,
            )
        )

    def add_loss(self, real: torch.Tensor) -> None:
        if self.loss is None and real.numel() == 1 and real.is_floating_point():
            shadow = self.shadow.store.read(real)
            both = self.shadow.graph.numbers.add(real.sum(), (real if shadow is None else shadow).sum())
            self.loss = self.shadow.graph.maker(real), both

    def add_gradient(self, gradient: torch.Tensor) -> None:
        """The shadow goes afterwards: the optimizer is not compared."""
        if not gradient.numel() or not local(gradient).numel():
            return
        real = plain(once_arrived(gradient))
        self.gradient_makers.append(None if real is None or not can_shadow(real) else self.shadow.graph.maker(real))
        if real is None or self.gradient_makers[-1] is None:
            return
        if (shadow := self.shadow.store.read(real)) is None:
            shadow = real
        self.shadow.store.forget(real)
        if real.is_complex():
            real, shadow = torch.view_as_real(real), torch.view_as_real(shadow)
        for part, exact in zip(_pieces(real), _pieces(shadow), strict=True):
            part, exact = part.float().flatten(), exact.float().flatten()
            bad: torch.Tensor | float = 0.0
            products = [part.dot(exact), part.dot(part), exact.dot(exact)]
            if may_be(~products[0].isfinite()):  # a loss scaler's first steps overflow
                finite = part.isfinite() & exact.isfinite()
                part, exact, bad = part.where(finite, 0), exact.where(finite, 0), (~finite).sum()
                products = [part.dot(exact), part.dot(part), exact.dot(exact)]
            step = len(part) // _COUNTED | 1
            wanted = exact[::step] != 0
            counts = [step * (wanted & (part[::step] == 0)).sum(), step * wanted.sum()]
            self.gradients.append(self.shadow.graph.numbers.add(*products, *counts, bad))

    def table(self, graph: ErrorGraph, faults: Sequence[Fault], shares: Shares, *, only_for_loss: bool) -> Table:
        """`only_for_loss` leaves out evaluation and the like."""
        outputs = [o for o in self.outputs if not only_for_loss or o.writer is None or o.writer in graph.leads_to_loss]
        calls: dict[Key, list[_Output]] = defaultdict(list)
        for output in outputs:
            calls[output.module.key].append(output)
        for key, each in list(calls.items()):  # a real output comes after its replay's, and counts instead
            if real_ones := [output for output in each if not output.is_replayed]:
                calls[key] = real_ones
        added = _added_errors(graph, outputs)
        jumps = {_key(fault.op.site.module) for fault in faults}
        jumps |= {other.key for fault in faults for other in fault.modules if added.get(other.key, 0) > FAR_OFF}
        rows = [_row(graph, each, added.get(key, 0.0), key in jumps) for key, each in calls.items()]
        if (distance := shares.distance(graph)) and (by_module := shares.by_module) is not None:
            rows = [dataclasses.replace(row, share=by_module.get((row.model, row.name), 0.0)) for row in rows]
        maker, loss = (self.loss[0], graph.values(self.loss[1])) if self.loss else (None, [])
        has_gradients = all(node and not graph.gaps.is_lower_bound(node.index) for node in self.gradient_makers)
        dot, real, exact, lost, nonzero, bad = [
            math.fsum(column) for column in zip(*map(graph.values, self.gradients), strict=True)
        ] or [0.0] * 6
        cosine = max(-1.0, min(1.0, dot / math.sqrt(real * exact))) if has_gradients and real * exact else None
        nodes = [graph.nodes[at] for at in sorted(graph.leads_to_loss)] if only_for_loss else graph.nodes
        largest, largest_in = _largest(graph, nodes, rows)
        return Table(
            dtypes=tuple(dict.fromkeys(dtype_name(node.dtype) for node in nodes if node.dtype in HALF)),
            loss=loss[0] if loss else None,
            float32_loss=loss[1] if maker and not graph.gaps.is_lower_bound(maker.index) else None,
            gradient_cosine=cosine,
            gradient_underflow=lost / nonzero if has_gradients and nonzero else None,
            gradients_not_finite=int(bad) if has_gradients else 0,
            largest=largest,
            largest_in=largest_in,
            rows=tuple(rows),
            faults=len(faults),
            had_backward=bool(self.gradient_makers),
            shadowed=graph.gaps.share_shadowed(graph.leads_to_loss),
            **distance,
        )


def _pieces(tensor: torch.Tensor) -> tuple[torch.Tensor, ...]:
    tensor = torch.atleast_1d(tensor)
    return tensor.split(max(1, (1 << 20) * len(tensor) // tensor.numel()))  # type: ignore[no-any-return]


def _key(module: Named | None) -> Key | None:
    return None if module is None else module.key


def _row(graph: ErrorGraph, calls: list[_Output], added: float, has_finding: bool) -> Row:
    readings = [graph.reading(call.reading) for call in calls]
    gap, size = math.hypot(*(each.gap for each in readings)), math.hypot(*(each.size for each in readings))
    error = math.inf if any(each.overflowed for each in readings) else gap / size if size else 0.0
    sizes = [abs(value) for call in calls for value in graph.values(call.extremes)]
    largest = math.nan if any(map(math.isnan, sizes)) else max(sizes)
    module, kind, dtype, *_ = calls[0]
    is_lower_bound = any(graph.gaps.is_lower_bound(call.writer) for call in calls)
    names = (module.model or "", module.name, kind, dtype_name(dtype))
    return Row(*names, error, added, largest, has_finding, is_lower_bound, calls[0].is_replayed)


def _added_errors(graph: ErrorGraph, outputs: list[_Output]) -> dict[Key | None, float]:
    """By module: the error of what its own ops hand on, less the error of what they were handed."""
    taken: dict[Key | None, float] = defaultdict(float)
    given: dict[Key | None, float] = defaultdict(float)
    owners = [_key(node.site.module) for node in graph.nodes]
    for at in graph.leads_to_loss:
        for parent in graph.nodes[at].parents:
            if owners[parent] != owners[at] and graph.readings[parent].values > 1:
                taken[owners[at]] = max(taken[owners[at]], graph.errors[parent])
                given[owners[parent]] = max(given[owners[parent]], graph.errors[parent])
    for at in (output.writer for output in outputs if output.writer is not None):
        given[owners[at]] = max(given[owners[at]], graph.errors[at])
    return {owner: max(0.0, error - taken[owner]) for owner, error in given.items()}


def _largest(graph: ErrorGraph, nodes: list[Node], rows: list[Row]) -> tuple[float, str]:
    """Among what matmuls and modules give in 16 bits. In a float32 run, among all modules' outputs."""
    narrow = [row for row in rows if row.dtype in map(dtype_name, HALF)]
    found = [(row.largest, row.name or row.model) for row in narrow or rows]
    for node in nodes:
        if node.dtype in HALF and node.kind is Kind.MATMUL and (ends := graph.values(node.extremes)):
            is_mask = node.name == "baddbmm" and ends[0] <= MASK
            module, line, _ = node.site
            where = module.name or module.model or "" if module else os.path.basename(line)
            found.append((max(ends[1], 0.0 if is_mask else -ends[0]), where))
    return max((each for each in found if not math.isnan(each[0])), key=lambda each: each[0], default=(0.0, ""))
