"""The tracer, with a function as its listener."""

from contextlib import contextmanager
from types import SimpleNamespace

from precision_hooks.trace.tracer import Tracer


@contextmanager
def tracing(after_op):
    tracer, listener = Tracer.current(), SimpleNamespace(before_op=lambda op: None, after_op=after_op)
    tracer.show(listener, True)
    tracer.settle()
    try:
        yield
    finally:
        tracer.show(listener, False)
        tracer.settle()
