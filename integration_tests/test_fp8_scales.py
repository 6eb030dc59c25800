"""`missing-fp8-scale`: stored weights that have lost their scale, and casts that never had one."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from integration_tests.support import plain_loop
from precision_hooks import guard_model
from tests.support import BF16, finding, own_faults, rules

pytestmark = pytest.mark.filterwarnings("ignore")
E4M3, E5M2 = torch.float8_e4m3fn, torch.float8_e5m2
RULE = "missing-fp8-scale"
X = torch.randn(32, 64, generator=torch.Generator().manual_seed(0))


def train(net, *, steps=4, compiled=False, **options):
    optimizer = torch.optim.SGD([p for p in net.parameters() if p.requires_grad], 0.01)
    model = torch.compile(net, backend="aot_eager") if compiled else net
    with guard_model(net, optimizer, fail_on="never", **options) as guard:
        plain_loop(model, optimizer, [X] * steps, autocast=BF16, loss=lambda net, x: F.mse_loss(net(x).float(), x))
    assert not own_faults(guard.report), guard.report.not_checked
    return guard.report


def scaled_mm(x, weight, scale):
    if torch.__version__ < "2.9":
        pytest.skip("this torch has no fp8 matmul for a CPU")
    own = x.detach().abs().amax().float() / 448
    return torch._scaled_mm((x.detach() / own).to(E4M3), weight.t(), own, scale, out_dtype=BF16)


WAYS = {
    "on the weights": lambda x, w, s: F.linear(x, w.to(x.dtype) * s),
    "as a number": lambda x, w, s: F.linear(x, s.item() * w.to(x.dtype)),
    "as a divisor": lambda x, w, s: F.linear(x, w.float() / (1 / s)),
    "for each row": lambda x, w, s: F.linear(x, w.to(x.dtype) * s.expand(64, 1)),
    "on the result": lambda x, w, s: (x @ w.to(x.dtype).T).float() * s,
    "on the input": lambda x, w, s: F.linear(x * s, w.to(x.dtype)),
    "in the kernel": scaled_mm,
}


class Stored(nn.Module):
    """A layer of an fp8 checkpoint. Its scale stays at 1 unless it is loaded."""

    def __init__(self, way, *, is_loaded, dtype=E4M3):
        super().__init__()
        weight = torch.randn(64, 64) / 8
        scale = weight.abs().max() / torch.finfo(dtype).max
        self.weight = nn.Parameter((weight / scale).to(dtype), requires_grad=False)
        self.register_buffer("weight_scale", scale if is_loaded else torch.ones(()))
        self.way = WAYS[way]

    def forward(self, x):
        return self.way(x, self.weight, self.weight_scale)


class HandNorm(nn.Module):
    def forward(self, x):
        return x * x.float().square().mean(-1, keepdim=True).rsqrt()


def around(layer):
    return nn.Sequential(nn.Linear(64, 64), layer, HandNorm(), nn.Linear(64, 64))


@pytest.mark.parametrize("way", WAYS)
def test_a_scale_that_was_not_loaded(way):
    assert rules(train(around(Stored(way, is_loaded=True)))) == []
    report = train(around(Stored(way, is_loaded=False)))
    assert rules(report) == [RULE] and finding(report, RULE).names == ("1",)
    assert "weights of up to 448" in finding(report, RULE).evidence[0]


def test_in_e5m2_and_left_out_by_exclude():
    def net():
        return around(Stored("on the weights", is_loaded=False, dtype=E5M2))

    assert "float8_e5m2" in finding(train(net()), RULE).message
    assert rules(train(net(), exclude=[Stored])) == []


@pytest.mark.skipif(torch.__version__ < "2.13", reason="graphs are replayed from torch 2.13 on")
@pytest.mark.parametrize("is_loaded", [True, False])
def test_in_compiled_code(is_loaded):
    torch.compiler.reset()
    report = train(around(Stored("on the weights", is_loaded=is_loaded)), compiled=True)
    assert rules(report) == ([] if is_loaded else [RULE])


@pytest.mark.parametrize("is_loaded", [True, False])
def test_in_inference(is_loaded):
    net = around(Stored("on the weights", is_loaded=is_loaded))
    with guard_model(net) as guard, torch.inference_mode():
        [net(X).sum().item() for _ in range(2)]
    assert rules(guard.report) == ([] if is_loaded else [RULE])


def test_layerwise_casting_is_sound():
    from diffusers.hooks import apply_layerwise_casting

    frozen = nn.Sequential(nn.Linear(64, 64), nn.GELU(), nn.Linear(64, 64)).requires_grad_(False)
    frozen[0].weight.mul_(0.01)  # so that the first cast, before the run, flushes most of it
    apply_layerwise_casting(frozen, E4M3, BF16, skip_modules_pattern=None)
    report = train(around(frozen))
    assert frozen[0].weight.dtype == E4M3
    assert (rules(report), report.not_checked, report.flops) == ([], [], {"bfloat16": 1.0})


class Casts(nn.Module):
    def __init__(self, size, cast):
        super().__init__()
        self.size, self.cast = size, cast

    def forward(self, x):
        values = x.detach().float() * self.size
        return x + (self.cast(values) / self.size - x).detach()


def with_a_scale(x):
    scale = x.abs().amax() / 448
    return (x / scale).clamp(-448, 448).to(E4M3).float() * scale


@pytest.mark.parametrize(
    ("size", "cast", "told"),
    [
        (1e-3, lambda x: x.to(E4M3).float(), "flushes"),
        (1e-3, lambda x: torch.empty_like(x, dtype=E4M3).copy_(x).float(), "flushes"),
        (2e3, lambda x: x.clamp(-448, 448).to(E4M3).float(), "saturates"),
        (2e3, lambda x: x.clone().clamp_(-448, 448).to(E4M3).float(), "saturates"),
    ],
)
def test_a_cast_without_a_scale(size, cast, told):
    message = finding(train(around(Casts(size, cast))), RULE).message
    assert message.startswith(f"a cast to float8_e4m3fn {told}")
    assert RULE not in rules(train(around(Casts(size, with_a_scale))))
    assert RULE not in rules(train(around(Casts(1.0, cast))))


def test_a_batch_that_a_cast_flushes_is_told_once():
    net = nn.Sequential(Casts(5e-4, lambda x: x.to(E4M3).float()), nn.Linear(64, 64, bias=False))
    assert rules(train(net)) == [RULE]
    assert rules(train(net, severity={RULE: "off"})) == ["amplified-rounding"]


def test_the_share_that_is_told_is_true():
    net = nn.Sequential(Casts(2e-3, lambda x: x.to(E4M3).float()), nn.Linear(64, 64))
    truth = ((X * 2e-3).to(E4M3).float() == 0).float().mean().item()
    told = finding(train(net), RULE).message.split("flushes ")[1].partition("%")[0]
    assert float(told) / 100 == pytest.approx(truth, abs=0.04)


@pytest.mark.parametrize(
    "values",
    [lambda x: x.sign(), lambda x: x.index_fill(1, torch.tensor([1]), 1e6), torch.zeros_like],
    ids=["all at the limit", "one outlier flushes the rest", "zeros"],
)
def test_a_scaled_cast_is_sound_whatever_its_values(values):
    def cast(x):
        return x + 0 * with_a_scale(values(x)).nan_to_num()

    assert RULE not in rules(train(around(Casts(1.0, cast))))


def test_values_that_outgrow_a_fixed_scale_are_found_by_a_later_look():
    class Grows(Casts):
        def forward(self, x):
            self.size *= 2
            return super().forward(x)

    report = train(around(Grows(1.0, lambda x: x.clamp(-448, 448).to(E4M3).float())), steps=14, watch_every=6)
    assert "saturates" in finding(report, RULE).message


def test_gradients_that_are_cast_without_a_scale_under_the_full_comparison():
    class RoundsGradients(torch.autograd.Function):
        @staticmethod
        def forward(context, x):
            return x.clone()

        @staticmethod
        def backward(context, gradient):
            return gradient.to(E4M3).to(gradient.dtype)

    class Layer(nn.Module):
        def forward(self, x):
            return RoundsGradients.apply(x)

    assert "of a gradient to zero" in finding(train(around(Layer()), compare="full"), RULE).message
