"""The shadow goes through 8 bits, forward and backward: its figures are those of the same model left in float32."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from precision_hooks import compare_to_float32
from precision_hooks.shadow.measure import RangeLosses
from tests.shadow.support import recording
from tests.support import BF16

pytestmark = pytest.mark.filterwarnings("ignore")
E4M3, E5M2 = torch.float8_e4m3fn, torch.float8_e5m2


def mlp():
    return nn.Sequential(nn.Linear(64, 128, bias=False), nn.GELU(), nn.Linear(128, 64, bias=False))


def with_torchao(recipe, emulate):
    def convert(net):
        float8 = pytest.importorskip("torchao.float8")
        config = float8.Float8LinearConfig.from_recipe_name(recipe)
        object.__setattr__(config, "emulate", emulate)
        return float8.convert_to_float8_training(net, config=config)

    return convert


def with_mxfp8(net):
    config = pytest.importorskip("torchao.prototype.moe_training.config")
    from torchao.quantization import quantize_

    quantize_(net, config.MXFP8TrainingOpConfig.from_recipe(config.MXFP8TrainingRecipe.MXFP8_EMULATED_RCEIL))
    return net


def quantize(x, dtype):
    scale = x.abs().amax().float() / torch.finfo(dtype).max
    return (x / scale).to(dtype), scale


def product(left, right, dtype=E4M3):
    (left, of_left), (right, of_right) = quantize(left.contiguous(), dtype), quantize(right.T.contiguous(), E4M3)
    return torch._scaled_mm(left, right.T, of_left, of_right, out_dtype=torch.float32)


class ScaledProduct(torch.autograd.Function):
    @staticmethod
    def forward(context, x, weight):
        context.save_for_backward(x, weight)
        return product(x, weight.T)

    @staticmethod
    def backward(context, gradient):
        x, weight = context.saved_tensors
        return product(gradient, weight, E5M2), product(gradient.T, x, E5M2)


def with_layers(function):
    def convert(net):
        for layer in net[::2]:
            layer.forward = lambda x, layer=layer: function(x, layer.weight)
        return net

    return convert


WAYS = {
    "plain casts": with_layers(lambda x, weight: F.linear(x.to(E4M3).float(), weight.to(E5M2).float())),
    "by hand": with_layers(ScaledProduct.apply),
    "tensorwise": with_torchao("tensorwise", False),
    "tensorwise, emulated": with_torchao("tensorwise", True),
    "rowwise": with_torchao("rowwise", False),
    "mxfp8": with_mxfp8,
}


def distance(real, exact):
    return ((real.double() - exact).norm() / exact.double().norm()).item()


def gradients(net):
    return torch.cat([each.grad.flatten() for each in net.parameters()])


@pytest.mark.parametrize(
    ("way", "autocast"), [*((way, False) for way in WAYS), ("tensorwise", True), ("rowwise", True)]
)
@pytest.mark.skipif(torch.__version__ < "2.9", reason="this torch has no fp8 matmul for a CPU")
def test_the_figures_are_true(way, autocast):
    dtype = BF16 if way == "mxfp8" else torch.float32
    net, x, seed = mlp().to(dtype), torch.randn(128, 64).to(dtype), torch.randn(128, 64)
    wide = copy.deepcopy(net).float()
    ((exact := wide(x.float())) * seed).sum().backward()
    net = WAYS[way](net)
    with compare_to_float32(net) as comparison:
        with torch.autocast("cpu", BF16, enabled=autocast):
            output = net(x)
        (output * seed).sum().backward()
    assert comparison.findings == [] and [entry for entry in comparison.not_checked if "choices" not in entry] == []
    assert (
        comparison.output_error == pytest.approx(distance(output, exact), rel=0.02) and comparison.output_error > 0.02
    )
    assert comparison.gradient_error == pytest.approx(distance(gradients(net), gradients(wide)), rel=0.02)
    assert sum(comparison.modules[name].share for name in "012") == pytest.approx(1, abs=0.05)


@pytest.mark.parametrize("rows", [16, 4096], ids=["whole", "sampled"])
def test_a_cast_counts_what_it_flushes_and_saturates(rows):
    x = torch.tensor([0, 1e-5, 1e-5, 1, 1, 1, 1, 1000]).repeat(rows, 32)
    with recording() as recorder:
        x.clamp(-448, 448).to(E4M3)
    (measured,) = recorder.shadow.measured.values()
    losses = RangeLosses(*recorder.shadow.graph.read()[measured.range_losses])
    assert losses == tuple(measured.values * eighths / 8 for eighths in (2, 1, 7))
    assert measured.is_sampled == (rows > 16)
