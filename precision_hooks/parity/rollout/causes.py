"""The usual reasons why a sampler's log-probabilities are not the model's, each fitted to them."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
import torch.nn.functional as F

from ...report.rollout import SHIFT, TEMPERATURE, TRUNCATION, Cause
from .episodes import Episode
from .logits import logits_in_pieces
from .trainer import TrainersModel

_MOST_TOKENS = 1024  # that causes are fitted to
_FEWEST_TO_TRIM = 3  # tokens
_TOP = 256  # logits that are kept of each token
_COLDEST, _STEP, _STEPS = 1 / 8, 2 ** (1 / 6), 37  # the temperatures that are tried, as multiples of the given one
_AS_GIVEN = 18  # the step at which that multiple is 1
_SAME_TEMPERATURE = 0.03  # a fit cannot tell closer ones apart
_TOP_KS = (1, 2, 3, 4, 5, 8, 10, 15, 16, 20, 25, 30, 32, 40, 50, 64, 80, 100, 128, 200, 256)
_TOP_PS = (0.5, 0.6, 0.7, 0.75, 0.8, 0.85, 0.9, 0.92, 0.95, 0.98, 0.99)
_LEFT_OVER = 0.15  # of the gap: a fit that leaves no more has found the cause, however exact the model is
_NEARLY_ROUNDING = 1.5  # times rounding's error: so has a fit that leaves no more than this
_NO_GAIN = 0.7  # of the gap: a fit that leaves more has found nothing
_ONE_SIDED = 3  # a sampler that is too high by so many times as much as it is too low has dropped some words


class Fit(NamedTuple):
    left_over: float  # the distance that it does not explain
    cause: Cause
    words: str
    temperature: float | None = None


@dataclass(frozen=True)
class Predictions:
    """For each sampled token, all that the fits need of the model's logits, which are divided by the temperature."""

    sampler: torch.Tensor
    chosen: torch.Tensor  # its own logit
    top: torch.Tensor  # the largest logits
    normalizers: torch.Tensor  # the log-sum-exp at each temperature that is tried
    shifted: dict[str, torch.Tensor]  # its log-probability after each kind of slip; NaN where there is none

    def log_probs(self, step: float) -> torch.Tensor:
        return self.chosen / _multiple(step) - self.normalizer(step)

    def normalizer(self, step: float) -> torch.Tensor:
        """Between the steps, by a parabola. The largest logit is 0, so the curve is gentle."""
        middle = min(max(round(step), 1), _STEPS - 2)
        before, at, after = self.normalizers[:, middle - 1 : middle + 2].T
        offset = step - middle
        return at + offset * (after - before) / 2 + offset**2 * (after - 2 * at + before) / 2  # type: ignore[no-any-return]


def predict(trainer: TrainersModel, episodes: Sequence[Episode]) -> Predictions:
    """Call it inside one of the trainer's runs."""
    parts, left = [], _MOST_TOKENS
    for episode in episodes:
        count = min(left, len(episode.log_probs))
        parts.append(_predict_one(trainer, episode, count))
        left -= count
        if not left:
            break
    return Predictions(
        torch.cat([part.sampler for part in parts]),
        torch.cat([part.chosen for part in parts]),
        torch.cat([part.top for part in parts]),
        torch.cat([part.normalizers for part in parts]),
        {words: torch.cat([part.shifted[words] for part in parts]) for words in parts[0].shifted},
    )


def _predict_one(trainer: TrainersModel, episode: Episode, count: int) -> Predictions:
    start = episode.prompt_length
    ids = trainer.ids_of(episode)[: start + count + 1]
    first = at = max(0, start - 2)
    tokens = F.pad(ids, (0, 2)).long().unfold(0, 3, 1)  # at each position: its own token, and the next two
    rows = []
    for logits in logits_in_pieces(trainer.model, ids, first):
        logits = (logits - logits.amax(-1, keepdim=True)) / trainer.temperature
        normalizers = torch.stack([(logits / _multiple(step)).logsumexp(-1) for step in range(_STEPS)], -1)
        nearby = logits.gather(-1, tokens[at : at + len(logits)].to(logits.device))
        rows.append((nearby, logits.topk(min(_TOP, logits.size(-1))).values, normalizers))
        at += len(logits)
    nearby, top, normalizers = (torch.cat(each).cpu().double() for each in zip(*rows, strict=True))
    log_probs = nearby - normalizers[:, _AS_GIVEN, None]
    log_probs[-1:, 1], log_probs[-2:, 2] = math.nan, math.nan
    log_probs = F.pad(log_probs, (0, 0, 1, 1), value=math.nan)
    own = torch.arange(count) + start - 1 - first
    shifted = {
        "each is that of the token before": log_probs[own, 1],
        "each is that of the token after": log_probs[own + 2, 1],
        "each is read from the logits of one position too late": log_probs[own + 2, 0],
        "each is read from the logits of one position too early": log_probs[own, 2],
    }
    for each in shifted.values() if count > _FEWEST_TO_TRIM else ():
        each[[0, -1]] = math.nan  # a shift fills one end with anything
    return Predictions(episode.log_probs[:count], nearby[own, 1], top[own], normalizers[own], shifted)


def find_cause(predictions: Predictions, temperature: float, rounding: float) -> Fit | None:
    """`rounding` is how far from these predictions a sound sampler would be."""
    gaps = predictions.sampler - predictions.log_probs(_AS_GIVEN)
    gap = root_mean_square(gaps)
    enough = min(max(_NEARLY_ROUNDING * rounding, _LEFT_OVER * gap), _NO_GAIN * gap)
    singles = [
        *_shifts(predictions),
        _best_temperature(predictions, temperature),
        *_truncations(predictions, _AS_GIVEN),
    ]
    best = min(singles, key=lambda fit: fit.left_over)
    if best.left_over <= enough:
        return best
    too_low, too_high = root_mean_square(gaps.clamp(max=0)), root_mean_square(gaps.clamp(min=0))
    if too_high > _ONE_SIDED * too_low and too_low <= rounding and gaps.median() > 0 and gaps.mean() > too_high / 3:
        return Fit(math.nan, TRUNCATION, "they are too high and never too low, as when unlikely words are dropped")
    both = _temperature_and_truncation(predictions, temperature)
    return both if both.left_over <= enough else None


def root_mean_square(values: torch.Tensor) -> float:
    return float(values.square().mean().sqrt())


def _multiple(step: float) -> float:
    return float(_COLDEST * _STEP**step)


def _shifts(predictions: Predictions) -> Iterator[Fit]:
    for words, log_probs in predictions.shifted.items():
        gaps = (predictions.sampler - log_probs)[~log_probs.isnan()]
        if len(gaps) > 1:
            yield Fit(root_mean_square(gaps), SHIFT, f"they are off by one token: {words}")


def _best_step(left_over: Callable[[float], float]) -> float:
    step: float = min(range(_STEPS), key=left_over)
    for spacing in (0.2, 0.04, 0.008):
        step = min((step + spacing * offset for offset in range(-4, 5)), key=left_over)
    return step


def _best_temperature(predictions: Predictions, temperature: float) -> Fit:
    def left_over(step: float) -> float:
        return root_mean_square(predictions.sampler - predictions.log_probs(step))

    step = _best_step(left_over)
    fitted = temperature * _multiple(step)
    return Fit(left_over(step), TEMPERATURE, f"they fit a temperature of {fitted:.2f}, not {temperature:g}", fitted)


def _truncations(predictions: Predictions, step: float) -> Iterator[Fit]:
    log_probs = predictions.log_probs(step)
    masses = (predictions.top / _multiple(step) - predictions.normalizer(step)[:, None]).exp().cumsum(-1)
    kept = {f"top_k={k}": masses[:, k - 1] for k in _TOP_KS if k <= masses.size(-1)}
    for p in _TOP_PS:
        last = (masses < p).sum(-1, keepdim=True).clamp(max=masses.size(-1) - 1)
        kept[f"top_p={p}"] = masses.gather(-1, last)[:, 0].clamp(min=p)
    for name, mass in kept.items():
        left_over = root_mean_square(predictions.sampler - log_probs + mass.log())
        yield Fit(left_over, TRUNCATION, f"they were renormalised after unlikely words were dropped, much as by {name}")


def _temperature_and_truncation(predictions: Predictions, temperature: float) -> Fit:
    def best(step: float) -> Fit:
        return min(_truncations(predictions, step), key=lambda fit: fit.left_over)

    step = _best_step(lambda step: best(step).left_over)
    fitted, fit = temperature * _multiple(step), best(step)
    if abs(fitted / temperature - 1) < _SAME_TEMPERATURE:
        return fit
    words = f"they fit a temperature of {fitted:.2f}, not {temperature:g}, and {fit.words}"
    return Fit(fit.left_over, TEMPERATURE, words, fitted)
