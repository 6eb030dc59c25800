"""From facts to the findings that are worth telling: judged by the rules, each cause once."""

import dataclasses
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager

from ..errors import CannotCheck
from ..facts import (
    Amplification,
    BadOutput,
    ChangedChoice,
    Halt,
    HiddenOverflow,
    HistoryRow,
    RoundedResult,
    Run,
    RunningSum,
    Unchecked,
)
from ..report import Finding
from ..report.table import Table
from ..rules import RULES
from ..rules.base import Candidate, same_tensors
from ..rules.non_finite import NON_FINITE

Subjects = Iterable[type | str]  # kinds of fact, which stand for the rules that read them, or plain words
_SHADOW_FACTS = (Amplification, HiddenOverflow, ChangedChoice, RoundedResult, RunningSum)


class FindingQueue:
    """New findings and `not_checked` entries wait here until the reporter has told them."""

    def __init__(self, run: Callable[[], Run], is_early: Callable[[], bool], told: list[Finding]) -> None:
        """Queues that tell into one report share `told`."""
        self.told = told
        self.has_news = False
        self._run, self._is_early = run, is_early
        self.comparison: Table | None = None
        self._rows: list[HistoryRow] = []
        self._findings: list[Finding] = []
        self._not_checked: dict[str, list[str]] = {}  # the rules, by reason
        self._bugs: list[str] = []
        self._skipped: set[tuple[str, str]] = set()

    def judge(self, fact: object, *, step: int | None = None) -> None:
        """A finding on a fact from a later `step` says so, since the run was sound when it was last looked at."""
        if isinstance(fact, Unchecked):
            self.skip(fact.subjects, fact.reason)
        elif isinstance(fact, Table):
            faults = sum(found.rule in self.rules_for(_SHADOW_FACTS) for found in (*self.told, *self._findings))
            self.comparison, self.has_news = dataclasses.replace(fact, faults=faults), True
        elif isinstance(fact, HistoryRow):
            self._rows.append(fact)
            self.has_news = True
        for finding, explained_by in self._candidates(fact):
            if step is not None:
                finding = dataclasses.replace(finding, evidence=(f"first seen in step {step:,}", *finding.evidence))
            self._add(finding, explained_by)

    def judge_halt(self, halt: Halt | BadOutput) -> None:
        """The user has asked for this stop, so it is an error at any step. It takes the place of what is known."""
        run = self._run()
        self._findings = [finding for finding in self._findings if finding.rule != NON_FINITE.name]
        for finding, _ in NON_FINITE.checks[type(halt)](halt, run):
            self._findings.append(dataclasses.replace(finding, severity="error", ranks=(run.settings.rank,)))

    def preview(self, fact: object) -> list[Finding]:
        """The new findings that a fact gives, without queueing them."""
        return [finding for finding, _ in self._candidates(fact) if not self._is_known(finding)]

    def rules_for(self, subjects: Subjects) -> list[str]:
        """Their names, less the rules that the user has turned off."""
        groups = ([s] if isinstance(s, str) else [n for n, rule in RULES.items() if s in rule.checks] for s in subjects)
        names = dict.fromkeys(name for group in groups for name in group)
        return [name for name in names if self._run().options.severity.get(name) != "off"]

    def skip(self, subjects: Subjects, reason: str, *, is_bug: bool = False) -> None:
        """Note what could not be checked, if this run could suffer from it."""
        by_name = [subject for subject in subjects if isinstance(subject, str)]
        names = [name for name in self.rules_for(subjects) if is_bug or name in by_name or self._applies(name)]
        if names := [name for name in names if (name, reason) not in self._skipped]:
            self._skipped.update((name, reason) for name in names)
            self._not_checked.setdefault(reason, []).extend(names)
            if is_bug:
                self._bugs.append(f"{', '.join(names)}: {reason}")
            self.has_news = True

    def failed(self, subjects: Subjects, error: Exception) -> None:
        """A known limit is only noted. A bug of ours is also warned of, and never reaches the run."""
        if isinstance(error, CannotCheck):
            self.skip(subjects, str(error))
        else:
            self.skip(subjects, f"the guard's own check failed with {type(error).__name__}: {error}"[:400], is_bug=True)

    @contextmanager
    def protect(self, *subjects: type | str) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self.failed(subjects, error)

    def peek(self) -> tuple[list[Finding], list[str]]:
        return list(self._findings), [f"{', '.join(names)}: {why}" for why, names in self._not_checked.items()]

    def take_rows(self) -> list[HistoryRow]:
        taken, self._rows = self._rows, []
        return taken

    def take_bugs(self) -> list[str]:
        taken, self._bugs = self._bugs, []
        return taken

    def mark_told(self, findings: list[Finding]) -> None:
        """Empty the queue. What was told may differ from what it held, since other ranks add theirs."""
        self.told += findings
        self._findings, self._not_checked, self.has_news = [], {}, False

    def _applies(self, name: str) -> bool:
        """A rule on compiled code is listed only by name, since nothing here knows whether the run compiles."""
        return RULES[name].applies(self._run()) and not RULES[name].needs_compile

    def _candidates(self, fact: object) -> list[Candidate]:
        run, found = self._run(), []
        for name in self.rules_for([type(fact)]):
            severity = run.options.severity.get(name) if self._is_early() else "warning"
            with self.protect(name):
                for finding, explained_by in RULES[name].checks[type(fact)](fact, run):
                    changes = {"severity": severity or finding.severity, "ranks": (run.settings.rank,)}
                    found.append(Candidate(dataclasses.replace(finding, **changes), explained_by))  # type: ignore[arg-type]
        return found

    def _add(self, new: Finding, explained_by: Callable[[Finding], bool]) -> None:
        """The one place where a finding explains another. A warning never explains an error."""
        if self._is_known(new):
            return
        self.has_news = True
        for findings in (self.told, self._findings):
            for at, cause in enumerate(findings):
                if _is_as_grave(cause, new) and explained_by(cause):
                    evidence = tuple(dict.fromkeys((*cause.evidence, new.message)))
                    findings[at] = dataclasses.replace(cause, evidence=evidence)
                    return
        for at, known in enumerate(self._findings if _lines(new) else ()):  # the same line, in an equal layer
            if dataclasses.replace(known, names=new.names) == new:
                self._findings[at] = dataclasses.replace(known, names=(*known.names, *new.names))
                return
        self._findings.append(new)

    def _is_known(self, new: Finding) -> bool:
        return any(
            same_tensors(known, new) if new.names else not known.names and (_lines(new) or known.message == new.message)
            for known in (*self.told, *self._findings)
            if known.rule == new.rule and _is_as_grave(known, new) and _lines(new) <= _lines(known)
        )


def _lines(finding: Finding) -> set[str]:
    """One module can have a fault on each of its lines."""
    return {text for text in finding.evidence if text.startswith("at ")}


def _is_as_grave(known: Finding, new: Finding) -> bool:
    return known.severity == "error" or new.severity == "warning"
