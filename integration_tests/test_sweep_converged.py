"""Small models of many kinds, trained until they have converged, stay quiet at every later look."""

import os

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from precision_hooks import guard_model
from tests.support import llama, rules


def mlp(inputs, outputs, width=64):
    return nn.Sequential(
        nn.Linear(inputs, width), nn.GELU(), nn.Linear(width, width), nn.GELU(), nn.Linear(width, outputs)
    )


def regression():
    net, x = mlp(8, 1), torch.randn(64, 8)
    return net, lambda: F.mse_loss(net(x).float(), x[:, :1].sin())


def linear():
    net, x = nn.Linear(8, 1), torch.randn(64, 8)
    return net, lambda: F.mse_loss(net(x).float(), 3 * x[:, :1] + 5)


def classifier():
    net, x, y = mlp(16, 10), torch.randn(64, 16), torch.randint(10, (64,))
    return net, lambda: F.cross_entropy(net(x).float(), y)


def noisy_classifier():
    net, w = mlp(16, 4), torch.randn(16, 4)

    def loss():
        x = torch.randn(64, 16)
        return F.cross_entropy(net(x).float(), (x @ w + torch.randn(64, 4)).argmax(1))

    return net, loss


def batch_norm_cnn():
    net = nn.Sequential(
        nn.Conv2d(1, 8, 3),
        nn.BatchNorm2d(8),
        nn.ReLU(),
        nn.Conv2d(8, 8, 3),
        nn.BatchNorm2d(8),
        nn.ReLU(),
        nn.Flatten(),
        nn.Linear(128, 4),
    )
    x, y = torch.randn(16, 1, 8, 8), torch.randint(4, (16,))
    return net, lambda: F.cross_entropy(net(x).float(), y)


def autoencoder():
    net, x = nn.Sequential(mlp(16, 4, 32), mlp(4, 16, 32)), torch.randn(64, 4) @ torch.randn(4, 16)
    return net, lambda: F.l1_loss(net(x).float(), x)


def language_model():
    net, ids = llama(), torch.randint(48, (4, 16))
    return net, lambda: net(input_ids=ids, labels=ids).loss


def encoder():
    net = nn.Sequential(
        nn.Embedding(16, 32), nn.TransformerEncoderLayer(32, 2, 64, 0.0, batch_first=True), nn.Linear(32, 16)
    )

    def loss():
        ids = torch.randint(16, (8, 8))
        return F.cross_entropy(net(ids).float().mT, ids.max(1, keepdim=True).values.expand(8, 8))

    return net, loss


def gru():
    net, x = nn.ModuleList([nn.GRUCell(4, 16), nn.Linear(16, 1)]), torch.randn(6, 16, 4)

    def loss():
        h = torch.zeros(16, 16)
        for each in x:
            h = net[0](each, h)
        return F.mse_loss(net[1](h).float(), x.sum((0, 2))[:, None] / 4)

    return net, loss


def contrastive():
    net, x = mlp(16, 16), torch.randn(32, 16)

    def loss():
        first, second = (F.normalize(net(x + 0.05 * torch.randn_like(x)).float()) for _ in range(2))
        return F.cross_entropy((first @ second.T).float() / 0.1, torch.arange(32))

    return net, loss


def vae():
    net, x = nn.ModuleList([mlp(8, 4, 32), mlp(2, 8, 32)]), torch.randn(64, 2) @ torch.randn(2, 8)

    def loss():
        mean, log_variance = net[0](x).float().chunk(2, 1)
        z = mean + torch.randn_like(mean) * (log_variance / 2).exp()
        return F.mse_loss(net[1](z).float(), x) + 0.01 * (mean.square() + log_variance.exp() - log_variance - 1).mean()

    return net, loss


def factorization():
    net, t = nn.ModuleList([nn.Embedding(32, 8), nn.Embedding(32, 8)]), torch.randn(32, 4) @ torch.randn(4, 32)
    ids = torch.arange(32)
    return net, lambda: F.mse_loss((net[0](ids) @ net[1](ids).T).float(), t)


def binary():
    net, x = mlp(8, 1), torch.randn(64, 8)
    return net, lambda: F.binary_cross_entropy_with_logits(net(x).float()[:, 0], (x[:, 0] > 0).float())


def denoiser():
    net, d = mlp(9, 8), torch.randn(1, 8)

    def loss():
        t, n = torch.rand(64, 1), torch.randn(64, 8)
        return F.mse_loss(net(torch.cat([t * n + (1 - t) * d, t], 1)).float(), n)

    return net, loss


KINDS = [
    regression,
    linear,
    classifier,
    noisy_classifier,
    batch_norm_cnn,
    autoencoder,
    language_model,
    encoder,
    gru,
    contrastive,
    vae,
    factorization,
    binary,
    denoiser,
]

IN_CI = [regression, binary, autoencoder]
STEPS = 1500


@pytest.mark.parametrize("kind", KINDS if os.environ.get("SWEEP") else IN_CI)
def test_a_converged_run_is_quiet(kind):
    net, loss = kind()
    optimizer = torch.optim.AdamW(net.parameters(), 5e-2 if kind in (linear, factorization) else 5e-3, fused=True)
    schedule, losses = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, STEPS), []
    with guard_model(net, optimizer, compare="full", watch_every=250) as guard:
        for _ in range(STEPS):
            with torch.autocast("cpu", torch.bfloat16):
                value = loss()
            value.backward()
            optimizer.step()
            optimizer.zero_grad()
            schedule.step()
            losses.append(value.item())
    assert sum(losses[-50:]) / 50 < losses[0] / 3 and len(guard.report.history) == 9
    assert rules(guard.report) == [] and not [each for each in guard.report.not_checked if "rounded" in each]
