"""Runs each op again on shadows, and records a graph of the ops with how far each result is from float32's."""

import threading
from dataclasses import dataclass, field
from typing import Any

import torch

from ...compat.tensors import base_of, plain, storage_id
from ...facts import Site
from ...policy.precision import HALF
from ..tracer import Op
from .measure import MASK, Numbers, extremes, may_be, measure
from .memory import is_out_of_memory
from .ops import SOFTMAXES, Role, Spec, role_in, sensitive_arguments, spec_of, tensors_in
from .places import Places
from .rerun import rerun
from .sampling import FULL, Budget, last_rows, reduce_in_pieces
from .store import Store, can_shadow, wide

_COPIED = 1 << 16  # values: `native_batch_norm` writes to its running statistics without saying so
_RECENT = 8


@dataclass(slots=True)
class Node:
    """One op. The slices are places in the shadow's `numbers`."""

    op: str
    role: Role
    site: Site
    dtype: torch.dtype
    parents: tuple[int, ...]
    is_activation: bool  # a layer lies upstream
    in_backward: bool
    sensitive: tuple[int, ...] = ()  # the parents whose digits it needs
    reading: slice | None = None
    input_readings: tuple[slice, ...] = ()
    extremes: slice | None = None
    is_fair: bool = False  # it was measured, and no activation that it read had lost its shadow
    is_read: bool = False


@dataclass
class _Twin:
    """A second call: its results, and the real tensors that they stand for."""

    reals: list[torch.Tensor]
    shadows: list[Any] = field(default_factory=list)
    input_readings: tuple[slice, ...] = ()
    is_fair: bool = True
    has_shadows: bool = False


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
        self._ahead: dict[int, _Twin | None] = {}  # by thread: the twin of an in-place op that has yet to run

    def before_op(self, op: Op) -> None:
        spec = spec_of(op.name, op.function)
        if spec.is_in_place:
            self._ahead[threading.get_ident()] = None
            if isinstance(target := op.args[0], torch.Tensor) and (self.nodes or target.dtype in HALF):
                self._ahead[threading.get_ident()] = self._run_twin(op, spec, [target])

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
        twin = self._ahead.pop(threading.get_ident(), None) if spec.is_in_place else self._run_twin(op, spec, results)
        node = self._add_node(op, spec, inputs, outputs)
        if twin is None:
            for output in outputs:
                self.store.forget(output)
        else:
            self._keep(twin, node)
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
            elif tensor.requires_grad and not self.in_backward and not _is_weight(tensor):
                recent = range(max(0, len(self.nodes) - _RECENT), len(self.nodes))
                found += [number for number in recent if not self.nodes[number].is_read]
        return tuple(dict.fromkeys(found))

    def _add_node(self, op: Op, spec: Spec, inputs: list[torch.Tensor], outputs: list[torch.Tensor]) -> Node:
        parents, role = self.writers(inputs), role_in(spec, op.args)
        is_activation = role is Role.LAYER or any(self.nodes[parent].is_activation for parent in parents)
        site = _NOWHERE if self.in_backward else self.places.site()
        node = Node(spec.name, role, site, outputs[0].dtype, parents, is_activation, self.in_backward)
        if role in (Role.AMPLIFIER, Role.CHOICE):
            node.sensitive = self.writers(_dense(tensors_in(sensitive_arguments(spec, op.args))))
        for parent in parents:
            self.nodes[parent].is_read = True
        for output in outputs:
            self.store.note_writer(output, len(self.nodes))
        self.nodes.append(node)
        return node

    def _keep(self, twin: _Twin, node: Node) -> None:
        node.input_readings, node.is_fair = twin.input_readings, twin.is_fair
        for at, (real, shadow) in enumerate(zip(twin.reals, twin.shadows, strict=False)):
            if shadow is None or plain(real) is not real or not can_shadow(real):
                continue
            if shadow.shape != real.shape or shadow.dtype != wide(real.dtype):
                self.store.forget(real)
                continue
            if at == 0 and not self.in_backward:
                is_amplifier, may_be_mask = (
                    node.role is Role.AMPLIFIER,
                    node.role is Role.CAST or not node.is_activation,
                )
                node.reading, shadow = measure(self.numbers, real, shadow, l1=is_amplifier, may_be_mask=may_be_mask)
            self.store.write(real, shadow)

    def _run_twin(self, op: Op, spec: Spec, results: list[torch.Tensor]) -> _Twin | None:
        """None where the real result has to stand for its own shadow."""
        if not (spec.may_run_twice and spec.makes_values and results and can_shadow(results[0])):
            return None
        inputs = tensors_in((*op.args, *op.kwargs.values()))
        if any(plain(tensor) is not tensor and not _is_empty(tensor) for tensor in (*inputs, results[0])):
            self.met_subclasses |= (
                results[0].dtype in HALF
                and type(results[0]) is not torch.Tensor
                and (role_in(spec, op.args) is Role.AMPLIFIER)
            )
            return None
        if results[0].is_cpu and not all(tensor.is_cpu for tensor in inputs):  # the copy may still be on its way
            return None
        if results[0].dtype not in HALF and not any(map(self.store.has, inputs)):
            return None
        try:
            return self._run_part(op, spec, inputs, results)
        except (RuntimeError, TypeError, ValueError, IndexError) as error:
            if is_out_of_memory(error):
                raise
            self.refused.add(spec.name)
            return None

    def _run_part(self, op: Op, spec: Spec, inputs: list[torch.Tensor], results: list[torch.Tensor]) -> _Twin | None:
        """As much of the op as the budget allows."""
        budget, result = self.budget, results[0]
        if self._fits(spec, op, inputs, result):
            return self._call(op, spec, op.args, results)
        if spec.name in ("mean", "sum") and result.numel() <= budget.activation and op.args[0].dtype in HALF:
            reduced = reduce_in_pieces(op.function, op.args, result, int(budget.other))
            return None if reduced is None else _Twin([result], [reduced])
        if spec.role is Role.CAST and _is_weight(inputs[-1]):
            return None
        smaller = last_rows(spec, op.args, result, budget)
        return None if smaller is None else self._call(op, spec, smaller[0], [smaller[1]])

    def _fits(self, spec: Spec, op: Op, inputs: list[torch.Tensor], result: torch.Tensor) -> bool:
        budget, sizes = self.budget, [tensor.numel() for tensor in inputs]
        if max((*sizes, result.numel())) > budget.other or sum(sizes) > 2 * budget.other:
            return False
        activations = [tensor.numel() for tensor in inputs if self._is_activation(tensor)]
        makes_one = activations or role_in(spec, op.args) is Role.LAYER
        return not makes_one or max((*activations, result.numel())) <= budget.activation

    def _call(self, op: Op, spec: Spec, args: tuple[Any, ...], reals: list[torch.Tensor]) -> _Twin | None:
        twin = _Twin(reals)
        shadows = [self._shadow_of(value, spec, twin) for value in args]
        keywords = {name: self._shadow_of(value, spec, twin) for name, value in op.kwargs.items()}
        twin.is_fair |= not twin.has_shadows
        if role_in(spec, args) is Role.AMPLIFIER and not self.in_backward:
            twin.input_readings = tuple(
                measure(self.numbers, real, shadow, without_masks=spec.name != "div")[0]
                for real, shadow in zip(args[:3], shadows, strict=False)
                if plain(real) is not None and can_shadow(real) and self.store.has(real)
            )
        if spec.name in SOFTMAXES and twin.has_shadows and may_be(args[0].amin() <= MASK):
            shadows[0] = torch.where(args[0] <= MASK, args[0], shadows[0])
        if spec.is_in_place:
            shadows[0] = shadows[0].clone()
        result = rerun(spec, op.function, shadows, keywords, reals)
        if result is None:
            return None
        if spec.name in ("add", "sub"):
            result = self._follow_masks(spec, args, result)
        given = set() if spec.is_in_place else set(map(storage_id, tensors_in(shadows)))
        results = tensors_in(result if isinstance(result, tuple) else (result,))
        twin.shadows = [each.clone() if storage_id(each) in given else each for each in results]
        if spec.is_attention or len(twin.shadows) != len(reals):  # beyond the first, they may not line up
            twin.shadows = twin.shadows[: 3 if "backward" in spec.name and spec.is_attention else 1]
        return twin

    def _shadow_of(self, value: Any, spec: Spec, twin: _Twin) -> Any:
        if isinstance(value, torch.Tensor):
            if value.numel() and can_shadow(value) and spec.reads_values:
                if (shadow := self.store.read(value)) is not None:
                    twin.has_shadows = True
                    return shadow
                twin.is_fair &= not self._is_activation(value)
            if value.dtype in HALF:
                return value.float()
            return value.clone() if value.numel() <= _COPIED and not spec.is_pointwise else value
        if isinstance(value, list | tuple):
            return [self._shadow_of(item, spec, twin) for item in value]
        return wide(value) if isinstance(value, torch.dtype) else value

    def _follow_masks(self, spec: Spec, args: tuple[Any, ...], result: torch.Tensor) -> torch.Tensor:
        """A mask is meant to swallow the scores that it is added to. In float32 it might not."""
        if len(_dense(list(args[:2]))) < 2 or self._is_activation(args[0]) == self._is_activation(args[1]):
            return result
        mask = args[1] if self._is_activation(args[0]) else args[0]
        if mask.dim() < 2 or not mask.is_floating_point() or result.is_complex():
            return result
        hidden = mask.abs() >= -MASK
        return torch.where(hidden, getattr(torch, spec.name)(*args[:2]), result) if may_be(hidden.any()) else result

    def _is_activation(self, tensor: torch.Tensor) -> bool:
        writer = self.store.writer(tensor)
        return writer is not None and self.nodes[writer].is_activation


_NOWHERE = Site(None, "")


def _dense(tensors: list[torch.Tensor]) -> list[torch.Tensor]:
    return [dense for tensor in tensors if (dense := plain(tensor)) is not None]


def _is_empty(tensor: torch.Tensor) -> bool:
    return type(tensor) is torch.Tensor and tensor.layout == torch.strided and not tensor.numel()


def _is_weight(tensor: torch.Tensor) -> bool:
    return isinstance(base_of(tensor), torch.nn.Parameter)
