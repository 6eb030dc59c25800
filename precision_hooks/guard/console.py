"""Where a report goes: stderr, `warnings`, and JSON files."""

import dataclasses
import json
import multiprocessing
import sys
import warnings
from contextlib import AbstractContextManager, nullcontext, suppress
from pathlib import Path
from types import TracebackType

from ..errors import PrecisionError, PrecisionWarning
from ..report import Finding, Report
from ..util.files import write_whole
from ..util.names import printable


class Output:
    def __init__(self, report: Report, path: Path | None, rank: int, *, headline_told: str = "") -> None:
        self.headline_told = headline_told
        self._report, self._path, self._rank = report, path, rank
        self._own: list[Finding] = []
        self._written: dict[Path, str] = {}

    def headline(self) -> None:
        if self._rank == 0 and self._report.headline != self.headline_told:
            say(self._report.headline)
        self.headline_told = self._report.headline

    def warn_of(self, findings: list[Finding], *, shared: bool) -> None:
        """Rank 0 speaks for what the ranks have shared. Otherwise each speaks for itself."""
        if not shared and self._report.world_size > 1:
            self._own += findings
        self.save()
        for finding in findings if self._rank == 0 or not shared else ():
            self.warn(self._report.render(finding))

    def warn(self, text: str) -> None:
        """With `-W error` this raises, as asked; but not on one rank of many, which would hang the rest."""
        try:
            with _clear_of_progress_bars():
                warnings.warn_explicit(text, PrecisionWarning, "precision_hooks", 0, module="precision_hooks")
        except PrecisionWarning:
            if self._report.world_size == 1:
                raise
            say(text)

    def save(self) -> None:
        if self._path and self._rank == 0:
            self._write(self._path, self._report)
        if self._path and self._own:
            path = self._path.with_name(f"{self._path.name.removesuffix('.json')}.rank{self._rank}.json")
            self._write(path, dataclasses.replace(self._report, findings=self._own))

    def tell_once(self, error: PrecisionError) -> None:
        """Every rank raises the error. Rank 0 prints it now, before a launcher kills it; tracebacks then stay short."""
        if self._report.world_size == 1 or multiprocessing.parent_process():  # a spawning parent prints one rank's
            return
        if self._rank == 0:
            say(str(error))
        mark_printed(error)
        previous = sys.excepthook

        def hook(kind: type[BaseException], value: BaseException, traceback: TracebackType | None) -> None:
            if was_printed(value):
                return say(f"{kind.__name__}: rank {self._rank} stops for the findings that rank 0 has printed")
            previous(kind, value, traceback)

        sys.excepthook = hook

    def _write(self, path: Path, report: Report) -> None:
        text = json.dumps(report.to_dict(), indent=2) + "\n"
        if self._written.get(path) != text:
            had_failed, self._written[path] = self._written.get(path) == "", text
            try:
                write_whole(path, text)
            except OSError as error:
                self._written[path] = ""
                if not had_failed:
                    say(printable(f"precision_hooks: cannot write {path}: {error.strerror}"))


def say(text: str) -> None:
    with suppress(OSError, ValueError, AttributeError), _clear_of_progress_bars():  # stderr may be closed, or None
        sys.stderr.write(text + "\n")
        sys.stderr.flush()


def mark_printed(error: BaseException) -> None:
    vars(error)["_printed"] = True


def was_printed(error: BaseException) -> bool:
    return "_printed" in vars(error)


def _clear_of_progress_bars() -> AbstractContextManager[object]:
    """tqdm takes its bars down and draws them again. rich needs no help: it redirects stderr."""
    tqdm = getattr(sys.modules.get("tqdm"), "tqdm", None)
    return tqdm.external_write_mode(file=sys.stderr) if getattr(tqdm, "_instances", None) else nullcontext()  # type: ignore[union-attr]
