"""The checks that need no step: settings, device, weights and buffers."""

import weakref
from collections import Counter
from typing import Any

import torch
from torch import nn

from ..compat.walk import unwrap
from ..enforce.op_lists import OpLists
from ..facts import DeviceSupport, GradientSum, Model, PatternUse, Requests, Resumed, Run
from ..observe.buffers import buffer_casts, rounding_errors
from ..observe.inventory import Inventory
from ..observe.simulator import zero_gradient_steps
from ..observe.watcher import untracked
from ..policy.matmul import current_level
from ..policy.precision import FP8, FP32, Precision, dtype_name
from ..policy.resolve import resolve_precision, support_for, supported_precisions
from ..report import Report
from ..rules import naming
from ..util.patterns import Patterns, describe
from .queue import FindingQueue

CHECKPOINT_KEY = "precision_hooks"
_CHECKPOINT_VERSION = 1


class StartupChecks:
    def __init__(self, run: Run, report: Report, inventory: Inventory, ledger: FindingQueue) -> None:
        self._run, self._report, self._inventory, self._ledger = run, report, inventory, ledger
        self._requests = Requests(())
        self._buffer_errors: weakref.WeakKeyDictionary[nn.Module, Any] = weakref.WeakKeyDictionary()
        self._unmatched = {name: list(getattr(run.options, name)) for name in ("exclude", "keep_fp32")}
        self._tried_optimizers: weakref.WeakSet[Any] = weakref.WeakSet()
        self._resumed: Resumed | None = None
        self._resolved: Precision | None = None
        self._settled = self._stepped = self._concluded = False
        self._goes_on = bool(report.models)  # with the report of a fit, which knows better

    def wanted(self) -> Precision | None:
        """The `precision` option, settled for the device. "auto" yields to whatever the framework was told."""
        option = self._run.options.precision
        if not isinstance(option, str):
            return option
        if self._resolved is None and not (option == "auto" and self._run.settings.requests):
            self._resolved = resolve_precision(option, self._run.settings.device)
        return self._resolved

    def settle_auto(self, precision: Precision) -> None:
        """What "auto" came to, where an adapter had to decide before the guard could."""
        self._resolved = precision

    def name_run(self, models: list[Model]) -> None:
        run, report = self._run, self._report
        if self._stepped:
            return
        trained = [model for model in models if any(tensor.trained for tensor in model.tensors)] or models
        run.engine = next((model.engine for model in trained if model.engine), None)
        self._requests = Requests(naming.requests(self.wanted(), run))
        run.declared = bool(self._requests.chain)
        run.precision = self._requests.chain[-1].precision if run.declared else FP32
        if naming.declares_nothing(run):
            run.precision = naming.name_after_weights(models)
        run.asked = self._requests.chain[0].precision if run.declared else run.precision
        report.models = list(dict.fromkeys((*report.models, *self._inventory.labels)))
        report.matmul_precision = current_level()
        self._describe(naming.main_dtype(tensor for model in trained for tensor in model.tensors))

    def name_after_ops(self, matmuls: Counter[torch.dtype]) -> None:
        run = self._run
        if (
            not self._stepped
            and not run.declared
            and (named := naming.name_after_ops(run.precision, matmuls)) != run.precision
        ):
            run.precision = named
            self._describe(named.weight_dtype)
            self._judge_device()
        self._stepped = True
        self._judge_resume()

    def before_cast(self, model: nn.Module) -> None:
        with self._ledger.protect("buffer-rounded"), untracked():
            self._buffer_errors.setdefault(unwrap(model), {}).update(rounding_errors(model))

    def judge(self, models: list[Model]) -> None:
        run, ledger = self._run, self._ledger
        self._judge_device()
        ledger.judge(self._requests)
        self.judge_weights(models)
        for engine in dict.fromkeys(model.engine for model in models if model.engine):
            ledger.judge(engine)
        with ledger.protect("unused-pattern"):
            self._judge_patterns(models)
        with ledger.protect("buffer-rounded"):
            self._judge_buffers()
        for optimizer in [known for known in self._inventory.optimizers if known not in self._tried_optimizers]:
            self._tried_optimizers.add(optimizer)
            with ledger.protect("eps-underflow"), untracked():
                held = [] if run.engine and run.engine.master == torch.float32 else self._inventory.held
                for fact in zero_gradient_steps(optimizer, held):
                    ledger.judge(fact)
        ledger.judge(
            GradientSum(run.settings.accumulation, [t for model in models for t in model.tensors if t.trained])
        )
        self._judge_resume()
        is_training = any(tensor.trained for model in models for tensor in model.tensors)
        if run.settings.world_size > 1 and run.engine is None and is_training:
            ledger.skip(
                ["low-precision-sum"], "the model is in none of DDP, FSDP and DeepSpeed, so its reduce dtype is unknown"
            )
        if run.precision == FP8:
            ledger.skip(["precision-ignored"], "under fp8, only the weights and the device are checked")

    def judge_weights(self, models: list[Model]) -> None:
        for model in models:
            self._ledger.judge(model)

    def conclude(self, op_lists: OpLists | None) -> None:
        """What had to wait for the end of the watched steps, or of a run without steps."""
        if self._concluded:
            return
        self._concluded, run = True, self._run
        if not self._settled:
            self._tell_unmatched()
        if op_lists and not self._goes_on:
            for option in ("fp32_ops", "low_precision_ops"):
                idle = tuple(op for op in getattr(run.options, option) if op not in op_lists.ran)
                self._ledger.judge(PatternUse(option, idle))
        for option, engines in (("fsdp_reduce_dtype", ("FSDP1", "FSDP2")), ("fsdp_buffer_dtype", ("FSDP1",))):
            if getattr(run.options, option) and not (run.engine and run.engine.name in engines):
                self._ledger.skip([option], f"it has no effect, since the run does not use {' or '.join(engines)}")

    def checkpoint_entry(self) -> dict[str, Any]:
        """Plain data, so that the checkpoint loads where this package is not installed."""
        return {"version": _CHECKPOINT_VERSION, "precision": str(self._run.precision)}

    def resumed_from(self, entry: object) -> None:
        if isinstance(entry, dict) and isinstance(entry.get("precision"), str):
            self._resumed = Resumed(entry["precision"])
            self._judge_resume()
        else:
            self._ledger.skip(["resume-mismatch"], "the checkpoint does not record its precision")

    def _judge_resume(self) -> None:
        if self._resumed and self._inventory.labels and (self._run.declared or self._stepped):
            self._ledger.judge(self._resumed)
            self._resumed = None

    def _judge_device(self) -> None:
        with self._ledger.protect("unsupported-precision", "emulated-precision"):
            precision, device = self._run.precision, self._run.settings.device
            if support_for(self._run.asked.compute_dtype, device).level == "unsupported":
                precision = self._run.asked
            support = support_for(precision.compute_dtype, device)
            self._ledger.judge(DeviceSupport(precision, support, supported_precisions(device)))
            if support.level == "unknown":
                self._ledger.skip(["unsupported-precision", "emulated-precision"], support.reason)

    def _judge_buffers(self) -> None:
        for label, paths in self._inventory.paths.items():
            if errors := self._buffer_errors.pop(unwrap(paths[0].module), None):
                held = [item for item in self._inventory.held if item.fact.model == label]
                self._ledger.judge(buffer_casts(errors, held, paths))

    def _judge_patterns(self, models: list[Model]) -> None:
        tensors = [tensor for model in models for tensor in model.tensors]
        for option, patterns in self._unmatched.items():
            match = Patterns.match_within if option == "keep_fp32" else Patterns.match
            alone = {pattern: Patterns([pattern]) for pattern in patterns}
            patterns[:] = [p for p in patterns if not any(match(alone[p], t.names, t.classes) for t in tensors)]
        if not self._settled and all(model.settled for model in models):
            self._tell_unmatched()

    def _tell_unmatched(self) -> None:
        self._settled = True
        for option, patterns in self._unmatched.items():
            self._ledger.judge(PatternUse(option, tuple(map(describe, patterns))))

    def _describe(self, stored: torch.dtype) -> None:
        run, report, engine = self._run, self._report, self._run.engine
        if self._goes_on:
            return
        report.precision, report.device = str(run.precision), str(run.settings.device)
        report.support = support_for(run.precision.compute_dtype, run.settings.device).level
        report.policy = {"stored": dtype_name(stored), "computed": dtype_name(run.precision.compute_dtype)}
        if engine:
            report.policy["reduced"] = dtype_name(engine.reduced or stored)
        if engine and engine.owns_weights:
            report.policy["engine"] = engine.name
            if engine.master and engine.master != stored:
                report.policy["stored"] += f" with {dtype_name(engine.master)} masters"
