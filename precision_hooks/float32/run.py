"""The float32 run."""

import traceback
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Generic, TypeVar

import torch
from torch import nn

from ..compat import reruns
from ..compat.patching import Lifetime
from ..compat.walk import registered
from ..errors import CannotCheck, PrecisionValueError
from ..policy.matmul import set_float32_matmul_precision
from ..util.memory import is_out_of_memory
from ..util.state import autocast_off_everywhere
from .calls import Float32Calls
from .copies import Float32Copies, is_narrow, widened
from .draws import Draws
from .ops import Float32Ops
from .sandbox import Sandbox

_Result = TypeVar("_Result")
_NOT_THE_USERS = (Path(torch.__file__).parent, Path(__file__).parents[1])


class NoFloat32Run(CannotCheck):
    """The code cannot run in float32, and the message says why. If it raised, that error is the `__cause__`."""


@dataclass(frozen=True)
class Float32Run(Generic[_Result]):
    """What code gave in a run in which no op rounded to less than float32."""

    output: _Result
    gradients: dict[torch.Tensor, torch.Tensor]  # by the user's own parameters and other leaves, if it ran a backward
    kernels: tuple[str, ...]  # Triton kernels and custom ops: they got float32 inputs, but what they do is not proved
    casts: int  # how often the code itself, or an autocast of its own, asked for fewer bits
    compiled_code_rounds: bool  # compiled code did that, or read a low-precision tensor that belongs to no module


def run_in_float32(
    function: Callable[[], _Result],
    *,
    models: Iterable[nn.Module] = (),
    values: Mapping[torch.Tensor, torch.Tensor] | None = None,
    draws: Draws | None = None,
) -> Float32Run[_Result]:
    """Call `function` with every op in float32, TF32 off and compiled code run eagerly, or raise `NoFloat32Run`.

    It starts from the present random state. Afterwards that state, torch's flags, all tensors from before, their
    `.grad` and the modules' attributes are as they were. Run a backward pass inside `function`, never after it.

    Args:
        models: Modules that `function` uses without calling them. Those that it calls are found.
        values: Other values for some of the user's tensors, such as a weight's from before it was rounded.
        draws: Recorded from a real run, so that this one draws the same random numbers.
    """
    with Lifetime() as during:
        during.enter_context(torch.compiler.set_stance("force_eager"))
        ops, copies = _prepare(during, models, values or {}, draws)
        during.enter_context(ops)
        Float32Calls(ops, copies).start(during)
        return _run(function, ops)


def run_compiled_in_float32(
    function: Callable[[], _Result],
    *,
    models: Iterable[nn.Module],
    leaves: Iterable[torch.Tensor] = (),
    written: Iterable[torch.Tensor] = (),
    values: Mapping[torch.Tensor, torch.Tensor] | None = None,
    draws: Draws | None = None,
) -> Float32Run[_Result]:
    """Like `run_in_float32`, but compiled code is compiled again, for float32 weights and without autocast.

    Nothing is seen or found inside that code. So an eager float32 run must have shown that `compiled_code_rounds` is
    false, `models` must be all that it uses, `leaves` all other tensors that get a gradient, and `written` all
    tensors from before that it writes to.
    """
    models = list(models)
    with Lifetime() as during:
        ops, _ = _prepare(during, models, values or {}, draws)
        for module in {module: None for model in models for module in model.modules()}:
            for key, tensor, is_buffer in list(registered(module)):
                if is_buffer:
                    ops.sandbox.replace(module, key, tensor, is_buffer)
        ops.sandbox.save_only(written)
        for leaf in leaves:
            ops.sandbox.watch_leaf(leaf)
        during.enter_context(ops)
        return _run(function, ops)


def _prepare(
    during: Lifetime, models: Iterable[nn.Module], values: Mapping[torch.Tensor, torch.Tensor], draws: Draws | None
) -> tuple[Float32Ops, Float32Copies]:
    def values_for(tensor: torch.Tensor) -> torch.Tensor:
        source = values.get(tensor, tensor)
        source = copies.of(source) if is_narrow(source.dtype) else source.detach()
        return source.to(tensor.device)

    copies, sandbox = Float32Copies(), Sandbox(during, values_for)
    ops = Float32Ops(sandbox, copies, draws.dtypes if draws else ())
    reruns.before_compiled_calls(during, ops.note_compiled_call)
    during.intercept(torch.autocast, "__enter__", ops.enter_autocast)
    during.enter_context(autocast_off_everywhere())
    torch.set_autocast_cache_enabled(False)  # it may hold rounded weights, and must not be left with ours
    torch.set_default_dtype(widened(torch.get_default_dtype()))
    set_float32_matmul_precision("highest")
    for tensor in values:
        sandbox.stand_in(tensor)
    try:
        for model in models:
            sandbox.adopt(model)
    except PrecisionValueError as error:
        raise NoFloat32Run(str(error)) from None
    return ops, copies


def _run(function: Callable[[], _Result], ops: Float32Ops) -> Float32Run[_Result]:
    try:
        output = function()
    except Exception as error:
        if is_out_of_memory(error):
            raise
        raise NoFloat32Run(f"in float32 it raises {describe(error)}") from error
    if ops.rounded:
        raise NoFloat32Run(next(iter(ops.rounded)))
    with reruns.without_function_modes():
        return Float32Run(output, ops.sandbox.gradients(), tuple(ops.kernels), ops.casts, ops.compiled_code_rounds)


def describe(error: BaseException) -> str:
    """An error in one line, with the place in the user's code."""
    frames = traceback.extract_tb(error.__traceback__)
    theirs = [frame for frame in frames if not any(map(Path(frame.filename).is_relative_to, _NOT_THE_USERS))]
    message = str(error).strip().partition("\n")[0] or (theirs[-1].line if theirs else "")
    place = f" ({Path(theirs[-1].filename).name}:{theirs[-1].lineno})" if theirs else ""
    return f"{type(error).__name__}: {message}{place}"
