"""Changed selves of pretrained models in bfloat16, and samplers with known faults. `make sweep` runs them."""

import copy
import functools
import os

import pytest
import torch
from transformers import AutoTokenizer

from integration_tests import parity_pairs as pairs
from integration_tests.hub import load
from precision_hooks import compare_implementations, compare_rollout

pytestmark = [pytest.mark.hub, pytest.mark.skipif(not os.environ.get("SWEEP"), reason="`make sweep` runs it")]
SMOL, GPT2 = "HuggingFaceTB/SmolLM2-135M", "distilbert/distilgpt2"
TEXT = (
    "The lighthouse keeper climbed the stairs each evening, lit the lamp, and wrote the weather in a small book that "
    "nobody else had ever read."
)
PROMPT, NEW, SEQUENCES = 8, 48, 4


@functools.cache
def pretrained(name):
    model = load("AutoModelForCausalLM", name, dtype=torch.bfloat16).eval()
    return model, AutoTokenizer.from_pretrained(name)(TEXT, return_tensors="pt").input_ids[:, :24]


def decoding(shift):
    return lambda model: torch.no_grad()(pairs.in_pieces(model, (20, 1, 1, 1, 1), shift))


def with_eager_attention(model):
    model.set_attn_implementation("eager")


def with_epsilon(ending):
    def change(model):
        for name, module in model.named_modules():
            if name.endswith(ending):
                module.variance_epsilon = 1e-6

    return change


CHANGES = {
    "a cache": (decoding(0), None),
    "eager attention": (with_eager_attention, None),
    "every epsilon": (with_epsilon("norm"), "model.layers.0.input_layernorm"),
    "the first epsilon": (with_epsilon("layers.0.input_layernorm"), "model.layers.0.input_layernorm"),
    "positions off by one": (decoding(1), "model.layers.0.self_attn"),
}


def against_itself(change):
    model, ids = pretrained(SMOL)
    candidate = copy.deepcopy(model)
    return compare_implementations(pairs.logits(model), change(candidate) or pairs.logits(candidate), (ids,))


@pytest.mark.parametrize("name", CHANGES)
def test_a_changed_self(name):
    change, first = CHANGES[name]
    parity = against_itself(change)
    assert (parity.verdict, parity.first) == ("different" if first else "rounding", first), parity


def test_an_epsilon_that_large_activations_drown_is_still_named():
    parity = against_itself(with_epsilon("layers.7.input_layernorm"))
    assert parity.float32_gap < 1e-4
    assert any("model.layers.7.input_layernorm.variance_epsilon is 1e-06" in entry for entry in parity.not_checked)


@functools.cache
def sampled(name, **settings):
    """The sequences, and the log-probabilities that their tokens were drawn with."""
    model, ids = pretrained(name)
    torch.manual_seed(0)
    if noise := settings.pop("noise", 0):
        model = copy.deepcopy(model)
        for weight in model.parameters():
            weight.data.mul_(1 + noise * torch.randn(weight.shape))
    settings = {
        "do_sample": True,
        "top_k": 0,
        "max_new_tokens": NEW,
        "eos_token_id": None,
        "pad_token_id": 0,
    } | settings
    done = model.generate(
        ids[:, :PROMPT].repeat(SEQUENCES, 1), return_dict_in_generate=True, output_scores=True, **settings
    )
    return done.sequences, model.compute_transition_scores(done.sequences, done.scores, normalize_logits=True)


SAMPLERS = {
    "sound": ({}, 0, "rounding", None),
    "temperature": ({"temperature": 0.9}, 0, "different", "temperature"),
    "top-50": ({"top_k": 50}, 0, "different", "truncation"),
    "one token late": ({}, 1, "different", "shift"),
    "one token early": ({}, -1, "different", "shift"),
    "weights 2% off": ({"noise": 0.02}, 0, "different", None),
}


@pytest.mark.parametrize("sampler", SAMPLERS)
@pytest.mark.parametrize("name", [SMOL, GPT2])
def test_a_sampler(name, sampler):
    settings, shift, verdict, cause = SAMPLERS[sampler]
    sequences, log_probs = sampled(name, **settings)
    rollout = compare_rollout(pretrained(name)[0], sequences, log_probs.roll(shift, 1))
    assert (rollout.verdict, rollout.cause) == (verdict, cause), rollout
    assert cause != "temperature" or rollout.temperature == pytest.approx(0.9, abs=0.02)
