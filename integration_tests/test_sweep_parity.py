"""Two implementations of real architectures. `make test` runs a few pairs, and `make sweep` all."""

import importlib.util
import json
import os
import sys

import pytest
import torch

from integration_tests import parity_pairs as pairs
from precision_hooks import compare_implementations
from tests.support import ROOT, python

pytestmark = pytest.mark.filterwarnings("ignore")
IS_SWEEP = bool(os.environ.get("SWEEP"))
DECODERS = """llama mixtral gpt2 gemma2 qwen2_moe qwen3 qwen3_moe deepseek_v3 olmoe granitemoe opt phi3 gpt_neox falcon
    cohere starcoder2 jamba""".split()  # noqa: SIM905
ENCODERS = ["bert", "modernbert", "distilbert"]
COMPILED = "llama mixtral gpt2 gemma2 qwen3 qwen3_moe opt phi3 gpt_neox cohere bert distilbert".split()  # noqa: SIM905
SOUND = [
    *((pairs.eager_and_fused, name) for name in DECODERS + ENCODERS if name != "gemma2"),  # it has no fused kind
    *((pairs.whole_and_cached, name) for name in [*DECODERS, "mamba", "mamba2", "bloom"]),
    *((pairs.unpadded_and_padded, name) for name in [*DECODERS, *ENCODERS, "mamba", "bloom"]),
    *((pairs.eager_and_compiled, name) for name in COMPILED),
]
FEW = [(pairs.eager_and_fused, "mixtral"), (pairs.whole_and_cached, "gemma2"), (pairs.unpadded_and_padded, "llama")]


@pytest.mark.parametrize(("make", "name"), SOUND if IS_SWEEP else FEW, ids=lambda each: getattr(each, "__name__", each))
def test_a_sound_pair(make, name):
    torch.compiler.reset()
    parity = compare_implementations(*make(name))
    assert parity.verdict in ("identical", "rounding") and parity.float32_gap < 2e-5, parity


@pytest.mark.parametrize("name", list(pairs.BUGS)[:: 1 if IS_SWEEP else 3])
def test_a_planted_bug(name):
    make, where, first = pairs.BUGS[name]
    parity = compare_implementations(*make())
    assert (parity.verdict, parity.where, parity.first) == ("different", where, first), parity
    assert len(str(parity).splitlines()) < 30


@pytest.mark.skipif(
    not IS_SWEEP or not importlib.util.find_spec("liger_kernel"), reason="needs requirements/kernels.txt"
)
def test_ligers_kernels():
    """In a process of its own, since the interpreter is chosen when Triton is imported."""
    done = python("-m", "integration_tests.liger_pairs", env={"PYTHONPATH": os.pathsep.join([str(ROOT), *sys.path])})
    results = [json.loads(line) for line in done.stdout.splitlines() if line.startswith("[")]
    assert {name: (verdict, first) for name, verdict, first, *_ in results} == {
        "llama": ("rounding", None),
        "layer_norm": ("rounding", None),
        "cross_entropy": ("rounding", None),
        "wrong_epsilon": ("different", "model.layers.1.input_layernorm"),
        "gemmas_offset": ("different", "model.layers.1.input_layernorm"),
        "geglu_for_swiglu": ("different", "model.layers.1.mlp"),
        "smoothed_labels": ("different", ""),
    }, done.stderr
    assert all(float32_gap is not None for _, _, _, float32_gap, _ in results)
