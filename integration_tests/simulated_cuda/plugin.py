"""Decides where each test runs.

A test marked `gpu` runs on CUDA, and one marked `also_on_cuda` runs on the CPU and on CUDA. With no real card, all the
CUDA tests share one child pytest on the simulated device, and each shows the outcome that it had there.
"""

import json
import os
import sys
import tempfile
from pathlib import Path

import pytest
import torch

from tests import support

from .build import Unavailable, library

LAUNCHER = "integration_tests.simulated_cuda"
OUTCOMES = pytest.StashKey[dict]()


def pytest_addoption(parser):
    parser.addoption("--real-gpu", action="store_true", help="fail without a real CUDA card, and never simulate one")
    parser.addoption("--child-of", type=Path, help="internal: the folder that is shared with the parent pytest")


def pytest_configure(config):
    if config.option.real_gpu and (is_simulated() or not torch.cuda.is_available()):
        raise pytest.UsageError(f"there is no real CUDA card for torch {torch.__version__}")
    if config.option.child_of:
        config.pluginmanager.register(Child(config.option.child_of))


def is_simulated():
    return f"{LAUNCHER}.runtime" in sys.modules


def runs_in_child(item):
    return item.get_closest_marker("gpu") is not None and not torch.cuda.is_available()


@pytest.fixture(autouse=True)
def device(request, monkeypatch):
    """The type of device that this test is for. The helpers read it as `tests.support.device()`."""
    name = "cuda" if request.node.get_closest_marker("gpu") else "cpu"
    monkeypatch.setattr(support, "_device", name)
    return name


@pytest.hookimpl(trylast=True)
def pytest_generate_tests(metafunc):
    if metafunc.definition.get_closest_marker("also_on_cuda"):
        metafunc.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)], indirect=True)


@pytest.hookimpl(tryfirst=True)  # pytest-xdist reads the groups in this hook
def pytest_collection_modifyitems(items):
    items[:] = [item for item in items if not is_left_out(item)]
    for item in items:
        if item.get_closest_marker("gpu"):
            item.add_marker(pytest.mark.xdist_group("cuda"))


def is_left_out(item):
    """`also_on_cuda(case=["a", "b"])` runs only these values of the parameter `case` on CUDA."""
    if not (mark := item.get_closest_marker("also_on_cuda")) or not item.get_closest_marker("gpu"):
        return False
    return any(item.callspec.params[name] not in values for name, values in mark.kwargs.items())


def pytest_runtest_setup(item):
    for mark in item.iter_markers("gpu"):
        if "real" in mark.kwargs and (is_simulated() or runs_in_child(item)):
            pytest.skip(f"needs a real card: the simulated one has no {mark.kwargs['real']}")
        if not runs_in_child(item) and torch.cuda.device_count() < mark.kwargs.get("cards", 1):
            pytest.skip(f"needs {mark.kwargs['cards']} cards, and there are {torch.cuda.device_count()}")


@pytest.hookimpl(tryfirst=True)
def pytest_pyfunc_call(pyfuncitem):
    if not runs_in_child(pyfuncitem):
        return None
    session = pyfuncitem.session
    if OUTCOMES not in session.stash:
        session.stash[OUTCOMES] = run_child(session.config, list(filter(runs_in_child, session.items)))
    outcome, text = session.stash[OUTCOMES][name_of(pyfuncitem)]
    if outcome == "skipped":
        pytest.skip(text)
    if outcome == "failed":
        pytest.fail(f"on the simulated CUDA device:\n{text}", pytrace=False)
    return True


def name_of(item):
    """The same in both processes. pytest-xdist adds the group to the id."""
    return item.nodeid.removesuffix("@cuda")


def run_child(config, items):
    """The outcome of each of these tests, and its text. Their `xfail` marks are left to this process."""
    names = [name_of(item) for item in items]
    try:
        library()
    except Unavailable as reason:
        return dict.fromkeys(names, ("skipped", f"no CUDA card, and no simulated one: {reason}"))
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "wanted").write_text(json.dumps(names))
        (outcomes := Path(folder, "outcomes")).touch()
        flags = [f"--child-of={folder}", f"--basetemp={folder}/tmp", "--runxfail", "--tb=short"]
        flags += ["-p", "no:cacheprovider", *["-n", "0"] * config.pluginmanager.hasplugin("xdist")]
        files = dict.fromkeys(item.path for item in items)
        unset = {name: None for name in os.environ if name.startswith(("PYTEST_", "CUDA_VISIBLE_DEVICES"))}
        try:
            done = support.python(
                "-m", LAUNCHER, "-m", "pytest", *flags, *files, cwd=config.rootpath, env=unset, timeout=600
            )
            log = f"it ended with status {done.returncode}\n{done.stdout[-2000:]}\n{done.stderr[:4000]}"
        except AssertionError as timeout:
            log = str(timeout)
        reached = dict(map(json.loads, outcomes.read_text().splitlines()))
    return dict.fromkeys(names, ("failed", f"the child pytest never finished this test: {log}")) | reached


class Child:
    """Runs the tests that the parent wants. It writes each outcome at once, so that a crash loses only the rest."""

    def __init__(self, folder):
        self.folder = folder
        self.outcome = ("passed", "")

    def pytest_collection_modifyitems(self, items):
        wanted = set(json.loads((self.folder / "wanted").read_text()))
        items[:] = [item for item in items if name_of(item) in wanted]

    def pytest_runtest_logreport(self, report):
        if report.failed and self.outcome[0] != "failed":
            self.outcome = ("failed", f"{report.longreprtext}\n{report.capstderr}")
        elif report.skipped:
            self.outcome = ("skipped", report.longrepr[2].removeprefix("Skipped: "))
        if report.when == "teardown":
            with (self.folder / "outcomes").open("a") as file:
                print(json.dumps([name_of(report), self.outcome]), file=file)
            self.outcome = ("passed", "")
