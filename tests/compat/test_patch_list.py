"""The list of patches is complete, true, and in the manual."""

import ast
import importlib
import importlib.util

import pytest
import torch

from precision_hooks import guard_model
from precision_hooks.compat.patch_list import KERNELS, PATCHES, When, manual, patches_in_place
from tests.support import ROOT, Net, points, squared_error


def test_the_manual_has_the_list():
    assert (ROOT / "docs/patches.md").read_text() == manual() + "\n", "run `make docs`"


def test_each_name_that_the_source_patches_is_listed():
    """conftest.py checks each patch that a test makes. This finds those that only a subprocess would."""
    listed, patched = {name for patch in PATCHES for name in patch.names.split()}, set()
    for path in (ROOT / "precision_hooks").rglob("*.py"):
        for call in (node for node in ast.walk(ast.parse(path.read_text())) if isinstance(node, ast.Call)):
            if getattr(call.func, "attr", "") in ("intercept", "intercept_on"):
                patched.add(getattr(call.args[1], "value", None))
    assert len(patched) > 30 and patched - {None} <= listed


@pytest.mark.parametrize("package", sorted({patch.module.partition(".")[0] for patch in PATCHES}))
def test_each_listed_owner_has_one_of_its_names(package):
    if importlib.util.find_spec(package) is None or torch.__version__ < "2.13":
        pytest.skip("the list names what the newest versions have")
    for patch in (each for each in PATCHES if each.module.partition(".")[0] == package and each.names != KERNELS):
        importlib.import_module(patch.module)
        assert any(hasattr(owner, name) for owner in patch.owners() for name in patch.names.split()), patch


def kernels():
    return len(torch._C._dispatch_get_registrations_for_dispatch_key("PythonTLSSnapshot"))


@pytest.mark.parametrize("autocast", [False, True])
def test_a_patch_is_on_only_while_it_is_needed(autocast):
    before, own_kernels, seen = set(patches_in_place()), kernels(), []
    optimizer = torch.optim.SGD((net := Net()).parameters(), 0.1)
    with guard_model(net, optimizer, severity={"emulated-precision": "off"}):
        for batch in points(6):
            with torch.autocast("cpu", enabled=autocast):
                loss = squared_error(net, batch)
            seen.append((set(patches_in_place()) - before, kernels() - own_kernels))
            loss.backward()
            optimizer.step()
    (watched, watched_kernels), (later, later_kernels) = seen[0], seen[-1]
    names = {name for _, name in watched}
    assert {patch.when for patch, _ in watched} == {When.GUARD, When.TRACING}
    assert ("tolist" in names) == ("impl" in names) == (watched_kernels > 20) == autocast
    assert {patch.when for patch, _ in later} == {When.GUARD} and later_kernels == 0
    assert set(patches_in_place()) == before
