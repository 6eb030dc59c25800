"""Runs each op again on shadows, and records a graph of the ops with how far each result is from float32's."""

import threading
from dataclasses import dataclass

import torch

from ..compat.tensors import plain, storage_id
from ..facts import Site
from ..policy.precision import HALF
from ..trace.op_table import Role, Spec, role_in, sensitive_arguments, spec_of, tensors_in
from ..trace.tracer import Op
from .measure import Numbers, extremes, measure
from .memory import is_out_of_memory
from .places import Places
from .sampling import FULL, Budget
from .second_call import SecondCall, is_weight
from .store import Store, can_shadow, wide

_RECENT = 8  # ops
_NOWHERE = Site(None, "")


@dataclass(slots=True)
class Node:
    """One op. The slices are places in the shadow's `numbers`."""

    op: str
    role: Role
    site: Site
    dtype: torch.dtype
    parents: tuple[int, ...]
    is_activation: bool  # a layer lies upstream
    sensitive: tuple[int, ...] = ()  # the parents whose digits it needs
    reading: slice | None = None
    values: int = 0  # how many the reading covers
    input_readings: tuple[slice, ...] = ()
    extremes: slice | None = None
    is_fair: bool = False  # it was measured, and no activation that it read had lost its shadow
    is_read: bool = False


class Shadow:
    """It does nothing until an op has a 16-bit result. It never writes to a real tensor, and keeps none alive."""

    def __init__(self, places: Places, budget: Budget) -> None:
        self.places, self.budget = places, budget
        self.store, self.numbers = Store(budget.held), Numbers()
        self.nodes: list[Node] = []
        self.in_backward = False
        self.refused: set[str] = set()  # ops that would not run in float32
        self.met_subclasses = False
        self.device_type = "cpu"
        self._saw_float16 = False
        self._ahead: dict[int, SecondCall | None] = {}  # by thread, for an in-place op that has yet to run

    def before_op(self, op: Op) -> None:
        spec = spec_of(op.name, op.function)
        if spec.is_in_place:
            self._ahead[threading.get_ident()] = None
            if isinstance(target := op.args[0], torch.Tensor) and (self.nodes or target.dtype in HALF):
                self._ahead[threading.get_ident()] = self._call_again(op, spec, [target])

    def after_op(self, op: Op) -> None:
        results = tensors_in(op.result if isinstance(op.result, tuple) else (op.result,))
        if not self.nodes and not any(tensor.dtype in HALF for tensor in results):
            return
        spec = spec_of(op.name, op.function)
        if not spec.makes_values:
            return
        inputs = _dense(tensors_in((*op.args, *op.kwargs.values()))) if spec.reads_values else []
        if spec.written or "::" in spec.name:
            given = spec.named(op.args, op.kwargs)
            written = given if spec.name.startswith("c10d::") else spec.written  # collectives do not declare it
            results = tensors_in(given.get(name) for name in written) + results * (not spec.is_in_place)
        elif results and (first := plain(results[0])) is not None and storage_id(first) in map(storage_id, inputs):
            return  # it has returned its argument
        if not (outputs := _dense(results)):
            return
        call = self._ahead.pop(threading.get_ident(), None) if spec.is_in_place else self._call_again(op, spec, results)
        node = self._add_node(op, spec, inputs, outputs)
        if call is None:
            for output in outputs:
                self.store.forget(output)
        else:
            self._keep(call, node)
        if not outputs[0].is_cpu:
            self.device_type = outputs[0].device.type
        self._saw_float16 |= node.dtype == torch.float16
        has_range = self._saw_float16 or (self.budget is FULL and node.role is Role.LAYER)
        if has_range and node.dtype.is_floating_point and node.dtype.itemsize > 1 and not self.in_backward:
            node.extremes = None if "::" in spec.name else extremes(self.numbers, outputs[0])

    def writers(self, tensors: list[torch.Tensor]) -> tuple[int, ...]:
        """The ops that made these. What came out of code that we cannot see is put down to the ops just before it."""
        found = []
        for tensor in tensors:
            if (writer := self.store.writer(tensor)) is not None:
                found.append(writer)
            elif tensor.requires_grad and not self.in_backward and not is_weight(tensor):
                recent = range(max(0, len(self.nodes) - _RECENT), len(self.nodes))
                found += [number for number in recent if not self.nodes[number].is_read]
        return tuple(dict.fromkeys(found))

    def _add_node(self, op: Op, spec: Spec, inputs: list[torch.Tensor], outputs: list[torch.Tensor]) -> Node:
        parents, role = self.writers(inputs), role_in(spec, op.args)
        is_activation = role is Role.LAYER or any(self.nodes[parent].is_activation for parent in parents)
        site = _NOWHERE if self.in_backward else self.places.site()
        node = Node(spec.name, role, site, outputs[0].dtype, parents, is_activation)
        if role in (Role.AMPLIFIER, Role.CHOICE):
            node.sensitive = self.writers(_dense(tensors_in(sensitive_arguments(spec, op.args))))
        for parent in parents:
            self.nodes[parent].is_read = True
        for output in outputs:
            self.store.note_writer(output, len(self.nodes))
        self.nodes.append(node)
        return node

    def _keep(self, call: SecondCall, node: Node) -> None:
        node.input_readings, node.is_fair = call.input_readings, call.is_fair
        for at, (real, shadow) in enumerate(zip(call.reals, call.shadows, strict=False)):
            if plain(real) is not real or not can_shadow(real):
                continue
            if shadow.shape != real.shape or shadow.dtype != wide(real.dtype):
                self.store.forget(real)
                continue
            if at == 0 and not self.in_backward:
                may_be_mask = node.role is Role.CAST or not node.is_activation
                l1, node.values = node.role is Role.AMPLIFIER, real.numel()
                node.reading, shadow = measure(self.numbers, real, shadow, l1=l1, may_be_mask=may_be_mask)
            self.store.write(real, shadow)

    def _call_again(self, op: Op, spec: Spec, results: list[torch.Tensor]) -> SecondCall | None:
        """None where the real result has to stand for its own shadow."""
        if not (spec.may_run_twice and spec.makes_values and results and can_shadow(first := results[0])):
            return None
        inputs = tensors_in((*op.args, *op.kwargs.values()))
        if any(plain(tensor) is not tensor and not _is_empty(tensor) for tensor in (*inputs, first)):
            if first.dtype in HALF and type(first) is not torch.Tensor and spec.role is Role.AMPLIFIER:
                self.met_subclasses = True
            return None
        if first.is_cpu and not all(tensor.is_cpu for tensor in inputs):  # the copy may still be on its way
            return None
        if first.dtype not in HALF and not any(map(self.store.has, inputs)):
            return None
        call = SecondCall(op, spec, self.store, self._is_activation, None if self.in_backward else self.numbers)
        try:
            call.run(inputs, results, self.budget)
        except (RuntimeError, TypeError, ValueError, IndexError) as error:
            if is_out_of_memory(error):
                raise
            self.refused.add(spec.name)
        return call if call.shadows else None

    def _is_activation(self, tensor: torch.Tensor) -> bool:
        writer = self.store.writer(tensor)
        return writer is not None and self.nodes[writer].is_activation


def _dense(tensors: list[torch.Tensor]) -> list[torch.Tensor]:
    return [dense for tensor in tensors if (dense := plain(tensor)) is not None]


def _is_empty(tensor: torch.Tensor) -> bool:
    return type(tensor) is torch.Tensor and tensor.layout == torch.strided and not tensor.numel()
