"""Work of `fp32_modules` that ran in fewer bits all the same."""

from enum import Enum, auto
from typing import NamedTuple

from .model import Named
from .shadow import OpCall

BOUNDARY = "_precision_hooks_boundary"  # the key of a module's casts in its `__dict__`


class Bypass(Enum):
    """How work got around the casts that keep a module in float32."""

    OWN_CODE = auto()  # the module casts down, or enters autocast
    WEIGHT_IS_READ = auto()  # other code computes with its weight, and never calls it
    FP8_LAYER = auto()
    NO_CASTS = auto()  # it took the place of the module that got them


class KeptButLowered(NamedTuple):
    modules: tuple[Named, ...]
    op: OpCall  # the first; its dtype is the narrowest that it was given or gave
    bypass: Bypass
    setting: str = ""  # of the trainer at work, which does keep that work in float32
