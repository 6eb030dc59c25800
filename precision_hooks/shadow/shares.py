"""A full comparison's figures on the model's output: its error, and each module's share of that."""

import math
from typing import Any

import torch
from torch import nn

from ..compat.dispatch import with_autograd
from ..facts import Key
from ..report.table import NATS
from ..trace.graph import walk
from ..trace.op import Op, Phase
from ..util.state import autocast_off_everywhere
from .engine import Shadow
from .errors import ErrorGraph
from .output import Distance, Outputs
from .tape import Tape


class Shares:
    def __init__(self, shadow: Shadow) -> None:
        self.by_module: dict[Key | None, float] | None = None
        self.tape, self.outputs = Tape(shadow.graph), Outputs(shadow.graph)
        self._shadow, self._distance = shadow, Distance()
        self._nodes: list[int] | None = None  # that made the outputs, once those are measured

    def before_write(self, op: Op) -> None:
        self.tape.before_write(op)

    def after_op(self, op: Op) -> None:
        if self._nodes is None and op.phase is Phase.FORWARD:
            self.outputs.after_op(op)
            if not self.outputs.is_full:
                self.tape.after_op(op)

    def add_output(self, module: nn.Module, result: Any, real: torch.Tensor) -> None:
        if self._nodes is None and not self.outputs.is_full and not real.is_complex():
            shadow = self._shadow.store.read(real)
            exact = real.detach().to(torch.promote_types(real.dtype, torch.float32)) if shadow is None else shadow
            kept = with_autograd(exact.detach().clone)  # it is written to later, outside any inference mode
            self.outputs.add(module, result, real, (len(self.tape), self.tape.save(real), kept))

    def measure(self, losses: list[int]) -> None:
        """Before the weights can change. With `losses`, only outputs that lead to them count."""
        if self._nodes is not None:
            return
        nodes, seeds = self._shadow.graph.nodes, []
        outputs = self.outputs.last_ones(set(walk(losses, lambda at: nodes[at].parents)) if losses else None)
        self._nodes = [output.node for output in outputs]
        with autocast_off_everywhere():
            for output in sorted(outputs, key=lambda output: output.node):
                place, saved, exact = output.values
                seeds.append((place, saved, self._distance.add(saved.restore(), exact, output.dim)))
            self.outputs.all.clear()
            if 0 < (squares := self._distance.squares) < math.inf and (parts := self.tape.shares(seeds)) is not None:
                self.by_module = {key: part / squares for key, part in parts.items()}
        self.tape.drop()

    def distance(self, graph: ErrorGraph) -> dict[str, Any]:
        """For the table. Nothing, if a shadow was lost on the way."""
        if not self._nodes or any(map(graph.gaps.is_lower_bound, self._nodes)):
            return {}
        distance, rows = self._distance, self._distance.weight
        figures = {"output_error": distance.error, "output_unit": distance.unit}
        if distance.unit == NATS and math.isfinite(distance.error):
            figures |= {"kl_divergence": distance.kl / rows, "top_picks_differ": distance.other_picks / rows}
            figures["worst_likely_token"] = distance.worst_likely
        return figures
