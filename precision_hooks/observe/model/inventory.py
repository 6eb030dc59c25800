"""The models and optimizers of a run. They are held weakly, so the guard keeps none of them alive."""

import weakref
from collections.abc import Iterator
from functools import cached_property
from typing import Any, Literal

import torch
from torch import nn

from ...compat.deepspeed import is_deepspeed, is_trained_by_engine
from ...compat.walk import Place, derives_from, places, unwrap, wrappers
from ...facts import Key, Model, TensorInfo
from ...trace.modules import ModuleIndex, unique_label
from .engines import read_engine
from .tensors import LiveTensor, read_tensors


class Inventory:
    """What it reads is cached, with the tensors themselves, until `clear_cache`."""

    def __init__(self) -> None:
        self.labels: list[str] = []
        self.optimizers: weakref.WeakKeyDictionary[Any, list[float]] = weakref.WeakKeyDictionary()  # with first rates
        self.given_gradients: set[Key] = set()
        self._cores: weakref.WeakKeyDictionary[nn.Module, str] = weakref.WeakKeyDictionary()
        self._roots: dict[str, list[weakref.ref[nn.Module]]] = {}

    def add_model(self, model: nn.Module) -> str:
        """Add a model, or a new wrapper of a known one. Returns its label."""
        core = unwrap(model)
        if core not in self._cores:
            self._cores[core] = label = unique_label(core, self.labels)
            self.labels.append(label)
        self._roots[self._cores[core]] = [weakref.ref(model), weakref.ref(core)]
        self.clear_cache()
        return self._cores[core]

    def add_optimizer(self, optimizer: Any) -> None:
        if optimizer not in self.optimizers and isinstance(getattr(optimizer, "param_groups", None), list):
            self.optimizers[optimizer] = [rate_of(group) for group in optimizer.param_groups]
            self.clear_cache()

    def note_gradients(self) -> None:
        """Where no optimizer is known, a gradient is what shows that a parameter is trained."""
        self.given_gradients |= {live.fact.key for live in self.parameters() if live.tensor.grad is not None}
        if not self.optimizers:
            self.clear_cache()

    def unproven(self) -> set[Key]:
        """Where trained weights differ in dtype, some may be a teacher that nobody froze: any with no gradient."""
        trained = [live.fact for live in self.parameters() if live.fact.trained and live.fact.is_float]
        is_mixed = len({fact.dtype for fact in trained}) > 1 and not any(map(is_trained_by_engine, self.engines()))
        return {fact.key for fact in trained} - self.given_gradients if is_mixed else set()

    def engines(self) -> Iterator[nn.Module]:
        """The wrappers that run the backward pass themselves."""
        return (each for paths in self.paths.values() for each in wrappers(paths[0].module) if is_deepspeed(each))

    def clear_cache(self) -> None:
        if "paths" in self.__dict__:  # the others are made from it, and this runs at every step
            for cached in ("paths", "tensors", "modules"):
                self.__dict__.pop(cached, None)

    @cached_property
    def paths(self) -> dict[str, list[Place]]:
        alive = {label: [m for ref in refs if (m := ref()) is not None] for label, refs in self._roots.items()}
        return {label: list(places(roots[0])) for label, roots in alive.items() if roots}

    @cached_property
    def tensors(self) -> list[LiveTensor]:
        owned = {id(p) for optimizer in self.optimizers for p in parameters_of(optimizer)}

        def read(label: str, paths: list[Place]) -> list[LiveTensor]:
            if any(map(is_trained_by_engine, wrappers(paths[0].module))):
                return read_tensors(label, paths, lambda name, tensor: True)
            if self.optimizers:
                return read_tensors(label, paths, lambda name, tensor: id(tensor) in owned)
            return read_tensors(label, paths, lambda name, tensor: (label, name) in self.given_gradients)

        return [live for label, paths in self.paths.items() for live in read(label, paths)]

    @cached_property
    def modules(self) -> ModuleIndex:
        return ModuleIndex(self.paths)

    def all_modules(self) -> list[nn.Module]:
        return [place.module for paths in self.paths.values() for place in paths]

    def parameters(self) -> Iterator[LiveTensor]:
        return (live for live in self.tensors if not live.fact.is_buffer)

    def names(self) -> Iterator[str]:
        return (name for live in self.tensors for name in live.fact.names)

    def models(self, *, settled: bool = True) -> list[Model]:
        tensors: dict[str | None, list[TensorInfo]] = {label: [] for label in self.paths}
        for live in self.tensors:
            tensors[live.fact.model].append(live.fact)
        modules = {label: [place.module for place in paths] for label, paths in self.paths.items()}
        return [
            Model(label, tensors[label], read_engine(m), _loader(m), settled, loaded_as=_loaded_as(m))
            for label, m in modules.items()
        ]


def parameters_of(optimizer: Any) -> Iterator[Any]:
    return (parameter for group in optimizer.param_groups for parameter in group["params"])


def rate_of(group: dict[str, Any], key: str = "lr") -> float:
    """A group's learning rate, or 0 where the optimizer finds its own."""
    return float(rate) if (rate := group.get(key)) is not None else 0.0


def _loader(modules: list[nn.Module]) -> Literal["transformers", "peft", None]:
    classes = set(map(type, modules))
    if any(derives_from(cls, "PeftModel") for cls in classes):
        return "peft"
    return "transformers" if any(hasattr(cls, "from_pretrained") for cls in classes) else None


def _loaded_as(modules: list[nn.Module]) -> torch.dtype | None:
    classes = {cls for cls in set(map(type, modules)) if derives_from(cls, "PreTrainedModel")}
    dtype = next((getattr(module.config, "dtype", None) for module in modules if type(module) in classes), None)
    return dtype if isinstance(dtype, torch.dtype) else None
