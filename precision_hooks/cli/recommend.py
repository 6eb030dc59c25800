"""`precision-hooks recommend`: a script's first training step, or its model's first call, tried in each precision."""

import dataclasses
import itertools
import json
import os
import shlex
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import nn

from ..adapters.launched import end_script
from ..api.planning.gradients import NoGradient
from ..api.planning.reference import check_measurable
from ..api.planning.setups import Usage
from ..api.planning.shares import Tolerances
from ..api.recommend import checked_precisions, recommend
from ..compat.events import BACKWARD, BackwardCall
from ..compat.patching import Lifetime
from ..compat.walk import unwrap
from ..errors import PrecisionError, PrecisionValueError
from ..facts import Run
from ..guard.console import say
from ..guard.guard import GUARDS
from ..policy.formats import is_16_bit
from ..policy.precision import BF16_MIXED, FP8, FP16_MIXED, FP32, SPELLINGS, Precision, precision_of
from ..policy.resolve import set_default_dtype
from ..report.recommendation import Plan, Recommendation
from ..util.files import PAGE, PLAN, PLAN_HEADER
from ..util.names import printable
from .compare import announce_to_guards
from .output import write_file
from .step_tape import StepTape, first_call, is_redirected
from .uncast import UncastWeights

_USUAL_RUNS = 14  # the length of the progress bar


class _Subject(NamedTuple):
    model: nn.Module
    usage: Usage
    first_call: Callable[[], object]


class Recommender:
    """Lets a script run until it has what the plans need, prints the recommendation, and ends the script."""

    def __init__(
        self,
        words: list[str],
        precisions: list[str],
        html: Path | None,
        config: Path | None,
        tolerance: float | None = None,
        gradient_tolerance: float | None = None,
    ) -> None:
        """`words` follow a plan's own flags in the command that applies it."""
        names = [name for value in precisions for name in value.split(",")]
        self._precisions = checked_precisions(names) if names else None
        self._tolerances = Tolerances(tolerance, gradient_tolerance)
        self._words, self._html, self._config = words, html, config
        self._has_optimizer = False
        self._uncast = UncastWeights()
        self._subject: _Subject | None = None
        self._tape: StepTape | None = None
        self._status: int | None = None
        self._hooks = Lifetime()

    def listen(self) -> None:
        """Call it before anything else patches the calls of modules, so that the guards hear of a call first."""
        self._hooks.intercept(nn.Module, "__call__", self._call)
        self._hooks.intercept(torch.optim.Optimizer, "__init__", self._make_optimizer)
        self._uncast.listen(self._hooks)

    def run(self, run_script: Callable[[], None], layers: list[dict[str, Any]]) -> int:
        with Lifetime() as during:
            announce_to_guards(layers, during, compares=False)
            during.enter_context(self._hooks)
            torch.compiler.set_stance("force_eager")
            try:
                run_script()
            except SystemExit as end:
                if self._status is None and end.code not in (None, 0):
                    raise
            if self._status is None and self._subject:
                self._conclude(self._subject, lambda: _no_step("the script ran no backward pass"))
        if self._status is None:
            say("precision-hooks: error: the script never called a model that it trains, or that runs under no_grad")
        return 2 if self._status is None else self._status

    def _make_optimizer(self, proceed: Callable[..., None], /, *args: Any, **kwargs: Any) -> None:
        self._has_optimizer = True
        proceed(*args, **kwargs)

    def _call(self, proceed: Callable[..., Any], module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        """In a script that trains, calls without gradients are only kept in case no other follows."""
        is_waiting = self._tape is None and (self._subject is None or torch.is_grad_enabled())
        if is_waiting and (found := _main_model(module)):
            self._take(*found, module, args, kwargs)
        if self._tape is not None:
            return self._tape.call_module(proceed, module, *args, **kwargs)
        return proceed(module, *args, **kwargs)

    def _take(self, model: nn.Module, run: Run, module: nn.Module, args: Any, kwargs: Any) -> None:
        may_train = self._has_optimizer or self._tolerances.gradient is not None
        trains = may_train and any(weight.requires_grad for weight in model.parameters())
        try:
            check_measurable(model)
        except PrecisionValueError as error:
            self._end(2, error)
            end_script()
        self._subject = subject = _Subject(
            model, _usage_of(run, trains=trains), first_call(model, module, args, kwargs)
        )
        if not trains:
            self._conclude(subject, lambda: _no_step("the script trains nothing"))
            end_script()
        if torch.is_grad_enabled():
            _abort_guards()
            wraps_forward = not (run.settings.is_by_hand or run.settings.casts_model)
            self._tape = StepTape(model, run.settings.device.type, self._hooks, wraps_forward=wraps_forward)
            self._hooks.listen(BACKWARD, self._before_backward)

    def _before_backward(self, call: BackwardCall, during: Lifetime) -> Callable[[], object] | None:
        """The script's own backward pass may run, since that frees its activations."""
        subject, tape = self._subject, self._tape
        if not (call.trains and subject and tape) or call.is_nested:
            return None

        def afterwards() -> None:
            self._hooks.close()
            subject.model.zero_grad()
            self._conclude(subject, lambda: tape.replay_of(call.loss))
            end_script()

        return afterwards if tape.leads_to(call.loss) else None

    def _conclude(self, subject: _Subject, get_step: Callable[[], Callable[[], object]]) -> None:
        self._end(2)
        self._uncast.restore()
        try:
            with torch.inference_mode(False), set_default_dtype(torch.float32):
                found = self._recommend(subject, get_step)
        except PrecisionError as error:
            self._end(2, error)
            return
        finally:
            _show_progress(0)
        self._status = self._tell(found, subject.usage) if os.environ.get("RANK", "0") == "0" else 0

    def _end(self, status: int, error: Exception | None = None) -> None:
        self._status = status
        self._hooks.close()
        _abort_guards()
        if error:
            say(f"precision-hooks: error: {printable(str(error))}")

    def _recommend(self, subject: _Subject, get_step: Callable[[], Callable[[], object]]) -> Recommendation:
        """With gradients if the step can be run again. Unless they were asked for, the first call will do otherwise."""
        model, usage, runs = subject.model, subject.usage, itertools.count(1)

        def measure(forward: Callable[[], object], *, with_gradients: bool) -> Recommendation:
            return recommend(
                model,
                forward,
                usage,
                self._precisions or _usual_precisions(usage),
                self._tolerances,
                lambda plan: _spell(plan, usage, self._words),
                with_gradients=with_gradients,
                on_run=lambda: _show_progress(next(runs)),
            )

        try:
            return measure(get_step(), with_gradients=True)
        except PrecisionValueError as error:
            if self._tolerances.gradient is not None:
                raise
            reason = str(error)
        found = measure(subject.first_call, with_gradients=False)
        if not usage.trains:
            return found
        return dataclasses.replace(found, notes=(*found.notes, f"The gradients were not measured: {reason}."))

    def _tell(self, found: Recommendation, usage: Usage) -> int:
        print(found, flush=True)
        is_written = write_file(self._html, found.to_html(), PAGE)
        if self._config:
            is_written &= self._write_config(found, usage)
        if not is_written:
            return 2
        return int(found.best.precision == str(FP32))

    def _write_config(self, found: Recommendation, usage: Usage) -> bool:
        plan = next((plan for plan in found.plans if self._tolerances.allow(plan) and _applies(plan, usage)), None)
        if plan is None:
            say(f"precision_hooks: {self._config} was not written, since every good plan needs the script changed")
            return True
        if plan is not found.best:
            say(f"precision_hooks: without a change to the script, the best plan is {plan.options}")
        lines = [f"{name}: {json.dumps(value, ensure_ascii=False)}" for name, value in plan.options.items()]
        return write_file(self._config, "\n".join([PLAN_HEADER, *lines, ""]), PLAN)


def _no_step(reason: str) -> Callable[[], object]:
    raise NoGradient(reason)


def _abort_guards() -> None:
    for guard in list(GUARDS):
        guard.abort()


def _main_model(module: nn.Module) -> tuple[nn.Module, Run] | None:
    """If the module is in the largest model that trains, or else in the largest of all."""

    def rank(model: nn.Module) -> tuple[bool, int]:
        return any(p.requires_grad for p in model.parameters()), sum(p.numel() for p in model.parameters())

    if is_redirected(module) or unwrap(module) is not module or next(module.parameters(), None) is None:
        return None
    models = {model: run for guard in list(GUARDS) for model, run in guard.models().items()}
    best = max(map(rank, models), default=None)
    return next(((m, run) for m, run in models.items() if rank(m) == best and module in set(m.modules())), None)


def _usage_of(run: Run, *, trains: bool) -> Usage:
    """From inside a call of the model."""
    device, precision = run.settings.device.type, run.precision
    autocast = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else run.settings.autocast
    if autocast and precision == FP32 and not run.requests:
        precision = precision_of(torch.float32, autocast)
    return Usage(run, trains, precision, autocast)


def _usual_precisions(usage: Usage) -> list[Precision]:
    own = usage.precision or FP32
    return checked_precisions([own if is_16_bit(own.compute_dtype) or own == FP8 else FP32, BF16_MIXED, FP16_MIXED])


def _applies(plan: Plan, usage: Usage) -> bool:
    """Whether the options of `run` are all that it takes."""
    precision, settings = SPELLINGS[plan.precision], usage.run.settings
    if plan.cast or plan.fp8_modules:
        return False
    if precision == usage.precision:
        return True
    is_undecided = usage.precision == FP32 and not (usage.run.requests or settings.is_by_hand)
    return is_undecided and (settings.casts_model or precision.accelerate is not None)


def _spell(plan: Plan, usage: Usage, words: list[str]) -> str:
    precision = BF16_MIXED if plan.fp8_modules else SPELLINGS[plan.precision]
    if _applies(plan, usage) and precision == usage.precision and not plan.fp32_modules:
        return "the script as it is"
    flags = [] if plan.fp8_modules else ["--precision", plan.precision]  # Accelerate would convert other layers
    flags += [word for pattern in plan.fp32_modules for word in ("--fp32-modules", pattern)]
    command = shlex.join(["precision-hooks", "run", *flags, *words])
    if _applies(plan, usage):
        return command
    changes = (
        []
        if precision == usage.precision or (plan.fp8_modules and usage.precision == FP8)
        else [_setting(precision, usage)]
    )
    if plan.fp8_modules:
        changes.append("the conversion below")
    return plan.after_cast(f"change the script to {' and '.join(changes)}, then: {command}" if changes else command)


def _setting(precision: Precision, usage: Usage) -> str:
    """What in the script asks for the precision."""
    setting = usage.run.settings.wording.ask_for(precision)
    if setting and usage.run.settings.is_by_hand and usage.autocast:
        return f"{setting}, in place of its own autocast"
    return setting or f"compute in {precision.compute_dtype}, with no autocast or mixed precision"


def _show_progress(runs: int) -> None:
    """0 takes the bar away."""
    if sys.stderr.isatty():
        bar = f"[{'#' * min(_USUAL_RUNS, runs):{_USUAL_RUNS}}] trial run {runs}" if runs else ""
        print(f"\r\x1b[K{bar}", end="", file=sys.stderr, flush=True)
