"""Float32 counterparts of the kernels that take only 16 bits, or that save private state for their backward pass.

The backward pass of each is that of its counterpart, so a shadow never meets what the real forward pass saved.
"""

import functools
import itertools
import math
import warnings
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F

from ..compat.compiler import flex_attention_in_pieces
from ..compat.dispatch import with_autograd
from ..compat.graph import gradients
from ..compat.tensors import map_in_lists
from ..errors import CannotCheck
from ..trace.op import flat
from ..trace.op_table import FLEX, Kind, OpInfo

Given = dict[str, Any]  # the op's arguments by name, with shadows for tensors
Counterpart = Callable[[str, Given], Any]
_RAGGED = ("cum_seq_q", "cu_seqlens_q", "seqused_k", "seqlen_k", "alibi_slopes", "block_table")
_RNN_MODES = (torch.rnn_relu, torch.rnn_tanh, torch.lstm, torch.gru)


def attention(name: str, given: Given) -> torch.Tensor:
    """Without dropout, whose random numbers only the real kernel knows."""
    if name == FLEX.name:
        return flex_attention_in_pieces(*given.values())[0]  # type: ignore[no-any-return]
    if any(torch.is_tensor(given.get(key)) and given[key].numel() for key in _RAGGED):
        raise CannotCheck("has sequences of different lengths")
    heads_last = "scaled_dot_product" not in name and "cudnn" not in name
    query, key, value = (
        given[part].transpose(1, 2) if heads_last else given[part] for part in ("query", "key", "value")
    )
    if key.dim() > 2 and (repeats := query.size(-3) // key.size(-3)) > 1:
        key, value = key.repeat_interleave(repeats, -3), value.repeat_interleave(repeats, -3)
    mask = next((given[part] for part in ("attn_mask", "attn_bias", "bias") if given.get(part) is not None), None)
    first, last = _visible(name, given, key.size(-2) - query.size(-2))
    is_causal = (first, last, mask is None) == (None, 0, True)
    if not is_causal and (first, last) != (None, None):
        seen = torch.ones(query.size(-2), key.size(-2), dtype=torch.bool, device=query.device)
        seen = seen.triu(-len(seen) if first is None else first).tril(key.size(-2) if last is None else last)
        mask = seen if mask is None else mask.masked_fill(~seen, False if mask.dtype == torch.bool else -math.inf)
    result = F.scaled_dot_product_attention(query, key, value, mask, is_causal=is_causal, scale=given.get("scale"))
    return result.transpose(1, 2) if heads_last else result


def _visible(name: str, given: Given, more_keys: int) -> tuple[int | None, int | None]:
    """The first and the last diagonal that a query sees. CUDA's flash kernel counts from the lower right corner."""
    is_flash = "flash" in name and "for_cpu" not in name
    corner = more_keys if is_flash or given.get("custom_mask_type") == 2 else 0
    left, right = given.get("window_size_left"), given.get("window_size_right")
    left = given["window_size"] - 1 if given.get("window_size") else left
    right = 0 if given.get("is_causal") or given.get("custom_mask_type") else right
    return None if left is None or left < 0 else corner - left, None if right is None or right < 0 else corner + right


def _onednn_lstm(name: str, given: Given) -> Any:
    """One layer, in one direction."""
    weights = [value for key, value in given.items() if key.startswith("weight")][: 4 if given["has_biases"] else 2]
    state = [given["hx_"][None], given["cx_" if "cx_" in given else "cx_tmp"][None]]
    steps = given["input"].flip(0) if given["reverse"] else given["input"]
    result, hidden, cell = torch.lstm(steps, state, weights, given["has_biases"], 1, 0.0, True, False, False)
    return result.flip(0) if given["reverse"] else result, hidden[0], cell[0]


def _cudnn_rnn(name: str, given: Given) -> Any:
    if given["dropout"] and given["train"]:
        raise CannotCheck("has dropout")
    state = [given["hx"], given["cx"]] if given["mode"] == 2 else given["hx"]
    settings = (given["weight"], given["weight_stride0"] >= 4, given["num_layers"], 0.0, True, given["bidirectional"])
    function: Any = _RNN_MODES[given["mode"]]
    with warnings.catch_warnings():  # that the shadows of the weights are not in one block of memory
        warnings.simplefilter("ignore")
        if sizes := given["batch_sizes"]:
            return function(given["input"], torch.tensor(sizes, device="cpu"), state, *settings)
        return function(given["input"], state, *settings, given["batch_first"])


def _batch_norm(name: str, given: Given) -> Any:
    """In training. The running statistics are the real run's business."""
    if not given.get("update", True):
        raise CannotCheck("runs in evaluation mode")
    return F.batch_norm(
        given["input"],
        None,
        None,
        given["weight"],
        given["bias"],
        True,
        0.0,
        given["eps" if "eps" in given else "epsilon"],
    )


def _ctc_loss(name: str, given: Given) -> Any:
    arguments = [
        given[key] for key in ("log_probs", "targets", "input_lengths", "target_lengths", "blank")
    ]  # 0 is for no reduction
    return torch.ctc_loss(*arguments, 0, given.get("zero_infinity", False))  # type: ignore[call-overload]


def _backward(forward: Counterpart, inputs: str, seeds: str, name: str, given: Given) -> Any:
    """The gradients of these `inputs`, given those of the results as `seeds`. A bar parts one argument's names."""
    if given.get("dropout_p"):
        raise CannotCheck("has dropout")
    if forward is _batch_norm:  # the kernel is not given it, but returns its gradient
        given["bias"] = torch.zeros_like(given["weight"])

    def key_of(names: str) -> str:
        return next((key for key in names.split("|") if key in given), "")

    def leaf(value: Any) -> Any:
        return value.detach().requires_grad_() if torch.is_tensor(value) and value.is_floating_point() else value

    def run() -> Any:
        leaves = {key: map_in_lists(leaf, given[key]) for key in map(key_of, inputs.split()) if key}
        given_seeds = (given[key_of(names)] for names in seeds.split())
        pairs = [
            pair for pair in zip(flat(forward(name, given | leaves)), given_seeds, strict=False) if pair[1] is not None
        ]
        wanted = flat(list(leaves.values()))
        has_gradient = [getattr(each, "requires_grad", False) for each in wanted]
        results, used_seeds = zip(*pairs, strict=True)
        found = iter(gradients(results, list(itertools.compress(wanted, has_gradient)), used_seeds))
        return [next(found) if has_one else None for has_one in has_gradient]

    return with_autograd(run)


_FORWARD = {"mkldnn_rnn_layer": _onednn_lstm, "_cudnn_rnn": _cudnn_rnn, "miopen_rnn": _cudnn_rnn}
_RNN_SEEDS = "grad_output grad_hy grad_cy"
_BACKWARD = {
    "mkldnn_rnn_layer_backward": (_onednn_lstm, "input weight1 weight2 weight3 weight4 hx_ cx_tmp", _RNN_SEEDS),
    "_ctc_loss_backward": (_ctc_loss, "log_probs", "grad"),
    **dict.fromkeys(("_cudnn_rnn_backward", "miopen_rnn_backward"), (_cudnn_rnn, "input hx cx weight", _RNN_SEEDS)),
    **dict.fromkeys(
        ("cudnn_batch_norm_backward", "miopen_batch_norm_backward", "batch_norm_backward"),
        (_batch_norm, "input weight bias", "grad_output|grad_out"),
    ),
}


@functools.cache
def counterpart_of(info: OpInfo) -> Counterpart | None:
    if info.kind is Kind.ATTENTION and "backward" in info.name:
        return functools.partial(_backward, attention, "query key value attn_bias|bias", "grad_out|grad_out_")
    if info.name in _BACKWARD:
        return functools.partial(_backward, *_BACKWARD[info.name])
    return attention if info.kind is Kind.ATTENTION else _FORWARD.get(info.name)
