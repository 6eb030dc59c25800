"""How much memory a second run of a compiled graph may take. Each op's share is worked out before the op runs.

A replay runs just before the real graph. So what the real one is about to take anyway is free for it, and only what
goes beyond that raises the step's peak.
"""

import functools
import math
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import sympy  # type: ignore[import-untyped]
import torch
from torch import fx

from ..compat.compiler import higher_order_name, name_of
from ..compat.dispatch import hidden_from_modes
from ..compat.fx_graphs import EXAMPLE, GraphCopy, example_tensors, is_view, only_computes
from ..compat.tensors import local
from ..errors import CannotCheck
from ..policy.formats import is_16_bit
from ..util.memory import allocated_bytes, free_host_memory
from .op import flat, tensors_in
from .op_table import OpInfo
from .seal import CHECKPOINT, FUNCTION, OPENED

# Watching may add 64 MB to a step, or 2% of its peak. The shadow takes the other half of each.
_SPARE_BYTES = 32 << 20
_SPARE_SHARE = 0.01
NO_ROOM = "whose second run would add over 64 MB and 2% to the step's memory"
# No compiler fuses these away, so their operands and results are in memory in the real run too.
_LAYERS = ("linear", "matmul", "mm", "bmm", "addmm", "baddbmm", "einsum", "conv", "_scaled_", "_grouped_", "scaled_dot")


class OverBudget(CannotCheck):
    """An op of a second run has no room."""


class Footprint:
    """A lower bound on the memory that a compiled graph takes beyond its inputs, as a formula in its sizes."""

    def __init__(self, copy: GraphCopy) -> None:
        inputs = copy.graph.find_nodes(op="placeholder")
        sizes = {at: node.meta.get(EXAMPLE) for at, node in enumerate(inputs)}
        self._symbols = {at: size.node.expr for at, size in sizes.items() if isinstance(size, torch.SymInt)}
        self._at_once: set[Any] = set()  # each of these is held at one time
        self._saved = self._add_graph(copy)
        self._gradients = _bytes(each for node in inputs for each in example_tensors(node) if each.requires_grad)

    def of_step(self, args: Sequence[Any], *, trains: bool) -> int:
        """At its peak, in the forward or the backward pass."""
        bounds = (*self._at_once, self._saved, self._gradients if trains else 0)
        return max(self._evaluate(each, args) for each in bounds)

    def freed_by_backward(self, args: Sequence[Any]) -> int:
        return max(0, self._evaluate(self._saved - self._gradients, args))

    def _add_graph(self, copy: GraphCopy) -> Any:
        """Returns what it saves for the backward pass, which is about the results of its layers."""
        saved = 0
        for node in copy.graph.nodes:
            results, higher_order = example_tensors(node), higher_order_name(node.target)
            if higher_order in OPENED:
                inside = self._add_graph(copy.bodies_of(node)[0])
                self._at_once.add(inside)
                if higher_order == FUNCTION:
                    saved += _bytes(each for each in results if each.requires_grad)
                elif higher_order != CHECKPOINT:
                    saved += inside
            elif _is_layer(node):
                operands = (each for each in node.all_input_nodes if each.op.startswith("call_"))
                made = [each for operand in operands for each in example_tensors(operand) if not is_view(each)]
                self._at_once.add(_bytes(results) + _bytes(made) + _cast_weights(node, results))
                saved += _bytes(each for each in results if each.requires_grad)
        return saved

    def _evaluate(self, formula: Any, args: Sequence[Any]) -> int:
        if isinstance(formula, int):
            return formula
        known = {symbol: sympy.Integer(args[at]) for at, symbol in self._symbols.items()}
        value = sympy.sympify(formula.xreplace(known))
        return int(value) if value.is_number else 0


def _is_layer(node: fx.Node) -> bool:
    """Or a kernel that no compiler sees into."""
    if not node.op.startswith("call_"):
        return False
    return name_of(node).startswith(_LAYERS) or (node.op == "call_function" and not only_computes(node.target))


def _cast_weights(layer: fx.Node, results: list[torch.Tensor]) -> Any:
    """The bytes of the 16-bit copies that autocast makes of a layer's float32 inputs."""
    if not results or not is_16_bit(results[0].dtype) or not name_of(layer).startswith(_LAYERS):
        return 0
    given = (each for node in layer.all_input_nodes if node.op == "placeholder" for each in example_tensors(node))
    return _bytes((each for each in given if each.dtype == torch.float32), results[0].dtype)


def _bytes(examples: Iterable[torch.Tensor], dtype: torch.dtype | None = None) -> Any:
    """A number, or a formula if a size is dynamic. It puts no guard on the sizes."""
    total = 0
    for example in map(local, examples):
        sizes = (size.node.expr if isinstance(size, torch.SymInt) else size for size in example.shape)
        total += math.prod(sizes) * (dtype or example.dtype).itemsize
    return total


class ReplayBudget:
    """The room that one second run has. With `anyway` None, as in a full comparison, that is whatever is free."""

    def __init__(self, anyway: int | None, devices: Iterable[torch.device]) -> None:
        self._anyway, self._devices = anyway, set(devices)
        self._room: float = _SPARE_BYTES + (anyway or 0)
        self._has_asked = False

    def allows(self, size: int) -> bool:
        if size > self._room and not self._has_asked:  # asking takes time, and most graphs never need it
            self._has_asked = True
            self._room = max(self._room, self._largest_room())
        return size <= self._room

    def _largest_room(self) -> float:
        if self._anyway is None:  # a device raises when it is full, but the host ends the process
            return free_host_memory() / 2 if all(each.type == "cpu" for each in self._devices) else math.inf
        peak = self._anyway + max(map(allocated_bytes, self._devices), default=0)
        return self._anyway + _SPARE_SHARE * peak


class Layout(NamedTuple):
    """A tensor without its values."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype


def result_bytes(func: Any, info: OpInfo, args: tuple[Any, ...], kwargs: dict[str, Any]) -> int:
    """What an op is about to allocate."""
    if info.written or not ("device" in info.arguments or tensors_in(args)):
        return 0
    try:
        return _run_on_meta(func, *_describe_call(info, args, kwargs))[1]
    except Exception:  # the size depends on the values, as with `nonzero`
        return sum(each.numel() * each.itemsize for each in tensors_in(args))


def result_layouts(func: Any, info: OpInfo, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Layout]:
    try:
        return _run_on_meta(func, *_describe_call(info, args, kwargs))[0]
    except Exception as error:
        raise OverBudget(f"an op {NO_ROOM}") from error


def _describe_call(info: OpInfo, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, Any]:
    if "device" in info.arguments[len(args) :]:
        kwargs = {**kwargs, "device": torch.device("meta")}
    return _describe(args), tuple((key, _describe(each)) for key, each in kwargs.items())


def _describe(value: Any) -> Any:
    if isinstance(value, torch.Tensor):
        return Layout(tuple(value.shape), value.stride(), value.dtype)
    if isinstance(value, list | tuple):
        return tuple(map(_describe, value))
    return torch.device("meta") if isinstance(value, torch.device) else value


@functools.lru_cache(4096)
def _run_on_meta(func: Any, args: tuple[Any, ...], kwargs: tuple[tuple[str, Any], ...]) -> tuple[list[Layout], int]:
    """On tensors that have no memory. Returns the op's results, and the bytes of those that are new."""

    def build(value: Any) -> Any:
        if isinstance(value, Layout):
            return torch.empty_strided(value.shape, value.strides, dtype=value.dtype, device="meta")
        return list(map(build, value)) if isinstance(value, tuple) else value

    with hidden_from_modes():
        given = build(args)
        results = tensors_in(flat(func(*given, **{key: build(each) for key, each in kwargs})))
        new = {each.untyped_storage() for each in results} - {each.untyped_storage() for each in tensors_in(given)}
        return list(map(_describe, results)), sum(storage.nbytes() for storage in new)
