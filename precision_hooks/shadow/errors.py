"""A shadowed pass with its numbers read: each op's error, and what leads to the loss."""

import math
from collections.abc import Iterable

from ..facts import OpCall
from ..trace.fusion import is_suffered
from ..trace.graph import walk
from ..trace.modules import ModuleIndex
from ..trace.op import Node
from ..trace.op_table import ANGLES, LOGARITHMS, Kind, users_name
from .engine import Measured, Shadow
from .gaps import Gaps
from .measure import Reading

_DISCARDED = 0.02


class ErrorGraph:
    """Ops go by their number. `roots` made the loss; `others` made what leaves the pass beside it."""

    def __init__(self, shadow: Shadow, roots: Iterable[int], modules: ModuleIndex, others: Iterable[int] = ()) -> None:
        self.nodes, self.modules, self._numbers = shadow.graph.nodes, modules, shadow.graph.read()
        self.unsure: list[int] = []  # damaged in a replay, and perhaps not in the compiled code
        self._graph, nothing = shadow.graph, Measured()
        self.measured = [shadow.measured.get(node.index, nothing) for node in self.nodes]
        self.readings = [self.reading(measured.result) for measured in self.measured]
        self.errors = list(map(self._error, self.nodes))
        self.gaps = Gaps(shadow, self._numbers)
        self.roots = {*roots, *(at for at in others if not self._has_gone_bad(at))}
        self.non_finite_roots = set(filter(self._has_gone_bad, self.roots))
        self.leads_to_loss = set(walk(self.roots, self.parents))
        self.readers: dict[int, list[int]] = {at: [] for at in self.leads_to_loss}
        for at in sorted(self.leads_to_loss):
            for parent in self.parents(at):
                self.readers[parent].append(at)

    def parents(self, at: int) -> tuple[int, ...]:
        return self.nodes[at].parents

    def reading(self, where: slice | None) -> Reading:
        return Reading(*self._numbers[where]) if where else Reading()

    def values(self, where: slice | None) -> list[float]:
        return self._numbers[where] if where else []

    def error_before(self, at: int) -> float:
        """The largest error among the op's inputs."""
        if inputs := self.measured[at].inputs:
            return max(self.reading(where).error for where in inputs)
        return max((self.errors[parent] for parent in self.parents(at)), default=0.0)

    def is_finite(self, at: int) -> bool:
        return not self.readings[at].non_finite and all(map(math.isfinite, self.values(self.nodes[at].extremes)))

    def discards(self, at: int) -> bool:
        """Whether this op picked or weighted its input so that only ordinary error is left."""
        return self.nodes[at].kind is Kind.FILTER and self.is_measured(at) and self.errors[at] < _DISCARDED

    def is_measured(self, at: int) -> bool:
        return self.measured[at].result is not None

    def is_suffered(self, at: int, roundings: Iterable[int], *, may_doubt: bool = True) -> bool:
        if (verdict := is_suffered(self._graph, self.nodes[at], roundings)) is None and may_doubt:
            self.unsure.append(at)
        return bool(verdict)

    def call(self, at: int) -> OpCall:
        node = self.nodes[at]
        return OpCall(users_name(node.name), node.site, node.dtype)

    def _error(self, node: Node) -> float:
        """Relative. But a logarithm, a sine or attention's average may be near zero by chance, so they have a floor."""
        reading, floor = self.readings[node.index], 1.0 if node.name in LOGARITHMS else 0.5 * (node.name in ANGLES)
        if node.kind is Kind.ATTENTION and (inputs := self.measured[node.index].inputs):
            averaged = self.reading(inputs[-1])
            floor = 0.5 * averaged.size / math.sqrt(averaged.values)
        size = max(reading.size, floor * math.sqrt(reading.values))
        return reading.gap / size if size else 0.0

    def _has_gone_bad(self, at: int) -> bool:
        """An output with a mask's -inf in it has not."""
        reading, extremes = self.readings[at], self.values(self.nodes[at].extremes)
        is_bad = bool(reading.overflowed) or reading.non_finite == reading.values > 0
        return is_bad or not all(value < math.inf for value in extremes)
