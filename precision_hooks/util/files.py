"""Reading small text files as people save them, and writing files whole or not at all."""

import json
import os
import stat
import tempfile
import uuid
from contextlib import suppress
from pathlib import Path

from ..errors import PrecisionValueError

MAX_BYTES = 1 << 20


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


def check_writable(path: Path) -> None:
    """Create the file's folder, and raise now if `write_whole` could not work there."""
    try:
        with suppress(FileNotFoundError):
            if not stat.S_ISREG(path.stat().st_mode):
                raise OSError(0, "it is a folder" if path.is_dir() else "it is not a regular file")
        folder = path.resolve().parent
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except (OSError, ValueError) as error:
        raise PrecisionValueError(f"cannot write {str(path)!r}: {getattr(error, 'strerror', error)}") from None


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
