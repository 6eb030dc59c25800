"""Inf and NaN at any step. A step leaves flags for its loss and gradients; the rest is worked out if one trips."""

from collections import deque
from typing import Any

import torch

from ...compat.capture import in_cuda_graph
from ...compat.frames import compiled_calls
from ...compat.tensors import plain, storage_id, without_function_modes
from ...facts import NonFinite
from ...trace.sites import here
from ...trace.tracer import Op
from ..batches import named_tensors
from ..finite import Flag, bad_buffers, bad_weights, find_damage, spoiled
from ..model.inventory import parameters_of
from ..origins import BackwardTrace, ForwardTrace, Origin
from .base import Need, Probe, ProbeContext

_STEPS_TO_RECUR = 4
_MOST_REOPENINGS = 5
_OPS_PER_STEP = 16_384


class _WholeStep:
    """Traces every op up to the backward pass, also under `no_grad` and in modules that are not guarded."""

    def __init__(self, context: ProbeContext, trace: ForwardTrace) -> None:
        self.error: Exception | None = None
        self._trace, self._modules = trace, context.inventory.modules

    def before_op(self, op: Op) -> None:
        pass

    def after_op(self, op: Op) -> None:
        if self.error is None and len(self._trace) < _OPS_PER_STEP and not in_cuda_graph() and not compiled_calls():
            try:
                with without_function_modes():
                    self._trace.add(op, here(self._modules))
            except Exception as error:
                self.error = error


class NonFiniteProbe(Probe):
    facts = (NonFinite,)
    needs = (Need.BACKWARD,)
    is_light = True

    def __init__(self, context: ProbeContext) -> None:
        super().__init__(context)
        self._flags: deque[tuple[int, str, Flag]] = deque()  # step, and "loss" or "gradients"
        self._watched: dict[int, bool] | None = (
            {} if context.run.options.watch_steps else None
        )  # whether each loss was finite
        self._meant = {fact.key for fact in bad_buffers(context.inventory)}
        self._forward = ForwardTrace()
        self._backward: BackwardTrace | None = None
        self._whole_step: _WholeStep | None = None
        self._case: NonFinite | None = None  # what is being worked out
        self._told: set[str] = set()
        self._steps_left = self._reopenings = self._updated = 0

    def op(self, op: Op) -> None:
        if self._whole_step is None and self.context.may_compute():
            self._forward.add(op, self.context.site())

    def backward(self, loss: torch.Tensor) -> None:
        context, is_traced = self.context, self._watched is not None or self._whole_step is not None
        if (value := plain(loss)) is not None and value.numel() == 1 and context.may_compute():
            self._flags.append((context.step, "loss", flag := Flag([self._unscaled(loss, value)])))
            self._read(wait=is_traced)
            if is_traced and not flag.get(wait=True):
                buffers = {storage_id(t) for fact, t in context.inventory.held if fact.is_buffer and plain(t) is t}
                self._found(self._forward.origin_of(value, buffers), "forward")
        if is_traced:
            if (not context.steps or self._steps_left) and not context.compiled and loss.grad_fn is not None:
                self._backward = BackwardTrace(loss, self._forward.by_node)
            self._stop_tracing()

    def gradients(self) -> None:
        if self._backward is not None:
            origin, self._backward = self._backward.origin(), None
            self.context.bad_gradients_from = origin and (origin.op, origin.site)
        self._read(wait=False)

    def unscale(self) -> None:
        """While a scale settles, gradients overflow in sound runs too. They count only if activations went bad."""
        if self._watched is not None and self._case and self._case.in_activations:
            gradients = ((None, held.tensor.grad) for held in self.context.inventory.parameters())
            self._case = self._case._replace(in_gradients=self._case.in_gradients or bool(spoiled(gradients)))

    def update(self, optimizer: Any) -> None:
        if self.context.scaler is None:  # one would skip the step
            self._flags.append((self.context.step, "gradients", Flag.of(p.grad for p in parameters_of(optimizer))))
        self._read(wait=self._watched is not None)
        self._updated = self.context.step

    def tick(self) -> None:
        context = self.context
        self._read(wait=False)
        if self._steps_left:
            self._steps_left -= 1
        elif context.scale_has_collapsed and not self._reopenings:
            self._reopen()
        if self._case and self._watched is None and (self._case.op or not self._steps_left or self._is_ruined()):
            self._tell()
        context.is_reopened = self._steps_left > 0
        if len(self._forward) or self._whole_step:
            self._stop_tracing()

    def batch(self) -> None:
        if self._steps_left and self.context.tracer and not self.context.compiled:
            self._stop_tracing()
            self._whole_step = _WholeStep(self.context, self._forward)
            self.context.tracer.show(self._whole_step, True)
            self.context.tracer.settle()

    def verdict(self) -> None:
        if self._watched is not None:
            if self._case:
                self._case = self._case._replace(watched=tuple(self._watched.values()))
                self._tell()
            elif self.context.steps and not self._watched:
                self.cannot("no backward pass from a loss was seen in the watched steps, so only gradients are checked")
        self._watched = None

    def check(self, final: bool) -> None:
        self._read(wait=True)
        if not self._case and self.context.steps and any(find_damage(self.context.inventory, self._meant)):
            self._case = NonFinite(self.context.step - 1, "state")
        if self._case and (final or not self._steps_left):
            self._tell()

    def interrupted(self) -> None:
        self._read(wait=False)  # the device may be stuck in a collective
        if self._case:
            self._tell()

    def close(self) -> None:
        self._stop_tracing()

    def _unscaled(self, loss: torch.Tensor, value: torch.Tensor) -> torch.Tensor:
        """A float16 loss that is scaled by hand overflows while its scale settles. Only NaN counts there."""
        is_product = loss.dtype == torch.float16 and loss.grad_fn is not None and "Mul" in loss.grad_fn.name()
        return value.clamp(-1, 1) if is_product and self.context.scaler is None else value

    def _read(self, *, wait: bool) -> None:
        while self._flags and (is_finite := self._flags[0][2].get(wait=wait)) is not None:
            step, what, _ = self._flags.popleft()
            if what == "loss" and self._watched is not None:
                self._watched[step] = self._watched.get(step, True) and is_finite
            if not is_finite:
                self._trip(step, what)

    def _trip(self, step: int, what: str) -> None:
        if self._case is None and (what == "gradients" or self._reopenings < _MOST_REOPENINGS):
            self._case = NonFinite(step, "backward" if what == "gradients" else self._what_went_first(step))
            if found := what == "gradients" and self.context.bad_gradients_from:
                self._found(Origin(*found), "backward")
            self._reopen()
        if self._case and what == "gradients":
            self._case = self._case._replace(in_gradients=True)

    def _what_went_first(self, step: int) -> Any:
        """Of a bad loss. On a GPU the flag may arrive only after the update, which has then wiped the traces."""
        context, has_updated = self.context, self._updated >= step
        if bad_weights(context.inventory):
            return "loss" if has_updated else "update" if context.steps else "weights"
        if step != context.step or context.batch is None:
            return "batch or forward"
        if spoiled(named_tensors(context.batch), masks_pass=True):
            return "batch"
        return "forward" if context.run.settings.accumulation == 1 else "batch or forward"

    def _found(self, origin: Origin | None, stage: str) -> None:
        """Once the weights are ruined, every op that reads them would take the blame."""
        case = self._case
        if case is None or case.op or origin is None:
            return
        if case.step != self.context.step and origin.site.module and self._is_ruined():
            return
        if origin.op:
            first = stage if case.first in ("batch or forward", "unwatched", "loss") else case.first
            self._case = case._replace(first=first, op=origin.op, site=origin.site, in_activations=origin.size > 1)
        elif case.first in ("batch or forward", "unwatched", "batch"):
            first = "batch" if self._whole_step or case.first == "batch" else "unwatched"
            self._case = case._replace(first=first, site=origin.site, in_activations=True)

    def _is_ruined(self) -> bool:
        return bool(bad_weights(self.context.inventory))

    def _reopen(self) -> None:
        if self._reopenings < _MOST_REOPENINGS and "op" not in self._told:
            self._steps_left = _STEPS_TO_RECUR + 1
        self._reopenings += 1

    def _stop_tracing(self) -> None:
        whole_step, self._whole_step, self._forward = self._whole_step, None, ForwardTrace()
        if whole_step and self.context.tracer:
            self.context.tracer.show(whole_step, False)
            self.context.tracer.settle()
            if whole_step.error:
                raise whole_step.error

    def _tell(self) -> None:
        """A later case is told only for what it adds: the op, or another kind of damage."""
        assert self._case is not None
        damage = find_damage(self.context.inventory, self._meant)
        case, self._case, self._steps_left = self._case._replace(**damage._asdict()), None, 0
        known = {"step", *(name for name in ("op", *damage._fields) if getattr(case, name))}
        if known - self._told:
            self.context.tell(case)
        self.context.non_finite = case
        self._told |= known
        self.done = bool(damage.weights)
