"""What a full comparison with float32 measured, as values and as one screen of text."""

import math
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, field
from typing import Any, NamedTuple

from ..util.names import count, printable, summarize
from .table_format import from_plain, lowest_version, to_plain
from .text import NOT_MEASURED, Grid, aligned, amount, number, percent, signed

FLOAT16_LIMIT = 65504.0
_LARGE_ERROR = 0.1  # in a module's output: the verdict mentions it
_WORTH_TELLING = 0.05  # of a squared error: an unexplained rest, or one parameter's part
_MAIN_SOURCE = 0.15  # of the gradient's squared error
_REPEATED = 4  # calls of one op in one module, from which their number may be the cause
_SHOWN = 8  # modules, or choices
_SHOWN_OF_GRADIENTS = 3  # parameters, or places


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
    is_sampled: bool = False  # its error is that of some rows


@dataclass(frozen=True)
class ParameterRow:
    """One parameter's gradient, against float32's. What was not measured is None."""

    model: str
    name: str
    error: float | None = None  # relative, in L2
    cosine: float | None = None
    part: float | None = None  # of the squared error of all gradients


@dataclass(frozen=True)
class GradientSource:
    """One line's ops, in equal layers, at which error comes into the gradients."""

    op: str
    where: str
    line: str
    is_backward: bool
    calls: int
    part: float  # of the squared error of all gradients: an estimate
    modules: tuple[str, ...] = ()


@dataclass(frozen=True)
class Fp8Cast:
    """One module's casts to one 8-bit format. The figures are those of the worst of its tensors."""

    model: str
    name: str
    dtype: str
    flushed: float  # the share of the values that were not zero, and became zero
    saturated: float  # the share that lay beyond the format's largest value


@dataclass(frozen=True)
class Choice:
    """One line of code that turns values into choices."""

    where: str
    what: str  # such as "top-2 picks"
    differ: float  # from float32's, as a share
    curable: float  # by a cast after the last layer


class EqualLayers(NamedTuple):
    """The sum of their shares, and the highest of each other figure."""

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

    dtypes: tuple[str, ...] = ()  # those with fewer bits than float32 that occurred
    loss: float | None = None
    float32_loss: float | None = None
    gradient_cosine: float | None = None
    gradient_underflow: float | None = None
    gradients_not_finite: int = 0
    largest: float = 0.0
    largest_in: str = ""
    rows: tuple[Row, ...] = ()
    faults: int = 0  # how many findings the compared pass gave
    had_backward: bool = False
    shadowed: float | None = None  # the share of the ops that round on the way to the loss
    output_error: float | None = None
    output_unit: str | None = None
    kl_divergence: float | None = None  # this and the next two are for logits
    worst_likely_token: float | None = None
    top_picks_differ: float | None = None
    choices: tuple[Choice, ...] = ()
    output_of: str = ""  # the modules that returned it, where the model itself was not called
    output_is_sampled: bool = False
    output_leaves_out_choices: bool = False  # a choice or a draw before it is not float32's
    gradient_error: float | None = None
    output_error_at_least: float | None = None  # these two stand in where some error was lost on the way
    gradient_error_at_least: float | None = None
    parameters: tuple[ParameterRow, ...] = ()
    gradient_sources: tuple[GradientSource, ...] = ()  # the largest first
    flops: dict[str, float] = field(default_factory=dict)  # each format's share of the forward matmul work
    fp8_casts: tuple[Fp8Cast, ...] = ()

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
        notes = []
        if self.unexplained is None and self.output_error:
            notes.append("no shares: they are shown only where they add up to the output's error")
        elif self.unexplained is not None and abs(self.unexplained) >= _WORTH_TELLING:
            notes.append(f"unexplained: {signed(self.unexplained)}")
        if any(row.is_replayed for row in self.rows):
            notes.append("~ is inside compiled code: its figures are those of an eager replay")
        if sampled := sum(row.is_sampled for row in self.rows):
            notes.append(f"the errors of {count(sampled, 'module')} are those of sampled rows")
        return notes

    @property
    def title(self) -> str:
        return f"{_listed(self.dtypes) or 'This run'} against float32"

    @property
    def is_incomplete(self) -> bool:
        return (self.shadowed is not None and self.shadowed < 1) or any(row.is_lower_bound for row in self.rows)

    @property
    def format_version(self) -> int:
        return lowest_version(self.to_dict())

    def summary(self) -> list[tuple[str, str]]:
        """Labelled lines. One without a label goes on from the line before."""
        lines = [*self._output_lines(), *self._loss_lines(), *self._gradient_lines()]
        if self.largest_in:
            share = self.largest / FLOAT16_LIMIT
            fits = f"{percent(share)} of float16's limit" if share <= 1 else "too large for float16"
            lines.append(("largest activation", f"{number(self.largest)}, {fits}, in {_quoted(self.largest_in)}"))
        if len(self.flops) > 1:
            lines.append(("matmul work", ", ".join(f"{percent(part)} in {name}" for name, part in self.flops.items())))
        for at, choice in enumerate(self.choices[:_SHOWN]):
            text = f"{choice.where}: {percent(choice.differ)} of {choice.what} differ from float32's"
            if choice.curable:
                text += f"; a cast would cure {percent(choice.curable)}"
            lines.append(("" if at else "choices", text))
        return lines

    def groups(self) -> list[EqualLayers]:
        """Those with a finding first, then by their share, or else by the error that they add."""
        equal: dict[tuple[str, ...], list[Row]] = {}
        for row in self.rows:
            equal.setdefault((row.model, _without_numbers(row.name), row.kind, row.dtype), []).append(row)
        found = [self._group(rows) for rows in equal.values()]
        return sorted(found, key=lambda each: (not each.has_finding, -(each.share or 0), -each.added, -each.error))

    def grids(self) -> list[Grid]:
        return [grid for grid in (self._parameter_grid(), self._fp8_grid()) if grid.rows]

    def label(self, row: Row) -> str:
        """The name, with its model's where there are several."""
        return self._prefix(row.model) + row.name if row.name else row.model

    def verdict(self) -> str:
        kinds = _listed(self.dtypes)
        if not self.rows and not kinds:
            return "No module ran, so there was nothing to compare."
        if not kinds and self.is_incomplete:
            return "Nothing was seen to run in 16 bits, but some code could not be seen into."
        if not kinds:
            return "Nothing ran in 16 bits, so nothing was lost to them."
        if self.faults:
            places = "one place" if self.faults == 1 else f"{self.faults} places"
            return f"Computing in {kinds} hurts this run in {places}."
        if self.loss is not None and not math.isfinite(self.loss):
            return "The loss is not finite, and no 16-bit overflow was found that explains it."
        if self.rows and math.isnan(self.rows[-1].largest):
            return "The output holds NaN, and no 16-bit overflow was found that explains it."
        if self.is_incomplete:
            return self._incomplete_verdict(kinds)
        if not self.rows:
            return f"No op blew up the rounding of {kinds}."
        worst = max((row.error for row in self.rows if math.isfinite(row.error)), default=0.0)
        if worst > _LARGE_ERROR:
            return f"No single op blew up the rounding of {kinds}, but errors build up to {percent(worst)}."
        return f"No op blew up the rounding of {kinds}, and no module is more than {percent(worst)} from float32."

    def render(self) -> str:
        """Everything but the verdict, which comes after the findings."""
        lines = [self.title, *(f"  {name:20}{text}" for name, text in self.summary())]
        if self.dtypes and (groups := self.groups()):
            rows = [(f"{each.name} !" if each.has_finding else each.name, *figures(each)) for each in groups]
            lines += ["", *aligned(Grid((self.heading, *self.columns), rows, _SHOWN))]
            lines += [f"  {note}" for note in self.notes]
        for grid in self.grids() if self.dtypes else ():
            lines += ["", *aligned(grid)]
        return "\n".join(map(printable, lines))

    def to_dict(self) -> dict[str, Any]:
        return to_plain(asdict(self))  # type: ignore[no-any-return]

    @classmethod
    def from_dict(cls, data: Mapping[str, Any]) -> "Table":
        values = from_plain(data)
        lists = {
            "rows": Row,
            "choices": Choice,
            "parameters": ParameterRow,
            "gradient_sources": GradientSource,
            "fp8_casts": Fp8Cast,
        }
        for key, kind in lists.items():
            values[key] = tuple(kind(**from_plain(each)) for each in values.get(key, ()))
        return cls(**values)

    def _output_lines(self) -> Iterator[tuple[str, str]]:
        known = self.output_error_at_least or self.output_error
        if known is not None:
            text = f"{amount(known, self.output_unit)} from float32's"
            if self.output_error is None:
                text = f"at least {text}"
            if self.output_of:
                text += f", as {_quoted(self.output_of)} returns it"
            if self.output_is_sampled:
                text += ", in sampled rows"
            if self.output_leaves_out_choices:
                text += ", not counting choices or draws that differ"
            yield "output", text
        elif self.rows and self.loss is None:  # the last module's error stands in
            error = error_of(self.rows[-1])
            yield "output", error if error == NOT_MEASURED else f"{error} from float32's"
        elif self.rows and self.dtypes and self.had_backward:
            yield "output", NOT_MEASURED
        if self.kl_divergence is not None:
            parts = [f"KL divergence {self.kl_divergence:.2g}"]
            if self.worst_likely_token:
                parts.append(f"a likely token is off by up to {self.worst_likely_token:.2g} nats")
            parts.append(f"{percent(self.top_picks_differ or 0)} of top picks differ")
            yield "probabilities", "; ".join(parts)

    def _loss_lines(self) -> Iterator[tuple[str, str]]:
        if self.loss is None:
            return
        if self.float32_loss is None:
            yield "loss", f"{self.loss:.5g}; in float32, {NOT_MEASURED}"
            return
        text = f"{self.loss:.5g}, and {self.float32_loss:.5g} in float32"
        gap = abs(self.loss / self.float32_loss - 1) if self.float32_loss else math.nan
        yield "loss", f"{text} ({percent(gap)} apart)" if math.isfinite(gap) else text

    def _gradient_lines(self) -> Iterator[tuple[str, str]]:
        parts = []
        if self.gradient_error is not None:
            beside = "" if self.gradient_cosine is None else f", cosine {self.gradient_cosine:.4f}"
            parts.append(f"{percent(self.gradient_error)} from float32's{beside}")
        elif self.gradient_error_at_least is not None:
            parts.append(f"at least {percent(self.gradient_error_at_least)} from float32's")
        elif self.gradient_cosine is not None:
            parts.append(f"cosine {self.gradient_cosine:.4f} with float32's")
        elif self.had_backward:
            parts.append(NOT_MEASURED)
        if self.gradient_underflow is not None:
            parts.append(f"{percent(self.gradient_underflow)} underflow")
        if self.gradients_not_finite:
            parts.append(f"{count(self.gradients_not_finite, 'value')} not finite")
        if parts:
            yield "gradients", "; ".join(parts)
        for source in self.gradient_sources[:_SHOWN_OF_GRADIENTS]:
            if source.part >= _MAIN_SOURCE:
                yield "", _describe_source(source)

    def _parameter_grid(self) -> Grid:
        """By their part of the whole error, so a gradient that is zero in truth does not lead."""
        equal: dict[tuple[str, str], list[ParameterRow]] = {}
        for each in self.parameters:
            if each.part:
                equal.setdefault((each.model, _without_numbers(each.name)), []).append(each)
        rows = []
        for (model, _), group in sorted(equal.items(), key=lambda item: -_part_of(item[1])):
            name = self._prefix(model) + summarize([each.name for each in group])
            worst = max(group, key=lambda each: each.part or 0)
            cosine = "-" if worst.cosine is None else f"{worst.cosine:.4f}"
            rows.append((name, percent(_part_of(group)), percent(worst.error or 0), cosine))
        return Grid(("gradients, by their part of the error", "part", "error", "cosine"), rows, _SHOWN_OF_GRADIENTS)

    def _fp8_grid(self) -> Grid:
        equal: dict[tuple[str, str, str], list[Fp8Cast]] = {}
        for each in self.fp8_casts:
            equal.setdefault((each.model, _without_numbers(each.name), each.dtype), []).append(each)
        rows = []
        for (model, _, dtype), group in equal.items():
            name = self._prefix(model) + summarize([each.name for each in group]) if group[0].name else model
            flushed, saturated = max(each.flushed for each in group), max(each.saturated for each in group)
            cells = name, dtype, percent(flushed), percent(saturated)
            rows.append((flushed + saturated, cells))
        rows.sort(key=lambda row: -row[0])
        columns = "8-bit layers, by what their range loses", "dtype", "flushed", "saturated"
        return Grid(columns, [cells for _, cells in rows], _SHOWN)

    def _incomplete_verdict(self, kinds: str) -> str:
        if not self.shadowed:
            return "No op was compared with float32."
        rest = f"up the rounding of {kinds}, but the errors are lower bounds."
        if self.shadowed == 1:
            return f"No op was seen to blow {rest}"
        return (
            f"Only {math.floor(100 * self.shadowed)}% of the ops were compared with float32. None of those blew {rest}"
        )

    def _prefix(self, model: str) -> str:
        return "" if not self.rows or model == self.rows[-1].model else f"{model}: "

    def _group(self, rows: Sequence[Row]) -> EqualLayers:
        first = rows[0]
        name = self._prefix(first.model) + summarize([row.name for row in rows]) if first.name else first.model
        return EqualLayers(
            f"{name} ~" if first.is_replayed else name,
            first.dtype,
            added=max(row.added for row in rows),
            error=max(row.error for row in rows),
            largest=max(row.largest for row in rows),
            has_finding=any(row.has_finding for row in rows),
            is_lower_bound=any(row.is_lower_bound for row in rows),
            share=None if first.share is None else math.fsum(row.share or 0 for row in rows),
        )


def figures(each: EqualLayers) -> tuple[str, str, str, str]:
    return each.dtype, signed(each.added if each.share is None else each.share), error_of(each), number(each.largest)


def error_of(each: Row | EqualLayers) -> str:
    if each.is_lower_bound:
        return f"at least {percent(each.error)}" if each.error else NOT_MEASURED
    return percent(each.error)


def _describe_source(source: GradientSource) -> str:
    op = f"{source.op} (backward)" if source.is_backward and "backward" not in source.op else source.op
    if source.calls >= _REPEATED * max(1, len(source.modules)):
        op = f"{source.calls:,} calls of {op}"
    places = [f"in {_quoted(source.where)}"] if source.modules else []
    if source.line:
        places.append(f"at {os.path.basename(source.line)}")
    return " ".join([f"about {percent(source.part)} comes from {op}", *places])


def _part_of(parameters: Sequence[ParameterRow]) -> float:
    return math.fsum(each.part or 0 for each in parameters)


def _listed(words: Sequence[str]) -> str:
    return " and ".join(filter(None, (", ".join(words[:-1]), *words[-1:])))


def _quoted(name: str) -> str:
    return f'module "{name}"' if name.isdigit() else name


def _without_numbers(name: str) -> str:
    return re.sub(r"(?<![^.])\d+(?![^.])", "#", name)
