"""Rules on damage that never shows in the loss: in choices, in results and in frozen weights."""

import math

import torch

from ..facts import ChangedChoice, FrozenChange, LostMerge, OpCall, RoundedResult, Run, RunningSum
from ..policy.precision import dtype_name
from ..report.text import number, percent
from ..util.names import count
from .base import Findings, Rule, by_model
from .updates import LOST_UPDATES
from .wording import at, describe, dtypes, inside

DECISION = Rule(
    "decision-rounded",
    "Rounding after the last layer changes a choice.",
    what="""16-bit rounding after the last layer changed over a fifth of one line's choices: an order, a top-k, an
        index, a threshold, a clip or a bucket. The guard makes each choice again from a shadow that starts afresh at
        every layer, so the layers' own noise does not count. Where float32's values are all but equal, as in a policy
        ratio of 1, one changed choice is enough.""",
    why="""A choice has no small errors. A bfloat16 sigmoid gives all logits above 6.3 the same score, so a ranking
        loses its best candidates; a policy ratio that should be exactly 1 gets clipped.
        Faulty runs that were rebuilt from public reports changed 56% and 88% of
        their choices. In the sound runs of `make sweep`, no line with 20 or more choices changed over 11%.""",
    example="order = model(candidates).sigmoid().argsort(descending=True)  # under bf16-true",
    fix="Call `.float()` on the layer's result, and keep it in float32 up to the choice.",
    limits="""A few choices must differ by more than chance would explain. A threshold's flips count against its rarer
        outcome, and not where a probability is within 0.01 of one half. A rounding counts only where the value is off
        by a whole 1, so a quantizer that lands on the next step passes, and so do the int16 samples of a signal.
        By default, only some rows of a large tensor are judged.""",
    applies=lambda run: run.uses_16_bits,
)
_REAL_SHARE = 0.2  # of a line's choices. Sound runs stayed below 11%, and faulty ones began at 56%.
_FEWEST_CHANGED = 8
_FEWEST_OF_A_HANDFUL = 3  # where they are a quarter of all

RESULT = Rule(
    "result-rounded",
    "A result loses its variation to 16 bits.",
    what="""A value that a step returns, logs, stores or reads back was rounded after the last layer, by over 7% of its
        own spread. Or it is a 16-bit sum of 32 or more terms that is over 7% off, or a 16-bit total that 128 or more
        evaluation passes have added to (1,024 in float16).""",
    why="""A pressure of 101,000 ± 1,300 is within 0.3% in bfloat16, and moves in steps of 512. Near -600, the sum of a
        sequence's log-probabilities moves in steps of 4, so a DPO margin stays at 0. Faulty runs like the
        pressure's were off by 11% to 42% of their spread, and a sound rollout's cast to bfloat16 by 0.7%.""",
    example="pressure = (model(x) * 1300 + 101_000).float()",
    fix="Call `.float()` before the arithmetic, not after it. Make a total with `dtype=torch.float32`.",
    limits="""The rounded values must lie beyond 4, or beyond 16 after a logarithm, so an untrained classifier passes. A
        factor does not take them there, so shares pass in percent and as counts too. A norm is read for its size, and
        passes unless something is subtracted from it. A single number counts only if the values that it was made from
        lost their spread. Single channels are judged only for results that are made outside the model's inner
        modules.""",
    applies=lambda run: run.uses_16_bits,
)
_LOST_SPREAD = 0.07  # sound runs stayed below 1%, and faulty ones began at 11%
_SUM_FIX = "keep the total in float32: start it with dtype=torch.float32, and call .float() on each term"

FROZEN = Rule(
    "frozen-weights-drift",
    "Frozen 16-bit weights wander by rounding alone.",
    what="""16-bit weights that no optimizer owns have moved by over 0.15% since the first step, and yet too many
        values are exactly as they were: over 1.7 times as many as moved by any one of the four smallest steps. Under a
        real update, no change at all is as common as a change of one step.""",
    why="""Adding an adapter to a bfloat16 weight and subtracting it again rounds twice, and does not give the weight
        back. Done for each rollout, that wears the base model down. In simulated runs of 60 merges and
        unmerges that ratio was 2.4 to 26, and for merges that stay it was 0.7 to 1.5.""",
    example="""
        model.merge_adapter()
        send_to_sampler(model)
        model.unmerge_adapter()
    """,
    fix="Merge into a copy, or save the weights before the merge and copy them back after it.",
    limits="""It comes at a light check, from a 64 by 64 block of up to 64 matrices. Weights that resemble trained ones
        pass, as teachers and averages do. So do weights that became zero, and deliberate changes such as a clamp, which
        move some values far and hardly any by a few steps.""",
    applies=lambda run: run.uses_16_bits,
)
# Values that are as they were, for each that moved by one of the four smallest steps.
_FEWEST_SPARED = 1.7  # a real update stayed below 1.5
_MOST_SPARED = 100  # rounding stayed below 26, and a clamp is above 250
_FEWEST_VALUES = 16
_LEAST_DRIFT = 0.0015  # less than one rounding to bfloat16
_MOST_DRIFT = 0.5  # these are other weights


@DECISION.check
def choice_changed(fact: ChangedChoice, run: Run) -> Findings:
    if not _is_beyond_chance(fact) or (fact.modules and all(map(run.excludes, fact.modules))):
        return
    op, first = fact.op, fact.roundings[0]
    lines = {f"at {call.site.line}" for call in (op, *fact.roundings)}
    name = "the cast to an integer" if op.name == "cast" else op.name
    yield DECISION.finding(
        f"rounding to {dtype_name(first.dtype)} after the last layer changed {percent(fact.changed / fact.total)} of "
        f"the {fact.what} of {name}{inside(op)} ({fact.changed:,.0f} of {fact.total:,.0f})",
        why="the choice differs from float32's, and no loss shows it",
        fix=f"{_cast_before(first)}, and keep float32 up to {name}",
        about=fact.modules,
        evidence=[*at(op.site.line), f"the rounding came in with {describe(first)}"],
        explained_by=lambda cause: (
            cause.rule in ("integers-rounded", "amplified-rounding") and not lines.isdisjoint(cause.evidence)
        ),
    )


@RESULT.check
def spread_lost(fact: RoundedResult, run: Run) -> Findings:
    op, lines = fact.rounding, {f"at {line}" for line in fact.lines}
    if fact.error <= _LOST_SPREAD or (op.site.module and run.excludes(op.site.module)):
        return
    spacing = torch.finfo(op.dtype).eps * 2 ** math.floor(math.log2(fact.size))
    message = f"rounding to {dtype_name(op.dtype)} puts a result off by {percent(fact.error)} of its spread"
    if fact.terms:
        message = f"a sum of {fact.terms:,} terms in {dtype_name(op.dtype)} is {percent(fact.error)} off"
    yield RESULT.finding(
        message,
        why=f"{op.name}{inside(op)} gives values near {number(fact.size)}, where the dtype's are {spacing:g} apart",
        fix=_SUM_FIX if fact.terms else f"{_cast_before(fact.first_rounding)}, and keep the result in float32",
        at=op.site,
        explained_by=lambda cause: (
            cause.rule not in ("non-finite", RESULT.name) and not lines.isdisjoint(cause.evidence)
        ),
    )


@RESULT.check
def total_stalls(fact: RunningSum, run: Run) -> Findings:
    if fact.terms * torch.finfo(fact.op.dtype).eps >= 1:
        yield RESULT.finding(
            f"a total in {dtype_name(fact.op.dtype)} is added to in each of {fact.terms:,} evaluation passes",
            why="once it is that much larger than a term, most of each further term is rounded away",
            fix=_SUM_FIX,
            at=fact.op.site,
        )


@FROZEN.check
def wandered(fact: FrozenChange, run: Run) -> Findings:
    if not _is_from_rounding(fact):
        return
    for tensors in by_model(tensor for tensor in fact.tensors if not run.excludes(tensor)):
        yield FROZEN.finding(
            f"{count(len(tensors), 'frozen tensor')} in {dtypes(t.dtype for t in tensors)} moved by "
            f"{percent(fact.distance)} in {count(fact.steps, 'step')}, by rounding alone",
            why="adding to a 16-bit weight and subtracting again, as in a merge and an unmerge, does not restore it",
            fix="merge into a copy; or save the weights before the merge, and copy them back in place of the unmerge",
            about=tensors,
        )


@LOST_UPDATES.check
def merge_lost(fact: LostMerge, run: Run) -> Findings:
    for tensors in by_model(tensor for tensor in fact.tensors if not run.excludes(tensor)):
        yield LOST_UPDATES.finding(
            f"a merge into {count(len(tensors), 'frozen tensor')} in {dtypes(t.dtype for t in tensors)} left "
            f"{fact.unchanged:.1%} of their values unchanged",
            why="only the smallest weights could hold so small a change",
            fix="call model.float() before the merge, and keep the result in float32; or keep the adapters unmerged",
            about=tensors,
        )


def _is_beyond_chance(fact: ChangedChoice) -> bool:
    if fact.is_noise:
        return fact.changed >= 1
    deviation = math.sqrt(_REAL_SHARE * (1 - _REAL_SHARE) * fact.total)
    fewest = _FEWEST_OF_A_HANDFUL if fact.changed >= fact.values / 4 else _FEWEST_CHANGED
    return fact.changed >= max(_REAL_SHARE * fact.total + 3 * deviation, fewest)


def _is_from_rounding(fact: FrozenChange) -> bool:
    for_each_step = fact.nudged / 4
    fewest = max(_FEWEST_VALUES, _FEWEST_SPARED * for_each_step + math.sqrt(fact.spared))
    return fewest < fact.spared <= _MOST_SPARED * for_each_step and _LEAST_DRIFT < fact.distance < _MOST_DRIFT


def _cast_before(rounding: OpCall) -> str:
    line = rounding.site.line
    if rounding.name == "cast":
        return f"leave out the cast to {dtype_name(rounding.dtype)} at {line}, or use its result throughout"
    return f"call .float() on the input of {rounding.name} at {line}"
