"""The options that change a run, applied and put back. They hold even when the checks are switched off."""

import dataclasses
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import nn

from ..compat.distributed import has_fsdp, param_groups, units
from ..compat.walk import Entry, entries, places
from ..errors import PrecisionValueError
from ..facts import Engine, Run
from ..policy.matmul import SavedLevel, set_float32_matmul_precision
from ..policy.precision import FP8, HALF, dtype_name
from ..util.names import count, summarize
from . import keep_fp32
from .boundary_casts import add_boundary_casts
from .gaudi import hand_over
from .op_lists import OpLists

_levels_before: list[SavedLevel] = []


@contextmanager
def _matmul_level(level: str) -> Iterator[None]:
    """Guards may overlap, and end in any order. The last to end puts back what the first one found."""
    _levels_before.append(set_float32_matmul_precision(level))
    try:
        yield
    finally:
        first = _levels_before.pop()
        if not _levels_before:
            first.restore()


class Enforcer:
    def __init__(self, run: Run, notes: list[str]) -> None:
        """`notes` is the report's list of what was changed."""
        self.op_lists: OpLists | None = None
        self.too_late_for_gaudi = False
        self._run, self._notes = run, notes
        self._stashes: list[keep_fp32.Stash] = []
        self._undo = ExitStack()

    def note(self, change: str) -> None:
        if change not in self._notes:
            self._notes.append(change)

    def start(self) -> None:
        options = self._run.options
        if options.matmul_precision:
            self._undo.enter_context(_matmul_level(options.matmul_precision))
            self.note(f"set the matmul level to {options.matmul_precision}")
        if not options.fp32_ops and not options.low_precision_ops:
            return
        lists = {"float32": options.fp32_ops, "16 bits": options.low_precision_ops}
        self.note("runs " + " and ".join(f"{summarize(ops, 60)} in {kind}" for kind, ops in lists.items() if ops))
        if self._run.settings.device.type == "hpu" and hand_over(options.fp32_ops, options.low_precision_ops):
            return self.note("gave the op lists to Gaudi's autocast")
        self.too_late_for_gaudi = self._run.settings.device.type == "hpu"
        self.op_lists = OpLists(options.fp32_ops, options.low_precision_ops)
        self._undo.callback(self.op_lists.close)

    def run_named(self) -> None:
        run = self._run
        low = torch.bfloat16 if run.precision == FP8 else run.precision.compute_dtype
        if self.op_lists and low in HALF:
            self.op_lists.low_dtype = low
        elif self.op_lists and run.options.low_precision_ops and self.op_lists.low_dtype is None:
            raise PrecisionValueError(
                f"low_precision_ops needs a 16-bit precision to take its dtype from, but this run is {run.precision}"
            )

    def stop(self) -> None:
        self._undo.close()

    def widen(self, model: nn.Module, optimizers: Iterable[Any] = (), *, engine_owns_weights: bool) -> None:
        if narrow := keep_fp32.widen(self._kept(model, engine_owns_weights), optimizers):
            names = summarize([entry.names[0] for entry in narrow], 80)
            self.note(f"cast {count(len(narrow), 'tensor')} up to float32 that came in already rounded ({names})")

    @contextmanager
    def keeping_fp32(self, model: nn.Module, *, engine_owns_weights: bool) -> Iterator[None]:
        """Around a framework's cast."""
        self.widen(model, engine_owns_weights=engine_owns_weights)
        kept = self._kept(model, engine_owns_weights)
        stash = keep_fp32.Stash(kept)
        yield
        stash.restore()
        if engine_owns_weights:
            self._stashes.append(stash)
        if kept:
            self.note(f"keeps {count(len(kept), 'tensor')} in float32")
            has_16_bits = any(entry.tensor.dtype in HALF for entry in entries(model))
            if not engine_owns_weights and (has_16_bits or self._casts_batches()):
                add_boundary_casts(model, kept)

    def wrapped(self, model: nn.Module) -> None:
        """Before anybody looks at the wrapped model."""
        while self._stashes:  # DeepSpeed's engine may have cast the buffers once more
            self._stashes.pop().restore()
        if dtype := self._run.options.fsdp_reduce_dtype:  # no framework holds the policy of a user's `fully_shard`
            for unit in units((place.module for place in places(model)), 2):
                for group in param_groups(unit):
                    group.mp_policy = dataclasses.replace(group.mp_policy, reduce_dtype=dtype)
                self.note_fsdp(version=2)

    def keep_buffers(self, model: nn.Module, engine: Engine | None) -> None:
        """After an engine has wrapped the model, and before its first forward pass."""
        if engine and engine.owns_weights and (kept := self._kept(model, engine_owns_weights=True)):
            keep_fp32.spare_buffers_from_fsdp1(model, kept)
            computed = engine.computed[0] or self._run.weight_dtype
            if computed in HALF:
                add_boundary_casts(model, kept, engine_dtype=computed)

    def _kept(self, model: nn.Module, engine_owns_weights: bool) -> list[Entry]:
        """An engine that owns the weights leaves us only the buffers."""
        if not (patterns := self._run.options.keep_fp32):
            return []
        is_sharded = has_fsdp(place.module for place in places(model))
        return keep_fp32.matching(model, patterns, buffers_only=engine_owns_weights or is_sharded)

    def _casts_batches(self) -> bool:
        return any(request.precision.weight_dtype in HALF for request in self._run.settings.requests[-1:])

    def note_fsdp(self, version: int) -> None:
        options = self._run.options
        if options.fsdp_reduce_dtype:
            self.note(f"FSDP reduces in {dtype_name(options.fsdp_reduce_dtype)}")
        if options.fsdp_buffer_dtype and version == 1:
            self.note(f"FSDP keeps buffers in {dtype_name(options.fsdp_buffer_dtype)}")
