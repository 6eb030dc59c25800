"""The plain attributes in which a module and its counterpart differ, such as an epsilon.

They prove nothing, since a scale or a shift may cancel. So they are told, and never judged.
"""

import math
from collections.abc import Iterator
from typing import NamedTuple

from .names import ModuleNames

_PLAIN = (bool, int, float, str)
_SAME_NUMBER = 1e-7  # `d ** -0.5` and `1 / math.sqrt(d)` may differ in their last bits


class OtherSetting(NamedTuple):
    module: str
    key: str
    reference: object
    candidate: object

    def __str__(self) -> str:
        name = f"{self.module}.{self.key}".lstrip(".")
        return f"{name} is {self.candidate!r:.40} in the candidate and {self.reference!r:.40} in the reference"


def other_settings(names: ModuleNames) -> Iterator[OtherSetting]:
    for module, counterpart in names.counterparts.items():
        for key, ours in vars(module).items():
            theirs = vars(counterpart).get(key)
            if not key.startswith("_") and type(ours) in _PLAIN and type(theirs) in _PLAIN and _differ(ours, theirs):
                yield OtherSetting(names.reference[module], key, ours, theirs)


def _differ(ours: object, theirs: object) -> bool:
    if isinstance(ours, float) and isinstance(theirs, float):
        return not (math.isclose(ours, theirs, rel_tol=_SAME_NUMBER) or (math.isnan(ours) and math.isnan(theirs)))
    return ours != theirs
