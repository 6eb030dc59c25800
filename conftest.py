"""Every test starts from clean global state, and must leave it clean."""

import gc
import inspect
import logging
import os
import sys

os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
# For every library that uses the hub: on some CPUs, bitsandbytes asks it for a kernel. See integration_tests/hub.py.
os.environ["TRANSFORMERS_OFFLINE"] = "1"
os.environ.setdefault("DS_ACCELERATOR", "cpu")

import pytest
import torch
import torch.distributed as dist

from integration_tests.ranks.worker import fsdp2_on_cpu
from precision_hooks.compat.patch_list import is_listed
from precision_hooks.compat.patching import Lifetime
from tests.support import global_state, reset_accelerate

pytest_plugins = ["integration_tests.simulated_cuda.plugin"]
torch.backends.disable_global_flags = lambda: None  # torch 2.6's dynamo imports torch's test helpers, which call it


@pytest.fixture(autouse=True)
def clean_state(tmp_path, monkeypatch):
    from precision_hooks.policy.matmul import SavedLevel

    for name in [name for name in os.environ if name.startswith(("PRECISION_HOOKS", "ACCELERATE_"))]:
        monkeypatch.delenv(name)
    monkeypatch.chdir(tmp_path)
    torch.manual_seed(0)
    torch.set_num_threads(1)
    logging.disable(logging.INFO)
    before = global_state()
    with SavedLevel.now():
        yield
    reset_accelerate()
    if global_state() != before:
        gc.collect()  # a guard that nobody closed goes with its Accelerator or Fabric
    assert global_state() == before


@pytest.fixture(autouse=True)
def only_listed_patches(monkeypatch):
    """Each patch that the package makes in a test must be in compat/patch_list.py."""

    def intercept(lifetime, owner, name, *args, **kwargs):
        caller = inspect.currentframe().f_back
        caller = caller.f_back if caller.f_code.co_name == "intercept_on" else caller
        if caller.f_globals["__name__"].startswith("precision_hooks.") and not is_listed(owner, name):
            unlisted.add(f"{getattr(owner, '__name__', type(owner).__name__)}.{name}")
        plain_intercept(lifetime, owner, name, *args, **kwargs)

    unlisted, plain_intercept = set(), Lifetime.intercept
    monkeypatch.setattr(Lifetime, "intercept", intercept)
    yield
    assert not unlisted


@pytest.fixture(scope="session")
def used_groups():
    """If a DDP model is the last to hold a gloo group, torch can deadlock as it frees that model."""
    return []


@pytest.fixture
def one_rank(monkeypatch, used_groups):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
    fsdp2_on_cpu()
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    used_groups.append(dist.group.WORLD)
    yield
    dist.destroy_process_group()
