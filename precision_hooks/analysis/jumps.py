"""Finds the ops that turned ordinary rounding into a large error which reaches the loss."""

import math
from collections.abc import Iterator

from ..facts import Amplification
from ..policy.formats import is_low_precision
from ..trace.graph import walk
from ..trace.op_table import AMPLIFYING, DIVISIONS, LOGARITHMS, SOFTMAXES, Kind
from .blame import distinct, modules_like, region
from .errors import ErrorGraph

FAR_OFF = 0.1
GROWTH = 8
_ORDINARY = 0.01
_WIDESPREAD = 0.03  # the error in L1, which a few flipped values do not reach
_FACTORIES = frozenset({"arange", "linspace", "logspace", "full", "full_like", "scalar_tensor"})
_AUTOCAST_OPS = frozenset({"mm", "bmm", "matmul"})  # beside the layers: these may be outer products


def amplifications(graph: ErrorGraph) -> Iterator[Amplification]:
    jumps = (at for at in sorted(graph.leads_to_loss) if _jumps(graph, at))
    consumers = {at: found for at in jumps if (found := _sensitive_consumer(graph, at)) is not None}
    consumers = {at: found for at, found in consumers.items() if graph.occurs_in_compiled_code(at, _sources(graph, at))}
    downstream: set[int] = set()
    for at, equals in distinct(graph, consumers).items():
        before = graph.error_before(at)
        if at in downstream and before > _ORDINARY:  # it only passes on the damage of an earlier one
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


def _jumps(graph: ErrorGraph, at: int) -> bool:
    node, error = graph.nodes[at], graph.errors[at]
    if error <= FAR_OFF or graph.measured[at].mixes_lost_shadows or error <= GROWTH * graph.error_before(at):
        return False
    return all(graph.readings[each].overflowed == 0 for each in (at, *node.parents))


def _sensitive_consumer(graph: ErrorGraph, at: int) -> int | None:
    """The op that needed the lost digits.

    Differences and means come out far off in sound runs too, whenever they are near zero: a converged regression, or
    DPO's first step. They count only if the result, still far off, goes where its digits matter.
    """
    if graph.nodes[at].kind in AMPLIFYING:
        return at if _is_damaged(graph, at) else None
    for far_off in walk([at], lambda each: (r for r in graph.readers[each] if graph.errors[r] > FAR_OFF)):
        for reader in graph.readers[far_off]:
            node = graph.nodes[reader]
            if far_off in node.sensitive and (node.kind is Kind.CHOICE or _is_damaged(graph, reader, by_log=True)):
                return reader
            if node.kind is Kind.MATMUL and not graph.nodes[far_off].is_activation and graph.errors[reader] > FAR_OFF:
                return reader  # the batch itself lost its digits
    return None


def _is_damaged(graph: ErrorGraph, at: int, *, by_log: bool = False) -> bool:
    """An amplifier's result is far off in more than a few values, and the ops after it do not discard those."""
    reading = graph.readings[at]
    if by_log and graph.nodes[at].name in LOGARITHMS:  # its gradient divides by the wrong value
        return reading.gap > FAR_OFF * math.sqrt(reading.values)
    if graph.errors[at] <= FAR_OFF or reading.gap_l1 < _WIDESPREAD * reading.size_l1:
        return False
    if (reading.gap_l1 / reading.gap) ** 2 < min(4, reading.values / 4):  # about how many values are off
        return False

    def discards(each: int) -> bool:
        node = graph.nodes[each]
        if node.name in LOGARITHMS and graph.nodes[at].name in SOFTMAXES | {"exp"}:  # a log-softmax, written out
            return True
        if node.name in LOGARITHMS | DIVISIONS and graph.is_measured(each):
            return graph.errors[each] <= FAR_OFF
        return graph.discards(each)

    for each in walk([at], lambda each: (r for r in graph.readers[each] if not discards(r))):
        is_mixed_in = graph.errors[each] <= FAR_OFF and graph.nodes[each].name != "sum"  # a sum may be a softmax's
        if is_mixed_in or each in graph.roots or graph.nodes[each].kind is Kind.MATMUL:
            return True
    return False


def _sources(graph: ErrorGraph, at: int) -> list[int]:
    """Where the rounding came in: the first 16-bit ops on the way here that the error cannot do without."""
    node = graph.nodes[at]
    starts = [parent for parent in node.sensitive or node.parents if graph.errors[parent]]
    above = [set(walk([start], graph.parents, 6)) for start in starts]
    cancelled = set.intersection(*above) - set(starts) if len(starts) > 1 and not node.sensitive else set()

    def onward(each: int) -> list[int]:
        if graph.nodes[each].kind is Kind.MATMUL:
            return []
        parents = [p for p in graph.nodes[each].parents if 4 * graph.errors[p] > graph.errors[each] > 0]
        parents = [parent for parent in parents if parent not in cancelled]
        return _worst(graph, parents) if graph.nodes[each].is_activation else parents

    path = list(walk(starts, onward))
    rounded = {each for each in path if is_low_precision(graph.nodes[each].dtype)}
    firsts = [each for each in rounded if rounded.isdisjoint(walk(onward(each), onward))]
    return sorted(firsts) or [at]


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
