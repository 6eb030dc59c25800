"""The trainer's logits for one sequence, a few tokens at a time."""

import inspect
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import nn

from ...compat import reruns
from ...compat.patching import Lifetime
from ...compat.walk import unwrap
from ...errors import PrecisionValueError

_TOKENS = 128  # whose logits are held at a time: 78 MB in float32, for 152,000 words


def logits_in_pieces(model: Callable[..., Any], ids: torch.Tensor, first: int) -> Iterator[torch.Tensor]:
    """In float32, for each token from `first` on.

    Where the model takes `logits_to_keep`, as those of transformers do, its body runs once and its head for each piece.
    """
    body = _body_of(model)
    if body is None or len(ids) <= _TOKENS:
        yield from (piece.float() for piece in logits_of(model(ids[None]), len(ids))[first:].split(_TOKENS))
        return
    results: list[Any] = []

    def once(proceed: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if not results:
            results.append(proceed(*args, **kwargs))
        return results[0]

    for positions in torch.arange(first, len(ids), device=ids.device).split(_TOKENS):
        with Lifetime() as during:
            reruns.around_calls_of(during, body, once)
            result = model(ids[None], logits_to_keep=positions)
        yield logits_of(result, len(positions)).float()


def logits_of(result: Any, tokens: int) -> torch.Tensor:
    logits = result.get("logits") if isinstance(result, Mapping) else getattr(result, "logits", result)
    if isinstance(logits, tuple | list) and logits:
        logits = logits[0]
    if not isinstance(logits, torch.Tensor) or not logits.is_floating_point():
        raise PrecisionValueError(
            f"the model must return logits, or a result with `.logits`, not {type(result).__name__}"
        )
    if logits.shape[:-1] != (1, tokens):
        raise PrecisionValueError(
            f"for ids of shape (1, {tokens}), the model must return logits of shape (1, {tokens}, words), and not "
            f"{tuple(logits.shape)}. It is called with one sequence at a time, without its padding"
        )
    return logits[0]


def _body_of(model: object) -> nn.Module | None:
    if not isinstance(model, nn.Module):
        return None
    inner: Any = unwrap(model)
    inner = inner.get_base_model() if hasattr(inner, "get_base_model") else inner  # PEFT's
    if "logits_to_keep" not in inspect.signature(type(inner).forward).parameters:
        return None
    body = getattr(inner, "base_model", inner)
    return None if body is inner else getattr(body, "decoder", body)
