"""Which modules bring in the errors that the user has asked about."""

import math
from collections import defaultdict
from typing import NamedTuple

from ...report.recommendation import Plan
from ...report.table import Table
from .trials import Trial


class Tolerances(NamedTuple):
    output: float | None = None
    gradient: float | None = None

    @property
    def are_given(self) -> bool:
        return self.output is not None or self.gradient is not None

    def allow(self, plan: Plan) -> bool:
        return plan.suffices(self.output, self.gradient)

    def ratios(self, plan: Plan) -> tuple[float, float]:
        """Each of its errors over its tolerance, or 0 where there is none."""
        output = plan.error / self.output if self.output else 0.0
        gradient = (plan.gradient_error or 0.0) / self.gradient if self.gradient else 0.0
        return output, gradient


def shares_that_matter(trial: Trial, tolerances: Tolerances) -> dict[str, float]:
    """Each module's own share of the errors that are too large, or of both if neither is. Empty if not measured."""
    by_error = [_output_shares(trial.table), _gradient_shares(trial.table)]
    by_error[1] = by_error[1] or by_error[0]  # much of the gradient's error comes in where the output's does
    weights = [ratio**2 if 1 < ratio < math.inf else 0.0 for ratio in tolerances.ratios(trial.plan)]
    if not any(weights):
        weights = [1.0, 1.0]
    if not by_error[0]:
        weights = [0.0, 1.0]
    mixed: dict[str, float] = defaultdict(float)
    for shares, weight in zip(by_error, weights, strict=True):
        for name, share in shares.items():
            mixed[name] += share * weight / sum(weights)
    return {name: share for name, share in mixed.items() if share}


def with_choices(shares: dict[str, float], trial: Trial) -> dict[str, float]:
    """The shadow follows the run's own choices. What the real error has beyond its figure is put down to those."""
    followed, real = trial.table.output_error, trial.plan.error
    if not trial.choosers or followed is None or not followed < real < math.inf:
        return shares
    explained = (followed / real) ** 2
    scaled = {name: share * explained for name, share in shares.items()}
    return scaled | {name: scaled.get(name, 0.0) + (1 - explained) / len(trial.choosers) for name in trial.choosers}


def added_errors(table: Table) -> dict[str, float]:
    """A stand-in for shares where there are none, as behind a jump: each module's part of the error that all add."""
    added = {row.name: row.added**2 for row in table.rows if 0 < row.added < math.inf}
    total = sum(added.values())
    return {name: square / total for name, square in added.items()}


def _output_shares(table: Table) -> dict[str, float]:
    return {row.name: row.share for row in table.rows if row.share and row.model == table.rows[-1].model}


def _gradient_shares(table: Table) -> dict[str, float]:
    shares: dict[str, float] = {}
    for source in table.gradient_sources:
        for name in source.modules:
            shares[name] = shares.get(name, 0.0) + source.part / len(source.modules)
    return shares
