"""`guard_model`. torch's own events show the steps, so there is little to translate."""

import functools
import weakref
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from ...compat.deepspeed import is_deepspeed
from ...compat.distributed import compute_device, has_fsdp
from ...compat.walk import unwrap, wrappers
from ...errors import PrecisionValueError
from ...facts import ENGINES, Settings, Traits, Wording
from ...guard.guard import Guard, Host
from ...guard.lifecycle import GuardPhase
from ...options import Options
from ...policy.devices import parse_device
from ...policy.formats import is_16_bit
from ...policy.precision import Precision
from .. import launched
from ..handle import GuardHandle

_runs: "weakref.WeakKeyDictionary[nn.Module, PlainRun]" = weakref.WeakKeyDictionary()


def guard_model(model: nn.Module, optimizer: Any = None, **options: Any) -> GuardHandle:
    """Guard a loop of your own. Call it once the model has its device and dtype; docs/options.md has the options.

    `optimizer` may be a list. Without one, it is found at its first step. A `precision` is checked, not applied.
    The result has `.report` and `close()`, and is a `with` block. Guarding the model again replaces the guard.
    """
    parsed = launched.options_over(options)
    if not isinstance(model, nn.Module):
        raise PrecisionValueError(f"guard_model needs a torch.nn.Module, not {type(model).__name__}")
    optimizers = [] if optimizer is None else list(optimizer) if isinstance(optimizer, list | tuple) else [optimizer]
    for given in optimizers:
        if not hasattr(given, "param_groups"):
            raise PrecisionValueError(f"guard_model needs an optimizer, or a list of them, not {type(given).__name__}")
    launched.claim()
    if (replaced := run_of(model)) is not None:
        replaced.handle.abandon()
    run = PlainRun(model, parsed)
    run.add([model], optimizers)
    return run.handle


def run_of(model: nn.Module) -> "PlainRun | None":
    run = _runs.get(unwrap(model))
    return run if run and run.guard.phase is not GuardPhase.CLOSED else None


class PlainRun(Host):
    def __init__(self, model: nn.Module, options: Options, *, steps_before: int = 0) -> None:
        """The run ends, at the latest, when `model` is freed."""
        self._model = weakref.ref(unwrap(model))
        self._fsdp_device = _fsdp_device(model)
        rank, ranks = (
            (dist.get_rank(), dist.get_world_size()) if dist.is_available() and dist.is_initialized() else (0, 1)
        )
        self._settings = Settings(
            parse_device("cpu"), rank=rank, world_size=ranks, steps_before=steps_before, is_by_hand=True
        )
        self.guard = Guard(options, self)
        self.handle = GuardHandle(self.guard, unwrap(model))
        self.guard.on_start(lambda: self.guard.lifetime.intercept(DistributedDataParallel, "__init__", self.wrap))

    def add(self, models: Sequence[nn.Module], optimizers: list[Any]) -> None:
        """These have their dtype, and may be wrapped or sharded."""
        launched.note_guarded()
        new = [model for model in models if run_of(model) is not self]
        for model in new:
            _runs[unwrap(model)], is_sharded = self, has_fsdp(model.modules())
            engine = ENGINES["FSDP1"] if is_sharded else Traits(owns_weights=is_deepspeed(model))
            self._fsdp_device = self._fsdp_device or _fsdp_device(model)
            self._settings = self._settings._replace(came_sharded=is_sharded and not launched.is_launched())
            self.guard.on_built(model, optimizers, engine=engine)
            with self.guard.shield(), self.guard.casting(unwrap(model), engine=engine):
                pass  # the user's own cast is over
        if on_all_ranks := any(map(_is_distributed, new)):
            self.guard.on_wrapping(new)
        self.guard.on_prepared(models, optimizers, on_all_ranks=on_all_ranks)

    def wrap(self, proceed: Callable[..., None], ddp: nn.Module, /, module: Any, *args: Any, **kwargs: Any) -> None:
        """Around DDP's constructor."""
        if is_ours := isinstance(module, nn.Module) and run_of(module) is self:
            self.guard.on_wrapping([module])
        proceed(ddp, module, *args, **kwargs)
        if is_ours:
            self.guard.on_prepared([ddp], [], on_all_ranks=True)

    # The guard's host

    def sharded(self, module: nn.Module) -> None:
        if run_of(module) is self:
            self._fsdp_device = _fsdp_device(module)
            self.guard.on_prepared([module], [], on_all_ranks=True)

    def settings(self) -> Settings:
        """The device is the last that could be read: the model may have moved, or be gone."""
        model = self._model()
        device = self._fsdp_device or _device_of(() if model is None else model.parameters()) or self._settings.device
        wording = Wording(functools.partial(_ask_for, device=device.type), has_flags=launched.is_launched())
        self._settings = self._settings._replace(device=device, wording=wording)
        return self._settings


def _device_of(parameters: Iterable[torch.Tensor]) -> Any:
    """Part of a model may wait on the CPU, or have no storage yet."""
    device = next((p.device for p in parameters if p.device.type not in ("cpu", "meta")), None)
    return device and parse_device(device)


def _fsdp_device(model: nn.Module) -> Any:
    device = compute_device(list(model.modules())) if has_fsdp(model.modules()) else None
    return device and parse_device(device)


def _is_distributed(model: nn.Module) -> bool:
    """Then every rank has it."""
    is_wrapped = any(isinstance(each, DistributedDataParallel) or is_deepspeed(each) for each in wrappers(model))
    return is_wrapped or has_fsdp(model.modules())


def _ask_for(precision: Precision, *, device: str) -> str | None:
    if precision.weight_dtype != torch.float32 or not is_16_bit(precision.compute_dtype):
        return None
    autocast = f'torch.autocast("{device}", {precision.compute_dtype})'
    return f"{autocast} and a torch.amp.GradScaler" if precision.compute_dtype == torch.float16 else autocast
