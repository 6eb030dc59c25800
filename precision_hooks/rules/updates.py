"""Rules on small changes that 16-bit weights and averages cannot hold."""

import math
from collections.abc import Sequence

from ..facts import LARGE_SHARE, Average, LostDecay, Run, TensorInfo, Updates, UpdatesSoFar
from ..report import Finding
from ..util.names import bytes_of, count
from .base import Findings, Rule, by_model
from .wording import dtypes, either, keep_in_float32, mixed, name_of

_Shares = Sequence[tuple[TensorInfo, float]]
_WHY_LOST = "an update below half the gap between neighbouring values leaves the weight as it was"

LOST_UPDATES = Rule(
    "lost-updates",
    "16-bit weights lose their updates to rounding.",
    what="""16-bit weights lose the optimizer's work to rounding, in one of three ways. A tensor loses most of a first
        step at the schedule's peak rate. Or all weights together have lost a third of the run's updates, by size: at
        steps 1, 2, 4, 8, ..., and ever more rarely after that, a float32 copy of your optimizer repeats the
        real step on samples of the weights, gradients and state. Or the steps survive, but the weight decay does not,
        and it has added up to 0.5% of the weights. A 16-bit copy shows whether the optimizer makes up for rounding, by
        Kahan summation, stochastic rounding or masters of its own. It also tells of a merge into frozen 16-bit
        weights that left most of them as they were, if a guard is still open.""",
    why="""bfloat16 cannot hold a change below 1/512 to 1/256 of a value. A norm weight near 1 ignores every update
        below 0.002, so it never moves, while the loss still falls. On noisy gradients, Adam's later steps are about a
        quarter of its first.""",
    example='Trainer(precision="bf16-true")  # with AdamW at lr=1e-5',
    fix="""Use an optimizer with Kahan summation or stochastic rounding, or a mixed precision. Where some tensors
        account for most of the loss, `keep_fp32` can keep those in float32. Weight decay needs float32 weights, or an
        optimizer that rounds once, after both the decay and the step.""",
    limits="""There is no verdict while the rate is rising. What is lost only in a warm-up, after the gradients have all
        but vanished, or after a resume in the tail of a decay, counts in the share but gives no finding. For an
        optimizer whose step depends on the whole tensor, such as Muon, the share is an underestimate. Rounding that is
        repaired outside the optimizer is not seen. An optimizer that needs a closure or cannot be rebuilt, state that
        cannot be sampled, and FSDP1's flat parameters go in `not_checked`.""",
    explained_by=("param-dtype",),
    applies=lambda run: run.uses_16_bits,
)

STALLED_AVERAGE = Rule(
    "stalled-average",
    "A 16-bit moving average no longer follows the weights.",
    what="""Ops mix a 16-bit tensor with a trained weight, and its values stay, although they are far from that weight.
        It may live anywhere: in a model, in a callback, or in a plain list, as in diffusers' `EMAModel`.""",
    why="With a decay of 0.999, a bfloat16 value moves only when it is off by more than twice its own size.",
    example="average = AveragedModel(model.bfloat16(), multi_avg_fn=get_ema_multi_avg_fn(0.999))",
    fix="Keep the average in float32.",
    limits="""The ops of three steps are traced from step 20, 1,000, 4,000, 16,000 and so on, and at each doubling once
        a 16-bit average has been seen. One that is not updated in any of those steps is missed, and so is one in a flat
        tensor, in compiled code, on another thread, or over 32,768 ops after the optimizer's step.""",
    applies=lambda run: run.uses_16_bits,
)


@LOST_UPDATES.check
def rounded_away(fact: Updates, run: Run) -> Findings:
    shares = [(tensor, share) for tensor, share, _ in fact.lost if not run.excludes(tensor)]
    stuck = {id(t): (share, rate) for t, share, rate in fact.lost if share > 0.5}
    for tensors in by_model(tensor for tensor, _ in shares if id(tensor) in stuck):
        share = sum(stuck[id(t)][0] * t.size for t in tensors) / sum(t.size for t in tensors)
        rates = sorted({rate for tensor in tensors if (rate := stuck[id(tensor)][1])})
        yield LOST_UPDATES.finding(
            f"{share:.0%} of the update to {count(len(tensors), 'tensor')} is lost to rounding "
            f"in {dtypes(tensor.dtype for tensor in tensors)}",
            why=_WHY_LOST,
            fix=_ways_to_keep_updates(tensors, shares, run),
            about=tensors,
            evidence=[f"a first step of {fact.optimizer}" + (f" at its peak rate, {rates[-1]:.3g}" if rates else "")],
        )


@LOST_UPDATES.check
def rounded_away_over_the_run(fact: UpdatesSoFar, run: Run) -> Findings:
    def accounts_for_it(cause: Finding) -> bool:
        """An earlier finding does, if the share would be small without the tensors that it names."""
        names = set(cause.names)
        rest = 1 - _part_of_loss(
            [t for t, _ in fact.tensors if t.model == cause.model and t.name in names], fact.tensors
        )
        return cause.rule == LOST_UPDATES.name and rest < 0.5 and fact.share * rest < LARGE_SHARE

    worst = min(LARGE_SHARE, max((share for _, share in fact.tensors), default=0))
    for tensors in by_model(t for t, share in fact.tensors if share >= worst and fact.share >= LARGE_SHARE):
        yield LOST_UPDATES.finding(
            f"{fact.share:.0%} of all updates{fact.scope} in {count(fact.steps, 'step')} were lost to rounding "
            f"in {dtypes(tensor.dtype for tensor in tensors)}",
            why=_WHY_LOST,
            fix=_ways_to_keep_updates(tensors, fact.tensors, run),
            about=tensors,
            evidence=[f"sampled steps of {fact.optimizer}, repeated in float32 with its own state and rate"],
            explained_by=accounts_for_it,
        )


@LOST_UPDATES.check
def decay_rounded_away(fact: LostDecay, run: Run) -> Findings:
    for tensors in by_model(tensor for tensor in fact.tensors if not run.excludes(tensor)):
        yield LOST_UPDATES.finding(
            f"the weight decay of {count(len(tensors), 'tensor')} is lost to rounding in "
            f"{dtypes(t.dtype for t in tensors)}: it should have taken {-math.expm1(-fact.total):.1%} off them "
            f"in {count(fact.steps, 'step')}",
            why="the optimizer rounds the decayed weight by itself, and one step's decay is too small to change it",
            fix=either(
                "use an optimizer that rounds once, after both the decay and the step: torch.optim.AdamW(fused=True), "
                "or, where small steps need it too, torchao's AdamW8bit(bf16_stochastic_round=True)",
                mixed(tensors[0].dtype, run),
            ),
            about=tensors,
            evidence=[f"a 16-bit copy of {fact.optimizer} shrinks its weights no more with decay than without"],
        )


@STALLED_AVERAGE.check
def stalled(fact: Average, run: Run) -> Findings:
    for tensors in by_model(tensor for tensor in fact.tensors if fact.has_stalled and not run.excludes(tensor)):
        yield STALLED_AVERAGE.finding(
            f"a moving average in {dtypes(t.dtype for t in tensors)} has stalled: {fact.stuck / fact.far:.0%} of its "
            f"values that are far from the weights did not move in its updates around step {fact.step:,}",
            why="each step's share of the difference is too small for the dtype to hold",
            fix="keep the average in float32: copy it from a float32 model or call .float() on it, "
            f"and name it in {name_of('keep_fp32', run)} if the framework casts it"
            if fact.is_named
            else "keep the average in float32: call .float() on its tensors, "
            "or .to(dtype=torch.float32) on diffusers' EMAModel",
            about=tensors,
            evidence=[] if fact.is_named else ["it is in no guarded model; the names are of weights that it follows"],
        )


def _part_of_loss(tensors: list[TensorInfo], shares: _Shares) -> float:
    """How much of all that is lost falls on these tensors."""
    keys, total = {tensor.key for tensor in tensors}, sum(tensor.size * share for tensor, share in shares)
    return sum(tensor.size * share for tensor, share in shares if tensor.key in keys) / total if total else 0.0


def _ways_to_keep_updates(tensors: list[TensorInfo], shares: _Shares, run: Run) -> str:
    """The cheapest comes first. Float32 for most of a model is no fix of its own: that is a mixed precision."""
    model, size = tensors[0].model, sum(tensor.size for tensor in tensors)
    shares = [(tensor, share) for tensor, share in shares if tensor.model == model]
    is_few = size <= run.sizes.get(model, sum(tensor.size for tensor, _ in shares)) / 2
    keep = keep_in_float32(tensors, run) if is_few and _part_of_loss(tensors, shares) > 0.5 else None
    if keep:
        keep += f" (adds {bytes_of(2 * size)} of weights, and as much for their gradients and each optimizer state)"
    return either(keep, run.settings.wording.compensate, mixed(tensors[0].dtype, run))
