"""Recommendations for real checkpoints. `make test` runs the first, and `make sweep` all."""

import math
import os

import pytest
import torch
import torch.nn.functional as F
import transformers

from integration_tests.hub import SMOL, load
from integration_tests.test_recommend import error_of, nats, relative
from precision_hooks import compare_to_float32, recommend_precision
from tests.support import FP32

pytestmark = [pytest.mark.hub, pytest.mark.filterwarnings("ignore")]
TEXTS = (
    "The quick brown fox jumps over the lazy dog, and then it goes home to sleep in the sun for the whole afternoon.",
    "After the storm had passed, the people of the town came out to see what was left of the bridge and the old mill.",
)


def words(name, at):
    return {"input_ids": transformers.AutoTokenizer.from_pretrained(name)(TEXTS[at], return_tensors="pt").input_ids}


def translation(name, at):
    return {**words(name, at), "labels": words(name, at)["input_ids"]}


def pictures(name, at):
    blotches = torch.randn(4, 3, 14, 14, generator=torch.Generator().manual_seed(at))
    return {"pixel_values": F.interpolate(blotches, 224, mode="bicubic")}


def sound(name, at):
    time = torch.arange(16_000) / 16_000
    tones = sum((2 * math.pi * (110 + 30 * at) * n * time * (1 + time / 4)).sin() / n for n in range(1, 9))
    return {"input_values": (tones * (7 * time).sin().square())[None]}


def speech(name, at):
    features = transformers.AutoFeatureExtractor.from_pretrained(name)
    heard = features(sound(name, at)["input_values"][0].numpy(), sampling_rate=16_000, return_tensors="pt")
    return {"input_features": heard.input_features, "decoder_input_ids": words(name, at)["input_ids"]}


# The class, the batch, the precisions, and the tolerance.
BOTH, BF16_ONLY = ("bf16-mixed", "16-mixed"), ("bf16-mixed",)
MODELS = {
    "distilbert/distilgpt2": ("AutoModelForCausalLM", words, BF16_ONLY, 0.03),
    SMOL: ("AutoModelForCausalLM", words, BF16_ONLY, 0.03),
    "distilbert/distilbert-base-uncased": ("AutoModelForMaskedLM", words, BOTH, None),
    "sentence-transformers/all-MiniLM-L6-v2": ("AutoModel", words, BOTH, 0.002),
    "google/flan-t5-small": ("AutoModelForSeq2SeqLM", translation, ("16-mixed",), None),
    "microsoft/resnet-50": ("AutoModelForImageClassification", pictures, BF16_ONLY, None),
    "facebook/dinov2-small": ("AutoModel", pictures, BOTH, 0.005),
    "facebook/wav2vec2-base-960h": ("AutoModelForCTC", sound, BF16_ONLY, None),
    "openai/whisper-tiny": ("AutoModelForSpeechSeq2Seq", speech, BF16_ONLY, None),
}


@pytest.mark.parametrize("name", list(MODELS)[: None if os.environ.get("SWEEP") else 1])
def test_the_best_plan_holds(name):
    auto_class, make, precisions, tolerance = MODELS[name]
    net, batches = load(auto_class, name, dtype=FP32).eval(), [make(name, at) for at in (0, 1)]
    found = recommend_precision(net, lambda: net(**batches[0]), tolerance=tolerance, precisions=precisions)
    measure, key = (nats, "logits") if found.unit == "nats" else (relative, "last_hidden_state")
    first, second = (error_of(found.best, net, lambda net, each=each: net(**each)[key], measure) for each in batches)
    print(f"\n{name}: {first:.3g}, and {second:.3g} on a second batch\n{found}")
    assert found.best.precision != "32-true" and first == pytest.approx(found.best.error, rel=0.05)
    assert first / 3 < second < 3 * first and ("t5" in name) == math.isinf(found.plans[0].error)


@pytest.mark.skipif(not os.environ.get("SWEEP"), reason="part of `make sweep`")
def test_the_best_fp8_plan_agrees_with_torchao_alone():
    pytest.importorskip("torchao")
    net, batch = load("AutoModelForCausalLM", SMOL, dtype=FP32).eval(), words(SMOL, 0)
    found = recommend_precision(net, lambda: net(**batch), tolerance=0.2, precisions=["fp8"])
    print(found)
    with torch.no_grad():
        exact = net(**batch).logits
        exec(found.best.fp8_code, {"model": net})
        with torch.autocast("cpu"):
            assert nats(net(**batch).logits, exact) == pytest.approx(found.best.error, rel=0.05)
    assert 0.25 < found.best.fp8_flops < found.plans[0].fp8_flops and found.best.error <= 0.2


def test_an_overflow_that_tanh_swallows_is_called_harmless():
    net = load("AutoModelForCausalLM", name := "distilbert/distilgpt2", dtype=FP32).eval()
    batch = words(name, 0)
    found = recommend_precision(net, lambda: net(**batch), tolerance=0.03, precisions=["16-mixed"])
    assert found.best.fp32_modules == [] and "harmless overflow" in str(found) and "on another batch" in str(found)


def test_distilgpt2s_head_brings_in_most_of_its_error():
    net = load("AutoModelForCausalLM", name := "distilbert/distilgpt2", dtype=FP32).eval()
    with compare_to_float32(net) as comparison, torch.no_grad(), torch.autocast("cpu"):
        net(**words(name, 0))
    assert comparison.modules["lm_head"].share > 0.9 and abs(comparison.table.unexplained) < 0.02
