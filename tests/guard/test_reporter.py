import sys
from types import SimpleNamespace

import pytest

from precision_hooks import PrecisionError, PrecisionWarning, Report
from precision_hooks.guard.console import Console
from precision_hooks.guard.lifecycle import GuardPhase, Lifecycle
from precision_hooks.guard.queue import FindingQueue
from precision_hooks.guard.ranks.sync import RankSync
from precision_hooks.guard.reporter import Reporter
from precision_hooks.guard.resolver import Resolver
from precision_hooks.options import Options
from tests.facts import model, run_in, tensor


def parts(fail_on="error", world_size=1, report=None, log=None):
    run, lifecycle, logged = run_in("bf16-mixed"), Lifecycle(), []
    sync = RankSync(0, world_size, lifecycle)
    queue = FindingQueue(lambda: run, lambda: lifecycle.is_early, [])
    console = Console(report or Report(world_size=world_size), None, 0)
    host = SimpleNamespace(log=lambda findings, step: (log or logged.extend)(findings))
    reporter = Reporter(console, queue, sync, Options(fail_on=fail_on), host, lambda: 0)
    return SimpleNamespace(**locals())


def publish(it, *facts, on_all_ranks=True):
    for fact in facts:
        it.queue.judge(fact)
    it.reporter.publish(on_all_ranks=on_all_ranks, headline=True)


def test_the_first_line_needs_a_model_and_is_printed_once(capsys):
    publish(it := parts())
    assert capsys.readouterr().err == ""
    (resolver := Resolver(it.run.options, it.run.settings, tuple)).run = it.run
    it.reporter.describe(resolver, ["Net"])
    publish(it), publish(it)
    assert capsys.readouterr().err.count("precision_hooks: bf16-mixed on cpu") == 1


def test_an_early_error_is_logged_and_then_raised_with_the_report():
    it = parts()
    with pytest.raises(PrecisionError, match=r"error\[param-dtype\]") as caught:
        publish(it, model(tensor()))
    assert caught.value.report is it.reporter.report and it.logged == caught.value.report.findings


@pytest.mark.parametrize(("fail_on", "is_late", "severity"), [("never", False, "error"), ("warning", True, "warning")])
def test_otherwise_it_is_warned_of(fail_on, is_late, severity):
    it = parts(fail_on)
    it.lifecycle.enter(GuardPhase.FINISHED if is_late else GuardPhase.READY)
    with pytest.warns(PrecisionWarning, match=rf"{severity}\[param-dtype\]"):
        publish(it, model(tensor()))


def test_news_waits_for_all_ranks_and_a_flush_tells_it_without_raising():
    publish(it := parts(world_size=2), model(tensor()), on_all_ranks=False)
    assert it.reporter.report.findings == []
    with pytest.warns(PrecisionWarning, match=r"error\[param-dtype\]"):
        it.reporter.flush(it.queue)


def test_a_logger_that_fails_does_not_lose_the_finding():
    it = parts("never", log=lambda findings: 1 / 0)
    with pytest.warns(PrecisionWarning) as caught:
        publish(it, model(tensor()))
    assert ["param-dtype" in str(caught[0].message), "ZeroDivisionError" in str(caught[1].message)] == [True, True]


def test_an_evaluation_keeps_the_description_of_the_fit_and_adds_its_casts():
    it = parts(report=Report("64-true", "cpu", models=["Task"], op_casts={"div": 2}))
    it.reporter.describe(Resolver(it.run.options, it.run.settings, tuple), ["Task"])
    for casts in (1, 3):
        it.reporter.note_changes([], {"div": casts})
    assert (it.reporter.report.precision, it.reporter.report.op_casts) == ("64-true", {"div": 5})


def test_a_stop_that_rank_zero_has_printed_is_short_only_in_the_last_traceback(capsys, monkeypatch):
    hook, error = sys.excepthook, PrecisionError("the findings")
    parts(world_size=2).console.announce_stop(error, shared=True)
    assert (capsys.readouterr().err, str(error), sys.excepthook) == ("the findings\n", "the findings", hook)
    monkeypatch.setattr(sys, "last_value", error, raising=False)
    assert "rank 0 has printed" in str(error)
