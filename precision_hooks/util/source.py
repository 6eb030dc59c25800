"""Lines of the user's code, such as `/home/me/project/train.py:12`: a short name for each, and its text."""

import linecache
import os
import re
import sys
from pathlib import PurePath

_PACKAGE_FOLDERS = ("site-packages", "dist-packages")
# An absolute path before a line's number. It may hold spaces, but does not run on into the next path.
_PATH = re.compile(r"(?<![^\s(])(?:/|[A-Za-z]:\\)(?:(?! /| at )[^:\n])+(?=:\d)")


def short_paths(text: str) -> str:
    """The text, with each line that it names by a short path: `train.py:12`."""
    return _PATH.sub(lambda found: _shortened(PurePath(found[0])), text)


def code_of(line: str) -> str:
    """The text of a line of a Python file or a notebook's cell, or nothing if it cannot be read."""
    path, _, number = line.rpartition(":")
    is_source = path in linecache.cache or (os.path.isabs(path) and path.endswith(".py") and os.path.isfile(path))
    return linecache.getline(path, int(number)).strip() if is_source and number.isdecimal() else ""


def _shortened(path: PurePath) -> str:
    """A library's file is named from its package on. The user's is named from the working folder, or the script's."""
    for folder in path.parents:
        if folder.name in _PACKAGE_FOLDERS:
            return str(path.relative_to(folder))
    try:
        roots = [os.getcwd(), *map(str, sys.path)]
    except OSError:  # the working folder has been deleted
        return str(path)
    for root in map(PurePath, roots):
        if root.name and path.is_relative_to(root):
            return str(path.relative_to(root))
    return str(path)
