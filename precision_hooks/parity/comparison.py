"""The runs of a comparison, in their order, and the verdict.

Four runs are always made: each side as it is, and each in float32. Only a pair that seems to differ gets more, which
rule out all else that could look so: a function that does not repeat itself, a tie, and float32's own rounding.
"""

import math
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, suppress
from typing import Any, NamedTuple

from ..compat.walk import holds_integer_weights
from ..errors import PrecisionValueError
from ..float32 import NoFloat32Run
from ..report.parity import BACKWARD, DIFFERENT, IDENTICAL, LESS_EXACT, ROUNDING, WEIGHTS, Verdict
from ..report.text import percent
from ..util.names import count
from .differences import Start, find_difference, is_within
from .exactness import Errors
from .limits import MOST_LIMIT, SAME, Limits
from .modes import Nudges
from .names import ModuleNames, Renames
from .pairs import NamedRun, RunPair
from .relations import WORST_QUANTIZATION
from .rows import RowMatcher
from .runs import Implementation, RunRecord
from .ties import SettledTies, SoftReluGradients
from .weights import Weights

_UNREPEATABLE = 0.1  # of the gap between the two sides: what one side may differ from itself by
_ONE_RELU = 0.03  # the most that a ReLU's tie moves a gradient by, in a model large enough to have one
_UNRELATED = 0.5  # two weights that are further apart were meant to be stored in other ways
_A_CAST_EXPLAINS = 4  # times the format's roundoff

Modes = Callable[[], list[AbstractContextManager[Any]]]


class Judgement(NamedTuple):
    verdict: Verdict
    start: Start | None = None


class ImplementationRuns:
    """Making it runs the four runs. `judge` may run more."""

    def __init__(
        self, reference: Implementation, candidate: Implementation, renames: Renames, on_run: Callable[[str], object]
    ) -> None:
        self.sides, self._on_run, self._matcher = (reference, candidate), on_run, RowMatcher()
        self.remarks: list[str] = []
        self.unproved: list[str] = []  # why there are no two float32 runs to compare
        on_run("the reference")
        ours = reference.run_for_real()
        candidate.follow(reference)
        on_run("the candidate")
        theirs = candidate.run_for_real()
        self.has_backward = bool(theirs.seeded)
        self.names = ModuleNames.match(reference.roots, candidate.roots, renames)
        self.weights = Weights(reference, candidate, self.names, renames)
        self.logits = _logits_among(ours)
        self.real = self._pair(self._named(0, ours, is_first=True), self._named(1, theirs, is_first=True))
        self._ties = SettledTies(only_counts=True)
        self._eager = [self._float32_run(side) for side in (0, 1)]
        exact = [self._compiled_float32_run(side) if each else None for side, each in enumerate(self._eager)]
        self.float32 = self._pair(exact[0], exact[1]) if exact[0] and exact[1] else None
        self.limits = Limits()
        own = [exact[side] or self._eager[side] for side in (0, 1)]
        yardsticks = own[0] or own[1], own[1] or own[0]
        self.errors: tuple[RunPair, RunPair] | None = None
        if yardsticks[0] and yardsticks[1]:
            self.errors = self._pair(yardsticks[0], self.real.reference), self._pair(yardsticks[1], self.real.other)

    def judge(self) -> Judgement:
        start = self._difference_in_float32()
        if start is not None and (judgement := self._judge_quantized(start)):
            return judgement
        if start is not None and self._may_be_a_cast(start):
            self._give_up_float32(start, "stored in another form and in 16 bits")
            start = None
        judgement = Judgement(DIFFERENT, start) if start else self._judge_by_errors()
        if judgement.start is not None:
            self._check_draws(judgement.start)
            if start is None and self.float32 is None:
                self._check_repeatable(self.real, (0, 1), lambda side: side.run_for_real(backward=False))
        return judgement

    def _judge_quantized(self, start: Start) -> Judgement | None:
        """A layer that rounds to integers does so in float32 too. That is no bug, within what four bits explain."""
        pair = start.pair
        if pair is None or not pair.other or start.where == BACKWARD or (pair.gap or 0) > WORST_QUANTIZATION:
            return None
        in_reference, in_candidate = (holds_integer_weights(calls[0].module) for calls in (pair.reference, pair.other))
        if in_reference == in_candidate or (in_reference and _output_gap(self.real) > WORST_QUANTIZATION):
            return None
        if in_reference:
            self.unproved.append(_other_weights(start, "quantized in the reference"))
            self.float32 = None
            return Judgement(ROUNDING)
        self._give_up_float32(start, "quantized")
        evidence = f"it is quantized, which moves the layer's output by {percent(pair.gap or 0)}"
        return Judgement(LESS_EXACT, Start(WEIGHTS, f"{pair.name}.weight".lstrip("."), evidence))

    def _give_up_float32(self, start: Start, how_stored: str) -> None:
        """The candidate's error is then from the reference's float32 run."""
        self.unproved.append(_other_weights(start, how_stored))
        self.float32 = None
        self.errors = self.errors and (self.errors[0], self._pair(self.errors[0].reference, self.real.other))

    def _difference_in_float32(self) -> Start | None:
        is_compiled = any(side.is_compiled for side in self.sides)
        in_compiled_code = is_compiled and self.float32 and find_difference(self.float32, self.weights, self.limits)
        if is_compiled and self.float32 and not in_compiled_code:
            return None
        if not (self._eager[0] and self._eager[1]):
            return None
        runs = self._pair(self._eager[0], self._eager[1]) if is_compiled or not self.float32 else self.float32
        start, runs = self._confirmed_difference(runs)
        if start is not None or not is_compiled:  # the source differs, and its eager run shows more of the inside
            self.float32 = runs
            return start
        if self.float32 is None:
            return None
        with suppress(NoFloat32Run):
            self.limits = Limits(self._noise(runs, list, backward=self.has_backward))
        start = find_difference(self.float32, self.weights, self.limits)
        if start is not None:
            self.remarks.append("Run eagerly, the two agree: the difference is made by compiling.")
        return start

    def _confirmed_difference(self, runs: RunPair) -> tuple[Start | None, RunPair]:
        """And the runs that it was judged by."""
        start = find_difference(runs, self.weights, self.limits)
        modes: Modes = list
        with suppress(NoFloat32Run):  # one of the further runs cannot be made, so the first four stand
            if start is not None and start.where != BACKWARD and self._ties.ties:
                self._check_repeatable(runs, (0, 1), Implementation.outputs_in_float32)
                modes = _settle_ties
                runs = self._run_both_again(modes)
                start = find_difference(runs, self.weights, self.limits)
                if start is None:
                    self.remarks.append("A tie between scores falls the other way; with ties settled they agree.")
            if start is not None and start.where != BACKWARD:
                self._rule_out_noise(runs, modes, start)
                start = find_difference(runs, self.weights, self.limits)
            if start is not None and start.where == BACKWARD:
                self.limits = Limits(self._noise(runs, modes, backward=True))
                start = find_difference(runs, self.weights, self.limits)
            if start is not None and start.where == BACKWARD and self._may_be_a_relus_tie(runs):
                softened = self._run_both_again(lambda: [*modes(), SoftReluGradients()])
                if find_difference(softened, self.weights, self.limits) is None:
                    self.remarks.append("A ReLU's input falls on the other side of zero; apart from that they agree.")
                    return None, softened
        return start, runs

    def _judge_by_errors(self) -> Judgement:
        has_equal_gradients = not any(each.squares.any() for each in self.real.gradients.values())
        if has_equal_gradients and not self.real.unequal_outputs():
            return Judgement(IDENTICAL)
        formats = self.sides[0].coarsest_format, self.sides[1].coarsest_format
        makes_choices = any(side.makes_choices for side in self.sides)
        if self.errors is None:  # the reference's real run is all that there is to measure by
            errors = Errors(
                self._pair(self.real.reference, self.real.reference), self.real, formats, self.weights.owners
            )
        else:
            errors = Errors(*self.errors, formats, self.weights.owners)
        start = errors.beyond_rounding(by_typical_row=makes_choices) if self.float32 is None else None
        if start is None and self.errors is not None and self._eager[0] is None:  # the reference may be the one
            start = Errors(*self.errors[::-1], formats, self.weights.owners).beyond_rounding(
                by_typical_row=makes_choices
            )
            start = start and Start(start.where, start.name, "the reference is far from the candidate's float32 run")
        if start is not None:
            return Judgement(DIFFERENT, self._or_a_weight(start))
        if self.errors is None:
            return Judgement(ROUNDING)
        start = errors.less_exact()
        if start is None:
            return Judgement(ROUNDING)
        if self.float32 is None and not all(self._eager) and self._or_a_weight(start) is not start:
            return Judgement(DIFFERENT, self._or_a_weight(start))
        if self.weights.rounded:
            order = {pair.name: at for at, pair in reversed(list(enumerate(self.real.pairs)))}
            inside = [each for each in self.weights.rounded if is_within(each.owner, start.name) and start.name]
            first = min(inside or self.weights.rounded, key=lambda each: order.get(each.owner, len(order)))
            return Judgement(LESS_EXACT, Start(WEIGHTS, first.name, f"it is {first.relation.words}"))
        if makes_choices and formats[1].roundoff <= formats[0].roundoff and errors.is_by_chance_choices():
            self.remarks.append(
                "Rounding changes a few rows' choices, which may happen to either; the rest is as exact."
            )
            return Judgement(ROUNDING)
        return Judgement(LESS_EXACT, start)

    def _or_a_weight(self, start: Start) -> Start:
        inside = [each for each in self.weights.changed if is_within(each.owner, start.name) and each.relation.gap]
        if not inside or start.where == BACKWARD:
            return start
        return Start(WEIGHTS, inside[0].name, f"it {inside[0].predicate}")

    def _may_be_a_cast(self, start: Start) -> bool:
        """A merged adapter or a reordered weight that was then rounded has no exact values for us to put in."""
        if start.pair is None or start.where == BACKWARD:
            return False
        name = start.pair.name
        alone = [
            [each for each in side if is_within(each.owner, name) and not each.is_buffer] for side in self.weights.alone
        ]
        unrelated = [each for each in self.weights.changed if each.owner == name and each.relation.gap > _UNRELATED]
        if not any(each.is_narrow for each in (*unrelated, *(alone[0] + alone[1] if all(alone) else ()))):
            return False
        roundoff = max(side.coarsest_format.roundoff for side in self.sides)
        gaps = [each.gap for each in (start.pair, *start.pair.ancestors()) if each.gap is not None]
        return min(gaps[:2]) <= _A_CAST_EXPLAINS * roundoff

    def _may_be_a_relus_tie(self, runs: RunPair) -> bool:
        squares = sum(float(each.squares.sum()) for each in runs.gradients.values())
        norms = sum(float(each.norms.sum()) for each in runs.gradients.values())
        return all(side.has_relu for side in self.sides) and squares < _ONE_RELU**2 * norms

    def _rule_out_noise(self, runs: RunPair, modes: Modes, start: Start) -> None:
        """A side need not run again if it has already come out the same, to well within the gap, in some other run."""
        between = _output_gap(runs)
        bounds = [_output_gap(each) for each in self.errors] if self.errors else [math.inf, math.inf]
        if start.gap < MOST_LIMIT:
            noise = self._noise(runs, modes, backward=False)
            self.limits, bounds[0] = Limits(noise), min(bounds[0], _output_gap(noise))
        unsure = [side for side in (0, 1) if bounds[side] > max(SAME, _UNREPEATABLE * between)]
        self._check_repeatable(runs, unsure, lambda side: side.outputs_in_float32(*modes()))

    def _check_repeatable(
        self, runs: RunPair, sides: Sequence[int], run_again: Callable[[Implementation], RunRecord]
    ) -> None:
        between = _output_gap(runs)
        for at in sides:
            side, first = self.sides[at], (runs.reference, runs.other)[at]
            self._on_run(f"{side.label} again")
            gap = _output_gap(self._pair(first, self._named(at, run_again(side))))
            if gap > SAME and gap >= _UNREPEATABLE * between:
                raise PrecisionValueError(
                    f"{side.label} gives other results each time it is called from the same random state "
                    f"({gap:.2g} apart), so it cannot be compared. Take its input from a variable and not from an "
                    "iterator, make any cache inside it, and look for a race or uninitialised memory in its kernels"
                )

    def _check_draws(self, start: Start) -> None:
        ours, theirs = (side.draws for side in self.sides)
        if not (ours and theirs) or start.where == WEIGHTS:
            return
        if any(side.is_compiled for side in self.sides):
            reason = "compiled code draws other random numbers than eager code"
        elif [size for _, size in ours] != [size for _, size in theirs] and self._draws_in(start):
            reason = f"they draw their random numbers in other pieces ({count(len(ours), 'draw')} and {len(theirs):,})"
        else:
            return
        raise PrecisionValueError(f"the two cannot be compared, since {reason}. Switch dropout off, as eval() does")

    def _draws_in(self, start: Start) -> bool:
        pairs = [pair for pair in self.real.pairs if pair.name == start.name]
        return not pairs or any(call.draws for pair in pairs for call in (*pair.reference, *pair.other))

    def _noise(self, runs: RunPair, modes: Modes, *, backward: bool) -> RunPair:
        self._on_run("the reference, for float32's own noise")
        nudged = self.sides[0].run_in_float32(*modes(), Nudges(), backward=backward)
        return self._pair(runs.reference, self._named(0, nudged))

    def _run_both_again(self, modes: Modes) -> RunPair:
        self._on_run("both, with ties settled")
        runs = [side.run_in_float32(*modes(), backward=self.has_backward) for side in self.sides]
        return self._pair(self._named(0, runs[0]), self._named(1, runs[1]))

    def _float32_run(self, at: int) -> NamedRun | None:
        side = self.sides[at]
        self._on_run(f"{side.label} in float32")
        try:
            modes = [self._ties] if side.makes_choices else []
            return self._named(at, side.run_in_float32(*modes, backward=self.has_backward))
        except NoFloat32Run as reason:
            self.unproved.append(f"{side.label} cannot run in float32: {str(reason).removeprefix('in float32 ')}")
            return None

    def _compiled_float32_run(self, at: int) -> NamedRun | None:
        side = self.sides[at]
        if not side.is_compiled:
            return self._eager[at]
        reason = "it casts to fewer bits, or enters autocast, inside the compiled code"
        if not side.compiled_code_rounds:
            self._on_run(f"{side.label}, compiled in float32")
            try:
                return self._named(at, side.run_compiled_in_float32(backward=self.has_backward))
            except NoFloat32Run as error:
                reason = str(error).removeprefix("in float32 ")
        self.unproved.append(f"{side.label} ran in float32 only eagerly, and not as it is compiled: {reason}")
        return None

    def _named(self, side: int, run: RunRecord, *, is_first: bool = False) -> NamedRun:
        modules, leaves = self.names.candidate if side else self.names.reference, self.weights.leaf_names[side]
        parts = [part for each in self.sides[side].parts.values() for part in each] if is_first else []
        unmeasured = frozenset(leaves[part] for part in parts if part in leaves)
        return NamedRun(run, modules, leaves, frozenset(self.weights.transposed if side else ()), unmeasured)

    def _pair(self, reference: NamedRun, other: NamedRun) -> RunPair:
        return RunPair(reference, other, self._matcher, self.logits)


def _other_weights(start: Start, how_stored: str) -> str:
    place = start.pair.name if start.pair and start.pair.name else "the model"
    return f"the weights in {place} are {how_stored}, so the float32 runs do not have the same weights"


def _settle_ties() -> list[AbstractContextManager[Any]]:
    return [SettledTies()]


def _output_gap(runs: RunPair) -> float:
    return max(runs.outputs.values(), default=0.0)


def _logits_among(run: RunRecord) -> list[str]:
    """By name, or since they are as wide as what a module has returned under that name."""
    floats = {path: each for path, each in run.outputs.items() if each.is_floating_point() and each.dim() > 1}
    named = [path for path in floats if path.endswith(".logits")]
    found = named or [path for path, each in floats.items() if each.size(-1) == run.classes]
    return [path for path in found if floats[path].size(-1) > 1]
