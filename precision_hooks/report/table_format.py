"""How a comparison's table is stored in a report."""

import math
from collections.abc import Mapping
from typing import Any

# Keys are left out where they are empty, so that a report is written in the lowest version that holds it.
_ADDED_IN = {
    3: frozenset(
        {"is_lower_bound", "is_replayed", "share", "had_backward", "shadowed", "choices"}
        | {"output_error", "output_unit", "kl_divergence", "worst_likely_token", "top_picks_differ"}
    ),
    4: frozenset(
        {"is_sampled", "output_is_sampled", "output_leaves_out_choices", "output_of", "flops", "fp8_casts"}
        | {"gradient_error", "parameters", "gradient_sources", "output_error_at_least", "gradient_error_at_least"}
    ),
}
_MAY_BE_TEXT = frozenset(  # JSON has no inf and no NaN
    {"error", "added", "largest", "loss", "float32_loss", "gradient_cosine", "gradient_error", "output_error", "part"}
    | {"output_error_at_least", "gradient_error_at_least"}
)


def lowest_version(plain: Mapping[str, Any]) -> int:
    """Of the report's format, that holds this table."""
    keys = {key for each in (plain, *plain["rows"]) for key in each}
    return max((version for version, added in _ADDED_IN.items() if keys & added), default=2)


def to_plain(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: to_plain(item) for key, item in value.items() if not _is_left_out(key, item)}
    if isinstance(value, tuple):
        return list(map(to_plain, value))
    return str(value) if isinstance(value, float) and not math.isfinite(value) else value


def _is_left_out(key: str, value: Any) -> bool:
    is_empty = value is False or value in (None, (), {}, "")
    return is_empty and any(key in added for added in _ADDED_IN.values())


def from_plain(data: Mapping[str, Any]) -> dict[str, Any]:
    values = dict(data)
    for key, value in values.items():
        if isinstance(value, list):
            values[key] = tuple(value)
        elif key in _MAY_BE_TEXT and isinstance(value, str):
            values[key] = float(value)
    return values
