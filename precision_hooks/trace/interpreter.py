"""Runs a copy of a compiled graph eagerly, and knows each node's module and line."""

import functools
import threading
from collections.abc import Callable
from types import FrameType
from typing import Any

from torch import fx, nn

from ..compat.compiler import CapturedGraph, caller_of_graph, find_module, higher_order_name, module_calls
from .op_table import FLEX

# What each of these higher-order ops does, when there is no compiler.
_BODIES: dict[str, Callable[..., Any]] = {
    "tag_activation_checkpoint": lambda body, *args, **settings: body(*args),
    "wrap": lambda body, *args: body(*args),
    "invoke_subgraph": lambda body, name, *args: body(*args),
    "cond": lambda condition, yes, no, args: (yes if condition else no)(*args),
}


class _Running(threading.local):
    graph: "GraphRun | None" = None


running = _Running()  # the compiled graph whose ops this thread is running


class GraphRun(fx.Interpreter):
    """Unless it `is_real`, higher-order ops are opened, so that the ops inside them are seen."""

    def __init__(self, captured: CapturedGraph, *, is_real: bool = False) -> None:
        super().__init__(nn.Module(), graph=captured.graph)
        self.extra_traceback = False
        self.node: fx.Node | None = None  # the one that is running
        self.on_node: Callable[[fx.Node, GraphRun], object] | None = None
        self.flex: Callable[..., Any] | None = None
        self._attributes, self._is_real = captured.attributes, is_real
        self._frame: FrameType | None = caller_of_graph()
        self._modules: dict[str, nn.Module | None] = {}

    def module_of(self, node: fx.Node) -> nn.Module | None:
        """Equal blocks share one graph, so it depends on the call."""
        return next(
            (found for _, path in reversed(module_calls(node)) if (found := self.module_at(path)) is not None), None
        )

    def module_at(self, path: str) -> nn.Module | None:
        if path not in self._modules and self._frame is not None:
            self._modules[path] = find_module(path, self._frame)
        return self._modules.get(path)

    def let_go(self) -> None:
        """Of the caller's frame and of all tensors. The modules that were looked up stay known."""
        self._frame = self.on_node = self.flex = None
        self.env.clear()
        self.args_iter = iter(())

    def run(self, *args: Any, **settings: Any) -> Any:
        outer = running.graph
        try:
            running.graph = self
            return super().run(*args, **settings)
        finally:
            running.graph = outer

    def run_node(self, node: fx.Node) -> Any:
        outer, self.node = self.node, node
        try:
            self.env[node] = result = super().run_node(node)
        finally:
            self.node = outer
        if self.on_node:
            self.on_node(node, self)
        return result

    def fetch_attr(self, target: str) -> Any:
        return self._attributes[target] if target in self._attributes else super().fetch_attr(target)

    def call_function(self, target: Any, args: Any, kwargs: Any) -> Any:
        name = "" if self._is_real else higher_order_name(target)
        if name == FLEX.name and self.flex:
            return self.flex(*args, **kwargs)
        if name in _BODIES:
            args = [
                functools.partial(self._run_body, each) if isinstance(each, fx.GraphModule) else each for each in args
            ]
        return _BODIES.get(name, target)(*args, **kwargs)

    def _run_body(self, body: fx.GraphModule, *args: Any) -> Any:
        outer = self.module, self.graph, self.env, self.args_iter, self.user_to_last_uses, self._attributes
        inner = fx.Interpreter(body)
        self.module, self.graph, self.user_to_last_uses, self._attributes = (
            body,
            body.graph,
            inner.user_to_last_uses,
            {},
        )
        try:
            return self.run(*args)
        finally:
            self.module, self.graph, self.env, self.args_iter, self.user_to_last_uses, self._attributes = outer
