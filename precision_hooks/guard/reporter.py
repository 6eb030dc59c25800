"""When findings are told, and whether they stop the run. Nothing else writes the report."""

import dataclasses
from collections import Counter
from collections.abc import Callable, Mapping
from typing import Any

from ..errors import PrecisionRuntimeError
from ..facts import HistoryRow, LostShare, PassesWatched, RankState, ShadowedPasses
from ..observe.probes.base import Host
from ..options import Options
from ..policy.matmul import current_level
from ..policy.precision import dtype_name
from ..report import Finding, Report
from ..util.names import count
from .console import Console
from .history import describe_shadowed, with_row
from .queue import FindingQueue
from .ranks.merge import RankReport
from .ranks.sync import RankSync
from .resolver import Resolver, support_in_effect


class Reporter:
    """Early in a run, the ranks share their findings and stop together. Later, each only warns of its own."""

    def __init__(
        self,
        console: Console,
        queue: FindingQueue,
        sync: RankSync,
        options: Options,
        host: Host,
        steps: Callable[[], int],
    ) -> None:
        """The console's report may be that of a fit, which an evaluation goes on with."""
        self.report: Report = console.report
        self._steps = steps
        self._console, self._queue, self._sync, self._fail_on = console, queue, sync, options.fail_on
        self._loggers = host if options.log_findings else Host()
        self._unchecked = list(self.report.not_checked)
        self._earlier = dataclasses.replace(self.report)

    def describe(self, resolver: Resolver, labels: list[str]) -> None:
        """What the run is. The description of an earlier fit stays, since that knew more."""
        report, run, stored, engine = self.report, resolver.run, resolver.stored, resolver.run.engine
        report.models = list(dict.fromkeys((*report.models, *labels)))
        report.matmul_precision = current_level(run.settings.device.type)
        if self._earlier.models:
            return
        precision = resolver.precision_in_effect()
        report.precision, report.device = str(precision), str(run.settings.device)
        report.support, report.flops = support_in_effect(run).support.level, dict(run.flops)
        report.policy = {"stored": dtype_name(stored), "computed": dtype_name(precision.compute_dtype)}
        if resolver.layout:
            report.policy["layout"] = resolver.layout
        if resolver.lacks_autocast:
            report.policy["autocast"] = "none"
        if engine:
            report.policy["reduced"] = dtype_name(engine.reduced or stored)
        if engine and engine.traits.owns_weights:
            report.policy["engine"] = engine.name
            if engine.master and engine.master != stored:
                report.policy["stored"] += f" with {dtype_name(engine.master)} masters"

    def note_changes(self, changes: list[str], casts: Mapping[str, int]) -> None:
        self.report.changes = list(dict.fromkeys((*self.report.changes, *changes)))
        self.report.op_casts = {op: number + self._earlier.op_casts.get(op, 0) for op, number in casts.items()}

    def publish(
        self,
        *,
        on_all_ranks: bool,
        headline: bool,
        state: RankState | None = None,
        leaving: bool = False,
        final: bool = False,
    ) -> None:
        """Tell what is new, and raise if that stops the run.

        While the ranks act together, news waits for a place where all of them come. `leaving`: if they do come, this
        is the last sync point. `final`: it is the last in any case.
        """
        if self._sync.is_together and not on_all_ranks:
            return
        mine = RankReport(*self._queue.peek(), leaving=leaving)
        mine.stop = self._fail_on == "unchecked" and bool(mine.not_checked)
        agreed = self._sync.exchange(mine, state, self._queue.preview, self._stops, final=final)
        if agreed or not self._sync.is_together:
            if not agreed:
                mine.stop = self._sync.may_stop and (mine.stop or any(map(self._stops, mine.findings)))
            self._tell(self._queue, agreed or mine, headline=headline, shared=bool(agreed))

    def stop(self, queue: FindingQueue) -> None:
        """Raise for what is queued, with what this rank knows."""
        self._tell(queue, RankReport(*queue.peek(), stop=True), headline=False, shared=False)

    def sign_off(self, length: str, latest: Mapping[type, Any]) -> None:
        """The closing line."""
        severities = Counter(finding.severity for finding in self.report.findings)
        unchecked = {name for entry in self.report.not_checked for name in entry.partition(": ")[0].split(", ")}
        parts = [length, *(count(number, kind) for kind, number in sorted(severities.items()))]
        if not severities:
            parts.append("no findings")
        if unchecked:
            parts.append(f"{'every rule' if 'every rule' in unchecked else count(len(unchecked), 'rule')} not checked")
        if lost := latest.get(LostShare):
            parts.append(f"{lost.share:.0%} of the updates{lost.scope} lost to rounding")
        if (passes := latest.get(PassesWatched)) and passes.watched < passes.total:
            parts.append(f"{passes.watched:,} of the first {passes.total:,} forward passes watched")
        if shadowed := latest.get(ShadowedPasses):
            parts.append(describe_shadowed(shadowed))
        self._console.sign_off(", ".join(parts))

    def flush(self, queue: FindingQueue) -> None:
        """Tell what is queued, on this rank alone and without raising."""
        if queue.has_news:
            self._tell(queue, RankReport(*queue.peek()), headline=False, shared=False)

    def _log(self, findings: list[Finding], rows: list[HistoryRow]) -> None:
        if findings:
            with self._queue.protect("loggers"):
                self._loggers.log({finding: self.report.render(finding) for finding in findings}, self._steps())
        for step, values in rows:
            with self._queue.protect("loggers"):
                self._loggers.log_metrics({f"precision_hooks/{key}": value for key, value in values.items()}, step)

    def _stops(self, finding: Finding) -> bool:
        return finding.is_fatal(self._fail_on)

    def _tell(self, queue: FindingQueue, news: RankReport, *, headline: bool, shared: bool) -> None:
        report, console = self.report, self._console
        queue.mark_told(news.findings)
        report.findings = list(queue.told)
        report.comparison = self._queue.comparison or report.comparison or queue.comparison
        self._unchecked += news.not_checked
        rows = queue.take_rows()
        for row in rows:
            report.history = with_row(report.history, {"step": row.step, **row.values})
        report.not_checked = one_entry_per_rule(self._unchecked)
        try:
            self._log(news.findings, rows)
            if news.stop:
                raise console.announce_stop(PrecisionRuntimeError(str(report), report), shared=shared)
            if headline or news.findings:
                console.headline()
        finally:
            if shared:
                self._sync.release(after_rank_zero=news.stop)
        console.warn_of(news.findings, shared=shared)
        for entry in queue.take_bugs():
            console.warn(f"not checked: {entry}. The run is not affected; please report this.")


def one_entry_per_rule(entries: list[str]) -> list[str]:
    """Each is "rule, rule: reason". A rule with several reasons gets them all, in one entry."""
    reasons: dict[str, dict[str, None]] = {}
    for names, _, reason in (entry.partition(": ") for entry in entries):
        for name in names.split(", "):
            reasons.setdefault(name, {})[reason] = None
    rules: dict[str, list[str]] = {}
    for name, own in reasons.items():
        rules.setdefault("; ".join(own), []).append(name)
    return [f"{', '.join(names)}: {reason}" for reason, names in rules.items()]
