"""How many backward passes a step has, and whether their loss is scaled."""

from collections.abc import Sequence
from typing import Any

import torch

from ...compat.tensors import saved_factors
from ...facts import Backward, GradientSum
from ...trace.modules import users_line
from .base import Need, Probe, ProbeContext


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
