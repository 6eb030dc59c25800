"""The rows of `report.history`, and the words for what they cover."""

import math

from ..facts import ShadowedPasses

_MOST_ROWS = 1000

Row = dict[str, float]


def with_row(history: list[Row], row: Row) -> list[Row]:
    """Once it is full, the row with the closest neighbours goes. So the rest stay evenly spread, and the ends stay."""
    rows = [*history, row]
    if len(rows) > _MOST_ROWS:
        del rows[min(range(1, len(rows) - 1), key=lambda at: rows[at + 1]["step"] - rows[at - 1]["step"])]
    return rows


def describe_shadowed(passes: ShadowedPasses) -> str:
    """For the closing line: what was compared with float32, and when."""
    text = f"{math.floor(100 * passes.least_share)}% of ops shadowed"
    if passes.is_sampled:
        text += " on sampled rows"
    steps = [f"{step:,}" for step in passes.steps]
    if passes.total > len(steps) > 0:
        return f"{text} in {passes.total:,} steps from {steps[0]} to {steps[-1]}"
    if len(steps) > 1:
        return f"{text} in steps {', '.join(steps[:-1])} and {steps[-1]}"
    return f"{text} in step {steps[0]}" if steps else text
