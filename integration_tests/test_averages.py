"""`stalled-average` for averages that no model or callback holds, however they are written."""

import gc

import pytest
import torch

from integration_tests.support import train_under
from tests.support import BF16, FP32, Net, adamw, device, finding, points, rules


def in_place(copies, name, weight, step):
    copies[name].lerp_(weight, 1e-3)


def through_data(copies, name, weight, step):
    copies[name].data.mul_(0.999).add_(weight, alpha=1e-3)


def as_new_tensors(copies, name, weight, step):
    copies[name] = 0.999 * copies[name] + 1e-3 * weight


def late_and_rarely(copies, name, weight, step):
    if step > 25 and step % 5 == 0:
        copies[name].lerp_(weight, 1e-3)


def quickly(copies, name, weight, step):
    copies[name].lerp_(weight, 0.3)


def never(copies, name, weight, step):
    pass


def by_rare_hard_copies(copies, name, weight, step):
    if step % 21 == 0:
        copies[name].copy_(weight)


def by_new_hard_copies(copies, name, weight, step):
    if step % 30 == 0:
        copies[name] = weight.clone()


def with_signs(copies, name, weight, step):
    copies[name].copy_(weight.sign())


def follow(framework, write, dtype=BF16):
    net = Net().to(device())
    copies = {name: p.detach().to(dtype, copy=True) for name, p in net.named_parameters()}

    def write_all(step, optimizer):
        for name, p in net.named_parameters():
            write(copies, name, p.detach().to(dtype), step)

    options = {"check_every": 25}
    return train_under(framework, net, points(60), optimizer=adamw(2e-3), each_step=write_all, options=options)


@pytest.mark.parametrize("write", [in_place, through_data, as_new_tensors, late_and_rarely])
@pytest.mark.also_on_cuda(write=[in_place])
def test_an_average_in_a_plain_dict(write):
    assert "up.weight" in finding(follow("accelerate", write), "stalled-average").names
    assert rules(follow("accelerate", write, FP32)) == []


@pytest.mark.parametrize("write", [quickly, never, by_rare_hard_copies, by_new_hard_copies, with_signs])
def test_other_16_bit_copies_stay_quiet(write):
    report = follow("accelerate", write)
    assert (rules(report), report.not_checked) == ([], [])


@pytest.mark.parametrize("freed", range(2))
def test_an_old_snapshot_does_not_succeed_one_that_is_freed(freed, monkeypatch):
    monkeypatch.setattr("precision_hooks.observe.probes.averages._MOST_COPIES", 1)
    net = torch.nn.Sequential(torch.nn.Linear(8, 37), torch.nn.Linear(37, 1, bias=False))
    snapshots = [net[0].weight.detach().to(BF16) for _ in range(2)]
    snapshots[1] = snapshots[1].where(torch.arange(8) > 0, snapshots[1] * 1.01)
    free = lambda step, _: step == 25 and snapshots.pop(freed)  # noqa: E731
    assert rules(train_under("accelerate", net, points(40), optimizer=adamw(2e-3), each_step=free)) == []


def test_a_run_without_an_average_searches_once(monkeypatch):
    """The guard's own samples of small tensors look like copies that come and go, and must not set off more."""
    searches, search = [], gc.get_referrers
    gc.collect()
    monkeypatch.setattr(gc, "get_referrers", lambda *kinds: searches.append(kinds) or search(*kinds))
    train_under("accelerate", Net().to(BF16), points(80, BF16), options={"check_every": 15})
    assert len(searches) == 1


@pytest.mark.parametrize("framework", ["lightning", "accelerate"])
@pytest.mark.parametrize(("dtype", "expected"), [(BF16, ["stalled-average"]), (FP32, [])])
def test_the_average_of_diffusers(framework, dtype, expected):
    from diffusers.training_utils import EMAModel

    net = Net()
    average = EMAModel(net.parameters(), decay=0.999, min_decay=0.999, foreach=framework == "lightning")
    average.to(dtype=dtype)
    average.optimization_step = 10  # its first step is a hard copy
    first = average.shadow_params[0].clone()
    step = lambda *_: average.step(net.parameters())  # noqa: E731
    report = train_under(framework, net, points(40), optimizer=adamw(2e-3), each_step=step)
    assert rules(report) == expected
    assert (torch.eq(first, average.shadow_params[0]).float().mean() > 0.8) == bool(expected)
