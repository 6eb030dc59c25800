"""Runs the model under one plan, as that would be applied, and holds the result against the float32 run."""

import math
from collections import Counter
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import nn

from ...analysis.largest import largest_by_module
from ...compat.dispatch import hidden_from_modes
from ...compat.patching import Lifetime
from ...compat.tensors import untracked
from ...compat.walk import places
from ...errors import PrecisionError, PrecisionRuntimeError, PrecisionValueError
from ...facts import Fault
from ...float32 import Draws, NoFloat32Run
from ...float32.run import describe
from ...float32.sandbox import Sandbox, SandboxMode
from ...policy.formats import is_16_bit, is_low_precision
from ...policy.precision import FP8, FP32, dtype_name
from ...report.recommendation import Plan
from ...report.table import Table
from ...report.text import RELATIVE
from ...rules.ignored import IGNORED
from ...shadow.distance import Distance
from ...shadow.output import Outputs, outputs_of
from ...trace.flops import FLOAT8, FlopCount
from ...trace.graph import OpGraph, walk
from ...trace.listeners import Listener, Pass
from ...trace.op import Op
from ...trace.op_table import Kind
from ...util.memory import is_out_of_memory
from ...util.patterns import Patterns, as_text
from ..compare import Comparison
from . import fp8_layers, setups
from .calls import CallKey, watch_calls
from .gradients import Gradients, backward, backward_as_a_run_would, gradient_error, gradients_of, loss_in
from .reference import NOISE, Reference, check_measurable, take_reference
from .setups import Setup, Usage

_REFUSALS = (RuntimeError, AssertionError, TypeError, ValueError)  # how ops and models refuse a dtype
_PICKS = frozenset({"topk", "sort", "argsort", "argmax", "argmin", "kthvalue"})
_MOST_HOPS = 8  # from a layer to a choice, through a softmax, a bias or a mask
_SMALLER = "try a smaller batch, or shorter sequences"


class Trial(NamedTuple):
    plan: Plan
    faults: tuple[Fault, ...]
    table: Table  # with shares, if they were asked for
    flops: Counter[str]  # each module's own
    largest: dict[str, float]  # each module's own largest activation, in the dtype that the plan computes in
    is_ignored: bool  # the model's own code decides its dtype
    choosers: list[str]  # the layers from whose results it picks, as from a router's


@dataclass
class _Result:
    meter: "_Meter"
    comparison: Comparison
    draws: tuple[torch.dtype, ...]
    gradients: Gradients
    scale: float


class _Meter(Listener):
    """What a plan needs besides its comparison: its FLOPs, and its outputs to hold against a real float32 run."""

    def __init__(self) -> None:
        self.flops = FlopCount()
        self.draws_in_attention = False

    def pass_started(self, current: Pass) -> None:
        self.graph, self.outputs = current.graph, Outputs(current.graph)

    def after_op(self, op: Op) -> None:
        self.outputs.after_op(op)
        if op.site.module and op.site.is_guarded:
            self.flops.add(op)
        if op.info.kind is Kind.ATTENTION and op.draws:
            self.draws_in_attention = True

    def keep(self, key: CallKey, module: nn.Module, result: Any) -> None:
        with hidden_from_modes():
            for tensor in outputs_of(result)[:1]:
                self.outputs.add(module, result, tensor, (key, untracked(tensor.clone)))


class _NotingDraws(SandboxMode):
    def __init__(self, sandbox: Sandbox, draws: Draws) -> None:
        super().__init__(sandbox)
        self._draws = draws

    def run(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        self._draws.note(func, args, kwargs)
        return super().run(func, args, kwargs)


class Trials:
    """The runs of one model. Making it takes the reference, and measures the plan `32-true`."""

    def __init__(
        self,
        model: nn.Module,
        forward: Callable[[], object],
        usage: Usage,
        *,
        with_gradients: bool,
        on_run: Callable[[], object],
    ) -> None:
        check_measurable(model)
        self.model, self.usage, self.with_gradients = model, usage, with_gradients
        self.names = [place.prefix[:-1] for place in places(model)]
        self.notes: dict[str, None] = {}
        self.unit = RELATIVE
        self.flops: Counter[str] = Counter()  # each module's own, in the first plan that ran
        self.ran_out_of_memory = False
        self._forward, self._on_run = forward, on_run
        self._reference: Reference | None = self._take_reference(with_gradients=with_gradients)
        if kernels := self._reference.kernels:
            self.note(f"The reference gave {', '.join(kernels[:3])} float32 inputs, but cannot see into such kernels.")
        (self.float32_setup,) = setups.setups_for(FP32, model, usage)
        self.in_float32 = self.run(self.float32_setup)
        if self.in_float32 is None and (fallback := self.float32_setup.fallback(model)):
            self.in_float32 = self.run(fallback)
        if self.in_float32 is None or self.in_float32.plan.error > NOISE:
            self._check_repeatable()

    def note(self, text: str) -> None:
        self.notes[text] = None

    def run(
        self, setup: Setup, fp32_modules: Sequence[str] = (), fp8: Collection[str] = (), *, with_shares: bool = False
    ) -> Trial | None:
        """`fp8` names the layers to convert. None if the plan does not run, and then a note says why."""
        patterns = list(dict.fromkeys((*map(as_text, self.usage.run.options.fp32_modules), *fp32_modules)))
        name = str(FP8 if fp8 else setup.precision)
        self._on_run()
        try:
            result = self._measure(setup, patterns, fp8, with_shares=with_shares)
        except (MemoryError, *_REFUSALS) as error:
            if is_out_of_memory(error):
                self.ran_out_of_memory = True
                self.note(f"Memory ran out while measuring a plan in {name}, so better ones may exist; {_SMALLER}.")
            elif isinstance(error, PrecisionError):
                self.note(f"A plan in {name} could not be measured: {error}")
            else:
                how = f" with {' '.join(fp32_modules)} in float32" if fp32_modules else ""
                after = f" after {setup.line}" if setup.line else ""
                self.note(f"The model does not run in {name}{how}{after}: {describe(error)[:240]}")
            return None
        return self._judge(result, setup, patterns, fp8)

    def _measure(self, setup: Setup, patterns: list[str], fp8: Collection[str], *, with_shares: bool) -> _Result:
        model, meter, draws, scale = self.model, _Meter(), Draws(), 1.0
        is_scaled = self.with_gradients and setup.precision.compute_dtype == torch.float16
        if is_scaled and with_shares:  # a comparison follows one backward pass, so the scale has to be known
            scale = self._measure(setup, patterns, fp8, with_shares=False).scale
        with Lifetime() as during:
            sandbox = Sandbox(during)
            during.enter_context(torch.compiler.set_stance("force_eager"))
            during.enter_context(torch.autocast(self._device, enabled=False))
            sandbox.adopt(model)
            setups.remove_accelerates_autocast(model)
            fp8_layers.convert_only(model, fp8)
            setups.apply(setup, patterns, model, self.usage, during)
            torch.set_grad_enabled(self.with_gradients)
            protected = _NotingDraws(sandbox, draws)
            with Comparison(model, meter, full=with_shares) as comparison, protected:
                loss = self._run_forward(setup, meter)
                if loss is not None and with_shares:
                    backward(loss, scale)
            if meter.done:  # it has raised
                raise PrecisionRuntimeError("; ".join(comparison.not_checked))
            narrow_draws = tuple(draws.dtypes) if any(map(is_low_precision, draws.dtypes)) else ()
            if loss is not None and not with_shares:
                with protected:
                    scale = backward_as_a_run_would(model, loss, is_scaled=is_scaled)
            return _Result(meter, comparison, narrow_draws, gradients_of(model), scale)

    def _run_forward(self, setup: Setup, meter: _Meter) -> torch.Tensor | None:
        """Returns the loss, if gradients are measured."""
        with Lifetime() as during:
            watch_calls(self.model, during, meter.keep, setups.input_cast(setup, self.usage))
            if setup.autocast:
                during.enter_context(torch.autocast(self._device, setup.autocast, cache_enabled=False))
            result = self._forward()
        return loss_in(result) if self.with_gradients else None

    def _judge(self, result: _Result, setup: Setup, patterns: list[str], fp8: Collection[str]) -> Trial:
        meter, comparison, dtype = result.meter, result.comparison, setup.precision.compute_dtype
        reference = self._reference_for(result.draws)
        self._note_limits(result)
        largest, shares = largest_by_module(meter.graph, dtype), meter.flops.shares()
        of_kept, others = _work_by_format(meter.flops, Patterns(patterns))
        is_ignored = not fp8 and _is_ignored(dtype, others)
        findings = [finding.rule for finding in comparison.findings]
        if is_ignored or of_kept.keys() - {"float32", "float64"}:
            findings.append(IGNORED.name)
        if is_ignored:
            main = others.most_common(1)[0][0]
            self.note(
                f"The model's own code computes in {main}; {setup.precision} needs those casts or autocast removed."
            )
        plan = Plan(
            str(FP8 if fp8 else setup.precision),
            patterns,
            self._output_error(meter, reference),
            shares.get("float32", 0.0) if shares else float(dtype == torch.float32),
            max(largest.values(), default=0.0) if dtype == torch.float16 else None,
            tuple(dict.fromkeys(findings)),
            gradient_error(result.gradients, result.scale, reference.gradients) if self.with_gradients else None,
            fp8_layers.patterns_for(fp8, self.names),
            shares.get(FLOAT8, 0.0),
            setup.line,
        )
        flops = Counter({module.name: work.total() for module, work in meter.flops.by_module.items() if module})
        self.flops = self.flops or flops
        return Trial(plan, comparison.faults, comparison.table, flops, largest, is_ignored, _choosers(meter.graph))

    def _output_error(self, meter: _Meter, reference: Reference) -> float:
        distance = Distance()
        for output in meter.outputs.last_ones():
            key, real = output.values
            if key in reference.outputs and reference.outputs[key].shape == real.shape:
                distance.add(real, reference.outputs[key], output.dim)
            else:
                self.note("Under some plans a choice led to other calls than in float32. Those are not in the error.")
        if not distance.total:
            return math.inf
        if distance.error is None:
            raise PrecisionValueError("in float32, the model's output is inf or NaN, so it has no error to measure")
        if distance.undefined:
            self.note("Part of the output is inf or NaN in float32 too. The errors are those of the rest.")
        self.unit = distance.unit
        return distance.error

    def _note_limits(self, result: _Result) -> None:
        """A plan's errors come from two real runs. Only its findings and its shares depend on the shadow."""
        if result.meter.draws_in_attention and self._device != "cpu":
            self.note("Attention's dropout may draw otherwise in float32; model.eval() gives surer figures.")
        for entry in result.comparison.not_checked:
            if "memory ran short" in entry or is_out_of_memory(RuntimeError(entry)):
                self.ran_out_of_memory = True
                self.note(f"Memory ran short, so some findings or better plans may have been missed; {_SMALLER}.")
            elif entry not in result.comparison.limits_of_figures:
                self.note(f"Not checked for findings: {entry}")

    @property
    def _device(self) -> str:
        return self.usage.run.settings.device.type

    def _reference_for(self, draws: tuple[torch.dtype, ...]) -> Reference:
        """Random numbers depend on the dtype that they are drawn in. Only one reference is held at a time."""
        if self._reference is None or self._reference.draws != draws:
            self._reference = None
            self._reference = self._take_reference(with_gradients=self.with_gradients, draws=draws)
        return self._reference

    def _check_repeatable(self) -> None:
        if not self._reference_for(()).agrees_with(self._take_reference(with_gradients=False)):
            raise PrecisionValueError(
                "in float32, the model's output differs from one call to the next; forward() must give the same result "
                "from the same random state, so take its batch from a variable, and not from an iterator"
            )

    def _take_reference(self, *, with_gradients: bool, draws: tuple[torch.dtype, ...] = ()) -> Reference:
        self._on_run()
        try:
            return take_reference(self.model, self._forward, with_gradients=with_gradients, draws=draws)
        except (NoFloat32Run, MemoryError, RuntimeError) as error:
            cause = error.__cause__ or error
            if is_out_of_memory(cause):
                raise PrecisionRuntimeError(f"memory ran out in the float32 run of the model; {_SMALLER}") from error
            if not isinstance(error, NoFloat32Run):
                raise
            if isinstance(cause, PrecisionError):
                raise cause from None
            raise PrecisionValueError(f"forward() gives no float32 run to measure against: {error}") from cause


def _choosers(graph: OpGraph) -> list[str]:
    nodes = graph.nodes

    def before(at: int) -> tuple[int, ...]:
        is_float = nodes[at].dtype.is_floating_point or nodes[at].name in _PICKS
        return nodes[at].parents if is_float and nodes[at].kind is not Kind.MATMUL else ()

    picks = (node.index for node in nodes if node.name in _PICKS and node.is_read)
    layers = (nodes[at].site.module for at in walk(picks, before, _MOST_HOPS) if nodes[at].kind is Kind.MATMUL)
    return list(dict.fromkeys(module.name for module in layers if module and module.name))


def _work_by_format(flops: FlopCount, kept: Patterns) -> tuple[Counter[str], Counter[str]]:
    """That of the modules that are kept in float32, and that of the others."""
    of_kept: Counter[str] = Counter()
    others: Counter[str] = Counter()
    for module, work in flops.by_module.items():
        is_kept = module is not None and kept.match_module(module.names, module.classes)
        (of_kept if is_kept else others).update(work)
    return of_kept, others


def _is_ignored(dtype: torch.dtype, work: Counter[str]) -> bool:
    """As the guard judges it: none of the work is in the 16-bit dtype, or most of a float32 run's is in another."""
    as_asked = work[dtype_name(dtype)]
    return not as_asked and work.total() > 0 if is_16_bit(dtype) else 2 * as_asked < work.total()
