"""A second run of a compiled graph runs only torch's own ops, has a budget, and leaves torch's state as it was."""

import copy
import random

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.parallel import DistributedDataParallel

from integration_tests.test_compiled import in_place, train, unchanged
from precision_hooks import compare_to_float32, guard_model
from precision_hooks.compat.calls import SUITS_COMPILE
from precision_hooks.trace import budget
from precision_hooks.trace.interpreter import SealedRun
from precision_hooks.trace.listeners import Listener, PassKind
from precision_hooks.trace.op_table import Kind
from precision_hooks.util import state
from tests.support import BF16, Moments, Net, finding, points, rules, squared_error
from tests.trace.support import session_of

pytestmark = [
    pytest.mark.skipif(not SUITS_COMPILE, reason="this torch cannot show the ops of a run that compiles"),
    pytest.mark.filterwarnings("ignore"),
]
CALLS = []


@torch.library.custom_op("flash_attn_of_tests::double", mutates_args=())
def double(x: torch.Tensor) -> torch.Tensor:
    CALLS.append("double")
    return x * 2


@torch.library.custom_op("flash_attn_of_tests::add_one", mutates_args=("x",))
def add_one(x: torch.Tensor) -> None:
    CALLS.append("add_one")
    x += 1


double.register_fake(torch.empty_like)
double.register_autograd(lambda context, gradient: gradient * 2)


@torch.compiler.allow_in_graph
def jitter(x):
    CALLS.append("jitter")
    return (x * (1 + random.random())).tanh()


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()
    CALLS.clear()


def replay(function, *args, model=None, backend="aot_eager"):
    """The replay's ops, and the session's blind spots."""
    ops = []
    with session_of(model) as session:
        session.listeners.keep([type("Ops", (Listener,), {"after_op": staticmethod(ops.append)})()])
        session.start_pass(PassKind.TRAINING)
        (torch.compile(function, backend=backend) if backend else function)(*args)
    return [op for op in ops if op.is_compiled], session.blind_spots


def names(ops):
    return [op.name for op in ops]


def test_a_foreign_kernel_hides_only_what_depends_on_it():
    ops, blind_spots = replay(lambda x: (double(x.sin()).cos(), x.exp()), torch.ones(2, 2))
    assert names(ops) == ["sin", "exp"] and CALLS == ["double"]
    assert blind_spots == ["a compiled graph is seen only up to flash_attn_of_tests::double, which must not run twice"]


def test_what_a_foreign_kernel_writes_to_is_not_read_afterwards():
    def function(x):
        written = x.sin()
        view, before = written.t(), written.cos()
        add_one(written[0])
        return before, view.exp(), x.tanh()

    assert names(replay(function, torch.ones(2, 2))[0]) == ["sin", "cos", "tanh"] and CALLS == ["add_one"]


def test_a_kernel_inside_an_autograd_function_is_refused_too():
    class InPlace(torch.autograd.Function):
        @staticmethod
        def forward(context, x):
            add_one(result := x.sin())
            return result

        @staticmethod
        def backward(context, gradient):
            return gradient

    ops, blind_spots = replay(lambda x: (InPlace.apply(x).cos(), x.exp()), torch.ones(2, 2, requires_grad=True))
    assert names(ops) == ["sin", "exp"] and CALLS == ["add_one"] and "add_one" in blind_spots[0]


def test_python_in_the_graph_is_seen_through_the_ops_that_were_traced_from_it():
    def run(guarded):
        random.seed(0)
        CALLS.clear()
        make = type("Jittery", (Net,), {"forward": lambda net, x: net.head(jitter(net.up(x)))})
        done = train(make, points(4), in_place, guarded=guarded, loss=squared_error, options={"compare": "full"})
        return done.report, (done.outcome, random.random(), len(CALLS))

    (report, outcome), (_, expected) = run(True), run(False)
    assert outcome == expected and rules(report) == [] and report.not_checked == []


def test_a_fault_beside_python_in_the_graph_keeps_its_module():
    class Faulty(Net):
        def __init__(self):
            super().__init__()
            self.norm = Moments()
            nn.init.constant_(self.up.bias, 30.0)

        def forward(self, x):
            return self.head(jitter(self.norm(self.up(x))))

    assert "norm" in finding(train(Faulty, points(3), loss=squared_error).report, "amplified-rounding").names


def test_without_a_traced_graph_python_is_left_out():
    ops, blind_spots = replay(lambda x: jitter(x.sin()), torch.ones(2, 2), backend=lambda graph, _: lambda x: graph(x))
    assert names(ops) == ["sin"] and "jitter(), whose Python must not run twice" in blind_spots[0]


def test_a_function_transform_in_the_graph():
    class Jacobian(Net):
        def forward(self, x):
            return torch.func.vmap(torch.func.jacrev(lambda row: self.head(self.up(row).tanh())))(x).sum(-1)

    report = unchanged(Jacobian, points(4), in_place, loss=squared_error)
    assert rules(report) == [] and torch._C._functorch.peek_interpreter_stack() is None


def test_attention_that_a_library_has_replaced_is_not_called_again(monkeypatch):
    plain, layer = F.scaled_dot_product_attention, nn.MultiheadAttention(8, 2)
    monkeypatch.setattr(F, "scaled_dot_product_attention", lambda *args: CALLS.append("theirs") or plain(*args))
    x, compiled = torch.ones(3, 8), torch.compile(lambda x: layer(x, x, x, need_weights=False), backend="aot_eager")
    replay(compiled, x, backend=None)
    CALLS.clear()
    assert "addmm" in names(replay(compiled, x, backend=None)[0]) and CALLS == []


@pytest.mark.parametrize("error", [ValueError, KeyboardInterrupt])
def test_torchs_state_is_as_before_however_a_replay_ends(error, monkeypatch):
    def function(x):
        with sdpa_kernel([SDPBackend.MATH], set_priority=True), torch.autocast("cpu"), torch.no_grad():
            return (x + torch.rand_like(x)).cos()

    def fail(run, node, *args):
        if node.name == "cos":
            raise error
        return run_node(run, node, *args)

    def flags():
        backends = torch.backends.cuda.flash_sdp_enabled(), torch._C._get_sdp_priority_order()
        return backends, state.RunState.without_random()

    run_node, before, x = SealedRun.run_node, flags(), torch.ones(2, 2)
    monkeypatch.setattr(SealedRun, "run_node", fail)
    drawn = torch.get_rng_state()
    try:
        replay(function, x)
    except KeyboardInterrupt:
        assert flags() == before and torch.equal(torch.get_rng_state(), drawn)
    assert flags()[1] == before[1] and flags()[0][0]


def test_a_generator_is_set_only_if_the_replay_drew_from_it(monkeypatch):
    calls = []
    for function, expected in ((lambda x: x.sin(), 0), (F.dropout, 1)):
        compiled = torch.compile(function, backend="aot_eager")
        replay(compiled, torch.ones(2, 2), backend=None)
        with monkeypatch.context() as patch:
            patch.setattr(torch, "set_rng_state", lambda to: calls.append(torch.default_generator.set_state(to)))
            replay(compiled, torch.ones(2, 2), backend=None)
        assert len(calls) == expected


def test_an_input_that_the_graph_resizes_or_writes_to_changes_once():
    def function(x, total):
        total += x.sum()
        return total * 2

    total = torch.zeros(3, 3)
    assert replay(function, torch.ones(2, 2), total)[1] == [] and total.unique().tolist() == [4]


@pytest.mark.parametrize("dynamic", [False, True])
def test_a_replay_takes_no_more_than_the_real_graph_and_its_budget(dynamic, monkeypatch):
    monkeypatch.setattr(budget, "_SPARE_BYTES", 1 << 16)
    head, x, labels = nn.Linear(8, 512, dtype=BF16), torch.randn(256, 8, dtype=BF16), torch.randint(512, (256,))
    loss = torch.compile(lambda x: F.cross_entropy(head(x).float(), labels), backend="aot_eager", dynamic=dynamic)
    ops, blind_spots = replay(loss, x, backend=None)
    sizes = [op.outputs[0].nbytes for op in ops]
    assert max(sizes) == 256 * 512 * 2 and sum(sizes) < max(sizes) + (1 << 17)
    assert len(blind_spots) == 1 and "64 MB" in blind_spots[0] and "8 rows" in blind_spots[0]
    (softmax,) = (op for op in ops if op.name == "_log_softmax")
    assert torch.equal(softmax.result, head(x)[:8].float().log_softmax(-1))


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
def test_the_first_rows_are_those_of_the_whole_tensors(mode, monkeypatch):
    def function(x, mask):
        wide = F.layer_norm(x.float() * mask, (64,))
        with torch.autocast("cpu"):
            logits = head(wide)[:, :-1]
        scores = (logits - logits.amax(-1, keepdim=True)).reshape(-1, 32).float().softmax(1)
        return scores.tanh(), scores.sum(0).exp(), scores[1:].cos()

    monkeypatch.setattr(budget, "_SPARE_BYTES", 1 << 14)
    head, x, mask = nn.Linear(64, 32), torch.randn(2, 256, 64, dtype=BF16), torch.rand(2, 256, 1)
    with mode():
        ops, blind_spots = replay(function, x, mask)
        assert names(ops)[-1] == "tanh" and len(blind_spots) == 1
        torch.testing.assert_close(ops[-1].result, function(x, mask)[0][:8], rtol=0.02, atol=0)


def test_a_fault_in_a_loss_that_has_no_room_is_found_on_its_first_rows(monkeypatch):
    class Head(nn.Linear):
        def forward(self, x):
            return -super().forward(x).log_softmax(-1)[:, 0].mean()

    monkeypatch.setattr(budget, "_SPARE_BYTES", 1 << 19)
    report = train(lambda: Head(8, 8192), [torch.randn(64, 8)] * 3).report
    assert rules(report) == ["low-precision-loss"] and any("8 rows" in entry for entry in report.not_checked)


def test_compiled_autograd_compiles_the_same_with_a_guard():
    def whole_step(net, **settings):
        @torch.compile(**settings)
        def step(x):
            (loss := net(x).float().square().mean()).backward()
            return loss.detach()

        return step

    def run(guarded):
        torch.compiler.reset()
        torch._dynamo.utils.counters.clear()
        torch.manual_seed(0)
        optimizer, losses = torch.optim.SGD((net := Net()).parameters(), 0.1), []
        guard = guarded and guard_model(net, optimizer, compare="full")
        with torch._dynamo.config.patch(compiled_autograd=True):
            step = whole_step(net, backend="aot_eager")
            for x, _ in points(5):
                with torch.autocast("cpu"):
                    losses.append(step(x).item())
                optimizer.step()
                optimizer.zero_grad()
        if guard:
            guard.close()
        return losses, {kind: dict(torch._dynamo.utils.counters[kind]) for kind in ("stats", "compiled_autograd")}

    assert run(True) == run(False)


@pytest.mark.parametrize("how", ["whole", "in place", "by block"])
def test_a_session_that_opens_later_causes_no_recompile(how):
    class Stack(nn.Module):
        def __init__(self):
            super().__init__()
            self.blocks = nn.ModuleList(nn.Sequential(nn.Linear(8, 8), nn.LayerNorm(8)) for _ in range(2))

        def forward(self, x):
            x = self.blocks[0](x)
            torch._dynamo.graph_break()
            scale = len(x[0].tolist())
            return self.blocks[1](x * scale)[:, :1]

    def compile_it(net, **settings):
        for part in {"whole": [], "in place": [net], "by block": net.blocks}[how]:
            part.compile(**settings)
        return torch.compile(net, **settings) if how == "whole" else net

    options = {"watch_steps": 1, "watch_every": 3}
    assert len(unchanged(Stack, points(8), compile_it, loss=squared_error, options=options).history) > 1


def test_flex_attention_skips_the_blocks_that_the_fused_kernel_does():
    from torch.nn.attention.flex_attention import BlockMask, noop_mask

    from precision_hooks.compat.compiler import flex_attention_in_pieces, with_blocks_in_mask_mod

    counts, indices = torch.ones(1, 1, 2).int(), torch.tensor([[[[0, 1], [1, 0]]]]).int()
    mask = BlockMask.from_kv_blocks(counts, indices, BLOCK_SIZE=4, mask_mod=noop_mask).as_tuple()
    query, key, value = torch.randn(3, 2, 2, 8, 4)
    arguments = query, key, value, lambda score, *_: score, with_blocks_in_mask_mod(mask, query, key), 0.5, {}
    expected = F.scaled_dot_product_attention(*(each.view(2, 4, 4, 4) for each in (query, key, value))).view_as(query)
    torch.testing.assert_close(flex_attention_in_pieces(*arguments)[0], expected)
    torch.testing.assert_close(flex_attention_in_pieces(*arguments, rows=range(1, 8, 3))[0], expected[:, :, 1::3])


def test_a_module_with_a_function_inside_is_measured_at_its_own_output():
    class Sine(torch.autograd.Function):
        @staticmethod
        def forward(context, x):
            return (30 * x).sin()

        @staticmethod
        def backward(context, gradient):
            return gradient

    class Block(nn.Linear):
        def forward(self, x):
            return 100 * x + Sine.apply(super().forward(x))

    net, x = (
        type("Outer", (nn.Sequential,), {"forward": lambda net, x: net[0](x).exp2()})(Block(8, 8)),
        torch.randn(32, 8) / 20,
    )
    errors = []
    for call in (net, torch.compile(net, backend="aot_eager")):
        with compare_to_float32(net) as comparison, torch.autocast("cpu"):
            call(x)
        errors.append(comparison.modules["0"].error)
    assert errors[1] == pytest.approx(errors[0], rel=0.01)


def fp8_layers(width=64):
    float8 = pytest.importorskip("torchao.float8")
    net = nn.Sequential(nn.Linear(32, width), nn.GELU(), nn.Linear(width, 32))
    return float8.convert_to_float8_training(copy.deepcopy(net)), net


@pytest.mark.parametrize("backend", [None, "aot_eager", "inductor"])
def test_fp8_layers_show_their_matmuls(backend):
    (net, _), x, seen = fp8_layers(), torch.randn(16, 32), []
    with session_of(net) as session, torch.autocast("cpu"):
        session.listeners.keep([type("Ops", (Listener,), {"after_op": staticmethod(seen.append)})()])
        session.start_pass(PassKind.TRAINING)
        result = (torch.compile(net, backend=backend) if backend else net)(x)
    products = [(op.name, op.site.module.name) for op in seen if op.info.kind is Kind.MATMUL]
    assert products == [("_scaled_mm", "0"), ("_scaled_mm", "2")] and session.blind_spots == []
    assert sum(op.name == "_to_copy" and op.outputs[0].dtype == torch.float8_e4m3fn for op in seen) == 4
    if backend is None:
        with torch.autocast("cpu"):
            assert torch.equal(result, net(x))


def test_fp8_layers_are_seen_in_each_piece_that_ddp_compiles(one_rank):
    net, _ = fp8_layers(width=8192)
    whole = type("Whole", (nn.Sequential,), {"forward": lambda whole, x: whole[0](x)})(net)
    wrapped = DistributedDataParallel(whole, bucket_cap_mb=1)
    torch._dynamo.utils.counters.clear()
    ops, blind_spots = replay(wrapped, torch.randn(16, 32), model=net)
    assert (
        torch._dynamo.utils.counters["aot_autograd"]["total"] > torch._dynamo.utils.counters["stats"]["unique_graphs"]
    )
    assert names(ops).count("_scaled_mm") == 2 and blind_spots == []


def test_compiled_fp8_layers_get_true_figures():
    (net, exact), x = fp8_layers(), torch.randn(16, 32)
    (expected := exact(x)).square().sum().backward()
    with compare_to_float32(compiled := torch.compile(net, backend="aot_eager")) as comparison:
        (real := compiled(x)).square().sum().backward()
    wanted, got = (torch.cat([each.grad.flatten() for each in model.parameters()]) for model in (exact, net))
    assert comparison.output_error == pytest.approx(((real - expected).norm() / expected.norm()).item(), rel=0.02)
    assert 1 - comparison.gradient_cosine == pytest.approx(1 - F.cosine_similarity(got, wanted, 0).item(), rel=0.1)
