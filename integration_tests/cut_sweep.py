"""Hold the sampled shadow against the whole one: `python -m integration_tests.cut_sweep [NAME ...]`.

Each op of torch's `op_db` runs in bfloat16, with and without inference mode, under a budget so small that its samples
are cut. This is a program of its own, since importing the samples changes torch's global flags.
"""

import argparse
import contextlib
import itertools
import sys
import warnings
from collections import Counter

import torch

from precision_hooks.compat.composites import COMPOSITE_HOOKS
from precision_hooks.compat.tensors import plain
from precision_hooks.shadow.picks import take
from precision_hooks.shadow.rerun import follows_real_run
from precision_hooks.shadow.sampling import FULL, Budget
from precision_hooks.shadow.second_call import SecondCall, TooLarge
from precision_hooks.shadow.store import Store
from precision_hooks.trace.op_table import Kind
from tests.support import BF16
from tests.trace.support import tracing

SMALLEST = Budget(bytes=1 << 20, whole=2, sample=2, rows=2, kept=12, work=1500)


def verdict(op, graph):
    """None for an op that the whole shadow does not run either."""
    if op.node is None or op.info.written or follows_real_run(op.info) or op.info.kind is Kind.RANDOM:
        return None
    if any(plain(tensor) is not tensor for tensor in op.inputs if tensor.numel()):
        return None
    try:
        whole = {id(each.tensor): each.shadow for each in SecondCall(op, Store(0), graph).run(FULL).results()}
    except Exception:
        return None
    try:
        results = SecondCall(op, Store(0), graph).run(SMALLEST).results() if whole else []
        for tensor, picks, _, shadow in results:
            expected = whole[id(tensor)] if picks is None else take(whole[id(tensor)], picks)
            torch.testing.assert_close(shadow, expected, rtol=1e-3, atol=1e-3, equal_nan=True)
    except TooLarge:
        return "too large"
    except Exception as error:
        shapes = [tuple(each.shape) if torch.is_tensor(each) else each for each in op.args]
        return f"{type(error).__name__}: {' '.join(str(error).split())[:120]} for {shapes!s:.160} {op.kwargs!s:.60}"
    return "equal" if results else None


def main():
    from torch.testing._internal.common_methods_invocations import op_db

    parser = argparse.ArgumentParser()
    parser.add_argument("names", nargs="*")
    parser.add_argument("--samples", type=int, default=12)
    arguments, counts, wrong = parser.parse_args(), Counter(), {}
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    COMPOSITE_HOOKS.add(None)  # which saves installing them for each call

    def judge(op):
        found = verdict(op, current.graph)
        counts[found if found in (None, "equal", "too large") else "wrong"] += 1
        if found not in (None, "equal", "too large"):
            wrong.setdefault(op.name, found)

    for info in op_db:
        if BF16 not in info.supported_dtypes("cpu") or (arguments.names and info.name not in arguments.names):
            continue
        samples = list(itertools.islice(info.sample_inputs("cpu", BF16), arguments.samples))
        for mode in (torch.no_grad, torch.inference_mode):
            with mode(), tracing(judge) as current:
                for sample in samples:
                    with contextlib.suppress(Exception):
                        info(sample.input, *sample.args, **sample.kwargs)
    print(*(f"{name}: {found}" for name, found in wrong.items()), sep="\n")
    print(f"{counts['wrong']} wrong, {counts['equal']} equal, {counts['too large']} too large")
    return int(bool(wrong))


if __name__ == "__main__":
    sys.exit(main())
