"""Ops inside compiled code. In a traced pass, a copy of each graph runs eagerly just before the real one."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import fx, nn

from ..compat.calls import SUITS_COMPILE
from ..compat.capture import in_cuda_graph, is_capturing
from ..compat.compiler import CapturedGraph, flex_attention_in_pieces, module_calls, on_compile
from ..compat.dispatch import suspend_modes
from ..compat.distributed import once_arrived
from ..compat.patching import Lifetime, Shared
from ..compat.tensors import last_block, local, plain
from ..errors import CannotCheck
from ..util.memory import is_out_of_memory
from ..util.state import RunState
from .fence import Fence
from .interpreter import GraphRun
from .op import flat, tensors_in
from .op_table import FLEX
from .replay_backward import CompiledBackward
from .tracer import Tracer

_SMALL = 1 << 16  # values: a buffer that batch norm may write to without saying so
_MOST_COPIED = 64 << 20  # bytes of the inputs that a graph writes to
_SAMPLE = 1 << 15  # values of each output that are held against the real one, unless the comparison is full
_EARLIER = (
    "compiled code that first ran before the guard existed cannot be seen: make the guard earlier, "
    "or call torch.compiler.reset() just after making it"
)


def wrap_graph(captured: CapturedGraph | None, compiled: Callable[..., Any]) -> Callable[..., Any]:
    def call(*args: Any) -> Any:
        tracer = Tracer.on_stack()
        if tracer is None or is_capturing():
            return compiled(*args)
        return _GraphCall(tracer, captured, args).run(compiled)

    return call


class _GraphCall:
    def __init__(self, tracer: Tracer, captured: CapturedGraph | None, args: Sequence[Any]) -> None:
        self._tracer, self._captured, self._args = tracer, captured, args
        self._sessions = [session for session in tracer.sessions if session.wants_replay and not in_cuda_graph()]
        self._is_full = any(session.follows_backward for session in self._sessions)

    def run(self, compiled: Callable[..., Any]) -> Any:
        captured, args, sessions = self._captured, self._args, self._sessions
        if captured is not None and captured.is_eager and sessions:  # the real ops are there to be seen
            return self._interpret(GraphRun(captured, is_real=True), args)
        replayed, backward, limit = None, None, _EARLIER * (captured is None)
        with Lifetime() as during:
            for session in sessions:
                session.graph_begins(during, is_exact=captured is not None and not captured.may_fuse)
            if (
                captured is not None
                and any(session.is_forward for session in sessions)
                and not self._is_update(captured)
            ):
                try:
                    replayed, backward = self._replay(captured)
                except Exception as error:
                    limit = _describe(error)
            result = self._tracer.run_hidden(compiled, *args)
            try:
                outputs = [each for each in flat(result) if torch.is_tensor(each)] if replayed is None else flat(result)
                for session in sessions:
                    session.graph_ended(args, outputs, replayed, limit)
                for number in self._tracer.run_hidden(backward.attach, outputs) if backward else ():
                    for session in sessions:
                        session.note_compiled_backward(number, backward)
            except Exception as error:
                for session in sessions:
                    session.note_blind_spot(_describe(error))
        return result

    def _is_update(self, captured: CapturedGraph) -> bool:
        """An optimizer's step, or a moving average's, is no part of a pass."""
        writes_weights = any(isinstance(self._args[at], nn.Parameter) for at in captured.written)
        return (writes_weights and not torch.is_grad_enabled()) or not captured.graph.output_node().all_input_nodes

    def _replay(self, captured: CapturedGraph) -> tuple[list[Any], CompiledBackward | None]:
        tensors = tensors_in(self._args)
        if sum(local(self._args[at]).nbytes for at in captured.written) > _MOST_COPIED:
            raise CannotCheck("the start, since it writes to inputs that are too large to copy")
        with Lifetime() as during:
            suspend_modes(during, keep=self._tracer)
            state = self._tracer.run_hidden(RunState.now, [tensor.device for tensor in tensors])
            during.on_close(self._tracer.run_hidden, state.restore)
            torch.set_autocast_cache_enabled(False)
            torch.autocast_increment_nesting()  # so that no block in the graph empties the real run's cache
            during.enter_context(torch.autograd.graph.saved_tensors_hooks(lambda tensor: None, lambda nothing: nothing))
            during.on_close(setattr, self._tracer, "fence", None)
            self._tracer.fence, run = Fence(), GraphRun(captured)
            inputs = [self._stand_in(value, at in captured.written) for at, value in enumerate(self._args)]
            run.flex = functools.partial(self._tracer.run_as_op, FLEX, _flex_attention)
            outputs = [self._sample(output) for output in flat(self._interpret(run, inputs))]
        if not (state.grad_mode and any(tensor.requires_grad for tensor in tensors)):
            return outputs, None
        return outputs, self._tracer.run_hidden(CompiledBackward, run, captured, self._args, state, self._is_full)

    def _interpret(self, run: GraphRun, inputs: Sequence[Any]) -> Any:
        with Lifetime() as during:
            during.on_close(run.let_go)
            run.on_node = self._note_module_outputs if self._is_full else None
            return run.run(*inputs)

    def _stand_in(self, value: Any, is_written: bool) -> Any:
        """The same values, with no gradient that leads back to the real run, and copied if they may be written to."""
        if not isinstance(value, torch.Tensor):
            return value
        is_parameter, alias = isinstance(value, nn.Parameter), value.detach()
        if is_written or (not (is_parameter or value.requires_grad) and value.dim() == 1 and value.numel() <= _SMALL):
            return alias.requires_grad_(value.requires_grad).clone()
        return nn.Parameter(alias, value.requires_grad) if is_parameter else alias.requires_grad_(value.requires_grad)

    def _sample(self, output: Any) -> torch.Tensor | None:
        """Only this is held while the real graph runs."""
        if (dense := plain(once_arrived(output))) is None or not dense.is_floating_point():
            return dense
        return dense.detach() if self._is_full or dense.numel() <= 4 * _SAMPLE else last_block(dense, _SAMPLE).clone()

    def _note_module_outputs(self, node: fx.Node, run: GraphRun) -> None:
        for path, leaving in _endings(node.graph).get(node, ()):
            if (module := run.module_at(path)) is not None:
                for session in self._sessions:
                    session.module_replayed(module, [run.env[each] for each in leaving if each in run.env])


@functools.lru_cache(8)
def _endings(graph: fx.Graph) -> dict[fx.Node, list[tuple[str, list[fx.Node]]]]:
    """At the last node of each module's call, from the innermost: its path, and its nodes whose results leave it."""
    calls: dict[tuple[str, str], list[fx.Node]] = {}
    for node in (node for node in graph.nodes if node.op not in ("placeholder", "get_attr", "output")):
        for call in module_calls(node):
            calls.setdefault(call, []).append(node)
    endings: dict[fx.Node, list[tuple[str, list[fx.Node]]]] = {}
    for (_, path), nodes in reversed(calls.items()):
        inside = set(nodes)
        endings.setdefault(nodes[-1], []).append(
            (path, [node for node in reversed(nodes) if not node.users.keys() <= inside])
        )
    return endings


def _flex_attention(*args: Any) -> list[Any]:
    device = args[0].device.type
    dtype = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else args[0].dtype
    with torch.autocast(device, enabled=False):
        return flex_attention_in_pieces(*(tensor.to(dtype) for tensor in args[:3]), *args[3:])


def _describe(error: Exception) -> str:
    if isinstance(error, CannotCheck):
        return f"a compiled graph is seen only up to {error}"
    cause = (
        "a lack of memory" if is_out_of_memory(error) else f"{type(error).__name__}: {str(error).partition(chr(10))[0]}"
    )
    return f"the replay of a compiled graph ended with {cause}"[:300]


def _wrap_new_graphs(lifetime: Lifetime) -> None:
    if SUITS_COMPILE:
        on_compile(lifetime, wrap_graph)


NEW_GRAPHS: Shared[object] = Shared(_wrap_new_graphs)  # while anybody listens, a graph that is compiled can be replayed
