import pytest
import torch
import torch.nn.functional as F
from torch import nn

from precision_hooks.enforce.op_lists import OpLists
from precision_hooks.policy.ops import parse_ops
from tests.support import BF16, FP32


@pytest.fixture
def listing():
    def make(fp32=(), low=()):
        made.append(OpLists(parse_ops(fp32), parse_ops(low)))
        made[-1].low_dtype = BF16
        return made[-1].applied()

    made = []
    yield make
    for lists in made:
        lists.close()


@pytest.mark.parametrize(
    ("op", "call"),
    [
        ("matmul", lambda x: x @ x),
        ("truediv", lambda x: x / 3),
        ("truediv", lambda x: 1 / x),
        ("rsub", lambda x: 1 - x),
        ("sub", lambda x: 1 - x),
        ("add", lambda x: 1 + x),
        ("pow", lambda x: x**2),
        ("cat", lambda x: torch.cat([x, x])),
        ("log_softmax", lambda x: nn.LogSoftmax(-1)(x)),
        ("linear", lambda x: F.linear(input=x, weight=x)),
        ("cross_entropy_loss", lambda x: F.cross_entropy(x, torch.arange(4))),
    ],
)
def test_every_way_to_call_an_op(op, call, listing):
    x = torch.rand(4, 4).to(BF16)
    with torch.autocast("cpu"), listing(fp32=op):
        listed = call(x)
    assert listed.dtype == FP32 and torch.equal(listed, call(x.float()))


def test_what_an_op_writes_to_is_never_cast(listing):
    total, rectified, out, table = torch.zeros(2), -torch.ones(2), torch.zeros(2), torch.full((2, 2), 3.0)
    with listing(low=["iadd", "relu", "mul", "embedding"]):
        total += torch.full((2,), 1.001)
        F.relu(rectified, inplace=True)
        torch.mul(total, 2, out=out)
        F.embedding(torch.arange(2), table, max_norm=1.0)
    assert (total.tolist(), rectified.tolist(), out.tolist()) == ([1, 1], [0, 0], [2, 2]) and table.max() < 1


@pytest.mark.parametrize("kind", [nn.BatchNorm1d, nn.InstanceNorm1d])
@pytest.mark.parametrize(("stored", "computed"), [(FP32, BF16), (BF16, FP32)])
def test_running_statistics_are_still_updated(kind, stored, computed, listing):
    norm = kind(2, affine=True, track_running_stats=True).to(stored)
    with listing(**{"low" if computed == BF16 else "fp32": ["batch_norm", "instance_norm"]}):
        assert norm(torch.full((4, 2, 4), 10, dtype=stored)).dtype == computed
    assert norm.running_mean.dtype == stored and norm.running_mean.tolist() == [1, 1]


def test_integers_and_float64_pass(listing):
    with listing(low="mul"):
        assert [(torch.ones(1, dtype=dtype) * 2).dtype for dtype in (torch.int64, torch.float64)] == [
            torch.int64,
            torch.float64,
        ]
