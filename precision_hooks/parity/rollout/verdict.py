"""Whether rounding explains how far a sampler is from the trainer."""

import math
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch

from ...errors import PrecisionValueError
from ...float32 import NoFloat32Run
from ...policy.formats import FLOAT32
from ...report.parity import DIFFERENT, ROUNDING
from ...report.rollout import Rollout
from ..limits import SAME
from ..modes import Nudges
from .causes import Fit, find_cause, predict, root_mean_square
from .episodes import Episode
from .shares import error_shares
from .trainer import TrainersModel

_Result = TypeVar("_Result")
_BEYOND_ROUNDING = 2  # times the trainer's error. Sound samplers are at 1, and a temperature of 0.9 at nearly 3
_LUCK = 6  # over the root of the number of tokens: what a ratio of two errors may gain by chance
_REROUTED = 0.05  # of the tokens: so many may have gone to other experts in one run and not in the other
_BANDS = 6  # of positions


class RolloutCheck:
    def __init__(self, trainer: TrainersModel, episodes: Sequence[Episode]) -> None:
        self._trainer, self._episodes = trainer, episodes
        self._remarks: list[str] = []
        self._not_checked: list[str] = []
        self._sampler = torch.cat([episode.log_probs for episode in episodes])
        self._real = trainer.as_it_is(self._scoring("the trainer"))
        if not self._real.isfinite().all():
            raise PrecisionValueError("the trainer's own log-probabilities of these tokens are not all finite")
        self._run_exactly: Callable[[Callable[[], Any]], Any] = trainer.in_float32
        try:
            self._exact = trainer.in_float32(self._scoring("in float32"))
            self._errors, self._has_float32 = self._real - self._exact, True
        except NoFloat32Run as reason:
            # The two differ by more than one rounding error, and so does a sound sampler from the real run.
            self._exact, self._run_exactly, self._has_float32 = self._real, trainer.as_it_is, False
            self._errors = trainer.as_it_is(self._nudged) - self._real
            self._not_checked.append(
                f"float32: {reason}. What rounding explains is from a second run with other last bits"
            )

    def result(self) -> Rollout:
        own_error = rounding = root_mean_square(self._errors)
        fit, is_rounding = None, self._explains(self._errors)
        if not is_rounding:
            coarser = self._errors_in_bfloat16()
            rounding = max(own_error, root_mean_square(coarser))
            predictions = self._run_exactly(lambda: predict(self._trainer, self._episodes))
            is_rounding = self._explains(coarser) or self._is_by_chance_choices(coarser)
            fit = find_cause(
                predictions, self._trainer.temperature, self._with_storage(own_error if is_rounding else rounding)
            )
            is_rounding = is_rounding and (fit is None or math.isnan(fit.left_over))
            if is_rounding and rounding > own_error:
                self._remarks.append("The sampler is about as far from float32 as this model is with bfloat16 weights.")
            elif not is_rounding and fit is not None and self._explains(coarser):
                rounding = own_error
        return self._report(is_rounding, None if is_rounding else fit, own_error, self._with_storage(rounding))

    def _report(self, is_rounding: bool, fit: Fit | None, own_error: float, rounding: float) -> Rollout:
        trainer, shares = self._trainer, None
        if is_rounding and trainer.coarsest_format is not FLOAT32:
            shares = error_shares(trainer, max(self._episodes, key=lambda each: len(each.log_probs)))
            if shares is None:
                self._not_checked.append("the modules' shares of the error, which could not be measured in this model")
        if trainer.draws:
            self._remarks.append("The trainer draws random numbers, as dropout does; a sampler does not.")
        if trainer.is_compiled:
            self._not_checked.append("the trainer as it is compiled: it ran eagerly")
        return Rollout(
            verdict=ROUNDING if is_rounding else DIFFERENT,
            gap=root_mean_square(self._sampler - self._real),
            expected_gap=math.hypot(own_error if self._has_float32 else 0, rounding),
            trainer_error=own_error if self._has_float32 else None,
            sampler_error=root_mean_square(self._sampler - self._exact) if self._has_float32 else None,
            tokens=len(self._sampler),
            cause=fit and fit.cause,
            evidence=fit.words if fit else "",
            gap_after_fit=fit.left_over if fit and not math.isnan(fit.left_over) else None,
            temperature=fit and fit.temperature,
            by_position=self._by_position(),
            shares=shares.by_module if shares else {},
            shares_by_kind=shares.by_kind if shares else {},
            fp32_modules=shares.fp32_modules if shares else [],
            remarks=tuple(self._remarks),
            not_checked=self._not_checked,
        )

    def _scoring(self, label: str) -> Callable[[], torch.Tensor]:
        return lambda: self._trainer.log_probs(self._episodes, label)

    def _nudged(self) -> torch.Tensor:
        with Nudges():
            return self._scoring("with other last bits")()

    def _errors_in_bfloat16(self) -> torch.Tensor:
        """A trainer with float32 weights is more exact than its sampler, and so no measure of that one's rounding."""
        dtypes = {each.dtype for root in self._trainer.roots for each in root.parameters()}
        if not self._has_float32 or dtypes <= {torch.bfloat16}:
            return self._errors
        rounded = self._trainer.in_bfloat16(self._scoring("in bfloat16"))
        if rounded is None or not rounded.isfinite().all():
            self._not_checked.append("whether a sampler in bfloat16 would be this far off: the model does not run so")
            return self._errors
        return max(rounded - self._exact, self._errors, key=root_mean_square)

    def _with_storage(self, error: float) -> float:
        """The sampler's numbers may themselves have been rounded."""
        for dtype in (torch.bfloat16, torch.float16):
            if torch.equal(self._sampler.to(dtype).double(), self._sampler):
                return math.hypot(error, root_mean_square(self._exact.to(dtype) - self._exact))
        return math.hypot(error, SAME / _BEYOND_ROUNDING * max(1, root_mean_square(self._exact)))

    @property
    def _limit(self) -> float:
        return max(_BEYOND_ROUNDING, 1 + _LUCK / math.sqrt(len(self._sampler)))

    def _explains(self, errors: torch.Tensor) -> bool:
        gap = root_mean_square(self._sampler - self._exact)
        return gap <= self._limit * self._with_storage(root_mean_square(errors))

    def _is_by_chance_choices(self, errors: torch.Tensor) -> bool:
        if not self._trainer.makes_choices or not errors.any():
            return False
        kept = len(errors) - math.ceil(_REROUTED * len(errors))
        gap, error = (root_mean_square(each.abs().sort()[0][:kept]) for each in (self._sampler - self._exact, errors))
        if gap <= self._limit * self._with_storage(error):
            self._remarks.append("A few tokens are far off, as when rounding sends them to other experts.")
            return True
        return False

    def _by_position(self) -> dict[tuple[int, int], tuple[float, float]]:
        positions = torch.cat([torch.arange(len(episode.log_probs)) for episode in self._episodes])
        longest = int(positions.max()) + 1
        step, bands = math.ceil(longest / _BANDS), {}
        for start in range(0, longest, step):
            inside = (positions >= start) & (positions < start + step)
            gaps = root_mean_square((self._sampler - self._real)[inside]), root_mean_square(self._errors[inside])
            bands[start + 1, min(start + step, longest)] = gaps
        return bands
