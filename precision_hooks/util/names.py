"""Counts, colour, and many names in little space: `layers.{0..29}.mlp.{gate,up,down}_proj.weight`."""

import os
import re
from collections.abc import Iterable, Sequence
from typing import Any

_Row = tuple[tuple[str, ...], ...]  # the alternatives for each dotted part of a name
_NUMBER = re.compile(r"0|[1-9][0-9]{0,17}")


def printable(text: str) -> str:
    """The text with control characters spelled out, so that a name cannot forge a line or drive a terminal."""
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def count(number: int, noun: str) -> str:
    """`1 tensor`, `4,096 tensors`."""
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def bytes_of(number: float) -> str:
    """`640 B`, `1.3 GB`."""
    units = ["B", "kB", "MB", "GB", "TB"]
    while number >= 999.5 and len(units) > 1:
        number, units = number / 1000, units[1:]
    return f"{number:.3g} {units[0]}"


def summarize(names: Sequence[str], width: int = 330) -> str:
    """As many groups as fit the width, then the number of names left."""
    shown: list[str] = []
    left = len(set(names))
    for row in _rows(names):
        text, size = printable(_render(row)), _size(row)
        if len(text) > width:
            if shown:
                break
            text, size = printable(".".join(part[0] for part in row)), 1
            if len(text) > width:
                text = f"{text[: width // 2]} ... {text[-width // 3 :]}"
        shown.append(text)
        width -= len(text) + 2
        left -= size
    return ", ".join(shown) + (f", and {left:,} more" if left else "")


def spans(numbers: Iterable[int]) -> list[str]:
    """`0..3, 7` for 0, 1, 2, 3 and 7."""
    runs: list[list[int]] = []
    for number in sorted(numbers):
        if runs and runs[-1][-1] == number - 1:
            runs[-1].append(number)
        else:
            runs.append([number])
    return [text for run in runs for text in ([f"{run[0]}..{run[-1]}"] if len(run) > 2 else map(str, run))]


def _rows(names: Iterable[str]) -> list[_Row]:
    """Merge names that differ in one part, part by part. Numbers go first, since layers repeat the most."""
    by_length: dict[int, list[_Row]] = {}
    for name in dict.fromkeys(names):
        row: _Row = tuple((part,) for part in name.split("."))
        by_length.setdefault(len(row), []).append(row)
    merged = []
    for length, rows in by_length.items():
        varying = [at for at in range(length) if any(row[at] != rows[0][at] for row in rows)]
        for at in sorted(varying, key=lambda at: not rows[0][at][0].isdigit()):
            alternatives: dict[tuple[_Row, _Row], list[str]] = {}
            for row in rows:
                alternatives.setdefault((row[:at], row[at + 1 :]), []).extend(row[at])
            rows = [(*before, tuple(parts), *after) for (before, after), parts in alternatives.items()]
        merged += rows
    return merged


def _size(row: _Row) -> int:
    size = 1
    for parts in row:
        size *= len(parts)
    return size


def _render(row: _Row) -> str:
    return ".".join(map(_render_part, row))


def _render_part(parts: tuple[str, ...]) -> str:
    if len(parts) == 1:
        return _escape(parts[0])
    head = os.path.commonprefix(parts)
    head = head[: head.rfind("_") + 1]
    tail = os.path.commonprefix([part[len(head) :][::-1] for part in parts])
    tail = tail[: tail.rfind("_") + 1][::-1]
    middles = [part[len(head) : len(part) - len(tail)] for part in parts]
    items = spans(map(int, middles)) if all(map(_NUMBER.fullmatch, middles)) else list(map(_escape, middles))
    return f"{_escape(head)}{{{','.join(items)}}}{_escape(tail)}"


def _escape(text: str) -> str:
    return re.sub(r"([\\{},])", r"\\\1", text)


_CODES = {"error": "1;31", "warning": "1;33", "fix": "1;32"}
_LABEL = re.compile(r"^(?:(error|warning)\[[\w-]+\]|  (fix):)", re.MULTILINE)


def coloured(text: str, stream: Any) -> str:
    """The text as it is, unless the stream is a terminal and its user wants colour."""
    if os.environ.get("NO_COLOR") or os.environ.get("TERM") == "dumb":
        return text
    if getattr(stream, "closed", False) or not getattr(stream, "isatty", bool)():
        return text
    return _LABEL.sub(lambda label: f"\x1b[{_CODES[label[1] or label[2]]}m{label[0]}\x1b[0m", text)
