"""Which precision a run really has, and who had a say in it."""

from collections import Counter
from collections.abc import Iterable

import torch

from ..facts import Engine, Model, Request, Run, Settings, TensorInfo
from ..policy.precision import FP8, FP32, HALF, Precision, precision_of
from .wording import ask_for

OPTION = "the guard's precision option"


def requests(wanted: Precision | None, run: Run) -> tuple[Request, ...]:
    """From the user's wish to what wins: the option, the framework's settings, then the engine."""
    chain = list(run.settings.requests)
    if wanted is not None:
        if _only_asserts(wanted, run.settings):
            chain = [r for r in chain if r.precision.compute_dtype not in (torch.float32, wanted.compute_dtype)]
        elif not chain:
            fix = f"ask the framework itself, with {ask_for(wanted, run)}"
            chain = [Request("the framework's default", FP32, fix)]
        chain.insert(0, Request(OPTION, wanted))
    if run.engine and (request := _engine_request(run.engine, chain[-1].precision if chain else FP32, run.settings)):
        chain.append(request)
    return tuple(chain)


def name_after_weights(models: Iterable[Model]) -> Precision:
    """The name of a run in which nobody declared anything."""
    weights = main_dtype(tensor for model in models for tensor in model.tensors)
    return precision_of(weights, weights)


def name_after_ops(precision: Precision, counts: Counter[torch.dtype]) -> Precision:
    """The user's own autocast names a run that asked for no compute dtype."""
    lowered = [dtype for dtype, _ in counts.most_common() if dtype in HALF]
    if not lowered or precision.weight_dtype != torch.float32 or counts[torch.float32] > counts[lowered[0]]:
        return precision
    return precision_of(torch.float32, lowered[0])


def main_dtype(tensors: Iterable[TensorInfo]) -> torch.dtype:
    """The dtype of most of the trained weights, or else of those that could be trained, or else of all."""
    weights = [tensor for tensor in tensors if tensor.is_float and not tensor.is_buffer]
    sizes: Counter[torch.dtype] = Counter()
    for tensor in [t for t in weights if t.trained] or [t for t in weights if t.requires_grad] or weights:
        sizes[tensor.dtype] += tensor.size
    return sizes.most_common(1)[0][0] if sizes else torch.float32


def declares_nothing(run: Run) -> bool:
    """Accelerate's `no` says nothing about the weights, where Lightning's default is called 32-true."""
    return not run.declared and run.settings.framework in ("accelerate", "transformers")


def _only_asserts(wanted: Precision, settings: Settings) -> bool:
    return wanted.accelerate is None and settings.framework in ("accelerate", "transformers")


def _engine_request(engine: Engine, asked: Precision, settings: Settings) -> Request | None:
    if not engine.owns_weights or asked == FP8:
        return None
    computed = [d if d in HALF else settings.autocast or d or asked.weight_dtype for d in engine.computed]
    lowered = [dtype for dtype in computed if dtype in HALF]
    if asked.compute_dtype in (lowered or computed):
        return None
    precision = precision_of(engine.master or asked.weight_dtype, (lowered or computed)[0])
    if engine.name == "DeepSpeed":
        fix = 'make "bf16" and "fp16" in the DeepSpeed config agree with what you ask for, or leave them out'
        return Request("DeepSpeed's JSON", precision, fix)
    fix = f'give FSDP the policy precision_hooks.fsdp_policy("{asked}", version={engine.name[-1]})'
    return Request(f"the {engine.name} policy", precision, fix)
