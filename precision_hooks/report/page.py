"""A comparison or a report as HTML, with no script and nothing to fetch. Every name is escaped."""

import math
from collections.abc import Sequence
from html import escape

from ..util.names import printable, summarize
from .finding import Finding
from .table import Row, Table, figures, percent

_WIDTH, _HEIGHT, _LEFT, _RIGHT, _TOP, _BOTTOM = 900, 280, 56, 16, 16, 40
_MOST_POINTS = 1200
_SHOWN = 10
# Every selector is under one class, so that nothing leaks into a notebook.
_STYLE = """
.precision-hooks { --ink: #1c2128; --soft: #59636e; --rule: #d8dee4; --paper: #fff; --line: #0b62c4; --bad: #c2361b;
  --good: #1a7f37; color: var(--ink); background: var(--paper); font: 15px/1.5 system-ui, sans-serif;
  max-width: 900px; margin: 0 auto; padding: 24px; text-align: left }
@media (prefers-color-scheme: dark) { .precision-hooks { --ink: #e6edf3; --soft: #9aa5b1; --rule: #343b44;
  --paper: #121212; --line: #6cb2ff; --bad: #ff8a6b; --good: #56c271 } }
.precision-hooks h1 { font-size: 24px; margin: 0 }
.precision-hooks h2 { font-size: 17px; margin: 28px 0 6px }
.precision-hooks p { margin: 4px 0; overflow-wrap: anywhere }
.precision-hooks .good { color: var(--good) }
.precision-hooks .bad { color: var(--bad) }
.precision-hooks .soft, .precision-hooks dt, .precision-hooks summary { color: var(--soft) }
.precision-hooks dl { display: grid; grid-template-columns: max-content 1fr; gap: 2px 16px; margin: 12px 0 0 }
.precision-hooks dt, .precision-hooks dd { margin: 0; width: auto; float: none; overflow-wrap: anywhere }
.precision-hooks section { border-left: 3px solid var(--bad); padding-left: 14px; margin: 12px 0 }
.precision-hooks table { width: 100%; border-collapse: collapse; font-variant-numeric: tabular-nums; font-size: 14px }
.precision-hooks th, .precision-hooks td { padding: 4px 0 4px 14px; text-align: right; white-space: nowrap;
  border-bottom: 1px solid var(--rule); background: var(--paper) }
.precision-hooks tr > :first-child { padding-left: 0; text-align: left; white-space: normal; overflow-wrap: anywhere }
.precision-hooks .bar { height: 6px; margin-top: 2px; border-radius: 3px; background: var(--line) }
.precision-hooks summary { cursor: pointer; margin-top: 8px }
.precision-hooks svg { width: 100%; height: auto }
.precision-hooks svg text { fill: var(--soft); font-size: 12px }
.precision-hooks svg line { stroke: var(--rule) }
.precision-hooks svg polyline { fill: none; stroke: var(--line); stroke-width: 1.2; stroke-linejoin: round }
.precision-hooks svg circle { fill: var(--line) }
.precision-hooks svg .jump { fill: var(--bad); font-weight: 600; stroke: var(--paper); stroke-width: 3;
  paint-order: stroke }
"""


def render_page(
    table: Table, findings: Sequence[Finding], not_checked: Sequence[str] = (), *, as_fragment: bool = False
) -> str:
    """`as_fragment` is for a notebook, which has a page of its own."""
    parts = [
        f"<h1>{_text(table.title)}</h1>",
        f'<p class="{"bad" if findings or table.faults else "good"}"><b>{_text(table.verdict())}</b></p>',
        _pairs(table.summary()),
    ]
    if table.dtypes and table.rows:
        parts += ["<h2>Error along the model</h2>", _chart(table)]
    if findings:
        parts += ["<h2>Findings</h2>", *map(_finding, findings)]
    if groups := table.groups():
        rows = [_cells(each.name, figures(each), each.has_finding, each.share) for each in groups]
        columns = ("module", *table.columns)
        parts += [f"<h2>{table.heading.capitalize()}</h2>", _grid(columns, rows[:_SHOWN])]
        if rest := rows[_SHOWN:]:
            parts.append(f"<details><summary>{len(rest):,} more</summary>{_grid(columns, rest)}</details>")
        parts += [f'<p class="soft">{_text(note)}</p>' for note in table.notes]
    body = _fragment(parts, not_checked)
    return body if as_fragment else _document(table.title, body)


def render_plans(
    title: str, grid: Sequence[Sequence[str]], best: int, paragraphs: Sequence[str], *, as_fragment: bool
) -> str:
    """The first row of `grid` is its head. The best of the others is marked."""
    rows = [
        _cells(name, values, False).replace("<tr>", '<tr class="good">' if at == best else "<tr>")
        for at, (name, *values) in enumerate(grid[1:])
    ]
    body = _fragment(
        [f"<h1>{_text(title)}</h1>", _grid(grid[0], rows), *(f"<p>{_text(p)}</p>" for p in paragraphs)], ()
    )
    return body if as_fragment else _document(title, body)


def _document(title: str, body: str) -> str:
    head = '<meta charset="utf-8"><meta name="color-scheme" content="light dark">'
    head += f'<meta name="viewport" content="width=device-width"><title>{_text(title)}</title>'
    return f'<!doctype html>\n<html lang="en">\n<head>{head}</head>\n<body>\n{body}\n</body>\n</html>\n'


def render_report(
    headline: str, findings: Sequence[str], not_checked: Sequence[str], table: Table | None, *, is_empty: bool
) -> str:
    """For a notebook. `findings` are their texts."""
    parts = [f"<p><b>precision_hooks</b> {_text(headline)}</p>"]
    for text in findings:
        first, *rest = text.split("\n")
        lines = "".join(f"<p>{_text(line.strip())}</p>" for line in rest)
        parts.append(f'<section><p><b class="bad">{_text(first)}</b></p>{lines}</section>')
    if not (findings or is_empty):
        parts.append('<p class="good">No findings.</p>')
    return _fragment(parts, not_checked) + (render_page(table, (), as_fragment=True) if table else "")


def _fragment(parts: list[str], not_checked: Sequence[str]) -> str:
    if not_checked:
        parts = [*parts, "<h2>Not checked</h2>", *(f"<p>{_text(entry)}</p>" for entry in not_checked)]
    return f'<style>{_STYLE}</style>\n<div class="precision-hooks">\n' + "\n".join(parts) + "\n</div>"


def _text(text: str) -> str:
    return escape(printable(text))


def _pairs(pairs: Sequence[tuple[str, str]]) -> str:
    return "<dl>" + "".join(f"<dt>{_text(name)}</dt><dd>{_text(text)}</dd>" for name, text in pairs) + "</dl>"


def _finding(finding: Finding) -> str:
    pairs = [("modules", summarize(finding.names))] * bool(finding.names)
    pairs += [*(("evidence", text) for text in finding.evidence), ("why", finding.why), ("fix", finding.fix)]
    return f'<section><p><b class="bad">{_text(finding.rule)}</b> {_text(finding.message)}</p>{_pairs(pairs)}</section>'


def _cells(name: str, values: Sequence[str], has_finding: bool, share: float | None = None) -> str:
    bar = f'<div class="bar" style="width: {100 * min(1, share):.1f}%"></div>' if share and share > 0 else ""
    first = f'<td class="bad">{_text(name)} &#9679;{bar}</td>' if has_finding else f"<td>{_text(name)}{bar}</td>"
    return f"<tr>{first}{''.join(f'<td>{_text(value)}</td>' for value in values)}</tr>"


def _grid(columns: Sequence[str], rows: Sequence[str]) -> str:
    head = "".join(f"<th>{_text(title)}</th>" for title in columns)
    return f"<table><tr>{head}</tr>{''.join(rows)}</table>"


def _chart(table: Table) -> str:
    """Each module's error, on a log scale, in the order in which they returned."""
    rows = _thinned([row for row in table.rows if row.error > 0 or row.has_finding] or list(table.rows))
    finite = [math.log10(row.error) for row in rows if 0 < row.error < math.inf]
    top = min(3, max(0, math.ceil(max(finite, default=0))))
    bottom = max(-6, min(-3, math.floor(min(finite, default=-3))))

    def y_of(decade: float) -> float:
        return _TOP + (_HEIGHT - _TOP - _BOTTOM) * (top - min(top, max(bottom, decade))) / (top - bottom)

    def point(at: int) -> tuple[float, float]:
        share, error = (at + 0.5) / len(rows), rows[at].error
        return _LEFT + (_WIDTH - _LEFT - _RIGHT) * share, y_of(math.log10(error) if error > 0 else bottom)

    shapes = []
    for decade in range(bottom, top + 1):
        y = y_of(decade)
        shapes.append(f'<line x1="{_LEFT}" x2="{_WIDTH - _RIGHT}" y1="{y:.1f}" y2="{y:.1f}"/>')
        shapes.append(_label(_LEFT - 6, y + 4, f"{100 * 10.0**decade:g}%", "end"))
    points = [point(at) for at in range(len(rows))]
    shapes.append('<polyline points="' + " ".join(f"{x:.1f},{y:.1f}" for x, y in points) + '"/>')
    for row, (x, y) in sorted(zip(rows, points, strict=True), key=lambda each: each[0].has_finding):
        look = 'class="jump" r="5"' if row.has_finding else f'r="{3 if len(rows) < 100 else 1.6}"'
        hint = f"<title>{_text(table.label(row))}: {_text(percent(row.error))}</title>"
        shapes.append(f'<circle cx="{x:.1f}" cy="{y:.1f}" {look}>{hint}</circle>')
    if (at := next((at for at, row in enumerate(rows) if row.has_finding), None)) is not None:
        (x, y), side = points[at], 1 if points[at][0] < _WIDTH / 2 else -1
        text = f"{_tail(table.label(rows[at]))}: {percent(rows[at].error)}"
        shapes.append(_label(x + 10 * side, max(y - 6, 12), text, "start" if side > 0 else "end", 'class="jump" '))
    base = _HEIGHT - _BOTTOM + 18
    shapes.append(_label(_LEFT, base, _tail(table.label(rows[0])), "start"))
    shapes.append(_label(_WIDTH - _RIGHT, base, _tail(table.label(rows[-1])), "end"))
    shapes.append(_label((_WIDTH + _LEFT) / 2, base + 14, "each module's output, in the order they ran", "middle"))
    title = 'role="img" aria-label="The relative error of each module\'s output"'
    return f'<svg viewBox="0 0 {_WIDTH} {_HEIGHT}" {title}>{"".join(shapes)}</svg>'


def _label(x: float, y: float, text: str, anchor: str, look: str = "") -> str:
    return f'<text {look}x="{x:.1f}" y="{y:.1f}" text-anchor="{anchor}">{_text(text)}</text>'


def _tail(name: str) -> str:
    return name if len(name) <= 48 else f"...{name[-45:]}"


def _thinned(rows: list[Row]) -> list[Row]:
    """Of a very deep model, the worst module of each stretch."""
    step = math.ceil(len(rows) / _MOST_POINTS)
    stretches = (rows[at : at + step] for at in range(0, len(rows), step))
    return [max(stretch, key=lambda row: (row.has_finding, row.error)) for stretch in stretches]
