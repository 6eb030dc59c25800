"""The gap between two implementations along the model, as it is and in float32, on a log scale."""

import math
from collections.abc import Mapping

from .markup import label, text

_WIDTH, _HEIGHT, _LEFT, _RIGHT, _TOP, _BOTTOM = 900, 280, 56, 16, 24, 28
_LOWEST, _HIGHEST = -8, 0  # decades. A gap of zero is drawn at the bottom
_MOST_POINTS = 600
_CURVES = (("as they are", "var(--soft)"), ("in float32", "var(--line)"))


def gap_chart(modules: Mapping[str, tuple[float | None, float | None]], first: str | None) -> str:
    """Nothing, if there are too few modules to draw a line through."""
    step = math.ceil(len(modules) / _MOST_POINTS)
    names = [name for at, name in enumerate(modules) if at % step == 0 or name == first]
    if len(names) < 3:
        return ""

    def x_of(at: int) -> float:
        return _LEFT + (_WIDTH - _LEFT - _RIGHT) * (at + 0.5) / len(names)

    def y_of(gap: float) -> float:
        decade = min(_HIGHEST, math.log10(max(gap, 10.0**_LOWEST)))
        return _TOP + (_HEIGHT - _TOP - _BOTTOM) * (_HIGHEST - decade) / (_HIGHEST - _LOWEST)

    shapes = []
    for decade in range(_LOWEST, _HIGHEST + 1, 2):
        y = y_of(10.0**decade)
        shapes.append(f'<line x1="{_LEFT}" x2="{_WIDTH - _RIGHT}" y1="{y:.1f}" y2="{y:.1f}"/>')
        shapes.append(label(_LEFT - 6, y + 4, f"1e{decade}" if decade else "1", "end"))
    for curve, (title, colour) in enumerate(_CURVES):
        gaps = [(at, modules[name][curve]) for at, name in enumerate(names)]
        points = " ".join(f"{x_of(at):.1f},{y_of(gap):.1f}" for at, gap in gaps if gap is not None)
        if points:
            shapes.append(f'<polyline style="stroke: {colour}" points="{points}"/>')
            shapes.append(f'<text style="fill: {colour}" x="{_LEFT + 110 * curve}" y="12">&#9472; {text(title)}</text>')
    if first and first in names:
        gap, float32_gap = modules[first]
        x, y = x_of(names.index(first)), y_of((gap if float32_gap is None else float32_gap) or 0.0)
        is_left = x < _WIDTH / 2
        shapes.append(f'<circle class="jump" r="5" cx="{x:.1f}" cy="{y:.1f}"/>')
        shapes.append(label(x + (10 if is_left else -10), y + 16, first, "start" if is_left else "end", "jump"))
    shapes.append(label((_WIDTH + _LEFT) / 2, _HEIGHT - 6, "each module's output, in the order they ran", "middle"))
    title = 'role="img" aria-label="The relative gap at each module\'s output"'
    return f'<h2>The gap along the model</h2><svg viewBox="0 0 {_WIDTH} {_HEIGHT}" {title}>{"".join(shapes)}</svg>'
