"""`compare_to_float32`: how far a piece of code is from float32, where, and whether it matters."""

import dataclasses
import sys
import time
from dataclasses import dataclass
from types import TracebackType

import torch
from torch import nn

from ..compat.walk import unwrap
from ..errors import PrecisionRuntimeError, PrecisionValueError
from ..facts import Named, Run, Settings, Wording
from ..options import Options
from ..policy.devices import Device
from ..policy.precision import HALF, precision_of
from ..report import Finding, Report
from ..report.page import render_page
from ..report.table import Table
from ..rules import RULES
from ..shadow.places import names_in
from ..shadow.recorder import Recorder
from ..util.names import printable

_PROGRESS_EVERY = 5.0  # seconds
_IN_CODE = Wording()


@dataclass(frozen=True)
class ModuleComparison:
    """Of a module's output, or the first tensor in it, over all its calls."""

    dtype: torch.dtype
    error: float  # the L2 norm of its distance from float32's, relative to float32's own
    largest: float  # absolute value


class Comparison:
    """A context manager. Its results are there once the block has ended."""

    def __init__(
        self, modules: dict[int, Named], model: nn.Module | None = None, *, whole_script: bool = False
    ) -> None:
        self._recorder = Recorder(modules, full=True, whole_script=whole_script)
        self._recorder.on_op = self._show_progress
        self._label = next((named.model for named in modules.values()), None)
        self._model = model  # held, so that no other module takes the `id` of one of its own
        self._report: Report | None = None
        self._began: float | None = None
        self._next_word = 0.0

    def __enter__(self) -> "Comparison":
        self.start()
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: TracebackType | None) -> None:
        self.finish() if error is None else self.cancel()

    def start(self) -> None:
        if self._began is not None:
            raise PrecisionValueError("a comparison runs once; call compare_to_float32 again for another")
        self._began = time.monotonic()
        self._next_word = self._began + _PROGRESS_EVERY
        self._recorder.start()

    def cancel(self) -> None:
        self._recorder.close()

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
        return {row.name: ModuleComparison(getattr(torch, row.dtype), row.error, row.largest) for row in rows}

    @property
    def gradient_cosine(self) -> float | None:
        return self.table.gradient_cosine

    @property
    def findings(self) -> list[Finding]:
        return self.report.findings

    @property
    def not_checked(self) -> list[str]:
        return self.report.not_checked

    def check(self) -> None:
        """Raise a `PrecisionError` if there are findings."""
        if self.findings:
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
            return f"{notes}\n\nThe run could not be compared with float32."
        blocks = [self.table.render(), *map(str, self.findings), notes, self.table.verdict()]
        return "\n\n".join(filter(None, blocks))

    def __repr__(self) -> str:
        return "<a comparison with float32 that has not ended>" if self._report is None else str(self)

    def finish(self, options: Options | None = None, wording: Wording = _IN_CODE) -> None:
        """End the comparison. A fault of ours becomes an entry in `not_checked`, and never reaches the caller."""
        try:
            recording = self._recorder.finish()
        except Exception as error:
            reason = f"the comparison itself failed with {type(error).__name__}: {error}"[:400]
            self._report = Report(not_checked=[reason])
            return
        finally:
            self._model = None
        stored = recording.weight_dtype if recording.weight_dtype in HALF else torch.float32
        settings = Settings(Device(recording.device_type), wording=wording)
        run = Run(options or Options(), settings, precision_of(stored, stored))
        findings = [
            dataclasses.replace(found, severity=run.options.severity.get(rule.name, found.severity))
            for fact in recording.facts
            for rule in RULES.values()
            if type(fact) in rule.checks and run.options.severity.get(rule.name) != "off"
            for found, _ in rule.checks[type(fact)](fact, run)
        ]
        table = dataclasses.replace(recording.table or Table(), faults=len(findings))
        self._report = Report(findings=findings, not_checked=list(recording.limits), comparison=table)

    def _show_progress(self) -> bool:
        if (now := time.monotonic()) > self._next_word and (ops := len(self._recorder.shadow.nodes)):
            self._next_word, seconds = now + _PROGRESS_EVERY, now - (self._began or now)
            part = "backward" if self._recorder.shadow.in_backward else "forward"
            print(f"precision_hooks: comparing the {part} pass: {ops:,} ops, {seconds:.0f} s", file=sys.stderr)
        return True


def compare_to_float32(model: nn.Module) -> Comparison:
    """Run every op of the block a second time in float32, a backward pass included. The block's results do not change.

    With no backward pass, the model's output stands for the loss.
    """
    if not isinstance(model, nn.Module):
        raise PrecisionValueError(f"compare_to_float32 takes a torch.nn.Module, not {type(model).__name__}")
    return Comparison(names_in(model, type(unwrap(model)).__name__), model)
