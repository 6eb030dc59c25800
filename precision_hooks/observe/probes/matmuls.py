"""The dtypes that the matmuls and convolutions of the watched steps really run in."""

from collections import Counter
from functools import cached_property

import torch

from ...compat.graph import function_of, nodes
from ...facts import Matmuls, Named, Replicas, Site
from ...policy.precision import HALF
from ...trace.tracer import Op
from ..lowered import LOWERED_OPS, work_of
from .base import Need, Probe, ProbeContext

_NO_KERNELS = ("torch.utils", "torch.distributed", "torch.nn", "deepspeed.runtime")  # homes of autograd Functions


class MatmulProbe(Probe):
    facts = (Matmuls, Replicas)
    needs = (Need.OPS,)
    always_runs = True  # it finds the precision of a run that asked for none

    def __init__(self, context: ProbeContext) -> None:
        super().__init__(context)
        self._counts: Counter[torch.dtype] = Counter()
        self._first_wrong: Site | None = None
        self._doubt = ""
        self._saw_any = False

    def op(self, op: Op) -> None:
        result = op.result[0] if isinstance(op.result, tuple) and op.result else op.result
        is_custom = "::" in op.name and "c10d" not in op.name
        if not (is_custom or op.name in LOWERED_OPS) or not getattr(result, "is_floating_point", bool)():
            return
        wanted = self.context.run.precision.compute_dtype
        if is_custom:  # another library's kernel may be the only 16-bit matmul, but proves no fault
            self._counts[wanted] += result.dtype == wanted and wanted in HALF
            self._doubt = f"what {op.name} computes in cannot be seen"
        elif result.dtype in (*HALF, torch.float32, wanted):
            self._saw_any = True
            self._count(op, result, self.context.site(), wanted)

    def backward(self, loss: torch.Tensor) -> None:
        """A raw Triton kernel shows no op, but it needs a Function of its own to have a gradient."""
        if not self._doubt and self._first_wrong:
            functions = filter(None, map(function_of, nodes([loss]) if loss.grad_fn else ()))
            if custom := next((f for f in functions if not f.__module__.startswith(_NO_KERNELS)), None):
                self._doubt = f"{custom.__name__} may run kernels that cannot be seen"

    def verdict(self) -> None:
        context, threads = self.context, self.context.threads
        if context.compiled or context.partial or threads.have_run:
            self._doubt = "some ops could not be seen"
        elif not context.ownership.saw_backward:
            self._doubt = "forward passes under no_grad are not watched"
        if threads.have_replicas:
            context.tell(Replicas(threads.callers_autocast, dict(threads.work)))
        in_the_model = self._first_wrong and (self._first_wrong.module or context.compiled)
        if not threads.work and (in_the_model or not self._doubt):
            context.tell(Matmuls(dict(+self._counts), dict(context.work), self._first_wrong, self._doubt))
        elif not threads.work and self._first_wrong and not self._counts[context.run.precision.compute_dtype]:
            self.cannot(self._doubt)
        if not (self._saw_any or +self._counts or threads.work) and (context.steps or context.compiled):
            self.cannot("no matmul or convolution was seen in the watched steps")

    def _count(self, op: Op, result: torch.Tensor, site: Site, wanted: torch.dtype) -> None:
        if result.dtype != wanted:
            if self.context.is_listed_op() or (result.dtype == torch.float32 and self._is_kept(site.module)):
                return  # the guard's own options ask for it
            if self._first_wrong is None or (site.module and not self._first_wrong.module):
                self._first_wrong = site
            if op.name == "_cudnn_rnn":
                self._doubt = "autocast runs cuDNN's RNNs in float16, whatever dtype it is given"
        self._counts[result.dtype] += 1
        if site.module and not self.context.run.excludes(site.module):
            self.context.work[result.dtype] += work_of(op, result)

    def _is_kept(self, module: Named | None) -> bool:
        if module is None:
            return False
        is_fp32_module = self.context.run.options.fp32_modules.match_module(module.names, module.classes)
        return is_fp32_module or module.key in self._owners_of_kept

    @cached_property
    def _owners_of_kept(self) -> set[tuple[str | None, str]]:
        """Under a 16-bit `-true` precision they compute in float32."""
        run = self.context.run
        keeps_any = run.options.keep_fp32 or run.options.fp32_modules
        held = self.context.inventory.held if keeps_any and run.weight_dtype in HALF else []
        owners = ((fact.model, name.split(".")[:-1]) for fact, _ in held if run.keeps(fact) for name in fact.names)
        return {(model, ".".join(path[:depth])) for model, path in owners for depth in (-2, -1, len(path))}
