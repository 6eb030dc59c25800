"""Holds each shadowed pass against the earlier ones, and makes the rows of the run's history."""

import math

from ...facts import Float16Growth, GradientAtStep, GradientDrift, HistoryRow, LostShare, PassFigures, ShadowedPasses
from .base import Monitor, Need, ProbeContext

_MOST_STEPS_NAMED = 6  # in the closing line


class HistoryProbe(Monitor):
    """Only listens to the other probes' facts, so it costs nothing between looks."""

    facts = (Float16Growth, GradientDrift)
    needs = (Need.WATCH, Need.OPS)
    always_runs = True

    def __init__(self, context: ProbeContext) -> None:
        super().__init__(context)
        self._lost_updates: float | None = None
        self._shadowed = ShadowedPasses((), 0, 1.0, False)
        self._least_float16: tuple[float, int] | None = None  # a pass's largest activation, and its step
        self._first_gradient: GradientAtStep | None = None

    def fact(self, fact: object) -> None:
        if isinstance(fact, LostShare):
            self._lost_updates = fact.share
        elif isinstance(fact, PassFigures):
            self._add_row(fact)
            self._note_coverage(fact)
            self._follow_float16(fact)
            self._follow_gradient(fact)

    def _add_row(self, figures: PassFigures) -> None:
        values = {
            "output_error": figures.output_error,
            "output_error_at_least": figures.output_error_at_least,
            "largest_activation": figures.largest and figures.largest.value,
            "lost_updates": self._lost_updates,
            "gradient_error": figures.gradient_error,
            "gradient_error_at_least": figures.gradient_error_at_least,
        }
        measured = {key: value for key, value in values.items() if value is not None and math.isfinite(value)}
        if figures.shadowed is not None:  # or else nothing was rounded
            self.context.tell(HistoryRow(figures.step, measured))

    def _note_coverage(self, figures: PassFigures) -> None:
        if figures.shadowed is not None:
            steps, total, least_share, is_sampled = self._shadowed
            steps = (*steps[: _MOST_STEPS_NAMED - 1], figures.step)
            least_share = min(least_share, figures.shadowed)
            self._shadowed = ShadowedPasses(steps, total + 1, least_share, is_sampled or figures.is_sampled)
            self.context.tell(self._shadowed)

    def _follow_float16(self, figures: PassFigures) -> None:
        largest = figures.largest_in_float16
        if largest is None or not largest.value:
            return
        if self._least_float16 and self._least_float16[0] < largest.value:
            self.context.tell(Float16Growth(largest, figures.step, *self._least_float16))
        else:
            self._least_float16 = largest.value, figures.step

    def _follow_gradient(self, figures: PassFigures) -> None:
        error = figures.gradient_error or figures.gradient_error_at_least
        if not (error and figures.gradient_norm and math.isfinite(error)):
            return
        now = GradientAtStep(figures.step, error, figures.gradient_norm, figures.gradient_source, figures.loss)
        if self._first_gradient is None:
            self._first_gradient = now
        else:
            self.context.tell(GradientDrift(self._first_gradient, now))
