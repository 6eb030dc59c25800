"""A pure bf16 classifier whose loss runs in float32, by an op list and with no change to the loop."""

from pathlib import Path

import torch
from accelerate import Accelerator
from torch import nn

from precision_hooks import guard_accelerator

accelerator = Accelerator()
model = nn.Linear(16, 2048).bfloat16()

with guard_accelerator(
    accelerator, fp32_ops=Path(__file__).with_name("fp32_ops.txt"), low_precision_ops="linear"
) as guard:
    model, optimizer = accelerator.prepare(model, torch.optim.AdamW(model.parameters(), lr=1e-2))
    for _ in range(5):
        x, labels = torch.randn(8, 16, device=accelerator.device), torch.arange(8, device=accelerator.device)
        loss = nn.functional.cross_entropy(model(x) / 2, labels)
        accelerator.backward(loss)
        optimizer.step()
        optimizer.zero_grad()

print(f"the loss is {loss.dtype}; casts: {guard.report.op_casts}")
