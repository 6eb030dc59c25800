"""How findings speak of layers that are not in fp8, and of the way to convert them."""

from collections import Counter
from collections.abc import Mapping, Sequence

from ..facts import LayerWork, Run
from ..policy.fp8 import has_fp8_library
from ..policy.precision import FP8
from ..util.names import summarize
from .wording import either, name_of, pass_option

_MOST_REASONS = 4


def in_words(shares: Mapping[str, float]) -> str:
    """Less those that round to 0%."""
    return " and ".join(f"{share:.0%} in {name}" for name, share in shares.items() if share >= 0.005)


def is_converted_by_accelerate(run: Run) -> bool:
    return not run.settings.casts_model and any(request.precision == FP8 for request in run.settings.requests)


def left_out(layers: Sequence[LayerWork], total: int) -> list[str]:
    """A line for each reason, with the largest share of the `total` FLOPs first."""
    by_reason: dict[str, list[LayerWork]] = {}
    for layer in layers:
        unconverted = "it is a first or last layer" if layer.is_first_or_last else "it was not converted"
        by_reason.setdefault(layer.obstacle.reason if layer.obstacle else unconverted, []).append(layer)
    shares = {reason: sum(layer.flops for layer in group) / max(1, total) for reason, group in by_reason.items()}
    lines = []
    for reason in sorted(shares, key=shares.__getitem__, reverse=True)[:_MOST_REASONS]:
        names = summarize([layer.module.name or "the model itself" for layer in by_reason[reason]], 120)
        lines.append(f"{shares[reason]:.0%} of the work is in {names}: {reason}")
    return lines


def how_to_convert(layers: Sequence[LayerWork], run: Run, *, has_some: bool = False) -> str:
    """The fix for these layers, which are not in fp8. `has_some`: others are."""
    work: Counter[str] = Counter()
    for layer in layers:
        work[layer.obstacle.cure if layer.obstacle else _convert(run, has_some=has_some)] += layer.flops
    convert = next((cure for cure, _ in work.most_common() if cure), None)
    if has_some:
        patterns = sorted({layer.module.name.rpartition(".")[2] for layer in layers})
        is_short = len(patterns) <= _MOST_REASONS and all(map(str.isidentifier, patterns))
        accept = pass_option("exclude", patterns, run) if is_short else f"name them in {name_of('exclude', run)}"
        return either(convert, f"if you mean it, {accept}")
    if run.options.precision == FP8:
        return either(convert, f"drop the guard's {name_of('precision', run)} option")
    return either(convert, "ask for bf16 in place of fp8")


def _convert(run: Run, *, has_some: bool) -> str:
    """For layers that nothing keeps out of fp8."""
    if is_converted_by_accelerate(run) and not run.settings.wording.builds_accelerator:
        return (
            "ask for bf16, and call torchao.float8.convert_to_float8_training before the trainer is built, "
            "with a module_filter_fn that returns True for these layers"
        )
    if is_converted_by_accelerate(run):
        return "give Accelerator an AORecipeKwargs(module_filter_func=...) that returns True for these layers"
    if has_some:
        return "give convert_to_float8_training a module_filter_fn that returns True for these layers"
    call = "call torchao.float8.convert_to_float8_training(model) before the optimizer is built"
    return call if has_fp8_library() else f"pip install torchao, and {call}"
