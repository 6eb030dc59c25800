"""Rules on float16's narrow range, and on the loss scaling that works around it."""

import math

import torch

from ..facts import Backward, BackwardAutocast, LossScale, Run, ScaledGradients
from ..policy.precision import BF16_MIXED, FP16_MIXED, dtype_name
from .base import Findings, Rule
from .wording import ask_for, at

MISSING_SCALE = Rule(
    "missing-loss-scale",
    "The run computes in float16 without loss scaling.",
    what="The run computes in float16, and the loss is not scaled.",
    why="Gradients below 6e-8 become zero in float16, and most deep layers have many.",
    example='Trainer(precision="16-true")',
    fix="Use 16-mixed, which brings a scaler, or bfloat16, which needs none.",
    limits="Scaling by hand is recognised when the last op before `backward` multiplies by 64 or more.",
    applies=lambda run: run.computes_in_float16,
)

SCALED_CLIP = Rule(
    "scaled-clip",
    "Gradients are clipped while they are still scaled.",
    what="Gradients were clipped after the backward pass, while they were still multiplied by the loss scale.",
    why="Unscaling then divides them by the scale again, and the step is thousands of times too small.",
    example="""
        scaler.scale(loss).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        scaler.step(optimizer)
    """,
    fix="""Unscale first. Under Accelerate use `accelerator.clip_grad_norm_`, under Fabric `fabric.clip_gradients`, and
        under Lightning clip in `on_before_optimizer_step`.""",
    limits="""It goes by the gradients: they shrank, by no whole factor, to a size that only makes sense unscaled. A
        clipping threshold above about 32 is missed.""",
    applies=lambda run: run.computes_in_float16,
)
_LARGEST_THRESHOLD = 32  # that anybody clips to
_SMALLEST_SCALE = 64  # below this, scaled gradients cannot be told from true ones by their size
_EXACTLY = 3e-7  # a few roundings to float32

COLLAPSE = Rule(
    "loss-scale-collapse",
    "The loss scaler keeps skipping steps.",
    what="""The loss scaler goes on skipping steps: it has backed off 25 times from its peak, and the scale is below 1.
        Or DeepSpeed has skipped 8 steps in a row, and its scale is fixed or at its floor.""",
    why="A skipped step trains nothing, and with a fused optimizer nothing shows that it was skipped.",
    example='Trainer(precision="16-mixed")  # for a model pretrained in bfloat16, whose activations overflow',
    fix="Use bf16-mixed, or run the overflowing module in float32.",
    limits="A scaler of your own making is not seen.",
    applies=lambda run: run.computes_in_float16,
)
_MOST_BACKOFFS = 25  # a sound start takes up to 16, from 65,536 down to 1

DOUBLE_UNSCALE = Rule(
    "double-unscale",
    "Gradients are divided by the loss scale twice.",
    what="Gradients were divided by the loss scale once by the script, and once more by the scaler.",
    why="The step is thousands of times too small, or, under Adam, drowns in its epsilon.",
    example="""
        for p in model.parameters():
            p.grad /= scaler.get_scale()
        scaler.step(optimizer)
    """,
    fix="Let the scaler do it: `scaler.unscale_(optimizer)` remembers that it has, and `step` then does not.",
    limits="It goes by the gradients: beside the scaler's own division, they shrank by exactly the scale.",
    applies=lambda run: run.computes_in_float16,
)


BACKWARD_AUTOCAST = Rule(
    "backward-autocast",
    "A compiled backward pass runs a float32 part in 16 bits.",
    what="""A compiled backward pass computed the gradients of a float32 part of the model in 16 bits, and they
        overflowed or came out over 25% off. The proof is the same graph run eagerly, with its backward pass outside
        autocast and inside.""",
    why="""torch.compile assumes that the backward pass runs under the same autocast as the call of the compiled code.
        A block that switches autocast off then holds only for the forward pass.""",
    example="""
        with torch.autocast("cuda", enabled=False):  # inside a compiled model
            logits = self.head(x.float())
    """,
    fix='Set `torch._functorch.config.backward_pass_autocast = "off"` before the first compiled call.',
    limits="""A graph whose results hold over four million values is run again only if its gradients overflow, or are
        mostly zero in float16. A graph that DDP has split, or that holds DTensors, is not judged.""",
    needs_compile=True,
)
_FAR_OFF = 0.25  # sound 16-bit gradients are within a few percent


@BACKWARD_AUTOCAST.check
def lowered_in_backward(fact: BackwardAutocast, run: Run) -> Findings:
    if fact.error <= _FAR_OFF:
        return
    result = "overflowed" if math.isinf(fact.error) else f"came out {fact.error:.0%} off"
    yield BACKWARD_AUTOCAST.finding(
        f"the compiled backward pass ran a float32 part in {dtype_name(fact.dtype)}, and its gradients {result}",
        why="torch compiles the backward pass under the autocast around the forward call",
        fix='set torch._functorch.config.backward_pass_autocast = "off" before the first compiled call',
        about={site.module.key: site.module for site in fact.sites if site.module}.values(),
        evidence=at(fact.sites[0].line),
    )


@MISSING_SCALE.check
def unscaled(fact: Backward, run: Run) -> Findings:
    if run.precision.compute_dtype != torch.float16 or fact.scaled or (run.engine and run.engine.scales_loss):
        return
    if run.traits.has_own_scaler:
        fix = 'set "loss_scale": 0 under "fp16" in the DeepSpeed config, for dynamic scaling'
    else:
        fix = f"use {ask_for(FP16_MIXED, run)} with float32 weights, which brings a scaler"
    yield MISSING_SCALE.finding(
        "the run computes in float16, but the loss is not scaled",
        why="gradients below 6e-8 become zero",
        fix=f"{fix}; or use bfloat16, which needs none",
        evidence=[f"backward is called at {fact.line}"] if fact.line else [],
    )


@SCALED_CLIP.check
def clipped_too_early(fact: ScaledGradients, run: Run) -> Findings:
    if fact.is_unscaled or _shrank_by_the_scale(fact):
        return
    looks_unscaled = 0 < fact.after <= min(_LARGEST_THRESHOLD, fact.scale / _SMALLEST_SCALE)
    if not (looks_unscaled and fact.before >= 2 * fact.after):
        return
    factor = fact.before / fact.after
    is_mean = math.isfinite(factor) and math.isclose(factor, round(factor), rel_tol=_EXACTLY)  # over batches or tokens
    if is_mean and not math.isclose(fact.after, float(f"{fact.after:.2g}"), rel_tol=1e-6):  # a threshold is round
        return
    yield SCALED_CLIP.finding(
        "gradients were clipped while they were still scaled",
        why="unscaling divides them again, so the step is far too small",
        fix=run.settings.wording.clip,
        evidence=[
            f"the largest fell from {fact.before:.3g} to {fact.after:.3g} before the division by {fact.scale:,.0f}",
            *at(fact.line),
        ],
    )


@DOUBLE_UNSCALE.check
def unscaled_twice(fact: ScaledGradients, run: Run) -> Findings:
    if _shrank_by_the_scale(fact):
        yield DOUBLE_UNSCALE.finding(
            "gradients were divided by the loss scale twice",
            why="the step is far too small",
            fix="remove your own division by the scale; to read or clip true gradients, call the scaler's unscale_",
            evidence=[f"the scale was {fact.scale:,.0f}", *at(fact.line)],
        )


def _shrank_by_the_scale(fact: ScaledGradients) -> bool:
    looks_unscaled = fact.scale >= _SMALLEST_SCALE and 0 < fact.after <= fact.scale / _SMALLEST_SCALE
    return looks_unscaled and math.isclose(fact.before / fact.after, fact.scale, rel_tol=1e-4)


@COLLAPSE.check
def collapsed(fact: LossScale, run: Run) -> Findings:
    skipped = fact.stuck_for or round(math.log(max(fact.now, 1e-45) / fact.peak, fact.backoff))
    if not (fact.stuck_for or (skipped >= _MOST_BACKOFFS and fact.now < 1)):
        return
    op, site = fact.origin[:2] if fact.origin else ("", None)
    fix = f"use {ask_for(BF16_MIXED, run)}, or run the module that overflows in float32"
    evidence = [f"{skipped} skipped steps took the scale from {fact.peak:g} to {fact.now:.2g}"]
    if op:
        fix += "; if the op has an infinite slope, as sqrt has at 0, add an epsilon to its input"
        evidence.append(f"the first op that made inf or NaN is the backward pass of {op}")
    yield COLLAPSE.finding(
        "the loss scaler keeps skipping steps",
        why="the gradients are inf or NaN at any scale, so the weights no longer change",
        fix=fix,
        at=site,
        evidence=evidence,
    )
