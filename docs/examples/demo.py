"""A real training run that the guard stops, the same run with the printed fix, and a comparison with float32."""

import logging
import warnings

import lightning as L
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from precision_hooks import PrecisionError, PrecisionGuard, compare_to_float32


class Regression(L.LightningModule):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def training_step(self, batch):
        x, y = batch
        return nn.functional.mse_loss(self.model(x).float(), y)

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), lr=1e-5)


def load_pretrained():
    """Like most checkpoints today, this one is in bfloat16."""
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(16, 64), nn.LayerNorm(64), nn.GELU(), nn.Linear(64, 1)).bfloat16()


def train(model, callbacks):
    x = torch.randn(640, 16)
    before = nn.utils.parameters_to_vector(model.parameters()).detach()
    quiet = {
        "logger": False,
        "enable_checkpointing": False,
        "enable_progress_bar": False,
        "enable_model_summary": False,
    }
    trainer = L.Trainer(precision="bf16-mixed", callbacks=callbacks, devices=1, max_epochs=1, **quiet)
    trainer.fit(Regression(model), DataLoader(TensorDataset(x, x[:, :1]), batch_size=32))
    moved = (nn.utils.parameters_to_vector(model.parameters()) != before).float().mean()
    print(f"After {trainer.global_step} steps, {moved:.0%} of the weights have moved.", flush=True)


def compare(model):
    x = torch.randn(32, 16)
    with compare_to_float32(model) as comparison:
        with torch.autocast("cpu", torch.bfloat16):
            loss = Regression(model).training_step((x, x[:, :1]))
        loss.backward()
    print(comparison)


if __name__ == "__main__":
    logging.disable(logging.INFO)
    warnings.filterwarnings("ignore", module="lightning")

    print("1. Without the guard, nothing complains.", flush=True)
    train(load_pretrained(), callbacks=[])

    print("\n2. With the guard, the run stops before step 1.", flush=True)
    try:
        train(load_pretrained(), callbacks=[PrecisionGuard()])
    except PrecisionError as error:
        print(error)

    print("\n3. With the fix that it printed.", flush=True)
    train(load_pretrained().to(torch.float32), callbacks=[PrecisionGuard()])

    print("\n4. How far is the fixed run from float32?", flush=True)
    compare(load_pretrained().to(torch.float32))
