"""A sample's shadow is the whole shadow at its places, for each kind of op and through any view."""

import contextlib
import math
import random

import pytest
import torch
import torch.nn.functional as F

from precision_hooks.compat.compiler import flex_attention_in_pieces
from precision_hooks.compat.tensors import untracked
from precision_hooks.shadow.engine import Gap, Shadow
from precision_hooks.shadow.picks import spread, take
from precision_hooks.shadow.sampling import FULL, Budget
from precision_hooks.shadow.store import Store
from precision_hooks.trace.listeners import Listener, PassKind
from precision_hooks.trace.op_table import FLEX
from precision_hooks.trace.tracer import Tracer
from tests.support import BF16
from tests.trace.support import session_of

TINY = Budget(bytes=1 << 20, whole=256, sample=128, rows=8, kept=1024, work=6144)
E4M3 = torch.float8_e4m3fn


class Shadows(Listener):
    def __init__(self, graph):
        self.tiny, self.full = Shadow(graph, TINY), Shadow(graph, FULL)

    def before_write(self, op):
        self.tiny.before_write(op)
        self.full.before_write(op)

    def after_op(self, op):
        self.tiny.after_op(op)
        self.full.after_op(op)


def shadowed(function, *args):
    with session_of() as session:
        session.listeners.keep([both := Shadows(session.start_pass(PassKind.TRAINING).graph)])
        result = function(*args)
    return result, both


def random_tensors(shapes):
    torch.manual_seed(0)
    return [torch.randn(shape).to(BF16) for shape in shapes]


def places(size, count):
    return torch.randint(size, count, generator=torch.Generator().manual_seed(0))


ROWS, IMAGE, HEADS = (4, 40, 32), (2, 8, 20, 20), (2, 4, 48, 8)
STATISTICS = torch.zeros(8, dtype=BF16), torch.ones(8, dtype=BF16)
OPS = {
    "pointwise": (lambda x, y: (x * y).sin() + 1, ROWS, (40, 1)),
    "in place": (lambda x, y: (x * 3).add_(y).exp_(), ROWS, ROWS),
    "out": (lambda x, y: torch.mul(x * 3, y, out=torch.empty_like(x)), ROWS, ROWS),
    "linear": (lambda x, w, b: F.linear(x * 3, w, b), ROWS, (400, 32), (400,)),
    "many classes": (lambda x, w: F.linear(x * 3, w).log_softmax(-1), (40, 32), (1000, 32)),
    "vector": (lambda x, w: (x * 3) @ w, (400, 32), (32,)),
    "bmm": (lambda x, y: (x * 3) @ y, ROWS, (4, 32, 100)),
    "baddbmm": (lambda x, y, z: torch.baddbmm(z, x * 3, y, alpha=0.5), ROWS, (4, 32, 50), (40, 50)),
    "einsum": (lambda x, y: torch.einsum("...td,de->...te", x * 3, y), ROWS, (32, 50)),
    "softmax": (lambda x: (x * 3).softmax(-1), ROWS),
    "softmax over rows": (lambda x: x.softmax(1), ROWS),
    "layer norm": (lambda x, w: F.layer_norm(x * 3, (32,), w, w), ROWS, (32,)),
    "rms norm": (lambda x, w: F.rms_norm(x * 3, (32,), w), ROWS, (32,)),
    "mean": (lambda x: (x * 3).mean(-1), ROWS),
    "variance": (lambda x: (x * 3).var(-1, keepdim=True), ROWS),
    "sum of all": (lambda x: x.sum(), (100, 100)),
    "mean of all": (lambda x: x.mean(), (100, 100)),
    "norm of all": (lambda x: x.norm(), (100, 100)),
    "spread of long rows": (lambda x: x.std(1), (2, 9000)),
    "scan": (lambda x: x.cumsum(1), (4, 300, 8)),
    "long scan": (lambda x: x.cumsum(1), (2, 9000)),
    "cat": (lambda x, y: torch.cat([y, x * 3], -1), ROWS, ROWS),
    "cat of rows": (lambda x, y: torch.cat([y, x * 3], 1), ROWS, (4, 1, 32)),
    "repeat": (lambda x: (x * 3).repeat(2, 1, 2, 2), ROWS),
    "roll and flip": (lambda x: (x * 3).roll((3, -50), (1, 2)).flip(1), ROWS),
    "padding": (lambda x: F.pad(x * 3, (1, 2, 3, -1), value=2.0), ROWS),
    "reflection": (lambda x: F.pad(x * 3, (1, 2, 3, 4), "reflect"), IMAGE),
    "replication": (lambda x: F.pad(x * 3, (1, 2, 3, 4), "replicate"), IMAGE),
    "nearest neighbours": (lambda x: F.interpolate(x * 3, scale_factor=(2, 3)), IMAGE),
    "reshape that copies": (lambda x: (x * 3).view(4, 40, 4, 8).transpose(2, 3).reshape(160, 32), ROWS),
    "index_select": (lambda x: (x * 3).index_select(-1, places(32, (20,))), ROWS),
    "stack": (lambda x: torch.stack([x * 3, x * 5], -1), ROWS),
    "gather": (lambda x: (x * 3).gather(-1, places(32, (4, 40, 2))), ROWS),
    "index_add": (lambda x, y: x.clone().index_add_(0, places(100, (80,)), y), (100, 64), (80, 64)),
    "scatter_add": (lambda x, y: x.scatter_add(0, places(100, (80, 64)), y), (100, 64), (80, 64)),
    "index_put": (lambda x, y: x.index_put((places(100, (80,)),), y, accumulate=True), (100, 64), (80, 64)),
    "losses": (lambda x: F.cross_entropy(x * 3, places(32, (400,)), reduction="none"), (400, 32)),
    "remainder": (lambda x: (x * 3) % 2, ROWS),
    "constant": (lambda: torch.full(ROWS, 0.999, dtype=BF16),),
    "heads": (lambda x: (x * 3).view(4, 40, 4, 8).transpose(1, 2)[..., ::2].contiguous().exp(), ROWS),
    "complex": (lambda x: torch.fft.rfft((x * 3).float()).abs(), ROWS),
    "conv": (lambda x, w, b: F.conv2d(x, w, b, padding=1), IMAGE, (60, 8, 3, 3), (60,)),
    "conv with all settings": (lambda x, w: F.conv2d(x, w, None, (2, 1), (0, 3), (1, 2), 2), IMAGE, (6, 4, 3, 2)),
    "conv after an op": (lambda x, w: F.conv2d(x.relu(), w), IMAGE, (16, 8, 1, 1)),
    "conv1d": (lambda x, w: F.conv1d(x, w, padding="same", groups=8), (2, 8, 300), (8, 1, 5)),
    "conv3d": (lambda x, w: F.conv3d(x, w, stride=2), (1, 2, 20, 20, 20), (4, 2, 2, 2, 2)),
    "transposed conv": (lambda x, w, b: F.conv_transpose2d(x, w, b, 2, 1, 1), IMAGE, (8, 4, 3, 3), (4,)),
    "transposed conv in groups": (lambda x, w: F.conv_transpose1d(x, w, None, 4, 2, 0, 2), (2, 8, 200), (8, 3, 8)),
    "group norm": (lambda x, w: F.group_norm(x, 2, w, w), IMAGE, (8,)),
    "instance norm": (lambda x: F.instance_norm(x), IMAGE),
    "batch norm": (lambda x, w: F.batch_norm(x, None, None, w.float(), w.float(), True), IMAGE, (8,)),
    "batch norm in evaluation": (lambda x, w: F.batch_norm(x * 3, *STATISTICS, w, w), IMAGE, (8,)),
    "resampling": (lambda x: F.interpolate(x, scale_factor=1.7, mode="bilinear"), IMAGE),
    "pooling": (lambda x: F.avg_pool2d(x, 3, 2), IMAGE),
    "affine grid": (lambda theta: F.affine_grid(theta, (2, 1, 60, 50), align_corners=False), (2, 2, 3)),
    "grid sample": (
        lambda x, grid: F.grid_sample(x.float(), (grid / 3).float(), align_corners=True),
        IMAGE,
        (2, 30, 30, 2),
    ),
    "attention": (F.scaled_dot_product_attention, HEADS, HEADS, HEADS),
    "causal attention with shared keys": (
        lambda q, k, v: F.scaled_dot_product_attention(q * 3, k, v, is_causal=True, enable_gqa=True),
        HEADS,
        (2, 2, 48, 8),
        (2, 2, 48, 8),
    ),
    "masked attention": (
        lambda q, k, mask: F.scaled_dot_product_attention(q * 3, k, k, mask > 0),
        HEADS,
        (2, 4, 200, 8),
        (2, 1, 48, 200),
    ),
    "grouped matmul": (
        lambda x, w: torch._grouped_mm(x * 3, w, torch.tensor([10, 10, 90, 160], dtype=torch.int32)),
        (160, 32),
        (4, 32, 256),
    ),
}


@pytest.mark.parametrize("mode", [contextlib.nullcontext, torch.inference_mode])
@pytest.mark.parametrize("name", OPS)
def test_the_sample_is_the_whole_shadow_at_its_places(name, mode):
    if name == "grouped matmul" and torch.__version__ < "2.9":
        pytest.skip("it has no CPU kernel")
    if name == "causal attention with shared keys" and torch.__version__ < "2.9":
        pytest.skip("it has no fused CPU kernel")
    function, *shapes = OPS[name]
    with mode():
        result, shadows = shadowed(function, *random_tensors(shapes))
    sample, whole = untracked(shadows.tiny.store.sample, result), untracked(shadows.full.store.read, result)
    assert [each.reason for each in shadows.tiny.measured.values() if each.gap in (Gap.SIZE, Gap.KERNEL)] == []
    assert sample.exact.numel() <= TINY.kept
    assert torch.equal(sample.real, take(result, sample.picks)) and not torch.equal(sample.exact, sample.real.float())
    torch.testing.assert_close(sample.exact, take(whole, sample.picks), rtol=1e-4, atol=2e-5)


ON_CUDA = ["linear", "conv", "transposed conv", "group norm", "batch norm", "attention", "masked attention", "padding"]


@pytest.mark.gpu
@pytest.mark.parametrize("name", [*ON_CUDA, "causal attention with shared keys", "affine grid", "scan", "mean of all"])
def test_sampling_never_waits_for_a_gpu(name):
    function, *shapes = OPS[name]
    tensors = [tensor.cuda() for tensor in random_tensors(shapes)]
    torch.cuda.set_sync_debug_mode("error")
    try:
        result, shadows = shadowed(function, *tensors)
        sample, whole = untracked(shadows.tiny.store.sample, result), untracked(shadows.full.store.read, result)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    torch.testing.assert_close(sample.exact, take(whole, sample.picks), rtol=1e-4, atol=2e-5)


@pytest.mark.parametrize("scales", [((), ()), ((160, 1), (1, 256))], ids=["tensorwise", "rowwise"])
@pytest.mark.skipif(torch.__version__ < "2.13", reason="its CPU kernel is recent")
def test_a_scaled_matmul(scales):
    x, weight, *scales = random_tensors([(160, 32), (256, 32), *scales])
    operands = x.to(E4M3), weight.to(E4M3).T, *(scale.float().abs() + 0.5 for scale in scales)
    result, shadows = shadowed(lambda: torch._scaled_mm(*operands, out_dtype=BF16))
    sample = untracked(shadows.tiny.store.sample, result)
    exact = (operands[0].float() * operands[2]) @ (operands[1].float() * operands[3])
    torch.testing.assert_close(sample.exact, take(exact, sample.picks))


@pytest.mark.skipif(torch.__version__ < "2.13", reason="graphs are replayed from torch 2.13 on")
def test_flex_attention_is_told_the_true_places_of_its_queries_and_keys():
    query, key, slopes = random_tensors([(2, 4, 48, 8), (2, 2, 48, 8), (4,)])

    def score(value, batch, head, row, column, slopes):
        return value + torch.ops.aten.index(slopes, [head]) * (column - row) / (8 + batch)

    def mask(batch, head, row, column):
        return column <= row

    def attend():
        arguments = query, key, key, score, (mask,), 0.3, {}, (slopes,), ()
        return Tracer.current().run_as_op(FLEX, flex_attention_in_pieces, *arguments)[0]

    result, shadows = shadowed(attend)
    sample, whole = untracked(shadows.tiny.store.sample, result), untracked(shadows.full.store.read, result)
    assert sample.exact.numel() < whole.numel()
    torch.testing.assert_close(sample.exact, take(whole, sample.picks), rtol=1e-4, atol=2e-5)


def test_rows_come_from_both_ends_and_the_middle_and_fewer_lie_among_more():
    rows = spread(4096, 16)
    assert len(set(rows)) == 16 and {row * 4 // 4096 for row in rows} == {0, 1, 2, 3} and {0, 4095} <= set(rows)
    assert all(set(spread(4096, fewer)) <= set(rows) for fewer in (1, 2, 3, 4, 8, 12))


def random_view(tensor, choose):
    for _ in range(choose.randint(1, 4)):
        dim = choose.randrange(tensor.dim())
        size, way = tensor.size(dim), choose.randrange(5)
        if way == 0:
            tensor = tensor.transpose(dim, choose.randrange(tensor.dim()))
        elif way == 1:
            start = choose.randrange(size)
            tensor = tensor.narrow(dim, start, choose.randint(1, size - start))
        elif way == 2:
            tensor = tensor.unflatten(dim, (choose.choice([n for n in range(1, size + 1) if size % n == 0]), -1))
        elif way == 3 and tensor.is_contiguous():
            tensor = tensor.view(-1, choose.choice([n for n in range(1, 25) if tensor.numel() % n == 0]))
        else:
            tensor = tensor[..., None, :: choose.choice([1, 2])].expand(*tensor.shape[:-1], 3, -1)
    return tensor


def test_a_sample_is_found_at_its_own_places_in_any_view():
    choose, found = random.Random(0), 0
    for _ in range(400):
        store, real = Store(math.inf), torch.arange(4 * 24 * 12.0).view(4, 24, 12).permute(choose.sample(range(3), 3))
        picks = tuple(spread(size, choose.choice([4, 8, size, size])) for size in real.shape)
        store.write(real, take(real, picks) + 0.5, picks)
        view = random_view(real, choose)
        if (sample := store.sample(view)) is not None:
            found += 1
            assert torch.equal(sample.exact, take(view, sample.picks) + 0.5)
            assert torch.equal(sample.real, take(view, sample.picks))
    assert found > 300


def test_keys_without_a_shadow_borrow_an_error_so_the_result_is_about_as_far_off_as_in_truth():
    def attend(query, key, value):
        return F.scaled_dot_product_attention(query * 8, key / 4 + 40, value)

    result, shadows = shadowed(attend, *random_tensors([(1, 2, 400, 32)] * 3))
    errors = []
    for shadow in (shadows.tiny, shadows.full):
        _, real, exact = untracked(shadow.store.sample, result)
        errors.append(((real - exact).norm() / exact.norm()).item())
    assert errors[1] > 0.3 and errors[0] == pytest.approx(errors[1], rel=0.5)


def test_an_op_that_reads_beyond_the_sample_makes_later_figures_lower_bounds():
    def gaps(function):
        return [each.gap for each in shadowed(function, *random_tensors([ROWS, (32, 32)]))[1].tiny.measured.values()]

    assert gaps(lambda x, w: (x @ w).mean(-1)) == [None, None]
    assert gaps(lambda x, w: (x @ w).mean(1)) == [None, Gap.FIGURES]
    assert gaps(lambda x, w: (x @ w)[:, 5].exp()) == [None, Gap.FIGURES]


def test_a_large_custom_op_is_refused_and_not_run_on_a_sample():
    calls = []

    @torch.library.custom_op("sampling_test::noted", mutates_args=())
    def noted(x: torch.Tensor) -> torch.Tensor:
        calls.append(x.shape)
        return x + 1

    _, shadows = shadowed(lambda x: noted((x * 3).float()), *random_tensors([(100, 100)]))
    assert len(calls) == 1 and list(shadows.tiny.measured.values())[-1].reason == "cannot be run twice"


def test_an_op_that_cannot_be_cut_is_a_gap_with_its_reason():
    _, shadows = shadowed(torch.dot, *random_tensors([(9000,)] * 2))
    (measured,) = shadows.tiny.measured.values()
    assert (measured.gap, measured.result) == (Gap.SIZE, None) and "too large" in measured.reason
