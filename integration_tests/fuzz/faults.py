"""What the checks can say of a program."""

import re
from typing import NamedTuple


class Fault(NamedTuple):
    """A promise that the package has broken."""

    summary: str
    details: str = ""

    @property
    def kind(self):
        """The summary without its numbers, which is the same for most programs with one cause."""
        return re.sub(r"0x[0-9a-f]+|\d+", "N", self.summary)[:140]


class Unusable(Exception):
    """The program fails or diverges without the package, so it shows nothing."""
