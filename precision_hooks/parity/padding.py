"""Which rows of a tensor are padding, by a mask that a module was given."""

from collections.abc import Mapping
from typing import Any

import torch

# The names of such masks in transformers and in torch, each with the value that marks padding.
_PADDING_VALUE = {
    "attention_mask": False,
    "key_padding_mask": True,
    "src_key_padding_mask": True,
    "tgt_key_padding_mask": True,
}


def padding_among(arguments: Mapping[str, Any]) -> torch.Tensor | None:
    """A boolean tensor on the CPU, of shape (batch, tokens), if the arguments tell of any padding."""
    for name, padding_value in _PADDING_VALUE.items():
        mask = arguments.get(name)
        if not isinstance(mask, torch.Tensor) or mask.dim() != 2 or (mask.is_floating_point() and (mask < 0).any()):
            continue
        is_padding = (mask.bool() == padding_value).cpu()
        if is_padding.any():
            first = next(each for each in arguments.values() if isinstance(each, torch.Tensor))
            is_piece = first.dim() > 1 and len(first) == len(mask) and first.size(1) < mask.size(1)
            return is_padding[:, -first.size(1) :] if is_piece else is_padding  # the rest is in a cache
    return None


def padded_rows(is_padding: torch.Tensor | None, leading: tuple[int, ...]) -> torch.Tensor | None:
    """The same, in the shape of a tensor's leading axes. None if those are not the batch and its tokens."""
    if is_padding is None:
        return None
    batch, tokens = is_padding.shape
    if leading == (batch * tokens,):
        return is_padding.flatten()
    if leading == (1, tokens):  # it serves all sequences, as a table of positions does
        return is_padding.all(0, keepdim=True)
    if leading[:2] == (batch, tokens):
        return is_padding.reshape(batch, tokens, *(1 for _ in leading[2:])).expand(leading)
    if len(leading) == 3 and (leading[0], leading[2]) == (batch, tokens):  # with heads in between
        return is_padding[:, None].expand(leading)
    return is_padding.T if leading == (tokens, batch) else None
