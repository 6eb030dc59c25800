"""A float32 part of a compiled graph, whose backward pass was compiled under the autocast around the graph."""

import functools
from collections.abc import Sequence
from typing import Any

import torch

from ...compat.dispatch import hidden_from_modes
from ...compat.graph import node_number, nodes
from ...compat.patching import Lifetime
from ...compat.tensors import plain
from ...facts import BackwardAutocast, Unchecked
from ...trace.graph import drawn_from
from ...trace.listeners import CompiledCall, Pass
from ...trace.op import Node, Op
from ...trace.op_table import Kind
from ...trace.replay_backward import Rerun
from ..finite import non_finite
from .base import Need, Probe, ProbeContext

_CHEAP = 1 << 22  # values in all of a graph's results: up to here, it runs again without any sign of damage


class BackwardAutocastProbe(Probe):
    """The proof is the graph run eagerly twice: with its backward pass outside autocast, and inside."""

    facts = (BackwardAutocast,)
    needs = (Need.OPS, Need.BACKWARD)

    def __init__(self, context: ProbeContext) -> None:
        super().__init__(context)
        self._pass: Pass | None = None
        self._islands: set[int] = set()  # float32 matmuls that need a gradient
        self._hooks = Lifetime()
        self._found: list[BackwardAutocast] = []

    def pass_started(self, current: Pass) -> None:
        self._pass, self._islands = current, set()

    def after_op(self, op: Op) -> None:
        is_wide = op.is_compiled and op.node and op.node.kind is Kind.MATMUL and op.node.dtype == torch.float32
        if is_wide and op.node and any(tensor.requires_grad for tensor in op.inputs):
            self._islands.add(op.node.index)

    def backward(self, loss: torch.Tensor, batch: object) -> None:
        if self._pass is None or not self._islands:
            return
        for node in list(nodes([loss])):
            call = self._pass.compiled.get(node_number(node))
            islands = [each for each in call.nodes if each.index in self._islands] if call else []
            if call and islands and call.backward.captured.backward_autocast and call.backward.is_one_node:
                is_enabled, dtype = call.backward.state.autocast.get(kind := loss.device.type, (False, loss.dtype))
                if is_enabled:
                    call.backward.hook(node, self._hooks, functools.partial(self._look, call, islands, kind, dtype))

    def pass_ended(self, results: Sequence[torch.Tensor]) -> None:
        self.close()
        while self._found:
            self.context.tell(self._found.pop())

    def close(self) -> None:
        self._hooks.close()
        self._pass = None

    def _look(
        self, call: CompiledCall, islands: list[Node], kind: str, dtype: torch.dtype, results: Any, given: Any
    ) -> None:
        def under_autocast(rerun: Rerun) -> dict[int, torch.Tensor]:
            with torch.autocast(kind, dtype, cache_enabled=False):
                return rerun.gradients()

        try:
            with hidden_from_modes():
                if non_finite(enumerate(given)):
                    return
                real = {at: dense for at, dense in enumerate(map(plain, results)) if dense is not None}
                overflowed = non_finite(real.items())
                has_zeros = dtype == torch.float16 and any(2 * g.count_nonzero() < g.numel() for g in real.values())
            if overflowed or has_zeros or sum(node.size for node in call.nodes) <= _CHEAP:
                exact, lowered = (call.backward.rerun(use) for use in (Rerun.gradients, under_autocast))
                with hidden_from_modes():
                    self._judge(real, exact, lowered, call, islands, dtype)
        except Exception as error:  # this is inside the user's backward pass
            self.context.tell(
                Unchecked(("backward-autocast",), f"a compiled graph could not be run again: {error}"[:200])
            )

    def _judge(
        self, real: Any, exact: Any, lowered: Any, call: CompiledCall, islands: list[Node], dtype: torch.dtype
    ) -> None:
        def distance(gradients: Any, at: int) -> float:
            return float(
                ((gradients[at] - exact[at]).float().norm() / exact[at].float().norm()).nan_to_num(torch.inf, torch.inf)
            )

        usable = [at for at in exact.keys() & real.keys() if exact[at].isfinite().all() and exact[at].any()]
        is_comparable = not drawn_from(call.nodes)
        errors = [
            min(distance(lowered, at), distance(real, at) if is_comparable or not real[at].isfinite().all() else 1)
            for at in usable
        ]
        if errors:
            self._found.append(BackwardAutocast([node.site for node in islands], dtype, max(errors)))
