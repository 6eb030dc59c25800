"""What the guard found, as values, as text and as JSON."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass, field, replace
from typing import Any

from ..errors import PrecisionValueError
from ..util.names import printable
from ..util.source import short_paths
from .curves import render_curves
from .finding import Finding
from .page import document, render_report
from .table import Table

# Version 2 adds `comparison`, 3 adds keys to that, and 4 adds more of those, `flops` and `history`.
# A report is written in the lowest version that holds it.
FORMAT_VERSION = 4
_SINCE_VERSION_4 = ("flops", "history")
_LEAST_SHOWN = 0.005  # of the FLOPs: less would print as 0%


@dataclass
class Report:
    """What ran, what was found, and what could not be checked."""

    precision: str | None = None
    device: str | None = None
    support: str | None = None
    matmul_precision: str | None = None
    world_size: int = 1
    models: list[str] = field(default_factory=list)
    policy: dict[str, str] = field(default_factory=dict)
    changes: list[str] = field(default_factory=list)
    op_casts: dict[str, int] = field(default_factory=dict)
    findings: list[Finding] = field(default_factory=list)
    not_checked: list[str] = field(default_factory=list)
    comparison: Table | None = None
    flops: dict[str, float] = field(default_factory=dict)  # each format's share of the forward matmul work
    history: list[dict[str, float]] = field(default_factory=list)  # one row for each shadowed pass

    @property
    def headline(self) -> str:
        """The one line that a healthy run prints."""
        if self.device is None:
            return f"precision_hooks: {self.precision or 'no model has been guarded in this process'}"
        name = f"{self.policy['computed']} without autocast" if "autocast" in self.policy else self.precision
        parts = [f"{name} on {self.device} ({self.support})"]
        if "float8" in self.flops:
            shown = {kind: share for kind, share in self.flops.items() if share >= _LEAST_SHOWN or kind == "float8"}
            parts.append("FLOPs: " + " + ".join(f"{share:.0%} {kind}" for kind, share in shown.items()))
        parts.append(f"float32 matmul: {self.matmul_precision}")
        if "layout" in self.policy:
            parts.append(self.policy["layout"])
        if self.world_size > 1:
            parts.append(f"{self.world_size:,} ranks")
        if "engine" in self.policy:
            parts.append("{engine} stores {stored}, computes in {computed}, reduces in {reduced}".format(**self.policy))
        changes = f"; changed the run: {'; '.join(self.changes)}" if self.changes else ""
        return printable(f"precision_hooks: {', '.join(parts)}{changes}")

    def render(self, finding: Finding) -> str:
        return finding.render(show_ranks=self.world_size > 1, show_model=len(self.models) > 1)

    def __str__(self) -> str:
        blocks = [self.headline, *map(self.render, self.findings)]
        if self.comparison:
            blocks.append(f"{self.comparison.render()}\n\n{self.comparison.verdict()}")
        if self.op_casts:
            blocks.append("casts: " + ", ".join(f"{op} {number:,}" for op, number in self.op_casts.items()))
        if self.not_checked:
            blocks.append("\n".join(f"not checked: {printable(short_paths(entry))}" for entry in self.not_checked))
        return "\n\n".join(blocks)

    def __repr__(self) -> str:
        return str(self)

    def _repr_html_(self) -> str:
        headline = self.headline.removeprefix("precision_hooks: ")
        findings = list(map(self.render, self.findings))
        curves = render_curves(self.history, is_float16=self.policy.get("computed") == "float16")
        return render_report(
            headline, findings, self.not_checked, self.comparison, is_empty=not self.models, extra=curves
        )

    def to_html(self) -> str:
        """One self-contained page, with the findings and the run's curves."""
        return document("precision_hooks", self._repr_html_())

    def to_dict(self) -> dict[str, Any]:
        """Plain data, in the format that docs/report.md describes."""
        plain = asdict(replace(self, findings=[], comparison=None))
        del plain["comparison"]
        plain = {"version": 1, **plain, "findings": [finding.to_dict() for finding in self.findings]}
        if self.comparison:
            plain |= {"version": self.comparison.format_version, "comparison": self.comparison.to_dict()}
        if self.flops or self.history:
            return plain | {"version": FORMAT_VERSION}
        return {key: value for key, value in plain.items() if key not in _SINCE_VERSION_4}

    @classmethod
    def from_dict(cls, data: Mapping[str, Any]) -> "Report":
        """The report that `to_dict` wrote, in this release or an earlier one."""
        values = dict(data)
        version = values.pop("version", None)
        if version not in ((2, 3, 4) if "comparison" in values else (1, 4)):
            known = f"this release reads 1 to {FORMAT_VERSION}, of which 2 and 3 hold a comparison"
            raise PrecisionValueError(f"the report has format version {version!r}; {known}")
        try:
            if "comparison" in values:
                values["comparison"] = Table.from_dict(values["comparison"])
            return cls(**{**values, "findings": [Finding.from_dict(finding) for finding in values["findings"]]})
        except (TypeError, KeyError, AttributeError, ValueError) as error:
            raise PrecisionValueError(f"this is not a precision_hooks report: {error}") from None
