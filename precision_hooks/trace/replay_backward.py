"""The backward pass of a compiled graph shows no op. Where there is a reason to look inside, the graph runs again."""

import weakref
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import fx, nn

from ..compat.aten_graphs import InputPath
from ..compat.dispatch import with_autograd, without_subclass_overrides
from ..compat.graph import gradients, latest_node_number, node_number
from ..compat.patching import Lifetime
from ..compat.reruns import write_count
from ..compat.tensors import plain
from ..errors import CannotCheck
from ..util.state import RunState, autocast_off_everywhere
from .budget import ReplayBudget
from .captured import CapturedGraph, Program
from .fence import Fence
from .graph import walk
from .interpreter import SealedRun, Unknown
from .op import tensors_in

_LARGEST_COPY = 1 << 16  # values: a smaller input is kept, since the real node may not have saved it
_GONE = object()


class Rerun(NamedTuple):
    """A second forward pass, with its autograd graph."""

    outputs: list[torch.Tensor]
    seeds: list[torch.Tensor]
    leaves: dict[int, torch.Tensor]  # by their place among the real node's results
    nodes: dict[int, fx.Node]  # what made each node of autograd's, by its number
    traced: dict[int, torch.Tensor] | None = None  # the gradients, where an ATen graph has given them without autograd

    def gradients(self) -> dict[int, torch.Tensor]:
        if self.traced is not None:
            return self.traced
        found = gradients(self.outputs, list(self.leaves.values()), self.seeds)
        return {at: gradient for at, gradient in zip(self.leaves, found, strict=True) if gradient is not None}


class CompiledBackward:
    """What it takes to run one call of a compiled graph again, forward and backward.

    It holds the graph's large inputs weakly, unless the comparison is full. The real node has usually saved them.
    """

    def __init__(
        self, run: SealedRun, captured: CapturedGraph, args: Sequence[Any], state: RunState, is_full: bool
    ) -> None:
        self.run, self.captured, self.state = run, captured, state
        self.is_one_node = False  # DDP splits a large graph into several
        self._anyway = None if is_full else captured.footprint.freed_by_backward(args)
        written = captured.dynamo.seal.written
        self._inputs = [_hold(value, is_full, is_written=at in written) for at, value in enumerate(args)]
        self._edges = {at: _edge(value) for at, value in enumerate(args) if getattr(value, "requires_grad", False)}
        self._results: dict[int, int] = {}  # for each input, the place of its gradient among that node's results
        self._seeds: dict[int, tuple[int, int]] = {}  # for each output, its node and its place among the arguments
        self._outputs = 0
        self._given: dict[int, Any] = {}  # by node
        self._alive: list[Any] = []

    def attach(self, outputs: Sequence[Any]) -> list[int]:
        """To the real outputs. Returns the numbers of autograd's nodes that stand for the graph."""
        made = {at: out for at, out in enumerate(outputs) if getattr(out, "grad_fn", None) is not None}
        edges, self._edges, self._outputs = self._edges, {}, len(outputs)
        ends = {node for node, _ in edges.values()}

        def inner(node: Any) -> list[Any]:
            return [child for child, _ in _edges_from(node) if not isinstance(child, int | None) and child not in ends]

        nodes = list(walk((out.grad_fn for out in made.values() if out.grad_fn not in ends), inner))
        self._seeds = {at: (node_number(out.grad_fn), out.output_nr) for at, out in made.items()}
        self._results, self.is_one_node = dict(zip(edges, edges, strict=True)), len(nodes) == 1
        if self.is_one_node:
            places = {edge: at for at, edge in enumerate(_edges_from(nodes[0]))}
            self._results = {at: places[edge] for at, edge in edges.items() if edge in places}
        return [node_number(node) for node in nodes if node.name().startswith("CompiledFunction")]

    def hook(self, node: Any, during: Lifetime, then: Callable[[Any, Any], object]) -> None:
        """`then` gets the node's results and its arguments, and may call `rerun`."""

        def before(given: Any) -> None:
            alive[:] = [get() for get in self._inputs]  # the node is about to free them

        def after(results: Any, given: Any) -> None:
            self._alive, self._given[number] = alive, given
            then(results, given)
            alive.clear()
            if self.is_one_node or all(number != each for each, _ in self._seeds.values()):
                del self._given[number]

        alive: list[Any] = []
        number = node_number(node)
        during.on_close(self._given.clear)
        during.on_close(node.register_prehook(before).remove)
        during.on_close(node.register_hook(after).remove)

    def rerun(self, use: Callable[[Rerun], Any], *, keep: object = None) -> Any:
        """Call `use` with the eager graph, outside autocast. `keep` is a tracer that may see it all.

        Raises `CannotCheck` unless the whole graph may run again, and has room to.
        """
        program = self._program()
        if not self._alive or any(value is _GONE for value in self._alive):
            raise CannotCheck("its inputs have been freed or overwritten")
        with Lifetime() as during:
            during.enter_context(without_subclass_overrides())
            during.on_close(self.run.let_go)
            fence = Fence(ReplayBudget(self._anyway, (tensor.device for tensor in tensors_in(self._alive))))
            fence.put_up(during, program.seal, keep)
            fence.draw_from(self.state.random)
            if self.captured.aten_forward:
                with torch.no_grad(), autocast_off_everywhere():
                    return use(self._run_traced(program))
            return with_autograd(lambda: use(self._run_forward(program)))

    def _program(self) -> Program:
        program = self.captured.aten_backward if self.captured.aten_forward else self.captured.dynamo
        if program is None or (self.captured.aten_forward and not self.is_one_node):
            raise CannotCheck("its backward pass was compiled in pieces")
        refusal = "flex attention" if program.seal.has_flex else program.seal.refusal()
        if refusal:
            raise CannotCheck(f"it holds {refusal}")
        return program

    def _seed(self, output: int) -> Any:
        node, place = self._seeds.get(output, (-1, 0))
        return self._given[node][place] if node in self._given else None

    def _run(self, program: Program, inputs: list[Any]) -> Any:
        outputs = self.run.run_sealed(program.seal, inputs)
        for reason in (*self.run.limits, *(each.reason for each in outputs if isinstance(each, Unknown))):
            raise CannotCheck(f"it holds {reason}")
        return outputs

    def _run_traced(self, program: Program) -> Rerun:
        def prepare(value: Any, source: InputPath, is_written: bool) -> Any:
            if value is None:
                return Unknown("an output that has got no gradient")
            if source.argument >= len(self._alive):  # AOTAutograd traced it in this layout
                return value.contiguous()
            return _leaf(value, False, isinstance(self._alive[source.argument], nn.Parameter))

        seeds = [self._seed(at) for at in range(self._outputs)]
        found = self._run(program, program.inputs([*self._alive, *seeds], prepare))
        traced = {place: found[at] for at, place in self._results.items() if found[at] is not None}
        return Rerun([], [], {}, {}, traced)

    def _run_forward(self, program: Program) -> Rerun:
        def note(node: fx.Node, values: object) -> None:
            numbers = range(next(reversed(nodes), first) + 1, latest_node_number() + 1)
            nodes.update(dict.fromkeys(numbers, node))

        nodes: dict[int, fx.Node] = {}
        leaves = [
            _leaf(value, at in self._results, isinstance(value, nn.Parameter)) for at, value in enumerate(self._alive)
        ]
        inputs = program.inputs(leaves, lambda leaf, source, is_written: leaf.clone() if is_written else leaf)
        first, self.run.on_node = latest_node_number(), note
        self.state._replace(random={}, autocast_cache=False, autocast_depth=self.state.autocast_depth + 1).restore()
        outputs = self._run(program, inputs)
        self.run.on_node = None
        for kind in self.state.autocast:
            torch.set_autocast_enabled(kind, False)
        used = [at for at in self._seeds if self._seed(at) is not None and outputs[at].requires_grad]
        by_place = {place: leaves[at] for at, place in self._results.items()}
        return Rerun([outputs[at] for at in used], list(map(self._seed, used)), by_place, nodes)


def _edge(tensor: torch.Tensor) -> tuple[Any, int]:
    """Where its gradient goes. A leaf's node can only be had by running an op on it, so its `id` stands for that."""
    return (id(tensor), 0) if tensor.grad_fn is None else (tensor.grad_fn, tensor.output_nr)


def _edges_from(node: Any) -> list[tuple[Any, int]]:
    return [(id(child.variable) if hasattr(child, "variable") else child, at) for child, at in node.next_functions]


def _leaf(value: Any, requires_grad: bool, is_parameter: bool) -> Any:
    if not isinstance(value, torch.Tensor):
        return value
    if is_parameter:
        return nn.Parameter(value.detach(), requires_grad)
    may_be_statistics = value.dim() < 2  # batch norm writes to them without saying so
    return (value.detach().clone() if may_be_statistics else value.detach()).requires_grad_(requires_grad)


def _hold(value: Any, strongly: bool, *, is_written: bool) -> Callable[[], Any]:
    """Gives an input with the values that it has now, before the real graph or later code writes to it."""
    if not isinstance(value, torch.Tensor) or isinstance(value, nn.Parameter):
        return lambda: value
    if plain(value) is not value:
        return lambda: _GONE
    has_room = value.numel() <= _LARGEST_COPY or (strongly and is_written)
    copy = value.detach().clone() if has_room else _GONE
    if strongly and not is_written:  # the tensor itself is better while it lasts, since a copy has no shadow
        alias, writes = value.detach(), write_count(value)
        return lambda: alias if write_count(alias) == writes else copy
    if has_room or is_written:
        return lambda: copy
    storage, blank = weakref.ref(value.untyped_storage()), value.new_empty(0).detach()
    layout = value.storage_offset(), value.shape, value.stride()

    def rebuild() -> Any:
        alive = storage()
        return _GONE if alive is None else blank.new_empty(0).set_(alive, *layout)

    return rebuild
