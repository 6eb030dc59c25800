"""Sound models stay quiet where a default guard sees only some rows. `make sweep` runs all, `make test` a few."""

import os
from pydoc_data.topics import topics

import pytest
import torch
import torch.nn.functional as F
import transformers

from benchmarks.matmuls import speed_up_emulated
from integration_tests.architectures import NAMES, tiny
from integration_tests.hub import load
from precision_hooks import guard_model
from precision_hooks.shadow import recorder
from precision_hooks.shadow.sampling import Budget
from tests.support import BF16, FP32, rules

IS_SWEEP = bool(os.environ.get("SWEEP"))
PRECISIONS = {"bf16-mixed": (FP32, BF16), "bf16-true": (BF16, None)}
MEASURED = {"amplified-rounding", "hidden-overflow", "decision-rounded", "result-rounded"}
SHRUNK = Budget(bytes=1 << 20, whole=256, sample=128, rows=16, kept=2048, work=1 << 15)  # so a tiny model is large
pytestmark = pytest.mark.filterwarnings("ignore")


def assert_quiet(net, forward, autocast, mode=torch.no_grad):
    with (
        guard_model(net, fail_on="never") as guard,
        mode(),
        torch.autocast("cpu", autocast or BF16, autocast is not None),
    ):
        forward(net)
    found = [str(finding) for finding in guard.report.findings if finding.rule in MEASURED]
    assert (found, [entry for entry in guard.report.not_checked if "shadow" in entry]) == ([], []), rules(guard.report)


@pytest.mark.parametrize("precision", ["bf16-mixed", "bf16-true"] if IS_SWEEP else ["bf16-mixed"])
@pytest.mark.parametrize("name", NAMES if IS_SWEEP else ["llama", "mixtral", "unet"])
def test_a_tiny_model_under_a_tiny_budget(name, precision, monkeypatch):
    monkeypatch.setattr(recorder.Recorder.__init__, "__defaults__", (SHRUNK,))
    monkeypatch.setattr(recorder, "POST_LAYER", SHRUNK)
    (net, loss), (dtype, autocast) = tiny(name), PRECISIONS[precision]
    assert_quiet(
        net.to(dtype).train(autocast is not None), loss, autocast, torch.no_grad if autocast else torch.inference_mode
    )


def texts(name, length, side="right"):
    """Two of Python's help pages. The second is a third as long, and padded."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(name, padding_side=side)
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    pages = [topics["execmodel"], topics["assignment"][: length * 4 // 3]]
    return dict(tokenizer(pages, padding="max_length", truncation=True, max_length=length, return_tensors="pt"))


def with_labels(batch):
    return batch | {"labels": batch["input_ids"].masked_fill(batch["attention_mask"] == 0, -100)}


def pictures(count=4, side=224):
    """Smooth, with a flat border on one side."""
    smooth = F.interpolate(torch.randn(count, 3, 14, 14), size=side, mode="bicubic") + torch.randn(side, side) / 10
    return {"pixel_values": smooth.index_fill(-1, torch.arange(side // 5), -2)}


def speech(name):
    time = torch.arange(8 * 16_000) / 16_000
    sound = (2 * torch.pi * 180 * time * (1 + time / 9)).sin() * (3 * time).sin().relu() + torch.randn_like(time) / 100
    features = transformers.AutoFeatureExtractor.from_pretrained(name)(
        sound.numpy(), sampling_rate=16_000, return_tensors="pt"
    )
    return {"input_features": features["input_features"], "labels": torch.arange(300, 364)[None]}


def causal(name):
    return with_labels(texts(name, 384, "left"))


def padded(name):
    return with_labels(texts(name, 384))


PRETRAINED = {
    "HuggingFaceTB/SmolLM2-135M-Instruct": ("AutoModelForCausalLM", causal),
    "distilbert/distilgpt2": ("AutoModelForCausalLM", causal),
    "openai-community/gpt2": ("AutoModelForCausalLM", padded),
    "google/flan-t5-small": ("AutoModelForSeq2SeqLM", padded),
    "google-bert/bert-base-uncased": ("AutoModelForMaskedLM", padded),
    "FacebookAI/roberta-base": ("AutoModelForMaskedLM", padded),
    "sentence-transformers/all-MiniLM-L6-v2": ("AutoModel", lambda name: texts(name, 512)),
    "google/vit-base-patch16-224": ("AutoModelForImageClassification", lambda name: pictures()),
    "facebook/dinov2-small": ("AutoModel", lambda name: pictures()),
    "microsoft/resnet-50": ("AutoModelForImageClassification", lambda name: pictures()),
    "openai/whisper-tiny": ("AutoModelForSpeechSeq2Seq", speech),
}


@pytest.fixture(scope="module")
def fast_matmuls():
    speed_up_emulated()


@pytest.mark.hub
@pytest.mark.skipif(not IS_SWEEP, reason="`make sweep` runs it")
@pytest.mark.parametrize(("precision", "attention"), [("bf16-mixed", None), ("bf16-true", "eager")])
@pytest.mark.parametrize("name", PRETRAINED)
def test_a_pretrained_model_on_long_inputs(name, precision, attention, fast_matmuls):
    (auto_class, make_batch), (dtype, autocast) = PRETRAINED[name], PRECISIONS[precision]
    net = load(auto_class, name, attn_implementation=attention).to(dtype).train("resnet" in name)
    batch = {key: value.to(dtype) if value.is_floating_point() else value for key, value in make_batch(name).items()}
    assert_quiet(net, lambda net: net(**batch), autocast)
