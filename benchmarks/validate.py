"""A passing `validate_param_dtypes` on 20,000 tensors, beside a plain loop that scans substring exclusions."""

import functools
import statistics

import torch
from torch import nn

from precision_hooks import validate_param_dtypes

from .timing import Rows, interleave, ratio, timed


def blocks(tensors: int) -> nn.Module:
    """Ten tensors in each block, with names like a transformer's."""

    def block() -> nn.Module:
        attention = nn.ModuleDict(
            {name: nn.Linear(2, 2, bias=False) for name in ("q_proj", "k_proj", "v_proj", "o_proj")}
        )
        mlp = nn.ModuleDict({"up_proj": nn.Linear(2, 2), "down_proj": nn.Linear(2, 2)})
        return nn.ModuleDict({"self_attn": attention, "mlp": mlp, "norm": nn.LayerNorm(2)})

    return nn.ModuleDict({"layers": nn.ModuleList(block() for _ in range(tensors // 10))})


def plain_loop(model: nn.Module, dtype: torch.dtype, exclude: list[str]) -> None:
    for name, parameter in model.named_parameters():
        if exclude and any(part in name for part in exclude):
            continue
        if parameter.dtype != dtype:
            raise ValueError(name)


def run(device: str) -> Rows:
    model = blocks(20_000).bfloat16()
    for number in (0, 100):
        exclude = [f"layers.{index * 20}.norm" for index in range(number)]
        for name in exclude:  # so that each exclusion is needed
            model.get_submodule(name).float()
        loop = functools.partial(timed, functools.partial(plain_loop, model, torch.bfloat16, exclude))
        ours = functools.partial(
            timed, functools.partial(validate_param_dtypes, model, torch.bfloat16, exclude=exclude)
        )
        times = interleave({"loop": loop, "again": loop, "ours": ours}, rounds=21)
        yield f"{number} exclusions: the plain loop", f"{statistics.median(times['loop']) * 1e3:.0f} ms"
        yield f"{number} exclusions: the plain loop again", f"{ratio(times['loop'], times['again']):.2f}x as fast"
        yield f"{number} exclusions: validate_param_dtypes", f"{ratio(times['loop'], times['ours']):.1f}x as fast"
