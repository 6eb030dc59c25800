"""All that is concluded from one recorded pass."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass

import torch

from ..facts import ChangedChoice, Fault, Outcome, PassFigures
from ..report.table import Table
from ..shadow.recording import Recording
from ..trace.op_table import users_name
from ..util.source import short_paths
from .choices import changed_choices, left_out
from .errors import ErrorGraph
from .gradients import GradientError, gradient_error, gradient_makers, gradient_sources, main_source
from .jumps import amplifications, possible_jumps
from .largest import largest_activation
from .output import OutputError, output_error
from .overflows import hidden_overflows, non_finite_loss
from .results import has_exact_zeros, rounded_results, running_sums
from .table import make_table


@dataclass(frozen=True)
class PassSummary:
    faults: tuple[Fault, ...]
    outcomes: tuple[Outcome, ...]
    figures: PassFigures
    table: Table | None  # of a full recording
    limits: tuple[str, ...]  # what was not compared, and why
    limits_of_figures: tuple[str, ...]  # what the table lacks or leaves out. These hide no fault.
    is_undecided: bool  # a later step's pass could show more
    output_is_partial: bool  # its error leaves out values that are not finite in float32 either


def summarize_pass(recording: Recording) -> PassSummary:
    """This waits for the device."""
    graph = ErrorGraph(recording)
    faults, outcomes = find_faults(graph), find_outcomes(graph)
    output, gradients = output_error(graph), gradient_error(graph)
    sources = gradient_sources(graph) if gradients.error or gradients.at_least else []
    error, at_least = output.distance.error if output.distance else None, output.at_least
    if output.leaves_out_choices:  # a curve has no room for a note
        error, at_least = None, error or at_least
    table = make_table(graph, faults, output, gradients, sources) if recording.is_full else None
    figures = PassFigures(
        output_error=error,
        output_unit=output.unit,
        output_error_at_least=at_least,
        gradient_error_at_least=gradients.at_least,
        largest=largest_activation(graph),
        largest_in_float16=largest_activation(graph, torch.float16),
        gradient_error=gradients.error,
        gradient_norm=gradients.norm,
        gradient_source=main_source(sources),
        loss=table.loss if table else None,
        shadowed=graph.gaps.share_shadowed(graph.leads_to_loss),
        is_sampled=output.is_sampled or _has_samples(graph),
        ran_short_of_memory=recording.ran_short_of_memory,
    )
    return PassSummary(
        faults,
        outcomes,
        figures,
        table=table,
        limits=tuple(map(short_paths, _limits(graph, output))),
        limits_of_figures=tuple(map(short_paths, _limits_of_figures(graph, output, gradients))),
        is_undecided=has_exact_zeros(graph) or any(map(_is_near_miss, outcomes)),
        output_is_partial=bool(output.distance and output.distance.undefined),
    )


def find_faults(graph: ErrorGraph) -> tuple[Fault, ...]:
    """A loss that is not finite leaves nothing else to judge."""
    if graph.non_finite_roots:
        return tuple(non_finite_loss(graph))
    return (*hidden_overflows(graph), *amplifications(graph))


def find_outcomes(graph: ErrorGraph) -> tuple[Outcome, ...]:
    if graph.non_finite_roots:
        return ()
    return (*changed_choices(graph), *rounded_results(graph), *running_sums(graph))


def _behind_figures(graph: ErrorGraph, output: OutputError) -> set[int]:
    return graph.upstream([*graph.recording.losses, *output.nodes, *gradient_makers(graph)])


def _limits_of_figures(graph: ErrorGraph, output: OutputError, gradients: GradientError) -> Iterator[str]:
    """A light recording shows no table, and so has none."""
    if graph.recording.is_full:
        behind_figures = _behind_figures(graph, output)
        yield from graph.gaps.lost_errors(graph.leads_to_loss | behind_figures)
        yield from filter(None, (output.limit, *gradients.limits, left_out(graph, behind_figures)))


def _limits(graph: ErrorGraph, output: OutputError) -> Iterator[str]:
    yield from graph.recording.limits
    yield from graph.gaps.lost_shadows(graph.leads_to_loss | _behind_figures(graph, output))
    for node in (graph.nodes[at] for at in graph.unsure[:1]):
        where = f"{users_name(node.name)} at {node.site.line}"
        yield f"{where} loses its digits in eager code; whether it does compiled is not known"
    for node in (graph.nodes[at] for at in itertools.islice(possible_jumps(graph), 1)):
        where = f"{users_name(node.name)} at {node.site.line}"
        yield f"{where} may lose its digits, but a sample is too little to tell; `precision-hooks compare` can"


def _has_samples(graph: ErrorGraph) -> bool:
    return any(graph.measured[at].is_sampled for at in graph.leads_to_loss)


def _is_near_miss(outcome: Outcome) -> bool:
    return isinstance(outcome, ChangedChoice) and outcome.is_noise and not outcome.changed
