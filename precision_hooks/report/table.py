"""What a full comparison with float32 measured, as values, as plain data and as one screen of text."""

import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from typing import Any, NamedTuple

from ..util.names import count, printable, summarize

FLOAT16_LIMIT = 65504.0
NOT_MEASURED = "not measured"
_LARGE_ERROR = 0.1
_SHOWN = 8
NATS, RELATIVE = "nats", "relative"
_ADDED_IN_3 = frozenset(  # left out where they are empty
    {"is_lower_bound", "is_replayed", "share", "had_backward", "shadowed", "choices"}
    | {"output_error", "output_unit", "kl_divergence", "worst_likely_token", "top_picks_differ"}
)
_NAME_WIDTH = 64  # a longer one gets a line of its own
_REPLAYED = "~ is inside compiled code: its figures are those of an eager replay"


@dataclass(frozen=True)
class Row:
    """One module. `error` is the relative L2 error of its output, and `added` is what its own ops add."""

    model: str
    name: str
    kind: str  # its class
    dtype: str
    error: float
    added: float
    largest: float
    has_finding: bool = False
    is_lower_bound: bool = False  # some of the error was lost with a shadow
    is_replayed: bool = False  # it is inside compiled code, so its figures are those of an eager replay
    share: float | None = None  # of the squared error of the model's output


class Choice(NamedTuple):
    """One line of code that turns values into choices."""

    where: str
    what: str  # such as "top-2 picks"
    differ: float  # from float32's, as a share
    curable: float  # by a cast after the last layer


class Group(NamedTuple):
    """Equal layers, with the sum of their shares and the highest of each other figure."""

    name: str
    dtype: str
    added: float
    error: float
    largest: float
    has_finding: bool
    is_lower_bound: bool
    share: float | None


@dataclass(frozen=True)
class Table:
    """`rows` are in the order in which the modules returned. What was not measured is None."""

    dtypes: tuple[str, ...] = ()  # the 16-bit ones that occurred
    loss: float | None = None
    float32_loss: float | None = None
    gradient_cosine: float | None = None
    gradient_underflow: float | None = None
    gradients_not_finite: int = 0
    largest: float = 0.0
    largest_in: str = ""
    rows: tuple[Row, ...] = ()
    faults: int = 0  # jumps and overflows
    had_backward: bool = False
    shadowed: float | None = None  # the share of the ops that round on the way to the loss
    output_error: float | None = None
    output_unit: str | None = None
    kl_divergence: float | None = None  # this and the next two are for logits
    worst_likely_token: float | None = None
    top_picks_differ: float | None = None
    choices: tuple[Choice, ...] = ()

    @property
    def unexplained(self) -> float | None:
        """The part of the squared error that no module's share covers."""
        shares = [row.share for row in self.rows if row.share is not None]
        return 1 - math.fsum(shares) if shares else None

    @property
    def columns(self) -> tuple[str, ...]:
        return "dtype", "adds" if self.unexplained is None else "share", "error", "largest"

    @property
    def heading(self) -> str:
        return "modules that add the most error" if self.unexplained is None else "modules, by their share of the error"

    @property
    def notes(self) -> list[str]:
        share = self.unexplained or 0
        why = "; shares hold only while errors are small" * (abs(share) > 0.5)
        rest = [f"unexplained: {signed(share)}{why}"] * (abs(share) >= 0.05)
        rest += [f"shares: {NOT_MEASURED}"] * (self.unexplained is None and bool(self.output_error))
        return rest + [_REPLAYED] * any(row.is_replayed for row in self.rows)

    @property
    def title(self) -> str:
        return f"{' and '.join(self.dtypes) or 'This run'} against float32"

    @property
    def is_incomplete(self) -> bool:
        return (self.shadowed is not None and self.shadowed < 1) or any(row.is_lower_bound for row in self.rows)

    @property
    def format_version(self) -> int:
        plain = self.to_dict()
        return 3 if any(not _ADDED_IN_3.isdisjoint(keys) for keys in (plain, *plain["rows"])) else 2

    def summary(self) -> list[tuple[str, str]]:
        lines = []
        if self.output_error is not None:
            lines.append(("output", f"{amount(self.output_error, self.output_unit)} from float32's"))
        elif self.rows and self.loss is None:
            lines.append(("output", _distance(self.rows[-1])))
        if self.kl_divergence is not None:
            likely = f"a likely token is off by up to {self.worst_likely_token:.2g} nats; " * bool(
                self.worst_likely_token
            )
            picks = f"{percent(self.top_picks_differ or 0)} of top picks differ"
            lines.append(("probabilities", f"KL divergence {self.kl_divergence:.2g}; {likely}{picks}"))
        if self.loss is not None:
            beside = "; in float32, not measured"
            if self.float32_loss is not None:
                beside = f", and {self.float32_loss:.5g} in float32"
                if self.float32_loss and math.isfinite(gap := abs(self.loss / self.float32_loss - 1)):
                    beside += f" ({percent(gap)} apart)"
            lines.append(("loss", f"{self.loss:.5g}{beside}"))
        if self.gradient_cosine is not None and self.gradient_underflow is not None:
            text = f"cosine {self.gradient_cosine:.4f} with float32's; {percent(self.gradient_underflow)} underflow"
            bad = f"; {count(self.gradients_not_finite, 'value')} not finite" * bool(self.gradients_not_finite)
            lines.append(("gradients", text + bad))
        elif self.had_backward:
            lines.append(("gradients", NOT_MEASURED))
        if self.largest_in:
            share = self.largest / FLOAT16_LIMIT
            fits = f"{percent(share)} of float16's limit" if share <= 1 else "too large for float16"
            where = f'module "{self.largest_in}"' if self.largest_in.isdigit() else self.largest_in
            lines.append(("largest activation", f"{number(self.largest)}, {fits}, in {where}"))
        for at, choice in enumerate(self.choices[:_SHOWN]):
            cure = f"; a cast would cure {percent(choice.curable)}" * bool(choice.curable)
            text = f"{choice.where}: {percent(choice.differ)} of {choice.what} differ from float32's{cure}"
            lines.append(("" if at else "choices", text))
        return lines

    def groups(self) -> list[Group]:
        """Those with a finding first, then by their share, or else by the error that they add."""
        equal: dict[tuple[str, ...], list[Row]] = {}
        for row in self.rows:
            equal.setdefault(
                (row.model, re.sub(r"(?<![^.])\d+(?![^.])", "#", row.name), row.kind, row.dtype), []
            ).append(row)
        found = [self._group(rows) for rows in equal.values()]
        return sorted(found, key=lambda each: (not each.has_finding, -(each.share or 0), -each.added, -each.error))

    def label(self, row: Row) -> str:
        """The name, with its model's where there are several."""
        return self._prefix(row) + row.name if row.name else row.model

    def verdict(self) -> str:
        kinds = " and ".join(self.dtypes)
        if not self.rows and not kinds:
            return "No module ran, so there was nothing to compare."
        if not kinds:
            return "Nothing ran in 16 bits, so nothing was lost to them."
        if self.faults:
            places = "one place" if self.faults == 1 else f"{self.faults} places"
            return f"Computing in {kinds} hurts this run in {places}."
        if self.loss is not None and not math.isfinite(self.loss):
            return "The loss is not finite, and no 16-bit overflow was found that explains it."
        worst = max((row.error for row in self.rows if math.isfinite(row.error)), default=0.0)
        if self.is_incomplete:
            part = f"Only {math.floor(100 * self.shadowed)}% of the ops were" if self.shadowed else "No op was"
            reach = f" None of those blew up the rounding of {kinds}, but the errors are lower bounds." * bool(
                self.shadowed
            )
            return f"{part.replace('Only 100% of the', 'Not all')} compared with float32.{reach}"
        if worst > _LARGE_ERROR:
            return f"No single op blew up the rounding of {kinds}, but errors build up to {percent(worst)}."
        reach = f", and no module is more than {percent(worst)} from float32" * bool(self.rows)
        return f"No op blew up the rounding of {kinds}{reach}."

    def render(self) -> str:
        """Everything but the verdict, which comes after the findings."""
        lines = [self.title, *(f"  {name:20}{text}" for name, text in self.summary())]
        if self.dtypes and (groups := self.groups()):
            cells = [(self.heading, *self.columns)]
            cells += [(printable(each.name) + " !" * each.has_finding, *figures(each)) for each in groups[:_SHOWN]]
            width = max(len(name) for name, *_ in cells if len(name) <= _NAME_WIDTH)
            lines.append("")
            for name, *values in cells:
                lines += [f"  {name}"] * (len(name) > width)
                lines.append("  {:{}}  {:9}{:>8}{:>15}{:>10}".format(name * (len(name) <= width), width, *values))
            lines += [f"  {note}" for note in self.notes]
        return "\n".join(map(printable, lines))

    def to_dict(self) -> dict[str, Any]:
        return _plain(asdict(self) | {"choices": tuple(each._asdict() for each in self.choices)})  # type: ignore[no-any-return]

    @classmethod
    def from_dict(cls, data: Mapping[str, Any]) -> "Table":
        rows = tuple(Row(**_restored(row, ("error", "added", "largest"))) for row in data["rows"])
        values = _restored(data, ("loss", "float32_loss", "gradient_cosine", "largest", "output_error"))
        values.update(
            rows=rows, dtypes=tuple(data["dtypes"]), choices=tuple(Choice(**each) for each in data.get("choices", ()))
        )
        return cls(**values)

    def _prefix(self, row: Row) -> str:
        return "" if row.model == self.rows[-1].model else f"{row.model}: "

    def _group(self, rows: Sequence[Row]) -> Group:
        names = summarize([row.name for row in rows])
        name = self._prefix(rows[0]) + names if rows[0].name else rows[0].model
        added, error, largest = (max(getattr(row, key) for row in rows) for key in ("added", "error", "largest"))
        flags = (any(getattr(row, key) for row in rows) for key in ("has_finding", "is_lower_bound"))
        share = None if rows[0].share is None else math.fsum(row.share or 0 for row in rows)
        return Group(
            name + " ~" * rows[0].is_replayed, rows[0].dtype, added, error, largest, next(flags), next(flags), share
        )


def figures(each: Group) -> tuple[str, str, str, str]:
    return each.dtype, signed(each.added if each.share is None else each.share), error_of(each), number(each.largest)


def amount(error: float, unit: str | None) -> str:
    """An output's error."""
    return "inf or NaN" if not math.isfinite(error) else f"{error:.2g} nats" if unit == NATS else percent(error)


def signed(share: float) -> str:
    return "-" * (share <= -1e-4) + percent(abs(share))


def error_of(each: Row | Group) -> str:
    if each.is_lower_bound:
        return f"at least {percent(each.error)}" if each.error else NOT_MEASURED
    return percent(each.error)


def _distance(row: Row) -> str:
    return error_of(row) + " from float32's" * (error_of(row) != NOT_MEASURED)


def percent(share: float) -> str:
    """Two digits: `0.39%`, `4.1%`, `28%`."""
    if not math.isfinite(share) or share >= 100:
        return "inf" if math.isinf(share) else "nan" if math.isnan(share) else ">9999%"
    if 0 < share < 1e-4:
        return "<0.01%"
    return f"{share:.{0 if share >= 0.0995 or not share else 1 if share >= 0.00995 else 2}%}"


def number(value: float) -> str:
    return f"{value:,.0f}" if 100 <= value < 1e7 else f"{value:.3g}"


def _plain(value: Any) -> Any:
    """JSON has no inf and no NaN, so they become text."""
    if isinstance(value, dict):
        return {
            key: _plain(item)
            for key, item in value.items()
            if key not in _ADDED_IN_3 or (item not in (None, ()) and item is not False)
        }
    if isinstance(value, tuple):
        return list(map(_plain, value))
    return str(value) if isinstance(value, float) and not math.isfinite(value) else value


def _restored(data: Mapping[str, Any], numbers: Sequence[str]) -> dict[str, Any]:
    return {key: float(value) if key in numbers and isinstance(value, str) else value for key, value in data.items()}
