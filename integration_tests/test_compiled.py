"""Compiled code gets the op rules and the shadow, and stays as it was."""

import copy
import gc
import weakref
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch._dynamo.utils import counters
from torch.utils.checkpoint import checkpoint

from integration_tests.planted import FAULTS, Planted, line_of, own_loss, words
from integration_tests.support import plain_loop
from precision_hooks import compare_to_float32, guard_model
from precision_hooks.compat.calls import SUITS_COMPILE
from precision_hooks.trace.interpreter import SealedRun
from tests.support import BF16, FP16, Net, Waves, device, finding, points, random_states, rules, squared_error

pytestmark = [
    pytest.mark.skipif(not SUITS_COMPILE, reason="this torch cannot show the ops of a run that compiles"),
    pytest.mark.filterwarnings("ignore"),
]


def whole(net, **settings):
    return torch.compile(net, fullgraph=True, **settings)


def in_place(net, **settings):
    net.compile(**settings)
    return net


def by_block(net, **settings):
    for part in (net.positions, *net.blocks, net.scorer):
        part.compile(**settings)
    return net


def in_helper(net, **settings):
    return torch.compile(lambda *args: net(*args), **settings)


def train(make, batches, how=whole, *, guarded=True, dtype=BF16, loss=own_loss, options=None, **settings):
    torch.compiler.reset()
    counters.clear()
    torch.manual_seed(0)
    net = make().to(device())
    optimizer = torch.optim.SGD(net.parameters(), 1e-3)
    guard = guarded and guard_model(net, optimizer, **{"fail_on": "never", **(options or {})})
    scaler = torch.amp.GradScaler(device(), init_scale=64.0) if dtype == FP16 else None
    call = how(net, **{"backend": "aot_eager", **settings})
    losses = plain_loop(call, optimizer, batches, autocast=dtype, loss=loss, scaler=scaler)
    if guard:
        guard.close()
    state = [value.float().nan_to_num().tolist() for value in net.state_dict().values()]
    compiles = {kind: dict(counters[kind]) for kind in ("stats", "graph_break", "frames")}
    return SimpleNamespace(report=guard and guard.report, outcome=(str(losses), state, random_states(), compiles))


def unchanged(*args, **settings):
    """The report of a run that is the same as one without the guard."""
    guarded = train(*args, **settings)
    assert guarded.outcome == train(*args, **settings, guarded=False).outcome
    return guarded.report


def assert_found(report, fault):
    found = finding(report, FAULTS[fault].rule)
    assert FAULTS[fault].module in found.names and line_of(fault) in found.evidence
    assert rules(report) == [found.rule] and report.not_checked == []


@pytest.mark.also_on_cuda
@pytest.mark.parametrize("fault", FAULTS)
@pytest.mark.parametrize("how", [whole, by_block])
def test_a_fault_is_named_with_its_module_and_line(fault, how):
    if fault == "loss" and device() == "cuda":
        pytest.skip("there autocast lifts log_softmax to float32")
    assert_found(train(lambda: Planted(fault), words(4), how, dtype=FAULTS[fault].dtype).report, fault)


@pytest.mark.parametrize(
    ("how", "settings"),
    [
        (in_place, {}),
        (in_helper, {}),
        (whole, {"backend": "eager"}),
        (whole, {"backend": lambda graph, examples: graph.forward}),
        (whole, {"dynamic": True}),
        (whole, {"backend": "inductor"}),
    ],
)
def test_any_way_to_compile_shows_it_and_changes_nothing(how, settings):
    batches = [*words(2), *words(2, 200)]
    assert_found(unchanged(lambda: Planted("moments", dropout=0.1), batches, how, **settings), "moments")


def test_equal_blocks_share_a_graph_and_keep_their_own_names():
    def only_the_second():
        nn.init.constant_((net := Planted()).blocks[1].norm.mix.bias, 200.0)
        return net

    found = finding(train(only_the_second, words(3), by_block).report, "amplified-rounding")
    assert "layer_norm in blocks.1.norm" in found.message


class Checkpointed(Net):
    def forward(self, x):
        return self.head(checkpoint(lambda y: self.dropout(F.gelu(self.norm(self.up(y)))), x, use_reentrant=False))


class Broken(Net):
    def forward(self, x):
        y = self.norm(self.up(x))
        torch._dynamo.graph_break()
        return self.head(y * 2 if y.square().sum() > 0 else y)


class Counting(Net):
    def __init__(self):
        super().__init__()
        self.register_buffer("calls", torch.zeros(3, 3))

    def forward(self, x):
        self.calls += 1
        return super().forward(x * self.calls[0, 0] + torch.randn_like(x))


@pytest.mark.also_on_cuda
@pytest.mark.parametrize("make", [Waves, lambda: Net(dropout=0.5), lambda: Checkpointed(dropout=0.5), Broken, Counting])
@pytest.mark.parametrize("compare", ["light", "full"])
def test_a_sound_run_is_quiet_and_unchanged(make, compare, request):
    if isinstance(make(), Checkpointed) and device() == "cuda" and not request.config.getoption("real_gpu"):
        pytest.skip("the simulated device has no generator that a compiled checkpoint can use")
    report = unchanged(make, points(4), in_place, loss=squared_error, options={"compare": compare})
    assert rules(report) == [] and report.not_checked == []


class Fused(nn.Module):
    """Its positions are rounded in eager code. Inductor drops the cast."""

    def __init__(self):
        super().__init__()
        self.head = nn.Linear(1, 1)

    def forward(self, positions):
        return self.head(positions.to(BF16).float().cos()[:, None]).float().square().mean()


@pytest.mark.parametrize(("backend", "found"), [("aot_eager", ["integers-rounded"]), ("inductor", [])])
def test_only_damage_that_the_compiled_code_suffers_is_reported(backend, found):
    assert rules(train(Fused, [torch.arange(1000.0)] * 3, backend=backend).report) == found


def test_a_late_nan_gets_its_module_and_op():
    class Late(Net):
        def forward(self, x):
            return super().forward(x) + (x[:, :1] + 9).log()

    batches = points(6) + [(x - 20, y) for x, y in points(4)]
    report = train(Late, batches, dtype=FP16, loss=lambda net, batch: net(batch[0]).float().square().mean()).report
    assert "the first op that made inf or NaN is log" in finding(report, "non-finite").evidence


class Island(nn.Module):
    def __init__(self):
        super().__init__()
        self.trunk, self.head = nn.Linear(8, 32).requires_grad_(False), nn.Linear(32, 1)

    def forward(self, x):
        x = self.trunk(x)
        with torch.autocast(x.device.type, enabled=False):
            return self.head(x.float())


@pytest.mark.parametrize(
    ("setting", "size", "found"), [("same_as_forward", 100, True), ("off", 100, False), ("same_as_forward", 1, False)]
)
def test_a_backward_pass_under_autocast_is_told_where_it_does_damage(setting, size, found):
    batches = [(size * x, size * y) for x, y in points(4)]
    with torch._functorch.config.patch(backward_pass_autocast=setting):
        report = unchanged(Island, batches, dtype=FP16, loss=squared_error)
    assert ("backward-autocast" in rules(report)) == found
    assert not found or finding(report, "backward-autocast").names == ("head",)


def test_code_that_was_compiled_before_the_guard_is_not_checked():
    torch.compiler.reset()
    net = torch.compile(Net(), backend="aot_eager")
    plain_loop(net, optimizer := torch.optim.SGD(net.parameters(), 0.1), points(1), autocast=BF16)
    with guard_model(net, optimizer) as guard:
        plain_loop(net, optimizer, points(4), autocast=BF16)
    assert guard.report.precision == "bf16-mixed" and "amplified-rounding" in str(guard.report.not_checked)
    assert all("torch.compiler.reset()" in entry for entry in guard.report.not_checked)


@pytest.mark.parametrize("error", [ValueError("no"), torch.OutOfMemoryError("out of memory")])
def test_a_replay_that_fails_is_not_checked(error, monkeypatch):
    def fail(run, node, *args):
        if "gelu" in node.name:
            raise error
        return run_node(run, node, *args)

    run_node = SealedRun.run_node
    monkeypatch.setattr(SealedRun, "run_node", fail)
    report = unchanged(lambda: Net(dropout=0.5), points(4), loss=squared_error)
    assert rules(report) == [] and any("the replay of a compiled graph ended" in entry for entry in report.not_checked)


def test_an_op_with_effects_never_runs_twice():
    calls = []

    @torch.library.custom_op("precision_hooks_tests::count", mutates_args=())
    def count(x: torch.Tensor) -> torch.Tensor:
        calls.append(1)
        return x.clone()

    count.register_fake(torch.empty_like)
    report = train(
        Net, points(4), lambda net, **more: whole(lambda x: net(count(x)), **more), loss=squared_error
    ).report
    assert len(calls) == 4 and any("must not run twice" in entry for entry in report.not_checked)


def test_what_stays_in_compiled_code_holds_no_tensor():
    torch.compiler.reset()
    net, x = Net(), torch.randn(4, 8)
    call = torch.compile(lambda model, x: model(x), backend="aot_eager")
    with compare_to_float32(net), torch.autocast("cpu", BF16):
        call(net, x).sum().backward()
    held = [weakref.ref(x), weakref.ref(net.up.weight)]
    del net, x
    gc.collect()
    assert [each() for each in held] == [None, None]


@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
def test_compare_measures_the_compiled_code_itself(backend):
    torch.compiler.reset()
    net, (x, _) = Net(), points(1)[0]
    exact = net(x)
    wanted = torch.cat([each.flatten() for each in torch.autograd.grad(exact.square().sum(), net.parameters())])
    call = torch.compile(net, backend=backend)
    with compare_to_float32(call) as comparison:
        with torch.autocast("cpu", BF16):
            real = call(x)
        real.float().square().sum().backward()
    gradients = torch.cat([weight.grad.flatten() for weight in net.parameters()])
    assert comparison.modules[""].error == pytest.approx(((real - exact).norm() / exact.norm()).item(), rel=0.01)
    assert 1 - comparison.gradient_cosine == pytest.approx(
        1 - F.cosine_similarity(gradients, wanted, 0).item(), rel=0.1
    )
    replayed = {row.name: row.is_replayed for row in comparison.table.rows}
    assert (
        replayed == {"": False, "up": True, "norm": True, "head": True, "dropout": True} and not comparison.not_checked
    )


def test_flex_attention_is_replayed_a_few_rows_at_a_time():
    from torch.nn.attention.flex_attention import create_block_mask, flex_attention

    class Attention(nn.Module):
        def __init__(self):
            super().__init__()
            self.heads = nn.Linear(16, 48)
            self.mask = create_block_mask(lambda b, h, q, k: q >= k, 1, 1, 640, 640, device="cpu")

        def forward(self, x):
            query, key, value = self.heads(x)[:, None].chunk(3, -1)
            return flex_attention(query, key, value, lambda s, b, h, q, k: s + (k - q) / 64, block_mask=self.mask)

    torch.compiler.reset()
    net, x = Attention().requires_grad_(False), torch.randn(1, 640, 16)
    exact, call = net(x), torch.compile(net, backend="aot_eager")
    with compare_to_float32(call) as comparison, torch.autocast("cpu", BF16):
        real = call(x)
    assert comparison.modules[""].error == pytest.approx(((real - exact).norm() / exact.norm()).item(), rel=0.01)
    assert not comparison.not_checked


class Offset(nn.Module):
    """The buffer changes after it is read: in the graph, or in the caller's code."""

    def __init__(self, in_graph):
        super().__init__()
        self.first, self.head, self.in_graph = nn.Linear(16, 16), nn.Linear(16, 4), in_graph
        self.register_buffer("offset", torch.randn(2, 16))

    def forward(self, x):
        y = self.first(x) + self.offset.sum(0)
        if self.in_graph:
            self.offset.add_(1)
        return self.head(y)


@pytest.mark.parametrize("in_graph", [True, False])
def test_the_backward_replay_never_reads_a_buffer_that_has_changed_since(in_graph):
    def gradient(net, autocast):
        with torch.autocast("cpu", enabled=autocast):
            loss = net(x).float().square().mean()
        if not in_graph:
            net.offset.add_(1)
        loss.backward()
        return torch.cat([each.grad.flatten() for each in net.parameters()])

    torch.compiler.reset()
    net, x = Offset(in_graph), torch.randn(32, 16)
    exact = gradient(copy.deepcopy(net), False)
    net.compile(backend="aot_eager")
    with compare_to_float32(net) as comparison:
        real = gradient(net, True)
    assert comparison.gradient_error == pytest.approx(((real - exact).norm() / exact.norm()).item(), rel=0.05)
