"""One op's second call: as much of it as the budget allows, on the shadows of its arguments."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

from ..compat.tensors import map_in_lists, plain, storage_id
from ..errors import CannotCheck
from ..policy.formats import TF32, is_16_bit, is_low_precision
from ..trace.graph import OpGraph
from ..trace.op import Op, flat, tensors_in
from ..trace.op_table import LAYERS, SCALED_PRODUCTS, STATISTICS, Kind, kind_in, only_moves, rounds_to
from .cut_table import cut_of
from .cuts import Cut, Given
from .picks import Picks, everything, overlap, take
from .products import check_layout
from .reductions import can_reduce_in_pieces, reduce_in_pieces
from .rerun import READ_THEIR_RESULT, can_run_twice, reads_real, rerun, without_tf32
from .sampling import FULL, Budget, Reader, fresh_picks, thinned
from .store import Store, can_shadow, wide

_SAVED_BY_ATTENTION = ("out", "logsumexp")


class TooLarge(CannotCheck):
    """No part of the op fits the budget."""


class Result(NamedTuple):
    tensor: torch.Tensor
    picks: Picks | None  # if only these places have a shadow
    real: torch.Tensor  # at those places
    shadow: torch.Tensor


@dataclass
class SecondCall:
    """An op that writes to what it reads is called again before its real call, and any other after it."""

    op: Op
    store: Store
    graph: OpGraph
    choices: dict[int, torch.Tensor] = field(default_factory=dict)  # what stands for an index or a mask, by its `id`
    returned: list[Any] = field(default_factory=list)
    met_shadow: bool = False
    missed_shadow: bool = False  # of an activation, or of a part of one
    is_sampled: bool = False
    left_sample: bool = False  # it has read places outside an input's sample, whose error is not known
    _given: dict[int, torch.Tensor] = field(default_factory=dict)  # what stood for each tensor, by its `id`
    _reader: Reader | None = None
    _picks: Picks | None = None
    _written: list[torch.Tensor] = field(default_factory=list)

    def run(self, budget: Budget) -> "SecondCall":
        """Raises `CannotCheck`, and above all `TooLarge` before it has spent any memory."""
        if not can_run_twice(self.op.info):
            raise CannotCheck("cannot be run twice")
        reals = self.op.outputs or self.op.written
        if self.op.name in SCALED_PRODUCTS:
            check_layout(self.op.named(self.op.args, self.op.kwargs), reals)
        if budget is not FULL and reals[0].numel() > budget.whole and self._is_from_batch_alone():
            budget = budget._replace(whole=budget.kept / 2)
        if budget is FULL or self._is_small(reals, budget):
            self._call_whole(reals)
        else:
            self._call_in_part(reals, budget, None)
        return self

    def without_shadows(self, budget: Budget) -> torch.Tensor:
        """Its first result at the same places, from the real arguments."""
        other = SecondCall(self.op, Store(0), self.graph)
        if self._picks is None:
            other._call_whole(self.op.outputs)
        else:
            other._call_in_part(self.op.outputs, budget, self._picks)
        return other.results()[0].shadow

    def results(self) -> list[Result]:
        """Once the real op has run too."""
        if self._picks is None and not self._written and type(self.op.result) is torch.Tensor:  # as for most ops
            real, shadow = self.op.result, self.returned[0]
            return [Result(real, None, real, shadow)] if shadow is not None and _has_values(real) else []
        found = [*zip(flat(self.op.result), self.returned, strict=False)]
        if self._written:
            found += zip(self.op.written, self._written, strict=True)
        unique = {id(real): (real, shadow) for real, shadow in found if _has_values(real) and shadow is not None}
        if self._picks is None:
            return [Result(real, None, real, shadow) for real, shadow in unique.values()]
        shape = self.op.outputs[0].shape
        return [
            Result(real, self._picks, take(real.detach(), self._picks), shadow)
            for real, shadow in unique.values()
            if real.shape == shape
        ]

    def pairs(self) -> list[tuple[torch.Tensor, torch.Tensor]]:
        """The real results, each with its shadow."""
        return [(result.real, result.shadow) for result in self.results()]

    def input_pair(self, tensor: torch.Tensor, budget: Budget) -> tuple[torch.Tensor, torch.Tensor]:
        """Real values of an argument, and what stood for them. Of a large one, those that have a shadow if any do."""
        if self._reader is None:
            return tensor, self._given[id(tensor)]
        sample = self._reader.sample(tensor)
        if sample is not None:
            return thinned(sample, tensor.shape, budget.kept)[1:]
        real = take(tensor.detach(), fresh_picks(tensor.shape, range(max(1, tensor.dim() - 1)), budget))
        return real, real.to(wide(real.dtype))

    def _is_from_batch_alone(self) -> bool:
        """Such as a table of angles. Those are few, and an index that only the device knows may pick any row."""
        if kind_in(self.op.info, self.op.args) in LAYERS:
            return False
        return not any(self.graph.is_activation(tensor) or self.graph.is_weight(tensor) for tensor in self.op.inputs)

    def _is_small(self, reals: list[torch.Tensor], budget: Budget) -> bool:
        size = 0
        for tensor in self.op.inputs:
            size += tensor.numel()
            if size > budget.kept or (tensor.numel() and self.store.has_only_sample(tensor)):
                return False
        return sum([real.numel() for real in reals]) <= budget.whole

    # All of it

    def _call_whole(self, reals: list[torch.Tensor]) -> None:
        op, info = self.op, self.op.info
        given = [self._argument(name, value) for name, value in zip(info.arguments, op.args, strict=False)]
        keywords = {name: self._argument(name, value, is_output=True) for name, value in op.kwargs.items()}
        self.returned = flat(rerun(op, given, keywords, reals))
        if not info.written:
            self._own_results(tensors_in(given))
        elif not info.is_in_place and not keywords.get("rounding_mode"):
            self._written = tensors_in(map(op.named(given, keywords).get, info.written))

    def _argument(self, name: str, value: Any, *, is_output: bool = False) -> Any:
        if not isinstance(value, torch.Tensor):
            if isinstance(value, list | tuple) and name != "block_mask":
                return (tuple if type(value) is tuple else list)(
                    self._argument(name, item, is_output=is_output) for item in value
                )
            return wide(value) if isinstance(value, torch.dtype) else value
        if name in STATISTICS or (name in self.op.info.written and not is_output):
            return self._shadow_of(name, value).clone()
        if name in self.op.info.written:
            return value.new_empty(0, dtype=wide(value.dtype))
        if name in _SAVED_BY_ATTENTION and self.op.info.kind is Kind.ATTENTION and not self.store.has(value):
            return None  # beside shadows of the queries and keys, the real ones would give nonsense
        self._given[id(value)] = shadow = self._shadow_of(name, value)
        return shadow

    def _shadow_of(self, name: str, value: torch.Tensor) -> torch.Tensor:
        if not self.op.info.reads_values:  # its storage may have been freed
            return torch.empty_like(value, dtype=wide(value.dtype))
        if id(value) in self.choices:
            return self.choices[id(value)]
        if value.numel() and can_shadow(value) and not reads_real(self.op, name):
            shadow = self.store.read(value)
            if shadow is not None:
                self.met_shadow = True
                return shadow
            self.missed_shadow |= self.graph.is_activation(value)
        return value.detach().float() if is_low_precision(value.dtype) else value.detach()

    def _own_results(self, others: list[torch.Tensor]) -> None:
        """A cast that has become needless returns its argument, which is another tensor's shadow."""
        borrowed = set(map(storage_id, others))
        for at, result in enumerate(self.returned):
            if isinstance(result, torch.Tensor) and storage_id(result) in borrowed:
                self.returned[at] = result.clone()

    # Some places of it

    def _call_in_part(self, reals: list[torch.Tensor], budget: Budget, picks: Picks | None) -> None:
        op, first, given = self.op, reals[0], self._readable_arguments()
        self._reader = reader = Reader(self.store, [value for name, value in given.items() if reads_real(op, name)])
        cut = cut_of(op, given, first.shape, budget, self.graph)
        if (only_moves(op.info) or "loss" in op.name) and cut.loses_sample(reader, budget):
            raise TooLarge("mixes the sampled rows with others")
        picks = picks or cut.choose(reader, budget, self._age)
        with without_tf32(op, first.device):
            if picks is not None:
                self._run_cut(cut, picks, reader, budget)
            elif can_reduce_in_pieces(op.name, given) and first.numel() <= budget.whole and rounds(op, reals):
                self.returned = reduce_in_pieces(op.name, given, first.shape, reader, budget)
            else:
                raise TooLarge("is too large to run again, even in part")
        self._own_results(reader.shadows())
        # A layer averages over neighbours or keys, so it does no harm that only some of those have a shadow.
        bare = reader.bare - reader.shadowed if op.info.kind in LAYERS else reader.bare
        self.met_shadow = bool(reader.shadowed)
        self.missed_shadow = any(id(tensor) in bare and self.graph.is_activation(tensor) for tensor in op.inputs)
        self.left_sample = any(reader.left_sample(tensor) and self._error_counts(tensor) for tensor in op.inputs)
        self.is_sampled = self._picks is not None or any(map(reader.is_sampled, op.inputs))

    def _error_counts(self, tensor: torch.Tensor) -> bool:
        """That of attention's values averages out, and that of a large mask is none."""
        kind = kind_in(self.op.info, self.op.args)
        if kind is Kind.ATTENTION:
            return tensor is self.op.args[0]
        if kind is Kind.MATMUL:
            return not (self.op.name in ("bmm", "matmul") and tensor is self.op.args[1])
        return self.graph.is_activation(tensor)

    def _readable_arguments(self) -> Given:
        """By name, with float32 for each dtype, and without the tensors whose values the op does not read."""
        info = self.op.info
        given: Given = {}
        for name, value in self.op.named(self.op.args, self.op.kwargs).items():
            if isinstance(value, torch.dtype):
                given[name] = wide(value)
            elif isinstance(value, torch.Tensor) and (
                not info.reads_values or (info.name, name) == ("type_as", "other")
            ):
                given[name] = value.new_zeros((), dtype=wide(value.dtype)).expand(value.shape if name == "self" else ())
            elif name not in info.written or name not in self.op.kwargs:
                given[name] = value
        return given

    def _run_cut(self, cut: Cut, picks: Picks, reader: Reader, budget: Budget) -> None:
        computed = cut.computed(picks)
        results = cut.run(computed, reader, self._call_on, budget)
        is_whole = picks == everything((self.op.outputs or self.op.written)[0].shape)
        if is_whole:
            self.returned = results
            return
        self._picks, shape, inside = picks, tuple(map(len, computed)), overlap(computed, picks)[0]
        self.returned = [take(each, inside) if getattr(each, "shape", None) == shape else None for each in results]

    def _call_on(self, given: Given, picks: Picks) -> Any:
        op, reals = self.op, self.op.outputs or self.op.written
        for name in (*op.info.written, *STATISTICS):
            if given.get(name) is not None:
                given[name] = map_in_lists(torch.clone, given[name])
            elif name in op.kwargs:
                given[name] = map_in_lists(lambda out: out.new_empty(0, dtype=wide(out.dtype)), op.kwargs[name])
        if op.name in READ_THEIR_RESULT:
            reals = [take(real.detach(), picks) if real.dim() == len(picks) else real for real in reals]
        args = [given[name] for name in op.info.arguments[: len(op.args)]]
        return rerun(op, args, {name: given[name] for name in op.kwargs}, reals)

    def _age(self, tensor: torch.Tensor) -> int:
        writer = self.graph.writer(tensor)
        return -1 if writer is None else writer.index


def rounds(op: Op, results: list[torch.Tensor], *, counts_tf32: bool = False) -> bool:
    """Whether it rounds to fewer bits than float32 has."""
    for at, result in enumerate(results):
        is_known = at == 0 and op.node is not None and op.node.dtype == result.dtype
        target = op.node.format if op.node and is_known else rounds_to(op.info, op.inputs, result)
        if target is not None and target.bits < 32 and (counts_tf32 or target is not TF32):
            return True
    return False


def is_weight_cast(op: Op, graph: OpGraph) -> bool:
    """Autocast's: the float32 weight itself can stand for its result."""
    if op.name not in ("_to_copy", "to") or op.node is None or not is_16_bit(op.node.dtype):
        return False
    source: torch.Tensor = op.args[0]
    is_alike = (
        type(source) in (torch.Tensor, torch.nn.Parameter)
        and source.dtype == torch.float32
        and source.stride() == op.result.stride()
    )
    return is_alike and source.device == op.result.device and graph.is_weight(source)


def _has_values(real: Any) -> bool:
    return isinstance(real, torch.Tensor) and plain(real) is real and can_shadow(real)
