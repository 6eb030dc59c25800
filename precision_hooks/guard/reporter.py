"""When a finding is told, by whom, and whether it stops the run."""

import dataclasses
from collections.abc import Callable

from ..errors import CannotCheck, PrecisionError, PrecisionRuntimeError
from ..facts import RankState, Run
from ..report import Finding, Report
from .console import Output
from .queue import FindingQueue
from .rank_sync import RankReport, agree
from .store import Ranks, default_store, timeout_seconds


class Council:
    """Early in a run, the ranks share their findings and stop together. Later, each only warns of its own."""

    def __init__(self, run: Run, report: Report, output: Output, publish: Callable[[list[Finding]], None]) -> None:
        self.ledger = FindingQueue(run, report, self._note_bug)
        self.headline_is_final = False
        self._run, self._report, self._output, self._publish = run, report, output, publish
        self._timeout = timeout_seconds()
        self._ranks: Ranks | None = None
        self._bugs: list[str] = []

    @property
    def can_meet(self) -> bool:
        return self._run.is_early and self._run.settings.world_size > 1

    def connect(self) -> None:
        """Hold on to the store now: a script may destroy its process group before the guard closes."""
        settings = self._run.settings
        if self.can_meet and self._ranks is None:
            self._ranks = Ranks(default_store(settings.world_size), settings.rank, settings.world_size, self._timeout)

    def settle(self, *, together: bool, state: RankState | None = None, last: bool = False) -> None:
        """Tell what is new, and raise if that stops the run. `together`: every rank is bound to come here."""
        if self.can_meet and not together:
            return
        news = RankReport(*self.ledger.take(), leaving=last)
        shared = self.can_meet and self._share(news, state)
        if not self._run.is_early:
            news.findings = [dataclasses.replace(finding, severity="warning") for finding in news.findings]
        news.stop = news.stop or (self._run.is_early and not shared and any(map(self._stops, news.findings)))
        self._run.is_early = self._run.is_early and not (news.leaving or news.stop)
        self._tell(news, shared=shared)

    def withdraw(self, reason: str) -> None:
        """From here on this rank only warns, and nobody waits for it."""
        if self.can_meet:
            with self.ledger.protect("rank-mismatch"):
                self.connect()
                assert self._ranks is not None
                self._ranks.call_off(f"rank {self._run.settings.rank} {reason}")
        self._run.is_early = False

    def leave(self) -> None:
        """Withdraw, if there have been meetings. A guard that only this rank has must not take another's number."""
        if self._ranks and self._ranks.has_met:
            self.withdraw("has ended its run")
        self._run.is_early = False

    def refuse(self, error: PrecisionError) -> None:
        """A bad setting that only this rank can know of. Raising alone would hang the others, so then it warns."""
        if self._run.settings.world_size == 1:
            raise error
        self._output.warn(f"report_path: {error}")

    def flush(self) -> None:
        """Tell what is left without raising, and with its severity: the run is ending for a reason of its own."""
        self._tell(RankReport(*self.ledger.take()), shared=False)

    def _share(self, news: RankReport, state: RankState | None) -> bool:
        try:
            self.connect()
            assert self._ranks is not None
            agreed = agree(self._ranks, news, state, self._mismatches, self._stops)
        except Exception as error:
            reason = str(error) if isinstance(error, CannotCheck) else f"the ranks' store failed: {error}"[:300]
            news.not_checked.append(f"rank-mismatch: {reason}; from there on each rank only warns, by itself")
            self._run.is_early = False
            return False
        vars(news).update(vars(agreed))
        return True

    def _mismatches(self, states: object) -> list[Finding]:
        return [finding for finding in self.ledger.verdicts(states) if not self.ledger.is_told(finding)]

    def _stops(self, finding: Finding) -> bool:
        return self._run.options.fail_on in ("warning", finding.severity)

    def _note_bug(self, text: str) -> None:
        self._bugs.append(text)  # not now: it may be in the middle of an op

    def _tell(self, news: RankReport, *, shared: bool) -> None:
        report, output = self._report, self._output
        report.findings += news.findings
        report.not_checked += [entry for entry in news.not_checked if entry not in report.not_checked]
        self._run.fired.update(finding.rule for finding in news.findings)
        error = PrecisionRuntimeError(str(report), report) if news.stop else None
        try:
            if news.findings:
                with self.ledger.protect("loggers"):
                    self._publish(news.findings)
            if error:
                output.save()
                output.tell_once(error)
            elif self.headline_is_final or news.findings:
                output.headline()
        finally:
            if shared and self._ranks:
                self._ranks.part(after_rank_zero=news.stop)
        if error:
            raise error
        output.warn_of(news.findings, shared=shared)
        while self._bugs:
            output.warn(self._bugs.pop(0))
