"""What the runs of a comparison add to each op."""

from collections.abc import Iterable
from typing import Any

import torch

from ..compat import reruns
from ..float32.draws import draw_as, draw_dtype
from ..float32.sandbox import Sandbox, SandboxMode
from ..float32.trees import tensors_in
from ..policy.formats import FLOAT32, Format, format_of, is_16_bit
from .ties import CHOICES

_NUDGED = frozenset(
    """add sub rsub mul div pow exp log sqrt rsqrt sin cos tanh sigmoid silu gelu softplus sum mean cumsum mm addmm bmm
    baddbmm matmul linear convolution _grouped_mm _softmax softmax _log_softmax log_softmax native_layer_norm layer_norm
    native_group_norm native_batch_norm _fft_r2c _fft_c2r _softmax_backward_data native_layer_norm_backward
    native_batch_norm_backward native_group_norm_backward convolution_backward""".split()  # noqa: SIM905
)


def op_name(func: Any) -> str:
    return str(func.__name__).partition(".")[0]


class RealOps(SandboxMode):
    """For the run of an implementation as it is. It notes what the verdict needs to know of that run."""

    def __init__(self, sandbox: Sandbox, draw_dtypes: Iterable[torch.dtype]) -> None:
        super().__init__(sandbox)
        self.makes_choices = self.has_relu = False
        self.draws: list[tuple[str, int]] = []  # each random op, and how many values it drew
        self.draw_dtypes: list[torch.dtype] = []
        self.older: dict[int | None, torch.Tensor] = {}  # by storage: the float tensors from before that it read
        self._dtypes: set[torch.dtype] = set()
        self._to_draw_as = iter(draw_dtypes)

    @property
    def coarsest_format(self) -> Format:
        formats = filter(None, map(format_of, self._dtypes))
        return max((FLOAT32, *formats), key=lambda each: each.roundoff)

    def note_read(self, tensor: torch.Tensor) -> None:
        is_older = self.sandbox.is_older(tensor) if tensor.is_leaf else self.sandbox.has_older_graph(tensor)
        if is_older and tensor.is_floating_point():
            self.older.setdefault(reruns.storage_key(tensor), tensor)

    def run(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        name = op_name(func)
        if name != "lift_fresh":
            for tensor in tensors_in(args):
                self.note_read(tensor)
        dtype = draw_dtype(func, args, kwargs)
        if dtype is None:
            result = super().run(func, args, kwargs)
        else:
            self.draw_dtypes.append(next(self._to_draw_as, dtype))
            result = draw_as(self.draw_dtypes[-1], func, args, kwargs)
        results = tensors_in(result)
        self._dtypes.update(tensor.dtype for tensor in results)
        self.has_relu |= name in ("relu", "relu_")
        if name in CHOICES and args[0].is_floating_point():
            self.makes_choices |= not results[-1].is_floating_point()
        if _is_random(func, args, kwargs):
            self.draws.append((name, results[0].numel()))
        return result


def _is_random(func: Any, args: Any, kwargs: dict[str, Any]) -> bool:
    if torch.Tag.nondeterministic_seeded not in getattr(func, "tags", ()):
        return False
    given = reruns.arguments_by_name(func, args, kwargs)
    if "attention" in op_name(func):
        return bool(given.get("dropout_p"))
    return given.get("train") is not False and given.get("dropout", 1) != 0 and given.get("p", 1) != 0


class Nudges(reruns.RerunMode):
    """Changes the last bits of what arithmetic gives, to show how far rounding carries in a model.

    Values that need fewer bits, such as a mask's zeros and ones, stay as they are.
    """

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if op_name(func) in _NUDGED or "scaled_dot_product" in op_name(func):
            with reruns.without_function_modes(), reruns.without_dispatch_modes():
                for tensor in tensors_in(result):
                    if reruns.storage_key(tensor) is not None:
                        _nudge(tensor)
        return result


def _nudge(tensor: torch.Tensor) -> None:
    if tensor.dtype == torch.float32:
        bits = tensor.view(torch.int32)
        bits ^= (bits >> 2).bitwise_and_(3)
    elif is_16_bit(tensor.dtype):  # one value in eight moves by one step, which is about what rounding does
        bits = tensor.view(torch.int16)
        bits ^= (bits & 0b1110) == 0b1010
