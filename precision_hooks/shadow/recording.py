"""What is left of a pass once it has been shadowed: its graph and its numbers, and no tensor of the run."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from ..facts import Site
from ..trace.graph import OpGraph
from ..trace.modules import ModuleIndex
from .choices import ChoiceNote
from .engine import Measured
from .gradient_meter import GradientNote
from .module_meter import LossNote, ModuleCall
from .output import Output
from .output_meter import SharesNote


@dataclass(frozen=True)
class Recording:
    """Ops go by their number in `graph`, and a slice is a place in its numbers."""

    graph: OpGraph
    modules: ModuleIndex
    device_type: str
    limits: Sequence[str]  # what cut the recording short

    # From the shadow's engine
    measured: Mapping[int, Measured]
    unknown_from: tuple[int, Site, str] | None
    has_shadows: bool

    # What the pass led to
    losses: Sequence[int]
    model_results: Sequence[int]  # they stand for the loss if there is none
    read_back: Sequence[int]
    survivors: Sequence[int]  # their results were returned, logged or stored
    outputs: Sequence[Output]  # each holds an `OutputNote`
    choices: Sequence[ChoiceNote]
    unused_picks: frozenset[int]  # ops such as `max`, whose indices nothing read
    spreads: Mapping[int, slice]  # of results that left the pass: see `ResultMeter`
    reduced_spreads: Mapping[int, slice]  # of what single numbers were made from
    unwritten: Mapping[int, slice]  # for a result that may have rows which no kernel wrote: whether it has

    has_failed: bool = False  # an exception ended it
    ran_short_of_memory: bool = False
    counts_only_the_loss: bool = False  # it is of a whole script, with its loading and its evaluation

    # From a full recorder
    is_full: bool = False
    module_calls: Sequence[ModuleCall] = ()
    loss: LossNote | None = None
    loss_scale: slice | None = None
    gradients: Sequence[GradientNote] = ()
    shares: Sequence[SharesNote] = ()
    flops: Mapping[str, float] = field(default_factory=dict)
