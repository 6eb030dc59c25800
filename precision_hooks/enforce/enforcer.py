"""The options that change a run, applied and put back. They hold even when the checks are switched off."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch
from torch import nn

from ..compat.distributed import has_fsdp
from ..compat.patching import Lifetime, Shared
from ..compat.units import CHOOSERS, FSDP2_HAS_GROUPS, change_policies, kept_groups
from ..compat.walk import Entry, entries, is_in_ddp, places
from ..errors import PrecisionValueError
from ..facts import Engine, PatternUse, Run, Traits
from ..policy.formats import is_16_bit
from ..policy.fsdp import with_dtypes
from ..policy.matmul import SavedLevel, set_float32_matmul_precision
from ..policy.precision import FP8, FP32, dtype_name
from ..util.names import count, summarize
from . import keep_fp32
from .boundary_casts import Casting, add_boundary_casts, fp32_module_names, wrap_root_early
from .gaudi import hand_over
from .op_lists import OpLists
from .sharded import UnitChooser, gathering

# Guards may overlap, and end in any order. The last to end puts back what the first one found.
_MATMUL_LEVEL: Shared[object] = Shared(lambda lifetime: lifetime.on_close(SavedLevel.now().restore))
_TOO_LATE_FOR_GAUDI = (
    "the op lists came too late for Gaudi's autocast, which read its own when torch was imported; the guard casts by "
    "itself instead. Start the script with `precision-hooks run` to hand them over in time."
)
_ROUNDED_ON_LOAD = (
    " (a saved config will name a 16-bit dtype, so load with from_pretrained(..., dtype=torch.float32), "
    "or they are rounded again)"
)


class Enforcer:
    """Applies one run's options to its models, and says in words what they changed."""

    def __init__(self, run: Callable[[], Run], on_sharded: Callable[[nn.Module], object]) -> None:
        self.changes: list[str] = []  # in words, for the report
        self._run, self._options = run, run().options
        self._op_lists: OpLists | None = None
        self._chooser = UnitChooser(self._options, on_sharded)
        self._stashes: list[keep_fp32.Stash] = []

    @property
    def casts(self) -> Mapping[str, int]:
        return self._op_lists.casts if self._op_lists else {}

    def start(self, lifetime: Lifetime) -> str | None:
        """Returns a warning, if there is one to give."""
        options, on_gaudi = self._options, self._run().settings.device.type == "hpu"
        if options.matmul_precision:
            lifetime.listen(_MATMUL_LEVEL, self)
            set_float32_matmul_precision(options.matmul_precision)
            self._note(f"set the matmul level to {options.matmul_precision}")
        if options.keep_fp32 or options.fp32_modules:
            lifetime.listen(CHOOSERS, self._chooser)
        if not options.has_op_lists:
            return None
        lists = {"float32": options.fp32_ops, "16 bits": options.low_precision_ops}
        self._note("runs " + " and ".join(f"{summarize(ops, 60)} in {kind}" for kind, ops in lists.items() if ops))
        if on_gaudi and hand_over(options.fp32_ops, options.low_precision_ops):
            self._note("gave the op lists to Gaudi's autocast")
            return None
        self._op_lists = OpLists(options.fp32_ops, options.low_precision_ops)
        lifetime.on_close(self._op_lists.close)
        return _TOO_LATE_FOR_GAUDI if on_gaudi else None

    def note_applied(self) -> None:
        self._chooser.later_dtype = self._asked_weight_dtype()
        if (applied := self._run().settings.applied) not in (None, FP32):
            self._note(f"applied {applied}")

    def forward_context(self) -> AbstractContextManager[None]:
        """To go around the framework's own context for forward passes."""
        return self._op_lists.applied() if self._op_lists else nullcontext()

    def is_running_listed_op(self) -> bool:
        return self._op_lists is not None and self._op_lists.is_casting

    def idle_ops(self) -> Iterator[PatternUse]:
        for option in ("fp32_ops", "low_precision_ops"):
            if lists := self._op_lists:
                yield PatternUse(option, tuple(op for op in getattr(self._options, option) if op not in lists.ran))

    def fsdp_policy(self, policy: Any, version: int) -> Any:
        reduce_dtype, buffer_dtype = self._options.fsdp_reduce_dtype, self._options.fsdp_buffer_dtype
        if reduce_dtype:
            self._note(f"FSDP reduces in {dtype_name(reduce_dtype)}")
        if buffer_dtype and version == 1:
            self._note(f"FSDP keeps buffers in {dtype_name(buffer_dtype)}")
        return with_dtypes(policy, version, reduce_dtype=reduce_dtype, buffer_dtype=buffer_dtype)

    def widen(self, model: nn.Module, optimizers: Iterable[Any] = (), *, engine: Traits) -> None:
        self._chooser.models.add(model)
        kept = self._kept(model, engine)
        if is_in_ddp(model) and any(entry.tensor.requires_grad and is_16_bit(entry.tensor.dtype) for entry in kept):
            raise PrecisionValueError(
                "keep_fp32 and fp32_modules cannot change a dtype inside DistributedDataParallel; "
                "guard the model before you wrap it"
            )
        if narrow := keep_fp32.widen(kept, optimizers):
            names = summarize([entry.names[0] for entry in narrow], 80)
            self._note(f"cast {count(len(narrow), 'tensor')} up to float32 that came in already rounded ({names})")

    @contextmanager
    def keeping_fp32(self, model: nn.Module, *, engine: Traits) -> Iterator[None]:
        """Around a framework's cast."""
        self.widen(model, engine=engine)
        kept = self._kept(model, engine)
        kept = kept and keep_fp32.in_own_groups(model, kept)
        stash = keep_fp32.Stash(kept)
        wrap_root_early(model, self._options.fp32_modules)
        yield
        stash.restore()
        if engine.owns_weights:
            self._stashes.append(stash)
        if kept and (engine.owns_weights or self._narrow_dtype(model)):  # or else all is float32 anyway
            caveat = _ROUNDED_ON_LOAD if keep_fp32.is_lost_on_reload(model, kept) else ""
            self._note(f"keeps {count(len(kept), 'tensor')} in float32{caveat}")
        if not engine.owns_weights:
            self._add_casts(model, kept, self._narrow_dtype(model) if kept or self._options.fp32_modules else None)

    def wrapped(self, model: nn.Module) -> None:
        """Before anybody looks at the wrapped model."""
        while self._stashes:  # DeepSpeed's engine may have cast the buffers once more
            self._stashes.pop().restore()
        modules = [place.module for place in places(model)]
        if self._options.fsdp_reduce_dtype or self._options.fsdp_buffer_dtype:  # where no framework holds the policy
            change_policies(modules, self.fsdp_policy)
        if added := kept_groups(modules):
            self._note(f"added {count(added, 'float32 FSDP unit')}")

    def resolved(self, models: list[tuple[nn.Module, Engine | None]]) -> None:
        """The run's precision is known, and these wrapped models have yet to run."""
        run, lists = self._run(), self._op_lists
        low = torch.bfloat16 if run.precision == FP8 else run.precision.compute_dtype
        if lists and is_16_bit(low):
            lists.low_dtype = low
        elif lists and run.options.low_precision_ops and lists.low_dtype is None:
            raise PrecisionValueError(
                f"low_precision_ops needs a 16-bit precision to take its dtype from, but this run is {run.precision}"
            )
        for model, engine in models:
            if lists and not run.settings.runs_loop:
                lists.follow(model)
            if engine and engine.traits.fsdp_version:
                kept = self._kept(model, engine.traits)
                keep_fp32.spare_buffers_from_fsdp1(model, kept)
                self._add_casts(model, kept, *gathering(model))
            elif engine and engine.traits.owns_weights:
                stored = self._narrow_dtype(model)
                self._add_casts(
                    model, self._kept(model, engine.traits), stored, Casting.TRUE if stored else Casting.STORED
                )
            if names := fp32_module_names(model):  # an earlier run may have left some, too
                self._note(f"computes {count(len(names), 'module')} in float32 ({summarize(names, 80)})")

    def _add_casts(
        self, model: nn.Module, kept: list[Entry], dtype: torch.dtype | None, casting: Casting = Casting.STORED
    ) -> None:
        if (kept and dtype) or self._options.fp32_modules:
            add_boundary_casts(model, kept, self._options.fp32_modules, dtype, casting)

    def _kept(self, model: nn.Module, engine: Traits) -> list[Entry]:
        """An engine without units leaves us only the buffers."""
        if not (self._options.keep_fp32 or self._options.fp32_modules):
            return []
        if has_fsdp(place.module for place in places(model)):
            return keep_fp32.in_force(model, self._options)
        has_units = engine.fsdp_version == 1 or (engine.fsdp_version == 2 and FSDP2_HAS_GROUPS)
        return keep_fp32.matching(model, self._options, buffers_only=engine.owns_weights and not has_units)

    def _narrow_dtype(self, model: nn.Module) -> torch.dtype | None:
        """The 16-bit dtype of the batches that the framework will cast, or of the model's tensors, if there is one."""
        dtypes = [self._asked_weight_dtype(), *(entry.tensor.dtype for entry in entries(model))]
        return next((dtype for dtype in dtypes if is_16_bit(dtype)), None)

    def _asked_weight_dtype(self) -> torch.dtype:
        """Lightning's fp8 casts the weights, and Accelerate's leaves them as they are."""
        settings = self._run().settings
        asked = settings.requests[-1].precision if settings.requests else FP32
        return torch.float32 if asked == FP8 and not settings.casts_model else asked.weight_dtype

    def _note(self, change: str) -> None:
        if change not in self.changes:
            self.changes.append(change)
