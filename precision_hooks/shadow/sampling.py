"""The budget of a shadow, and float32 values for some places of a tensor, of which only a sample may have a shadow."""

import math
from collections.abc import Collection, Iterable
from typing import NamedTuple

import torch
from torch.linalg import vector_norm

from .picks import Picks, count, everything, halved, on_device, overlap, put, replaced, shape_of, spread, take
from .store import Sample, Store, can_shadow, wide

_CLEAR_BIAS = 1.5  # standard deviations: three standard errors, if each of a sample's four runs counts as one value


class Budget(NamedTuple):
    """`bytes` is for all shadows together. The others count the values of one tensor."""

    bytes: float
    whole: float  # an op on tensors up to this size is run whole
    sample: float  # a larger one starts with about this many values,
    rows: int  # and with this many rows, if they fit
    kept: float  # the most that a sample may grow to: four rows of 262,144 classes
    work: float  # the most that one call is given and computes, all tensors together


LIGHT = Budget(bytes=20 << 20, whole=1 << 17, sample=1 << 15, rows=32, kept=1 << 20, work=6 << 20)
POST_LAYER = LIGHT._replace(bytes=8 << 20)
FULL = Budget(math.inf, math.inf, math.inf, 0, math.inf, math.inf)


def fresh_picks(shape: torch.Size, rows: Collection[int], budget: Budget) -> Picks:
    """A first sample, spread evenly over the dimensions in `rows`."""
    picks = list(everything(shape))
    if shape.numel() <= budget.whole:
        return tuple(picks)
    row = math.prod(size for dim, size in enumerate(shape) if dim not in rows)
    wanted = max(budget.rows, int(budget.sample) // row)
    for done, dim in enumerate(sorted(rows, key=shape.__getitem__)):
        picks[dim] = spread(shape[dim], max(1, round(wanted ** (1 / (len(rows) - done)))))
        wanted = max(1, wanted // len(picks[dim]))
    return tuple(picks)


def thinned(sample: Sample, shape: torch.Size, most: float, whole_dim: int | None = None) -> Sample:
    """A part of the sample with at most this many values, or else with one row."""
    picks = sample.picks
    while count(picks) > most:
        dims = [dim for dim, index in enumerate(picks) if len(index) > 1 and dim != whole_dim]
        if not dims:
            break
        dim = max(dims, key=lambda dim: (dim != len(picks) - 1, len(picks[dim])))
        picks = replaced(picks, dim, halved(picks[dim], shape[dim]))
    if picks is sample.picks:
        return sample
    inside = overlap(sample.picks, picks)[0]
    return Sample(picks, take(sample.real, inside), take(sample.exact, inside))


class Reader:
    """Reads the arguments of one op from a store."""

    def __init__(self, store: Store, as_they_are: Iterable[torch.Tensor] = ()) -> None:
        self._store = store
        self._samples: dict[int, Sample | None] = dict.fromkeys(map(id, as_they_are))
        self.shadowed: set[int] = set()  # the `id` of each tensor of which it has read a shadow
        self.bare: set[int] = set()  # and of which it has read values that have none

    def sample(self, tensor: torch.Tensor) -> Sample | None:
        if id(tensor) not in self._samples:
            self._samples[id(tensor)] = self._store.sample(tensor) if tensor.numel() and can_shadow(tensor) else None
        return self._samples[id(tensor)]

    def is_sampled(self, tensor: torch.Tensor) -> bool:
        sample = self.sample(tensor)
        return sample is not None and sample.exact.shape != tensor.shape

    def left_sample(self, tensor: torch.Tensor) -> bool:
        """Whether some of it was read without a shadow, though other places of its storage have one."""
        return id(tensor) in self.bare and tensor.numel() > 0 and self._store.has_only_sample(tensor)

    def shadows(self) -> list[torch.Tensor]:
        return [sample.exact for sample in self._samples.values() if sample is not None]

    def cost(self, tensor: torch.Tensor, picks: Picks) -> int:
        """How many values `read` would allocate."""
        if not all(isinstance(index, range) for index in picks) or self.is_sampled(tensor):
            return count(picks)
        return count(picks) if self.sample(tensor) is None and wide(tensor.dtype) != tensor.dtype else 0

    def read(self, tensor: torch.Tensor, picks: Picks) -> torch.Tensor:
        """The shadow where there is one, and the real values elsewhere. Do not write to the result."""
        sample = self.sample(tensor)
        known, wanted = ((), ()) if sample is None else overlap(sample.picks, picks)
        if sample is None or not count(wanted):
            self.bare.add(id(tensor))
            return take(tensor.detach(), picks).to(wide(tensor.dtype))
        self.shadowed.add(id(tensor))
        if shape_of(wanted) == shape_of(picks):
            return take(sample.exact, known)
        self.bare.add(id(tensor))
        return self._with_shadows(take(tensor.detach(), picks).to(wide(tensor.dtype), copy=True), sample, picks)

    def read_rows(
        self, tensor: torch.Tensor, picks: Picks, dims: Collection[int], *, only_bias: bool = False
    ) -> torch.Tensor:
        """Like `read`, but the places along `dims` that have no shadow get the mean error of those that have.

        An error that a whole row shares is lost on a softmax or a norm, and must not seem to lie in a few places alone.
        A running sum would blow the noise of that mean up, so with `only_bias` it counts where it outweighs the noise.
        """
        sample, known = self._lenders(tensor, picks, dims)
        if sample is None:
            return self.read(tensor, picks)
        exact = take(sample.exact, known)
        errors = (take(sample.real, known).to(exact.dtype) - exact).nan_to_num_(0, 0, 0)
        shared = errors.mean(list(dims), keepdim=True)
        if only_bias:
            shared = shared.where(shared.abs() > _CLEAR_BIAS * errors.std(list(dims), keepdim=True), 0)
        return self._with_shadows(take(tensor.detach(), picks).to(exact.dtype) - shared, sample, picks)

    def read_keys(self, tensor: torch.Tensor, picks: Picks, dim: int, features: int) -> torch.Tensor:
        """Like `read`, but the keys along `dim` that have no shadow borrow, in turn, the errors of those that have.

        A score is as wrong as its key, and a softmax sees all keys. Against their real values it would look sound.
        """
        sample, known = self._lenders(tensor, picks, [dim])
        if sample is None:
            return self.read(tensor, picks)
        exact, values = take(sample.exact, known), take(tensor.detach(), picks).to(sample.exact.dtype, copy=True)
        errors = (take(sample.real, known).to(exact.dtype) - exact).nan_to_num_(0, 0, 0)
        turns = on_device(picks[dim], tensor.device) % exact.size(dim)
        # A key that is smaller than its lender, such as one of zeros, gets less.
        sizes = vector_norm(values, dim=features, keepdim=True)
        shares = (sizes / vector_norm(exact, dim=features, keepdim=True).index_select(dim, turns)).nan_to_num_(0)
        values.addcmul_(errors.index_select(dim, turns), shares.clamp_(max=1), value=-1)
        return self._with_shadows(values, sample, picks)

    def read_bias(self, tensor: torch.Tensor, picks: Picks, dim: int) -> torch.Tensor:
        """Like `read`, but a row along `dim` takes the last sampled row's shadow where their real values are equal.

        A bias such as ALiBi is the same for each query, but for a causal mask, and has a sample of its own.
        """
        values, sample = self.read(tensor, picks), self.sample(tensor)
        if sample is None or len(sample.picks[dim]) == tensor.size(dim):
            return values
        last = sample.picks[dim][-1]
        lender = replaced(picks, dim, range(last, last + 1))
        is_equal = values == take(tensor.detach(), lender).to(values.dtype)
        return self.read(tensor, lender).where(is_equal, values)

    def _lenders(self, tensor: torch.Tensor, picks: Picks, dims: Collection[int]) -> tuple[Sample | None, Picks]:
        """The sample, if it lacks some of these places along `dims` alone, and where in it the others are."""
        sample = self.sample(tensor)
        if sample is None or tensor.is_complex() or all(len(sample.picks[dim]) == tensor.size(dim) for dim in dims):
            return None, ()
        lenders = tuple(sample.picks[dim] if dim in dims else index for dim, index in enumerate(picks))
        known, wanted = overlap(sample.picks, lenders)
        if shape_of(wanted) != shape_of(lenders):
            return None, ()
        self.shadowed.add(id(tensor))
        return sample, known

    @staticmethod
    def _with_shadows(values: torch.Tensor, sample: Sample, picks: Picks) -> torch.Tensor:
        known, wanted = overlap(sample.picks, picks)
        if count(wanted):
            put(values, wanted, take(sample.exact, known))
        return values
