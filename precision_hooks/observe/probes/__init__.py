"""Each probe turns the watcher's events into a few kinds of fact. They hear each event in any order."""

from ...util.modules import import_all
from .base import Probe

import_all(__name__)
PROBES = Probe.__subclasses__()
