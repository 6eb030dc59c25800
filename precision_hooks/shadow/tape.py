"""Each op's share of the output's error.

An op's own rounding is `d`, its real result less the float32 result of its real inputs. One backward pass from the
output's error gives that result a gradient `g`, and the op's share is `<g, d>`. The tape keeps the real values, and
calls each op again on its way back. So it needs no graph of the user's, and holds no float32 copy.
"""

import dataclasses
import math
import weakref
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from ..compat.dispatch import with_autograd
from ..compat.graph import gradients
from ..compat.tensors import map_tensors, plain
from ..errors import CannotCheck
from ..facts import Key
from ..trace.graph import OpGraph
from ..trace.op import Op, tensors_in
from ..trace.op_table import Kind
from .rerun import READ_THEIR_RESULT, follows_real_run, without_tf32
from .sampling import FULL
from .second_call import SecondCall, is_weight_cast, rounds
from .store import Store, can_shadow, wide

_LINEAR = frozenset({"clone", "cat", "stack", "neg", "add", "sub", "mean", "sum", "_to_copy"})  # they need no values


@dataclass(eq=False, slots=True)
class _Values:
    """What a storage held. An op's result is copied at once, so its shadow can go; anything else before a write."""

    storage: torch.UntypedStorage
    nbytes: int


@dataclass(eq=False, slots=True)
class _Gradient:
    """Of a whole storage."""

    size: int
    first_entry: int
    values: torch.Tensor | None = None


@dataclass(slots=True)
class Saved:
    values: _Values | None
    gradient: _Gradient | None
    layout: tuple[torch.Size, tuple[int, ...], int]
    dtype: torch.dtype
    device: torch.device

    def restore(self) -> torch.Tensor:
        (shape, strides, offset), blank = self.layout, torch.zeros((), dtype=self.dtype, device=self.device)
        if self.values is None:
            return blank.expand(shape)
        if self.values.storage.nbytes() != self.values.nbytes:
            raise CannotCheck("a weight has been freed")
        return blank.set_(self.values.storage, offset, shape, strides)

    def take_gradient(self, *, clear: bool) -> torch.Tensor | None:
        if self.gradient is None or self.gradient.values is None:
            return None
        view = self.gradient.values.as_strided(*self.layout)
        taken = view.clone() if clear else view
        if clear:
            view.zero_()
        return taken

    def add_gradient(self, more: torch.Tensor) -> None:
        whole = self.gradient
        if whole is None:
            return
        if whole.values is None:
            whole.values = more.new_zeros(whole.size)
        view = whole.values.as_strided(*self.layout)
        if view.numel() > whole.size or 0 in view.stride():  # it overlaps itself, as a broadcast does
            places = torch.arange(whole.size, device=self.device).as_strided(*self.layout)
            whole.values.index_add_(0, places.flatten(), more.flatten())
        else:
            view.add_(more)


class _Entry(NamedTuple):
    op: Op  # with a `Saved` for each tensor
    rounds: bool


class _Leaves(Store):
    """Gives a second call float32 copies of the real inputs, which autograd can reach."""

    def __init__(self) -> None:
        super().__init__(0)
        self.saved: dict[int, Saved] = {}
        self.given: list[tuple[Saved, torch.Tensor]] = []
        self._restored: dict[int, torch.Tensor] = {}

    def restore(self, value: Any) -> Any:
        if isinstance(value, Saved) and id(value) not in self._restored:
            self._restored[id(value)] = tensor = value.restore()
            self.saved[id(tensor)] = value
        return self._restored.get(id(value), value)

    def read(self, tensor: torch.Tensor) -> torch.Tensor | None:
        saved = self.saved.get(id(tensor))
        if saved is None or saved.gradient is None:
            return None
        self.given.append((saved, tensor.to(wide(tensor.dtype)).detach().requires_grad_()))
        return self.given[-1][1]


class Tape:
    def __init__(self, graph: OpGraph) -> None:
        self.is_whole = True  # or else there are no shares
        self.bytes = 0  # of its copies
        self._graph, self._entries = graph, list[_Entry]()
        self._values: weakref.WeakKeyDictionary[torch.UntypedStorage, _Values] = weakref.WeakKeyDictionary()
        self._gradients: weakref.WeakKeyDictionary[torch.UntypedStorage, _Gradient] = weakref.WeakKeyDictionary()
        # The cast of a weight is not taped. Its rounding counts to the op that reads it, which saves a matmul.
        self._weights: weakref.WeakKeyDictionary[torch.UntypedStorage, torch.Tensor] = weakref.WeakKeyDictionary()
        self._before_write: tuple[Op, Any] | None = None

    def __len__(self) -> int:
        return len(self._entries)

    def drop(self) -> None:
        self.is_whole, self._entries, self._before_write = False, [], None
        self._values.clear()
        self._weights.clear()

    def restart(self) -> None:
        """Forget all ops so far. Autocast may go on using its casts of the weights, so those stay known."""
        self.is_whole, self.bytes, self._entries = True, 0, []
        self._values.clear()
        self._gradients.clear()

    def save(self, tensor: Any, *, with_values: bool = True) -> Any:
        if not isinstance(tensor, torch.Tensor) or not tensor.numel():
            return tensor
        if plain(tensor) is not tensor or tensor.is_conj() or tensor.is_neg():
            raise CannotCheck("a tensor of another kind")
        if (weight := self._weights.get(tensor.untyped_storage())) is not None:
            tensor = weight.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset() + weight.storage_offset())
        storage, values = tensor.untyped_storage(), None
        if with_values:
            values = self._values.get(storage) or self._keep_values(tensor)
        layout = tensor.shape, tensor.stride(), int(tensor.storage_offset())
        gradient = self._gradients.get(storage) if can_shadow(tensor) else None
        if gradient and gradient.size * tensor.itemsize != storage.nbytes():  # as for a complex view of real values
            raise CannotCheck("a view with another dtype")
        return Saved(values, gradient, layout, tensor.dtype, tensor.device)

    def before_write(self, op: Op) -> None:
        if self.is_whole and self._is_wanted(op, op.written):
            self._before_write = op, self._try(lambda: self._arguments(op, op.written))
        for storage in [dense.untyped_storage() for dense in map(plain, op.written) if dense is not None]:
            if storage in self._weights:  # it is no longer the cast of that weight
                self.drop()
            values = self._values.pop(storage, None)
            if values is not None and values.storage is storage:
                values.storage = storage.clone()

    def after_op(self, op: Op) -> None:
        early, self._before_write = self._before_write, None
        if op.info.kind is Kind.COLLECTIVE:  # it may write without saying so, and at any time
            for dense in filter(torch.is_tensor, map(plain, op.outputs)):
                self._values.pop(dense.untyped_storage(), None)
        if is_weight_cast(op, self._graph):
            self._weights[op.result.untyped_storage()] = op.args[0].detach()
            return
        if not self.is_whole or op.node is None:
            return
        if op.info.written:
            if early is not None and early[0] is op:
                self._try(lambda: self._add(op, early[1]))
        elif self._is_wanted(op, op.outputs):
            self._try(lambda: self._add(op, self._arguments(op, op.outputs)))

    def shares(self, seeds: list[tuple[int, Saved, torch.Tensor]]) -> dict[Key | None, float] | None:
        """By module. A seed is the gradient of an output, with the tape's length when that was returned."""
        found: dict[Key | None, list[torch.Tensor]] = defaultdict(list)

        def go_back() -> None:
            while self._entries:
                while seeds and seeds[-1][0] >= len(self._entries):
                    _, output, seed = seeds.pop()
                    output.add_gradient(seed)
                entry = self._entries.pop()
                share, module = self._back(entry), entry.op.site.module
                if share is not None:
                    found[module.key if module else None].append(share)

        self._try(lambda: with_autograd(go_back))
        return {key: math.fsum(map(float, parts)) for key, parts in found.items()} if self.is_whole else None

    def _keep_values(self, tensor: torch.Tensor) -> _Values:
        storage, writer = tensor.untyped_storage(), self._graph.writer(tensor)
        values = self._values[storage] = _Values(storage, storage.nbytes())
        if writer is not None and writer.kind is not Kind.INPUT:
            values.storage = storage.clone()
            self.bytes += values.nbytes
        return values

    def _try(self, work: Callable[[], Any]) -> Any:
        try:
            return work()
        except (CannotCheck, RuntimeError, TypeError):
            self.drop()

    def _is_wanted(self, op: Op, results: list[torch.Tensor]) -> bool:
        if follows_real_run(op.info) or op.info.kind is Kind.RANDOM or not any(map(can_shadow, results)):
            return False
        carries = (dense.untyped_storage() in self._gradients for dense in map(plain, op.inputs) if dense is not None)
        return _rounds(op, results) or any(carries)

    def _arguments(self, op: Op, results: list[torch.Tensor]) -> Any:
        with_values = op.info.reads_values and (op.name not in _LINEAR or _rounds(op, results))
        with_values &= op.info.kind is not Kind.COLLECTIVE
        return map_tensors(lambda value: self.save(value, with_values=with_values), (op.args, op.kwargs))

    def _add(self, op: Op, arguments: Any) -> None:
        for output in (output for output in op.outputs if plain(output) is output and can_shadow(output)):
            size = output.untyped_storage().nbytes() // output.itemsize
            self._gradients.setdefault(output.untyped_storage(), _Gradient(size, len(self._entries)))
        does_round = _rounds(op, op.outputs)
        result = map_tensors(
            lambda value: self.save(value, with_values=does_round or op.name in READ_THEIR_RESULT), op.result
        )
        saved = dataclasses.replace(op, args=arguments[0], kwargs=arguments[1], result=result, outputs=[])
        self._entries.append(_Entry(saved, does_round))

    def _back(self, entry: _Entry) -> torch.Tensor | None:
        """Pass the gradients of its results on to its inputs. Returns its share."""
        leaves, op = _Leaves(), entry.op
        args, kwargs, result = map_tensors(leaves.restore, (op.args, op.kwargs, op.result))
        outputs = tensors_in(result if isinstance(result, tuple) else (result,))
        seeds = {}
        for output in (output for output in outputs if id(output) in leaves.saved):
            saved = leaves.saved[id(output)]
            whole = saved.gradient
            is_first_write = whole is not None and whole.first_entry == len(self._entries)
            seed = saved.take_gradient(clear=not is_first_write)
            if seed is not None:
                seeds[id(output)] = seed
            if whole is not None and is_first_write:  # no earlier op needs it
                whole.values = None
        if not seeds:
            return None
        if op.info.kind is Kind.COLLECTIVE:
            raise CannotCheck("the way back leads through other ranks")
        if op.info.kind is Kind.COMPILED:  # from the real output to the replay's
            return op.args[0].add_gradient(*seeds.values())  # type: ignore[no-any-return]
        restored = dataclasses.replace(op, args=args, kwargs=kwargs, result=result, outputs=outputs)
        pairs = [pair for pair in SecondCall(restored, leaves, self._graph).run(FULL).pairs() if id(pair[0]) in seeds]
        if followed := [(shadow, seeds[id(real)]) for real, shadow in pairs if shadow.requires_grad]:
            shadows, weights = zip(*followed, strict=True)
            with without_tf32(op, shadows[0].device):
                found = gradients(shadows, [leaf for _, leaf in leaves.given], weights)
            for (saved, _), gradient in zip(leaves.given, found, strict=True):
                if gradient is not None:
                    saved.add_gradient(gradient)
        if not (entry.rounds and pairs):
            return None
        roundings = ((real.to(shadow.dtype) - shadow.detach(), seeds[id(real)]) for real, shadow in pairs)
        return torch.stack([own.nan_to_num_(0, 0, 0).mul_(seed).sum() for own, seed in roundings]).sum()


def _rounds(op: Op, results: list[torch.Tensor]) -> bool:
    return op.info.is_composed or rounds(op, results, counts_tf32=True)
