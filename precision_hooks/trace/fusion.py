"""Whether compiled code really has the rounding that its replay shows. A fused kernel computes in float32."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

from ..policy.formats import is_low_precision
from .graph import OpGraph, walk
from .op import Node, Replay
from .op_table import MOVES, Kind

_LARGE = 0.02  # an error in an output that ordinary rounding does not explain
_NEVER_FUSED = (Kind.MATMUL, Kind.ATTENTION, Kind.FOREIGN, Kind.COLLECTIVE, Kind.COMPILED)
_MOVES = MOVES | {"_to_copy", "to", "copy"}


class _Distances(NamedTuple):
    """At one output of the graph, in L2."""

    real: float  # from the shadow
    replayed: float  # from the shadow
    apart: float  # the real output from the replay's
    size: float

    @property
    def real_is_damaged(self) -> bool:
        return self.real > self.replayed / 3

    @property
    def is_same_damage(self) -> bool:
        return self.apart < self.replayed / 2

    @property
    def real_is_better(self) -> bool:
        return self.real <= self.replayed / 2


def occurs_in_compiled_code(graph: OpGraph, node: Node, roundings: Iterable[int]) -> bool | None:
    """For damage at this node, from what those nodes rounded. None if it cannot be told. This waits."""
    if node.replay is None or node.replay.is_exact:
        return True
    readers: dict[int, list[int]] = {}
    for other in (other for other in graph.nodes if other.replay is node.replay):
        for parent in other.parents:
            readers.setdefault(parent, []).append(other.index)
    is_stored = any(_is_stored(graph.nodes, at, node, readers) for at in roundings)
    reached = set(walk([node.index], lambda at: readers.get(at, ())))
    outputs = list(_distances(graph, node.replay, reached))
    if damaged := [each for each in outputs if each.replayed > _LARGE * each.size]:
        return any(each.real_is_damaged and (is_stored or each.is_same_damage) for each in damaged)
    if is_stored:
        return True
    return False if outputs and all(each.real_is_better for each in outputs) else None


def _distances(graph: OpGraph, replay: Replay, among: set[int]) -> Iterator[_Distances]:
    numbers = graph.read()
    for at, (real, replayed, apart) in replay.distances.items():
        if at in among:
            yield _Distances(numbers[real][0], numbers[replayed][0], numbers[apart][0], size=numbers[real][1])


def _is_stored(nodes: list[Node], at: int, damaged: Node, readers: dict[int, list[int]]) -> bool:
    """Whether it has to be written out rounded: as an input or an output of the graph, or of a library's kernel."""
    if nodes[at].replay is not damaged.replay or nodes[at].kind in (*_NEVER_FUSED, Kind.INPUT):
        return True

    def moves(each: int) -> list[int]:
        later = (nodes[other] for other in readers.get(each, ()))
        return [node.index for node in later if node.name in _MOVES and is_low_precision(node.dtype)]

    return any(nodes[other].kind in _NEVER_FUSED for each in walk([at], moves) for other in readers.get(each, ()))
