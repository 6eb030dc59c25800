"""`compare_implementations` on small modules and functions."""

import copy
import itertools
import random

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

from precision_hooks import PrecisionError, compare_implementations
from precision_hooks.compat.calls import SUITS_COMPILE

BF16 = torch.bfloat16

needs_compile = pytest.mark.skipif(not SUITS_COMPILE, reason="compiled code is compared from torch 2.13 on")


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.up, self.act, self.down = nn.LayerNorm(32), nn.Linear(32, 64), nn.GELU(), nn.Linear(64, 32)

    def forward(self, x):
        return x + self.down(self.act(self.up(self.norm(x))))


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.blocks, self.head = nn.Sequential(Block(), Block(), Block()), nn.Linear(32, 16)

    def forward(self, x):
        return self.head(self.blocks(x))


class Function(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


def twins(dtype=BF16):
    net = Net().to(dtype)
    return net, copy.deepcopy(net), (torch.randn(4, 8, 32).to(dtype),)


def found(parity):
    assert len(str(parity).splitlines()) < 30 and str(parity).startswith(parity.verdict)
    return parity.verdict, parity.where, parity.first


def relative(actual, expected):
    return ((actual.float() - expected.float()).norm() / expected.float().norm()).item()


def with_gradient(change):
    class Same(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: x.clone())
        backward = staticmethod(lambda ctx, gradient: change(gradient))

    return Same.apply


def in_8_bits(x):
    return x.to(torch.float8_e4m3fn).to(x.dtype)


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad, torch.inference_mode])
def test_a_copy_is_identical_and_a_wrong_epsilon_is_not(mode):
    reference, candidate, args = twins()
    with mode():
        parity = compare_implementations(reference, candidate, args)
        assert found(parity) == ("identical", None, None) and parity.gap == parity.float32_gap == 0
        assert bool(parity.not_checked) == (mode is not torch.enable_grad)
        parity.check()
        candidate.blocks[1].norm.eps = 1e-4
        parity = compare_implementations(reference, candidate, args)
    assert found(parity) == ("different", "forward", "blocks.1.norm")
    assert parity.float32_gap < 2e-5 < parity.modules["blocks.1.norm"].float32_gap
    with pytest.raises(PrecisionError, match=r"blocks\.1\.norm"):
        parity.check(tolerance=1.0)


def test_the_figures_are_those_of_plain_runs():
    reference, candidate, _ = twins()
    candidate.blocks[1].act = nn.SiLU()
    x = torch.randn(8, 32, 32).to(BF16)
    parity = compare_implementations(reference, candidate, (x,))
    for part, figures, tolerance in (
        (lambda net: net, parity, 1e-4),
        (lambda net: net.blocks, parity.modules["blocks"], 0.1),
    ):
        real = [part(net)(x) for net in (reference, candidate)]
        exact = [part(copy.deepcopy(net).float())(x.float()) for net in (reference, candidate)]
        expected = [relative(*real[::-1]), relative(*exact[::-1]), *map(relative, real, exact)]
        actual = [figures.gap, figures.float32_gap, figures.reference_error, figures.candidate_error]
        assert actual == pytest.approx(expected, rel=tolerance)


def test_under_the_callers_autocast():
    reference, candidate, args = twins(torch.float32)
    candidate.blocks[0].act = Function(lambda x: 0.5 * x * (1 + torch.erf(x * 0.5**0.5)))
    with torch.autocast("cpu", BF16):
        parity = compare_implementations(reference, candidate, args)
    assert found(parity) == ("rounding", None, None) and 1e-3 < parity.reference_error < 1e-2


@pytest.mark.parametrize(
    ("change", "verdict", "where"),
    [
        (in_8_bits, "less-exact", "forward"),
        (with_gradient(lambda gradient: in_8_bits(gradient * 16) / 16), "less-exact", "backward"),
        (with_gradient(lambda gradient: gradient * 1.001), "different", "backward"),
        (torch.Tensor.detach, "different", "backward"),
        (lambda x: x.roll(1, 0), "different", "forward"),
        (lambda x: x.index_fill(1, torch.tensor(7), torch.nan), "different", "forward"),
    ],
)
def test_one_module_is_named(change, verdict, where):
    reference, candidate, args = twins()
    candidate.blocks[1].act = Function(lambda x: change(F.gelu(x)))
    parity = compare_implementations(reference, candidate, args)
    assert found(parity) == (verdict, where, "blocks.1.act"), parity


def test_check_takes_a_tolerance_for_a_less_exact_candidate():
    parity = compare_implementations(torch.tanh, lambda x: in_8_bits(x).tanh(), torch.randn(256).to(BF16))
    assert found(parity) == ("less-exact", "forward", "")
    parity.check(tolerance=1.1 * parity.candidate_error)
    for tolerance in (None, 0.9 * parity.candidate_error, -1, "1"):
        with pytest.raises(PrecisionError):
            parity.check(tolerance)


def test_a_gap_between_modules_is_their_parents():
    reference, candidate, args = twins()
    block = candidate.blocks[2]
    block.forward = lambda x: x + block.down(block.act(block.up(block.norm(x)) * 1.01))
    assert found(compare_implementations(reference, candidate, args)) == ("different", "forward", "blocks.2")


def test_a_bug_in_a_branch_that_is_still_switched_off():
    reference, candidate, args = twins()
    for net in (reference, candidate):
        net.blocks[1].down.weight.data.zero_()
    candidate.blocks[1].act = nn.ReLU()
    with torch.no_grad():
        assert found(compare_implementations(reference, candidate, args)) == ("different", "forward", "blocks.1.act")


def test_work_that_is_divided_otherwise_is_no_bug():
    reference = nn.Sequential(nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.ReLU(inplace=True), nn.Conv2d(8, 4, 1)).eval()
    reference[1].running_var.uniform_(0.2, 3)
    folded = nn.Sequential(nn.utils.fuse_conv_bn_eval(*reference[:2]), nn.Identity(), *copy.deepcopy(reference[2:]))
    args = (torch.randn(2, 3, 8, 8),)
    parity = compare_implementations(reference, folded, args)
    assert found(parity) == ("rounding", None, None) and "0.weight" in parity.weights
    folded[2] = nn.LeakyReLU()
    assert found(compare_implementations(reference, folded, args)) == ("different", "forward", "2")


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (lambda w: w * 2, "scaled by 2"),
        (lambda w: w + 1, "shifted by 1"),
        (lambda w: w.flip(0), "has the same values in another order"),
        (torch.zeros_like, "all zeros"),
        (lambda w: w * (1 + torch.randn_like(w) / 20), "has other values"),
    ],
)
def test_a_weight_is_named_with_how_it_differs(change, words):
    reference, candidate, args = twins(torch.float32)
    candidate.blocks[1].up.weight.data = change(candidate.blocks[1].up.weight.data)
    parity = compare_implementations(reference, candidate, args)
    assert found(parity) == ("different", "weights", "blocks.1.up.weight") and words in str(parity)


def test_a_cast_is_rounding_and_no_bug():
    reference, candidate, (x,) = twins(torch.float32)
    candidate.blocks[2].up.bias.data = candidate.blocks[2].up.bias.data.bfloat16().float()
    parity = compare_implementations(reference, candidate, (x,))
    assert found(parity) == ("less-exact", "weights", "blocks.2.up.bias") and parity.float32_gap == 0

    narrow, narrow_x = candidate.bfloat16(), x.bfloat16()
    parity = compare_implementations(lambda: reference(x), lambda: narrow(narrow_x))
    assert found(parity)[:2] == ("less-exact", "weights") and parity.float32_gap == 0
    assert found(compare_implementations(lambda: narrow(narrow_x), lambda: reference(x)))[0] == "rounding"
    half = copy.deepcopy(reference).half()
    assert found(compare_implementations(lambda: narrow(x.bfloat16()), lambda: half(x.half())))[0] == "rounding"


class Split(nn.Module):
    def __init__(self):
        super().__init__()
        self.q, self.k, self.out = nn.Linear(32, 32), nn.Linear(32, 32), nn.Linear(32, 32)

    def forward(self, x):
        return self.out(self.q(x) * self.k(x))


class Fused(nn.Module):
    def __init__(self, split, change=lambda x: x):
        super().__init__()
        self.qk, self.out, self.change = nn.Linear(32, 64), copy.deepcopy(split.out), change
        self.qk.load_state_dict(
            {key: torch.cat([getattr(split.q, key), getattr(split.k, key)]) for key in ("weight", "bias")}
        )

    def forward(self, x):
        return self.out(torch.mul(*F.linear(x, self.change(self.qk.weight), self.qk.bias).chunk(2, -1)))


@pytest.mark.parametrize("order", [1, -1])
def test_fused_weights_are_found_by_their_values(order):
    split, x = Split(), torch.randn(16, 32)

    def compare(fused):
        sides = [lambda x: split(x), lambda x: fused(x.to(fused.out.weight.dtype))]
        return compare_implementations(*sides[::order], (x,))

    parity = compare(Fused(split))
    assert parity.verdict in ("identical", "rounding") and "q, k" in str(parity.not_checked).replace("{q,k}", "q, k")
    assert compare(Fused(split).bfloat16()).float32_gap < 1e-6
    assert found(compare(Fused(split, with_gradient(lambda gradient: 2 * gradient))))[:2] == ("different", "backward")


def test_a_setting_that_differs_is_told_whether_or_not_it_shows():
    reference, candidate, args = twins()
    candidate.blocks[1].norm.eps = 1e-3
    assert "blocks.1.norm.eps is 0.001 in the candidate and 1e-05 in the reference" in str(
        compare_implementations(reference, candidate, args).remarks
    )
    parity = compare_implementations(reference, candidate, (args[0] * 1e6,))
    assert parity.verdict == "identical" and "no difference that blocks.1.norm.eps is 0.001" in parity.not_checked[0]


class Int8Linear(nn.Module):
    def __init__(self, linear, factor=1):
        super().__init__()
        scales = linear.weight.detach().float().abs().amax(1, keepdim=True) / 15
        self.register_buffer("qweight", (linear.weight.detach() / scales).round().to(torch.int8))
        self.register_buffer("scales", scales * factor)
        self.bias = linear.bias

    def forward(self, x):
        return F.linear(x, (self.qweight * self.scales).to(x.dtype), self.bias)


def test_a_quantized_layer_is_less_exact_and_no_bug():
    reference, candidate, args = twins()
    candidate.head = Int8Linear(candidate.head)
    parity = compare_implementations(reference, candidate, args)
    assert found(parity) == ("less-exact", "weights", "head.weight")
    exact = copy.deepcopy(reference).float()(args[0].float())
    assert parity.candidate_error == pytest.approx(relative(candidate(*args), exact), rel=0.01)
    assert parity.float32_gap is None and "could hide" in parity.not_checked[0]
    assert compare_implementations(candidate, reference, args).verdict == "rounding"


def test_a_quantized_layer_with_a_wrong_scale_is_a_bug():
    reference, candidate, args = twins()
    candidate.head = Int8Linear(candidate.head, factor=2)
    assert compare_implementations(reference, candidate, args).verdict == "different"
    assert compare_implementations(candidate, reference, args).verdict == "different"


def test_a_weight_norm_has_other_gradients_and_is_no_bug():
    reference, candidate, args = twins(torch.float32)
    nn.utils.parametrizations.weight_norm(candidate.blocks[1].up)
    for pair in ((reference, candidate), (candidate, reference)):
        parity = compare_implementations(*pair, args)
        assert parity.verdict == "rounding" and "blocks.1.up.bias" in parity.gradients


def test_a_renamed_tree_and_a_wrapper():
    reference, inner, args = twins()
    inner.blocks[1].norm.eps = 1e-2
    renamed = nn.Sequential()
    renamed.add_module("layers", inner.blocks)
    renamed.add_module("out", inner.head)
    parity = compare_implementations(reference, renamed, args)
    assert found(parity) == ("different", "forward", "") and "no counterpart" in str(parity)
    parity = compare_implementations(reference, renamed, args, names={"^blocks": "layers", "^head": "out"})
    assert found(parity) == ("different", "forward", "blocks.1.norm") and not parity.not_checked
    for wrapped in (nn.Sequential(inner), lambda x: inner.head(inner.blocks(x)), inner.forward):
        assert found(compare_implementations(reference, wrapped, args)) == ("different", "forward", "blocks.1.norm")


@pytest.mark.parametrize(
    "way",
    [
        lambda net, x: torch.cat([net(piece) for piece in x.split(3, 1)], 1),
        lambda net, x: torch.cat([net(piece) for piece in x.split(1)]),
        lambda net, x: net(x.transpose(0, 1)).transpose(0, 1),
        lambda net, x: net(F.pad(x, (0, 0, 2, 0)))[:, 2:],
        lambda net, x: checkpoint(net, x, use_reentrant=False),
        lambda net, x: checkpoint(net, x.requires_grad_(), use_reentrant=True),
    ],
)
def test_the_same_rows_in_other_pieces(way):
    reference, candidate, args = twins()
    assert compare_implementations(reference, lambda x: way(candidate, x), args).verdict in ("identical", "rounding")
    candidate.blocks[1].norm.eps = 1e-3
    parity = compare_implementations(reference, lambda x: way(candidate, x), args)
    assert found(parity) == ("different", "forward", "blocks.1.norm")


class Experts(nn.Module):
    def __init__(self, pick):
        super().__init__()
        torch.manual_seed(0)
        self.router, self.experts, self.norm = nn.Linear(32, 4), nn.Parameter(torch.randn(4, 32, 32)), nn.LayerNorm(32)
        self.router.weight.data[3], self.router.bias.data[3] = self.router.weight.data[0], self.router.bias.data[0]
        self.pick = pick

    def forward(self, x):
        return self.norm(torch.einsum("ti,tio->to", x, self.experts[self.pick(self.router(x))]))


def test_a_routers_tie_is_no_bug_and_hides_none():
    reference = Experts(lambda scores: scores.argmax(-1))
    candidate = Experts(lambda scores: (scores * (1 + 2e-7 * torch.arange(4) * scores.sign())).topk(1).indices[:, 0])
    args = (torch.randn(32, 32),)
    parity = compare_implementations(reference, candidate, args)
    assert found(parity) == ("rounding", None, None) and parity.gap > 0.1 and "tie" in str(parity)
    candidate.norm.eps = 0.1
    assert found(compare_implementations(reference, candidate, args)) == ("different", "forward", "norm")
    wrong = Experts(lambda scores: scores.argsort(-1)[:, 1])
    assert found(compare_implementations(reference, wrong, args)) == ("different", "forward", "")


def test_a_model_that_amplifies_float32s_own_rounding():
    def angles(x, order):
        return ((x * 3000) * 0.7 if order else x * (3000 * 0.7)).sin()

    parity = compare_implementations(lambda x: angles(x, 0), lambda x: angles(x, 1), torch.randn(512))
    assert parity.verdict == "rounding" and parity.float32_gap > 2e-5 and "amplifies" in str(parity)


def test_a_relus_tie_is_no_bug():
    x = torch.randn(4096)
    x[0] = 1e-9
    parity = compare_implementations(torch.relu, lambda x: (x + 1 - 1).relu(), x.requires_grad_())
    assert parity.verdict == "rounding" and parity.gradient.gap > 1e-3


@pytest.mark.parametrize(
    ("change", "verdict", "where"),
    [
        (lambda x: x * 1.0005, "identical", None),
        (in_8_bits, "less-exact", "forward"),
        (lambda x: x * 1.5, "different", "forward"),
        (with_gradient(lambda gradient: gradient * 2), "different", "backward"),
    ],
)
def test_a_kernel_that_refuses_float32(change, verdict, where):
    def kernel(x):
        if x.dtype != BF16:
            raise RuntimeError("only bfloat16 is supported")
        return change(F.gelu(x))

    reference, candidate, args = twins()
    candidate.blocks[1].act = Function(kernel)
    parity = compare_implementations(reference, candidate, args)
    assert found(parity) == (verdict, where, where and "blocks.1.act") and parity.float32_gap is None
    assert "only bfloat16" in parity.not_checked[0] and "small bug could hide" in parity.not_checked[0]
    assert "same in float32" not in str(parity)


def test_a_scalars_lucky_rounding_is_no_yardstick():
    for _ in range(20):
        x = torch.randn(64).to(BF16)
        parity = compare_implementations(lambda x: (x * x * 3).float().sum(), lambda x: (x * 3 * x).float().sum(), x)
        assert parity.verdict in ("identical", "rounding")


def counting(graphs, change=lambda result, inputs: result):
    def backend(graph, inputs):
        graphs.append({each.dtype for each in inputs if torch.is_tensor(each)})
        return lambda *args: [change(each, args) for each in graph(*args)]

    torch.compiler.reset()
    return backend


@needs_compile
def test_compiled_code_runs_as_it_is_compiled_and_also_in_float32():
    reference, candidate, args = twins()
    compiled = torch.compile(candidate, backend=counting(graphs := []), fullgraph=True)
    parity = compare_implementations(reference, compiled, args)
    assert found(parity) == ("identical", None, None) and parity.float32_gap == 0 and list(parity.modules) == [""]
    compiled(*args)
    assert graphs == [{BF16}, {torch.float32}]
    candidate.blocks[1].norm.eps = 1e-3
    assert found(compare_implementations(reference, compiled, args)) == ("different", "forward", "blocks.1.norm")


@needs_compile
def test_a_compilers_bug_is_found_in_its_block():
    reference, candidate, args = twins(torch.float32)
    candidate.blocks[1].compile(backend=counting([], lambda result, _: result * 1.001))
    parity = compare_implementations(reference, lambda x: torch.autocast("cpu", BF16)(candidate)(x), args)
    assert found(parity) == ("different", "forward", "blocks.1") and "made by compiling" in str(parity)


@needs_compile
def test_compiled_code_that_casts_is_not_called_the_same_in_float32():
    def function(x):
        return x.bfloat16().tanh() * 3

    parity = compare_implementations(function, torch.compile(function, backend=counting([])), torch.randn(64))
    assert parity.float32_gap is None and "not as it is compiled" in parity.not_checked[0]


@needs_compile
def test_a_compiled_function_leaves_its_model_as_it_was():
    net = nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(8))
    compiled = torch.compile(lambda x: net(x), backend="aot_eager")
    assert compare_implementations(net, compiled, torch.randn(16, 8)).verdict in ("identical", "rounding")
    assert not net[1].running_mean.any() and net[0].weight.grad is None


def test_both_draw_the_same_numbers():
    def noisy(dtype):
        return lambda x: F.dropout(x.to(dtype) + torch.randn_like(x.to(dtype))) * random.random()

    assert compare_implementations(noisy(BF16), noisy(torch.float16), torch.randn(256)).verdict == "rounding"
    with pytest.raises(PrecisionError, match="random numbers in other pieces"):
        compare_implementations(noisy(BF16), lambda x: torch.cat([*map(noisy(BF16), x.split(50))]), torch.randn(256))


@pytest.mark.parametrize("failing_call", [None, 0, 1])
@pytest.mark.parametrize("error", [KeyboardInterrupt, ZeroDivisionError])
def test_all_is_as_before(failing_call, error):
    net, calls = nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(8), nn.Dropout()), itertools.count()
    x = torch.randn(16, 8, requires_grad=True)
    earlier = net[0](x)
    net[0].weight.grad = torch.ones(8, 8)

    def candidate(x):
        result = net(x.mul_(1) + earlier) * 2
        if next(calls) == failing_call:
            raise error
        return result

    def state():
        tensors = [*net.parameters(), *net.buffers(), x]
        return [id(each) for each in tensors], [(each.clone(), each.grad) for each in tensors], torch.get_rng_state()

    before = state()
    try:
        compare_implementations(lambda x: net(x + earlier), candidate, (x * 1,))
    except (KeyboardInterrupt, PrecisionError) as stop:
        assert isinstance(stop.__cause__ or stop, error)
    else:
        assert error is ZeroDivisionError or failing_call is None
    torch.testing.assert_close(state(), before, rtol=0, atol=0)
    assert net[0].weight.grad.eq(1).all() and not earlier._backward_hooks
    earlier.sum().backward()


def test_arguments_keep_their_strides():
    def assumes_contiguous(x):
        return x.as_strided(x.shape, (x.size(1), 1)) * 2

    x = torch.randn(8, 16).to(BF16)[:, :8]
    assert compare_implementations(lambda x: x * 2, assumes_contiguous, (x,)).verdict == "different"


@pytest.mark.parametrize(
    ("candidate", "more", "message"),
    [
        (lambda x: x[:2], {}, r"shape \(8,\) in the reference, and \(2,\) in the candidate"),
        (lambda x: (x, x), {}, "differ in structure"),
        (lambda x: x.long(), {}, "torch.int64 in the candidate"),
        (lambda x: 1 / 0, {}, "the candidate raised ZeroDivisionError.*test_implementations.py"),
        (lambda x, steps=itertools.count(1): x + next(steps), {}, "the candidate gives other results"),  # noqa: B008
        (3, {}, "must be a module or a function"),
        (torch.neg, {"names": {"(": "x"}}, "cannot replace"),
        (torch.neg, {"names": ["a"]}, "names must map"),
        (torch.neg, {"kwargs": 3}, "kwargs must be"),
    ],
)
def test_bad_input(candidate, more, message):
    with pytest.raises(PrecisionError, match=message):
        compare_implementations(torch.neg, candidate, (torch.randn(8),), **more)


def test_no_float_output():
    with pytest.raises(PrecisionError, match="no floating-point tensor"):
        compare_implementations(torch.argmax, torch.argmax, (torch.randn(8),))


def test_names_stay_text_in_the_page():
    def net(eps):
        torch.manual_seed(0)
        return nn.Sequential(nn.Linear(8, 8), nn.Tanh(), nn.ModuleDict({"<b>\n": nn.LayerNorm(8, eps)}))

    def run(net):
        return lambda x: net[2]["<b>\n"](net[1](net[0](x)))

    parity = compare_implementations(run(net(1e-5)), run(net(1e-2)), torch.randn(4, 8))
    assert parity.first == "2.<b>\n" and "2.<b>\\n" in str(parity)
    assert "2.&lt;b&gt;\\n" in parity.to_html() and "<svg" in parity.to_html() and "2.<b>" not in parity.to_html()


def test_progress_shows_on_a_terminal_only(capsys, monkeypatch):
    compare_implementations(torch.neg, torch.neg, torch.randn(8))
    assert capsys.readouterr().err == ""
    monkeypatch.setattr("sys.stderr.isatty", lambda: True)
    compare_implementations(torch.neg, torch.neg, torch.randn(8))
    assert "run 4: the candidate in float32" in capsys.readouterr().err


def test_a_model_under_ddp_goes_on_training(one_rank):
    reference, candidate, args = twins(torch.float32)
    wrapped = nn.parallel.DistributedDataParallel(candidate)
    for _ in range(2):
        assert found(compare_implementations(reference, wrapped, args)) == ("identical", None, None)
        wrapped(*args).sum().backward()
    reference(*args).sum().backward()
    torch.testing.assert_close(candidate.head.weight.grad, 2 * reference.head.weight.grad)


def test_a_sharded_model_is_refused(one_rank):
    from torch.distributed.fsdp import fully_shard

    reference, candidate, args = twins(torch.float32)
    with pytest.raises(PrecisionError, match="sharded by FSDP"):
        compare_implementations(reference, fully_shard(candidate), args)


@pytest.mark.gpu
def test_a_card_against_the_cpu():
    reference, candidate, (x,) = twins()
    candidate.cuda()
    state = torch.cuda.get_rng_state()
    assert compare_implementations(reference, lambda x: candidate(x.cuda()), (x,)).verdict in ("identical", "rounding")
    candidate.blocks[1].act = Function(lambda x: with_gradient(lambda gradient: gradient * 1.01)(F.gelu(x)))
    parity = compare_implementations(reference, lambda x: candidate(x.cuda()), (x,))
    assert found(parity) == ("different", "backward", "blocks.1.act")
    assert torch.equal(state, torch.cuda.get_rng_state())


@needs_compile
def test_compiled_code_makes_and_writes_tensors_unseen():
    """As Inductor's does: it allocates in C++, and hands its buffers to matmuls as `out`."""

    def backend(graph, inputs):
        def run(*args):
            with torch.utils._python_dispatch._disable_current_modes():
                (result,) = graph(*args)
                buffer = torch.zeros_like(result)
            buffers.append(buffer.add_(1))
            return [result]

        return run

    def function(x):
        cache.add_(1)
        return x * cache

    cache, buffers = torch.ones(8), []
    torch.compiler.reset()
    assert compare_implementations(function, torch.compile(function, backend=backend), torch.randn(8)).float32_gap == 0
    assert cache.eq(1).all() and len(buffers) == 2 and all(each.eq(1).all() for each in buffers)


def test_an_older_torch_refuses_compiled_code_and_leaves_it_compiled(monkeypatch):
    monkeypatch.setattr("precision_hooks.parity.runs.SUITS_COMPILE", False)
    reference, candidate, args = twins()
    compiled = torch.compile(candidate, backend=counting(graphs := []), fullgraph=True)
    with pytest.raises(PrecisionError, match=r"needs torch 2\.13"):
        compare_implementations(reference, compiled, args)
    compiled(*args)
    assert graphs == [{BF16}]
