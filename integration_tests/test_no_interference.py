"""Ctrl-C, other threads, freed tensors and the order of the probes change nothing that a guard does."""

import gc
import sys
import threading
import weakref
from collections import OrderedDict
from functools import cached_property

import pytest
import torch
from accelerate import Accelerator
from torch import nn

from integration_tests.support import loop, plain_loop
from precision_hooks import compare_to_float32, guard_accelerator, guard_model
from precision_hooks.compat.frames import frames
from precision_hooks.compat.patching import LOCK
from precision_hooks.observe import window
from tests.support import BF16, ROOT, Net, adamw, finding, global_state, on_thread, points, rules, sgd, squared_error


def ctrl_c():
    raise KeyboardInterrupt


class Interrupter:
    """Acts at the n-th call or return in the package's code, which is where Python looks for signals."""

    def __init__(self, at, action=ctrl_c):
        self.left, self.seen, self.action = at, 0, action

    def __call__(self, frame, event, argument):
        if event in ("call", "c_return") and "precision_hooks/" in frame.f_code.co_filename.removeprefix(str(ROOT)):
            self.seen += 1
            if self.seen == self.left and frame.f_code.co_name != "__del__":
                sys.setprofile(None)
                self.action()


def test_a_ctrl_c_at_any_moment_leaves_nothing_behind():
    def run(interrupter):
        net = nn.Linear(8, 1)
        optimizer = torch.optim.SGD(net.parameters(), 0.1)
        with guard_model(net, optimizer, watch_steps=2, fail_on="never"):
            sys.setprofile(interrupter)
            try:
                plain_loop(net, optimizer, points(3), loss=lambda net, batch: net(batch[0]).to(BF16).sum())
            finally:
                sys.setprofile(None)

    gc.collect()  # or a Ctrl-C could be lost in a finalizer that an earlier test has left
    run(None)
    run(counter := Interrupter(-1))
    before, interrupted = global_state(), 0
    for at in range(1, counter.seen, counter.seen // 400):
        try:
            run(Interrupter(at))
        except KeyboardInterrupt:
            interrupted += 1
            assert torch.is_grad_enabled() and global_state() == before, f"at event {at}"
    assert interrupted > 300


@pytest.fixture
def quick_collections():
    gc.collect()
    gc.freeze()
    yield
    gc.unfreeze()


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("how", ["its Accelerator is collected", "another thread closes it"])
@pytest.mark.parametrize("work", ["training", "evaluation"])
def test_a_guard_may_end_at_any_moment(work, how, monkeypatch, quick_collections):
    """The run goes on, and nothing stays behind."""

    def run(at):
        def collect():
            accelerators.clear()
            gc.collect()

        def close():
            in_cached_property = any(frame.f_code is cached_property.__get__.__code__ for frame in frames())
            if not (in_cached_property or any(lock._is_owned() for lock in locks)):  # or it would wait for their locks
                on_thread(guard.close)

        accelerators, (x, _) = [Accelerator(cpu=True)], points(1)[0]
        guard = guard_accelerator(accelerators[0], watch_steps=1, watch_every=2, fail_on="never")
        net = nn.Linear(8, 1)
        net, optimizer = accelerators[0].prepare(net, torch.optim.SGD(net.parameters(), 0.1))
        sys.setprofile(interrupter := Interrupter(at, collect if "collected" in how else close))
        try:
            if work == "training":
                plain_loop(net, optimizer, [x] * 3, loss=lambda net, x: net(x).to(BF16).sum())
            else:
                with torch.no_grad():
                    for _ in range(3):
                        net(x).to(BF16).sum()
        finally:
            sys.setprofile(None)
        collect()
        x.sum()  # a mode that was closed from another thread leaves after an op
        del locks[1:]
        return interrupter.seen

    locks, new_lock = [LOCK], threading.RLock
    monkeypatch.setattr(threading, "RLock", lambda: locks.append(new_lock()) or locks[-1])
    run(-1)
    before, events = global_state(), run(-1)
    for at in range(1, events, events // 150):
        run(at)
        assert global_state() == before, f"at event {at}"


def test_another_threads_training_is_not_counted(capsys):
    def train_another():
        other = Net()
        optimizer = sgd()(other.parameters())
        while not stop.is_set():
            plain_loop(other, optimizer, points(1))

    net, stop, interval = Net(), threading.Event(), sys.getswitchinterval()
    optimizer, thread = sgd()(net.parameters()), threading.Thread(target=train_another)
    sys.setswitchinterval(1e-5)
    try:
        with guard_model(net) as guard:
            thread.start()
            plain_loop(net, optimizer, points(300))
    finally:
        stop.set()
        thread.join(60)
        sys.setswitchinterval(interval)
    assert "precision_hooks: 300 steps, no findings" in capsys.readouterr().err and guard.report.not_checked == []


def test_an_activation_dies_when_it_would_without_the_guard():
    class Loop:
        def loss(self, net, batch):
            large = batch[0] * 2
            alive = weakref.ref(large.untyped_storage())
            latents = nn.Tanh()(large)  # a module that the guard does not know
            del large
            died.append(alive() is None)
            return squared_error(net, (latents, batch[1]))

    died = []
    gc.disable()
    try:
        loop(Net().to(BF16), points(3, BF16), loss=Loop().loss)
    finally:
        gc.enable()
    assert died == [True] * 3


@pytest.mark.parametrize("options", [{}, {"compare": "full"}, {"fp32_modules": ["norm"]}, {"fp32_ops": ["gelu"]}])
def test_no_tensor_waits_for_the_garbage_collector(options):
    """The batch is large, so that the light shadow takes only its last rows."""
    net, x = nn.Sequential(OrderedDict(up=nn.Linear(8, 64), norm=nn.LayerNorm(64), act=nn.GELU())), torch.randn(4096, 8)
    optimizer = torch.optim.SGD(net.parameters(), 0.1)
    with guard_model(net, optimizer, **options):
        gc.collect()
        gc.set_debug(gc.DEBUG_SAVEALL)
        try:
            for _ in range(4):
                with torch.autocast("cpu", BF16):
                    loss = net(x).float().square().mean()
                loss.backward()
                optimizer.step()
            gc.collect()
            assert [each.shape for each in gc.garbage if type(each) is torch.Tensor] == []
        finally:
            gc.set_debug(0)
            gc.garbage.clear()


def test_the_op_of_a_freed_tensor_is_not_blamed():
    def loss(net, batch):
        value = squared_error(net, batch)
        for _ in range(50):
            (-batch[0].abs()).sqrt()  # NaN, and never used
        return value + sum(torch.from_numpy(bad).sum() for bad in [torch.full((32, 8), torch.nan).numpy()] * 50)

    assert "sqrt" not in str(finding(loop(Net(), points(3), loss=loss).report, "non-finite"))


class TwoFaults(nn.Linear):
    def forward(self, x):
        y = super().forward(x)
        first = (100 * y + 900).cos()
        second = (100 * y + 700).sin()
        return first + second


def test_a_second_fault_in_one_module_is_told_as_compare_tells_it():
    net = nn.Sequential(TwoFaults(8, 8), nn.Linear(8, 1))
    with compare_to_float32(net) as comparison, torch.autocast("cpu"):
        squared_error(net, points(1)[0]).backward()
    told = [found for found in loop(net, points(3), "bf16").report.findings if found.rule == "amplified-rounding"]
    assert (
        [found.message[:3] for found in told] == [found.message[:3] for found in comparison.findings] == ["cos", "sin"]
    )


@pytest.mark.parametrize("rate", [1e-4, 3e-2], ids=["lost steps", "lost decay"])
def test_the_order_of_the_probes_does_not_matter(rate, monkeypatch):
    def run():
        torch.manual_seed(0)
        optimizer = adamw(rate, weight_decay=3e-4 / rate)
        return loop(Net().to(BF16), points(40, BF16), optimizer=optimizer, options={"check_every": 20}).report

    expected = run()
    monkeypatch.setattr(window, "PROBES", window.PROBES[::-1])
    assert "lost-updates" in rules(expected) and sorted(map(str, run().findings)) == sorted(map(str, expected.findings))
