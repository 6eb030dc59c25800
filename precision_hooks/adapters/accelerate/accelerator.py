"""`guard_accelerator`: an Accelerator's methods, translated into the guard's events."""

import functools
import weakref
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import nn

from ...compat.patching import intercept, intercept_on
from ...compat.walk import derives_from, wrappers
from ...errors import PrecisionValueError
from ...facts import Settings
from ...guard.guard import Guard
from ...options import Options
from ...policy.fsdp import with_dtypes
from ...report import Finding, Report
from .. import launch
from ..handle import GuardHandle
from . import transformers
from .checkpoints import follow_accelerator
from .settings import is_fsdp2, read_settings, uses

_TAKE_ONLY_NUMBERS = ("mlflow", "aim", "clearml", "dvclive")
_runs: "weakref.WeakKeyDictionary[Any, AcceleratorRun]" = weakref.WeakKeyDictionary()


def guard_accelerator(accelerator: Any, **options: Any) -> GuardHandle:
    """Guard an `Accelerator`. Call it before `prepare`; docs/options.md describes the options.

    The result has `.report` and `close()`, and is a `with` block. Guarding the accelerator again replaces the guard.
    """
    parsed = launch.options_over(options)
    if not derives_from(type(accelerator), "Accelerator") or not hasattr(accelerator, "prepare"):
        raise PrecisionValueError(
            f"guard_accelerator needs an accelerate.Accelerator, not {type(accelerator).__name__}"
        )
    return AcceleratorRun(accelerator, parsed).handle


class AcceleratorRun:
    def __init__(self, accelerator: Any, options: Options, *, given: str | None = None, applied: str | None = None):
        """`given` is what the constructor got as `mixed_precision`; `applied`, what `run` put there."""
        self._owner = weakref.ref(accelerator)
        self.given, self.applied = given, applied
        self._trainer: Callable[[], Any] = lambda: None
        if (replaced := _runs.get(accelerator)) is not None:
            replaced.handle.abandon()
            self.given, self.applied, self._trainer = replaced.given, replaced.applied, replaced._trainer
        self._under_autocast: list[weakref.ref[nn.Module]] = []
        self._unlogged: list[dict[str, Any]] = []
        self._is_preparing = self._follows_trainer = False
        self._settings = read_settings(accelerator, self.given, self._trainer())
        self.guard = guard = Guard(options, self)
        self.handle: GuardHandle = GuardHandle(guard, accelerator)
        _runs[accelerator] = self
        launch.keep(self.handle)
        guard.start()
        with guard.shield():
            self._attach(accelerator)
        if accelerator._models:
            self._was_prepared([*accelerator._models, *accelerator._optimizers], together=False)

    def _attach(self, accelerator: Any) -> None:
        from accelerate.optimizer import AcceleratedOptimizer

        guard = self.guard
        if self.applied:
            guard.inspection.settle_auto(self._settings.requests[0].precision)
            guard.changes.note(f"applied {self._settings.requests[0].precision}")
        arounds: dict[str, Callable[..., Any]] = dict.fromkeys(("prepare", "prepare_optimizer"), self._prepare)
        arounds |= {"prepare_model": self._prepare_model, "init_trackers": self._init_trackers}
        arounds |= {"end_training": self._end_training}
        arounds |= {"backward": self._backward_and_step} if uses(accelerator, "DEEPSPEED") else {}
        arounds |= {"autocast": self._autocast} if guard.changes.op_lists else {}
        for method, around in arounds.items():
            guard.undo.callback(intercept_on(accelerator, method, around))
        if guard.is_checking:
            guard.undo.callback(intercept(AcceleratedOptimizer, "step", self._step))
            follow_accelerator(guard, accelerator)

    # The guard's host

    def settings(self) -> Settings:
        """The last that could be read: the accelerator may be gone, or another may have reset its shared state."""
        if (accelerator := self._owner()) is not None and accelerator.state.initialized:
            self._settings = read_settings(accelerator, self.given, self._trainer())
        return self._settings

    def scaler(self) -> Any:
        return getattr(self._owner(), "scaler", None)

    def autocast(self) -> str:
        is_lost = any((model := ref()) is not None and not _has_autocast(model) for ref in self._under_autocast)
        return "off" if is_lost else "the accelerator's"

    def other_modules(self) -> Mapping[str, nn.Module]:
        return transformers.modules_of_callbacks(self._trainer())

    def publish(self, report: Report, findings: list[Finding]) -> None:
        """Findings wait until there are trackers, since many scripts start them after `prepare`."""
        self._unlogged += [{"finding": f, "text": f"```\n{report.render(f)}\n```"} for f in findings]
        trackers = getattr(self._owner(), "trackers", None) or []
        for tracker in trackers:
            when = {"commit": False} if tracker.name == "wandb" else {"step": self.guard.steps}  # its steps only rise
            for item in self._unlogged:
                key = f"precision_hooks/{item['finding'].rule}"
                text = {} if tracker.name in _TAKE_ONLY_NUMBERS else {f"{key}/text": item["text"]}
                tracker.log({key: max(1, len(item["finding"].names)), **text}, **{"step": None, **when})
        self._unlogged = [] if trackers else self._unlogged

    # The accelerator's methods

    def _prepare_model(self, proceed: Callable[..., Any], model: nn.Module, *args: Any, **kwargs: Any) -> Any:
        evaluates = kwargs.get("evaluation_mode", len(args) > 1 and args[1])
        return self._around_prepare(functools.partial(proceed, model, *args, **kwargs), [model], evaluates)

    def _prepare(self, proceed: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        return self._around_prepare(functools.partial(proceed, *args, **kwargs), [*args, *kwargs.values()], False)

    def _around_prepare(self, prepare: Callable[[], Any], given: list[Any], evaluates: bool) -> Any:
        models = [item for item in given if isinstance(item, nn.Module)]
        optimizers = [item for item in given if isinstance(item, torch.optim.Optimizer)]
        if self._is_preparing or not (models or optimizers):
            return prepare()
        accelerator, guard = self._owner(), self.guard
        owned = uses(accelerator, "FSDP", "DEEPSPEED") and not evaluates
        # DDP wraps only a model that can be trained. Any other, one rank may prepare alone.
        together = not evaluates and any(owned or any(p.requires_grad for p in m.parameters()) for m in models)
        together = together and not any(getattr(model, "_is_accelerate_prepared", False) for model in models)
        with guard.shield():
            self._find_trainer()
            self._apply_fsdp_dtypes(accelerator)
            for model in models:
                guard.changes.widen(model, optimizers, engine_owns_weights=owned)
        if together:
            guard.before_wrap(models)
        self._is_preparing = True
        try:
            with ExitStack() as stack:
                for model in models:
                    stack.enter_context(guard.casting(model, engine_owns_weights=owned))
                result = prepare()
        finally:
            self._is_preparing = False
        self._was_prepared(result if isinstance(result, tuple | list) else [result], together=together)
        return result

    def _was_prepared(self, results: Any, *, together: bool) -> None:
        models = [item for item in results if isinstance(item, nn.Module)]
        optimizers = [getattr(item, "optimizer", item) for item in results if isinstance(item, torch.optim.Optimizer)]
        launch.note_guarded()
        roots = (module for model in models for module in wrappers(model))
        self._under_autocast += [weakref.ref(module) for module in roots if _has_autocast(module)]
        self.guard.check(models, optimizers, together=together, settled=False)
        self.guard.train()
        for model in models if self.guard.changes.op_lists else ():
            self.guard.changes.op_lists.follow(model)  # type: ignore[union-attr]

    def _find_trainer(self) -> None:
        if not self._follows_trainer and (trainer := self._trainer() or transformers.calling_trainer()) is not None:
            self._trainer, self._follows_trainer = weakref.ref(trainer), True
            transformers.follow_trainer(self.guard, trainer)

    def _apply_fsdp_dtypes(self, accelerator: Any) -> None:
        options = self.guard.run.options
        if uses(accelerator, "FSDP") and (options.fsdp_reduce_dtype or options.fsdp_buffer_dtype):
            plugin, version = accelerator.state.fsdp_plugin, 2 if is_fsdp2(accelerator) else 1
            self.guard.undo.callback(setattr, plugin, "mixed_precision_policy", plugin.mixed_precision_policy)
            dtypes = {"reduce_dtype": options.fsdp_reduce_dtype, "buffer_dtype": options.fsdp_buffer_dtype}
            plugin.mixed_precision_policy = with_dtypes(plugin.mixed_precision_policy, version, **dtypes)
            self.guard.changes.note_fsdp(version)

    def _step(self, proceed: Callable[..., Any], optimizer: Any, /, *args: Any, **kwargs: Any) -> Any:
        result = proceed(optimizer, *args, **kwargs)
        stepped = not torch.compiler.is_compiling() and optimizer.gradient_state.sync_gradients
        if stepped and optimizer.optimizer in self.guard.inventory.optimizers:
            self.guard.step(optimizer.optimizer)
        return result

    def _backward_and_step(self, proceed: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """DeepSpeed steps inside `backward`."""
        result = proceed(*args, **kwargs)
        if getattr(self._owner(), "sync_gradients", False):
            self.guard.step()
        return result

    @contextmanager
    def _autocast(self, proceed: Callable[..., Any], *args: Any, **kwargs: Any) -> Iterator[None]:
        assert self.guard.changes.op_lists is not None
        with proceed(*args, **kwargs), self.guard.changes.op_lists.applied():
            yield

    def _init_trackers(self, proceed: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        result = proceed(*args, **kwargs)
        with self.guard.ledger.protect("loggers"):
            self.publish(self.guard.report, [])
        return result

    def _end_training(self, proceed: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """It ends the trackers and the process group, so the verdict comes first."""
        self.guard.conclude()
        return proceed(*args, **kwargs)


def _has_autocast(module: nn.Module) -> bool:
    """`unwrap_model(keep_fp32_wrapper=False)` takes this attribute away, with the autocast around `forward`."""
    return "_original_forward" in vars(module)
