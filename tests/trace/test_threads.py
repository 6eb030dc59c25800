"""A session belongs to one thread, and its mode leaves that thread however the session ends."""

import cProfile
import sys
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext

import pytest
import torch
from torch import nn

from precision_hooks.compat.calls import SUITS_COMPILE
from precision_hooks.compat.dispatch import dispatch_modes
from precision_hooks.compat.frames import frames, local_values
from precision_hooks.trace.listeners import Listener, PassKind
from precision_hooks.trace.session import THREADS
from precision_hooks.util.readback import Readback
from tests.support import Net, on_thread
from tests.trace.support import session_of, tracing


def start(session, after_op):
    session.listeners.keep([type("Function", (Listener,), {"after_op": staticmethod(after_op)})()])
    session.start_pass(PassKind.EVALUATION)


def test_sessions_on_several_threads_hear_only_their_own_ops():
    net, barrier = Net(), threading.Barrier(3, timeout=60)

    def serve(rows):
        seen = []
        with session_of(net) as session:
            start(session, lambda op: seen.append(len(op.outputs[0])))
            for _ in range(3):
                barrier.wait()
                net(torch.ones(rows, 8))
        return set(seen), session.blind_spots, dispatch_modes()

    with ThreadPoolExecutor(3) as pool:
        assert list(pool.map(serve, (1, 2, 3))) == [({rows}, [], []) for rows in (1, 2, 3)]


def test_another_threads_own_call_is_no_blind_spot_but_a_part_of_ours_is():
    net, x = Net(), torch.ones(2, 8)
    with session_of(net) as session:
        start(session, lambda op: None)
        on_thread(lambda: net(x))
        assert session.blind_spots == [THREADS]
        net(x)
        on_thread(lambda: net(x))
        assert session.blind_spots == []
        on_thread(lambda: net.up(x))
        assert session.blind_spots == [THREADS]


@torch.library.custom_op("precision_hooks_tests::squared", mutates_args=())
def squared(x: torch.Tensor) -> torch.Tensor:
    return x * x


def in_inference_mode(x):
    with torch.inference_mode():
        y = x * 2
        return y + 1


CODE = {
    "an operator": lambda x: x * 2,
    "a composite op": lambda x: torch.linalg.svdvals(x),
    "a custom op": squared,
    "inference mode": in_inference_mode,
    "vmap": torch.vmap(lambda row: row.sin().cos()),
    "a backward pass": lambda x: torch.autograd.grad((y := x.clone().requires_grad_()).sin().sum(), y)[0],
}


@pytest.mark.parametrize("how", ["pause", "close", "close later"])
@pytest.mark.parametrize("name", CODE)
def test_the_mode_leaves_after_the_op_in_which_its_session_ends(name, how):
    x = torch.randn(4, 4)
    with session_of() as session:
        ways = {"pause": lambda: session._pause(True), "close": session.close}
        start(session, lambda op: ways.get(how, lambda: session.after_this_op(session.close))())
        result = CODE[name](x)
        assert dispatch_modes() == []
        assert torch.equal(result, CODE[name](x))


@pytest.mark.skipif(not SUITS_COMPILE, reason="this torch cannot show the ops of a run that compiles")
def test_it_waits_for_the_end_of_a_compiled_call():
    compiled = torch.compile(lambda x: x.sin().cos(), backend="eager")
    with session_of() as session:
        start(session, lambda op: session.after_this_op(session.close))
        result = compiled(torch.ones(2))
        assert dispatch_modes() == [] and torch.equal(result, torch.ones(2).sin().cos())


class Debugger:
    def __enter__(self):
        self.before = sys.gettrace()
        sys.settrace(lambda *args: None)

    def __exit__(self, *error):
        sys.settrace(self.before)


@pytest.mark.parametrize("tool", [nullcontext, cProfile.Profile, Debugger])
def test_closed_from_another_thread_it_leaves_after_the_next_op(tool):
    with session_of() as session, tool():
        start(session, lambda op: None)
        on_thread(session.close)
        tools = sys.gettrace(), sys.getprofile()
        torch.ones(2).dim()  # under a debugger, it leaves at the next call of a builtin
        assert dispatch_modes() == [] and (sys.gettrace(), sys.getprofile()) == tools


def test_leaving_keeps_the_callers_variables_and_holds_none():
    def look_at_every_frame():
        return [len(local_values(frame)) for frame in frames() if frame.f_code.co_name.startswith("test_")]

    with session_of() as session:
        start(session, lambda op: session.after_this_op(look_at_every_frame))
        large = torch.ones(2)
        assert large.tolist() == [1, 1]
    with session_of() as session:
        start(session, lambda op: session.close())
        look_at_every_frame()
        large = torch.ones(2)
        held = weakref.ref(large)
        del large
        assert held() is None or sys.version_info < (3, 11)


def test_a_thread_that_ends_with_its_mode_on_leaves_no_patch():
    original, opened = torch.inference_mode.__enter__, session_of()
    thread = threading.Thread(target=lambda: start(opened.__enter__(), lambda op: None))
    thread.start()
    thread.join(60)
    opened.__exit__(None, None, None)
    assert torch.inference_mode.__enter__ is original


@pytest.mark.gpu
def test_numbers_are_gathered_on_the_stream_that_wrote_them(monkeypatch):
    class Named(torch.cuda.Stream):
        __eq__, __hash__ = object.__eq__, object.__hash__

    numbers, streams, entered = Readback(), [Named(), Named()], []
    for value, stream in enumerate(streams):
        with monkeypatch.context() as patch:
            patch.setattr(torch.cuda, "current_stream", lambda device=None, stream=stream: stream)
            numbers.add(torch.tensor(float(value), device="cuda"))
    torch.cuda.synchronize()
    enter = torch.cuda.stream
    monkeypatch.setattr(torch.cuda, "stream", lambda stream: entered.append(stream) or enter(stream))
    assert numbers.wait() == [0, 1] and set(entered) == set(streams)


@pytest.mark.parametrize("reentrant", [None, False, True])
def test_an_op_of_the_backward_pass_has_the_site_of_its_forward_op(reentrant):
    net, seen = nn.Sequential(nn.Linear(8, 4), nn.GELU(), nn.Linear(4, 2)), []
    x = torch.randn(3, 8, requires_grad=True)
    with tracing(seen.append, net, follows_backward=True):
        y = net(x) if reentrant is None else torch.utils.checkpoint.checkpoint(net, x, use_reentrant=reentrant)
        loss, line = y.tanh().sum(), sys._getframe().f_lineno
        loss.backward()
    backward = [(op.name, op.site) for op in seen if op.phase.name == "BACKWARD"]
    modules = [(name, site.module.name) for name, site in backward if name in ("mm", "gelu_backward")]
    assert modules == [("mm", "2"), ("mm", "2"), ("gelu_backward", "1"), ("mm", "0"), ("mm", "0")]
    assert dict(backward)["tanh_backward"].line == f"{__file__}:{line}"
