"""Float32 counterparts of the kernels that take only 16 bits, or that save private state for their backward pass.

The backward pass of each is that of its counterpart, so a shadow never meets what the real forward pass saved. They
call ATen's ops through `torch.ops`, since other libraries replace the functions of `torch.nn.functional`.
"""

import functools
import itertools
import warnings
from collections.abc import Callable
from typing import Any

import torch

from ..compat.compiler import flex_attention_in_pieces
from ..compat.dispatch import with_autograd
from ..compat.graph import gradients
from ..compat.tensors import map_in_lists
from ..errors import CannotCheck
from ..trace.op import flat
from ..trace.op_table import FLEX, Kind, OpInfo
from . import attention, products

Given = dict[str, Any]  # the op's arguments by name, with shadows for tensors
Results = list[torch.Tensor]  # the real ones
Counterpart = Callable[[str, Given, Results], Any]
_RNN_MODES = ("rnn_relu", "rnn_tanh", "lstm", "gru")
_NO_REDUCTION = 0


def _flex_attention(name: str, given: Given, results: Results) -> Any:
    return flex_attention_in_pieces(*given.values())[0]


def _onednn_lstm(name: str, given: Given, results: Results) -> Any:
    """One layer, in one direction."""
    weights = [value for key, value in given.items() if key.startswith("weight")][: 4 if given["has_biases"] else 2]
    state = [given["hx_"][None], given["cx_" if "cx_" in given else "cx_tmp"][None]]
    steps = given["input"].flip(0) if given["reverse"] else given["input"]
    result, hidden, cell = torch.ops.aten.lstm(steps, state, weights, given["has_biases"], 1, 0.0, True, False, False)
    return result.flip(0) if given["reverse"] else result, hidden[0], cell[0]


def _cudnn_rnn(name: str, given: Given, results: Results) -> Any:
    if given["dropout"] and given["train"]:
        raise CannotCheck("has dropout")
    state = [given["hx"], given["cx"]] if given["mode"] == 2 else given["hx"]
    settings = (given["weight"], given["weight_stride0"] >= 4, given["num_layers"], 0.0, True, given["bidirectional"])
    function = getattr(torch.ops.aten, _RNN_MODES[given["mode"]])
    with warnings.catch_warnings():  # that the shadows of the weights are not in one block of memory
        warnings.simplefilter("ignore")
        if sizes := given["batch_sizes"]:
            return function(given["input"], torch.tensor(sizes, device="cpu"), state, *settings)
        return function(given["input"], state, *settings, given["batch_first"])


def _batch_norm(name: str, given: Given, results: Results) -> Any:
    """In training. The running statistics are the real run's business."""
    if not given.get("update", True):
        raise CannotCheck("runs in evaluation mode")
    eps = given["eps" if "eps" in given else "epsilon"]
    return torch.ops.aten.native_batch_norm(given["input"], given["weight"], given["bias"], None, None, True, 0.0, eps)[
        0
    ]


def _ctc_loss(name: str, given: Given, results: Results) -> Any:
    arguments = [given[key] for key in ("log_probs", "targets", "input_lengths", "target_lengths", "blank")]
    return torch.ops.aten.ctc_loss(*arguments, _NO_REDUCTION, given.get("zero_infinity", False))


def _backward(forward: Counterpart, inputs: str, seeds: str, name: str, given: Given, results: Results) -> Any:
    """The gradients of these `inputs`, given those of the results as `seeds`.

    Alternative names of one argument are separated by a pipe.
    """
    if forward is _batch_norm:  # the kernel is not given it, but returns its gradient
        given["bias"] = torch.zeros_like(given["weight"])

    def key_of(names: str) -> str:
        return next((key for key in names.split("|") if key in given), "")

    def leaf(value: Any) -> Any:
        return value.detach().requires_grad_() if torch.is_tensor(value) and value.is_floating_point() else value

    def run() -> Any:
        leaves = {key: map_in_lists(leaf, given[key]) for key in map(key_of, inputs.split()) if key}
        given_seeds = (given[key_of(names)] for names in seeds.split())
        outputs = flat(forward(name, given | leaves, []))
        pairs = [pair for pair in zip(outputs, given_seeds, strict=False) if pair[1] is not None]
        wanted = flat(list(leaves.values()))
        has_gradient = [getattr(each, "requires_grad", False) for each in wanted]
        seeded, used_seeds = zip(*pairs, strict=True)
        found = iter(gradients(seeded, list(itertools.compress(wanted, has_gradient)), used_seeds))
        return [next(found) if has_one else None for has_one in has_gradient]

    return with_autograd(run)


_FORWARD: dict[str, Counterpart] = {
    FLEX.name: _flex_attention,
    "mkldnn_rnn_layer": _onednn_lstm,
    "_cudnn_rnn": _cudnn_rnn,
    "miopen_rnn": _cudnn_rnn,
    "_scaled_mm": products.scaled,
    "_scaled_mm_v2": products.scaled,
    "_scaled_grouped_mm": products.scaled_grouped,
    "_scaled_grouped_mm_v2": products.scaled_grouped,
    "_grouped_mm": products.grouped,
}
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
    if info.name in _BACKWARD:
        return functools.partial(_backward, *_BACKWARD[info.name])
    if info.kind is Kind.ATTENTION and info is not FLEX:
        return attention.backward if "backward" in info.name else attention.forward
    return _FORWARD.get(info.name)
