"""The shadows of a replay's outputs, on their way to the outputs of the real graph."""

import weakref

import torch

from ..compat.tensors import same_rows
from .sampling import Budget, thinned
from .store import Sample, Store, can_shadow

_SHARE = 1 / 4  # of the budget, for samples that outlive their tensors


class ReplayedOutputs:
    """Of a large output the replay holds only the end, so the sample, which has other rows too, waits here."""

    def __init__(self) -> None:
        self._samples: weakref.WeakKeyDictionary[torch.UntypedStorage, tuple[torch.Size, Sample]]
        self._samples = weakref.WeakKeyDictionary()

    def hold(self, output: torch.Tensor, end: torch.Tensor, store: Store, budget: Budget) -> Sample | None:
        """Returns the output's sample, if it has one and there is room for it."""
        sample = store.sample(output) if can_shadow(output) else None
        if sample is None:
            return None
        picks, real, exact = thinned(sample, output.shape, budget.kept)
        held = sum(each.exact.nbytes for _, each in self._samples.values())
        if held + exact.nbytes > _SHARE * budget.bytes and held:
            return None
        sample = Sample(picks, real.clone(), exact.clone())
        self._samples[end.untyped_storage()] = output.shape, sample
        return sample

    def take(self, replayed: torch.Tensor, real: torch.Tensor, store: Store) -> tuple[torch.Tensor, Sample] | None:
        """The part of the real output that the replay's stands for, and the replay's sample of that."""
        if not can_shadow(real):
            return None
        shape, sample = self._samples.pop(replayed.untyped_storage(), (None, None))
        if sample is not None:
            return (real.detach(), sample) if shape == real.shape else None
        sample = store.sample(replayed)
        return None if sample is None else (same_rows(real, replayed), sample)
