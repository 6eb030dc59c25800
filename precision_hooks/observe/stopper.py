"""`stop_on_non_finite`, which waits for the device at each step, so that no bad gradient reaches the weights."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.distributed as dist

from ..compat.capture import in_cuda_graph
from ..compat.events import STEPS
from ..compat.patching import Lifetime
from ..compat.tensors import untracked
from ..facts import Halt, Unchecked
from ..util.readback import Readback
from .finite import all_finite, gradients_of, maximum_flag, non_finite, norm_flag
from .model.inventory import parameters_of
from .probes.base import Need, ProbeContext, unmet_needs

_OPTION = ("stop_on_non_finite",)


class Stopper:
    """Votes before each update. Unlike a probe it is never dropped, since no rank may skip the all-reduce."""

    def __init__(self, context: ProbeContext, halt: Callable[[Halt], None]) -> None:
        self._step = 0  # of the latest update
        self._context, self._halt = context, halt
        self._updated = Readback()  # whether the weights were finite after the last update

    @property
    def obstacle(self) -> str | None:
        """Why this run cannot be stopped in time, if it cannot."""
        run = self._context.run
        if run.settings.world_size > 1 and run.engine is None:
            return "the model is in neither DDP nor FSDP, so the ranks might not stop together"
        return unmet_needs(run).get(Need.VALUES) or unmet_needs(run).get(Need.GRADIENTS)

    def start(self, lifetime: Lifetime) -> None:
        if self.obstacle:
            self._context.tell(Unchecked(_OPTION, self.obstacle))
        else:
            lifetime.listen(STEPS, self)

    def end_watch(self) -> None:
        if self in STEPS.listeners and self._context.steps and not (self._step or self._context.scaler):
            self._context.tell(Unchecked(_OPTION, "no update was seen, as happens where the optimizer is compiled"))

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def before_update(self, optimizer: Any) -> None:
        if self._counts(optimizer):
            last_step, self._step = self._step, self._context.step
            has_bad_weights, has_bad_gradients = untracked(self._vote, optimizer)
            if has_bad_weights or has_bad_gradients:
                self._stop(Halt(last_step, "update") if has_bad_weights else Halt(self._step, "gradients"))

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def after_update(self, optimizer: Any) -> None:
        """The answer is read at the next update, unless it is there already and no other rank could differ."""
        if not self._counts(optimizer):
            return
        run, self._updated = self._context.run, Readback()
        with self._contained():
            self._updated = untracked(maximum_flag, (p for p in parameters_of(optimizer) if p.grad is not None))
        is_alike = run.settings.world_size == 1 or (run.settings.device.type == "cpu" and not run.is_sharded)
        if is_alike and all_finite(self._updated, wait=False) is False:
            self._stop(Halt(self._step, "update"))

    def _vote(self, optimizer: Any) -> list[bool]:
        context = self._context
        gradients = [] if context.scaler else gradients_of(optimizer)
        is_bad = [False, False]
        with self._contained():
            is_bad[0] = not all_finite(self._updated, wait=True)
            if not all_finite(norm_flag(gradients), wait=True):
                is_bad[1] = bool(non_finite(enumerate(gradients)))  # huge values overflow a norm too
        if not context.run.is_sharded:
            return is_bad
        votes = torch.tensor(is_bad, dtype=torch.int32, device=str(context.run.settings.device))
        dist.all_reduce(votes)
        return list(map(bool, votes.tolist()))

    @contextmanager
    def _contained(self) -> Iterator[None]:
        """A check of ours that fails stops nothing, and this rank still votes."""
        try:
            yield
        except Exception as error:
            self._context.tell(Unchecked(_OPTION, f"the check of a step failed with {type(error).__name__}"))

    def _counts(self, optimizer: Any) -> bool:
        return not in_cuda_graph() and self._context.ownership.owns_optimizer(optimizer)

    def _stop(self, halt: Halt) -> None:
        is_update, parameters = halt.cause == "update", self._context.inventory.parameters()
        suspects = ((fact, tensor if is_update else tensor.grad) for fact, tensor in parameters if fact.trained)
        self._halt(halt._replace(tensors=untracked(lambda: non_finite(suspects, masks_pass=is_update))))
