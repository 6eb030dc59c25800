"""How much of an optimizer's first update, at its peak rate, survives rounding to the weights' dtype."""

import math
import weakref
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import torch

from ...compat.tensors import plain, sparse_parts
from ...errors import CannotCheck
from ...facts import TensorInfo, Updates
from ...policy.precision import HALF
from ..model.inventory import parameters_of, rate_of
from ..model.tensors import LiveTensor
from ..optimizer.schedule import is_rate_on_host, next_sampled_step
from ..optimizer.simulator import OptimizerSimulator, innermost, isolated
from ..optimizer.trials import Simulations
from ..samples import as_sample, sample, size_for, spread
from .base import Probe, ProbeContext

_MOST_TENSORS = 2048


class _Sample(NamedTuple):
    fact: TensorInfo
    weights: torch.Tensor
    gradient: torch.Tensor
    is_sparse: bool
    is_usable: bool  # as far as is known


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
    is_judged: bool = False
    samples: dict[int, _Sample] = field(default_factory=dict)

    def follow_rate(self) -> None:
        if (optimizer := self.optimizer()) is not None:
            group = optimizer.param_groups[self.index]
            before, self.rate = self.rate, rate_of(group)
            still_zero = group.get("lr") is not None and not self.peak + self.rate + rate_of(group, "initial_lr")
            self.rising = before < self.rate > self.peak or still_zero
            self.peak = max(self.peak, self.rate, rate_of(group, "initial_lr"), rate_of(group, "max_lr"))


class UpdateProbe(Probe):
    """Judges each group once: when it has shown a gradient, and its rate has stopped rising."""

    facts = (Updates,)
    outlasts = True

    def __init__(self, context: ProbeContext) -> None:
        super().__init__(context)
        self._groups: dict[int, dict[int, _Group]] = {}  # by the optimizer's id, and their place in it
        self._rising: dict[int, list[_Group]] = {}
        self._watching, self._has_judged = True, False
        self._saw_gradient = False  # on any weight. If 16-bit ones then never get one, they are not trained
        self._next_try, self._last_check = 1.0, 0
        self._candidates: dict[int, TensorInfo] | None = None  # by the tensor's id, read once a step

    @property
    def wants_update(self) -> bool:
        return bool(self._rising) or self.context.steps + 1 >= self._next_try

    def update(self, optimizer: Any) -> None:
        if self._watching or self.context.steps + 1 >= self._next_try:
            self._sample(optimizer)
        elif rising := self._rising.get(id(optimizer)):
            for group in rising:
                group.follow_rate()
            self._note_rising(id(optimizer))

    def tick(self) -> None:
        if self._candidates is not None:
            self._candidates = None
            self._next_try = next_sampled_step(self.context.steps, self.context.run.options.check_every)

    def verdict(self) -> None:
        self._watching, self._last_check = False, self.context.steps
        narrow = narrow_weights(self.context)
        if not all(held.is_whole for held in narrow):
            self.cannot("FSDP1 keeps the weights in flat parameters; use_orig_params=True shows them")
        elif len(narrow) > _MOST_TENSORS:
            self.cannot(f"{_MOST_TENSORS:,} of {len(narrow):,} tensors were sampled")
        self.done = not any(held.is_whole for held in narrow)
        self._judge()

    def check(self, final: bool) -> None:
        if self._watching:
            return
        for group in self._all_groups():
            if not group.rate_is_on_host and self.context.steps > self._last_check + 1:
                group.follow_rate()
        self._last_check = self.context.steps
        self._judge(final)
        if final and any(group.samples for group in self._all_groups()):
            self.cannot("the learning rate was still rising when the run ended")
        elif final and not self._has_judged and (self._all_groups() or not self._saw_gradient):
            self.cannot("no update with a finite, non-zero gradient was seen")

    def _all_groups(self) -> list[_Group]:
        return [group for groups in self._groups.values() for group in groups.values() if not group.is_judged]

    def _note_rising(self, key: int) -> None:
        self._rising[key] = [g for g in self._groups.get(key, {}).values() if g.rising and g.rate_is_on_host]
        if not self._rising[key]:
            del self._rising[key]

    def _sample(self, optimizer: Any) -> None:
        """After the watched steps this must not wait, so it cannot know whether a gradient is of any use."""
        if self._candidates is None:
            narrow = spread(narrow_weights(self.context, trained=False), _MOST_TENSORS)
            self._candidates = {id(held.tensor): held.fact for held in narrow if held.is_whole}
        facts, scale = self._candidates, getattr(optimizer, "grad_scale", None)  # a fused one unscales by itself
        groups = self._groups.setdefault(id(optimizer), {})
        if not self._saw_gradient and innermost(optimizer) is optimizer:
            self._saw_gradient = any(p.grad is not None for p in parameters_of(optimizer))
        for index, params in enumerate(optimizer.param_groups if facts and innermost(optimizer) is optimizer else ()):
            members = [LiveTensor(facts[id(p)], p) for p in params["params"] if id(p) in facts and p.grad is not None]
            if members and index not in groups:
                first_rates = self.context.inventory.optimizers[optimizer][index : index + 1]
                simulator = OptimizerSimulator(optimizer, params, members[0].tensor.device)
                groups[index] = _Group(weakref.ref(optimizer), index, simulator, sum(first_rates))
            if (group := groups.get(index)) is None or group.is_judged:
                continue
            if self._watching or is_rate_on_host(params):
                group.follow_rate()
            group.rate_is_on_host = is_rate_on_host(params)
            for held in members:
                known = group.samples.get(id(held.tensor))
                if known and known.is_usable:
                    continue
                if taken := _take(held, size_for(len(facts)), scale, may_wait=self._watching):
                    group.samples[id(held.tensor)] = _better(known, taken)
        self._note_rising(id(optimizer))

    def _judge(self, final: bool = False) -> None:
        lost: dict[str, list[tuple[TensorInfo, float, float | None]]] = {}
        alike: dict[object, _Group] = {}
        groups = self._all_groups()
        for group in groups:
            group.samples = {key: s for key, s in group.samples.items() if s.is_usable or _is_usable(s.gradient)}
        waits = not final and any(group.rising for group in groups)  # so that one finding names them all
        for group in (group for group in groups if group.samples and not (waits or group.rising)):
            # Hundreds of groups may differ only in their names.
            merged = alike.setdefault((group.simulator.kind, group.peak), replace(group, samples={}))
            merged.samples |= group.samples
            group.samples, group.is_judged, self._has_judged = {}, True, True
        for group in alike.values():
            try:
                lost.setdefault(group.simulator.name, []).extend(_shares(group, self.context.simulations))
            except CannotCheck as limit:
                self.cannot(str(limit))
        for optimizer, shares in lost.items():
            self.context.tell(Updates(optimizer, shares))
        waiting = self._all_groups()
        self.done = self.done or (self._has_judged and not waiting)
        if not self.context.run.options.check_every or (waiting and all(group.samples for group in waiting)):
            self._next_try = math.inf


def narrow_weights(context: ProbeContext, *, trained: bool = True) -> list[LiveTensor]:
    """The 16-bit tensors that take the updates themselves, or those that could."""
    engine = context.run.engine
    if engine and engine.master == torch.float32:
        return []
    halves = (h for h in context.inventory.held if h.fact.dtype in HALF and h.fact.is_float)
    return [held for held in halves if (held.fact.trained if trained else held.fact.requires_grad)]


def _take(held: LiveTensor, size: int, scale: torch.Tensor | None, *, may_wait: bool) -> _Sample | None:
    """Weights and gradients from the same places, in a small tensor with as many dimensions."""
    weights, gradient = plain(held.tensor), held.tensor.grad
    if weights is None or gradient is None:
        return None
    is_sparse = gradient.is_sparse
    if is_sparse:
        indices, entries = sparse_parts(gradient)
        weights, gradient = weights[indices[0, :32]], entries[:32]
    if (slopes := sample(gradient, size)) is not None and may_wait and weights.dim() == 2 and not slopes.any():
        dense: Any = plain(gradient)
        rows = dense[:, 0].nonzero()[:32, 0]  # of an embedding, few rows have a gradient
        weights, slopes = weights[rows], sample(dense[rows], size)
    values = sample(weights, size)
    if values is None or slopes is None or (may_wait and not 0 < slopes.abs().max().item() < math.inf):
        return None
    slopes = slopes if scale is None else slopes.float() / scale.to(slopes.device, non_blocking=not slopes.is_cpu)
    side, dims = math.isqrt(len(values)), weights.dim()
    shape = (side, len(values) // side, *[1] * (dims - 2)) if dims > 1 else (len(values),)
    values, slopes = (flat[: math.prod(shape)].view(shape) for flat in (values, slopes.float()))
    return _Sample(held.fact, values, slopes, is_sparse, may_wait)


def _is_usable(gradient: torch.Tensor) -> torch.Tensor:
    """Whether it is finite, and not zero."""
    return gradient.abs().max().log().isfinite()


def _better(old: _Sample | None, new: _Sample) -> _Sample:
    """The first of the two with a usable gradient, chosen on the device."""
    if old is None or (old.weights.shape, old.weights.dtype) != (new.weights.shape, new.weights.dtype):
        return new
    keeps = _is_usable(old.gradient)
    weights = as_sample(old.weights.where(keeps, new.weights))
    return old._replace(weights=weights, gradient=old.gradient.where(keeps, new.gradient))


def _shares(group: _Group, simulations: Simulations) -> list[tuple[TensorInfo, float, float | None]]:
    """For each tensor, the share of the update's size that falls on weights which stay as they were."""
    samples, rate = list(group.samples.values()), group.peak or None
    # A gradient near zero comes from a zero initialisation upstream, as with LoRA. It will grow.
    sizes = [s.gradient.square().mean().sqrt().item() for s in samples]
    gradients = [
        s.gradient * (max(sizes) / n) if 0 < n < 1e-6 else s.gradient for s, n in zip(samples, sizes, strict=True)
    ]
    gradients = [g.to_sparse(1) if s.is_sparse else g for s, g in zip(samples, gradients, strict=True)]
    with isolated(*(s.weights.device for s in samples)):
        changes = group.simulator.changes([s.weights.float() for s in samples], gradients, rate)
    shares = []
    for (fact, weights, *_), gradient, change in zip(samples, gradients, changes, strict=True):
        stays = (weights.float() + change).to(weights.dtype) == weights
        size = change.abs() * (gradient.to_dense() != 0)
        if not 0 < (total := size.sum().item()) < math.inf:
            continue
        share = (size * stays).sum().item() / total
        if share <= 0.5 or not simulations.compensates(group.simulator, gradient, weights.dtype, rate):
            shares.append((fact, share, rate))
    return shares
