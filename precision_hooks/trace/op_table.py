"""What each kernel is, under all the names that it has on any device."""

import functools
from dataclasses import dataclass
from enum import Enum, auto
from typing import Any

import torch

from ..compat.backends import onednn_supports
from ..compat.compiler import higher_order_name
from ..compat.dispatch import schema_of
from ..policy.formats import BFLOAT16, FLOAT32, TF32, Format, format_of
from ..policy.matmul import cudnn_uses_tf32, current_level


class Kind(Enum):
    MATMUL = auto()  # or a convolution or an RNN: it mixes many values, as a layer does
    ATTENTION = auto()
    AMPLIFIER = auto()  # amplifies a small error in its input: if its result is far off, that is damage
    CHOICE = auto()  # picks an index by comparing values
    FILTER = auto()  # picks or weights values, and so may discard wrong ones
    STEP = auto()  # a hair's difference in the input moves its result by a whole step
    CAST = auto()
    RANDOM = auto()
    BLANK = auto()  # it makes an empty tensor, or one of zeros
    COLLECTIVE = auto()
    FOREIGN = auto()  # another library's kernel, which may do anything
    INPUT = auto()  # no op: a tensor that was there before the pass
    UNSEEN = auto()  # no op: a kernel, such as a raw Triton one, that filled a blank tensor
    COMPILED = auto()  # no op: a real output of compiled code, whose argument is the replay's
    OTHER = auto()


LAYERS = (Kind.MATMUL, Kind.ATTENTION)
AMPLIFYING = (Kind.AMPLIFIER, Kind.ATTENTION)


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


STATISTICS = ("running_mean", "running_var")  # batch norm writes to them without saying so
MOVES = _names("clone cat stack neg gather index index_select embedding")  # they round nothing
_EXACT = MOVES | _names(  # nor do these, which pick or rearrange values
    "abs relu amax amin max min maximum minimum argmax argmin sort topk tril triu flip roll repeat take scatter "
    "masked_select constant_pad_nd reflection_pad1d reflection_pad2d reflection_pad3d "
    "replication_pad1d replication_pad2d replication_pad3d pixel_shuffle pixel_unshuffle channel_shuffle im2col "
    "upsample_nearest1d upsample_nearest2d upsample_nearest3d max_pool2d_with_indices max_pool3d_with_indices "
    "max_pool1d max_pool2d max_pool3d split_with_sizes_copy contiguous reshape flatten "
    "masked_scatter index_copy slice_scatter select_scatter repeat_interleave _unsafe_index pad"
)
READS = _names("_local_scalar_dense item")
WAIT = "_c10d_functional::wait_tensor"
RNNS = _names("mkldnn_rnn_layer _cudnn_rnn miopen_rnn _lstm_mps lstm gru rnn_tanh rnn_relu")
CONVOLUTIONS = _names(
    "convolution _convolution conv1d conv2d conv3d conv_transpose1d conv_transpose2d conv_transpose3d"
)
SCALED_PRODUCTS = _names("_scaled_mm _scaled_mm_v2 _scaled_grouped_mm _scaled_grouped_mm_v2")  # of 8-bit operands
GROUPED_PRODUCTS = _names("_grouped_mm _scaled_grouped_mm _scaled_grouped_mm_v2")
_PRODUCTS = _names("mm bmm addmm baddbmm addbmm linear matmul einsum") | SCALED_PRODUCTS | GROUPED_PRODUCTS
_NOT_ALWAYS_LOWERED = _names("mv dot addmv _trilinear bilinear")
LOGARITHMS = _names("log log2 log10 log1p logit")
ANGLES = _names("sin cos tan acos asin")
SOFTMAXES = _names("_softmax _safe_softmax softmax")
DIVISIONS = _names("div rsqrt reciprocal")
NORMS = _names(
    "native_layer_norm native_group_norm native_batch_norm _native_batch_norm_legit cudnn_batch_norm "
    "layer_norm group_norm batch_norm instance_norm"
)
_KINDS = {
    Kind.MATMUL: _PRODUCTS | CONVOLUTIONS | RNNS | _NOT_ALWAYS_LOWERED,
    Kind.AMPLIFIER: LOGARITHMS | ANGLES | SOFTMAXES | DIVISIONS | NORMS | _names(
        "atanh polar exp exp2 pow cumprod remainder fmod frac grid_sampler_2d grid_sampler_3d "
        "linalg_inv_ex _linalg_solve_ex linalg_cholesky_ex linalg_solve_triangular"
    ),
    Kind.CHOICE: _names("argmin argmax"),
    Kind.FILTER: _names(
        "mul where masked_fill masked_select index index_select gather tril triu clamp clamp_min clamp_max relu "
        "maximum minimum nll_loss_forward"
    ),
    Kind.STEP: _names(
        "floor ceil round trunc fix sign sgn heaviside floor_divide nextafter histc histogram bincount mode "
        "unique_dim unique_consecutive _unique _unique2"
    ),
    Kind.CAST: _names("_to_copy copy to type_as"),
}  # fmt: skip
_ATTENTIONS = (
    "scaled_dot_product",
    "_scaled_dot_product",
    "_flash_attention",
    "_efficient_attention",
    "_cudnn_attention",
)
_COLLECTIVES = ("c10d::", "_c10d_functional", "c10d_functional", "_dtensor::", "fsdp::")
_IGNORE_VALUES = _names("zero new_zeros new_ones new_full new_empty new_empty_strided")
_COMPOSED = _names("_trilinear affine_grid_generator linalg_pinv _euclidean_dist linalg_matrix_exp")
_FILLS = ("uniform", "normal", "exponential", "cauchy", "geometric", "log_normal", "random")
_ALSO_POINTWISE = _names(
    "clone contiguous masked_fill fill full_like where gelu elu celu selu leaky_relu softplus softshrink hardshrink "
    "hardswish hardsigmoid hardtanh relu6 mish threshold log_sigmoid log_sigmoid_forward _prelu_kernel native_dropout "
    "polar complex square"
)
_SENSITIVE_TO_SECOND = _names("div polar grid_sampler_2d grid_sampler_3d")
_USERS_NAMES = {
    "addmm": "linear",
    "mm": "matmul",
    "to_copy": "cast",
    "to": "cast",
    "rsub": "sub",
    "nll_loss_forward": "nll_loss",
    "nll_loss2d_forward": "nll_loss",
    "cross_entropy_loss": "cross_entropy",
}


@dataclass(frozen=True, eq=False, slots=True)
class OpInfo:
    """There is one for each op, so it is compared and hashed by identity."""

    name: str  # without the underscore of the in-place form
    kind: Kind
    arguments: tuple[str, ...] = ()
    written: tuple[str, ...] = ()
    is_view: bool = False
    is_in_place: bool = False  # it writes to its first argument, and to no other
    is_pointwise: bool = False
    is_lowered: bool = False  # by autocast, on every device
    is_composed: bool = False  # its kernel calls other ops, which autocast may lower out of sight
    reads_values: bool = True  # and not only a shape


_FLEX_ARGUMENTS = ("query", "key", "value", "score_mod", "block_mask", "scale", "options", "of_score", "of_mask")
FLEX = OpInfo("flex_attention", Kind.ATTENTION, _FLEX_ARGUMENTS, is_lowered=True)
COMPILED_OUTPUT = OpInfo("compiled code", Kind.COMPILED)
REPLAY_PART = OpInfo("clone", Kind.OTHER, ("self",))  # copies the end of a replay's large output, which can then go


@functools.cache
def info_of(func: Any) -> OpInfo | None:
    """None for an op that only reshapes its argument in place."""
    if name := higher_order_name(func):
        return FLEX if name == FLEX.name else OpInfo(f"higher_order::{name}", Kind.FOREIGN)
    schema = schema_of(func)
    if schema is None or torch.Tag.inplace_view in func.tags:
        return None
    name, arguments, written, is_view = schema
    if name.startswith("c10d::"):  # they do not declare it
        written = arguments
    name = name.removesuffix("_")
    kind = _kind(name, func)
    is_draw = kind is Kind.RANDOM and written == arguments[:1] and name.startswith(_FILLS)
    return OpInfo(
        name,
        kind,
        arguments,
        written,
        is_view,
        is_in_place=bool(written) and written == arguments[:1] and not name.startswith(("_foreach", "_amp", "_fused")),
        is_pointwise=torch.Tag.pointwise in func.tags or kind is Kind.CAST or name in _ALSO_POINTWISE,
        is_lowered=kind in (Kind.MATMUL, Kind.ATTENTION) and name not in _NOT_ALWAYS_LOWERED and "backward" not in name,
        is_composed=name in _COMPOSED,
        reads_values=not (name in _IGNORE_VALUES or name.endswith("_like") or is_draw),
    )


def _kind(name: str, func: Any) -> Kind:
    if "::" in name:
        return Kind.COLLECTIVE if name.startswith(_COLLECTIVES) else Kind.FOREIGN
    for kind, names in _KINDS.items():
        if name in names:
            return kind
    if name.startswith(_ATTENTIONS):
        return Kind.ATTENTION
    if "empty" in name or name in ("zeros", "zeros_like", "new_zeros"):
        return Kind.BLANK
    if torch.Tag.nondeterministic_seeded in func.tags and name != "native_dropout":  # which returns its mask
        return Kind.RANDOM
    return Kind.STEP if "quantize" in name else Kind.OTHER


def kind_in(info: OpInfo, args: tuple[Any, ...]) -> Kind:
    """Its kind in this call: an outer product mixes nothing, and a square or a constant divisor is harmless."""
    if info.name in ("mm", "bmm", "matmul") and args[0].size(-1) == 1:
        return Kind.OTHER
    is_mild_power = info.name == "pow" and isinstance(args[1], int | float) and 0 <= args[1] <= 8
    if is_mild_power or (info.name == "div" and not isinstance(args[1], torch.Tensor)):
        return Kind.OTHER
    return info.kind


def only_moves(info: OpInfo) -> bool:
    """Whether each value of its result is one of its input's, but for the sign."""
    return info.name in _EXACT


def rounds_to(info: OpInfo, inputs: list[torch.Tensor], result: torch.Tensor) -> Format | None:
    """The coarsest format that this call rounds to. None if it rounds nothing, or gives no floating-point values.

    For a matmul it is the format that the operands are multiplied in: 8 bits for `_scaled_mm`, whatever it returns, and
    TF32 for float32 operands where torch's flags allow that.
    """
    own = format_of(result.dtype)
    if own is None or only_moves(info) or info.kind in (Kind.BLANK, Kind.COLLECTIVE):
        return None
    if info.kind is Kind.CAST and inputs:
        source = format_of(inputs[0 if info.name == "type_as" else -1].dtype)
        return None if source is not None and own.holds(source) else own
    if info.name in SCALED_PRODUCTS:
        operands = [format_of(each.dtype) or own for each in inputs[:2]]
        return min(operands, key=lambda each: each.mantissa_bits)
    if own is FLOAT32 and info.kind is Kind.MATMUL:
        return _float32_product(info, result.device.type)
    return own


def _float32_product(info: OpInfo, device_type: str) -> Format:
    if info.name in CONVOLUTIONS or info.name in RNNS:
        return TF32 if device_type == "cuda" and cudnn_uses_tf32(is_rnn=info.name in RNNS) else FLOAT32
    level = current_level(device_type)
    if level == "highest" or info.name in ("mv", "dot", "addmv"):
        return FLOAT32
    if device_type == "cpu":  # oneDNN takes either level as a hint, which only some processors follow
        return BFLOAT16 if level == "medium" and onednn_supports("bf16") else FLOAT32
    return TF32 if device_type == "cuda" else FLOAT32


def sensitive_arguments(info: OpInfo, args: tuple[Any, ...]) -> tuple[Any, ...]:
    """Those whose error an op amplifies: the divisor, the angle, the queries and keys."""
    if info.kind is Kind.ATTENTION or info.name == "pow":
        return args[:2]
    return args[1:2] if info.name in _SENSITIVE_TO_SECOND else args[:1]


def users_name(name: str) -> str:
    """The op as people write it: `layer_norm` for `native_layer_norm`."""
    if "::" in name or " " in name:
        return name
    if name.startswith(_ATTENTIONS):
        return "scaled_dot_product_attention"
    name = name.strip("_").removeprefix("native_").removeprefix("cudnn_").removeprefix("safe_").removesuffix("_legit")
    return _USERS_NAMES.get(name, name)
