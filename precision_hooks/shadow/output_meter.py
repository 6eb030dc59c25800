"""Measures the model's outputs against their shadows, and with a tape, each module's share of that."""

import dataclasses
from collections import Counter
from collections.abc import Collection
from typing import Any, NamedTuple

import torch
from torch import nn

from ..compat.dispatch import with_autograd
from ..facts import Key
from ..trace.op import Op, Phase
from ..util.state import autocast_off_everywhere
from .distance import distance_sums
from .engine import Shadow
from .output import Output, Outputs, named_class_dim
from .pairs import pair
from .tape import Saved, Tape

# Outputs wait, since only later ops show whether they are logits, and whether another module goes on from them.
_FEWEST_CALLS = 8  # of one module, before its outputs stop waiting
_MOST_WAITING = 4 << 20  # bytes of outputs
_MOST_TAPED = 64 << 20  # bytes. Shares do not reach back past the start of a tape, so a small one goes on.


class OutputNote(NamedTuple):
    """What an `Output` holds in place of its values, once it is measured."""

    sums: slice | None  # where the graph's numbers hold its `distance_sums`; None if no rows could be compared
    has_shadow: bool
    is_sampled: bool = False


class SharesNote(NamedTuple):
    """One tape's result: each module's part of these outputs' squared error."""

    outputs: tuple[int, ...]
    squares: dict[Key | None, float]


class _Waiting(NamedTuple):
    real: torch.Tensor | Saved
    exact: torch.Tensor
    has_shadow: bool
    is_sampled: bool
    place: int  # on the tape


class OutputMeter:
    """Every call counts. Without a tape it keeps only the rows that have a shadow, and never waits for a device."""

    def __init__(self, shadow: Shadow, *, with_shares: bool) -> None:
        self.measured: list[Output] = []
        self.shares: list[SharesNote] = []
        self.tape = Tape(shadow.graph) if with_shares else None
        self._shadow, self._outputs = shadow, Outputs(shadow.graph)
        self._calls: Counter[int] = Counter()
        self._waiting_bytes = 0

    def before_write(self, op: Op) -> None:
        if self.tape is not None:
            self.tape.before_write(op)

    def after_op(self, op: Op) -> None:
        if op.phase is Phase.FORWARD:
            self._outputs.after_op(op)
            if self.tape is not None:
                self.tape.after_op(op)

    def add(self, module: nn.Module, result: Any, real: torch.Tensor) -> None:
        kept = self._keep(real, named_class_dim(result, real))
        self._outputs.add(module, result, real, kept)
        self._calls[id(module)] += 1
        self._waiting_bytes += _bytes_of(kept)
        has_many_calls = self._calls[id(module)] >= _FEWEST_CALLS
        if self.tape is not None:
            if has_many_calls and self._waiting_bytes + self.tape.bytes > _MOST_TAPED:
                self.measure()
        elif self._waiting_bytes > _MOST_WAITING:
            last = self._outputs.last_ones()  # the others go, as when a LightningModule calls its blocks one by one
            self._outputs.all = {each.node: each for each in last}
            self._waiting_bytes = sum(_bytes_of(each.values) for each in last)
            if len(last) >= _FEWEST_CALLS:
                self.measure()

    def measure(self, among: Collection[int] | None = None) -> None:
        """Before the weights can change. With `among`, only the outputs of those nodes count."""
        outputs, seeds = self._outputs.last_ones(among), []
        self._outputs.all.clear()
        self._calls.clear()
        self._waiting_bytes = 0
        with autocast_off_everywhere():
            for output in outputs:
                waiting: _Waiting | None = output.values
                output.values = None
                self.measured.append(dataclasses.replace(output, values=self._note(output, waiting)))
                if waiting and isinstance(waiting.real, Saved):
                    seeds.append((waiting.place, waiting.real, waiting.exact))
            if self.tape is None:
                return
            squares = self.tape.shares(sorted(seeds, key=lambda seed: seed[0])) if seeds else None
            self.tape.restart()
        if squares is not None:
            self.shares.append(SharesNote(tuple(each.node for each in outputs), squares))

    def drop_tape(self) -> bool:
        """Go on without shares. Returns whether that has freed anything."""
        tape, self.tape = self.tape, None
        had_entries = tape is not None and len(tape) > 0
        if tape is not None:
            tape.drop()
        return had_entries

    def _keep(self, real: torch.Tensor, class_dim: int | None) -> _Waiting | None:
        found = pair(self._shadow, real, whole_dim=class_dim)
        if self.tape is None or real.is_complex() or (found and found.is_sampled):
            return found and _Waiting(found.real.clone(), found.exact.clone(), True, found.is_sampled, 0)
        exact = found.exact if found else real.detach().to(torch.promote_types(real.dtype, torch.float32))
        kept = with_autograd(exact.detach().clone)  # it is written to later, outside any inference mode
        return _Waiting(self.tape.save(real), kept, found is not None, False, len(self.tape))

    def _note(self, output: Output, waiting: _Waiting | None) -> OutputNote:
        if waiting is None:
            return OutputNote(None, has_shadow=False)
        if output.dim is not None and waiting.exact.size(output.dim) != output.shape[output.dim]:
            return OutputNote(None, has_shadow=True)  # the sample lacks some classes
        is_taped = isinstance(waiting.real, Saved)
        real = waiting.real.restore() if isinstance(waiting.real, Saved) else waiting.real
        sums = distance_sums(real, waiting.exact, output.dim, leave_gradient=is_taped)
        return OutputNote(self._shadow.graph.numbers.add(*sums), waiting.has_shadow, waiting.is_sampled)


def _bytes_of(waiting: _Waiting | None) -> int:
    return 0 if waiting is None else waiting.exact.nbytes
