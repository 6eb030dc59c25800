"""The backward pass of a compiled graph shows no op. Where there is a reason to look inside, the graph runs again."""

import weakref
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import fx, nn

from ..compat.compiler import CapturedGraph
from ..compat.dispatch import DispatchMode, place_mode, redispatch, suspend_modes, with_autograd
from ..compat.distributed import is_distributed_tensor
from ..compat.graph import gradients, latest_node_number, node_number
from ..compat.patching import Lifetime
from ..compat.tensors import plain
from ..errors import CannotCheck
from ..util.state import RunState
from .fence import Fence
from .graph import walk
from .interpreter import GraphRun
from .op_table import info_of

_SMALL = 1 << 16  # values


class Rerun(NamedTuple):
    """A second forward pass, with its autograd graph."""

    outputs: list[torch.Tensor]
    seeds: list[torch.Tensor]
    leaves: dict[int, torch.Tensor]  # by their place among the real node's results
    nodes: dict[int, fx.Node]  # what made each node of autograd's, by its number

    def gradients(self) -> dict[int, torch.Tensor]:
        found = gradients(self.outputs, list(self.leaves.values()), self.seeds)
        return {at: gradient for at, gradient in zip(self.leaves, found, strict=True) if gradient is not None}


class CompiledBackward:
    """It holds the graph's large inputs weakly, unless the comparison is full. The real node has usually saved them."""

    def __init__(
        self, run: GraphRun, captured: CapturedGraph, args: Sequence[Any], state: RunState, is_full: bool
    ) -> None:
        self.run, self.captured, self.state = run, captured, state
        self._inputs = [_hold(value, is_full) for value in args]
        self._edges = {at: _edge(value) for at, value in enumerate(args) if getattr(value, "requires_grad", False)}
        self.is_one_node = False  # DDP splits a large graph into several
        self._results: dict[int, int] = {}  # for each input, the place of its gradient among that node's results
        self._seeds: dict[int, tuple[int, int]] = {}  # for each output, its node and its place among the arguments
        self._given: dict[int, Any] = {}  # by node
        self._alive: list[Any] = []

    def attach(self, outputs: Sequence[Any]) -> list[int]:
        """To the real outputs. Returns the numbers of autograd's nodes that stand for the graph."""
        made = {at: out for at, out in enumerate(outputs) if getattr(out, "grad_fn", None) is not None}
        edges, self._edges = self._edges, {}
        ends = {node for node, _ in edges.values()}

        def inner(node: Any) -> list[Any]:
            return [child for child, _ in node.next_functions if child is not None and child not in ends]

        nodes = list(walk((out.grad_fn for out in made.values() if out.grad_fn not in ends), inner))
        self._seeds = {at: (node_number(out.grad_fn), out.output_nr) for at, out in made.items()}
        self._results, self.is_one_node = dict(zip(edges, edges, strict=True)), len(nodes) == 1
        if self.is_one_node:
            places = {edge: at for at, edge in enumerate(nodes[0].next_functions)}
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
        """Call `use` with the eager graph, outside autocast. `keep` is a mode that may see it all."""
        if not self._alive or any(value is _GONE for value in self._alive):
            raise CannotCheck("its inputs have been freed")
        with Lifetime() as during:
            suspend_modes(during, keep=keep)
            during.on_close(RunState.now(self.state.random).restore)
            during.on_close(self.run.let_go)
            place_mode(_Fenced(), on=True)  # until the modes are put back
            return with_autograd(lambda: use(self._forward()))

    def _forward(self) -> Rerun:
        def note(node: fx.Node, run: GraphRun) -> None:
            numbers = range(next(reversed(nodes), first) + 1, latest_node_number() + 1)
            nodes.update(dict.fromkeys(numbers, node))

        nodes: dict[int, fx.Node] = {}
        leaves = [_leaf(value, at in self._results) for at, value in enumerate(self._alive)]
        inputs = [leaf.clone() if at in self.captured.written else leaf for at, leaf in enumerate(leaves)]
        first, self.run.on_node = latest_node_number(), note
        self.state._replace(autocast_cache=False, autocast_depth=self.state.autocast_depth + 1).restore()
        outputs = self.run.run(*inputs)
        for kind in self.state.autocast:
            torch.set_autocast_enabled(kind, False)
        seeds = {at: self._given[node][place] for at, (node, place) in self._seeds.items() if node in self._given}
        used = [at for at, seed in seeds.items() if seed is not None and outputs[at].requires_grad]
        by_place = {place: leaves[at] for at, place in self._results.items()}
        return Rerun([outputs[at] for at in used], [seeds[at] for at in used], by_place, nodes)


class _Fenced(DispatchMode):
    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._fence = Fence()

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def __torch_dispatch__(self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None) -> Any:
        if any(map(is_distributed_tensor, types)):
            raise CannotCheck("a DTensor")
        if (info := info_of(func)) is not None:
            self._fence.before_op(info, args, kwargs or {})
        self._fence.after_op(args, result := redispatch(func, args, kwargs or {}))
        return result


_GONE = object()


def _edge(tensor: torch.Tensor) -> tuple[Any, int]:
    edge = torch.autograd.graph.get_gradient_edge(tensor)
    return edge.node, edge.output_nr


def _leaf(value: Any, requires_grad: bool) -> Any:
    if not isinstance(value, torch.Tensor):
        return value
    if isinstance(value, nn.Parameter):
        return nn.Parameter(value.detach(), requires_grad)
    return (value.detach().clone() if value.dim() < 2 else value.detach()).requires_grad_(requires_grad)


def _hold(value: Any, strongly: bool) -> Callable[[], Any]:
    if not isinstance(value, torch.Tensor) or isinstance(value, nn.Parameter):
        return lambda: value
    if plain(value) is not value:
        return lambda: _GONE
    if strongly or value.numel() <= _SMALL:
        kept = value.detach() if strongly else value.detach().clone()
        return lambda: kept
    storage, blank = weakref.ref(value.untyped_storage()), value.new_empty(0).detach()
    layout = value.storage_offset(), value.shape, value.stride()
    return lambda: _GONE if (alive := storage()) is None else blank.new_empty(0).set_(alive, *layout)
