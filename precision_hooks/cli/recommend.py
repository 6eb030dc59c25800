"""`precision-hooks recommend`: the first call of a script's model, tried in each precision."""

import copy
import itertools
import json
import os
import shlex
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import nn

from ..api.recommend import checked_precisions, recommend
from ..compat.patching import Lifetime
from ..compat.tensors import map_tensors
from ..compat.walk import derives_from, unwrap
from ..errors import PrecisionValueError
from ..facts import Run
from ..guard.console import say
from ..guard.guard import GUARDS
from ..policy.precision import FP16_MIXED, FP32, HALF, SPELLINGS, Precision, precision_of
from ..policy.resolve import set_default_dtype
from ..report.recommendation import Plan, Recommendation
from ..util.files import PAGE, PLAN, PLAN_HEADER
from .compare import announce_to_guards
from .output import write_file

_USUAL_RUNS = 14


class Recommender:
    """Make it before anything else patches the calls of modules, so that the guards hear of a call first."""

    def __init__(
        self,
        target: list[str],
        precisions: list[str],
        html: Path | None,
        config: Path | None,
        tolerance: float | None = None,
    ) -> None:
        words = [word for value in precisions for word in value.split(",")]
        self._precisions = checked_precisions(words) if words else None
        self._tolerance, self._config = tolerance, config
        self._html, self._target = html, target
        self._status: int | None = None
        self._hook = Lifetime()
        self._hook.intercept(nn.Module, "__call__", self._call)

    def run(self, run_script: Callable[[], None], layers: list[dict[str, Any]]) -> int:
        with Lifetime() as during:
            announce_to_guards(layers, during, compares=False)
            during.enter_context(self._hook)
            torch.compiler.set_stance("force_eager")
            try:
                run_script()
            except SystemExit as end:
                if self._status is None and end.code not in (None, 0):
                    raise
        if self._status is None:
            say("precision-hooks: error: the script never called a model that it trains, or that runs under no_grad")
        return 2 if self._status is None else self._status

    def _call(self, proceed: Callable[..., Any], module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        if self._status is None and (found := _main_model(module)):
            for guard in list(GUARDS):
                guard.abort()
            self._status = 2
            self._hook.close()
            try:
                self._status = self._recommend(*found, module, (args, kwargs))
            except PrecisionValueError as error:
                say(f"precision-hooks: error: {error}")
            raise SystemExit(0)
        return proceed(module, *args, **kwargs)

    def _recommend(self, model: nn.Module, run: Run, module: nn.Module, arguments: Any) -> int:
        def forward() -> object:
            args, kwargs = copy.deepcopy(given)  # a call may fill a cache that it is given
            return module(*args, **kwargs)

        def applies(plan: Plan) -> bool:
            precision = SPELLINGS[plan.precision]
            return precision == own or (own == FP32 and _framework_takes(precision, run))

        def spell(plan: Plan) -> str:
            if SPELLINGS[plan.precision] == own and not (plan.fp32_modules or run.options.fp32_modules):
                return "the script as it is"
            flags = [
                "--precision",
                plan.precision,
                *(w for name in plan.fp32_modules for w in ("--fp32-modules", name)),
            ]
            command = shlex.join(["precision-hooks", "run", *flags, *self._target])
            setting = (
                run.settings.wording.ask_for(SPELLINGS[plan.precision]) or f"weights and compute in {plan.precision}"
            )
            return command if applies(plan) else f"change the script to {setting}, then: {command}"

        own, runs = _precision_in_use(run), itertools.count(1)
        default = checked_precisions([*[own] * (own.compute_dtype in HALF), "bf16-mixed", "16-mixed"])
        with torch.inference_mode(False), set_default_dtype(torch.float32):
            given = map_tensors(lambda value: value.detach().clone() if torch.is_tensor(value) else value, arguments)
            found = recommend(
                model, forward, self._tolerance, self._precisions or default, spell, lambda: _show_progress(next(runs))
            )
        _show_progress(0)
        if os.environ.get("RANK", "0") != "0":
            return 0
        print(found, flush=True)
        write_file(self._html, found.to_html(), PAGE)
        return self._write(found, [plan for plan in found.plans if applies(plan)]) if self._config else 0

    def _write(self, found: Recommendation, plans: list[Plan]) -> int:
        if (plan := next((plan for plan in plans if plan.suffices(found.tolerance)), None)) is None:
            say(f"precision_hooks: {self._config} was not written, since every good plan needs the script changed")
            return 0
        if plan is not found.best:
            say(f"precision_hooks: without a change to the script, the best plan is {plan.options}")
        lines = [f"{name}: {json.dumps(value, ensure_ascii=False)}" for name, value in plan.options.items()]
        return 0 if write_file(self._config, "\n".join([PLAN_HEADER, *lines, ""]), PLAN) else 2


def _main_model(module: nn.Module) -> tuple[nn.Module, Run] | None:
    """If the module is in the largest model that trains, or else in the largest of all."""

    def rank(model: nn.Module) -> tuple[bool, int]:
        return any(p.requires_grad for p in model.parameters()), sum(p.numel() for p in model.parameters())

    is_redirected = derives_from(type(module), "LightningModule") and "forward" in vars(module)  # to a step method
    models = {model: run for guard in list(GUARDS) for model, run in guard.models().items()}
    if not models or is_redirected or unwrap(module) is not module or next(module.parameters(), None) is None:
        return None
    best = max(map(rank, models))
    return next(((m, run) for m, run in models.items() if rank(m) == best and module in set(m.modules())), None)


def _precision_in_use(run: Run) -> Precision:
    device = run.settings.device.type
    if not run.requests and run.precision == FP32 and torch.is_autocast_enabled(device):
        return precision_of(torch.float32, torch.get_autocast_dtype(device))
    return run.precision


def _framework_takes(precision: Precision, run: Run) -> bool:
    """Whether `run` can apply it to a script that asks for none."""
    if run.settings.is_by_hand or run.requests:
        return False
    is_ignored = precision == FP16_MIXED and run.settings.device.type == "cpu"
    return run.settings.casts_model or (precision.accelerate is not None and not is_ignored)


def _show_progress(runs: int) -> None:
    """0 takes the bar away."""
    if sys.stderr.isatty():
        bar = f"[{'#' * min(_USUAL_RUNS, runs):{_USUAL_RUNS}}] trial run {runs}" if runs else ""
        print(f"\r\x1b[K{bar}", end="", file=sys.stderr, flush=True)
