"""The files that a command writes at its end."""

from pathlib import Path

from ..guard.console import say
from ..util.files import FileKind, write_output
from ..util.names import printable


def write_file(path: Path | None, text: str, kind: FileKind) -> bool:
    """Write it, if there is a path, and say so. False if it could not be written."""
    if path is None:
        return True
    try:
        write_output(path, text, kind)
    except OSError as error:
        say(printable(f"precision_hooks: cannot write {path}: {error.strerror}"))
        return False
    say(printable(f"precision_hooks: wrote {path}"))
    return True
