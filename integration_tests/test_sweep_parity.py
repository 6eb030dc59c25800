"""Two implementations of real architectures. `make test` runs a few pairs, and `make sweep` all."""

import copy
import importlib.util
import json
import os
import sys

import pytest
import torch
import torch.nn.functional as F
import transformers

from integration_tests import parity_pairs as pairs
from precision_hooks import compare_implementations
from tests.support import ROOT, python

pytestmark = pytest.mark.filterwarnings("ignore")
IS_SWEEP = bool(os.environ.get("SWEEP"))
DECODERS = """llama mixtral gpt2 gemma2 qwen2_moe qwen3 qwen3_moe deepseek_v3 olmoe granitemoe opt phi3 gpt_neox falcon
    cohere starcoder2 jamba""".split()  # noqa: SIM905
ENCODERS = ["bert", "modernbert", "distilbert"]
# Not gpt_neox: for an AVX2 CPU, Inductor writes C++ for it that does not compile.
COMPILED = "llama mixtral gpt2 gemma2 qwen3 qwen3_moe opt phi3 starcoder2 cohere bert distilbert".split()  # noqa: SIM905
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
    if ".mlp.experts" in first and transformers.__version__.startswith("4."):
        pytest.skip("transformers 4 has a module for each expert")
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


def with_adapters(dtype):
    from peft import LoraConfig, get_peft_model

    config = LoraConfig(r=4, target_modules=["q_proj", "v_proj"], init_lora_weights=False)
    model = get_peft_model(pairs.model_of("llama", dtype), config).eval()
    return model, copy.deepcopy(model).merge_and_unload(), (pairs.IDS,)


def with_torchao(convert):
    reference = pairs.model_of("llama")
    convert(candidate := copy.deepcopy(reference))
    return pairs.logits(reference), pairs.logits(candidate), (pairs.IDS[:, :8],)


def in_int8():
    quantization = pytest.importorskip("torchao.quantization")
    reference, candidate, args = with_torchao(
        lambda net: quantization.quantize_(net, quantization.Int8WeightOnlyConfig())
    )
    return reference, torch.no_grad()(candidate), args


def in_nf4():
    bnb = pytest.importorskip("bitsandbytes")
    reference = pairs.model_of("llama")
    attention = (candidate := copy.deepcopy(reference)).model.layers[0].self_attn
    weight = attention.q_proj.weight
    packed = bnb.nn.Linear4bit(*weight.T.shape, bias=False, compute_dtype=weight.dtype, quant_type="nf4")
    packed.load_state_dict(attention.q_proj.state_dict())
    attention.q_proj = packed.to("cpu")
    return pairs.logits(reference), pairs.logits(candidate), (pairs.IDS,)


def with_a_chunked_loss():
    model = pairs.model_of("llama")

    def chunked(ids):
        hidden, labels = model.model(ids).last_hidden_state[:, :-1].flatten(0, 1), ids[:, 1:].flatten()
        pieces = zip(hidden.split(8), labels.split(8), strict=True)
        losses = (F.cross_entropy(F.linear(x, model.lm_head.weight).float(), y, reduction="sum") for x, y in pieces)
        return sum(losses) / len(labels)

    return lambda ids: model(ids, labels=ids).loss, chunked, (pairs.IDS,)


def with_a_filled_cache():
    models = [pairs.model_of("llama", attn_implementation=kind) for kind in ("eager", "sdpa")]
    state = {key: value for key, value in models[0](pairs.IDS[:, :9], use_cache=True).items() if key != "logits"}
    return *models, (pairs.IDS[:, 9:],), state


def left_padded_without_positions():
    model, mask = pairs.model_of("gpt2"), F.pad(torch.ones_like(pairs.IDS), (3, 0))
    return pairs.logits(model), lambda ids: model(F.pad(ids, (3, 0)), attention_mask=mask).logits[:, 3:], (pairs.IDS,)


def with_a_rounded_router_bias():
    reference = pairs.model_of("deepseek_v3", torch.float32)
    reference.model.layers[1].mlp.gate.e_score_correction_bias.data.normal_(8, 0.05)
    candidate = copy.deepcopy(reference)
    bias = candidate.model.layers[1].mlp.gate.e_score_correction_bias.data
    bias.copy_(bias.bfloat16())
    return reference, candidate, (torch.randint(96, (4, 32)),)


def under_vmap():
    model = torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.Tanh())
    return model, torch.vmap(model), (torch.randn(16, 8),)


SOUND_VERDICTS = ("identical", "rounding")
QUERY = "model.layers.0.self_attn.q_proj"
OTHERS = {
    "merged adapters": (lambda: with_adapters(torch.float32), SOUND_VERDICTS, None),
    "merged adapters in bfloat16": (lambda: with_adapters(torch.bfloat16), SOUND_VERDICTS, None),
    "a chunked loss": (with_a_chunked_loss, SOUND_VERDICTS, None),
    "a filled cache as an argument": (with_a_filled_cache, SOUND_VERDICTS, None),
    "vmap": (under_vmap, SOUND_VERDICTS, None),
    "fp8": (
        lambda: with_torchao(pytest.importorskip("torchao.float8").convert_to_float8_training),
        "less-exact",
        QUERY,
    ),
    "int8 weights": (in_int8, "less-exact", f"{QUERY}.weight"),
    "nf4 weights": (in_nf4, "less-exact", f"{QUERY}.weight"),
    "a router's bias": (with_a_rounded_router_bias, "less-exact", "model.layers.1.mlp.gate.e_score_correction_bias"),
    "left padding without positions": (left_padded_without_positions, "different", "transformer.wpe"),
}


@pytest.mark.parametrize("name", OTHERS)
def test_other_libraries_and_habits(name):
    make, verdicts, first = OTHERS[name]
    parity = compare_implementations(*make())
    assert parity.verdict in verdicts and parity.first == first, parity
