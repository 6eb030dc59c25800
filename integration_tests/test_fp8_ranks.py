"""fp8 on two real gloo ranks."""

import pytest
import torch

from integration_tests import test_ranks
from integration_tests.ranks import fp8_scenarios
from integration_tests.ranks.worker import scenarios_of

pytest.importorskip("torchao.float8")


@pytest.mark.xdist_group("fp8")
@pytest.mark.skipif(torch.__version__ < "2.13", reason="graphs are replayed from torch 2.13 on")
@pytest.mark.parametrize("label", [label for label, _, _ in scenarios_of(fp8_scenarios)])
def test_scenario(label):
    test_ranks.test_scenario(fp8_scenarios.__name__, label)
