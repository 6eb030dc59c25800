"""What models are built from. Every part maps (batch, tokens, width) to the same shape.

To add one, write a class with `@part`. It takes the width, or for a wrapper the module that it wraps.
"""

import random
import threading
from collections import Counter
from contextlib import nullcontext
from typing import NamedTuple

import torch
import torch._dynamo
import torch.nn.functional as F
from torch import nn
from torch.autograd import forward_ad
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.checkpoint import checkpoint

CALLS = Counter()  # of the Python and the kernels that nobody may run a second time
E4M3 = torch.float8_e4m3fn


class Part(NamedTuple):
    build: type
    is_wrapper: bool
    traits: frozenset


PARTS = {}
TRAITS = {
    "lossy": "it loses digits on purpose, so a finding is fair",
    "chooses": "it picks by comparing values, and float32 may pick otherwise",
    "draws": "its random numbers depend on the dtype, so float32 is no reference for it",
    "fp8": "it rounds to 8 bits",
    "stateful": "it writes to a buffer, so it cannot be recomputed or transformed",
    "opaque": "it is no plain torch code, so it cannot be transformed or differentiated twice",
    "transforms": "it runs what it wraps under torch.func or forward AD",
    "reentrant": "it needs `backward()`, and refuses `autograd.grad`",
    "recomputes": "it runs what it wraps again in the backward pass",
}


def part(*traits, is_wrapper=False):
    assert set(traits) <= set(TRAITS)

    def register(cls):
        PARTS[cls.__name__] = Part(cls, is_wrapper, frozenset(traits))
        return cls

    return register


def wrapper(*traits):
    return part(*traits, is_wrapper=True)


class Projected(nn.Module):
    """A linear layer, and then `after` on its result."""

    def __init__(self, width):
        super().__init__()
        self.linear = nn.Linear(width, width)

    def forward(self, x):
        return self.after(self.linear(x), x)


class Wrapper(nn.Module):
    def __init__(self, inner):
        super().__init__()
        self.inner = inner


def heads(x):
    return x.unflatten(-1, (2, -1)).transpose(-2, -3)


def merged(x):
    return x.transpose(-2, -3).flatten(-2)


# Layers


@part()
class Mlp(nn.Sequential):
    def __init__(self, width):
        super().__init__(nn.Linear(width, 2 * width), nn.GELU(), nn.Linear(2 * width, width))


@part()
class Gated(Projected):
    def after(self, y, x):
        return x + F.silu(y) * y.flip(-1)


@part()
class LayerNorm(nn.LayerNorm):
    pass


@part()
class HandRmsNorm(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.weight = nn.Parameter(torch.ones(width))

    def forward(self, x):
        wide = x.float()
        return self.weight * (wide * (wide.square().mean(-1, keepdim=True) + 1e-6).rsqrt()).to(x.dtype)


@part("stateful")
class BatchNorm(nn.BatchNorm1d):
    def forward(self, x):
        return super().forward(x.mT.contiguous()).mT.contiguous()


@part()
class Convolution(nn.Conv1d):
    def __init__(self, width):
        super().__init__(width, width, 3, padding=1, groups=2)

    def forward(self, x):
        return x + super().forward(x.mT).mT


@part("opaque")
class Recurrent(nn.GRU):
    def __init__(self, width):
        super().__init__(width, width, batch_first=True)

    def forward(self, x):
        return x + super().forward(x)[0]


@part("opaque")
class FusedAttention(Projected):
    def after(self, y, x):
        return x + merged(F.scaled_dot_product_attention(heads(y), heads(y.flip(-1)), heads(y), is_causal=True))


@part("opaque")
class MultiheadAttention(nn.MultiheadAttention):
    def __init__(self, width):
        super().__init__(width, 2, batch_first=True)

    def forward(self, x):
        return x + super().forward(x, x, x)[0]


@part()
class Rotary(Projected):
    def after(self, y, x):
        with torch.autocast("cpu", enabled=False):
            angles = torch.arange(y.size(-2)).float()[:, None] * torch.logspace(0, -2, y.size(-1))
        return y * angles.cos().to(y.dtype) + y.roll(1, -1) * angles.sin().to(y.dtype)


@part()
class Resampling(Projected):
    def after(self, y, x):
        return x + F.avg_pool1d(F.interpolate(y.mT, scale_factor=2.0, mode="linear"), 2).mT


@part()
class Scan(Projected):
    def after(self, y, x):
        return x + y.cumsum(-2) / y.size(-2)


@part()
class Einsum(Projected):
    def after(self, y, x):
        return x + torch.einsum("...td,...sd,...se->...te", y.tanh(), y.tanh(), y) / y.shape[-2:].numel()


@part()
class Dropout(Projected):
    def after(self, y, x):
        return x + F.dropout(y, 0.25, self.training)


@part("draws", "opaque")
class Noise(Projected):
    def after(self, y, x):
        return y + 0.1 * torch.randn_like(y)


@part()
class FrozenWithAdapter(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.base = nn.Linear(width, width).requires_grad_(False)
        self.down, self.up = nn.Linear(width, 4, bias=False), nn.Linear(4, width, bias=False)

    def forward(self, x):
        return self.base(x) + self.up(self.down(x))


@part()
class Parametrized(Projected):
    def __init__(self, width):
        super().__init__(width)
        nn.utils.parametrizations.weight_norm(self.linear)

    def after(self, y, x):
        return x + y


# Masks, broadcasts, offsets and choices


@part()
class AddedMask(Projected):
    def after(self, y, x):
        scores = y @ y.mT / y.size(-1)
        mask = torch.full(scores.shape[-2:], -1e4, dtype=scores.dtype).triu(1)
        return x + (scores + mask).softmax(-1) @ y


@part()
class FilledMask(Projected):
    def after(self, y, x):
        scores = y @ y.mT / y.size(-1)
        hidden = torch.ones(scores.shape[-2:], dtype=torch.bool).triu(1)
        return x + scores.masked_fill(hidden, -torch.inf).softmax(-1) @ y


@part()
class LowestValueMask(Projected):
    def after(self, y, x):
        scores = y @ y.mT / y.size(-1)
        is_padding = torch.arange(y.size(-2)) >= y.size(-2) - 2
        return x + torch.where(is_padding, torch.finfo(scores.dtype).min, scores).softmax(-1) @ y


@part()
class Broadcasts(Projected):
    def after(self, y, x):
        column, row = y.mean(-1, keepdim=True), y.mean(-2, keepdim=True)
        return x + column * row + y[..., :1, :].expand_as(y) - y.mean()


class Offset(Projected):
    """The same offset gives the same error, whatever its shape."""

    def after(self, y, x):
        offset = torch.full(self.shape(y), self.size, dtype=y.dtype)
        return (y + offset) - offset


@part("lossy")
class RowOffset(Offset):
    size, shape = 32.0, staticmethod(lambda y: (1, y.size(-1)))


@part("lossy")
class WholeOffset(Offset):
    size, shape = 32.0, staticmethod(lambda y: y.shape)


@part("lossy")
class HugeOffset(Offset):
    size, shape = 16384.0, staticmethod(lambda y: (y.size(-2), 1))

    def after(self, y, x):
        return super().after(100 * y, x) / 100


@part("lossy")
class LateCallsAreWorse(Projected):
    def forward(self, x):
        shifts = [0.0] * 9 + [32.0] * 3
        return sum((self.linear(x + shift) - self.linear(torch.full_like(x, shift))) for shift in shifts) / 12


@part("chooses", "opaque")
class Experts(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.router, self.experts = nn.Linear(width, 3), nn.ModuleList(nn.Linear(width, width) for _ in range(3))

    def forward(self, x):
        rows = x.flatten(0, -2)
        weights, chosen = self.router(rows).float().softmax(-1).topk(2)
        mixed = torch.zeros_like(rows)
        for index, expert in enumerate(self.experts):
            row, slot = torch.where(chosen == index)
            mixed.index_add_(0, row, (expert(rows[row]) * weights[row, slot, None]).to(mixed.dtype))
        return x + mixed.view_as(x)


@part("chooses")
class Largest(Projected):
    def after(self, y, x):
        return x + y.max(-1, keepdim=True).values + y.sort(-1).values


@part("chooses")
class Threshold(Projected):
    def after(self, y, x):
        return torch.where(y > 0, y, 0.1 * y) + x.clamp(-2, 2)


# Writes and views


@part()
class InPlace(Projected):
    def after(self, y, x):
        return y.mul_(0.5).add_(x).add_(1).sub_(1)


@part()
class WritesToAView(Projected):
    def after(self, y, x):
        y[..., ::2] *= 2
        y.mT[..., 0, :] = 0
        return y


@part()
class Views(Projected):
    def after(self, y, x):
        left, right = y.chunk(2, -1)
        windows = y.unfold(-1, 2, 2).flatten(-2)
        return torch.cat([right, left], -1) + windows + y.mT.contiguous().mT


@part()
class ReshapesInPlace(Projected):
    def after(self, y, x):
        return (y + x).unsqueeze_(0).transpose_(-1, -2).transpose_(-1, -2).squeeze_(0)


@part("opaque")
class FillsABlank(Projected):
    def after(self, y, x):
        blank, half = torch.empty_like(y), y.size(-1) // 2
        blank[..., :half], blank[..., half:] = y[..., half:], x[..., :half]
        return blank


@part("stateful", "opaque")
class ReusesABuffer(Projected):
    def after(self, y, x):
        scratch, total = torch.empty_like(y), y
        for factor in (1.0, 3.0, 0.3):
            torch.mul(y.detach(), factor, out=scratch)
            total = total + scratch / 4
        return total


@part("stateful", "opaque")
class KeepsACache(Projected):
    def __init__(self, width):
        super().__init__(width)
        self.register_buffer("cache", torch.zeros(2, width), persistent=False)

    def after(self, y, x):
        self.cache[0] = self.cache[1]
        self.cache[1] = y.detach().flatten(0, -2)[0]
        return y + self.cache.sum(0).to(y.dtype)


@part("opaque")
class ReadsAValue(Projected):
    def after(self, y, x):
        return y + x if y.abs().max().item() < 1e4 else x


@part("opaque")
class ViewsBits(Projected):
    def after(self, y, x):
        signs = y.detach().float().contiguous().view(torch.int32) < 0
        return x + y * signs.sum().clamp(max=1)


# Other people's kernels and Python


@torch.library.custom_op("fuzz::halve", mutates_args=())
def halve(x: torch.Tensor) -> torch.Tensor:
    CALLS["halve"] += 1
    return x / 2


halve.register_fake(torch.empty_like)
halve.register_autograd(lambda context, gradient: halve(gradient))


@torch.library.custom_op("fuzz::add_one", mutates_args=("x",))
def add_one(x: torch.Tensor) -> None:
    CALLS["add_one"] += 1
    x.add_(1)


@torch.library.custom_op("fuzz::unannounced", mutates_args=())
def unannounced(x: torch.Tensor, counter: torch.Tensor) -> torch.Tensor:
    """Writes to `counter` as a raw kernel does: with no op, and no word in its schema."""
    counter.numpy()[0] += 1
    return x.clone()


unannounced.register_fake(lambda x, counter: torch.empty_like(x))
unannounced.register_autograd(lambda context, gradient: (gradient, None))


@torch._dynamo.allow_in_graph
def jitter(x):
    CALLS["jitter"] += 1
    return x * (1 + random.random() / 10)


@torch._dynamo.allow_in_graph
class Swish(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        CALLS["Swish.forward"] += 1
        context.save_for_backward(x)
        return x * x.sigmoid()

    @staticmethod
    def backward(context, gradient):
        CALLS["Swish.backward"] += 1
        (x,) = context.saved_tensors
        return gradient * x.sigmoid() * (1 + x * (1 - x.sigmoid()))


class Doubles(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        context.mark_dirty(x)
        return x.mul_(2)

    @staticmethod
    def backward(context, gradient):
        return gradient * 2


@part("opaque")
class CustomOp(Projected):
    def after(self, y, x):
        return x + halve(y)


@part("opaque")
class CustomOpThatWrites(Projected):
    def after(self, y, x):
        add_one(shift := y.detach().tanh())
        return y * shift


@part("opaque", "stateful")
class CustomOpThatWritesUnannounced(Projected):
    def __init__(self, width):
        super().__init__(width)
        self.register_buffer("counter", torch.zeros(1, dtype=torch.int64))

    def after(self, y, x):
        return unannounced(y, self.counter)


@part("opaque", "stateful")
class PythonInTheGraph(Projected):
    def after(self, y, x):
        return jitter(y)


@part("opaque")
class Function(Projected):
    def after(self, y, x):
        return x + Swish.apply(y)


@part("opaque")
class FunctionThatWrites(Projected):
    def after(self, y, x):
        return Doubles.apply(y + x)


@part("opaque")
class TensorHook(Projected):
    def after(self, y, x):
        if y.requires_grad:
            y.register_hook(lambda gradient: CALLS.update(["tensor hook"]))
        return x + y


@part("opaque")
class GraphBreak(Projected):
    def after(self, y, x):
        torch._dynamo.graph_break()
        return y.add_(x)


@part("opaque")
class Branches(Projected):
    def after(self, y, x):
        return torch.cond(y.float().square().mean() < 1e6, torch.tanh, torch.sin, (y,))


@part("opaque")
class Jacobian(nn.Linear):
    def __init__(self, width):
        super().__init__(width, 2)

    def forward(self, x):
        def squashed(row):
            return F.linear(row, self.weight, self.bias).tanh()

        return x + torch.func.vmap(torch.func.jacrev(squashed))(x.flatten(0, -2)).sum(-2).view_as(x)


# 8 bits


def to_fp8(x):
    scale = x.detach().abs().amax().float().clamp(min=1e-12) / 448
    return (x.float() / scale).clamp(-448, 448).to(E4M3), scale


class ScaledMatmul(torch.autograd.Function):
    @staticmethod
    def forward(context, x, weight):
        context.save_for_backward(x, weight)
        (left, left_scale), (right, right_scale) = to_fp8(x), to_fp8(weight)
        return torch._scaled_mm(left, right.t(), left_scale, right_scale, out_dtype=x.dtype)

    @staticmethod
    def backward(context, gradient):
        x, weight = context.saved_tensors
        return gradient @ weight.to(gradient.dtype), (gradient.t() @ x).to(weight.dtype)


@part("fp8", "opaque")
class Fp8ByHand(Projected):
    def forward(self, x):
        return x + ScaledMatmul.apply(x.flatten(0, -2).contiguous(), self.linear.weight).view_as(x)


@part("fp8", "opaque")
class Fp8StraightThrough(Projected):
    def after(self, y, x):
        rounded, scale = to_fp8(y.detach())
        return y + ((rounded.float() * scale).to(y.dtype) - y.detach())


@part("fp8", "opaque")
class Fp8PlainCast(Projected):
    def after(self, y, x):
        return y + y.detach().tanh().to(E4M3).to(y.dtype)


class TorchaoLayer(nn.Sequential):
    def __init__(self, width):
        from torchao.float8 import convert_to_float8_training

        super().__init__(nn.Linear(width, width, bias=False), nn.Tanh())
        convert_to_float8_training(self, config=self.config())

    def forward(self, x):
        return x + super().forward(x.contiguous())


@part("fp8", "opaque")
class Fp8Tensorwise(TorchaoLayer):
    def config(self):
        from torchao.float8 import Float8LinearConfig

        return Float8LinearConfig()


@part("fp8", "opaque")
class Fp8Emulated(TorchaoLayer):
    def config(self):
        from torchao.float8 import Float8LinearConfig

        return Float8LinearConfig(emulate=True)


@part("fp8", "opaque")
class Fp8Rowwise(TorchaoLayer):
    def config(self):
        from torchao.float8 import Float8LinearConfig

        return Float8LinearConfig.from_recipe_name("rowwise")


# Wrappers


@wrapper()
class Residual(Wrapper):
    def forward(self, x):
        return x + self.inner(x)


@wrapper()
class CalledTwice(Wrapper):
    def forward(self, x):
        return self.inner(self.inner(x).tanh())


@wrapper()
class InChunks(Wrapper):
    def forward(self, x):
        return torch.cat([self.inner(chunk) for chunk in x.chunk(2)])


@wrapper("opaque")
class WithoutGradients(Wrapper):
    def forward(self, x):
        with torch.no_grad():
            shift = self.inner(x)
        return x + shift


@wrapper("opaque")
class WithoutAutocast(Wrapper):
    def forward(self, x):
        with torch.autocast("cpu", enabled=False):
            return self.inner(x.to(next(self.parameters()).dtype))


@wrapper("opaque")
class MathAttentionOnly(Wrapper):
    def forward(self, x):
        with sdpa_kernel(SDPBackend.MATH):
            return self.inner(x)


@wrapper("opaque")
class Profiled(Wrapper):
    def forward(self, x):
        with torch.profiler.record_function("block"):
            return self.inner(x)


@wrapper("opaque")
class SavedTensorHooks(Wrapper):
    def forward(self, x):
        with torch.autograd.graph.saved_tensors_hooks(self.pack, self.unpack):
            return self.inner(x)

    @staticmethod
    @torch.compiler.disable
    def pack(tensor):
        CALLS["pack"] += 1
        return tensor.detach().clone()

    @staticmethod
    @torch.compiler.disable
    def unpack(tensor):
        CALLS["unpack"] += 1
        return tensor


@wrapper("opaque", "recomputes")
class Checkpointed(Wrapper):
    def forward(self, x):
        return checkpoint(self.inner, x, use_reentrant=False)


@wrapper("opaque", "recomputes", "reentrant")
class CheckpointedReentrant(Wrapper):
    def forward(self, x):
        return checkpoint(self.inner, x, use_reentrant=True)


@wrapper("opaque", "transforms")
class Vmapped(Wrapper):
    def forward(self, x):
        return torch.func.vmap(self.inner, randomness="different")(x[:, None])[:, 0]


@wrapper("opaque", "transforms")
class Tangent(Wrapper):
    def forward(self, x):
        value, tangent = torch.func.jvp(self.inner, (x,), (torch.ones_like(x),))
        return value + tangent / 100


@wrapper("opaque", "transforms")
class DualLevel(Wrapper):
    def forward(self, x):
        with forward_ad.dual_level():
            return forward_ad.unpack_dual(self.inner(forward_ad.make_dual(x, torch.ones_like(x)))).primal


@wrapper()
class Functional(Wrapper):
    def forward(self, x):
        weights = {name: weight * 1 for name, weight in self.inner.named_parameters()}
        return torch.func.functional_call(self.inner, weights, (x,))


@wrapper("opaque")
class Compiled(Wrapper):
    def __init__(self, inner):
        super().__init__(torch.compile(inner, backend="aot_eager"))

    def forward(self, x):
        return self.inner(x)


@wrapper("opaque")
class NotCompiled(Wrapper):
    @torch.compiler.disable
    def forward(self, x):
        return self.inner(x)


@wrapper("opaque")
class OnAThread(Wrapper):
    @torch.compiler.disable
    def forward(self, x):
        grad = torch.inference_mode() if torch.is_inference_mode_enabled() else nullcontext()
        cast = {"dtype": torch.get_autocast_dtype("cpu"), "enabled": torch.is_autocast_enabled("cpu")}
        wants_gradients = torch.is_grad_enabled()

        def call():
            with grad, torch.set_grad_enabled(wants_gradients), torch.autocast("cpu", **cast):
                return self.inner(x)

        return on_a_thread(call)


def on_a_thread(function):
    """Its result or its exception, from a thread of its own."""
    results, errors = [], []

    def work():
        try:
            results.append(function())
        except Exception as error:
            errors.append(error)

    thread = threading.Thread(target=work)
    thread.start()
    thread.join()
    if errors:
        raise errors[0]
    return results[0]
