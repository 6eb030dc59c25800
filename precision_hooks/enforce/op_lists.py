"""Run listed ops in float32, or in the run's 16-bit dtype, as if their arguments had been cast by hand."""

import functools
import weakref
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from ..compat.dispatch import place_mode
from ..compat.events import BACKWARD, STEPS, BackwardCall
from ..compat.frames import is_recomputing
from ..compat.patching import Lifetime
from ..compat.tensors import map_in_lists
from ..policy.ops import canonical
from .arguments import CASTABLE

_MIX_DTYPES_IN_PLACE = ("add_", "sub_", "mul_", "div_", "pow_")
_STATISTICS = ("running_mean", "running_var")
_followed: "weakref.WeakKeyDictionary[nn.Module, OpLists]" = weakref.WeakKeyDictionary()
_live: "weakref.WeakValueDictionary[int, OpLists]" = weakref.WeakValueDictionary()


class OpLists(TorchFunctionMode):
    """Casts the arguments of listed ops: in forward passes and their recomputation, never in the optimizer."""

    def __init__(self, fp32_ops: Iterable[str], low_precision_ops: Iterable[str]) -> None:
        super().__init__()
        self.low_dtype: torch.dtype | None = None
        self.casts: Counter[str] = Counter(dict.fromkeys((*fp32_ops, *low_precision_ops), 0))
        self.ran: set[str] = set()
        self._wide = frozenset(fp32_ops)
        self._listed = frozenset(self.casts)
        self._paused = self._in_backward = self._stays_on = self._was_on_before = False
        self._saw_forward = self.is_casting = False
        self._depth = 0
        self._undo = Lifetime()
        self._undo.listen(STEPS, self)
        self._undo.listen(BACKWARD, self._before_backward)
        self._number = id(self)
        _live[self._number] = self

    @contextmanager
    def applied(self) -> Iterator[None]:
        was_paused, self._paused = self._paused, False
        self._depth += 1
        self._saw_forward = True
        place_mode(self, on=True)
        try:
            yield
        finally:
            self._depth -= 1
            self._paused = was_paused
            place_mode(self, on=self._depth > 0 or self._stays_on)

    def follow(self, model: nn.Module) -> None:
        """Apply the lists from the model's forward pass until the backward pass, so that they reach the loss."""
        if _followed.get(model) is not self:
            _followed[model] = self
            self._undo.callback(model.register_forward_pre_hook(_forward_begins, prepend=True).remove)
            self._undo.callback(model.register_forward_hook(_forward_ends, always_call=True).remove)

    def stay_on(self, on: bool) -> None:
        self._stays_on = on
        self._saw_forward = self._saw_forward or (on and torch.is_grad_enabled())
        self._paused = self._paused and not on
        place_mode(self, on=on or self._depth > 0)

    def close(self) -> None:
        self._undo.close()
        self._listed = frozenset()
        self._depth = 0
        self.stay_on(False)

    def before_update(self, optimizer: Any) -> None:
        self._paused = True
        self.stay_on(False)

    def after_update(self, optimizer: Any) -> None:
        self._paused = False

    def __torch_function__(self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        name = _op_name(getattr(func, "__name__", ""))
        if name == "rsub" and name not in self._listed:
            name = "sub"
        if self._paused or (name not in self._listed and torch.compiler.is_compiling()):
            return func(*args, **kwargs)
        if name not in self._listed:
            try:
                return func(*args, **kwargs)
            except RuntimeError as error:
                self._explain(error, name, _tensors(args, kwargs))
                raise
        if not torch.compiler.is_compiling() and self._in_backward and not is_recomputing():
            return func(*args, **kwargs)
        dtype = torch.float32 if name in self._wide else self.low_dtype
        tensors = _tensors(args, kwargs)
        if dtype is None or not tensors:
            return func(*args, **kwargs)
        device = tensors[0].device.type
        has_autocast = device != "meta" and torch.is_autocast_enabled(device)
        with (
            torch.autocast(device, enabled=False) if has_autocast else nullcontext(),
            nullcontext() if torch.compiler.is_compiling() else self._casting(),
        ):
            result, casts = _call(func, name, args, kwargs, dtype)
        _count(self._number, name, casts)
        return result

    @contextmanager
    def _casting(self) -> Iterator[None]:
        self.is_casting = True
        try:
            yield
        finally:
            self.is_casting = False

    def _explain(self, error: RuntimeError, name: str, tensors: list[torch.Tensor]) -> None:
        """An unlisted op may refuse a listed op's result, and torch's message would not point to the lists."""
        dtypes = {tensor.dtype for tensor in tensors if tensor.dtype in CASTABLE}
        cast = [op for op, casts in self.casts.items() if casts]
        if cast and len(dtypes) > 1 and "type" in str(error):
            error.args = (
                f"{error}\nprecision_hooks: the op lists cast {', '.join(cast)}, and results keep the listed dtype. "
                f"If that is why the dtypes differ here, add {name!r} to low_precision_ops or fp32_ops.",
            )

    def _before_backward(self, call: BackwardCall, during: Lifetime) -> None:
        """torch takes a mode off the stack while it handles `backward`, but recomputation needs it."""
        if self._saw_forward:  # what is recomputed must be as it was the first time
            # Outside a framework's block, what follows a backward pass is clipping and the like.
            pauses = self._paused or (call.trains and not self._in_backward and not self._depth)
            during.on_close(vars(self).update, {"_paused": pauses, "_in_backward": self._in_backward})
            self._paused, self._in_backward = False, True
            was_on = place_mode(self, on=True)
            during.on_close(lambda: place_mode(self, on=was_on))

    def begin_forward(self) -> None:
        if not self._in_backward:
            self._was_on_before = self._stays_on and not self._paused
            self.stay_on(True)

    def end_forward(self) -> None:
        if not self._in_backward and not torch.is_grad_enabled():
            self.stay_on(self._was_on_before)

    def count(self, name: str, casts: int) -> None:
        if not self._in_backward:
            self.ran.add(name)
            self.casts[name] += casts


def _call(func: Any, name: str, args: tuple[Any, ...], kwargs: dict[str, Any], dtype: torch.dtype) -> tuple[Any, int]:
    """Call with cast arguments, except those that the op writes to. Returns the result and the number of casts."""
    writes_first = name.endswith("_") or kwargs.get("inplace") is True
    target = kwargs.get("out", args[0] if writes_first and args else None)
    if target is not None and getattr(target, "dtype", None) != dtype and name not in _MIX_DTYPES_IN_PLACE:
        return func(*args, **kwargs), 0
    if name.startswith("embedding") and kwargs.get("max_norm") is not None:  # it renormalises the weight in place
        return func(*args, **kwargs), 0
    spared = [target]
    statistics = _running_statistics(name, args, kwargs)
    if statistics and statistics[0].dtype == torch.float32:  # the kernel then wants float32 weights too
        spared += [*args[1:], *kwargs.values()]
    copies: list[tuple[torch.Tensor, torch.Tensor]] = []

    def cast(value: Any) -> Any:
        if not isinstance(value, torch.Tensor) or value.dtype == dtype or value.dtype not in CASTABLE:
            return value
        if any(value is other for other in spared):
            return value
        copies.append((value, value.to(dtype)))
        return copies[-1][1]

    result = func(*map_in_lists(cast, args), **{key: map_in_lists(cast, value) for key, value in kwargs.items()})
    for original, copy in copies if statistics else ():  # no kernel takes 16-bit statistics with a float32 input
        if any(original is statistic for statistic in statistics):
            original.data.copy_(copy)
    return result, len(copies)


def _running_statistics(name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[torch.Tensor]:
    if not name.endswith(("batch_norm", "instance_norm")):
        return []
    given = args[3:5] if len(args) > 7 else (*args[1:3], *[kwargs.get(key) for key in _STATISTICS])  # torch's, or F's
    return [tensor for tensor in given if isinstance(tensor, torch.Tensor)]


def _tensors(args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[torch.Tensor]:
    groups = [arg if type(arg) in (list, tuple) else (arg,) for arg in (*args, *kwargs.values())]
    return [item for group in groups for item in group if isinstance(item, torch.Tensor)]


_canonical = functools.cache(canonical)


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _op_name(function_name: str) -> str:
    return _canonical(function_name)


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _count(number: int, name: str, casts: int) -> None:
    """Dynamo runs this while it traces, and leaves it out of the graph."""
    if (lists := _live.get(number)) is not None:
        lists.count(name, casts)


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _forward_begins(model: nn.Module, args: Any) -> None:
    if (lists := _followed.get(model)) is not None:
        lists.begin_forward()


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _forward_ends(model: nn.Module, args: Any, result: Any) -> None:
    if (lists := _followed.get(model)) is not None:
        lists.end_forward()
