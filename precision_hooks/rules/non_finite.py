"""The rule on inf and NaN."""

from collections.abc import Iterator

import torch

from ..facts import BadOutput, Halt, NonFinite, Run
from ..policy.precision import BF16_MIXED
from ..util.names import count, summarize
from .base import Findings, Rule
from .wording import ask_for, name_of

NON_FINITE = Rule(
    "non-finite",
    "The loss or the gradients are inf or NaN.",
    severity="error",
    what="""The loss or the gradients are inf or NaN, at any step. The finding gives the first bad step, what went
        first, and the weights, running statistics and optimizer state that have gone bad. In a watched pass, and if the
        fault recurs within four steps, it follows the bad values back to the op that made them, in the backward pass
        too. In any other step it reads what autograd has saved, if the loss is known before the backward pass: on a
        CPU, or with `stop_on_non_finite`. It is an error if the loss is bad in every watched step and so are gradients
        or weights, or with `stop_on_non_finite`. Otherwise it is a warning. In evaluation it reads the outputs of every
        pass.""",
    why="The run cannot learn, and it goes on for hours without failing.",
    example="model.half()(batch)  # an activation above 65,504",
    fix="""Use bfloat16 if float16 overflowed. Otherwise look at the batch, or at the inputs of the named op.
        `stop_on_non_finite=True` stops the run while the weights are still whole.""",
    limits="""A step that a loss scaler skips while the loss is finite passes, and so do values that never reach the
        loss, such as a `-inf` mask. Between checks one early gradient stands for all; a bad one elsewhere shows in the
        next step's loss. On a GPU the news may come after the update, when less can be known. A late batch is seen
        only if it comes from Lightning's or Accelerate's data loader. In the backward pass of a compiled graph that
        holds a collective, no op is named. Saved values show only the region where that is a checkpoint, compiled code
        or a custom Function. `exclude` does not apply.""",
)

FROM_ANOTHER_RANK = "they may have come from another rank, which then says more"
_WENT_FIRST = {
    "batch": "the batch of step {step:,} brought them in",
    "unwatched": "they came in at step {step:,} with the batch, or from code that is not watched",
    "batch or forward": "the batch or the forward pass of step {step:,} went first: the weights were sound",
    "forward": "the forward pass of step {step:,} went first: the weights were sound",
    "backward": "the backward pass of step {step:,} went first: the loss was finite, and the gradients were not",
    "update": "the update of step {before:,} went first: the weights were bad before step {step:,} began",
    "backward or update": "the backward pass or the update of step {before:,} went first: it left the weights bad",
    "weights": "the weights held them before step {step:,}",
    "loss": "the loss of step {step:,} went first, or the update before it",
    "state": "no loss or gradient showed them, so an update or a running average overflowed",
}
_FIXES = {
    "batch": "clean or skip that batch",
    "backward": "look for an infinite slope, as sqrt, log and acos have at their edges, and add an epsilon there",
    "update": "raise the optimizer's eps, or lower its learning rate",
    "backward or update": "lower the learning rate; to tell which, and keep the weights whole, set stop_on_non_finite",
}
_FIXES_BY_OP = {
    (
        "exp",
        "exp2",
        "expm1",
        "sinh",
        "cosh",
    ): "clamp its argument: exp overflows from 88.7 on, and in float16 from 11.1",
    (
        "log",
        "log2",
        "log10",
        "log1p",
        "logit",
    ): "keep its argument off the edge with a clamp, or use log_softmax or logsigmoid",
    ("div", "reciprocal", "rsqrt"): "keep the divisor from zero, with a clamp or an epsilon",
    ("sqrt", "pow", "acos", "asin", "atanh"): "clamp its argument to where the function is defined and finite",
    ("softmax", "log_softmax"): "look for a row whose values are all masked out",
    ("nll_loss", "cross_entropy"): "look for a batch whose labels are all ignored",
    ("mean", "var", "std"): "look for a selection that is empty, or that has one value where a spread needs two",
}


@NON_FINITE.check
def not_finite(fact: NonFinite, run: Run) -> Findings:
    bad = fact.watched.count(False)
    if bad:
        message = f"the loss was inf or NaN in {bad} of {count(len(fact.watched), 'watched step')}"
    else:
        message = f"inf or NaN appeared {'by' if fact.first == 'state' else 'in'} step {fact.step:,}"
    is_ruined = bool(fact.weights or fact.in_gradients)
    module = fact.site.module if fact.site and fact.op else None
    yield NON_FINITE.finding(
        message,
        why="only the logged loss may be wrong, as after a mean over an empty mask"
        if bad and not (is_ruined or fact.in_activations)
        else "such a step trains nothing, or ruins the weights",
        fix=_fix(fact, run),
        about=[*fact.statistics, *([] if module else fact.weights or fact.state)],
        at=fact.site if fact.op else None,
        evidence=_evidence(fact, run),
        severity=None if bad and bad == len(fact.watched) and is_ruined else "warning",
    )


@NON_FINITE.check
def bad_output(fact: BadOutput, run: Run) -> Findings:
    source = (fact.source.name or fact.source.model) if fact.source else "the step"
    op, site = fact.origin[:2] if fact.origin else ("", None)
    came_in = ["they came in with the batch, or from code that is not watched"] if fact.origin else []
    yield NON_FINITE.finding(
        f"the output of {source} was inf or NaN in evaluation pass {fact.number:,}",
        why="whatever is computed from it is wrong",
        fix=_fix(NonFinite(0, "batch" if fact.origin and not op else "forward", op), run),
        about=[fact.source] if fact.source and not op else [],
        at=site if op else None,
        evidence=[f"the first op that made inf or NaN is {op}"] if op else came_in,
        severity="warning",
    )


@NON_FINITE.check
def halted(fact: Halt, run: Run) -> Findings:
    where = f"in {count(len(fact.tensors), 'tensor')}" if fact.tensors else "on another rank"
    if fact.cause == "gradients":
        message = f"the gradients of step {fact.step:,} are inf or NaN {where}, and the update was not made"
    else:
        message = f"the update of step {fact.step:,} made inf or NaN {where}"
    known = fact.known or NonFinite(fact.step, "update")
    module = known.site.module if known.site and known.op else None
    yield NON_FINITE.finding(
        message,
        why="stop_on_non_finite is set" + ("; the weights are still whole" if fact.cause == "gradients" else ""),
        fix=_fix(known, run),
        about=fact.tensors,
        at=known.site._replace(module=None) if known.site and known.op else None,
        evidence=[
            *(_evidence(known, run) if fact.known else ()),
            *([f"in the module {module.name!r}"] if module else []),
        ],
    )


def _evidence(fact: NonFinite, run: Run) -> Iterator[str]:
    if fact.op:
        op = f"the backward pass of {fact.op}" if fact.first == "backward" else fact.op
        yield f"the first op that made inf or NaN is {op}"
    yield _WENT_FIRST[fact.first].format(step=fact.step, before=fact.step - 1)
    if fact.first == "backward" and not fact.op and run.settings.world_size > 1:
        yield FROM_ANOTHER_RANK
    for what, tensors in (
        ("weights", fact.weights),
        ("running statistics", fact.statistics),
        ("optimizer state", fact.state),
    ):
        if tensors:
            yield f"{what} gone bad: {summarize([tensor.name for tensor in tensors], 100)}"


def _fix(fact: NonFinite, run: Run) -> str:
    """Without the op, no cause is guessed."""
    if fact.first in _FIXES:
        fix = _FIXES[fact.first]
    elif fact.first == "state":
        fix = "look at what writes to them: the optimizer's update, or a running average"
    elif not fact.op and (fact.watched or not fact.step):
        fix = "look at the batch, and at the code that is not watched"
    elif fact.op:
        by_op = (text for ops, text in _FIXES_BY_OP.items() if fact.op.strip("_") in ops)
        fix = next(by_op, "look at the values that go into it")
    else:
        fix = "to get the op, resume from a checkpoint with a watch_steps that reaches that step"
        if fact.first in ("unwatched", "batch or forward"):
            fix = f"check the batch; or {fix}"
        if not run.options.stop_on_non_finite and run.settings.device.type != "cpu":
            fix += f", or set {name_of('stop_on_non_finite', run)}"
    if run.precision.compute_dtype == torch.float16 and fact.first != "batch":
        fix = f"float16 ends at 65,504: use {ask_for(BF16_MIXED, run)}; if that does not help, {fix}"
    if (fact.weights or fact.statistics or fact.state) and not fact.watched and "resume" not in fix:
        fix += "; then resume from a checkpoint from before it"
    return fix
