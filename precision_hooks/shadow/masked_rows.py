"""Rows of scores that a mask hides throughout, such as those of padding.

In 16 bits the mask swallows their scores, as it is meant to. In float32 it may not, and then those rows, which nobody
uses, would look like a fault. So there the shadow follows the real run, and says so.
"""

import torch

from ..compat.tensors import plain
from ..policy.formats import is_low_precision
from ..trace.graph import OpGraph, walk
from ..trace.masks import ADDITIONS, HIDDEN, ROW_READERS
from ..trace.op import Node, Op
from ..trace.op_table import Kind
from .attention import mask_name
from .measure import may_be
from .store import Store

_HOPS = 6
_MOST_MASKS = 3  # that are added to one score
_MILD_MASK = -10_000.0
_SCORES_BESIDE_A_MASK = 0.02


def follow_masked_rows(op: Op, store: Store, graph: OpGraph) -> torch.Tensor | None:
    """Before the op's second call. Returns a flag for whether that has changed its result, unless it cannot have."""
    scores, dim = _scores_read_by(op)
    masked = _masked_nodes(scores, graph) if scores is not None and store.has(scores) else []
    if scores is None or not any(is_low_precision(node.dtype) for node in masked):
        return None
    sample = store.sample(scores)
    if sample is None or len(sample.picks[dim]) < scores.size(dim):
        return None
    real = sample.real.to(sample.exact.dtype)
    is_hidden = _hidden_rows(real, dim, masked)
    if not may_be(is_hidden.any()):
        return None
    shifts = (sample.exact - real).where(sample.exact != real, 0)
    is_even = shifts.amax(dim, keepdim=True) - shifts.amin(dim, keepdim=True) == 0  # which no softmax would notice
    is_changed = is_hidden & ~is_even
    store.write(scores, real.where(is_changed, sample.exact), sample.picks)
    return is_changed.any()


def _scores_read_by(op: Op) -> tuple[torch.Tensor | None, int]:
    """With the dimension of its rows. Of fused attention, it is the mask."""
    given = op.named(op.args, op.kwargs)
    if op.name in ROW_READERS:
        scores, dim = given["self"], given.get("dim")
        dim = dim[0] if isinstance(dim, list | tuple) and len(dim) == 1 else dim
    else:
        scores, dim = given.get(mask_name(given) or ""), -1
    if plain(scores) is not scores or scores is None or not isinstance(dim, int):
        return None, 0
    if not scores.dim() or not scores.is_floating_point():
        return None, 0
    for repeated in (each for each, step in enumerate(scores.stride()) if not step):
        scores = scores.narrow(repeated, 0, 1)
    return scores, dim


def _hidden_rows(real: torch.Tensor, dim: int, masked: list[Node]) -> torch.Tensor:
    """Scores that have run away may be below `HIDDEN` too, but they stay far above the mask beside them."""
    floor = max(torch.finfo(node.dtype).min for node in masked if node.dtype.is_floating_point)
    highest = real.amax(dim, keepdim=True)
    is_hidden = highest <= (real.nan_to_num(0.0).amin().clamp_min(floor) / _MOST_MASKS).clamp_max(HIDDEN)
    if any(node.name in ADDITIONS for node in masked):  # a mild mask of padding, beside a causal one of -inf
        is_hidden |= (highest / _MILD_MASK - 1).abs() < _SCORES_BESIDE_A_MASK
    return is_hidden & ~is_hidden.all()  # or else it is an offset, and no mask


def _masked_nodes(scores: torch.Tensor, graph: OpGraph) -> list[Node]:
    writer, nodes = graph.writer(scores), graph.nodes
    if writer is None or not writer.is_masked:
        return []
    masked = walk([writer.index], lambda at: (parent for parent in nodes[at].parents if nodes[parent].is_masked), _HOPS)
    return [nodes[at] for at in masked]


def reads_rows(op: Op) -> bool:
    return op.name in ROW_READERS or (op.info.kind is Kind.ATTENTION and "backward" not in op.name)
