"""A script's way from its model's calls to its loss, written down so that each plan can go it again.

The tape holds calls of the model and of its parts, and the torch functions that work on their results. Those lie above
autocast, so they run in whichever precision a plan has. The script's own Python runs only once.
"""

import copy
import re
from collections.abc import Callable, Iterable
from contextlib import nullcontext
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from ..api.planning.gradients import NoGradient
from ..compat import reruns
from ..compat.dispatch import place_mode
from ..compat.graph import TooDeep, nodes
from ..compat.patching import Lifetime
from ..compat.tensors import map_tensors, named_tensors, plain, storage_id
from ..compat.walk import derives_from, entries, places, registry, unwrap
from ..float32.trees import tensors_in

_WRITES = re.compile(r"__setitem__|__i(add|sub|mul|truediv|pow)__|[a-z]\w*_")
_SLOT = object()  # in the place of a tensor among a function's arguments


def is_redirected(module: nn.Module) -> bool:
    """Under DDP, Lightning routes a module's call to its step method."""
    return derives_from(type(module), "LightningModule") and "forward" in vars(module)


class SavedCall:
    """A module's call that can be made again. A call may fill a cache that it is given, so each gets a copy."""

    def __init__(self, model: nn.Module, module: nn.Module, args: Any, kwargs: Any) -> None:
        self._model = model
        self.name = next(place.prefix for place in places(model) if place.module is module)
        self.tensors = list({id(each): each for _, each in named_tensors((args, kwargs))}.values())
        self._marks = [torch.empty(0) for _ in self.tensors]
        self._arguments = self._copied((args, kwargs), self.tensors, self._marks)

    def again(self, tensors: list[torch.Tensor]) -> Any:
        """The module is found by its name, since a plan may replace it."""
        module = {place.prefix: place.module for place in places(self._model)}[self.name]
        args, kwargs = self._copied(self._arguments, self._marks, tensors)
        return module(*args, **kwargs)

    def _copied(self, arguments: Any, old: list[torch.Tensor], new: list[torch.Tensor]) -> Any:
        memo: dict[int, Any] = {id(module): module for module in self._model.modules()}
        return copy.deepcopy(arguments, memo | dict(zip(map(id, old), new, strict=True)))


def first_call(model: nn.Module, module: nn.Module, args: Any, kwargs: Any) -> Callable[[], object]:
    """For plans that measure only the forward pass."""
    with torch.inference_mode(False):
        call = SavedCall(model, module, args, kwargs)
        tensors = [tensor.detach().clone() for tensor in call.tensors]
    return lambda: call.again([tensor.clone() for tensor in tensors])


@dataclass(eq=False)
class _Value:
    """One tensor of the step. Unless a step makes it, it is `fetch`ed: a weight of the model's, or a constant."""

    storage: int | None
    fetch: Callable[[], torch.Tensor] | None = None
    trains_model: bool = False  # its gradient would reach the model's weights
    version: int | None = None  # of a constant, which code off the tape may change


@dataclass(eq=False)
class _TapedCall:
    run: Callable[[list[torch.Tensor]], list[torch.Tensor]]
    inputs: list[_Value]
    has_autocast: bool
    has_grad: bool
    called: str | None  # the prefix of the module, if it is no function
    writes: bool  # to its first input
    outputs: list[_Value] = field(default_factory=list)


class StepTape(TorchFunctionMode):
    def __init__(self, model: nn.Module, device: str, during: Lifetime, *, wraps_forward: bool) -> None:
        """With `wraps_forward`, the framework puts autocast around the model's own call, and widens its results."""
        super().__init__()
        self._model, self._device, self._wraps_forward = model, device, wraps_forward
        self._parts = {id(module) for module in model.modules() if unwrap(module) is module}
        self._weights = {id(entry.tensor): entry.slots[0] for entry in entries(model) if not entry.is_buffer}
        self._made, self._constants = WeakIdKeyDictionary(), WeakIdKeyDictionary()
        self._steps: list[_TapedCall] = []
        self._is_busy = False
        self._flaw = ""  # why the tape is not whole
        during.on_close(lambda: place_mode(self, on=False))
        place_mode(self, on=True)
        reruns.around_custom_functions(during, self._apply)

    def call_module(self, proceed: Callable[..., Any], module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        if self._is_busy or id(module) not in self._parts or is_redirected(module):
            return proceed(module, *args, **kwargs)

        def describe() -> _TapedCall:
            call = SavedCall(self._model, module, args, kwargs)
            step = self._step(lambda tensors: _results(call.again(tensors)), call.tensors, called=call.name)
            call.tensors = []
            return step

        return self._record(describe, lambda: proceed(module, *args, **kwargs), _results)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return self._call_function(func, args, kwargs or {}, getattr(func, "__name__", ""))

    def _apply(self, proceed: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        return self._call_function(proceed, args, kwargs, "apply")

    def _call_function(self, func: Any, args: Any, kwargs: dict[str, Any], name: str) -> Any:
        given = [] if self._is_busy or name == "backward" else list(tensors_in((args, kwargs)))
        if not any(tensor in self._made or id(tensor) in self._weights for tensor in given):
            return func(*args, **kwargs)
        writes = bool(_WRITES.fullmatch(name) or kwargs.get("inplace"))
        template = map_tensors(lambda value: _SLOT if torch.is_tensor(value) else value, (args, kwargs))

        def results(tensors: list[torch.Tensor], result: Any) -> list[torch.Tensor]:
            return tensors[:1] if name == "__setitem__" else list(tensors_in(result))

        def again(tensors: list[torch.Tensor]) -> list[torch.Tensor]:
            if _may_wait_for_ranks(func, name):
                raise NoGradient("the loss may need the other ranks, and each tries its own plans")
            rest = iter(tensors)
            args, kwargs = map_tensors(lambda value: next(rest) if value is _SLOT else value, template)
            return results(tensors, func(*args, **kwargs))

        return self._record(
            lambda: self._step(again, given, writes=writes), lambda: func(*args, **kwargs), lambda r: results(given, r)
        )

    def _record(self, describe: Callable[[], _TapedCall], run: Callable[[], Any], results: Callable[[Any], Any]) -> Any:
        self._is_busy = True
        try:
            try:
                step = describe()
            except Exception as error:  # as for an argument that cannot be copied
                self._flaw = self._flaw or f"the step could not be written down ({type(error).__name__}: {error})"
                return run()
            result = run()
            reaches_model = step.called is not None or any(value.trains_model for value in step.inputs)
            for tensor in results(result):
                self._made[tensor] = _Value(_storage(tensor), trains_model=reaches_model and tensor.requires_grad)
                step.outputs.append(self._made[tensor])
            if step.outputs:
                self._steps.append(step)
            return result
        finally:
            self._is_busy = False

    def _step(
        self, run: Any, given: list[torch.Tensor], *, called: str | None = None, writes: bool = False
    ) -> _TapedCall:
        inputs = [self._value_of(tensor) for tensor in given]
        return _TapedCall(run, inputs, torch.is_autocast_enabled(self._device), torch.is_grad_enabled(), called, writes)

    def _value_of(self, tensor: torch.Tensor) -> _Value:
        if tensor in self._made:
            return self._made[tensor]  # type: ignore[no-any-return]
        if id(tensor) in self._weights:
            module, key = self._weights[id(tensor)]
            return _Value(None, lambda: registry(module, False)[key], trains_model=True)
        now = reruns.write_count(tensor)
        if tensor not in self._constants or self._constants[tensor].version != now:
            self._constants[tensor] = _Value(_storage(tensor), self._fetcher(tensor), version=now)
        return self._constants[tensor]  # type: ignore[no-any-return]

    def _fetcher(self, constant: torch.Tensor) -> Callable[[], torch.Tensor]:
        if isinstance(constant, nn.Parameter):  # another model's
            return constant.detach
        saved, requires_grad = constant.detach().clone(), constant.requires_grad
        is_off_the_tape = self._comes_from_the_model(constant)

        def fetch() -> torch.Tensor:
            if is_off_the_tape:
                raise NoGradient("the loss depends on the model through code that cannot be run again")
            return (
                saved.clone().requires_grad_().clone() if requires_grad else saved.clone()
            )  # no leaf: it may be written to

        return fetch

    def _comes_from_the_model(self, tensor: torch.Tensor) -> bool:
        try:
            return any(id(getattr(node, "variable", None)) in self._weights for node in nodes([tensor]))
        except TooDeep:
            return True

    def leads_to(self, loss: torch.Tensor | None) -> bool:
        """False for the backward pass of another model, as of a discriminator on real data."""
        if loss is not None and loss in self._made:
            return bool(self._made[loss].trains_model)
        return loss is None or self._comes_from_the_model(loss)

    def replay_of(self, loss: torch.Tensor | None) -> Callable[[], torch.Tensor]:
        """A function that calls the model as the script did, and returns this loss."""
        if self._flaw or loss is None or loss not in self._made:
            raise NoGradient(self._flaw or "the backward pass starts from a tensor that cannot be made again")
        wanted = self._made[loss]
        steps = _leading_to(wanted, self._steps)
        is_mixed = any(step.has_autocast for step in steps)

        def is_under_autocast(step: _TapedCall) -> bool:
            if self._wraps_forward:
                return step.called == "" or step.has_autocast
            return step.has_autocast or not is_mixed

        def replay() -> torch.Tensor:
            values: dict[_Value, torch.Tensor] = {}
            for step in steps:
                values |= {each: each.fetch() for each in step.inputs if each.fetch and each not in values}
                autocast = nullcontext() if is_under_autocast(step) else torch.autocast(self._device, enabled=False)
                with autocast, torch.set_grad_enabled(step.has_grad and torch.is_grad_enabled()):
                    results = step.run([values[each] for each in step.inputs])
                    if self._wraps_forward and step.called == "":
                        results = [each.float() if each.is_floating_point() else each for each in results]
                values.update(zip(step.outputs, results, strict=True))
            return values[wanted]

        return replay


def _leading_to(wanted: _Value, steps: Iterable[_TapedCall]) -> list[_TapedCall]:
    """A step that writes counts if a later one reads that storage, through any view."""
    values, storages, kept = {wanted}, {wanted.storage}, []
    for step in reversed(list(steps)):
        if not values.isdisjoint(step.outputs) or (step.writes and step.inputs[0].storage in storages - {None}):
            values.update(step.inputs)
            storages.update(value.storage for value in step.inputs)
            kept.append(step)
    return kept[::-1]


def _results(result: Any) -> list[torch.Tensor]:
    return [tensor for _, tensor in named_tensors(result)]


def _storage(tensor: torch.Tensor) -> int | None:
    values = plain(tensor)
    return None if values is None else storage_id(values)


def _may_wait_for_ranks(func: Any, name: str) -> bool:
    has_ranks = torch.distributed.is_available() and torch.distributed.is_initialized()
    is_opaque = name == "apply" or str(getattr(func, "__module__", "")).startswith("torch.distributed")
    return has_ranks and torch.distributed.get_world_size() > 1 and is_opaque
