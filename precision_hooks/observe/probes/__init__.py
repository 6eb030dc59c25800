"""Each probe turns the events of a `Watch` into one or two kinds of fact."""

from .autocast import CacheProbe, MatmulProbe
from .averages import AverageProbe, StatisticsProbe
from .drift import SettingsProbe, WeightsProbe
from .gradients import BackwardProbe, StrayProbe
from .non_finite import NonFiniteProbe
from .rounding import InputProbe, LogProbabilityProbe, RangeProbe
from .scaler import ClipProbe, ScaleProbe
from .updates import UpdateProbe

PROBES = (
    MatmulProbe,
    CacheProbe,
    BackwardProbe,
    StrayProbe,
    UpdateProbe,
    AverageProbe,
    StatisticsProbe,
    InputProbe,
    RangeProbe,
    LogProbabilityProbe,
    NonFiniteProbe,
    ClipProbe,
    ScaleProbe,
    SettingsProbe,
    WeightsProbe,
)
