"""What a pass leads to beside its loss: its choices, and the results that leave it."""

from collections.abc import Iterator

import torch

from ..compat.tensors import plain
from ..facts import Outcome
from ..trace.op import Op, Phase
from .choices import Choices
from .engine import Shadow
from .errors import ErrorGraph
from .results import Results, running_sums
from .sampling import LIGHT_TAIL
from .tail import Tail


class Outcomes:
    def __init__(self, shadow: Shadow, *, full: bool) -> None:
        self._graph, self.tail = shadow.graph, Tail(shadow.graph, LIGHT_TAIL)
        self.choices, self.results = Choices(self.tail, shadow if full else None), Results(self.tail)
        self.leaving: list[int] = []  # the ops that made what was read back, or has survived
        self._survivors: list[int] = []

    def before_write(self, op: Op) -> None:
        if op.phase is Phase.FORWARD:
            self.choices.count(op)
            self.tail.before_write(op)

    def after_op(self, op: Op) -> None:
        if op.phase is Phase.FORWARD:
            if not op.info.written:
                self.choices.count(op)
            self.results.after_op(op)
            self.tail.after_op(op)

    def read_back(self, tensor: torch.Tensor) -> None:
        if (dense := plain(tensor)) is not None:
            self.leaving += self._graph.writers([dense])
            self.results.leaves(dense)

    def note_survivors(self) -> None:
        """Once no graph of autograd's holds them: what is still there was returned, logged or stored."""
        self._survivors = [at for at in self._graph.survivors() if self._graph.nodes[at].phase is Phase.FORWARD]
        self.leaving += self._survivors
        self.results.note_survivors()

    def facts(self, graph: ErrorGraph) -> Iterator[Outcome]:
        yield from self.choices.facts(graph)
        yield from self.results.facts(graph)
        yield from running_sums(graph, self._survivors)
