"""A comparison or a report as HTML, with no script and nothing to fetch. Every name is escaped."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence

from ..util.names import summarize
from .chart import error_chart
from .finding import CODE, Finding
from .markup import text
from .table import Table, figures
from .text import Grid

_SHOWN = 10
_MODULE_LEGEND = {
    "module": "Equal layers share a row. A red dot marks a finding.",
    "dtype": "Of the module's output.",
    "share": "The part of the output's squared error that the module's own ops bring in, summed over equal layers.",
    "adds": "The error that the module's own ops hand on, less the error that they were handed.",
    "error": "How far its output is from float32's, relative to that. It includes all earlier modules' error.",
    "largest": "The largest absolute value in its output. float16 ends at 65,504.",
}
_GRID_LEGEND = {
    "part": "The part of all gradients' squared error that lies in these parameters.",
    "error": "How far the gradient is from float32's, relative to that. Equal layers show their largest part's.",
    "cosine": "Between that gradient and float32's.",
    "flushed": "The share of the values that the cast turned into zero, in the layer's worst tensor.",
    "saturated": "The share that lay beyond the format's largest value.",
}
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
.precision-hooks .legend { font-size: 13px; color: var(--soft) }
.precision-hooks .legend dt { font-weight: 600 }
.precision-hooks pre { overflow-x: auto }
.precision-hooks code, .precision-hooks pre { font: 13px ui-monospace, monospace }
.precision-hooks section { border-left: 3px solid var(--bad); padding-left: 14px; margin: 12px 0 }
.precision-hooks table { width: 100%; border-collapse: collapse; font-variant-numeric: tabular-nums; font-size: 14px }
.precision-hooks th, .precision-hooks td { padding: 4px 0 4px 14px; text-align: right; white-space: nowrap;
  border-bottom: 1px solid var(--rule); background: var(--paper) }
.precision-hooks tr > :first-child { padding-left: 0; text-align: left; white-space: normal; overflow-wrap: anywhere }
.precision-hooks .bar { height: 6px; margin-top: 2px; border-radius: 3px; background: var(--line) }
.precision-hooks summary { cursor: pointer; margin-top: 8px }
.precision-hooks svg { width: 100%; height: auto }
.precision-hooks svg text { fill: var(--soft); font-size: 12px }
.precision-hooks svg .band { fill: var(--soft); opacity: 0.12 }
.precision-hooks svg .inner { fill: var(--paper); stroke: var(--line) }
.precision-hooks svg line { stroke: var(--rule) }
.precision-hooks svg polyline { fill: none; stroke: var(--line); stroke-width: 1.2; stroke-linejoin: round }
.precision-hooks svg circle { fill: var(--line) }
.precision-hooks svg .jump { fill: var(--bad); font-weight: 600; stroke: var(--paper); stroke-width: 3;
  paint-order: stroke }
"""


class HasPage(ABC):
    """A result that can be saved as a page, and that shows itself in a notebook."""

    def to_html(self) -> str:
        """One self-contained page."""
        return self._page(as_fragment=False)

    def _repr_html_(self) -> str:
        return self._page(as_fragment=True)

    @abstractmethod
    def _page(self, *, as_fragment: bool) -> str: ...


def render_page(
    table: Table, findings: Sequence[Finding], not_checked: Sequence[str] = (), *, as_fragment: bool = False
) -> str:
    """`as_fragment` is for a notebook, which has a page of its own."""
    mood = "soft" if table.is_incomplete or not table.rows else "good"
    if findings or table.faults:
        mood = "bad"
    parts = [f"<h1>{text(table.title)}</h1>", f'<p class="{mood}"><b>{text(table.verdict())}</b></p>']
    parts.append(_pairs(table.summary()))
    if table.dtypes and table.rows:
        parts += ["<h2>Error along the model</h2>", error_chart(table)]
    if findings:
        parts += ["<h2>Findings</h2>", *map(_finding, findings)]
    if groups := table.groups():
        rows = [_cells(each.name, figures(each), each.has_finding, each.share) for each in groups]
        parts += _section(table.heading, ("module", *table.columns), rows, table.notes, _MODULE_LEGEND)
    for grid in table.grids() if table.dtypes else ():
        parts += _grid_section(grid, _GRID_LEGEND)
    body = _fragment(parts, not_checked)
    return body if as_fragment else document(table.title, body)


def _grid_section(grid: Grid, legend: Mapping[str, str]) -> list[str]:
    rows = [_cells(name, values) for name, *values in grid.rows]
    return _section(grid.columns[0], ("name", *grid.columns[1:]), rows, (), legend)


def _section(
    heading: str, columns: Sequence[str], rows: Sequence[str], notes: Sequence[str], legend: Mapping[str, str]
) -> list[str]:
    parts = [f"<h2>{text(heading.capitalize())}</h2>", _grid(columns, rows[:_SHOWN])]
    if rest := rows[_SHOWN:]:
        parts.append(f"<details><summary>{len(rest):,} more</summary>{_grid(columns, rest)}</details>")
    parts += [f'<p class="soft">{text(note)}</p>' for note in notes]
    return [*parts, _pairs([(column, legend[column]) for column in columns if column in legend], "legend")]


def render_verdict(
    title: str,
    verdict: str,
    pairs: Sequence[tuple[str, str]],
    chart: str,
    grid: Grid,
    legend: Mapping[str, str],
    not_checked: Sequence[str],
    *,
    is_bad: bool,
    as_fragment: bool,
) -> str:
    """A verdict with its evidence. `chart` is HTML, and may be empty, as may the grid."""
    mood = "bad" if is_bad else "good"
    parts = [f"<h1>{text(title)}</h1>", f'<p class="{mood}"><b>{text(verdict)}</b></p>', _pairs(pairs), chart]
    if grid.rows:
        parts += _grid_section(grid, legend)
    body = _fragment(parts, not_checked)
    return body if as_fragment else document(title, body)


def render_plans(
    title: str,
    grid: Sequence[Sequence[str]],
    best: int,
    paragraphs: Sequence[str],
    *,
    as_fragment: bool,
    code: str = "",
) -> str:
    """The first row of `grid` is its head. The best of the others is marked. `code` is for the reader to paste."""
    rows = [
        _cells(name, values).replace("<tr>", '<tr class="good">' if at == best else "<tr>")
        for at, (name, *values) in enumerate(grid[1:])
    ]
    parts = [f"<h1>{text(title)}</h1>", _grid(grid[0], rows), *(f"<p>{text(each)}</p>" for each in paragraphs)]
    if code:
        parts.append("<pre>" + "\n".join(map(text, code.splitlines())) + "</pre>")
    body = _fragment(parts, ())
    return body if as_fragment else document(title, body)


def document(title: str, body: str) -> str:
    head = '<meta charset="utf-8"><meta name="color-scheme" content="light dark">'
    head += f'<meta name="viewport" content="width=device-width"><title>{text(title)}</title>'
    return f'<!doctype html>\n<html lang="en">\n<head>{head}</head>\n<body>\n{body}\n</body>\n</html>\n'


def render_report(
    headline: str,
    findings: Sequence[str],
    not_checked: Sequence[str],
    table: Table | None,
    *,
    is_empty: bool,
    extra: str = "",
) -> str:
    """For a notebook. `findings` are their texts, and `extra` is HTML that follows them."""
    parts = [f"<p><b>precision_hooks</b> {text(headline)}</p>"]
    for finding in findings:
        first, *rest = finding.split("\n")
        lines = "".join(f"<p>{text(line.strip())}</p>" for line in rest)
        parts.append(f'<section><p><b class="bad">{text(first)}</b></p>{lines}</section>')
    if not (findings or is_empty):
        parts.append('<p class="good">No findings.</p>')
    return _fragment([*parts, extra], not_checked) + (render_page(table, (), as_fragment=True) if table else "")


def _fragment(parts: list[str], not_checked: Sequence[str]) -> str:
    if not_checked:
        parts = [*parts, "<h2>Not checked</h2>", *(f"<p>{text(entry)}</p>" for entry in not_checked)]
    return f'<style>{_STYLE}</style>\n<div class="precision-hooks">\n' + "\n".join(parts) + "\n</div>"


def _pairs(pairs: Sequence[tuple[str, str]], look: str = "") -> str:
    items = "".join(f"<dt>{text(name)}</dt><dd>{text(value)}</dd>" for name, value in pairs)
    return f'<dl class="{look}">{items}</dl>' if look else f"<dl>{items}</dl>"


def _finding(finding: Finding) -> str:
    rows = [("modules", summarize(finding.names))] if finding.names else []
    items = [
        f"<dt></dt><dd><code>{text(value)}</code></dd>" if name == CODE else f"<dt>{name}</dt><dd>{text(value)}</dd>"
        for name, value in (*rows, *finding.rows())
    ]
    title = f'<p><b class="bad">{text(finding.rule)}</b> {text(finding.message)}</p>'
    return f"<section>{title}<dl>{''.join(items)}</dl></section>"


def _cells(name: str, values: Sequence[str], has_finding: bool = False, share: float | None = None) -> str:
    bar = f'<div class="bar" style="width: {100 * min(1, share):.1f}%"></div>' if share and share > 0 else ""
    first = f'<td class="bad">{text(name)} &#9679;{bar}</td>' if has_finding else f"<td>{text(name)}{bar}</td>"
    return f"<tr>{first}{''.join(f'<td>{text(value)}</td>' for value in values)}</tr>"


def _grid(columns: Sequence[str], rows: Sequence[str]) -> str:
    head = "".join(f"<th>{text(title)}</th>" for title in columns)
    return f"<table><tr>{head}</tr>{''.join(rows)}</table>"
