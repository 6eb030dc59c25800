"""Whether compiled code really suffers the rounding that its replay shows. A fused kernel computes in float32."""

from collections.abc import Iterable

from ..policy.precision import HALF
from .graph import OpGraph, walk
from .op import Node
from .op_table import MOVES, Kind

_LARGE = 0.02  # an error in an output that ordinary rounding does not explain
_NEVER_FUSED = (Kind.MATMUL, Kind.ATTENTION, Kind.FOREIGN, Kind.COLLECTIVE, Kind.COMPILED)
_MOVES = MOVES | {"_to_copy", "to", "copy"}


def is_suffered(graph: OpGraph, node: Node, roundings: Iterable[int]) -> bool | None:
    """For damage at this node, from what those nodes rounded. None if it cannot be told. This waits."""
    if node.replay is None or node.replay.is_exact:
        return True
    readers: dict[int, list[int]] = {}
    for other in (other for other in graph.nodes if other.replay is node.replay):
        for parent in other.parents:
            readers.setdefault(parent, []).append(other.index)
    is_stored = any(_is_stored(graph.nodes, at, node, readers) for at in roundings)
    numbers, reached = graph.read(), set(walk([node.index], lambda at: readers.get(at, ())))
    outputs = [[numbers[each][:2] for each in three] for at, three in node.replay.distances.items() if at in reached]
    gaps = [(real, replayed, apart, size) for (real, size), (replayed, _), (apart, _) in outputs]
    if large := [each for each in gaps if each[1] > _LARGE * each[3]]:
        return any(real > replayed / 3 and (is_stored or apart < replayed / 2) for real, replayed, apart, _ in large)
    if is_stored:
        return True
    return False if gaps and all(real <= replayed / 2 for real, replayed, _, _ in gaps) else None


def _is_stored(nodes: list[Node], at: int, damaged: Node, readers: dict[int, list[int]]) -> bool:
    """Whether it has to be written out in 16 bits: as an input or an output of the graph, or of a library's kernel."""
    if nodes[at].replay is not damaged.replay or nodes[at].kind in (*_NEVER_FUSED, Kind.INPUT):
        return True

    def moves(each: int) -> list[int]:
        return [other for other in readers.get(each, ()) if nodes[other].name in _MOVES and nodes[other].dtype in HALF]

    return any(nodes[other].kind in _NEVER_FUSED for each in walk([at], moves) for other in readers.get(each, ()))
