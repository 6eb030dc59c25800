"""A recorded pass with its numbers read: each op's error, and what leads to the loss."""

import math
from collections.abc import Callable, Iterable, Iterator
from typing import TypeVar

from ..facts import OpCall
from ..trace.op_table import ANGLES, LOGARITHMS, Role, users_name
from .engine import Node
from .measure import Reading
from .places import Places

_T = TypeVar("_T")
_DISCARDED = 0.02


class Graph:
    """Ops go by their number. `roots` made the loss."""

    def __init__(self, nodes: list[Node], numbers: list[float], roots: Iterable[int], places: Places) -> None:
        self.nodes, self.places, self._numbers = nodes, places, numbers
        self.readings = [self.reading(node.reading) for node in nodes]
        self.errors = list(map(self._error, nodes, self.readings))
        self.roots = set(roots)
        self.spoiled_roots = set(filter(self._is_spoiled, self.roots))
        self.matters = set(self.walk(self.roots, lambda at: nodes[at].parents))
        self.readers: dict[int, list[int]] = {at: [] for at in self.matters}
        for at in sorted(self.matters):
            for parent in nodes[at].parents:
                self.readers[parent].append(at)

    def reading(self, where: slice | None) -> Reading:
        return Reading(*self._numbers[where]) if where else Reading()

    def values(self, where: slice | None) -> list[float]:
        return self._numbers[where] if where else []

    def error_before(self, at: int) -> float:
        """The largest error among the op's inputs."""
        node = self.nodes[at]
        if node.input_readings:
            return max(self.reading(where).error for where in node.input_readings)
        return max((self.errors[parent] for parent in node.parents), default=0.0)

    def is_finite(self, at: int) -> bool:
        return not self.readings[at].non_finite and all(map(math.isfinite, self.values(self.nodes[at].extremes)))

    def discards(self, at: int) -> bool:
        """Whether this op picked or weighted its input so that only ordinary error is left."""
        node = self.nodes[at]
        return node.role is Role.FILTER and node.reading is not None and self.errors[at] < _DISCARDED

    def _error(self, node: Node, reading: Reading) -> float:
        """Relative. But a logarithm, a sine or attention's average may be near zero by chance, so they have a floor."""
        floor = 1.0 if node.op in LOGARITHMS else 0.5 if node.op in ANGLES else 0.0
        if "scaled_dot_product" in node.op and node.input_readings:
            averaged = self.reading(node.input_readings[-1])
            floor = 0.5 * averaged.size / math.sqrt(averaged.values)
        size = max(reading.size, floor * math.sqrt(reading.values))
        return reading.gap / size if size else 0.0

    def _is_spoiled(self, at: int) -> bool:
        """An output with a mask's -inf in it is not."""
        reading, extremes = self.readings[at], self.values(self.nodes[at].extremes)
        is_bad = bool(reading.overflowed) or reading.non_finite == reading.values > 0
        return is_bad or not all(value < math.inf for value in extremes)

    def call(self, at: int) -> OpCall:
        node = self.nodes[at]
        return OpCall(users_name(node.op), node.site, node.dtype, self.places.is_guarded(node.site.module))

    @staticmethod
    def walk(starts: Iterable[_T], onward: Callable[[_T], Iterable[_T]], most: float = math.inf) -> Iterator[_T]:
        """Breadth first, the starts included, for up to `most` hops."""
        level = list(dict.fromkeys(starts))
        seen = set(level)
        while level and most >= 0:
            yield from level
            level = list(dict.fromkeys(other for at in level for other in onward(at) if other not in seen))
            seen.update(level)
            most -= 1
