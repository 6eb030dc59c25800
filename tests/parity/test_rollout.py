"""`compare_rollout`, against samplers whose faults are known."""

import copy

import pytest
import torch
import torch.nn.functional as F

from precision_hooks import PrecisionError, compare_rollout
from tests.support import BF16, llama

PROMPT, NEW = 4, 40


@pytest.fixture
def model():
    net = llama(vocab_size=96, initializer_range=0.15).eval()
    net.lm_head.weight.data *= 3
    return net.to(BF16)


def sampled(model):
    """With a cache, from the eight likeliest words. The sequences, and the logits that each token was drawn from."""
    settings = {"do_sample": True, "top_k": 8, "max_new_tokens": NEW, "eos_token_id": None, "pad_token_id": 0}
    done = model.generate(torch.randint(96, (3, PROMPT)), return_dict_in_generate=True, output_logits=True, **settings)
    return done.sequences, torch.stack(done.logits, 1).float()


def log_probs(sequences, logits):
    return logits.log_softmax(-1).gather(-1, sequences[:, -logits.size(1) :, None])[..., 0]


@torch.no_grad()
def logits_of(model, sequences):
    return model(sequences).logits[:, PROMPT - 1 : -1].float()


def top(logits, k):
    return logits.masked_fill(logits < logits.topk(k).values[..., -1:], -torch.inf)


def rms(values):
    return values.square().mean().sqrt().item()


def test_a_sound_sampler_and_its_figures(model):
    sequences, logits = sampled(model)
    sampler = log_probs(sequences, logits / 0.7)
    rollout = compare_rollout(model, sequences, sampler, temperature=0.7)
    real, exact = (
        log_probs(sequences, logits_of(net, sequences) / 0.7) for net in (model, copy.deepcopy(model).float())
    )
    assert (rollout.verdict, rollout.cause, rollout.not_checked) == ("rounding", None, [])
    assert rollout.gap == pytest.approx(rms(sampler - real), rel=0.1, abs=1e-3)
    assert rollout.expected_gap == pytest.approx(2**0.5 * rms(real - exact), rel=0.1)
    assert sum(rollout.shares.values()) == pytest.approx(1, abs=0.2) and repr(rollout.fp32_modules) in str(rollout)
    assert "<table>" in rollout.to_html()
    rollout.check()
    assert torch.is_grad_enabled() and torch.is_autocast_cache_enabled()


FAULTS = {
    "colder": (lambda ids, logits: log_probs(ids, logits / 0.8), "temperature", "temperature of 0.80"),
    "top_k": (lambda ids, logits: log_probs(ids, top(logits, 8)), "truncation", "top_k=8"),
    "no listed k": (lambda ids, logits: log_probs(ids, top(logits, 12)), "truncation", "dropped"),
    "greedy": (lambda ids, logits: torch.zeros(3, NEW), "truncation", "dropped"),
    "both": (lambda ids, logits: log_probs(ids, top(logits, 8) / 2), "temperature", "top_k=8"),
    "late": (lambda ids, logits: log_probs(ids, logits).roll(1, 1), "shift", "token before"),
    "early": (lambda ids, logits: F.pad(log_probs(ids, logits)[:, 1:], (0, 1)), "shift", "token after"),
    "late logits": (lambda ids, logits: log_probs(ids, logits.roll(-1, 1)), "shift", "too late"),
    "early logits": (lambda ids, logits: log_probs(ids, logits.roll(1, 1)), "shift", "too early"),
    "noise": (lambda ids, logits: log_probs(ids, logits + torch.randn_like(logits) / 2), None, "does not grow"),
    "drift": (
        lambda ids, logits: log_probs(ids, logits + torch.randn_like(logits) * torch.arange(NEW)[:, None] / NEW),
        None,
        "grows with the position",
    ),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_fault_gets_its_cause(model, fault):
    sampler, cause, words = FAULTS[fault]
    sequences, logits = sampled(model)
    rollout = compare_rollout(model, sequences, sampler(sequences, logits))
    assert (rollout.verdict, rollout.cause) == ("different", cause), rollout
    assert words in " ".join(str(rollout).split())
    with pytest.raises(PrecisionError, match="different"):
        rollout.check()


def test_padding_on_both_sides_and_a_function(model):
    sequences, logits = sampled(model)
    sampler = F.pad(log_probs(sequences, logits), (0, 2), value=-torch.inf)
    mask = F.pad(torch.ones_like(sequences), (3, 2))
    mask[1, -12:] = 0
    rollout = compare_rollout(lambda ids: model(ids).logits, F.pad(sequences, (3, 2)), sampler, attention_mask=mask)
    assert (rollout.verdict, rollout.tokens) == ("rounding", 3 * NEW - 10) and rollout.shares


def test_a_float32_trainer_allows_for_a_sampler_in_bfloat16(model):
    sequences, logits = sampled(model)
    trainer = copy.deepcopy(model).float()
    rollout = compare_rollout(trainer, sequences, log_probs(sequences, logits))
    assert (rollout.verdict, rollout.trainer_error) == ("rounding", 0) and "bfloat16" in str(rollout)
    exact = logits_of(trainer, sequences)
    assert compare_rollout(trainer, sequences, log_probs(sequences, exact)).expected_gap < 1e-4
    assert compare_rollout(trainer, sequences, log_probs(sequences, exact).to(BF16)).verdict == "rounding"
    assert compare_rollout(trainer, sequences, log_probs(sequences, exact / 0.99)).cause == "temperature"


def test_a_trainer_that_refuses_float32(model):
    def trainer(ids):
        logits = model(ids).logits
        assert logits.dtype == BF16
        return logits

    sequences, logits = sampled(model)
    rollout = compare_rollout(trainer, sequences, log_probs(sequences, logits))
    assert (rollout.verdict, rollout.trainer_error) == ("rounding", None) and "AssertionError" in rollout.not_checked[0]
    assert compare_rollout(trainer, sequences, log_probs(sequences, logits / 0.7)).cause == "temperature"


def test_a_long_sequences_logits_come_in_pieces(model):
    model.float()
    sequences, rows, bodies = torch.randint(96, (1, 400)), [], []
    sampler = log_probs(sequences, logits_of(model, sequences))
    model.lm_head.register_forward_hook(lambda module, args, result: rows.append(result.size(1)))
    model.model.norm.register_forward_hook(lambda *_: bodies.append(1))
    assert compare_rollout(model, sequences, sampler).gap < 1e-5
    assert max(rows) == 128 and len(bodies) == 2


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"log_probs": torch.ones(2, 3)}, "6 of the log_probs are positive"),
        ({"log_probs": torch.full((2, 3), torch.nan)}, "not finite"),
        ({"log_probs": -torch.ones(2, 9)}, "must be shorter"),
        ({"log_probs": -torch.ones(3, 3)}, "2 sequences, but log_probs for 3"),
        ({"log_probs": [[-1.0], [-1.0, -2.0]]}, "equal length"),
        ({"sequences": torch.ones(2, 8)}, "token ids"),
        ({"attention_mask": torch.ones(2, 3)}, "attention_mask has the shape"),
        ({"attention_mask": torch.zeros(2, 8)}, "leaves no token"),
        ({"temperature": 0}, "above 0"),
        ({"model": lambda ids: ids}, "must return logits"),
        ({"model": lambda ids: torch.zeros(1, 2, 96)}, "one sequence at a time"),
        ({"model": lambda ids: torch.zeros(1, 8, 4)}, "outside the model's 4 words"),
        ({"model": lambda ids: {}["key"]}, "the model raised KeyError"),
        ({"model": "gpt2"}, "a module or a function"),
    ],
)
def test_bad_input(model, change, message):
    arguments = {"model": model, "sequences": torch.full((2, 8), 5), "log_probs": -torch.ones(2, 3)} | change
    weights = list(model.parameters())
    with pytest.raises(PrecisionError, match=message):
        compare_rollout(**arguments)
    assert torch.is_grad_enabled()
    assert all(one is other for one, other in zip(weights, model.parameters(), strict=True))
