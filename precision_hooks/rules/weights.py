"""The rule on the dtype that weights are stored in."""

from collections import Counter

import torch

from ..facts import Model, Run, TensorInfo
from ..policy.formats import is_16_bit
from ..policy.precision import FP8, SIXTEEN_BIT_DTYPES, dtype_name, precision_of
from ..report import Finding
from ..util.names import count, summarize
from ..util.patterns import suggest
from .base import Candidate, Findings, Rule
from .wording import are, ask_for, dtypes, either, keep_in_float32, name_of, pass_option, pass_patterns, spell

PARAM_DTYPE = Rule(
    "param-dtype",
    "Trained weights are stored in the wrong dtype.",
    severity="error",
    what="""After wrapping, a trained parameter is not stored in the precision's weight dtype. Trained means that it
        requires grad and an optimizer holds it, or, where no optimizer is known, that it gets a gradient. Where trained
        weights differ in dtype, some may be a teacher that nobody froze, so the finding waits for their first gradient,
        and still comes before the first update. Three cases only warn: a few trained 16-bit weights beside a frozen
        16-bit or quantized base, a few weights that are wider than asked, and an untrained parameter of another dtype
        in a 16-bit `-true` run. Float32 adapters on a frozen 16-bit base pass.""",
    why="""Mixed precision relies on float32 weights. In bfloat16, an update smaller than 1/512 of a weight rounds to
        nothing, and at fine-tuning rates nearly all are. A loss scaler refuses float16 weights outright.""",
    example="""
        model = AutoModelForCausalLM.from_pretrained(name)  # arrives in the checkpoint's bfloat16
        Trainer(precision="bf16-mixed").fit(Task(model))
    """,
    fix="""Load with `dtype=torch.float32`, or call `model.float()` before the optimizer is built. If you mean to train
        16-bit weights, ask for `bf16-true`, or set `weight_dtype`.""",
    limits="""Integer, complex and quantized tensors are skipped. DeepSpeed's float32 masters count as the stored
        weights, and 16-bit weights pass if a small copy of their optimizer is seen to make up for rounding.
        Under Accelerate's `no`, nothing is declared, so nothing is checked unless you give `precision`
        or `weight_dtype`.""",
)

_FEW = 0.25  # of the frozen base's size; for wider weights, of the model's

_NO_GRADIENT_YET = "the run ended before a gradient showed that they are trained"


@PARAM_DTYPE.check
def stored_wrongly(model: Model, run: Run) -> Findings:
    if not (run.requests or run.settings.casts_model or run.options.weight_dtype):  # nothing is declared
        return
    allowed = {run.weight_dtype, run.options.weight_dtype or run.asked.weight_dtype}
    if run.precision == FP8 and run.options.weight_dtype is None:
        allowed = {torch.float32, *SIXTEEN_BIT_DTYPES}  # its recipes differ
    if model.engine and model.engine.master in allowed:
        return
    weights = [tensor for tensor in model.tensors if not tensor.is_buffer]
    wrong = [t for t in weights if t.dtype not in allowed and t.is_float and not run.excludes(t) and not run.keeps(t)]
    trained = [t for t in wrong if t.trained and t.key not in model.unproven]
    trained = [t for t in trained if t.key not in model.compensated or _is_refused([t], run)]
    for are_wider in (False, True):
        group = [t for t in trained if (t.dtype.itemsize > run.weight_dtype.itemsize) == are_wider]
        if group and not (are_wider and _are_adapters(group, weights) and run.options.weight_dtype is None):
            yield _trained(group, weights, model, run)
    idle = [tensor for tensor in wrong if not tensor.trained]
    if (
        idle
        and model.settled
        and run.precision.weight_dtype == run.precision.compute_dtype
        and is_16_bit(run.precision.weight_dtype)
    ):
        yield PARAM_DTYPE.finding(
            f"{_subject(idle, 'untrained parameter')} in a {run.precision} run",
            why="they take other memory, and other kernels, than the rest",
            fix=either(f"cast them with .to({run.weight_dtype})", _if_meant(idle, run)),
            about=idle,
            evidence=_by_dtype(idle),
            severity="warning",
        )


def unexpected(wrong: list[TensorInfo], expected: torch.dtype, run: Run, *, is_file: bool = False) -> Finding:
    """The finding of `validate_param_dtypes`."""
    cast = f"load with dtype={expected} (as in from_pretrained), or cast with model.to({expected})"
    patterns = suggest([tensor.name for tensor in wrong], run.all_names())
    ways = [
        f"cast with model.to({expected}) before you save" if is_file else cast,
        f"if that is meant, pass {spell('exclude', patterns, run)}" if patterns else None,
    ]
    if all(tensor.dtype.itemsize > expected.itemsize for tensor in wrong):  # as adapters and norms are on purpose
        ways.reverse()
    noun = "tensor" if any(tensor.is_buffer for tensor in wrong) else "parameter"
    return PARAM_DTYPE.finding(
        f"{_subject(wrong, noun)}, expected {dtype_name(expected)}",
        why="",
        fix=either(*ways),
        about=wrong,
        evidence=_by_dtype(wrong),
    ).finding


def _trained(wrong: list[TensorInfo], weights: list[TensorInfo], model: Model, run: Run) -> Candidate:
    expected, found = run.weight_dtype, wrong[0].dtype
    narrow = is_16_bit(found) and not is_16_bit(expected)
    refused = _is_refused(wrong, run)
    is_wider = found.itemsize > expected.itemsize
    base = [t for t in weights if is_wider or (narrow and not t.trained and (is_16_bit(t.dtype) or t.is_quantized))]
    few = sum(tensor.size for tensor in wrong) < _FEW * sum(tensor.size for tensor in base)
    cast = _cast(wrong, model, run, only_these=few or model.loader == "peft")
    if is_wider and _are_adapters(wrong, weights):
        fix = f"drop {name_of('weight_dtype', run)}: {dtype_name(found)} is right for adapters"
    elif is_wider and few:
        fix = either(_if_meant(wrong, run), cast)
    elif narrow and not refused:
        stay = pass_option("weight_dtype", dtype_name(found), run)
        if run.settings.casts_model:
            stay = f"use {ask_for(precision_of(found, found), run)} or {spell('weight_dtype', dtype_name(found), run)}"
        fix = either(cast, f"to train in 16 bits on purpose, {stay}")
    else:
        fix = either(cast, None if refused else _if_meant(wrong, run))
    if refused:
        why = "the loss scaler refuses to unscale float16 gradients"
    elif narrow:
        why = "without float32 weights, small updates round to nothing"
    else:
        why = "they take other memory, and other kernels, than you asked for"
    keeps = "weight_dtype is" if run.options.weight_dtype else f"{run.precision} keeps weights in"
    return PARAM_DTYPE.finding(
        f"{_subject(wrong, 'trainable parameter')}, but {keeps} {dtype_name(expected)}",
        why=why,
        fix=fix,
        about=wrong,
        evidence=[*_by_dtype(wrong), _NO_GRADIENT_YET] if model.is_guess else _by_dtype(wrong),
        severity="warning" if model.is_guess or (few and not refused) else None,
    )


def _cast(wrong: list[TensorInfo], model: Model, run: Run, *, only_these: bool) -> str:
    """The way to the right dtype. If a cast made the wrong one, loading the model differently would not help."""
    expected, found, wording = run.weight_dtype, wrong[0].dtype, run.settings.wording
    load = f"load with from_pretrained(..., dtype={expected})"
    if wording.cast_by and wording.cast_by[1] == found:
        again = load if model.loaded_as == found and not only_these else "load the model again"
        return f"remove {wording.cast_by[0]}: an evaluation before training cast the model itself; then {again}"
    if only_these:
        keep = keep_in_float32(wrong, run) if is_16_bit(found) and expected == torch.float32 else None
        return either(keep, f"cast just the trained ones {wording.cast_when}: p.data = p.data.to({expected})")
    if model.loaded_as == expected:
        return f"remove the cast to {dtype_name(found)} that comes after from_pretrained"
    return load if model.loader == "transformers" else f"call model.to({expected}) {wording.cast_when}"


def _are_adapters(tensors: list[TensorInfo], weights: list[TensorInfo]) -> bool:
    """Whether these float32 tensors are all that is trained, and small beside the frozen rest."""
    size, frozen = sum(t.size for t in tensors), sum(t.size for t in weights if not t.trained)
    is_all = size == sum(t.size for t in weights if t.trained)
    return is_all and size < frozen and all(tensor.dtype == torch.float32 for tensor in tensors)


def _is_refused(tensors: list[TensorInfo], run: Run) -> bool:
    return run.settings.has_scaler and any(tensor.dtype == torch.float16 for tensor in tensors)


def _subject(tensors: list[TensorInfo], noun: str) -> str:
    return f"{count(len(tensors), noun)} {are(len(tensors))} {dtypes(tensor.dtype for tensor in tensors)}"


def _by_dtype(tensors: list[TensorInfo]) -> list[str]:
    """Which are which, where they differ."""
    found = Counter(tensor.dtype for tensor in tensors)
    lines = (f"{dtype_name(d)}: {summarize([t.name for t in tensors if t.dtype == d], 100)}" for d in found)
    return list(lines) if len(found) > 1 else []


def _if_meant(tensors: list[TensorInfo], run: Run) -> str | None:
    option = pass_patterns("exclude", tensors, run)
    return option and f"if that is meant, {option}"
