"""Fused attention in float32, forward and backward, from plain ATen ops.

CUDA's kernels refuse float32, `F.scaled_dot_product_attention` obeys the user's `sdpa_kernel`, and context parallelism
replaces it with a function that makes collective calls.
"""

import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch

from ..errors import CannotCheck
from .picks import Index, on_device

Given = dict[str, Any]
MASK_NAMES = ("attn_mask", "attn_bias", "bias")
_RAGGED = ("cum_seq_q", "cu_seqlens_q", "seqused_k", "seqlen_k", "alibi_slopes", "block_table")
_MOST_SCORES = 1 << 22  # that are held at once, unless one query has more


class Pattern(NamedTuple):
    """Which keys each query sees, and how the scores are scaled. The tensors may hold only some of each."""

    queries: Index
    keys: Index
    first: int | None  # the first and the last diagonal that a query sees
    last: int | None
    scale: float

    @classmethod
    def of(cls, name: str, given: Given) -> "Pattern":
        """For a kernel's whole arguments. CUDA's flash kernel counts its diagonals from the lower right corner."""
        if any(torch.is_tensor(given.get(key)) and given[key].numel() for key in _RAGGED):
            raise CannotCheck("has sequences of different lengths")
        queries, keys = (heads_first(name, given[part]).size(-2) for part in ("query", "key"))
        is_flash = "flash" in name and "for_cpu" not in name
        corner = keys - queries if is_flash or given.get("custom_mask_type") == 2 else 0
        left = given["window_size"] - 1 if given.get("window_size") else given.get("window_size_left")
        right = 0 if given.get("is_causal") or given.get("custom_mask_type") else given.get("window_size_right")
        first = None if left is None or left < 0 else corner - left
        last = None if right is None or right < 0 else corner + right
        scale = given["query"].size(-1) ** -0.5 if given.get("scale") is None else given["scale"]
        return cls(range(queries), range(keys), first, last, scale)


def has_heads_last(name: str) -> bool:
    return name.startswith(("_flash_attention", "_efficient_attention"))


def heads_first(name: str, tensor: torch.Tensor) -> torch.Tensor:
    """Its own inverse."""
    return tensor.transpose(1, 2) if has_heads_last(name) else tensor


def mask_name(given: Given) -> str | None:
    return next((name for name in MASK_NAMES if given.get(name) is not None), None)


def forward(name: str, given: Given, results: list[torch.Tensor]) -> list[torch.Tensor | None]:
    """The output and the log-sum-exp. Without dropout, whose random numbers only the real kernel knows."""
    pattern = Pattern.of(name, given)
    parts = [heads_first(name, given[part]) for part in ("query", "key", "value")]
    arguments: tuple[Any, ...] = *parts, given.get(mask_name(given) or ""), pattern
    is_recorded = torch.is_grad_enabled() and any(getattr(each, "requires_grad", False) for each in arguments)
    function: Callable[..., Any] = _Attention.apply if is_recorded else attend
    output, log_sum = function(*arguments)
    log_sum = log_sum.where(log_sum > -math.inf, 0)  # as the kernels give it for a query that sees no key
    real = results[1] if len(results) > 1 and "math" not in name else None
    return [heads_first(name, output), None if real is None else _laid_out_as(real, log_sum)]


def backward(name: str, given: Given, results: list[torch.Tensor]) -> list[torch.Tensor | None]:
    """The output and the log-sum-exp are taken as given: in ring attention they are those of all chunks."""
    if given.get("dropout_p"):
        raise CannotCheck("has dropout")
    mask, pattern = given.get(mask_name(given) or ""), Pattern.of(name, given)
    seed = given["grad_out" if "grad_out" in given else "grad_out_"]
    query, key, value, seed = (heads_first(name, each) for each in (given["query"], given["key"], given["value"], seed))
    if given.get("out") is None or given.get("logsumexp") is None:
        output, log_sum = attend(query, key, value, mask, pattern)
    else:
        output, log_sum = heads_first(name, given["out"]), given["logsumexp"].flatten(2)[..., : query.size(-2)]
    offset = (seed * output).sum(-1)
    *gradients, of_mask = _gradients(query, key, value, mask, pattern, log_sum, seed, offset, len(results) > 3)
    return [*(heads_first(name, each) for each in gradients if each is not None), of_mask]


def attend(
    query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, mask: torch.Tensor | None, pattern: Pattern
) -> tuple[torch.Tensor, torch.Tensor]:
    """The output, and each query's log-sum-exp. For one that sees no key they are 0 and -inf."""
    key, value = _for_each_head(key, query), _for_each_head(value, query)
    outputs, log_sums = [], []
    for _, scores in _scores(query, key, mask, pattern):
        highest = scores.amax(-1, keepdim=True)
        weights = scores.sub_(highest.nan_to_num(neginf=0.0)).exp_()
        total = weights.sum(-1, keepdim=True)
        outputs.append((weights @ value) / total.clamp_min(1))  # the highest score has a weight of 1
        log_sums.append((highest + total.log()).squeeze(-1))
    return torch.cat(outputs, -2), torch.cat(log_sums, -1)


def merge(
    one: tuple[torch.Tensor, torch.Tensor], other: tuple[torch.Tensor, torch.Tensor]
) -> tuple[torch.Tensor, torch.Tensor]:
    """Two results of `attend` for the same queries, as one over the keys of both."""
    weights = torch.stack([one[1], other[1]]).softmax(0).nan_to_num(0.0)[..., None]
    return one[0] * weights[0] + other[0] * weights[1], torch.logaddexp(one[1], other[1])


class _Attention(torch.autograd.Function):
    """So that autograd holds no scores."""

    @staticmethod
    def forward(context: Any, *arguments: Any) -> tuple[torch.Tensor, torch.Tensor]:
        output, log_sum = attend(*arguments)
        context.pattern = arguments[4]
        context.save_for_backward(*arguments[:4], output, log_sum)
        return output, log_sum

    @staticmethod
    def backward(context: Any, seed: torch.Tensor, of_log_sum: torch.Tensor) -> Any:
        query, key, value, mask, output, log_sum = context.saved_tensors
        offset, wants_mask = (seed * output).sum(-1) - of_log_sum, context.needs_input_grad[3]
        return *_gradients(query, key, value, mask, context.pattern, log_sum, seed, offset, wants_mask), None


def _gradients(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    mask: torch.Tensor | None,
    pattern: Pattern,
    log_sum: torch.Tensor,
    seed: torch.Tensor,
    offset: torch.Tensor,
    wants_mask: bool,
) -> list[torch.Tensor | None]:
    """Of the queries, the keys, the values and the mask. A softmax's gradient takes `offset` off each query's."""
    keys, values = _for_each_head(key, query), _for_each_head(value, query)
    of_queries, of_keys, of_values = [], torch.zeros_like(keys), torch.zeros_like(values)
    of_mask = torch.zeros_like(mask) if wants_mask and mask is not None else None
    for rows, scores in _scores(query, keys, mask, pattern):
        weights = scores.sub_(log_sum[..., rows, None].nan_to_num(neginf=0.0)).exp_()
        of_values += (weights.mT @ seed[..., rows, :]).sum_to_size(values.shape)
        of_scores = weights.mul_((seed[..., rows, :] @ values.mT).sub_(offset[..., rows, None]))
        of_queries.append(of_scores @ keys * pattern.scale)
        of_keys += (of_scores.mT @ query[..., rows, :] * pattern.scale).sum_to_size(keys.shape)
        if of_mask is not None:
            part = _rows_of(of_mask, rows)
            part += of_scores.sum_to_size(part.shape)
    of_query = torch.cat(of_queries, -2).sum_to_size(query.shape)
    return [of_query, _for_each_group(of_keys, key), _for_each_group(of_values, value), of_mask]


def _scores(
    query: torch.Tensor, key: torch.Tensor, mask: torch.Tensor | None, pattern: Pattern
) -> Iterator[tuple[slice, torch.Tensor]]:
    """For a few queries at a time."""
    step = max(1, _MOST_SCORES // (query.shape[:-2].numel() * key.size(-2)))
    for start in range(0, query.size(-2), step):
        rows = slice(start, start + step)
        scores = (query[..., rows, :] * pattern.scale) @ key.mT
        if mask is not None and mask.dtype == torch.bool:
            scores = scores.masked_fill(~_rows_of(mask, rows), -math.inf)
        elif mask is not None:
            scores = scores + _rows_of(mask, rows)
        if pattern.first is not None or pattern.last is not None:
            diagonals = on_device(pattern.keys, key.device) - on_device(pattern.queries[rows], key.device)[:, None]
            scores.masked_fill_(diagonals != diagonals.clamp(pattern.first, pattern.last), -math.inf)
        yield rows, scores


def _rows_of(mask: torch.Tensor, rows: slice) -> torch.Tensor:
    return mask[..., rows, :] if mask.dim() > 1 and mask.size(-2) > 1 else mask


def _for_each_head(shared: torch.Tensor, query: torch.Tensor) -> torch.Tensor:
    """A group of query heads may share one head of keys and values."""
    repeats = query.size(-3) // shared.size(-3) if min(query.dim(), shared.dim()) > 2 else 1
    return shared.repeat_interleave(repeats, -3) if repeats > 1 else shared


def _for_each_group(gradient: torch.Tensor, shared: torch.Tensor) -> torch.Tensor:
    return gradient if gradient.shape == shared.shape else gradient.unflatten(-3, (shared.size(-3), -1)).sum(-3)


def _laid_out_as(real: torch.Tensor, log_sum: torch.Tensor) -> torch.Tensor | None:
    """One kernel pads the queries, another adds a dimension, and some return none unless a gradient is needed."""
    if not real.is_floating_point() or real.dim() < 3 or real.shape[:2] != log_sum.shape[:2] or not real.numel():
        return None
    padding = real.detach().flatten(2)[..., log_sum.size(-1) :].to(log_sum.dtype)
    return torch.cat([log_sum, padding], -1).view(real.shape)
