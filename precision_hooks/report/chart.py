"""The chart of each module's error, on a log scale, in the order in which the modules returned."""

import itertools
import math
import re
from collections.abc import Iterator, Sequence

from .markup import label, text
from .table import Row, Table
from .text import percent

_WIDTH, _HEIGHT, _LEFT, _RIGHT, _TOP, _BOTTOM = 900, 280, 56, 16, 16, 28
_MOST_POINTS = 1200
_LETTER = 6.5  # about how wide one is
_LONGEST_NAME = 48
_NUMBERED = re.compile(r"(?:[^.]+\.)*?\d+(?![^.])")  # a name up to its first number: `model.layers.3`
_KEY = (
    "Each point is one module's output, in the order in which they returned. Each band is one block, named below it. "
    "A hollow point lies inside its block, and a red one has a finding."
)


def error_chart(table: Table) -> str:
    rows = _thinned([row for row in table.rows if row.error > 0 or row.has_finding] or list(table.rows))
    decades = [math.log10(row.error) for row in rows if 0 < row.error < math.inf]
    top = min(3, max(-1, math.ceil(max(decades, default=0))))
    bottom = max(-6, min(-3, math.floor(min(decades, default=-3))))
    step = (_WIDTH - _LEFT - _RIGHT) / len(rows)

    def y_of(decade: float) -> float:
        return _TOP + (_HEIGHT - _TOP - _BOTTOM) * (top - min(top, max(bottom, decade))) / (top - bottom)

    shapes = list(_bands(rows, step))
    for decade in range(bottom, top + 1):
        y = y_of(decade)
        shapes.append(f'<line x1="{_LEFT}" x2="{_WIDTH - _RIGHT}" y1="{y:.1f}" y2="{y:.1f}"/>')
        shapes.append(label(_LEFT - 6, y + 4, f"{100 * 10.0**decade:g}%", "end"))
    heights = [y_of(math.log10(row.error) if row.error > 0 else bottom) for row in rows]
    points = [(_LEFT + step * (at + 0.5), y) for at, y in enumerate(heights)]
    shapes.append('<polyline points="' + " ".join(f"{x:.1f},{y:.1f}" for x, y in points) + '"/>')
    shapes += _points(table, rows, points)
    title = 'role="img" aria-label="The relative error of each module\'s output"'
    return f'<svg viewBox="0 0 {_WIDTH} {_HEIGHT}" {title}>{"".join(shapes)}</svg><p class="legend">{text(_KEY)}</p>'


def _block_of(row: Row) -> str:
    """The numbered layer that it lies in, if any."""
    numbered = _NUMBERED.match(row.name)
    return numbered[0] if numbered else ""


def _bands(rows: Sequence[Row], step: float) -> Iterator[str]:
    """Every other block is shaded. Each is named as fully as there is room; what lies between them, by its end."""
    left, free_from = float(_LEFT), 0.0
    for at, ((model, block), group) in enumerate(itertools.groupby(rows, lambda row: (row.model, _block_of(row)))):
        names = [row.name for row in group]
        width, whole = step * len(names), block or next(filter(None, reversed(names)), model)
        if at % 2:
            size = f'width="{width:.1f}" height="{_HEIGHT - _TOP - _BOTTOM}"'
            yield f'<rect class="band" x="{left:.1f}" y="{_TOP}" {size}><title>{text(whole)}</title></rect>'
        parts, middle = whole.split("."), left + width / 2
        longer = ".".join(parts[-2:])
        name = longer if _room_for(longer) <= width else parts[-1]
        if free_from <= middle - _room_for(name) / 2 and middle + _room_for(name) / 2 <= _WIDTH:
            free_from = middle + _room_for(name) / 2
            yield label(middle, _HEIGHT - _BOTTOM + 16, name, "middle")
        left += width


def _room_for(name: str) -> float:
    return _LETTER * (len(name) + 1)


def _points(table: Table, rows: Sequence[Row], points: Sequence[tuple[float, float]]) -> Iterator[str]:
    radius = 3 if len(rows) < 100 else 1.6
    placed = list(zip(rows, points, strict=True))
    for row, (x, y) in sorted(placed, key=lambda each: each[0].has_finding):
        if row.has_finding:
            look = 'class="jump" r="5"'
        elif _block_of(row) in (row.name, ""):
            look = f'r="{radius + 0.8}"'
        else:
            look = f'class="inner" r="{radius}"'
        hint = f"<title>{text(table.label(row))}: {text(percent(row.error))}</title>"
        yield f'<circle cx="{x:.1f}" cy="{y:.1f}" {look}>{hint}</circle>'
    for row, (x, y) in [each for each in placed if each[0].has_finding][:1]:
        name = table.label(row)
        if len(name) > _LONGEST_NAME:
            name = f"...{name[3 - _LONGEST_NAME :]}"
        offset, anchor = (10, "start") if x < _WIDTH / 2 else (-10, "end")
        yield label(x + offset, max(y - 6, 12), f"{name}: {percent(row.error)}", anchor, "jump")


def _thinned(rows: list[Row]) -> list[Row]:
    """Of a very deep model, the worst module of each stretch."""
    step = math.ceil(len(rows) / _MOST_POINTS)
    stretches = (rows[at : at + step] for at in range(0, len(rows), step))
    return [max(stretch, key=lambda row: (row.has_finding, row.error)) for stretch in stretches]
