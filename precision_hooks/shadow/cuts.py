"""How an op is computed for some places of its result alone, and which places those are."""

from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch

from ..trace.op import flat
from .picks import Index, Picks, as_index, common, count, everything, halved, replaced
from .sampling import Budget, Reader, fresh_picks

Given = dict[str, Any]  # an op's arguments by name
Call = Callable[[Given, Picks], Any]  # runs the op on these arguments, which are those of these places of its result
Dims = tuple[int | None, ...]
Costs = Iterator[tuple[int, Collection[int]]]
_SPOILED = 4  # a sum gives up its sample for the part that another term has too, unless that is this many times smaller


@dataclass(slots=True)
class Operand:
    """A tensor that an op reads."""

    name: str
    tensor: torch.Tensor
    dims: Dims  # for each of its dimensions, the result's that it runs along. None where all of it is needed
    place: int | None = None  # in the argument, if that is a list
    shared: dict[int, int] = field(default_factory=dict)  # by dimension: how many places of the result read one of its
    leads: bool = True  # the result takes over its sample

    def part(self, picks: Picks) -> Picks:
        """What these places of the result read of it."""
        found = [
            range(size) if dim is None else picks[dim] for dim, size in zip(self.dims, self.tensor.shape, strict=True)
        ]
        for dim, places in self.shared.items():
            found[dim] = as_index([place // places for place in found[dim]])
        return tuple(found)


class Cut:
    """The op is simply called on parts of its operands. Subclasses are for ops that need more.

    The result's `whole` dimensions can only be computed whole. A layer is computed in blocks, so that its rows go
    through all of its weights. Any other op gets fewer rows until it fits.
    """

    def __init__(
        self,
        given: Given,
        shape: torch.Size,
        operands: list[Operand],
        whole: Collection[int] = (),
        *,
        is_layer: bool = False,
        features: int = -1,
        is_sum: bool = False,
    ) -> None:
        """A first sample keeps the `features` dimension whole, if it can. A sum or a product `is_sum`."""
        self.given, self.shape, self.operands, self.whole = given, shape, operands, whole
        self._is_layer, self._features, self._is_sum = is_layer, features % max(1, len(shape)), is_sum

    def choose(self, reader: Reader, budget: Budget, age: Callable[[torch.Tensor], int]) -> Picks | None:
        """The places to keep: those whose operands have shadows, as far as they fit. None if not even one row does."""
        picks = self._inherited(reader, age) or fresh_picks(self.shape, self._rows(budget), budget)
        while count(picks) > budget.kept or self._has_rows_to_spare(picks, budget):
            picks = self._fewer(picks, range(len(picks)))
        if self._is_layer:
            return picks if self._fits_in_blocks(picks, reader, budget) else None
        for size, dims in sorted(self.costs(self.computed(picks), reader), key=lambda cost: -cost[0]):
            free = [dim for dim in dims if dim not in self.whole]
            before = max(1, self._places(picks, free))
            while size * self._places(picks, free) > budget.kept * before and self._places(picks, free) > 1:
                picks = self._fewer(picks, free)
        is_uncut = len(self.whole) == len(self.shape)  # then what the kernel allocates by itself is not known
        most = self._block(budget) if is_uncut else budget.work
        return picks if self._cost(self.computed(picks), reader) <= most else None

    def loses_sample(self, reader: Reader, budget: Budget) -> bool:
        """Whether it would mix a large operand's sample with the rest, and have no other to go on from."""
        is_large = any(reader.is_sampled(each.tensor) and each.tensor.numel() > budget.whole for each in self.operands)
        return is_large and self._inherited(reader, lambda tensor: 0) is None

    def computed(self, picks: Picks) -> Picks:
        """What has to be computed to get these places."""
        return tuple(range(self.shape[dim]) if dim in self.whole else index for dim, index in enumerate(picks))

    def run(self, picks: Picks, reader: Reader, call: Call, budget: Budget) -> list[Any]:
        """The op's results for places that `computed` gave."""
        dim = self._dim_to_split(picks, reader, budget) if self._is_layer else None
        if dim is None:
            return flat(self.compute(picks, reader, call))
        index, cost = picks[dim], self._cost(picks, reader)
        step = max(1, min(len(index) // 2, int(len(index) * self._block(budget) // cost)))
        blocks = (replaced(picks, dim, index[start : start + step]) for start in range(0, len(index), step))
        return [torch.cat([self.run(block, reader, call, budget)[0] for block in blocks], dim)]

    def compute(self, picks: Picks, reader: Reader, call: Call) -> Any:
        return call(self.arguments(picks, reader), picks)

    def arguments(self, picks: Picks, reader: Reader) -> Given:
        given = {name: list(value) if isinstance(value, list | tuple) else value for name, value in self.given.items()}
        for operand in self.operands:
            if operand.place is None:
                given[operand.name] = self.read(operand, picks, reader)
            else:
                given[operand.name][operand.place] = self.read(operand, picks, reader)
        return given

    def read(self, operand: Operand, picks: Picks, reader: Reader) -> torch.Tensor:
        return reader.read(operand.tensor, operand.part(picks))

    def costs(self, picks: Picks, reader: Reader) -> Costs:
        """The values that one call allocates, each with the result's dimensions that it grows with."""
        yield count(picks), range(len(picks))
        for operand in self.operands:
            yield reader.cost(operand.tensor, operand.part(picks)), [dim for dim in operand.dims if dim is not None]

    def offer(self, operand: Operand, picks: Picks) -> dict[int, Index] | None:
        """The result's places that follow from this sample of an operand. None if the op mixes it with the rest."""
        sampled = [dim for dim, index in enumerate(picks) if len(index) < operand.tensor.size(dim)]
        found = {along: picks[dim] for dim in sampled if (along := operand.dims[dim]) is not None}
        return found if len(found) == len(sampled) and not operand.shared else None

    def _inherited(self, reader: Reader, age: Callable[[torch.Tensor], int]) -> Picks | None:
        """The largest operand decides, and of equals the newest, so that a poor sample does not stay in a residual."""
        offers = []
        for operand in self.operands:
            sample = reader.sample(operand.tensor) if operand.leads and reader.is_sampled(operand.tensor) else None
            offer = None if sample is None else self.offer(operand, sample.picks)
            if offer:
                offers.append((operand, offer))
        if not offers:
            return None
        offers.sort(key=lambda each: (each[0].tensor.numel(), age(each[0].tensor)), reverse=True)
        (first, chosen), *others = offers
        for operand, offer in others:
            for dim, index in offer.items():
                both = common(chosen.get(dim, range(self.shape[dim])), index)
                if self._is_sum and dim in first.dims:  # a term that has no shadow somewhere does little harm there
                    is_equal = dim in chosen and operand.tensor.numel() == first.tensor.numel()
                    both = both if is_equal and _SPOILED * len(both) >= len(chosen[dim]) else range(0)
                if both:
                    chosen[dim] = both
        return tuple(chosen.get(dim, index) for dim, index in enumerate(everything(self.shape)))

    def _has_rows_to_spare(self, picks: Picks, budget: Budget) -> bool:
        """A narrow tensor's sample has many rows, which a wide one need not keep."""
        sampled = [dim for dim, index in enumerate(picks) if len(index) < self.shape[dim]]
        size, rows = count(picks), self._places(picks, sampled)
        if size > budget.kept / 2:  # a few such tensors would push the residual's shadow out
            return rows > max(1, budget.rows // 2)
        return size > 2 * budget.whole and rows >= 2 * max(1, budget.rows)

    def _rows(self, budget: Budget) -> list[int]:
        """The dimensions that a first sample cuts."""
        free = [dim for dim in range(len(self.shape)) if dim not in self.whole]
        is_long = len(self.shape) == 1 or (len(self.shape) > 0 and 4 * self.shape[self._features] > budget.kept)
        return free if is_long else [dim for dim in free if dim != self._features]

    def _fewer(self, picks: Picks, dims: Collection[int]) -> Picks:
        """Half as many places along one of these dimensions: rows that are a sample already, and features last."""

        def rank(dim: int) -> tuple[bool, bool, float]:
            is_whole = len(picks[dim]) == self.shape[dim]
            is_needed = dim == self._features or dim in self.whole
            return is_whole, is_whole and is_needed, len(picks[dim]) / self.shape[dim]

        dim = min((dim for dim in dims if len(picks[dim]) > 1), key=rank)
        return replaced(picks, dim, halved(picks[dim], self.shape[dim]))

    @staticmethod
    def _places(picks: Picks, dims: Collection[int]) -> int:
        return count(tuple(picks[dim] for dim in dims))

    def _cost(self, picks: Picks, reader: Reader) -> int:
        return sum(size for size, _ in self.costs(picks, reader))

    @staticmethod
    def _block(budget: Budget) -> float:
        """The rest is room for the result, and for the copies that a kernel makes."""
        return budget.work / 2

    def _dim_to_split(self, picks: Picks, reader: Reader, budget: Budget) -> int | None:
        """The first along which the largest operand can be read in blocks, if one call would be too large."""
        costs = list(self.costs(picks, reader))
        if sum(size for size, _ in costs) <= self._block(budget):
            return None
        dims = max(costs, key=lambda cost: cost[0])[1]
        return min((dim for dim in dims if dim not in self.whole and len(picks[dim]) > 1), default=None)

    def _fits_in_blocks(self, picks: Picks, reader: Reader, budget: Budget) -> bool:
        computed = self.computed(picks)
        if self._cost(computed, reader) <= budget.work:
            return True
        smallest = tuple(index if dim in self.whole else index[:1] for dim, index in enumerate(computed))
        return count(computed) <= budget.work / 2 and self._cost(smallest, reader) <= budget.work


def along(tensor: torch.Tensor, shape: torch.Size, whole: Collection[int] = ()) -> Dims:
    """The dimensions of a tensor that is broadcast to a result, but for the result's `whole` ones."""
    first = len(shape) - tensor.dim()
    return tuple(
        dim if dim >= 0 and size == shape[dim] and dim not in whole else None
        for dim, size in enumerate(tensor.shape, first)
    )


def operands_of(given: Given, dims: Callable[[str, torch.Tensor], Dims | None]) -> list[Operand]:
    """All tensors among the arguments. Where `dims` gives None, the whole tensor is needed."""
    found = []
    for name, value in given.items():
        listed = enumerate(value) if isinstance(value, list | tuple) else [(None, value)]
        for place, tensor in listed:
            if isinstance(tensor, torch.Tensor):
                found.append(Operand(name, tensor, dims(name, tensor) or (None,) * tensor.dim(), place))
    return found
