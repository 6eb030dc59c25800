"""Weight decay that adds up to something, and that 16-bit weights never get."""

from collections.abc import Iterator
from dataclasses import dataclass, field

from ...errors import CannotCheck
from ...facts import LostDecay, TensorInfo
from ..model.tensors import LiveTensor
from .schedule import Judge, ParamGroup

_NOTABLE = 0.005  # of the weights


@dataclass
class DecayTally(Judge):
    _judged: set[ParamGroup] = field(default_factory=set)

    def judge(self, narrow: list[LiveTensor], steps: int) -> Iterator[LostDecay]:
        by_id = {id(live.tensor): live for live in narrow}
        lost: dict[str, list[tuple[float, TensorInfo]]] = {}
        for group in [g for g in self.groups.all.values() if g.decay >= _NOTABLE and g not in self._judged]:
            self._judged.add(group)
            if members := [by_id[id(p)] for p in group.settings["params"] if id(p) in by_id]:
                fact, tensor = max(members, key=lambda live: live.fact.size)
                try:
                    if self.simulations.loses_decay(group.simulator, tensor, fact.dtype, group.decay / steps):
                        lost.setdefault(group.simulator.name, []).extend((group.decay, live.fact) for live in members)
                except CannotCheck as limit:
                    self.cannot(str(limit))
        for optimizer, tensors in lost.items():
            yield LostDecay(optimizer, steps, max(total for total, _ in tensors), [fact for _, fact in tensors])
