"""The ops of one pass, and which of them made each tensor."""

import math
import weakref
from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeVar

import torch

from ..compat.graph import backward_call_number, is_inside_a_parameter, latest_node_number, running_node_number
from ..compat.tensors import base_of, is_parameter, plain, storage_id
from ..facts import Site
from ..policy.formats import format_of, is_8_bit, is_low_precision
from ..util.readback import Readback
from .masks import mark_masks
from .modules import users_locals
from .op import Node, Op, Phase, Replay, tensors_in
from .op_table import AMPLIFYING, WAIT, Kind, kind_in, rounds_to, sensitive_arguments

_T = TypeVar("_T")
UNTRACED = "a result of code that was not traced"
_RECENT = 8  # ops
_MOST_VIEWS = 8  # in a row, between two ops. Each has a node in autograd's graph, and none in ours
_SENSITIVE = (*AMPLIFYING, Kind.CHOICE)
_NO_VALUES_YET = (Kind.BLANK, Kind.COLLECTIVE)
_ONLY_MOVE_VALUES = frozenset({"_to_copy", "to", "clone", "cat", "neg"})


class OpGraph:
    """Tensors are known by their storage, weakly, so views need no code and a freed tensor is forgotten."""

    def __init__(self) -> None:
        self.nodes: list[Node] = []
        self.replay: Replay | None = None  # the one that is under way
        self.numbers = Readback()  # for listeners' measurements too, so that one wait reads all
        self.by_autograd_node: dict[int, Node] = {}  # by that node's number
        self._recomputed: dict[int, dict[int, Node]] = {}  # the same, by the backward call that ran them again
        self._writers: weakref.WeakKeyDictionary[torch.UntypedStorage, Node] = weakref.WeakKeyDictionary()
        self._weights: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet()
        self._launchers: dict[int, tuple[str, tuple[int, ...]]] = {}
        self._maybe_zeros: list[Node] = []
        self._saw_float16 = self.has_low_precision = False

    def add(self, op: Op) -> Node | None:
        """None for an op that made no values."""
        outputs = _dense(op.outputs)
        if not outputs:
            return None
        inputs, first = _dense(op.inputs), outputs[0]
        if not op.info.written and op.info.kind is not Kind.COLLECTIVE and storage_id(first) in map(storage_id, inputs):
            return None  # it has returned its argument
        parents, kind = self._sources(inputs, op), kind_in(op.info, op.args)
        updates_input = op.info.is_in_place and self.writer(first) is None
        node = self._add(op.name, kind, op.site, op.phase, outputs, parents)
        node.updates_input = updates_input
        if kind is Kind.BLANK:  # a kernel that shows no op may fill it, from the tensors that its launcher has
            launcher, values = users_locals()
            self._launchers[node.index] = launcher, self.writers(_dense(tensors_in(values)))
        node.is_random = op.draws
        if kind in _SENSITIVE:
            node.sensitive = self.writers(_dense(tensors_in(sensitive_arguments(op.info, op.args))))
        node.format = rounds_to(op.info, inputs, first)
        if op.phase is Phase.FORWARD:
            mark_masks(self.nodes, node)
            self.by_autograd_node.setdefault(latest_node_number(), node)
        elif op.phase is Phase.RECOMPUTE:
            self._recomputed.setdefault(backward_call_number(), {}).setdefault(latest_node_number(), node)
        return node

    def differentiated(self) -> Node | None:
        """In a backward pass: the op whose gradient is being computed. A view's is put down to the op that read it."""
        number = running_node_number()
        if number is None:
            return None
        # Each thread numbers its nodes from 0, so a recomputed op counts only in a backward call that is nested deeper.
        call = backward_call_number()
        tables = [table for outer, table in self._recomputed.items() if outer < call]
        for table in (*reversed(tables), self.by_autograd_node):
            for later in range(number, number + _MOST_VIEWS):
                if later in table:
                    return table[later]
        return None

    def add_unseen(
        self,
        name: str,
        site: Site,
        phase: Phase,
        inputs: Iterable[Any],
        outputs: Iterable[Any],
        since: int | None = None,
    ) -> None:
        """For code that ran out of the tracer's sight. It may have read the unread nodes from `since` on, too."""
        parents = [self.nodes[at] for at in self.writers(_dense(tensors_in(inputs)))]
        parents += [node for node in self.nodes[since:] if not node.is_read] if since is not None else []
        for output in _dense(tensors_in(outputs)):
            made = self._add(name, Kind.UNSEEN, site, phase, [output], parents)
            if phase is Phase.FORWARD:
                self.by_autograd_node[latest_node_number()] = made

    def writer(self, tensor: torch.Tensor) -> Node | None:
        """The op that last wrote to this tensor's storage."""
        return self._writers.get(tensor.untyped_storage())

    def writers(self, tensors: Iterable[torch.Tensor]) -> tuple[int, ...]:
        return tuple(dict.fromkeys(node.index for node in map(self.writer, tensors) if node is not None))

    def maker(self, tensor: torch.Tensor) -> Node | None:
        """Like `writer`, for a tensor that has its values by now, whether or not an op was seen to write them."""
        node = self.writer(tensor)
        return self._add_unseen_kernel(node, tensor) if node is not None and node.kind is Kind.BLANK else node

    def makers_of(self, results: Iterable[torch.Tensor]) -> tuple[int, ...]:
        """What came out of code that cannot be seen is put down to the ops just before it."""
        found: list[Node] = []
        for tensor in results:
            node = self.maker(tensor)
            found += self._unread(tensor) if node is None else [node]
        return tuple(dict.fromkeys(node.index for node in found))

    def survivors(self) -> list[int]:
        """The ops whose results somebody still holds."""
        return [node.index for node in self._writers.values() if node.kind not in (Kind.INPUT, Kind.BLANK)]

    def is_weight(self, tensor: torch.Tensor) -> bool:
        """Whether it shares its storage with a parameter that an op has read, as a detached one does."""
        is_own_result = type(tensor) is torch.Tensor and base_of(tensor) is tensor  # most are, and this is quicker
        if not is_own_result and is_parameter(tensor):
            self._weights.add(tensor.untyped_storage())
            return True
        return tensor.untyped_storage() in self._weights

    def is_activation(self, tensor: torch.Tensor) -> bool:
        node = self.writer(tensor)
        return node is not None and node.is_activation

    def extremes(self, node: Node) -> list[float]:
        """Its lowest and highest value, both NaN if any value is, or nothing if they were not noted. This waits."""
        return self.read()[node.extremes] if node.extremes else []

    def read(self) -> list[float]:
        """All numbers. This waits, and then knows which tensors of zeros were left as they were."""
        numbers = self.numbers.wait()
        while self._maybe_zeros:
            node = self._maybe_zeros.pop()
            if not any(numbers[node.extremes or slice(0)]):
                node.name, node.kind, node.parents = "zeros", Kind.OTHER, ()
        return numbers

    def _sources(self, inputs: list[torch.Tensor], op: Op) -> list[Node]:
        """A tensor that no op of this pass made gets a node of its own, unless it is a weight."""
        found = []
        for tensor in inputs:
            if self.is_weight(tensor):  # FSDP writes to them, and they may be packed bits
                continue
            node = self.writer(tensor)
            if node is not None and node.kind is not Kind.BLANK:
                found.append(node)
            elif format_of(tensor.dtype) is None or op.info.kind is Kind.COLLECTIVE or _is_written(tensor, op):
                continue
            elif node is not None:
                found.append(self._add_unseen_kernel(node, tensor))
            elif op.phase is Phase.FORWARD and tensor.requires_grad and is_inside_a_parameter(base_of(tensor)):
                self._weights.add(tensor.untyped_storage())
            elif op.phase is Phase.FORWARD:
                found.append(self._add("", Kind.INPUT, op.site, op.phase, [tensor], self._unread(tensor)))
                if tensor.requires_grad and not base_of(tensor).is_leaf:
                    found[-1].name, found[-1].kind = UNTRACED, Kind.UNSEEN
        return found

    def _add_unseen_kernel(self, blank: Node, tensor: torch.Tensor) -> Node:
        launcher, inputs = self._launchers.pop(blank.index, ("", ()))
        node = self._add(f"the kernel in {launcher}", Kind.UNSEEN, blank.site, blank.phase, [tensor], [])
        node.parents = tuple(at for at in inputs if at != blank.index)
        if "zeros" in blank.name and _has_extremes(tensor.dtype):
            node.extremes = node.extremes or self.numbers.add(*extremes(tensor))
            self._maybe_zeros.append(node)
        else:
            node.is_activation = any(self.nodes[at].is_activation for at in inputs)
        return node

    def _unread(self, tensor: torch.Tensor) -> list[Node]:
        return [node for node in self.nodes[-_RECENT:] if not node.is_read] if tensor.requires_grad else []

    def _add(
        self, name: str, kind: Kind, site: Site, phase: Phase, outputs: list[torch.Tensor], parents: list[Node]
    ) -> Node:
        first, is_activation = outputs[0], kind is Kind.MATMUL
        for parent in parents:
            parent.is_read, is_activation = True, is_activation or parent.is_activation
        indices = tuple(dict.fromkeys([parent.index for parent in parents]))
        node = Node(len(self.nodes), name, kind, site, phase, first.dtype, first.numel(), indices, (), is_activation)
        node.replay = self.replay
        self.nodes.append(node)
        for output in outputs:
            self._writers[output.untyped_storage()] = node
        self._saw_float16 |= first.dtype == torch.float16
        self.has_low_precision |= is_low_precision(first.dtype)
        can_overflow = self._saw_float16 or name not in _ONLY_MOVE_VALUES
        has_values = kind not in _NO_VALUES_YET or name == WAIT
        if phase is Phase.FORWARD and can_overflow and has_values and _has_extremes(first.dtype):
            node.extremes = self.numbers.add(*extremes(first))
        return node


def drawn_from(nodes: Iterable[Node]) -> set[int]:
    """Those of these nodes that depend on random numbers."""
    drawn: set[int] = set()
    for node in nodes:
        if node.is_random or not drawn.isdisjoint(node.parents):
            drawn.add(node.index)
    return drawn


def extremes(tensor: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    if tensor.is_contiguous():  # or else `aminmax` would copy it
        return torch.aminmax(tensor)
    return tensor.amin(), tensor.amax()


def walk(starts: Iterable[_T], onward: Callable[[_T], Iterable[_T]], most: float = math.inf) -> Iterator[_T]:
    """Breadth first, the starts included, for up to `most` hops."""
    level = list(dict.fromkeys(starts))
    seen = set(level)
    while level and most >= 0:
        yield from level
        level = list(dict.fromkeys(other for at in level for other in onward(at) if other not in seen))
        seen.update(level)
        most -= 1


def _has_extremes(dtype: torch.dtype) -> bool:
    """`aminmax` has no kernel for 8 bits."""
    return format_of(dtype) is not None and not is_8_bit(dtype)


def _dense(tensors: list[torch.Tensor]) -> list[torch.Tensor]:
    return [dense for dense in map(plain, tensors) if dense is not None]


def _is_written(tensor: torch.Tensor, op: Op) -> bool:
    return bool(op.info.written) and any(tensor is written for written in op.written)
