"""Ties that float32's own rounding decides: between two experts' scores, or on which side of zero a ReLU's input is."""

from typing import Any

import torch

from ..compat import reruns

CHOICES = frozenset({"topk", "sort", "argsort", "argmax", "argmin", "max", "min"})
_TIE = 1e-5  # of the largest score. Two float32 runs of the same sums stay well within it
_RAMP = 0.01  # of the mean activation: the stretch over which a ReLU's gradient fades in


class SettledTies(reruns.RerunMode):
    """Of scores that are equal but for float32's rounding, the first wins, whichever op makes the choice."""

    def __init__(self, *, only_counts: bool = False) -> None:
        super().__init__()
        self._only_counts = only_counts
        self.ties = 0

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        name = func.__name__.partition(".")[0]
        if name not in CHOICES or not args[0].is_floating_point() or not args[0].numel() or not args[0].dim():
            return result
        given = reruns.arguments_by_name(func, args, kwargs or {})
        dim = given.get("dim", -1 if name in ("topk", "sort", "argsort") else None)
        if dim is None or "values" in given or "out" in given:
            return result
        is_descending = given.get("largest", True) if name == "topk" else given.get("descending", "max" in name)
        indices = result if isinstance(result, torch.Tensor) else result[1]
        kept = indices if indices.dim() == args[0].dim() else indices.unsqueeze(dim)
        order = self._order(args[0], dim, kept.size(dim), is_descending=is_descending)
        if self._only_counts:
            return result
        picks = order.reshape(indices.shape)
        return picks if result is indices else (args[0].gather(dim, order).reshape(indices.shape), picks)

    def _order(self, scores: torch.Tensor, dim: int, count: int, *, is_descending: bool) -> torch.Tensor:
        values, indices = scores.movedim(dim, -1).sort(descending=is_descending)
        scale = values.nan_to_num(0, 0, 0).abs().amax(-1, keepdim=True)
        is_step = values.diff(prepend=values[..., :1]).abs() > _TIE * scale
        self.ties += int((~is_step[..., 1 : count + 1]).any(-1).sum())
        ranks = is_step.cumsum(-1) * values.size(-1) + indices
        return indices.gather(-1, ranks.argsort()[..., :count]).movedim(-1, dim).contiguous()


class SoftReluGradients(reruns.RerunMode):
    """One activation in ten million falls on the other side of zero, and that alone moves a gradient by 3e-4."""

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is not torch.ops.aten.threshold_backward.default:
            return func(*args, **(kwargs or {}))
        gradient, activations, threshold = args
        above = (activations - threshold).clamp_(min=0)
        return gradient * above.div_(above.mean() * _RAMP + torch.finfo(above.dtype).tiny).clamp_(max=1)
