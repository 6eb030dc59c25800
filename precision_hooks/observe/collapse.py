"""Real values that lie close together and far from zero, so that 16 bits cannot tell them apart."""

import torch

from ..facts import InputCollapse
from .samples import last_block

_FEWEST = 16  # values in a series
_FAR_FROM_ZERO = 4  # nearer, a narrow spread is normal: probabilities, cosines, unit norms
_FLOAT32_NOISE = 1e-6


def worst_collapse(name: str, tensor: torch.Tensor, dtype: torch.dtype) -> InputCollapse | None:
    """Of the whole tensor, of its worst column, and of its typical sample, the one that rounding harms most."""
    if not tensor.is_floating_point() or tensor.numel() < _FEWEST:
        return None
    values = last_block(tensor, 1 << 16).cpu().double()
    found = [_measure(name, "", values.flatten(), dtype)]
    if values.dim() > 1:
        columns, samples = values.flatten(0, -2).T, values.flatten(1)
        column, sample = int(_errors(columns, dtype).argmax()), int(_errors(samples, dtype).median(0).indices)
        found.append(_measure(name, f"column {tensor.size(-1) - len(columns) + column}", columns[column], dtype))
        found.append(_measure(name, "a typical sample", samples[sample], dtype))
    worst = found[0] if found[0].error > 0.5 else max(found, key=lambda collapse: collapse.error)
    return worst if worst.error else None


def _errors(series: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """For each row, the rounding error beside the spread of its values; 0 where that says nothing."""
    if series.size(1) < _FEWEST:
        return torch.zeros(len(series))
    spread, size = series.std(1), series.mean(1).abs()
    errors = (series.to(dtype) - series).std(1) / spread
    return errors.where((size > _FAR_FROM_ZERO) & (spread > _FLOAT32_NOISE * size) & errors.isfinite(), 0)


def _measure(name: str, part: str, values: torch.Tensor, dtype: torch.dtype) -> InputCollapse:
    before, after = len(values.unique()), len(values.to(dtype).unique())
    return InputCollapse(name, part, dtype, before, after, values.mean().item(), _errors(values[None], dtype).item())
