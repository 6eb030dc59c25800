"""Rules on small changes that 16-bit weights and averages cannot hold."""

from ..facts import Average, Run, Updates
from ..util.names import count
from .base import Findings, Rule, by_model
from .wording import dtypes, either, mixed, option_for

LOST_UPDATES = Rule(
    "lost-updates",
    what="""16-bit weights lose most of the optimizer's update to rounding. A small float32 copy of your optimizer takes
        a first step, at the schedule's peak rate, on a sample of each tensor and its gradient. A 16-bit copy shows
        whether the optimizer makes up for rounding, by Kahan summation, stochastic rounding or masters of its own.""",
    why="""bfloat16 cannot hold a change below 1/512 to 1/256 of a value. A norm weight near 1 ignores every update
        below 0.002, so it never moves, while the loss still falls.""",
    example='Trainer(precision="bf16-true")  # with AdamW at lr=1e-5',
    fix="""Keep the named tensors in float32 with `keep_fp32`, use a mixed precision, or use an optimizer with Kahan
        summation or stochastic rounding.""",
    limits="""Under a hand-written warm-up the finding waits until the rate stops rising. An optimizer that warms up
        inside itself is judged on its first step, and rounding repaired outside the optimizer is not seen. An
        optimizer that needs a closure or cannot be rebuilt, and FSDP1's flat parameters, go in `not_checked`.""",
    explained_by=("param-dtype",),
    applies=lambda run: run.uses_16_bits,
)

STALLED_AVERAGE = Rule(
    "stalled-average",
    what="""A 16-bit moving average of the weights is written step after step, but its values stay, although they are
        far from the weights that they follow. It is sought in guarded models and in modules that callbacks hold.""",
    why="With a decay of 0.999, a bfloat16 value moves only when it is off by more than twice its own size.",
    example="average = AveragedModel(model.bfloat16(), multi_avg_fn=get_ema_multi_avg_fn(0.999))",
    fix="Keep the average in float32.",
    limits="""An average that is updated through `.data` looks like a frozen copy, and is missed. The finding comes only
        once the weights have moved a few percent away, often at a later light check.""",
    applies=lambda run: run.uses_16_bits,
)


@LOST_UPDATES.check
def rounded_away(fact: Updates, run: Run) -> Findings:
    stuck = {id(t): (share, rate) for t, share, rate in fact.lost if share > 0.5 and not run.excludes(t)}
    for tensors in by_model(tensor for tensor, _, _ in fact.lost if id(tensor) in stuck):
        share = sum(stuck[id(t)][0] * t.size for t in tensors) / sum(t.size for t in tensors)
        rates = sorted({rate for tensor in tensors if (rate := stuck[id(tensor)][1])})
        keep = None if run.is_sharded else option_for("keep_fp32", tensors, run)
        yield LOST_UPDATES.finding(
            f"{share:.0%} of the update to {count(len(tensors), 'tensor')} is lost to rounding "
            f"in {dtypes(tensor.dtype for tensor in tensors)}",
            why="an update below half the gap between neighbouring values leaves the weight as it was",
            fix=either(
                keep and f"pass the guard {keep}",
                mixed(tensors[0].dtype, run),
                "use an optimizer with Kahan summation or stochastic rounding",
            ),
            about=tensors,
            evidence=[f"a first step of {fact.optimizer}" + (f" at its peak rate, {rates[-1]:.3g}" if rates else "")],
        )


@STALLED_AVERAGE.check
def stalled(fact: Average, run: Run) -> Findings:
    if fact.far < 16 or fact.stuck <= fact.far / 2:
        return
    for tensors in by_model(tensor for tensor in fact.tensors if not run.excludes(tensor)):
        yield STALLED_AVERAGE.finding(
            f"a moving average in {dtypes(t.dtype for t in tensors)} has stalled: {fact.stuck / fact.far:.0%} of its "
            f"values that are far from the weights did not move in {count(fact.steps, 'step')}",
            why="each step's share of the difference is too small for the dtype to hold",
            fix="keep the average in float32: copy it from a float32 model or call .float() on it, "
            "and name it in keep_fp32 if the framework casts it",
            about=tensors,
        )
