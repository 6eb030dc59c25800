"""Runs the trainer's model over all episodes, in one precision after another, and leaves it as it was."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, TypeVar

import torch
from torch import nn

from ...compat import reruns
from ...compat.patching import Lifetime
from ...errors import PrecisionError, PrecisionRuntimeError, PrecisionValueError
from ...float32 import run_in_float32
from ...float32.run import describe
from ...float32.sandbox import Sandbox, same_values
from ...policy.formats import FLOAT32, format_of
from ...util.memory import is_out_of_memory
from ..modes import RealOps
from .episodes import Episode
from .logits import logits_in_pieces

_Result = TypeVar("_Result")


class TrainersModel:
    def __init__(self, model: Callable[..., Any], temperature: float, on_progress: Callable[[str], object]) -> None:
        self.model, self.temperature, self._on_progress = model, temperature, on_progress
        self.roots: list[nn.Module] = [model] if isinstance(model, nn.Module) else []
        self.coarsest_format = FLOAT32
        self.draws = self.makes_choices = self.is_compiled = False

    def ids_of(self, episode: Episode) -> torch.Tensor:
        """On a module's device. A function gets them where the user had them."""
        first = next(self.model.parameters(), None) if isinstance(self.model, nn.Module) else None
        return episode.ids if first is None or first.is_meta else episode.ids.to(first.device)

    def log_probs(self, episodes: Sequence[Episode], label: str) -> torch.Tensor:
        """Of all episodes' tokens in a row. Call it inside one of the runs below."""
        found = []
        for number, episode in enumerate(episodes, 1):
            self._on_progress(f"{label}: sequence {number:,} of {len(episodes):,}")
            ids, start = self.ids_of(episode), episode.prompt_length
            for logits in logits_in_pieces(self.model, ids, start - 1):
                tokens = ids[start : start + len(logits), None].to(logits.device, torch.int64)
                if len(tokens) and not 0 <= int(tokens.min()) <= int(tokens.max()) < logits.size(-1):
                    raise PrecisionValueError(f"the sequences have ids outside the model's {logits.size(-1):,} words")
                found.append((logits[: len(tokens)] / self.temperature).log_softmax(-1).gather(-1, tokens)[:, 0].cpu())
                start += len(logits)
        return torch.cat(found).double()

    def as_it_is(self, work: Callable[[], _Result]) -> _Result:
        try:
            with self.sandboxed() as ops, ops:
                result = work()
        except Exception as error:
            if isinstance(error, PrecisionError) or is_out_of_memory(error):
                raise
            raise PrecisionRuntimeError(f"the model raised {describe(error)}") from error
        self.roots, self.coarsest_format = ops.sandbox.roots, ops.coarsest_format
        self.draws, self.makes_choices = bool(ops.draws), ops.makes_choices
        return result

    def in_float32(self, work: Callable[[], _Result]) -> _Result:
        """Raises `NoFloat32Run`."""
        with torch.no_grad():
            return run_in_float32(work, models=self.roots).output

    def in_bfloat16(self, work: Callable[[], _Result]) -> _Result | None:
        """With bfloat16 weights, as most samplers have them. None if it cannot run so."""

        def rounded(parameter: torch.Tensor) -> torch.Tensor:
            is_wide = format_of(parameter.dtype) is not None and parameter.dtype.itemsize > 1
            return parameter.detach().to(torch.bfloat16 if is_wide else parameter.dtype)

        try:
            with self.sandboxed(rounded) as ops, ops:
                return work()
        except (RuntimeError, AssertionError, TypeError, ValueError):
            return None

    @contextmanager
    def sandboxed(self, values_for: Callable[[torch.Tensor], torch.Tensor] = same_values) -> Iterator[RealOps]:
        """Compiled code runs eagerly, since it would be compiled again for each length."""

        def call_module(proceed: Callable[..., Any], module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
            if reruns.is_mode_on(ops):
                sandbox.adopt(module)
            return proceed(module, *args, **kwargs)

        with torch.no_grad(), Lifetime() as during:
            sandbox = Sandbox(during, values_for)
            ops = RealOps(sandbox, ())
            for root in self.roots:
                sandbox.adopt(root)
            torch.set_autocast_cache_enabled(False)
            during.enter_context(torch.compiler.set_stance("force_eager"))
            reruns.before_compiled_calls(during, lambda: setattr(self, "is_compiled", True))
            reruns.around_module_calls(during, call_module)
            yield ops
