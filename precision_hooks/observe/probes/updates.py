"""How much of an optimizer's update survives rounding to the weights' dtype."""

import math
import weakref
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

from ...compat.tensors import plain, sparse_parts
from ...errors import CannotCheck
from ...facts import TensorInfo, Updates
from ...policy.precision import HALF
from ..inventory import rate_of
from ..samples import sample, size_for, spread
from ..simulator import OptimizerSimulator, Simulations, innermost, isolated
from ..tensors import LiveTensor
from .base import Probe, ProbeContext

_MOST_TENSORS = 2048


class _Sample(NamedTuple):
    fact: TensorInfo
    weights: torch.Tensor
    gradient: torch.Tensor


@dataclass
class _Group:
    """One parameter group: its samples, and what is known so far of its peak rate."""

    optimizer: "weakref.ref[Any]"
    index: int
    simulator: OptimizerSimulator
    peak: float
    rate: float = math.inf
    rising: bool = False
    rate_is_on_host: bool = True
    samples: dict[int, _Sample] = field(default_factory=dict)

    def follow_rate(self) -> None:
        if (optimizer := self.optimizer()) is not None:
            group = optimizer.param_groups[self.index]
            before, self.rate = self.rate, rate_of(group)
            still_zero = group.get("lr") is not None and not self.peak + self.rate + rate_of(group, "initial_lr")
            self.rising = before < self.rate > self.peak or still_zero
            self.peak = max(self.peak, self.rate, rate_of(group, "initial_lr"), rate_of(group, "max_lr"))
            self.rate_is_on_host = not isinstance(group.get("lr"), torch.Tensor) or group["lr"].is_cpu


class UpdateProbe(Probe):
    facts = (Updates,)
    outlasts = True

    def __init__(self, context: ProbeContext) -> None:
        super().__init__(context)
        self._groups: dict[tuple[int, int], _Group] = {}
        self._watching = True
        self._candidates: dict[int, TensorInfo] | None = None  # by the tensor's id, read once a step

    def update(self, optimizer: Any) -> None:
        if not self._watching:
            for waiting in self._groups.values():
                if waiting.optimizer() is optimizer and waiting.rate_is_on_host:
                    waiting.follow_rate()
            return
        if self._candidates is None:
            whole = (held for held in spread(self._narrow(trained=False), _MOST_TENSORS) if held.is_whole)
            self._candidates = {id(held.tensor): held.fact for held in whole}
        narrow, scale = self._candidates, getattr(optimizer, "grad_scale", None)  # a fused one unscales by itself
        for index, params in enumerate(optimizer.param_groups if narrow and innermost(optimizer) is optimizer else ()):
            members = [LiveTensor(narrow[id(p)], p) for p in params["params"] if id(p) in narrow and p.grad is not None]
            if members and (id(optimizer), index) not in self._groups:
                first_rates = self.context.inventory.optimizers[optimizer][index : index + 1]
                simulator = OptimizerSimulator(optimizer, params, members[0].tensor.device)
                self._groups[id(optimizer), index] = _Group(weakref.ref(optimizer), index, simulator, sum(first_rates))
            if group := self._groups.get((id(optimizer), index)):
                group.follow_rate()
                for held in members:
                    if id(held.tensor) not in group.samples and (taken := _take(held, size_for(len(narrow)), scale)):
                        group.samples[id(held.tensor)] = taken

    def step(self) -> None:
        self._candidates = None

    def verdict(self) -> None:
        self._watching = False
        narrow = self._narrow()
        if not all(held.is_whole for held in narrow):
            self.cannot("FSDP1 keeps the weights in flat parameters; use_orig_params=True shows them")
        elif len(narrow) > _MOST_TENSORS:
            self.cannot(f"{_MOST_TENSORS:,} of {len(narrow):,} tensors were sampled")
        elif narrow and not any(group.samples for group in self._groups.values()):
            self.cannot("no update with a finite, non-zero gradient was seen in the watched steps")
        self.tick()

    def tick(self) -> None:
        if not self._watching and not any(group.rising for group in self._groups.values()):
            self.done = True
            self._judge()

    def check(self, final: bool) -> None:
        for group in self._groups.values():
            if not group.rate_is_on_host and not final:
                group.follow_rate()
        if final and not self._watching:
            self.cannot("the learning rate was still rising when the run ended")

    def _narrow(self, *, trained: bool = True) -> list[LiveTensor]:
        engine = self.context.run.engine
        if engine and engine.master == torch.float32:
            return []
        halves = (h for h in self.context.inventory.held if h.fact.dtype in HALF and h.fact.is_float)
        return [held for held in halves if (held.fact.trained if trained else held.fact.requires_grad)]

    def _judge(self) -> None:
        lost: dict[str, list[tuple[TensorInfo, float, float | None]]] = {}
        simulations, alike = Simulations(), dict[object, _Group]()
        for group in self._groups.values():  # hundreds of groups may differ only in their names
            first = alike.setdefault((group.simulator.kind, group.peak), group)
            first.samples |= group.samples
        for group in alike.values():
            try:
                lost.setdefault(group.simulator.name, []).extend(_shares(group, simulations))
            except CannotCheck as limit:
                self.cannot(str(limit))
        for optimizer, shares in lost.items():
            self.context.tell(Updates(optimizer, shares))


def _take(held: LiveTensor, size: int, scale: torch.Tensor | None) -> _Sample | None:
    """Weights and gradients from the same places, in a small tensor with as many dimensions."""
    weights, gradient = plain(held.tensor), held.tensor.grad
    if weights is None or gradient is None:
        return None
    is_sparse = gradient.is_sparse
    if is_sparse:
        indices, entries = sparse_parts(gradient)
        weights, gradient = weights[indices[0, :32]], entries[:32]
    if (slopes := sample(gradient, size)) is not None and not slopes.any() and weights.dim() == 2:
        dense: Any = plain(gradient)
        rows = dense[:, 0].nonzero()[:32, 0]  # of an embedding, few rows have a gradient
        weights, slopes = weights[rows], sample(dense[rows], size)
    values = sample(weights, size)
    if values is None or slopes is None or not 0 < slopes.abs().max().item() < math.inf:
        return None
    slopes = slopes if scale is None else slopes.float() / scale.to(slopes.device)
    side, dims = math.isqrt(len(values)), weights.dim()
    shape = (side, len(values) // side, *[1] * (dims - 2)) if dims > 1 else (len(values),)
    values, slopes = (flat[: math.prod(shape)].view(shape) for flat in (values, slopes.float()))
    return _Sample(held.fact, values, slopes.to_sparse(1) if is_sparse else slopes)


def _shares(group: _Group, simulations: Simulations) -> list[tuple[TensorInfo, float, float | None]]:
    """For each tensor, the share of the update's size that falls on weights which stay as they were."""
    samples, rate = list(group.samples.values()), group.peak or None
    if not samples:
        return []
    # A gradient near zero comes from a zero initialisation upstream, as with LoRA. It will grow.
    sizes = [s.gradient.to_dense().square().mean().sqrt().item() for s in samples]
    gradients = [s.gradient * (max(sizes) / n if 0 < n < 1e-6 else 1) for s, n in zip(samples, sizes, strict=True)]
    with isolated(*(s.weights.device for s in samples)):
        changes = next(group.simulator.changes([s.weights.float() for s in samples], gradients, rate))
    shares = []
    for (fact, weights, gradient), change in zip(samples, changes, strict=True):
        stays = (weights.float() + change).to(weights.dtype) == weights
        size = change.abs() * (gradient.to_dense() != 0)
        if not 0 < (total := size.sum().item()) < math.inf:
            continue
        share = (size * stays).sum().item() / total
        if share <= 0.5 or not simulations.compensates(group.simulator, gradient, weights.dtype, rate):
            shares.append((fact, share, rate))
    return shares
