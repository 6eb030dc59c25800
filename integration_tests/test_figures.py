"""A figure is that of a plain float32 run, or it is absent and the reason is told."""

import re
from contextlib import nullcontext

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from integration_tests.support import loop, plain_loop
from precision_hooks import PrecisionError, compare_to_float32, guard_model
from precision_hooks.guard.reporter import one_entry_per_rule
from precision_hooks.observe import passes
from precision_hooks.policy.matmul import current_level
from tests import stand_ins
from tests.support import BF16, Net, finding, points, python, rules, sgd, squared_error


@torch.library.custom_op("figure_tests::copy", mutates_args=())
def custom_op(x: torch.Tensor) -> torch.Tensor:
    return x.clone()


custom_op.register_autograd(lambda context, gradient: gradient)


def function(forward):
    members = {"forward": staticmethod(forward), "backward": staticmethod(lambda context, gradient: gradient)}
    return type("Function", (torch.autograd.Function,), members).apply


def raw_kernel(blank):
    def launch(context, x):
        out = blank(x)
        out.view(torch.uint8).numpy()[:] = x.detach().contiguous().view(torch.uint8).numpy()
        return out

    return function(launch)


KERNELS = {
    "figure_tests::copy": custom_op,
    "launch": raw_kernel(torch.empty_like),
    "in launch": raw_kernel(torch.zeros_like),
}


class Around(nn.Module):
    """A layer with large outputs, and then some code."""

    def __init__(self, code, layer=None):
        super().__init__()
        self.layer, self.code, self.last = layer or nn.Linear(16, 16), code, nn.Identity()

    def forward(self, x):
        return self.last(self.code(self.layer(x)))


def measured(net, device="cpu"):
    """The comparison, and the true error and cosine."""
    x, net = torch.randn(40, 2, 16, device=device), net.to(device)
    exact = net(x)
    seed = torch.randn_like(exact)
    wanted = torch.autograd.grad((exact * seed).sum(), list(net.parameters()))
    with compare_to_float32(net) as comparison:
        with torch.autocast(device, BF16):
            real = net(x).float()
        (real * seed).sum().backward()
    both = [torch.cat([g.flatten().double() for g in each]) for each in (wanted, (p.grad for p in net.parameters()))]
    return comparison, ((real - exact).norm() / exact.norm()).item(), torch.cosine_similarity(*both, 0).item()


def heads(x):
    return x.transpose(0, 1)[None]


class Both(nn.Bilinear):
    def forward(self, x):
        return super().forward(x, x)


def nearest(y):
    grid = torch.tensor([-1.0, 1.0], dtype=y.dtype, device=y.device).repeat(1, 4, 4, 1)
    return F.grid_sample(y[None], grid, "nearest", align_corners=True)


TARGETS, LENGTHS = torch.randint(1, 16, (2, 9)), torch.tensor([[40, 40], [9, 9]])
TRUE = {
    "attention": lambda: Around(lambda y: F.scaled_dot_product_attention(heads(y) + 9, heads(y).flip(2) + 9, heads(y))),
    "ctc": lambda: Around(lambda y: F.ctc_loss((9 * y).float().log_softmax(-1), TARGETS, *LENGTHS, reduction="none")),
    "lstm": lambda: Around(lambda y: y[0], nn.LSTM(16, 16, 2, bidirectional=True)),
    "bilinear": lambda: Around(lambda y: y, Both(16, 16, 8)),
    "out=": lambda: Around(lambda y: function(lambda c, x: torch.add(x, 50, out=torch.empty_like(x)))(y).softmax(-1)),
    "normalize": lambda: Around(lambda y: F.normalize(y + 3, dim=-1)),
    "instance norm": lambda: Around(lambda y: F.instance_norm(y, *(y.new_ones(2) / 3 for _ in "mv"))),
    "nearest pixel": lambda: Around(nearest),
    "batch norm": lambda: Around(nn.BatchNorm1d(2)),
}


@pytest.mark.parametrize("case", TRUE)
def test_the_figures_are_those_of_a_float32_run(case):
    needs_stand_in = case == "lstm" and not torch.ops.mkldnn._is_mkldnn_bf16_supported()
    if needs_stand_in and not hasattr(torch.library, "get_kernel"):
        pytest.skip("this CPU has no 16-bit LSTM, and this torch cannot lend its kernel to a stand-in")
    with stand_ins.onednn_lstm() if needs_stand_in else nullcontext():
        comparison, error, cosine = measured(TRUE[case]())
    assert comparison.not_checked == [] and comparison.modules[""].error == pytest.approx(error, rel=0.02)
    assert 1 - comparison.gradient_cosine == pytest.approx(1 - cosine, rel=0.1)


def test_torchs_own_samples():
    names = "addmm as_strided copysign cumprod nn.BatchNorm1d nn.GRU nn.MultiheadAttention nn.functional.conv2d var"
    result = python("-m", "integration_tests.figure_sweep", "--samples", 3, *names.split())
    assert result.returncode == 0 and re.search(r"0 false; .*\d\d true", result.stdout), result.stdout + result.stderr


@pytest.mark.parametrize("name", KERNELS)
def test_what_rests_on_a_kernel_without_a_shadow_is_not_measured(name):
    comparison, _, _ = measured(net := Around(lambda y: KERNELS[name](y).tanh()))
    assert (comparison.modules["last"].error, comparison.gradient_cosine) == (None, None)
    assert comparison.modules["layer"].error > 0 and re.search(f"{name} .*in Around", *comparison.not_checked)
    assert "gradients           not measured" in str(comparison) and "No op blew up" not in str(comparison)
    (entry,) = loop(nn.Sequential(nn.Linear(8, 16), net), points(3), "bf16").report.not_checked[:1]
    assert re.search(f"amplified-rounding.*{name} .*in 1", entry)


def test_check_raises_when_nothing_was_measured():
    with compare_to_float32(Net()) as comparison:
        pass
    with pytest.raises(PrecisionError, match="nothing to compare"):
        comparison.check()


def test_the_closing_line_gives_the_share_of_ops_that_were_shadowed(capsys):
    def share(net):
        loop(net, points(3), "bf16")
        return int(re.search(r"3 steps, .*, (\d+)% of ops shadowed", capsys.readouterr().err)[1])

    assert share(Net(32)) == share(Net(80_000)) == 100 > share(Around(custom_op, nn.Linear(8, 1)))


def test_flash_attention_is_causal_from_the_lower_right():
    def attend(y):
        return torch.ops.aten._scaled_dot_product_flash_attention(heads(y)[:, :, :4], heads(y), heads(y), 0.0, True)[0]

    with stand_ins.flash_attention(), compare_to_float32(net := Around(attend)) as comparison, torch.autocast("cpu"):
        net(torch.randn(40, 2, 16))
    assert comparison.findings == [] and 0 < comparison.modules[""].error < 0.02


def test_the_shadow_runs_without_tf32():
    def kernel(left, right):
        levels.add((left.dtype, current_level("cpu")))
        return (left[:, :, None] * right).sum(1)

    levels, net = set(), nn.Linear(8, 8, bias=False)
    torch.set_float32_matmul_precision("medium")
    with stand_ins.kernels(mm=kernel), compare_to_float32(net), torch.autocast("cpu"):
        net(torch.ones(2, 8))
    assert (
        levels == {(BF16, current_level("cpu")), (torch.float32, "highest")}
        and torch.get_float32_matmul_precision() == "medium"
    )


@pytest.mark.parametrize("name", KERNELS)
def test_a_nan_that_passes_through_a_kernel_is_blamed_on_its_maker(name):
    net = Around(lambda y: KERNELS[name]((-y.abs()).sqrt()).exp(), nn.Linear(8, 1))
    assert "made inf or NaN is sqrt" in str(finding(loop(net, points(3)).report, "non-finite"))


def test_a_kernel_that_makes_a_nan_is_blamed():
    def launch(context, x):
        (out := torch.empty_like(x)).numpy()[:] = torch.nan
        return out

    net = Around(lambda y: function(launch)(y).exp(), nn.Linear(8, 1))
    assert "made inf or NaN is the kernel in launch" in str(finding(loop(net, points(3)).report, "non-finite"))


# Say only what is so


def test_a_share_of_lost_updates_says_what_it_covers(capsys):
    net = Net().to(BF16)
    loop(net, points(20, BF16), optimizer=sgd(1e-6), options={"exclude": ["up", "norm"]})
    assert re.search(r"% of the updates to 33 of 385 trained weights lost", capsys.readouterr().err)


def test_the_first_line_names_neither_adapters_nor_autocast_that_are_not_there(capsys):
    net = nn.Sequential(nn.Linear(8, 64).to(BF16).requires_grad_(False), nn.Linear(64, 1))
    with guard_model(net):
        loss = lambda net, batch: squared_error(lambda x: net[1](net[0](x.to(BF16)).float()), batch)  # noqa: E731
        plain_loop(net, sgd()(net[1].parameters()), points(3), loss=loss)
    first = next(line for line in capsys.readouterr().err.splitlines() if "matmul" in line)
    assert (
        first.startswith("precision_hooks: bfloat16 without autocast on cpu") and "frozen bf16, trained fp32" in first
    )


class Positions(nn.Linear):
    def forward(self, x, length=300):
        return super().forward(x) + torch.arange(length).to(BF16)[-1] / length


def test_a_steps_third_forward_pass_is_traced():
    def loss(net, batch):
        return sum(net(batch[0], length).sum() for length in (8, 8, 300))

    assert "integers-rounded" in rules(loop(Positions(8, 8), points(3), loss=loss).report)


def test_forward_passes_that_were_left_out_are_counted(monkeypatch, capsys):
    monkeypatch.setattr(passes, "_OPS_FOR_REPEATS", 0)
    loop(Net(), points(15), gradient_accumulation_steps=5)
    assert "6 of the first 15 forward passes watched" in capsys.readouterr().err


def test_equal_layers_give_one_finding_of_rounded_positions():
    report = loop(nn.Sequential(*(Positions(8, 8) for _ in range(4))), points(3)).report
    assert finding(report, "integers-rounded").names == ("0", "1", "2", "3")


def test_no_rule_is_listed_twice():
    assert one_entry_per_rule(["a, b: one", "b, c: two", "c: two"]) == ["a: one", "b: one; two", "c: two"]


def test_a_fault_behind_fused_attention_with_dropout_is_found():
    def attend(y):
        keys = heads(y) / 10 + 20
        return torch.ops.aten._scaled_dot_product_flash_attention(40 * heads(y), keys, heads(y), 0.1)[0]

    with stand_ins.flash_attention(), compare_to_float32(net := Around(attend)) as comparison, torch.autocast("cpu"):
        net(torch.randn(40, 2, 16))
    assert comparison.findings[0].message.startswith("scaled_dot_product_attention in Around turned")
    assert comparison.modules[""].error is None and "has dropout" in comparison.not_checked[0]
