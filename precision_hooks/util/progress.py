"""A line on a terminal that says what a slow call is doing, and is gone afterwards."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager


@contextmanager
def progress_line() -> Iterator[Callable[[str], None]]:
    stream = sys.stderr
    is_terminal = stream is not None and not stream.closed and stream.isatty()
    width = 0

    def show(words: str) -> None:
        nonlocal width
        if is_terminal:
            stream.write(f"\r{words.ljust(width)}" if words else f"\r{' ' * width}\r")
            stream.flush()
            width = len(words)

    try:
        yield lambda words: show(f"precision_hooks: {words}")
    finally:
        show("")
