"""A trace session, with a function as its listener."""

from contextlib import contextmanager

from precision_hooks.trace.listeners import Listener, Listeners, PassKind
from precision_hooks.trace.modules import ModuleIndex
from precision_hooks.trace.session import TraceSession


def reraise(listeners, error):
    raise error


@contextmanager
def session_of(model=None):
    with TraceSession(
        ModuleIndex({}) if model is None else ModuleIndex.of(model), Listeners(Listener, reraise)
    ) as session:
        yield session


@contextmanager
def tracing(after_op, model=None, follows_backward=False):
    """Yields the pass."""
    with session_of(model) as session:
        members = {"after_op": staticmethod(after_op), "follows_backward": follows_backward}
        session.listeners.keep([type("Function", (Listener,), members)()])
        yield session.start_pass(PassKind.TRAINING)
