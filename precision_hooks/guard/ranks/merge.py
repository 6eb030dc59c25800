"""What the ranks tell each other at a sync point, and how their findings become one list."""

import dataclasses
import re
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from ...facts import Model, RankState, RankStates
from ...policy.precision import dtype_name
from ...report.finding import Finding, describe_ranks
from ...rules.non_finite import FROM_ANOTHER_RANK
from .store import Payloads, SyncPoints

_NEED_EVERY_RANK = ("unused-pattern",)  # on one pipeline stage, a pattern for another matches nothing


@dataclass
class RankReport:
    findings: list[Finding] = field(default_factory=list)
    not_checked: list[str] = field(default_factory=list)
    stop: bool = False
    leaving: bool = False  # a rank has ended its run, or its watched steps, and will come to no further sync point


def state_of(settings: dict[str, str], models: list[Model]) -> RankState:
    """Labels number the models of one class, so they line up only between ranks that have equally many."""
    kinds = [model.label.partition(" #")[0] for model in models]
    tensors = {
        model.label: {
            t.name: (f"{t.shape} {kinds.count(kind)}", dtype_name(t.dtype)) for t in model.tensors if t.is_float
        }
        for model, kind in zip(models, kinds, strict=True)
    }
    return RankState(settings, tensors)


def merge(
    points: SyncPoints,
    mine: RankReport,
    state: RankState | None,
    judge: Callable[[RankStates], list[Finding]],
    stops: Callable[[Finding], bool],
) -> RankReport:
    """Everybody's news, the same on every rank. `state` is None at a sync point that compares nothing."""
    plain_state = state and state._asdict()
    found = [{**finding.to_dict(), "ranks": []} for finding in mine.findings]
    payload = {**vars(mine), "findings": found, "state": plain_state}
    # Entries in not_checked that all ranks share, such as an engine's limits, need no exchange.
    same_everywhere = [plain_state, mine.not_checked, mine.leaving]
    merged = points.exchange(
        same_everywhere, lambda: payload, bool(found), lambda payloads: _merge(payloads, judge, stops)
    )
    if merged is None:
        return mine
    return RankReport(**{**merged, "findings": [Finding.from_dict(finding) for finding in merged["findings"]]})


def _merge(
    payloads: Payloads, judge: Callable[[RankStates], list[Finding]], stops: Callable[[Finding], bool]
) -> dict[str, Any]:
    everyone = tuple(sorted(rank for ranks, _ in payloads for rank in ranks))
    states = [(ranks, RankState(**payload["state"])) for ranks, payload in payloads if payload["state"]]
    mismatches = [dataclasses.replace(finding, ranks=everyone) for finding in judge(RankStates(states))]
    findings = [f for f in _union(payloads) if f.rule not in _NEED_EVERY_RANK or f.ranks == everyone]
    skipped: dict[str, list[int]] = {}
    for ranks, payload in payloads:
        for entry in payload["not_checked"]:
            skipped.setdefault(entry, []).extend(ranks)
    return {
        "findings": [finding.to_dict() for finding in (*mismatches, *findings)],
        "not_checked": [
            e if len(r) == len(everyone) else f"{e} (rank {describe_ranks(r)})" for e, r in skipped.items()
        ],
        "stop": any(payload["stop"] for _, payload in payloads) or any(map(stops, (*mismatches, *findings))),
        "leaving": any(payload["leaving"] for _, payload in payloads),
    }


def _union(payloads: Payloads) -> list[Finding]:
    """One finding for each cause, in the words of the lowest rank where it is gravest, with the names from all."""
    causes: dict[object, tuple[Finding, dict[str, None], list[int]]] = {}
    by_ranks = [(ranks, list(map(Finding.from_dict, payload["findings"]))) for ranks, payload in payloads]
    firsthand = {f.rule for _, findings in by_ranks for f in findings if FROM_ANOTHER_RANK not in f.evidence}
    for ranks, findings in by_ranks:
        seen: Counter[object] = Counter()
        for finding in (f for f in findings if FROM_ANOTHER_RANK not in f.evidence or f.rule not in firsthand):
            words = finding.message if finding.rule in _NEED_EVERY_RANK else re.sub(r"[\d.,]+", "#", finding.why)
            kind = (finding.rule, finding.model, words)
            seen[kind] += 1
            first, names, holders = causes.setdefault((kind, seen[kind]), (finding, {}, []))
            if (first.severity, finding.severity) == ("warning", "error"):
                causes[kind, seen[kind]] = finding, names, holders
            names.update(dict.fromkeys(finding.names))
            holders += ranks
    return [dataclasses.replace(f, names=tuple(names), ranks=tuple(sorted(r))) for f, names, r in causes.values()]
