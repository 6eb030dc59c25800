"""Float32 parameters inside an FSDP unit. They get a group of their own, which the unit gathers beside the others.

So no collective depends on which of the unit's modules are called, and tied or bare parameters are no special case.
"""

import dataclasses
import functools
import inspect
import sys
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

import torch
from torch import nn

from .distributed import FLAT_PARAMETER, KEPT, has_parameters, param_groups, units
from .patching import Lifetime, Shared

FSDP2_HAS_GROUPS = torch.__version__ >= "2.13"
_FSDP = "torch.distributed.fsdp"
_AS_THE_PARENT = ("sharding_strategy", "cpu_offload", "backward_prefetch", "forward_prefetch", "limit_all_gathers")
_FLOAT32 = {"param_dtype": torch.float32, "reduce_dtype": torch.float32}
# The FSDP1 units whose float32 parameters are not wrapped yet, with what the user has told them to ignore.
_waiting: "weakref.WeakKeyDictionary[nn.Module, Any]" = weakref.WeakKeyDictionary()


class KeptParameters(NamedTuple):
    parameters: list[nn.Parameter]  # by now in float32
    is_whole: bool  # the unit's modules compute in float32, so their inputs must not be cast down
    options: dict[str, Any]  # of `fully_shard`, where they are not the parent's


class Chooser(Protocol):
    later_dtype: torch.dtype  # that a framework will cast the sharded model to

    def choose(self, modules: tuple[nn.Module, ...]) -> KeptParameters:
        """These are about to become a unit."""

    def sharded(self, module: nn.Module) -> None:
        """This module has become a unit. Under FSDP1, it is the wrapper."""

    def missed(self, module: nn.Module) -> None:
        """This module is about to become a unit, and this torch cannot give it a second group."""


def _choose(
    modules: tuple[nn.Module, ...], params: list[nn.Parameter], policy: Any
) -> tuple[KeptParameters, list[Any]]:
    """With the other parameters. Nothing is chosen where all is float32 anyway."""
    for chooser in CHOOSERS.listeners:
        choice = chooser.choose(modules)
        chosen = set(map(id, choice.parameters))
        kept = [p for p in params if id(p) in chosen]
        stored = {p.dtype for p in params if p.is_floating_point()}
        dtypes = {policy.param_dtype, policy.reduce_dtype, chooser.later_dtype, *stored} - {None}
        is_all_float32 = dtypes == {torch.float32} or policy.param_dtype == policy.reduce_dtype == torch.float32
        if kept and (len(kept) == len(params) or not is_all_float32):
            return choice._replace(parameters=kept), [p for p in params if id(p) not in chosen]
    return KeptParameters([], False, {}), params


def _init_groups(proceed: Callable[..., None], *args: Any, **kwargs: Any) -> None:
    given = inspect.signature(proceed).bind(*args, **kwargs).arguments
    state = given["state"]
    choice, others = _choose(given["modules"], given["params"], given["mp_policy"])
    proceed(**given | {"params": others})
    if choice.parameters:
        policy, before = dataclasses.replace(given["mp_policy"], **_FLOAT32), len(state._fsdp_param_groups)
        proceed(**given | _own_settings(given, choice.options) | {"params": choice.parameters, "mp_policy": policy})
        for group in state._fsdp_param_groups[before:]:
            setattr(group, KEPT, True)
        if choice.is_whole:
            state._mp_policy = policy
        if before == 1:
            state.__class__ = _with_joined_groups(state.__class__)


class _JoinedGroups:
    """A unit's own group, which lists the float32 group's parameters too."""

    def __init__(self, groups: list[Any]) -> None:
        vars(self).update(_own=groups[0], fsdp_params=[each for group in groups for each in group.fsdp_params])

    def __getattr__(self, name: str) -> Any:
        return getattr(self._own, name)

    def __setattr__(self, name: str, value: object) -> None:
        setattr(self._own, name, value)


@functools.cache
def _with_joined_groups(state_class: type) -> type:
    """`FSDPMemTracker` and other tools ask a unit's state for its one group, and torch raises if there are two."""
    joined = property(lambda state: _JoinedGroups(state._fsdp_param_groups))
    return type(state_class.__name__, (state_class,), {"_fsdp_param_group": joined})


def _own_settings(given: dict[str, Any], options: dict[str, Any]) -> dict[str, Any]:
    fsdp2: Any = sys.modules[f"{_FSDP}._fully_shard._fully_shard"]
    own = {name: options[name] for name in given.keys() & options.keys() if options[name] is not None}
    if options.get("mesh") is not None:
        own["mesh_info"] = fsdp2._get_mesh_info(options["mesh"], options.get("dp_mesh_dims"))
    if given["post_forward_mesh_info"] is not None or "reshard_after_forward" in own:
        now = given | own
        own["post_forward_mesh_info"] = fsdp2._get_post_forward_mesh_info(
            now["reshard_after_forward"], now["mesh_info"]
        )
    return own


def _after_fully_shard(proceed: Callable[..., None], modules: Any, *args: Any, **kwargs: Any) -> None:
    proceed(modules, *args, **kwargs)
    for chooser in CHOOSERS.listeners:
        chooser.sharded(modules[0])


def _before_old_fully_shard(proceed: Callable[..., Any], modules: Any, *args: Any, **kwargs: Any) -> Any:
    for chooser in CHOOSERS.listeners:
        chooser.missed(modules[0])
    return proceed(modules, *args, **kwargs)


def _init_handle(proceed: Callable[..., None], unit: Any, params: list[nn.Parameter], module: nn.Module) -> None:
    if KEPT not in vars(unit):
        choice, params = _choose((module,), params, unit.mixed_precision)
        if choice.parameters:
            _waiting[unit], unit._ignored_params = unit._ignored_params, {*unit._ignored_params, *choice.parameters}
        if choice.is_whole:
            casts = {"cast_forward_inputs": False, "cast_root_forward_inputs": False}
            unit.mixed_precision = dataclasses.replace(unit.mixed_precision, **casts)
    proceed(unit, params, module)


def _construct(proceed: Callable[..., None], unit: Any, /, *args: Any, **kwargs: Any) -> None:
    """An FSDP1 unit has one flat parameter, so a second wrapper goes inside it, around the same module."""
    proceed(unit, *args, **kwargs)
    if unit in _waiting:
        unit._ignored_params = _waiting.pop(unit)
        module, inner = unit._fsdp_wrapped_module, object.__new__(sys.modules[_FSDP].FullyShardedDataParallel)
        flat, vars(inner)[KEPT] = module._parameters.pop(FLAT_PARAMETER, None), True
        replicas = getattr(unit, "_inter_node_pg", None)
        groups = (unit.process_group, replicas) if replicas else unit.process_group
        proceed(
            inner,
            module,
            process_group=None if unit._device_mesh else groups,
            device_mesh=unit._device_mesh,
            mixed_precision=dataclasses.replace(unit.mixed_precision, **_FLOAT32, cast_forward_inputs=False),
            ignored_states=list(unit._ignored_params) or None,
            device_id=unit.compute_device,
            use_orig_params=unit._use_orig_params,
            **{name: getattr(unit, name) for name in _AS_THE_PARENT},
        )
        unit._fsdp_wrapped_module = inner
        if flat is not None:
            inner._parameters[FLAT_PARAMETER] = flat
    for chooser in CHOOSERS.listeners:
        chooser.sharded(unit)


def _spare_from_autocast(proceed: Callable[..., None], engine: Any, *args: Any, **kwargs: Any) -> None:
    """Under its `torch_autocast`, DeepSpeed gathers and reduces a parameter in the dtype that this attribute names."""
    proceed(engine, *args, **kwargs)
    is_narrow = engine.bfloat16_enabled() or engine.fp16_enabled()
    for chooser in () if is_narrow else CHOOSERS.listeners:
        for parameter in chooser.choose((engine.module,)).parameters:
            vars(parameter).pop("comm_dtype", None)


def _patch(lifetime: Lifetime) -> None:
    def patch_fsdp(package: Any) -> None:
        lifetime.intercept(package.FullyShardedDataParallel, "__init__", _construct)
        lifetime.intercept(package._init_utils, "_init_param_handle_from_params", _init_handle)
        fsdp2 = sys.modules[f"{_FSDP}._fully_shard._fully_shard"]
        if not FSDP2_HAS_GROUPS:
            lifetime.intercept(fsdp2, "_get_managed_modules", _before_old_fully_shard)
        elif hasattr(fsdp2, "_init_param_group") and hasattr(fsdp2.FSDPState(), "_fsdp_param_groups"):
            lifetime.intercept(fsdp2, "_init_param_group", _init_groups)
            lifetime.intercept(fsdp2, "_apply_to_module", _after_fully_shard)

    def patch_deepspeed(module: Any) -> None:
        if hasattr(module, "init_autocast_params"):
            lifetime.intercept(module, "init_autocast_params", _spare_from_autocast)

    lifetime.when_imported(_FSDP, patch_fsdp)
    lifetime.when_imported("deepspeed.runtime.engine", patch_deepspeed)


def kept_groups(modules: list[nn.Module]) -> int:
    return sum(KEPT in vars(each) for each in (*units(modules, 1), *_groups(modules)))


def change_policies(modules: list[nn.Module], change: Callable[[Any, int], Any]) -> None:
    """Of units that have not run yet, less the float32 ones. `change` gets a policy and FSDP's version."""
    for unit in (unit for unit in units(modules, 1) if KEPT not in vars(unit)):
        unit.mixed_precision = policy = change(unit.mixed_precision, 1)
        if has_parameters(unit):
            unit._handle._init_param_reduce_dtypes(policy.param_dtype, policy.reduce_dtype)
    for group in (group for group in _groups(modules) if KEPT not in vars(group)):
        group.mp_policy = change(group.mp_policy, 2)


def _groups(modules: list[nn.Module]) -> list[Any]:
    return list({id(group): group for unit in units(modules, 2) for group in param_groups(unit)}.values())


CHOOSERS: Shared[Chooser] = Shared(_patch)
