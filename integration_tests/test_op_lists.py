"""Op lists against hand-written casts, bit for bit, under the real frameworks."""

import functools

import lightning
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

from integration_tests.support import Task, fit, loop
from precision_hooks import PrecisionGuard
from tests.support import BF16, Net, adamw, finding, points, rules, squared_error, weights

LISTS = {"fp32_ops": ["matmul", "softmax", "truediv", "mse_loss"], "low_precision_ops": ["tanh", "linear"]}


def by_hand(dtype, function, *tensors):
    with torch.autocast("cpu", enabled=False):
        return function(*(tensor.to(dtype) for tensor in tensors))


def as_written(dtype, function, *tensors):
    return function(*tensors)


class Attention(nn.Module):
    def __init__(self, cast, wrap):
        super().__init__()
        self.cast, self.wrap, self.inner, self.head = cast, wrap, nn.Linear(8, 8), nn.Linear(8, 1)

    def block(self, x):
        keys = self.cast(BF16, F.linear, x, self.inner.weight, self.inner.bias)
        with torch.no_grad():
            size = self.cast(torch.float32, lambda k: k / 3, keys).abs().max()
        scores = self.cast(torch.float32, lambda a, b: a @ b, keys, keys.T)
        return self.cast(BF16, torch.tanh, self.cast(torch.float32, lambda s: s.softmax(-1), scores * size)[:, :8])

    def forward(self, x):
        mixed = self.wrap(self.block, x.clone().requires_grad_())
        return self.cast(BF16, F.linear, mixed, self.head.weight, self.head.bias)


WRAPS = {
    "plain": lambda function, x: function(x),
    "reentrant": functools.partial(checkpoint, use_reentrant=True),
    "checkpoint": functools.partial(checkpoint, use_reentrant=False),
}


def train(way, cast, wrap, options, compiled=False):
    torch.manual_seed(0)
    torch._dynamo.reset()
    net = Attention(cast, WRAPS[wrap])
    loss = lambda n, b: cast(torch.float32, F.mse_loss, n(b[0]), b[1])  # noqa: E731
    model = torch.compile(net, backend="aot_eager", fullgraph=False) if compiled else net
    if way == "accelerate":
        run = loop(model, points(4), "bf16", loss=loss, options=options)
        losses, report = run.losses, run.report
    elif way == "fabric":
        guard, losses = PrecisionGuard(**options), []
        fabric = lightning.Fabric(accelerator="cpu", precision="bf16-mixed", callbacks=[guard])
        model, optimizer = fabric.setup(model, adamw()(net.parameters()))
        for batch in points(4):
            optimizer.zero_grad()
            fabric.backward(value := loss(model, batch))
            optimizer.step()
            losses.append(value.item())
        guard.close()
        report = guard.report
    else:
        report, losses = fit(task := Task(model, loss), points(4), precision=way, options=options), task.losses
    return (losses, [value.tolist() for value in weights(net).values()]), report


@pytest.mark.parametrize("wrap", WRAPS)
@pytest.mark.parametrize("way", ["bf16-mixed", "bf16-true", "accelerate", "fabric"])
def test_results_and_gradients_equal_casts_by_hand(way, wrap):
    listed, report = train(way, as_written, wrap, LISTS)
    assert listed == train(way, by_hand, wrap, {})[0]
    assert listed != train(way, as_written, wrap, {})[0]
    assert rules(report) == [] and report.op_casts["matmul"] == 8 and report.op_casts["tanh"] == 4


@pytest.mark.parametrize("way", ["bf16-mixed", "accelerate"])
def test_lists_hold_under_compile(way):
    listed, report = train(way, as_written, "plain", LISTS, compiled=True)
    assert listed == train(way, by_hand, "plain", {}, compiled=True)[0]
    assert rules(report) == [] and report.op_casts["matmul"] > 0


def test_the_optimizer_is_never_touched_even_inside_the_step():
    class Manual(Task):
        automatic_optimization = False

        def training_step(self, batch, index):
            self.manual_backward(squared_error(self.net, batch))
            self.optimizers().step()

    def run(**options):
        torch.manual_seed(0)
        report = fit(task := Manual(Net()), points(4), precision="bf16-mixed", options=options)
        return task.net.up.weight.tolist(), report

    listed, report = run(low_precision_ops=["sqrt", "div"])
    assert listed == run()[0] and "sqrt, div never ran" in finding(report, "unused-pattern").message


def test_lists_end_with_an_evaluation_under_accelerate():
    def evaluate(run):
        with torch.no_grad():
            run.net(points(1)[0][0])
        seen.append(torch.ones(1).exp().dtype)

    seen = []
    loop(Net(), points(2), "bf16", options={"low_precision_ops": "exp"}, each_step=evaluate)
    assert seen == [torch.float32] * 2


def test_low_precision_ops_need_a_16_bit_run():
    with pytest.raises(ValueError, match=r"needs a 16-bit precision .* this run is 32-true"):
        fit(Task(Net()), points(1), options={"low_precision_ops": "linear"})


def test_the_loss_rules_own_fix_works():
    def run(**options):
        loss = lambda n, b: F.cross_entropy(n(b[0]), torch.arange(32))  # noqa: E731
        return rules(fit(Task(nn.Linear(8, 1024), loss), points(1), precision="bf16-true", options=options))

    assert (run(), run(fp32_ops="cross_entropy")) == (["low-precision-loss"], [])


@pytest.mark.also_on_cuda
def test_listing_every_matmul_is_not_an_ignored_precision():
    assert rules(loop(Net(), points(4), "bf16", options={"fp32_ops": "linear"}).report) == []


def test_an_op_that_refuses_a_listed_ops_result_is_named():
    def run(loss=squared_error, **more):
        return fit(Task(Net(), loss), points(2), precision="bf16-true", options={"fp32_ops": "gelu", **more})

    with pytest.raises(RuntimeError, match=r"same dtype.*\n.* the op lists cast gelu,.* add 'linear' to low_precision"):
        run()
    assert run(low_precision_ops="linear").op_casts == {"gelu": 2, "linear": 2}
    with pytest.raises(RuntimeError, match="must match") as caught:
        run(lambda net, batch: F.gelu(batch[0]) + batch[0][:3])
    assert "op lists" not in str(caught.value)
