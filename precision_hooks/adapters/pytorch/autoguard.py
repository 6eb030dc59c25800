"""Guard the loop of a script that makes no Trainer, Fabric or Accelerator.

A new optimizer starts a wait for the first forward pass through its parameters. By then the model has its dtype, its
device and its wrappers. Before any optimizer, a call without gradients is taken for inference, and each model is
guarded when it is first called.
"""

import dataclasses
import sys
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from ...compat.calls import before_calls
from ...compat.events import STEPS
from ...compat.frames import frames
from ...compat.scope import modules_in_scope, modules_of_compiled_call
from ...errors import PrecisionError, PrecisionWarning
from ...facts import ENGINES
from ...guard.console import say
from ...report import Report
from ...util.modules import names_in_code
from .. import launched
from .model import PlainRun, run_of

_MOST_SEARCHES = 32  # a loop may make a new optimizer at every step
_MOST_CALLS = 100_000  # of modules, while there is no optimizer: a pipeline calls its last model late
_MOST_MODELS = 8
_FRAMEWORKS = frozenset({"lightning", "lightning_fabric", "pytorch_lightning", "trl", "transformers.trainer"})


class LoopFinder:
    def __init__(self) -> None:
        self._waiting: weakref.WeakKeyDictionary[Any, None] = weakref.WeakKeyDictionary()  # optimizers, in order
        self._cleared: weakref.WeakSet[nn.Module] = weakref.WeakSet()  # modules whose calls show nothing new
        self._searches, lifetime = 0, launched.until_claimed
        self._wait = lifetime.child()
        self._unstopped: list[Report] = []
        self._inference: PlainRun | None = None
        self._calls_left = _MOST_CALLS
        before_calls(self._wait, self._before_inference)
        lifetime.on_close(self._unstopped.clear)
        lifetime.intercept(torch.optim.Optimizer, "__init__", self._construct)
        lifetime.intercept(DistributedDataParallel, "__init__", self._wrap)
        lifetime.when_imported(
            "deepspeed.runtime.engine",
            lambda module: lifetime.intercept(module.DeepSpeedEngine, "__init__", self._build),
        )

    def has_failed(self) -> bool:
        """Whether a loop was let go on, in case a framework followed, and none did."""
        fail_on = launched.options_over({}).fail_on
        return any(
            any(finding.is_fatal(fail_on) for finding in report.findings)
            or (fail_on == "unchecked" and report.not_checked)
            for report in self._unstopped
        )

    def _construct(self, proceed: Callable[..., None], optimizer: Any, /, *args: Any, **kwargs: Any) -> None:
        proceed(optimizer, *args, **kwargs)
        if self._searches > _MOST_SEARCHES:
            return
        with self._shield():
            self._end_inference()
            self._waiting[optimizer] = None
            self._cleared.clear()
            self._wait.close()
            if self not in STEPS.listeners:  # for good: torch's hooks cannot be changed from inside one
                launched.until_claimed.listen(STEPS, self)
            if not _may_make_framework():  # or else a trial forward pass would pass for a loop
                before_calls(self._wait, self._before_call)

    def _wrap(self, proceed: Callable[..., None], ddp: nn.Module, /, module: Any, *args: Any, **kwargs: Any) -> None:
        """Inside DDP no dtype can change any more, so these options cannot wait."""
        options = launched.options_over({})
        if not (options.keep_fp32 or options.fp32_modules) or run_of(module) or _may_make_framework():
            return proceed(ddp, module, *args, **kwargs)
        run = self._start(module, steps_before=0)
        run.add([module], [])
        run.wrap(proceed, ddp, module, *args, **kwargs)

    def _build(self, proceed: Callable[..., None], engine: Any, /, *args: Any, **kwargs: Any) -> None:
        """Around the constructor of DeepSpeed's engine, which casts the model and takes its optimizer over."""
        model = kwargs["model"] if "model" in kwargs else args[1]
        self._end_inference()
        run, waiting = run_of(model) or self._start(model, steps_before=0), set(self._waiting)
        with run.guard.casting(model, engine=ENGINES["DeepSpeed"]):
            proceed(engine, *args, **kwargs)
        for optimizer in [each for each in self._waiting if each not in waiting or each is engine.basic_optimizer]:
            del self._waiting[optimizer]
        run.add([engine], [])

    def _before_inference(self, module: nn.Module | None) -> None:
        """Before any optimizer exists. `None` is a compiled function, inside which this patch must not be."""
        self._calls_left -= 1
        if module is None or not self._calls_left:
            self._wait.close()
        if not torch.is_grad_enabled() and (module is None or module not in self._cleared):
            with self._shield():
                self._guard_inference(module)

    def _guard_inference(self, called: nn.Module | None) -> None:
        if called is None:
            roots = modules_of_compiled_call()
        else:
            roots = [root for root in modules_in_scope() if any(each is called for each in root.modules())][:1]
        self._cleared.update(module for root in roots for module in root.modules())
        models = [root for root in roots if _has_weights(root) and not run_of(root)]
        guarded = len(self._inference.guard.report.models) if self._inference else 0
        if models and guarded < _MOST_MODELS:
            self._inference = self._inference or self._start(models[0], steps_before=0, may_stop=False)
            self._inference.add(models[: _MOST_MODELS - guarded], [])

    def _end_inference(self) -> None:
        """What looked like inference was only the start of a script that trains."""
        run, self._inference = self._inference, None
        if run:
            self._unstopped[:] = [each for each in self._unstopped if each is not run.guard.report]
            run.handle.abandon()

    def _before_call(self, module: nn.Module | None) -> None:
        """`None` is a compiled function, whose modules cannot be seen."""
        with self._shield():
            if module is None or not self._waiting:
                self._guard_waiting(None)
            elif torch.is_grad_enabled() and module not in self._cleared:
                if self._waiting_ids().keys().isdisjoint(map(id, module.parameters())):
                    self._cleared.update(module.modules())
                else:
                    self._guard_waiting(module)

    def before_update(self, optimizer: Any) -> None:
        pass

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def after_update(self, optimizer: Any) -> None:
        if optimizer in self._waiting:
            with self._shield():
                self._guard_waiting(None, steps_before=1)

    @contextmanager
    def _shield(self) -> Iterator[None]:
        """A bug of ours must not end the script."""
        try:
            yield
        except (PrecisionError, PrecisionWarning):
            raise
        except Exception as error:
            self._wait.close()
            self._waiting.clear()
            say(f"precision_hooks: not checked: the search for an optimizer's model failed with {error!r}")

    def _waiting_ids(self) -> dict[int, int]:
        """The `id` of each parameter of the waiting optimizers, with its place among them."""
        groups = (group for optimizer in self._waiting for group in optimizer.param_groups)
        return {id(p): at for at, p in enumerate(p for group in groups for p in group["params"])}

    def _guard_waiting(self, called: nn.Module | None, *, steps_before: int = 0) -> None:
        waiting_ids, optimizers = self._waiting_ids(), list(self._waiting)
        self._wait.close()
        self._waiting.clear()
        self._searches += bool(waiting_ids)
        if self._searches > _MOST_SEARCHES:
            say(f"precision_hooks: not checked: optimizers after the first {_MOST_SEARCHES} that the script made")
        elif waiting_ids and (models := _owners(waiting_ids, called)):
            run = next(filter(None, map(run_of, models)), None) or self._start(models[0], steps_before)
            ours = {id(p) for model in models for p in model.parameters()}
            run.add(models, [o for o in optimizers if any(id(p) in ours for g in o.param_groups for p in g["params"])])

    def _start(self, model: nn.Module, steps_before: int, *, may_stop: bool = True) -> PlainRun:
        options = launched.options_over({})
        may_make_framework = _may_make_framework()
        in_doubt = may_make_framework or not may_stop
        if may_make_framework:
            options = dataclasses.replace(options, stop_on_non_finite=False)
        if in_doubt:
            options = dataclasses.replace(options, fail_on="never")
        run = PlainRun(model, options, steps_before=steps_before)
        if in_doubt:
            self._unstopped.append(run.guard.report)
        launched.until_claimed.callback(run.handle.abandon)
        return run


def _owners(waiting_ids: dict[int, int], called: nn.Module | None) -> list[nn.Module]:
    """The outermost modules that hold these parameters, in an order that is the same on every rank."""
    if called is not None and waiting_ids.keys() <= set(map(id, called.parameters())):
        return [called]
    roots = [(root, waiting_ids.keys() & map(id, root.parameters())) for root in modules_in_scope()]
    owners, covered = [], set[int]()
    for root, own in sorted(roots, key=lambda pair: -len(pair[1])):
        if not own <= covered:
            owners.append((min(waiting_ids[key] for key in own), root))
            covered |= own
    return [root for _, root in sorted(owners, key=lambda pair: pair[0])]


def _has_weights(model: nn.Module) -> bool:
    return any(not (weight.is_meta or nn.parameter.is_lazy(weight)) for weight in model.parameters())


def _may_make_framework() -> bool:
    """Whether the script has imported or mentions one. transformers imports Accelerate, so that alone is no sign."""
    names = {name for frame in frames() for name in (*names_in_code(frame.f_code), *frame.f_globals)}
    has_trainer = "transformers" in names and any(name.endswith("Trainer") for name in names)
    packages = {name.partition(".")[0] for name in names} | sys.modules.keys()
    return has_trainer or "Accelerator" in names or not _FRAMEWORKS.isdisjoint(packages)
