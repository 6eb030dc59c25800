"""The rule on 8-bit values without their scale."""

from ..facts import Named, Run, Site
from ..facts.fp8 import Fp8Cast, Fp8Values, StoredFp8
from ..util.names import count
from .base import Findings, Rule, by_model
from .wording import at

# A scale stretches weights until the largest is at the format's limit, or within a factor of two if it is a power of
# two. Trained weights themselves stay far below a quarter of that: 112 in e4m3.
_FILLS_THE_RANGE = 1 / 4
_LARGEST_SCALE = 1 / 8  # a true one is the largest weight over the limit, so this allows weights of up to 56
_MUCH_FLUSHED = 0.25  # weights with a spread of 0.02, as they are initialised, lose 4% in plain e4m3
_MUCH_SATURATED = 0.05
_UNUSED_RANGE = 1 / 16  # a cast whose result stays below this share of the limit had no scale that fits it

MISSING_SCALE = Rule(
    "missing-fp8-scale",
    "8-bit values are used without the scale that they need.",
    what="""Stored 8-bit weights that fill their format's range go into a matmul, no scale reaches them or its result,
        and that result is as large as they are. Or a cast to 8 bits flushes a quarter of a tensor's values to zero
        while most of the range stays unused, or saturates one value in twenty.""",
    why="""fp8 spans about five orders of magnitude, so each tensor is scaled to fit it. Weights that have lost their
        scale are hundreds of times too large, and a norm further on hides that: the loss is finite, and wrong.""",
    example="""
        model.load_state_dict(fp8_checkpoint, strict=False)  # drops every weight_scale
        y = F.linear(x, self.weight.to(x.dtype))
    """,
    fix="""Load the checkpoint's scales, and multiply by them. Before a cast, divide by `amax / 448` (57,344 for e5m2),
        and multiply the result of the matmul by it.""",
    limits="""Weights that are stored in plain fp8, as in layerwise casting, do not fill the range, and pass. Casts in
        the backward pass are seen only under `compare="full"`. Transformer Engine's kernels and packed 4-bit formats go
        in `not_checked`.""",
    applies=lambda run: run.fp8.is_present,
)


@MISSING_SCALE.check
def lacks_a_scale(fact: Fp8Values, run: Run) -> Findings:
    weights = [each for each in fact.stored if _is_unscaled(each) and not _is_excluded(each.site, run)]
    for modules in _modules_by_model([each.site for each in weights]):
        worst = max(weights, key=lambda each: each.largest_result)
        yield MISSING_SCALE.finding(
            f"the {worst.format} weights of {count(max(1, len(modules)), 'layer')} fill that format's range, "
            "and are used without a scale",
            why="they were stretched to fit fp8, so each layer's result is hundreds of times too large",
            fix="load the checkpoint's scales (such as weight_scale), and multiply the weights or the result by them",
            about=modules,
            evidence=[
                f"weights of up to {worst.largest:g} give results of {worst.largest_result:,.0f}",
                *at(weights[0].site.line),
            ],
        )
    by_line: dict[tuple[str, bool], list[Fp8Cast]] = {}
    for cast in fact.casts:
        if (_saturates(cast) or _flushes(cast)) and not _is_excluded(cast.site, run):
            by_line.setdefault((cast.site.line, _saturates(cast)), []).append(cast)
    for casts in by_line.values():
        yield from _bad_casts(casts)


def _bad_casts(casts: list[Fp8Cast]) -> Findings:
    worst = max(casts, key=lambda cast: max(cast.saturated, cast.flushed))
    what, limit = "gradient" if worst.is_backward else "tensor", f"{worst.format.largest:g}"
    if _saturates(worst):
        problem, why = f"saturates {worst.saturated:.0%} of a {what}", f"{worst.format} ends at {limit}"
    else:
        problem = f"flushes {worst.flushed:.0%} of a {what} to zero"
        why = f"{worst.format} has nothing below {worst.format.smallest:.2g}, and the {what} uses little of its range"
    for modules in _modules_by_model([cast.site for cast in casts]):
        yield MISSING_SCALE.finding(
            f"a cast to {worst.format} {problem}",
            why=why,
            fix=f"divide by scale = x.abs().amax() / {limit} before the cast, and multiply by it afterwards",
            about=modules,
            evidence=[f"the largest value after the cast is {worst.largest:.3g}", *at(worst.site.line)],
        )


def _is_unscaled(stored: StoredFp8) -> bool:
    """A scale may also have been folded into the other operand, and then the result is small."""
    least = _FILLS_THE_RANGE * stored.format.largest
    return stored.largest >= least and stored.smallest_factor > _LARGEST_SCALE and not stored.largest_result < least


def _saturates(cast: Fp8Cast) -> bool:
    return cast.saturated >= _MUCH_SATURATED


def _flushes(cast: Fp8Cast) -> bool:
    """Beside a few very large values, even the best scale flushes the small ones."""
    return cast.flushed >= _MUCH_FLUSHED and cast.largest < _UNUSED_RANGE * cast.format.largest


def _is_excluded(site: Site, run: Run) -> bool:
    return site.module is not None and run.excludes(site.module)


def _modules_by_model(sites: list[Site]) -> list[list[Named]]:
    """One empty group stands for sites that are in no module."""
    modules = dict.fromkeys(site.module for site in sites if site.module is not None)
    return by_model(modules) or ([[]] if sites else [])
