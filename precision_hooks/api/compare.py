"""`compare_to_float32`: how far a piece of code is from float32, where, and whether it matters."""

import dataclasses
import math
import numbers
import sys
import time
import warnings
from collections.abc import Iterator
from dataclasses import dataclass
from types import TracebackType

import torch
from torch import nn

from ..analysis.record import BlockRecorder
from ..analysis.summary import summarize_pass
from ..errors import PrecisionError, PrecisionRuntimeError, PrecisionValueError, PrecisionWarning, add_note
from ..facts import Fault, Run, Settings, Wording
from ..guard.queue import FindingQueue
from ..observe.finite import is_responsive
from ..options import Options
from ..policy.devices import Device
from ..policy.formats import is_16_bit
from ..policy.precision import precision_of
from ..report import Finding, Report
from ..report.page import render_page
from ..report.table import Table
from ..report.text import NOT_MEASURED, amount, percent, signed
from ..trace.listeners import Listener
from ..trace.op import Op, Phase
from ..trace.session import OLD_TORCH
from ..util.memory import is_out_of_memory
from ..util.names import printable

_PROGRESS_EVERY = 5.0  # seconds
_MOST_NAMED = 3  # modules or parameters, in an error's first line
_IN_CODE = Wording()
_WITHOUT_CHOICES = (
    "the output is within the tolerance, but its error leaves out choices or draws that differ from float32's; "
    "`not_checked` says which"
)


@dataclass(frozen=True)
class ModuleComparison:
    """Of a module's output, or the first tensor in it, over all its calls."""

    dtype: torch.dtype
    error: float | None  # the L2 norm of its distance from float32's, relative to float32's own; None if not measured
    largest: float  # absolute value
    error_at_least: float  # what was measured of it, where a shadow was lost on the way
    share: float | None = None  # of the squared `output_error`, which its own ops bring in


@dataclass(frozen=True)
class ParameterComparison:
    """Of a parameter's gradient. What was not measured is None."""

    error: float | None  # the L2 norm of its distance from float32's, relative to float32's own
    cosine: float | None
    part: float | None  # of the squared `gradient_error`


class _Progress(Listener):
    def __init__(self) -> None:
        self._began = time.monotonic()
        self._next_word = self._began + _PROGRESS_EVERY

    def after_op(self, op: Op) -> None:
        now = time.monotonic()
        if now > self._next_word and op.node and op.node.is_activation:
            self._next_word = now + _PROGRESS_EVERY
            part = "forward" if op.phase is Phase.FORWARD else "backward"
            done = f"{op.node.index:,} ops, {now - self._began:.0f} s"
            print(f"precision_hooks: comparing the {part} pass: {done}", file=sys.stderr)


class Comparison:
    """A context manager. Its results are there once the block has ended."""

    def __init__(self, model: nn.Module | None = None, listener: Listener | None = None, *, full: bool = True) -> None:
        """Without a model, it is of a whole script. A `listener` takes the place of the word on progress.

        One that is not `full` has only the findings that a guard would have, and no table.
        """
        self.faults: tuple[Fault, ...] = ()  # what the findings are made from
        self.limits_of_figures: tuple[str, ...] = ()  # those entries of `not_checked` that hide no finding
        self._recorder: BlockRecorder | None = BlockRecorder(model, [listener or _Progress()], full=full)
        self._label = self._recorder.label
        self._report: Report | None = None
        self._output_is_partial = False
        self._has_begun = False

    def __enter__(self) -> "Comparison":
        self.start()
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: TracebackType | None) -> None:
        if error is None:
            self.finish()
        else:
            self.explain(error)

    def start(self) -> None:
        if self._has_begun or self._recorder is None:
            raise PrecisionValueError("a comparison runs once; call compare_to_float32 again for another")
        self._has_begun = True
        self._recorder.start()

    def cancel(self) -> None:
        if self._recorder is not None:
            self._recorder.close()
            self._recorder = None

    @property
    def table(self) -> Table:
        return self.report.comparison or Table()

    @property
    def report(self) -> Report:
        if self._report is None:
            raise PrecisionValueError("the comparison has no results until its `with` block has ended without an error")
        return self._report

    @property
    def modules(self) -> dict[str, ModuleComparison]:
        """The model's modules that ran, by name. The model itself is `""`."""
        rows = (row for row in self.table.rows if row.model == self._label)
        return {
            row.name: ModuleComparison(
                getattr(torch, row.dtype), None if row.is_lower_bound else row.error, row.largest, row.error, row.share
            )
            for row in rows
        }

    @property
    def parameters(self) -> dict[str, ParameterComparison]:
        """The model's parameters that got a gradient, by name."""
        rows = (row for row in self.table.parameters if row.model == self._label)
        return {row.name: ParameterComparison(row.error, row.cosine, row.part) for row in rows}

    @property
    def output_error(self) -> float | None:
        """How far the model's output is from float32's, in `output_unit`."""
        return self.table.output_error

    @property
    def output_unit(self) -> str | None:
        """For logits it is "nats", and otherwise "relative"."""
        return self.table.output_unit

    @property
    def gradient_error(self) -> float | None:
        """The relative L2 error of all parameters' gradients."""
        return self.table.gradient_error

    @property
    def flops(self) -> dict[str, float]:
        """The share of the forward matmul, convolution and attention FLOPs in each format."""
        return dict(self.table.flops)

    @property
    def gradient_cosine(self) -> float | None:
        return self.table.gradient_cosine

    @property
    def findings(self) -> list[Finding]:
        return self.report.findings

    @property
    def not_checked(self) -> list[str]:
        return self.report.not_checked

    def check(self, tolerance: float | None = None, *, gradient_tolerance: float | None = None) -> None:
        """Raise a `PrecisionError` if there are findings, or if nothing could be measured.

        With a tolerance, also raise unless `output_error` was measured and is within it; likewise `gradient_error`.
        """
        problems = self.problems(tolerance, gradient_tolerance)
        if problems or self.findings:
            raise PrecisionRuntimeError("\n\n".join([*problems, str(self)]), self.report)
        if tolerance is not None and self.table.output_leaves_out_choices:
            warnings.warn(_WITHOUT_CHOICES, PrecisionWarning, stacklevel=2)

    def problems(self, tolerance: float | None, gradient_tolerance: float | None) -> list[str]:
        """What fails `check`, beside the findings."""
        tolerance = checked_tolerance(tolerance)
        gradient_tolerance = checked_tolerance(gradient_tolerance, "gradient tolerance")
        table, found = self.table, list[str]()
        if tolerance is not None:
            found += self._output_problems(tolerance)
        if gradient_tolerance is not None:
            found += self._gradient_problems(gradient_tolerance)
        has_figures = any(not row.is_lower_bound for row in table.rows) or table.output_error is not None
        if not found and not (table.shadowed or (has_figures and not table.is_incomplete)):
            found.append("nothing could be measured")
        elif not found and table.rows and math.isnan(table.rows[-1].largest) and not self.findings:
            found.append("the output holds NaN")
        return found

    def to_html(self) -> str:
        """One self-contained page."""
        return render_page(self.table, self.findings, self.not_checked)

    def _repr_html_(self) -> str | None:
        if self._report is None:
            return None
        return render_page(self.table, self.findings, self.not_checked, as_fragment=True)

    def __str__(self) -> str:
        notes = "\n".join(f"not checked: {printable(entry)}" for entry in self.not_checked)
        if self.report.comparison is None:
            return "\n\n".join([*map(str, self.findings), notes, "The run could not be compared with float32."])
        blocks = [self.table.render(), *map(str, self.findings), notes, self.table.verdict()]
        return "\n\n".join(filter(None, blocks))

    def __repr__(self) -> str:
        return "<a comparison with float32 that has not ended>" if self._report is None else str(self)

    def finish(self, options: Options | None = None, wording: Wording = _IN_CODE) -> None:
        """End the comparison. A fault of ours becomes an entry in `not_checked`, and never reaches the caller."""
        self._report = self._conclude(options or Options(), wording, has_failed=False)

    def explain(self, error: BaseException, options: Options | None = None, wording: Wording = _IN_CODE) -> None:
        """End the comparison for an exception, and add to that what was found in the ops before it."""
        try:
            if self._recorder is None or not isinstance(error, Exception) or isinstance(error, PrecisionError):
                return
            self._recorder.stop_tracing()
            if not is_out_of_memory(error) and is_responsive(Device(self._recorder.device_type)):
                for finding in self._conclude(options or Options(), wording, has_failed=True).findings:
                    add_note(error, f"precision_hooks: {finding}")
        finally:
            self.cancel()

    def _conclude(self, options: Options, wording: Wording, *, has_failed: bool) -> Report:
        try:
            if self._recorder is None:
                raise PrecisionValueError("it has ended already")
            weight_dtype = self._recorder.weight_dtype()
            recording, blind_spots = self._recorder.finish(has_failed=has_failed), self._recorder.blind_spots
            summary = summarize_pass(recording)
        except Exception as error:
            return Report(not_checked=[f"the comparison itself failed with {type(error).__name__}: {error}"[:400]])
        finally:
            self.cancel()
        run = _run_of(recording.device_type, weight_dtype, options, wording)
        queue = FindingQueue(lambda: run, lambda: True, [])
        for fact in (*summary.faults, *summary.outcomes):
            queue.judge(fact)
        findings, not_checked = queue.peek()
        self.faults, self._output_is_partial = summary.faults, summary.output_is_partial
        self.limits_of_figures = summary.limits_of_figures
        not_checked += [*blind_spots, *summary.limits, *summary.limits_of_figures]
        report = Report(findings=findings, not_checked=not_checked)
        if summary.table and OLD_TORCH not in blind_spots:
            report.comparison = dataclasses.replace(summary.table, faults=len(findings))
        return report

    def _output_problems(self, tolerance: float) -> Iterator[str]:
        error = self.output_error
        if error is not None and error <= tolerance and not self._output_is_partial:
            return
        found = NOT_MEASURED if error is None else amount(error, self.output_unit)
        if at_least := self.table.output_error_at_least:
            found = f"known only to be at least {amount(at_least, self.table.output_unit)}"
        if self._output_is_partial:
            found += " only where it is finite"
        problem = f"the output's error is {found}, and the tolerance is {tolerance:g}"
        shares = sorted(((each.share, each.name) for each in self.table.groups() if each.share), reverse=True)
        named = ", ".join(f"{printable(name)} {signed(share)}" for share, name in shares[:_MOST_NAMED])
        yield f"{problem}; the largest shares: {named}" if named else problem

    def _gradient_problems(self, tolerance: float) -> Iterator[str]:
        error, table = self.gradient_error, self.table
        if error is not None and error <= tolerance:
            return
        found = NOT_MEASURED if error is None else percent(error)
        if table.gradient_error_at_least:
            found = f"known only to be at least {percent(table.gradient_error_at_least)}"
        elif not table.had_backward:
            found += ", since no backward pass reached a parameter"
        problem = f"the gradient's error is {found}, and the tolerance is {tolerance:g}"
        parts = sorted(((each.part, each.name) for each in table.parameters if each.part), reverse=True)
        named = ", ".join(f"{printable(name)} {percent(part)}" for part, name in parts[:_MOST_NAMED])
        yield f"{problem}; the largest parts: {named}" if named else problem


def _run_of(device_type: str, weight_dtype: torch.dtype | None, options: Options, wording: Wording) -> Run:
    """What the rules need to know, where there is no guard to ask."""
    stored = weight_dtype if weight_dtype and is_16_bit(weight_dtype) else torch.float32
    return Run(options, Settings(Device(device_type), wording=wording), precision_of(stored, stored))


def checked_tolerance(tolerance: object, name: str = "tolerance") -> float | None:
    if tolerance is None:
        return None
    if isinstance(tolerance, bool) or not isinstance(tolerance, numbers.Real) or not 0 < float(tolerance) < math.inf:
        raise PrecisionValueError(f"the {name} must be a number above 0, not {tolerance!r:.60}")
    return float(tolerance)


def compare_to_float32(model: nn.Module) -> Comparison:
    """Run every op of the block a second time in float32, a backward pass included. The block's results do not change.

    With no backward pass, the model's output stands for the loss.
    """
    if not isinstance(model, nn.Module):
        raise PrecisionValueError(f"compare_to_float32 takes a torch.nn.Module, not {type(model).__name__}")
    return Comparison(model)
