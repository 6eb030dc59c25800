"""Figures and small tables as text."""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from ..util.names import printable

NOT_MEASURED = "not measured"
NATS, RELATIVE = "nats", "relative"
_NAME_WIDTH = 64  # a longer one gets a line of its own


class Grid(NamedTuple):
    """A small table below the modules'. Its first column holds names."""

    columns: tuple[str, ...]
    rows: Sequence[tuple[str, ...]]
    shown: int  # on a terminal


def aligned(grid: Grid) -> Iterator[str]:
    """Words go to the left of their columns, and figures to the right."""
    cells = [tuple(map(printable, row)) for row in (grid.columns, *grid.rows[: grid.shown])]
    name_width = max(len(row[0]) for row in cells if len(row[0]) <= _NAME_WIDTH)
    widths = [max(len(row[at]) for row in cells) for at in range(1, len(grid.columns))]
    for name, *values in cells:
        if len(name) > name_width:
            yield f"  {name}"
            name = ""
        columns = zip(values, widths, grid.columns[1:], strict=True)
        padded = [text.ljust(width) if title == "dtype" else text.rjust(width) for text, width, title in columns]
        yield "  " + "   ".join([name.ljust(name_width), *padded])


def percent(share: float) -> str:
    """Two digits: `0.39%`, `4.1%`, `28%`."""
    if not math.isfinite(share):
        return "nan" if math.isnan(share) else "inf"
    if share >= 100:
        return ">9999%"
    if 0 < share < 1e-4:
        return "<0.01%"
    if share >= 0.0995 or not share:
        return f"{share:.0%}"
    return f"{share:.1%}" if share >= 0.00995 else f"{share:.2%}"


def number(value: float) -> str:
    return f"{value:,.0f}" if 100 <= value < 1e7 else f"{value:.3g}"


def amount(error: float, unit: str | None) -> str:
    """An output's error."""
    if not math.isfinite(error):
        return "inf or NaN"
    return f"{error:.2g} nats" if unit == NATS else percent(error)


def signed(share: float) -> str:
    return f"-{percent(-share)}" if share <= -1e-4 else percent(abs(share))
