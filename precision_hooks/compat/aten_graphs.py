"""The ATen graph that AOTAutograd traces from one of dynamo's.

Dynamo leaves some Python in its graph: `allow_in_graph` functions, `torch.func`, the ops of tensor subclasses.
AOTAutograd runs that Python once, to compile it. Its result is what the compiled code computes, and calls none of it.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from torch import fx

from .fx_graphs import EXAMPLE, GraphCopy
from .patching import Lifetime

_Path = tuple[Any, ...]  # from a tensor to a part of it: names of attributes, or a method's name with its argument
_LOCAL = ("_local_tensor",)
IS_BACKWARD = "is_backward"  # a key in a node's `meta`


class InputPath(NamedTuple):
    """Where the value for a placeholder is, among the arguments of a compiled graph."""

    argument: int
    path: _Path = ()

    def read(self, args: Sequence[Any]) -> Any:
        value = args[self.argument]
        for step in self.path:
            value = getattr(value, step) if isinstance(step, str) else getattr(value, step[0])(step[1])
        return value


class AtenGraph(NamedTuple):
    copy: GraphCopy
    sources: list[InputPath | None]  # None where the value cannot be had


@dataclass
class _Piece:
    """One call of AOTAutograd. DDP splits a large graph, and compiles each piece alone."""

    inputs: list[int]  # the ids of dynamo's examples, which a split leaves as they were
    outputs: list[int]
    joint: GraphCopy  # the forward pass and the backward pass
    placeholders: dict[fx.Node, Any]  # with AOTAutograd's description of each
    results: list[tuple[Any, Any]]


class AtenRecorder:
    """Notes what AOTAutograd traces while `during` is open. It traces nothing if its cache has the graph."""

    def __init__(self, module: fx.GraphModule, during: Lifetime) -> None:
        from torch._functorch import aot_autograd

        self._examples = [node.meta.get(EXAMPLE) for node in module.graph.nodes]  # held, so that their ids stay theirs
        self._inputs, self._outputs = _ends(module)
        self._prepared: list[tuple[object, tuple[list[int], list[int]]]] = []
        self._pieces: list[_Piece] = []
        during.intercept(aot_autograd, "prepare_aot_module_simplified", self._prepare)
        during.intercept(aot_autograd, "aot_stage1_graph_capture", self._capture)

    def forward(self) -> AtenGraph | None:
        """Its outputs are in the places of the compiled graph's, with None for one that has no plain tensor."""
        if not self._pieces:
            return None
        builder = _Builder(self._inputs)
        for piece in self._pieces:
            inputs, outputs = (self._inputs, self._outputs) if self._is_whole else (piece.inputs, piece.outputs)
            builder.add(piece, inputs, _by_place(piece.results, "PlainAOTOutput", outputs))
        return builder.finish(builder.made.get((each, ()), builder.made.get((each, _LOCAL))) for each in self._outputs)

    def backward(self) -> AtenGraph | None:
        """From the graph's arguments, followed by the gradient of each output, to the gradient of each argument."""
        if not self._is_whole:
            return None
        piece, builder = self._pieces[0], _Builder(self._inputs)
        gradients = [(node, each.grad_of) for node, each in piece.results if type(each).__name__ == "GradAOTOutput"]
        places = range(len(self._inputs))
        builder.add(piece, self._inputs, _by_place(gradients, "PlainAOTInput", places))
        return builder.finish(builder.made.get((at, ())) for at in places) if builder.made else None

    @property
    def _is_whole(self) -> bool:
        counts = [(len(piece.inputs), len(piece.outputs)) for piece in self._pieces]
        return counts == [(len(self._inputs), len(self._outputs))]

    def _prepare(self, proceed: Callable[..., Any], module: Any, *args: Any, **kwargs: Any) -> Any:
        prepared = proceed(module, *args, **kwargs)
        if isinstance(module, fx.GraphModule):
            self._prepared.append((prepared[0], _ends(module)))
        return prepared

    def _capture(self, proceed: Callable[..., Any], state: Any, function: object) -> Any:
        captured = proceed(state, function)
        for prepared, (inputs, outputs) in self._prepared:
            if prepared is function:
                try:
                    self._pieces.append(_piece_of(captured.graph_module, inputs, outputs))
                except Exception:  # this is inside the user's compilation
                    self._pieces, self._prepared = [], []
        return captured


def _ends(module: fx.GraphModule) -> tuple[list[int], list[int]]:
    def ids(nodes: Iterable[Any]) -> list[int]:
        return [id(node.meta.get(EXAMPLE, node)) if isinstance(node, fx.Node) else 0 for node in nodes]

    outputs = module.graph.output_node().args[0]
    inputs = module.graph.find_nodes(op="placeholder")
    return ids(inputs), ids(outputs if isinstance(outputs, list | tuple) else [outputs])


def _piece_of(module: fx.GraphModule, inputs: list[int], outputs: list[int]) -> _Piece:
    """A copy, since the partitioner and Inductor go on to change the graph."""
    joint = GraphCopy.of(module)
    placeholders = {}
    for original, node in zip(module.graph.nodes, joint.graph.nodes, strict=True):
        if node.op == "placeholder":
            placeholders[node] = original.meta.get("desc")
        if original.meta.get("partitioner_tag") == "is_backward":
            node.meta |= {IS_BACKWARD: True, "nn_module_stack": original.meta.get("fwd_nn_module_stack") or {}}
        node.meta[EXAMPLE] = original.meta.get("val")
    results = zip(joint.graph.output_node().args[0], module.graph.output_node().meta["desc"], strict=True)  # type: ignore[arg-type]
    return _Piece(inputs, outputs, joint, placeholders, list(results))


def _unwrap(description: Any) -> tuple[Any, _Path]:
    """What a description of a part of a tensor subclass starts from, and the way to that part."""
    kind = type(description).__name__
    if not kind.startswith("Subclass"):
        return description, ()
    whole, path = _unwrap(description.base)
    if kind.startswith("SubclassGetAttr"):
        return whole, (*path, description.attr)
    return whole, (*path, ("size" if kind.startswith("SubclassSize") else "stride", description.idx))


def _by_place(results: list[tuple[Any, Any]], kind: str, keys: Sequence[int]) -> dict[tuple[int, _Path], Any]:
    unwrapped = ((node, *_unwrap(description)) for node, description in results if node is not None)
    return {(keys[whole.idx], path): node for node, whole, path in unwrapped if type(whole).__name__ == kind}


class _Builder:
    """Joins pieces into one graph, with only the nodes that their results need. So it writes to no input."""

    def __init__(self, inputs: list[int]) -> None:
        self.made: dict[tuple[int, _Path], Any] = {}  # by an example's id, and the way to a part of it
        self._inputs = inputs
        self._graph, self._attributes = fx.Graph(), dict[str, Any]()
        self._sources: list[InputPath | None] = []

    def add(self, piece: _Piece, inputs: list[int], results: dict[tuple[int, _Path], Any]) -> None:
        needed = {node for node in results.values() if isinstance(node, fx.Node)}
        for node in reversed(piece.joint.graph.nodes):
            if node in needed:
                needed.update(node.all_input_nodes)
        copies: dict[fx.Node, Any] = {}
        for node in (node for node in piece.joint.graph.nodes if node in needed):
            if node.op == "placeholder":
                copies[node] = self._input(piece.placeholders[node], inputs)
            elif node.op == "get_attr":
                name = f"constant_{len(self._attributes)}"
                self._attributes[name] = piece.joint.attributes[node.target]
                copies[node] = self._graph.create_node("get_attr", name)
            else:
                copies[node] = self._graph.node_copy(node, copies.__getitem__)
        self.made |= {key: copies[node] if isinstance(node, fx.Node) else node for key, node in results.items()}

    def finish(self, outputs: Iterable[Any]) -> AtenGraph:
        self._graph.output(tuple(outputs))
        bodies = {each: GraphCopy.of(each) for each in self._attributes.values() if isinstance(each, fx.GraphModule)}
        return AtenGraph(GraphCopy(self._graph, self._attributes, bodies), self._sources)

    def _input(self, description: Any, inputs: list[int]) -> Any:
        (whole, path), source = _unwrap(description), None
        if type(whole).__name__ == "PlainAOTInput":
            example = inputs[whole.idx]
            if (example, path) in self.made:
                return self.made[example, path]
            if inputs is self._inputs:
                source = InputPath(whole.idx, path)
            elif example in self._inputs:
                source = InputPath(self._inputs.index(example), path)
        elif type(whole).__name__ == "TangentAOTInput" and type(whole.output).__name__ == "PlainAOTOutput":
            source = InputPath(len(self._inputs) + whole.output.idx, path)
        self._sources.append(source)
        return self._graph.placeholder(f"input_{len(self._sources)}")
