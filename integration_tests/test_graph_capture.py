"""Tools that record or transform a model work during the watch, and see nothing of the guard."""

import copy
import io

import pytest
import torch
from torch import nn
from torch._subclasses import FakeTensorMode
from torch.func import functional_call, functionalize, grad, jacfwd, vmap
from torch.fx.experimental.proxy_tensor import make_fx

from integration_tests.support import loop
from tests.support import Net, points, rules, squared_error, weights

X = points(1)[0][0][:4]


class Branching(nn.Module):
    def __init__(self, net):
        super().__init__()
        self.net = net

    def forward(self, x):
        return torch.cond(x.sum() > 0, torch.sin, torch.cos, (self.net(x),))


def export(net, strict=False):
    return torch.export.export(net, (X,), strict=strict)


def functional(net):
    return lambda params, x: functional_call(net, params, (x,)).sum()


def fx(**settings):
    return lambda net: make_fx(functional(net), **settings)(dict(net.named_parameters()), X).code


def fx_with_backward(net):
    def gradients(params, x):
        return torch.autograd.grad(functional(net)(params, x), list(params.values()))

    return make_fx(gradients)(dict(net.named_parameters()), X).code


def fake_step(net):
    with FakeTensorMode() as mode:
        params = {name: mode.from_tensor(p) for name, p in net.named_parameters()}
        functional(net)(params, mode.from_tensor(X)).backward()
    return [(p.grad.shape, p.grad.dtype) for p in params.values()]


def torchscript(module):
    ops = [(node.kind(), node.sourceRange().partition("\n")[0]) for node in module.inlined_graph.nodes()]
    return ops, [module(X).tolist() for _ in range(3)]  # the third call runs the optimized graph


def saved_and_loaded(net):
    torch.save(net, file := io.BytesIO())
    assert b"precision_hooks" not in file.getvalue()
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)(X).tolist()


def values(tree):
    return {name: value.tolist() for name, value in tree.items()}


TOOLS = {
    "strict export": lambda net: export(net, strict=True).graph_module.code,
    "export": lambda net: export(net).graph_module.code,
    "export with cond": lambda net: export(Branching(net)).graph_module.code,
    "decomposed export": lambda net: export(net).run_decompositions().graph_module.code,
    "make_fx": fx(),
    "make_fx, fake": fx(tracing_mode="fake"),
    "make_fx, symbolic": fx(tracing_mode="symbolic"),
    "make_fx, pre-dispatch": fx(pre_dispatch=True),
    "make_fx, with a backward pass": fx_with_backward,
    "symbolic_trace": lambda net: torch.fx.symbolic_trace(net).code,
    "jit.script": lambda net: torchscript(torch.jit.script(net)),
    "jit.trace": lambda net: torchscript(torch.jit.trace(net, X)),
    "fake tensors": fake_step,
    "torch.save": saved_and_loaded,
    "deepcopy": lambda net: copy.deepcopy(net)(X).tolist(),
    "vmap of grad": lambda net: values(vmap(grad(functional(net)), (None, 0))(weights(net), X)),
    "jacfwd": lambda net: jacfwd(net)(X).tolist(),
    "functionalize": lambda net: functionalize(net)(X).tolist(),
}


def train(tool, options):
    """Use the tool in the first step and after it, on the guarded model and on another."""
    torch.manual_seed(0)
    net, other, results = Net(), Net(), []

    def use_tool(*_):
        if len(results) < 4:
            results.extend(map(TOOLS[tool], (net, other)))

    def loss(model, batch):
        value = squared_error(model, batch)
        use_tool()
        return value

    run = loop(net, points(4), loss=loss, each_step=use_tool, options=options)
    return run.report, (results, run.losses)


@pytest.mark.parametrize("tool", TOOLS)
def test_a_tool_gives_the_same_during_the_watch(tool):
    _, expected = train(tool, options=False)
    report, watched = train(tool, options={})
    assert watched == expected
    assert not rules(report) and not report.not_checked


@pytest.mark.parametrize("tool", ["strict export", "make_fx, with a backward pass", "jit.trace", "fake tensors"])
def test_the_watch_goes_on_after_a_tool(tool):
    other = Net()

    def loss(model, batch):
        value = squared_error(model, batch)
        TOOLS[tool](other)
        return value + torch.arange(300.0, 400.0).bfloat16().mean()

    assert rules(loop(Net(), points(1), loss=loss).report) == ["integers-rounded"]
