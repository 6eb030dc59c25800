"""Where, in the backward pass, two float32 runs start to differ."""

import statistics
from collections.abc import Mapping, Sequence

from ..report.parity import figure
from .limits import Limits
from .pairs import Pair, RunPair

_ZERO_IN_TRUTH = 1e-6  # of a typical gradient's size: what is left of one that cancels, such as a key's bias


def differing_leaves(runs: RunPair, limits: Limits) -> dict[str, float]:
    """The parameters and arguments whose gradients differ, each with its gap."""
    sizes = [float(each.norms.sum()) for each in runs.gradients.values()]
    floor = _ZERO_IN_TRUTH**2 * statistics.median_low(sizes) if sizes else 0.0
    gaps = {name: each.relative for name, each in runs.gradients.items() if each.squares.sum() > floor}
    return {name: gap for name, gap in gaps.items() if gap > limits.of_leaf(name)}


def backward_order(pairs: Sequence[Pair]) -> list[Pair]:
    """As their backward passes end: a module's after its children's, and after all that ran later."""
    return sorted(pairs, key=lambda pair: -pair.reference[0].start)


def leaves_by_pair(pairs: Sequence[Pair], owners: Mapping[str, Sequence[str]]) -> dict[Pair, list[str]]:
    """A shared weight's gradient is complete only after its earliest use. A module may never be called itself."""
    earliest = {pair.name: pair for pair in backward_order(pairs)}
    found: dict[Pair, list[str]] = {}
    for leaf, modules in owners.items():
        called = [earliest[name] for name in modules if name in earliest]
        name = modules[0]
        while not called and name:
            name = name.rpartition(".")[0]
            called = [earliest[name]] if name in earliest else []
        if called:
            found.setdefault(backward_order(called)[-1], []).append(leaf)
    return found


def backward_culprit(
    runs: RunPair, limits: Limits, leaves: Mapping[str, float], owners: Mapping[str, Sequence[str]]
) -> tuple[Pair | None, str]:
    """The innermost module that gets the same gradient and passes on another, and which gradient that is."""

    def agrees_forward(pair: Pair) -> bool:
        return pair.gap is not None and pair.gap <= limits.of_module(pair.name)

    def gets_another(pair: Pair) -> bool:
        limit = limits.of_module_gradient(pair.name)
        return agrees_forward(pair) and any(each.relative > limit for each in pair.output_gradients)

    def gets_none(pair: Pair) -> bool:
        ours, theirs = ([each.gradient for each in side[0].outputs.values()] for side in (pair.reference, pair.other))
        return any(ours) != any(theirs)

    def has_same_input(pair: Pair, key: str) -> bool:
        return key in pair.inputs and pair.inputs[key].relative <= limits.of_module(pair.name)

    def passes_on_another(pair: Pair) -> str | None:
        for key, each in pair.compare(lambda call: call.passed_back).items():
            if each.relative > limits.of_module_gradient(pair.name) and has_same_input(pair, key):
                return f"the gradient that it passes back is {figure(each.relative)} apart"
        ours, theirs = pair.reference[0].passed_back, pair.other[0].passed_back
        for key, one in ours.items():
            other = theirs.get(key, one)
            if (one is None) != (other is None) and (one or other).values.any():  # type: ignore[union-attr]
                return f"{'the candidate' if other is None else 'the reference'} passes back no gradient"
        return None

    owned = leaves_by_pair(runs.pairs, owners)
    for pair in backward_order(runs.pairs):
        own = [leaf for leaf in owned.get(pair, ()) if leaf in leaves]
        if gets_another(pair) or (own and pair.other and gets_none(pair)):
            around = (each for each in pair.ancestors() if agrees_forward(each) and not gets_another(each))
            return next(around, None), f"the gradient already differs when it reaches {pair.name or 'the model'}"
        if own:
            return pair, f"the gradient of {own[0]} is {figure(leaves[own[0]])} apart"
        evidence = passes_on_another(pair) if agrees_forward(pair) else None
        if evidence:
            return pair, evidence
    name = max(leaves, key=lambda name: leaves[name])
    return None, f"the gradient of {name} is {figure(leaves[name])} apart"
