"""Sound fp8 runs of many architectures are quiet, eager and compiled. `make test` runs one, and `make sweep` all."""

import pytest
import torch

from integration_tests.architectures import tiny
from integration_tests.support import loop
from integration_tests.test_sweep import COMPILED, IS_SWEEP
from precision_hooks.policy.fp8 import obstacle_to_conversion
from tests.support import rules, sgd

float8 = pytest.importorskip("torchao.float8")
# torchao finds no nn.Linear with sizes that it takes in the blocks of these.
NOT_CONVERTIBLE = ("gpt2", "convnext")


@pytest.mark.skipif(torch.__version__ < "2.13", reason="graphs are replayed from torch 2.13 on")
@pytest.mark.parametrize(
    "compiled", [False, True] if IS_SWEEP else [True], ids=lambda on: "compiled" if on else "eager"
)
@pytest.mark.parametrize("name", [name for name in COMPILED if name not in NOT_CONVERTIBLE] if IS_SWEEP else ["llama"])
def test_a_tiny_model_in_fp8(name, compiled):
    def run(options):
        torch.compiler.reset()
        torch.manual_seed(0)
        net, loss = tiny(name)
        float8.convert_to_float8_training(
            net.train(),
            config=float8.Float8LinearConfig(pad_inner_dim=True),
            module_filter_fn=lambda module, name: not obstacle_to_conversion(module) and "lm_head" not in name,
        )
        if compiled:
            net.compile(backend="aot_eager")
        return loop(net, [None] * 3, "bf16", loss=lambda net, _: loss(net), optimizer=sgd(0.1), options=options)

    done = run({})
    unchecked = [entry for entry in done.report.not_checked if "grouped_mm" not in entry]
    assert (rules(done.report), unchecked) == ([], []) and done.losses == run(False).losses
    assert done.report.precision == "fp8" and done.report.flops["float8"] > 0
