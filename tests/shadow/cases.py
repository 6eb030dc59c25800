"""Small training steps, sound and faulty. Each takes a 16-bit dtype, runs under its autocast, and returns a loss."""

import math

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

from tests.support import BF16, FP16

SOUND, FAULTY = {}, {}


def sound(case):
    SOUND[case.__name__] = case
    return case


def faulty(op, rule="amplified-rounding", dtype=BF16):
    def register(case):
        FAULTY[case.__name__] = case, dtype, rule, op
        return case

    return register


def mlp(inputs=16, outputs=16):
    return nn.Sequential(nn.Linear(inputs, 32), nn.GELU(), nn.Linear(32, outputs))


def features(*shape, outputs=16):
    return mlp(outputs=outputs)(torch.randn(*(shape or (64,)), 16))


def head(x):
    return nn.Linear(x.size(-1), 1)(x).float().sub(1).square().mean()


def waves(time, size=8):
    angles = time.float()[:, None] * torch.logspace(0, -4, size)
    return torch.cat([angles.cos(), angles.sin()], 1)


def attend(mask_scores, softmax=lambda scores: scores.softmax(-1)):
    """Left padding under a causal mask, so that some rows are masked throughout. The loss leaves those out."""
    x = 6 * features(2, 12)
    hidden = torch.ones(2, 12, 12, dtype=torch.bool).triu(1) | (torch.arange(12) < 4)
    return head((softmax(mask_scores(x @ x.mT / 4, hidden)) @ x)[:, 4:])


def stable_softmax(scores):
    weights = (scores - scores.amax(-1, keepdim=True)).exp()
    return weights / weights.sum(-1, keepdim=True)


def log_likelihoods(net, x):
    return net(x).log_softmax(-1)[..., 0]


def similarities(temperature):
    net, x = mlp(), torch.randn(32, 16)
    return F.normalize(net(x), dim=-1) @ F.normalize(net(x + 0.3 * torch.randn_like(x)), dim=-1).T / temperature


# Losses


@sound
def diffusion_with_snr_weights(dtype):
    kept = (1 - torch.linspace(1e-4, 0.02, 1000)).cumprod(0)[time := torch.randint(1000, (64,))][:, None]
    clean, noise = features().detach(), torch.randn(64, 16, dtype=dtype)
    noisy = kept.sqrt().to(dtype) * clean + (1 - kept).sqrt().to(dtype) * noise
    snr = kept / (1 - kept)
    return ((mlp()(noisy + waves(time).to(dtype)) - noise).square() * snr.clamp(max=5) / snr).mean()


@sound
def flow_matching(dtype):
    clean, noise, time = features().detach(), torch.randn(64, 16, dtype=dtype), torch.rand(64, 1).to(dtype)
    return F.mse_loss(mlp()((1 - time) * clean + time * noise + waves(time[:, 0])), noise - clean)


@sound
def contrastive_by_cross_entropy(dtype):
    return F.cross_entropy(similarities(0.01), torch.arange(32))


@sound
def contrastive_by_hand(dtype):
    weights = similarities(0.015 if dtype == BF16 else 0.2).exp()
    return -(weights.diagonal() / weights.sum(1)).log().mean()


@sound
def barlow_twins(dtype):
    one, other = ((z - z.mean(0)) / z.std(0) for z in (features(), features()))
    return (one.T @ other / 64 - torch.eye(16)).square().sum()


@sound
def dpo_against_a_rounded_reference(dtype):
    policy, reference, x = mlp(), mlp().to(dtype), torch.randn(8, 20, 16)
    reference.load_state_dict(policy.state_dict())
    gain = log_likelihoods(policy, x).sum(1) - log_likelihoods(reference, x).sum(1).detach()
    return -torch.sigmoid(0.1 * (gain[:4] - gain[4:])).log().mean()


@sound
def grpo(dtype):
    policy, x = mlp(), torch.randn(8, 20, 16)
    now, old = log_likelihoods(policy, x), log_likelihoods(policy, x + 1e-3).detach()
    rewards = features(8, outputs=1).detach()
    advantage, ratio = (rewards - rewards.mean()) / (rewards.std() + 1e-4), (now - old).exp()
    divergence = (old - now).exp() - (old - now) - 1
    return (0.04 * divergence - torch.min(ratio * advantage, ratio.clamp(0.8, 1.2) * advantage)).mean()


@sound
def variational_autoencoder(dtype):
    x = torch.rand(64, 16)
    mean, log_variance = mlp(outputs=32)(x).chunk(2, -1)
    guess = mlp()(mean + torch.randn_like(mean) * (log_variance / 2).exp()).sigmoid()
    divergence = (mean.square() + log_variance.exp() - 1 - log_variance).mean()
    return F.binary_cross_entropy(guess.float(), x) + divergence


@sound
def gaussian_policy(dtype):
    normal = torch.distributions.Normal(features(), F.softplus(features()))
    action = normal.rsample()
    return (normal.log_prob(action) - (1 - action.tanh().square() + 1e-6).log()).mean() - normal.entropy().mean()


@sound
def entropy_of_peaked_probabilities(dtype):
    chances = (30 * features()).softmax(-1)
    return (chances * chances.clamp_min(torch.finfo(dtype).tiny).log()).sum(-1).mean()


@sound
def entropy_with_a_clamped_logarithm(dtype):
    chances = (30 * features()).softmax(-1)
    return (chances * chances.log().clamp(min=-100)).sum(-1).mean()


@sound
def converged_classifier_by_hand(dtype):
    return -(features() + 9 * F.one_hot(torch.zeros(64).long(), 16).to(dtype)).softmax(-1)[:, 0].log().mean()


@sound
def converged_root_mean_square(dtype):
    net, x = mlp(), torch.randn(64, 16)
    with torch.autocast("cpu", enabled=False):
        target = net(x).detach() + 1e-4 * torch.randn(64, 16)
    return ((net(x) - target).square().mean() / target.var()).sqrt()


@sound
def distillation(dtype):
    return F.kl_div((8 * features()).log_softmax(-1), (8 * features().detach()).softmax(-1), reduction="batchmean")


@sound
def dice_and_focal(dtype):
    chances, labels = features().sigmoid(), (torch.rand(64, 16) < 0.1).to(dtype)
    right = chances * labels + (1 - chances) * (1 - labels)
    return -((1 - right) ** 2 * right.log()).mean() - 2 * (chances * labels).sum() / (chances.sum() + labels.sum())


@sound
def gradient_penalty(dtype):
    x = torch.randn(64, 16, requires_grad=True)
    (slope,) = torch.autograd.grad(mlp()(x).sum(), x, create_graph=True)
    return (slope.norm(dim=1) - 1).square().mean()


@sound
def far_off_and_never_used(dtype):
    waves((1000 * torch.rand(64)).to(dtype)).mean()
    return head(features())


# Masks


@sound
def mask_of_the_lowest_value(dtype):
    return attend(lambda scores, hidden: scores + hidden.to(dtype) * torch.finfo(dtype).min)


@sound
def mask_of_ten_thousand(dtype):
    return attend(lambda scores, hidden: scores - 1e4 * hidden.to(dtype), stable_softmax)


@sound
def mask_filled_in(dtype):
    return attend(lambda scores, hidden: scores.masked_fill(hidden, torch.finfo(dtype).min), stable_softmax)


@sound
def mask_that_overflows_in_its_cast(dtype):
    def softmax(scores):
        return scores.softmax(-1).nan_to_num(0.0)

    return attend(lambda scores, hidden: scores + (hidden * torch.finfo(torch.float32).min).to(dtype), softmax)


@sound
def masked_scores_that_overflow_in_their_cast(dtype):
    def mask(scores, hidden):
        return scores.float().masked_fill(hidden, -1e30).to(dtype)

    return attend(mask, lambda scores: scores.softmax(-1).nan_to_num(0.0))


@sound
def mask_inside_the_matmul(dtype):
    x, hidden = 6 * features(2, 12), torch.ones(12, 12).triu(1).bool() | (torch.arange(12) < 4)
    scores = torch.baddbmm(hidden.to(dtype) * -1e4, x, x.mT, alpha=0.25)
    return head((scores.softmax(-1) @ x)[:, 4:])


@sound
def fused_attention_with_a_float32_mask(dtype):
    x, mask = features(2, 1, 12), torch.full((12, 12), torch.finfo(torch.float32).min).triu(-2)
    return head(F.scaled_dot_product_attention(x, x, x, mask)[..., 4:, :])


# Steps


@sound
def quantize_and_dequantize(dtype):
    x = features()
    scale = x.detach().abs().amax() / 7
    return head(F.layer_norm(x + ((x / scale).round() * scale - x).detach(), (16,)))


@sound
def through_float8(dtype):
    x = features()
    return head(x + (x.detach().to(torch.float8_e4m3fn).to(dtype) - x).detach())


@sound
def floors_and_signs(dtype):
    x = 20 * features()
    return head(
        x.floor().cos() + x.sign() + torch.div(x, 3, rounding_mode="floor").sin() + x % 4 + x / (x.abs() + 1e-4)
    )


@sound
def vector_quantizer(dtype):
    x, codes = features(), 0.2 * torch.randn(32, 16)
    chosen = codes[(x.square().sum(1, keepdim=True) + codes.square().sum(1) - 2 * x @ codes.T).argmin(1)]
    return head(x + (chosen - x).detach()) + F.mse_loss(x, chosen)


@sound
def experts_behind_a_router(dtype):
    x = features()
    weights, chosen = nn.Linear(16, 4)(x).softmax(-1).topk(2)
    weights, out = weights / weights.sum(-1, keepdim=True), torch.zeros_like(x)
    for expert in range(4):
        rows, slots = torch.where(chosen == expert)
        out.index_add_(0, rows, mlp()(x[rows]) * weights[rows, slots, None])
    return head(out)


@sound
def hard_gumbel_softmax(dtype):
    return head(F.gumbel_softmax(features(), tau=0.5, hard=True))


@sound
def split_into_high_and_low_parts(dtype):
    x, layer = torch.randn(64, 16), nn.Linear(16, 16)
    high = x.to(dtype)
    return head(layer(high) + layer(x - high.float()))


# Layers


@sound
def recurrent_layers(dtype):
    x = features(12, 4)
    for layer in (nn.GRU(16, 16), *[nn.LSTM(16, 16)] * (dtype == BF16), nn.RNN(16, 16, 2, dropout=0.2)):
        x = layer(x)[0]
    state = None
    for step in x:
        state = nn.LSTMCell(16, 16)(step, state)
    return head(state[0])


@sound
def dropouts(dtype):
    x = nn.TransformerEncoderLayer(16, 2, 32, dropout=0.3)(features(12, 4))
    return head(F.rrelu(F.alpha_dropout(torch.native_dropout(x, 0.3, True)[0], training=True).float(), training=True))


@sound
def checkpoints(dtype):
    return head(checkpoint(mlp(), checkpoint(mlp(), features(), use_reentrant=True), use_reentrant=False))


@sound
def norms_and_squeezes(dtype):
    x = nn.Sequential(nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.GroupNorm(2, 8), nn.InstanceNorm2d(8))(
        torch.rand(4, 3, 10, 10)
    )
    gate = nn.Linear(8, 8, bias=False)(x.mean((2, 3))).sigmoid()
    return head(F.max_pool2d(x * gate[..., None, None], 2))


@sound
def even_attention_over_values_that_sum_to_zero(dtype):
    x = torch.randn(2, 1, 12, 16)
    return head(F.scaled_dot_product_attention(x / 100, x / 100, x - x.mean(2, keepdim=True)))


@sound
def complex_rotation(dtype):
    turn = torch.polar(torch.ones(64, 8), torch.arange(64.0)[:, None] * torch.logspace(0, -3, 8))
    turned = torch.view_as_complex(features().float().view(64, 8, 2)) * turn
    return head(torch.view_as_real(torch.fft.fft(turned.conj())).flatten(1))


@sound
def overflows_that_do_no_harm(dtype):
    x = 300 * features()
    return head(x * (1 + (0.04 * x**3).tanh()) / 100 + 1 / (1 + (-x).exp()) + x.square().clamp(max=4))


@sound
def missing_values_in_the_batch(dtype):
    x = torch.randn(64, 16).masked_fill(torch.rand(64, 16) < 0.2, math.nan)
    x[0, 0] = math.inf
    return head(mlp()(x.to(dtype).nan_to_num(0, 0, 0)))


def _doubled_by_a_kernel(x):
    """Through NumPy, as a Triton kernel writes: no op shows it."""
    bits = x.detach().view(torch.int16).numpy()
    bits[:] = (2 * x.detach()).view(torch.int16).numpy()
    return x


@sound
def written_behind_the_dispatcher(dtype):
    x = _doubled_by_a_kernel(features())
    return head(F.layer_norm(x.softmax(-1) / (x.square().mean() + 1), (16,)))


# Faults


@faulty("cos")
def timesteps_cast_before_their_embedding(dtype):
    return head(features() + waves((1000 * torch.rand(64)).to(dtype)))


@faulty("cos")
def one_timestep_in_a_wide_embedding(dtype):
    return head(mlp(256)(waves(torch.tensor([901.9]).to(dtype), 128)))


@faulty("sin")
def table_of_positions_filled_in_place(dtype):
    angles = torch.arange(200, dtype=dtype)[:, None] * torch.logspace(0.7, -2, 8).to(dtype)
    table = torch.zeros(200, 16)
    table[:, ::2], table[:, 1::2] = angles.sin(), angles.cos()
    return head(features(200) + table)


@faulty("polar")
def complex_rotation_by_rounded_angles(dtype):
    angles = torch.arange(960.0, 1024)[:, None] @ torch.logspace(0, -3, 8)[None]
    turned = torch.view_as_complex(features().float().view(64, 8, 2)) * torch.polar(torch.ones(64, 8), angles.float())
    return head(torch.view_as_real(turned).flatten(1))


@faulty("sin")
def fourier_features_of_coordinates(dtype):
    return head((2 * math.pi * (torch.rand(64, 2) @ (60 * torch.randn(2, 16)))).sin())


@faulty("sub")
def variance_from_two_moments(dtype):
    x = features() + 3
    mean = x.mean(-1, keepdim=True)
    return head((x - mean) * ((x * x).mean(-1, keepdim=True) - mean * mean).abs().add(1e-3).rsqrt())


@faulty("layer_norm")
def norm_of_values_with_a_large_offset(dtype):
    return head(F.layer_norm(features() + 40, (16,)))


@faulty("softmax")
def attention_scores_with_a_large_offset(dtype):
    x = 3 * features(2, 12) + 12
    return head((x @ x.mT / 4).softmax(-1) @ features(2, 12))


@faulty("scaled_dot_product_attention")
def fused_attention_with_a_large_offset(dtype):
    query, key, value = torch.randn(3, 2, 1, 12, 16)
    return head(F.scaled_dot_product_attention(8 * query, key / 4 + 40, value))


@faulty("sub")
def one_minus_a_schedule_near_one(dtype):
    kept = (1 - torch.linspace(1e-4, 1e-3, 12)).cumprod(0).to(dtype)[:, None]
    return head(features(12) / (1 - kept + 1e-4).sqrt())


@faulty("log")
def log_of_one_minus_a_saturated_sigmoid(dtype):
    return -(1 - (20 * features() + 4).sigmoid() + 1e-8).log().mean()


@faulty("pow")
def decay_that_rounds_to_one(dtype):
    return head(features() * torch.full((64, 1), 0.999, dtype=dtype) ** (16 * torch.arange(64)[:, None]))


@faulty("cumprod")
def schedule_built_in_16_bits(dtype):
    return head(features() * (1 - torch.full((1024, 1), 1e-3, dtype=dtype)).cumprod(0)[::16])


@faulty("sub")
def gaps_between_timestamps(dtype):
    return head(nn.Linear(16, 16, bias=False)((3000 + torch.rand(64, 17).cumsum(1)).to(dtype).diff()))


@faulty("sub")
def distances_between_points_far_from_the_origin(dtype):
    points = 30 + torch.randn(32, 3)
    squares = points.square().sum(1)
    return head((-(squares[:, None] + squares - 2 * points @ points.T).clamp_min(0) / 4).exp() @ features(32))


@faulty("remainder")
def hour_of_the_day(dtype):
    return head(features() + (4000 + 100 * torch.rand(64, 1)).to(dtype) % 24)


@faulty("cos")
def fault_before_a_kernel_that_no_op_shows(dtype):
    class Kernel(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            out = torch.empty_like(x)
            out.numpy()[:] = x.detach().numpy()
            return out

        @staticmethod
        def backward(ctx, gradient):
            return gradient

    return head(Kernel.apply(features() + waves((1000 * torch.rand(64)).to(dtype))))


@faulty("linear", "hidden-overflow", FP16)
def overflow_swapped_for_zeros(dtype):
    x = F.layer_norm(F.linear(1e4 * features(), 9 * torch.randn(16, 16), torch.zeros(16)), (16,))
    return head(torch.where(x.isnan(), 0, x))


@faulty("mul", "hidden-overflow", FP16)
def squares_overflow_in_a_norm(dtype):
    x = features() * torch.tensor([2000.0] * 2 + [1] * 62, dtype=dtype)[:, None]
    return head(x * (x * x).mean(-1, keepdim=True).add(1e-6).rsqrt())


@faulty("matmul", "hidden-overflow", FP16)
def overflow_clamped_to_the_limit(dtype):
    return head((1e4 * features() @ (9 * torch.randn(16, 16))).clamp(-64000, 64000) / 1e4)


@faulty("log", "hidden-overflow")
def log_of_zero_is_clamped(dtype):
    return -(1 - (20 * features() + 4).sigmoid()).log().clamp(min=-100).mean()


@faulty("softmax")
def scores_that_have_run_far_below_zero_beside_a_mask(dtype):
    x = features(2, 12) / 4 + 30
    scores = (x @ x.mT * -torch.linspace(0.2, 0.6, 12)[:, None]).to(dtype)
    return head(
        scores.masked_fill(torch.ones(12, 12, dtype=torch.bool).triu(1), -math.inf).softmax(-1) @ features(2, 12)
    )
