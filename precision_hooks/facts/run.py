"""What was asked for, and what the run is."""

from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

import torch

from ..options import Options
from ..policy.devices import Device
from ..policy.formats import is_16_bit, is_low_precision
from ..policy.precision import FP32, Precision
from .engine import Engine, Traits
from .matmuls import Fp8Use
from .model import Named

OPTION = "the guard's precision option"  # as the source of a request


class Request(NamedTuple):
    """One place that has a say in the precision. `fix` tells how to stop it from overruling an earlier one."""

    source: str
    precision: Precision
    fix: str = ""
    may_be_meant: bool = False
    misspelt: str = ""  # a value that the framework does not know, and takes for `precision` without a word
    is_engines: bool = False


class Wording(NamedTuple):
    """How one way in spells the fixes."""

    ask_for: Callable[[Precision], str | None] = lambda precision: None  # where only the guard's option can say it
    autocast: str = "remove the block that disables or replaces autocast, or ask for the precision that you get"
    clip: str = "call scaler.unscale_(optimizer) before you clip"
    compensate: str = "use an optimizer with Kahan summation or stochastic rounding"
    cast_when: str = "before the optimizer is built"  # so that nothing casts the weights back
    cast_by: tuple[str, torch.dtype] | None = None  # a setting of the framework's that has cast the model, and to what
    builds_accelerator: bool = True  # the script does, and so can give it a recipe for fp8
    has_flags: bool = False  # the guard's options come from the command line


class Settings(NamedTuple):
    """A framework's settings. The last of the `requests` wins; a framework at its default has none."""

    device: Device
    requests: tuple[Request, ...] = ()
    autocast: torch.dtype | None = None
    has_scaler: bool = False
    accumulation: int = 1
    rank: int = 0
    world_size: int = 1
    wording: Wording = Wording()
    steps_before: int = 0  # those of the run that this one resumes, as the framework counts them
    applied: Precision | None = None  # what the adapter made of the `precision` option
    casts_model: bool = False  # under a `-true` precision it casts weights and batches, and its default is 32-true
    runs_loop: bool = False  # it builds all optimizers before it trains, and says where batches and steps end
    came_sharded: bool = False  # before the guard existed
    is_by_hand: bool = False  # there is no framework: the user's own code sets the precision and steps the optimizers


@dataclass(frozen=True)
class Run:
    """What every rule may know about the run."""

    options: Options
    settings: Settings
    precision: Precision = FP32
    requests: tuple[Request, ...] = ()  # from the user's wish to what wins; none if nobody asked for a precision
    engine: Engine | None = None
    all_names: Callable[[], Iterable[str]] = tuple
    stored: Collection[torch.dtype] = ()  # the dtypes of the models' tensors
    sizes: Mapping[str | None, int] = field(default_factory=dict)  # how many weights each model has
    flops: Mapping[str, float] = field(default_factory=dict)  # each format's share, once ops have been seen
    fp8: Fp8Use = field(default_factory=Fp8Use)

    @property
    def uses_16_bits(self) -> bool:
        """Or fewer."""
        return is_low_precision(self.precision.compute_dtype) or any(map(is_16_bit, self.stored)) or self.fp8.is_present

    @property
    def computes_in_float16(self) -> bool:
        return self.precision.compute_dtype == torch.float16

    @property
    def asked(self) -> Precision:
        """The first request, which differs from `precision` where something overruled it."""
        return self.requests[0].precision if self.requests else self.precision

    @property
    def weight_dtype(self) -> torch.dtype:
        return self.options.weight_dtype or self.precision.weight_dtype

    @property
    def traits(self) -> Traits:
        return self.engine.traits if self.engine else Traits()

    @property
    def is_sharded(self) -> bool:
        return self.traits.owns_weights

    def excludes(self, item: Named) -> bool:
        return self.options.exclude.match(item.names, item.classes)

    def keeps(self, item: Named) -> bool:
        in_fp32_module = self.options.fp32_modules.match_owner(item.names, item.classes)
        is_named = in_fp32_module or self.options.keep_fp32.match_within(item.names, item.classes)
        return is_named or getattr(item, "is_kept", False)
