"""Statistics that scripts log, and changes that they make on purpose, are no rounding fault."""

import pytest
import torch
from torch import nn

from integration_tests.support import plain_loop
from integration_tests.test_outcomes import infer, layer
from precision_hooks import guard_model
from tests.support import BF16, points, rules, sgd


def normed(y):
    return nn.functional.layer_norm(y, y.shape[-1:])


LOGGED = {
    "norms behind a norm layer": lambda y: normed(y).norm(dim=-1),
    "their mean": lambda y: normed(y).norm(dim=-1).mean().item(),
    "norms, written out": lambda y: normed(y).square().sum(-1).sqrt().tolist(),
    "squared norms": lambda y: normed(y).pow(2).sum(-1).tolist(),
    "means behind a norm layer": lambda y: normed(y.pow(3).tanh() * y).mean(-1),
    "a deviation, scaled": lambda y: 100 * normed(y).std(-1),
    "load in percent": lambda y: ((y[:, :8] / 20).softmax(-1).mean(0) * 100).tolist(),
    "percentages, averaged": lambda y: (100 * (y[:, :8] / 20).softmax(-1)).mean(0).tolist(),
    "load as counts": lambda y: (y[:, :8] / 20).softmax(-1).sum(0).tolist(),
    "audio": lambda y: (y.tanh() * 32767).to(torch.int16),
    "audio, rounded and clipped": lambda y: (y.tanh() * 32767).round().clamp(-32767, 32767).short(),
}
DAMAGED = {
    "an offset after a factor": lambda y: y.sigmoid() * 100 + 20_000,
    "a factor after an offset": lambda y: (y / 4 + 300) * 10,
    "a difference of norms": lambda y: (norms := (y / 100 + 9).norm(dim=-1))[1:] - norms[:-1],
    "indices": lambda y: (y.sigmoid() * 32767).long(),
}


@pytest.mark.parametrize("name", LOGGED)
def test_what_is_logged_or_written_out_is_quiet(name):
    assert rules(infer(layer(128, 0.25), LOGGED[name])) == []


@pytest.mark.parametrize("name", DAMAGED)
def test_its_damaged_relatives_are_found(name):
    assert rules(infer(layer(128, 0.25), DAMAGED[name])) == [
        "decision-rounded" if name == "indices" else "result-rounded"
    ]


CHANGES = {
    "a wide clamp": lambda table: table.clamp_(-2, 2),
    "a tight clamp": lambda table: table.clamp_(-1, 1),
    "some values are halved": lambda table: table.mul_(1 - 0.5 * (torch.rand(table.shape) < 0.2)),
}


@pytest.mark.parametrize("name", CHANGES)
def test_a_deliberate_change_of_frozen_weights_is_no_drift(name):
    net = nn.Sequential(nn.Linear(8, 64), nn.Linear(64, 64).to(BF16).requires_grad_(False), nn.Linear(64, 1))
    nn.init.normal_(net[1].weight)

    def batches():
        yield from points(5)
        CHANGES[name](net[1].weight.data)
        yield from points(10)

    def loss(net, batch):
        with torch.autocast("cpu"):
            return net(batch[0]).float().square().mean()

    with guard_model(net, check_every=10) as guard:
        plain_loop(
            net, sgd(1e-4)([weight for weight in net.parameters() if weight.requires_grad]), batches(), loss=loss
        )
    assert rules(guard.report) == []
