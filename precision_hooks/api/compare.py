"""`compare_to_float32`: how far a piece of code is from float32, where, and whether it matters."""

import dataclasses
import math
import numbers
import sys
import time
from collections.abc import Sequence
from dataclasses import dataclass
from types import TracebackType

import torch
from torch import nn

from ..errors import PrecisionRuntimeError, PrecisionValueError
from ..facts import Fault, Run, Settings, Wording
from ..guard.queue import FindingQueue
from ..options import Options
from ..policy.devices import Device
from ..policy.precision import HALF, precision_of
from ..report import Finding, Report
from ..report.page import render_page
from ..report.table import NOT_MEASURED, Table, amount, signed
from ..shadow.recorder import Recorder
from ..trace.listeners import Listener, Listeners, PassKind
from ..trace.modules import ModuleIndex
from ..trace.op import Op, Phase
from ..trace.session import OLD_TORCH, TraceSession
from ..util.names import printable

_PROGRESS_EVERY = 5.0  # seconds
_IN_CODE = Wording()


@dataclass(frozen=True)
class ModuleComparison:
    """Of a module's output, or the first tensor in it, over all its calls."""

    dtype: torch.dtype
    error: float | None  # the L2 norm of its distance from float32's, relative to float32's own; None if not measured
    largest: float  # absolute value
    error_at_least: float  # what was measured of it, where a shadow was lost on the way
    share: float | None = None  # of the squared `output_error`, which its own ops bring in


class _Progress(Listener):
    def __init__(self) -> None:
        self._began = time.monotonic()
        self._next_word = self._began + _PROGRESS_EVERY

    def after_op(self, op: Op) -> None:
        if (now := time.monotonic()) > self._next_word and op.node and op.node.is_activation:
            self._next_word, part = now + _PROGRESS_EVERY, "forward" if op.phase is Phase.FORWARD else "backward"
            done = f"{op.node.index:,} ops, {now - self._began:.0f} s"
            print(f"precision_hooks: comparing the {part} pass: {done}", file=sys.stderr)


class Comparison:
    """A context manager. Its results are there once the block has ended."""

    def __init__(self, model: nn.Module | None = None, listener: Listener | None = None) -> None:
        """Without a model, it is of a whole script. A `listener` takes the place of the word on progress."""
        self.faults: tuple[Fault, ...] = ()  # what the findings are made from
        self._listener = listener or _Progress()
        modules = ModuleIndex({}) if model is None else ModuleIndex.of(model)
        self._session = TraceSession(modules, Listeners(Listener, self._note_failure))
        self._label = next((named.model for named in modules.names.values()), None)
        self._model = model  # held, so that no other module takes the `id` of one of its own
        self._recorder: Recorder | None = None
        self._report: Report | None = None
        self._failure: Exception | None = None
        self._has_begun = False

    def __enter__(self) -> "Comparison":
        self.start()
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: TracebackType | None) -> None:
        self.finish() if error is None else self.cancel()

    def start(self) -> None:
        if self._has_begun:
            raise PrecisionValueError("a comparison runs once; call compare_to_float32 again for another")
        self._has_begun = True
        try:
            self._session.listeners.keep([self._listener])
            current = self._session.__enter__().start_pass(PassKind.TRAINING)
            self._recorder = Recorder(current, full=True, whole_script=self._model is None)
            self._session.listeners.keep([self._recorder, self._listener])
        except BaseException:
            self.cancel()
            raise

    def cancel(self) -> None:
        self._session.close()
        self._session.listeners.keep([])
        self._session.modules.strangers.clear()
        self._model, self._recorder, self._listener = None, None, Listener()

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
    def output_error(self) -> float | None:
        """How far the model's output is from float32's, in `output_unit`."""
        return self.table.output_error

    @property
    def output_unit(self) -> str | None:
        """For logits it is "nats", and otherwise "relative"."""
        return self.table.output_unit

    @property
    def gradient_cosine(self) -> float | None:
        return self.table.gradient_cosine

    @property
    def findings(self) -> list[Finding]:
        return self.report.findings

    @property
    def not_checked(self) -> list[str]:
        return self.report.not_checked

    def check(self, tolerance: float | None = None) -> None:
        """Raise a `PrecisionError` if there are findings, nothing could be measured, or `output_error` is too large."""
        table, error = self.table, self.output_error
        if checked_tolerance(tolerance) is not None and (error is None or error > (tolerance or 0)):
            found = NOT_MEASURED if error is None else amount(error, self.output_unit)
            largest = sorted((each for each in table.groups() if each.share), key=lambda each: -(each.share or 0))[:3]
            shares = ", ".join(f"{printable(each.name)} {signed(each.share or 0)}" for each in largest)
            problem = f"the output's error is {found}, and the tolerance is {tolerance:g}"
            raise PrecisionRuntimeError(
                f"{problem}{f'; the largest shares: {shares}' * bool(shares)}\n\n{self}", self.report
            )
        if self.findings or not (table.rows or table.dtypes) or (table.is_incomplete and not table.shadowed):
            raise PrecisionRuntimeError(str(self), self.report)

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
        try:
            self._session.close()
            if self._failure or not self._recorder:
                raise self._failure or PrecisionValueError("it has not been started")
            recording = self._recorder.finish()
        except Exception as error:
            reason = f"the comparison itself failed with {type(error).__name__}: {error}"[:400]
            self._report = Report(not_checked=[reason])
            return
        finally:
            self.cancel()
        stored = recording.weight_dtype if recording.weight_dtype in HALF else torch.float32
        run = Run(
            options or Options(), Settings(Device(recording.device_type), wording=wording), precision_of(stored, stored)
        )
        queue = FindingQueue(lambda: run, lambda: True, [])
        self.faults = recording.faults
        for fact in (*recording.faults, *recording.outcomes):
            queue.judge(fact)
        findings, not_checked = queue.peek()
        not_checked += [*self._session.blind_spots, *recording.limits]
        table = dataclasses.replace(recording.table or Table(), faults=len(findings))
        is_blind = OLD_TORCH in self._session.blind_spots
        self._report = Report(findings=findings, not_checked=not_checked, comparison=None if is_blind else table)

    def _note_failure(self, listeners: Sequence[Listener], error: Exception) -> None:
        self._failure = self._failure or error


def checked_tolerance(tolerance: object) -> float | None:
    if tolerance is None:
        return None
    if isinstance(tolerance, bool) or not isinstance(tolerance, numbers.Real) or not 0 < float(tolerance) < math.inf:
        raise PrecisionValueError(f"the tolerance must be a number above 0, not {tolerance!r:.60}")
    return float(tolerance)


def compare_to_float32(model: nn.Module) -> Comparison:
    """Run every op of the block a second time in float32, a backward pass included. The block's results do not change.

    With no backward pass, the model's output stands for the loss.
    """
    if not isinstance(model, nn.Module):
        raise PrecisionValueError(f"compare_to_float32 takes a torch.nn.Module, not {type(model).__name__}")
    return Comparison(model)
