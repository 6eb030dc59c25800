"""One sentence through distilgpt2 in bf16-mixed. Run it under `precision-hooks compare` or `recommend`."""

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

TEXT = "The quick brown fox jumps over the lazy dog, and then it goes home to sleep in the sun for the whole afternoon."

model = AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2", dtype=torch.float32)
tokens = AutoTokenizer.from_pretrained("distilbert/distilgpt2")(TEXT, return_tensors="pt").input_ids
with torch.no_grad(), torch.autocast("cpu", torch.bfloat16):
    logits = model(tokens).logits
