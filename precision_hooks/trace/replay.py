"""Ops inside compiled code. In a traced pass, a sealed copy of each graph runs eagerly just before the real one."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import fx, nn

from ..compat.aten_graphs import InputPath
from ..compat.calls import SUITS_COMPILE
from ..compat.capture import in_cuda_graph, in_function_transform, is_capturing
from ..compat.compiler import Backend, flex_attention_in_pieces, module_calls, on_compile, with_blocks_in_mask_mod
from ..compat.dispatch import without_subclass_overrides
from ..compat.distributed import once_arrived
from ..compat.fx_graphs import has_own_dispatch
from ..compat.patching import Lifetime, Shared
from ..compat.tensors import last_block, plain
from ..errors import CannotCheck
from ..util.memory import is_out_of_memory
from ..util.state import RunState, autocast_off_everywhere
from .budget import OverBudget, ReplayBudget
from .captured import CapturedGraph, compile_and_capture
from .fence import Fence
from .first_rows import FirstRows
from .interpreter import GraphRun, SealedRun, Unknown
from .op import flat, tensors_in
from .op_table import FLEX, REPLAY_PART
from .replay_backward import CompiledBackward
from .tracer import Tracer

_LARGEST_STATISTICS = 1 << 16  # values: batch norm writes to its buffers without saying so, so such inputs are copied
_SAMPLE = 1 << 15  # values of each output that are held against the real one, unless the comparison is full
COMPILED_BEFORE_THE_GUARD = (
    "compiled code that first ran before the guard existed cannot be seen: make the guard earlier, "
    "or call torch.compiler.reset() just after making it"
)


def wrap_graph(captured: CapturedGraph | str, compiled: Callable[..., Any]) -> Callable[..., Any]:
    """A text in place of the captured graph says why there is none."""

    def call(*args: Any) -> Any:
        tracer = Tracer.on_stack()
        if tracer is None or is_capturing():
            return compiled(*args)
        return _GraphCall(tracer, args).run(captured, compiled)

    return call


@dataclass
class _Replayed:
    outputs: list[Any] | None = None  # a sample for each of the real graph's, or None where it has none
    limits: list[str] = field(default_factory=list)
    backward: CompiledBackward | None = None


class _GraphCall:
    """One call of a compiled graph under a tracer."""

    def __init__(self, tracer: Tracer, args: Sequence[Any]) -> None:
        self._tracer, self._args = tracer, args
        self._sessions = [session for session in tracer.sessions if session.wants_replay and not in_cuda_graph()]
        self._is_full = any(session.follows_backward for session in self._sessions)

    def run(self, captured: CapturedGraph | str, compiled: Callable[..., Any]) -> Any:
        if not self._sessions:
            return self._tracer.run_hidden(compiled, *self._args)
        if isinstance(captured, CapturedGraph) and captured.is_eager:  # the real ops are there to be seen
            run = GraphRun(captured.dynamo.seal.copy)
            return self._interpret(run, functools.partial(run.run, *self._args))
        with Lifetime() as during:
            for session in self._sessions:
                session.graph_begins(during, is_exact=not (isinstance(captured, str) or captured.backend.may_fuse))
            replayed = self._try_replay(captured)
            result = self._tracer.run_hidden(compiled, *self._args)
            try:
                self._link(replayed, flat(result))
            except Exception as error:
                for session in self._sessions:
                    session.note_blind_spot(_describe(error))
        return result

    def _try_replay(self, captured: CapturedGraph | str) -> _Replayed:
        if isinstance(captured, str):
            return _Replayed(limits=[captured])
        try:
            if self._is_update(captured) or not any(session.is_forward for session in self._sessions):
                return _Replayed()
            return self._replay(captured)
        except Exception as error:
            return _Replayed(limits=[_describe(error)])

    def _link(self, replayed: _Replayed, outputs: list[Any]) -> None:
        for session in self._sessions:
            session.graph_ended(self._args, outputs, replayed.outputs, replayed.limits)
        if replayed.backward is not None:
            for number in self._tracer.run_hidden(replayed.backward.attach, outputs):
                for session in self._sessions:
                    session.note_compiled_backward(number, replayed.backward)

    def _is_update(self, captured: CapturedGraph) -> bool:
        """An optimizer's step, or a moving average's, is no part of a pass."""
        seal = captured.dynamo.seal
        writes_weights = any(isinstance(self._args[at], nn.Parameter) for at in seal.written)
        return (writes_weights and not torch.is_grad_enabled()) or not seal.copy.graph.output_node().all_input_nodes

    def _replay(self, captured: CapturedGraph) -> _Replayed:
        if in_function_transform():
            raise CannotCheck("its start, since it is called inside a torch.func transform")
        program, tensors, state = captured.forward, tensors_in(self._args), RunState.without_random()
        with Lifetime() as during:
            during.enter_context(without_subclass_overrides())
            trains = state.grad_mode and any(tensor.requires_grad for tensor in tensors)
            anyway = None if self._is_full else captured.footprint.of_step(self._args, trains=trains)
            fence, run = Fence(ReplayBudget(anyway, (tensor.device for tensor in tensors))), SealedRun(program.seal)
            fence.put_up(during, program.seal, self._tracer)
            during.enter_context(torch.autograd.graph.saved_tensors_hooks(lambda tensor: None, lambda nothing: nothing))
            if captured.aten_forward:
                is_on = any(is_enabled for is_enabled, _ in state.autocast.values())
                run.has_baked_autocast = is_on or captured.dynamo.seal.enters_autocast
                run.follows_gradients = False
                during.enter_context(autocast_off_everywhere())
            run.flex = functools.partial(self._flex_attention, captured.backend)
            inputs = program.inputs(self._args, self._stand_in)
            results = flat(self._interpret(run, functools.partial(run.run, *inputs)))
            self._tracer.fence = None  # the samples are small, and without them nothing would be linked
            outputs = [self._sample(each) for each in results]
        reasons = [*run.limits, *(each.reason for each in results if isinstance(each, Unknown))]
        replayed = _Replayed(outputs, [_describe(CannotCheck(reason)) for reason in dict.fromkeys(reasons)])
        if trains:
            state = state._replace(random=fence.first_random_states)
            replayed.backward = self._tracer.run_hidden(
                CompiledBackward, run, captured, self._args, state, self._is_full
            )
        return replayed

    def _interpret(self, run: GraphRun, start: Callable[[], Any]) -> Any:
        with Lifetime() as during:
            during.on_close(run.let_go)
            run.on_node = functools.partial(self._note_module_outputs, run) if self._is_full else None
            return start()

    def _stand_in(self, value: Any, source: InputPath, is_written: bool) -> Any:
        """The same values, with no gradient that leads back to the real run, and copied if they may be written to."""
        if not isinstance(value, torch.Tensor):
            is_number = value is None or isinstance(value, int | float | complex | str)
            return value if is_number else Unknown(f"a {type(value).__name__}, which a second run must not touch")
        if has_own_dispatch(type(value)):
            return Unknown(f"an op on a {type(value).__name__}, whose Python must not run twice")
        whole, alias = self._args[source.argument], value.detach()
        is_parameter = isinstance(whole, nn.Parameter)
        alias.requires_grad_(whole.requires_grad and alias.dtype == whole.dtype)
        may_be_statistics = value.dim() == 1 and value.numel() <= _LARGEST_STATISTICS
        if is_written or (may_be_statistics and not (is_parameter or alias.requires_grad)):
            try:
                return alias.clone()
            except OverBudget:  # it can still be read, and the fence stops the write
                return alias
        return nn.Parameter(alias, alias.requires_grad) if is_parameter else alias

    def _sample(self, output: Any) -> Any:
        """Only this is held while the real graph runs."""
        dense = plain(once_arrived(output))
        if dense is None or not dense.is_floating_point():
            return dense
        if self._is_full or dense.numel() <= 4 * _SAMPLE:
            return dense.detach()
        return self._tracer.run_as_op(REPLAY_PART, lambda whole: last_block(whole, _SAMPLE).clone(), dense)

    def _flex_attention(
        self, backend: Backend, query: Any, key: Any, value: Any, score: Any, mask: Any, *rest: Any
    ) -> Any:
        if backend.may_fuse:  # a fused kernel skips the blocks that the mask leaves out, and torch's eager one does not
            mask = self._tracer.run_hidden(with_blocks_in_mask_mod, mask, query, key)
        return self._tracer.run_as_op(FLEX, _flex_attention, query, key, value, score, mask, *rest)

    def _note_module_outputs(self, run: GraphRun, node: fx.Node, values: dict[fx.Node, Any]) -> None:
        for path, leaving in _endings(node.graph, run.around).get(node, ()):
            module, outputs = run.module_at(path), [values[each] for each in leaving if each in values]
            if module is not None and not any(isinstance(each, Unknown | FirstRows) for each in outputs):
                for session in self._sessions:
                    session.module_replayed(module, outputs)


@functools.lru_cache(64)
def _endings(graph: fx.Graph, around: fx.Node | None) -> dict[fx.Node, list[tuple[str, list[fx.Node]]]]:
    """At the last node of each module's call, from the innermost: its path, and its nodes whose results leave it.

    `around` is the node whose body the graph is. The calls that it is part of end outside.
    """
    outer = {path for _, path in module_calls(around)} if around else set()
    calls: dict[tuple[str, str], list[fx.Node]] = {}
    for node in (node for node in graph.nodes if node.op.startswith("call_")):
        for call in module_calls(node):
            if call[1] not in outer:
                calls.setdefault(call, []).append(node)
    endings: dict[fx.Node, list[tuple[str, list[fx.Node]]]] = {}
    for (_, path), nodes in reversed(calls.items()):
        inside = set(nodes)
        leaving = [node for node in reversed(nodes) if not node.users.keys() <= inside]
        endings.setdefault(nodes[-1], []).append((path, leaving))
    return endings


def _flex_attention(*args: Any) -> list[Any]:
    device = args[0].device.type
    dtype = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else args[0].dtype
    with torch.autocast(device, enabled=False):
        return flex_attention_in_pieces(*(tensor.to(dtype) for tensor in args[:3]), *args[3:])


def _describe(error: Exception) -> str:
    if isinstance(error, CannotCheck):
        return f"a compiled graph is seen only up to {error}"
    first_line = str(error).partition("\n")[0]
    cause = "a lack of memory" if is_out_of_memory(error) else f"{type(error).__name__}: {first_line}"
    return f"the replay of a compiled graph ended with {cause}"[:300]


def _wrap_new_graphs(lifetime: Lifetime) -> None:
    def compile_graph(module: fx.GraphModule, backend: Backend, proceed: Callable[[], Any]) -> Callable[..., Any]:
        compiled, captured = compile_and_capture(module, backend, proceed)
        return wrap_graph(captured or "a compiled graph could not be copied, and so cannot be seen", compiled)

    if SUITS_COMPILE:
        on_compile(lifetime, compile_graph)


NEW_GRAPHS: Shared[object] = Shared(_wrap_new_graphs)  # while anybody listens, a graph that is compiled can be replayed
