"""Phrases that several rules share, in the words of the framework in use."""

import shlex
from collections.abc import Iterable, Mapping

import torch

from ..compat import units
from ..facts import Named, OpCall, Run, Traits
from ..policy.formats import is_16_bit
from ..policy.precision import FP32, Precision, dtype_name, precision_of
from ..util.patterns import as_text, suggest

_Value = str | list[str] | Mapping[str, str]


def spell(option: str, value: _Value, run: Run) -> str:
    """`keep_fp32=['norm']`, or `--keep-fp32 norm`. It would replace the patterns that are set, so it holds them too."""
    if isinstance(value, list):
        value = list(dict.fromkeys((*map(as_text, getattr(run.options, option)), *value)))
    if not run.settings.wording.has_flags:
        return f'{option}="{value}"' if isinstance(value, str) else f"{option}={value!r}"
    if isinstance(value, Mapping):
        words = [f"{key}={item}" for key, item in value.items()]
    else:
        words = [value] if isinstance(value, str) else value
    return " ".join(f"{name_of(option, run)} {shlex.quote(word)}" for word in words)


def name_of(option: str, run: Run) -> str:
    return f"--{option.replace('_', '-')}" if run.settings.wording.has_flags else option


def pass_option(option: str, value: _Value, run: Run) -> str:
    return f"{'add' if run.settings.wording.has_flags else 'pass the guard'} {spell(option, value, run)}"


def pass_patterns(option: str, items: Iterable[Named], run: Run) -> str | None:
    """The option with patterns that match these tensors and no others, if there are any."""
    patterns = suggest([item.name for item in items], run.all_names())
    return pass_option(option, patterns, run) if patterns else None


def ask_for(precision: Precision, run: Run) -> str:
    """What asks for a precision: the framework's setting, and the guard's own option where that has a say."""
    is_engines = run.is_sharded and (run.settings.is_by_hand or any(each.is_engines for each in run.requests[-1:]))
    if is_engines and is_16_bit(precision.compute_dtype) and precision.weight_dtype != precision.compute_dtype:
        return _engine_setting(precision, run)
    option = spell("precision", str(precision), run)
    if not run.settings.wording.has_flags:
        option = f"the guard's {option}"
    setting = run.settings.wording.ask_for(precision)
    if setting is None or run.settings.applied not in (None, FP32):
        return option
    is_contradicted = isinstance(run.options.precision, Precision) and run.options.precision != precision
    return f"{setting} and {option}" if is_contradicted else setting


def _engine_setting(precision: Precision, run: Run) -> str:
    if run.traits.fsdp_version:
        return f'the FSDP policy precision_hooks.fsdp_policy("{precision}", version={run.traits.fsdp_version})'
    wanted, other = ("bf16", "fp16") if precision.compute_dtype == torch.bfloat16 else ("fp16", "bf16")
    return f'"{wanted}": {{"enabled": true}} in place of "{other}" in the DeepSpeed config'


def use_torch_autocast(run: Run) -> str:
    """DeepSpeed's way to float32 weights."""
    key = "fp16" if run.computes_in_float16 else "bf16"
    setting = f'{{"enabled": true, "dtype": "{dtype_name(run.precision.compute_dtype)}"}}'
    return f'put "torch_autocast": {setting} in place of "{key}" in the DeepSpeed config'


def shard_first(patterns: list[str]) -> str:
    return f"call precision_hooks.shard_fp32_modules(model, {patterns!r}) before you shard the model"


def needs_newer_torch(traits: Traits) -> bool:
    """To keep some of a unit's parameters in float32."""
    return traits.fsdp_version == 2 and not units.FSDP2_HAS_GROUPS


def in_float32(patterns: list[str], run: Run) -> str:
    """The way to `fp32_modules` that this run's engine allows."""
    if needs_newer_torch(run.traits):
        return f'make {patterns!r} FSDP units of their own, with fsdp_policy("32-true")'
    if run.settings.came_sharded:
        return shard_first(patterns)
    option = pass_option("fp32_modules", patterns, run)
    lacks_means = run.traits.has_json_config and any(map(is_16_bit, run.stored))
    return f"{use_torch_autocast(run)}, and {option}" if lacks_means else option


def mixed(dtype: torch.dtype, run: Run) -> str:
    """The way to float32 weights with 16-bit compute, less what the user has done already."""
    wanted = precision_of(torch.float32, dtype)
    declared = [name_of("weight_dtype", run)] if is_16_bit(run.options.weight_dtype) else []
    if run.precision == wanted or any(request.precision == wanted for request in run.settings.requests[-1:]):
        fix = "keep the trained weights in float32"
        if run.precision != wanted and run.options.precision is not None:
            declared.append(name_of("precision", run))
    elif run.settings.is_by_hand and not run.is_sharded:  # the loop may have its autocast already
        fix = f"keep the weights in float32, and compute under {ask_for(wanted, run)}"
    else:
        fix = f"use {ask_for(wanted, run)} with float32 weights"
    return f"{fix}, and drop {' and '.join(declared)}" if declared else fix


def keep_in_float32(tensors: Iterable[Named], run: Run) -> str | None:
    """`keep_fp32` for these parameters, where it can take effect."""
    is_too_late = run.traits.has_json_config or run.settings.came_sharded or needs_newer_torch(run.traits)
    return None if is_too_late else pass_patterns("keep_fp32", tensors, run)


def autocast_off(run: Run) -> str:
    """The block that switches autocast off. A tensor on the meta device computes nothing, so the CPU stands in."""
    kind = run.settings.device.type
    return f'`with torch.autocast("{"cpu" if kind == "meta" else kind}", enabled=False):`'


def at(line: str) -> list[str]:
    """The evidence that says where a finding is, which is shown with the code of that line."""
    return [f"at {line}"] if line else []


def either(*ways: str | None) -> str:
    return "; or ".join(filter(None, ways))


def dtypes(values: Iterable[torch.dtype]) -> str:
    return " and ".join(map(dtype_name, dict.fromkeys(values)))


def are(number: int) -> str:
    return "is" if number == 1 else "are"


def inside(call: OpCall) -> str:
    if (module := call.site.module) is None:
        return ""
    if not module.name:
        return f" in {module.model}"
    return f" in {module.model}[{module.name}]" if module.name.isdigit() else f" in {module.name}"


def describe(call: OpCall) -> str:
    what = f"the cast to {dtype_name(call.dtype)}" if call.name == "cast" else call.name
    return what + inside(call) + (f" at {call.site.line}" if call.site.line else "")
