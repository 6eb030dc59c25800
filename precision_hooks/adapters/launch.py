"""The entry point that Lightning calls for every Trainer and Fabric. It imports nothing heavy."""

from typing import Any

from .launched import claim, is_launched


def lightning_callbacks() -> list[Any]:
    """A guard under `precision-hooks run`, and otherwise nothing."""
    if not is_launched():
        return []
    from .precision_guard import LaunchedGuard

    claim()
    return [LaunchedGuard()]
