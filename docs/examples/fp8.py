"""One step of fine-tuning SmolLM2 in Accelerate's fp8. Run it under `precision-hooks run` or `compare`."""

import torch
from accelerate import Accelerator
from transformers import AutoModelForCausalLM, AutoTokenizer

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"
TEXT = "The quick brown fox jumps over the lazy dog, and then it goes home to sleep in the sun for the whole afternoon."

accelerator = Accelerator(mixed_precision="fp8")
model = AutoModelForCausalLM.from_pretrained(NAME, dtype=torch.float32)
model, optimizer = accelerator.prepare(model, torch.optim.SGD(model.parameters(), lr=1e-3))
tokens = AutoTokenizer.from_pretrained(NAME)(TEXT, return_tensors="pt").input_ids[:, :16].to(accelerator.device)
accelerator.backward(model(input_ids=tokens, labels=tokens).loss)
optimizer.step()
