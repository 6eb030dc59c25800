"""The table of a full comparison."""

import math
from collections import defaultdict
from collections.abc import Sequence

from ..facts import Fault, Key, Named
from ..policy.formats import is_low_precision
from ..policy.precision import dtype_name
from ..report.table import GradientSource, Row, Table
from ..shadow.distance import Distance
from ..shadow.module_meter import ModuleCall
from ..trace.op import Phase
from ..trace.op_table import users_name
from ..util.names import summarize
from .blame import place_of
from .choices import choices_for_table
from .errors import ErrorGraph
from .gradients import GradientError, Source
from .jumps import far_off
from .largest import largest_activation
from .output import OutputError, module_shares
from .ranges import fp8_casts

_MOST_SOURCES = 8
_SMALLEST_PART = 0.02  # of the gradient's squared error


def make_table(
    graph: ErrorGraph, faults: Sequence[Fault], output: OutputError, gradients: GradientError, sources: Sequence[Source]
) -> Table:
    loss, float32_loss = _losses(graph)
    largest, distance = largest_activation(graph), output.distance or Distance()
    dtypes = (node.dtype for node in graph.nodes if is_low_precision(node.dtype) and graph.counts(node.index))
    return Table(
        dtypes=tuple(map(dtype_name, dict.fromkeys(dtypes))),
        loss=loss,
        float32_loss=float32_loss,
        gradient_cosine=gradients.cosine,
        gradient_underflow=gradients.underflow,
        gradients_not_finite=gradients.not_finite,
        largest=largest.value if largest else 0.0,
        largest_in=place_of([largest.site]) if largest else "",
        rows=_rows(graph, faults, module_shares(graph, output, faults)),
        faults=len(faults),
        had_backward=bool(graph.recording.gradients),
        shadowed=graph.gaps.share_shadowed(graph.leads_to_loss),
        output_error=distance.error,
        output_unit=output.unit,
        kl_divergence=distance.kl_divergence,
        worst_likely_token=distance.worst_likely_token,
        top_picks_differ=distance.top_picks_differ,
        choices=choices_for_table(graph),
        output_of=summarize(output.parts),
        output_is_sampled=output.is_sampled,
        output_leaves_out_choices=output.leaves_out_choices,
        gradient_error=gradients.error,
        parameters=gradients.parameters,
        gradient_sources=tuple(_source(each) for each in sources[:_MOST_SOURCES] if each.part >= _SMALLEST_PART),
        fp8_casts=fp8_casts(graph),
        output_error_at_least=output.at_least,
        gradient_error_at_least=gradients.at_least,
        flops=dict(graph.recording.flops),
    )


def _losses(graph: ErrorGraph) -> tuple[float | None, float | None]:
    if (note := graph.recording.loss) is None:
        return None, None
    real, exact = graph.values(note.values)
    return real, None if note.writer is None or graph.gaps.is_lower_bound(note.writer) else exact


def _source(source: Source) -> GradientSource:
    first, sites = source.nodes[0], [node.site for node in source.nodes]
    modules = dict.fromkeys(site.module.name for site in sites if site.module)
    return GradientSource(
        users_name(first.name),
        place_of(sites),
        first.site.line,
        is_backward=first.phase is Phase.BACKWARD,
        calls=len(source.nodes),
        part=source.part,
        modules=tuple(modules),
    )


def _rows(graph: ErrorGraph, faults: Sequence[Fault], shares: dict[Key | None, float] | None) -> tuple[Row, ...]:
    calls = [call for call in graph.recording.module_calls if graph.counts(call.writer)]
    by_module: dict[Key, list[ModuleCall]] = defaultdict(list)
    for call in calls:
        by_module[call.module.key].append(call)
    added = _added_errors(graph, calls)
    at_fault = {_key(fault.op.site.module) for fault in faults}
    limits = {call.module.key: far_off(graph, call.writer) for call in calls if call.writer is not None}
    equals = {module.key for fault in faults for module in fault.modules}
    at_fault |= {key for key in equals & limits.keys() if added.get(key, 0.0) > limits[key]}
    return tuple(
        _row(graph, each, added.get(key, 0.0), key in at_fault, None if shares is None else shares.get(key, 0.0))
        for key, each in by_module.items()
    )


def _row(graph: ErrorGraph, calls: list[ModuleCall], added: float, has_finding: bool, share: float | None) -> Row:
    calls = [call for call in calls if not call.is_replayed] or calls  # a real output counts in place of its replay's
    first, readings = calls[0], [graph.reading(call.reading) for call in calls]
    gap, size = math.hypot(*(each.gap for each in readings)), math.hypot(*(each.size for each in readings))
    sizes = [abs(value) for call in calls for value in graph.values(call.extremes)]
    has_nan, has_overflowed = any(map(math.isnan, sizes)), any(each.overflowed for each in readings)
    error = gap / size if size else 0.0
    is_undefined = has_nan and not has_overflowed  # its shadow is NaN too
    return Row(
        first.module.model or "",
        first.module.name,
        first.kind,
        dtype_name(first.dtype),
        error=math.inf if has_overflowed else error,
        added=added,
        largest=math.nan if has_nan else max(sizes),
        has_finding=has_finding,
        is_lower_bound=is_undefined or any(graph.gaps.is_lower_bound(call.writer) for call in calls),
        is_replayed=first.is_replayed,
        share=share,
        is_sampled=any(call.is_sampled for call in calls),
    )


def _added_errors(graph: ErrorGraph, calls: Sequence[ModuleCall]) -> dict[Key | None, float]:
    """By module: the error of what its own ops hand on, less the error of what they were handed."""
    taken: dict[Key | None, float] = defaultdict(float)
    given: dict[Key | None, float] = defaultdict(float)
    owners = [_key(node.site.module) for node in graph.nodes]
    for at in graph.leads_to_loss:
        for parent in graph.nodes[at].parents:
            if owners[parent] != owners[at] and graph.readings[parent].values > 1:
                taken[owners[at]] = max(taken[owners[at]], graph.errors[parent])
                given[owners[parent]] = max(given[owners[parent]], graph.errors[parent])
    for at in (call.writer for call in calls if call.writer is not None):
        given[owners[at]] = max(given[owners[at]], graph.errors[at])
    return {owner: max(0.0, error - taken[owner]) for owner, error in given.items()}


def _key(module: Named | None) -> Key | None:
    return None if module is None else module.key
