"""The scheduler and its windows, with probes that only write down what they hear."""

from contextlib import nullcontext
from types import SimpleNamespace

import pytest
import torch
from torch import nn

from precision_hooks.facts import Run, Settings, Unchecked
from precision_hooks.observe import scheduler as scheduler_module
from precision_hooks.observe import window as window_module
from precision_hooks.observe.model.inventory import Inventory
from precision_hooks.observe.model.ownership import Ownership
from precision_hooks.observe.optimizer.trials import Simulations
from precision_hooks.observe.probes.base import Host, Monitor, Need, Probe, ProbeContext
from precision_hooks.observe.reasons import Reason
from precision_hooks.observe.scheduler import Scheduler
from precision_hooks.observe.window import Slot
from precision_hooks.options import Options
from precision_hooks.policy.devices import Device
from precision_hooks.policy.precision import BF16_MIXED


class Heard(list):
    """The steps in which one probe heard an op."""


class Looker(Probe):
    facts, needs = (Heard,), (Need.OPS,)
    watches = (Reason.FIRST_STEPS, Reason.LATER_LOOK, Reason.LONGER_INPUT, Reason.EVALUATION)

    def __init__(self, context):
        super().__init__(context)
        self._steps = {}

    def after_op(self, op):
        self._steps[self.context.step] = None

    def verdict(self, blind_spots):
        self.context.tell(Heard(self._steps))


class Ticker(Monitor):
    facts = (str,)

    def tick(self):
        if self.context.steps == 6:
            self.context.progress.wanted.add(Reason.NON_FINITE)
        if self.context.steps == 8:
            self.context.progress.wanted.clear()

    def pass_started(self, current):
        self.context.tell(f"pass {self.context.step}")

    def check(self, final):
        self.context.tell(f"check {self.context.steps}")


@pytest.fixture
def start(monkeypatch):
    for module in (scheduler_module, window_module):
        monkeypatch.setattr(module, "PROBES", [Looker, Ticker])
    started = []

    def make(device="cpu", **options):
        net, inventory, told = nn.Linear(4, 4), Inventory(), []
        inventory.add_model(net)
        run = Run(Options(**options), Settings(Device(device)), BF16_MIXED)
        sink = SimpleNamespace(
            judge=lambda fact, step=None: told.append((fact, step)),
            rules_for=list,
            protect=lambda *subjects: nullcontext(),
            failed=lambda subjects, error: pytest.fail(repr(error)),
        )
        context = ProbeContext(lambda: run, inventory, Ownership(inventory), Simulations(), Host(), sink.judge, bool)
        started.append(scheduler := Scheduler(context, sink))
        scheduler.start()
        scheduler.models_changed(has_trained=False)
        return SimpleNamespace(net=net, told=told, scheduler=scheduler, sink=sink, options=run.options)

    yield make
    for scheduler in started:
        scheduler.stop()


def train(it, lengths):
    for length in lengths:
        it.scheduler.model_called([x := torch.ones(length, 4)])
        it.scheduler.end_backward([it.net(x).sum()])
        it.scheduler.end_step()
        if it.scheduler.context.steps == it.options.watch_steps:
            it.scheduler.end_first_steps()


def of_kind(it, kind):
    return [(fact, step) for fact, step in it.told if isinstance(fact, kind)]


def test_each_window_builds_a_fresh_probe_and_a_later_one_gives_its_step(start):
    train(it := start(watch_every=5), [2] * 12)
    assert of_kind(it, Heard) == [([1, 2, 3], None), ([5], 5), ([10], 10)]


def test_a_monitor_lasts_and_can_ask_for_steps_to_be_traced(start):
    train(it := start(watch_every=0, check_every=5), [2] * 10)
    heard = [fact for fact, _ in of_kind(it, str)]
    assert heard == ["pass 1", "pass 2", "pass 3", "check 5", "pass 7", "pass 8", "check 10"]
    assert of_kind(it, Heard) == [([1, 2, 3], None)] and it.scheduler.window is None


def test_a_much_longer_input_gets_a_window_once(start):
    train(it := start(check_every=0), [2, 2, 2, 3, 64, 64, 70])
    assert of_kind(it, Heard) == [([1, 2, 3], None), ([5], 5)] and not of_kind(it, str)[3:]


def test_nothing_is_on_between_windows(start):
    train(start(), [2] * 4)
    assert not nn.modules.module._global_forward_hooks and not torch._C._len_torch_dispatch_stack()


def test_an_evaluation_before_any_training_takes_the_first_windows_hooks_off_until_it_resumes(start):
    it, told = start(), []
    window = it.scheduler.open_evaluation(
        it.scheduler.context.for_evaluation(told.append), it.sink, Slot(print), saw_start=True
    )
    it.net(torch.ones(2, 4))
    window.close()
    assert told == [[1]] and not nn.modules.module._global_forward_hooks
    it.scheduler.resume_tracing()
    train(it, [2] * 3)
    assert of_kind(it, Heard) == [([1, 2, 3], None)]


def test_a_probe_that_cannot_run_is_listed_once_with_its_reason(start):
    train(it := start("xla", watch_every=5), [2] * 12)
    entries = [fact for fact, _ in of_kind(it, Unchecked)]
    assert [entry.subjects for entry in entries] == [(Heard,), (str,)] and "on xla" in entries[0].reason
    assert not of_kind(it, Heard)
