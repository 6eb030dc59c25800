"""The graphs that dynamo hands to a backend."""

import functools
import inspect
import re
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from types import FrameType
from typing import Any, ParamSpec, TypeVar

import torch
from torch import fx, nn

from .frames import local_values
from .patching import Lifetime

_P = ParamSpec("_P")
_Result = TypeVar("_Result")
_EAGER_KERNELS = ("eager", "aot_eager", "cudagraphs")
_KEPT = ("nn_module_stack", "stack_trace")
_OURS = "_is_wrapped_by_precision_hooks"


@dataclass(eq=False)
class CapturedGraph:
    """A copy from before the backend changed it. It holds no tensor that the compiled code does not."""

    graph: fx.Graph
    attributes: dict[str, Any]
    written: frozenset[int]  # the inputs that it may change in place
    may_fuse: bool  # and so round less often than eager ops do
    backward_autocast: bool  # its backward pass is compiled under the forward's autocast
    is_eager: bool = False  # the backend has left it as it was


def on_compile(lifetime: Lifetime, wrap: Callable[[CapturedGraph, Callable[..., Any]], Callable[..., Any]]) -> None:
    """What `wrap` returns stands for each compiled function from now on, for good."""
    from torch._dynamo.output_graph import OutputGraph

    def compile_graph(proceed: Callable[..., Any], output: Any, module: fx.GraphModule, *args: Any) -> Any:
        if output.export or getattr(output, "package", None) is not None:  # they store what the backend returns
            return proceed(output, module, *args)
        try:
            captured, code = _capture(module, output.compiler_fn), module.code
        except Exception:  # it will be taken for a graph from before the guard
            return proceed(output, module, *args)
        compiled = proceed(output, module, *args)
        captured.is_eager = module in (compiled, getattr(compiled, "__self__", None)) and module.code == code
        setattr(wrapped := wrap(captured, compiled), _OURS, True)
        return wrapped

    lifetime.intercept(OutputGraph, "call_user_compiler", compile_graph)


def wrap_earlier_graphs(lifetime: Lifetime, wrap: Callable[[None, Callable[..., Any]], Callable[..., Any]]) -> None:
    """Of those that were compiled before `on_compile`, only the call can be seen. Dynamo keeps them in globals."""
    for hook in _compiled_functions():
        if (function := hook.scope.get(hook.name)) is not None and not hasattr(function, _OURS):
            setattr(wrapped := torch.compiler.disable(wrap(None, function)), _OURS, True)
            lifetime.on_close(_put_back, hook.scope, hook.name, function)
            hook.scope[hook.name] = wrapped


def has_compiled() -> bool:
    return bool(_compiled_functions())


def _compiled_functions() -> list[Any]:
    from torch._dynamo.utils import CleanupManager

    hooks = (hook for hooks in list(CleanupManager.instance.values.values()) for hook in hooks)
    return [hook for hook in hooks if hook.name.startswith("__compiled_fn")]


def never_compile(*functions: Any) -> None:
    """For what may run in the middle of a compiled call. Dynamo still compiles the functions that these call."""
    from torch._dynamo.eval_frame import skip_code

    for function in functions:
        skip_code(function.__code__)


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


def _capture(module: fx.GraphModule, backend: Any) -> CapturedGraph:
    from torch._functorch import config

    graph = fx.Graph()
    graph.output(graph.graph_copy(module.graph, {}))
    examples = [node.meta.get("example_value") for node in graph.nodes if node.op == "placeholder"]
    has_raw_kernel = any(higher_order_name(node.target).startswith("triton") for node in graph.nodes)
    written = frozenset(
        at
        for at, example in enumerate(examples)
        if torch.is_tensor(example) and (example._version or (has_raw_kernel and not isinstance(example, nn.Parameter)))
    )
    for node in graph.nodes:
        node.meta = {key: node.meta[key] for key in _KEPT if key in node.meta}
    names = (node.target for node in graph.nodes if node.op in ("get_attr", "call_module"))
    attributes = {name: functools.reduce(getattr, name.split("."), module) for name in names}
    backend = getattr(getattr(backend, "__self__", None), "backend_compile_fn", backend)  # DDP's splitter
    name = getattr(backend, "_compiler_name", None) or getattr(backend, "compiler_name", "")
    follows_autocast = getattr(config, "backward_pass_autocast", "same_as_forward") == "same_as_forward"
    return CapturedGraph(graph, attributes, written, name not in _EAGER_KERNELS, follows_autocast)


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
    if not (root := re.search(r"([LG])\['([^']+)'\]", path)):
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


def flex_attention_in_pieces(query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, *rest: Any) -> list[Any]:
    """A few rows at a time, since torch's eager version holds all scores at once."""
    from torch._higher_order_ops.flex_attention import math_attention

    def from_row(first: int, function: Callable[..., Any], place: int) -> Callable[..., Any]:
        return lambda *args: function(*args[:place], args[place] + first, *args[place + 1 :])

    (score, mask, *rest_), pieces = rest, []
    rows = max(1, (1 << 18) // (query.shape[:-2].numel() * key.size(-2)), query.size(-2) // 256)
    for first in range(0, query.size(-2), rows):
        scoring, masking = from_row(first, score, 3), (*mask[:-1], from_row(first, mask[-1], 2))
        pieces.append(math_attention(query[:, :, first : first + rows], key, value, scoring, masking, *rest_))
    return [torch.cat(parts, 2) for parts in zip(*pieces, strict=True)]
