"""How far the gradients are from float32's: all together, each parameter's, and where that error comes in."""

import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from ..facts import Key, Site
from ..policy.formats import FLOAT32
from ..report.table import ParameterRow
from ..shadow.gradient_meter import GradientNote, GradientSums
from ..trace.op import Node, Phase
from ..util.names import count
from .blame import family
from .errors import ErrorGraph

_MAIN_PART = 1 / 3
_SUMS = frozenset({"add", "sub"})  # their inputs' errors add up as they are, and not relative to their sizes


class GradientError(NamedTuple):
    """What was not measured is None."""

    error: float | None = None
    at_least: float | None = None  # what was measured of it, where some error was lost on the way
    cosine: float | None = None
    norm: float | None = None  # of float32's gradient, without a loss scaler's factor
    underflow: float | None = None
    not_finite: int = 0  # values
    parameters: tuple[ParameterRow, ...] = ()
    limits: tuple[str, ...] = ()


class Source(NamedTuple):
    """One line's ops, in equal layers, and about which part of the gradient's squared error they bring in."""

    nodes: list[Node]
    part: float


def gradient_error(graph: ErrorGraph) -> GradientError:
    notes = graph.recording.gradients
    if not notes:
        return GradientError()
    limits = []
    if graph.recording.has_shadows and any(None in note.makers for note in notes):
        limits.append("some gradients are sparse, or come from code that was not traced")
    total = _sums(graph, notes)
    if total.not_finite:
        hint = ", as in a loss scaler's first steps" if graph.recording.loss_scale else ""
        values = count(int(total.not_finite), "value")
        limits.append(f"the gradients' error and cosine were not measured: they have {values} of inf or NaN{hint}")
    is_whole = all(_is_whole(graph, note) for note in notes)
    has_size = total.exact > 0 and not total.not_finite
    if is_whole and not (has_size or total.not_finite):
        limits.append("the gradients' error and cosine were not measured: in float32 they are all zero")
    is_measured = is_whole and has_size
    is_lost = any(graph.gaps.is_lost(at) for note in notes for at in note.makers)
    has_bound = has_size and total.gap > 0 and not (is_whole or is_lost)
    scale = math.prod(graph.values(graph.recording.loss_scale))
    return GradientError(
        error=_error(total) if is_measured else None,
        at_least=_error(total) if has_bound else None,
        cosine=_cosine(total) if is_measured else None,
        norm=math.sqrt(total.exact) / scale if has_size and 0 < scale < math.inf else None,
        underflow=total.underflowed / total.nonzero if is_whole and total.nonzero else None,
        not_finite=int(total.not_finite),
        parameters=tuple(_parameters(graph, total.gap if is_measured else 0.0)),
        limits=tuple(limits),
    )


def gradient_makers(graph: ErrorGraph) -> list[int]:
    return [at for note in graph.recording.gradients for at in note.makers if at is not None]


def gradient_sources(graph: ErrorGraph) -> list[Source]:
    """Where the error comes in, the largest part first.

    Each parameter's part is handed back through the graph. An op keeps as much as its error exceeds that of its
    inputs. This takes the inputs' errors to be independent, so the parts are estimates.
    """
    parts: dict[int, float] = defaultdict(float)
    for note in graph.recording.gradients:
        if note.makers and note.makers[-1] is not None:
            parts[note.makers[-1]] += _sums(graph, [note]).gap
    total = math.fsum(parts.values())
    kept: dict[object, dict[int, float]] = defaultdict(dict)
    for at in range(max(parts, default=-1), -1, -1) if total else ():
        if not (part := parts.pop(at, 0.0)):
            continue
        handed_on = _inputs_parts(graph, at)
        for parent, share in handed_on.items():
            parts[parent] += part * share
        own = part * (1 - math.fsum(handed_on.values()))
        if own > 0:
            node = _last_rounding(graph, graph.nodes[at])
            ops = kept[node.site.line, family(node.site.module), node.name, node.phase is Phase.BACKWARD]
            ops[node.index] = ops.get(node.index, 0.0) + own
    found = [
        Source([graph.nodes[at] for at in sorted(ops, key=ops.__getitem__, reverse=True)], sum(ops.values()) / total)
        for ops in kept.values()
    ]
    return sorted(found, key=lambda source: -source.part)


def main_source(sources: Sequence[Source]) -> Site | None:
    """None unless one place stands out."""
    return sources[0].nodes[0].site if sources and sources[0].part >= _MAIN_PART else None


def _last_rounding(graph: ErrorGraph, node: Node) -> Node:
    """The op itself if it rounds. If it only amplifies, as a float32 softmax does, the op whose rounding that is."""
    while node.format is None or node.format.holds(FLOAT32):
        worst = max(node.parents, key=lambda at: graph.readings[at].error, default=None)
        if worst is None or not graph.readings[worst].error:
            break
        node = graph.nodes[worst]
    return node


def _inputs_parts(graph: ErrorGraph, at: int) -> dict[int, float]:
    """Which part of this op's squared error each input explains. Together they are 1 at most."""
    node = graph.nodes[at]
    if node.name in _SUMS and all(graph.nodes[each].size == node.size for each in node.parents):
        own, *inputs = (_per_value(graph, each) for each in (at, *node.parents))
    else:
        own, *inputs = (graph.readings[each].error ** 2 for each in (at, *node.parents))
    whole = max(own, math.fsum(inputs))
    return {parent: error / whole for parent, error in zip(node.parents, inputs, strict=True) if error}


def _per_value(graph: ErrorGraph, at: int) -> float:
    reading = graph.readings[at]
    return reading.gap**2 / reading.values if reading.values else 0.0


def _parameters(graph: ErrorGraph, all_squares: float) -> Iterable[ParameterRow]:
    by_name: dict[Key, list[GradientNote]] = defaultdict(list)
    for note in graph.recording.gradients:
        if note.parameter is not None:
            by_name[note.parameter].append(note)
    for (model, name), notes in by_name.items():
        sums = _sums(graph, notes)
        if sums.not_finite or not all(_is_whole(graph, note) for note in notes):
            yield ParameterRow(model or "", name)
        else:
            part = sums.gap / all_squares if all_squares else None
            yield ParameterRow(model or "", name, _error(sums), _cosine(sums), part)


def _is_whole(graph: ErrorGraph, note: GradientNote) -> bool:
    return all(at is not None and not graph.gaps.is_lower_bound(at) for at in note.makers)


def _sums(graph: ErrorGraph, notes: Sequence[GradientNote]) -> GradientSums:
    pieces = [graph.values(where) for note in notes for where in note.sums]
    return GradientSums(*map(math.fsum, zip(*pieces, strict=True)))


def _error(sums: GradientSums) -> float:
    if sums.exact:
        return math.sqrt(sums.gap / sums.exact)
    return math.inf if sums.gap else 0.0


def _cosine(sums: GradientSums) -> float | None:
    """From the three lengths, which keeps the digits that a dot product near 1 would lose."""
    real, exact = math.sqrt(sums.real), math.sqrt(sums.exact)
    if not 0 < real * exact < math.inf:
        return None
    return max(-1.0, min(1.0, 1 - (sums.gap - (real - exact) ** 2) / (2 * real * exact)))
