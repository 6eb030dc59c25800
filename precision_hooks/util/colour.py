"""Findings in colour, on a terminal."""

import os
import re
from typing import Any

_CODES = {"error": "1;31", "warning": "1;33", "fix": "1;32"}
_LABEL = re.compile(r"^(?:(error|warning)\[[\w-]+\]|  (fix):)", re.MULTILINE)


def coloured(text: str, stream: Any) -> str:
    """The text as it is, unless the stream is a terminal and its user wants colour."""
    if os.environ.get("NO_COLOR") or os.environ.get("TERM") == "dumb":
        return text
    if getattr(stream, "closed", False) or not getattr(stream, "isatty", bool)():
        return text
    return _LABEL.sub(lambda label: f"\x1b[{_CODES[label[1] or label[2]]}m{label[0]}\x1b[0m", text)
