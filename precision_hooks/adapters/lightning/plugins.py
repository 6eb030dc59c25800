"""Lightning's precision plugins and strategies, which the Trainer and Fabric have in common."""

import weakref
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from importlib import import_module
from typing import Any

import torch

from ...compat.patching import intercept_on
from ...compat.walk import derives_from
from ...facts import Framework, Request, Settings
from ...guard.guard import Guard
from ...policy.devices import Device, parse_device
from ...policy.fsdp import with_dtypes
from ...policy.precision import FP8, FP16_MIXED, FP32, FP64, HALF, SPELLINGS, Precision, precision_of
from ...report import Finding, Report

_PACKAGES = ("lightning.pytorch", "pytorch_lightning", "lightning.fabric", "lightning_fabric")
_applied: "weakref.WeakSet[Any]" = weakref.WeakSet()


def read_settings(framework: Framework, flag: str, plugin: Any, strategy: Any, accumulation: int = 1) -> Settings:
    owner = "Trainer" if framework == "lightning" else "Fabric"
    device = parse_device(strategy.root_device)
    asked, runs = SPELLINGS.get(str(flag), FP32), precision_of_plugin(plugin)
    requests = [Request(f"{owner}(precision=...)", asked)] if asked != FP32 else []
    if runs != asked:
        fix = f"remove the precision plugin, and leave it to {owner}(precision=...)"
        requests.append(Request(f"the strategy's {type(plugin).__name__} plugin", runs, fix))
    autocast = None
    if runs.weight_dtype != runs.compute_dtype in HALF and not derives_from(type(plugin), "DeepSpeedPrecision"):
        is_fsdp = derives_from(type(plugin), "FSDPPrecision")
        target = str(getattr(plugin, "device", "cuda" if is_fsdp else device.type)).partition(":")[0]
        if target == device.type:
            autocast = runs.compute_dtype
        elif not is_fsdp:
            fix = f'pass plugins=MixedPrecision("{runs}", "{device.type}"), or name the accelerator with a string'
            requests.append(Request(f"a plugin whose autocast is for {target}, not {device.type},", FP32, fix))
    return Settings(
        framework,
        device,
        tuple(requests),
        autocast,
        has_scaler=getattr(plugin, "scaler", None) is not None,
        accumulation=accumulation,
        rank=getattr(strategy, "global_rank", 0),
        world_size=getattr(strategy, "world_size", 1),
    )


def precision_of_plugin(plugin: Any) -> Precision:
    if derives_from(type(plugin), "BitsandbytesPrecision"):
        return precision_of(plugin.dtype, plugin.dtype)
    return SPELLINGS.get(str(plugin.precision), FP32)


def engine_owns_weights(strategy: Any) -> bool:
    return derives_from(type(strategy), "FSDPStrategy", "DeepSpeedStrategy", "XLAFSDPStrategy")


def apply_precision(guard: Guard, owner: Any, plugin: Any, *, is_users: bool, install: Callable[[Any], None]) -> None:
    """Install the strategy's own kind of plugin, if the framework is still at its default."""
    if plugin in _applied:
        guard.changes.note(f"applied {precision_of_plugin(plugin)}")
    elif not is_users and not guard.run.settings.requests and (wanted := guard.inspection.wanted()) not in (None, FP32):
        assert wanted is not None
        try:
            new = _new_plugin(owner, wanted, guard.run.settings.device)
        except (ValueError, ImportError):  # the strategy lacks this precision: a finding, unless we chose it
            if guard.run.options.precision == "auto":
                guard.inspection.settle_auto(FP32)
            return
        install(new)
        _applied.add(new)
        guard.changes.note(f"applied {wanted}")
        guard.refresh()


def apply_fsdp_dtypes(guard: Guard, strategy: Any) -> None:
    options = guard.run.options
    if derives_from(type(strategy), "FSDPStrategy") and (options.fsdp_reduce_dtype or options.fsdp_buffer_dtype):
        guard.undo.callback(setattr, strategy, "mixed_precision", strategy.mixed_precision)
        strategy.mixed_precision = with_dtypes(
            strategy.mixed_precision_config,
            1,
            reduce_dtype=options.fsdp_reduce_dtype,
            buffer_dtype=options.fsdp_buffer_dtype,
        )
        guard.changes.note_fsdp(version=1)


def follow_plugin(guard: Guard, plugin: Any, is_training: Callable[[], bool]) -> None:
    """See the plugin's cast of the batch, and join its forward context."""

    def convert_input(proceed: Callable[..., Any], data: Any) -> Any:
        converted = proceed(data)
        if not torch.compiler.is_compiling() and is_training():
            guard.batch_cast(data, converted)
        return converted

    @contextmanager
    def forward_context(proceed: Callable[[], Any]) -> Iterator[None]:
        with ExitStack() as stack:
            stack.enter_context(proceed())
            if guard.changes.op_lists:
                stack.enter_context(guard.changes.op_lists.applied())
            yield

    if guard.is_checking:
        # Fabric casts inside `forward`, where taking the wrapper off would make compiled code compile again.
        undo = guard.undo if guard.run.settings.framework == "fabric" else guard.undo_after_watch
        undo.callback(intercept_on(plugin, "convert_input", convert_input))
    if guard.changes.op_lists:
        guard.undo.callback(intercept_on(plugin, "forward_context", forward_context))


def log_findings(loggers: list[Any], report: Report, findings: list[Finding], step: int) -> None:
    """Every logger gets a number for each rule; those that take text get the finding too."""
    for logger in loggers:
        logger.log_metrics({f"precision_hooks/{f.rule}": float(max(1, len(f.names))) for f in findings}, step=step)
        if hasattr(writer := getattr(logger, "experiment", None), "add_text"):
            for finding in findings:
                writer.add_text(f"precision_hooks/{finding.rule}", f"```\n{report.render(finding)}\n```", step)  # type: ignore[union-attr]
            writer.flush()  # type: ignore[union-attr]


def _new_plugin(owner: Any, precision: Precision, device: Device) -> Any:
    """Of the exact class that the owner's own package would pick, since checkpoints name it."""
    modules = [base.__module__ for base in type(owner).__mro__]
    package = next(package for module in modules for package in _PACKAGES if module.startswith(package))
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
