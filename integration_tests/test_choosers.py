"""Sound runs that choose for a living. None has a finding, in training or in evaluation."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from integration_tests.architectures import tiny
from integration_tests.support import loop
from precision_hooks import guard_model
from tests.support import BF16, llama, rules, sentences, sgd

pytestmark = pytest.mark.filterwarnings("ignore")


class Quantizer(nn.Module):
    def __init__(self):
        super().__init__()
        self.encode, self.codes, self.decode = nn.Linear(16, 8), nn.Embedding(64, 8), nn.Linear(8, 16)

    def forward(self, x):
        z, book = self.encode(x), self.codes.weight
        nearest = self.codes((z.square().sum(1, True) - 2 * z @ book.T + book.square().sum(1)).argmin(1))
        return F.mse_loss(self.decode(z + (nearest - z).detach()).float(), x) + F.mse_loss(nearest, z.float())


class Retriever(nn.Module):
    def __init__(self):
        super().__init__()
        self.encode = nn.Sequential(nn.Linear(16, 64), nn.GELU(), nn.Linear(64, 32))

    def forward(self, x):
        queries, documents = (F.normalize(self.encode(each)) for each in (x, x + 0.5 * x.roll(1, 1)))
        scores = queries @ documents.T / 0.05
        self.ranks = scores.argsort(descending=True), scores.topk(10).indices, scores.argmax(1)
        return F.cross_entropy(scores.float(), torch.arange(len(x)))


class Detector(nn.Module):
    """With a matcher, a threshold and greedy suppression."""

    def __init__(self):
        super().__init__()
        self.head = nn.Linear(16, 5)

    def forward(self, x):
        found = self.head(x)
        boxes, scores, wanted = found[:, :4].sigmoid(), found[:, 4].sigmoid(), x[:6, :4].sigmoid()
        matches = (torch.cdist(boxes.float(), wanted, p=1) - scores[:, None]).argmin(0)
        order, self.kept = scores.argsort(descending=True), []
        while len(order := order[scores[order] > 0.6]) and len(self.kept) < 8:
            self.kept.append(order[0].item())
            order = order[(boxes[order] - boxes[order[0]]).abs().amax(1) > 0.1]
        return F.l1_loss(boxes[matches].float(), wanted)


class Policy(nn.Module):
    """PPO's clipped loss, with its rollout."""

    def __init__(self):
        super().__init__()
        self.actor = nn.Sequential(nn.Linear(16, 32), nn.Tanh(), nn.Linear(32, 6))

    def forward(self, x):
        with torch.no_grad():
            logs = self.actor(x).log_softmax(-1)
            before = logs.gather(1, actions := logs.float().exp().multinomial(1))
        torch.clear_autocast_cache()  # torch 2.6 would reuse the casts that have no gradient
        ratio = (self.actor(x).log_softmax(-1).gather(1, actions) - before).exp()
        self.clipped = ((ratio - 1).abs() > 0.2).float().mean().item()
        return -torch.min(x[:, :1] * ratio, x[:, :1] * ratio.clamp(0.8, 1.2)).mean()


def assert_quiet(net, loss, batches):
    assert rules(loop(net, batches, "bf16", loss=loss, optimizer=sgd(0.1)).report) == []
    assert_quiet_in_evaluation(net, lambda: [loss(net, batch) for batch in batches])


def assert_quiet_in_evaluation(net, run):
    with guard_model(net.eval()) as guard, torch.no_grad(), torch.autocast("cpu"):
        kept = run()
    assert (rules(guard.report), guard.report.not_checked) == ([], []) and len(kept)


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("make", [Quantizer, Retriever, Detector, Policy])
def test_a_small_model(make, seed):
    torch.manual_seed(seed)
    assert_quiet(make(), lambda net, x: net(x), list(torch.randn(4, 128, 16)))


@pytest.mark.parametrize("name", ["mixtral", "deepseek_v3", "qwen2_moe"])
def test_a_mixture_of_experts(name):
    net, loss = tiny(name)
    assert_quiet(net.train(), lambda net, _: loss(net), [None] * 3)


@pytest.mark.parametrize("dtype", [torch.float32, BF16])
@pytest.mark.parametrize(
    "settings", [{}, {"do_sample": True, "temperature": 0.7, "top_k": 20, "top_p": 0.9}, {"num_beams": 3}]
)
def test_generation(settings, dtype):
    net = llama().to(dtype)
    net.model.rotary_emb.float()
    assert_quiet_in_evaluation(net, lambda: net.generate(sentences(1)[0], max_new_tokens=8, **settings))
