"""An Accelerator's methods, translated into the guard's events."""

import functools
import weakref
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import nn

from ...compat.deepspeed import is_deepspeed
from ...compat.distributed import has_fsdp
from ...compat.patching import Lifetime, Shared
from ...compat.walk import is_in_ddp, unwrap, wrappers
from ...facts import ENGINES, Settings, Traits
from ...guard.guard import Guard, Host
from ...options import Options
from ...report import Finding, Report
from .. import launched
from ..callbacks import for_each_logger
from . import transformers
from .checkpoints import follow_accelerator
from .settings import is_fsdp2, read_settings, uses
from .trainer_logs import TrainerLogs

_TAKE_ONLY_NUMBERS = ("mlflow", "aim", "clearml", "dvclive")
_MOST_UNTRACKED = 1000  # entries that wait for a tracker
_runs: "weakref.WeakKeyDictionary[Any, AcceleratorRun]" = weakref.WeakKeyDictionary()


class AcceleratorRun(Host):
    def __init__(
        self,
        accelerator: Any,
        options: Options,
        *,
        given: str | None = None,
        is_applied: bool = False,
        previous: Report | None = None,
    ) -> None:
        """`given` is what the constructor got as `mixed_precision`; `is_applied`, whether `run` put it there."""
        self._owner, self._options = weakref.ref(accelerator), options
        self._given, self._is_applied = given, is_applied
        self._trainer: Callable[[], Any] = lambda: None
        if (replaced := _runs.get(accelerator)) is not None:
            replaced.guard.abort()
            self._given, self._is_applied, self._trainer = replaced._given, replaced._is_applied, replaced._trainer
        self._under_autocast: list[weakref.ref[nn.Module]] = []
        self._side_models: list[nn.Module] = []
        self._untracked: deque[tuple[int, Mapping[str, float], Mapping[str, str]]] = deque(maxlen=_MOST_UNTRACKED)
        self._trainer_logs = TrainerLogs()
        self._is_preparing = self._follows_trainer = False
        self._settings = read_settings(accelerator, self._given, self._trainer(), is_applied=self._is_applied)
        self.guard: Guard = Guard(options, self, previous=previous)
        _runs[accelerator] = self
        self.guard.on_start(lambda: self._attach(accelerator))
        self.guard.lifetime.on_close(self._side_models.clear)

    def take_over(self, *, with_optimizers: bool = True) -> None:
        """Guard what the accelerator has prepared already."""
        if (accelerator := self._owner()) is not None and accelerator._models:
            optimizers = accelerator._optimizers if with_optimizers else []
            self._was_prepared([*accelerator._models, *optimizers], on_all_ranks=False)

    def follow(self, trainer: Any) -> None:
        if not self._follows_trainer:
            self._trainer, self._follows_trainer = weakref.ref(trainer), True
            transformers.follow_trainer(self.guard, trainer, self._settings.rank, self._trainer_logs)

    def expect_training(self) -> None:
        """The Trainer is about to prepare its model anew. Others, such as a reference model, are guarded with it."""
        trainer = self._trainer()
        self._side_models[:] = [m for m in trainer.accelerator._models if unwrap(m) is not unwrap(trainer.model)]

    def _attach(self, accelerator: Any) -> None:
        arounds: dict[str, Callable[..., Any]] = dict.fromkeys(("prepare", "prepare_optimizer"), self._prepare)
        arounds |= {"prepare_model": self._prepare_model, "init_trackers": self._init_trackers}
        arounds |= {"end_training": self._end_training}
        arounds |= {"autocast": self._autocast} if self._options.has_op_lists else {}
        for method, around in arounds.items():
            self.guard.lifetime.intercept_on(accelerator, method, around)
        if self.guard.is_checking:
            self.guard.lifetime.listen(_STEPS, self.guard)
            follow_accelerator(self.guard, accelerator)

    # The guard's host

    def settings(self) -> Settings:
        """The last that could be read: the accelerator may be gone, or another may have reset its shared state."""
        if (accelerator := self._owner()) is not None and accelerator.state.initialized:
            self._settings = read_settings(accelerator, self._given, self._trainer(), is_applied=self._is_applied)
        return self._settings

    def scaler(self) -> Any:
        return getattr(self._owner(), "scaler", None)

    def autocast(self) -> str:
        is_lost = any((model := ref()) is not None and not _has_autocast(model) for ref in self._under_autocast)
        return "off" if is_lost else "the accelerator's"

    def other_modules(self) -> Mapping[str, nn.Module]:
        return transformers.modules_of_callbacks(self._trainer())

    def log(self, findings: Mapping[Finding, str], step: int) -> None:
        counts = {f"precision_hooks/{finding.rule}": max(1, len(finding.names)) for finding in findings}
        texts = {f"precision_hooks/{finding.rule}/text": f"```\n{text}\n```" for finding, text in findings.items()}
        self._trainer_logs.counts |= counts
        self._untracked.append((step, counts, texts))
        self._log_to_trackers()

    def log_metrics(self, values: Mapping[str, float], step: int) -> None:
        self._trainer_logs.points.append((step, values))
        self._untracked.append((step, values, {}))
        self._log_to_trackers()

    def _log_to_trackers(self) -> None:
        """Entries wait until there are trackers, since many scripts start them after `prepare`."""
        trackers = getattr(self._owner(), "trackers", None)
        while trackers and self._untracked:
            for_each_logger(trackers, functools.partial(_log_to_tracker, *self._untracked.popleft()))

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
        engine = ENGINES["DeepSpeed" if uses(accelerator, "DEEPSPEED") else "FSDP1"] if owned else Traits()
        # DDP wraps only a model that can be trained. Any other, one rank may prepare alone.
        on_all_ranks = not evaluates and any(owned or any(p.requires_grad for p in m.parameters()) for m in models)
        on_all_ranks = on_all_ranks and not any(getattr(model, "_is_accelerate_prepared", False) for model in models)
        with guard.shield():
            self._find_trainer()
            self._apply_fsdp_dtypes(accelerator)
        unprepared = [] if models else transformers.unprepared_model(self._trainer(), accelerator)
        models += unprepared
        for model in models:
            guard.on_built(model, optimizers, engine=engine)
        self._cast_side_models()
        if on_all_ranks:
            guard.on_wrapping(models)
        self._is_preparing = True
        try:
            with ExitStack() as stack:
                for model in models:
                    stack.enter_context(guard.casting(model, engine=engine))
                result = prepare()
        finally:
            self._is_preparing = False
        self._was_prepared(
            [*unprepared, *(result if isinstance(result, tuple | list) else [result])], on_all_ranks=on_all_ranks
        )
        return result

    def _cast_side_models(self) -> None:
        """A reference model was prepared before the guard came, and must compute as the trained one does.

        One that FSDP or DeepSpeed holds gets its casts once the guard has read that engine.
        """
        for model in self._side_models:
            if not (is_in_ddp(model) or is_deepspeed(model) or has_fsdp(model.modules())):
                with self.guard.casting(model):
                    pass

    def _was_prepared(self, results: Any, *, on_all_ranks: bool) -> None:
        models = [item for item in (*results, *self._side_models) if isinstance(item, nn.Module)]
        self._side_models.clear()
        optimizers = [getattr(item, "optimizer", item) for item in results if isinstance(item, torch.optim.Optimizer)]
        launched.note_guarded()
        for optimizer in (item for item in results if isinstance(item, torch.optim.Optimizer)):
            if self.guard.is_checking and _has_stale_step(optimizer):
                self.guard.lifetime.intercept(optimizer, "step", functools.partial(self._step, optimizer))
        roots = (module for model in models for module in wrappers(model))
        self._under_autocast += [weakref.ref(module) for module in roots if _has_autocast(module)]
        self.guard.on_prepared(models, optimizers, on_all_ranks=on_all_ranks)

    def _find_trainer(self) -> None:
        if not self._follows_trainer and (trainer := self._trainer() or transformers.calling_trainer()) is not None:
            self.follow(trainer)

    def _apply_fsdp_dtypes(self, accelerator: Any) -> None:
        if uses(accelerator, "FSDP") and (self._options.fsdp_reduce_dtype or self._options.fsdp_buffer_dtype):
            plugin = accelerator.state.fsdp_plugin
            policy = plugin.mixed_precision_policy
            self.guard.lifetime.on_close(setattr, plugin, "mixed_precision_policy", policy)
            plugin.mixed_precision_policy = self.guard.fsdp_policy(policy, 2 if is_fsdp2(accelerator) else 1)

    def _step(self, optimizer: Any, proceed: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        result = proceed(*args, **kwargs)
        if optimizer.gradient_state.sync_gradients:
            self.guard.on_step(optimizer.optimizer)
        return result

    @contextmanager
    def _autocast(self, proceed: Callable[..., Any], *args: Any, **kwargs: Any) -> Iterator[None]:
        with proceed(*args, **kwargs), self.guard.forward_context():
            yield

    def _init_trackers(self, proceed: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        result = proceed(*args, **kwargs)
        with self.guard.protect("loggers"):
            self._log_to_trackers()
        return result

    def _end_training(self, proceed: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """Accelerate ends the trackers and the process group, so the verdict comes first."""
        self.guard.on_train_end()
        return proceed(*args, **kwargs)


def _log_to_tracker(step: int, numbers: Mapping[str, float], texts: Mapping[str, str], tracker: Any) -> None:
    when = {"step": None, "commit": False} if tracker.name == "wandb" else {"step": step}  # its steps only rise
    tracker.log({**numbers} if tracker.name in _TAKE_ONLY_NUMBERS else {**numbers, **texts}, **when)


def _hook_steps(lifetime: Lifetime) -> None:
    from accelerate import data_loader
    from accelerate.optimizer import AcceleratedOptimizer

    def step(proceed: Callable[..., Any], optimizer: Any, /, *args: Any, **kwargs: Any) -> Any:
        result = proceed(optimizer, *args, **kwargs)
        if not torch.compiler.is_compiling() and optimizer.gradient_state.sync_gradients:
            for guard in _STEPS.listeners:
                guard.on_step(optimizer.optimizer)
        return result

    def send_batch(proceed: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        batch = proceed(*args, **kwargs)
        for guard in _STEPS.listeners:
            guard.on_batch_loaded(batch)
        return batch

    lifetime.intercept(data_loader, "send_to_device", send_batch)
    lifetime.intercept(AcceleratedOptimizer, "step", step)


_STEPS: Shared[Guard] = Shared(_hook_steps)


def _has_stale_step(optimizer: Any) -> bool:
    """A scheduler that was made before this guard has pinned the class's `step`, as it was then, to the instance."""
    pinned = getattr(vars(optimizer).get("step"), "__wrapped__", None)
    is_plain = getattr(pinned, "__qualname__", None) == "AcceleratedOptimizer.step"
    return is_plain and pinned is not type(optimizer).step and not hasattr(pinned, "_wrapped_by_lr_sched")


def _has_autocast(module: nn.Module) -> bool:
    """`unwrap_model(keep_fp32_wrapper=False)` takes this attribute away, with the autocast around `forward`."""
    return "_original_forward" in vars(module)
