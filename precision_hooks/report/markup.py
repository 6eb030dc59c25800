"""Text for a page. Whatever a user has named goes through here."""

from html import escape

from ..util.names import printable


def text(words: str) -> str:
    return escape(printable(words))


def label(x: float, y: float, words: str, anchor: str, look: str = "") -> str:
    """Text in an SVG. `look` is a class of the page's style."""
    style = f'class="{look}" ' if look else ""
    return f'<text {style}x="{x:.1f}" y="{y:.1f}" text-anchor="{anchor}">{text(words)}</text>'
