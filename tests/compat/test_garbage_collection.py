"""Whenever and wherever the garbage collector strikes, nothing hangs, and a finalizer acts at a safe moment."""

import gc
import threading

import pytest
import torch

from precision_hooks.compat.finalizers import Finalizer
from precision_hooks.compat.patching import Lifetime, Shared
from tests.support import on_thread, python


class Owner:
    def work(self, function):
        return function()


def inside_our_work(function):
    Shared(lambda lifetime: function()).add("a listener")


def under_a_patch(function):
    with Lifetime() as lifetime:
        lifetime.intercept_on(other := Owner(), "work", lambda proceed, *args: proceed(*args))
        other.work(function)


@pytest.mark.parametrize(("where", "waits"), [(under_a_patch, False), (on_thread, True), (inside_our_work, True)])
def test_it_acts_once_on_its_own_thread_and_outside_our_work(where, waits):
    def free():
        owners.clear()
        gc.collect()
        has_waited.append(not acted)

    owners, acted, has_waited = [Owner()], [], []
    Finalizer(owners[0], lambda: acted.append(threading.current_thread()))
    where(free)
    gc.collect()
    gc.collect()
    assert (has_waited, acted) == ([waits], [threading.current_thread()])


def test_it_can_be_called_off_while_it_waits():
    def free():
        owners.clear()
        finalizer.detach()

    owners, acted = [Owner()], []
    finalizer = Finalizer(owners[0], lambda: acted.append(True))
    inside_our_work(free)
    gc.collect()
    assert not acted


def test_any_thread_acts_for_one_that_has_ended():
    owners, acted = [Owner()], []
    on_thread(lambda: Finalizer(owners[0], lambda: acted.append(True)))
    owners.clear()
    assert acted


@pytest.mark.filterwarnings("ignore:Dynamo does not know")
def test_one_that_waits_does_not_get_compiled():
    def function(x):
        x = x.sin()
        collect()
        return x.cos()

    def run():
        owners.clear()
        torch.compile(function, backend=lambda graph, inputs: graphs.append(graph) or graph)(torch.ones(2))

    owners, graphs, collect = [Owner()], [], gc.collect
    Finalizer(owners[0], lambda: None)
    inside_our_work(run)
    assert len(graphs) == 2


WAITS_AT_EXIT = """
import threading
from precision_hooks.compat.finalizers import Finalizer

def serve():
    Finalizer(owners[0], lambda: print("acted"))
    started.set()
    threading.Event().wait()

owners, started = [{1}], threading.Event()
threading.Thread(target=serve, daemon=True).start()
started.wait()
owners.clear()
print("freed")
"""


def test_one_that_still_waits_acts_at_exit():
    result = python("-c", WAITS_AT_EXIT, timeout=120)
    assert result.stdout.split() == ["freed", "acted"], result.stderr


FREES_A_THREAD_LOCAL = """
import gc, threading
from precision_hooks.compat.frames import threads_in_compiled_calls

gc.freeze()
for allocations in range(1, 30):
    gc.collect()
    garbage = threading.local()
    garbage.cycle = garbage
    del garbage
    gc.set_threshold(gc.get_count()[0] + allocations)
    assert threads_in_compiled_calls() == set() and gc.isenabled()
    gc.set_threshold(700)
gc.disable()
assert threads_in_compiled_calls() == set() and not gc.isenabled()
"""


def test_a_collection_while_the_threads_are_listed_does_not_deadlock():
    """To free a `threading.local`, Python 3.11 takes the lock that it holds in `sys._current_frames`."""
    result = python("-c", FREES_A_THREAD_LOCAL, timeout=120)
    assert result.returncode == 0, result.stderr
