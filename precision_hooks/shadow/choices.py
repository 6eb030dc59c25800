"""Makes each choice again from the shadows, and counts how often it differs. The shadows still follow the real one."""

import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch

from ..compat.tensors import plain
from ..trace.op import Op
from .engine import Shadow
from .pairs import pair

CLIPS, WHOLE_NUMBERS = "clips", "whole numbers"
_PLACES = 8  # where there are fewer rows, the first places of their order are compared
_TOSS_UP = 0.01  # a probability this near to one half decides nothing
_NOISE = 2e-6  # and this near to a threshold, float32 itself could go either way
_MOST_COMPARED = 1 << 17  # values without a shadow, against a threshold that has one
_DROWNED = 4  # rounding that spreads values this many times as far as float32 does is all that tells them apart
_WHOLE_STEP = 0.99


class ChoiceNote(NamedTuple):
    node: int
    what: str  # such as "top-2 picks"
    is_shown: bool  # in the table
    is_curable: bool  # it is of the shadow that starts afresh at each layer
    counts: slice  # where the graph's numbers hold those of a `_Count`


class _Count(NamedTuple):
    what: str
    differ: torch.Tensor
    harmful: torch.Tensor  # of those
    total: torch.Tensor | int
    values: int
    is_noise: torch.Tensor | bool = False  # float32's values are all but equal, so rounding alone decides
    is_shown: bool = True


class ChoiceCounter:
    """`post_layer` shows what a cast would cure, and `whole` all that differs from float32."""

    def __init__(self, post_layer: Shadow, whole: Shadow) -> None:
        self.notes: list[ChoiceNote] = []
        self.unused_picks: set[int] = set()
        self._post_layer, self._graph = post_layer, post_layer.graph
        self._shadows = post_layer, whole

    def before_write(self, op: Op) -> None:
        if op.info.is_in_place:
            self._count(op, len(self._graph.nodes))

    def after_op(self, op: Op) -> None:
        """Before the shadows hear of it."""
        if op.node is None:
            return
        if not self.unused_picks.isdisjoint(op.node.parents):
            self.unused_picks.difference_update(self._graph.writers(_indices_in(op.inputs)))
        if not op.info.written:
            self._count(op, op.node.index)

    def _count(self, op: Op, at: int) -> None:
        if (counter := _COUNTERS.get(op.name)) is None:
            return
        if not any(each.is_floating_point() for each in op.inputs) or any(plain(t) is not t for t in op.inputs):
            return
        if counter is _order and len(op.outputs) > 1:
            self.unused_picks.add(at)
        given = op.named(op.args, op.kwargs)
        for shadow in self._shadows:
            for what, *counts, is_shown in counter(op, given, shadow):
                is_curable = shadow is self._post_layer
                self.notes.append(ChoiceNote(at, what, is_shown, is_curable, self._graph.numbers.add(*counts)))


def _indices_in(tensors: list[torch.Tensor]) -> list[torch.Tensor]:
    return [tensor for tensor in tensors if tensor.dtype == torch.int64 and plain(tensor) is tensor]


def _order(op: Op, given: dict[str, Any], shadow: Shadow) -> Iterator[_Count]:
    source, picks = given["self"], next((each for each in op.outputs if each.dtype == torch.int64), None)
    dim = given.get("dim", -1 if op.name in ("sort", "argsort", "topk") else None)
    if dim is None and source.dim() == 1:
        dim = 0
    if picks is None or dim is None or not source.dim() or source.size(dim) < 2:
        return
    if (found := pair(shadow, source, whole_dim=dim)) is None:
        return
    picks = found.cut(picks if picks.dim() == source.dim() else picks.unsqueeze(dim), dim)
    real, exact, picks = (_as_rows(each, dim) for each in (found.real, found.exact, picks))
    is_sort = "sort" in op.name
    is_largest = given.get("descending", False) if is_sort else given.get("largest", "min" not in op.name)
    if not is_largest:
        real, exact = -real, -exact
    places = min(real.size(1), math.ceil(_PLACES / len(real)))
    if is_sort:
        yield _places("first places", picks[:, :places], exact, is_shown=True)
        if not is_largest:  # an ascending order is often read from its end
            yield _places("last places", picks.flip(1)[:, :places], -exact, is_shown=False)
        return
    wrong = (exact.gather(1, picks) < exact.topk(picks.size(1)).values[:, -1:]).sum()
    what = "picks" if picks.size(1) == 1 else f"top-{picks.size(1)} picks"
    yield _Count(what, wrong, wrong, picks.numel(), picks.numel())
    if places > 1:
        order = real.sort(dim=1, descending=True, stable=True).indices[:, :places]
    elif picks.size(1) > 1:
        order = real.argmax(1, keepdim=True)
    else:
        return
    wrong = _misplaced(order, exact).where(_misplaced(order[:, :1], exact) > 0, 0)
    yield _Count("first places", wrong, wrong, order.numel(), order.numel(), is_shown=False)


def _as_rows(tensor: torch.Tensor, dim: int) -> torch.Tensor:
    return tensor.movedim(dim, -1).flatten(0, -2) if tensor.dim() > 1 else tensor[None]


def _misplaced(order: torch.Tensor, values: torch.Tensor) -> torch.Tensor:
    return ((values.gather(1, order) - values.topk(order.size(1)).values).abs() > 0).sum()


def _places(what: str, order: torch.Tensor, values: torch.Tensor, *, is_shown: bool) -> _Count:
    wrong = _misplaced(order, values)
    return _Count(what, wrong, wrong, order.numel(), order.numel(), is_shown=is_shown)


def _threshold(op: Op, given: dict[str, Any], shadow: Shadow) -> Iterator[_Count]:
    """A threshold is nearly always false, so its flips count against its rarer outcome."""
    is_clamp = op.name.startswith("clamp")
    operands: list[Any] = [given.get(name) for name in (("self", "min", "max") if is_clamp else ("self", "other"))]
    has_many_bounds = any(torch.is_tensor(bound) and bound.numel() > 1 for bound in operands[1:])
    found = [pair(shadow, each, whole=has_many_bounds) if _is_float(each) else None for each in operands]
    if not any(found) or (found[0] is None and not has_many_bounds and operands[0].numel() > _MOST_COMPARED):
        return
    reals = [each.real if each else operand for each, operand in zip(found, operands, strict=True)]
    value, *bounds = [each.exact if each else operand for each, operand in zip(found, operands, strict=True)]

    def outcome(value: torch.Tensor, *bounds: Any) -> torch.Tensor:
        return torch.clamp(value, *bounds) != value if is_clamp else getattr(torch, op.name)(value, *bounds)

    real, exact = outcome(*reals), outcome(value, *bounds)
    flips = real & ~exact if is_clamp else real != exact  # a value that rounds to a bound is clamped to the same
    is_clear = outcome(value * (1 + _NOISE), *bounds) == outcome(value * (1 - _NOISE), *bounds)
    harmful = (flips & is_clear & ((value - 0.5).abs() > _TOSS_UP)).sum()
    total = flips.sum() + torch.minimum((real & exact).sum(), (~real & ~exact).sum())
    count = _Count(CLIPS if is_clamp else "rarer outcomes", flips.sum(), harmful, total, flips.numel())
    if found[0] and not has_many_bounds and flips.numel() > 1:
        count = count._replace(is_noise=(reals[0] - value).std() > _DROWNED * value.std())
    yield count


def _is_float(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and value.is_floating_point()


def _whole_number(op: Op, given: dict[str, Any], shadow: Shadow) -> Iterator[_Count]:
    """Landing on the next one is what any quantizer risks. The harm is in a dtype that cannot hold it."""
    is_cast = op.name in ("_to_copy", "to")
    if is_cast and (_is_float(op.outputs[0]) or op.outputs[0].is_complex() or op.outputs[0].dtype == torch.bool):
        return
    if given.get("decimals") or (found := pair(shadow, given["self"])) is None:
        return
    to_whole = torch.trunc if is_cast else getattr(torch, op.name)
    real = found.real.to(found.exact.dtype)
    flips = (to_whole(real) - to_whole(found.exact)).abs() > 0
    harmful = flips & ((real - found.exact).abs() > _WHOLE_STEP)
    yield _Count(WHOLE_NUMBERS, flips.sum(), harmful.sum(), flips.numel(), flips.numel())


def _bucket(op: Op, given: dict[str, Any], shadow: Shadow) -> Iterator[_Count]:
    edges = given["boundaries" if op.name == "bucketize" else "sorted_sequence"]
    if not _is_float(given["self"]) or given.get("sorter") is not None:
        return
    if found := pair(shadow, given["self"], whole=True):
        right = bool(given.get("right")) or given.get("side") == "right"
        real, exact = (
            torch.searchsorted(edges.float(), each.float().contiguous(), right=right)
            for each in (found.real, found.exact)
        )
        flips = (real != exact).sum()
        yield _Count("buckets", flips, flips, real.numel(), real.numel())


_COUNTERS: dict[str, Callable[[Op, dict[str, Any], Shadow], Iterator[_Count]]] = {
    **dict.fromkeys(("argmax", "argmin", "max", "min", "topk", "sort", "argsort"), _order),
    **dict.fromkeys(("gt", "ge", "lt", "le", "clamp", "clamp_min", "clamp_max"), _threshold),
    **dict.fromkeys(("round", "floor", "ceil", "trunc", "_to_copy", "to"), _whole_number),
    **dict.fromkeys(("bucketize", "searchsorted"), _bucket),
}
