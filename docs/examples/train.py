"""An ordinary Accelerate script that knows nothing of the guard.

accelerate launch --mixed_precision bf16 -m precision_hooks run --config precision.yaml train.py --dtype bfloat16
"""

import argparse

import torch
from accelerate import Accelerator
from torch import nn

parser = argparse.ArgumentParser()
parser.add_argument("--dtype", default="float32", help="of the weights")
dtype = getattr(torch, parser.parse_args().dtype)

accelerator = Accelerator()
model = nn.Sequential(nn.Linear(16, 64), nn.GELU(), nn.Linear(64, 1)).to(dtype)
model, optimizer = accelerator.prepare(model, torch.optim.AdamW(model.parameters(), lr=1e-3))

for _ in range(20):
    x = torch.randn(32, 16, device=accelerator.device)
    loss = nn.functional.mse_loss(model(x), x[:, :1])
    accelerator.backward(loss)
    optimizer.step()
    optimizer.zero_grad()
accelerator.print(f"final loss {loss:.3f}")
