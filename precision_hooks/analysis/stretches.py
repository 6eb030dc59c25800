"""The ops since the last layer, whose rounding a cast to float32 would cure."""

from collections.abc import Sequence

from ..policy.formats import is_low_precision
from ..trace.graph import walk
from ..trace.op import Node
from ..trace.op_table import LAYERS, MOVES, Kind

_MOST_HOPS = 24


def since_last_layer(nodes: Sequence[Node], at: int) -> list[Node]:
    """The ops on the way to this one, from the earliest."""

    def onward(each: int) -> list[int]:
        return [parent for parent in nodes[each].parents if nodes[parent].kind not in (*LAYERS, Kind.INPUT)]

    return [nodes[each] for each in sorted(walk([at], onward, _MOST_HOPS))]


def roundings(stretch: Sequence[Node]) -> list[Node]:
    return [
        node
        for node in stretch
        if is_low_precision(node.dtype) and node.name not in MOVES and node.kind is not Kind.COMPILED
    ]
