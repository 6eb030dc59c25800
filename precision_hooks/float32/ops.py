"""Below autograd: each op gets float32 arguments, and its result is checked."""

import functools
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import torch

from ..compat import reruns
from ..compat.dispatch import schema_of
from ..policy.matmul import current_level, set_float32_matmul_precision
from .copies import Float32Copies, is_narrow, widened
from .draws import draw_as, draw_dtype
from .sandbox import Sandbox, SandboxMode, written_tensors
from .scaled_matmuls import SCALED_MATMULS, scaled_matmul
from .trees import map_leaves, tensors_in

_MAY_USE_TF32 = ("mm", "matmul", "linear", "conv", "rnn", "lstm", "gru", "attention", "einsum", "dot")
_TORCHS_OWN = ("aten", "prims", "profiler", "c10d", "_c10d_functional")
_CAST_OR_VIEW = ("to", "type_as")  # under inference mode these arrive whole, and claim to be views


class _Traits(NamedTuple):
    name: str
    is_view: bool
    is_foreign: bool
    may_use_tf32: bool


@functools.cache
def _traits(func: Any) -> _Traits:
    schema = schema_of(func)
    if schema is None:
        return _Traits(func.name(), is_view=False, is_foreign=False, may_use_tf32=True)
    is_view = (schema.is_view and schema.name not in _CAST_OR_VIEW) or torch.Tag.inplace_view in func.tags
    is_foreign = func.namespace not in _TORCHS_OWN
    return _Traits(schema.name, is_view, is_foreign, is_foreign or any(part in schema.name for part in _MAY_USE_TF32))


class Float32Ops(SandboxMode):
    """Turns each low-precision dtype and tensor among an op's arguments into float32."""

    def __init__(self, sandbox: Sandbox, copies: Float32Copies, draws: Iterable[torch.dtype]) -> None:
        super().__init__(sandbox)
        self.rounded: dict[str, None] = {}  # what spoils the proof, in words
        self.kernels: dict[str, None] = {}  # the names of those that we cannot see into
        self.casts = 0  # how often the code asked for a low-precision dtype
        self.has_compiled_code = False
        self.compiled_code_rounds = False  # if so, it cannot run in float32 as it is compiled
        self._copies, self._draws = copies, iter(draws)

    def handle(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        traits = _traits(func)
        if traits.is_view:
            if func is torch.ops.aten.view.dtype and args[0].dtype == torch.float32 and args[1].itemsize < 4:
                self.rounded[f"it reads the bits of floating-point values as {args[1]}"] = None
            return super().handle(func, args, kwargs)
        written = written_tensors(func, args, kwargs)
        for tensor in written:
            if is_narrow(tensor.dtype):
                self._copies.of(tensor)  # from now on, all reads and writes go to the copy
        drawn_as = draw_dtype(func, args, kwargs)
        args, kwargs = map_leaves(self._widen, (args, kwargs))
        self.sandbox.before_op(func, args, kwargs)
        if drawn_as:
            result = draw_as(next(self._draws, drawn_as), func, args, kwargs)
        else:
            result = self._compute(traits, func, args, kwargs)
        self.sandbox.after_op(args, result)
        for tensor in tensors_in(result):
            if is_narrow(tensor.dtype):
                self.rounded[f"{traits.name} gives {tensor.dtype} for float32 inputs"] = None
        if written and isinstance(result, torch.Tensor) and result is written_tensors(func, args, kwargs)[0]:
            return written[0]  # an in-place op returns the tensor that it was given
        return result

    def run(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        return func(*args, **kwargs)

    def note_narrow_value(self) -> None:
        if self.has_compiled_code and not self.compiled_code_rounds:
            self.compiled_code_rounds = reruns.is_in_compiled_call()

    def note_compiled_call(self) -> None:
        self.has_compiled_code |= reruns.is_mode_on(self)

    def enter_autocast(self, proceed: Callable[[Any], Any], block: Any) -> Any:
        """Its casts would only be copies, and compiled code would round. The block puts the flags back as it ends."""
        result = proceed(block)
        if reruns.is_mode_on(self) and torch.is_autocast_enabled(block.device):
            self.casts += 1
            self.note_narrow_value()
            torch.set_autocast_enabled(block.device, False)
        return result

    def _widen(self, value: Any) -> Any:
        if isinstance(value, torch.Tensor):
            return self._copies.to_read(value) if is_narrow(value.dtype) else value
        if isinstance(value, torch.dtype) and is_narrow(value):
            self.casts += 1
            self.note_narrow_value()
            return widened(value)
        return value

    def _compute(self, traits: _Traits, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        if traits.may_use_tf32 and (current_level() != "highest" or "mm" not in traits.name):  # it may be on again
            set_float32_matmul_precision("highest")
        if traits.name in SCALED_MATMULS:
            return scaled_matmul(func, args, kwargs)
        tensors = tensors_in((args, kwargs)) if traits.is_foreign else []
        if not tensors:
            return func(*args, **kwargs)
        self.kernels[traits.name] = None
        with self:  # a custom op that is made of torch's own ops may cast inside
            return reruns.call_kernel(func, tensors[0].device, args, kwargs)
