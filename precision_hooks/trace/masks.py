"""Marks the values that hold a mask, by what reads them: a softmax or its parts, a choice, or an attention kernel.

A mask puts a huge negative number where a score is to count for nothing. Its size alone does not show it, since an
offset or a score that has run away may be as large.
"""

from collections.abc import Sequence

from .op import Node
from .op_table import SOFTMAXES, Kind

HIDDEN = -5000.0  # in a marked value, what lies below this is masked: the mildest mask in use adds -10,000
# They give a masked score no weight. Written out, a softmax begins with the highest score of each row.
ROW_READERS = SOFTMAXES | {"_log_softmax", "log_softmax", "logsumexp", "amax", "max"}
_READERS = ROW_READERS | {"exp", "sigmoid", "argmax", "topk", "sort", "cross_entropy_loss"}
FILLS = frozenset({"masked_fill", "where", "index_fill", "index_put", "scatter", "fill"})
ADDITIONS = frozenset({"add", "sub", "baddbmm"})
_CARRIERS = FILLS | ADDITIONS | {"mul", "div", "maximum", "clamp", "clamp_min", "clone", "cat", "contiguous"}
_HOPS = 6  # from a mask to its reader; the longest seen has a clamp, a cast, a temperature and a subtraction


def mark_masks(nodes: Sequence[Node], reader: Node) -> None:
    """Call it for each new node. If that reads masked scores, they and their mask get `is_masked`."""
    if reader.kind is Kind.ATTENTION:  # after the queries and keys come the values, and then the mask
        for at in reader.parents:
            if at not in reader.sensitive and not _mark_scores(nodes, nodes[at], _HOPS):
                _mark_mask(nodes, nodes[at])
    elif reader.name in _READERS and reader.parents:
        _mark_scores(nodes, nodes[reader.parents[0]], _HOPS)


def _mark_scores(nodes: Sequence[Node], node: Node, hops: int) -> bool:
    """Mark the way back to each op that applied a mask. Returns whether there is one."""
    is_carrier = node.name in _CARRIERS or node.kind in (Kind.CAST, Kind.COMPILED)
    if node.is_masked or not (hops and is_carrier and node.is_activation):
        return node.is_masked
    applies = node.name in FILLS
    for parent in (nodes[at] for at in node.parents):
        if parent.is_activation and node.kind is not Kind.MATMUL:
            applies |= _mark_scores(nodes, parent, hops - 1)
        elif not parent.is_activation and node.name in FILLS | ADDITIONS:
            applies = True
            _mark_mask(nodes, parent)
    node.is_masked = applies
    return applies


def _mark_mask(nodes: Sequence[Node], mask: Node) -> None:
    """With all that it was built from. No layer has a part in a mask."""
    waiting = [mask]
    while waiting:
        node = waiting.pop()
        if not (node.is_masked or node.is_activation):
            node.is_masked = True
            waiting += [nodes[at] for at in node.parents]
