"""Hooks on autograd's graph, for one backward pass that is shadowed."""

import functools
import re
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import torch

from ..compat.dispatch import dispatch_modes
from ..compat.graph import node_number, nodes_to_hook
from ..compat.patching import Lifetime
from ..compat.tensors import plain, untracked
from ..trace.graph import drawn_from
from ..trace.listeners import CompiledCall, Pass
from ..trace.modules import NOWHERE
from ..trace.op import Phase
from ..trace.replay_backward import Rerun
from ..trace.tracer import Tracer

# Under any dispatch mode the first ones take another formula, which gives other bits. Compiled code reuses its buffers
# unseen, and a shadow that was made inside it could lie in a CUDA graph's pool.
_RUN_UNSEEN = re.compile(r"(Prod|Cumprod|Linalg(?!VectorNorm|Cross)\w+|CompiledFunction)Backward")
_OnGradient = Callable[[torch.Tensor, torch.Tensor], None]  # it gets the parameter, and its gradient


def hook_graph(outputs: Any, current: Pass, on_gradient: _OnGradient | None, during: Lifetime) -> None:
    """A parameter's gradient is shown as it arrives: before it is added to an earlier one, or averaged across ranks."""

    def arrives(parameter: torch.Tensor, gradients: Any) -> None:
        if on_gradient and gradients[0] is not None:
            on_gradient(parameter, gradients[0])

    for node in nodes_to_hook(outputs):
        if isinstance(getattr(node, "variable", None), torch.nn.Parameter):
            during.on_close(node.register_prehook(functools.partial(arrives, node.variable)).remove)
        elif _RUN_UNSEEN.match(node.name()):
            _hide(node, current, during)


def _hide(node: Any, current: Pass, during: Lifetime) -> None:
    hiding, name, number = Lifetime(), node.name(), node_number(node)
    forward, compiled = current.graph.by_autograd_node.get(number), current.compiled.get(number)
    tracers: list[Tracer] = []

    def begin(gradients: Any) -> None:
        tracers[:] = [mode for mode in dispatch_modes() if isinstance(mode, Tracer)]
        for tracer in tracers:
            tracer.override(hiding, hidden=True)

    def end(results: Any, given: Any) -> None:
        with hiding:
            current.graph.add_unseen(name, forward.site if forward else NOWHERE, Phase.BACKWARD, given, results)
        if compiled and tracers and compiled.backward.is_one_node and _draws_the_same(compiled):
            with suppress(Exception):  # the gradients then stay without a shadow, which is told
                _shadow_compiled(compiled, tracers[0], results)

    during.on_close(node.register_prehook(begin).remove)
    if compiled:
        compiled.backward.hook(node, during, end)
    else:
        during.on_close(node.register_hook(end).remove)


def _draws_the_same(call: CompiledCall) -> bool:
    return not drawn_from(call.nodes) or any(node.replay and node.replay.is_exact for node in call.nodes)


def _shadow_compiled(call: CompiledCall, tracer: Tracer, results: Any) -> None:
    """The real gradients get the shadows of an eager run's."""
    for place, replayed in call.backward.rerun(Rerun.gradients, keep=tracer).items():
        if plain(results[place]) is not None:
            for session in tracer.sessions:
                tracer.run_hidden(untracked, session.link, replayed, plain(results[place]))
