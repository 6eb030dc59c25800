from contextlib import nullcontext

import torch

from precision_hooks.shadow.places import names_in
from precision_hooks.shadow.recorder import Recorder
from tests.support import BF16


def record(step, dtype=BF16, *, full=False, model=None, device="cpu"):
    """Shadow `step`, which returns a loss, under autocast. A full recording has the backward pass too."""
    recorder = Recorder({} if model is None else names_in(model, "Net"), full=full)
    recorder.start()
    try:
        with torch.autocast(device, dtype), nullcontext() if device == "cpu" else torch.device(device):
            loss = step()
        if full:
            loss.backward()
        return recorder.finish(None if full else loss), loss
    finally:
        recorder.close()


def found(recording):
    return [(type(fact).__name__, fact.op.name) for fact in recording.facts]
