"""The float32 shadow on sound models of many architectures. `make test` runs a few of them, and `make sweep` all."""

import copy
import os

import pytest
import torch
import transformers

from integration_tests.architectures import NAMES, tiny
from integration_tests.support import loop
from integration_tests.test_pretrained import FINE_TUNES
from precision_hooks import compare_to_float32, guard_model
from tests.support import BF16, FP16, rules, sgd

IS_SWEEP = bool(os.environ.get("SWEEP"))
FEW = ["bert", "mamba", "mixtral", "unet"]
ON_CUDA = (
    ["bert", "mamba", "mixtral", "convnext", "gemma2", "gpt2", "llama", "qwen2_moe", "t5"] if IS_SWEEP else ["mixtral"]
)
COMPILED = "llama bert gpt2 gemma2 t5 vit convnext unet mamba mixtral modernbert bloom".split()  # noqa: SIM905
MEASURED = {"amplified-rounding", "hidden-overflow"}


def gradients(net):
    return torch.cat([p.grad.flatten() for p in net.parameters() if p.grad is not None]).double()


def assert_quiet(net, loss, device, dtype=BF16, *, autocast=True):
    """Under the full shadow, and under a guard's light one. Other rules may object to weights in 16 bits."""

    def cast_loss(net, batch=None):
        with torch.autocast(device, dtype, enabled=autocast):
            return loss(net)

    exact = copy.deepcopy(net).float()
    torch.manual_seed(1)
    loss(exact).backward()
    torch.manual_seed(1)
    with compare_to_float32(net) as comparison:
        cast_loss(net).backward()
    has_experts = any("xpert" in type(module).__name__ for module in net.modules())
    unchecked = [
        entry for entry in comparison.not_checked if not (has_experts and "follow this run's choices" in entry)
    ]
    assert (comparison.findings, unchecked) == ([], [])
    cosine = torch.cosine_similarity(gradients(net), gradients(exact), 0).item()
    print(f"\ngradient cosine {comparison.gradient_cosine:.6f}, and {cosine:.6f} in a true float32 run")
    if not has_experts:  # the shadow follows a router's choice
        assert 1 - comparison.gradient_cosine == pytest.approx(1 - cosine, rel=0.2, abs=1e-6)
    report = loop(net, [None], loss=cast_loss, optimizer=sgd(0.1)).report
    assert not MEASURED & set(rules(report)) and "amplified-rounding" not in str(report.not_checked)


@pytest.mark.also_on_cuda(name=ON_CUDA)
@pytest.mark.parametrize("precision", ["bf16-mixed", "bf16-true", "16-mixed"] if IS_SWEEP else ["bf16-mixed"])
@pytest.mark.parametrize("name", NAMES if IS_SWEEP else FEW)
def test_a_tiny_model(name, precision, device):
    settings = {"attn_implementation": "eager"} if precision == "16-mixed" else {}
    if device == "cuda" and name in ("mixtral", "qwen2_moe") and not transformers.__version__.startswith("4."):
        settings["experts_implementation"] = "eager"  # the default asks the card for its memory clock
    net, loss = tiny(name, **settings)
    net = (net.to(BF16) if precision == "bf16-true" else net).to(device).train()
    assert_quiet(net, loss, device, FP16 if precision == "16-mixed" else BF16, autocast=precision != "bf16-true")


@pytest.mark.parametrize("precision", ["bf16-mixed", "bf16-true"] if IS_SWEEP else ["bf16-true"])
@pytest.mark.parametrize("name", NAMES if IS_SWEEP else FEW)
def test_a_tiny_model_in_evaluation(name, precision):
    net, loss = tiny(name)
    net = (net.to(BF16) if precision == "bf16-true" else net).eval()
    with guard_model(net) as guard, torch.inference_mode(), torch.autocast("cpu", enabled=precision == "bf16-mixed"):
        [loss(net).item() for _ in range(3)]
    assert (rules(guard.report), guard.report.not_checked) == ([], [])


@pytest.mark.skipif(torch.__version__ < "2.13", reason="graphs are replayed from torch 2.13 on")
@pytest.mark.parametrize("name", COMPILED if IS_SWEEP else COMPILED[:1])
def test_a_tiny_model_compiled(name):
    def run(options):
        torch.compiler.reset()
        torch.manual_seed(0)
        net, loss = tiny(name)
        net.train().compile(backend="inductor" if IS_SWEEP else "aot_eager")
        return loop(net, [None] * 3, "bf16", loss=lambda net, _: loss(net), optimizer=sgd(0.1), options=options)

    done = run({})
    unchecked = [entry for entry in done.report.not_checked if "transformers::grouped_mm" not in entry]
    assert (rules(done.report), unchecked) == ([], []) and done.losses == run(False).losses


@pytest.mark.hub
@pytest.mark.skipif(not IS_SWEEP, reason="`make sweep` runs it; test_pretrained.py has these under the light shadow")
@pytest.mark.parametrize("name", FINE_TUNES)
def test_a_pretrained_model(name):
    make, batch = FINE_TUNES[name]
    assert_quiet(make(), lambda net: net(**batch).loss, "cpu")
