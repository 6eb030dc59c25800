from contextlib import contextmanager, nullcontext

import torch

from precision_hooks.compat.tensors import untracked
from precision_hooks.shadow.recorder import Recorder
from precision_hooks.trace.listeners import PassKind
from tests.support import BF16
from tests.trace.support import session_of


@contextmanager
def recording(*, full=False, model=None):
    with session_of(model) as session:
        session.listeners.keep([recorder := Recorder(session.start_pass(PassKind.TRAINING), full=full)])
        yield recorder


def record(step, dtype=BF16, *, full=False, model=None, device="cpu"):
    """Shadow `step`, which returns a loss, under autocast. A full recording has the backward pass too."""
    with recording(full=full, model=model) as recorder:
        with torch.autocast(device, dtype), nullcontext() if device == "cpu" else torch.device(device):
            loss = step()
        if full:
            loss.backward()
    return untracked(recorder.finish, [loss]), loss


def found(recording):
    return [(type(fact).__name__, fact.op.name) for fact in recording.faults]
