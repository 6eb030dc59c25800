"""Which cut each op takes. To sample one more op, say here along which dimensions its operands follow its result."""

import re
from collections.abc import Callable, Collection
from typing import NamedTuple

import torch

from ..trace.graph import OpGraph
from ..trace.op import Op
from ..trace.op_table import CONVOLUTIONS, FLEX, GROUPED_PRODUCTS, SOFTMAXES, Kind
from . import move_cuts, products
from .attention_cuts import Attention, FlexAttention
from .cuts import Cut, Dims, Given, along, operands_of
from .reductions import reduced_dims
from .sampling import Budget
from .special_cuts import (
    AffineGrid,
    Concatenation,
    Constant,
    Convolution,
    GroupedMatmul,
    Matmul,
    Normalization,
    RowWise,
    Scan,
)

_PER_PLANE = re.compile(r"(?:pool|upsample).*([123])d")  # the digit counts the last dimensions, which it mixes
_NO_REDUCTION = 0


class _Case(NamedTuple):
    """One call of an op."""

    op: Op
    given: Given  # the arguments that it reads
    shape: torch.Size  # of its first result
    budget: Budget
    graph: OpGraph

    @property
    def dims(self) -> range:
        return range(len(self.shape))

    def cut(self, dims: dict[str, Dims], whole: Collection[int] = (), *, is_layer: bool = False) -> Cut:
        """An operand that is not named is needed whole."""
        operands = operands_of(self.given, lambda name, tensor: dims.get(name))
        return Cut(self.given, self.shape, operands, whole, is_layer=is_layer)

    def in_rows(self, whole: Collection[int]) -> Cut:
        """Each operand lines up with the result's last dimensions."""
        operands = operands_of(self.given, lambda name, tensor: along(tensor, self.shape))
        is_amplifier = bool(whole) and (self.op.info.kind is Kind.AMPLIFIER or "softmax" in self.op.name)
        writer = self.graph.writer(operands[0].tensor) if is_amplifier else None
        if writer is not None and not writer.is_masked:  # a mask's error is not the scores'
            return RowWise(self.given, self.shape, operands, whole)
        return Cut(self.given, self.shape, operands, whole, is_sum=self.op.name in ("add", "mul"))


def cut_of(op: Op, given: Given, shape: torch.Size, budget: Budget, graph: OpGraph) -> Cut:
    """For an op that cannot be cut, one whose only part is the whole."""
    case, info = _Case(op, given, shape, budget, graph), op.info
    if info.is_pointwise:
        return case.in_rows(())
    if info.kind is Kind.ATTENTION and "backward" not in info.name:
        return (FlexAttention if info is FLEX else Attention)(info.name, given, shape)
    rule = _RULES.get(info.name, _per_plane)
    return rule(case) or case.cut({}, case.dims)


def _along_dim(case: _Case) -> Cut | None:
    """The result has the input's dimensions, and mixes those in `dim`."""
    wanted = case.given.get("dim", case.given.get("dims", -1))
    listed = [wanted] if isinstance(wanted, int) else wanted
    return case.in_rows([dim % len(case.shape) for dim in listed]) if case.shape and listed else None


def _layer_norm(case: _Case) -> Cut:
    return case.in_rows(case.dims[-len(case.given["normalized_shape"]) :])


def _scan(case: _Case) -> Cut | None:
    return Scan(case.given, case.shape, case.budget) if case.shape else None


def _reduction(case: _Case) -> Cut:
    if "other" in case.given:  # `max` of two tensors
        return case.in_rows(())
    source, reduced = case.given["self"], reduced_dims(case.given)
    places = iter(case.dims)
    dims = tuple(
        None if dim in reduced else dim if source.dim() == len(case.shape) else next(places)
        for dim in range(source.dim())
    )
    return case.cut({"self": dims})


def _stack(case: _Case) -> Cut:
    new = case.given.get("dim", 0) % len(case.shape)
    return case.cut({"tensors": tuple(dim for dim in case.dims if dim != new)}, [new])


def _gather(case: _Case) -> Cut | None:
    source = case.given["self"]
    if not case.shape or source.dim() != len(case.shape):
        return None
    mixed = case.given["dim"] % source.dim()
    whole = [dim for dim in case.dims if dim != mixed and source.size(dim) != case.shape[dim]]
    return case.cut({"self": along(source, case.shape, [mixed]), "index": tuple(case.dims)}, whole)


def _index_select(case: _Case) -> Cut | None:
    if not case.shape or case.given["index"].dim() != 1:
        return None
    mixed = case.given["dim"] % len(case.shape)
    return case.cut({"self": along(case.given["self"], case.shape, [mixed]), "index": (mixed,)})


def _scatter(case: _Case) -> Cut | None:
    """The index may send a value anywhere along `dim`."""
    tensors = [value for value in case.given.values() if isinstance(value, torch.Tensor)]
    if not case.shape:
        return None
    mixed = case.given["dim"] % len(case.shape)
    full = [tensor for tensor in tensors if tensor.dim() == len(case.shape)]
    whole = [dim for dim in case.dims if dim == mixed or any(each.size(dim) != case.shape[dim] for each in full)]
    dims = {
        name: along(case.given[name], case.shape, whole)
        for name in ("self", "src", "source")
        if torch.is_tensor(case.given.get(name))
    }
    if case.op.name.startswith("scatter"):
        dims["index"] = along(case.given["index"], case.shape, whole)
    return case.cut(dims, whole)


def _index_put(case: _Case) -> Cut | None:
    indices = case.given["indices"]
    if any(index is None for index in indices):
        return None
    whole = range(sum(index.dim() if index.dtype == torch.bool else 1 for index in indices))
    return case.cut({name: along(case.given[name], case.shape, whole) for name in ("self", "values")}, whole)


def _per_plane(case: _Case) -> Cut | None:
    """Pooling and resampling."""
    found = _PER_PLANE.search(case.op.name)
    if found is None or "backward" in case.op.name or "fractional" in case.op.name or "unpool" in case.op.name:
        return None
    return _mixes_last(case, int(found[1]))


def _mixes_last(case: _Case, dims: int) -> Cut:
    whole = case.dims[len(case.shape) - dims :]
    return case.cut(
        {name: along(case.given[name], case.shape, whole) for name in ("self", "input") if name in case.given}, whole
    )


def _short_time_transform(case: _Case) -> Cut | None:
    """Under inference mode, where the op arrives whole. Only the signals of a batch are independent."""
    signals = case.given["self"]
    has_batch = signals.dim() == (2 if case.op.name == "stft" else 3)
    return case.cut({"self": (0, *[None] * (signals.dim() - 1))}, case.dims[1:]) if has_batch else None


def _grid_sample(case: _Case) -> Cut:
    image = (0, 1, *[None] * (len(case.shape) - 2))
    operands = operands_of(case.given, lambda name, tensor: image if name == "input" else (0, *case.dims[2:], None))
    operands[0].leads = False
    return Cut(case.given, case.shape, operands, features=1)


def _loss(case: _Case) -> Cut | None:
    """Without a reduction. A loss of classes mixes those."""
    if case.given.get("reduction", 1) != _NO_REDUCTION or not case.shape:
        return None
    if case.given["self"].dim() == len(case.shape):
        return case.in_rows(())
    scores = (0, None, *case.dims[1:])
    is_soft = case.given["target"].is_floating_point()
    return case.cut({"self": scores, "target": scores if is_soft else tuple(case.dims)})


def _matmul(case: _Case) -> Cut | None:
    names = [name for name, value in case.given.items() if isinstance(value, torch.Tensor)]
    has_bias_first = case.op.name in ("addmm", "baddbmm")
    left, right = names[1:3] if has_bias_first else names[:2]
    first, second, last = case.given[left], case.given[right], len(case.shape) - 1
    if min(first.dim(), second.dim()) < 2:
        return _times_vector(case, left) if second.dim() == 1 and first.dim() > 1 else None
    batch = case.dims[-2:]
    is_transposed = case.op.name in ("linear", "_cdist_forward", "_euclidean_dist")
    dims = {name: along(case.given[name], case.shape) for name in names}
    dims[left] = (*along(first, case.shape, batch)[:-2], last - 1, None)
    dims[right] = (*along(second, case.shape, batch)[:-2], *((last, None) if is_transposed else (None, last)))
    operands = operands_of(case.given, lambda name, tensor: dims[name])
    cut = Matmul(case.given, case.shape, operands, is_layer=True)
    for operand in operands:
        operand.leads = operand.name == left
        if operand.name == right and not is_transposed and all(map(case.graph.is_activation, (first, second))):
            cut.keys = operand
    return cut


def _times_vector(case: _Case, name: str) -> Cut:
    return case.cut({name: (*case.dims, None)}, is_layer=True)


def _scaled_matmul(case: _Case) -> Cut:
    dims: dict[str, Dims] = {"self": (0, None), "mat2": (None, 1)}
    if case.given.get("bias") is not None:
        dims["bias"] = along(case.given["bias"], case.shape)
    cut = case.cut(dims, is_layer=True)
    for operand in cut.operands:
        operand.leads = operand.name == "self"
        dim = {"scale_a": 0, "scale_b": 1}.get(operand.name)
        if dim is not None and operand.tensor.dim() == 2 and operand.tensor.size(dim) > 1:
            operand.dims = (0, None) if dim == 0 else (None, 1)
            operand.shared = {dim: products.block_size(operand.tensor.size(dim), case.shape[dim])}
    return cut


def _grouped_matmul(case: _Case) -> Cut | None:
    left, right = case.given["self"], case.given["mat2"]
    if (left.dim(), right.dim()) == (2, 3) and case.given.get("bias") is None:
        return GroupedMatmul(case.given, case.shape)
    return _matmul(case) if case.op.name == "_grouped_mm" and left.dim() == right.dim() == 3 else None


def _einsum(case: _Case) -> Cut | None:
    """Under inference mode, where the op arrives whole."""
    terms, arrow, result = case.given["equation"].replace(" ", "").partition("->")
    if not arrow:
        return None
    operands = operands_of(case.given, lambda name, tensor: None)
    wanted = _letters(result, len(case.shape))
    for operand, term in zip(operands, terms.split(","), strict=True):
        letters = _letters(term, operand.tensor.dim())
        found = (wanted.index(letter) if letter in wanted else None for letter in letters)
        sizes = zip(found, operand.tensor.shape, strict=True)
        operand.dims = tuple(dim if dim is not None and size == case.shape[dim] else None for dim, size in sizes)
        operand.leads = operand.place == 0
    return Cut(case.given, case.shape, operands, is_layer=True)


def _letters(term: str, dims: int) -> list[str]:
    """An ellipsis becomes numbers, counted from its end."""
    before, _, after = term.partition("...")
    return [*before, *map(str, reversed(range(dims - len(before) - len(after)))), *after]


def _convolution(case: _Case) -> Cut | None:
    if case.given["input"].dim() != case.given["weight"].dim():  # it has no batch
        return None
    is_transposed = bool(case.given.get("transposed")) or "transpose" in case.op.name
    return Convolution(case.given, case.shape, is_transposed=is_transposed)


def _group_norm(case: _Case) -> Cut:
    groups = case.given["group" if "group" in case.given else "num_groups"]
    saved = case.op.outputs[1:3]
    return Normalization(case.given, case.shape, groups, case.given.get("eps", 1e-5), over_batch=False, saved=saved)


def _batch_norm(case: _Case) -> Cut:
    given, is_instance = case.given, case.op.name == "instance_norm"
    if not given.get("use_input_stats" if is_instance else "training", "no_" not in case.op.name):
        return case.cut({name: tuple(case.dims) if name == "input" else (1,) for name in given})
    eps, saved = given["eps" if "eps" in given else "epsilon"], case.op.outputs[1:3]
    if case.op.name == "miopen_batch_norm" or case.op.info.written:  # the last has its statistics among its outputs
        saved = []
    return Normalization(given, case.shape, case.shape[1], eps, over_batch=not is_instance, saved=saved)


def _weight_norm(case: _Case) -> Cut:
    kept = case.given.get("dim", 0)
    return case.in_rows([dim for dim in case.dims if dim != kept])


def _recurrent(case: _Case) -> Cut | None:
    """Only the sequences of a batch are independent."""
    if case.given.get("batch_sizes") or "input" not in case.given or len(case.shape) != 3:
        return None
    if case.op.name == "mkldnn_rnn_layer":
        return case.cut({"input": (None, 1, None), "hx_": (1, None), "cx_": (1, None)}, [0, 2])
    batch = 0 if case.given["batch_first"] else 1
    steps: Dims = (0, None, None) if batch == 0 else (None, 1, None)
    return case.cut({"input": steps, "hx": (None, batch, None), "cx": (None, batch, None)}, [1 - batch, 2])


_TABLE: dict[Callable[[_Case], Cut | None], Collection[str]] = {
    _along_dim: [
        *SOFTMAXES, "_log_softmax", "log_softmax", "sort", "topk", "glu", "diff",
        "_fft_r2c", "_fft_c2r", "_fft_c2c", "fft_fft", "fft_ifft", "fft_rfft", "fft_irfft",
    ],
    _layer_norm: ["native_layer_norm", "layer_norm", "_fused_rms_norm", "rms_norm"],
    _scan: ["cumsum", "cumprod", "logcumsumexp", "cummax", "cummin"],
    _reduction: [
        "sum", "nansum", "mean", "prod", "amax", "amin", "max", "min", "var", "std", "var_mean", "std_mean",
        "logsumexp", "linalg_vector_norm", "norm",
    ],
    _short_time_transform: ["stft", "istft"],
    _stack: ["stack"],
    _index_select: ["index_select"],
    lambda case: move_cuts.Reshape(case.given["self"], case.shape): ["reshape", "flatten"],
    _gather: ["gather"],
    _scatter: ["index_add", "index_copy", "index_fill", "scatter", "scatter_add", "scatter_reduce"],
    _index_put: ["index_put", "_index_put_impl"],
    _grid_sample: ["grid_sampler_2d", "grid_sampler_3d", "cudnn_grid_sampler", "grid_sampler"],
    _loss: [
        "nll_loss_forward", "nll_loss2d_forward", "nll_loss_nd", "cross_entropy_loss", "mse_loss", "l1_loss",
        "smooth_l1_loss", "huber_loss", "binary_cross_entropy", "binary_cross_entropy_with_logits",
    ],
    _matmul: ["mm", "bmm", "addmm", "baddbmm", "linear", "matmul", "mv", "_cdist_forward", "_euclidean_dist"],
    _scaled_matmul: ["_scaled_mm", "_scaled_mm_v2"],
    _grouped_matmul: GROUPED_PRODUCTS,
    _einsum: ["einsum"],
    _convolution: CONVOLUTIONS,
    _group_norm: ["native_group_norm", "group_norm"],
    _batch_norm: [
        "native_batch_norm", "_native_batch_norm_legit", "_native_batch_norm_legit_no_training", "batch_norm",
        "_batch_norm_with_update", "_batch_norm_no_update", "cudnn_batch_norm", "miopen_batch_norm", "instance_norm",
    ],
    _weight_norm: ["_weight_norm_interface", "_weight_norm"],
    _recurrent: ["mkldnn_rnn_layer", "_cudnn_rnn", "miopen_rnn", "lstm", "gru", "rnn_tanh", "rnn_relu"],
    lambda case: Concatenation(case.given, case.shape): ["cat", "concat"],
    lambda case: AffineGrid(case.given, case.shape): ["affine_grid_generator"],
    lambda case: Constant(case.given, case.shape, []): ["full", "new_full"],
    lambda case: move_cuts.repeat(case.given, case.shape): ["repeat"],
    lambda case: move_cuts.roll(case.given, case.shape): ["roll"],
    lambda case: move_cuts.flip(case.given, case.shape): ["flip"],
    lambda case: move_cuts.pad(case.op.name, case.given, case.shape): [
        "constant_pad_nd", "pad", "reflection_pad1d", "reflection_pad2d", "reflection_pad3d",
        "replication_pad1d", "replication_pad2d", "replication_pad3d",
    ],
    lambda case: move_cuts.enlarge(case.given, case.shape) or _per_plane(case): [
        "upsample_nearest1d", "upsample_nearest2d", "upsample_nearest3d",
    ],
    lambda case: _mixes_last(case, 2): ["tril", "triu", "linalg_inv_ex", "linalg_cholesky_ex"],
}  # fmt: skip
_RULES = {name: rule for rule, names in _TABLE.items() for name in names}
