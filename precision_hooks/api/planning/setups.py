"""What it takes to run the user's model in a precision, and doing just that to a model in a sandbox."""

import dataclasses
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from typing import Any

import torch
from torch import nn

from ...compat.patching import Lifetime
from ...enforce.enforcer import Enforcer
from ...facts import Run, Traits
from ...policy.formats import is_16_bit
from ...policy.precision import FP16_MIXED, Precision
from ...policy.resolve import set_default_dtype, support_for
from ...util.patterns import Patterns

_FEW = 0.25  # of the weights. Up to this many trained ones are adapters, and their frozen base can stay as it is


@dataclass(frozen=True)
class Usage:
    """How the user runs the model. `run` has the way in, and the guard's options that hold for every plan."""

    run: Run
    trains: bool
    precision: Precision | None = None  # that a script uses now
    autocast: torch.dtype | None = None  # likewise


class Cast(Enum):
    NONE = auto()
    TRAINED = auto()  # of the weights that are trained, to float32
    WEIGHTS = auto()  # of all parameters to float32, for a model that insists on its buffers' dtype
    ALL = auto()  # of the model and of its float inputs, to the precision's weight dtype


@dataclass(frozen=True)
class Setup:
    precision: Precision
    autocast: torch.dtype | None
    cast: Cast
    is_frameworks_cast: bool = False  # then the guard's options spare what they keep from it

    @property
    def line(self) -> str:
        """The code that the user has to add, if any."""
        if self.cast is Cast.NONE or self.is_frameworks_cast:
            return ""
        if self.cast is Cast.TRAINED:
            return "for p in model.parameters(): p.data = p.data.float() if p.requires_grad else p.data"
        if self.cast is Cast.WEIGHTS:
            return "for p in model.parameters(): p.data = p.data.float()"
        dtype = self.precision.weight_dtype
        return "model.float()" if dtype == torch.float32 else f"model.to({dtype})"

    def fallback(self, model: nn.Module) -> "Setup | None":
        """What to try if the model does not run so at all."""
        casts_up = self.cast is Cast.ALL and self.precision.weight_dtype == torch.float32
        has_narrow_buffers = any(is_16_bit(buffer.dtype) for buffer in model.buffers())
        return dataclasses.replace(self, cast=Cast.WEIGHTS) if casts_up and has_narrow_buffers else None


def obstacle(precision: Precision, usage: Usage) -> str | None:
    """Why the guard would refuse this precision here."""
    settings = usage.run.settings
    support = support_for(precision.compute_dtype, settings.device)
    if support.level == "unsupported":
        return f"this device cannot run it ({support.reason})"
    if precision == FP16_MIXED and settings.device.type == "cpu" and not settings.is_by_hand:
        return "the framework does not apply it on a CPU"
    return None


def setups_for(precision: Precision, model: nn.Module, usage: Usage) -> list[Setup]:
    """The ways to this precision that the guard accepts, from the smallest change to the model."""
    is_mixed = precision.compute_dtype != precision.weight_dtype
    autocast = precision.compute_dtype if is_mixed else None
    if precision == usage.precision:
        autocast = autocast or usage.autocast
    if is_16_bit(precision.weight_dtype) and usage.run.settings.casts_model:
        return [Setup(precision, autocast, Cast.ALL, is_frameworks_cast=True)]
    return [Setup(precision, autocast, cast) for cast in _casts_for(precision, model, usage)]


def _casts_for(precision: Precision, model: nn.Module, usage: Usage) -> list[Cast]:
    sizes: Counter[torch.dtype] = Counter()
    trained_in_16_bits = 0
    for weight in model.parameters():
        sizes[weight.dtype] += weight.numel()
        if weight.requires_grad and is_16_bit(weight.dtype) and weight.dtype != usage.run.options.weight_dtype:
            trained_in_16_bits += weight.numel()
    if is_16_bit(precision.weight_dtype):
        return [Cast.NONE, Cast.ALL] if 2 * sizes[precision.weight_dtype] > sizes.total() else [Cast.ALL]
    if 2 * sizes[torch.float64] > sizes.total():  # autocast leaves it alone
        return [Cast.ALL]
    if not any(map(is_16_bit, sizes)):
        return [Cast.NONE]
    if precision.compute_dtype == torch.float32:
        return [Cast.ALL]
    if not (usage.trains and trained_in_16_bits):
        return [Cast.NONE, Cast.ALL]
    return [Cast.TRAINED, Cast.ALL] if trained_in_16_bits < _FEW * sizes.total() else [Cast.ALL]


def apply(setup: Setup, fp32_modules: Sequence[str], model: nn.Module, usage: Usage, during: Lifetime) -> None:
    """Cast the model as the user or the framework would, and let the guard's own enforcer apply the options."""
    options = dataclasses.replace(usage.run.options, fp32_modules=Patterns(fp32_modules))
    run = Run(options, usage.run.settings._replace(requests=(), runs_loop=False), setup.precision)
    enforcer = Enforcer(lambda: run, lambda module: None)
    enforcer.start(during)
    if not setup.is_frameworks_cast:
        _cast_weights(model, setup)
    with enforcer.keeping_fp32(model, engine=Traits()):
        if setup.is_frameworks_cast:
            _cast_weights(model, setup)
            during.enter_context(set_default_dtype(setup.precision.weight_dtype))
    if is_16_bit(setup.precision.compute_dtype) or not options.low_precision_ops:
        enforcer.resolved([(model, None)])


def _cast_weights(model: nn.Module, setup: Setup) -> None:
    if setup.cast is Cast.ALL:
        model.to(setup.precision.weight_dtype)
    elif setup.cast is not Cast.NONE:
        for weight in model.parameters():
            if weight.requires_grad or setup.cast is Cast.WEIGHTS:
                weight.data = weight.data.float()


def input_cast(setup: Setup, usage: Usage) -> Callable[[Any], Any] | None:
    """For each value of a batch. It goes with a cast of the model, or takes back a framework's."""
    dtype = setup.precision.weight_dtype

    def cast(value: Any) -> Any:
        return value.to(dtype) if isinstance(value, torch.Tensor) and value.is_floating_point() else value

    was_cast = usage.run.settings.casts_model and usage.precision and is_16_bit(usage.precision.weight_dtype)
    return cast if setup.cast is Cast.ALL or was_cast else None


def remove_accelerates_autocast(model: nn.Module) -> None:
    for module in model.modules():
        if "_original_forward" in vars(module):
            vars(module)["forward"] = vars(module)["_original_forward"]
