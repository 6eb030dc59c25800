import itertools

import pytest

from precision_hooks.guard.lifecycle import GuardPhase, Lifecycle

WAYS = {
    "SETUP": "READY FINISHED DISABLED CLOSED",
    "READY": "WATCHING FINISHED DISABLED CLOSED",
    "WATCHING": "MONITORING FINISHED DISABLED CLOSED",
    "MONITORING": "FINISHED DISABLED CLOSED",
    "FINISHED": "DISABLED CLOSED",
    "DISABLED": "CLOSED",
    "CLOSED": "",
}


def at(phase):
    lifecycle = Lifecycle()
    lifecycle.phase = phase
    return lifecycle


def test_only_the_ways_in_the_table_are_taken():
    assert Lifecycle().phase is GuardPhase.SETUP
    for start, end in itertools.product(GuardPhase, GuardPhase):
        lifecycle, is_allowed = at(start), end.name in WAYS[start.name].split()
        assert (lifecycle.enter(end), lifecycle.phase) == (is_allowed, end if is_allowed else start)


@pytest.mark.parametrize(
    ("question", "phases"),
    [("is_early", "SETUP READY WATCHING"), ("is_checking", "SETUP READY WATCHING MONITORING FINISHED")],
)
def test_what_each_phase_allows(question, phases):
    assert [phase.name for phase in GuardPhase if getattr(at(phase), question)] == phases.split()
