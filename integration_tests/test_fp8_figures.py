"""A comparison's figures through 8-bit layers, against a float32 run without the package."""

import copy
import re

import pytest
import torch
from torch import nn

from integration_tests.test_gradient_figures import joined, relative
from precision_hooks import compare_to_float32
from tests.support import Moments, language_loss, llama, sentences

float8 = pytest.importorskip("torchao.float8")


def converted(net, emulate=True, **how):
    return float8.convert_to_float8_training(net, config=float8.Float8LinearConfig(emulate=emulate), **how)


def mlp():
    return nn.Sequential(nn.Linear(32, 64), nn.GELU(), nn.Linear(64, 64), nn.GELU(), nn.Linear(64, 32))


@pytest.mark.parametrize("emulate", [True, False])
@pytest.mark.parametrize("autocast", [False, True])
def test_errors_shares_and_gradients(emulate, autocast):
    twin, x = copy.deepcopy(net := mlp()), torch.randn(64, 32)
    (exact := twin(x)).square().mean().backward()
    converted(net, emulate, module_filter_fn=lambda module, name: name != "4")
    with compare_to_float32(net) as comparison:
        with torch.autocast("cpu", enabled=autocast):
            real = net(x).float()
        real.square().mean().backward()
    assert (comparison.findings, comparison.not_checked, comparison.table.choices) == ([], [], ())
    assert comparison.output_error == pytest.approx(relative(real, exact), rel=0.01)
    assert comparison.gradient_error == pytest.approx(relative(joined(net), joined(twin)), rel=0.01)
    assert comparison.flops == {"float8": 0.75, "bfloat16" if autocast else "float32": 0.25}
    assert {name for source in comparison.table.gradient_sources[:2] for name in source.modules} <= {"0", "2"}

    alone = converted(copy.deepcopy(twin), module_filter_fn=lambda module, name: name == "0")(x)
    share = (relative(alone, exact) / relative(real, exact)) ** 2
    assert comparison.modules["0"].share == pytest.approx(share, abs=0.07) and abs(comparison.table.unexplained) < 0.05


def test_the_table_shows_what_each_layers_range_loses():
    net, x = converted(mlp()), torch.randn(64, 32)
    x[0, 0] = 1e5
    scaled = (x * (448 / 1e5)).clamp(-448, 448).to(torch.float8_e4m3fn).float()
    with compare_to_float32(net) as comparison:
        net(x).sum().backward()
    casts = {(cast.name, cast.dtype.removeprefix("float8_")): cast for cast in comparison.table.fp8_casts}
    assert set(casts) == {(name, kind) for name in "024" for kind in ("e4m3fn", "e5m2")}
    assert casts["0", "e4m3fn"].flushed == pytest.approx((scaled == 0).float().mean().item(), rel=0.01)
    assert casts["0", "e4m3fn"].saturated == 0 and re.search(r"float8_e4m3fn +\d\d% +0%", str(comparison))
    assert "flushed" in comparison.to_html()


def test_a_transformers_ordinary_error_is_no_jump():
    net = converted(llama(initializer_range=0.3, num_hidden_layers=4))
    with compare_to_float32(net) as comparison:
        with torch.autocast("cpu"):
            loss = language_loss(net, sentences(1)[0])
        loss.backward()
    assert comparison.findings == [] and not comparison.table.choices
    assert max(module.error for module in comparison.modules.values()) > 0.1


def test_a_jump_behind_an_8_bit_layer_is_still_found():
    net = nn.Sequential(nn.Linear(32, 32), Moments(), nn.Linear(32, 32))
    nn.init.constant_(net[0].bias, 20)
    with compare_to_float32(converted(net)) as comparison, torch.autocast("cpu"):
        net(torch.randn(64, 32))
    assert [found.rule for found in comparison.findings] == ["amplified-rounding"]


def test_a_scale_that_is_rounded_to_a_power_of_two_is_no_choice():
    config = float8.Float8LinearConfig.from_recipe_name("rowwise")
    net = float8.convert_to_float8_training(mlp(), config=config)
    with compare_to_float32(net) as comparison:
        net(torch.randn(256, 32)).square().mean().backward()
    assert (comparison.not_checked, comparison.table.choices) == ([], ()) and comparison.output_error > 0.01
