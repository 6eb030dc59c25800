"""Demands that a guard changes nothing and finds nothing, also when one of its own ops fails."""

import random

import torch

from . import loop
from .failures import Failure
from .faults import Fault, Unusable
from .isolation import isolated
from .state import attributes, state_since

_OWN_FAILURE = "check failed"


def check(program):
    """Yields the program's faults."""
    plain = isolated(_observe, program, guarded=False)
    if plain.problem:
        raise Unusable(plain.problem)
    expected, _, _ = plain.value
    if "nan" in expected["losses and outputs"] or "inf" in expected["losses and outputs"]:
        raise Unusable("it diverges")
    guarded = isolated(_observe, program, guarded=True)
    faults = list(_judge(program, expected, guarded, "with a guard"))
    if faults and isolated(_observe, program, guarded=False).value[0] != expected:
        raise Unusable("it gives other results each time")
    yield from faults
    if guarded.problem:
        return
    _, report, own_ops = guarded.value
    for entry in report.not_checked:
        if _OWN_FAILURE in entry:
            yield Fault(f"the guard fails by itself: {entry.partition(_OWN_FAILURE)[2][:80]}", entry)
    if own_ops and not faults:
        rng = random.Random(program.seed)
        at, error = rng.randint(1, own_ops), rng.choice([RuntimeError, torch.OutOfMemoryError])
        failed = isolated(_observe, program, guarded=True, at=at, error=error)
        yield from _judge(program, expected, failed, "after an injected failure")


def fair_findings(program):
    """The rules that may speak of a generated program."""
    fair = {"emulated-precision"}
    if program.has_16_bit_weights:
        fair |= {"lost-updates", "buffer-rounded"}
    if program.precision == "16-true":
        fair |= {"missing-loss-scale"}
    if program.has("lossy"):
        fair |= {"amplified-rounding", "gradient-rounded", "result-rounded", "decision-rounded"}
    return fair


def _observe(program, *, guarded, **failure):
    injector, before = Failure(**failure), attributes()
    computed, report = loop.run(program, guarded=guarded)
    torch.ones(2).add(1)  # a guard that another thread has closed leaves this one at its next op
    return computed | state_since(before), report, injector.count


def _judge(program, expected, ended, when):
    if ended.problem:
        yield Fault(f"{when}: {ended.problem}", ended.details)
        return
    got, report, _ = ended.value
    if changed := [key for key in expected if got[key] != expected[key]]:
        details = "\n".join(f"{key}: {got[key]!s:.600}\n  and unguarded: {expected[key]!s:.600}" for key in changed)
        yield Fault(f"{when}, these differ: {', '.join(changed)}", details)
    for finding in report.findings:
        if finding.rule not in fair_findings(program):
            yield Fault(f"{when}, a false {finding.rule}", str(finding))
