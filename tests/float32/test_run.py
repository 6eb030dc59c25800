"""The float32 run, held against the same code written in float32."""

import copy
import random
import threading

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

from precision_hooks.float32 import Draws, NoFloat32Run, run_in_float32

BF16 = torch.bfloat16


def close(actual, expected):
    assert actual.dtype == torch.float32
    torch.testing.assert_close(actual, expected, rtol=2e-5, atol=2e-6)


def mlp():
    return nn.Sequential(nn.Linear(16, 32), nn.LayerNorm(32), nn.GELU(), nn.Linear(32, 16))


def step(forward, x):
    output = forward(x)
    output.float().square().sum().backward()
    return output.detach()


def under_autocast(model, x):
    with torch.autocast("cpu", BF16):
        return model(x)


WAYS = {
    "plain": lambda model, x: model(x),
    "its own autocast": under_autocast,
    "casts by hand": lambda model, x: model(x.half().bfloat16().type_as(model[0].weight)).to(torch.float8_e4m3fn),
    "checkpoint": lambda model, x: checkpoint(under_autocast, model, x, use_reentrant=False),
    "reentrant": lambda model, x: checkpoint(model, x.clone().requires_grad_(), use_reentrant=True),
    "compiled": lambda model, x: torch.compile(model, backend=lambda graph, inputs: 1 / 0)(x),
    "never called": lambda model, x: model[3].forward(model[:3](x)),
}


@pytest.mark.parametrize("dtype", [torch.float32, BF16, torch.float16])
@pytest.mark.parametrize("way", WAYS)
def test_output_and_gradients_are_float32s(way, dtype):
    model, x = mlp().to(dtype), torch.randn(4, 16).to(dtype)
    twin = copy.deepcopy(model).float()
    expected, parameters = step(twin, x.float()), list(model.parameters())
    parameters[0].grad = before = torch.ones_like(parameters[0])

    with torch.autocast("cpu", BF16):
        run = run_in_float32(lambda: step(lambda x: WAYS[way](model, x), x))
        assert torch.is_autocast_enabled("cpu") and torch.is_autocast_cache_enabled()

    close(run.output, expected)
    for ours, theirs, after in zip(parameters, twin.parameters(), model.parameters(), strict=True):
        close(run.gradients[ours], theirs.grad)
        assert after is ours and ours.dtype == dtype
    assert parameters[0].grad is before and before.eq(1).all() and parameters[1].grad is None


def test_a_buffer_keeps_its_dtype_for_an_assertion():
    class Rotary(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("cos", torch.randn(16).bfloat16())

        def forward(self, x):
            assert self.cos.dtype == BF16
            return x.bfloat16() * self.cos[:16]

    model, x = Rotary(), torch.randn(4, 16)
    close(run_in_float32(lambda: model(x)).output, x * model.cos.float())


def test_an_assertion_on_an_activation_is_the_reason():
    def flash(x):
        assert x.bfloat16().dtype == BF16

    with pytest.raises(NoFloat32Run, match=r"AssertionError.*test_run.py:\d+") as caught:
        run_in_float32(lambda: flash(torch.ones(2)))
    assert isinstance(caught.value.__cause__, AssertionError)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("dtype", [BF16, torch.float32])
def test_writes_into_a_static_cache_keep_all_bits_and_are_undone(dtype, mode):
    cache, keys = torch.zeros(1, 2, 6, 8, dtype=dtype), torch.randn(1, 2, 6, 8)
    view = cache[:, :, 3:]

    def attend():
        cache[:, :, :3] = keys[:, :, :3]
        view.copy_(keys[:, :, 3:].to(dtype))
        return F.scaled_dot_product_attention(keys.to(dtype), cache, cache)

    with mode():
        close(run_in_float32(attend).output, F.scaled_dot_product_attention(keys, keys, keys))
    assert not cache.any()


@pytest.mark.parametrize("recipe", ["tensorwise", "rowwise"])
def test_torchaos_fp8_layers(recipe):
    float8 = pytest.importorskip("torchao.float8")
    twin, x = mlp(), torch.randn(16, 16)
    config = float8.Float8LinearConfig.from_recipe_name(recipe)
    model = float8.convert_to_float8_training(copy.deepcopy(twin), config=config)
    run = run_in_float32(lambda: step(lambda x: under_autocast(model, x), x))
    close(run.output, step(twin, x))
    torch.testing.assert_close(run.gradients[model[0].weight], twin[0].weight.grad, rtol=1e-4, atol=1e-5)


def test_scaled_mm():
    a, b, scale = torch.randn(16, 32), torch.randn(16, 32).to(torch.float8_e4m3fn), torch.tensor(0.5)
    run = run_in_float32(lambda: torch._scaled_mm(a.to(b.dtype), b.t(), scale, scale, out_dtype=BF16))
    close(run.output, a @ b.float().t() / 4)


def test_nothing_is_left_changed():
    model = nn.Sequential(nn.Embedding(9, 8, max_norm=0.5), nn.BatchNorm1d(8), nn.Dropout())
    generator, seen = torch.Generator().manual_seed(1), []
    model[1].weight.register_post_accumulate_grad_hook(seen.append)
    before = copy.deepcopy(model.state_dict()), torch.get_rng_state(), generator.get_state()
    python_state = random.getstate()

    def train():
        torch.set_float32_matmul_precision("medium")
        model.cached = torch.randn(2, generator=generator) + torch.rand(2, generator=generator) + random.random()
        step(model, torch.arange(9))
        model.eval()
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        run_in_float32(train, models=[model])
    after = model.state_dict(), torch.get_rng_state(), generator.get_state()
    torch.testing.assert_close(after, before, rtol=0, atol=0)
    assert model.training and not hasattr(model, "cached") and not seen and random.getstate() == python_state
    assert torch.get_float32_matmul_precision() == "highest"


def test_bare_tensors_and_custom_functions():
    class Scale(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, weight):
            assert x.dtype == weight.dtype
            ctx.save_for_backward(x, weight)
            return x * weight

        @staticmethod
        def backward(ctx, gradient):
            return tuple((gradient * each).bfloat16() for each in reversed(ctx.saved_tensors))

    x, weight = torch.randn(8, requires_grad=True), torch.randn(8).bfloat16().requires_grad_()
    run = run_in_float32(lambda: Scale.apply(x.bfloat16(), weight).sum().backward())
    close(run.gradients[weight], x.detach())
    close(run.gradients[x], weight.detach().float())
    assert x.grad is None and weight.grad is None


def test_a_graph_from_before_is_not_run_or_freed():
    leaf = torch.randn(8, requires_grad=True)
    hidden = leaf.exp()
    run = run_in_float32(lambda: hidden.square().sum().backward())
    close(run.gradients[hidden], 2 * hidden.detach())
    assert leaf.grad is None
    hidden.sum().backward()


def test_a_write_to_an_upcast_does_not_reach_its_source():
    def centre(x):
        x = x.bfloat16()
        return x.float().sub_(1) + x

    x = torch.randn(8)
    close(run_in_float32(lambda: centre(x)).output, 2 * x - 1)


def test_constants_are_not_rounded():
    close(run_in_float32(lambda: torch.tensor([0.1], dtype=BF16) + 0).output, torch.tensor([0.1]))


def test_draws_are_those_of_the_real_run():
    def noisy():
        x = torch.ones(64, dtype=BF16)
        return F.dropout(torch.randn_like(x) + torch.rand(64, dtype=BF16) + torch.empty_like(x).normal_())

    state = torch.get_rng_state()
    with Draws().recording() as draws:
        real = noisy()
    torch.set_rng_state(state)
    torch.testing.assert_close(run_in_float32(noisy, draws=draws).output, real.float(), rtol=0.02, atol=0.05)


def test_a_custom_op_is_named_and_its_own_casts_are_widened():
    @torch.library.custom_op("float32_test::double", mutates_args=())
    def double(x: torch.Tensor) -> torch.Tensor:
        return (x.bfloat16() * 2).to(x.dtype)

    x = torch.randn(8)
    run = run_in_float32(lambda: double(x))
    close(run.output, x * 2)
    assert run.kernels == ("float32_test::double",)


def test_other_values_for_a_weight_and_a_buffer():
    twin, x = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4)).eval(), torch.randn(3, 4)
    twin[1].running_mean.normal_()
    model = copy.deepcopy(twin).bfloat16()
    values = dict(zip(model.state_dict(keep_vars=True).values(), twin.state_dict().values(), strict=True))
    close(run_in_float32(lambda: model(x), values=values).output, twin(x))


def test_what_cannot_be_proved_is_told():
    with pytest.raises(NoFloat32Run, match="reads the bits"):
        run_in_float32(lambda: torch.ones(4).bfloat16().view(torch.int16))

    def on_a_thread():
        thread = threading.Thread(target=model, args=(torch.ones(16),))
        thread.start()
        thread.join()

    model = mlp()
    with pytest.raises(NoFloat32Run, match="another thread"):
        run_in_float32(on_a_thread, models=[model])


def test_a_tensor_made_from_python_numbers_is_the_runs_own():
    close(run_in_float32(lambda: torch.tensor([1.0, 2.0]).add_(1)).output, torch.tensor([2.0, 3.0]))
