"""The same random numbers in any dtype.

From one random state, `randn` draws other numbers in bfloat16 than in float32, and on a GPU so does dropout. So a draw
is made in the dtype that another run used, and then cast.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from ..compat import reruns
from ..compat.dispatch import redispatch
from .trees import tensors_in

_FILLS = frozenset({"normal_", "uniform_", "bernoulli_", "exponential_", "cauchy_", "log_normal_", "geometric_"})
_FACTORIES = frozenset({"rand", "randn", "rand_like", "randn_like"})
_DRAWS = _FILLS | _FACTORIES | {"native_dropout"}


def draw_dtype(func: Any, args: Any, kwargs: dict[str, Any]) -> torch.dtype | None:
    """None for an op that draws nothing, or whose draws do not depend on a floating-point dtype."""
    if _name(func) not in _DRAWS:
        return None
    like = args[0].dtype if isinstance(args[0], torch.Tensor) else torch.get_default_dtype()
    dtype = kwargs.get("dtype") or like
    return dtype if dtype.is_floating_point else None


def draw_as(dtype: torch.dtype, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """Run a random op with the numbers that it would draw in `dtype`."""
    name, wanted = _name(func), draw_dtype(func, args, kwargs)
    if dtype == wanted or "out" in kwargs:
        return func(*args, **kwargs)
    if name in _FACTORIES:
        return func(*args, **{**kwargs, "dtype": dtype}).to(wanted)
    tensor, *rest = args
    if name in _FILLS:
        return tensor.copy_(func(torch.empty_like(tensor, dtype=dtype), *rest, **kwargs))
    given = reruns.arguments_by_name(func, args, kwargs)
    if given["train"] is False or given["p"] == 1:
        return func(*args, **kwargs)
    _, mask = func(tensor.to(dtype), *rest, **kwargs)
    return tensor * mask / (1 - given["p"]), mask


class Draws:
    """The dtypes in which one run drew its random numbers, for another run to draw the same."""

    def __init__(self) -> None:
        self.dtypes: list[torch.dtype] = []

    def note(self, func: Any, args: Any, kwargs: dict[str, Any]) -> None:
        if dtype := draw_dtype(func, args, kwargs):
            self.dtypes.append(dtype)

    @contextmanager
    def recording(self) -> Iterator["Draws"]:
        """Put this around the real run. It changes no result."""
        with _Recording(self):
            yield self


class _Recording(reruns.RerunMode):
    def __init__(self, draws: Draws) -> None:
        super().__init__()
        self._draws = draws

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if any(map(reruns.is_wrapper, tensors_in(args))):
            return func(*args, **(kwargs or {}))
        self._draws.note(func, args, kwargs or {})
        return redispatch(func, args, kwargs or {})


def _name(func: Any) -> str:
    return str(func.__name__).partition(".")[0]
