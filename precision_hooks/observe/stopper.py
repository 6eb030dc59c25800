"""`stop_on_non_finite`: it waits for the device once a step, so that no bad gradient reaches the weights."""

from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist

from ..compat.capture import in_cuda_graph
from ..compat.events import STEPS
from ..compat.tensors import untracked
from ..facts import Halt, Unchecked
from .finite import Flag, spoiled
from .model.inventory import parameters_of
from .probe_set import unmet_needs
from .probes.base import Need, ProbeContext

_OPTION = ("stop_on_non_finite",)


class Stopper:
    """It is no probe, since a probe that fails is dropped, and one rank must never skip the all-reduce."""

    def __init__(self, context: ProbeContext, halt: Callable[[Halt], None]) -> None:
        self._step = 0  # of the latest update
        self._context, self._halt = context, halt
        self._updated = Flag([])  # whether the weights were finite after the last update

    @property
    def obstacle(self) -> str | None:
        """Why this run cannot be stopped in time, if it cannot."""
        run = self._context.run
        if run.settings.world_size > 1 and run.engine is None:
            return "the model is in neither DDP nor FSDP, so the ranks might not stop together"
        return unmet_needs(run).get(Need.VALUES) or unmet_needs(run).get(Need.GRADIENTS)

    def start(self) -> None:
        if self.obstacle:
            self._context.tell(Unchecked(_OPTION, self.obstacle))
        else:
            STEPS.add(self)

    def stop(self) -> None:
        STEPS.remove(self)

    def end_watch(self) -> None:
        if self in STEPS.listeners and self._context.steps and not (self._step or self._context.scaler):
            self._context.tell(Unchecked(_OPTION, "no update was seen, as happens where the optimizer is compiled"))

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def before_update(self, optimizer: Any) -> None:
        if not self._counts(optimizer):
            return
        context, last_step, self._step = self._context, self._step, self._context.step
        with untracked():
            gradients = [] if context.scaler else [p.grad for p in parameters_of(optimizer)]
            is_bad = [not flag.get(wait=True) for flag in (self._updated, Flag.of(gradients))]
            is_bad[1] = is_bad[1] and bool(spoiled(enumerate(gradients)))  # huge values overflow a norm too
            if context.run.is_sharded:
                votes = torch.tensor(is_bad, dtype=torch.int32, device=str(context.run.settings.device))
                dist.all_reduce(votes)
                is_bad = votes.tolist()
        if is_bad[0]:
            self._stop(Halt(last_step, "update"))
        elif is_bad[1]:
            self._stop(Halt(context.step, "gradients"))

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def after_update(self, optimizer: Any) -> None:
        """The answer is read at the next update, unless it is there already and no other rank could differ."""
        if not self._counts(optimizer):
            return
        run = self._context.run
        with untracked():
            self._updated = Flag.largest_of(parameters_of(optimizer))
        is_alike = run.settings.world_size == 1 or (run.settings.device.type == "cpu" and not run.is_sharded)
        if is_alike and self._updated.get(wait=False) is False:
            self._stop(Halt(self._step, "update"))

    def _counts(self, optimizer: Any) -> bool:
        return not in_cuda_graph() and self._context.ownership.owns_optimizer(optimizer)

    def _stop(self, halt: Halt) -> None:
        inventory = self._context.inventory
        with untracked():
            held = ((f, t if halt.cause == "update" else t.grad) for f, t in inventory.parameters() if f.trained)
            tensors = spoiled(held, masks_pass=halt.cause == "update")
        self._halt(halt._replace(tensors=tensors))
