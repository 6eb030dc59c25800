"""One step of GRPO with a sampler of our own."""

import copy

import torch
from datasets import Dataset
from transformers import AutoModelForCausalLM, AutoTokenizer, set_seed
from trl import GRPOConfig, GRPOTrainer

from precision_hooks import compare_rollout

NAME, NEW_TOKENS = "distilbert/distilgpt2", 24
set_seed(0)
model, tokenizer = AutoModelForCausalLM.from_pretrained(NAME), AutoTokenizer.from_pretrained(NAME, padding_side="left")
tokenizer.pad_token = tokenizer.eos_token
engine = copy.deepcopy(model).bfloat16().eval()  # it stands for vLLM or SGLang


def rollout(prompts, trainer):
    batch = tokenizer(prompts, padding=True, return_tensors="pt")
    settings = {"do_sample": True, "top_k": 20, "max_new_tokens": NEW_TOKENS, "eos_token_id": None}
    done = engine.generate(**batch, **settings, return_dict_in_generate=True, output_scores=True, output_logits=True)
    completions = done.sequences[:, -NEW_TOKENS:]
    mask = torch.cat([batch.attention_mask, torch.ones_like(completions)], 1)

    for scores in (done.scores, done.logits):  # after top-k, and before it
        log_probs = torch.stack(scores, 1).float().log_softmax(-1).gather(-1, completions[..., None])[..., 0]
        print(compare_rollout(trainer.model, done.sequences, log_probs, attention_mask=mask))

    prompt_ids = tokenizer(prompts).input_ids
    return {"prompt_ids": prompt_ids, "completion_ids": completions.tolist(), "logprobs": log_probs.tolist()}


config = GRPOConfig(
    bf16=True,
    use_cpu=True,
    max_steps=1,
    per_device_train_batch_size=4,
    num_generations=2,
    disable_dropout=True,
    disable_tqdm=True,
    save_strategy="no",
    report_to="none",
)
GRPOTrainer(
    model,
    reward_funcs=lambda completions, **_: [-float(len(text)) for text in completions],
    args=config,
    train_dataset=Dataset.from_dict({"prompt": ["It was a bright cold day in April, and", "Once upon a time"]}),
    processing_class=tokenizer,
    rollout_func=rollout,
).train()
