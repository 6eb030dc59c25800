"""A run's history as small charts, one for each figure."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from ..policy.formats import FLOAT16
from .markup import label, text

_WIDTH, _HEIGHT, _LEFT, _RIGHT, _TOP, _BOTTOM = 900, 170, 72, 24, 12, 26
_MOST_DOTS = 60  # more would merge into a thick line


class _Curve(NamedTuple):
    title: str
    show: Callable[[float], str]


def _percent(value: float) -> str:
    return f"{100 * value:.3g}%"


def _number(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


_CURVES = {
    "output_error": _Curve("The output's error: in nats for logits, and else relative", _number),
    "output_error_at_least": _Curve("The part of the output's error that could be measured", _number),
    "gradient_error": _Curve("The gradient's error", _percent),
    "gradient_error_at_least": _Curve("The part of the gradient's error that could be measured", _percent),
    "largest_activation": _Curve("The largest activation", _number),
    "lost_updates": _Curve("The share of all updates so far that was lost to rounding", _percent),
}


def render_curves(history: Sequence[Mapping[str, float]], *, is_float16: bool) -> str:
    """Nothing, until a figure has been measured twice."""
    parts = []
    for key, curve in _CURVES.items():
        points = [(row["step"], row[key]) for row in history if key in row]
        limit = FLOAT16.largest if is_float16 and key == "largest_activation" else None
        if len(points) > 1:
            parts += [f'<p class="soft">{text(curve.title)}</p>', _chart(points, curve, limit)]
    return "\n".join(["<h2>Over the run</h2>", *parts]) if parts else ""


def _chart(points: list[tuple[float, float]], curve: _Curve, limit: float | None) -> str:
    """On a log scale. A value of zero lies on its floor."""
    positive = [value for _, value in points if value > 0] or [1.0]
    bottom = math.floor(math.log10(min(positive)))
    top = max(bottom + 1, math.ceil(math.log10(max(*positive, limit or 0))))
    first, last = points[0][0], points[-1][0]

    def x_of(step: float) -> float:
        return _LEFT + (_WIDTH - _LEFT - _RIGHT) * (step - first) / max(1, last - first)

    def y_of(value: float) -> float:
        decade = math.log10(value) if value > 0 else bottom
        return _TOP + (_HEIGHT - _TOP - _BOTTOM) * (top - decade) / (top - bottom)

    def across(y: float, look: str = "") -> str:
        return f'<line {look}x1="{_LEFT}" x2="{_WIDTH - _RIGHT}" y1="{y:.1f}" y2="{y:.1f}"/>'

    shapes = []
    for decade in range(bottom, top + 1, math.ceil((top - bottom) / 6)):
        y = y_of(10.0**decade)
        shapes += [across(y), label(_LEFT - 6, y + 4, curve.show(10.0**decade), "end")]
    if limit:
        shapes.append(across(y_of(limit), 'style="stroke: var(--bad)" stroke-dasharray="5 4" '))
        shapes.append(label(_LEFT + 6, y_of(limit) + 14, "float16 ends at 65,504", "start", "jump"))
    shapes.append('<polyline points="' + " ".join(f"{x_of(x):.1f},{y_of(y):.1f}" for x, y in points) + '"/>')
    for step, value in points if len(points) <= _MOST_DOTS else points[-1:]:
        hint = f"<title>step {step:,.0f}: {text(curve.show(value))}</title>"
        shapes.append(f'<circle cx="{x_of(step):.1f}" cy="{y_of(value):.1f}" r="3">{hint}</circle>')
    shapes.append(label(_LEFT, _HEIGHT - 6, f"step {first:,.0f}: {curve.show(points[0][1])}", "start"))
    shapes.append(label(_WIDTH - _RIGHT, _HEIGHT - 6, f"step {last:,.0f}: {curve.show(points[-1][1])}", "end"))
    return f'<svg viewBox="0 0 {_WIDTH} {_HEIGHT}" role="img" aria-label="{text(curve.title)}">{"".join(shapes)}</svg>'
