"""Checks on facts that take hardware which is not here. The rest meet real runs in integration_tests."""

import pytest
import torch

from precision_hooks.facts import Engine, GradientSum, Run, Settings, TensorInfo
from precision_hooks.observe.model import engines
from precision_hooks.options import Options
from precision_hooks.policy.devices import Device
from precision_hooks.policy.precision import BF16_MIXED, BF16_TRUE
from precision_hooks.rules import RULES
from tests.support import BF16, FP32


def findings(rule, fact, precision=BF16_MIXED, engine=None):
    run = Run(Options(), Settings(Device("cuda", 0)), precision, engine=engine)
    return [candidate.finding for candidate in RULES[rule].checks[type(fact)](fact, run)]


@pytest.mark.parametrize(
    ("engine", "precision", "fires"),
    [
        (Engine("DDP", 8, nccl=(2, 9, 9)), BF16_TRUE, True),
        (Engine("DDP", 8, nccl=(2, 9, 9)), BF16_MIXED, False),
        (Engine("FSDP2", 8, (BF16,), FP32, nccl=(2, 9, 9)), BF16_MIXED, True),
        (Engine("DDP", 8, nccl=(2, 10, 0)), BF16_TRUE, False),
        (Engine("DDP", 8), BF16_TRUE, False),
    ],
)
def test_old_nccl_matters_only_where_it_carries_bf16(engine, precision, fires):
    assert len(findings("unsupported-precision", engine, precision)) == fires


@pytest.mark.parametrize(("backend", "expected"), [("cpu:gloo,cuda:nccl", (2, 9, 1)), ("gloo", None)])
def test_reading_nccls_version(backend, expected, monkeypatch):
    for name, answer in {"is_initialized": True, "is_nccl_available": True, "get_backend": backend}.items():
        monkeypatch.setattr(torch.distributed, name, lambda answer=answer: answer)
    monkeypatch.setattr(torch.cuda.nccl, "version", lambda: (2, 9, 1, "rc"))
    assert engines._nccl_version() == expected


@pytest.mark.parametrize(
    ("engine", "dtype", "batches", "terms"),
    [
        (Engine("DDP", 64), BF16, 1, 64),
        (Engine("DDP", 8), BF16, 7, None),
        (Engine("DDP", 4096), FP32, 64, None),
        (Engine("FSDP2", 16, (BF16,), BF16, BF16), FP32, 4, 64),
        (Engine("DeepSpeed", 512, (BF16,), FP32, FP32), BF16, 8, None),
    ],
)
def test_terms_of_a_gradient_sum(engine, dtype, batches, terms):
    found = findings(
        "low-precision-sum", GradientSum(batches, [TensorInfo("Net", ("w",), (), dtype, (1,))]), engine=engine
    )
    assert [f"over {terms} terms" in finding.message for finding in found] == [True] * bool(terms)
