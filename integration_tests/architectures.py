"""Tiny models of many architectures with random weights, each with a loss."""

import torch
import transformers

_CAUSAL = """bart bloom codegen cohere deepseek_v3 falcon falcon_mamba gemma gemma2 gemma3_text glm4 gpt2 gpt_bigcode
gpt_neox gpt_oss gptj granite granitemoe jamba llama mamba mamba2 mistral mixtral mpt olmo2 olmoe opt phi phi3 qwen2
qwen2_moe qwen3 qwen3_moe rwkv stablelm starcoder2 xglm"""
_MASKED = "albert bert deberta-v2 distilbert electra modernbert roberta"
NAMES = [*_CAUSAL.split(), *_MASKED.split(), "t5", "vit", "convnext", "unet"]

_SIZES = {
    96: "vocab_size",
    32: """hidden_size intermediate_size moe_intermediate_size shared_expert_intermediate_size embedding_size d_model
        d_ff n_embd hidden_dim ffn_dim ffn_hidden_size decoder_ffn_dim encoder_ffn_dim word_embed_proj_dim
        attention_hidden_size image_size""",
    16: "head_dim d_kv kv_lora_rank q_lora_rank v_head_dim",
    8: "rotary_dim qk_rope_head_dim qk_nope_head_dim patch_size state_size chunk_size",
    4: "num_experts num_local_experts n_routed_experts",
    2: """num_hidden_layers num_layers num_decoder_layers decoder_layers encoder_layers num_attention_heads
        num_key_value_heads decoder_attention_heads num_experts_per_tok""",
    1: "n_group topk_group first_k_dense_replace n_groups bos_token_id eos_token_id",
    0: "pad_token_id",
}
_SPECIAL = {
    "deepseek_v3": {"head_dim": 8},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1, "use_mamba_kernels": False},
    "mamba2": {"num_heads": 4},
    "t5": {"decoder_start_token_id": 0},
    "convnext": {"hidden_sizes": [8, 16], "depths": [1, 1], "num_stages": 2, "out_features": None, "out_indices": None},
}


def tiny(name, **settings):
    """The model, and a function of it that gives a loss."""
    if name == "unet":
        return _unet()
    default = transformers.AutoConfig.for_model(name)
    known, aliases = default.to_dict(), default.attribute_map
    sizes = {aliases.get(key, key): size for size, keys in _SIZES.items() for key in keys.split()}
    sizes = {key: size for key, size in sizes.items() if key in known} | _SPECIAL.get(name, {})
    config = transformers.AutoConfig.for_model(name, **sizes)
    if name in ("vit", "convnext"):
        images, labels = torch.randn(4, 3, 32, 32), torch.tensor([0, 1, 1, 0])
        model = transformers.AutoModelForImageClassification.from_config(config, **settings)
        return model, lambda net: net(pixel_values=images.to(net.device, net.dtype), labels=labels.to(net.device)).loss
    kind = "Seq2SeqLM" if name == "t5" else "MaskedLM" if name in _MASKED.split() else "CausalLM"
    ids, mask = torch.randint(2, 96, (2, 12)), torch.ones(2, 12, dtype=torch.long)
    mask[0, :3] = 0
    batch = {"input_ids": ids, "attention_mask": mask, "labels": ids.masked_fill(mask == 0, -100)}
    model = getattr(transformers, f"AutoModelFor{kind}").from_config(config, **settings)
    return model, lambda net: net(**{key: value.to(net.device) for key, value in batch.items()}).loss


def _unet():
    from diffusers import UNet2DModel

    blocks = {"down_block_types": ("DownBlock2D", "AttnDownBlock2D"), "up_block_types": ("AttnUpBlock2D", "UpBlock2D")}
    model = UNet2DModel(8, block_out_channels=(8, 16), layers_per_block=1, norm_num_groups=4, **blocks)
    images, noise, times = torch.randn(2, 3, 8, 8), torch.randn(2, 3, 8, 8), torch.tensor([37, 981])

    def loss(net):
        guess = net(images.to(net.device, net.dtype), times.to(net.device)).sample
        return (guess.float() - noise.to(net.device)).square().mean()

    return model, loss
