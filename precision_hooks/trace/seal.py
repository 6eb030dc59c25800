"""Which nodes of a compiled graph may run a second time. That is decided once, as the graph is compiled.

Only torch's own ops may, and blocks whose state can be put back. So no Triton kernel, custom op, collective or Python
of anybody's does, whatever library it is from.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from torch import fx, nn

from ..compat import fx_graphs
from ..compat.compiler import higher_order_name, name_of
from ..compat.fx_graphs import EXAMPLE, GraphCopy, example_storage, example_tensors, op_name, op_namespace, was_written
from .op_table import FLEX, WAIT

AT_A_COLLECTIVE = "a collective"
FUNCTION = "autograd_function_apply"
CHECKPOINT = "tag_activation_checkpoint"
OPENED = frozenset({FUNCTION, CHECKPOINT, "wrap", "invoke_subgraph", "cond"})  # their bodies are sealed node by node
_COLLECTIVES = ("c10d", "_c10d_functional", "_dtensor", "fsdp", "symm_mem")  # prefixes of namespaces


class Ruling(NamedTuple):
    """What a replay does with one node. Storages are numbers that are equal for views of each other."""

    function: Callable[..., Any] | None  # None if the node may not run, or if it calls nothing
    refusal: str  # why it may not
    storages: frozenset[int]  # of its results
    may_write: frozenset[int]  # these hold stale values from here on, if it does not run
    matters: bool  # it makes or writes a tensor
    sets_state: bool = False  # it is Python that is called for an effect alone, on which any later node may depend


@dataclass(eq=False)
class Seal:
    """The ruling on each node of a graph and of its bodies."""

    copy: GraphCopy
    rulings: dict[fx.Node, Ruling] = field(default_factory=dict)
    written: frozenset[int] = frozenset()  # the placeholders that it changes in place, by their place
    has_python: bool = False  # some refusals would not hold for the ATen graph that is traced from it
    has_flex: bool = False
    enters_autocast: bool = False
    chooses_attention: bool = False

    @classmethod
    def of(cls, copy: GraphCopy) -> "Seal":
        """Drops the graph's fake tensors, which have served their purpose."""
        seal = cls(copy)
        seal._rule_on_graph(copy)
        inputs = map(example_tensors, copy.graph.find_nodes(op="placeholder"))
        seal.written = frozenset(at for at, examples in enumerate(inputs) if any(map(was_written, examples)))
        for node in copy.all_nodes():
            node.meta.pop(EXAMPLE, None)
        return seal

    def refusal(self, copy: GraphCopy | None = None) -> str:
        """Why the graph, or one of its bodies, cannot run whole. Empty if it can."""
        rulings = (self.rulings[node] for node in (copy or self.copy).all_nodes())
        return next((each.refusal for each in rulings if each.refusal and (each.matters or each.sets_state)), "")

    def _rule_on_graph(self, copy: GraphCopy) -> None:
        for body in copy.bodies.values():
            self._rule_on_graph(body)
        for node in copy.graph.nodes:
            self.rulings[node] = self._rule_on(node, copy)

    def _rule_on(self, node: fx.Node, copy: GraphCopy) -> Ruling:
        results = example_tensors(node)
        storages = _storages(results)
        if not node.op.startswith("call_"):
            return Ruling(None, "", storages, frozenset(), matters=False)
        inputs = [example for each in node.all_input_nodes for example in example_tensors(each)]
        # A kernel that torch cannot see into leaves no trace of its writes.
        any_input = _storages([each for each in inputs if not isinstance(each, nn.Parameter)])
        may_write = _storages(list(filter(was_written, inputs)))
        function, refusal, is_python = None, "", False
        target, higher_order = node.target, higher_order_name(node.target)
        subclasses = [type(each) for each in (*inputs, *results) if fx_graphs.has_own_dispatch(type(each))]
        if subclasses and higher_order not in OPENED:
            refusal, is_python = f"an op on a {subclasses[0].__name__}, whose Python must not run twice", True
        elif higher_order:
            function, refusal = target, self._refusal_of_higher_order(node, higher_order, copy)
            if "triton" in higher_order and not results:
                may_write = any_input
        elif allowed := self._allowed_function(node):
            function = allowed
        elif op_namespace(target):
            is_collective = op_namespace(target).startswith(_COLLECTIVES)
            refusal = AT_A_COLLECTIVE if is_collective else f"{op_name(target)}, which must not run twice"
            may_write = any_input if fx_graphs.declares_writes(target) else frozenset()
        else:
            refusal, is_python = f"{_python_name(node)}, whose Python must not run twice", True
            may_write = any_input
        self.has_python |= is_python
        sets_state = is_python and not (inputs or results or node.users)
        matters = bool(results or may_write)
        return Ruling(None if refusal else function, refusal, storages, may_write, matters, sets_state)  # type: ignore[arg-type]

    def _refusal_of_higher_order(self, node: fx.Node, name: str, copy: GraphCopy) -> str:
        if name == FLEX.name:  # its bodies run under vmap, and in the shadow too
            self.has_flex = True
            rulings = (self.rulings[each] for body in copy.bodies_of(node) for each in body.all_nodes())
            return next((each.refusal for each in rulings if each.refusal), "")
        if name in OPENED:
            return ""
        return "a Triton kernel, which must not run twice" if "triton" in name else f"{name}, which is not replayed"

    def _allowed_function(self, node: fx.Node) -> Callable[..., Any] | None:
        target: Any = node.target
        if node.op == "call_method":
            owner: Any = node.args[0]
            is_on_tensor = isinstance(owner, fx.Node) and hasattr(owner.meta.get(EXAMPLE), "requires_grad")
            return fx_graphs.computing_method(target) if is_on_tensor else None
        if node.op == "call_module":
            return None
        if fx_graphs.sets_restorable_state(target):
            self.enters_autocast |= fx_graphs.enters_autocast(target)
            self.chooses_attention |= fx_graphs.chooses_attention(target)
            return target  # type: ignore[no-any-return]
        if op_namespace(target) == "prims":
            return fx_graphs.in_aten(target)
        is_wait = bool(op_namespace(target)) and op_name(target) == WAIT  # for a collective from before the graph
        return target if is_wait or fx_graphs.only_computes(target) else None


def _storages(examples: list[Any]) -> frozenset[int]:
    return frozenset(storage for storage in map(example_storage, examples) if storage is not None)


def _python_name(node: fx.Node) -> str:
    name = name_of(node)
    return "an autograd Function" if name == "trampoline_autograd_apply" else f"{name}()"
