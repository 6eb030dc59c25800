"""Faults that the shadow finds, each with its sound twin, in models that can be built at any size.

A case takes a `Size` and whether to be faulty, and returns a model and its inputs. Each holds only the layers that its
fault needs.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import nn

from tests.support import BF16, FP16


class Size(NamedTuple):
    width: int
    tokens: int
    words: int
    pixels: int  # along each side of an image
    head: int
    channels: int


TOY = Size(width=64, tokens=64, words=256, pixels=32, head=32, channels=8)
MEDIUM = Size(width=768, tokens=256, words=4096, pixels=160, head=64, channels=8)  # every large op is sampled
REAL = Size(width=4096, tokens=4096, words=151_936, pixels=1024, head=128, channels=32)


class Case(NamedTuple):
    make: Callable
    rule: str
    dtype: torch.dtype


CASES: dict[str, Case] = {}


def case(rule="amplified-rounding", dtype=BF16):
    def register(make):
        CASES[make.__name__] = Case(make, rule, dtype)
        return make

    return register


class Model(nn.Module):
    """The layers are frozen and a last factor trains, so that a backward pass costs nothing."""

    def __init__(self, function, *layers):
        super().__init__()
        self.function, self.layers = function, nn.ModuleList(layers).requires_grad_(False)
        self.gain = nn.Parameter(torch.ones(()))

    def forward(self, *inputs):
        return self.function(*self.layers, *inputs)


def linear(inputs, outputs, bias=0.0, gain=1.0):
    """For inputs of size 1, its outputs vary by `gain` around `bias`."""
    layer = nn.Linear(inputs, outputs)
    nn.init.normal_(layer.weight, std=gain / math.sqrt(inputs))
    nn.init.constant_(layer.bias, bias)
    return layer


def text(size, batch=2):
    return torch.randn(batch, size.tokens // batch, size.width)


def image(size):
    return torch.rand(1, 3, size.pixels, size.pixels)


def heads(x, size):
    return x.unflatten(-1, (-1, size.head)).transpose(1, 2)


def rms_norm(x):
    return x * (x.float().square().mean(-1, keepdim=True) + 1e-6).rsqrt().to(x.dtype)


# Norms


@case()
def offset_before_a_layer_norm(size, is_faulty):
    layer = linear(size.width, size.width, bias=200.0 * is_faulty)
    return Model(lambda layer, x: F.layer_norm(layer(x).float(), (size.width,)), layer), text(size)


@case()
def variance_from_two_moments(size, is_faulty):
    def norm(layer, x):
        x = layer(x) if is_faulty else layer(x).float()
        mean = x.mean(-1, keepdim=True)
        return (x - mean) * ((x * x).mean(-1, keepdim=True) - mean * mean).abs().add(1e-3).rsqrt()

    return Model(norm, linear(size.width, size.width, bias=3.0, gain=0.15)), text(size)


@case()
def offset_before_a_norm_over_time(size, is_faulty):
    def norm(layer, x):
        x = layer(x).float()
        return (x - x.mean(1, keepdim=True)) / x.std(1, keepdim=True)

    def then_a_softmax(layer, x):
        return (4 * norm(layer, x)).softmax(-1)

    return Model(then_a_softmax, linear(size.head, size.width, bias=200.0 * is_faulty)), text(size)[..., : size.head]


def offset_before(norm, size, is_faulty):
    convolution = nn.Conv2d(3, size.channels, 3, padding=1, padding_mode="reflect")
    nn.init.constant_(convolution.bias, 40.0 * is_faulty)
    after = nn.Conv2d(size.channels, 3, 3, stride=2)
    return Model(lambda *parts: nn.Sequential(*parts[:-1])(parts[-1]), convolution, norm, nn.SiLU(), after), image(size)


@case()
def offset_before_a_group_norm(size, is_faulty):
    return offset_before(nn.GroupNorm(2, size.channels), size, is_faulty)


@case()
def offset_before_a_batch_norm(size, is_faulty):
    return offset_before(nn.BatchNorm2d(size.channels), size, is_faulty)


# Attention


def offset_keys(attend, size, is_faulty, *, width=None):
    """As with the large biases of Qwen2's keys. A quarter as many heads hold the keys and values."""
    width = width or size.width
    shared = max(size.head, width // 4)
    layers = linear(size.width, width, gain=8.0), linear(size.width, shared, 40.0 * is_faulty, 0.25)

    def block(to_query, to_key, to_value, x):
        query, key, value = (heads(layer(x), size) for layer in (to_query, to_key, to_value))
        return attend(query, key, value).transpose(1, 2).flatten(2)

    return Model(block, *layers, linear(size.width, shared)), text(size, batch=1)


@case()
def offset_keys_in_causal_attention(size, is_faulty):
    return offset_keys(
        lambda *parts: F.scaled_dot_product_attention(*parts, is_causal=True, enable_gqa=True), size, is_faulty
    )


@case()
def offset_keys_in_attention_with_padding(size, is_faulty):
    mask = (torch.arange(size.tokens) < size.tokens // 2).view(1, 1, 1, -1)
    return offset_keys(lambda *parts: F.scaled_dot_product_attention(*parts, mask), size, is_faulty, width=size.head)


@case()
def offset_keys_in_attention_that_is_written_out_in_float32(size, is_faulty):
    def attend(query, key, value):
        with torch.autocast("cpu", enabled=False):
            scores = query.float() @ key.float().mT / math.sqrt(size.head)
        mask = torch.full((size.tokens, size.tokens), torch.finfo(torch.float32).min).triu(1)
        return (scores + mask).softmax(-1) @ value

    return offset_keys(attend, size, is_faulty, width=2 * size.head)


@case()
def alibi_from_absolute_positions(size, is_faulty):
    def attend(layer, x):
        query = heads(layer(x), size)
        places = 4096.0 + torch.arange(x.size(1))
        slopes = 2 ** -torch.linspace(1, 8, query.size(1))[:, None, None]
        bias = (slopes * (places if is_faulty else places - places[:, None])).to(BF16)
        causal = torch.full((x.size(1), x.size(1)), -math.inf, dtype=BF16).triu(1)
        return F.scaled_dot_product_attention(query / 4, query.flip(-1), query, attn_mask=(bias + causal)[None])

    return Model(attend, linear(size.width, size.width)), text(size)


@case()
def offset_scores_in_pooling_over_time(size, is_faulty):
    def pool(score, x):
        return score(x).float().softmax(1).mT @ x

    return Model(pool, linear(size.width, 8, bias=200.0 * is_faulty)), text(size)


@case()
def rotary_angles_under_autocast(size, is_faulty):
    def rotate(layer, x):
        rates, places = torch.logspace(0, -4, size.head // 2), torch.arange(4096.0)[-size.tokens :] / 3
        with torch.autocast("cpu", enabled=is_faulty):
            angles = (rates[None, :, None] @ places[None, None]).mT.repeat(1, 1, 2).float()
        x = heads(layer(x), size)
        first, second = x.chunk(2, -1)
        return x * angles.cos().to(x.dtype) + torch.cat([-second, first], -1) * angles.sin().to(x.dtype)

    return Model(rotate, linear(size.head, size.width)), text(size, batch=1)[..., : size.head]


# Many classes


def words(size, **settings):
    """With a narrow layer and an eighth of the tokens, so that the logits fit a laptop."""
    return linear(64, size.words, **settings), torch.randn(2, max(32, size.tokens // 16), 64)


@case()
def offset_logits_before_a_softmax(size, is_faulty):
    head, x = words(size, bias=200.0 * is_faulty)
    return Model(lambda head, x: head(x).float().softmax(-1).amax(-1), head), x


@case()
def log_of_one_minus_a_saturated_sigmoid(size, is_faulty):
    def loss(head, x):
        logits = head(x) if is_faulty else head(x).float()
        return (1 - logits.sigmoid() + 1e-8).log()

    head, x = words(size, bias=4.0, gain=2.0)
    return Model(loss, head), x


@case("decision-rounded")
def sigmoid_ties_the_best_of_many(size, is_faulty):
    def best(head, x):
        return (head(x) if is_faulty else head(x).float()).sigmoid().topk(8)

    head, x = words(size._replace(words=262_144 if size is REAL else size.words), bias=5.0)
    return Model(lambda head, x: best(head, x).values, head), x


@case("decision-rounded")
def offset_before_a_greedy_choice(size, is_faulty):
    def pick(head, x):
        logits = head(x) if is_faulty else head(x).float()
        return logits.gather(-1, (logits + 300).argmax(-1, keepdim=True))

    head, x = words(size, gain=0.25)
    return Model(pick, head), x


@case("result-rounded")
def margin_between_sums_of_log_probabilities(size, is_faulty):
    def margins(head, x):
        logits = head(x) if is_faulty else head(x).float()
        sums = logits.log_softmax(-1)[..., 0].sum(-1)
        return (sums - sums.mean()).tolist() and sums

    head, _ = words(size, gain=0.05)
    return Model(margins, head), torch.randn(8, 64, 64)


# Scans and resampling


@case()
def phase_of_a_vocoder(size, is_faulty):
    def excite(layer, frames):
        pitch = F.interpolate(layer(frames).mT, scale_factor=size.pixels // 4, mode="linear") / 24_000
        return ((pitch if is_faulty else pitch.double()).cumsum(-1) * (2 * math.pi)).sin().float()

    def in_float32(layer, frames):
        with torch.autocast("cpu", enabled=is_faulty):
            return excite(layer, frames)

    return Model(in_float32, linear(16, 1, bias=4000.0, gain=100.0)), torch.randn(2, size.tokens, 16)


@case()
def decay_over_a_long_sequence(size, is_faulty):
    def decay(layer, x):
        gates = layer(x) if is_faulty else layer(x).float()
        return (1 - gates.sigmoid() / 200).cumprod(1)

    return Model(decay, linear(16, size.width, bias=-1.0, gain=0.1)), torch.randn(1, max(256, size.tokens), 16)


@case()
def image_rotated_by_a_rounded_grid(size, is_faulty):
    def rotate(layer, picture):
        theta = torch.tensor([[[0.8, -0.6, 0.0], [0.6, 0.8, 0.0]]])
        with torch.autocast("cpu", enabled=is_faulty):
            grid = F.affine_grid(theta, (1, 3, size.pixels, size.pixels), align_corners=False)
        return layer(F.grid_sample(picture, grid.float(), align_corners=False))

    return Model(rotate, nn.Conv2d(3, 3, 1)), torch.randn(1, 3, max(256, size.pixels), max(256, size.pixels))


@case()
def fourier_features_of_pixels(size, is_faulty):
    def features(project, after, places):
        with torch.autocast("cpu", enabled=is_faulty):
            angles = project(places)
        return after((2 * math.pi * angles).sin())

    layers = nn.Conv2d(3, size.channels, 1), nn.Conv2d(size.channels, 3, 3)
    nn.init.normal_(layers[0].weight, std=60.0)
    return Model(features, *layers), image(size)


@case()
def small_angles_from_a_rounded_cosine(size, is_faulty):
    def angles(layer, x):
        one = F.normalize(layer(x).float(), dim=-1)
        other = F.normalize(one + 0.04 * one.flip(-1), dim=-1)
        cosines = torch.einsum("...d,...d", one, other) if is_faulty else (one * other).sum(-1)
        return cosines.float().clamp(-1 + 1e-6, 1 - 1e-6).acos()

    return Model(angles, linear(size.width, size.width)), text(size)


# Overflows


@case("hidden-overflow", FP16)
def squares_overflow_in_a_norm(size, is_faulty):
    def norm(layer, x):
        x = layer(x) if is_faulty else layer(x).float()
        return x * (x * x).mean(-1, keepdim=True).add(1e-6).rsqrt()

    x = text(size)[..., : size.head].clone()
    x[1, size.tokens // 5] *= 1000  # one token, which no sample holds
    return Model(norm, linear(size.head, size.width)), x


@case("hidden-overflow", FP16)
def overflow_swapped_for_zeros(size, is_faulty):
    layer = linear(size.head, size.width, gain=30_000.0 if is_faulty else 1.0)
    return Model(lambda layer, x: rms_norm(layer(x)).nan_to_num(0, 0, 0), layer), text(size)[..., : size.head]
