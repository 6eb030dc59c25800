"""Runs a copy of a compiled graph eagerly, and knows each node's module and line."""

import functools
import operator
import threading
import weakref
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from types import FrameType
from typing import Any

import torch
from torch import fx, nn

from ..compat.compiler import caller_of_graph, find_module, higher_order_name, module_calls, name_of
from ..compat.fx_graphs import GraphCopy, enters_autocast
from ..compat.tensors import is_parameter, plain
from ..errors import CannotCheck
from .budget import NO_ROOM, OverBudget
from .first_rows import ROWS, FirstRows, NotRowByRow, cut_to_first_rows
from .op import flat
from .seal import CHECKPOINT, FUNCTION, OPENED, Seal


class _Running(threading.local):
    graph: "GraphRun | None" = None


running = _Running()  # the compiled graph whose ops this thread is running


class GraphRun:
    """Runs every node of a graph, as the eager backend does."""

    follows_gradients = True  # not so in an ATen graph, which has lost its blocks of `no_grad`
    has_baked_autocast = False  # its casts are nodes of their own, and it runs outside autocast

    def __init__(self, copy: GraphCopy) -> None:
        self.node: fx.Node | None = None  # the one that is running
        self.around: fx.Node | None = None  # the higher-order op whose body that is in
        self.on_node: Callable[[fx.Node, dict[fx.Node, Any]], object] | None = None  # gets the values that are alive
        self._copy = copy
        self._values: dict[fx.Node, Any] = {}  # those that are alive, of the innermost graph that is running
        self._frame: FrameType | None = caller_of_graph()
        self._modules: dict[str, nn.Module | None] = {}

    def module_of(self, node: fx.Node) -> nn.Module | None:
        """Equal blocks share one graph, so it depends on the call."""
        found = (self.module_at(path) for _, path in reversed(module_calls(node)))
        return next((module for module in found if module is not None), None)

    def module_at(self, path: str) -> nn.Module | None:
        if path not in self._modules and self._frame is not None:
            self._modules[path] = find_module(path, self._frame)
        return self._modules.get(path)

    def let_go(self) -> None:
        """Of the caller's frame. The modules that were looked up stay known."""
        self._frame = self.on_node = None

    def run(self, *args: Any) -> Any:
        return self._run_graph(self._copy, *args)

    def run_node(self, node: fx.Node, args: Any, kwargs: Any, copy: GraphCopy) -> Any:
        if node.op == "call_method":
            return getattr(args[0], str(node.target))(*args[1:], **kwargs)
        function = copy.attributes[str(node.target)] if node.op == "call_module" else node.target
        return function(*args, **kwargs)  # type: ignore[operator]

    def _value_of(self, node: fx.Node) -> Any:
        return self._values[node]

    def _run_graph(self, copy: GraphCopy, *inputs: Any) -> Any:
        values: dict[fx.Node, Any] = dict(zip(copy.graph.find_nodes(op="placeholder"), inputs, strict=True))
        last_reads = _last_reads(copy.graph)
        outer = running.graph, self.node, self.around, self._values
        try:
            running.graph, self.around, self._values = self, self.node, values
            for node in copy.graph.nodes:
                self.node = node
                if node.op == "output":
                    return fx.node.map_arg(node.args[0], self._value_of)
                if node.op == "get_attr":
                    values[node] = copy.attributes[node.target]
                elif node.op != "placeholder":
                    arguments = fx.node.map_arg((node.args, node.kwargs), self._value_of)
                    values[node] = self.run_node(node, *arguments, copy)
                    del arguments
                    if self.on_node:
                        self.on_node(node, values)
                for each in last_reads.get(node, ()):
                    del values[each]
        finally:
            running.graph, self.node, self.around, self._values = outer


@dataclass(frozen=True)
class Unknown:
    """Stands for the result of a node that did not run."""

    reason: str


class SealedRun(GraphRun):
    """Runs only the nodes that a seal allows, and opens higher-order ops, so that the ops inside them are seen.

    A node that may not run gives an `Unknown`, and so does each node that depends on one.
    """

    def __init__(self, seal: Seal) -> None:
        super().__init__(seal.copy)
        self.flex: Callable[..., Any] | None = None
        self.cuts_rows = True  # where there is no room for a whole tensor
        self.limits: list[str] = []  # why nodes were left out
        self._seal = seal
        # Storages that a node may have written to, had it run.
        self._stale: weakref.WeakKeyDictionary[torch.UntypedStorage, Unknown] = weakref.WeakKeyDictionary()
        self._lost_state: Unknown | None = None
        self._out_of_room: Unknown | None = None

    def let_go(self) -> None:
        super().let_go()
        self.flex = None
        self._stale.clear()

    def run_sealed(self, seal: Seal, inputs: Sequence[Any]) -> Any:
        """On whole tensors: this graph again, or another that was traced from it and has the same modules."""
        self._seal, self._lost_state, self._out_of_room, self.limits = seal, None, None, []
        self.cuts_rows = False
        return self._run_graph(seal.copy, *inputs)

    def run_node(self, node: fx.Node, args: Any, kwargs: Any, copy: GraphCopy) -> Any:
        ruling, higher_order = self._seal.rulings[node], higher_order_name(node.target)
        if higher_order in OPENED and self._lost_state is None:
            return self._open(higher_order, args, kwargs, copy)
        unknown = self._lost_state or self._unknown_input(node, args, kwargs)
        if unknown is None and ruling.function is not None:
            try:
                if higher_order:
                    return self._call_flex(args, kwargs)
                return self._call_within_budget(node, ruling.function, args, kwargs)
            except NotRowByRow:
                unknown = self._out_of_room
            except CannotCheck as refusal:  # from the fence
                unknown = Unknown(str(refusal))
        unknown = unknown or Unknown(ruling.refusal)
        self._mark_stale(ruling.may_write, unknown)
        if ruling.sets_state:
            self._lost_state = unknown
        if ruling.matters and unknown.reason not in self.limits:
            self.limits.append(unknown.reason)
        return unknown

    def _value_of(self, node: fx.Node) -> Any:
        def unless_stale(value: Any) -> Any:
            dense = plain(value)
            return value if dense is None else self._stale.get(dense.untyped_storage(), value)

        value = self._values[node]
        return fx.node.map_aggregate(value, unless_stale) if self._stale else value

    def _mark_stale(self, written: frozenset[int], unknown: Unknown) -> None:
        """The graph's own aliasing tells which values those are, even if the node had only an unknown view of one."""
        for node, value in self._values.items():
            if not written.isdisjoint(self._seal.rulings[node].storages):
                for dense in map(plain, flat(value)):
                    if dense is not None:
                        self._stale[dense.untyped_storage()] = unknown

    def _call_flex(self, args: Any, kwargs: Any) -> Any:
        if self.flex is None or any(isinstance(each, FirstRows) for each in args):
            raise NotRowByRow
        return self._call(self.flex, args, kwargs)

    def _call_within_budget(self, node: fx.Node, function: Any, args: Any, kwargs: Any) -> Any:
        with suppress(OverBudget):  # and not in its handler, where the traceback would hold the first try's tensors
            return self._call(function, args, kwargs)
        if self._out_of_room is None:
            reason = f"{name_of(node).partition('.')[0]}, {NO_ROOM}"
            self._out_of_room = Unknown(
                f"{reason}, and after that on {ROWS} rows at most" if self.cuts_rows else reason
            )
            self.limits.append(self._out_of_room.reason)
        cut = cut_to_first_rows(args) if self.cuts_rows else None
        if cut is not None:
            with suppress(OverBudget):
                return self._call(function, cut, kwargs)
        raise NotRowByRow

    def _call(self, function: Any, args: Any, kwargs: Any) -> Any:
        result = function(*args, **kwargs)
        if not self.follows_gradients:
            return fx.node.map_aggregate(result, _detached)
        if enters_autocast(function):  # or the real run's cache would keep our copies of the weights
            torch.set_autocast_cache_enabled(False)
        return result

    def _unknown_input(self, node: fx.Node, args: Any, kwargs: Any) -> Unknown | None:
        if node.target is operator.getitem and isinstance(args[0], list | tuple):  # a body's results, in part known
            return args[1] if isinstance(args[1], Unknown) else None
        found: list[Any] = []
        fx.node.map_aggregate((args, kwargs), found.append)
        return next((each for each in found if isinstance(each, Unknown)), None)

    def _open(self, name: str, args: Any, kwargs: Any, copy: GraphCopy) -> Any:
        """What each higher-order op does when there is no compiler."""

        def opened(value: Any) -> Any:
            return (
                functools.partial(self._run_graph, copy.bodies[value]) if isinstance(value, fx.GraphModule) else value
            )

        first, *rest = map(opened, args)
        if name == FUNCTION:
            return _TracedFunction.apply(first, rest[0], kwargs, *rest[1:])  # type: ignore[no-untyped-call]
        if name == "cond":
            if isinstance(first, Unknown):
                return first
            if_true, if_false, operands = rest
            return if_true(*operands) if first else if_false(*operands)
        return first(*rest) if name in (CHECKPOINT, "wrap") else first(*rest[1:])


class _TracedFunction(torch.autograd.Function):
    """An autograd Function that dynamo has traced into two graphs."""

    @staticmethod
    def forward(context: Any, forward: Any, backward: Any, settings: dict[str, Any], *args: Any) -> Any:
        result, saved = forward(*args)
        context.backward_body = backward
        context.others = {at: each for at, each in enumerate(saved) if not isinstance(each, torch.Tensor)}
        context.save_for_backward(*(each if isinstance(each, torch.Tensor) else None for each in saved))
        outputs = result if isinstance(result, list | tuple) else (result,)

        def marked(key: str) -> list[torch.Tensor]:
            return [outputs[at] for at in settings.get(key, ()) if isinstance(outputs[at], torch.Tensor)]

        context.mark_dirty(*marked("dirty_idx"))
        context.mark_non_differentiable(*marked("non_differentiable_idx"))
        return result

    @staticmethod
    def backward(context: Any, *gradients: Any) -> Any:
        saved = [context.others.get(at, each) for at, each in enumerate(context.saved_tensors)]
        results = context.backward_body(*gradients, *saved)
        results = results if isinstance(results, list | tuple) else (results,)
        for each in results:
            if isinstance(each, Unknown):
                raise CannotCheck(each.reason)
        return None, None, None, *results


def _detached(value: Any) -> Any:
    """A view of a weight stays one."""
    return value.detach() if isinstance(value, torch.Tensor) and not is_parameter(value) else value


@functools.lru_cache(64)
def _last_reads(graph: fx.Graph) -> dict[fx.Node, list[fx.Node]]:
    """The values that can be freed after each node."""
    last = {each: node for node in graph.nodes for each in (node, *node.all_input_nodes)}
    reads: dict[fx.Node, list[fx.Node]] = {}
    for each, node in last.items():
        reads.setdefault(node, []).append(each)
    return reads
