"""Rules on figures that were sound at the start of a run, and have grown since."""

from ..facts import Float16Growth, GradientDrift, Named, Run
from ..policy.formats import FLOAT16
from ..policy.precision import BF16_MIXED, BF16_TRUE, FP32
from .base import Findings, Rule
from .wording import ask_for, either, in_float32

_LEAST_HEADROOM = 4  # times. An activation's peak easily varies by half of that from batch to batch
_LEAST_GROWTH = 2  # times. Some pretrained models start high, and stay there

HEADROOM = Rule(
    "float16-headroom",
    "A float16 activation is growing towards 65,504.",
    what="""At a later look, the largest float16 activation is within a factor of four of 65,504, and at least twice
        what it was at an earlier one.""",
    why="""A loss scaler protects only the backward pass. Once an activation overflows, the loss is NaN at every step,
        and the scaler skips them all.""",
    example='Trainer(precision="16-mixed")  # and a residual stream that grows all through the run',
    fix="""Switch to bfloat16 while the run is still sound, or stop the growth with a norm or with weight decay. Where
        the large values stay inside one module, `fp32_modules` is enough.""",
    limits="""Each look sees one batch, so growth that takes less than `watch_every` steps can come unannounced. An
        activation that is large from the first step on, or from a resume on, gives no finding.""",
    applies=lambda run: run.computes_in_float16,
)

_LARGE_GRADIENT_ERROR = 0.5  # sound runs with noisy gradients came to 0.2 as they converged
_ERROR_GROWTH = 10  # times. Deep nets with batch norm train well at a large error from their first step
# As a run converges its gradient vanishes, and the same rounding becomes a larger share of it. That does no harm.
_ROUNDING_GROWTH = 10  # times, of the error's own size
# Under an L1 loss it does not vanish: its signs flip, once the residuals are as small as the rounding.
_CONVERGED = 0.05  # of the first loss

GRADIENT_ROUNDED = Rule(
    "gradient-rounded",
    "Rounding has come to dominate the gradient.",
    what="""Under `compare="full"`, a later look finds the gradient at least 50% from float32's. That is ten times its
        error in the first steps, both as a share of the gradient and in absolute size.""",
    why="""The optimizer then follows noise, while the output's error may still be below 1%. The usual cause is
        attention scores that have grown too large for 16 bits to order.""",
    example='PrecisionGuard(compare="full")  # and a learning rate that rises too far',
    fix="""Lower the learning rate, or bound what has grown, as a norm on queries and keys does. Or compute the named
        module in float32. Then resume from before the growth.""",
    limits="""The default shadow does not follow the backward pass. A gradient that is far off from the first step on
        gives no finding; `precision-hooks compare` shows it. Nor does a run whose loss is below 5% of its first.""",
    applies=lambda run: run.options.compare == "full" and run.uses_16_bits,
)


@HEADROOM.check
def grows_towards_the_limit(fact: Float16Growth, run: Run) -> Findings:
    value, site = fact.largest.value, fact.largest.site
    headroom, growth = FLOAT16.largest / value, value / fact.earlier
    if headroom > _LEAST_HEADROOM or growth < _LEAST_GROWTH or (site.module and run.excludes(site.module)):
        return
    yield HEADROOM.finding(
        f"a float16 activation has reached {value:,.0f} in step {fact.step:,}, and float16 ends at 65,504",
        why="when it overflows, the loss is NaN at every step, and no loss scaler can help",
        fix=either(
            f"use {ask_for(BF16_MIXED if run.weight_dtype == FP32.weight_dtype else BF16_TRUE, run)}",
            "stop the growth, with a norm or with weight decay",
        ),
        at=site,
        evidence=[
            f"it has grown {growth:,.0f}-fold: the largest in step {fact.earlier_step:,} was {fact.earlier:,.0f}"
        ],
        explained_by=lambda cause: cause.rule == HEADROOM.name,
    )


@GRADIENT_ROUNDED.check
def is_mostly_rounding(fact: GradientDrift, run: Run) -> Findings:
    first, now = fact
    error_growth = now.error / first.error
    rounding_growth = error_growth * now.norm / first.norm
    if now.error < _LARGE_GRADIENT_ERROR or error_growth < _ERROR_GROWTH or rounding_growth < _ROUNDING_GROWTH:
        return
    if first.loss is not None and now.loss is not None and 0 <= now.loss < _CONVERGED * first.loss:
        return
    source = now.source
    yield GRADIENT_ROUNDED.finding(
        f"the gradient of step {now.step:,} is {now.error:,.0%} from float32's",
        why="the optimizer follows rounding noise, and the loss stalls or rises",
        fix=either(
            "lower the learning rate, or bound what has grown, as a norm on queries and keys does",
            _compute_in_float32(source.module if source and source.is_guarded else None, run),
        ),
        at=source,
        evidence=[f"in step {first.step:,} it was {first.error:.2%}"],
        explained_by=lambda cause: cause.rule == GRADIENT_ROUNDED.name,
    )


def _compute_in_float32(module: Named | None, run: Run) -> str | None:
    if module is None or not module.name:
        return None
    return in_float32([module.name], run)
