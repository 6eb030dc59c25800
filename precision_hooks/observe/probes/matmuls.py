"""The formats that the matmuls and convolutions of the watched steps really run in."""

from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from functools import cached_property
from typing import Any

import torch
from torch import nn

from ...compat.graph import TooDeep, function_of, nodes
from ...compat.tensors import plain
from ...compat.walk import is_replica
from ...facts import Matmuls, MatmulWork, Named, Replicas, Site
from ...policy.formats import is_16_bit
from ...policy.precision import FP8
from ...trace.flops import FLOAT4, FLOAT8, FlopCount, Work, factors_of
from ...trace.listeners import Pass, PassKind
from ...trace.modules import ModuleIndex
from ...trace.op import Op, Phase
from ...trace.op_table import FLEX, Kind
from ..reasons import Reason
from .base import Need, Probe, ProbeContext
from .fp8_layers import layer_work, uncounted_layers

# The homes of autograd Functions that run no kernels of their own.
_NO_KERNELS = ("torch.utils", "torch.distributed", "torch.nn", "deepspeed.runtime", "torchao.float8")


class MatmulProbe(Probe):
    """Counts the forward matmuls by format. That gives `report.flops`, and the precision if nobody set one."""

    facts = (Matmuls, Replicas)
    needs = (Need.OPS,)
    watches = (Reason.FIRST_STEPS, Reason.EVALUATION)
    always_runs = True

    def __init__(self, context: ProbeContext) -> None:
        super().__init__(context)
        self._flops = FlopCount()
        self._modules = ModuleIndex({})
        self._counts: Counter[torch.dtype] = Counter()
        self._work: Counter[torch.dtype] = Counter()
        self._threaded_work: Counter[torch.dtype] = Counter()  # of linear and convolution layers
        self._kernels: dict[Named | None, str] = {}  # other libraries' ops, by the module that calls them
        self._called: set[Named | None] = set()
        self._callers_autocast: torch.dtype | None = None  # around `nn.DataParallel`
        self._first_wrong: Site | None = None
        self._doubt = ""
        self._missed_a_graph = False
        self._saw_autocast = self._saw_compiled = self._has_replicas = self._is_evaluation = False

    def pass_started(self, current: Pass) -> None:
        self._modules, self._is_evaluation = current.modules, current.kind is PassKind.EVALUATION

    def after_op(self, op: Op) -> None:
        if not (op.phase is Phase.FORWARD and op.outputs and (op.trains or self._is_evaluation)):
            return
        is_of_another_model = op.site.module is not None and not op.site.is_guarded
        if op.info.is_lowered and self.context.run.fp8.is_present and not all(map(_is_dense, factors_of(op))):
            self._kernels[op.site.module] = op.name  # a tensor subclass does the matmul in a way of its own
            return
        work = None if is_of_another_model else self._flops.add(op)
        if op.info.kind is Kind.FOREIGN:
            self._note_kernel(op)
        elif op.info.is_lowered:
            self._count(op, work)

    def after_threaded_module(self, module: nn.Module, result: Any) -> None:
        self._has_replicas |= is_replica(module)
        weight = vars(module).get("weight", dict(module.named_parameters(recurse=False)).get("weight"))
        is_matmul = isinstance(weight, torch.Tensor) and weight.dim() > 1 and "Embedding" not in type(module).__name__
        if is_matmul and isinstance(result, torch.Tensor) and result.is_floating_point():
            self._threaded_work[result.dtype] += 2 * result.numel() * weight.shape[1:].numel()  # type: ignore[union-attr]

    def after_unseen_graph(self, outputs: list[torch.Tensor]) -> None:
        self._missed_a_graph = True
        for kind in {output.device.type for output in outputs if output.requires_grad or self._is_evaluation}:
            if torch.amp.is_autocast_available(kind) and torch.is_autocast_enabled(kind):
                self._work[torch.get_autocast_dtype(kind)] += 1
                self._saw_autocast = True

    def after_module(self, module: nn.Module, result: Any) -> None:
        if isinstance(module, nn.DataParallel) and torch.is_autocast_enabled("cuda"):
            self._callers_autocast = torch.get_autocast_dtype("cuda")
        named = self._modules.names.get(id(module))
        if named is not None:
            self._called.add(named)
            self._flops.add_module(module, named, result)

    def backward(self, loss: torch.Tensor, batch: object) -> None:
        """A raw Triton kernel shows no op, but it needs a Function of its own to have a gradient."""
        lacks_fp8 = self.context.run.fp8.is_asked and not self._flops.by_format[FLOAT8]
        if self._doubt or not (self._first_wrong or lacks_fp8):
            return
        with suppress(TooDeep):
            for function in filter(None, map(function_of, nodes([loss]))):
                if not function.__module__.startswith(_NO_KERNELS):
                    self._doubt = f"{function.__name__} may run kernels that cannot be seen"
                    break

    def pass_ended(self, results: Sequence[torch.Tensor]) -> None:
        asked = self._callers_autocast if self._has_replicas else None  # which the replicas may not have followed
        work = {asked: 1} if asked else self._work + self._threaded_work
        saw_autocast = self._saw_autocast or bool(self._threaded_work)
        self.context.tell(MatmulWork(work, saw_autocast, self._shares(), self._flops.emulates_fp8))

    def verdict(self, blind_spots: Sequence[str]) -> None:
        context, run = self.context, self.context.run
        if blind_spots:
            self._doubt = "some ops could not be seen"
        elif not (context.ownership.saw_backward or self._is_evaluation):
            self._doubt = "no backward pass was seen"
        if self._has_replicas:
            context.tell(Replicas(self._callers_autocast, dict(self._threaded_work)))
        if self._threaded_work:
            return
        if run.fp8.is_present:
            self._note_uncounted_layers()
            if blind_spots:
                self.cannot("the FLOPs cover only the ops that were seen")
        layers = layer_work(self._flops, context.inventory) if run.fp8.is_asked else []
        is_ours = self._first_wrong is not None and (self._first_wrong.is_guarded or self._saw_compiled)
        if is_ours or layers or not self._doubt:
            counts, shares = dict(+self._counts), self._shares()
            context.tell(Matmuls(counts, dict(self._work), self._first_wrong, self._doubt, shares, layers))
        elif self._first_wrong and not self._counts[run.precision.compute_dtype]:
            self.cannot(self._doubt)
        if not (self._flops.by_format or +self._counts) and (context.steps or blind_spots):
            self.cannot("no matmul or convolution was seen in the watched steps")

    def _shares(self) -> dict[str, float]:
        """Nothing, where the ops that were missed may be most of the work, or all of that in fp8."""
        may_hide_fp8 = self._missed_a_graph and self.context.run.fp8.is_present and not self._flops.by_format[FLOAT8]
        return {} if self._threaded_work or may_hide_fp8 else self._flops.shares()

    def _note_kernel(self, op: Op) -> None:
        """Another library's op may be the only 16-bit matmul, but it proves no fault."""
        wanted, dtype = self.context.run.precision.compute_dtype, op.outputs[0].dtype
        if dtype.is_floating_point:
            self._counts[wanted] += dtype == wanted and is_16_bit(wanted)
            self._kernels[op.site.module] = op.name
            self._doubt = f"what {op.name} computes in cannot be seen"

    def _note_uncounted_layers(self) -> None:
        if reason := uncounted_layers(self._flops, self.context.inventory, self._called, self._kernels):
            self._doubt = "the kernels of some layers cannot be seen"
            self.cannot(reason)

    def _count(self, op: Op, work: Work | None) -> None:
        wanted, dtype = self.context.run.precision.compute_dtype, op.outputs[0].dtype
        is_fp8 = work is not None and work.format in (FLOAT8, FLOAT4)
        if not (is_fp8 or is_16_bit(dtype) or dtype in (torch.float32, wanted)):
            return
        self._saw_compiled |= op.is_compiled
        self._saw_autocast = self._saw_autocast or op.info is FLEX or op.is_under_autocast
        run, module = self.context.run, op.site.module if op.site.is_guarded else None
        if is_fp8 and (is_16_bit(wanted) or run.fp8.is_asked or not run.requests):
            if is_16_bit(wanted):
                self._counts[wanted] += 1  # fp8 layers go with any 16-bit precision, and may leave it no matmul
            self._work[dtype] += 1  # so their result's dtype names the run only if all of it is fp8
            return
        if is_fp8:
            dtype = FP8.compute_dtype
        is_by_option = self.context.is_listed_op() or (dtype == torch.float32 and self._is_kept(module))
        if is_by_option and (dtype != wanted or not run.requests):
            return  # what the guard's own options ask for is no fault, and says nothing of the run's precision
        if dtype != wanted:
            if self._first_wrong is None or (module and not self._first_wrong.is_guarded):
                self._first_wrong = op.site
            if op.name == "_cudnn_rnn":
                self._doubt = "autocast runs cuDNN's RNNs in float16, whatever dtype it is given"
        self._counts[dtype] += 1
        if module and work and not run.excludes(module):
            self._work[dtype] += work.flops

    def _is_kept(self, module: Named | None) -> bool:
        options = self.context.run.options
        if module is None or not (options.fp32_modules or options.keep_fp32):
            return False
        is_fp32_module = options.fp32_modules.match_module(module.names, module.classes)
        return is_fp32_module or module.key in self._owners_of_kept

    @cached_property
    def _owners_of_kept(self) -> set[tuple[str | None, str]]:
        """Under a 16-bit `-true` precision they compute in float32."""
        run = self.context.run
        keeps_any = run.options.keep_fp32 or run.options.fp32_modules
        tensors = self.context.inventory.tensors if keeps_any and is_16_bit(run.weight_dtype) else []
        owners = ((fact.model, name.split(".")[:-1]) for fact, _ in tensors if run.keeps(fact) for name in fact.names)
        return {(model, ".".join(path[:depth])) for model, path in owners for depth in (-2, -1, len(path))}


def _is_dense(tensor: torch.Tensor) -> bool:
    return plain(tensor) is not None or not tensor.numel()
