"""A recorded pass with its numbers read: each op's error, and what leads to the loss."""

import math
from collections.abc import Iterable, Sequence

from ..facts import OpCall
from ..policy.formats import is_low_precision
from ..shadow.engine import Measured
from ..shadow.measure import Reading
from ..shadow.recording import Recording
from ..trace.fusion import occurs_in_compiled_code
from ..trace.graph import walk
from ..trace.op import Node, Phase
from ..trace.op_table import ANGLES, LAYERS, LOGARITHMS, Kind, users_name
from .gaps import Gaps

_DISCARDED = 0.02  # an error that ordinary rounding explains
# A logarithm, a sine or an average may be near zero by chance, so its error counts against at least this size.
_LOGARITHM_FLOOR = 1.0
_ANGLE_FLOOR = 0.5
_ATTENTION_FLOOR = 0.5  # of the size of the values that it averages


class ErrorGraph:
    """What every analysis starts from. Ops go by their number. Making one waits for the device."""

    def __init__(self, recording: Recording) -> None:
        self.recording, self.nodes, self.modules = recording, recording.graph.nodes, recording.modules
        self._numbers = recording.graph.read()
        self.unsure: list[int] = []  # damaged in a replay, and perhaps not in the compiled code
        nothing = Measured()
        self.measured = [recording.measured.get(node.index, nothing) for node in self.nodes]
        self.readings = [self.reading(measured.result) for measured in self.measured]
        self.errors = list(map(self._error, self.nodes))
        self.roundoffs = _coarsest_roundoffs(self.nodes)
        self.gaps = Gaps(recording)
        self.roots = self._roots()
        self.non_finite_roots = set(filter(self._has_gone_bad, self.roots))
        self.leads_to_loss = self.upstream(self.roots)
        self.readers: dict[int, list[int]] = {at: [] for at in self.leads_to_loss}
        for at in sorted(self.leads_to_loss):
            for parent in self.parents(at):
                self.readers[parent].append(at)

    def parents(self, at: int) -> tuple[int, ...]:
        return self.nodes[at].parents

    def upstream(self, ops: Iterable[int]) -> set[int]:
        """These ops, and all that lead to them."""
        return set(walk(ops, self.parents))

    def counts(self, at: int | None) -> bool:
        """In a whole script, loading and evaluation do not."""
        return at is None or not self.recording.counts_only_the_loss or at in self.leads_to_loss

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

    def occurs_in_compiled_code(self, at: int, roundings: Iterable[int], *, may_doubt: bool = True) -> bool:
        """Whether the real run has the damage that this op shows. In eager code it always has."""
        verdict = occurs_in_compiled_code(self.recording.graph, self.nodes[at], roundings)
        if verdict is None and may_doubt:
            self.unsure.append(at)
        return bool(verdict)

    def call(self, at: int) -> OpCall:
        node = self.nodes[at]
        return OpCall(users_name(node.name), node.site, node.dtype)

    def _roots(self) -> set[int]:
        """The ops that made the loss, and what leaves the pass beside it."""
        recording = self.recording
        unread = [node for node in self.nodes if not node.is_read and node.phase is Phase.FORWARD]
        # A compiled function may call the model, and then no hook shows its output.
        compiled_results = [node.index for node in unread if node.kind is Kind.COMPILED]
        others = [] if recording.counts_only_the_loss else [*recording.read_back, *recording.survivors]
        if recording.has_failed:  # any of them might have gone on to the loss
            others += [node.index for node in unread]
        roots = recording.losses or recording.model_results or compiled_results
        return {*roots, *(at for at in others if not self._has_gone_bad(at))}

    def _error(self, node: Node) -> float:
        reading = self.readings[node.index]
        size = max(reading.size, self._floor(node) * math.sqrt(reading.values))
        return reading.gap / size if size else 0.0

    def _floor(self, node: Node) -> float:
        if node.name in LOGARITHMS:
            return _LOGARITHM_FLOOR
        if node.name in ANGLES and not (node.name == "acos" and self._reads_rounded_value(node)):
            return _ANGLE_FLOOR
        if node.kind is Kind.ATTENTION and (inputs := self.measured[node.index].inputs):
            averaged = self.reading(inputs[-1])
            return _ATTENTION_FLOOR * averaged.size / math.sqrt(averaged.values)
        return 0.0

    def _reads_rounded_value(self, node: Node) -> bool:
        """Whether its input is a function of one 16-bit tensor. In bfloat16, no cosine lies between 0 and 5 degrees."""
        while len(node.parents) == 1 and node.kind not in LAYERS:
            node = self.nodes[node.parents[0]]
            if is_low_precision(node.dtype):
                return True
        return False

    def _has_gone_bad(self, at: int) -> bool:
        """An output with a mask's -inf in it has not."""
        reading, extremes = self.readings[at], self.values(self.nodes[at].extremes)
        is_bad = bool(reading.overflowed) or reading.non_finite == reading.values > 0
        return is_bad or not all(value < math.inf for value in extremes)


def _coarsest_roundoffs(nodes: Sequence[Node]) -> list[float]:
    """For each op, the roundoff of the coarsest format that a value on the way to it was rounded to."""
    found: list[float] = []
    for node in nodes:
        own = node.format
        found.append(max([own.roundoff if own else 0.0, *(found[at] for at in node.parents)]))
    return found
