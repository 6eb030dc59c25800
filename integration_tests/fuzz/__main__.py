"""Runs generated programs, and prints one small example of each kind of fault. It exits with 1 if there is any."""

import argparse
import gc
import importlib
import itertools
import pkgutil
import random
import sys
import time
import warnings
from collections import Counter
from importlib.util import find_spec

import torch

from . import figures, loop, untouched
from .faults import Unusable
from .program import Program, generate

CHECKS = {"untouched": untouched.check, "figures": figures.check}
_PROGRESS_EVERY = 25  # programs


def parse_arguments():
    parser = argparse.ArgumentParser("python -m integration_tests.fuzz", description=__doc__)
    parser.add_argument("--minutes", type=float, default=1.0, help="how long to go on (default: 1)")
    parser.add_argument("--programs", type=int, help="how many to run, in place of --minutes")
    parser.add_argument("--first", type=int, help="the first seed (default: a random one)")
    parser.add_argument("--seed", type=int, help="print and run the program of this seed alone")
    parser.add_argument("--program", type=Program.from_json, help="the same, for the JSON that a fault prints")
    parser.add_argument("--check", choices=CHECKS, help="only this check")
    parser.add_argument("--quick", action="store_true", help="only small shapes, and no Inductor")
    parser.add_argument("--shrink", type=float, default=30, metavar="SECONDS", help="for each kind (default: 30)")
    return parser.parse_args()


def warm_up():
    """Do once what each forked process would else do anew. No guard has run yet in any of them."""
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    for package in ("guard", "api", "adapters.pytorch"):
        for module in pkgutil.iter_modules(importlib.import_module(f"precision_hooks.{package}").__path__):
            importlib.import_module(f"precision_hooks.{package}.{module.name}")
    if find_spec("torchao"):
        importlib.import_module("torchao.float8")
    loop.run(Program(["Mlp"], compile="aot_eager", steps=1), guarded=False)
    torch.compiler.reset()
    torch._dynamo.utils.counters.clear()
    gc.freeze()


def shrink(program, fault, check, seconds):
    """The smallest program with a fault of this kind that can be found in the time, and that fault."""
    deadline, candidates = time.monotonic() + seconds, program.simpler()
    while time.monotonic() < deadline and (candidate := next(candidates, None)):
        try:
            same = next((found for found in check(candidate) if found.kind == fault.kind), None)
        except Unusable:
            continue
        if same:
            program, fault, candidates = candidate, same, candidate.simpler()
    return program, fault


def programs_for(arguments):
    if arguments.program or arguments.seed is not None:
        program = arguments.program or generate(arguments.seed, quick=arguments.quick)
        print(program, flush=True)
        return [program]
    first = random.SystemRandom().randrange(10**9) if arguments.first is None else arguments.first
    print(f"seeds from {first}", flush=True)
    programs = (generate(seed, quick=arguments.quick) for seed in itertools.count(first))
    if arguments.programs is not None:
        return itertools.islice(programs, arguments.programs)
    deadline = time.monotonic() + 60 * arguments.minutes
    return itertools.takewhile(lambda _: time.monotonic() < deadline, programs)


def main():
    arguments = parse_arguments()
    checks = {name: check for name, check in CHECKS.items() if arguments.check in (None, name)}
    warm_up()
    began, checked, unusable, kinds = time.monotonic(), Counter(), {}, Counter()
    for number, program in enumerate(programs_for(arguments)):
        if number and number % _PROGRESS_EVERY == 0:
            print(f"{number} programs, {kinds.total()} faults", flush=True)
        for name, check in checks.items():
            try:
                faults = {fault.kind: fault for fault in check(program)}
            except Unusable as reason:
                unusable.setdefault(f"{name}: {reason!s:.110}", []).append(program.seed)
                continue
            checked[name] += 1
            for kind, fault in faults.items():
                kinds[kind] += 1
                if kinds[kind] == 1:
                    small, fault = shrink(program, fault, check, arguments.shrink)
                    again = f"--check {name} --program '{small.to_json()}'"
                    print(f"\nFAULT: {fault.summary}\n{small}\n{fault.details}\nagain: {again}", flush=True)
                else:
                    print(f"as before, {kind}: --check {name} --program '{program.to_json()}'", flush=True)
    counts = ", ".join(f"{checked[name]} programs checked for {name}" for name in checks)
    print(f"\n{counts}, in {(time.monotonic() - began) / 60:.1f} minutes")
    for reason, seeds in unusable.items():
        print(f"{len(seeds):5} left out of {reason} (seed {seeds[0]})")
    for kind, number in kinds.most_common():
        print(f"{number:5} FAULTS: {kind}")
    return 1 if kinds or not checked else 0


if __name__ == "__main__":
    sys.exit(main())
