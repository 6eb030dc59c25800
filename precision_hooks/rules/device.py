"""Rules on what the device can run."""

import torch

from ..facts import DeviceSupport, Engine, Run
from ..policy.precision import FP8
from ..policy.resolve import support_for
from .base import Findings, Rule
from .wording import dtypes, pass_option

_NEEDS_FP8_UNITS = "for speed, use a card with fp8 units, such as an H100, an L40 or an MI300; or leave fp8 out"

UNSUPPORTED = Rule(
    "unsupported-precision",
    "The device cannot run the precision.",
    severity="error",
    what="The device cannot run the precision, or NCCL is older than 2.10 and has to carry bfloat16.",
    why="Autocast switches itself off with a warning that is easy to miss, or a collective fails deep in the run.",
    example='Trainer(accelerator="mps", precision="64-true")  # Metal has no float64',
    fix='Ask for one of the precisions that the finding lists, or for `precision="auto"`. For NCCL, upgrade torch.',
    limits="A device whose properties cannot be read is listed in `not_checked`.",
)

EMULATED = Rule(
    "emulated-precision",
    "The device only emulates the precision, slowly.",
    what="The precision runs, but the device has no native support for it.",
    why="""Emulated matmuls can be tens of times slower than float32, while `torch.cuda.is_bf16_supported()`
        still says yes.""",
    example='Trainer(precision="bf16-mixed")  # on a V100, a T4, or a CPU with only AVX2',
    fix='Use `precision="auto"`, which takes only what is native. `precision-hooks doctor` shows the slowdown.',
    limits="It goes by the device's properties, not by timing.",
)


@UNSUPPORTED.check
def device_cannot(fact: DeviceSupport, run: Run) -> Findings:
    if fact.support.level == "unsupported":
        yield UNSUPPORTED.finding(
            f"{run.settings.device.type} cannot run {fact.precision} ({fact.support.reason})",
            why="the run would fail, or fall back to another dtype",
            fix=f"use one of {', '.join(fact.alternatives)}; or {_choose_natively(run)}",
        )


@UNSUPPORTED.check
def nccl_cannot(engine: Engine, run: Run) -> Findings:
    gathered = engine.computed if engine.traits.owns_weights else ()
    carried = {engine.reduced or run.weight_dtype, *(dtype or run.weight_dtype for dtype in gathered)}
    if engine.nccl and engine.nccl < (2, 10) and engine.ranks > 1 and torch.bfloat16 in carried:
        yield UNSUPPORTED.finding(
            f"NCCL {'.'.join(map(str, engine.nccl))} cannot carry the bfloat16 collectives of {engine.name}",
            why="NCCL has bfloat16 from version 2.10 on",
            fix="install a torch built with NCCL 2.10 or later",
        )


@EMULATED.check
def device_emulates(fact: DeviceSupport, run: Run) -> Findings:
    if fact.support.level == "emulated" and fact.precision == FP8:
        has_units = support_for(FP8.compute_dtype, run.settings.device).level == "native"
        yield EMULATED.finding(
            f"fp8 is emulated on this device ({fact.support.reason})",
            why="the run has the error of fp8, and is slower than without it",
            fix="take emulate=True out of the layers' config" if has_units else _NEEDS_FP8_UNITS,
            explained_by=lambda cause: cause.rule == EMULATED.name,
        )
    elif fact.support.level == "emulated":
        yield EMULATED.finding(
            f"{dtypes([fact.precision.compute_dtype])} is emulated on this device ({fact.support.reason})",
            why="it can be far slower than float32; `precision-hooks doctor` measures by how much",
            fix=_choose_natively(run),
        )


def _choose_natively(run: Run) -> str:
    """`auto` yields to the framework's own setting, and the guard applies it only where there is a framework."""
    if run.settings.is_by_hand:
        return "take the dtype from precision_hooks.resolve_precision('auto').compute_dtype"
    fix = f"{pass_option('precision', 'auto', run)}, which takes only what is native"
    if run.settings.requests and not run.settings.applied:
        return f"leave the framework's precision unset, and {fix}"
    return fix
