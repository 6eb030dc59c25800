"""Which precision a run really has, and who had a say in it. Nothing else makes a `Run`."""

import re
from collections import Counter
from collections.abc import Callable, Collection, Iterable
from dataclasses import replace

import torch

from ..facts import OPTION, Engine, Key, MatmulWork, Model, Request, Run, Settings, TensorInfo
from ..options import Options
from ..policy.precision import FP8, FP32, HALF, Precision, dtype_name, precision_of
from ..policy.resolve import resolve_precision

_ADAPTER = re.compile("lora|adapter", re.IGNORECASE)
_SHORT = {torch.float32: "fp32", torch.bfloat16: "bf16", torch.float16: "fp16"}


class Resolver:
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
        self.layout = next(filter(None, map(_layout, trained)), "")
        tensors = [tensor for model in trained for tensor in model.tensors]
        proven = [tensor for tensor in tensors if tensor.trained and tensor.key not in unproven]
        self.stored = main_dtype(proven if proven and unproven else tensors)
        default = FP32 if run.settings.casts_model else precision_of(self.stored, self.stored)
        self.run = replace(run, precision=run.requests[-1].precision if run.requests else default)

    def from_ops(self, seen: MatmulWork) -> None:
        """Where nobody asked for a precision, the dtype that does most of the matmuls' work decides."""
        run, work = self.run, Counter(seen.flops)
        if not run.requests and run.precision == FP32 and work and (main := work.most_common(1)[0][0]) in HALF:
            self.run = replace(run, precision=precision_of(torch.float32, main))
            self.lacks_autocast = not seen.saw_autocast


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
    if wanted is not None:
        if wanted.weight_dtype == wanted.compute_dtype != torch.float32 and not settings.casts_model:  # it only asserts
            chain = [r for r in chain if r.precision.compute_dtype not in (torch.float32, wanted.compute_dtype)]
        elif not chain and not settings.is_by_hand:
            fix = f"ask the framework itself, with {settings.wording.ask_for(wanted) or wanted}"
            chain = [Request("the framework's default", FP32, fix)]
        chain.insert(0, Request(OPTION, wanted))
    if run.engine and (request := _engine_request(run.engine, chain[-1].precision if chain else FP32, settings)):
        chain.append(request)
    return tuple(chain)


def _engine_request(engine: Engine, asked: Precision, settings: Settings) -> Request | None:
    if not engine.traits.owns_weights or asked == FP8:
        return None
    computed = [d if d in HALF else settings.autocast or d or asked.weight_dtype for d in engine.computed]
    lowered = [dtype for dtype in computed if dtype in HALF]
    if asked.compute_dtype in (lowered or computed):
        return None
    precision = precision_of(engine.master or asked.weight_dtype, (lowered or computed)[0])
    if engine.traits.has_json_config:
        fix = 'make "bf16" and "fp16" in the DeepSpeed config agree with what you ask for, or leave them out'
        return Request("DeepSpeed's JSON", precision, fix, is_engines=True)
    fix = f'give FSDP the policy precision_hooks.fsdp_policy("{asked}", version={engine.traits.fsdp_version})'
    return Request(f"the {engine.name} policy", precision, fix, is_engines=True)
