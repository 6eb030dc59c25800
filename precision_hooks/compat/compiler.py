"""The graphs that dynamo hands to a backend."""

import functools
import importlib
import inspect
import math
import re
import sys
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any, NamedTuple, ParamSpec, TypeVar

import torch
from torch import fx, nn

from .frames import local_values
from .patching import Lifetime

_P = ParamSpec("_P")
_Result = TypeVar("_Result")
_EAGER_KERNELS = ("eager", "aot_eager", "cudagraphs")
_SCORES_AT_ONCE = 1 << 18  # of flex attention: a megabyte in float32, of which it makes several copies
_MOST_PIECES = 256  # each costs about a millisecond of the host's time
_OURS = "_is_wrapped_by_precision_hooks"


class Backend(NamedTuple):
    """What a graph's backend does with it."""

    may_fuse: bool  # and so round less often than eager ops do
    backward_autocast: bool  # the backward pass is compiled under the forward's autocast


def on_compile(lifetime: Lifetime, around: Callable[[fx.GraphModule, Backend, Callable[[], Any]], Any]) -> None:
    """`around` gets each new graph, and a function that compiles it. What it returns stands for that, for good."""
    from torch._dynamo.output_graph import OutputGraph

    def compile_graph(proceed: Callable[..., Any], output: Any, module: fx.GraphModule, *args: Any) -> Any:
        if output.export or getattr(output, "package", None) is not None:  # they store what the backend returns
            return proceed(output, module, *args)
        wrapped = around(module, _backend_of(output.compiler_fn), functools.partial(proceed, output, module, *args))
        setattr(wrapped, _OURS, True)
        return wrapped

    lifetime.intercept(OutputGraph, "call_user_compiler", compile_graph)


def wrap_earlier_graphs(lifetime: Lifetime, wrap: Callable[[Callable[..., Any]], Callable[..., Any]]) -> None:
    """Of those that were compiled before `on_compile`, only the call can be seen. Dynamo keeps them in globals."""
    for hook in _compiled_functions():
        function = hook.scope.get(hook.name)
        if function is not None and not hasattr(function, _OURS):
            wrapped = torch.compiler.disable(wrap(function))
            setattr(wrapped, _OURS, True)
            lifetime.on_close(_put_back, hook.scope, hook.name, function)
            hook.scope[hook.name] = wrapped


def has_compiled() -> bool:
    return bool(_compiled_functions())


def _compiled_functions() -> list[Any]:
    from torch._dynamo.utils import CleanupManager

    hooks = (hook for hooks in list(CleanupManager.instance.values.values()) for hook in hooks)
    return [hook for hook in hooks if hook.name.startswith("__compiled_fn")]


def never_compile(*functions: Any) -> None:
    """For what may run in the middle of a compiled call.

    Dynamo still compiles the functions that these call, since one may be the user's. It leaves those of a `__del__`.
    """
    from torch._dynamo import eval_frame

    for function in functions:
        eval_frame.skip_code(function.__code__)
        if function.__name__ == "__del__":
            skip_with_callees(function)


def skip_with_callees(function: Callable[_P, _Result]) -> Callable[_P, _Result]:
    """Like `torch.compiler.disable`, for a function that only C++ calls. It adds no frame, and so costs nothing."""
    if torch.__version__ < "2.13":
        return torch.compiler.disable(function)  # type: ignore[no-any-return]
    eval_frame: Any = importlib.import_module("torch._dynamo.eval_frame")
    skip = eval_frame.FrameAction.SKIP
    eval_frame.set_code_exec_strategy(function.__code__, eval_frame.FrameExecStrategy(skip, skip))
    return function


def outside_dynamo(function: Callable[_P, _Result]) -> Callable[_P, _Result]:
    """Like `torch.compiler.disable`, for a function that dynamo never inlines. It costs nothing in eager code."""
    disabled: Callable[_P, _Result] = torch.compiler.disable(function)
    callback = getattr(torch._C._dynamo.eval_frame, "get_eval_frame_callback", None)
    # In torch 2.6 that function drops a reference at each call, until Python crashes. In 2.9 it is sound.
    if callback is None or torch.__version__ < "2.9":
        return disabled

    @functools.wraps(function)
    def call(*args: _P.args, **kwargs: _P.kwargs) -> _Result:
        return (function if callback() is None else disabled)(*args, **kwargs)

    never_compile(call)
    return call


def _put_back(scope: dict[str, Any], name: str, function: object) -> None:
    if name in scope:
        scope[name] = function


def _backend_of(compiler: Any) -> Backend:
    from torch._functorch import config

    compiler = getattr(getattr(compiler, "__self__", None), "backend_compile_fn", compiler)  # DDP's splitter
    name = getattr(compiler, "_compiler_name", None) or getattr(compiler, "compiler_name", "")
    follows_autocast = getattr(config, "backward_pass_autocast", "same_as_forward") == "same_as_forward"
    return Backend(name not in _EAGER_KERNELS, follows_autocast)


def caller_of_graph() -> FrameType | None:
    """The frame that dynamo has rewritten. Its variables are what a node's module paths start from."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and not any(name.startswith("__compiled_fn") for name in frame.f_code.co_names):
        frame = frame.f_back
    return frame


def module_calls(node: fx.Node) -> list[tuple[str, str]]:
    """From the outermost: each call of a module that the node is part of, with the module's path."""
    return [(key, path) for key, (path, _) in node.meta.get("nn_module_stack", {}).items()]


def find_module(path: str, frame: FrameType) -> nn.Module | None:
    """For a path such as `L['self'].layers.0`. It runs none of the user's code."""
    root = re.search(r"([LG])\['([^']+)'\]", path)
    if root is None:
        return None
    found = (local_values(frame) if root[1] == "L" else frame.f_globals).get(root[2])
    for part in re.findall(r"[^.\[\]()', ]+", path[root.end() :]):
        if isinstance(found, nn.Module) and part in found._modules:
            found = found._modules[part]
        elif isinstance(found, dict):
            found = found.get(part)
        elif isinstance(found, list | tuple) and part.isdigit() and int(part) < len(found):
            found = found[int(part)]
        else:
            found = getattr(found, part, None) if part.startswith("__") else inspect.getattr_static(found, part, None)
    return found if isinstance(found, nn.Module) else None


def source_lines(node: fx.Node) -> Iterator[tuple[str, str]]:
    """Each file and line number that led to the node, from the innermost."""
    yield from reversed(re.findall(r'File "(.+?)", line (\d+)', node.meta.get("stack_trace") or ""))


def name_of(node: fx.Node) -> str:
    name = getattr(node.target, "__name__", str(node.target))
    return {"truediv": "div"}.get(name, name)


def higher_order_name(function: object) -> str:
    """Empty for any other function."""
    return function.name() if isinstance(function, torch._ops.HigherOrderOperator) else ""


def flex_attention_in_pieces(
    query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, *rest: Any, rows: range | None = None
) -> list[Any]:
    """A few queries at a time, since torch's eager version holds all scores at once. With `rows`, only those."""
    from torch._higher_order_ops.flex_attention import math_attention

    def at_rows(part: range, function: Callable[..., Any], place: int) -> Callable[..., Any]:
        return lambda *args: function(*args[:place], part.start + part.step * args[place], *args[place + 1 :])

    score, mask, *settings = rest
    rows, pieces = range(query.size(-2)) if rows is None else rows, []
    size = max(1, _SCORES_AT_ONCE // (query.shape[:-2].numel() * key.size(-2)), len(rows) // _MOST_PIECES)
    for first in range(0, len(rows), size):
        part = rows[first : first + size]
        scoring, masking = at_rows(part, score, 3), (*mask[:-1], at_rows(part, mask[-1], 2))
        queries = query[:, :, part.start : part.stop : part.step]
        pieces.append(math_attention(queries, key, value, scoring, masking, *settings))
    return [torch.cat(parts, 2) for parts in zip(*pieces, strict=True)]


def with_blocks_in_mask_mod(mask: tuple[Any, ...], query: torch.Tensor, key: torch.Tensor) -> tuple[Any, ...]:
    """The same block mask, as flex attention is given it, with a `mask_mod` that says all that its blocks do."""
    partial_counts, partial_indices, full_counts, full_indices = mask[2:6]
    rows, columns, mask_mod = mask[-3:]
    width = math.ceil(key.size(-2) / columns)

    def table(counts: torch.Tensor, indices: torch.Tensor) -> torch.Tensor:
        is_used = torch.arange(indices.size(-1), device=indices.device) < counts[..., None]
        places = torch.where(is_used, indices, width).clamp(max=width).long()  # the last column takes the unused
        dense = places.new_zeros((*places.shape[:-1], width + 1), dtype=torch.bool).scatter(-1, places, True)
        return dense.expand(*query.shape[:2], -1, -1)

    partial = table(partial_counts, partial_indices)
    full = None if full_counts is None else table(full_counts, full_indices)

    def with_blocks(batch: Any, head: Any, row: Any, column: Any, *buffers: Any) -> Any:
        block = batch, head, row // rows, column // columns
        is_seen = partial[block] & mask_mod(batch, head, row, column, *buffers)
        return is_seen if full is None else is_seen | full[block]

    return (*mask[:-1], with_blocks)
