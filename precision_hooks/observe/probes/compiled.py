"""A float32 part of a compiled graph, whose backward pass was compiled under the autocast around the graph."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import torch

from ...compat.dispatch import hidden_from_modes
from ...compat.graph import node_number, nodes_to_hook
from ...compat.patching import Lifetime
from ...compat.tensors import plain
from ...errors import CannotCheck
from ...facts import BackwardAutocast
from ...trace.graph import drawn_from
from ...trace.listeners import CompiledCall, Pass
from ...trace.op import Node, Op
from ...trace.op_table import Kind
from ...trace.replay_backward import Rerun
from ..finite import non_finite
from .base import EngineLimit, Need, Probe, ProbeContext

_Gradients = dict[int, torch.Tensor]
_CHEAP = 1 << 22  # values in all of a graph's results: up to here, it runs again without any sign of damage
# A gradient far below the graph's typical one is what is left of terms that cancel, as for a key's bias. Its error is
# held against this share of the typical size, since the ordinary rounding of those terms exceeds the gradient itself.
_SMALLEST_YARDSTICK = 0.25
_ZERO_IN_TRUTH = 1e-5  # of the typical size: float32's own rounding of terms that cancel stays below this
_SPLIT = "DDP splits a large compiled graph, and the backward pass of its pieces is not run again"


class BackwardAutocastProbe(Probe):
    """Finds float32 matmuls whose compiled backward pass runs in 16 bits, and is harmed by that.

    The proof is the graph run eagerly twice: with its backward pass outside autocast, and inside.
    """

    facts = (BackwardAutocast,)
    needs = (Need.OPS, Need.BACKWARD)
    gap = EngineLimit(lambda traits: traits.splits_compiled_graphs, _SPLIT)

    def __init__(self, context: ProbeContext) -> None:
        super().__init__(context)
        self._pass: Pass | None = None
        self._islands: set[int] = set()  # float32 matmuls that need a gradient
        self._hooks = Lifetime()
        self._found: list[BackwardAutocast] = []

    def pass_started(self, current: Pass) -> None:
        self._pass, self._islands = current, set()

    def after_op(self, op: Op) -> None:
        node = op.node
        if not op.is_compiled or node is None or node.kind is not Kind.MATMUL:
            return
        if node.dtype == torch.float32 and any(tensor.requires_grad for tensor in op.inputs):
            self._islands.add(node.index)

    def backward(self, loss: torch.Tensor, batch: object) -> None:
        kind, suspects = loss.device.type, {}
        for number, call in self._pass.compiled.items() if self._pass else ():
            is_enabled, _ = call.backward.state.autocast.get(kind, (False, None))
            if is_enabled and call.backward.captured.backend.backward_autocast and self._islands_of(call):
                suspects[number] = call
        if not suspects:
            return
        try:
            for node in nodes_to_hook([loss]):
                if node_number(node) in suspects:
                    self._hook(node, suspects[node_number(node)], kind)
        except CannotCheck as limit:
            self.cannot(str(limit))

    def pass_ended(self, results: Sequence[torch.Tensor]) -> None:
        self.close()
        while self._found:
            self.context.tell(self._found.pop())

    def close(self) -> None:
        self._hooks.close()
        self._pass = None

    def _islands_of(self, call: CompiledCall) -> list[Node]:
        return [node for node in call.nodes if node.index in self._islands]

    def _hook(self, node: Any, call: CompiledCall, kind: str) -> None:
        if not call.backward.is_one_node:
            self.cannot(_SPLIT)
        elif call.backward.captured.aten_forward:
            self.cannot("a compiled graph that calls Python cannot be run again outside autocast")
        else:
            call.backward.hook(node, self._hooks, functools.partial(self._look, call, kind))

    def _look(self, call: CompiledCall, kind: str, results: Any, given: Any) -> None:
        def under_autocast(rerun: Rerun) -> _Gradients:
            with torch.autocast(kind, dtype, cache_enabled=False):
                return rerun.gradients()

        _, dtype = call.backward.state.autocast[kind]
        try:
            with hidden_from_modes():
                if non_finite(enumerate(given)):
                    return
                real = {at: dense for at, dense in enumerate(map(plain, results)) if dense is not None}
                looks_harmed = non_finite(real.items()) or (dtype == torch.float16 and _is_mostly_zero(real))
            if looks_harmed or sum(node.size for node in call.nodes) <= _CHEAP:
                exact, lowered = call.backward.rerun(Rerun.gradients), call.backward.rerun(under_autocast)
                with hidden_from_modes():
                    self._judge(real, exact, lowered, call, dtype)
        except Exception as error:  # this is inside the user's backward pass
            self.cannot(f"a compiled graph could not be run again: {error}"[:200])

    def _judge(
        self, real: _Gradients, exact: _Gradients, lowered: _Gradients, call: CompiledCall, dtype: torch.dtype
    ) -> None:
        """Both the real gradient and the one from under autocast must be off. Other draws make the real one differ."""
        usable = {at: exact[at] for at in exact.keys() & real.keys() if exact[at].isfinite().all() and exact[at].any()}
        if not usable:
            return
        count = sum(gradient.numel() for gradient in usable.values())
        typical = math.hypot(*map(_norm, usable.values())) / math.sqrt(count)
        is_comparable, errors = not drawn_from(call.nodes), []
        for at, truth in usable.items():
            knows_real = is_comparable or not real[at].isfinite().all()
            real_error = _error(real[at], truth, typical, dtype) if knows_real else 1
            errors.append(min(_error(lowered[at], truth, typical, dtype), real_error))
        self._found.append(BackwardAutocast([node.site for node in self._islands_of(call)], dtype, max(errors)))


def _error(gradient: torch.Tensor, truth: torch.Tensor, typical: float, dtype: torch.dtype) -> float:
    """Relative. `typical` is the root mean square of all the graph's gradients."""
    gap, size, usual_size = _norm(gradient - truth), _norm(truth), typical * math.sqrt(truth.numel())
    if not math.isfinite(gap):
        return math.inf
    error = gap / max(size, _SMALLEST_YARDSTICK * usual_size)
    if dtype == torch.float16 and size > _ZERO_IN_TRUTH * usual_size:  # a small one is harmed if it underflows
        error = max(error, _norm(truth * (gradient == 0)) / size)
    return error


def _norm(tensor: torch.Tensor) -> float:
    """Scaled first, so that the squares of tiny gradients do not underflow."""
    largest = float(tensor.abs().max())
    return largest * float((tensor.float() / largest).norm()) if 0 < largest < math.inf else largest


def _is_mostly_zero(gradients: _Gradients) -> bool:
    return any(2 * gradient.count_nonzero() < gradient.numel() for gradient in gradients.values())
