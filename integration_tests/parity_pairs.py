"""Pairs of implementations: sound ones for any architecture, and planted bugs of the kinds that people report."""

import copy
import types

import torch
import torch.nn.functional as F
from torch import nn
from transformers.models.llama import modeling_llama

from integration_tests.architectures import tiny

IDS = torch.randint(2, 96, (2, 12), generator=torch.Generator().manual_seed(0))
PADS = 3


def model_of(name, dtype=torch.bfloat16, **settings):
    """Its weights are spread out as trained ones are: initial ones and zeros would hide many bugs."""
    torch.manual_seed(0)
    model = tiny(name, **settings)[0].eval()
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.add_(torch.randn_like(parameter), alpha=0.1)
    return model.to(dtype)


def logits(model):
    return lambda ids: model(ids).logits


def in_pieces(model, sizes=(7, 3, 1, 1), shift=0):
    def decode(ids):
        pieces, state, start = [], {}, 0
        for piece in ids.split(sizes, 1):
            positions = {"position_ids": torch.arange(start, start + piece.size(1))[None] + shift} if shift else {}
            result = model(piece, use_cache=True, **state, **(positions if start else {}))
            state = {key: value for key, value in result.items() if key != "logits"}
            pieces.append(result.logits)
            start += piece.size(1)
        return torch.cat(pieces, 1)

    return decode


def eager_and_fused(name):
    mask = torch.ones_like(IDS)
    mask[0, :PADS] = 0
    models = [model_of(name, attn_implementation=kind) for kind in ("eager", "sdpa")]
    return *models, (IDS,), {"attention_mask": mask}


def whole_and_cached(name):
    model = model_of(name)
    sizes = (9, 1, 1, 1) if "mamba" in name or name == "jamba" else (7, 3, 1, 1)
    return logits(model), torch.no_grad()(in_pieces(model, sizes)), (IDS,)


def unpadded_and_padded(name):
    model = model_of(name)
    is_left = "CausalLM" in type(model).__name__ and any("rotary" in each for each, _ in model.named_modules())
    sides = (PADS, 0) if is_left else (0, PADS)  # rotary positions may all be shifted alike

    def padded(ids):
        result = model(F.pad(ids, sides), attention_mask=F.pad(torch.ones_like(ids), sides)).logits
        return result[:, PADS:] if is_left else result[:, :-PADS]

    return logits(model), padded, (IDS,)


def eager_and_compiled(name, backend="inductor"):
    model = model_of(name)
    return model, torch.compile(model, backend=backend), (IDS,)


BUGS = {}
LAYER = "model.layers.1"


def bug(where, first, architecture="llama"):
    """The function changes a copy of the model, or returns what to call in its place."""

    def register(plant):
        def make():
            reference = model_of(architecture)
            candidate = copy.deepcopy(reference)
            with torch.no_grad():
                other = plant(candidate)
            return logits(reference), other or logits(candidate), (IDS,)

        BUGS[plant.__name__] = make, where, first
        return plant

    return register


def replace_forward(module, forward):
    module.forward = types.MethodType(forward, module)


def attention_with(model, *, rotate=modeling_llama.apply_rotary_pos_emb, after=lambda q, k, v: (q, k, v), **settings):
    def forward(self, hidden_states, position_embeddings, **_):
        shape = (*hidden_states.shape[:2], -1, self.head_dim)
        q, k, v = (each(hidden_states).view(shape).transpose(1, 2) for each in (self.q_proj, self.k_proj, self.v_proj))
        mixed = F.scaled_dot_product_attention(
            *after(*rotate(q, k, *position_embeddings), v), **{"is_causal": True} | settings
        )
        return self.o_proj(mixed.transpose(1, 2).flatten(2)), None

    replace_forward(model.model.layers[1].self_attn, forward)


def with_backward(function, backward):
    class Kernel(torch.autograd.Function):
        @staticmethod
        def forward(ctx, *inputs):
            ctx.save_for_backward(*inputs)
            return function(*inputs)

        @staticmethod
        def backward(ctx, gradient):
            return backward(gradient, *ctx.saved_tensors)

    return Kernel.apply


def rms_norm(x, weight):
    return weight * (x.float() * torch.rsqrt(x.float().square().mean(-1, keepdim=True) + 1e-6)).to(x.dtype)


def true_gradients(function, gradient, *inputs):
    with torch.enable_grad():
        inputs = [each.detach().requires_grad_() for each in inputs]
        return torch.autograd.grad(function(*inputs), inputs, gradient)


@bug("forward", "model.layers.0.input_layernorm")
def every_epsilon(model):
    for module in model.modules():
        if isinstance(module, modeling_llama.LlamaRMSNorm):
            module.variance_epsilon = 1e-5


@bug("forward", f"{LAYER}.post_attention_layernorm")
def one_epsilon(model):
    model.model.layers[1].post_attention_layernorm.variance_epsilon = 1e-4


@bug("forward", "bert.encoder.layer.1.intermediate.intermediate_act_fn", "bert")
def approximate_gelu(model):
    model.bert.encoder.layer[1].intermediate.intermediate_act_fn = nn.GELU("tanh")


@bug("forward", f"{LAYER}.mlp")
def gate_and_up_swapped(model):
    replace_forward(model.model.layers[1].mlp, lambda m, x: m.down_proj(F.silu(m.up_proj(x)) * m.gate_proj(x)))


@bug("forward", f"{LAYER}.self_attn")
def attention_scale(model):
    attention_with(model, scale=32**-0.5)


@bug("forward", f"{LAYER}.self_attn")
def no_causal_mask(model):
    attention_with(model, is_causal=False)


@bug("forward", f"{LAYER}.self_attn")
def window_one_too_short(model):
    attention_with(model, is_causal=False, attn_mask=torch.ones(12, 12, dtype=torch.bool).tril().triu(-10))


@bug("forward", f"{LAYER}.self_attn")
def interleaved_rotation(model):
    def rotate(q, k, cos, sin):
        return (x * cos + torch.stack([-x[..., 1::2], x[..., ::2]], -1).flatten(-2) * sin for x in (q, k))

    attention_with(model, rotate=rotate)


@bug("forward", f"{LAYER}.self_attn")
def dropout_left_on(model):
    attention_with(model, dropout_p=0.1)


@bug("forward", "model.layers.0.self_attn")
def decoded_positions_off_by_one(model):
    return torch.no_grad()(in_pieces(model, shift=1))


@bug("forward", "transformer.wpe", "gpt2")
def learned_positions_off_by_one(model):
    return torch.no_grad()(in_pieces(model, shift=1))


@bug("forward", f"{LAYER}.mlp.act_fn")
def wrong_activation_while_decoding(model):
    replace_forward(model.model.layers[1].mlp.act_fn, lambda _, x: F.silu(x) if x.size(1) > 1 else F.gelu(x))
    return torch.no_grad()(in_pieces(model))


@bug("forward", f"{LAYER}.post_attention_layernorm")
def wrong_epsilon_behind_padding(model):
    model.model.layers[1].post_attention_layernorm.variance_epsilon = 1e-3
    mask = F.pad(torch.ones_like(IDS), (PADS, 0))
    return lambda ids: model(F.pad(ids, (PADS, 0)), attention_mask=mask).logits[:, PADS:]


@bug("forward", "model.rotary_emb")
def rotary_scaled(model):
    model.model.rotary_emb.attention_scaling = 1.01


@bug("forward", LAYER)
def residual_after_the_norm(model):
    def forward(self, x, **kwargs):
        x = self.post_attention_layernorm(x + self.self_attn(self.input_layernorm(x), **kwargs)[0])
        return x + self.mlp(x)

    replace_forward(model.model.layers[1], forward)


@bug("forward", "", "gemma2")
def no_final_softcap(model):
    model.config.final_logit_softcapping = None


@bug("forward", f"{LAYER}.mlp.gate", "qwen3_moe")
def router_renormalises(model):
    model.model.layers[1].mlp.gate.norm_topk_prob ^= True


@bug("backward", f"{LAYER}.input_layernorm")
def norm_backward_lacks_a_term(model):
    def backward(gradient, x, weight):
        scale = torch.rsqrt(x.float().square().mean(-1, keepdim=True) + 1e-6).to(x.dtype)
        return gradient * weight * scale, true_gradients(rms_norm, gradient, x, weight)[1]

    replace_forward(model.model.layers[1].input_layernorm, lambda m, x: with_backward(rms_norm, backward)(x, m.weight))


@bug("backward", "model.norm")
def weight_gradient_misses_the_last_token(model):
    def backward(gradient, x, weight):
        short = true_gradients(rms_norm, gradient[:, :-1], x[:, :-1], weight)
        return true_gradients(rms_norm, gradient, x, weight)[0], short[1]

    replace_forward(model.model.norm, lambda m, x: with_backward(rms_norm, backward)(x, m.weight))


@bug("backward", f"{LAYER}.mlp.act_fn")
def silu_backward_is_a_sigmoid(model):
    silu = with_backward(F.silu, lambda gradient, x: gradient * x.sigmoid())
    replace_forward(model.model.layers[1].mlp.act_fn, lambda _, x: silu(x))


@bug("backward", f"{LAYER}.self_attn.k_proj")
def input_gradient_one_percent_high(model):
    def backward(gradient, x, weight):
        into_x, into_weight = true_gradients(F.linear, gradient, x, weight)
        return 1.01 * into_x, into_weight

    replace_forward(model.model.layers[1].self_attn.k_proj, lambda m, x: with_backward(F.linear, backward)(x, m.weight))


@bug("backward", f"{LAYER}.self_attn")
def detached_keys(model):
    attention_with(model, after=lambda q, k, v: (q, k.detach(), v))


@bug("backward", f"{LAYER}.mlp")
def gate_gradient_halved(model):
    product = with_backward(torch.mul, lambda gradient, gate, up: (gradient * up / 2, gradient * gate))
    replace_forward(
        model.model.layers[1].mlp, lambda m, x: m.down_proj(product(m.act_fn(m.gate_proj(x)), m.up_proj(x)))
    )


@bug("backward", "model.embed_tokens")
def embedding_gradient_skips_a_token(model):
    model.model.embed_tokens.padding_idx = int(IDS[0, 0])


@bug("weights", f"{LAYER}.self_attn.o_proj.weight")
def transposed(model):
    weight = model.model.layers[1].self_attn.o_proj.weight
    weight.copy_(weight.T.clone())


@bug("weights", f"{LAYER}.mlp.down_proj.weight")
def scaled(model):
    model.model.layers[1].mlp.down_proj.weight.mul_(1.02)


@bug("weights", "model.norm.weight")
def never_loaded(model):
    model.model.norm.weight.fill_(1)


@bug("weights", f"{LAYER}.self_attn.q_proj.weight")
def heads_not_permuted_back(model):
    weight = model.model.layers[1].self_attn.q_proj.weight
    weight.copy_(weight.view(2, 8, 2, 32).transpose(1, 2).reshape(32, 32))


@bug("weights", f"{LAYER}.self_attn.v_proj.bias", "qwen2")
def missing(model):
    model.model.layers[1].self_attn.v_proj.bias = None


@bug("weights", "model.rotary_emb.inv_freq")
def other_rotary_base(model):
    model.model.rotary_emb.inv_freq.pow_(1.1)


@bug("weights", f"{LAYER}.mlp.experts.down_proj", "mixtral")
def experts_out_of_order(model):
    weight = model.model.layers[1].mlp.experts.down_proj
    weight.copy_(weight.roll(1, 0))
