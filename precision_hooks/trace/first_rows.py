"""Where a replay has no room for a whole tensor, it goes on with the first rows, as far as ops treat each row alone.

That takes it through a head over a large vocabulary, and the softmax after it.
"""

from typing import Any

import torch

from ..compat.composites import is_composite
from ..compat.tensors import is_parameter, map_in_lists, plain
from ..compat.wrappers import WrapperTensor
from ..errors import CannotCheck
from .budget import result_layouts
from .op import flat
from .op_table import info_of

ROWS = 8  # of 262,144 float32 values each, they take a quarter of the replay's spare memory
_RESHAPES = frozenset({"view", "_unsafe_view", "detach", "alias", "slice", "unsqueeze", "squeeze"})
_ALONG_A_DIMENSION = frozenset(
    {"_softmax", "_log_softmax", "_safe_softmax", "logsumexp", "sum", "mean", "amax", "amin", "max", "min", "var"}
    | {"var_mean", "linalg_vector_norm", "gather", "cumsum", "topk", "argmax"}
)
_NORMS = frozenset({"native_layer_norm", "_fused_rms_norm"})
_BY_ROWS = {"mm": (0,), "addmm": (0, 1), "_scaled_mm": (0, 2)}  # the arguments that have the result's rows


class NotRowByRow(CannotCheck):
    """An op needs rows that the replay does not have."""


class FirstRows(WrapperTensor):
    """Has the shape of a whole tensor, and the values of `whole[0, ..., 0, :ROWS]`."""

    values: torch.Tensor  # type: ignore[assignment]

    @classmethod
    def with_shape(cls, shape: Any, values: torch.Tensor, *, requires_grad: bool = False) -> "FirstRows":
        if len(shape) < 2 or shape[-2] < ROWS or values.shape != (ROWS, shape[-1]):
            raise NotRowByRow
        wrapper = cls.blank(shape, values, requires_grad=requires_grad)
        wrapper.values = values
        return wrapper

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs, info = kwargs or {}, info_of(func)
        if info is None or info.written:
            raise NotRowByRow
        if is_composite(func.name()):  # as under inference mode
            return func.decompose(*args, **kwargs)
        layouts = result_layouts(func, info, args, kwargs)
        given = dict(zip(info.arguments, args, strict=False)) | kwargs
        if info.name in _RESHAPES:
            if info.name == "slice" and (given.get("start") or given.get("step", 1) != 1):
                raise NotRowByRow
            return cls.with_shape(layouts[0].shape, args[0].values)
        result = func(*_row_arguments(info.name, info.is_pointwise, args, given), **_on_last_dimension(kwargs))
        for values in flat(result):  # listeners tell activations by it
            values.requires_grad_(values.is_floating_point() and any(map(_requires_grad, args)))
        wrapped = [cls.with_shape(whole.shape, values) for whole, values in zip(layouts, flat(result), strict=True)]
        return tuple(wrapped) if isinstance(result, tuple) else wrapped[0]


def cut_to_first_rows(args: tuple[Any, ...]) -> tuple[Any, ...] | None:
    """A node's arguments, with its largest activation cut. None if there is none to cut."""
    dense = [each for each in args if plain(each) is each is not None]
    activations = [each for each in dense if each.dim() > 1 and each.size(-2) > ROWS and not is_parameter(each)]
    if not activations:
        return None
    largest = max(activations, key=torch.numel)
    values = _rows_of(largest.detach()).requires_grad_(largest.requires_grad)
    cut = FirstRows.with_shape(largest.shape, values, requires_grad=largest.requires_grad)
    return tuple(cut if each is largest else each for each in args)


def _row_arguments(name: str, is_pointwise: bool, args: tuple[Any, ...], given: dict[str, Any]) -> list[Any]:
    if name in _BY_ROWS:
        by_rows = _BY_ROWS[name]
        if any(isinstance(each, FirstRows) for at, each in enumerate(args) if at not in by_rows):
            raise NotRowByRow
        return [_rows_of(each) if at in by_rows else each for at, each in enumerate(args)]
    if name in _ALONG_A_DIMENSION and given.get("dim") is not None:
        if flat(given["dim"]) not in ([-1], [args[0].dim() - 1]):
            raise NotRowByRow
        return [_last(each) if key == "dim" else _rows_of(each) for key, each in zip(given, args, strict=False)]
    if is_pointwise or (name in _NORMS and len(given["normalized_shape"]) == 1):
        return list(map(_rows_of, args))
    raise NotRowByRow


def _on_last_dimension(kwargs: dict[str, Any]) -> dict[str, Any]:
    return {key: _last(each) if key == "dim" else _rows_of(each) for key, each in kwargs.items()}


def _last(dim: Any) -> Any:
    return map_in_lists(lambda _: -1, dim)


def _rows_of(value: Any) -> Any:
    """What broadcasts against the first rows as the whole value does against the whole tensor."""
    if isinstance(value, FirstRows):
        return value.values
    if not isinstance(value, torch.Tensor) or value.dim() < 2:
        return value
    return value[(0,) * (value.dim() - 2)][:ROWS]


def _requires_grad(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and value.requires_grad
