"""What an Accelerator was asked for, and what it will really do."""

import functools
import os
from typing import Any

import torch

from ...facts import Request, Settings, Wording
from ...policy.devices import parse_device
from ...policy.formats import is_16_bit
from ...policy.precision import FP8, FP32, PRECISIONS, Precision
from .. import launched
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
    requests = _requests(accelerator, mode, launcher, has_trainer=bool(trainer))
    autocast = _MODES.get(mode, FP32).compute_dtype
    if not is_16_bit(autocast) or uses(accelerator, "DEEPSPEED", "MEGATRON_LM") or is_fsdp2(accelerator):
        has_autocast = False
    elif not accelerator.native_amp and accelerator.device.type == "cpu":
        has_autocast = False
        requests.append(Request(f"Accelerate, which has no {mode} on a CPU,", FP32, "use bf16"))
    else:
        has_autocast = getattr(accelerator.autocast_handler, "enabled", True)
        if not has_autocast:
            requests.append(Request("AutocastKwargs(enabled=False)", FP32, "remove that handler"))
    ask_for = functools.partial(_ask_for, has_trainer=bool(trainer), mode=mode, launcher=launcher)
    wording = Wording(ask_for, autocast_advice("accelerator"), _CLIP, has_flags=launched.is_launched())
    return Settings(
        parse_device(accelerator.device),
        tuple(requests),
        autocast if has_autocast else None,
        has_scaler=accelerator.scaler is not None,
        accumulation=(trainer.args if trainer else accelerator).gradient_accumulation_steps,
        rank=accelerator.process_index,
        world_size=accelerator.num_processes,
        steps_before=trainer.state.global_step if trainer else 0,
        wording=_for_trainer(wording, trainer) if trainer else wording,
        applied=_MODES[str(given)] if is_applied else None,
    )


def _requests(accelerator: Any, mode: str, launcher: str, *, has_trainer: bool) -> list[Request]:
    requests = []
    if _MODES.get(launcher, FP32) != FP32:
        requests.append(Request("the launcher's --mixed_precision", _MODES[launcher]))
    source = "the script's TrainingArguments" if has_trainer else "the script's Accelerator(mixed_precision=...)"
    if mode not in _MODES:
        requests.append(Request(LAUNCHER_VARIABLE, FP32, f"set it to one of {', '.join(_MODES)}", misspelt=mode))
    elif mode != "fp8" and getattr(accelerator, "fp8_enabled", False) and not uses(accelerator, "DEEPSPEED"):
        fallback = f"Accelerate, which falls back to {mode} on this device,"
        return [Request(source, FP8), Request(fallback, _MODES[mode], "use a device with fp8 units")]
    elif mode != launcher and (mode != "no" or requests):
        requests.append(Request(source, _MODES[mode], f"remove the precision from {source}", may_be_meant=mode != "no"))
    return requests


def _ask_for(precision: Precision, *, has_trainer: bool, mode: str, launcher: str) -> str | None:
    """At the place that sets the present `mode`, so that the two do not contradict each other."""
    if (wanted := precision.accelerate) is None:
        return None
    is_launchers = mode == launcher != "no" and "ACCELERATE_DYNAMO_BACKEND" in os.environ  # transformers 4 sets one too
    if is_launchers or (has_trainer and wanted == "fp8"):
        return f"accelerate launch --mixed_precision {wanted}"
    if has_trainer:
        flags = {name: name == wanted for name in ("bf16", "fp16") if name in (wanted, mode)} or {"bf16": False}
        return f"TrainingArguments({', '.join(f'{name}={value}' for name, value in flags.items())})"
    return f'Accelerator(mixed_precision="{wanted}")'


def _for_trainer(wording: Wording, trainer: Any) -> Wording:
    """TRL's trainers cast adapters when they are built. An evaluation outside `train` may cast the whole model."""
    wording = wording._replace(compensate=_KAHAN, cast_when="after the trainer is built", builds_accelerator=False)
    for flag, dtype in (("fp16_full_eval", torch.float16), ("bf16_full_eval", torch.bfloat16)):
        if getattr(trainer.args, flag, False) and trainer.callback_handler.eval_dataloader is not None:
            return wording._replace(cast_by=(f"{flag}=True from TrainingArguments", dtype))
    return wording


def uses(accelerator: Any, *kinds: str) -> bool:
    return accelerator.distributed_type.value in kinds


def is_fsdp2(accelerator: Any) -> bool:
    return bool(getattr(accelerator, "is_fsdp2", False))
