"""Hold the tracer against torch's own op samples: `python -m integration_tests.op_sweep [--samples N] [OP ...]`.

Each sample runs plainly and traced, in each setting. Bits, dtypes, strides, gradients, errors, the inputs afterwards
and the random state must agree. This is a program of its own, since importing the samples changes torch's global flags.
"""

import argparse
import io
import itertools
import random
import sys
import warnings
from contextlib import nullcontext, redirect_stderr
from typing import NamedTuple

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

from integration_tests.support import loop
from precision_hooks.compat.composites import COMPOSITE_HOOKS
from tests.support import BF16, FP16, FP32, Net, points, squared_error
from tests.trace.support import tracing

C64 = torch.complex64


class Setting(NamedTuple):
    dtype: torch.dtype
    autocast: torch.dtype | None = None
    requires_grad: bool = False
    context: type = nullcontext
    probes: bool = False  # inside a watched step of a real guard


SETTINGS = {
    "plain": Setting(FP32),
    "gradients": Setting(FP32, None, True),
    "no_grad": Setting(FP32, None, True, torch.no_grad),
    "inference mode": Setting(FP32, None, True, torch.inference_mode),
    "bf16 autocast": Setting(FP32, BF16),
    "bf16 autocast, gradients": Setting(FP32, BF16, True),
    "bf16 autocast, bf16 inputs, gradients, probes": Setting(BF16, BF16, True, probes=True),
    "bf16 autocast, inference mode": Setting(FP32, BF16, True, torch.inference_mode),
    "fp16 autocast, no_grad": Setting(FP32, FP16, True, torch.no_grad),
    "fp16 autocast, gradients": Setting(FP32, FP16, True),
    "fp16, probes": Setting(FP16, probes=True),
    "int64": Setting(torch.int64),
    "complex": Setting(C64),
    "complex, gradients": Setting(C64, None, True),
    "complex, inference mode": Setting(C64, None, True, torch.inference_mode),
}


def copy(tensor):
    """With the same strides, where there are any."""
    with torch.no_grad():
        if tensor.layout != torch.strided:
            return tensor.clone().requires_grad_(tensor.requires_grad)
        storage = tensor.untyped_storage().clone()
        fresh = tensor.new_empty(0).set_(storage, tensor.storage_offset(), tensor.shape, tensor.stride())
        return (fresh.conj() if tensor.is_conj() else fresh).requires_grad_(tensor.requires_grad)


@torch.inference_mode()
def describe(value):
    if not isinstance(value, torch.Tensor):
        return {"value": repr(value)}
    facts = {"dtype": value.dtype, "shape": value.shape, "layout": value.layout, "requires_grad": value.requires_grad}
    if value.layout == torch.strided:
        facts |= {"strides": value.stride(), "lazy": (value.is_conj(), value.is_neg())}
    dense = value.to_dense()
    return facts | {"bits": dense.new_empty(dense.shape).copy_(dense).flatten().view(torch.uint8).numpy().tobytes()}


def outcome(op, sample, setting, watch=nullcontext):
    """Everything that a call leaves behind. Only the forward pass is traced, as in a watched step."""
    args, kwargs = tree_map_only(torch.Tensor, copy, ((sample.input, *sample.args), sample.kwargs))
    inputs = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, torch.Tensor)]
    torch.default_generator.manual_seed(0)
    parts = {}
    try:
        with watch(), setting.context(), torch.autocast("cpu", setting.autocast, enabled=bool(setting.autocast)):
            parts["result"] = tree_leaves(op(*args, **kwargs))
        if outputs := [out for out in parts["result"] if getattr(out, "requires_grad", False) and out.grad_fn]:
            leaves = [tensor for tensor in inputs if tensor.requires_grad]
            seeds = [torch.ones_like(out) for out in outputs]
            parts["gradient"] = torch.autograd.grad(outputs, leaves, seeds, allow_unused=True)
    except Exception as error:
        parts["error"] = [type(error), str(error).partition("\n")[0]]
    parts |= {"input": inputs, "random state": [torch.get_rng_state()]}
    return {
        f"{part} {at}: {name}": fact
        for part, values in parts.items()
        for at, value in enumerate(values)
        for name, fact in describe(value).items()
    }


def traced_outcomes(cases, setting):
    if not setting.probes:
        return [outcome(op, sample, setting, lambda: tracing(lambda op: None)) for op, sample in cases]
    outcomes = []

    def loss(net, batch):
        value = squared_error(net, batch)
        outcomes.extend(outcome(op, sample, setting) for op, sample in cases)
        return value

    with redirect_stderr(io.StringIO()):
        report = loop(Net(), points(1), loss=loss).report
    assert not report.not_checked, ({op.full_name for op, _ in cases}, report.not_checked)
    return outcomes


def has_stable_bits(op, sample):
    """Whether two plain calls agree. Those of `lstsq` with the `gelsy` driver do not."""
    is_marked = getattr(op, "has_nondeterministic_output", False)
    return not (is_marked or "empty" in op.name or sample.kwargs.get("driver") == "gelsy")


def differences(op, sample, expected, traced):
    keys = [key for key in expected | traced if expected.get(key) != traced.get(key)]
    if not has_stable_bits(op, sample):
        keys = [key for key in keys if not key.endswith("bits")]
    return [key if key.endswith("bits") else f"{key}: {expected.get(key)} -> {traced.get(key)}" for key in keys]


def samples_of(op, setting, most):
    if not op.supports_dtype(setting.dtype, "cpu"):
        return []
    torch.default_generator.manual_seed(0)
    requires_grad = setting.requires_grad and op.supports_autograd
    samples = list(op.sample_inputs_func(op, "cpu", setting.dtype, requires_grad))  # `sample_inputs` is far slower
    return random.Random(0).sample(samples, most) if most and most < len(samples) else samples


def sweep(ops, label, most):
    """Prints the first difference of each op, and returns how many ops differ."""
    setting, calls, differing = SETTINGS[label], 0, set()
    cases = ((op, sample) for op in ops for sample in samples_of(op, setting, most))
    while batch := list(itertools.islice(cases, 50)):  # a step watches only so many ops
        calls += len(batch)
        for (op, sample), traced in zip(batch, traced_outcomes(batch, setting), strict=True):
            found = differences(op, sample, outcome(op, sample, setting), traced)
            if found and op.full_name not in differing:
                differing.add(op.full_name)
                print(f"{op.full_name}: {'; '.join(found[:3])}\n    {sample.summary()[:400]}")
    print(f"{label}: {calls} samples, {len(differing)} ops differ", flush=True)
    return len(differing)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("ops", nargs="*", help="names from op_db; all by default")
    parser.add_argument("--samples", type=int, help="the most for each op and setting; all by default")
    parser.add_argument("--setting", action="append", choices=SETTINGS, help="all by default")
    arguments = parser.parse_args()
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    from torch.testing._internal.common_methods_invocations import op_db

    if unknown := set(arguments.ops) - {op.name for op in op_db}:
        parser.error(f"op_db has no {', '.join(sorted(unknown))}")
    ops = [op for op in op_db if op.name in arguments.ops or not arguments.ops]
    COMPOSITE_HOOKS.add(None)  # as in a watch, which saves installing them for each call
    return int(sum(sweep(ops, label, arguments.samples) for label in arguments.setting or SETTINGS) > 0)


if __name__ == "__main__":
    sys.exit(main())
