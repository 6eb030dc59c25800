"""What autocast really does in the watched steps."""

import torch
from torch import nn

from ...compat.dispatch import callers_autocast
from ...facts import Matmuls, Site, StaleCache
from ...policy.precision import HALF
from ..sites import here
from ..tracer import Op
from .base import Need, Probe, ProbeContext

LOWERED_OPS = frozenset(
    {"mm", "addmm", "bmm", "baddbmm", "addbmm", "convolution", "_convolution", "linear", "_grouped_mm"}
    | {"mkldnn_rnn_layer", "_cudnn_rnn"}
    | {f"_scaled_dot_product_{kind}" for kind in ("flash_attention", "efficient_attention", "cudnn_attention")}
    | {"_scaled_dot_product_flash_attention_for_cpu"}
)


class MatmulProbe(Probe):
    facts = (Matmuls,)
    needs = (Need.OPS,)
    always_runs = True  # it finds the precision of a run that asked for none

    def __init__(self, context: ProbeContext) -> None:
        super().__init__(context)
        self._first: Site | None = None

    def op(self, op: Op) -> None:
        result = op.result[0] if isinstance(op.result, tuple) and op.result else op.result
        if not (op.name in LOWERED_OPS or "::" in op.name) or not isinstance(result, torch.Tensor):
            return
        if op.name not in LOWERED_OPS:  # another library's kernel may be the only 16-bit matmul, but proves no fault
            if result.dtype == self.context.run.precision.compute_dtype and result.dtype in HALF:
                self.context.matmuls[result.dtype] += 1
        elif result.dtype in (*HALF, torch.float32, self.context.run.precision.compute_dtype):
            self.context.matmuls[result.dtype] += 1
            self._first = self._first or self.context.site()

    def verdict(self) -> None:
        complete = not self.context.compiled and not self.context.partial
        self.context.tell(Matmuls(dict(self.context.matmuls), self._first, complete))
        if not self.context.matmuls and (self.context.steps or not complete):
            self.cannot("no matmul or convolution was seen in the watched steps")


class CacheProbe(Probe):
    """Leaves a tensor of its own in autocast's cache at one step, and looks for it at the next."""

    facts = (StaleCache,)
    needs = (Need.OPS,)
    ops = LOWERED_OPS | {"_to_copy"}

    def __init__(self, context: ProbeContext) -> None:
        super().__init__(context)
        self._marker: torch.Tensor | None = None
        self._cache_in_use = False
        self._cast: set[int] = set()
        self._cast_earlier: set[int] = set()

    def op(self, op: Op) -> None:
        if op.name != "_to_copy":
            self._cache_in_use = self._cache_in_use or callers_autocast(op.args[0].device.type)[1]
        elif isinstance(op.args[0], nn.Parameter) and op.result.dtype in HALF:
            self._cast.add(id(op.args[0]))

    def step(self) -> None:
        if not _inside_autocast_block():
            self._marker = None
        elif self._cache_survived() and self._cache_in_use and not self.context.run.is_sharded:
            trained = [
                h for h in self.context.inventory.parameters() if h.fact.trained and h.fact.dtype == torch.float32
            ]
            if self._cast_earlier:
                trained = [held for held in trained if id(held.tensor) in self._cast_earlier]
            elif self._cast or self.context.compiled:
                trained = []
            if stale := [held.fact for held in trained if id(held.tensor) not in self._cast]:
                self.context.tell(StaleCache(stale, here({}).line))
        self._cast_earlier, self._cast, self._cache_in_use = self._cast_earlier | self._cast, set(), False

    def verdict(self) -> None:
        if self.context.steps == 1 and self._marker is not None:
            self.cannot("the one watched step was inside an autocast block, and it takes two to tell")

    def _cache_survived(self) -> bool:
        fresh = self._marker is None
        if self._marker is None:
            self._marker = torch.zeros(1, 1, dtype=torch.float32, device="cpu", requires_grad=True)
        before = self._marker.item()
        self._marker.fill_(before + 1)
        with torch.enable_grad(), torch.autocast("cpu", torch.bfloat16, cache_enabled=True):
            seen = torch.mm(self._marker, torch.ones(1, 1, dtype=torch.bfloat16, device="cpu")).item()
        return not fresh and seen != before + 1


def _inside_autocast_block() -> bool:
    torch.autocast_increment_nesting()
    return torch.autocast_decrement_nesting() > 0
