"""Inference as servers run it: on worker threads, and with other work after it."""

import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn

from integration_tests.planted import FAULTS, Planted, words
from precision_hooks import guard_model
from precision_hooks.observe.evaluation import Evaluation
from tests.support import BF16, Net, llama, points, rules, sentences

pytestmark = pytest.mark.filterwarnings("ignore")


def modes():
    return torch._C._len_torch_dispatch_stack()


def a_thread_each(answer, requests):
    results = []
    for request in requests:
        thread = threading.Thread(target=lambda request=request: results.append(answer(request)))
        thread.start()
        thread.join(60)
    return results


def in_a_pool(answer, requests, workers=3):
    with ThreadPoolExecutor(workers) as pool:
        return list(pool.map(answer, requests, timeout=120))


def on_one_worker(answer, requests):
    return in_a_pool(answer, requests, workers=1)


@pytest.mark.parametrize("serve", [a_thread_each, in_a_pool, on_one_worker])
@pytest.mark.parametrize("fault", ["moments", None])
def test_inference_on_worker_threads_is_watched(serve, fault):
    net = Planted(fault)

    def answer(batch):
        with torch.inference_mode(), torch.autocast("cpu", BF16):
            return net(batch)

    expected = serve(answer, words(12))
    with guard_model(net) as guard:
        torch.testing.assert_close(serve(answer, words(12)), expected, rtol=0, atol=0)
    assert (rules(guard.report), guard.report.not_checked) == ([FAULTS[fault].rule] if fault else [], [])


def test_requests_that_overtake_the_watched_one_do_not_end_its_pass(monkeypatch):
    net, requests, call_begins = Planted("moments"), words(4), Evaluation.call_begins

    def answer(batch):
        with torch.inference_mode(), torch.autocast("cpu", BF16):
            return net(batch)

    def let_others_overtake(*args):
        call_begins(*args)
        if threading.current_thread() is threading.main_thread():
            a_thread_each(answer, requests[1:])

    monkeypatch.setattr(Evaluation, "call_begins", let_others_overtake)
    with guard_model(net) as guard:
        answer(requests[0])
    assert rules(guard.report) == [FAULTS["moments"].rule]


def test_a_streaming_generate_is_watched_and_told_before_the_guard_closes():
    net = llama().to(BF16).eval()
    net.model.norm = nn.Sequential(nn.Linear(32, 32), nn.LayerNorm(32)).to(BF16)
    nn.init.constant_(net.model.norm[0].bias, 200.0)
    with guard_model(net) as guard:
        a_thread_each(lambda ids: net.generate(ids, max_new_tokens=6, min_new_tokens=6), sentences(1))
        assert "amplified-rounding" in rules(guard.report)


def test_evaluation_on_a_thread_beside_training():
    net, stop = Net(), threading.Event()
    optimizer, x = torch.optim.SGD(net.parameters(), 1e-3), points(1)[0][0]

    def evaluate():
        while not stop.wait(0.001):
            with torch.no_grad(), torch.autocast("cpu", BF16):
                net(x)

    with guard_model(net, optimizer, watch_every=5) as guard, ThreadPoolExecutor(1) as pool:
        evaluation = pool.submit(evaluate)
        try:
            for _ in range(25):
                with torch.autocast("cpu", BF16):
                    loss = net(x).float().square().mean()
                loss.backward()
                optimizer.step()
                time.sleep(0.002)
        finally:
            stop.set()
        evaluation.result(60)
    assert (rules(guard.report), guard.report.not_checked, len(guard.report.history)) == ([], [], 6)


def test_other_work_after_one_call_is_not_traced_for_long():
    net = Planted("moments")
    with guard_model(net) as guard:
        with torch.no_grad(), torch.autocast("cpu", BF16):
            total = net(words(1)[0]).float().sum()
        assert modes() == 1
        for _ in range(2500):
            total = total.tanh()
        assert modes() == 0 and not nn.modules.module._global_forward_hooks
        assert rules(guard.report) == ["amplified-rounding"]


def test_a_guard_can_be_closed_from_another_thread():
    guard = guard_model(net := Net())
    with torch.no_grad():
        net(points(1)[0][0])
    a_thread_each(lambda _: guard.close(), [None])
    assert torch.ones(2).sum().item() == 2
    assert modes() == 0
