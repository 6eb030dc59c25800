"""Where the inf or NaN of an untraced step began, from the values that autograd has saved for its backward pass.

Nothing runs again. A value that was saved through hooks is never unpacked, since that could run a checkpoint's forward.
"""

import math
import re
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import torch

from ..compat.graph import function_of, node_number, nodes
from ..compat.saved import has_empty_output, output_count, output_dtype, saved_exponent, saved_tensors, shows_hooks
from ..compat.tensors import plain
from ..facts import Key, Origin, Site
from ..trace.graph import OpGraph, extremes
from ..trace.op import Node
from ..trace.op_table import users_name
from .model.inventory import Inventory

_MOST_SUSPECTS = 3  # more than these say nothing
_RESULTS = ("result", "result0", "output")
_INPUTS = ("self", "other", "input", "mat1", "mat2", "target", "tensor1", "tensor2", "query", "key", "value")

_Ends = tuple[float, float]  # a tensor's lowest and highest value
# For ops that save their input and not their result: whether that input lies where the result is not finite.
_OUTSIDE_DOMAIN: dict[str, Callable[[float, float], bool]] = {
    **dict.fromkeys(("log", "log2", "log10"), lambda low, high: low <= 0),
    **dict.fromkeys(("acos", "asin"), lambda low, high: max(-low, high) > 1),
    "log1p": lambda low, high: low <= -1,
    "atanh": lambda low, high: max(-low, high) >= 1,
    "logit": lambda low, high: low <= 0 or high >= 1,
}
_ONLY_OVERFLOW = frozenset({"exp", "exp2", "expm1", "sinh", "cosh"})  # from finite values they make inf, and never NaN
# They can make inf or NaN of ordinary values, in any dtype. In float16, so can all other arithmetic.
_RISKY = _ONLY_OVERFLOW | {"pow", "sqrt", "rsqrt", "reciprocal", "softmax", "log_softmax", "prod", "cumprod", "acosh"}
_ONLY_ADD = frozenset({"add", "sub", "sum", "mean", "cast"})  # of finite values, they need 1e38 to overflow
_HARMLESS_POWERS = (1, 2, 3, 4)
_ONLY_MOVE = re.compile(
    "view|reshape|expand|squeeze|^t$|transpose|permute|slice|select|split|unbind|cat|stack|clone|alias|index|gather|"
    "embedding|neg|abs|relu|tanh|sigmoid|where|clamp|max|min|repeat|flip|roll"
)


class _TracedOp(NamedTuple):
    name: str
    module: Key | None
    line: str

    @classmethod
    def of(cls, op: Node) -> "_TracedOp":
        module = op.site.module
        return cls(users_name(op.name), None if module is None else module.key, op.site.line)


class PassLayout:
    """The op behind each node of a traced pass, by its distance from the loss. Later passes mostly have the same."""

    def __init__(self) -> None:
        self._nodes: dict[int, tuple[str, _TracedOp | None]] = {}  # each with the node's own name

    def learn(self, loss: torch.Tensor, graph: OpGraph) -> None:
        self._nodes, last = {}, node_number(loss.grad_fn)
        for node in _operations(loss):
            op = graph.by_autograd_node.get(node_number(node))
            self._nodes[last - node_number(node)] = node.name(), None if op is None else _TracedOp.of(op)

    def ops_in(self, loss: torch.Tensor) -> dict[Any, _TracedOp]:
        """By node, from the loss back for as long as the two graphs agree."""
        ops, last = {}, node_number(loss.grad_fn)
        for node in _operations(loss):
            name, op = self._nodes.get(last - node_number(node), ("", None))
            if name != node.name():
                break
            if op:
                ops[node] = op
        return ops


def saved_origin(loss: torch.Tensor, value: float, layout: PassLayout, inventory: Inventory) -> Origin | None:
    """For a loss that is not finite. This waits for the device."""
    if not shows_hooks():
        return None
    names = inventory.modules.names
    by_key = {named.key: named for named in names.values()}
    owners = {id(p): names[id(module)] for module in inventory.all_modules() for p in module.parameters(recurse=False)}
    search = _Search(loss, value)
    known = layout.ops_in(loss)

    def site_of(node: Any) -> Site:
        if node in known:
            return Site(by_key.get(known[node].module or (None, "")), known[node].line)
        leaves = (getattr(child, "variable", None) for each in _and_parents(node) for child in _children(each))
        return Site(next((owners[id(leaf)] for leaf in leaves if id(leaf) in owners), None), "")

    if search.first_bad in search.given_bad_values:
        return Origin("", site_of(search.first_bad))
    suspects = search.suspects()
    if regions := [node for node in suspects if node in search.regions]:
        return Origin(f"one in {search.regions[regions[0]]}", site_of(regions[0]), is_certain=False)
    ops = list(dict.fromkeys(known[node].name if node in known else _op_name(node) for node in suspects))
    if not 0 < len(ops) <= _MOST_SUSPECTS:
        return None
    return Origin(" or ".join(ops), site_of(suspects[0]), is_certain=len(suspects) == 1)


class _Search:
    """Goes upstream from the loss, and stops wherever a saved value shows that a node's result was finite."""

    def __init__(self, loss: torch.Tensor, value: float) -> None:
        self.first_bad: Any = loss.grad_fn  # the earliest node whose result is known to be bad
        self.given_bad_values: set[Any] = set()  # by a tensor without a gradient, such as the batch
        self.regions: dict[Any, str] = {}  # nodes that cannot be seen into
        self._results: dict[Any, _Ends] = {loss.grad_fn: (value, abs(value))}
        self._outside_domain: dict[Any, bool] = {}
        self._inputs_seen: set[Any] = set()  # the nodes of which a saved input could be read
        reached = {loss.grad_fn}
        for node in _operations(loss):
            if node not in reached or self._is_finite(node):
                continue
            self._read(node)
            if self._is_finite(node):
                continue
            reached.update(_children(node))
            if node in self._results or self._outside_domain.get(node) or node in self.given_bad_values:
                self.first_bad = node

    def suspects(self) -> list[Any]:
        """The earliest bad node and those before it, back to finite values, less all that cannot have done it."""
        if self._outside_domain.get(self.first_bad):
            return [self.first_bad]
        stretch: set[Any] = set()
        waiting = [self.first_bad]
        while waiting:
            node = waiting.pop()
            if node not in stretch and not self._is_finite(node) and not hasattr(node, "variable"):
                stretch.add(node)
                waiting += _children(node)
        if len(stretch) == 1 and self.first_bad in self._results and not _ONLY_MOVE.search(_op_name(self.first_bad)):
            return [self.first_bad]
        risky = [node for node in stretch if self._may_have_done_it(node)]
        return sorted(risky or self._by_elimination(stretch), key=node_number, reverse=True)

    def _by_elimination(self, stretch: set[Any]) -> list[Any]:
        """Where only finite values came in, an op that computes has done it, such as a loss with no label."""
        takes_constants = (node for node in stretch if len(_children(node)) < len(node.next_functions))
        if not self._inputs_seen.issuperset(takes_constants):
            return []
        return [node for node in stretch if _op_name(node) not in _ONLY_ADD and not _ONLY_MOVE.search(_op_name(node))]

    def _may_have_done_it(self, node: Any) -> bool:
        name = _op_name(node)
        if name in _ONLY_OVERFLOW and node in self._results:
            return not math.isnan(self._results[node][1])
        is_float16_arithmetic = output_dtype(node) == torch.float16 and not _ONLY_MOVE.search(name)
        is_risky = name in _RISKY and not (name == "pow" and saved_exponent(node) in _HARMLESS_POWERS)
        return node in self.regions or is_risky or is_float16_arithmetic

    def _is_finite(self, node: Any) -> bool:
        """Minus infinity passes, as masks hold it, unless a logarithm or a division has made it."""
        if node not in self._results:
            return False
        lowest, highest = self._results[node]
        return highest < math.inf and (lowest > -math.inf or _op_name(node) not in (*_OUTSIDE_DOMAIN, "div"))

    def _read(self, node: Any) -> None:
        function, saved = function_of(node), saved_tensors(node)
        if function is not None:  # what it has saved may be anything, even memory that was never written
            self.regions[node] = _region_name(function.__name__)
        elif saved is None:
            self.regions[node] = "a part whose saved tensors go through hooks, as a checkpoint's do"
        else:
            for name, tensor in saved.items():
                self._read_saved(node, name, tensor)
            if _op_name(node) == "mean" and any(map(has_empty_output, _children(node))):
                self._outside_domain[node] = not has_empty_output(node)

    def _read_saved(self, node: Any, name: str, tensor: torch.Tensor) -> None:
        values = plain(tensor)  # this rank's part: an op on a DTensor could make a collective call
        if name not in (*_RESULTS, *_INPUTS) or values is None or (ends := _ends(values)) is None:
            return
        if name in _RESULTS:
            self._results.setdefault(node, ends)
            return
        self._inputs_seen.add(node)
        if tensor.grad_fn is not None:
            is_only_result = output_count(tensor.grad_fn) == 1  # or else another may be bad, as after a split
            if is_only_result or not ends[1] < math.inf:
                self._results[tensor.grad_fn] = ends
        elif not ends[1] < math.inf:
            self.given_bad_values.add(node)
        op = _op_name(node)
        if name == "self" and op in _OUTSIDE_DOMAIN:
            self._outside_domain[node] = _OUTSIDE_DOMAIN[op](*ends)
        elif name == "other" and op == "div":
            self._outside_domain[node] = not values.all()


def _ends(values: torch.Tensor) -> _Ends | None:
    if values.is_complex() or values.itemsize == 1 or not values.untyped_storage().size():
        return None  # FSDP frees the storage under a saved weight
    low, high = extremes(values.detach())
    return float(low), float(high)


def _operations(loss: torch.Tensor) -> Iterable[Any]:
    return (node for node in nodes([loss]) if not hasattr(node, "variable"))


def _children(node: Any) -> list[Any]:
    return [child for child, _ in node.next_functions if child is not None]


def _and_parents(node: Any) -> list[Any]:
    """A weight comes to its op through a cast and a transpose."""
    near = [node, *_children(node)]
    return near + [each for child in near[1:] for each in _children(child)]


def _op_name(node: Any) -> str:
    """`log_softmax` for `LogSoftmaxBackward0`."""
    words = re.sub(r"(?<=[a-z0-9])(?=[A-Z])", "_", node.name().partition("Backward")[0])
    return users_name(words.lower().replace("log1_p", "log1p"))


def _region_name(function: str) -> str:
    if function.startswith("Compiled"):
        return "compiled code"
    return "a checkpointed part" if "Checkpoint" in function else function
