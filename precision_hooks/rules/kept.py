"""The check that `fp32_modules` took."""

from ..facts import Run
from ..facts.kept import Bypass, KeptButLowered
from ..policy.precision import dtype_name
from ..util.names import count
from .base import Findings
from .ignored import IGNORED
from .wording import at, autocast_off, either, inside, name_of


@IGNORED.check
def kept_but_lowered(fact: KeptButLowered, run: Run) -> Findings:
    if all(map(run.excludes, fact.modules)):
        return
    option, dtype = name_of("fp32_modules", run), dtype_name(fact.op.dtype)
    if fact.op.name == "cast":
        what = f"values are cast to {dtype}{inside(fact.op)}, and computed with"
    else:
        what = f"{fact.op.name}{inside(fact.op)} still ran in {dtype}"
    why, cure = _cause_and_fix(fact, run)
    fix = either(cure, f"take it out of {option}")
    model = fact.modules[0].model  # a reference model has the same fault, and that is no second cause
    yield IGNORED.finding(
        f"{option} did not take for {count(len(fact.modules), 'module')}: {what}",
        why=why,
        fix=fix,
        about=fact.modules,
        evidence=at(fact.op.site.line),
        severity="warning",  # the run is no worse than without the option
        explained_by=lambda cause: cause.rule == IGNORED.name and cause.fix == fix and cause.model != model,
    )


def _cause_and_fix(fact: KeptButLowered, run: Run) -> tuple[str, str]:
    if fact.bypass is Bypass.WEIGHT_IS_READ:
        why = "that code reads the module's weight and does not call it; code that does call it now gets other results"
        if fact.setting:
            return why, f"set {fact.setting}"
        return why, f"call the module there, or compute on .float() values, inside {autocast_off(run)}"
    if fact.bypass is Bypass.NO_CASTS:
        return "the module was put in after the guard had added its casts", "convert the model before you guard it"
    if fact.bypass is Bypass.FP8_LAYER:
        why = "an fp8 layer rounds by itself, whatever it is given"
        return (
            why,
            "leave it out of the conversion: with torchao's module_filter_fn, or Accelerate's module_filter_func",
        )
    why = "the option gives a module float32 inputs and no autocast, but this one's own code goes back to fewer bits"
    return why, "remove that cast or autocast block, so that the module computes in the dtype of its input"
