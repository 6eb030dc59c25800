"""The figures of shadowed passes, from which a run's curves are drawn."""

from typing import NamedTuple

import torch

from .model import Site


class LargestActivation(NamedTuple):
    """The largest finite absolute value that an op downstream of a layer has made. Masks do not count."""

    value: float
    dtype: torch.dtype
    site: Site


class PassFigures(NamedTuple):
    """What one shadowed pass measured. None stands for a figure that it did not measure."""

    output_error: float | None = None
    output_unit: str | None = None
    output_error_at_least: float | None = None  # in its place, where some error is left out, as FSDP's of the weights
    largest: LargestActivation | None = None
    largest_in_float16: LargestActivation | None = None
    gradient_error: float | None = None
    gradient_error_at_least: float | None = None
    gradient_norm: float | None = None  # of float32's gradient, without a loss scaler's factor
    gradient_source: Site | None = None  # where most of that error comes in
    loss: float | None = None  # of a pass whose backward was compared
    shadowed: float | None = None  # the share of the ops that lead to the loss
    is_sampled: bool = False  # only some rows of the large tensors went through the shadow
    ran_short_of_memory: bool = False
    step: int = 0  # in which the pass ran
