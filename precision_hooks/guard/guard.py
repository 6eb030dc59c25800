"""The life of a guard, the same for every framework: start, check the models, watch the steps, close."""

import functools
import os
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, Concatenate, ParamSpec, Protocol

import torch
from torch import nn

from ..enforce.enforcer import Enforcer
from ..errors import PrecisionError, PrecisionWarning
from ..facts import Model, RankState, Run, Settings
from ..observe.inventory import Inventory
from ..observe.probes.base import ProbeContext, Surroundings
from ..observe.watcher import Watch
from ..options import Options
from ..policy.matmul import current_level
from ..report import Finding, Report
from ..util.files import check_writable
from .console import Output
from .rank_sync import state_of
from .reporter import Council
from .startup import StartupChecks

DISABLE_VARIABLE = "PRECISION_HOOKS_DISABLE"
_Arguments = ParamSpec("_Arguments")


class Host(Surroundings, Protocol):
    """A framework, as its adapter shows it."""

    def settings(self) -> Settings: ...

    def publish(self, report: Report, findings: list[Finding]) -> None:
        """Pass findings on to the framework's loggers."""


def is_disabled() -> bool:
    return os.environ.get(DISABLE_VARIABLE, "").strip().lower() not in ("", "0", "false", "no", "off")


def _event(
    method: Callable[Concatenate["Guard", _Arguments], None],
) -> Callable[Concatenate["Guard", _Arguments], None]:
    """A closed guard ignores events, and an open one handles them under its shield."""

    @functools.wraps(method)
    def handle(guard: "Guard", /, *args: _Arguments.args, **kwargs: _Arguments.kwargs) -> None:
        if not guard.is_closed:
            with guard.shield():
                method(guard, *args, **kwargs)

    return handle


class Guard:
    def __init__(self, options: Options, host: Host, *, previous: "Guard | None" = None) -> None:
        """With `previous`, this goes on with that guard's report, as an evaluation after a fit does."""
        settings = host.settings()
        self.run = Run(options, settings)
        self.report: Report = previous.report if previous else Report(world_size=settings.world_size)
        self.inventory = Inventory()
        self.changes = Enforcer(self.run, self.report.changes)
        self.undo = ExitStack()  # adapters add what they have patched
        self.undo_after_watch = self.undo.enter_context(ExitStack())
        self.is_closed = False
        self.is_checking = not is_disabled()
        self._host = host
        told = previous._output.headline_told if previous else ""
        self._output: Output = Output(self.report, options.report_path, settings.rank, headline_told=told)
        self._council = Council(self.run, self.report, self._output, functools.partial(host.publish, self.report))
        self.ledger = self._council.ledger
        self.inspection = StartupChecks(self.run, self.report, self.inventory, self.ledger)
        self._watch: Watch | None = None
        self.steps = 0
        self._leader: int | None = None
        self._followers: set[int] = set()
        self._earlier_casts = Counter(self.report.op_casts)
        self._is_concluded = False
        self.run.all_names = self.inventory.names

    @contextmanager
    def shield(self) -> Iterator[None]:
        """What the guard means to raise comes through, after everything is put back. Its own bugs do not."""
        try:
            yield
        except (PrecisionError, PrecisionWarning, KeyboardInterrupt):
            self.abort()
            raise
        except Exception as error:
            self._give_up(error)
        finally:
            self.inventory.clear_cache()

    @_event
    def start(self) -> None:
        options, settings = self.run.options, self.run.settings
        if options.report_path and settings.rank == 0:
            try:
                check_writable(options.report_path)
            except PrecisionError as error:
                self._council.refuse(error)
        self.undo.callback(self.changes.stop)
        self.changes.start()
        if self.changes.too_late_for_gaudi:
            self._output.warn(
                "the op lists came too late for Gaudi's autocast, which read its own when torch was imported; the "
                "guard casts by itself instead. Start the script with `precision-hooks run` to hand them over in time."
            )
        if not self.is_checking:
            self.ledger.skip(["every rule"], f"{DISABLE_VARIABLE} is set")
            self._council.withdraw(f"has {DISABLE_VARIABLE} set")

    @contextmanager
    def casting(self, model: nn.Module, *, engine_owns_weights: bool) -> Iterator[None]:
        """Put this around the framework's cast of a model."""
        if self.is_checking and not self.is_closed:
            self.inspection.before_cast(model)
        with self.changes.keeping_fp32(model, engine_owns_weights=engine_owns_weights):
            yield

    @_event
    def before_wrap(self, models: Iterable[nn.Module]) -> None:
        """Every rank is about to wrap these. A wrapper's first collective would hang on dtypes that differ."""
        if self._council.can_meet:
            unwrapped, seen = Inventory(), []
            with self.ledger.protect("rank-mismatch"):
                self.refresh()
                self.inspection.name_run([])
                for model in models:
                    unwrapped.add_model(model)
                seen = unwrapped.models()
            self._council.settle(together=True, state=state_of({}, seen))

    @_event
    def check(self, models: Iterable[nn.Module], optimizers: list[Any], *, together: bool, settled: bool) -> None:
        """The framework has wrapped these. `settled`: no more models or optimizers will come."""
        self.refresh()
        added = {self.inventory.add_model(model): model for model in models}
        for model in added.values():
            self.changes.wrapped(model)
        for optimizer in optimizers:
            self.inventory.add_optimizer(optimizer)
        if not self.inventory.labels:
            return
        seen = self.inventory.models(settled=settled)
        self.inspection.name_run(seen)
        self.changes.run_named()
        for known in (known for known in seen if known.label in added):
            self.changes.keep_buffers(added[known.label], known.engine)
        if self.is_checking:
            with self.ledger.protect("rank-mismatch"):
                self._council.connect()
            self.inspection.judge(seen)
            if self._watch:
                self._watch.models_changed()
            if self._watch and not self._watch.is_early and optimizers:
                self.ledger.skip(["the rules on steps"], "an optimizer was prepared after the watched steps")
        expects_steps = self.is_checking and not self.run.declared and self.run.options.watch_steps > 0
        self._council.headline_is_final |= not expects_steps and bool(self.is_checking or self.report.changes)
        self._council.settle(together=together, state=self._state(seen) if together else None)

    @_event
    def train(self) -> None:
        """Steps may follow from now on."""
        if self._watch is None and self.is_checking and not self._is_concluded:
            self._watch = Watch(ProbeContext(self.run, self.inventory, self._host, self.ledger.judge), self)
            self.undo.callback(self._watch.stop)
            self._watch.start()
            self._watch.models_changed()

    def refresh(self) -> None:
        """The framework's settings have changed."""
        self.run.settings = self._host.settings()

    def batch_begins(self) -> None:
        if self._watch and self._watch.is_early:
            self._watch.batch_begins()

    def batch_cast(self, before: object, after: object) -> None:
        if self._watch and self._watch.is_early:
            self._watch.batch_cast(before, after)

    def batch_ends(self) -> None:
        if self._watch and self._watch.is_early:
            self._watch.pause()

    def step(self, optimizer: object = None) -> None:
        """An optimizer step was attempted. Of several optimizers, the one that steps most often sets the count."""
        key, watch = id(optimizer), self._watch
        if self.steps and key != self._leader and key not in self._followers:
            return self._followers.add(key)
        self.steps, self._leader = self.steps + 1, key
        self._followers.clear()
        if watch is None:
            return
        if watch.is_early:
            return self._early_step(watch)
        watch.step_ended()
        if self.ledger:
            self._tell_late()

    @_event
    def resumed_from(self, entry: object) -> None:
        if self.is_checking:
            self.inspection.resumed_from(entry)
            if self.inventory.labels:
                self._council.settle(together=False)

    @_event
    def conclude(self) -> None:
        """Training has ended in good order. A run that was shorter than the watch is judged, and may raise, here."""
        if watch := self._watch:
            watch.pause()
            self.inspection.name_after_ops(watch.context.matmuls)
            watch.finish()
            watch.stop()
        self._watch, self._is_concluded = None, True
        if self.is_checking and self.inventory.labels:
            self.inspection.conclude(self.changes.op_lists)
        self._count_casts()
        self._council.headline_is_final = bool(self.inventory.labels and (self.is_checking or self.report.changes))
        if self._council.can_meet and not self.steps:  # without a step, nothing says that the others will come
            self._council.leave()
        self._council.settle(together=True, last=True)

    @_event
    def close(self) -> None:
        if self.is_checking and not self.inventory.labels:
            self.ledger.skip(["every rule"], "no model was ever guarded")
            self._output.warn("no model was ever guarded: call guard_accelerator before prepare")
        self.conclude()
        self.abort()

    def abort(self) -> None:
        """Put everything back at once, and raise nothing."""
        if not self.is_closed:
            self.is_closed = True
            self.undo.close()
            self._watch = None
            self._council.leave()
            if self.ledger:
                with self.ledger.protect("every rule"):
                    self._council.flush()
            self.inventory.clear_cache()

    def _give_up(self, error: Exception) -> None:
        """A bug in the guard itself: stop checking, but keep the changes that the run relies on."""
        self.ledger.failed(["every rule"], error)
        self.is_checking = False
        if self._watch:
            self._watch.stop()
            self._watch = None
        self._council.withdraw("had a fault in its guard")
        self._council.flush()

    # What the watch reports

    def failed(self, rules: Iterable[str], error: Exception) -> None:
        self.ledger.failed(rules, error)

    @_event
    def first_gradients(self) -> None:
        if not self.inventory.optimizers:
            with self.ledger.protect("param-dtype"):
                self.inventory.note_gradients()
                self.inspection.judge_weights(self.inventory.models(settled=False))
            self._council.settle(together=False)

    @_event
    def first_update(self) -> None:
        seen: list[Model] = []
        with self.ledger.protect("param-dtype"):
            self.refresh()
            seen = self.inventory.models()
            self.inspection.name_run(seen)
            self.inspection.judge(seen)
        self._council.settle(together=True, state=self._state(seen))

    def stepped_by_hand(self, optimizer: Any) -> None:
        self.step(optimizer)

    @_event
    def _tell_late(self) -> None:
        self._council.settle(together=False)

    @_event
    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _early_step(self, watch: Watch) -> None:
        watch.pause()
        watch.updated()
        self.inspection.name_after_ops(watch.context.matmuls)
        watch.step_ended()
        if last := not watch.is_early:
            self.undo_after_watch.close()
            self.inspection.conclude(self.changes.op_lists if self.run.options.watch_steps else None)
        self._count_casts()
        self._council.headline_is_final = True
        self._council.settle(together=True, last=last)
        if self.run.settings.framework != "lightning":
            watch.expect_batch()

    def _count_casts(self) -> None:
        if lists := self.changes.op_lists:
            self.report.op_casts = {op: casts + self._earlier_casts[op] for op, casts in lists.casts.items()}

    def _state(self, models: list[Model]) -> RankState | None:
        if not self._council.can_meet:
            return None
        return state_of({"precision": str(self.run.precision), "float32 matmul level": current_level()}, models)
