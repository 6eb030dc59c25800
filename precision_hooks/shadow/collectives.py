"""This rank's error, carried past a collective. We add no collective, so the other ranks' errors stay unknown."""

import torch

from ..compat.distributed import rank_in
from ..compat.tensors import plain
from ..trace.op import Op
from ..trace.op_table import WAIT
from .sampling import Budget
from .store import Store


def carry_error(op: Op, store: Store, budget: Budget) -> None:
    """After a sum, the shadow is the real result less our error. After a gather, our part keeps its shadow.

    The result is still on its way, so the store applies the error when somebody reads it.
    """
    if op.name == WAIT:
        return
    given, name = op.named(op.args, op.kwargs), op.name.partition("::")[2]
    source, result = plain(given.get("input")), plain(op.outputs[0])
    fits = source is not None and result is not source and source.numel() <= budget.kept
    shadow = store.read(source) if source is not None and fits else None
    for output in map(plain, op.outputs):
        if output is not None:
            store.forget(output)
    if source is None or shadow is None or result is None or given.get("reduce_op", "sum") != "sum":
        return
    error, rank = source.detach().to(shadow.dtype) - shadow.detach(), rank_in(given["group_name"])
    if name == "all_reduce":
        store.defer(result, error)
    elif name == "reduce_scatter_tensor":
        store.defer(result, error.chunk(given["group_size"])[rank])
    elif name == "all_gather_into_tensor" and result.numel() <= budget.kept:
        whole = torch.zeros_like(result, dtype=error.dtype)
        whole.chunk(given["group_size"])[rank].copy_(error)
        store.defer(result, whole)
