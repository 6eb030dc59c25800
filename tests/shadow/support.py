from contextlib import contextmanager, nullcontext

import torch

from precision_hooks.analysis.summary import summarize_pass
from precision_hooks.compat.tensors import untracked
from precision_hooks.shadow.recorder import FullRecorder, Recorder
from precision_hooks.trace.listeners import PassKind
from tests.support import BF16
from tests.trace.support import session_of


@contextmanager
def recording(*, full=False, model=None):
    with session_of(model) as session:
        recorder = (FullRecorder if full else Recorder)(session.start_pass(PassKind.TRAINING))
        session.listeners.keep([recorder])
        yield recorder


def record(step, dtype=BF16, *, full=False, model=None, device="cpu"):
    """Shadow `step`, which returns a loss, under autocast. A full recording has the backward pass too."""
    with recording(full=full, model=model) as recorder:
        with torch.autocast(device, dtype), nullcontext() if device == "cpu" else torch.device(device):
            loss = step()
        if full:
            loss.backward()
    return summary_of(recorder, loss), loss


def summary_of(recorder, loss):
    return summarize_pass(untracked(recorder.finish, [loss]))


def found(summary):
    return [(type(fact).__name__, fact.op.name) for fact in summary.faults]
