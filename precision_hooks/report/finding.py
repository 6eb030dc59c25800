"""One finding, as a value and as text."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from ..util.names import printable, spans, summarize


@dataclass(frozen=True)
class Finding:
    """One cause. `names` holds every tensor or module in full, as the user's own model spells it."""

    rule: str
    severity: str
    message: str
    fix: str
    why: str = ""
    names: tuple[str, ...] = ()
    model: str | None = None
    ranks: tuple[int, ...] = (0,)
    evidence: tuple[str, ...] = ()

    def is_fatal(self, fail_on: str) -> bool:
        return fail_on in ("warning", "unchecked", self.severity)

    def render(self, *, show_ranks: bool = False, show_model: bool = False) -> str:
        lines = [f"{self.severity}[{self.rule}]: {self.message}"]
        if self.names:
            names = summarize(self.names)
            is_bare = all(name.isdigit() for name in self.names)  # a child of a Sequential
            lines.append(f'    "{names}" in {self.model or "the model"}' if is_bare else f"    {names}")
        if show_model and self.model:
            lines.append(f"  model: {self.model}")
        if show_ranks:
            lines.append(f"  ranks: {describe_ranks(self.ranks)}")
        lines += [f"  evidence: {text}" for text in self.evidence]
        if self.why:
            lines.append(f"  why: {self.why}")
        lines.append(f"  fix: {self.fix}")
        return "\n".join(map(printable, lines))

    def __str__(self) -> str:
        return self.render(show_ranks=self.ranks != (0,))

    def to_dict(self) -> dict[str, Any]:
        return {key: list(value) if isinstance(value, tuple) else value for key, value in vars(self).items()}

    @classmethod
    def from_dict(cls, data: Mapping[str, Any]) -> "Finding":
        values: dict[str, Any] = {key: tuple(v) if isinstance(v, list) else v for key, v in data.items()}
        return cls(**values)


def describe_ranks(ranks: tuple[int, ...] | list[int]) -> str:
    parts = spans(ranks)
    return ", ".join(parts[:16]) + (f", ... ({len(ranks):,} in all)" if len(parts) > 16 else "")
