"""A float16 run whose loss turns NaN after hundreds of sound steps. Run it under `precision-hooks run`."""

import torch
from torch import nn


class Encoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.project, self.norm = nn.Linear(32, 32), nn.LayerNorm(32)
        nn.init.normal_(self.project.weight, std=0.5)

    def forward(self, x):
        return self.norm(self.project(x))


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder, self.head = Encoder(), nn.Linear(32, 1)

    def forward(self, x):
        return self.head(self.encoder(x))


torch.manual_seed(0)
device = "cuda" if torch.cuda.is_available() else "cpu"
model = Model().to(device)
optimizer, scaler = torch.optim.AdamW(model.parameters()), torch.amp.GradScaler(device, init_scale=1024)
for step in range(1, 481):
    x = torch.randn(64, 32, device=device) * 1.02**step  # a feature that keeps growing, and that nobody normalised
    with torch.autocast(device, torch.float16):
        loss = (model(x).float() - x[:, :1].sign()).square().mean()
    scaler.scale(loss).backward()
    scaler.step(optimizer)
    scaler.update()
    optimizer.zero_grad()
print(f"final loss {loss:.3f}")
