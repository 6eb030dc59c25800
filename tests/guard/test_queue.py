import pytest

from precision_hooks.errors import CannotCheck
from precision_hooks.facts import DeviceSupport, Unchecked, Updates
from precision_hooks.guard.queue import FindingQueue
from tests.facts import model, run_in, tensor

WEIGHT, BIAS = tensor("weight"), tensor("bias")


def queue_for(is_early=True, **options):
    run = run_in("bf16-mixed", **options)
    return FindingQueue(lambda: run, lambda: is_early, [])


def judged(queue, *facts):
    for fact in facts:
        queue.judge(fact)
    findings, _ = queue.peek()
    queue.mark_told(findings)
    return [(finding.rule, finding.severity) for finding in findings]


def test_each_cause_is_told_once():
    queue = queue_for()
    assert judged(queue, model(WEIGHT), model(WEIGHT)) == [("param-dtype", "error")]
    assert judged(queue, model(WEIGHT)) == [] and not queue.has_news
    assert judged(queue, model(WEIGHT, BIAS)) == [("param-dtype", "error")]


def test_a_symptom_becomes_evidence_of_a_cause_that_was_told():
    queue = queue_for()
    judged(queue, model(WEIGHT))
    queue.judge(Updates("AdamW", [(WEIGHT, 0.9, 1e-5)]))
    assert queue.has_news and queue.peek() == ([], []) and queue.told[0].evidence[0].startswith("90% of the update")
    assert judged(queue, Updates("AdamW", [(BIAS, 0.9, 1e-5)])) == [("lost-updates", "warning")]


def test_a_warning_never_explains_an_error():
    queue = queue_for(severity={"param-dtype": "warning", "lost-updates": "error"})
    found = judged(queue, model(WEIGHT), Updates("AdamW", [(WEIGHT, 0.9, 1e-5)]))
    assert found == [("param-dtype", "warning"), ("lost-updates", "error")]


def test_late_findings_are_warnings_and_a_rule_that_is_off_is_silent():
    assert judged(queue_for(is_early=False), model(WEIGHT)) == [("param-dtype", "warning")]
    assert judged(queue_for(severity={"param-dtype": "off"}), model(WEIGHT)) == []


def test_not_checked_names_the_rules_that_read_a_fact():
    queue = queue_for(severity={"emulated-precision": "off"})
    for _ in range(2):
        queue.judge(Unchecked((DeviceSupport, Updates), "why"))
    assert queue.peek() == ([], ["unsupported-precision, lost-updates: why"])


@pytest.mark.parametrize(("error", "bugs"), [(CannotCheck("a limit"), 0), (KeyError("a bug"), 1)])
def test_only_a_bug_is_warned_of(error, bugs):
    queue = queue_for()
    with queue.protect(Updates):
        raise error
    assert queue.peek()[1][0].startswith("lost-updates: ") and len(queue.take_bugs()) == bugs
