"""`stalled-average` for averages that no model or callback holds, however they are written."""

import ctypes
import mmap
import sys

import pytest
import torch

from integration_tests.support import loop, train_under
from tests.support import BF16, FP32, Net, adamw, device, finding, points, rules, sgd


def in_place(copies, name, weight, step):
    copies[name].lerp_(weight, 1e-3)


def through_data(copies, name, weight, step):
    copies[name].data.mul_(0.999).add_(weight, alpha=1e-3)


def as_new_tensors(copies, name, weight, step):
    copies[name] = 0.999 * copies[name] + 1e-3 * weight


def through_out(copies, name, weight, step):
    torch.lerp(weight, copies[name], 0.999, out=copies[name])


def every_tenth_step(copies, name, weight, step):
    if step % 10 == 0:
        copies[name].lerp_(weight, 1e-3)


def on_the_cpu_in_float32(copies, name, weight, step):
    copies[name].copy_(copies[name].float().lerp(weight.float(), 1e-3))


def with_stochastic_rounding(copies, name, weight, step):
    exact = copies[name].float().lerp(weight.float(), 1e-3)
    bits = exact.view(torch.int32)
    copies[name].copy_(bits.add_(torch.randint_like(bits, 1 << 16)).bitwise_and_(-65536).view(FP32))


def with_a_decay_of_one(copies, name, weight, step):
    copies[name].mul_(1.0).add_(weight, alpha=0.0)


def for_a_penalty(copies, name, weight, step):
    (weight - copies[name]).square().sum()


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


QUIET = [quickly, never, by_rare_hard_copies, by_new_hard_copies, with_signs]
QUIET += [with_stochastic_rounding, with_a_decay_of_one, for_a_penalty]


def follow(framework, write, dtype=BF16):
    net = Net().to(device())
    copies = {name: p.detach().to(dtype, copy=True) for name, p in net.named_parameters()}

    def write_all(step, optimizer):
        for name, p in net.named_parameters():
            write(copies, name, p.detach().to(dtype), step)

    options = {"check_every": 25}
    return train_under(framework, net, points(60), optimizer=adamw(2e-3), each_step=write_all, options=options)


@pytest.mark.parametrize(
    "write", [in_place, through_data, as_new_tensors, through_out, every_tenth_step, on_the_cpu_in_float32]
)
@pytest.mark.also_on_cuda(write=[in_place])
def test_an_average_in_a_plain_dict(write):
    assert "up.weight" in finding(follow("accelerate", write), "stalled-average").names
    assert rules(follow("accelerate", write, FP32)) == []


@pytest.mark.parametrize("write", QUIET)
def test_other_16_bit_copies_stay_quiet(write):
    report = follow("accelerate", write)
    assert (rules(report), report.not_checked) == ([], [])


def test_weight_decay_that_is_added_to_16_bit_gradients_is_no_average():
    report = train_under("accelerate", Net().to(BF16), points(30, BF16), optimizer=sgd(0.1, weight_decay=1e-6))
    assert "stalled-average" not in rules(report)


def test_an_average_whose_decay_warms_up_is_followed_until_it_stalls():
    def warming_up(copies, name, weight, step):
        copies[name].lerp_(weight, 0.5 if step < 30 else 1e-3)

    assert "around step 40" in finding(follow("accelerate", warming_up), "stalled-average").message


def test_an_average_in_a_hook_of_the_optimizer():
    net = Net()
    average = [p.detach().to(BF16) for p in net.parameters()]

    def optimizer(params):
        made = adamw(2e-3)(params)
        made.register_step_post_hook(lambda *_: torch._foreach_lerp_(average, [p.data.to(BF16) for p in params], 1e-3))
        return made

    assert rules(loop(net, points(25), optimizer=optimizer).report) == ["stalled-average"]


@pytest.mark.skipif(sys.platform != "linux", reason="it unmaps pages with mprotect")
def test_an_average_is_read_only_while_an_op_updates_it():
    """As a rollout engine's weights are, it is unmapped at all other times. A stray read would end the process."""
    net, pages = Net(), mmap.mmap(-1, mmap.PAGESIZE)
    average = torch.frombuffer(pages, dtype=BF16, count=256).view(32, 8).copy_(net.up.weight.detach())

    def allow(access):
        assert ctypes.CDLL(None).mprotect(ctypes.c_void_p(average.data_ptr()), mmap.PAGESIZE, access) == 0

    def update(run):
        allow(mmap.PROT_READ | mmap.PROT_WRITE)
        average.lerp_(net.up.weight.detach().to(BF16), 1e-3)
        allow(0)

    allow(0)
    report = loop(net, points(30), optimizer=adamw(2e-3), each_step=update, options={"check_every": 5}).report
    allow(mmap.PROT_READ)
    assert finding(report, "stalled-average").names == ("up.weight",)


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
