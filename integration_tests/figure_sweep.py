"""Hold `compare_to_float32` against torch's own samples: `python -m integration_tests.figure_sweep [NAME ...]`.

Each op of `op_db` and each module of `module_db` runs forward and backward in bfloat16, and again in plain float32. The
output's error and the gradients' cosine must be those of the two runs, or else None, and no bit may change. This is a
program of its own, since importing the samples changes torch's global flags.
"""

import argparse
import copy
import itertools
import re
import sys
import warnings
from collections import Counter

import torch
from torch import nn
from torch.utils._pytree import tree_leaves, tree_map

from precision_hooks import compare_to_float32
from precision_hooks.compat.composites import COMPOSITE_HOOKS
from tests.support import BF16, FP32

# Rounding changes what these choose or draw, and the shadow follows the real run. The last ones ask for the dtype.
CHOOSE = re.compile(
    r"ceil|floor.*|round|trunc|div|fmod|remainder|frac|__rmod__|nextafter|mode|unique.*|m?sort|topk|kthvalue|(nan)?median"
    r"|.*max_?(un)?pool.*|.*hardshrink|f?(max|min)(imum)?|clamp.*|cumm(ax|in)|histc|.*grid_sample.*"
    r"|randn?_like|cauchy|exponential|(log_)?normal|uniform|half|bfloat16|.*linear_cross_entropy",
    re.IGNORECASE,
)


class Call(nn.Module):
    """A sample's floating-point tensors are its parameters."""

    def __init__(self, function, args, kwargs):
        super().__init__()
        self.function, self.dtype, self.inputs = function, FP32, nn.ParameterList()
        self.given = tree_map(self._register, (args, kwargs))

    def _register(self, value):
        if not (torch.is_tensor(value) and value.dtype == FP32 and value.layout == torch.strided):
            return value
        self.inputs.append(nn.Parameter(value.detach().clone(), value.requires_grad))
        return self.inputs[-1]

    def forward(self):
        def cast(value):
            return value.to(self.dtype, copy=True) if isinstance(value, nn.Parameter) else copy.deepcopy(value)

        args, kwargs = tree_map(cast, self.given)
        if isinstance(self.function, nn.Module):
            weights = {name: cast(weight) for name, weight in self.function.named_parameters()}
            buffers = {
                name: b.to(self.dtype if b.is_floating_point() else b.dtype, copy=True)
                for name, b in self.function.named_buffers()
            }
            result = torch.func.functional_call(self.function, weights | buffers, args, kwargs)
        else:
            result = self.function(*args, **kwargs)
        return (
            next(out for out in tree_leaves(result) if torch.is_tensor(out) and out.is_floating_point())
            .to_dense()
            .float()
        )


def run(call, dtype):
    """The output and the gradients."""
    call.dtype = dtype
    call.zero_grad()
    torch.manual_seed(0)
    output = call()
    if output.requires_grad:
        (output * torch.arange(output.numel()).sin().view(output.shape).add(0.5)).sum().backward()
    gradients = [p.grad.to_dense().flatten() for p in call.parameters() if p.grad is not None]
    return output.detach().double(), torch.cat([torch.zeros(0), *gradients]).double()


def verdict(call):
    try:
        (exact, exact_gradients), (real, gradients) = run(call, FP32), run(call, BF16)
        if not torch.equal(run(call, FP32)[0], exact) or real.shape != exact.shape or not exact.norm() > 1e-6:
            return "skipped"
    except Exception:
        return "skipped"
    if not all(
        values.isfinite().all() and (values.abs() < 1e15).all() for values in (exact, real, exact_gradients, gradients)
    ):
        return "skipped"
    with compare_to_float32(call) as comparison:
        again = run(call, BF16)
    if not all(map(torch.equal, again, (real, gradients))):
        return "changes the bits"
    if comparison.report.comparison is None:
        return comparison.not_checked[0]
    told = comparison.modules[""].error, comparison.gradient_cosine
    error, cosine = (
        ((real - exact).norm() / exact.norm()).item(),
        torch.cosine_similarity(gradients, exact_gradients, 0).item(),
    )
    if told[0] is not None and abs(told[0] - error) > 0.05 * error + 1e-5:
        return f"error {told[0]:.3g} for {error:.3g}"
    has_gradients = min(gradients.norm(), exact_gradients.norm()) > 1e-4
    if has_gradients and told[1] is not None and abs(told[1] - cosine) > 0.05 * (1 - cosine) + 1e-6:
        return f"cosine {told[1]:.7f} for {cosine:.7f}"
    if told[0] is None or (has_gradients and told[1] is None):
        return "not measured" if comparison.not_checked else "None, without a reason"
    return "true"


def calls(names, samples):
    from torch.testing._internal.common_methods_invocations import op_db
    from torch.testing._internal.common_modules import module_db

    ops = [op for op in op_db if op.supports_dtype(BF16, "cpu") and "empty" not in op.name]
    for op in (op for op in ops if not names or op.name in names):
        for sample in itertools.islice(op.sample_inputs("cpu", FP32, requires_grad=op.supports_autograd), samples):
            yield op.name, Call(op, (sample.input, *sample.args), sample.kwargs)
    for info in (info for info in module_db if not names or info.name in names):
        for sample in info.module_inputs_func(info, "cpu", FP32, True, True)[:samples]:
            if sample.forward_input is not None and not issubclass(info.module_cls, nn.modules.lazy.LazyModuleMixin):
                module = info.module_cls(*sample.constructor_input.args, **sample.constructor_input.kwargs)
                yield info.name, Call(module, sample.forward_input.args, sample.forward_input.kwargs)


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("names", nargs="*")
    parser.add_argument("--samples", type=int, default=8)
    arguments, counts, named = parser.parse_args(), Counter(), {"not measured": {}, "false": {}}
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    COMPOSITE_HOOKS.add(None)  # which saves installing them for each call
    for name, call in calls(arguments.names, arguments.samples):
        found = verdict(call)
        kind = found if found in ("true", "skipped", "not measured") else "false"
        kind = "follows the real choice" if kind == "false" and CHOOSE.fullmatch(name) and " for " in found else kind
        counts[kind] += 1
        named.get(kind, {}).setdefault(name, found)
    print("not measured:", ", ".join(named["not measured"]))
    print(*(f"{name}: {found}" for name, found in named["false"].items()), sep="\n")
    print(f"{counts.pop('false', 0)} false; " + ", ".join(f"{number} {kind}" for kind, number in counts.items()))
    return int(bool(named["false"]))


if __name__ == "__main__":
    sys.exit(main())
