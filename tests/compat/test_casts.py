"""What the boundary casts count on in torch."""

import pytest
import torch
from torch import nn

from precision_hooks.compat.tensors import is_written, makes_new_tensors
from precision_hooks.compat.walk import holds_integer_weights, weight_hooks


def test_a_write_through_a_view_is_counted_and_a_cast_is_not():
    cast = torch.ones(2, dtype=torch.bfloat16).float()
    assert not is_written(cast)
    with torch.inference_mode():
        cast[0].zero_()
        assert is_written(cast) and not is_written(torch.ones(2))


@pytest.mark.filterwarnings("ignore")
def test_torchs_own_quantized_layers_keep_their_weights_in_packed_params():
    net = nn.Sequential(nn.Linear(4, 4))
    (quantized,) = torch.ao.quantization.quantize_dynamic(net, {nn.Linear})
    assert quantized._packed_params is not None and holds_integer_weights(quantized)
    assert not holds_integer_weights(net[0])


def test_schemas_tell_computing_from_viewing_and_writing():
    assert all(map(makes_new_tensors, ("exp", "mul", "sum", "cat")))
    assert not any(map(makes_new_tensors, ("mul_", "view", "detach", "to", "size", "register_hook", "")))


@pytest.mark.filterwarnings("ignore:.*deprecated")
@pytest.mark.parametrize("apply", [nn.utils.weight_norm, nn.utils.spectral_norm])
def test_a_weight_hook_calls_its_own_compute_weight(apply):
    layer = apply(nn.Linear(2, 2, bias=False))
    (hook,) = weight_hooks(layer)
    hook.compute_weight = lambda module, **_: torch.zeros(2, 2)
    assert not layer(torch.ones(2)).any()
