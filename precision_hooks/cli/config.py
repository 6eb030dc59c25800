"""The YAML config file.

Only the document's tree is read. Every scalar stays the text that was typed, so YAML builds no objects, a bare
`no` or `off` is that word, and the pattern `1.10` is not the number 1.1.
"""

import itertools
import os
import re
import unicodedata
from collections.abc import Callable, Iterator
from importlib.util import find_spec
from typing import Any

from ..errors import PrecisionValueError
from ..util.files import read_text

_PLAIN_TAGS = {"str", "int", "float", "bool", "null", "timestamp", "seq", "map", "value"}
_ODD_SPACE = re.compile(r"^[^#\n]*?([\u00a0\u2000-\u200b\u202f\u3000])", re.MULTILINE)  # as pasted from a web page
_MAX_NODES = 100_000


class _Problem(Exception):
    def __init__(self, mark: Any, message: str) -> None:
        super().__init__(f"line {mark.line + 1}: {message}")


def read_config(path: "str | os.PathLike[str]", check: Callable[[str, object], object]) -> dict[str, Any]:
    """The file's raw options. `check(name, value)` raises for a bad one, and the error gains its line."""
    if not find_spec("yaml"):
        raise PrecisionValueError("reading a config file needs PyYAML: pip install PyYAML")
    text = read_text(path)
    try:
        return _parse(text, path, check)
    except PrecisionValueError as error:
        found = _ODD_SPACE.search(text)
        if not found:
            raise
        line, space = text.count("\n", 0, found.start()) + 1, unicodedata.name(found[1]).lower()
        reason = f"a {space} (U+{ord(found[1]):04X}), which YAML does not take for a space; type a plain one"
        raise PrecisionValueError(f"{path}, line {line}: {reason}. It led to: {error}") from None


def _parse(text: str, path: object, check: Callable[[str, object], object]) -> dict[str, Any]:
    import yaml

    try:
        return _options(yaml.compose(text, yaml.SafeLoader), check)
    except _Problem as problem:
        raise PrecisionValueError(f"{path}, {problem}") from None
    except yaml.MarkedYAMLError as error:
        advice = "; YAML has no tabs, use spaces" if "\\t" in str(error.problem) else ""
        reason = ": ".join(filter(None, (error.context, error.problem))) + advice
        raise PrecisionValueError(f"{path}, {_Problem(error.problem_mark or error.context_mark, reason)}") from None
    except yaml.reader.ReaderError as error:
        line = text.count("\n", 0, error.position) + 1
        raise PrecisionValueError(f"{path}, line {line}: a control character, which YAML does not allow") from None
    except RecursionError:
        raise PrecisionValueError(f"{path} is nested far deeper than any option, or an alias contains itself") from None
    except (ValueError, OverflowError) as error:  # PyYAML lets a bad escape or directive through as these
        raise PrecisionValueError(f"{path} is not valid YAML: {error}") from None


def _options(root: Any, check: Callable[[str, object], object]) -> dict[str, Any]:
    options = _value(root, itertools.count()) if root is not None else None
    if options is None:
        return {}
    if not isinstance(options, dict):
        raise _Problem(root.start_mark, "expected options, one `name: value` a line")
    for (name, value), (key, node) in zip(options.items(), root.value, strict=True):
        # Entries go first, one by one, so that the error has the entry's own line.
        parts: list[tuple[Any, object]] = []
        if isinstance(value, dict) and name == "severity":
            parts = [(pair[0], {rule: value[rule]}) for rule, pair in zip(value, node.value, strict=True)]
        elif isinstance(value, list):
            parts = [(item, [entry]) for item, entry in zip(node.value, value, strict=True)]
        for place, part in [(key, None), *parts, (key, value)]:
            try:
                check(name, part)
            except PrecisionValueError as error:
                raise _Problem(place.start_mark, str(error)) from None
    return {name: value for name, value in options.items() if value is not None}


def _value(node: Any, nodes: Iterator[int]) -> Any:
    if next(nodes) > _MAX_NODES:
        raise _Problem(node.start_mark, f"with its aliases written out, the file has over {_MAX_NODES:,} values")
    tag = node.tag.removeprefix("tag:yaml.org,2002:")
    if tag not in _PLAIN_TAGS:
        raise _Problem(node.start_mark, f"the YAML tag {tag!r:.60} is not allowed; write plain text")
    if node.id == "scalar":
        if tag == "bool" and node.value.lower() == "false":  # how YAML tools write a bare `no` or `off` back
            return False
        return None if tag == "null" else node.value
    if node.id == "sequence":
        return [_value(item, nodes) for item in node.value]
    mapping: dict[str, Any] = {}
    for key, item in node.value:
        name = _value(key, nodes)
        if not isinstance(name, str):
            raise _Problem(key.start_mark, "a key must be a name")
        if name in mapping:
            raise _Problem(key.start_mark, f"duplicate key {name!r:.60}")
        mapping[name] = _value(item, nodes)
    return mapping
