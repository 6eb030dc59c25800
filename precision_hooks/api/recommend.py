"""`recommend_precision`: the cheapest precision, and the fewest float32 modules, that a model needs."""

import math
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import nn

from ..compat.walk import derives_from, entries
from ..errors import PrecisionRuntimeError, PrecisionValueError
from ..facts import Run, Settings
from ..options import Options
from ..policy.devices import parse_device
from ..policy.formats import FLOAT16, is_16_bit
from ..policy.precision import BF16_MIXED, FP8, FP32, SPELLINGS, Precision, parse_precision
from ..report.recommendation import Plan, Recommendation
from .compare import checked_tolerance
from .planning import fp8_layers
from .planning.fp8_search import Fp8Search, layers_for_fp8
from .planning.search import Search
from .planning.setups import Setup, Usage, obstacle, setups_for
from .planning.shares import Tolerances
from .planning.trials import Trials


def recommend_precision(
    model: nn.Module,
    forward: Callable[[], object],
    *,
    tolerance: float | None = None,
    precisions: Iterable[object] = ("bf16-mixed", "16-mixed"),
    gradient_tolerance: float | None = None,
) -> Recommendation:
    """Try each precision with more and more modules in float32, or fewer in fp8, and hold each plan against float32.

    `forward` takes no arguments, enters no autocast, and calls the model. It is called several times, from the same
    random state. `tolerance` is in the unit of `output_error`. With a `gradient_tolerance`, `forward` returns the loss,
    and each plan's backward pass is measured too. The model is left as it was.
    """
    if not isinstance(model, nn.Module):
        raise PrecisionValueError(f"recommend_precision takes a torch.nn.Module, not {type(model).__name__}")
    if isinstance(forward, nn.Module) or not callable(forward):
        raise PrecisionValueError("forward must be a function without arguments, such as `lambda: model(batch)`")
    tolerances = Tolerances(checked_tolerance(tolerance), checked_tolerance(gradient_tolerance, "gradient_tolerance"))
    is_lightnings = derives_from(type(model), "LightningModule")
    devices = (entry.tensor.device for entry in entries(model))
    device = parse_device(next((each for each in devices if each.type not in ("cpu", "meta")), "cpu"))
    settings = Settings(device, casts_model=is_lightnings, is_by_hand=not is_lightnings)
    usage = Usage(Run(Options(), settings), trains=gradient_tolerance is not None)
    spell = _spell_for_lightning if is_lightnings else _spell_for_a_loop
    return recommend(
        model, forward, usage, checked_precisions(precisions), tolerances, spell, with_gradients=usage.trains
    )


def checked_precisions(precisions: Any) -> list[Precision]:
    given = precisions if isinstance(precisions, Iterable) and not isinstance(precisions, str) else [precisions]
    parsed = [parse_precision(each) for each in given]
    usable = [each for each in parsed if isinstance(each, Precision) and (is_16_bit(each.compute_dtype) or each == FP8)]
    if not usable or any(each not in (*usable, FP32) for each in parsed):
        raise PrecisionValueError("the precisions to try are among bf16-mixed, 16-mixed, bf16-true, 16-true and fp8")
    return list(dict.fromkeys(usable))


def recommend(
    model: nn.Module,
    forward: Callable[[], object],
    usage: Usage,
    precisions: list[Precision],
    tolerances: Tolerances,
    spell: Callable[[Plan], str],
    *,
    with_gradients: bool,
    on_run: Callable[[], object] = lambda: None,
) -> Recommendation:
    left_out = {precision: _why_not(precision, usage) for precision in precisions}
    if all(left_out.values()):
        reasons = "; ".join(f"{precision} cannot be tried, since {why}" for precision, why in left_out.items())
        raise PrecisionRuntimeError(f"{reasons}. Or name other precisions, such as bf16-mixed or bf16-true")
    with torch.inference_mode(False):
        trials = Trials(model, forward, usage, with_gradients=with_gradients, on_run=on_run)
        for precision, why in left_out.items():
            if why:
                trials.note(f"{precision} was not tried, since {why}.")
        plans = _find_plans(trials, [precision for precision in precisions if not left_out[precision]], tolerances)
    plans.sort(key=lambda plan: (-plan.fp8_flops, plan.float32_flops))
    if trials.ran_out_of_memory and not any(map(tolerances.allow, plans)):
        raise PrecisionRuntimeError(
            "memory ran out before a plan that will do was found; try a smaller batch, or shorter sequences"
        )
    not_run = Plan(str(FP32), [], math.inf, 1.0, cast=trials.float32_setup.line)
    plans.append(trials.in_float32.plan if trials.in_float32 else not_run)
    best = next(filter(tolerances.allow, plans), plans[-1])
    notes = (*trials.notes, *_caveats(best, model, usage))
    return Recommendation(plans, best, trials.unit, tolerances.output, spell(best), notes, tolerances.gradient)


def _why_not(precision: Precision, usage: Usage) -> str | None:
    return obstacle(precision, usage) or (fp8_layers.why_no_torchao() if precision == FP8 else None)


def _find_plans(trials: Trials, precisions: list[Precision], tolerances: Tolerances) -> list[Plan]:
    """fp8 runs under bf16-mixed, so its search starts from a plan in that."""
    if FP8 in precisions and trials.flops and not layers_for_fp8(trials, []):
        why = fp8_layers.why_none_converts(trials.model, (name for name, _ in trials.flops.most_common()))
        if precisions == [FP8]:
            raise PrecisionValueError(f"fp8 cannot be tried for this model, since {why}")
        trials.note(f"fp8 was not tried, since {why}.")
        precisions = [precision for precision in precisions if precision != FP8]
    plans: list[Plan] = []
    for precision in dict.fromkeys(BF16_MIXED if each == FP8 else each for each in precisions):
        found = _search(trials, precision, tolerances, goes_on=precision in precisions)
        plans += _unbeaten([plan for plan, _ in found])
        if FP8 in precisions and precision == BF16_MIXED and found:
            base, setup = next((each for each in found if tolerances.allow(each[0])), found[0])
            if layers := layers_for_fp8(trials, base.fp32_modules):
                plans += _unbeaten(list(Fp8Search(trials, setup, base, tolerances).plans(layers)))
    return plans


def _search(trials: Trials, precision: Precision, tolerances: Tolerances, *, goes_on: bool) -> list[tuple[Plan, Setup]]:
    """The weights are cast only if no plan will do without that."""
    found: list[tuple[Plan, Setup]] = []
    for setup in setups_for(precision, trials.model, trials.usage):
        plans = list(Search(trials, setup, tolerances).plans(goes_on=goes_on))
        if not plans and (fallback := setup.fallback(trials.model)):
            setup, plans = fallback, list(Search(trials, fallback, tolerances).plans(goes_on=goes_on))
        found += [(plan, setup) for plan in plans]
        if trials.ran_out_of_memory or any(tolerances.allow(plan) for plan, _ in found):
            break
    return found


def _unbeaten(plans: list[Plan]) -> list[Plan]:
    """Less those that another is as cheap and as exact as. Of two equal ones, the first stays."""

    def beats(one: Plan, other: Plan) -> bool:
        is_as_cheap = one.float32_flops <= other.float32_flops and one.fp8_flops >= other.fp8_flops
        is_as_exact = one.error <= other.error and (one.gradient_error or 0) <= (other.gradient_error or 0)
        is_as_simple = (not one.cast or one.cast == other.cast) and bool(one.fp32_modules) <= bool(other.fp32_modules)
        return is_as_cheap and is_as_exact and is_as_simple and one.suffices(None) >= other.suffices(None)

    kept: list[Plan] = []
    for plan in plans:
        if not any(beats(other, plan) for other in kept):
            kept = [*(other for other in kept if not beats(plan, other)), plan]
    return kept


def _caveats(best: Plan, model: nn.Module, usage: Usage) -> Iterable[str]:
    if (best.largest or 0) > FLOAT16.largest / 2:
        yield "The best plan uses over half of float16's range, so an overflow may do harm on another batch."
    precision = SPELLINGS[best.precision]
    is_true = is_16_bit(precision.weight_dtype) and precision != FP8
    could_train = any(weight.requires_grad and is_16_bit(weight.dtype) for weight in model.parameters())
    if is_true and usage.trains:
        yield "Small updates to 16-bit weights round away. No plan's figures show that, but a guarded run does."
    elif could_train and not (is_true or best.cast or usage.trains or usage.precision):
        yield "The weights stay in 16 bits. To train them, call model.float() first, and ask again."


def _spell_for_lightning(plan: Plan) -> str:
    if plan.precision == str(FP8):  # Lightning's own fp8 is Transformer Engine's
        options = _as_arguments(plan.options | {"precision": str(BF16_MIXED)})
        return plan.after_cast(f"the conversion below, and Trainer(callbacks=[PrecisionGuard({options})])")
    return plan.after_cast(f"Trainer(callbacks=[PrecisionGuard({_as_arguments(plan.options)})])")


def _spell_for_a_loop(plan: Plan) -> str:
    precision, guard = SPELLINGS[plan.precision], f"guard_model(model, {_as_arguments(plan.options)})"
    if precision == FP8:
        return plan.after_cast(f"the conversion below, {guard}, and torch.autocast with torch.bfloat16")
    if precision.compute_dtype != precision.weight_dtype:
        return plan.after_cast(f"{guard}, and torch.autocast with {precision.compute_dtype}")
    return plan.after_cast(guard)


def _as_arguments(options: dict[str, Any]) -> str:
    return ", ".join(f"{name}={value!r}" for name, value in options.items())
