"""Tiny copies of the user's optimizer, which show by their behaviour what it does to a 16-bit weight."""

import inspect
import random
import sys
import warnings
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from copy import deepcopy
from enum import Enum
from functools import cache, cached_property
from typing import Any, NamedTuple

import torch

from ...compat.dispatch import DispatchMode
from ...compat.events import SIMULATED
from ...errors import CannotCheck
from ...policy.resolve import autocast_off
from ..model.tensors import LiveTensor

_ATOMS = (type(None), int, float, str, torch.dtype, Enum)
_SET_BY_A_SCALER = ("grad_scale", "found_inf")


class OptimizerSimulator:
    """How to build an optimizer like one group of the user's. It shares nothing, and is made without waiting."""

    def __init__(self, optimizer: Any, group: dict[str, Any], device: torch.device) -> None:
        self.name = type(optimizer).__name__
        self.device = device
        self.settings = _plain_items({key: value for key, value in group.items() if key != "param_names"})
        self._class = type(optimizer)
        self._defaults = _plain_items(getattr(optimizer, "defaults", {}))
        public = {k: v for k, v in vars(optimizer).items() if not k.startswith("_") and k not in ("state", "defaults")}
        self._attributes = _plain_items({k: v for k, v in public.items() if k not in _SET_BY_A_SCALER})

    @cached_property
    def kind(self) -> object:
        """Neither the rate nor a label, such as a group's name, changes how an optimizer rounds."""
        decisive = {
            k: v for k, v in self.settings.items() if k != "lr" and (k in self._defaults or isinstance(v, bool))
        }
        return self._class, repr(decisive), repr(self._attributes)

    @property
    def rate(self) -> float | None:
        return None if (rate := self.settings.get("lr")) is None else float(rate)

    def changes(
        self,
        weights: list[torch.Tensor],
        gradients: list[torch.Tensor],
        rate: float | None = None,
        states: list[dict[Any, Any]] | None = None,
    ) -> list[torch.Tensor]:
        """Step copies of the weights once, afresh or from these states, and give the changes in float32."""
        params = [torch.nn.Parameter(weight.clone()) for weight in weights]
        self.train(params, [gradients], {"lr": rate} if rate else {}, states)
        return [param.float() - old for param, old in zip(params, weights, strict=True)]

    def train(
        self,
        params: list[torch.nn.Parameter],
        gradients: Iterable[list[torch.Tensor]],
        settings: dict[str, float],
        states: list[dict[Any, Any]] | None = None,
    ) -> Any:
        """Take a step for each list of gradients, with some settings replaced. Returns the copy of the optimizer."""
        try:
            copy = self._build(params, settings)
            if states is not None:
                vars(copy).update(deepcopy(self._attributes))
                copy.state.update({param: state for param, state in zip(params, states, strict=True) if state})
            step = self._class.step
            step = step.__wrapped__ if getattr(step, "hooked", False) else step  # without anybody's step hooks
            closure = {"closure": lambda: None} if "closure" in _parameter_names(step) else {}
            for slopes in gradients:
                for param, gradient in zip(params, slopes, strict=True):
                    param.grad = gradient.to(param.dtype, copy=True)
                step(copy, **closure)
        except Exception as error:
            raise CannotCheck(f"a copy of {self.name} cannot be built or stepped alone: {error}") from None
        return copy

    def _build(self, params: list[torch.nn.Parameter], replaced: dict[str, float]) -> Any:
        settings, defaults, attributes = deepcopy((self.settings, self._defaults, self._attributes))
        for key, value in replaced.items():  # torchao insists on a tensor for its rate
            old = settings.get(key)
            settings[key] = torch.full_like(old, value) if torch.is_tensor(old) else value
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
        return copy


class Group(NamedTuple):
    """Those of some tensors that one parameter group holds."""

    optimizer: Any
    settings: dict[str, Any]
    members: list[LiveTensor]


def groups_of(optimizers: Iterable[Any], tensors: list[LiveTensor]) -> list[Group]:
    by_id: dict[int, list[LiveTensor]] = {}
    for live in tensors:
        by_id.setdefault(id(live.tensor), []).append(live)
    return [
        Group(optimizer, settings, members)
        for optimizer in map(innermost, optimizers if by_id else ())
        for settings in optimizer.param_groups
        if (members := [live for p in settings["params"] for live in by_id.get(id(p), ())])
    ]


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


@cache
def _parameter_names(function: Any) -> list[str]:
    return list(inspect.signature(function).parameters)


def _with_own_class_state(cls: type) -> Any:
    """The class, or a subclass with copies of the lists, dicts and sets that all its instances share."""
    shared = {k: v for base in cls.__mro__[::-1] for k, v in vars(base).items() if not k.startswith("__")}
    own = {
        name: deepcopy(value) for name, value in shared.items() if type(value) in (list, dict, set) and is_plain(value)
    }
    return type(cls.__name__, (cls,), own) if own else cls


def _plain_items(items: dict[str, Any]) -> dict[str, Any]:
    """Copies of the settings among the items: numbers, words, tensors of one value and the like."""
    copies: dict[str, Any] = {}
    for key, value in items.items():
        if isinstance(value, _ATOMS):
            copies[key] = value
        elif type(value) is torch.Tensor and value.numel() == 1:
            copies[key] = value.detach().clone()
        elif key not in ("params", "param_groups") and is_plain(value):
            copies[key] = deepcopy(value)
    return copies


def is_plain(value: object) -> bool:
    if isinstance(value, (tuple, list, set, dict)):
        return all(map(is_plain, value.items() if isinstance(value, dict) else value))
    return isinstance(value, _ATOMS)
