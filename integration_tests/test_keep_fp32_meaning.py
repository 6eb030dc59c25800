"""A model means the same with `keep_fp32` as without: its writes arrive, and it runs whatever is kept."""

import copy
import dataclasses
import inspect
import pickle
import random
from collections import OrderedDict, UserDict, defaultdict, deque, namedtuple
from contextlib import nullcontext
from types import SimpleNamespace

import lightning
import pytest
import torch
import torch.nn.functional as F
import transformers
from torch import nn
from torch.nn.utils import parametrizations, parametrize, prune
from torch.utils.checkpoint import checkpoint
from transformers.modeling_outputs import BaseModelOutput

from integration_tests.support import Task, fit
from precision_hooks import PrecisionError, PrecisionGuard
from tests.support import BF16, FP32, Net, language_loss, llama, points, rules, sentences

pytestmark = pytest.mark.filterwarnings("ignore::precision_hooks.PrecisionWarning", "ignore:.*deprecated")


def kept(net, patterns):
    """The model as a bf16-true run leaves it."""
    guard = PrecisionGuard(keep_fp32=patterns, fail_on="never")
    lightning.Fabric(accelerator="cpu", precision="bf16-true", callbacks=[guard]).setup_module(net)
    guard.close()
    return net


def exactly(*names):
    return [f"re:^{name}$" for name in names]


class Block(nn.Module):
    """`gamma` is the one to keep. `body` is its forward."""

    def __init__(self, body):
        super().__init__()
        self.gamma, self.weight = nn.Parameter(torch.full((4,), 2.0)), nn.Parameter(torch.eye(4))
        self.register_buffer("total", torch.zeros(4))
        self.body = body

    def forward(self, *args, **kwargs):
        return self.body(self, *args, **kwargs)


def block(body):
    return kept(Block(body), "gamma")


def ones(**settings):
    return torch.ones(2, 4, dtype=BF16, **settings)


def compiled(function, **settings):
    torch._dynamo.reset()
    return torch.compile(function, backend="aot_eager", **settings)


WAYS = {
    "eager": lambda net: net,
    "inference": torch.inference_mode(),
    "compiled": lambda net: compiled(net, fullgraph=True),
    "compiled inference": lambda net: torch.inference_mode()(compiled(net, fullgraph=True)),
}
each_way = pytest.mark.parametrize("way", WAYS.values(), ids=WAYS)

# Arguments

Pair = namedtuple("Pair", "x rest")


@dataclasses.dataclass
class State:
    x: torch.Tensor


@dataclasses.dataclass(frozen=True, slots=True)
class Frozen:
    x: torch.Tensor


class Tagged(list):
    def __init__(self, items, tag):
        super().__init__(items)
        self.tag = tag


class Span(tuple):
    def __new__(cls, start, end):
        return super().__new__(cls, (start, end))


CONTAINERS = {
    "list": (lambda x: [x], lambda held: held[0]),
    "nested": (lambda x: {"a": [({"b": x},)]}, lambda held: held["a"][0][0]["b"]),
    "ordered": (lambda x: OrderedDict(x=x), lambda held: held["x"]),
    "default": (lambda x: defaultdict(list, x=x), lambda held: held["x"]),
    "user dict": (lambda x: UserDict(x=x), lambda held: held["x"]),
    "deque": (lambda x: deque([x], 3), lambda held: held[0]),
    "list subclass": (lambda x: Tagged([x], "tag"), lambda held: held.tag and held[0]),
    "tuple subclass": (lambda x: Span(x, 3), lambda held: held[0]),
    "namedtuple": (lambda x: Pair(x, None), lambda held: held.x),
    "op result": (lambda x: torch.return_types.max((x, x)), lambda held: held.values),
    "dataclass": (State, lambda held: held.x),
    "frozen": (Frozen, lambda held: held.x),
    "namespace": (lambda x: SimpleNamespace(x=x), lambda held: held.x),
    "output by name": (lambda x: BaseModelOutput(x), lambda held: held.last_hidden_state),
    "output by index": (lambda x: BaseModelOutput(x), lambda held: held[0]),
}


@pytest.mark.parametrize(("pack", "unpack"), CONTAINERS.values(), ids=CONTAINERS)
def test_containers_keep_their_type_and_their_tensors_are_cast_both_ways(pack, unpack):
    def body(self, held):
        assert type(held) is type(given) and unpack(held).dtype == FP32
        self.made = pack(unpack(held).mul_(3) * self.gamma)
        return self.made

    given, net = pack(x := ones()), block(body)
    result = net(given)
    assert unpack(given) is x and (x == 3).all()
    assert type(result) is type(given) and unpack(result).dtype == BF16 and (unpack(result) == 6).all()
    assert unpack(net.made).dtype == FP32


def write_everywhere(self, x, losses, cache, state, again):
    losses.append((x + self.gamma).mean())
    cache["layers"][0].append(x + self.gamma)
    del cache["old"]
    state.x = state.x + 1
    x[0].mul_(5)
    return again, x is again


@each_way
def test_writes_to_arguments_reach_the_caller(way):
    if way in (WAYS["compiled"], WAYS["compiled inference"]) and torch.__version__ < "2.13":
        way = compiled  # there, a dataclass breaks the graph
    x, first, losses, state = ones(), ones(), [], State(ones())
    cache = {"layers": [[first]], "old": 1}
    returned, was_same = way(block(write_everywhere))(x, losses, cache, state, again=x)
    assert was_same and returned is x and x[:, 0].tolist() == [5, 1]
    assert [(loss.dtype, loss.item()) for loss in losses] == [(FP32, 3)]
    assert list(cache) == ["layers"] and cache["layers"][0][0] is first and cache["layers"][0][1].dtype == BF16
    assert state.x.dtype == BF16 and (state.x == 2).all()


@each_way
def test_an_argument_that_is_only_read_is_not_written(way):
    x = ones(requires_grad=True).exp()[:1].expand(3, 4)
    way(block(lambda self, x: x * self.gamma))(x)
    assert x._version == 0


def test_writes_arrive_across_a_graph_break():
    def body(self, x, seen):
        x.mul_(self.gamma.detach())
        torch._dynamo.graph_break()
        seen.append(x @ self.weight)

    x, seen = ones(), []
    compiled(block(body))(x, seen)
    assert (x == 2).all() and seen[0].dtype == BF16 and (seen[0] == 2).all()


@pytest.mark.parametrize("reentrant", [None, True, False])
def test_gradients_flow_through_a_write(reentrant):
    def step(x):
        hidden = x * 1
        net(hidden)
        return hidden

    net, x = block(lambda self, x: x.mul_(self.gamma)), ones(requires_grad=True)
    (step(x) if reentrant is None else checkpoint(step, x, use_reentrant=reentrant)).sum().backward()
    assert (x.grad == 2).all() and (net.gamma.grad == 2).all()


@pytest.mark.parametrize("error", [ValueError, KeyboardInterrupt])
def test_writes_arrive_when_forward_raises(error):
    def body(self, held):
        held.append(held[0].add_(1) * 2)
        self.weight.data.add_(1)
        raise error

    net, held = block(body), [x := ones()]
    with pytest.raises(error):
        net(held)
    assert held[0] is x and (x == 2).all() and held[1].dtype == BF16
    assert net.weight.dtype == BF16 and net.weight[0, 0] == 2 and not torch.overrides.has_torch_function((x,))


def test_a_module_may_call_itself():
    def body(self, x, trail):
        trail.append(x @ self.weight)
        self.total += 1
        return self(x.mul_(2), trail) if len(trail) < 3 else x

    net, x, trail = block(body), ones(), []
    assert (net(x, trail) == 4).all() and (x == 4).all() and (net.total == 3).all()
    assert [(step.dtype, step[0, 0]) for step in trail] == [(BF16, 1), (BF16, 2), (BF16, 4)]


def test_a_container_may_hold_itself():
    held = [ones()]
    held.append(held)
    assert block(lambda self, held: held[1])(held) is held and held[0].dtype == BF16


@pytest.mark.parametrize("keep", ["self_attn", "k_proj", "layers.0"])
@pytest.mark.parametrize("is_static", [False, True])
def test_a_transformers_cache_is_filled_and_used(keep, is_static):
    net, ids = kept(llama().eval(), keep), sentences(1)[0]
    cache = transformers.StaticCache(net.config, 16) if is_static else transformers.DynamicCache()
    if is_static:
        cache.early_initialization(2, 1, 32, BF16, "cpu")
    with torch.no_grad():
        net(ids[:, :-1], past_key_values=cache)
        last = net(ids[:, -1:], past_key_values=cache).logits
        torch.testing.assert_close(last, net(ids).logits[:, -1:], atol=0.02, rtol=0.02)
    assert cache.get_seq_length() == 16


# The module's own tensors


def assign_parameter(self, x):
    self.weight = nn.Parameter(self.weight.detach() + x[0])


def assign_data(self, x):
    self.weight.data = self.weight.data + x[0]


def assign_buffer(self, x):
    self.total = self.total + x[0]


OWN_WRITES = {
    "in place": torch.no_grad()(lambda self, x: self.weight.add_(x[0])),
    "through data": lambda self, x: self.weight.data.add_(x[0]),
    "through a view": lambda self, x: self.weight.detach()[0].add_(x[0]),
    "init": lambda self, x: nn.init.constant_(self.weight, 3),
    "lerp": lambda self, x: self.total.lerp_(x[0], 0.5),
    "index": lambda self, x: self.total.__setitem__(torch.arange(2), x[:, 0]),
    "out": lambda self, x: torch.mv(self.weight.detach(), x[0], out=self.total),
    "max_norm": lambda self, x: F.embedding(torch.arange(2), self.weight, max_norm=0.5),
    "kept": lambda self, x: self.gamma.data.mul_(x[0] * 2),
    **{write.__name__: write for write in (assign_parameter, assign_data, assign_buffer)},
}


@pytest.mark.parametrize("write", OWN_WRITES.values(), ids=OWN_WRITES)
def test_writes_to_its_own_tensors_stay(write):
    net, plain = block(write), Block(write).to(BF16)
    for model in (net, plain, net, plain):
        model(ones())
    for name, tensor in net.state_dict().items():
        assert tensor.dtype == (FP32 if name == "gamma" else BF16)
        assert torch.equal(tensor.to(BF16), plain.state_dict()[name])


@pytest.mark.parametrize("name", ["in place", "through data", "lerp", "assign_buffer"])
def test_writes_to_its_own_tensors_stay_when_compiled(name):
    net, eager = block(OWN_WRITES[name]), block(OWN_WRITES[name])
    compiled(net)(ones())
    eager(ones())
    torch.testing.assert_close(net.state_dict(), eager.state_dict(), atol=0, rtol=0)


@pytest.mark.parametrize("way", [WAYS["eager"], compiled], ids=["eager", "compiled"])
@pytest.mark.parametrize("reentrant", [None, True, False])
def test_its_16_bit_parameters_compute_in_float32(way, reentrant):
    def step(x):
        return net(x) if reentrant is None else checkpoint(net, x, use_reentrant=reentrant)

    net, x = block(lambda self, x: x @ self.weight.exp() * self.gamma), ones(requires_grad=True)
    expected = (x.float() @ net.weight.float().exp() * net.gamma).to(BF16)
    result = way(step)(x)
    result.sum().backward()
    assert torch.equal(result, expected)
    assert torch.equal(net.weight.grad, torch.autograd.grad(expected.sum(), net.weight)[0])


class Product(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight):
        ctx.save_for_backward(x, weight)
        return x @ weight

    @staticmethod
    def backward(ctx, grad):
        x, weight = ctx.saved_tensors
        return grad @ weight.T, x.T @ grad


class Fused(Block):
    def forward(self, x):
        self.body(self, x)
        return Product.apply(x * self.gamma, self.weight)


@pytest.mark.parametrize("way", [WAYS["eager"], compiled], ids=["eager", "compiled"])
@pytest.mark.parametrize("name", ["in place", "through data"])
def test_an_autograd_function_gets_float32_parameters_and_writes_still_stay(way, name):
    net = kept(Fused(OWN_WRITES[name]), "gamma")
    way(net)(ones()).sum().backward()
    assert net.weight.dtype == BF16 and torch.equal(net.weight, (torch.eye(4) + 1).to(BF16))
    assert (net.weight.grad == 4).all() and (net.gamma.grad == 10).all()


# Modules that compute their weights, or use those of their children


class Symmetric(nn.Module):
    def __init__(self):
        super().__init__()
        self.basis = nn.Parameter(torch.eye(8))

    def forward(self, weight):
        return self.basis @ (weight + weight.T)


class Tied(nn.Module):
    def __init__(self):
        super().__init__()
        self.encode = nn.Linear(8, 8)

    def decode(self, hidden):
        return F.linear(hidden, self.encode.weight.T)

    def forward(self, x):
        return self.decode(self.encode(x).tanh())


class Recurrent(nn.GRU):
    def forward(self, x):
        return super().forward(x[:4])[0].repeat(8, 1)


LAYERS = {
    "spectral_norm": lambda: nn.utils.spectral_norm(nn.Linear(8, 8)),
    "weight_norm": lambda: nn.utils.weight_norm(nn.Linear(8, 8)),
    "parametrized spectral_norm": lambda: parametrizations.spectral_norm(nn.Linear(8, 8)),
    "parametrized weight_norm": lambda: parametrizations.weight_norm(nn.Linear(8, 8)),
    "parametrization": lambda: parametrize.register_parametrization(nn.Linear(8, 8), "weight", Symmetric()),
    "pruned": lambda: prune.l1_unstructured(nn.Linear(8, 8), "weight", 0.3),
    "lazy linear": lambda: nn.LazyLinear(8),
    "lazy norm": nn.LazyBatchNorm1d,
    "tied": Tied,
    "recurrent": lambda: Recurrent(8, 8),
}


@pytest.mark.parametrize("make", LAYERS.values(), ids=LAYERS)
def test_a_layer_trains_with_any_one_of_its_tensors_kept(make):
    names = [name for name, tensor in make().state_dict().items() if tensor.is_floating_point()]
    for keep in [*([name] for name in names), names]:
        task = Task(nn.Sequential(make(), nn.Linear(8, 1)))
        options = {"keep_fp32": exactly(*(f"net.0.{name}" for name in keep))}
        report = fit(task, points(3), options=options, precision="bf16-true")
        assert task.losses[-1] < task.losses[0] and not {"unused-pattern", "param-dtype"} & set(rules(report))
        assert [name for name, tensor in task.net[0].state_dict().items() if tensor.dtype == FP32] == keep
        assert getattr(task.net[0], "running_mean", torch.ones(1)).any()


@pytest.mark.parametrize("kind", ["spectral_norm", "parametrized spectral_norm"])
def test_the_power_iteration_goes_on(kind):
    net = kept(LAYERS[kind](), "_v")
    for _ in range(40):
        net(points(1, BF16)[0][0])
    assert torch.linalg.matrix_norm(net.weight.float(), 2).item() == pytest.approx(1, abs=0.02)


def test_reparametrizing_later_and_undoing_it_both_work():
    net = kept(nn.Sequential(nn.utils.weight_norm(nn.Linear(8, 8)), nn.Linear(8, 1)), "weight_g")
    expected = net(x := points(1, BF16)[0][0])
    nn.utils.remove_weight_norm(net[0])
    prune.identity(net[1], "weight")
    assert torch.equal(net(x), expected)


def mamba():
    torch.manual_seed(0)
    sizes = {"vocab_size": 48, "hidden_size": 8, "state_size": 4, "num_hidden_layers": 1}
    return transformers.MambaForCausalLM(transformers.MambaConfig(**sizes, use_bias=True))


def test_mamba_runs_with_any_choice_of_its_tensors():
    reference, ids, chance = mamba(), sentences(1)[0][:, :5], random.Random(0)
    names, expected = [name for name, _ in reference.named_parameters()], language_loss(reference, ids).item()
    for keep in [[name] for name in names] + [chance.sample(names, chance.randint(2, 12)) for _ in range(20)]:
        net = kept(mamba(), exactly(*keep))
        loss = language_loss(net, ids)
        loss.backward()
        assert loss.item() == pytest.approx(expected, rel=0.02), keep
        assert all(p.grad.dtype == (FP32 if name in keep else BF16) for name, p in net.named_parameters())
        assert net.eval().generate(ids, max_new_tokens=2, min_new_tokens=2).shape == (2, 7)


# The rest of torch


def test_forward_keeps_its_signature_and_follows_copies_and_replicas():
    net, x = kept(Net(), "norm.weight"), torch.randn(2, 32, dtype=BF16)
    assert list(inspect.signature(net.norm.forward).parameters) == ["input"]
    replica = net.norm._replicate_for_data_parallel()
    replica.weight, replica.bias = net.norm.weight.detach(), net.norm.bias.detach()
    for other in (copy.deepcopy(net).norm, pickle.loads(pickle.dumps(net)).norm, replica):
        other.eps = 1e30
        assert other(x).dtype == BF16 and other(x).abs().max() < 1e-9 < net.norm(x).abs().max()


def test_equal_layers_share_their_compiled_code():
    def backend(graph, inputs):
        graphs.append(graph)
        return graph

    graphs, x = [], points(1, BF16)[0][0]
    torch._dynamo.reset()
    for net in kept(nn.ModuleList(Net() for _ in range(3)), "norm"):
        assert torch.equal(torch.compile(net, backend=backend)(x), net(x))
    assert len(graphs) == 1


def test_the_model_exports():
    net, x = kept(Net(), "norm.weight").eval(), points(1, BF16)[0][0]
    for strict in (True, False):
        assert torch.equal(torch.export.export(net, (x,), strict=strict).module()(x), net(x))


@pytest.mark.parametrize("script", [torch.jit.script, lambda norm: torch.jit.trace(norm, torch.ones(2, 32))])
@pytest.mark.parametrize(
    ("precision", "keep", "is_refused"),
    [
        ("bf16-true", "norm", True),
        ("bf16-true", "net", False),
        ("bf16-true", "up", False),
        ("bf16-mixed", "norm", False),
    ],
)
def test_torchscript_is_refused_where_it_would_need_casts(script, precision, keep, is_refused):
    task = Task(Net())
    task.net.norm = script(task.net.norm)
    refusal = pytest.raises(PrecisionError, match=r"net\.norm \(LayerNorm\).*TorchScript.*Leave it unscripted")
    with refusal if is_refused else nullcontext():
        fit(task, points(1), options={"keep_fp32": keep}, precision=precision)
    assert len(task.losses) == (not is_refused)
