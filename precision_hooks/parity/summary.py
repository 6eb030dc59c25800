"""From the runs of a comparison to the `Parity` that the user reads."""

from collections.abc import Iterator

from ..compat.walk import registered
from ..report.parity import DIFFERENT, WEIGHTS, Gaps, Parity
from ..report.text import NATS, RELATIVE
from ..util.names import count, summarize
from .comparison import ImplementationRuns, Judgement
from .limits import SAME
from .names import Renames
from .pairs import RunPair
from .relations import Kinship
from .rows import RowDistances
from .settings import other_settings

_KERNEL_ROUNDING = 0.01  # the most that a cast inside a kernel makes of a gap
_MOST_SETTINGS = 3
_BLUNT = 10  # times the usual limit, from which the user is told that it was raised


def summarize_runs(runs: ImplementationRuns, judgement: Judgement, renames: Renames) -> Parity:
    columns = [runs.real, runs.float32, *(runs.errors or (None, None))]
    start = judgement.start

    def gaps(tables: list[dict[str, RowDistances]], name: str) -> Gaps:
        return Gaps(*(table[name].relative if name in table else None for table in tables))

    modules = [each.modules if each else {} for each in columns]
    leaves = [each.gradients if each else {} for each in columns]
    totals = [RowDistances.joined(each.values()) for each in leaves]
    kinds = {name: type(module).__name__ for module, name in runs.names.reference.items()}
    weights = [
        *runs.weights.differences,
        *(each for side in runs.weights.alone for each in side if each.is_in_shared_module),
    ]
    return Parity(
        *(each.figure if each else None for each in columns),
        verdict=judgement.verdict,
        where=start.where if start else None,
        first=start.name if start else None,
        first_kind=kinds.get(start.name, "") if start else "",
        evidence=start.evidence if start else "",
        unit=NATS if runs.logits else RELATIVE,
        modules={name: gaps(modules, name) for name in modules[0]},
        gradient=Gaps(*(each.relative if each else None for each in totals)) if runs.has_backward else None,
        gradients={name: gaps(leaves, name) for name in leaves[0] | leaves[1]},
        weights={each.name: each.relation.words.removeprefix("is ") for each in weights},
        remarks=(*runs.remarks, *_settings_at_the_start(runs, judgement)),
        not_checked=list(_not_checked(runs, judgement, renames)),
    )


def _settings_at_the_start(runs: ImplementationRuns, judgement: Judgement) -> list[str]:
    start = judgement.start
    if start is None or start.where == WEIGHTS:
        return []
    return [f"{each}." for each in other_settings(runs.names) if each.module == start.name][:_MOST_SETTINGS]


def _idle_settings(runs: ImplementationRuns) -> Iterator[str]:
    """A wrong epsilon, say, may be too small to show beside this input's activations."""
    numbers = [each for each in other_settings(runs.names) if isinstance(each.reference, float)]
    if numbers:
        more = f" (and {count(len(numbers) - 1, 'more such setting')})" if len(numbers) > 1 else ""
        yield _whether_it_matters(f"{numbers[0]}{more}", runs)


def _whether_it_matters(difference: str, runs: ImplementationRuns) -> str:
    if runs.float32 is None:
        return f"whether it matters that {difference}"
    return f"other inputs: on this one it makes no difference that {difference}"


def _not_checked(runs: ImplementationRuns, judgement: Judgement, renames: Renames) -> Iterator[str]:
    if runs.float32 is None:
        basis = "errors" if runs.errors else "gap"
        consequence = f"So the verdict is from the {basis} alone, and a small bug could hide below that"
        yield ". ".join([*runs.unproved, consequence])
    elif judgement.verdict == DIFFERENT:
        yield from _doubts(runs.float32)
    if not runs.has_backward:
        whose = "the candidate's output" if runs.real.reference.run.seeded else "the output"
        yield f"the backward pass, since {whose} does not require grad"
    if runs.real.figure is None:
        yield "the output, which is not finite in the reference"
    yield from _unmatched(runs, renames)
    yield from _about_weights(runs, judgement)
    if judgement.verdict != DIFFERENT:
        yield from _idle_settings(runs)
    limit = max((runs.limits.of_output(path) for path in runs.real.reference.run.outputs), default=SAME)
    if judgement.verdict != DIFFERENT and limit > _BLUNT * SAME:
        yield f"gaps below {limit:.0e}, since the reference amplifies float32's own rounding to near that"
    if runs.real.reference.run.shared_arguments:
        yield f"{', '.join(runs.real.reference.run.shared_arguments)} could not be copied, so all runs shared it"


def _doubts(float32: RunPair) -> Iterator[str]:
    kernels = [*float32.other.run.kernels, *float32.reference.run.kernels]
    gaps = [*float32.outputs.values(), *(each.relative for each in float32.gradients.values())]
    if kernels and max(gaps, default=0.0) < _KERNEL_ROUNDING:
        names = summarize(list(dict.fromkeys(kernels)), 100)
        yield f"the inside of {names}: a kernel that rounds to 16 bits or TF32 by itself would also differ by this much"


def _unmatched(runs: ImplementationRuns, renames: Renames) -> Iterator[str]:
    names, compared = runs.names, runs.real.modules
    known = list(names.reference.values())
    known += [f"{name}.{key}".lstrip(".") for module, name in names.reference.items() for key, *_ in registered(module)]
    for pattern, _ in renames:
        if not any(map(pattern.search, known)):
            yield f"the pattern {pattern.pattern!r} in `names` matches nothing in the reference"
    if any(side.is_compiled for side in runs.sides):
        yield "the modules inside compiled code, one by one: it is compared by its outputs and gradients"
        return
    for label, run, own, shared in (
        ("reference", runs.real.reference.run, names.reference, names.reference),
        ("candidate", runs.real.other.run, names.candidates_own, names.candidate),
    ):
        called = {call.module for call in run.calls if call.outputs and call.module in own}
        left = [
            name for module, name in own.items() if name and module in called and shared.get(module) not in compared
        ]
        if left:
            share = f"{len(left):,} of the {label}'s {count(len(called), 'module')}"
            yield f"{share}, with no counterpart that gives the same shapes: {summarize(left, 110)}"


def _about_weights(runs: ImplementationRuns, judgement: Judgement) -> Iterator[str]:
    weights = runs.weights
    for label, side in zip(("reference", "candidate"), weights.alone, strict=True):
        names = [each.name for each in side if not each.is_buffer]
        if names:
            yield f"{count(len(names), 'weight')} that only the {label} has: {summarize(names, 110)}"
    unreadable = [each.name for each in weights.differences if each.relation.kinship is Kinship.UNREADABLE]
    if unreadable:
        yield f"{count(len(unreadable), 'weight')} whose values cannot be read: {summarize(unreadable, 110)}"
    changed = [each.name for each in weights.changed if not each.relation.is_cast_at_most]
    if changed and judgement.verdict != DIFFERENT:
        yield _whether_it_matters(f"{summarize(changed, 110)} {'differs' if len(changed) == 1 else 'differ'}", runs)
    if weights.frozen_on_one_side and runs.has_backward:
        yield f"the gradients of {summarize(weights.frozen_on_one_side, 110)}, which only one side trains"
