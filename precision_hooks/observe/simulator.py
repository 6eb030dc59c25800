"""Tiny copies of the user's optimizer, which show by their behaviour what it does to a 16-bit weight."""

import inspect
import random
import sys
import warnings
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from copy import deepcopy
from enum import Enum
from functools import cache, partial
from typing import Any, NamedTuple

import torch

from ..compat.dispatch import DispatchMode
from ..compat.events import SIMULATED
from ..errors import CannotCheck
from ..facts import Key, TensorInfo, ZeroGradientStep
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
        self._attributes = _plain_items(
            {k: v for k, v in vars(optimizer).items() if not k.startswith("_") and k not in ("state", "defaults")}
        )
        # Neither the rate nor a label, such as a group's name, changes how an optimizer rounds.
        decisive = {
            k: v for k, v in self.settings.items() if k != "lr" and (k in self._defaults or isinstance(v, bool))
        }
        self.kind = (self._class, repr(decisive), repr(self._attributes))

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
        settings, defaults, attributes = deepcopy((self.settings, self._defaults, self._attributes))
        settings |= {"lr": rate} if rate else {}
        known, cls = {**attributes, **defaults, "defaults": dict(defaults)}, _with_own_class_state(self._class)
        names = _parameter_names(self._class.__init__)[2:]
        try:
            copy = cls([{**settings, "params": params}], **{name: known[name] for name in names if name in known})
        except Exception:  # a constructor that wants a model, say: then set up what any optimizer has
            copy = object.__new__(cls)
            torch.optim.Optimizer.__init__(copy, [{**settings, "params": params}], defaults)
        vars(copy).update({name: value for name, value in attributes.items() if name not in vars(copy)})
        for group in copy.param_groups:
            group.update(settings)
        setattr(copy, SIMULATED, True)
        step = self._class.step
        step = step.__wrapped__ if getattr(step, "hooked", False) else step  # without anybody's step hooks
        takes_closure = "closure" in _parameter_names(step)
        return lambda: step(copy, closure=lambda: None) if takes_closure else step(copy)


class Group(NamedTuple):
    """Those of some tensors that one parameter group holds."""

    optimizer: Any
    settings: dict[str, Any]
    members: list[LiveTensor]


def groups_of(optimizers: Iterable[Any], tensors: list[LiveTensor]) -> list[Group]:
    by_id: dict[int, list[LiveTensor]] = {}
    for held in tensors:
        by_id.setdefault(id(held.tensor), []).append(held)
    return [
        Group(optimizer, settings, members)
        for optimizer in map(innermost, optimizers if by_id else ())
        for settings in optimizer.param_groups
        if (members := [held for p in settings["params"] for held in by_id.get(id(p), ())])
    ]


class Simulations:
    """What simulated optimizers have shown. Groups of one kind are simulated once, however many there are."""

    def __init__(self) -> None:
        self._results: dict[object, bool] = {}

    def compensates(
        self, simulator: OptimizerSimulator, like: torch.Tensor, dtype: torch.dtype, rate: float | None
    ) -> bool:
        key = ("compensates", simulator.kind, dtype, like.dim() > 1, like.is_sparse)
        return self._once(key, simulator, lambda: simulator.compensates(dtype, like, rate))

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

    def zero_gradient_steps(self, groups: list[Group]) -> Iterator[ZeroGradientStep]:
        """The tensors whose optimizer makes NaN from a zero gradient in float16, and not in float32."""
        failing: dict[tuple[str, float | None], list[TensorInfo]] = {}
        for optimizer, settings, members in groups:
            if halves := [held.fact for held in members if held.fact.dtype == torch.float16]:
                simulator = OptimizerSimulator(optimizer, settings, members[0].tensor.device)
                if self._once(("zero", simulator.kind), simulator, partial(_divides_by_zero, simulator)):
                    eps = settings.get("eps")
                    failing.setdefault((simulator.name, eps if isinstance(eps, float) else None), []).extend(halves)
        return (ZeroGradientStep(name, eps, tensors) for (name, eps), tensors in failing.items())

    def _once(self, key: object, simulator: OptimizerSimulator, trial: Callable[[], bool]) -> bool:
        if key not in self._results:
            with isolated(simulator.device):
                self._results[key] = trial()
        return self._results[key]


def innermost(optimizer: Any) -> Any:
    """A wrapper, such as Lookahead, leaves the update to the optimizer inside it."""
    inner = (value for value in vars(optimizer).values() if isinstance(value, torch.optim.Optimizer))
    return next((value for value in inner if value is not optimizer), optimizer)


@contextmanager
def isolated(*used: torch.device) -> Iterator[None]:
    """For a simulation: it draws nobody's random numbers, compiles nothing, says nothing and calls no other rank."""
    with ExitStack() as stack:
        cards = list({device for device in used if device.type != "cpu"})
        stack.enter_context(torch.random.fork_rng(cards, device_type=cards[0].type if cards else "cuda"))
        stack.callback(random.setstate, random.getstate())
        if numpy := sys.modules.get("numpy"):
            stack.callback(numpy.random.set_state, numpy.random.get_state())
        stack.enter_context(warnings.catch_warnings())
        warnings.simplefilter("ignore")
        stack.enter_context(torch.compiler.set_stance("force_eager"))
        for kind in {device.type for device in used}:
            stack.enter_context(autocast_off(kind))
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


def _divides_by_zero(simulator: OptimizerSimulator) -> bool:
    def survives(dtype: torch.dtype) -> bool:
        weight = torch.ones(4, 4, dtype=dtype, device=simulator.device)
        rate = None if simulator.settings.get("lr") is None else 1e-3  # a warm-up may have it at zero
        return bool(next(simulator.changes([weight], [torch.zeros_like(weight)], rate))[0].isfinite().all())

    return not survives(torch.float16) and survives(torch.float32)


@cache
def _parameter_names(function: Any) -> list[str]:
    return list(inspect.signature(function).parameters)


def _with_own_class_state(cls: type) -> Any:
    """The class, or a subclass with copies of the lists, dicts and sets that all its instances share."""
    shared = {k: v for base in cls.__mro__[::-1] for k, v in vars(base).items() if not k.startswith("__")}
    own = {
        name: deepcopy(value) for name, value in shared.items() if type(value) in (list, dict, set) and _is_plain(value)
    }
    return type(cls.__name__, (cls,), own) if own else cls


def _plain_items(items: dict[str, Any]) -> dict[str, Any]:
    """Copies of the settings among the items: numbers, words and the like, never tensors or other objects."""
    items = {k: v.item() if isinstance(v, torch.Tensor) and k.endswith("lr") else v for k, v in items.items()}
    return {
        key: deepcopy(value)
        for key, value in items.items()
        if key not in ("params", "param_groups") and _is_plain(value)
    }


def _is_plain(value: object) -> bool:
    if isinstance(value, tuple | list | set | dict):
        return all(map(_is_plain, value.items() if isinstance(value, dict) else value))
    return value is None or isinstance(value, int | float | str | torch.dtype | Enum)
