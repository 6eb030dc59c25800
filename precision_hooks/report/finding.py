"""One finding, as a value and as text."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from ..util.names import printable, spans, summarize
from ..util.source import code_of, short_paths

CODE = "code"  # the label of a row that shows a line of the user's
_LINE = re.compile(r"\bat ((?:(?! at ).)+:\d+)$")  # evidence names a line at its end
_CODE_WIDTH = 110


@dataclass(frozen=True)
class Finding:
    """One cause. `names` holds every tensor or module in full, as the user's own model spells it."""

    rule: str
    severity: str
    message: str
    fix: str
    why: str = ""
    names: tuple[str, ...] = ()
    model: str | None = None
    ranks: tuple[int, ...] = (0,)
    evidence: tuple[str, ...] = ()

    def is_fatal(self, fail_on: str) -> bool:
        return fail_on in ("warning", "unchecked", self.severity)

    def render(self, *, show_ranks: bool = False, show_model: bool = False) -> str:
        lines = [f"{self.severity}[{self.rule}]: {self.message}"]
        if self.names:
            names = summarize(self.names)
            is_bare = all(name.isdigit() for name in self.names)  # a child of a Sequential
            lines.append(f'    "{names}" in {self.model or "the model"}' if is_bare else f"    {names}")
        if show_model and self.model:
            lines.append(f"  model: {self.model}")
        if show_ranks:
            lines.append(f"  ranks: {describe_ranks(self.ranks)}")
        for label, text in self.rows():
            if label == CODE:
                lines.append(f"  {text}")
            elif label == "at":
                lines.append(f"  --> {text}")
            else:
                lines.append(f"  {label}: {text}")
        return "\n".join(map(printable, lines))

    def rows(self) -> list[tuple[str, str]]:
        """The labelled rows below its names. A file is named once, and each line in the evidence is shown once."""
        rows: list[tuple[str, str]] = []
        shown: list[str] = []
        for text in sorted(self.evidence, key=lambda text: not text.startswith("at ")):
            line = _line_in(text)
            if line and text == f"at {line}":
                rows.append(("at", short_paths(line)))
            else:
                rows.append(("evidence", _by_number(text, shown)))
            if line and line not in shown:
                shown.append(line)
                rows += _code_rows(line)
        if self.why:
            rows.append(("why", _by_number(self.why, shown)))
        return [*rows, ("fix", _by_number(self.fix, shown))]

    def __str__(self) -> str:
        return self.render(show_ranks=self.ranks != (0,))

    def to_dict(self) -> dict[str, Any]:
        return {key: list(value) if isinstance(value, tuple) else value for key, value in vars(self).items()}

    @classmethod
    def from_dict(cls, data: Mapping[str, Any]) -> "Finding":
        values: dict[str, Any] = {key: tuple(v) if isinstance(v, list) else v for key, v in data.items()}
        return cls(**values)


def _line_in(evidence: str) -> str | None:
    found = _LINE.search(evidence)
    return found[1] if found else None


def _code_rows(line: str) -> list[tuple[str, str]]:
    code, number = code_of(line), line.rpartition(":")[2]
    if len(code) > _CODE_WIDTH:
        code = f"{code[:_CODE_WIDTH]} ..."
    return [(CODE, f"{number:>5} | {code}")] if code else []


def _by_number(text: str, shown: list[str]) -> str:
    """With short paths, and with `line 12` for a line of the first file that the finding has named."""
    text = short_paths(text)
    if not shown:
        return text
    path = short_paths(shown[0]).rpartition(":")[0]
    return re.sub(rf"(?<!\S){re.escape(path)}:(?=\d)", "line ", text)


def describe_ranks(ranks: tuple[int, ...] | list[int]) -> str:
    parts = spans(ranks)
    return ", ".join(parts[:16]) + (f", ... ({len(ranks):,} in all)" if len(parts) > 16 else "")
