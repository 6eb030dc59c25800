"""The options, defined once for every way in, the config file and the flags."""

import os
import re
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field, fields
from functools import partial
from pathlib import Path
from typing import Any

import torch

from .errors import PrecisionValueError, unknown
from .policy.matmul import parse_level
from .policy.ops import parse_ops
from .policy.precision import Precision, parse_dtype, parse_precision
from .util.patterns import Patterns


def _choice(what: str, value: object, valid: tuple[str, ...]) -> str:
    if not isinstance(value, str) or value.strip().lower() not in valid:
        raise unknown(what, value, valid)
    return value.strip().lower()


def _parse_severity(value: object) -> dict[str, str]:
    if not isinstance(value, Mapping):
        raise PrecisionValueError(f"expected rule names with 'off', 'warning' or 'error', not {value!r:.60}")
    return {
        str(rule).strip().lower(): _choice("severity", "off" if level is False else level, ("off", "warning", "error"))
        for rule, level in value.items()
    }


def _parse_compare(value: object) -> str:
    return _choice("value", "off" if value is False else value, ("light", "full", "off"))  # YAML reads off as False


def _parse_switch(value: object) -> bool:
    on, off = ("true", "yes", "on"), ("false", "no", "off")
    return _choice("value", str(value), (*on, *off)) in on


def _parse_count(value: object) -> int:
    if not isinstance(value, int | str) or not re.fullmatch(r"\s*[0-9]{1,18}\s*", str(value)):
        raise PrecisionValueError(f"expected a whole number, 0 or more, not {value!r:.60}")
    return int(value)


def _parse_path(value: object) -> Path:
    if not isinstance(value, str | os.PathLike) or not os.fspath(value).strip() or "\0" in os.fspath(value):
        raise PrecisionValueError(f"expected a file's path, not {value!r:.60}")
    return Path(os.path.abspath(os.path.expanduser(value)))  # now, since the script may change its folder


def _option(default: Any, parse: Callable[[Any], Any], accepts: object, help: str, *, changes: bool = False) -> Any:
    """`accepts` is the type that LightningCLI sees; `changes` marks an option that changes the run."""
    return field(
        default_factory=lambda: parse(default) if default is not None else None,
        metadata={"default": default, "parse": parse, "accepts": accepts, "help": help, "changes": changes},
    )


_TEXTS = str | list[str]


@dataclass(frozen=True)
class Options:
    """Checked and parsed options. Build them with `parse_options`."""

    precision: Precision | str | None = _option(
        None, parse_precision, str | int | bool, "apply this precision, or 'auto'", changes=True
    )
    weight_dtype: torch.dtype | None = _option(
        None, parse_dtype, str, "the dtype that you mean to train weights in, if not the precision's own"
    )
    matmul_precision: str | None = _option(
        None, parse_level, str, "the float32 matmul level: highest, high or medium", changes=True
    )
    exclude: Patterns = _option((), Patterns, _TEXTS, "tensors left out of the rules on dtypes and rounding")
    keep_fp32: Patterns = _option((), Patterns, _TEXTS, "modules and tensors to keep in float32", changes=True)
    fp32_ops: tuple[str, ...] = _option((), parse_ops, _TEXTS, "ops to run in float32, or their file", changes=True)
    low_precision_ops: tuple[str, ...] = _option(
        (), parse_ops, _TEXTS, "ops to run in the run's 16-bit dtype, or their file", changes=True
    )
    fsdp_reduce_dtype: torch.dtype | None = _option(
        None, parse_dtype, str, "the dtype that FSDP reduces gradients in", changes=True
    )
    fsdp_buffer_dtype: torch.dtype | None = _option(
        None, parse_dtype, str, "the dtype that FSDP1 casts buffers to", changes=True
    )
    severity: Mapping[str, str] = _option({}, _parse_severity, dict[str, str | bool], "off, warning or error, by rule")
    fail_on: str = _option(
        "error",
        partial(_choice, "value", valid=("error", "warning", "unchecked", "never")),
        str,
        "what stops the run: error, warning, unchecked or never",
    )
    watch_steps: int = _option(3, _parse_count, int, "first optimizer steps to watch closely")
    check_every: int = _option(100, _parse_count, int, "optimizer steps between later light checks")
    report_path: Path | None = _option(None, _parse_path, str, "where to write the report as JSON")
    fp32_modules: Patterns = _option((), Patterns, _TEXTS, "modules that compute in float32", changes=True)
    compare: str = _option("light", _parse_compare, str | bool, "how much to shadow in float32: light, full or off")
    stop_on_non_finite: bool = _option(False, _parse_switch, bool, "stop before an update with inf or NaN gradients")
    log_findings: bool = _option(True, _parse_switch, bool, "pass findings and curves on to the run's loggers")
    watch_every: int = _option(1000, _parse_count, int, "optimizer steps between later looks at one pass; 0 is never")

    @property
    def has_op_lists(self) -> bool:
        return bool(self.fp32_ops or self.low_precision_ops)


OPTIONS = {option.name: option.metadata for option in fields(Options)}


def parse_option(name: object, value: object, rules: Collection[str]) -> Any:
    """One option's parsed value, where `rules` are the names that `severity` may use."""
    if name not in OPTIONS:
        raise unknown("option", name, OPTIONS)
    try:
        parsed = OPTIONS[str(name)]["parse"](value) if value is not None else None
        for rule in parsed if name == "severity" and parsed else ():
            if rule not in rules:
                raise unknown("rule", rule, rules)
    except PrecisionValueError as error:
        raise PrecisionValueError(f"{name}: {error}") from None
    return parsed


def parse_options(*layers: Mapping[str, object], rules: Collection[str]) -> Options:
    """Options from layers of raw values. A later layer wins, rule by rule for `severity`; `None` sets nothing."""
    values: dict[str, Any] = {}
    for layer in layers:
        for name, value in layer.items():
            if (parsed := parse_option(name, value, rules)) is not None:
                values[name] = {**values.get(name, {}), **parsed} if name == "severity" else parsed
    options = Options(**values)
    if both := [op for op in options.fp32_ops if op in options.low_precision_ops]:
        raise PrecisionValueError(f"{', '.join(both)}: listed in both fp32_ops and low_precision_ops; choose one")
    return options
