"""The second call of an op, in true float32. Most ops are simply called again; the few that cannot be are here."""

import functools
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch

from ..compat.dispatch import with_lazy_conjugation
from ..policy.formats import is_low_precision
from ..policy.matmul import current_level, set_float32_matmul_precision
from ..trace.op import Op, tensors_in
from ..trace.op_table import Kind, OpInfo, only_moves
from .counterparts import counterpart_of
from .store import wide

_NOTHING_TO_ROUND = frozenset({"zero", "ones", "ones_like", "new_ones", "eye", "_efficientzerotensor"})
_DRAWS = ("bernoulli", "poisson", "binomial")  # from their input, by a comparison
# These hold one kernel's private state, laid out for the dtype that it ran in.
_OPAQUE_ARGUMENTS = frozenset({"reserve", "reserveSpace", "weight_buf", "dropout_state"})
_NEAREST = 1
_THROUGH_CUDNN = ("conv", "_conv", "_cudnn", "lstm", "gru", "rnn_")


@functools.cache
def follows_real_run(info: OpInfo) -> bool:
    """Where a hair's difference would change the result by a step, the shadow takes the real one, as with indices."""
    return info.kind in (Kind.STEP, Kind.BLANK) or info.name in _NOTHING_TO_ROUND or info.name in _DRAWS


@functools.cache
def can_run_twice(info: OpInfo) -> bool:
    """Only ATen's own kernels do, and of those none that draws random numbers or takes another's private state."""
    if counterpart_of(info) is not None:
        return True
    is_own = info.kind not in (Kind.RANDOM, Kind.FOREIGN, Kind.COLLECTIVE)
    return is_own and _OPAQUE_ARGUMENTS.isdisjoint(info.arguments)


def reads_real(op: Op, argument: str) -> bool:
    """The grid of a nearest-neighbour sampler is a choice too: the shadow picks the same pixels."""
    is_grid = argument == "grid" and op.name.startswith("grid_sampler")
    return is_grid and op.named(op.args, op.kwargs)["interpolation_mode"] == _NEAREST


def rerun(op: Op, args: list[Any], kwargs: dict[str, Any], outputs: list[torch.Tensor]) -> Any:
    """`args` and `kwargs` hold shadows, and `outputs` are the real results. None means that the real ones stand."""
    call = functools.partial(_rerun, op, args, kwargs, outputs)
    for tensor in (outputs[0], *tensors_in(args)):
        if tensor.is_complex():
            call = functools.partial(with_lazy_conjugation, call)
            break
    if op.info.is_pointwise or only_moves(op.info):
        return call()
    with without_tf32(op, outputs[0].device):
        return call()


def without_tf32(op: Op, device: torch.device) -> AbstractContextManager[None]:
    uses_cudnn = device.type != "cpu" and op.name.startswith(_THROUGH_CUDNN)
    is_true = not uses_cudnn and current_level(device.type) == "highest"
    return nullcontext() if is_true else set_float32_matmul_precision("highest")


def _rerun(op: Op, args: list[Any], kwargs: dict[str, Any], outputs: list[torch.Tensor]) -> Any:
    info, function = op.info, op.func
    counterpart = counterpart_of(info)
    if counterpart is not None:
        return counterpart(op.name, op.named(args, kwargs), outputs)
    if info.name in _SPECIAL and not info.written:
        return _SPECIAL[info.name](function, op.named(args, kwargs), outputs)
    if "half_to_float" in info.arguments:
        return function(*{**op.named(args, {}), "half_to_float": False}.values(), **kwargs)
    if kwargs.get("rounding_mode"):
        return None
    starts_with_floats = bool(args) and isinstance(args[0], torch.Tensor) and args[0].is_floating_point()
    if (
        not starts_with_floats
        and is_low_precision(outputs[0].dtype)
        and not any(map(torch.is_floating_point, tensors_in(args)))
    ):
        if "dtype" in info.arguments[len(args) :]:  # torch's default dtype is 16-bit
            kwargs = kwargs | {"dtype": torch.float32}
        elif info.is_pointwise:
            args = [_as_float(value) for value in args]
    return function(*args, **kwargs)


def _as_float(value: Any) -> Any:
    return value.float() if isinstance(value, torch.Tensor) and value.dtype != torch.bool else value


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
    return own + period * ((outputs[0].to(wide(outputs[0].dtype)) - own) / period).round().detach()


_SPECIAL: dict[str, Callable[[Any, dict[str, Any], list[torch.Tensor]], Any]] = {
    "native_dropout": _dropout,
    "binary_cross_entropy": _cross_entropy,
    "remainder": _remainder,
    "fmod": _remainder,
    "frac": _remainder,
    "copysign": lambda function, given, outputs: given["self"].copysign(outputs[0].detach()),
    "hardshrink": lambda function, given, outputs: given["self"] * (outputs[0] != 0),
}
READ_THEIR_RESULT = frozenset(_SPECIAL)
