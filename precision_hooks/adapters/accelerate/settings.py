"""What an Accelerator was asked for, and what it will really do."""

import functools
import os
from typing import Any

from ...facts import Request, Settings, Wording
from ...policy.devices import parse_device
from ...policy.precision import FP32, HALF, PRECISIONS, Precision
from ..handle import autocast_advice

LAUNCHER_VARIABLE = "ACCELERATE_MIXED_PRECISION"
_CLIP = "clip with accelerator.clip_grad_norm_, or call scaler.unscale_ first"
_KAHAN = 'use TrainingArguments(optim="stable_adamw"), which has Kahan summation (pip install torch-optimi)'
_MODES = {precision.accelerate: precision for precision in PRECISIONS if precision.accelerate}


def read_settings(accelerator: Any, given: str | None, trainer: Any, *, is_applied: bool) -> Settings:
    """`given` is the constructor's `mixed_precision`, where we saw it. `trainer` is the `transformers.Trainer`."""
    launcher = os.environ.get(LAUNCHER_VARIABLE) or "no"
    # Under DeepSpeed, the state repeats the JSON and forgets what the script asked for.
    mode = str(given or launcher) if uses(accelerator, "DEEPSPEED") else str(accelerator.mixed_precision)
    requests = (
        [Request("the launcher's --mixed_precision", _MODES[launcher])] if _MODES.get(launcher, FP32) != FP32 else []
    )
    if mode not in _MODES:
        requests.append(Request(LAUNCHER_VARIABLE, FP32, f"set it to one of {', '.join(_MODES)}", misspelt=mode))
    elif mode != launcher and (mode != "no" or requests):
        source = "the script's TrainingArguments" if trainer else "the script's Accelerator(mixed_precision=...)"
        requests.append(Request(source, _MODES[mode], f"remove the precision from {source}", may_be_meant=mode != "no"))
    autocast = _MODES.get(mode, FP32).compute_dtype
    if autocast not in HALF or uses(accelerator, "DEEPSPEED", "MEGATRON_LM") or is_fsdp2(accelerator):
        has_autocast = False
    elif not accelerator.native_amp and accelerator.device.type == "cpu":
        has_autocast = False
        requests.append(Request(f"Accelerate, which has no {mode} on a CPU,", FP32, "use bf16"))
    elif not (has_autocast := getattr(accelerator.autocast_handler, "enabled", True)):
        requests.append(Request("AutocastKwargs(enabled=False)", FP32, "remove that handler"))
    wording = Wording(functools.partial(_ask_for, has_trainer=bool(trainer)), autocast_advice("accelerator"), _CLIP)
    return Settings(
        parse_device(accelerator.device),
        tuple(requests),
        autocast if has_autocast else None,
        has_scaler=accelerator.scaler is not None,
        accumulation=(trainer.args if trainer else accelerator).gradient_accumulation_steps,
        rank=accelerator.process_index,
        world_size=accelerator.num_processes,
        steps_before=trainer.state.global_step if trainer else 0,
        wording=wording._replace(compensate=_KAHAN) if trainer else wording,
        applied=_MODES[str(given)] if is_applied else None,
    )


def _ask_for(precision: Precision, *, has_trainer: bool) -> str:
    if precision.accelerate is None:
        return Wording().ask_for(precision)
    if has_trainer and precision.accelerate in ("bf16", "fp16"):
        return f"TrainingArguments({precision.accelerate}=True)"
    return f'Accelerator(mixed_precision="{precision.accelerate}")'


def uses(accelerator: Any, *kinds: str) -> bool:
    return accelerator.distributed_type.value in kinds


def is_fsdp2(accelerator: Any) -> bool:
    return bool(getattr(accelerator, "is_fsdp2", False))
