"""The second call of an op, in float32. Most ops are simply called again; the few that cannot be are here."""

import functools
import math
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F

from ..policy.precision import HALF
from ..trace.op import Op, tensors_in
from ..trace.op_table import Kind, OpInfo
from .store import wide

_NOTHING_TO_ROUND = frozenset({"zero", "ones", "ones_like", "new_ones", "eye"})
# These hold one kernel's private state, laid out for the dtype that it ran in.
_OPAQUE_ARGUMENTS = frozenset({"workspace", "reserve", "reserveSpace", "weight_buf", "dropout_state"})
_RUN_ONCE = (Kind.RANDOM, Kind.STEP, Kind.BLANK, Kind.COLLECTIVE, Kind.FOREIGN)


@functools.cache
def may_run_twice(info: OpInfo) -> bool:
    """Where a hair's difference would change the result by a step, the shadow follows the real run, as with indices."""
    has_effects = not _OPAQUE_ARGUMENTS.isdisjoint(info.arguments) or (info.written and not info.is_in_place)
    return not (info.kind in _RUN_ONCE or info.name in _NOTHING_TO_ROUND or has_effects)


def rerun(op: Op, args: list[Any], kwargs: dict[str, Any], outputs: list[torch.Tensor]) -> Any:
    """`args` and `kwargs` hold shadows, and `outputs` are the real results. None means that the real ones stand."""
    info, function = op.info, op.func
    if info.kind is Kind.ATTENTION or info.name in _SPECIAL or "half_to_float" in info.arguments:
        given = op.named(args, kwargs)
        if given.get("dropout_p"):
            return None
        if info.kind is Kind.ATTENTION and not outputs[0].is_cpu:  # the fused kernels of a GPU take only 16 bits
            return attention_backward(given) if "backward" in info.name else attention(given)
        if info.name in _SPECIAL:
            return _SPECIAL[info.name](function, given, outputs)
        if "half_to_float" in given:
            return function(**given | {"half_to_float": False})
    if kwargs.get("rounding_mode"):
        return None
    if outputs[0].dtype in HALF and not any(tensor.is_floating_point() for tensor in tensors_in(args)):
        if "dtype" in info.arguments[len(args) :]:  # torch's default dtype is 16-bit
            kwargs = kwargs | {"dtype": torch.float32}
        elif info.is_pointwise:
            args = [_as_float(value) for value in args]
    return function(*args, **kwargs)


def _as_float(value: Any) -> Any:
    return value.float() if isinstance(value, torch.Tensor) and value.dtype != torch.bool else value


def attention(given: dict[str, Any]) -> torch.Tensor:
    query, (key, value) = given["query"], _keys_for_each_head(given)
    mask = _mask(given)
    causal = bool(given.get("is_causal")) and mask is None
    return F.scaled_dot_product_attention(query, key, value, mask, is_causal=causal, scale=given.get("scale"))


def attention_backward(given: dict[str, Any]) -> tuple[torch.Tensor, ...]:
    """The gradients of the query, the key and the value, one sequence at a time."""
    query, (key, value) = given["query"], _keys_for_each_head(given)
    incoming = given["grad_out"] if "grad_out" in given else given["grad_out_"]
    scale = query.size(-1) ** -0.5 if given.get("scale") is None else given["scale"]
    mask = _mask(given, always=True)
    found = []
    for at in range(len(query)):
        scores = scale * query[at] @ key[at].mT
        if mask is not None:
            scores += mask.expand(len(query), *scores.shape)[at]
        weights = scores.softmax(-1).nan_to_num(0.0)  # a row that is masked throughout
        back = weights * (incoming[at] @ value[at].mT)
        back = scale * (back - weights * back.sum(-1, keepdim=True))
        found.append((back @ key[at], back.mT @ query[at], weights.mT @ incoming[at]))
    of_query, *shared = map(torch.stack, zip(*found, strict=True))
    return of_query, *(each.unflatten(1, (given["key"].size(1), -1)).sum(2) for each in shared)


def _keys_for_each_head(given: dict[str, Any]) -> list[torch.Tensor]:
    repeats = given["query"].size(-3) // given["key"].size(-3) if given["key"].dim() > 2 else 1
    return [given[name].repeat_interleave(repeats, -3) if repeats > 1 else given[name] for name in ("key", "value")]


def _mask(given: dict[str, Any], *, always: bool = False) -> torch.Tensor | None:
    """The additive mask. It holds causality too if there is a mask anyway, or `always`."""
    mask: torch.Tensor | None = given.get("attn_mask", given.get("attn_bias"))
    if given.get("is_causal") and (always or mask is not None):
        future = given["query"].new_full((given["query"].size(-2), given["key"].size(-2)), -math.inf).triu(1)
        return future if mask is None else mask + future  # type: ignore[no-any-return]
    return mask


def _dropout(function: Any, given: dict[str, Any], outputs: list[torch.Tensor]) -> Any:
    """With the real run's mask."""
    if given["train"] is False or given["p"] == 1 or len(outputs) < 2:
        return None
    return given["input"] * outputs[1] * (1 / (1 - given["p"]))


def _cross_entropy(function: Any, given: dict[str, Any], outputs: list[torch.Tensor]) -> Any:
    """A shadow may lie a hair outside [0, 1], and a GPU's kernel answers that with an assert that ends the process."""
    return function(*(v.nan_to_num().clamp(0, 1) if k in ("self", "target") else v for k, v in given.items()))


def _remainder(function: Any, given: dict[str, Any], outputs: list[torch.Tensor]) -> Any:
    """With the real run's quotient, so that a value on the edge does not count as off by a whole period."""
    own, period = function(*given.values()), given.get("other", 1)
    return own + period * ((outputs[0].to(wide(outputs[0].dtype)) - own) / period).round()


def _grid_sample(function: Any, given: dict[str, Any], outputs: list[torch.Tensor]) -> Any:
    """The nearest neighbour is a step."""
    return None if given["interpolation_mode"] == 1 else function(*given.values())


_SPECIAL: dict[str, Callable[[Any, dict[str, Any], list[torch.Tensor]], Any]] = {
    "native_dropout": _dropout,
    "binary_cross_entropy": _cross_entropy,
    "remainder": _remainder,
    "fmod": _remainder,
    "frac": _remainder,
    "grid_sampler_2d": _grid_sample,
    "grid_sampler_3d": _grid_sample,
}
