"""Lightning's precision plugins and strategies, which the Trainer and Fabric have in common."""

import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from importlib import import_module
from typing import Any

import torch

from ...compat.walk import derives_from
from ...facts import ENGINES, Request, Settings, Traits, Wording
from ...guard.guard import Guard
from ...options import Options
from ...policy.devices import Device, parse_device
from ...policy.formats import is_16_bit
from ...policy.precision import FP8, FP16_MIXED, FP32, FP64, SPELLINGS, Precision, precision_of
from ...policy.resolve import resolve_precision
from .. import launched

PACKAGES = ("lightning.pytorch", "pytorch_lightning", "lightning.fabric", "lightning_fabric")
_applied: "weakref.WeakKeyDictionary[Any, Precision]" = weakref.WeakKeyDictionary()  # by plugin


def read_settings(owner: str, flag: str, plugin: Any, strategy: Any, wording: Wording, **more: Any) -> Settings:
    device = parse_device(strategy.root_device)
    asked, runs = SPELLINGS.get(str(flag), FP32), precision_of_plugin(plugin)
    requests = [Request(f"{owner}(precision=...)", asked)] if asked != FP32 else []
    if runs != asked:
        fix = f"remove the precision plugin, and leave it to {owner}(precision=...)"
        requests.append(Request(f"the strategy's {type(plugin).__name__} plugin", runs, fix))
    autocast = None
    is_mixed = is_16_bit(runs.compute_dtype) and runs.weight_dtype != runs.compute_dtype
    if is_mixed and not derives_from(type(plugin), "DeepSpeedPrecision"):
        is_fsdp = derives_from(type(plugin), "FSDPPrecision")
        target = str(getattr(plugin, "device", "cuda" if is_fsdp else device.type)).partition(":")[0]
        if target == device.type:
            autocast = runs.compute_dtype
        elif not is_fsdp:
            fix = f'pass plugins=MixedPrecision("{runs}", "{device.type}"), or name the accelerator with a string'
            requests.append(Request(f"a plugin whose autocast is for {target}, not {device.type},", FP32, fix))
    return Settings(
        device,
        tuple(requests),
        autocast,
        has_scaler=getattr(plugin, "scaler", None) is not None,
        rank=getattr(strategy, "global_rank", 0),
        world_size=getattr(strategy, "world_size", 1),
        wording=wording._replace(
            ask_for=lambda precision: f'{owner}(precision="{precision.lightning}")', has_flags=launched.is_launched()
        ),
        applied=_applied.get(plugin),
        casts_model=True,
        **more,
    )


def precision_of_plugin(plugin: Any) -> Precision:
    if derives_from(type(plugin), "BitsandbytesPrecision"):
        return precision_of(plugin.dtype, plugin.dtype)
    return SPELLINGS.get(str(plugin.precision), FP32)


def engine_of(strategy: Any) -> Traits:
    if derives_from(type(strategy), "FSDPStrategy"):
        return ENGINES["FSDP1"]
    return Traits(owns_weights=derives_from(type(strategy), "DeepSpeedStrategy", "XLAFSDPStrategy"))


def plugin_to_apply(options: Options, settings: Settings, owner: Any, plugin: Any, is_users: bool) -> Any:
    """A plugin of the strategy's own kind for the `precision` option, if the framework is still at its default."""
    wanted = options.precision
    if wanted is None or is_users or settings.requests:
        return None
    if isinstance(wanted, str):
        wanted = resolve_precision(wanted, settings.device)
    if wanted == FP32:
        return None
    try:
        new = _new_plugin(owner, wanted, settings.device)
    except (ValueError, ImportError):  # the strategy lacks this precision: a finding, unless we chose it
        if options.precision == "auto":
            _applied[plugin] = FP32
        return None
    _applied[new] = wanted
    return new


def follow(guard: Guard, options: Options, strategy: Any, plugin: Any, is_training: Callable[[], bool]) -> None:
    """Set FSDP's dtypes, see the plugin's cast of the batch, and join its forward context."""

    def convert_input(proceed: Callable[..., Any], data: Any) -> Any:
        converted = proceed(data)
        if not torch.compiler.is_compiling() and guard.is_checking:
            (guard.on_batch_cast if is_training() else guard.on_evaluation_batch_cast)(data, converted)
        return converted

    @contextmanager
    def forward_context(proceed: Callable[[], Any]) -> Iterator[None]:
        with proceed(), guard.forward_context():
            yield

    if derives_from(type(strategy), "FSDPStrategy") and (options.fsdp_reduce_dtype or options.fsdp_buffer_dtype):
        guard.lifetime.on_close(setattr, strategy, "mixed_precision", strategy.mixed_precision)
        strategy.mixed_precision = guard.fsdp_policy(strategy.mixed_precision_config, version=1)
    if guard.is_checking:
        guard.lifetime.intercept_on(plugin, "convert_input", convert_input)
    if options.has_op_lists:
        guard.lifetime.intercept_on(plugin, "forward_context", forward_context)


def _new_plugin(owner: Any, precision: Precision, device: Device) -> Any:
    """Of the exact class that the owner's own package would pick, since checkpoints name it."""
    modules = [base.__module__ for base in type(owner).__mro__]
    package = next(package for module in modules for package in PACKAGES if module.startswith(package))
    plugins, strategy, name = import_module(f"{package}.plugins"), type(owner.strategy), precision.lightning
    for kind in ("XLA", "DeepSpeed", "FSDP"):
        if derives_from(strategy, f"{kind}Strategy", f"SingleDevice{kind}Strategy"):
            return getattr(plugins, f"{kind}Precision")(name)
    if derives_from(strategy, "ModelParallelStrategy") and precision in (FP16_MIXED, FP64, FP8):
        raise ValueError(f"ModelParallelStrategy has no {precision}")
    if precision == FP8:
        return plugins.TransformerEnginePrecision(weights_dtype=precision.weight_dtype)
    if precision.weight_dtype == precision.compute_dtype:
        return plugins.DoublePrecision() if precision == FP64 else plugins.HalfPrecision(name)
    return plugins.MixedPrecision(
        name, device.type, torch.amp.GradScaler(device.type) if precision == FP16_MIXED else None
    )
