"""Whether the loss is scaled, what its scaler does, and what is done to the gradients before it gets them."""

import math
from collections.abc import Sequence
from typing import Any

import torch

from ...compat.distributed import held_gradient_dtype
from ...compat.tensors import loss_scale, plain, saved_factors
from ...facts import Backward, BadGradients, GradientSum, LossScale, Origin, ScaledGradients
from ...trace.modules import users_line
from ...trace.op import Op
from ...util.readback import Readback
from ..model.inventory import parameters_of
from ..samples import spread
from .base import Monitor, Need, Probe, ProbeContext

_STUCK = 8  # skipped steps


class ClipProbe(Monitor):
    """Outlasts the watched steps if it must, since a scaler's first steps overflow and show nothing."""

    facts = (ScaledGradients,)
    needs = (Need.WATCH, Need.BACKWARD)
    ops = frozenset({"mul", "_foreach_mul", "div", "_foreach_div", "clamp", "_foreach_clamp_min", "_foreach_clamp_max"})
    works_without_checks = True

    def __init__(self, context: ProbeContext) -> None:
        super().__init__(context)
        self._before: torch.Tensor | None = None
        self._line = ""
        self._readings: list[tuple[bool, Readback]] = []  # whether it is from after the scaler's division
        self._unscaled: tuple[torch.Tensor, torch.Tensor] | None = None
        self._conclusive, self._saw_gradients = 0, False

    def gradients(self) -> None:
        if self.context.scaler is not None:
            self._before = self._largest_gradient()
            self._saw_gradients |= self._before is not None

    def after_op(self, op: Op) -> None:
        if self._before is not None and op.info.written:
            self._line = op.site.line

    def unscale(self) -> None:
        before, self._before = self._before, None
        if before is not None and (after := self._largest_gradient()) is not None:
            scale = loss_scale(self.context.scaler).to(after.device, copy=True)
            self._readings.append((False, Readback(scale, before, after)))
            self._unscaled = scale, after / scale

    def update(self, optimizer: Any) -> None:
        unscaled, self._unscaled = self._unscaled, None
        if unscaled is not None and (now := self._largest_gradient()) is not None:
            self._readings.append((True, Readback(*unscaled, now)))

    def tick(self) -> None:
        self._read(wait=False)
        self.done = self._conclusive >= 2 or self.context.scaler is None or self.context.steps >= 40
        if self.done and self._saw_gradients and not self._conclusive:  # none can be clipped where none are shown
            self.cannot("none of the first 40 steps had finite gradients")

    def step(self) -> None:
        self._read(wait=True)

    def check(self, final: bool) -> None:
        self._read(wait=True)

    def _read(self, *, wait: bool) -> None:
        while self._readings and (values := self._readings[0][1].get(wait=wait)) is not None:
            is_unscaled, _ = self._readings.pop(0)
            scale, before, after = values
            self._conclusive += not is_unscaled and before > 0 and 0 < after < math.inf
            self.context.tell(ScaledGradients(scale, before, after, self._line, is_unscaled))

    def _largest_gradient(self) -> torch.Tensor | None:
        stepped = [p for optimizer in self.context.inventory.optimizers for p in parameters_of(optimizer)]
        if self.context.run.traits.has_own_scaler:
            stepped = [live.tensor for live in self.context.inventory.parameters()]
        found = [g for p in spread(stepped, 64) if (g := plain(p.grad)) is not None and g.is_floating_point()]
        ends = [end.float() for g in found if g.device == found[0].device for end in torch.aminmax(g)]
        return torch.stack(ends).abs().max() if ends else None


class ScaleProbe(Monitor):
    facts = (LossScale,)

    def __init__(self, context: ProbeContext) -> None:
        super().__init__(context)
        self._peak = 0.0
        self._reading: Readback | None = None
        self._has_collapsed = False
        self._origin: Origin | None = None
        self._skipped_at: list[float] = []  # an engine's scale at each step that it has skipped in a row

    def fact(self, fact: object) -> None:
        """While a scale settles, gradients overflow anywhere. Only those after its collapse point to a fault."""
        if isinstance(fact, BadGradients) and self._has_collapsed:
            self._origin = fact.origin

    def unscale(self) -> None:
        self._reading = self._reading or (None if self._peak else Readback(loss_scale(self.context.scaler)))

    def engine_step(self, was_skipped: bool) -> None:
        """Its scale may be fixed, and never falls below a floor."""
        if was_skipped and self.context.scaler is not None:
            scales = self._skipped_at = [*self._skipped_at[-99:], self.context.scaler.get_scale()]
            if len(scales) >= _STUCK // 2 and (scales[-1] <= 1 or scales[-1] == scales[-_STUCK:][0]):
                self._has_collapsed, self.done = True, len(scales) >= _STUCK  # until then, its origin is sought
                self.context.tell(LossScale(scales[0], scales[-1], 0.5, self._origin, len(scales) * self.done))
        else:
            self._skipped_at = []

    def verdict(self, blind_spots: Sequence[str]) -> None:
        self.done = self.done or self.context.scaler is None

    def tick(self) -> None:
        if self.context.scaler is not None and self.context.steps % 4 == 0:
            self._read(wait=False)

    def check(self, final: bool) -> None:
        if self.context.scaler is not None:
            self._read(wait=True)
            self._read(wait=True)

    def _read(self, *, wait: bool) -> None:
        """Take the last reading if it has arrived, and ask for the next."""
        if self._reading is not None:
            if (scale := self._reading.get(wait=wait)) is None:
                return
            now = scale[0]
            self._peak = max(self._peak, now)
            if now < min(1, self._peak):
                self._has_collapsed = True
                self.context.tell(LossScale(self._peak, now, self.context.scaler.get_backoff_factor(), self._origin))
        self._reading = Readback(loss_scale(self.context.scaler))


class BackwardProbe(Probe):
    facts = (Backward, GradientSum)
    needs = (Need.BACKWARD,)

    def __init__(self, context: ProbeContext) -> None:
        super().__init__(context)
        self._passes = 0
        self._scaled = False
        self._line = ""
        self._held_in: torch.dtype | None = None

    def gradients(self) -> None:
        if self._passes == 1 and self.context.run.traits.fsdp_version:
            self._held_in = held_gradient_dtype(self.context.inventory.all_modules())

    def backward(self, loss: torch.Tensor, batch: object) -> None:
        self._passes += 1
        self._scaled = self._scaled or self.context.scaler is not None or loss.numel() != 1 or _scaled_by_hand(loss)
        self._line = self._line or users_line()

    def step(self) -> None:
        self.done = self._passes > 0
        if self._passes:
            self.context.tell(Backward(self._scaled, self._line))
        if self._passes > 1:
            trained = [live.fact for live in self.context.inventory.tensors if live.fact.trained]
            self.context.tell(GradientSum(self._passes, trained, self._held_in))

    def verdict(self, blind_spots: Sequence[str]) -> None:
        self.step()


def _scaled_by_hand(loss: torch.Tensor) -> bool:
    node: Any = loss.grad_fn
    while node is not None and node.name().startswith(("DivBackward", "ToCopyBackward")):  # as for accumulation
        node = node.next_functions[0][0]
    if node is None or not node.name().startswith("MulBackward"):
        return False
    return any(torch.as_tensor(f).numel() == 1 and abs(float(f)) >= 64 for f in saved_factors(node))
