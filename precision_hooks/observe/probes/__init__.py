"""Each probe turns the watcher's events into a few kinds of fact. They hear each event in any order."""

from ...util.modules import import_all
from .base import Probe

_DEFINED = (each for module in import_all(__name__) for each in vars(module).values() if isinstance(each, type))
PROBES = [each for each in _DEFINED if issubclass(each, Probe) and "facts" in vars(each)]
