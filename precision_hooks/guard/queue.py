"""From facts to the findings that are worth telling: judged by the rules, each cause once."""

import dataclasses
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager

from ..errors import CannotCheck
from ..facts import Run, Unchecked
from ..report import Finding, Report
from ..rules import RULES


class FindingQueue:
    """New findings and `not_checked` entries wait here until the ranks have shared them."""

    def __init__(self, run: Run, report: Report, on_bug: Callable[[str], None]) -> None:
        self.findings: list[Finding] = []
        self.not_checked: list[str] = []
        self.amended = False  # a finding in the report has gained evidence
        self._run, self._report, self._on_bug = run, report, on_bug

    def __bool__(self) -> bool:
        return bool(self.findings or self.not_checked or self.amended)

    def judge(self, fact: object) -> None:
        if isinstance(fact, Unchecked):
            self.skip(fact.rules, fact.reason)
        for finding in self.verdicts(fact):
            self._add(finding)

    def verdicts(self, fact: object) -> list[Finding]:
        """What the rules make of a fact, with the user's severities."""
        found = []
        for rule in RULES.values():
            severity = self._run.options.severity.get(rule.name)
            if (check := rule.checks.get(type(fact))) and severity != "off":
                severity = severity if self._run.is_early else "warning"
                with self.protect(rule.name):
                    found += [
                        dataclasses.replace(f, severity=severity or f.severity, ranks=(self._run.settings.rank,))
                        for f in check(fact, self._run)
                    ]
        return found

    def skip(self, rules: Iterable[str], reason: str) -> bool:
        """Note what could not be checked. Returns whether that is news."""
        names = [rule for rule in rules if self._run.options.severity.get(rule) != "off"]
        entry = f"{', '.join(names)}: {reason}"
        if is_news := bool(names) and entry not in self.not_checked and entry not in self._report.not_checked:
            self.not_checked.append(entry)
        return is_news

    def failed(self, rules: Iterable[str], error: Exception) -> None:
        """A known limit is only noted. A bug of ours is also warned of, and never reaches the run."""
        if isinstance(error, CannotCheck):
            self.skip(rules, str(error))
        elif self.skip(rules, f"the guard's own check failed with {type(error).__name__}: {error}"[:400]):
            self._on_bug(f"not checked: {self.not_checked[-1]}. The run is not affected; please report this.")

    @contextmanager
    def protect(self, *rules: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self.failed(rules, error)

    def take(self) -> tuple[list[Finding], list[str]]:
        news = self.findings, self.not_checked
        self.findings, self.not_checked, self.amended = [], [], False
        return news

    def is_told(self, finding: Finding) -> bool:
        return any(_repeats(finding, known) for known in (*self._report.findings, *self.findings))

    def _add(self, finding: Finding) -> None:
        if self.is_told(finding):
            return
        for findings in (self._report.findings, self.findings):
            for at, cause in enumerate(findings):
                if cause.rule in RULES[finding.rule].explained_by and _covers(cause, finding):
                    evidence = tuple(dict.fromkeys((*cause.evidence, finding.message)))
                    findings[at], self.amended = dataclasses.replace(cause, evidence=evidence), True
                    return
        self.findings.append(finding)
        self._run.fired.add(finding.rule)


def _covers(known: Finding, new: Finding) -> bool:
    as_grave = known.severity == "error" or new.severity == "warning"
    return as_grave and known.model == new.model and set(new.names) <= set(known.names)


def _repeats(new: Finding, known: Finding) -> bool:
    if new.rule != known.rule:
        return False
    if new.names:
        return _covers(known, new)
    return not known.names and new.message == known.message
