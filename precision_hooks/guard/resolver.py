"""Which precision a run really has, and who had a say in it. Nothing else makes a `Run`."""

import re
from collections import Counter
from collections.abc import Callable, Collection, Iterable
from dataclasses import replace
from typing import NamedTuple

import torch

from ..facts import OPTION, Engine, Key, MatmulWork, Model, Request, Run, Settings, TensorInfo
from ..options import Options
from ..policy.devices import Support
from ..policy.formats import is_8_bit, is_16_bit
from ..policy.fp8 import is_fp8_class
from ..policy.precision import BF16_MIXED, DTYPES, FP8, FP32, Precision, dtype_name, precision_of
from ..policy.resolve import resolve_precision, support_for

_ADAPTER = re.compile("lora|adapter", re.IGNORECASE)
_SHORT = {torch.float32: "fp32", torch.bfloat16: "bf16", torch.float16: "fp16"}


class PrecisionSupport(NamedTuple):
    precision: Precision
    support: Support


class Resolver:
    """Builds the `Run` up from the framework's settings, then the models, and at last the first ops."""

    def __init__(self, options: Options, settings: Settings, all_names: Callable[[], Iterable[str]]) -> None:
        self.run = Run(options, settings, all_names=all_names)
        self.stored = torch.float32  # the dtype of most trained weights
        self.lacks_autocast = False  # the model computes in 16 bits by its own dtypes
        self.layout = ""  # in words, where frozen and trained weights differ

    def from_settings(self, settings: Settings) -> None:
        self.run = replace(self.run, settings=settings)

    def from_models(self, models: list[Model], unproven: Collection[Key] = ()) -> None:
        """`unproven` weights have had no gradient, and may be a teacher that nobody froze."""
        trained = [model for model in models if any(tensor.trained for tensor in model.tensors)] or models
        run = replace(self.run, engine=next((model.engine for model in trained if model.engine), None))
        run = replace(run, requests=_requests(run), stored={t.dtype for model in models for t in model.tensors})
        run = replace(run, sizes={m.label: sum(t.size for t in m.tensors if not t.is_buffer) for m in models})
        run = replace(run, fp8=run.fp8._replace(is_asked=_asks_for_fp8(run), has_layers=any(map(_has_fp8, models))))
        self.layout = next(filter(None, map(_layout, trained)), "")
        tensors = [tensor for model in trained for tensor in model.tensors]
        proven = [tensor for tensor in tensors if tensor.trained and tensor.key not in unproven]
        self.stored = main_dtype(proven if proven and unproven else tensors)
        default = FP32 if run.settings.casts_model else precision_of(self.stored, self.stored)
        self.run = replace(run, precision=run.requests[-1].precision if run.requests else default)

    def from_ops(self, seen: MatmulWork) -> None:
        """Where nobody asked for a precision, the dtype that does most of the matmuls' work decides."""
        run = self.run
        main = max(seen.flops, key=seen.flops.__getitem__, default=torch.float32)
        fp8 = run.fp8._replace(share=seen.shares.get("float8", 0.0), is_emulated=seen.emulates_fp8)
        if (run.flops, run.fp8) != (seen.shares, fp8):
            run = replace(run, flops=seen.shares, fp8=fp8)
        if not run.requests and run.precision == FP32 and is_16_bit(main):
            run = replace(run, precision=precision_of(torch.float32, main))
            self.lacks_autocast = not (seen.saw_autocast or fp8.share)
        self.run = run

    def precision_in_effect(self) -> Precision:
        """What the report calls the run. Once ops have been seen, it is fp8 just if some of them ran in fp8."""
        run = self.run
        if _is_fp8(run):
            return FP8
        if run.precision == FP8:
            return precision_of(self.stored, DTYPES.get(next(iter(run.flops), ""), self.stored))
        return run.precision


def support_in_effect(run: Run) -> PrecisionSupport:
    """How the device runs the run's narrowest format. A request that it refuses comes first, whatever runs instead."""
    device, asked = run.settings.device, FP8 if run.fp8.is_asked else run.asked
    support = support_for(asked.compute_dtype, device)
    if support.level == "unsupported":
        return PrecisionSupport(asked, support)
    if _is_fp8(run):
        support = support_for(FP8.compute_dtype, device)
        if run.fp8.is_emulated and support.level != "emulated":
            support = Support("emulated", "the layers round to 8 bits, and then multiply in a wider dtype")
        return PrecisionSupport(FP8, support)
    precision = BF16_MIXED if run.precision == FP8 else run.precision  # what frameworks put around fp8 layers
    return PrecisionSupport(precision, support_for(precision.compute_dtype, device))


def _is_fp8(run: Run) -> bool:
    """The request stands until ops have been counted."""
    return bool(run.fp8.share) if run.flops else run.fp8.is_asked


def _asks_for_fp8(run: Run) -> bool:
    """Less a launcher's request that the script has overruled, which is a finding of its own."""
    return run.options.precision == FP8 or any(request.precision == FP8 for request in run.requests[-1:])


def _has_fp8(model: Model) -> bool:
    if any(is_8_bit(tensor.dtype) or tensor.quantized_as.startswith("float8") for tensor in model.tensors):
        return True
    lineages = {id(tensor.classes): tensor.classes for tensor in model.tensors}  # most tensors share one
    return any(map(is_fp8_class, set().union(*lineages.values())))


def main_dtype(tensors: Iterable[TensorInfo]) -> torch.dtype:
    """The dtype of most of the trained weights, or else of those that could be trained, or else of all."""
    weights = [tensor for tensor in tensors if tensor.is_float and not tensor.is_buffer]
    sizes: Counter[torch.dtype] = Counter()
    for tensor in [t for t in weights if t.trained] or [t for t in weights if t.requires_grad] or weights:
        sizes[tensor.dtype] += tensor.size
    return sizes.most_common(1)[0][0] if sizes else torch.float32


def _layout(model: Model) -> str:
    frozen: Counter[str] = Counter()
    trained: Counter[str] = Counter()
    for tensor in model.tensors:
        if not tensor.is_buffer and (tensor.is_float or tensor.is_quantized):
            kind = tensor.quantized_as or _SHORT.get(tensor.dtype) or dtype_name(tensor.dtype)
            (trained if tensor.requires_grad else frozen)[kind] += tensor.size
    if not (frozen and trained):
        return ""
    quantized = (tensor.quantized_as for tensor in model.tensors if tensor.is_quantized and not tensor.is_buffer)
    base, rest = next(quantized, frozen.most_common(1)[0][0]), trained.most_common(1)[0][0]
    if base == rest:
        return ""
    has_adapters = any(_ADAPTER.search(tensor.name) for tensor in model.tensors if tensor.requires_grad)
    return (
        f"base {base}, adapters {rest}" if has_adapters or model.loader == "peft" else f"frozen {base}, trained {rest}"
    )


def _requests(run: Run) -> tuple[Request, ...]:
    """From the user's wish to what wins: the option, the framework's settings, then the engine."""
    settings, wanted = run.settings, run.options.precision
    chain = list(settings.requests)
    if isinstance(wanted, str):  # "auto" yields to whatever the framework was told
        yields = wanted == "auto" and (chain or settings.is_by_hand)
        wanted = settings.applied or (None if yields else resolve_precision(wanted, settings.device))
    if wanted == FP8 and not (chain and chain[-1].precision == FP8):
        wanted = None  # layers that the script has converted give fp8 under any setting, so only the ops can tell
    if wanted is not None:
        if wanted.weight_dtype == wanted.compute_dtype != torch.float32 and not settings.casts_model:  # it only asserts
            chain = [r for r in chain if r.precision.compute_dtype not in (torch.float32, wanted.compute_dtype)]
        elif not chain and not settings.is_by_hand:
            fix = f"ask the framework itself, with {settings.wording.ask_for(wanted) or wanted}"
            chain = [Request("the framework's default", FP32, fix)]
        chain.insert(0, Request(OPTION, wanted))
    from_engine = run.engine and _engine_request(run.engine, chain[-1].precision if chain else FP32, settings)
    return (*chain, from_engine) if from_engine else tuple(chain)


def _engine_request(engine: Engine, asked: Precision, settings: Settings) -> Request | None:
    if not engine.traits.owns_weights or asked == FP8:
        return None
    computed = [d if d and is_16_bit(d) else settings.autocast or d or asked.weight_dtype for d in engine.computed]
    lowered = [dtype for dtype in computed if is_16_bit(dtype)]
    if asked.compute_dtype in (lowered or computed):
        return None
    precision = precision_of(engine.master or asked.weight_dtype, (lowered or computed)[0])
    if engine.traits.has_json_config:
        fix = 'make "bf16" and "fp16" in the DeepSpeed config agree with what you ask for, or leave them out'
        return Request("DeepSpeed's JSON", precision, fix, is_engines=True)
    fix = f'give FSDP the policy precision_hooks.fsdp_policy("{asked}", version={engine.traits.fsdp_version})'
    return Request(f"the {engine.name} policy", precision, fix, is_engines=True)
