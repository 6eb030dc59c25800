"""Makes each choice again from the shadows, and counts how often it differs. The shadows still follow the real one."""

import functools
import math
import os
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch

from ..compat.tensors import last_block, plain
from ..facts import ChangedChoice
from ..report.table import Choice
from ..trace.op import Op
from ..util.names import summarize
from .blame import family
from .engine import Shadow
from .errors import ErrorGraph
from .tail import roundings, since_last_layer

_PLACES = 8  # where there are fewer rows, the first places of their order are compared
_TOSS_UP = 0.01  # a probability this near to one half decides nothing
_NOISE = 2e-6  # and this near to a threshold, float32 itself could go either way
_Pair = Callable[..., tuple[torch.Tensor, torch.Tensor] | None]  # a real tensor, or its last rows, with the shadow


class Count(NamedTuple):
    what: str
    differ: torch.Tensor
    harmful: torch.Tensor  # of those
    total: torch.Tensor | int
    values: int
    is_noise: torch.Tensor | bool = False  # float32's values are all but equal, so rounding alone decides
    is_shown: bool = True


def _order(op: Op, given: dict[str, Any], pair: _Pair) -> Iterator[Count]:
    source, picks = given["self"], next((each for each in op.outputs if each.dtype == torch.int64), None)
    dim = given.get("dim", -1 if op.name in ("sort", "argsort", "topk") else None)
    dim = 0 if dim is None and source.dim() == 1 else dim
    if picks is None or dim is None or not source.dim() or source.size(dim) < 2 or not (found := pair(source, dim)):
        return
    is_sort = "sort" in op.name
    is_largest = given.get("descending", False) if is_sort else given.get("largest", "min" not in op.name)
    picks = picks if picks.dim() == source.dim() else picks.unsqueeze(dim)
    rows = tuple(
        slice(None) if at == dim % source.dim() else slice(-size, None) for at, size in enumerate(found[0].shape)
    )
    real, shadow, picks = (
        each.movedim(dim, -1).flatten(0, -2) if each.dim() > 1 else each[None] for each in (*found, picks[rows])
    )
    real, shadow = (real, shadow) if is_largest else (-real, -shadow)
    places = min(real.size(1), math.ceil(_PLACES / len(real)))

    def misplaced(order: torch.Tensor, values: torch.Tensor) -> torch.Tensor:
        return ((values.gather(1, order) - values.topk(order.size(1)).values).abs() > 0).sum()

    if is_sort:
        for what, order, values in (("first", picks, shadow), ("last", picks.flip(1), -shadow))[: 2 - is_largest]:
            wrong = misplaced(order[:, :places], values)
            yield Count(
                f"{what} places", wrong, wrong, len(real) * places, len(real) * places, is_shown=what == "first"
            )
        return
    wrong = (shadow.gather(1, picks) < shadow.topk(picks.size(1)).values[:, -1:]).sum()
    yield Count(
        "picks" if picks.size(1) == 1 else f"top-{picks.size(1)} picks", wrong, wrong, picks.numel(), picks.numel()
    )
    if places > 1 or picks.size(1) > 1:
        order = (
            real.sort(dim=1, descending=True, stable=True).indices[:, :places] if places > 1 else real.argmax(1, True)
        )
        first = misplaced(order, shadow) * (misplaced(order[:, :1], shadow) > 0)
        yield Count("first places", first, first, order.numel(), order.numel(), is_shown=False)


def _threshold(op: Op, given: dict[str, Any], pair: _Pair) -> Iterator[Count]:
    """It is nearly always false, so its flips count against its rarer outcome."""
    others = [given.get(name) for name in (("min", "max") if op.name.startswith("clamp") else ("other",))]
    is_large = any(torch.is_tensor(other) and other.numel() > 1 for other in others)
    found = [pair(each, whole=is_large) if torch.is_tensor(each) else None for each in (given["self"], *others)]
    if not any(found):
        return
    reals, shadows = zip(
        *(one or (each, each) for one, each in zip(found, (given["self"], *others), strict=True)), strict=True
    )
    if not found[0] and not is_large and given["self"].numel() > 1 << 17:
        return
    is_clamp = op.name.startswith("clamp")

    def outcome(value: torch.Tensor, *bounds: Any) -> torch.Tensor:
        return torch.clamp(value, *bounds) != value if is_clamp else getattr(torch, op.name)(value, *bounds)

    real, shadow = outcome(*reals), outcome(*shadows)
    flips = real & ~shadow if is_clamp else real != shadow  # a value that rounds to a bound is clamped to the same
    is_clear = outcome(shadows[0] * (1 + _NOISE), *shadows[1:]) == outcome(shadows[0] * (1 - _NOISE), *shadows[1:])
    harmful = (flips & is_clear & ((shadows[0] - 0.5).abs() > _TOSS_UP)).sum()
    total = flips.sum() + torch.minimum((real & shadow).sum(), (~real & ~shadow).sum())
    count = Count("clips" if is_clamp else "rarer outcomes", flips.sum(), harmful, total, flips.numel())
    if found[0] and not is_large and flips.numel() > 1:
        count = count._replace(is_noise=(reals[0] - shadows[0]).std() > 4 * shadows[0].std())
    yield count


def _whole_number(op: Op, given: dict[str, Any], pair: _Pair) -> Iterator[Count]:
    """Landing on the next one is what any quantizer risks. The harm is in a dtype that cannot hold it."""
    is_cast = op.name in ("_to_copy", "to")
    if is_cast and (
        op.outputs[0].is_floating_point() or op.outputs[0].is_complex() or op.outputs[0].dtype == torch.bool
    ):
        return
    if not given.get("decimals") and (found := pair(given["self"])):
        real, shadow = map(torch.trunc if is_cast else getattr(torch, op.name), found)
        flips = (real - shadow).abs() > 0
        harmful = flips & ((found[0] - found[1]).abs() > 0.99)
        yield Count("whole numbers", flips.sum(), harmful.sum(), flips.numel(), flips.numel())


def _bucket(op: Op, given: dict[str, Any], pair: _Pair) -> Iterator[Count]:
    edges = given["boundaries" if op.name == "bucketize" else "sorted_sequence"]
    if torch.is_tensor(given["self"]) and given.get("sorter") is None and (found := pair(given["self"], whole=True)):
        right = bool(given.get("right")) or given.get("side") == "right"
        real, shadow = (torch.searchsorted(edges.float(), each.float().contiguous(), right=right) for each in found)
        yield Count("buckets", flips := (real != shadow).sum(), flips, real.numel(), real.numel())


_KINDS = {
    _order: "argmax argmin max min topk sort argsort",
    _threshold: "gt ge lt le clamp clamp_min clamp_max",
    _whole_number: "round floor ceil trunc _to_copy to",
    _bucket: "bucketize searchsorted",
}
_COUNTERS = {name: counter for counter, names in _KINDS.items() for name in names.split()}


class Choices:
    """`tail` shows what a cast would cure. `whole`, if given, shows all that differs from float32."""

    def __init__(self, tail: Shadow, whole: Shadow | None) -> None:
        self._tail, self._whole = tail, whole
        self._counts: list[tuple[int, str, bool, bool, slice]] = []  # node, what, is_shown, is_curable, numbers

    def count(self, op: Op) -> None:
        """Before the op's inputs or their shadows have changed."""
        if (counter := _COUNTERS.get(op.name)) is None or not any(each.is_floating_point() for each in op.inputs):
            return
        graph, given = self._tail.graph, op.named(op.args, op.kwargs)
        at = op.node.index if op.node else len(graph.nodes)
        if all(plain(each) is each for each in op.inputs) and (op.node or op.info.is_in_place):
            for lane in filter(None, (self._tail, self._whole)):
                for what, *numbers, is_shown in counter(op, given, functools.partial(_with_shadow, lane)):
                    self._counts.append((at, what, is_shown, lane is self._tail, graph.numbers.add(*numbers)))

    def facts(self, graph: ErrorGraph) -> Iterator[ChangedChoice]:
        for (_, what, _), (ops, (_, harmful, total, values, is_noise)) in self._totals(graph, curable=True).items():
            rounded = roundings(since_last_layer(graph.nodes, ops[0])) if harmful or is_noise else []
            if rounded and graph.is_suffered(ops[0], [node.index for node in rounded], may_doubt=False):
                modules = {id(module): module for at in ops if (module := graph.nodes[at].site.module)}
                sources = tuple(graph.call(node.index) for node in rounded)
                yield ChangedChoice(
                    graph.call(ops[0]), what, harmful, total, values, is_noise > 0, sources, tuple(modules.values())
                )

    def for_table(self, graph: ErrorGraph) -> tuple[Choice, ...]:
        curable, found = self._totals(graph, curable=True), []
        for key, (ops, (differ, _, total, *_)) in self._totals(graph, curable=False).items():
            sites = [graph.nodes[at].site for at in ops]
            names = [site.module.name for site in sites if site.module and site.module.name]
            where = summarize(names) or os.path.basename(sites[0].line)
            own = curable[key][1] if key in curable else (0, 0, 0, 0)
            if key[2] and differ:
                found.append(Choice(where, key[1], differ / total, own[0] / max(1, own[2])))
        return tuple(sorted(found, key=lambda choice: -choice.differ))

    def _totals(
        self, graph: ErrorGraph, *, curable: bool
    ) -> dict[tuple[object, str, bool], tuple[list[int], list[float]]]:
        """For each line, over its calls and over equal layers."""
        totals: dict[tuple[object, str, bool], tuple[list[int], list[float]]] = {}
        for at, what, is_shown, is_curable, numbers in self._counts:
            if is_curable == curable and at < len(graph.nodes):
                node = graph.nodes[at]
                ops, sums = totals.setdefault(
                    ((node.site.line, family(node.site.module), node.name), what, is_shown), ([], [0.0] * 5)
                )
                ops.append(at)
                sums[:] = map(sum, zip(sums, graph.values(numbers), strict=True))
        return totals


def _with_shadow(lane: Shadow, tensor: torch.Tensor, dim: int | None = None, *, whole: bool = False) -> Any:
    """`dim` is one that must not be cut."""
    if not tensor.is_floating_point() or not lane.store.has(tensor):
        return None
    for part in (tensor.detach(), last_block(tensor, lane.budget.sample or 1))[: 2 - whole]:
        is_usable = part.numel() <= lane.budget.other and (dim is None or part.size(dim) == tensor.size(dim))
        if is_usable and (shadow := lane.store.read(part)) is not None:
            return part, shadow
    return None
