"""How far the model's output is from float32's, and each module's share of that."""

import math
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from ..facts import Amplification, Fault, Key
from ..report.text import NATS, percent
from ..shadow.distance import Distance
from ..shadow.output import final_outputs
from ..shadow.output_meter import OutputNote
from .choices import left_out
from .errors import ErrorGraph

# Shares are the first term of a series. They are shown only if they add up to about the error.
_MOST_UNEXPLAINED = 0.4
_MOST_UNEXPLAINED_BEHIND_A_JUMP = 0.05
_NO_OUTPUT = "the output's error was not measured: no call of the model was seen to return a floating-point tensor"
_NO_SHADOW = "the output's error was not measured, since it has no shadow"
_UNDEFINED = "the output's error was not measured: it is inf or NaN in float32 too"


class OutputError(NamedTuple):
    """`distance` is None where it was not measured. A `limit` says why, unless a lost shadow does, or what it lacks."""

    nodes: tuple[int, ...]
    distance: Distance | None = None
    at_least: float | None = None  # what was measured of it, where some error was lost on the way
    unit: str | None = None
    parts: tuple[str, ...] = ()  # the modules that returned it, where the model itself was not called
    is_sampled: bool = False
    leaves_out_choices: bool = False  # a choice or a draw before it is not float32's
    limit: str | None = None


def output_error(graph: ErrorGraph) -> OutputError:
    """Over all calls of the model."""
    outputs = final_outputs([each for each in graph.recording.outputs if graph.counts(each.origin)], graph.nodes)
    nodes = tuple(each.node for each in outputs)
    if not outputs:
        return OutputError(nodes, limit=_NO_OUTPUT if graph.recording.module_calls else None)
    if any(map(graph.gaps.is_lost, nodes)):
        return OutputError(nodes)
    is_lower_bound = any(map(graph.gaps.is_lower_bound, nodes))
    distance = Distance()
    for output in outputs:
        note: OutputNote = output.values
        if note.sums is None or (not note.has_shadow and graph.errors[output.node]):
            return OutputError(nodes, limit=None if is_lower_bound else _NO_SHADOW)
        distance.include(graph.values(note.sums), are_logits=output.dim is not None)
    if distance.error is None:
        return OutputError(nodes, limit=_UNDEFINED)
    found = OutputError(
        nodes,
        distance,
        unit=distance.unit,
        parts=tuple({name: None for each in outputs if (name := graph.modules.names[each.module].name)}),
        is_sampled=any(output.values.is_sampled for output in outputs),
        leaves_out_choices=left_out(graph, graph.upstream(nodes)) is not None,
    )
    if distance.undefined:
        part = f"{percent(distance.undefined / distance.total)} of its {'rows' if distance.unit == NATS else 'values'}"
        found = found._replace(limit=f"the output's error leaves out {part}, which are inf or NaN in float32 too")
    if is_lower_bound:
        return found._replace(distance=None, at_least=distance.error) if distance.error else OutputError(nodes)
    return found


def module_shares(graph: ErrorGraph, output: OutputError, faults: Sequence[Fault]) -> dict[Key | None, float] | None:
    """Each module's part of the output's squared error. None where the parts do not explain it."""
    if output.distance is None or not 0 < output.distance.squares < math.inf:
        return None
    shares: dict[Key | None, float] = defaultdict(float)
    final = set(output.nodes)
    for note in graph.recording.shares:
        if final.issuperset(note.outputs):
            for module, squares in note.squares.items():
                shares[module] += squares / output.distance.squares
    has_jump = any(isinstance(fault, Amplification) for fault in faults)
    unexplained = abs(1 - math.fsum(shares.values()))
    return shares if unexplained <= (_MOST_UNEXPLAINED_BEHIND_A_JUMP if has_jump else _MOST_UNEXPLAINED) else None
