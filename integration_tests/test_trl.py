"""TRL's real trainers, on a tiny Llama."""

import pytest
import torch
import transformers
import trl
from datasets import Dataset
from tokenizers import Tokenizer, models, pre_tokenizers

from integration_tests.support import training_settings
from precision_hooks import PrecisionError, PrecisionGuard
from tests.support import BF16, FP32, finding, llama, reset_accelerate, rules, weights

pytestmark = pytest.mark.filterwarnings("ignore")
WORDS = ["<pad>", "<end>", *(f"w{number}" for number in range(46))]
PROMPTS = [f"w{n} w{n + 1} w{n + 2} " for n in range(8)]
ANSWERS = [f"w{n + 3} w{n + 4} w{n + 5}" for n in range(8)]


def tokenizer():
    words = Tokenizer(models.WordLevel({word: at for at, word in enumerate(WORDS)}, unk_token="<pad>"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    names = ["input_ids", "attention_mask"]
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=words, pad_token="<pad>", eos_token="<end>", model_input_names=names
    )


def reward(completions, **columns):
    return [float(text.count("1")) for text in completions]


def trainer_for(kind, net, *callbacks, **more):
    reset_accelerate()
    settings, columns = training_settings(bf16=True), {"prompt": PROMPTS}
    if kind == "SFT":
        columns["completion"] = ANSWERS
    elif kind == "DPO":
        columns |= {"chosen": ANSWERS, "rejected": ANSWERS[::-1]}
    else:  # with a beta, it has a reference model too
        settings |= {"num_generations": 2, "max_completion_length": 6, "beta": 0.04}
        more["reward_funcs"] = reward
    if kind == "DPO":
        more["ref_model"] = load()
    return getattr(trl, f"{kind}Trainer")(
        net,
        args=getattr(trl, f"{kind}Config")(**settings),
        train_dataset=Dataset.from_dict(columns),
        processing_class=tokenizer(),
        callbacks=list(callbacks),
        **more,
    )


@pytest.fixture(autouse=True)
def saved_model(clean_state):
    llama(pad_token_id=0, eos_token_id=1, bos_token_id=None, hidden_size=64, intermediate_size=64).save_pretrained(
        "tiny"
    )


def load(dtype=FP32, **settings):
    return transformers.AutoModelForCausalLM.from_pretrained("tiny", dtype=dtype, **settings)


@pytest.mark.parametrize("kind", ["SFT", "DPO", "GRPO"])
def test_a_sound_run_is_quiet_and_bit_equal(kind, capsys):
    def train(*callbacks):
        transformers.set_seed(0)
        trainer = trainer_for(kind, load(), *callbacks)
        trainer.train()
        return weights(trainer.model)

    guard = PrecisionGuard()
    guarded = train(guard)
    torch.testing.assert_close(guarded, train(), rtol=0, atol=0)
    assert not torch.equal(guarded["lm_head.weight"], load().lm_head.weight)
    assert (rules(guard.report), guard.report.not_checked) == ([], [])
    assert len(guard.report.models) == (1 if kind == "SFT" else 2)
    assert capsys.readouterr().err.count("precision_hooks: ") == 2


@pytest.mark.parametrize("kind", ["SFT", "DPO", "GRPO"])
def test_weights_that_were_loaded_in_bf16_are_stopped(kind):
    trainer = trainer_for(kind, load(BF16), guard := PrecisionGuard())
    with pytest.raises(PrecisionError, match=r"from_pretrained\(\.\.\., dtype=torch.float32\)"):
        trainer.train()
    assert finding(guard.report, "param-dtype").model == "LlamaForCausalLM" and trainer.state.global_step == 0


def test_the_fix_for_qlora_survives_the_constructor(capsys):
    """TRL casts the adapters of a quantized model to bfloat16."""
    pytest.importorskip("bitsandbytes")
    from peft import LoraConfig

    def train(guard):
        four_bits = transformers.BitsAndBytesConfig(
            load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_compute_dtype=BF16
        )
        net = load(BF16, quantization_config=four_bits, device_map="cpu")
        trainer_for("SFT", net, guard, peft_config=LoraConfig(r=4, target_modules=["q_proj", "v_proj"])).train()
        return guard.report

    with pytest.raises(PrecisionError) as stop:
        train(PrecisionGuard(fail_on="warning", severity={"emulated-precision": "off"}))
    assert "base nf4, adapters bf16" in stop.value.report.headline
    assert finding(stop.value.report, "param-dtype").fix.startswith("pass the guard keep_fp32=['lora_']")
    fixed = train(PrecisionGuard(keep_fp32=["lora_"]))
    assert rules(fixed) == [] and "base nf4, adapters fp32" in fixed.headline
