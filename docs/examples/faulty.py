"""A small model whose norm takes the variance from two moments. Run it under `precision-hooks compare`."""

import torch
from torch import nn


class Norm(nn.Module):
    def forward(self, x):
        mean = x.mean(-1, keepdim=True)
        variance = (x * x).mean(-1, keepdim=True) - mean * mean
        return (x - mean) / (variance.abs() + 1e-3).sqrt()


class Block(nn.Module):
    def __init__(self, offset):
        super().__init__()
        self.up, self.norm, self.down = nn.Linear(32, 64), Norm(), nn.Linear(64, 32)
        nn.init.constant_(self.up.bias, offset)

    def forward(self, x):
        return x + self.down(self.norm(self.up(x)).relu())


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.blocks = nn.Sequential(*(Block(offset) for offset in (0, 0, 1, 8, 1, 0)))
        self.head = nn.Linear(32, 1)

    def forward(self, x):
        return self.head(self.blocks(x))


torch.manual_seed(0)
model = Model()
optimizer = torch.optim.AdamW(model.parameters())
for x in torch.randn(100, 64, 32):
    with torch.autocast("cpu", torch.bfloat16):
        loss = (model(x).float() - x[:, :1]).square().mean()
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
