"""Values that are put in 16 bits during a step: inputs, whole numbers, and log-probabilities."""

import math
from collections.abc import Sequence

import torch
from torch import nn

from ...compat.dispatch import callers_autocast
from ...compat.distributed import inputs_being_cast
from ...compat.tensors import last_block, named_tensors, plain
from ...facts import InputCast, InputCollapse, LogProbabilities, RangeCast, WholeNumbers
from ...policy.formats import is_16_bit
from ...trace.fusion import occurs_in_compiled_code
from ...trace.graph import OpGraph
from ...trace.listeners import Pass
from ...trace.op import Node, Op, Phase
from ...trace.session import OLD_TORCH
from ..reasons import Reason
from .base import EngineLimit, Need, Probe, ProbeContext

_MOST_VALUES = 1 << 18
_FEWEST = 16  # values in a series
_FAR_FROM_ZERO = 4  # nearer, a narrow spread is normal: probabilities, cosines, unit norms
_FLOAT32_NOISE = 1e-6
_FACTORIES = frozenset({"arange", "linspace", "range"})
_CASTS = {"_to_copy": 0, "to": 0, "copy": 1}  # and where their source is
_PROMOTING = frozenset({"mul", "div", "add", "sub", "rsub"})
_LOGARITHMS = frozenset({"_log_softmax", "logsumexp", "log", "cross_entropy_loss"})


class InputProbe(Probe):
    facts = (InputCast, InputCollapse)
    watches = (Reason.FIRST_STEPS, Reason.EVALUATION)
    ops = frozenset({"_to_copy", "to"})

    def __init__(self, context: ProbeContext) -> None:
        super().__init__(context)
        self._batches = 0

    def batch_cast(self, before: object, after: object) -> None:
        self._batches += 1
        cast = dict(named_tensors(after, "batch")) if self._batches <= 2 else {}
        for name, tensor in named_tensors(before, "batch") if cast else ():
            self._check(name, tensor, cast.get(name, tensor).dtype)

    def after_op(self, op: Op) -> None:
        """FSDP and DeepSpeed cast a module's inputs by themselves."""
        source = op.args[0]
        if not op.node or op.node.is_activation or source.requires_grad or not self.context.run.is_sharded:
            return
        call = inputs_being_cast() or {}
        inputs = (named for kind in ("args", "kwargs") for named in named_tensors(call.get(kind), kind))
        if name := next((name for name, tensor in inputs if tensor is source), None):
            self._check(name, source, op.node.dtype)

    def _check(self, name: str, tensor: torch.Tensor, dtype: torch.dtype) -> None:
        if not is_16_bit(dtype) or tensor.dtype == dtype:
            return
        if (values := _large_whole_numbers(tensor, dtype)) is not None:
            self.context.tell(InputCast(name, _measure(values, dtype)))
        elif collapse := worst_collapse(name, tensor, dtype):
            self.context.tell(collapse)

    def step(self) -> None:
        self._batches = 0

    def verdict(self, blind_spots: Sequence[str]) -> None:
        if OLD_TORCH in blind_spots and self.context.run.is_sharded:
            self.cannot(OLD_TORCH)


class _OpProbe(Probe):
    """What the replay of a compiled graph shows waits for the end of the pass, since a fused kernel may not round."""

    needs = (Need.OPS,)

    def __init__(self, context: ProbeContext) -> None:
        super().__init__(context)
        self._graph: OpGraph | None = None
        self._waiting: list[tuple[Node, object]] = []
        self._verdicts: dict[str, bool] = {}  # by line. The first pass has a shadow, and so knows most

    def pass_started(self, current: Pass) -> None:
        self._graph = current.graph

    def pass_ended(self, results: Sequence[torch.Tensor]) -> None:
        graph, waiting, self._graph, self._waiting = self._graph, self._waiting, None, []
        for node, fact in waiting:
            if graph and node.site.line not in self._verdicts:
                self._verdicts[node.site.line] = bool(occurs_in_compiled_code(graph, node, [node.index]))
            if self._verdicts[node.site.line]:
                self.context.tell(fact)

    def _tell(self, op: Op, fact: object) -> None:
        if op.node and op.node.replay:
            self._waiting.append((op.node, fact))
        else:
            self.context.tell(fact)


class RangeProbe(_OpProbe):
    facts = (RangeCast,)
    watches = (Reason.FIRST_STEPS, Reason.EVALUATION, Reason.LONGER_INPUT, Reason.LATER_LOOK)
    ops = _FACTORIES | _CASTS.keys() | _PROMOTING | {"cumsum"}

    def after_op(self, op: Op) -> None:
        result = plain(op.result)
        if result is None or not is_16_bit(result.dtype) or result.numel() < 8 or op.phase is not Phase.FORWARD:
            return
        for source in self._exact_values(op, result):
            if (values := _large_whole_numbers(source, result.dtype)) is not None and _is_range(values):
                self._tell(op, RangeCast(op.site, _measure(values, result.dtype)))

    def _exact_values(self, op: Op, result: torch.Tensor) -> list[torch.Tensor]:
        """What the op put in its 16-bit dtype, as it was or as it should have been."""
        if op.name in _CASTS or op.name in _PROMOTING:
            given = [op.args[_CASTS[op.name]]] if op.name in _CASTS else op.args[:2]
            sources = [t for t in map(plain, given) if t is not None and t.dtype not in (result.dtype, torch.bool)]
            sources = [t for t in sources if not t.requires_grad and not isinstance(t, nn.Parameter) and t.numel() >= 8]
            return sources
        if op.info.written or result.numel() > 16 * _MOST_VALUES:
            return []
        return [op.func(*op.args, **{**op.kwargs, "dtype": torch.float32})]


class LogProbabilityProbe(_OpProbe):
    facts = (LogProbabilities,)
    gap = EngineLimit(
        lambda traits: True,
        "under a GPU's autocast it is not judged, since torch's own cross_entropy would flag every run",
    )
    ops = _LOGARITHMS | {"_softmax", "add", "clamp", "clamp_min", "gather", "index"}

    def __init__(self, context: ProbeContext) -> None:
        super().__init__(context)
        self._probabilities: dict[int, tuple[torch.Size, int]] = {}  # 16-bit softmaxes, and what is made of them

    def after_op(self, op: Op) -> None:
        source, result = op.args[0], op.result
        if op.phase is not Phase.FORWARD or not is_16_bit(result.dtype) or not getattr(source, "requires_grad", False):
            return
        if op.name in ("_log_softmax", "logsumexp", "_softmax"):
            classes = source.numel() // max(1, result.numel()) if op.name == "logsumexp" else _along(source, op.args[1])
        elif op.name == "cross_entropy_loss":  # with class weights and label smoothing, it arrives in one piece
            classes = _along(source, min(1, source.dim() - 1))
        else:
            shape, classes = self._probabilities.pop(id(source), (None, 0))
            if shape != source.shape:
                return
        if op.name not in _LOGARITHMS:
            self._probabilities[id(result)] = result.shape, classes
        elif result.device.type == "cpu" or not callers_autocast(result.device.type)[0]:
            self._tell(op, LogProbabilities(op.site, result.dtype, classes))

    def gradients(self) -> None:
        self._probabilities.clear()


def _along(tensor: torch.Tensor, dim: int) -> int:
    return tensor.size(dim) if tensor.dim() else 1


def _large_whole_numbers(tensor: torch.Tensor, dtype: torch.dtype) -> torch.Tensor | None:
    """The last values, as float32 on the CPU, if all are whole and some are beyond what the dtype holds exactly."""
    if tensor.is_complex() or tensor.dtype.itemsize == 1 or not tensor.dim():
        return None
    values = last_block(tensor, _MOST_VALUES).flatten().float()
    magnitudes = values.abs()
    if not magnitudes.max() > 2 / torch.finfo(dtype).eps:
        return None
    values = values[magnitudes < 2**24].cpu()  # beyond that, every float32 is whole
    return values if values.numel() > 1 and torch.equal(values, values.round()) else None


def _is_range(values: torch.Tensor) -> bool:
    steps = values.unique_consecutive().diff()
    return steps.numel() >= 7 and bool((steps == steps.median()).float().mean() >= 0.8)


def _measure(values: torch.Tensor, dtype: torch.dtype) -> WholeNumbers:
    distinct = values.unique()
    rounded = distinct.to(dtype).float()
    largest = max(1, int(distinct.abs().max()))
    return WholeNumbers(
        dtype,
        distinct=distinct.numel(),
        distinct_after=rounded.unique().numel(),
        changed=int((rounded != distinct).sum()),
        largest=largest,
        gap=math.gcd(*distinct.diff().long().unique().tolist()),
        spacing=torch.finfo(dtype).eps * 2 ** (largest.bit_length() - 1),
    )


def worst_collapse(name: str, tensor: torch.Tensor, dtype: torch.dtype) -> InputCollapse | None:
    """Of the whole tensor, of its worst column, and of its typical sample, the one that rounding flattens most."""
    if not tensor.is_floating_point() or tensor.numel() < _FEWEST:
        return None
    values = last_block(tensor, 1 << 16).cpu().double()
    found = [_collapse(name, "", values.flatten(), dtype)]
    if values.dim() > 1:
        columns, samples = values.flatten(0, -2).T, values.flatten(1)
        column, sample = int(_errors(columns, dtype).argmax()), int(_errors(samples, dtype).median(0).indices)
        found.append(_collapse(name, f"column {tensor.size(-1) - len(columns) + column}", columns[column], dtype))
        found.append(_collapse(name, "a typical sample", samples[sample], dtype))
    worst = found[0] if found[0].error > 0.5 else max(found, key=lambda collapse: collapse.error)
    return worst if worst.error else None


def _errors(series: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """For each row, the rounding error beside the spread of its values; 0 where that says nothing."""
    if series.size(1) < _FEWEST:
        return torch.zeros(len(series))
    spread, size = series.std(1), series.mean(1).abs()
    errors = (series.to(dtype) - series).std(1) / spread
    return errors.where((size > _FAR_FROM_ZERO) & (spread > _FLOAT32_NOISE * size) & errors.isfinite(), 0)


def _collapse(name: str, part: str, values: torch.Tensor, dtype: torch.dtype) -> InputCollapse:
    before, after = len(values.unique()), len(values.to(dtype).unique())
    return InputCollapse(name, part, dtype, before, after, values.mean().item(), _errors(values[None], dtype).item())
