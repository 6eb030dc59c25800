"""Whether the loss is scaled, what its scaler does, and what is done to the gradients before it gets them."""

import math
from collections.abc import Sequence
from typing import Any

import torch

from ...compat.tensors import loss_scale, plain, saved_factors
from ...facts import Backward, BadGradients, GradientSum, LossScale, Origin, ScaledGradients
from ...trace.modules import users_line
from ...trace.op import Op
from ...util.readback import Readback
from ..samples import spread
from .base import Need, Probe, ProbeContext


class ClipProbe(Probe):
    """Outlasts the watched steps if it must, since a scaler's first steps overflow and show nothing."""

    facts = (ScaledGradients,)
    needs = (Need.SCALER, Need.BACKWARD)
    ops = frozenset({"mul", "_foreach_mul", "div", "_foreach_div", "clamp", "_foreach_clamp_min", "_foreach_clamp_max"})
    outlasts = True

    def __init__(self, context: ProbeContext) -> None:
        super().__init__(context)
        self._before: torch.Tensor | None = None
        self._line = ""
        self._readings: list[tuple[bool, Readback]] = []  # whether it is from after the scaler's division
        self._unscaled: tuple[torch.Tensor, torch.Tensor] | None = None
        self._conclusive = 0

    def gradients(self) -> None:
        if self.context.scaler is not None:
            self._before = self._largest_gradient()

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
        if self.done and self.context.scaler is not None and not self._conclusive:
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
        stepped = [p for o in self.context.inventory.optimizers for group in o.param_groups for p in group["params"]]
        found = [g for p in spread(stepped, 64) if (g := plain(p.grad)) is not None and g.is_floating_point()]
        ends = [end.float() for g in found if g.device == found[0].device for end in torch.aminmax(g)]
        return torch.stack(ends).abs().max() if ends else None


class ScaleProbe(Probe):
    facts = (LossScale,)
    needs = (Need.SCALER,)
    is_light = True

    def __init__(self, context: ProbeContext) -> None:
        super().__init__(context)
        self._peak = 0.0
        self._reading: Readback | None = None
        self._has_collapsed = False
        self._origin: Origin | None = None

    def fact(self, fact: object) -> None:
        """While a scale settles, gradients overflow anywhere. Only those after its collapse point to a fault."""
        if isinstance(fact, BadGradients) and self._has_collapsed:
            self._origin = fact.origin

    def unscale(self) -> None:
        self._reading = self._reading or (None if self._peak else Readback(loss_scale(self.context.scaler)))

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

    def backward(self, loss: torch.Tensor, batch: object) -> None:
        self._passes += 1
        self._scaled = self._scaled or self.context.scaler is not None or loss.numel() != 1 or _scaled_by_hand(loss)
        self._line = self._line or users_line()

    def step(self) -> None:
        self.done = self._passes > 0
        if self._passes:
            self.context.tell(Backward(self._scaled, self._line))
        if self._passes > self.context.run.settings.accumulation:  # the loop accumulates by itself
            self.context.tell(
                GradientSum(self._passes, [h.fact for h in self.context.inventory.tensors if h.fact.trained])
            )

    def verdict(self, blind_spots: Sequence[str]) -> None:
        self.step()


def _scaled_by_hand(loss: torch.Tensor) -> bool:
    node: Any = loss.grad_fn
    while node is not None and node.name().startswith(("DivBackward", "ToCopyBackward")):  # as for accumulation
        node = node.next_functions[0][0]
    if node is None or not node.name().startswith("MulBackward"):
        return False
    return any(torch.as_tensor(f).numel() == 1 and abs(float(f)) >= 64 for f in saved_factors(node))
