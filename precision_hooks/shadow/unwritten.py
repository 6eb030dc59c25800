"""Follows the rows that a grouped matmul leaves unwritten. They hold whatever was in that memory before."""

from typing import NamedTuple

from ..trace.graph import OpGraph
from ..trace.op import Op
from ..trace.op_table import GROUPED_PRODUCTS

_CLEANS = frozenset({"masked_fill", "where"})


class _Rows(NamedTuple):
    number: int
    has_unwritten: slice  # where the graph's numbers say so


class UnwrittenRows:
    """A result may hold them until an op masks them out, or makes another number of rows."""

    def __init__(self, graph: OpGraph) -> None:
        self._graph = graph
        self._holders: dict[int, _Rows] = {}
        self._products: set[int] = set()

    @property
    def flags(self) -> dict[int, slice]:
        """By node. A grouped matmul's own extremes have been put right."""
        return {at: rows.has_unwritten for at, rows in self._holders.items() if at not in self._products}

    def after_op(self, op: Op) -> None:
        if op.node is None:
            return
        if op.name in GROUPED_PRODUCTS:
            self._note_product(op, op.node.index)
        elif self._holders and op.name not in _CLEANS:
            for rows in filter(None, map(self._holders.get, op.node.parents)):
                if op.outputs[0].shape[:1] == (rows.number,):
                    self._holders[op.node.index] = rows

    def _note_product(self, op: Op, at: int) -> None:
        result, offsets = op.outputs[0], op.named(op.args, op.kwargs).get("offs")
        if offsets is None or result.dim() != 2 or op.args[0].dim() != 2:
            return
        rows, numbers = len(result), self._graph.numbers
        self._holders[at] = _Rows(rows, numbers.add(offsets[-1] < rows))
        self._products.add(at)
        is_written = offsets.new_ones(rows).cumsum(0) <= offsets[-1]
        ends = result.amin(1).where(is_written, 0).amin(), result.amax(1).where(is_written, 0).amax()
        if self._graph.nodes[at].extremes:
            self._graph.nodes[at].extremes = numbers.add(*ends)
