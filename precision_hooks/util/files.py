"""Reading small text files as people save them, and writing files whole, and never over one of another kind."""

import errno
import json
import os
import stat
import tempfile
import uuid
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from ..errors import PrecisionValueError

MAX_BYTES = 1 << 20
_LARGEST_OUTPUT = 64 << 20  # bytes. Nothing that we write comes near it, so a larger file is not read
PLAN_HEADER = "# Written by `precision-hooks recommend`, for `precision-hooks run --config`."


class FileKind(NamedTuple):
    """A kind of file that we write to a path that the user names."""

    name: str
    matches: Callable[[str], bool]  # whether a file with this text is one


def _is_report(text: str) -> bool:
    try:
        data = json.loads(text)
    except (ValueError, RecursionError):
        return False
    return isinstance(data, dict) and data.keys() >= {"version", "findings", "not_checked"}


def _is_page(text: str) -> bool:
    return text.startswith("<!doctype html>") and '<div class="precision-hooks">' in text


def _is_plan(text: str) -> bool:
    """A plan to which the user has added options is theirs."""
    header, *lines = text.strip().splitlines()
    return header == PLAN_HEADER and all(line.startswith(("precision:", "fp32_modules:")) for line in lines)


REPORT = FileKind("report", _is_report)
PAGE = FileKind("page", _is_page)
PLAN = FileKind("plan", _is_plan)


def read_text(path: "str | os.PathLike[str]") -> str:
    """The file's text, with plain newlines and no byte order mark."""
    try:
        with open(os.path.expanduser(path), "rb") as file:
            data = file.read(MAX_BYTES + 1)
    except (OSError, ValueError) as error:
        raise PrecisionValueError(f"cannot read {os.fspath(path)!r}: {getattr(error, 'strerror', error)}") from None
    if len(data) > MAX_BYTES:
        raise PrecisionValueError(f"{path} is over 1 MB, which is too large for a list of settings")
    try:
        text = data.decode(json.detect_encoding(data))
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise PrecisionValueError(f"{path}, line {line}: this is binary or not UTF-8 text; save it as UTF-8") from None
    if "\0" in text:
        raise PrecisionValueError(f"{path} is a binary file, not text")
    return text.lstrip("\ufeff").replace("\r\n", "\n").replace("\r", "\n")


def check_writable(path: Path, kind: FileKind) -> None:
    """Create the file's folder, and raise now if `write_output` could not work there."""
    try:
        _check_replaceable(path, kind)
        folder = path.resolve().parent
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except (OSError, ValueError) as error:
        raise PrecisionValueError(f"cannot write {str(path)!r}: {getattr(error, 'strerror', error)}") from None


def write_output(path: Path, text: str, kind: FileKind) -> None:
    """Write to a path that the user named. An `OSError` says why not, as when the run has put something else there."""
    _check_replaceable(path, kind)
    write_whole(path, text)


def _check_replaceable(path: Path, kind: FileKind) -> None:
    """Only a blank file, or an earlier one of the same kind, may be replaced."""
    try:
        status = path.stat()
    except FileNotFoundError:
        return
    if not stat.S_ISREG(status.st_mode):
        raise OSError(errno.EINVAL, "it is a folder" if path.is_dir() else "it is not a regular file")
    if status.st_size <= _LARGEST_OUTPUT:
        text = path.read_text(encoding="utf-8-sig", errors="replace")
        if not text.strip() or kind.matches(text):
            return
    reason = f"it has something else in it than a {kind.name} of precision_hooks; remove it, or name another file"
    raise FileExistsError(errno.EEXIST, reason)


def write_whole(path: Path, text: str) -> None:
    """Replace the file in one step, so that no reader and no crash ever meets half of it."""
    path = Path(os.path.realpath(path))  # through a link, not over it
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f".{uuid.uuid4().hex}.tmp")
    try:
        with open(draft, "w", encoding="utf-8") as file:
            file.write(text)
            file.flush()
            os.fsync(file.fileno())
        os.replace(draft, path)
    finally:
        draft.unlink(missing_ok=True)
