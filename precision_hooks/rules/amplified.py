"""Rules on what the float32 shadow measured."""

from collections.abc import Iterable

from ..facts import Amplification, HiddenOverflow, Named, NonFiniteLoss, OpCall, Region, Run
from ..policy.formats import is_8_bit, is_16_bit, is_low_precision
from ..policy.precision import BF16_MIXED, dtype_name
from ..report import Finding
from ..report.text import percent
from ..util.patterns import suggest_modules
from .base import Findings, Rule
from .non_finite import NON_FINITE
from .own_casts import casts_down_by_itself
from .wording import ask_for, at, autocast_off, describe, dtypes, either, in_float32, inside

AMPLIFIED_ROUNDING = Rule(
    "amplified-rounding",
    "An op turns 16-bit rounding into a large error.",
    what="An op turned ordinary 16-bit rounding into a large error, and it reaches the loss or a result.",
    why="""bfloat16 keeps under three digits. That is enough for a matmul, but the cosine of 1,000 needs more, and so
        does a divisor that is the difference of two large numbers. The loss stays finite and looks normal. The guard
        runs each op again on float32 shadows, and looks for a result that is over 10% off, and over 8 times as far off
        as its inputs. Behind an 8-bit layer, where a few percent are ordinary, it must be over 50% off.""",
    example="embedding = (timesteps.to(torch.bfloat16).float()[:, None] * frequencies).cos()",
    fix="""Keep the value in float32 from where the rounding came in up to the op. Where both lie in one module, name
        it in `fp32_modules`.""",
    limits="""Differences and means are far off in sound runs too, so they count only if the result goes on into a
        division, a logarithm or another op that needs its digits. Errors that build up slowly and other
        libraries' kernels are not judged. By default only the forward pass is shadowed, and of large tensors only some
        rows; see [Comparing with float32](compare.md).""",
    applies=lambda run: run.uses_16_bits,
)

_MOST_SOURCES = 3  # that a finding names

HIDDEN_OVERFLOW = Rule(
    "hidden-overflow",
    "An overflow is turned into wrong finite values.",
    what="""A 16-bit op made inf or NaN from finite values, where float32 would not have, and a later op turned them
        into wrong finite values that reach the loss or a result, or that end the step with an exception.""",
    why="""`nan_to_num`, a clamp, a division or a cast to an integer hides the overflow from the loss and from the loss
        scaler. The model then trains on zeros or on clipped values.""",
    example="latents = vae.half().encode(images.half()).nan_to_num(0.0)",
    fix="Run that part in float32, or in bfloat16, which has float32's range.",
    limits="""A mask that overflows to `-inf` does not count, nor an inf that does no harm, as in `tanh(inf)`.
        Only watched passes are shadowed, so an overflow that comes and goes between them is not seen.""",
    applies=lambda run: run.uses_16_bits,
)


@AMPLIFIED_ROUNDING.check
def rounding_was_amplified(fact: Amplification, run: Run) -> Findings:
    if _is_excluded(fact.modules, run):
        return
    op, kinds = fact.op, dtypes(call.dtype for call in fact.roundings if is_low_precision(call.dtype)) or "16-bit"
    onward = f", and {fact.feeds.name} then amplifies that error" if fact.feeds else ""
    sources = [f"the rounding came in with {describe(call)}" for call in fact.roundings[:_MOST_SOURCES]]
    lines = {f"at {call.site.line}" for call in (op, *fact.roundings)}

    def is_same_cause(cause: Finding) -> bool:
        if cause.rule == "input-rounded":
            return fact.is_from_batch
        if cause.rule == "missing-fp8-scale":
            return op.name == "cast" and is_8_bit(op.dtype)
        if cause.rule == "integers-rounded":
            return not lines.isdisjoint(cause.evidence)
        return False

    yield AMPLIFIED_ROUNDING.finding(
        f"{op.name}{inside(op)} turned an error of {percent(fact.before)} into {percent(fact.after)}{onward}",
        why=f"{kinds} had rounded away the digits that the result depends on, and the error reaches the loss",
        fix=_keep_the_digits(fact, run),
        about=fact.modules,
        evidence=[*at(op.site.line), *sources],
        explained_by=is_same_cause,
    )


@HIDDEN_OVERFLOW.check
def overflow_was_hidden(fact: HiddenOverflow, run: Run) -> Findings:
    if _is_excluded(fact.modules, run):
        return
    op, hider = fact.op, fact.hidden_by
    share = "" if fact.share is None else f" in {percent(fact.share)} of its values"
    result = "wrong" if fact.after is None else f"{percent(fact.after)} off"
    hidden_by = f"the cast to {dtype_name(hider.dtype)}" if hider.name == "cast" else hider.name
    yield HIDDEN_OVERFLOW.finding(
        f"{op.name}{inside(op)} gave inf or NaN in {dtype_name(op.dtype)}{share}, and {hidden_by} hid it",
        why=f"what goes on from there is finite and {result}; float32 would not have overflowed",
        fix=_widen(op, fact.region, fact.is_cast, run),
        about=fact.modules,
        evidence=[*at(op.site.line), f"hidden by {describe(hider)}"],
    )


@NON_FINITE.check
def overflow_reached_the_loss(fact: NonFiniteLoss, run: Run) -> Findings:
    op = fact.op
    yield NON_FINITE.finding(
        f"{op.name}{inside(op)} gave inf or NaN in {dtype_name(op.dtype)}, and it reaches the loss",
        why="float32 would not have overflowed",
        fix=_widen(op, fact.region, False, run),
        at=op.site,
    )


def _is_excluded(modules: Iterable[Named], run: Run) -> bool:
    return bool(modules) and all(map(run.excludes, modules))


def _keep_the_digits(fact: Amplification, run: Run) -> str:
    calls = [_by_autocast(call) if call.name == "cast" and call not in fact.casts else call for call in fact.roundings]
    option = None if casts_down_by_itself(calls) else _option(fact.region, run)
    first, last = fact.roundings[0], fact.op.name
    if fact.casts:
        lines = " and ".join(dict.fromkeys(call.site.line for call in fact.casts))
        return either(option, f"keep the value in float32 from {lines} up to {last}, and cast only the result")
    if first.site.module and first.site.module.name and first.site.module != fact.op.site.module:
        span = f"{first.site.module.name}, and what follows it up to {last},"
    elif first.site.line != fact.op.site.line:
        span = f"the code from {first.site.line} to {fact.op.site.line}"
    else:
        span = last if first == fact.op else "that line"
    return either(option, f"compute {span} on .float() values, inside {autocast_off(run)}")


def _by_autocast(cast: OpCall) -> OpCall:
    return cast._replace(name="autocast")


def _widen(op: OpCall, region: Region | None, is_cast: bool, run: Run) -> str:
    way = ask_for(BF16_MIXED, run) if run.is_sharded else "bfloat16"
    other = f"use {way}, which has float32's range" if dtype_name(op.dtype) == "float16" else None
    module = op.site.module
    if module and not op.site.is_guarded:
        return either(f"keep {module.model} and its input in float32, and call it inside {autocast_off(run)}", other)
    option = None if casts_down_by_itself([op]) else _option(region, run, is_overflow=True)
    if is_cast:
        return either(option, f"keep the value in float32 at {op.site.line}, inside {autocast_off(run)}", other)
    return either(option, f"compute {op.name} at {op.site.line} on .float() values, inside {autocast_off(run)}", other)


def _option(region: Region | None, run: Run, *, is_overflow: bool = False) -> str | None:
    if region is None:
        return None
    names = region.cure(is_true=is_16_bit(run.weight_dtype), is_overflow=is_overflow)
    patterns = suggest_modules(names, region.all_names)
    is_applied = all(run.options.fp32_modules.match_module([name]) for name in names)
    return in_float32(patterns, run) if patterns and not is_applied else None
