"""The choices and draws that differ from float32's: those that a cast would cure, and those that figures leave out."""

from collections.abc import Collection, Iterator
from dataclasses import dataclass, field

from ..facts import ChangedChoice
from ..policy.formats import is_8_bit, is_low_precision
from ..policy.precision import dtype_name
from ..report.table import Choice
from ..report.text import percent
from ..shadow.choices import CLIPS, WHOLE_NUMBERS, ChoiceNote
from ..trace.graph import walk
from ..trace.op import Node, Phase
from ..trace.op_table import Kind, users_name
from .blame import family, place_of
from .errors import ErrorGraph
from .gaps import in_brackets
from .stretches import roundings, since_last_layer

_MOST_NAMED = 3
_MOST_HOPS = 4  # from a scale's logarithm, through a round and a clamp, to its cast to a byte
_SAMPLE_DTYPES = ("int16",)  # of a signal, as in a WAV file. torch takes no such index, so they choose nothing.


@dataclass
class _Total:
    """Over one line's calls, and over equal layers."""

    what: str
    is_shown: bool
    ops: list[int] = field(default_factory=list)
    differ: float = 0.0
    harmful: float = 0.0
    total: float = 0.0
    values: float = 0.0
    is_noise: bool = False


def changed_choices(graph: ErrorGraph) -> Iterator[ChangedChoice]:
    """What rounding after the last layer has changed."""
    for each in _totals(graph, curable=True).values():
        first = each.ops[0]
        if not (each.harmful or each.is_noise) or (each.what == WHOLE_NUMBERS and _makes_samples(graph, first)):
            continue
        rounded = [node.index for node in roundings(since_last_layer(graph.nodes, first))]
        if rounded and graph.occurs_in_compiled_code(first, rounded, may_doubt=False):
            modules = {id(module): module for at in each.ops if (module := graph.nodes[at].site.module)}
            yield ChangedChoice(
                graph.call(first),
                each.what,
                each.harmful,
                each.total,
                each.values,
                each.is_noise,
                roundings=tuple(map(graph.call, rounded)),
                modules=tuple(modules.values()),
            )


def choices_for_table(graph: ErrorGraph) -> tuple[Choice, ...]:
    curable, found = _totals(graph, curable=True), []
    for key, each in _totals(graph, curable=False).items():
        if each.is_shown and each.differ:
            cured = curable[key].differ / max(1, curable[key].total) if key in curable else 0.0
            where = place_of([graph.nodes[at].site for at in each.ops])
            found.append(Choice(where, each.what, each.differ / each.total, cured))
    return tuple(sorted(found, key=lambda choice: -choice.differ))


def left_out(graph: ErrorGraph, ops: Collection[int]) -> str | None:
    """The shadow takes this run's choices and draws. This says where, among these ops, float32's are not the same."""
    found = [*_other_choices(graph, ops), *_other_steps(graph, ops)]
    if not found:
        return None
    if len(found) > _MOST_NAMED:
        found[_MOST_NAMED:] = [f"{len(found) - _MOST_NAMED} more"]
    return f"the figures follow this run's choices and draws, and leave out that {', and that '.join(found)}"


def _other_choices(graph: ErrorGraph, ops: Collection[int]) -> Iterator[str]:
    # A model that reads a value back may branch on it, which no edge of the graph shows.
    branched_on = graph.upstream(at for at in graph.recording.read_back if graph.nodes[at].site.module)
    for each in _totals(graph, curable=False).values():
        used = [at for at in each.ops if (at in ops or at in branched_on) and at not in graph.recording.unused_picks]
        if used and each.is_shown and each.differ and each.what != CLIPS:  # the shadow clips for itself
            where = in_brackets([graph.nodes[at].site for at in used])
            yield f"{percent(each.differ / each.total)} of the {each.what}{where} differ from float32's"


def _other_steps(graph: ErrorGraph, ops: Collection[int]) -> Iterator[str]:
    """Draws, and steps that are not counted."""
    counted = {note.node for note in graph.recording.choices}
    found: dict[tuple[str, str], list[Node]] = {}
    for node in (graph.nodes[at] for at in sorted(ops) if at not in counted):
        if node.phase is not Phase.FORWARD or node.kind not in (Kind.RANDOM, Kind.STEP):
            continue
        if any(graph.errors[parent] for parent in node.parents):
            found.setdefault((node.name, "may come out otherwise in float32"), []).append(node)
        elif node.kind is Kind.RANDOM and is_low_precision(node.dtype) and node.name != "bernoulli":  # a dropout's mask
            found.setdefault((node.name, f"draws in {dtype_name(node.dtype)}"), []).append(node)
    for (name, how), nodes in found.items():
        yield f"{users_name(name)}{in_brackets([node.site for node in nodes])} {how}"


def _makes_samples(graph: ErrorGraph, at: int) -> bool:
    """Whether these whole numbers end up as the samples of a signal."""
    return any(dtype_name(node.dtype) in _SAMPLE_DTYPES for node in _next_ops(graph, at))


def _prepares_8_bits(graph: ErrorGraph, note: ChoiceNote) -> bool:
    """A cast to 8 bits is clamped first, and its scale may be rounded to a power of two, which cancels afterwards."""
    if note.what == CLIPS and any(is_8_bit(node.dtype) for node in _next_ops(graph, note.node)):
        return True
    return any(graph.nodes[at].name == "log2" for at in walk([note.node], graph.parents, _MOST_HOPS))


def _next_ops(graph: ErrorGraph, at: int) -> list[Node]:
    """The op, and those that take up its result at once, as in a round, a clamp and a cast."""
    later = graph.nodes[at : at + 4]
    onward = walk([at], lambda each: (node.index for node in later if each in node.parents))
    return [graph.nodes[each] for each in onward]


def _totals(graph: ErrorGraph, *, curable: bool) -> dict[object, _Total]:
    totals: dict[object, _Total] = {}
    has_8_bits = bool(graph.recording.choices) and any(is_8_bit(node.dtype) for node in graph.nodes)
    for note in graph.recording.choices:
        if note.is_curable != curable or note.node >= len(graph.nodes):
            continue
        node = graph.nodes[note.node]
        if has_8_bits and _prepares_8_bits(graph, note):
            continue
        key = node.site.line, family(node.site.module), node.name, note.what, note.is_shown
        each = totals.setdefault(key, _Total(note.what, note.is_shown))
        differ, harmful, total, values, is_noise = graph.values(note.counts)
        each.ops.append(note.node)
        each.differ += differ
        each.harmful += harmful
        each.total += total
        each.values += values
        each.is_noise |= is_noise > 0
    return totals
