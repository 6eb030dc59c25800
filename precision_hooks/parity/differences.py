"""Whether two float32 runs differ, and if so, whose fault that is: a weight's, or a module's in one of the passes."""

from dataclasses import dataclass, replace

from ..report.parity import BACKWARD, FORWARD, WEIGHTS, Where, figure
from .backward import backward_culprit, differing_leaves
from .calls import MAIN
from .forward import ForwardDifferences, other_integers
from .limits import Limits
from .pairs import Pair, RunPair
from .relations import Kinship
from .weights import WeightDifference, Weights


@dataclass(frozen=True)
class Start:
    """Where a gap starts. The name is empty for the outermost module, and for code outside any."""

    where: Where
    name: str
    evidence: str
    pair: Pair | None = None
    gap: float = 0.0  # where it was first seen in the forward pass


def find_difference(runs: RunPair, weights: Weights, limits: Limits) -> Start | None:
    outputs = {path: gap for path, gap in runs.outputs.items() if gap > limits.of_output(path)}
    choices = runs.unequal_outputs(only_integers=True)
    forward = ForwardDifferences(runs.pairs, limits, outputs_agree=not outputs and not choices)
    has_other_weights = bool(weights.changed or any(weights.alone))
    unexplained = [] if has_other_weights else [pair for pair in forward.undone if not forward.is_harmless(pair)]
    first = unexplained[0] if unexplained else forward.first
    if first is not None:
        start = replace(_forward_start(forward, first), gap=first.gap or 0.0)
    elif outputs or choices:
        path = next(iter(outputs or choices))
        gap = f"is {figure(outputs[path])} apart" if outputs else "has other values"
        agreeing = ", though every module that both call agrees" if runs.modules else ""
        start = Start(FORWARD, "", f"in float32 the {path} {gap}{agreeing}", gap=outputs.get(path, 0.0))
    else:
        leaves = differing_leaves(runs, limits)
        if not leaves:
            return None
        pair, evidence = backward_culprit(runs, limits, leaves, weights.owners)
        for weight in weights.changed:  # the forward pass may have been blind to it
            if pair is not None and weight.owner == pair.name and weight.relation.kinship is Kinship.OTHER_VALUES:
                return Start(WEIGHTS, weight.name, f"it {weight.predicate}", pair)
        return Start(BACKWARD, pair.name if pair else "", f"the forward passes agree; in float32 {evidence}", pair)
    guilty = _guilty_weight(runs, weights, start, limits)
    return Start(WEIGHTS, guilty.name, f"it {guilty.predicate}", start.pair, start.gap) if guilty else start


def _forward_start(forward: ForwardDifferences, first: Pair) -> Start:
    culprit = forward.culprit(first)
    if culprit is not first:
        gaps = forward.input_gaps(first)
        key = max(gaps, key=lambda key: gaps[key])
        given = "its input" if key == MAIN else key
        evidence = f"in float32 {first.name or 'the model'} is called with {given} already {figure(gaps[key])} apart"
        if culprit is None:
            return Start(FORWARD, "", evidence)
        return Start(FORWARD, culprit.name, evidence + _other_positions(forward, culprit), culprit)
    inputs = "its inputs agree and " if first.inputs else ""
    evidence = f"in float32 {inputs}its output is {figure(first.gap)} apart{_other_positions(forward, first)}"
    return Start(FORWARD, first.name, evidence, first)


def _other_positions(forward: ForwardDifferences, pair: Pair) -> str:
    table = forward.other_positions(pair)
    if table is not None:
        return f"; it is given other positions ({other_integers(table)[0]} of {table.name})"
    names = [name for name in other_integers(pair) if name != "input_ids"]  # those differ by any padding
    return f"; it is given other ids or positions ({names[0]})" if names else ""


def is_within(name: str, outer: str) -> bool:
    return not outer or f"{name}.".startswith(f"{outer}.")


def _guilty_weight(runs: RunPair, weights: Weights, start: Start, limits: Limits) -> WeightDifference | None:
    """The first that differs, unless its module has shown that this is only another way to store the same."""
    order = {name: at for at, name in enumerate(dict.fromkeys(pair.name for pair in runs.pairs))}
    agreeing = {name for name, each in runs.modules.items() if each.relative <= limits.of_module(name)}
    called = set(runs.modules)

    def is_guilty(weight: WeightDifference) -> bool:
        if any(is_within(weight.owner, name) for name in agreeing if name):
            return False
        is_layout = weight.relation.kinship is not Kinship.OTHER_VALUES
        if not is_layout and weight.owner in called:
            return order[weight.owner] >= order.get(start.name, 0) or is_within(weight.owner, start.name)
        if weight.is_buffer and weight.relation.kinship in (Kinship.OTHER_SHAPE, Kinship.MISSING):  # a mask or a cache
            return False
        return weight.owner == start.name or (is_within(weight.owner, start.name) and weight.owner not in called)

    missing = [each for side in weights.alone for each in side if each.is_in_shared_module]
    is_restructured = {each.owner for each in weights.alone[0]} & {each.owner for each in weights.alone[1]}
    suspects = [*weights.changed, *(each for each in missing if each.owner not in is_restructured)]
    return min(filter(is_guilty, suspects), key=lambda each: order.get(each.owner, len(order)), default=None)
