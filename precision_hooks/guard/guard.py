"""A guard: the events that every adapter sends, and what each one sets off."""

import functools
import os
import sys
import weakref
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any, Concatenate, ParamSpec

import torch
from torch import nn

from ..compat.patching import Lifetime
from ..compat.walk import unwrap
from ..enforce.enforcer import Enforcer
from ..errors import PrecisionError, PrecisionWarning, add_note
from ..facts import (
    BadOutput,
    Halt,
    MatmulWork,
    Model,
    NonFinite,
    RangeCast,
    RankStates,
    Recurrence,
    Resumed,
    Run,
    Traits,
)
from ..observe.calls import ModelCalls
from ..observe.evaluation import Evaluation
from ..observe.finite import is_responsive
from ..observe.model.inventory import Inventory
from ..observe.model.ownership import Ownership
from ..observe.optimizer.trials import Simulations
from ..observe.probes.base import Host as Host
from ..observe.probes.base import ProbeContext
from ..observe.scheduler import Scheduler
from ..observe.stopper import Stopper
from ..observe.training import TrainingEvents
from ..options import Options
from ..policy.matmul import current_level
from ..policy.precision import precision_of
from ..report import Report
from ..util.names import count
from .console import Console
from .lifecycle import GuardPhase, Lifecycle
from .queue import FindingQueue
from .ranks.merge import state_of
from .ranks.sync import RankSync
from .reporter import Reporter
from .resolver import Resolver
from .startup import StartupChecks

DISABLE_VARIABLE = "PRECISION_HOOKS_DISABLE"
CHECKPOINT_KEY = "precision_hooks"
_FEW_OPTIMIZERS = 8  # further ones that are prepared one by one are checked together, before the first update
GUARDS: "weakref.WeakSet[Guard]" = weakref.WeakSet()
_NO_ENGINE = Traits()
_P = ParamSpec("_P")


def _is_switched_off() -> bool:
    return os.environ.get(DISABLE_VARIABLE, "").strip().lower() not in ("", "0", "false", "no", "off")


def _event(method: Callable[Concatenate["Guard", _P], None]) -> Callable[Concatenate["Guard", _P], None]:
    """A closed guard ignores events, and an open one handles them under its shield."""

    @functools.wraps(method)
    def handle(guard: "Guard", /, *args: _P.args, **kwargs: _P.kwargs) -> None:
        if guard.phase is not GuardPhase.CLOSED:
            with guard.shield():
                method(guard, *args, **kwargs)

    return handle


class Guard:
    def __init__(self, options: Options, host: Host, *, previous: Report | None = None) -> None:
        """With `previous`, this goes on with that report, as an evaluation after a fit does."""
        settings = host.settings()
        self.report = previous or Report(world_size=settings.world_size)
        self._host, self._inventory = host, Inventory()
        self._lifecycle = lifecycle = Lifecycle()
        self._resolver = Resolver(options, settings, self._inventory.names)
        self._sync = sync = RankSync(settings.rank, settings.world_size, self._lifecycle)
        self._queue = queue = FindingQueue(self._run, lambda: lifecycle.is_early, list(self.report.findings))
        self._evaluation_queue = FindingQueue(self._run, lambda: False, queue.told)  # for which no ranks meet
        self._console = Console(self.report, options.report_path, settings.rank)
        self._reporter = Reporter(self._console, queue, sync, options, host, lambda: self._context.steps)
        self._enforcer = Enforcer(self._run, host.sharded)
        inventory, is_listed_op = self._inventory, self._enforcer.is_running_listed_op
        parts = inventory, Ownership(inventory), Simulations(), host, queue.judge, is_listed_op
        self._scheduler = scheduler = Scheduler(ProbeContext(self._run, *parts), queue)
        self._context = context = scheduler.context
        self._training = training = TrainingEvents(scheduler, queue, self)
        self._evaluation = Evaluation(scheduler, self._evaluation_queue, self._publish_evaluation)
        self._calls = ModelCalls(scheduler, self._evaluation, self._evaluation_queue)
        self._checks = StartupChecks(self._run, inventory, queue, context.simulations)
        self._stopper = Stopper(context, self._halt)
        self.lifetime = Lifetime()  # for adapters' patches too
        self.lifetime.on_close(training.stop)
        self.lifetime.on_close(self._calls.close)
        self.protect = queue.protect  # a failure in its block costs only the checks on some kinds of fact
        self.forward_context, self.fsdp_policy = self._enforcer.forward_context, self._enforcer.fsdp_policy
        self.on_batch_loaded, self.on_batch_start = training.batch_loaded, training.batch_begins
        self.on_batch_cast, self.on_batch_end = training.batch_cast, scheduler.end_pass
        self.on_evaluation_batch_cast = self._evaluation.batch_cast
        self._resumed: Resumed | None = None
        self._goes_on = previous is not None
        GUARDS.add(self)

    @property
    def phase(self) -> GuardPhase:
        return self._lifecycle.phase

    @property
    def is_checking(self) -> bool:
        return self._lifecycle.is_checking

    def models(self) -> dict[nn.Module, Run]:
        """Those that it is checking, without their wrappers."""
        roots = [paths[0].module for paths in self._inventory.paths.values()] if self.is_checking else []
        self._inventory.clear_cache()
        return {unwrap(root): self._run() for root in roots}

    # For adapters to wrap their own work and the framework's in

    @contextmanager
    def shield(self) -> Iterator[None]:
        """What the guard means to raise comes through, after everything is put back. Its own bugs do not."""
        try:
            yield
        except (PrecisionError, PrecisionWarning, KeyboardInterrupt):
            self.abort()
            raise
        except Exception as error:
            self._queue.failed(["every rule"], error)
            self._disable("had a fault in its guard")
            self._reporter.flush(self._queue)
        finally:
            self._inventory.clear_cache()

    @contextmanager
    def casting(self, model: nn.Module, *, engine: Traits = _NO_ENGINE) -> Iterator[None]:
        """Around the framework's cast of a model."""
        if self.is_checking:
            self._checks.before_cast(model)
        with self._enforcer.keeping_fp32(model, engine=engine):
            yield

    def checkpoint_entry(self) -> dict[str, Any] | None:
        """Plain data, so that the checkpoint loads where this package is not installed."""
        is_known = self.report.models and not _is_switched_off()
        return {"version": 1, "precision": str(self._run().precision)} if is_known else None

    # Events

    @_event
    def on_start(self, attach: Callable[[], object] = lambda: None) -> None:
        """`attach` lets the adapter patch its framework, once the options are in force."""
        self._console.check_path()
        if note := self._enforcer.start(self.lifetime):
            self._console.warn(note)
        if _is_switched_off():
            self._queue.skip(["every rule"], f"{DISABLE_VARIABLE} is set")
            self._disable(f"has {DISABLE_VARIABLE} set")
        else:
            self._training.expect_graphs()
        attach()
        self._resolver.from_settings(self._host.settings())
        self._enforcer.note_applied()
        self._reporter.note_changes(self._enforcer.changes, self._enforcer.casts)

    @_event
    def on_fact(self, fact: object) -> None:
        """Something that only the adapter can know."""
        if self.is_checking:
            self._queue.judge(fact)

    @_event
    def on_built(self, model: nn.Module, optimizers: Iterable[Any] = (), *, engine: Traits = _NO_ENGINE) -> None:
        self._enforcer.widen(model, optimizers, engine=engine)

    @_event
    def on_wrapping(self, models: Iterable[nn.Module]) -> None:
        """Every rank is about to wrap these. A wrapper's first collective would hang on dtypes that differ."""
        self._sync.begin_at_wrapping()
        if self._sync.is_together:
            unwrapped, seen = Inventory(), []
            with self.protect(RankStates):
                self._resolve([])
                for model in models:
                    unwrapped.add_model(model)
                seen = unwrapped.models()
            self._reporter.publish(on_all_ranks=True, headline=False, state=state_of({}, seen))

    @_event
    def on_prepared(self, models: Iterable[nn.Module], optimizers: list[Any], *, on_all_ranks: bool) -> None:
        """The framework has wrapped these."""
        added = {self._inventory.add_model(model): model for model in models}
        for model in added.values():
            self._enforcer.wrapped(model)
        for optimizer in optimizers:
            self._inventory.add_optimizer(optimizer)
            if self._run().settings.is_by_hand:
                self._context.ownership.adopt(optimizer)
        if not self._inventory.labels or (not added and len(self._inventory.optimizers) > _FEW_OPTIMIZERS):
            return
        runs_loop = self._run().settings.runs_loop
        seen = self._inventory.models(settled=runs_loop)
        self._resolve(seen)
        self._enforcer.resolved([(added[model.label], model.engine) for model in seen if model.label in added])
        self._lifecycle.enter(GuardPhase.READY)
        if self._sync.is_together:
            with self.protect(RankStates):
                self._sync.connect()
        if self.is_checking:
            self._checks.check(seen)
            self._training.models_changed()
            with self.protect(BadOutput):
                self._calls.models_changed()
        if self.phase is GuardPhase.MONITORING and optimizers:
            self._queue.skip(["the rules on steps"], "an optimizer was prepared after the watched steps")
        self._publish(on_all_ranks=on_all_ranks, models=seen)
        if not runs_loop:
            self.on_train_start()

    @_event
    def on_resume(self, entry: object) -> None:
        """Training resumes from a checkpoint that holds this under our key."""
        self._context.progress.has_resumed = True
        if isinstance(entry, dict) and isinstance(entry.get("precision"), str):
            self._resumed = Resumed(entry["precision"])
        elif self.is_checking:
            self._queue.skip([Resumed], "the checkpoint does not record its precision")
        if self._inventory.labels:
            self._publish(on_all_ranks=False)

    @_event
    def on_train_start(self, optimizers: Iterable[Any] = ()) -> None:
        for optimizer in optimizers:
            self._inventory.add_optimizer(optimizer)
        if self._lifecycle.enter(GuardPhase.WATCHING):
            self._training.start(self._host.settings().steps_before)
            if self._run().options.stop_on_non_finite:
                self._stopper.start(self.lifetime)
                if reason := self._stopper.obstacle:
                    self._evaluation.stops_on_non_finite = False
                    self._console.warn(f"stop_on_non_finite cannot work in this run: {reason}")

    def on_step(self, optimizer: object = None) -> None:
        """An optimizer step was attempted. This runs at every step, so it stays outside the shield."""
        phase, training = self._lifecycle.phase, self._training
        if phase is GuardPhase.MONITORING and training.counts_as_step(optimizer):
            training.end_step()
            training.expect_batch()
            self._publish_late()
        elif phase is GuardPhase.WATCHING and training.counts_as_step(optimizer):
            self._end_watched_step()

    def on_evaluation_batch_start(self, key: object) -> None:
        """The first batch with each key is watched. This and the next run at every batch, outside the shield."""
        if self.is_checking:
            self._evaluation.pass_begins(key)

    def on_evaluation_batch_end(self, result: object) -> None:
        if self.is_checking:
            self._evaluation.pass_ends(result)

    @_event
    def on_evaluation_end(self) -> None:
        self._evaluation.finish()
        self._publish_evaluation(None)

    @_event
    def on_train_end(self) -> None:
        """Training has ended in good order. A run that was shorter than the watch is judged, and may raise, here."""
        self.on_evaluation_end()
        only_evaluated = self._evaluation.passes > 0 and not self._context.has_trained
        if only_evaluated:
            self._training.stop()
        elif self.phase is GuardPhase.WATCHING:
            self._scheduler.end_pass()
            self._resolve_from_ops()
            self._scheduler.end_first_steps()
        self._training.finish()
        if self.phase in (GuardPhase.READY, GuardPhase.WATCHING):
            self._checks.check_unproven(run_died=False)
            self._conclude(ops_ran=not self._goes_on)
            if not (self._context.steps or self._goes_on or only_evaluated):
                self._tell_no_steps()
        if not self._context.steps:  # without a step, nothing says that the other ranks will come
            self._sync.leave()
        self._publish(on_all_ranks=True, leaving=True, final=True)
        if self._lifecycle.enter(GuardPhase.FINISHED) and self.report.models and not self._goes_on:
            passes = f"{self._evaluation.passes:,} evaluation {'passes' if self._evaluation.passes > 1 else 'pass'}"
            self._reporter.sign_off(
                passes if only_evaluated else count(self._context.steps, "step"), self._scheduler.latest
            )

    @_event
    def close(self) -> None:
        if self.is_checking and not self._inventory.labels:
            self._queue.skip(["every rule"], "no model was ever guarded")
            self._console.warn("no model was ever guarded: make the guard before the model is prepared")
        self.on_train_end()
        self.abort()

    def explain(self, error: BaseException | None) -> None:
        """An exception has ended the run, or a pass. Judge what was traced, and add what is found to it as a note."""
        if not self.is_checking:
            return
        with self.protect("every rule"):
            may_wait = isinstance(error, Exception) and is_responsive(self._run().settings.device)
            self._scheduler.interrupt(may_wait=may_wait)
            if may_wait:
                self._evaluation.interrupt()
            found = [*self._queue.peek()[0], *self._evaluation_queue.peek()[0]]
            if isinstance(error, Exception) and not isinstance(error, PrecisionError | PrecisionWarning):
                for finding in found:
                    add_note(error, f"precision_hooks: {self.report.render(finding)}")

    def abort(self, *, run_died: bool = False) -> None:
        """Put everything back at once, and raise nothing. If the run died, call it while handling the exception."""
        if run_died and self.phase is GuardPhase.WATCHING:
            self._checks.check_unproven(run_died=True)
        if run_died:
            self.explain(sys.exc_info()[1] or getattr(sys, "last_value", None))
        self._sync.leave()
        self.lifetime.close()
        if self._lifecycle.enter(GuardPhase.CLOSED):
            with self.protect("every rule"):
                self._reporter.flush(self._queue)
                self._reporter.flush(self._evaluation_queue)
            self._inventory.clear_cache()

    # Events from torch

    def on_gradients(self) -> None:
        if self.phase is GuardPhase.WATCHING and self._checks.awaits_gradients:
            with self.shield():
                self._checks.check_gradients()
                self._publish(on_all_ranks=False)
        elif self.phase is GuardPhase.MONITORING:
            self._publish_late()  # now, since the update may die of it

    @_event
    def on_first_update(self) -> None:
        seen: list[Model] = []
        with self.protect(Model):
            self._inventory.note_gradients()
            self._context.progress.steps_before = self._host.settings().steps_before
            seen = self._inventory.models()
            self._resolve(seen)
            self._checks.check(seen)
            self._resolve_from_ops()
        self._publish(on_all_ranks=True, models=seen)

    # The steps of those events

    def _run(self) -> Run:
        return self._resolver.run

    def _resolve(self, models: list[Model]) -> None:
        """Once a step has run, the precision is what it is."""
        self._resolver.from_settings(self._host.settings())
        if not self._context.steps:
            self._resolver.from_models(models, self._inventory.unproven() if models else ())
        if models:
            self._reporter.describe(self._resolver, self._inventory.labels)

    def _resolve_from_ops(self) -> None:
        before = self._run()
        if not self._context.steps and (work := self._scheduler.latest.get(MatmulWork)):
            self._resolver.from_ops(work)
        if self._run() is not before:
            self._reporter.describe(self._resolver, self._inventory.labels)
            self._checks.check_device()

    @_event
    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _end_watched_step(self) -> None:
        training, watch_steps = self._training, self._run().options.watch_steps
        self._scheduler.end_pass()
        training.ensure_first_update()
        self._resolve_from_ops()
        training.end_step()
        is_last = self._context.steps >= watch_steps
        if is_last:
            self._scheduler.end_first_steps()
            self._conclude(ops_ran=watch_steps > 0)
        self._publish(on_all_ranks=True, leaving=is_last)
        if is_last and not self._sync.is_together:  # if the ranks missed each other, they try again after the next step
            self._lifecycle.enter(GuardPhase.MONITORING)
        training.expect_batch()

    def _conclude(self, *, ops_ran: bool) -> None:
        self._checks.conclude()
        self._stopper.end_watch()
        for fact in self._enforcer.idle_ops() if ops_ran else ():
            self._queue.judge(fact)

    def _tell_no_steps(self) -> None:
        if self._context.ownership.saw_backward:
            self._queue.skip(["the rules on steps"], "no step of a torch.optim.Optimizer was seen")
        elif self._run().uses_16_bits:
            self._queue.skip([NonFinite, RangeCast], "no training step and no evaluation pass was seen")

    @_event
    def _halt(self, halt: Halt) -> None:
        self._scheduler.interrupt(may_wait=True)
        latest = self._scheduler.latest
        known = latest[Recurrence].case if Recurrence in latest else latest.get(NonFinite)
        self._queue.judge_halt(halt._replace(known=known if known and known.step >= halt.step else None))
        self._reporter.stop(self._queue)

    @_event
    def _publish_evaluation(self, halt: BadOutput | None) -> None:
        if self._evaluation.passes and not self._context.has_trained:
            self._resolve_from_ops()
        if halt:
            self._evaluation_queue.judge_halt(halt)
            self._reporter.stop(self._evaluation_queue)
        self._reporter.flush(self._evaluation_queue)

    def _publish_late(self) -> None:
        if self._queue.has_news:
            with self.shield():
                self._publish(on_all_ranks=False)

    def _publish(
        self, *, on_all_ranks: bool, models: list[Model] | None = None, leaving: bool = False, final: bool = False
    ) -> None:
        """With `models`, the ranks also compare what they hold."""
        run, state = self._run(), None
        ops_may_decide = run.options.watch_steps or run.settings.is_by_hand
        is_asked_for = bool(run.requests) and not run.fp8.awaits_ops
        is_resolved = is_asked_for or self._context.steps > 0 or leaving or not ops_may_decide
        if self._resumed and is_resolved and self.is_checking:
            self._queue.judge(self._resumed)
            self._resumed = None
        if models is not None and on_all_ranks and self._sync.is_together:
            stored = run.precision.weight_dtype
            shared = run.precision if run.requests else precision_of(stored, stored)  # the ranks' ops may differ
            level = current_level(run.settings.device.type)
            state = state_of({"precision": str(shared), "float32 matmul level": level}, models)
        self._reporter.note_changes(self._enforcer.changes, self._enforcer.casts)
        headline = is_resolved if self.is_checking else bool(self.report.changes)
        self._reporter.publish(on_all_ranks=on_all_ranks, headline=headline, state=state, leaving=leaving, final=final)
        if (leaving or not self._lifecycle.is_early) and not self._sync.is_together:
            self._console.list_unchecked()

    def _disable(self, reason: str) -> None:
        """Stop checking, but keep the changes that the run relies on."""
        self._sync.withdraw(reason)
        self._training.stop()
        self._calls.close()
        self._lifecycle.enter(GuardPhase.DISABLED)
