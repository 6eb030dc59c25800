"""The private side of FSDP1, FSDP2, DDP and the process group."""

import sys
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import torch
from torch import nn

from .frames import MODULE_CALL, frames, local_values

_INPUT_CASTS = ("_cast_forward_inputs", "_pre_forward", "_cast_inputs_half")
KEPT = "_is_kept_by_precision_hooks"  # an attribute of the float32 groups and units that we add
FLAT_PARAMETER = "_flat_param"  # the key under which FSDP1 registers it


class Shard(NamedTuple):
    """What is behind one of a module's parameters. `tensor` is what an optimizer would hold."""

    module: nn.Module
    key: str
    identity: object  # equal for tied parameters
    tensor: torch.Tensor
    dtype: torch.dtype
    shape: tuple[int, ...]
    gathered_as: torch.dtype
    is_kept: bool  # in a float32 group of ours
    group: int  # its parameters must all have one dtype


def fsdp_classes() -> tuple[type, ...]:
    """FSDP1's wrapper and FSDP2's mix-in, or nothing if the program has not imported them."""
    package = sys.modules.get("torch.distributed.fsdp")
    return (package.FullyShardedDataParallel, package.FSDPModule) if package else ()


def has_fsdp(modules: Iterable[nn.Module]) -> bool:
    classes = fsdp_classes()
    return bool(classes) and any(isinstance(module, classes) for module in modules)


def units(modules: Iterable[nn.Module], version: int) -> list[Any]:
    classes = fsdp_classes()[version - 1 : version]
    return list({id(module): module for module in modules if isinstance(module, classes)}.values())


def param_groups(unit: Any) -> list[Any]:
    """An FSDP2 unit's groups of parameters: none if its children took them all."""
    state = unit._get_fsdp_state()
    groups = state._fsdp_param_groups if hasattr(state, "_fsdp_param_groups") else [state._fsdp_param_group]
    return [group for group in groups if group is not None]


def shards(modules: list[nn.Module]) -> Iterator[Shard]:
    """The true storage. What the modules show may be a stale view, a 16-bit copy, or nothing at all."""
    for unit in units(modules, 1):
        if has_parameters(unit):
            yield from _flat_shards(unit)
    for unit in units(modules, 2):
        for group, param in ((each, param) for each in param_groups(unit) for param in each.fsdp_params):
            info, stored = param._module_info, param.sharded_param
            modules_and_keys = zip(info.shared_modules, info.shared_param_names, strict=True)
            for module, key in ((info.module, info.param_name), *modules_and_keys):
                how = group.mp_policy.param_dtype or stored.dtype, KEPT in vars(group), id(group)
                yield Shard(module, key, id(stored), stored, stored.dtype, tuple(stored.shape), *how)


def ignored_buffers(unit: Any) -> set[str]:
    """The names, relative to an FSDP1 unit, of the buffers that it will not cast. Adding one takes effect."""
    return unit._ignored_buffer_names  # type: ignore[no-any-return]


def gradient_holders(modules: list[nn.Module]) -> Iterator[torch.Tensor]:
    """The tensors that FSDP's graphs end in and its optimizers hold. Its modules show only some of them."""
    yield from (shard.tensor for shard in shards(modules))
    yield from (unit._handle.flat_param for unit in units(modules, 1) if has_parameters(unit))
    params = (param for unit in units(modules, 2) for group in param_groups(unit) for param in group.fsdp_params)
    yield from (param._unsharded_param for param in params if hasattr(param, "_unsharded_param"))


def held_gradient_dtype(modules: list[nn.Module]) -> torch.dtype | None:
    """Between two backward passes of a step: the dtype of FSDP's gradients, if they wait unreduced for the next."""
    flats = (unit._handle.flat_param for unit in units(modules, 1) if has_parameters(unit))
    held = [flat.grad for flat in flats]
    for param in (param for unit in units(modules, 2) for group in param_groups(unit) for param in group.fsdp_params):
        waiting = param.unsharded_accumulated_grad, getattr(getattr(param, "_unsharded_param", None), "grad", None)
        held += [each for each in waiting if each is not None][:1]
    return min((each.dtype for each in held if each is not None), key=lambda dtype: dtype.itemsize, default=None)


def inputs_being_cast() -> dict[str, Any] | None:
    """If FSDP or DeepSpeed is casting a module's inputs right now: the variables of that module's call."""
    is_casting = False
    for frame in frames():
        is_casting = is_casting or frame.f_code.co_name in _INPUT_CASTS
        if frame.f_code.co_name == MODULE_CALL:
            return local_values(frame) if is_casting else None
    return None


def flat_names(tensor: torch.Tensor) -> tuple[str, ...]:
    """The names of the parameters in one of FSDP1's flat parameters; none for any other tensor."""
    return getattr(tensor, "_fqns", ())


def has_parameters(unit: Any) -> bool:
    """Whether an FSDP1 unit's children have left it any."""
    return unit._handle is not None


def data_parallel_size(unit: Any) -> int:
    """How many ranks an FSDP1 unit reduces over, with the replicas of hybrid sharding."""
    replicas = getattr(unit, "_inter_node_pg", None)
    return int(unit.world_size * (replicas.size() if replicas else 1))


def communication_hooks(ddp: Any) -> list[Any]:
    return [hook for hook, _ in ddp._comm_hooks]


def default_store() -> Any:
    return torch.distributed.distributed_c10d._get_default_store()


def _flat_shards(unit: Any) -> Iterator[Shard]:
    flat = unit._handle.flat_param
    dtype = getattr(flat, "_local_shard", flat).dtype  # between forward and backward, `flat` is the cast copy
    how = unit.mixed_precision.param_dtype or dtype, KEPT in vars(unit), id(unit)
    first: dict[tuple[int, str], Shard] = {}
    for at, (info, shape) in enumerate(zip(flat._param_infos, flat._shapes, strict=True)):
        tensor = flat._params[at] if flat._params else flat
        shard = Shard(info.module, info.param_name, (id(flat), at), tensor, dtype, tuple(shape), *how)
        yield first.setdefault((id(info.module), info.param_name), shard)
    for info in flat._shared_param_infos:
        yield first[id(info.prim_module), info.prim_param_name]._replace(module=info.module, key=info.param_name)


def compute_device(modules: list[nn.Module]) -> torch.device | None:
    """Where FSDP computes. With offload, its parameters rest on the CPU."""
    first = (unit.compute_device for unit in units(modules, 1))
    return next(first, None) or next((group.device for unit in units(modules, 2) for group in param_groups(unit)), None)


def own_part(parameter: Any) -> torch.Tensor:
    """This rank's values of a parameter: under ZeRO-3 its partition, without the padding, which may hold anything."""
    part = getattr(parameter, "ds_tensor", None)
    if part is None:
        return parameter  # type: ignore[no-any-return]
    before = torch.distributed.get_rank(getattr(parameter, "ds_process_group", None)) * part.numel()
    return part.view(-1)[: max(0, parameter.ds_numel - before)]  # type: ignore[no-any-return]


def is_distributed_tensor(cls: type) -> bool:
    """Whether it is one of the classes that turn an op into local ops and collectives."""
    return cls.__name__ in ("DTensor", "AsyncCollectiveTensor")


def once_arrived(tensor: Any) -> Any:
    """This rank's values, once the collective that makes them has ended. It adds no collective."""
    tensor = getattr(tensor, "_local_tensor", tensor)
    return tensor.trigger_wait() if type(tensor).__name__ == "AsyncCollectiveTensor" else tensor


def rank_in(group: Any) -> int:
    """A functional collective gives its group by name."""
    c10d: Any = torch.distributed.distributed_c10d
    return int((c10d._resolve_process_group(group) if isinstance(group, str) else group).rank())
