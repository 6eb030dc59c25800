"""Weight decay that adds up to something, and that 16-bit weights never get."""

from dataclasses import dataclass
from typing import Any

import torch

from ...errors import CannotCheck
from ...facts import LARGE_SHARE, LostDecay
from ..model.inventory import rate_of
from ..optimizer.schedule import is_rate_on_host, next_sampled_step
from ..optimizer.simulator import Group, OptimizerSimulator, groups_of
from .base import Probe, ProbeContext
from .updates import narrow_weights

_NOTABLE = 0.005  # of the weights


@dataclass
class _Decay:
    """One group's rate times its weight decay: at the last reading, and summed over the steps up to it."""

    per_step: float
    step: int
    total: float = 0.0
    is_judged: bool = False


class WeightDecayProbe(Probe):
    """Probes run in the order of their files' names, so the share of lost updates is fresh at each check."""

    facts = (LostDecay,)
    is_light = True

    def __init__(self, context: ProbeContext) -> None:
        super().__init__(context)
        self._due = 1
        self._decays: dict[int, _Decay] = {}  # by the id of the group's first tensor, which outlasts a resume

    def tick(self) -> None:
        if self.context.steps >= self._due:
            self._read(may_wait=False)
            self._due = next_sampled_step(self.context.steps, self.context.run.options.check_every)

    def check(self, final: bool) -> None:
        self._read(may_wait=True)
        notable = {key for key, decay in self._decays.items() if decay.total >= _NOTABLE and not decay.is_judged}
        if not (notable and self.context.steps):
            return
        if (self.context.lost_share or 0) >= LARGE_SHARE:  # then the steps are the greater loss
            return
        narrow = [held for held in narrow_weights(self.context) if held.is_whole]
        lost: dict[str, list[tuple[Group, float]]] = {}
        for group in groups_of(self.context.inventory.optimizers, narrow):
            if (key := id(group.settings["params"][0])) in notable and self._loses_decay(group):
                lost.setdefault(type(group.optimizer).__name__, []).append((group, self._decays[key].total))
        for key in notable:
            self._decays[key].is_judged = True
        for optimizer, groups in lost.items():
            tensors = [held.fact for group, _ in groups for held in group.members]
            total = max(total for _, total in groups)
            self.context.tell(LostDecay(optimizer, self.context.steps, total, tensors))

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _read(self, *, may_wait: bool) -> None:
        steps = self.context.steps
        for optimizer in self.context.inventory.optimizers:
            for group in optimizer.param_groups:
                if _decay_of(group) and group["params"] and (may_wait or is_rate_on_host(group)):
                    now = rate_of(group) * _decay_of(group)
                    decay = self._decays.setdefault(id(group["params"][0]), _Decay(now, steps - 1))
                    decay.total += (steps - decay.step) * (decay.per_step + now) / 2
                    decay.per_step, decay.step = now, steps

    def _loses_decay(self, group: Group) -> bool:
        fact, tensor = max(group.members, key=lambda held: held.fact.size)
        simulator = OptimizerSimulator(group.optimizer, group.settings, tensor.device)
        decay = self._decays[id(group.settings["params"][0])]
        try:
            return self.context.simulations.loses_decay(simulator, tensor, fact.dtype, decay.total / self.context.steps)
        except CannotCheck as limit:
            self.cannot(str(limit))
            return False


def _decay_of(group: dict[str, Any]) -> float:
    return decay if isinstance(decay := group.get("weight_decay"), int | float) else 0.0
