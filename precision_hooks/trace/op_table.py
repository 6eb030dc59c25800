"""What the shadow knows about each op: whether it may run twice, and what it does to an error."""

import functools
from collections.abc import Iterable
from enum import Enum, auto
from typing import Any, NamedTuple

import torch

from ..compat.schemas import arguments_of


class Role(Enum):
    LAYER = auto()  # a matmul or a convolution, which mixes many values
    AMPLIFIER = auto()  # needs the digits of its input: if its result is far off, that is damage
    CHOICE = auto()  # picks an index by comparing values
    FILTER = auto()  # picks or weights values, and so may discard wrong ones
    CAST = auto()
    OTHER = auto()


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


_LAYERS = _names(
    "mm bmm mv dot addmm baddbmm addbmm addmv matmul linear einsum convolution _convolution conv1d conv2d conv3d "
    "_grouped_mm _scaled_mm _trilinear mkldnn_rnn_layer _cudnn_rnn"
)
LOGARITHMS = _names("log log2 log10 log1p logit")
ANGLES = _names("sin cos tan acos asin")
SOFTMAXES = _names("_softmax _safe_softmax softmax")
DIVISIONS = _names("div rsqrt reciprocal")
NORMS = _names(
    "native_layer_norm native_group_norm native_batch_norm _native_batch_norm_legit cudnn_batch_norm "
    "layer_norm group_norm batch_norm instance_norm"
)
_AMPLIFIERS = (
    LOGARITHMS | ANGLES | SOFTMAXES | DIVISIONS | NORMS
    | _names("atanh polar exp exp2 pow cumprod remainder fmod frac grid_sampler_2d grid_sampler_3d")
    | _names("linalg_inv_ex _linalg_solve_ex linalg_cholesky_ex linalg_solve_triangular")
)  # fmt: skip
_SENSITIVE_TO_SECOND = _names("div polar grid_sampler_2d grid_sampler_3d")
_FILTERS = _names(
    "mul where masked_fill masked_select index index_select gather tril triu clamp clamp_min clamp_max relu "
    "maximum minimum nll_loss_forward"
)
# A hair's difference in the input moves these by a whole step, so the shadow follows the real run, as with indices.
_STEPS = _names(
    "floor ceil round trunc fix sign sgn copysign heaviside floor_divide nextafter histc histogram bincount mode "
    "unique_dim unique_consecutive _unique _unique2 hardshrink"
)
_IGNORE_VALUES = _names("zero new_zeros new_ones new_full new_empty new_empty_strided")
_NOTHING_TO_ROUND = _names("zero zeros zeros_like new_zeros ones ones_like new_ones eye")
# These hold one kernel's private state, laid out for the dtype that it ran in.
_OPAQUE_ARGUMENTS = _names("workspace reserve reserveSpace weight_buf dropout_state")


class Spec(NamedTuple):
    name: str  # without the underscore of the in-place form
    role: Role
    arguments: tuple[str, ...]
    written: tuple[str, ...]
    is_in_place: bool  # it writes to its first argument, and to no other
    is_pointwise: bool
    is_attention: bool
    reads_values: bool  # and not only a shape
    makes_values: bool  # and not uninitialised memory, or another shape for old values
    may_run_twice: bool

    def named(self, args: Iterable[Any], kwargs: dict[str, Any]) -> dict[str, Any]:
        return dict(zip(self.arguments, args, strict=False)) | kwargs


@functools.cache
def spec_of(name: str, function: Any) -> Spec:
    arguments, tags = arguments_of(function), function.tags
    names = tuple(argument.name for argument in arguments)
    written = tuple(argument.name for argument in arguments if argument.is_written)
    is_in_place = bool(written) and written == names[:1] and not name.startswith(("_foreach", "_amp", "_fused"))
    name = name.removesuffix("_")
    is_attention = "scaled_dot_product" in name
    is_random = torch.Tag.nondeterministic_seeded in tags and not is_attention and name != "native_dropout"
    follows = name in _STEPS or name in _NOTHING_TO_ROUND or "quantize" in name
    has_effects = "::" in name or not _OPAQUE_ARGUMENTS.isdisjoint(names) or (bool(written) and not is_in_place)
    return Spec(
        name,
        _role(name, is_attention),
        names,
        written,
        is_in_place,
        is_pointwise=torch.Tag.pointwise in tags or name in ("_to_copy", "copy", "clone", "masked_fill", "gelu"),
        is_attention=is_attention,
        reads_values=not (name in _IGNORE_VALUES or name.endswith("_like")),
        makes_values="empty" not in name and torch.Tag.inplace_view not in tags,
        may_run_twice=not (is_random or follows or has_effects),
    )


def _role(name: str, is_attention: bool) -> Role:
    if name in _LAYERS:
        return Role.LAYER
    if name in _AMPLIFIERS or is_attention:
        return Role.AMPLIFIER
    if name in ("argmin", "argmax"):
        return Role.CHOICE
    return Role.FILTER if name in _FILTERS else Role.CAST if name in ("_to_copy", "copy", "to") else Role.OTHER


def role_in(spec: Spec, args: tuple[Any, ...]) -> Role:
    """The op's role in this call: an outer product mixes nothing, and a square or a constant divisor is harmless."""
    if spec.name in ("mm", "bmm", "matmul") and args[0].size(-1) == 1:
        return Role.OTHER
    is_mild_power = spec.name == "pow" and isinstance(args[1], int | float) and 0 <= args[1] <= 8
    if is_mild_power or (spec.name == "div" and not isinstance(args[1], torch.Tensor)):
        return Role.OTHER
    return spec.role


def sensitive_arguments(spec: Spec, args: tuple[Any, ...]) -> tuple[Any, ...]:
    """Those whose digits an amplifier needs: the divisor, the angle, the queries and keys."""
    if spec.is_attention or spec.name == "pow":
        return args[:2]
    return args[1:2] if spec.name in _SENSITIVE_TO_SECOND else args[:1]


def tensors_in(values: Iterable[Any]) -> list[torch.Tensor]:
    found = []
    for value in values:
        if isinstance(value, torch.Tensor):
            found.append(value)
        elif isinstance(value, list | tuple):
            found += [item for item in value if isinstance(item, torch.Tensor)]
    return found


def users_name(name: str) -> str:
    """The op as people write it: `layer_norm` for `native_layer_norm`."""
    if "scaled_dot_product" in name:
        return "scaled_dot_product_attention"
    name = name.strip("_").removeprefix("native_").removeprefix("cudnn_").removeprefix("safe_").removesuffix("_legit")
    return {"addmm": "linear", "mm": "matmul", "to_copy": "cast", "to": "cast", "rsub": "sub"}.get(name, name)
