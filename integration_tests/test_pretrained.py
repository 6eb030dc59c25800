"""Real checkpoints, by name. Sequences are short, since bf16 may be emulated here."""

import functools
import re
import textwrap
from pathlib import Path

import pytest
import torch
import transformers

from integration_tests.hub import SMOL, download, load
from integration_tests.support import Task, fit, launch, loader, loop, our_lines, trainer_with
from precision_hooks import PrecisionError, PrecisionGuard, compare_to_float32, validate_param_dtypes
from tests.support import BF16, FP32, adamw, finding, language_loss, rules, sentences, unmoved, weights

pytestmark = pytest.mark.hub
# Before version 5, transformers loaded float32 unless told to follow the checkpoint.
AS_SAVED = {"dtype": "auto"} if int(transformers.__version__.split(".")[0]) < 5 else {}
IDS = [torch.tensor([[504, 3575, 282, 4649, 314, 7042]])]


def smol(**settings):
    return load("AutoModelForCausalLM", SMOL, **{**AS_SAVED, **settings})


def test_the_default_load_is_stopped_and_the_printed_fix_trains(capsys):
    net = smol()
    with pytest.raises(ValueError, match="272 parameters are bfloat16, expected float32"):
        validate_param_dtypes(net, FP32)
    with pytest.raises(PrecisionError, match=r"from_pretrained\(\.\.\., dtype=torch.float32\)") as caught:
        trainer_with(PrecisionGuard(), precision="bf16-mixed").fit(Task(net, language_loss), loader(IDS))
    assert "net.model.layers.{0..29}.mlp.{gate,up,down}_proj.weight" in str(caught.value)
    net = smol(dtype=FP32)
    before = weights(net)
    report = fit(Task(net, language_loss, adamw(1e-5)), IDS * 2, precision="bf16-mixed")
    assert (rules(report), report.not_checked) == ([], []) and unmoved(before, net) < 0.01
    assert capsys.readouterr().err.count("precision_hooks: ") == 2


SCRIPTS = {
    "loop": """
        accelerator = accelerate.Accelerator()
        model, optimizer = accelerator.prepare(model, torch.optim.AdamW(model.parameters(), lr=1e-5))
        accelerator.backward(model(input_ids=ids, labels=ids).loss)
        optimizer.step()
    """,
    "trainer": """
        arguments = transformers.TrainingArguments("out", max_steps=1, use_cpu=True, report_to=[], save_strategy="no")
        transformers.Trainer(model, arguments, train_dataset=[{"input_ids": ids[0], "labels": ids[0]}]).train()
    """,
}


@pytest.mark.parametrize("kind", SCRIPTS)
def test_under_accelerate_launch(kind):
    download(SMOL)
    Path("train.py").write_text(
        "import sys, torch, accelerate, transformers\n"
        f"settings = {{'dtype': torch.float32}} if sys.argv[1:] else {AS_SAVED}\n"
        f"model = transformers.AutoModelForCausalLM.from_pretrained({SMOL!r}, **settings)\n"
        f"ids = torch.tensor({IDS[0].tolist()})\n{textwrap.dedent(SCRIPTS[kind])}\nprint('trained')"
    )
    stopped, fixed = launch("train.py"), launch("train.py", "fixed")
    assert stopped.returncode == 1 and "272 trainable parameters are bfloat16" in stopped.stderr
    assert "dtype=torch.float32" in stopped.stderr and "trained" not in stopped.stdout
    assert fixed.returncode == 0 and "trained" in fixed.stdout and len(our_lines(fixed)) == 2, fixed.stderr
    assert set(re.findall(r"warning\[(.*?)\]", fixed.stderr)) <= {"emulated-precision"}


@pytest.mark.parametrize("rate", [1e-5, 2e-4])
def test_the_share_of_lost_updates_is_that_of_a_true_float32_step(rate):
    found = finding(loop(smol(), IDS, loss=language_loss, optimizer=adamw(rate)).report, "lost-updates")
    net = smol(dtype=FP32)
    before = weights(net)
    loop(net, IDS, loss=language_loss, optimizer=adamw(rate), options=False)
    lost = total = 0.0
    for name, after in net.named_parameters():
        if name in found.names:
            size = (after.detach() - before[name]).abs().double()
            lost += (size * (after.to(BF16) == before[name].to(BF16))).sum().item()
            total += size.sum().item()
    print(f"estimated {found.message}; true {lost / total:.1%}")
    assert abs(int(found.message.partition("%")[0]) - 100 * lost / total) < 5


def with_lora():
    from peft import LoraConfig, get_peft_model

    return get_peft_model(smol(), LoraConfig(r=4, target_modules=["q_proj", "v_proj"]))


def short_whisper():
    """Its encoder wants 30 seconds of sound, unless its table of positions is cut."""
    net = load("WhisperForConditionalGeneration", "openai/whisper-tiny", dtype=FP32)
    net.config.max_source_positions = 20
    positions = net.model.encoder.embed_positions
    net.model.encoder.embed_positions = torch.nn.Embedding.from_pretrained(positions.weight[:20])
    return net


LABELS = sentences(1, vocabulary=1000)[0][:1, :6]
FINE_TUNES = {
    "distilgpt2": (
        lambda: load("AutoModelForCausalLM", "distilbert/distilgpt2"),
        {"input_ids": LABELS, "labels": LABELS},
    ),
    "t5-small": (lambda: load("AutoModelForSeq2SeqLM", "google-t5/t5-small"), {"input_ids": LABELS, "labels": LABELS}),
    "resnet-50": (
        lambda: load("AutoModelForImageClassification", "microsoft/resnet-50"),
        {"pixel_values": torch.linspace(-1, 1, 2 * 3 * 32 * 32).view(2, 3, 32, 32), "labels": torch.tensor([1, 2])},
    ),
    "whisper-tiny": (
        short_whisper,
        {"input_features": torch.linspace(-1, 1, 80 * 40).view(1, 80, 40), "labels": LABELS},
    ),
    "smollm2-lora": (with_lora, {"input_ids": IDS[0], "labels": IDS[0]}),
}


@pytest.mark.parametrize("name", FINE_TUNES)
def test_a_sound_fine_tune_has_no_finding(name):
    make, batch = FINE_TUNES[name]
    task = Task(make(), lambda net, inputs: net(**inputs).loss, adamw(1e-4))
    report = fit(task, [batch] * 4, precision="bf16-mixed")
    assert (rules(report), report.not_checked) == ([], []) and torch.tensor(task.losses).isfinite().all()


def test_the_light_shadow_finds_rotary_angles_under_autocast_at_2048_tokens():
    """SmolLM2 is cut to one frozen layer and a head of 64 tokens, since bf16 may be emulated here."""

    def angles_under_autocast(x, position_ids):
        angles = (net.model.rotary_emb.inv_freq[None, :, None] @ position_ids[:, None].float()).mT.float()
        angles = torch.cat([angles, angles], -1)
        return angles.cos(), angles.sin()

    net = smol(dtype=FP32, num_hidden_layers=1).requires_grad_(False)
    net.model.rotary_emb.forward, net.lm_head = angles_under_autocast, torch.nn.Linear(576, 64)
    ids = torch.randint(49152, (1, 2048))
    loss = lambda net, ids: torch.nn.functional.cross_entropy(net(ids).logits[0], ids[0] % 64)  # noqa: E731
    report = loop(net, [ids], "bf16", loss=loss, options={"severity": {"integers-rounded": "off"}}).report
    found = finding(report, "amplified-rounding")
    assert found.names == ("model.rotary_emb",) and found.message.startswith("cos in") and report.not_checked == []
    assert "fp32_modules=['rotary_emb']" in found.fix


@pytest.mark.parametrize("name", ["distilbert/distilgpt2", SMOL])
def test_a_modules_error_is_that_against_a_true_float32_run(name):
    def outputs():
        seen = {}

        def keep(key, module, inputs, output):
            seen[key] = output if isinstance(output, torch.Tensor) else output[0]

        hooks = [module.register_forward_hook(functools.partial(keep, key)) for key, module in net.named_modules()]
        net(IDS[0])
        for hook in hooks:
            hook.remove()
        return seen

    net = load("AutoModelForCausalLM", name, dtype=FP32).eval().requires_grad_(False)
    exact = outputs()
    with compare_to_float32(net) as comparison, torch.autocast("cpu"):
        real = outputs()
    true = {key: ((real[key].float() - value).norm() / value.norm()).item() for key, value in exact.items()}
    reported = {key: module.error for key, module in comparison.modules.items()}
    gap = max(abs(reported[key] / error - 1) for key, error in true.items() if error)
    print(f"{name}: {len(true)} modules, errors up to {max(true.values()):.1%}, reported within {gap:.2%} of that")
    assert reported == pytest.approx(true, rel=0.25) and comparison.findings == []
