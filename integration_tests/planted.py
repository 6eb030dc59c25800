"""One small language model, with faults that can be planted in it. Each faulty line ends in the fault's name."""

from pathlib import Path
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import nn

from tests.support import BF16, FP16

WIDTH, WORDS, LENGTH = 16, 1024, 288


class Fault(NamedTuple):
    rule: str
    module: str
    dtype: torch.dtype = BF16


FAULTS = {
    "positions": Fault("integers-rounded", "positions"),
    "moments": Fault("amplified-rounding", "blocks.0.norm"),
    "overflow": Fault("hidden-overflow", "blocks.0.mlp", FP16),
    "logarithm": Fault("non-finite", "blocks.0.mlp"),
    "slope": Fault("non-finite", "blocks.1.mlp"),
    "loss": Fault("low-precision-loss", "scorer"),
}


def line_of(fault):
    (number,) = [
        at for at, text in enumerate(Path(__file__).read_text().splitlines(), 1) if text.endswith(f"# {fault}")
    ]
    return f"at {__file__}:{number}"


class Part(nn.Module):
    def __init__(self, fault):
        super().__init__()
        self.fault = fault


class Positions(Part):
    def forward(self, x):
        places, rates = torch.arange(x.size(1), device=x.device).float(), torch.logspace(0, -3, WIDTH, device=x.device)
        if self.fault == "positions":
            angles = places[:, None].repeat(1, 2).to(BF16) @ (rates / 2).repeat(2, 1).to(BF16)  # positions
        else:
            angles = places[:, None] * rates
        return x + angles.sin().to(x.dtype)


class Norm(Part):
    def __init__(self, fault):
        super().__init__(fault)
        self.mix = nn.Linear(WIDTH, WIDTH)
        nn.init.constant_(self.mix.bias, 200.0 if fault == "moments" else 0.0)

    def forward(self, x):
        x = self.mix(x).float()
        return F.layer_norm(x, (WIDTH,))  # moments


class Mlp(Part):
    def __init__(self, fault):
        super().__init__(fault)
        self.up, self.down = nn.Linear(WIDTH, 2 * WIDTH), nn.Linear(2 * WIDTH, WIDTH)

    def forward(self, x):
        x = self.up(x.to(self.up.weight.dtype))
        if self.fault == "overflow":
            energy = (200 * x) @ (200 * x).mT  # overflow
            x = x + (energy.nan_to_num(0, 0, 0) / 1e5) @ x / LENGTH
        if self.fault == "logarithm":
            x = x.log()  # logarithm
        if self.fault == "slope":
            x = x + (x - x).sqrt()  # slope
        return self.down(F.gelu(x))


class Block(nn.Module):
    def __init__(self, fault, dropout):
        super().__init__()
        self.norm, self.mlp, self.dropout = Norm(fault), Mlp(fault), nn.Dropout(dropout)

    def forward(self, x):
        return x + self.dropout(self.mlp(self.norm(x)))


class Scorer(Part):
    def forward(self, logits, words):
        chances = (logits if self.fault == "loss" else logits.float()).log_softmax(-1)  # loss
        return -chances.gather(-1, words[..., None]).float().mean()


class Planted(nn.Module):
    """It returns its loss."""

    def __init__(self, fault=None, dropout=0.0):
        super().__init__()
        self.embed, self.positions = nn.Embedding(WORDS, WIDTH), Positions(fault)
        self.blocks = nn.ModuleList(Block(fault, dropout) for _ in range(2))
        self.head, self.scorer = nn.Linear(WIDTH, WORDS), Scorer(fault)

    def forward(self, words):
        x = self.positions(self.embed(words))
        for block in self.blocks:
            x = block(x)
        return self.scorer(self.head(x[:, -8:]), words[:, -8:])


def words(steps, length=LENGTH):
    return [torch.randint(WORDS, (1, length), generator=torch.Generator().manual_seed(5))] * steps


def own_loss(net, batch):
    return net(batch)
