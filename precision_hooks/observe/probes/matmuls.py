"""The dtypes that the matmuls and convolutions of the watched steps really run in."""

from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from functools import cached_property
from typing import Any

import torch
from torch import nn

from ...compat.dispatch import callers_autocast
from ...compat.graph import TooDeep, function_of, nodes
from ...compat.walk import is_replica
from ...facts import Matmuls, MatmulWork, Named, Replicas, Site
from ...policy.precision import HALF
from ...trace.listeners import Pass, PassKind
from ...trace.op import Op, Phase
from ...trace.op_table import FLEX, Kind
from .base import Need, Probe, ProbeContext

_NO_KERNELS = ("torch.utils", "torch.distributed", "torch.nn", "deepspeed.runtime")  # homes of autograd Functions


class MatmulProbe(Probe):
    facts = (Matmuls, Replicas)
    needs = (Need.OPS,)
    evaluates = always_runs = True  # it finds the precision of a run that asked for none

    def __init__(self, context: ProbeContext) -> None:
        super().__init__(context)
        self._counts: Counter[torch.dtype] = Counter()
        self._work: Counter[torch.dtype] = Counter()
        self._threaded_work: Counter[torch.dtype] = Counter()  # of linear and convolution layers
        self._callers_autocast: torch.dtype | None = None  # around `nn.DataParallel`
        self._first_wrong: Site | None = None
        self._doubt = ""
        self._saw_any = self._saw_autocast = self._saw_compiled = self._has_replicas = self._is_evaluation = False

    def pass_started(self, current: Pass) -> None:
        self._is_evaluation = current.kind is PassKind.EVALUATION

    def after_op(self, op: Op) -> None:
        is_foreign = op.info.kind is Kind.FOREIGN
        if not ((is_foreign or op.info.is_lowered) and op.phase is Phase.FORWARD and op.outputs):
            return
        if not (op.trains or self._is_evaluation):
            return
        wanted, dtype = self.context.run.precision.compute_dtype, op.outputs[0].dtype
        if is_foreign and dtype.is_floating_point:  # it may be the only 16-bit matmul, but proves no fault
            self._counts[wanted] += dtype == wanted and wanted in HALF
            self._doubt = f"what {op.name} computes in cannot be seen"
        elif dtype in (*HALF, torch.float32, wanted):
            self._saw_any, self._saw_compiled = True, self._saw_compiled or op.is_compiled
            self._saw_autocast = self._saw_autocast or op.info is FLEX or callers_autocast(op.outputs[0].device.type)[0]
            self._count(op, dtype, wanted)

    def after_threaded_module(self, module: nn.Module, result: Any) -> None:
        self._has_replicas |= is_replica(module)
        weight = vars(module).get("weight", dict(module.named_parameters(recurse=False)).get("weight"))
        is_matmul = isinstance(weight, torch.Tensor) and weight.dim() > 1 and "Embedding" not in type(module).__name__
        if is_matmul and isinstance(result, torch.Tensor) and result.is_floating_point():
            self._threaded_work[result.dtype] += 2 * result.numel() * weight.shape[1:].numel()  # type: ignore[union-attr]

    def after_unseen_graph(self, outputs: list[torch.Tensor]) -> None:
        for kind in {output.device.type for output in outputs if output.requires_grad or self._is_evaluation}:
            if torch.amp.is_autocast_available(kind) and torch.is_autocast_enabled(kind):
                self._work[torch.get_autocast_dtype(kind)] += 1
                self._saw_autocast = True

    def after_module(self, module: nn.Module, result: Any) -> None:
        if isinstance(module, nn.DataParallel) and torch.is_autocast_enabled("cuda"):
            self._callers_autocast = torch.get_autocast_dtype("cuda")

    def backward(self, loss: torch.Tensor, batch: object) -> None:
        """A raw Triton kernel shows no op, but it needs a Function of its own to have a gradient."""
        if not self._doubt and self._first_wrong:
            functions = filter(None, map(function_of, nodes([loss])))
            with suppress(TooDeep):
                if custom := next((f for f in functions if not f.__module__.startswith(_NO_KERNELS)), None):
                    self._doubt = f"{custom.__name__} may run kernels that cannot be seen"

    def pass_ended(self, results: Sequence[torch.Tensor]) -> None:
        asked = self._has_replicas and self._callers_autocast  # which the replicas may not have followed
        work = {asked: 1} if asked else self._work + self._threaded_work
        self.context.tell(MatmulWork(work, self._saw_autocast or bool(self._threaded_work)))

    def verdict(self, blind_spots: Sequence[str]) -> None:
        context, wanted = self.context, self.context.run.precision.compute_dtype
        if blind_spots:
            self._doubt = "some ops could not be seen"
        elif not (context.ownership.saw_backward or self._is_evaluation):
            self._doubt = "no backward pass was seen"
        if self._has_replicas:
            context.tell(Replicas(self._callers_autocast, dict(self._threaded_work)))
        if self._threaded_work:
            return
        if (self._first_wrong and (self._first_wrong.is_guarded or self._saw_compiled)) or not self._doubt:
            context.tell(Matmuls(dict(+self._counts), dict(self._work), self._first_wrong, self._doubt))
        elif self._first_wrong and not self._counts[wanted]:
            self.cannot(self._doubt)
        if not (self._saw_any or +self._counts) and (context.steps or blind_spots):
            self.cannot("no matmul or convolution was seen in the watched steps")

    def _count(self, op: Op, dtype: torch.dtype, wanted: torch.dtype) -> None:
        module = op.site.module if op.site.is_guarded else None
        if dtype != wanted:
            if self.context.is_listed_op() or (dtype == torch.float32 and self._is_kept(module)):
                return  # the guard's own options ask for it
            if self._first_wrong is None or (module and not self._first_wrong.is_guarded):
                self._first_wrong = op.site
            if op.name == "_cudnn_rnn":
                self._doubt = "autocast runs cuDNN's RNNs in float16, whatever dtype it is given"
        self._counts[dtype] += 1
        if module and not self.context.run.excludes(module):
            self._work[dtype] += op.flops()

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
        tensors = self.context.inventory.tensors if keeps_any and run.weight_dtype in HALF else []
        owners = ((fact.model, name.split(".")[:-1]) for fact, _ in tensors if run.keeps(fact) for name in fact.names)
        return {(model, ".".join(path[:depth])) for model, path in owners for depth in (-2, -1, len(path))}
