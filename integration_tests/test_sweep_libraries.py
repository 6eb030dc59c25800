"""Figures of code that nobody here wrote, against the float32 run. `make test` runs a few, and `make sweep` all."""

import os

import peft
import pytest
import torch
import torch.nn.functional as F
import trl.trainer.utils

from integration_tests.fuzz.figures import nats, relative
from integration_tests.hub import SMOL, load
from integration_tests.test_trl import trainer_for
from precision_hooks import compare_to_float32, guard_model
from precision_hooks.float32 import run_in_float32
from tests.support import BF16, FP32, llama, rules, sentences

pytestmark = pytest.mark.filterwarnings("ignore")
IS_SWEEP = bool(os.environ.get("SWEEP"))
IDS = sentences(1)[0]
CONFIG = {"pad_token_id": 0, "eos_token_id": 1, "bos_token_id": None, "initializer_range": 0.2}


def some(names, few):
    return list(names) if IS_SWEEP else few


def mixed():
    return torch.autocast("cpu", BF16)


def assert_true_figures(net, step):
    """`step` returns a loss, and the logits if the model gives any."""
    weights = [weight for weight in net.parameters() if weight.requires_grad]

    def forward_and_backward():
        loss, logits = step()
        loss.backward()
        return None if logits is None else logits.detach()

    exact = run_in_float32(forward_and_backward, models=[net])
    with compare_to_float32(net) as comparison:
        with mixed():
            loss, logits = step()
        loss.backward()
    assert (comparison.findings, comparison.not_checked) == ([], [])
    reached = [weight for weight in weights if weight.grad is not None]
    gradient = torch.cat([weight.grad.double().flatten() for weight in reached])
    exact_gradient = torch.cat([exact.gradients[weight].double().flatten() for weight in reached])
    assert comparison.gradient_error == pytest.approx(relative(gradient, exact_gradient), rel=0.1)
    cosine = F.cosine_similarity(gradient, exact_gradient, 0).item()
    assert 1 - comparison.gradient_cosine == pytest.approx(1 - cosine, rel=0.2)
    if logits is not None:
        assert comparison.output_unit == "nats"
        assert comparison.output_error == pytest.approx(nats(logits, exact.output), rel=0.1)


TRL_LOSSES = {
    "SFT": ("SFT", {}),
    "SFT, dft": ("SFT", {"loss_type": "dft"}),
    **{f"DPO, {name}": ("DPO", {"loss_type": [name]}) for name in ("sigmoid", "ipo", "hinge", "robust", "apo_zero")},
    **{f"GRPO, {name}": ("GRPO", {"loss_type": name}) for name in ("grpo", "dapo", "dr_grpo", "cispo")},
}


@pytest.mark.parametrize("name", some(TRL_LOSSES, ["DPO, sigmoid"]))
def test_a_loss_of_trl(name, monkeypatch):
    kind, settings = TRL_LOSSES[name]
    config = getattr(trl, f"{kind}Config")
    monkeypatch.setattr(trl, f"{kind}Config", lambda **usual: config(**usual, **settings, gradient_checkpointing=False))
    llama(**CONFIG).save_pretrained("tiny")
    net = llama(**CONFIG)  # other weights than the reference model's, or the losses would start at a constant
    net.config.name_or_path = "tiny"
    trainer = trainer_for(kind, net)
    net.train()
    trainer.model_wrapped, trainer.current_gradient_accumulation_steps = net, 1
    batch = trainer._prepare_inputs(next(iter(trainer.get_train_dataloader())))
    if kind == "GRPO":
        batch["advantages"] = torch.tensor([1.0, -1.0])  # two samples may have got the same reward
    tokens = batch.get("num_items_in_batch", torch.tensor(8))
    assert_true_figures(net, lambda: (trainer.compute_loss(net, dict(batch), num_items_in_batch=tokens), None))


@pytest.mark.parametrize("name", some(["selective_log_softmax", "entropy_from_logits"], []))
def test_a_helper_of_trl(name):
    net, arguments = llama(**CONFIG), (IDS,) if name == "selective_log_softmax" else ()

    def step():
        logits = net(input_ids=IDS).logits
        return getattr(trl.trainer.utils, name)(logits.float(), *arguments).mean(), logits

    assert_true_figures(net, step)


TARGETS = {"target_modules": ["q_proj", "v_proj", "down_proj"]}
ADAPTERS = {
    "LoRA": lambda: peft.LoraConfig(r=4, init_lora_weights=False, **TARGETS),
    "LoRA with dropout": lambda: peft.LoraConfig(r=4, init_lora_weights=False, lora_dropout=0.1, **TARGETS),
    "DoRA": lambda: peft.LoraConfig(r=4, init_lora_weights=False, use_dora=True, **TARGETS),
    "IA3": lambda: peft.IA3Config(feedforward_modules=["down_proj"], **TARGETS),
    "LoHa": lambda: peft.LoHaConfig(r=4, init_weights=False, **TARGETS),
    "LoKr": lambda: peft.LoKrConfig(r=4, **TARGETS),
    "VeRA": lambda: peft.VeraConfig(r=4, init_weights=False, **TARGETS),
    "prefix tuning": lambda: peft.PrefixTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=4),
    "prompt tuning": lambda: peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=4),
}


@pytest.mark.parametrize("base", some([FP32, BF16], [BF16]), ids=str)
@pytest.mark.parametrize("name", some(ADAPTERS, ["DoRA"]))
def test_an_adapter_of_peft(name, base):
    net = peft.get_peft_model(llama(**CONFIG).to(base), ADAPTERS[name]()).train()

    def step():
        output = net(input_ids=IDS, labels=IDS)
        return output.loss, output.logits

    assert_true_figures(net, step)


def generate(net, prompt, tokens, *, forced=None, **settings):
    """The sequence, and each step's logits. The float32 run is `forced` to take the real run's tokens."""

    def force(ids, scores):
        return torch.full_like(scores, -torch.inf).scatter_(1, forced[:, ids.size(1), None], 0.0)

    output = net.generate(
        prompt,
        attention_mask=torch.ones_like(prompt),
        max_new_tokens=tokens,
        eos_token_id=[],
        pad_token_id=0,
        logits_processor=[] if forced is None else [force],
        return_dict_in_generate=True,
        output_logits=True,
        **{"do_sample": False, **settings},
    )
    return output.sequences, torch.stack(output.logits, 1)


GENERATIONS = {
    "greedy": {},
    "sampled": {"do_sample": True, "top_k": 8, "top_p": 0.9, "temperature": 0.8},
    "static cache": {"cache_implementation": "static", "disable_compile": True},
    "no cache": {"use_cache": False},
}


def assert_true_while_generating(net, prompt, settings):
    torch.manual_seed(1)
    unwatched, _ = generate(net, prompt, 100, **settings)
    torch.manual_seed(1)
    with guard_model(net) as guard:
        guarded, _ = generate(net, prompt, 100, **settings)
    torch.manual_seed(1)
    with compare_to_float32(net) as comparison:
        sequence, logits = generate(net, prompt, 100, **settings)
    assert torch.equal(unwatched, guarded) and torch.equal(unwatched, sequence) and logits.size(1) == 100
    assert (rules(guard.report), guard.report.not_checked, comparison.findings) == ([], [], [])
    vars(net).pop("_cache", None)  # `generate` would use its 16-bit static cache again
    exact = run_in_float32(lambda: generate(net, prompt, 100, forced=sequence, **settings)[1], models=[net])
    assert comparison.output_error == pytest.approx(nats(logits, exact.output), rel=0.1)


@pytest.mark.parametrize("name", some(GENERATIONS, ["sampled"]))
def test_a_hundred_tokens(name):
    assert_true_while_generating(llama(**CONFIG).to(BF16).eval(), IDS[:, :4], GENERATIONS[name])


@pytest.mark.hub
@pytest.mark.parametrize("name", some(["distilbert/distilgpt2", SMOL], []))
def test_a_hundred_tokens_of_a_pretrained_model(name):
    net = load("AutoModelForCausalLM", name, dtype=BF16).eval()
    assert_true_while_generating(net, torch.tensor([[504, 3575, 282, 4649]]), {})
