"""Finds the ops that turned ordinary rounding into a large error which reaches the loss."""

import math
from collections.abc import Iterator

from ..facts import Amplification
from ..policy.formats import is_low_precision
from ..trace.graph import walk
from ..trace.op_table import AMPLIFYING, DIVISIONS, LOGARITHMS, SOFTMAXES, Kind
from .blame import distinct, modules_like, region
from .errors import ErrorGraph

GROWTH = 8  # a jump's error is this many times its inputs'
_FAR_OFF = 0.1  # and at least this
_ROUNDOFFS = 8  # or, behind a coarser format, this many of its roundings: 50% for float8_e4m3fn
_ORDINARY = 0.1  # of what is far off
_WIDESPREAD = 0.3  # of what is far off, for the error in L1, which a few flipped values do not reach
_FEWEST_OFF = 4  # values, or a quarter of a small result
_NEEDED = 0.25  # an input with less than this part of an op's error is not its cause
_MOST_HOPS = 6  # back from a difference, to the value that both its sides come from
_UNSCALED = 12  # the root of a head's width: scores that are not divided by it have this much more error
_FACTORIES = frozenset({"arange", "linspace", "logspace", "full", "full_like", "scalar_tensor"})
_AUTOCAST_OPS = frozenset({"mm", "bmm", "matmul"})  # beside the layers: these may be outer products


def far_off(graph: ErrorGraph, at: int) -> float:
    """The error that is too large for ordinary rounding, in the formats that lead to this op."""
    return max(_FAR_OFF, _ROUNDOFFS * graph.roundoffs[at])


def amplifications(graph: ErrorGraph) -> Iterator[Amplification]:
    consumers: dict[int, int] = {}
    for at in sorted(graph.leads_to_loss):
        consumer = _sensitive_consumer(graph, at) if _jumps(graph, at) else None
        if consumer is not None and graph.occurs_in_compiled_code(at, _sources(graph, at)):
            consumers[at] = consumer
    downstream: set[int] = set()
    for at, equals in distinct(graph, consumers).items():
        before = graph.error_before(at)
        if at in downstream and before > _ORDINARY * far_off(graph, at):  # it passes on the damage of an earlier one
            continue
        downstream.update(walk([at], graph.readers.__getitem__))
        sources, consumer = _sources(graph, at), consumers[at]
        yield Amplification(
            graph.call(at),
            before,
            graph.errors[at],
            feeds=None if consumer == at else graph.call(consumer),
            roundings=tuple(dict.fromkeys(graph.call(source) for source in sources)),
            casts=tuple(dict.fromkeys(graph.call(source) for source in sources if _is_explicit(graph, source))),
            is_from_batch=not graph.nodes[at].is_activation,
            modules=modules_like(graph, equals),
            region=region(graph, [*sources, at], at, equals),
        )


def possible_jumps(graph: ErrorGraph) -> Iterator[int]:
    """Amplifiers that are far off, but read beyond a sample. That breaks up errors which would have cancelled."""
    for at in sorted(graph.leads_to_loss):
        measured = graph.measured[at]
        is_unsure = graph.nodes[at].kind in AMPLIFYING and measured.mixes_lost_shadows and measured.is_sampled
        if is_unsure and _has_grown(graph, at) and _is_damaged(graph, at):
            yield at


def _is_far_off(graph: ErrorGraph, at: int) -> bool:
    return graph.errors[at] > far_off(graph, at)


def _jumps(graph: ErrorGraph, at: int) -> bool:
    if not _is_far_off(graph, at) or graph.measured[at].mixes_lost_shadows:
        return False
    return _has_grown(graph, at) and not any(graph.readings[each].overflowed for each in (at, *graph.parents(at)))


def _has_grown(graph: ErrorGraph, at: int) -> bool:
    return graph.errors[at] > GROWTH * graph.error_before(at)


def _sensitive_consumer(graph: ErrorGraph, at: int) -> int | None:
    """The op that amplifies this one's error.

    Differences and means come out far off in sound runs too, whenever they are near zero: a converged regression, or
    DPO's first step. They count only if the result, still far off, goes where its digits matter.
    """
    if graph.nodes[at].kind in AMPLIFYING:
        return at if _is_damaged(graph, at) else None
    for wrong in walk([at], lambda each: (reader for reader in graph.readers[each] if _is_far_off(graph, reader))):
        for reader in graph.readers[wrong]:
            node = graph.nodes[reader]
            if wrong in node.sensitive and (node.kind is Kind.CHOICE or _is_damaged(graph, reader, by_log=True)):
                return reader
            if node.kind is Kind.MATMUL and not graph.nodes[wrong].is_activation and _is_far_off(graph, reader):
                return reader  # the batch itself lost its digits
    return None


def _is_damaged(graph: ErrorGraph, at: int, *, by_log: bool = False) -> bool:
    """An amplifier's result is far off in more than a few values, and the ops after it do not discard those."""
    reading, limit = graph.readings[at], far_off(graph, at)
    if by_log and graph.nodes[at].name in LOGARITHMS:  # its gradient divides by the wrong value
        return reading.gap > limit * math.sqrt(reading.values)
    if graph.errors[at] <= limit or reading.gap_l1 < _WIDESPREAD * limit * reading.size_l1:
        return False
    values_off = (reading.gap_l1 / reading.gap) ** 2  # about
    if values_off < min(_FEWEST_OFF, reading.values / 4):
        return False

    def discards(each: int) -> bool:
        node = graph.nodes[each]
        if node.name in LOGARITHMS and graph.nodes[at].name in SOFTMAXES | {"exp"}:  # a log-softmax, written out
            return True
        if node.name in LOGARITHMS | DIVISIONS and graph.is_measured(each):
            return not _is_far_off(graph, each)
        return graph.discards(each)

    for each in walk([at], lambda each: (reader for reader in graph.readers[each] if not discards(reader))):
        is_mixed_in = not _is_far_off(graph, each) and graph.nodes[each].name != "sum"  # a sum may be a softmax's
        if is_mixed_in or each in graph.roots or graph.nodes[each].kind is Kind.MATMUL:
            return True
    return False


def _sources(graph: ErrorGraph, at: int) -> list[int]:
    """Where the rounding came in: the first low-precision ops on the way here that the error cannot do without."""
    node = graph.nodes[at]
    starts = _rounded_bias(graph, at) or [parent for parent in node.sensitive or node.parents if graph.errors[parent]]
    above = [set(walk([start], graph.parents, _MOST_HOPS)) for start in starts]
    cancelled = set.intersection(*above) - set(starts) if len(starts) > 1 and not node.sensitive else set()

    def onward(each: int) -> list[int]:
        if graph.nodes[each].kind is Kind.MATMUL:
            return []
        least = _NEEDED * graph.errors[each]
        parents = [parent for parent in graph.parents(each) if graph.errors[parent] > least > 0]
        parents = [parent for parent in parents if parent not in cancelled]
        return _worst(graph, parents) if graph.nodes[each].is_activation else parents

    path = list(walk(starts, onward))
    rounded = {each for each in path if is_low_precision(graph.nodes[each].dtype)}
    firsts = [each for each in rounded if rounded.isdisjoint(walk(onward(each), onward))]
    return sorted(firsts) or [at]


def _rounded_bias(graph: ErrorGraph, at: int) -> list[int]:
    """What attention adds to its scores, if the errors of its queries and keys are too small to explain its own."""
    node, inputs = graph.nodes[at], graph.measured[at].inputs
    if node.kind is not Kind.ATTENTION or len(inputs) < 2:
        return []
    query, key = map(graph.reading, inputs[:2])
    of_scores = math.hypot(query.gap * key.size, query.size * key.gap) / math.sqrt(query.values * key.values)
    if _UNSCALED * of_scores > graph.errors[at]:
        return []
    others = (parent for parent in node.parents if parent not in node.sensitive and graph.errors[parent])
    return [parent for parent in others if not graph.nodes[parent].is_activation]


def _worst(graph: ErrorGraph, candidates: list[int]) -> list[int]:
    return [max(candidates, key=graph.errors.__getitem__)] if candidates else []


def _is_explicit(graph: ErrorGraph, at: int) -> bool:
    """The code itself asks for 16 bits here. Autocast's casts come from the same line as the matmul that they feed."""
    node = graph.nodes[at]
    readers = [graph.nodes[reader] for reader in graph.readers[at]]
    by_autocast = any(
        reader.site is node.site and (reader.kind in (Kind.MATMUL, Kind.ATTENTION) or reader.name in _AUTOCAST_OPS)
        for reader in readers
    )
    return node.name in _FACTORIES or (node.kind is Kind.CAST and not by_autocast)
