"""The policy that a wrapper or an engine really applies, read from the wrapper itself."""

from collections import Counter
from collections.abc import Iterable
from typing import Any, Literal

import torch
import torch.distributed as dist
from torch import nn

from ...compat.deepspeed import is_deepspeed
from ...compat.distributed import KEPT, communication_hooks, data_parallel_size, has_parameters, param_groups, units
from ...facts import Engine
from ...policy.formats import is_16_bit

_COMPRESSORS = {"fp16_compress": torch.float16, "bf16_compress": torch.bfloat16}


def read_engine(modules: list[nn.Module]) -> Engine | None:
    by_class = {type(module): module for module in reversed(modules)}
    if engine := next(filter(is_deepspeed, by_class.values()), None):
        return _deepspeed(engine)
    if first := units(modules, 1):
        policies = [unit.mixed_precision for unit in first if has_parameters(unit) and KEPT not in vars(unit)]
        return _fsdp("FSDP1", data_parallel_size(first[0]), policies)
    if groups := [group for unit in units(modules, 2) for group in param_groups(unit)]:
        return _fsdp("FSDP2", groups[0].mesh_info.mesh.size(), [g.mp_policy for g in groups if KEPT not in vars(g)])
    wrapper = next((m for m in by_class.values() if isinstance(m, nn.parallel.DistributedDataParallel)), None)
    return None if wrapper is None else _ddp(wrapper)


def _fsdp(name: Literal["FSDP1", "FSDP2"], ranks: int, policies: list[Any]) -> Engine:
    computed = tuple(dtype for dtype, _ in Counter(policy.param_dtype for policy in policies).most_common())
    reduced = _coarsest(policy.reduce_dtype or policy.param_dtype for policy in policies)
    return Engine(name, ranks, computed or (None,), reduced, nccl=_nccl_version())


def _ddp(wrapper: Any) -> Engine:
    hooks = " ".join(getattr(hook, "__name__", "") for hook in communication_hooks(wrapper))
    reduced = next((dtype for name, dtype in _COMPRESSORS.items() if name in hooks), None)
    return Engine("DDP", wrapper.process_group.size(), reduced=reduced, nccl=_nccl_version())


def _deepspeed(engine: Any) -> Engine:
    stored, accumulated = engine.get_data_types()
    autocast = getattr(engine, "torch_autocast_enabled", bool)() and engine.torch_autocast_dtype()
    wrapped = engine.optimizer is not engine.basic_optimizer
    master = getattr(engine.optimizer, "master_weights_and_grads_dtype", torch.float32) if wrapped else None
    return Engine(
        "DeepSpeed",
        engine.dp_world_size,
        computed=(autocast or stored,),
        reduced=engine.communication_data_type,
        accumulated=accumulated,
        master=master,
        scales_loss=bool(autocast) or (engine.fp16_enabled() and engine.loss_scale() != 1),
        nccl=_nccl_version(),
    )


def _coarsest(dtypes: Iterable[torch.dtype | None]) -> torch.dtype | None:
    found = list(dtypes)
    return next((dtype for dtype in found if is_16_bit(dtype)), found[0] if found else None)


def _nccl_version() -> tuple[int, ...] | None:
    if not dist.is_initialized() or "nccl" not in dist.get_backend() or not dist.is_nccl_available():
        return None
    return tuple(part for part in torch.cuda.nccl.version() if isinstance(part, int))
