"""A mixture of experts under FSDP2. Its router's logits share a large offset, which bfloat16 cannot afford."""

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard


class Experts(nn.Module):
    def __init__(self):
        super().__init__()
        self.router = nn.Sequential(nn.Linear(32, 8), nn.Softmax(-1))
        self.experts = nn.ModuleList(nn.Linear(32, 32) for _ in range(8))
        nn.init.constant_(self.router[0].bias, 200.0)

    def forward(self, x):
        weights, picks = self.router(x).topk(2)
        results = torch.stack([expert(x) for expert in self.experts], 1)
        return x + (weights[..., None] * results.take_along_dim(picks[..., None], 1)).sum(1)


dist.init_process_group()
torch.manual_seed(0)
model = nn.Sequential(nn.Linear(8, 32), Experts(), Experts(), nn.Linear(32, 1))
for unit in (model[1], model[2], model):
    fully_shard(unit, mp_policy=MixedPrecisionPolicy(torch.bfloat16, torch.float32))
optimizer = torch.optim.AdamW(model.parameters())
for x in torch.randn(5, 64, 8):
    (model(x).float() - x[:, :1]).square().mean().backward()
    optimizer.step()
    optimizer.zero_grad()
dist.destroy_process_group()
