"""Where a report goes: stderr, `warnings`, and JSON files."""

import dataclasses
import json
import multiprocessing
import sys
import warnings
from contextlib import AbstractContextManager, nullcontext, suppress
from pathlib import Path
from typing import Any

from ..errors import PrecisionError, PrecisionWarning
from ..report import Finding, Report
from ..util.files import REPORT, check_writable, write_output
from ..util.names import coloured, printable
from ..util.source import short_paths


class Console:
    def __init__(self, report: Report, path: Path | None, rank: int) -> None:
        self.report, self._path, self._rank = report, path, rank
        self._headline_told = report.headline
        self._unchecked_told = set(report.not_checked)
        self._own: list[Finding] = []
        self._written: dict[Path, str] = {}

    def check_path(self) -> None:
        """Only rank 0 can know of a bad path. Raising alone would hang the others, so then it warns."""
        try:
            if self._path and self._rank == 0:
                check_writable(self._path, REPORT)
        except PrecisionError as error:
            if self.report.world_size == 1:
                raise
            self.warn(f"report_path: {error}")

    def headline(self) -> None:
        if self._rank == 0 and self.report.models and self.report.headline != self._headline_told:
            say(self.report.headline)
            self._headline_told = self.report.headline

    def list_unchecked(self) -> None:
        for entry in self.report.not_checked if self._rank == 0 else ():
            if entry not in self._unchecked_told:
                say(f"precision_hooks: not checked: {printable(short_paths(entry))}")
        self._unchecked_told = set(self.report.not_checked)

    def sign_off(self, summary: str) -> None:
        """Another rank than 0 speaks only if it has findings of its own."""
        if self._rank == 0 or self._own:
            say(f"precision_hooks: {f'rank {self._rank}: ' if self._rank else ''}{summary}")

    def warn_of(self, findings: list[Finding], *, shared: bool) -> None:
        """Rank 0 speaks for what the ranks have shared. Otherwise each speaks for itself."""
        if not shared and self.report.world_size > 1:
            self._own += findings
        self.save()
        for finding in findings if self._rank == 0 or not shared else ():
            self.warn(self.report.render(finding))

    def warn(self, text: str) -> None:
        """With `-W error` this raises, as asked; but not on one rank of many, which would hang the rest."""
        warning: Any = PrecisionWarning(text)
        if getattr(warnings.showwarning, "__module__", "").endswith("warnings"):  # and not a logger's
            warning.shown = coloured(text, sys.stderr)
        try:
            with _clear_of_progress_bars():
                warnings.warn_explicit(warning, PrecisionWarning, "precision_hooks", 0, module="precision_hooks")
        except PrecisionWarning:
            if self.report.world_size == 1:
                raise
            say(text)

    def announce_stop(self, error: PrecisionError, *, shared: bool) -> PrecisionError:
        """Every rank raises the error. Rank 0 prints it now, before a launcher kills it; tracebacks then stay short."""
        if not shared and self.report.world_size > 1:
            self._own = self.report.findings
        self.save()
        if shared and not multiprocessing.parent_process():  # a spawning parent prints one rank's
            error.printed = True
            if self._rank == 0:
                say(str(error))
        return in_colour(error)

    def save(self) -> None:
        if self._path and self._rank == 0:
            self._write(self._path, self.report)
        if self._path and self._own:
            path = self._path.with_name(f"{self._path.name.removesuffix('.json')}.rank{self._rank}.json")
            self._write(path, dataclasses.replace(self.report, findings=self._own))

    def _write(self, path: Path, report: Report) -> None:
        text = json.dumps(report.to_dict(), indent=2) + "\n"
        if self._written.get(path) != text:
            had_failed, self._written[path] = self._written.get(path) == "", text
            try:
                write_output(path, text, REPORT)
            except OSError as error:
                self._written[path] = ""
                if not had_failed:
                    say(printable(f"precision_hooks: cannot write {path}: {error.strerror}"))


def in_colour(error: PrecisionError) -> PrecisionError:
    """For the traceback, should the error end the program."""
    error.shown = coloured(str(error), sys.stderr)
    return error


def say(text: str) -> None:
    with suppress(OSError, ValueError, AttributeError), _clear_of_progress_bars():  # stderr may be closed, or None
        sys.stderr.write(coloured(text, sys.stderr) + "\n")
        sys.stderr.flush()


def _clear_of_progress_bars() -> AbstractContextManager[Any]:
    """tqdm takes its bars down and draws them again. rich needs no help: it redirects stderr."""
    tqdm: Any = getattr(sys.modules.get("tqdm"), "tqdm", None)
    return tqdm.external_write_mode(file=sys.stderr) if getattr(tqdm, "_instances", None) else nullcontext()
