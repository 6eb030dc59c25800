"""The patterns of `exclude`, `keep_fp32` and `fp32_modules`: substrings, globs, regexes and module classes."""

import fnmatch
import os
import re
from collections import Counter
from collections.abc import Collection, Iterable
from itertools import pairwise

from torch import nn

from ..errors import PrecisionValueError

Pattern = str | re.Pattern[str] | type[nn.Module]


class Patterns(tuple[Pattern, ...]):
    """A user's patterns, ready to match a tensor's names and the classes of the modules above it."""

    def __new__(cls, given: object = ()) -> "Patterns":
        if isinstance(given, str | bytes | dict | nn.Module) or not isinstance(given, Iterable):
            given = [] if given is None else [given]
        return super().__new__(cls, dict.fromkeys(map(_checked, given)))

    def __init__(self, given: object = ()) -> None:
        substrings = "|".join(re.escape(p) for p in self if isinstance(p, str) and _is_substring(p))
        self._substrings = [re.compile(substrings)] if substrings else []
        self._regexes = [_regex(p) for p in self if not (isinstance(p, type) or _is_substring(p) or _class_path(p))]
        self._classes = tuple(p for p in self if isinstance(p, type))
        self._class_paths = list(filter(None, map(_class_path, self)))

    def match(self, names: Iterable[str], classes: Iterable[type] = ()) -> bool:
        if any(regex.search(name) for name in names for regex in (*self._substrings, *self._regexes)):
            return True
        return bool(self._classes or self._class_paths) and any(map(self._match_class, classes))

    def match_within(self, names: Collection[str], classes: Iterable[type] = ()) -> bool:
        """Like `match`, where the name of any module above the tensor counts too."""
        above = (name[:at] for name in names for at, letter in enumerate(name) if letter == ".")
        return self.match(names, classes) or (bool(self._regexes) and self.match(above))

    def match_module(self, names: Iterable[str], classes: Iterable[type] = ()) -> bool:
        """For a module's names: whether it matches, or one above it. A substring may end in the dot after the name."""
        named = [name for name in names if name]  # the root has no name, and matches only by its class
        is_part = any(text.search(f"{name}.") for name in named for text in self._substrings)
        return is_part or self.match_within(named, classes)

    def match_owner(self, names: Iterable[str], classes: Iterable[type] = ()) -> bool:
        """For a tensor's names: whether it is in a module that matches."""
        return bool(self) and self.match_module([name.rpartition(".")[0] for name in names], classes)

    def _match_class(self, cls: type) -> bool:
        """A path may leave out packages, as `nn.LayerNorm` does. Nothing is imported, so a config runs no code."""
        return issubclass(cls, self._classes) or any(
            base.__name__ == name and set(packages) <= set(base.__module__.split("."))
            for *packages, name in self._class_paths
            for base in cls.__mro__
        )


def as_text(pattern: Pattern) -> str:
    """As a config file or a flag would give it."""
    if isinstance(pattern, type):
        return f"class:{pattern.__name__}"
    return pattern if isinstance(pattern, str) else f"re:{pattern.pattern}"


def describe(pattern: Pattern) -> str:
    return pattern.__name__ if isinstance(pattern, type) else repr(as_text(pattern))


def suggest(names: Collection[str], everything: Iterable[str]) -> list[str] | None:
    """Short patterns that match `names` and nothing else in `everything`, or None if there are none."""
    wanted = set(names)
    others = [name for name in everything if name not in wanted]
    if not wanted or not others:
        return None
    taken = "\n".join(others)
    words = Counter(word for name in names for word in _words(name))
    chosen: list[str] = []
    for word in sorted(words, key=lambda word: (-words[word], word.count("."), len(word), word))[:40]:
        if word not in taken and (covered := {name for name in wanted if word in name}):
            chosen.append(word)
            wanted -= covered
    if len(chosen) > 4 or wanted:
        chosen = _by_regex(names, others)
    return chosen if chosen and sum(map(len, chosen)) <= 200 else None


def suggest_modules(names: Collection[str], everything: Iterable[str]) -> list[str]:
    """Patterns for `fp32_modules` that match these modules, and so their children, and no others."""

    def is_exact(patterns: list[str] | None) -> bool:
        return bool(patterns) and not any(Patterns(patterns).match_module([name]) for name in others)

    def is_plain(patterns: list[str] | None) -> bool:
        return is_exact(patterns) and all(map(_is_substring, patterns or ()))

    inside = tuple(f"{name}." for name in names)
    others = [name for name in everything if not f"{name}.".startswith(inside)]
    outermost = [name for name in names if not name.startswith(inside)]
    if is_plain(found := suggest(outermost, others)):
        return found or []
    kinds: dict[str, list[str]] = {}
    for name in outermost:
        kinds.setdefault(re.sub(r"(?<![^.])\d+(?![^.])", "*", name), []).append(name)
    found = []
    for glob, equals in kinds.items():
        ways = [way for way in (suggest(equals, others), equals, [glob]) if way and is_exact(way)]
        found += min(
            [*ways, [_exact_regex(equals)]], key=lambda way: len(" ".join(way)) + 24 * way[0].startswith("re:")
        )
    found = list(dict.fromkeys(found))
    for pattern in sorted(found, key=len, reverse=True):
        rest = Patterns([other for other in found if other != pattern])
        if all(rest.match_module([name]) for name in outermost):
            found.remove(pattern)
    return found


def _exact_regex(names: list[str]) -> str:
    """For names that differ only in their numbers."""
    columns = [dict.fromkeys(map(re.escape, parts)) for parts in zip(*(name.split(".") for name in names), strict=True)]
    if sum(len(column) > 1 for column in columns) > 1:
        return f"re:^({'|'.join(map(re.escape, names))})$"
    return (
        "re:^"
        + r"\.".join(f"({'|'.join(column)})" if len(column) > 1 else next(iter(column)) for column in columns)
        + "$"
    )


def _words(name: str) -> set[str]:
    parts = name.split(".")[-6:]
    stems = [stem for part in parts for stem in re.findall(r"norm|embed|lora_?|bias", part)]
    words = {*parts, *stems, *map(".".join, pairwise(parts)), name}
    return {word for word in words if len(word) > 2 and _is_substring(word) and word.isprintable()}


def _by_regex(names: Collection[str], others: list[str]) -> list[str]:
    """One regex with any number in place of each index if that is exact, else one that lists the names."""
    exact = [re.escape(name) for name in names]
    for forms in (list(dict.fromkeys(re.sub(r"(?<=\\\.)[0-9]+(?=\\\.)", r"\\d+", form) for form in exact)), exact):
        if sum(map(len, forms)) > 400:
            continue
        shared = os.path.commonprefix(forms).rpartition(".")[0]
        shared += "." if shared else ""
        regex = f"^{shared}({'|'.join(form[len(shared) :] for form in forms)})\\Z"
        if not any(map(re.compile(regex).search, others)):
            return [f"re:{regex}"]
    return []


def _checked(pattern: object) -> Pattern:
    if isinstance(pattern, type) and issubclass(pattern, nn.Module):
        return pattern
    if isinstance(pattern, dict) and list(pattern) in (["class"], ["re"]):  # what YAML makes of `class: LayerNorm`
        pattern = "{}:{}".format(*next(iter(pattern.items())))
    text = pattern.pattern if isinstance(pattern, re.Pattern) else pattern
    if not isinstance(text, str):
        raise PrecisionValueError(
            f"a pattern is a string, a compiled regex or a module class, not {type(pattern).__name__} {pattern!r:.60}"
        )
    if not text.removeprefix("re:").strip():
        raise PrecisionValueError("a pattern is empty; it would match every tensor")
    if not all(part.isidentifier() for part in _class_path(pattern)):
        raise PrecisionValueError(f"the pattern {text!r:.100} names no class; write it as class:LayerNorm")
    return pattern if isinstance(pattern, re.Pattern) else text


def _class_path(pattern: object) -> list[str]:
    is_path = isinstance(pattern, str) and pattern.startswith("class:")
    return str(pattern).removeprefix("class:").strip().split(".") if is_path else []


def _is_substring(pattern: Pattern) -> bool:
    return (
        isinstance(pattern, str) and not pattern.startswith(("re:", "class:")) and not any(c in pattern for c in "*?[")
    )


def _regex(pattern: str | re.Pattern[str]) -> re.Pattern[str]:
    if isinstance(pattern, re.Pattern):
        return pattern
    try:
        return re.compile(pattern[3:] if pattern.startswith("re:") else "^" + fnmatch.translate(pattern))
    except (re.error, RecursionError, OverflowError) as error:
        raise PrecisionValueError(f"the pattern {pattern!r:.100} is no valid regex: {error}") from None
