"""What is kept of a graph as it is compiled, so that it can be replayed later."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, NamedTuple

from torch import fx

from ..compat.aten_graphs import AtenGraph, AtenRecorder, InputPath
from ..compat.compiler import Backend
from ..compat.fx_graphs import GraphCopy
from ..compat.patching import Lifetime
from .budget import Footprint
from .interpreter import Unknown
from .seal import Seal

_NO_SOURCE = Unknown("an input that AOTAutograd makes for itself")


class Program(NamedTuple):
    """A sealed graph, and where its inputs are among the arguments of the compiled one."""

    seal: Seal
    sources: Sequence[InputPath | None]

    @classmethod
    def of(cls, traced: AtenGraph | None) -> "Program | None":
        return traced and cls(Seal.of(traced.copy), traced.sources)

    def inputs(self, args: Sequence[Any], prepare: Callable[[Any, InputPath, bool], Any]) -> list[Any]:
        """`prepare` gets each value, where it is from, and whether the graph writes to it."""
        return [
            _NO_SOURCE if source is None else prepare(source.read(args), source, at in self.seal.written)
            for at, source in enumerate(self.sources)
        ]


@dataclass(eq=False)
class CapturedGraph:
    """Copies from before the backend changed the graph. They hold no tensor that the compiled code does not."""

    dynamo: Program
    footprint: Footprint
    backend: Backend
    is_eager: bool = False  # the backend has left it as it was
    # Where dynamo's graph calls Python, these stand for it: what AOTAutograd traced from it, if it did.
    aten_forward: Program | None = None
    aten_backward: Program | None = None

    @property
    def forward(self) -> Program:
        return self.aten_forward or self.dynamo


def compile_and_capture(
    module: fx.GraphModule, backend: Backend, compile_graph: Callable[[], Any]
) -> tuple[Any, CapturedGraph | None]:
    """Only the backend's own errors are raised. A graph that cannot be captured is compiled all the same."""
    captured = recorder = None
    with Lifetime() as during:
        with suppress(Exception):
            copy, code = GraphCopy.of(module), module.code
            footprint = Footprint(copy)
            sources = [InputPath(at) for at in range(len(copy.graph.find_nodes(op="placeholder")))]
            captured = CapturedGraph(Program(Seal.of(copy), sources), footprint, backend)
            if captured.dynamo.seal.has_python:
                recorder = AtenRecorder(module, during)
        compiled = compile_graph()
    if captured is not None:
        captured.is_eager = module in (compiled, getattr(compiled, "__self__", None)) and module.code == code
        if recorder is not None:
            with suppress(Exception):
                captured.aten_forward = Program.of(recorder.forward())
                captured.aten_backward = Program.of(recorder.backward())
    return compiled, captured
