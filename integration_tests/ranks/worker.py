"""Runs a module's scenarios on each of two ranks, one after the other, so that they share the cost of starting."""

import importlib
import json
import logging
import os
import re
import sys
import traceback
import warnings
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist

from tests.support import global_state, reset_accelerate


def scenarios_of(module):
    """Each function named `scenario_...`, once for each of its `variants`."""
    for name, function in list(vars(module).items()):
        if name.startswith("scenario_"):
            for variant in getattr(function, "variants", [None]):
                label = name.removeprefix("scenario_") + (f"[{variant}]" if variant else "")
                if torch.__version__ >= least_torch(f"{module.__name__} {label}"):
                    yield label, function, [variant] if variant else []


def least_torch(label):
    if re.search("(plain|fp32)_scenarios.*(compile|replay)|fp32_scenarios.*fsdp2", label):
        return "2.13"
    return "2.7" if re.search("plain_scenarios.*fsdp2", label) else "2.6"  # a nested unit's backward fails on a CPU


def variants(*names):
    def mark(function):
        function.variants = names
        return function

    return mark


def deepspeed_on_cpu():
    import deepspeed

    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # or it would compile C++ for minutes
    deepspeed.get_accelerator().is_fp16_supported = lambda: True  # it asks for native fp16, and emulated will do


def fsdp2_on_cpu():
    """torch 2.6's dummy streams lack two methods that FSDP2 calls."""
    if not hasattr(torch.cpu.Stream, "record_event"):
        torch.cpu.Stream.record_event = lambda self: torch.cpu.Event()
        torch.cpu.Stream.wait_event = lambda self, event: None


def main(module_name, *wanted):
    logging.disable(logging.WARNING)
    warnings.simplefilter("ignore")
    dist.init_process_group("gloo", timeout=timedelta(seconds=60))
    fsdp2_on_cpu()
    results = {}
    for label, function, arguments in scenarios_of(importlib.import_module(module_name)):
        if wanted and not any(word in label for word in wanted):
            continue
        environment, before = dict(os.environ), global_state()
        torch.manual_seed(0)
        try:
            function(*arguments)
            assert (changed := {key for key, now in global_state().items() if now != before[key]}) == set(), changed
            results[label] = ""
        except BaseException:
            results[label] = traceback.format_exc()
        Path(f"rank{dist.get_rank()}.json").write_text(json.dumps(results))
        os.environ.clear()
        os.environ.update(environment)
        reset_accelerate()
        torch.set_float32_matmul_precision("highest")
        dist.barrier()


if __name__ == "__main__":
    main(*sys.argv[1:])
