"""A Llama in pure bf16, first as it is, then with its norms and rotary frequencies kept in float32."""

import lightning as L
import torch
from torch.utils.data import DataLoader
from transformers import LlamaConfig, LlamaForCausalLM

from precision_hooks import PrecisionGuard


class LanguageModel(L.LightningModule):
    def __init__(self):
        super().__init__()
        sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 1}
        self.llama = LlamaForCausalLM(LlamaConfig(vocab_size=64, **sizes))

    def training_step(self, ids):
        return self.llama(input_ids=ids, labels=ids).loss

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), lr=1e-3)


for keep in ([], ["norm", "inv_freq"]):
    module = LanguageModel()
    frequencies = module.llama.model.rotary_emb.inv_freq.clone()
    guard = PrecisionGuard(keep_fp32=keep)
    quiet = {
        "logger": False,
        "enable_checkpointing": False,
        "enable_progress_bar": False,
        "enable_model_summary": False,
    }
    trainer = L.Trainer(precision="bf16-true", callbacks=[guard], devices=1, max_epochs=1, **quiet)
    trainer.fit(module, DataLoader(torch.randint(64, (20, 16)), batch_size=4))

    moved = (module.llama.model.norm.weight != 1).float().mean()
    is_exact = torch.equal(module.llama.model.rotary_emb.inv_freq.float(), frequencies)
    print(f"keep_fp32={keep}: {moved:.0%} of the norm's weights moved; exact frequencies: {is_exact}")
