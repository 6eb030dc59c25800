"""Two real gloo ranks. The scenarios are in ranks/, and those of one module share one launch."""

import functools
import json
import tempfile
from pathlib import Path

import pytest

from integration_tests.ranks import accelerate_scenarios, fp32_scenarios, lightning_scenarios, plain_scenarios
from integration_tests.ranks.worker import scenarios_of
from tests.support import free_port, python

CASES = [
    pytest.param(module.__name__, label, id=f"{name}-{label}", marks=pytest.mark.xdist_group(name))
    for name, module in {
        "lightning": lightning_scenarios,
        "accelerate": accelerate_scenarios,
        "plain": plain_scenarios,
        "fp32": fp32_scenarios,
    }.items()
    for label, _, _ in scenarios_of(module)
]


@functools.cache
def launch(module):
    with tempfile.TemporaryDirectory() as folder:
        ranks = ["--nproc-per-node", "2", "--master-addr", "127.0.0.1", "--master-port", free_port()]
        try:
            log = python(
                "-m",
                "torch.distributed.run",
                *ranks,
                "-m",
                "integration_tests.ranks.worker",
                module,
                cwd=folder,
                timeout=420,
            ).stderr
        except AssertionError as timeout:
            log = str(timeout)
        files = [Path(folder, f"rank{rank}.json") for rank in (0, 1)]
        return [json.loads(file.read_text()) if file.exists() else {} for file in files], log


@pytest.mark.parametrize(("module", "label"), CASES)
def test_scenario(module, label):
    results, log = launch(module)
    for rank, outcomes in enumerate(results):
        assert label in outcomes, f"rank {rank} never got here:\n{log[-4000:]}"
        assert not outcomes[label], f"on rank {rank}:\n{outcomes[label]}"
