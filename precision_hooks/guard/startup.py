"""The checks that need no step: settings, device, weights and buffers."""

import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from ..compat.tensors import untracked
from ..compat.walk import unwrap
from ..facts import (
    BufferCasts,
    DeviceSupport,
    GradientSum,
    Key,
    Model,
    Named,
    PatternUse,
    Requests,
    Run,
    ZeroGradientStep,
)
from ..observe.model.buffers import buffer_casts, rounding_errors
from ..observe.model.inventory import Inventory
from ..observe.optimizer.simulator import groups_of
from ..observe.optimizer.trials import Simulations
from ..policy.formats import is_16_bit
from ..policy.resolve import supported_precisions
from ..trace.tracer import Tracer
from ..util.patterns import Patterns, describe
from .queue import FindingQueue
from .resolver import support_in_effect

_MATCHERS: dict[str, Callable[..., bool]] = {
    "exclude": Patterns.match,
    "keep_fp32": Patterns.match_within,
    "fp32_modules": Patterns.match_module,
}


class StartupChecks:
    """Reads the models and the settings, and has the queue judge what they show."""

    def __init__(
        self, run: Callable[[], Run], inventory: Inventory, queue: FindingQueue, simulations: Simulations
    ) -> None:
        self._run, self._inventory, self._queue = run, inventory, queue
        self._buffer_errors: weakref.WeakKeyDictionary[nn.Module, Any] = weakref.WeakKeyDictionary()
        self._unmatched = {name: list(getattr(run().options, name)) for name in _MATCHERS}
        self._simulations = simulations
        self._has_unproven = False

    @property
    def awaits_gradients(self) -> bool:
        """Whether only a gradient can show that some parameter is trained."""
        return self._has_unproven or not self._inventory.optimizers

    def before_cast(self, model: nn.Module) -> None:
        with self._queue.protect(BufferCasts):
            errors = Tracer.current().run_hidden(untracked, rounding_errors, model)  # a comparison may be open
            self._buffer_errors.setdefault(unwrap(model), {}).update(errors)

    def check(self, models: list[Model]) -> None:
        run, queue = self._run(), self._queue
        self.check_device()
        queue.judge(Requests(run.requests))
        self.check_weights(models)
        for engine in dict.fromkeys(model.engine for model in models if model.engine):
            queue.judge(engine)
        with queue.protect(PatternUse):
            self._check_patterns(models)
        with queue.protect(BufferCasts):
            self._check_buffers()
        trained = [tensor for model in models for tensor in model.tensors if tensor.trained]
        # Under FSDP, only a step shows where accumulated gradients add up.
        batches = 1 if run.traits.fsdp_version else run.settings.accumulation
        queue.judge(GradientSum(batches, trained))
        if run.settings.world_size > 1 and run.engine is None and trained:
            queue.skip([GradientSum], "the model is in none of DDP, FSDP and DeepSpeed, so its reduce dtype is unknown")

    def check_weights(self, models: list[Model], *, needs_proof: bool = True) -> None:
        run, inventory, queue = self._run(), self._inventory, self._queue
        unproven = inventory.unproven() if needs_proof else set()
        self._has_unproven = bool(unproven)
        has_masters = run.engine is not None and run.engine.master == torch.float32
        trained = (live for live in inventory.tensors if live.fact.trained and live.fact.key not in unproven)
        narrow = [live for live in trained if is_16_bit(live.fact.dtype)]
        groups = groups_of(inventory.optimizers, [] if has_masters else narrow)
        compensated: set[Key] = set()
        with queue.protect(Model):
            compensated = untracked(self._simulations.compensated, [] if is_16_bit(run.weight_dtype) else groups)
        for model in models:
            queue.judge(model._replace(unproven=unproven, compensated=compensated))
        with queue.protect(ZeroGradientStep):
            for step in untracked(self._simulations.zero_gradient_steps, groups):
                queue.judge(step)

    def check_gradients(self) -> None:
        with self._queue.protect(Model):
            self._inventory.note_gradients()
            self.check_weights(self._inventory.models(settled=False))

    def check_unproven(self, *, run_died: bool) -> None:
        """The run is ending. If no gradient ever came, the weights' dtype may be why."""
        if self._has_unproven and not self._inventory.given_gradients:
            with self._queue.protect(Model):
                models = [model._replace(is_guess=not run_died) for model in self._inventory.models(settled=False)]
                self.check_weights(models, needs_proof=False)

    def check_device(self, *, is_last: bool = False) -> None:
        run, device = self._run(), self._run().settings.device
        with self._queue.protect(DeviceSupport):
            precision, support = support_in_effect(run)
            if run.fp8.awaits_ops and support.level != "unsupported" and not is_last:
                return  # the first pass shows whether fp8 runs, and on which kernels
            self._queue.judge(DeviceSupport(precision, support, supported_precisions(device)))
            if support.level == "unknown":
                self._queue.skip([DeviceSupport], support.reason)

    def conclude(self) -> None:
        """What had to wait for the end of the watched steps, or of a run without steps."""
        run = self._run()
        self._tell_unmatched()
        if run.fp8.awaits_ops:
            self.check_device(is_last=True)
        engines = {
            "fsdp_reduce_dtype": (run.traits.fsdp_version, "FSDP1 or FSDP2"),
            "fsdp_buffer_dtype": (run.traits.casts_buffers, "FSDP1"),
        }
        for option, (applies, needed) in engines.items():
            if getattr(run.options, option) and not applies:
                self._queue.skip([option], f"it has no effect, since the run does not use {needed}")

    def _check_buffers(self) -> None:
        for label, paths in self._inventory.paths.items():
            if errors := self._buffer_errors.pop(unwrap(paths[0].module), None):
                tensors = [item for item in self._inventory.tensors if item.fact.model == label]
                self._queue.judge(buffer_casts(errors, tensors, paths))

    def _check_patterns(self, models: list[Model]) -> None:
        tensors = [tensor for model in models for tensor in model.tensors]
        for option, patterns in self._unmatched.items():
            match, named = _MATCHERS[option], self._modules() if option == "fp32_modules" and patterns else tensors
            alone = {pattern: Patterns([pattern]) for pattern in patterns}
            patterns[:] = [p for p in patterns if not any(match(alone[p], t.names, t.classes) for t in named)]
        if all(model.settled for model in models):
            self._tell_unmatched()

    def _modules(self) -> list[Named]:
        paths = self._inventory.paths.items()
        return [Named(label, (place.prefix[:-1],), place.classes) for label, places in paths for place in places]

    def _tell_unmatched(self) -> None:
        for option in list(self._unmatched):
            self._queue.judge(PatternUse(option, tuple(map(describe, self._unmatched.pop(option)))))
