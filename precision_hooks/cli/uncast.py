"""A model's float32 values from before Lightning cast it, so that plans start from the model as the user has it."""

from collections.abc import Callable
from types import ModuleType
from typing import Any

import torch
from torch import nn

from ..compat.patching import Lifetime
from ..compat.walk import Entry, entries, registry

_PACKAGES = ("lightning.pytorch", "lightning.fabric", "pytorch_lightning", "lightning_fabric")


class UncastWeights:
    def __init__(self) -> None:
        self._saved: list[tuple[Entry, torch.Tensor]] = []

    def listen(self, during: Lifetime) -> None:
        def patch(module: ModuleType) -> None:
            during.intercept(module.HalfPrecision, "convert_module", self._convert)

        for package in _PACKAGES:
            during.when_imported(f"{package}.plugins.precision.half", patch)

    def restore(self) -> None:
        """The script is about to end, so this may change its model for good."""
        while self._saved:
            entry, values = self._saved.pop()
            for module, key in entry.slots:
                table = registry(module, entry.is_buffer)
                if key not in table or table[key] is None or table[key].shape != values.shape:
                    continue
                moved = values.to(table[key].device)
                is_unchanged = torch.equal(moved.to(table[key].dtype), table[key])  # or else loaded or updated since
                table[key].data = moved if is_unchanged else table[key].data.float()

    def _convert(self, proceed: Callable[..., Any], plugin: object, module: nn.Module) -> Any:
        has_values = (
            entry for entry in entries(module) if not entry.tensor.is_meta and not nn.parameter.is_lazy(entry.tensor)
        )
        self._saved += [(entry, entry.tensor.data) for entry in has_values if entry.tensor.dtype == torch.float32]
        return proceed(plugin, module)
