"""Each probe turns the watcher's events into one or two kinds of fact."""

from ...util.modules import import_all
from .base import Probe

import_all(__name__)
PROBES = Probe.__subclasses__()
