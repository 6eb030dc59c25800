"""Rules on whether the optimizer's work reaches the weights."""

import math

import torch

from ..facts import Average, Run, StaleCache, Strays, Updates, ZeroGradientStep
from ..util.names import count
from .base import Findings, Rule, by_model
from .wording import are, dtypes, either, mixed, option_for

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

EPS_UNDERFLOW = Rule(
    "eps-underflow",
    severity="error",
    what="""The optimizer's epsilon rounds to zero in the dtype that it computes in. A float16 copy of the optimizer
        takes one step on a zero gradient and gives NaN, where a float32 copy does not.""",
    why="The smallest float16 value is 6e-8. With `eps=1e-8`, the first small gradient divides by zero.",
    example="torch.optim.AdamW(model.half().parameters())",
    fix="Set `eps=1e-4`, use a fused optimizer, which computes in float32, or keep the weights in float32.",
    limits="An optimizer that needs a closure or cannot be rebuilt goes in `not_checked`.",
    explained_by=("param-dtype",),
)

STALE_OPTIMIZER = Rule(
    "stale-optimizer",
    severity="error",
    what="""The optimizer steps tensors that are no longer the model's and get no gradient, while parameters of the
        model get gradients and belong to no optimizer, and neither moves in the watched steps.
        If no shapes match between the two, this is a warning.""",
    why="Those parameters never train, and nothing fails.",
    example="""
        optimizer = torch.optim.AdamW(model.parameters())
        model.load_state_dict(float32_state, assign=True)  # new tensors
    """,
    fix="Build the optimizer after the last cast, load or wrap that replaces parameters.",
    limits="""Parameters pass if the optimizer moves copies of them, such as float32 masters. It cannot be checked under
        DeepSpeed, which hides the gradients.""",
)

STEP_UNDER_AUTOCAST = Rule(
    "step-under-autocast",
    severity="error",
    what="Autocast's cache of cast weights outlives the optimizer step, so the forward pass keeps the old weights.",
    why="The cache is emptied only when the outermost autocast block ends. Until then, the model does not learn.",
    example="""
        with accelerator.autocast():
            for batch in loader:
                ...
                optimizer.step()
    """,
    fix="Put only the forward pass and the loss inside the block.",
    limits="It takes two watched steps. A block that ends after each step, as in Lightning, is sound and passes.",
    applies=lambda run: run.precision.weight_dtype != run.precision.compute_dtype,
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


@EPS_UNDERFLOW.check
def divides_by_zero(fact: ZeroGradientStep, run: Run) -> Findings:
    for tensors in by_model(tensor for tensor in fact.tensors if not run.excludes(tensor)):
        eps = f"eps={fact.eps:g}" if fact.eps else "epsilon"
        yield EPS_UNDERFLOW.finding(
            f"{fact.optimizer}'s {eps} is zero in float16, which it computes in for {count(len(tensors), 'tensor')}",
            why="the first small gradient divides by zero, and turns its weight into inf or NaN",
            fix=either("set eps=1e-4", "use a fused optimizer", mixed(torch.float16, run)),
            about=tensors,
            evidence=["a small copy of the optimizer made NaN from a zero gradient"],
        )


@STALE_OPTIMIZER.check
def steps_orphans(fact: Strays, run: Run) -> Findings:
    shapes = set(fact.orphan_shapes)
    masters = set(fact.master_shapes)
    if sum(map(math.prod, fact.master_shapes)) >= sum(tensor.size for tensor in fact.unowned):  # flat masters
        return
    for tensors in by_model(tensor for tensor in fact.unowned if tensor.shape not in masters):
        were_replaced = run.is_sharded or any(tensor.shape in shapes for tensor in tensors)
        yield STALE_OPTIMIZER.finding(
            f"{count(len(tensors), 'parameter')} with a gradient {are(len(tensors))} in no optimizer, while "
            f"{fact.optimizer} steps {count(len(fact.orphan_shapes), 'tensor')} that the model no longer has",
            why="the model's parameters were replaced after the optimizer was built, so they never train",
            fix="build the optimizer after the last cast, load_state_dict(assign=True) or wrap",
            about=tensors,
            severity=None if were_replaced else "warning",
        )


@STEP_UNDER_AUTOCAST.check
def keeps_old_weights(fact: StaleCache, run: Run) -> Findings:
    for tensors in by_model(fact.tensors):
        yield STEP_UNDER_AUTOCAST.finding(
            f"one autocast block spans several optimizer steps, so the forward pass keeps the old values of "
            f"{count(len(tensors), 'weight')}",
            why="autocast empties its cache of cast weights only when the outermost block ends",
            fix="put only the forward pass and the loss inside the autocast block, not the loop",
            about=tensors,
            evidence=[f"the step is at {fact.line}"] if fact.line else [],
        )
