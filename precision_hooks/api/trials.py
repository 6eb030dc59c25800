"""Runs a model under one plan, measures it against float32, and puts the model back as it was."""

import math
import random
import sys
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import nn

from ..compat.distributed import has_fsdp
from ..compat.patching import Lifetime
from ..compat.tensors import local, map_tensors, untracked
from ..compat.walk import entries, is_quantized, places, registry, weight_hooks
from ..enforce.boundary import detach
from ..enforce.boundary_casts import Casting, add_boundary_casts
from ..enforce.keep_fp32 import matching
from ..errors import PrecisionValueError
from ..options import Options
from ..policy.precision import FP32, HALF, Precision
from ..report.recommendation import Plan
from ..shadow.output import Distance, Outputs, is_outermost, outputs_of
from ..trace.listeners import Listener, Listeners, Pass, PassKind
from ..trace.modules import ModuleIndex
from ..trace.op import Op
from ..trace.op_table import Kind
from ..trace.session import TraceSession
from ..util.patterns import Patterns
from ..util.state import RunState
from .compare import Comparison

_NOISE = 1e-4  # between two float32 runs, on a device whose kernels are not deterministic


class Trial(NamedTuple):
    plan: Plan
    comparison: Comparison | None


class _Meter(Listener):
    """A run's outputs, and each module's own FLOPs and largest value."""

    def __init__(self) -> None:
        self.flops: Counter[str] = Counter()
        self.float32_flops = 0
        self.was_called = False

    def pass_started(self, current: Pass) -> None:
        self.current, self.outputs = current, Outputs(current.graph)

    def after_op(self, op: Op) -> None:
        self.outputs.after_op(op)
        if op.node and op.node.kind in (Kind.MATMUL, Kind.ATTENTION) and op.site.module and op.site.is_guarded:
            self.flops[op.site.module.name] += (flops := op.flops())
            self.float32_flops += flops * (op.node.dtype not in HALF)

    def after_module(self, module: nn.Module, result: Any) -> None:
        modules = self.current.modules
        if modules.is_guarded(modules.names.get(id(module))) and is_outermost(module, modules):
            self.was_called = True
            for tensor in outputs_of(result)[:1]:
                self.outputs.add(module, result, tensor, untracked(tensor.clone))

    def largest(self, dtype: torch.dtype) -> dict[str, float]:
        """Of the activations in this dtype. A mask's lowest value does not count."""
        found: dict[str, float] = {}
        for node in self.current.graph.nodes:
            if node.dtype == dtype and node.is_activation and (ends := self.current.graph.extremes(node)):
                size = max(ends[1], -ends[0] * (node.kind is Kind.MATMUL and node.name != "baddbmm"))
                name = node.site.module.name if node.site.module else ""
                found[name] = max(found.get(name, 0.0), math.inf if math.isnan(size) else size)
        return found


class Trials:
    """Making it runs the model twice in float32."""

    def __init__(self, model: nn.Module, forward: Callable[[], object], on_run: Callable[[], object]) -> None:
        _check(model)
        self._model, self._forward, self._on_run = model, forward, on_run
        self.names = [place.prefix[:-1] for place in places(model)]
        self.devices = {entry.tensor.device for entry in entries(model)}
        self.device = next((each for each in self.devices if each.type != "cpu"), torch.device("cpu"))
        exact = self._measure(FP32, [], compares=False)[0]
        if not exact.was_called:
            raise PrecisionValueError(f"forward() never called the model ({type(model).__name__}), nor a part of it")
        if not (last := exact.outputs.last_ones()):
            raise PrecisionValueError("the model returned no floating-point tensor, so it has no error to measure")
        self._exact = {at: each for at, each in enumerate(exact.outputs.all.values()) if each in last}
        self.flops, self.largest = exact.flops, exact.largest(torch.float32)
        self.draws = any(node.is_random for node in exact.current.graph.nodes)
        again = self._distance(self._measure(FP32, [], compares=False)[0])
        if not again.error <= _NOISE:
            cause = "is inf or NaN" if math.isinf(again.error) else "differs from one call to the next"
            raise PrecisionValueError(
                f"in float32, the model's output {cause}; forward() must give the same finite result from the same "
                "random state, so take its batch from a variable, and not from an iterator"
            )
        self.unit = again.unit

    def run(self, precision: Precision, patterns: list[str], *, compares: bool) -> Trial:
        """Only a run that `compares` can have findings."""
        meter, comparison = self._measure(precision, patterns, compares=compares)
        largest = max(meter.largest(torch.float16).values(), default=0.0)
        plan = Plan(
            str(precision),
            patterns,
            self._distance(meter).error,
            meter.float32_flops / max(1, meter.flops.total()),
            largest if precision.compute_dtype == torch.float16 else None,
            tuple(dict.fromkeys(finding.rule for finding in comparison.findings)) if comparison else (),
        )
        return Trial(plan, comparison)

    def _distance(self, meter: _Meter) -> Distance:
        distance, outputs = Distance(), list(meter.outputs.all.values())
        for at, exact in self._exact.items():
            if at >= len(outputs) or outputs[at].shape != exact.shape:  # a choice has led elsewhere
                return distance if distance.weight else Distance(squares=math.inf)
            distance.add(outputs[at].values, exact.values.clone(), exact.dim)
        return distance

    def _measure(
        self, precision: Precision, patterns: list[str], *, compares: bool
    ) -> tuple[_Meter, Comparison | None]:
        def fail(listeners: object, error: Exception) -> None:
            failures.append(error)

        self._on_run()
        meter, failures = _Meter(), list[Exception]()
        with self._applied(precision, patterns):
            if comparison := Comparison(self._model, meter) if compares else None:
                with comparison:
                    self._forward()
            else:
                with TraceSession(ModuleIndex.of(self._model), Listeners(Listener, fail)) as session:
                    session.listeners.keep([meter])
                    session.start_pass(PassKind.EVALUATION)
                    self._forward()
        if failures:
            raise failures[0]
        return meter, comparison

    @contextmanager
    def _applied(self, precision: Precision, patterns: list[str]) -> Iterator[None]:
        model, dtype, chosen = self._model, precision.weight_dtype, Patterns(patterns)
        with Lifetime() as during:
            during.on_close(RunState.now(self.devices).restore)
            during.on_close(random.setstate, random.getstate())
            if numpy := sys.modules.get("numpy"):
                during.on_close(numpy.random.set_state, numpy.random.get_state())
            during.enter_context(torch.compiler.set_stance("force_eager"))
            torch.set_grad_enabled(False)
            _make_changes_temporary(model, during)
            kept = matching(model, Options(fp32_modules=chosen))
            _swap_in_copies(model, dtype, {id(entry.tensor) for entry in kept})
            if patterns:
                kept = matching(model, Options(fp32_modules=chosen))
                add_boundary_casts(model, kept, chosen, dtype if dtype in HALF else None, Casting.STORED)
            _cast_inputs(model, dtype, during)
            is_mixed = precision.compute_dtype != dtype
            low = precision.compute_dtype if is_mixed else None
            with torch.autocast(self.device.type, low, enabled=is_mixed, cache_enabled=False):
                yield


def _check(model: nn.Module) -> None:
    for entry in entries(model):
        tensor, name = entry.tensor, entry.names[0]
        if local(tensor) is not tensor or hasattr(tensor, "ds_tensor") or has_fsdp([entry.slots[0][0], model]):
            raise PrecisionValueError(f"the model is sharded ({name}); a recommendation needs it whole, on one rank")
        if tensor.is_meta or nn.parameter.is_lazy(tensor):
            raise PrecisionValueError(f"{name} has no values yet: it is lazy, or on the meta device")
        if is_quantized(tensor) and not entry.is_buffer:
            raise PrecisionValueError(f"{name} is quantized, so there is no float32 model to measure against")


def _make_changes_temporary(model: nn.Module, during: Lifetime) -> None:
    """To any attribute or table of a module's. Then take off the casts and the autocast that it may have."""

    def restore(table: Any, before: Any) -> None:
        table.clear()
        table.update(before)

    modules = [module for module in model.modules() if not isinstance(module, torch.jit.ScriptModule)]
    for owner in (*modules, *(hook for module in modules for hook in weight_hooks(module))):
        for table in (vars(owner), *(value for value in vars(owner).values() if isinstance(value, dict))):
            during.on_close(restore, table, dict(table))
    for module in modules:
        if "_original_forward" in vars(module):  # Accelerate's
            vars(module)["forward"] = vars(module)["_original_forward"]
        detach(module)


def _swap_in_copies(model: nn.Module, dtype: torch.dtype, kept: set[int]) -> None:
    """Of what needs another dtype, and of what a forward pass may write to."""
    for entry in entries(model):
        tensor, slots = entry.tensor, [slot for slot in entry.slots if not isinstance(slot[0], torch.jit.ScriptModule)]
        wanted = tensor.dtype if not tensor.is_floating_point() else torch.float32 if id(tensor) in kept else dtype
        if entry.is_buffer or wanted != tensor.dtype or any(getattr(module, "max_norm", None) for module, _ in slots):
            copy = tensor.detach().to(wanted, copy=True)
            copy = copy if entry.is_buffer else nn.Parameter(copy, requires_grad=False)
            for module, key in slots:
                registry(module, entry.is_buffer)[key] = copy


def _cast_inputs(model: nn.Module, dtype: torch.dtype, during: Lifetime) -> None:
    """As a framework casts the batch."""
    ours, depth = set(map(id, model.modules())), [0]

    def cast(value: Any) -> Any:
        return value.to(dtype) if isinstance(value, torch.Tensor) and value.is_floating_point() else value

    def call(proceed: Callable[..., Any], module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        if depth[0] or id(module) not in ours:
            return proceed(module, *args, **kwargs)
        args, kwargs = map_tensors(cast, (args, kwargs))
        try:
            depth[0] = 1
            return proceed(module, *args, **kwargs)
        finally:
            depth[0] = 0

    during.intercept(nn.Module, "__call__", call)
