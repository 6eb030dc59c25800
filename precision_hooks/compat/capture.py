"""Tools that record a graph, or run on fake tensors. What they run is not training, and they must see no op of ours."""

import functools
import threading
from collections.abc import Callable
from types import ModuleType
from typing import Any

import torch

from .patching import Lifetime, Shared

_core: Any = torch._C
_PRE_DISPATCH = _core.DispatchKey.PreDispatch
_recording_threads: list[int] = []
# A pipeline runs each stage once on uninitialised memory, to learn its shapes. The last name is that of older versions.
_SHAPE_INFERENCE = ("_forward_metadata_inference", "_backward_metadata_inference", "_shape_inference")


def is_capturing() -> bool:
    """Inside dynamo, `torch.export`, `make_fx`, `jit.trace` or a `FakeTensorMode`. Dynamo can trace this function."""
    if torch.compiler.is_compiling() or _core._is_tracing():
        return True
    if _recording_threads and threading.get_ident() in _recording_threads:
        return True
    if _core._dispatch_tls_is_dispatch_key_included(_PRE_DISPATCH):
        return True
    return _core._len_torch_dispatch_stack() > 0 and any(map(_core._get_dispatch_mode, _kinds_of_torchs_own_modes()))


def in_function_transform() -> bool:
    """Such as `torch.vmap` or `torch.func.grad`."""
    return bool(_core._are_functorch_transforms_active())


def in_cuda_graph() -> bool:
    """Whether one is being captured. An op of ours would join it, and a wait or a query of an event would spoil it."""
    return torch.cuda._initialized and torch.cuda.is_current_stream_capturing()


@functools.cache
def _kinds_of_torchs_own_modes() -> tuple[Any, ...]:
    return tuple(_core._TorchDispatchModeKey.__members__.values())


def _hook_recordings(lifetime: Lifetime) -> None:
    def record(proceed: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        call = functools.partial(proceed, *args, **kwargs)
        for around in RECORDINGS.listeners:
            call = functools.partial(around, call)
        _recording_threads.append(threading.get_ident())
        try:
            return call()
        finally:
            _recording_threads.remove(threading.get_ident())

    def hook_shape_inference(module: ModuleType) -> None:
        for name in _SHAPE_INFERENCE:
            if hasattr(module.PipelineStage, name):
                lifetime.intercept(module.PipelineStage, name, record)

    lifetime.when_imported("torch.distributed.pipelining.stage", hook_shape_inference)
    lifetime.intercept(torch.jit._trace, "_trace_impl", record)
    lifetime.intercept(torch.jit, "trace_module", record)
    lifetime.when_imported(  # which takes half a second to import
        "torch.export._trace", lambda module: lifetime.intercept(module, "_export_to_torch_ir", record)
    )


# Around the tools for which an idle hook is one too many. `jit.trace` takes its nodes' names and source lines from
# the innermost frame, and strict `torch.export` fails if there is any global module hook.
RECORDINGS: Shared[Callable[[Callable[[], Any]], Any]] = Shared(_hook_recordings)
