"""What `compare_rollout` returns, as values, as text and as a page."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Final, Literal

from ..errors import PrecisionRuntimeError
from ..util.names import count
from .page import HasPage, render_verdict
from .parity import DIFFERENT, figure, fit, labelled
from .text import NATS, Grid, aligned, signed

Cause = Literal["temperature", "truncation", "shift"]
TEMPERATURE: Final = "temperature"
TRUNCATION: Final = "truncation"
SHIFT: Final = "shift"

_KINDS_SHOWN = 5
_GROWS = 2  # times, from the first tokens to the last
_FIXES = {
    TEMPERATURE: "divide both sides' logits by the same temperature, and pass it as `temperature`",
    TRUNCATION: "sample without top_k and top_p, or take the log-probabilities from before they are applied",
    SHIFT: "the logits at one position are for the next token; check how both sides slice them",
}
_LEGEND = {
    "share": "of the trainer's squared error, on one sequence",
    "gap": "between the sampler and the trainer, as a root mean square",
    "trainer's rounding": "how far rounding moves the trainer's own log-probabilities",
}


@dataclass(frozen=True, repr=False, kw_only=True)
class Rollout(HasPage):
    """Whether rounding explains the gap between a sampler and a trainer. Figures are root mean squares, in nats."""

    verdict: Literal["rounding", "different"]
    gap: float
    expected_gap: float  # what rounding explains
    trainer_error: float | None  # from float32
    sampler_error: float | None
    tokens: int
    cause: Cause | None = None
    evidence: str = ""
    gap_after_fit: float | None = None  # what the cause leaves of the sampler's error
    temperature: float | None = None  # the sampler's, if that is the cause
    # From the first to the last of some sampled tokens: the gap there, and the trainer's rounding.
    by_position: Mapping[tuple[int, int], tuple[float, float]] = field(default_factory=dict)
    shares: Mapping[str, float] = field(default_factory=dict)  # each module's, of the trainer's squared error
    shares_by_kind: Mapping[str, float] = field(default_factory=dict)  # with equal layers together
    fp32_modules: list[str] = field(default_factory=list)
    remarks: Sequence[str] = ()
    not_checked: list[str] = field(default_factory=list)

    def check(self) -> None:
        """Raise unless rounding explains the gap."""
        __tracebackhide__ = True  # pytest shows the caller's line
        if self.verdict == DIFFERENT:
            raise PrecisionRuntimeError(str(self))

    def __str__(self) -> str:
        lines, grid = [self._headline(), *labelled(self._summary())], self._grid()
        if grid.rows:
            lines += ["", *aligned(grid)]
        if self.not_checked:
            lines += ["", *labelled([("not checked", entry) for entry in self.not_checked])]
        return fit(lines)

    __repr__ = __str__

    def _page(self, *, as_fragment: bool) -> str:
        parts = self._headline(), self._summary(), "", self._grid(), _LEGEND, self.not_checked
        return render_verdict("Sampler and trainer", *parts, is_bad=self.verdict == DIFFERENT, as_fragment=as_fragment)

    def _headline(self) -> str:
        gap = f"the sampler is {figure(self.gap, NATS)} from the trainer over {count(self.tokens, 'token')}"
        explained = f"rounding explains {'only ' if self.verdict == DIFFERENT else ''}{figure(self.expected_gap, NATS)}"
        return f"{self.verdict}: {gap}, and {explained}"

    def _summary(self) -> list[tuple[str, str]]:
        lines = []
        if self.trainer_error is not None:
            errors = f"the trainer {figure(self.trainer_error, NATS)}, the sampler {figure(self.sampler_error, NATS)}"
            lines.append(("errors", f"from float32, {errors}"))
        if self.cause is not None:
            left = "" if self.gap_after_fit is None else f"; that leaves an error of {figure(self.gap_after_fit, NATS)}"
            lines += [("cause", f"{self.cause}: {self.evidence}{left}"), ("fix", _FIXES[self.cause])]
        elif self.verdict == DIFFERENT:
            lines.append(("cause", f"no temperature, truncation or shift fits. {self._trend()}"))
        elif self.fp32_modules:
            lines.append(
                ("to narrow", f"keep these in float32, in the sampler too: fp32_modules={self.fp32_modules!r}")
            )
        return [*lines, *(("note", remark) for remark in self.remarks)]

    def _trend(self) -> str:
        gaps = [gap for gap, _ in self.by_position.values()]
        half = len(gaps) // 2
        if half and sum(gaps[-half:]) > _GROWS * sum(gaps[:half]):
            return "The gap grows with the position: look at the cache, the positions and any sliding window"
        return "The gap does not grow with the position: look for stale or quantized weights, or another prompt"

    def _grid(self) -> Grid:
        if self.verdict == DIFFERENT and self.cause is None:
            rows = [
                (f"{first:,} to {last:,}", figure(gap, NATS), figure(error, NATS))
                for (first, last), (gap, error) in self.by_position.items()
            ]
            return Grid(("sampled tokens", "gap", "trainer's rounding"), rows, len(rows))
        shares = [(name, signed(share)) for name, share in self.shares_by_kind.items()]
        return Grid(("modules", "share"), shares, _KINDS_SHOWN)
