"""Records each call of a module: sketches of what went in and came out, and later of their gradients."""

import functools
import threading
import weakref
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn

from ..compat import reruns
from ..compat.patching import Lifetime
from ..compat.walk import unwrap
from .arguments import parameter_names
from .outputs import named_values
from .padding import padded_rows, padding_among
from .sketches import Sketch, can_sketch, sketch_rows

MAIN = "input"  # the key of a call's first floating-point argument, whatever its name
_MOST_INTEGERS = 1 << 16  # that are kept of a call's ids or positions
_MOST_TENSORS = 4  # of a call's result. The rest are each layer's states, which those layers have returned already


@dataclass(eq=False)
class Call:
    module: nn.Module
    parent: "Call | None"
    start: int  # calls are numbered as they start
    occurrence: int  # how often the module has been called before, within the same outermost call
    is_padding: torch.Tensor | None
    inputs: dict[str, Sketch] = field(default_factory=dict)
    integers: dict[str, torch.Tensor] = field(default_factory=dict)
    outputs: dict[str, Sketch] = field(default_factory=dict)
    returns_integers: bool = False  # as a router does
    # What this call alone passes back to each input. None until a gradient arrives, and absent if none could.
    passed_back: dict[str, Sketch | None] = field(default_factory=dict)
    draws: int = 0  # how many random ops it ran


@contextmanager
def unseen() -> Iterator[None]:
    """For our own work in the middle of a run."""
    with reruns.without_function_modes(), reruns.without_dispatch_modes():
        yield


class CallRecorder:
    """With `splits_gradients`, each call gets views of its inputs, so that its own part of their gradients is seen."""

    def __init__(
        self, during: Lifetime, count_draws: Callable[[], int] = int, *, splits_gradients: bool = False
    ) -> None:
        self._during = during
        self.calls: list[Call] = []  # in the order in which they returned
        self.classes: int | None = None  # the width of what a module has returned as `logits`
        self.is_open = True
        self._count_draws, self._splits_gradients = count_draws, splits_gradients
        self._thread, self._started = threading.get_ident(), 0
        self._current: Call | None = None
        self._occurrences, self._repeats = Counter[nn.Module](), Counter[nn.Module]()
        self._parameter_names: dict[nn.Module, list[str]] = {}
        self._known: dict[int, tuple[weakref.ref[torch.Tensor], int | None, Sketch]] = {}

    def __call__(self, proceed: Callable[..., Any], module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        own, parent = unwrap(module), self._current
        is_recorded = self.is_open and threading.get_ident() == self._thread and not reruns.is_in_transform()
        if not is_recorded or (parent is not None and parent.module is own):  # a wrapper's call stands for it
            return proceed(module, *args, **kwargs)
        if len(self._parameter_names.get(own, ())) < len(args):
            self._parameter_names[own] = parameter_names(own.forward, len(args))
        named = dict(zip(self._parameter_names.get(own, ()), args, strict=False)) | kwargs
        with unseen():
            call = self._start(own, named)
        views = self._views_for(call, named) if self._splits_gradients else {}
        if views:
            args = tuple(views.get(id(value), (value,))[0] for value in args)
            kwargs = {name: views.get(id(value), (value,))[0] for name, value in kwargs.items()}
        draws = self._count_draws()
        try:
            self._current = call
            result = proceed(module, *args, **kwargs)
        finally:
            self._current = parent
        with unseen():
            for view, key, writes in views.values():
                if reruns.write_count(view) != writes:  # a write to a view drops its hooks
                    del call.passed_back[key]
            self._finish(call, result)
        call.draws = self._count_draws() - draws
        return result

    def _start(self, module: nn.Module, named: Mapping[str, Any]) -> Call:
        parent = self._current
        if parent is None:
            self._occurrences.clear()
        is_padding = padding_among(named)
        if is_padding is None and parent is not None:
            is_padding = parent.is_padding
        call = Call(module, parent, self._started, self._occurrences[module], is_padding)
        self._started += 1
        self._occurrences[module] += 1
        self._repeats[module] += 1
        for name, tensor in _arguments(named):
            if can_sketch(tensor):
                call.inputs[name if call.inputs else MAIN] = self._sketch_input(call, tensor)
            elif tensor.dtype in (torch.int32, torch.int64) and tensor.numel() <= _MOST_INTEGERS:
                call.integers[name] = tensor.detach().clone()
        return call

    def _finish(self, call: Call, result: Any) -> None:
        for path, tensor in named_values(result if isinstance(result, Mapping | tuple | list) else (result,)):
            if not isinstance(tensor, torch.Tensor):
                continue
            if not can_sketch(tensor):
                call.returns_integers = True
            elif len(call.outputs) < _MOST_TENSORS:
                call.outputs[path] = sketch = self._sketch_output(call, tensor)
                sketch.origin = sketch.origin or call
                if path.endswith("logits") and tensor.dim() > 1:
                    self.classes = tensor.size(-1)
        self.calls.append(call)

    def _sketch_input(self, call: Call, tensor: torch.Tensor) -> Sketch:
        writes, earlier = self._earlier(tensor)
        if earlier is not None and writes is not None and writes == reruns.write_count(tensor):
            return earlier
        return self._sketch(call, tensor)

    def _sketch_output(self, call: Call, tensor: torch.Tensor) -> Sketch:
        """A child's result may be passed on as it is. An input is sketched again, since a kernel writes uncounted."""
        earlier = self._earlier(tensor)[1]
        is_a_childs = earlier is not None and isinstance(earlier.origin, Call) and earlier.origin.start > call.start
        return self._sketch_input(call, tensor) if is_a_childs else self._sketch(call, tensor)

    def _earlier(self, tensor: torch.Tensor) -> tuple[int | None, Sketch | None]:
        reference, writes, sketch = self._known.get(id(tensor), (lambda: None, None, None))
        return (writes, sketch) if reference() is tensor else (None, None)

    def _sketch(self, call: Call, tensor: torch.Tensor) -> Sketch:
        repeats, earlier = self._repeats[call.module], self._earlier(tensor)[1]
        sketch = sketch_rows(tensor, repeats)
        sketch.origin = earlier and earlier.origin
        rows = padded_rows(call.is_padding, tuple(tensor.shape[:-1]))
        if rows is not None and rows.numel() == len(sketch.values):
            sketch.is_padding = rows.flatten()
        if tensor.grad_fn is not None:
            self._on_gradient(tensor, sketch, repeats, functools.partial(setattr, sketch, "gradient"))
        self._known[id(tensor)] = weakref.ref(tensor), reruns.write_count(tensor), sketch
        return sketch

    def _views_for(self, call: Call, named: Mapping[str, Any]) -> dict[int, tuple[torch.Tensor, str, int | None]]:
        views: dict[int, tuple[torch.Tensor, str, int | None]] = {}
        tensors = [tensor for _, tensor in _arguments(named) if can_sketch(tensor)]
        direct = {id(value) for value in named.values() if type(value) is torch.Tensor}
        for (key, sketch), tensor in zip(call.inputs.items(), tensors, strict=False):
            if id(tensor) in direct and id(tensor) not in views and tensor.requires_grad and torch.is_grad_enabled():
                view = tensor.view_as(tensor)
                vars(view).update(vars(tensor))
                views[id(tensor)] = view, key, reruns.write_count(view)
                self._known[id(view)] = weakref.ref(view), reruns.write_count(view), sketch
                call.passed_back[key] = None
                store = functools.partial(call.passed_back.__setitem__, key)
                self._on_gradient(view, sketch, self._repeats[call.module], store)
        return views

    def _on_gradient(self, tensor: torch.Tensor, like: Sketch, repeats: int, store: Callable[[Sketch], object]) -> None:
        def hook(gradient: torch.Tensor | None) -> None:
            with unseen():
                if gradient is not None and can_sketch(gradient):
                    sketch = sketch_rows(gradient, repeats)
                    sketch.is_padding = like.is_padding
                    store(sketch)

        self._during.callback(tensor.register_hook(hook).remove)  # the tensor may be the user's, and outlive the run


def _arguments(named: Mapping[str, Any]) -> Iterator[tuple[str, torch.Tensor]]:
    """Masks are left out: two kinds of attention take the same mask in different forms."""
    for name, value in named.items():
        if "mask" in name:
            continue
        if isinstance(value, torch.Tensor):
            yield name, value
        elif isinstance(value, tuple | list):
            yield from ((f"{name}[{at}]", item) for at, item in enumerate(value) if isinstance(item, torch.Tensor))
