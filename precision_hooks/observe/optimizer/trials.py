"""Trials on made-up weights, which show by an optimizer's behaviour how it treats 16 bits."""

import math
from collections.abc import Callable, Iterator
from functools import partial

import torch

from ...errors import CannotCheck
from ...facts import Key, TensorInfo, ZeroGradientStep
from .simulator import Group, OptimizerSimulator, isolated

_STEPS = 16
_WEIGHT = 1.5  # mid-way between two powers of two, so that the gap between values is the dtype's eps


class Simulations:
    """What simulated optimizers have shown. Groups of one kind are simulated once, however many there are."""

    def __init__(self) -> None:
        self._results: dict[object, bool] = {}

    def compensates(
        self, simulator: OptimizerSimulator, like: torch.Tensor, dtype: torch.dtype, rate: float | None
    ) -> bool:
        key = ("compensates", simulator.kind, dtype, like.dim() > 1, like.is_sparse)
        return self._once(key, simulator, partial(_compensates, simulator, like, dtype, rate))

    def loses_decay(self, simulator: OptimizerSimulator, like: torch.Tensor, dtype: torch.dtype, decay: float) -> bool:
        """`decay` is the share that each step should take off the weights."""
        decay = max(decay, torch.finfo(dtype).eps / 8)  # less would be lost in the same way, but be harder to see
        key = ("decay", simulator.kind, dtype, like.dim() > 1, f"{decay:.1g}")
        return self._once(key, simulator, partial(_loses_decay, simulator, like, dtype, decay))

    def keeps_wide(self, simulator: OptimizerSimulator, like: torch.Tensor, name: str) -> bool:
        """Whether this state starts as float32, for a weight of this one's dtype."""
        key = ("state", simulator.kind, like.dtype, like.dim() > 1, name)
        return self._once(key, simulator, partial(_keeps_wide, simulator, like, name))

    def compensated(self, groups: list[Group]) -> set[Key]:
        """The tensors whose optimizer is shown to make up for rounding."""
        found, failed = set(), set()
        for optimizer, settings, members in groups:
            simulator = OptimizerSimulator(optimizer, settings, members[0].tensor.device)
            rate = None if settings.get("lr") is None else 1e-3
            for fact, tensor in members:
                try:
                    if simulator.kind not in failed and self.compensates(simulator, tensor, fact.dtype, rate):
                        found.add(fact.key)
                except CannotCheck:
                    failed.add(simulator.kind)
        return found

    def zero_gradient_steps(self, groups: list[Group]) -> list[ZeroGradientStep]:
        """The tensors whose optimizer makes NaN from a zero gradient in float16, and not in float32."""
        failing: dict[tuple[str, float | None], list[TensorInfo]] = {}
        for optimizer, settings, members in groups:
            if halves := [live.fact for live in members if live.fact.dtype == torch.float16]:
                simulator = OptimizerSimulator(optimizer, settings, members[0].tensor.device)
                if self._once(("zero", simulator.kind), simulator, partial(_divides_by_zero, simulator)):
                    eps = settings.get("eps")
                    failing.setdefault((simulator.name, eps if isinstance(eps, float) else None), []).extend(halves)
        return [ZeroGradientStep(name, eps, tensors) for (name, eps), tensors in failing.items()]

    def _once(self, key: object, simulator: OptimizerSimulator, trial: Callable[[], bool]) -> bool:
        if key not in self._results:
            with isolated(simulator.device):
                self._results[key] = trial()
        return self._results[key]


def _compensates(simulator: OptimizerSimulator, like: torch.Tensor, dtype: torch.dtype, rate: float | None) -> bool:
    """Whether updates of a fifth of the gap between values add up, as they never do with plain rounding."""
    signs = _noise(simulator, like).sign()
    gradients = [signs / 16 if not like.is_sparse else (signs / 16).to_sparse(1)] * _STEPS
    settings = {"lr": _rate_for(simulator, gradients, torch.finfo(dtype).eps / 5, rate)} if rate else {}
    exact, rounded = (
        -(_path(simulator, used, gradients, settings)[-1] * signs).mean().item() for used in (torch.float32, dtype)
    )
    if not exact > 0:
        raise CannotCheck(f"a float32 copy of {simulator.name} does not follow its gradient")
    return rounded > exact / 3


def _loses_decay(simulator: OptimizerSimulator, like: torch.Tensor, dtype: torch.dtype, decay: float) -> bool:
    """Steps of varied size survive rounding, and carry the decay with them unless it is rounded by itself."""
    gradients = [_noise(simulator, like, turn) / 16 for turn in range(_STEPS)]
    rate = _rate_for(simulator, gradients, 4.3 * torch.finfo(dtype).eps, 1e-3)

    def shrinkage(dtype: torch.dtype) -> float:
        without, with_decay = (
            _path(simulator, dtype, gradients, {"lr": rate, "weight_decay": value})[-1] for value in (0.0, decay / rate)
        )
        return (without - with_decay).mean().item() / _WEIGHT

    exact = shrinkage(torch.float32)
    return exact > _STEPS * decay / 2 and shrinkage(dtype) < exact / 4


def _keeps_wide(simulator: OptimizerSimulator, like: torch.Tensor, name: str) -> bool:
    noise = _noise(simulator, like)
    weight = torch.nn.Parameter(noise.to(like.dtype))
    state = simulator.train([weight], [[noise]], {}).state[weight]
    return getattr(state.get(name), "dtype", None) == torch.float32


def _divides_by_zero(simulator: OptimizerSimulator) -> bool:
    def survives(dtype: torch.dtype) -> bool:
        weight = torch.ones(4, 4, dtype=dtype, device=simulator.device)
        rate = None if simulator.settings.get("lr") is None else 1e-3  # a warm-up may have it at zero
        return bool(simulator.changes([weight], [torch.zeros_like(weight)], rate)[0].isfinite().all())

    return not survives(torch.float16) and survives(torch.float32)


def _noise(simulator: OptimizerSimulator, like: torch.Tensor, turn: int = 0) -> torch.Tensor:
    """Values between -1 and 1 that look random, with as many dimensions as the tensor."""
    shape = (1024,) if like.dim() < 2 else (32, 32, *[1] * (like.dim() - 2))
    numbers = torch.arange(1024.0, dtype=torch.float32, device=simulator.device)
    return (numbers.square() * (turn + 1)).sin().view(shape)


def _path(
    simulator: OptimizerSimulator, dtype: torch.dtype, gradients: list[torch.Tensor], settings: dict[str, float]
) -> torch.Tensor:
    """How far a weight is from its start, before the first step and after each."""
    weight = torch.nn.Parameter(torch.full(gradients[0].shape, _WEIGHT, dtype=dtype, device=simulator.device))
    path = []

    def steps() -> Iterator[list[torch.Tensor]]:
        for gradient in gradients:
            path.append(weight.to(torch.float32, copy=True))
            yield [gradient]

    with isolated(simulator.device):  # every path gets the same random numbers
        simulator.train([weight], steps(), settings)
    return torch.stack([*path, weight.float()]) - _WEIGHT


def _rate_for(simulator: OptimizerSimulator, gradients: list[torch.Tensor], size: float, rate: float) -> float:
    """The rate at which the largest step has this size, less any noise that the optimizer adds at every rate."""
    for _ in range(2):  # the first trial may be too small for even float32 to show
        single, double = (_path(simulator, torch.float32, gradients, {"lr": times * rate}) for times in (1, 2))
        largest = (double - single).diff(dim=0).abs().max().item()
        if not math.isfinite(largest):
            raise CannotCheck(f"a float32 copy of {simulator.name} makes inf or NaN")
        rate *= size / largest if largest else 1e4
        if 1e-4 < largest < 0.1:
            break
    return rate
