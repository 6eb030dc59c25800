"""Finds the inf and NaN that a narrow range made, and that became wrong finite values on the way to the loss."""

import math
from collections.abc import Iterator

import torch

from ..facts import HiddenOverflow, NonFiniteLoss
from ..policy.formats import FLOAT16
from ..trace.graph import walk
from ..trace.op_table import AMPLIFYING, DIVISIONS, Kind
from .blame import distinct, modules_like, region
from .errors import ErrorGraph
from .jumps import GROWTH

_WRONG = 0.02  # an error that ordinary rounding does not explain
_GROWING = frozenset({"add", "mul", "pow", "sum", "linalg_vector_norm", "_to_copy"})
_TESTS = frozenset({"isnan", "isinf", "isposinf", "isneginf", "ne"})
_INTEGERS = (torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8)
_NEAR_THE_LIMIT = 0.9 * FLOAT16.largest  # models clamp to 1,000 below it


def hidden_overflows(graph: ErrorGraph) -> Iterator[HiddenOverflow]:
    hiders: dict[int, tuple[int, float | None]] = {}
    for at in sorted(graph.leads_to_loss):
        found = _hider(graph, at) if _overflows(graph, at) else None
        if found and graph.occurs_in_compiled_code(at, [at]):
            hiders[at] = found
    told: set[int] = set()
    for at, equals in distinct(graph, hiders).items():
        hider, damage = hiders[at]
        if hider not in told:
            told.add(hider)
            reading = graph.readings[at]
            yield HiddenOverflow(
                graph.call(at),
                share=reading.overflowed / reading.values if reading.overflowed else None,
                hidden_by=graph.call(hider),
                after=damage,
                is_cast=graph.nodes[at].kind is Kind.CAST,
                modules=modules_like(graph, equals),
                region=region(graph, _too_large(graph, at), at, equals),
            )


def non_finite_loss(graph: ErrorGraph) -> Iterator[NonFiniteLoss]:
    """The overflow that nothing hid."""
    for at in sorted(graph.leads_to_loss) if graph.non_finite_roots else ():
        if _overflows(graph, at) and not graph.non_finite_roots.isdisjoint(_spread(graph, at)):
            yield NonFiniteLoss(graph.call(at), modules_like(graph, [at]), region(graph, _too_large(graph, at), at, []))
            return


def _overflows(graph: ErrorGraph, at: int) -> bool:
    node = graph.nodes[at]
    if graph.readings[at].overflowed:
        return not any(graph.readings[parent].overflowed or _has_inf(graph, parent) for parent in node.parents)
    # Beyond the budget there is no shadow to ask. These ops make +inf from finite values only for lack of range.
    fewest_inputs = 2 if node.name == "add" else 1  # or else it may add a mask
    can_grow = node.kind is Kind.MATMUL or (node.name in _GROWING and len(node.parents) >= fewest_inputs)
    is_candidate = node.dtype == torch.float16 and node.is_activation and can_grow and _has_inf(graph, at)
    has_finite_inputs = bool(node.parents) and all(map(graph.is_finite, node.parents))
    return is_candidate and has_finite_inputs and not graph.readings[at].non_finite


def _has_inf(graph: ErrorGraph, at: int) -> bool:
    return math.inf in graph.values(graph.nodes[at].extremes)


def _spread(graph: ErrorGraph, at: int) -> list[int]:
    return list(walk([at], lambda each: (r for r in graph.readers[each] if not graph.is_finite(r))))


def _too_large(graph: ErrorGraph, at: int) -> list[int]:
    """The ops that a fix must cover: the values stay large until the first norm or softmax after this op."""

    def onward(each: int) -> list[int]:
        has_ended = each != at and (graph.nodes[each].kind in AMPLIFYING or graph.is_finite(each))
        readers = [] if has_ended else graph.readers[each]
        return [reader for reader in readers if (module := graph.nodes[reader].site.module) and module.name]

    return list(walk([at], onward))


def _hider(graph: ErrorGraph, at: int) -> tuple[int, float | None] | None:
    """The op that made the values finite again, and wrong, with the error if it is known. `tanh(inf)` is right."""
    spread = _spread(graph, at)
    lacked_range = graph.nodes[at].kind not in AMPLIFYING  # and it is no 0/0
    for reader in (reader for each in spread for reader in graph.readers[each] if graph.is_finite(reader)):
        node = graph.nodes[reader]
        if lacked_range and _answers_overflow(graph, reader, set(spread)):
            return reader, None
        if node.kind is Kind.CAST and node.dtype in _INTEGERS:  # no integer stands for inf or NaN
            return reader, None
        if graph.is_measured(reader) and any(graph.readings[parent].overflowed for parent in node.parents):
            is_discarded = reader not in graph.roots and all(map(graph.discards, graph.readers[reader]))
            damage = _damage(graph, reader)
            if not is_discarded and damage > max(_WRONG, GROWTH * graph.error_before(at)):
                return reader, damage
        elif lacked_range and (node.name == "nan_to_num" or node.name in DIVISIONS):  # no shadow came this far
            return reader, None
    return None


def _damage(graph: ErrorGraph, hider: int) -> float:
    """A wrong scale shows in full only once it is applied, so the next products count too."""
    scaled = walk([hider], lambda at: (r for r in graph.readers[at] if graph.nodes[r].name in ("mul", "div")), 2)
    return max(graph.errors[at] for at in scaled)


def _answers_overflow(graph: ErrorGraph, at: int, bad: set[int]) -> bool:
    """A clamp to float16's limit, or a test for NaN. The shadow follows both, and a float32 run has neither."""
    node = graph.nodes[at]
    if node.name.startswith("clamp"):
        return max(map(abs, graph.values(node.extremes)), default=0) > _NEAR_THE_LIMIT

    def tests(each: int) -> list[int]:
        return [parent for parent in graph.nodes[each].parents if graph.nodes[parent].dtype == torch.bool]

    asked = (each for each in walk(tests(at), tests, 3) if graph.nodes[each].name in _TESTS)
    return node.dtype.is_floating_point and any(not bad.isdisjoint(graph.nodes[each].parents) for each in asked)
