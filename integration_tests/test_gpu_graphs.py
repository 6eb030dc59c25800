"""CUDA graphs. A wait or an event query spoils a capture, and what is computed in one has no value until a replay."""

from contextlib import nullcontext

import pytest
import torch
from accelerate import Accelerator, AutocastKwargs

from precision_hooks import guard_accelerator
from tests.support import BF16, Net, adamw, own_faults, points, reset_accelerate, rules, squared_error

pytestmark = pytest.mark.gpu

# The step that is captured, counted from 1. The scale is read at every fourth step.
STEPS = {"watched": 2, "last watched": 3, "later": 8, "light check": 10}
PRECISIONS = ["bf16", "fp16", "bf16-true"]
OPTIONS = {"watch_steps": 3, "check_every": 10, "fail_on": "never"}


class Training:
    """A loop that torch can capture: fixed inputs, no autocast cache, and an optimizer that stays on the card."""

    def __init__(self, precision, guarded):
        reset_accelerate()
        torch.manual_seed(0)
        mode, dtype = ("no", BF16) if precision == "bf16-true" else (precision, torch.float32)
        self.accelerator = Accelerator(mixed_precision=mode, kwargs_handlers=[AutocastKwargs(cache_enabled=False)])
        self.guard = guard_accelerator(self.accelerator, **OPTIONS) if guarded else nullcontext()
        net = Net()
        net.idle = torch.nn.Parameter(torch.ones(8))  # a weight that has never moved is read again at each check
        net.to("cuda", dtype)
        optimizer = adamw(3e-2, fused=True, capturable=True)(net.parameters())
        self.net, self.optimizer = self.accelerator.prepare(net, optimizer)
        self.batch = [tensor.cuda() for tensor in points(1, dtype)[0]]
        self.loss = None

    def forward(self):
        self.loss = squared_error(self.net, self.batch)

    def backward(self):
        self.optimizer.zero_grad()
        self.accelerator.backward(self.loss)

    def update(self):
        self.optimizer.step()

    def run(self, captured, at):
        """Each step's loss. From step `at` on, a graph does the parts that are named in `captured`."""
        parts, losses, stream = ["forward", "backward", "update"], [], torch.cuda.Stream()
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream), self.guard:  # the warm-up may not be on the default stream
            for step in range(1, 13):
                if step == at:
                    with torch.cuda.graph(graph := torch.cuda.CUDAGraph(), stream=stream):
                        self.do(captured)
                # Autograd's record of a forward pass serves only one backward pass.
                replays = step == at or (step > at and "backward" in captured)
                if replays:
                    graph.replay()
                self.do([part for part in parts if not (replays and part in captured)])
                losses.append(self.loss.item())
        return losses

    def do(self, parts):
        for part in parts:
            getattr(self, part)()


def check_capture(parts, when, precision):
    unguarded = Training(precision, guarded=False).run(parts, STEPS[when])
    assert unguarded[-1] < unguarded[0]
    training = Training(precision, guarded=True)
    assert training.run(parts, STEPS[when]) == unguarded
    assert (rules(training.guard.report), own_faults(training.guard.report)) == ([], [])


@pytest.mark.parametrize("precision", PRECISIONS)
@pytest.mark.parametrize("when", STEPS)
@pytest.mark.parametrize("parts", [["forward"], ["forward", "backward"]], ids="+".join)
def test_a_capture_without_the_update(parts, when, precision):
    check_capture(parts, when, precision)


@pytest.mark.parametrize("precision", PRECISIONS)
@pytest.mark.parametrize("when", STEPS)
def test_a_capture_of_a_whole_step(when, precision):
    check_capture(["forward", "backward", "update"], when, precision)
