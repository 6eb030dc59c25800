"""Copies of dynamo's graphs, and what kind of thing each of their nodes calls."""

import builtins
import functools
import math
import operator
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from types import FunctionType, MethodDescriptorType, WrapperDescriptorType
from typing import Any

import torch
from torch import fx

from .distributed import is_distributed_tensor
from .patching import Lifetime

_core: Any = torch._C
EXAMPLE = "example_value"  # in a node's `meta`: the fake of its result
_KEPT = ("nn_module_stack", "stack_trace", EXAMPLE)
_BINDINGS = ("_VariableFunctions", "_nn", "_linalg", "_fft", "_special")  # ATen's ops, as torch._C has them
# Where torch wraps its ops in Python. A function's own globals tell its home, since `functools.wraps` copies names.
_FRONT_ENDS = ("torch.functional", "torch.nn.functional", "torch._tensor", "torch._jit_internal")
_ON_NUMBERS = ("sym_", "_sym_", "_check", "_assert")  # prefixes of functions in torch/__init__.py
_QUESTIONS = ("is_", "get_")  # prefixes of functions in torch._C that only read torch's state
_BUILTINS = "abs bool divmod float getattr int len list max min pow range round slice sum tuple".split()  # noqa: SIM905
_WITH_EFFECTS = frozenset({"_print", "backward", "_backward", "record_stream", "retain_grad", "set_data", "call"})
_CONVERSIONS = frozenset(
    {"bfloat16", "bool", "byte", "char", "cpu", "cuda", "double", "float", "half", "int", "long", "short", "xpu"}
    | {"type", "new", "new_tensor", "nelement", "ndimension", "element_size", "unique"}
)


@dataclass(eq=False)
class GraphCopy:
    """A graph that no backend will change, with the graphs that its higher-order ops are given."""

    graph: fx.Graph
    attributes: dict[str, Any]
    bodies: dict[fx.GraphModule, "GraphCopy"] = field(default_factory=dict)

    @classmethod
    def of(cls, module: fx.GraphModule) -> "GraphCopy":
        graph = fx.Graph()
        graph.output(graph.graph_copy(module.graph, {}))
        names = (node.target for node in graph.nodes if node.op in ("get_attr", "call_module"))
        return cls.around(graph, {name: attribute(module, name) for name in names})

    @classmethod
    def around(cls, graph: fx.Graph, attributes: dict[str, Any]) -> "GraphCopy":
        for node in graph.nodes:
            node.meta = {key: node.meta[key] for key in _KEPT if node.meta.get(key) is not None}
        bodies = {each: cls.of(each) for each in attributes.values() if isinstance(each, fx.GraphModule)}
        return cls(graph, attributes, bodies)

    def bodies_of(self, node: fx.Node) -> list["GraphCopy"]:
        given = (self.attributes.get(str(each.target)) for each in node.all_input_nodes if each.op == "get_attr")
        return [self.bodies[each] for each in given if isinstance(each, fx.GraphModule)]

    def all_nodes(self) -> Iterator[fx.Node]:
        yield from self.graph.nodes
        for body in self.bodies.values():
            yield from body.all_nodes()


def attribute(owner: object, path: str) -> Any:
    return functools.reduce(getattr, path.split("."), owner)


def example_tensors(node: fx.Node) -> list[torch.Tensor]:
    """The fakes that stood for its results while the graph was made."""
    found: list[Any] = []
    fx.node.map_aggregate(node.meta.get(EXAMPLE), found.append)
    return [each for each in found if isinstance(each, torch.Tensor)]


def example_storage(example: torch.Tensor) -> int | None:
    """Equal for fakes that are views of each other."""
    example = getattr(example, "_local_tensor", example)
    return _core._storage_address(example) if _core._has_storage(example) else None


def is_view(example: torch.Tensor) -> bool:
    return example._is_view()


def was_written(example: torch.Tensor) -> bool:
    return example.is_inference() or example._version > 0


def has_own_dispatch(cls: type[torch.Tensor]) -> bool:
    """Whether each op on such a tensor runs a library's Python. torch's distributed tensors do not count."""
    is_torchs = cls is torch._subclasses.FakeTensor or is_distributed_tensor(cls)
    return not is_torchs and cls.__torch_dispatch__ is not torch.Tensor.__torch_dispatch__


def op_namespace(target: object) -> str:
    """Of something from `torch.ops`; empty for anything else."""
    if isinstance(target, torch._ops.OpOverload):
        return str(target.namespace)
    return target._qualified_op_name.partition("::")[0] if isinstance(target, torch._ops.OpOverloadPacket) else ""


def op_name(target: Any) -> str:
    """As in `mylib::attention`."""
    return str(getattr(target, "overloadpacket", target)._qualified_op_name)


def declares_writes(target: Any) -> bool:
    """Of something from `torch.ops`."""
    is_packet = isinstance(target, torch._ops.OpOverloadPacket)
    overloads = [getattr(target, name) for name in target.overloads()] if is_packet else [target]
    return any(each._schema.is_mutable for each in overloads)


def in_aten(target: Any) -> Callable[..., Any] | None:
    """For one of the primitives that Inductor breaks ops into: the same in ATen's ops."""
    if target is torch.ops.prims.convert_element_type.default:
        return lambda tensor, dtype: torch.ops.aten._to_copy.default(tensor, dtype=dtype)
    return getattr(target, "impl_aten", None)


def only_computes(target: Any) -> bool:
    """Whether it is one of ATen's ops, torch's own front end to those, arithmetic on sizes, or a look at a flag."""
    name = getattr(target, "__name__", "")
    if name.partition(".")[0] in _WITH_EFFECTS:
        return False
    if namespace := op_namespace(target):
        return namespace == "aten" or (namespace == "prims" and in_aten(target) is not None)
    if isinstance(target, FunctionType):
        home = target.__globals__.get("__name__")
        if home == "torch":
            return bool(name.startswith(_ON_NUMBERS))
        return home in _FRONT_ENDS and not _calls_a_replaced_op(target)
    homes = [operator, math, *(getattr(_core, each) for each in _BINDINGS)]
    if name in _BUILTINS:
        homes.append(builtins)
    if name.lstrip("_").startswith(_QUESTIONS):
        homes.append(_core)
    harmless = (torch.Size, torch.Tensor, _core._log_api_usage_once, _core._autograd._get_data_attr)
    return any(getattr(home, name, None) is target for home in homes) or any(each is target for each in harmless)


def computing_method(name: str) -> Callable[..., Any] | None:
    """A tensor's method, if it only computes and nobody has replaced it."""
    is_operator = name.startswith("__") and name.endswith("__")
    if name in _WITH_EFFECTS or not (is_operator or name in _CONVERSIONS or hasattr(torch.ops.aten, name)):
        return None
    method = getattr(torch.Tensor, name, None)
    return method if isinstance(method, MethodDescriptorType | WrapperDescriptorType) or only_computes(method) else None


def _calls_a_replaced_op(function: FunctionType) -> bool:
    """Libraries put their own attention in torch.nn.functional, where `multi_head_attention_forward` looks it up."""
    names = function.__code__.co_names
    found = ((name, scope.get(name)) for name in names for scope in (function.__globals__, vars(torch)))
    ops = (value for name, value in found if isinstance(value, FunctionType) and hasattr(torch.ops.aten, name))
    return any(op.__globals__.get("__name__") not in (*_FRONT_ENDS, "torch") for op in ops)


def enters_autocast(target: object) -> bool:
    return target is torch.amp.autocast_mode._enter_autocast


def chooses_attention(target: object) -> bool:
    return target is torch.nn.attention._sdpa_kernel or target is torch.nn.attention._backend_from_string


def sets_restorable_state(target: object) -> bool:
    """Whether it enters or leaves a block of autocast, of grad mode or of `sdpa_kernel`."""
    if target is torch.amp.autocast_mode._exit_autocast or target is _core._set_grad_enabled:
        return True
    return enters_autocast(target) or chooses_attention(target)


def restore_attention_backends(during: Lifetime) -> None:
    backends = torch.nn.attention._cur_sdpa_kernel_backends()
    during.on_close(_core._set_sdp_priority_order, _core._get_sdp_priority_order())
    during.on_close(torch.nn.attention._sdpa_kernel, backends)
