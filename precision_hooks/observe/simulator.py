"""Tiny copies of the user's optimizer, which show by their behaviour what it does to a 16-bit weight."""

import inspect
import random
import sys
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from enum import Enum
from typing import Any

import torch

from ..compat.dispatch import DispatchMode
from ..compat.events import SIMULATED
from ..errors import CannotCheck
from ..facts import ZeroGradientStep
from ..policy.resolve import autocast_off
from .tensors import LiveTensor

_TRIAL_STEPS = 16


class OptimizerSimulator:
    """How to build a fresh optimizer like one group of the user's. It shares nothing with the original."""

    def __init__(self, optimizer: Any, group: dict[str, Any], device: torch.device) -> None:
        self.name = type(optimizer).__name__
        self.device = device
        self.settings = _plain_items({key: value for key, value in group.items() if key != "param_names"})
        self._class = type(optimizer)
        self._defaults = _plain_items(getattr(optimizer, "defaults", {}))
        self._attributes = _plain_items({k: v for k, v in vars(optimizer).items() if not k.startswith("_")})

    def changes(
        self, weights: list[torch.Tensor], gradients: list[torch.Tensor], rate: float | None = None, steps: int = 1
    ) -> Iterator[list[torch.Tensor]]:
        """Step copies of the weights on these gradients, and give each step's changes in float32."""
        params = [torch.nn.Parameter(weight.clone()) for weight in weights]
        try:
            step = self._build(params, rate)
            for _ in range(steps):
                before = [param.detach().to(torch.float32, copy=True) for param in params]
                for param, gradient in zip(params, gradients, strict=True):
                    param.grad = gradient.to(param.dtype, copy=True)
                step()
                yield [param.detach().float() - old for param, old in zip(params, before, strict=True)]
        except Exception as error:
            raise CannotCheck(f"a copy of {self.name} cannot be built or stepped alone: {error}") from None

    def compensates(self, dtype: torch.dtype, like: torch.Tensor, rate: float | None) -> bool:
        """Whether updates of a fifth of the gap between values add up, as they never do with plain rounding."""
        shape = (1024,) if like.dim() < 2 else (32, 32, *[1] * (like.dim() - 2))
        signs = torch.arange(1024.0, dtype=torch.float32, device=self.device).square().sin().sign().view(shape)
        gradient = signs / 16 if not like.is_sparse else (signs / 16).to_sparse(1)

        def trial(dtype: torch.dtype, rate: float | None) -> torch.Tensor:
            weights = [torch.full(shape, 1.5, dtype=dtype, device=self.device)]
            return torch.stack([change for (change,) in self.changes(weights, [gradient], rate, _TRIAL_STEPS)])

        if rate:
            for _ in range(2):  # the first trial may be too small for even float32 to show
                largest = trial(torch.float32, rate).abs().max().item()
                rate *= torch.finfo(dtype).eps / 5 / largest if largest else 1e4
        exact, rounded = (-(trial(used, rate).sum(0) * signs).mean().item() for used in (torch.float32, dtype))
        if not exact > 0:
            raise CannotCheck(f"a float32 copy of {self.name} does not follow its gradient")
        return rounded > exact / 3

    def _build(self, params: list[torch.nn.Parameter], rate: float | None) -> Any:
        settings = {**self.settings, **({"lr": rate} if rate else {})}
        known = {**self._attributes, **self._defaults, "defaults": dict(self._defaults)}
        names = list(inspect.signature(self._class.__init__).parameters)[2:]
        try:
            copy = self._class([{**settings, "params": params}], **{k: known[k] for k in names if k in known})
        except Exception:  # a constructor that wants a model, say: then set up what any optimizer has
            copy = object.__new__(self._class)
            vars(copy).update(self._attributes)
            torch.optim.Optimizer.__init__(copy, [{**settings, "params": params}], dict(self._defaults))
        for group in copy.param_groups:
            group.update(settings)
        setattr(copy, SIMULATED, True)
        step = self._class.step
        step = step.__wrapped__ if getattr(step, "hooked", False) else step  # without anybody's step hooks
        takes_closure = "closure" in inspect.signature(step).parameters
        return lambda: step(copy, closure=lambda: None) if takes_closure else step(copy)


def zero_gradient_steps(optimizer: Any, held: list[LiveTensor]) -> Iterator[ZeroGradientStep]:
    """The groups whose float16 simulation makes NaN from a zero gradient, where a float32 one does not."""
    owned: dict[int, list[LiveTensor]] = {}
    for item in held:
        if item.fact.trained and item.fact.dtype == torch.float16:
            owned.setdefault(id(item.tensor), []).append(item)
    failing, eps = [], None
    for group in optimizer.param_groups if owned and not wraps_another(optimizer) else ():
        if not (members := [item for p in group["params"] for item in owned.get(id(p), ())]):
            continue
        simulator = OptimizerSimulator(optimizer, group, members[0].tensor.device)
        with isolated(simulator.device):
            if not _survives_zero(simulator, torch.float16) and _survives_zero(simulator, torch.float32):
                failing += [item.fact for item in members]
                eps = group.get("eps")
    if failing:
        yield ZeroGradientStep(type(optimizer).__name__, eps if isinstance(eps, float) else None, failing)


def wraps_another(optimizer: Any) -> bool:
    """Then the inner optimizer's own step shows what happens."""
    return any(isinstance(value, torch.optim.Optimizer) for value in vars(optimizer).values())


@contextmanager
def isolated(device: torch.device) -> Iterator[None]:
    """For a simulation: it draws nobody's random numbers, compiles nothing, says nothing and calls no other rank."""
    with ExitStack() as stack:
        devices = [] if device.type == "cpu" else [device]
        stack.enter_context(torch.random.fork_rng(devices, device_type=device.type if devices else "cuda"))
        stack.callback(random.setstate, random.getstate())
        if numpy := sys.modules.get("numpy"):
            stack.callback(numpy.random.set_state, numpy.random.get_state())
        stack.enter_context(warnings.catch_warnings())
        warnings.simplefilter("ignore")
        stack.enter_context(torch.compiler.set_stance("force_eager"))
        stack.enter_context(autocast_off(device.type))
        stack.enter_context(torch.no_grad())
        stack.enter_context(_Fence(stack))
        yield


class _Fence(DispatchMode):
    """Refuses collectives, and puts back any generator that the optimizer's class keeps for itself."""

    def __init__(self, undo: ExitStack) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._undo = undo

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def __torch_dispatch__(self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None) -> Any:
        if "c10d" in func.namespace:
            raise CannotCheck("it talks to other ranks")
        if (generator := (kwargs or {}).get("generator")) is not None:
            self._undo.callback(generator.set_state, generator.get_state())
        return func(*args, **(kwargs or {}))


def _survives_zero(simulator: OptimizerSimulator, dtype: torch.dtype) -> bool:
    weight = torch.ones(4, 4, dtype=dtype, device=simulator.device)
    rate = None if simulator.settings.get("lr") is None else 1e-3  # a warm-up may have it at zero
    return bool(next(simulator.changes([weight], [torch.zeros_like(weight)], rate))[0].isfinite().all())


def _plain_items(items: dict[str, Any]) -> dict[str, Any]:
    """The settings among the items: numbers, words and the like, never state or another object."""
    items = {k: v.item() if isinstance(v, torch.Tensor) and k.endswith("lr") else v for k, v in items.items()}
    return {key: value for key, value in items.items() if key not in ("params", "param_groups") and _is_plain(value)}


def _is_plain(value: object) -> bool:
    if isinstance(value, tuple | list):
        return all(map(_is_plain, value))
    return value is None or isinstance(value, int | float | str | torch.dtype | Enum)
