"""How much of each 8-bit layer's tensors lay outside its format's range."""

from ..policy.precision import dtype_name
from ..report.table import Fp8Cast
from ..shadow.measure import RangeLosses
from ..trace.op import Phase
from .errors import ErrorGraph


def fp8_casts(graph: ErrorGraph) -> tuple[Fp8Cast, ...]:
    """For each module and format, the worst of its casts."""
    worst: dict[tuple[str, str, str], tuple[float, float]] = {}
    for node, measured in zip(graph.nodes, graph.measured, strict=True):
        losses = RangeLosses(*graph.values(measured.range_losses))
        module, counts = node.site.module, node.phase is not Phase.FORWARD or graph.counts(node.index)
        if not losses.nonzero or module is None or not counts:
            continue
        key = module.model or "", module.name, dtype_name(node.dtype)
        flushed, saturated = worst.get(key, (0.0, 0.0))
        at_the_limit = max(0.0, losses.saturated - 1)  # a scale puts the largest value right there
        worst[key] = max(flushed, losses.flushed / losses.nonzero), max(saturated, at_the_limit / losses.nonzero)
    return tuple(Fp8Cast(*key, *shares) for key, shares in worst.items())
