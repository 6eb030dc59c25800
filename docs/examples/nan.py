"""A float16 run whose loss turns NaN once the inputs grow. Run it under `precision-hooks run`."""

import torch
from torch import nn


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.query, self.key = nn.Linear(32, 32), nn.Linear(32, 32)

    def forward(self, x):
        scores = self.query(x) @ self.key(x).mT
        return (scores / 32**0.5).softmax(-1) @ x


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.attention, self.norm, self.head = Attention(), nn.LayerNorm(32), nn.Linear(32, 1)

    def forward(self, x):
        return self.head(self.norm(self.attention(x)))


torch.manual_seed(0)
device = "cuda" if torch.cuda.is_available() else "cpu"
model = Model().to(device)
optimizer, scaler = torch.optim.AdamW(model.parameters()), torch.amp.GradScaler(device, init_scale=1024)
for step in range(1, 61):
    x = torch.randn(8, 16, 32, device=device) * (1 if step < 40 else 200)  # a shard that nobody normalised
    with torch.autocast(device, torch.float16):
        loss = (model(x).float() - 1).square().mean()
    scaler.scale(loss).backward()
    scaler.step(optimizer)
    scaler.update()
    optimizer.zero_grad()
print(f"final loss {loss:.3f}")
