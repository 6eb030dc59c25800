"""The float32 run that plans are held against."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from ...compat.distributed import has_fsdp
from ...compat.patching import Lifetime
from ...compat.tensors import local
from ...compat.walk import entries, is_quantized
from ...errors import PrecisionValueError
from ...float32 import Draws, run_in_float32
from ...shadow.distance import distance
from ...shadow.output import outputs_of
from .calls import CallKey, watch_calls
from .gradients import Gradients, gradients_of, loss_in

NOISE = 1e-4  # between two float32 runs, on a device whose kernels are not deterministic


@dataclass(frozen=True)
class Reference:
    outputs: dict[CallKey, torch.Tensor]
    gradients: Gradients
    draws: tuple[torch.dtype, ...]  # those of the run whose random numbers it drew, unless all were float32
    kernels: tuple[str, ...]  # that cannot be proved to compute in float32

    def agrees_with(self, other: "Reference") -> bool:
        def agree(one: torch.Tensor, another: torch.Tensor) -> bool:
            return one.shape == another.shape and (distance(one, another) or 0.0) <= NOISE

        same_calls = self.outputs.keys() == other.outputs.keys()
        return same_calls and all(agree(output, other.outputs[key]) for key, output in self.outputs.items())


def check_measurable(model: nn.Module) -> None:
    for entry in entries(model):
        tensor, name = entry.tensor, entry.names[0]
        if local(tensor) is not tensor or hasattr(tensor, "ds_tensor") or has_fsdp([entry.slots[0][0], model]):
            raise PrecisionValueError(f"the model is sharded ({name}); a recommendation needs it whole, on one rank")
        if tensor.is_meta or nn.parameter.is_lazy(tensor):
            raise PrecisionValueError(f"{name} has no values yet: it is lazy, or on the meta device")
        if is_quantized(tensor) and not entry.is_buffer:
            raise PrecisionValueError(f"{name} is quantized, so there is no float32 model to measure against")


def take_reference(
    model: nn.Module, forward: Callable[[], object], *, with_gradients: bool, draws: tuple[torch.dtype, ...] = ()
) -> Reference:
    """Raises `NoFloat32Run` if the code does not run in float32."""
    outputs: dict[CallKey, torch.Tensor] = {}
    calls: list[CallKey] = []

    def keep(key: CallKey, module: nn.Module, result: Any) -> None:
        calls.append(key)
        for tensor in outputs_of(result)[:1]:
            outputs[key] = tensor.detach().clone()

    def run() -> Gradients:
        with Lifetime() as during, torch.set_grad_enabled(with_gradients):
            watch_calls(model, during, keep)
            result = forward()
            during.close()  # a checkpoint calls modules again in the backward pass
            if not (with_gradients and outputs):
                return {}
            loss_in(result).backward()
            return gradients_of(model)

    same_draws = Draws()
    same_draws.dtypes += draws
    exact = run_in_float32(run, models=[model], draws=same_draws)
    if not calls:
        raise PrecisionValueError(f"forward() never called the model ({type(model).__name__}), nor a part of it")
    if not outputs:
        raise PrecisionValueError("the model returned no floating-point tensor, so it has no error to measure")
    return Reference(outputs, exact.output, draws, exact.kernels)
