"""Runs one implementation, as it is or in float32, and keeps a record of each run."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn

from ..compat import reruns
from ..compat.calls import SUITS_COMPILE
from ..compat.frames import frames, local_values
from ..compat.patching import Lifetime
from ..compat.walk import unwrap
from ..errors import PrecisionError, PrecisionRuntimeError, PrecisionValueError
from ..float32 import Draws, Float32Run, run_compiled_in_float32, run_in_float32
from ..float32.run import describe
from ..float32.sandbox import Sandbox
from ..float32.trees import tensors_in
from ..policy.formats import FLOAT32, Format
from ..util.memory import is_out_of_memory
from ..util.state import autocast_off_everywhere
from .arguments import Arguments
from .calls import Call, CallRecorder, unseen
from .modes import RealOps
from .names import find_roots
from .outputs import check_comparable, holds_numbers, output_tensors, seeded_gradient
from .sketches import Sketch, sketch_grid

Leaf = torch.Tensor | str  # one of the user's tensors, or the name of an argument


@dataclass(eq=False)
class RunRecord:
    outputs: dict[str, torch.Tensor]
    calls: list[Call]
    classes: int | None  # the width of the logits, if a module has returned any
    is_padding: torch.Tensor | None
    seeded: tuple[str, ...]  # the outputs that a backward pass started from
    gradients: dict[Leaf, Sketch] = field(default_factory=dict)
    shared_arguments: Sequence[str] = ()
    kernels: Sequence[str] = ()


class Implementation:
    """The reference or the candidate. `run_for_real` comes first, and finds out what the other runs need to know."""

    def __init__(
        self, label: str, function: Callable[..., Any], args: Mapping[str, Any], kwargs: Mapping[str, Any]
    ) -> None:
        self.label, self.function = label, function
        self.roots: list[nn.Module] = []  # the outermost modules that it calls, or one that holds several of those
        self.loose_tensors: list[torch.Tensor] = []  # those that it reads, and that are no argument and no module's
        self.values: dict[torch.Tensor, torch.Tensor] = {}  # what its float32 runs take for its rounded weights
        self.parts: dict[torch.Tensor, list[torch.Tensor]] = {}  # the other side's weights that one of its own joins
        self.draws: list[tuple[str, int]] = []
        self.coarsest_format: Format = FLOAT32
        self.makes_choices = self.has_relu = self.is_compiled = self.compiled_code_rounds = False
        self._args, self._kwargs = args, kwargs
        self._like: RunRecord | None = None  # the reference's real run, whose outputs and padding all others go by
        self._draws, self._has_run = Draws(), False
        self._written: list[torch.Tensor] = []  # the tensors from before that it writes to
        self._holders: list[nn.Module] = []  # modules that its code names, and whose parts it calls
        self._outside_compiled_code: dict[nn.Module, bool] = {}

    def follow(self, reference: "Implementation") -> None:
        """Draw the same random numbers, and send the same gradient into the same outputs."""
        self._like, self._draws = reference._like, reference._draws  # noqa: SLF001

    def run_for_real(self, *, backward: bool = True) -> RunRecord:
        """Compiled code runs eagerly once before, to find the modules and the tensors that it uses."""
        try:
            run = None if self.is_compiled else self._run_eagerly(backward)
            run = self._run_compiled(backward) if run is None else run
        except Exception as error:
            if isinstance(error, PrecisionError) or is_out_of_memory(error):
                raise
            raise PrecisionRuntimeError(f"{self.label} raised {describe(error)}") from error
        self._like = self._like or run
        return run

    def run_in_float32(self, *modes: AbstractContextManager[Any], backward: bool = True) -> RunRecord:
        """With compiled code run eagerly. Raises `NoFloat32Run`."""

        def record() -> tuple[RunRecord, Arguments]:
            with Lifetime() as during:
                recorder = CallRecorder(during, splits_gradients=backward)
                reruns.around_module_calls(during, recorder)
                for mode in modes:
                    during.enter_context(mode)
                return self._call(recorder, None, backward)

        done = run_in_float32(record, models=self.roots, values=self.values, draws=self._draws)
        self.compiled_code_rounds |= done.compiled_code_rounds
        return self._finish_float32(done)

    def outputs_in_float32(self, *modes: AbstractContextManager[Any]) -> RunRecord:
        """A forward pass of which no module is recorded."""

        def record() -> tuple[RunRecord, Arguments]:
            with Lifetime() as during:
                for mode in modes:
                    during.enter_context(mode)
                return self._call(CallRecorder(during), None, backward=False)

        return self._finish_float32(run_in_float32(record, models=self.roots, values=self.values, draws=self._draws))

    def run_compiled_in_float32(self, *, backward: bool) -> RunRecord:
        def record() -> tuple[RunRecord, Arguments]:
            with Lifetime() as during:
                recorder = self._record_outside_compiled_code(during)
                return self._call(recorder, None, backward)

        leaves = [tensor for tensor in self.loose_tensors if tensor.requires_grad]
        return self._finish_float32(
            run_compiled_in_float32(
                record, models=self.roots, leaves=leaves, written=self._written, values=self.values, draws=self._draws
            )
        )

    def _run_eagerly(self, backward: bool) -> RunRecord | None:
        """None if it has compiled code, and so has not run as it is."""

        def call_module(proceed: Callable[..., Any], module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
            if not reruns.is_mode_on(ops):
                return proceed(module, *args, **kwargs)
            if module not in sandbox:
                self._adopt(sandbox, module)
            is_outside = not (self.is_compiled and reruns.is_in_compiled_call())
            self._outside_compiled_code[module] = is_outside and self._outside_compiled_code.get(module, True)
            return recorder(proceed, module, *args, **kwargs)

        def apply(proceed: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
            for tensor in tensors_in((args, kwargs)) if reruns.is_mode_on(ops) else ():
                ops.note_read(tensor)  # a kernel may be all that reads it
                if tensor.requires_grad:
                    sandbox.watch_leaf(tensor)
            return proceed(*args, **kwargs)

        def note_compiled_call() -> None:
            self.is_compiled |= reruns.is_mode_on(ops)

        with Lifetime() as during:
            sandbox, ops = self._enter_sandbox(during)
            recorder = CallRecorder(during, lambda: len(ops.draws))
            if isinstance(owner := getattr(self.function, "__self__", self.function), nn.Module):
                self._holders.append(owner)
                sandbox.adopt(owner)
            during.enter_context(torch.compiler.set_stance("force_eager"))
            reruns.before_compiled_calls(during, note_compiled_call)
            reruns.around_module_calls(during, call_module)
            reruns.around_custom_functions(during, apply)
            run, arguments = self._call(recorder, ops, backward)
            if not self._has_run:
                self._learn_from(run, ops, arguments)
            return None if self.is_compiled else self._finish(run, arguments, sandbox.gradients())

    def _run_compiled(self, backward: bool) -> RunRecord:
        if not SUITS_COMPILE:  # dynamo would run it eagerly, now and for the rest of the process
            raise PrecisionRuntimeError(f"{self.label} runs compiled code, and comparing that needs torch 2.13")
        with Lifetime() as during:
            sandbox, ops = self._enter_sandbox(during)
            sandbox.save_only(self._written)
            for tensor in self.loose_tensors:
                if tensor.requires_grad:
                    sandbox.watch_leaf(tensor)
            recorder = self._record_outside_compiled_code(during)
            run, arguments = self._call(recorder, ops, backward)
            return self._finish(run, arguments, sandbox.gradients())

    def _enter_sandbox(self, during: Lifetime) -> tuple[Sandbox, RealOps]:
        sandbox = Sandbox(during)
        for model in self.roots:
            sandbox.adopt(model)
        torch.clear_autocast_cache()  # a cast from an earlier run would lead into that run's graph
        during.on_close(torch.clear_autocast_cache)
        return sandbox, RealOps(sandbox, self._draws.dtypes)

    def _adopt(self, sandbox: Sandbox, module: nn.Module) -> None:
        """A function may call the parts of a model one by one. They are named from the model, if it can be found."""
        with unseen():
            for holder in _modules_on_the_stack():
                if holder not in sandbox and holder is not module and any(each is module for each in holder.modules()):
                    self._holders.append(holder)
                    sandbox.adopt(holder)
            sandbox.adopt(module)

    def _record_outside_compiled_code(self, during: Lifetime) -> CallRecorder:
        recorder = CallRecorder(during)
        for module, is_outside in self._outside_compiled_code.items():
            if is_outside:
                reruns.around_calls_of(during, module, recorder)
        return recorder

    def _learn_from(self, run: RunRecord, ops: RealOps, arguments: Arguments) -> None:
        self._has_run, self.draws, self.coarsest_format = True, ops.draws, ops.coarsest_format
        self.makes_choices, self.has_relu = ops.makes_choices, ops.has_relu
        if self._like is None:
            self._draws.dtypes = ops.draw_dtypes
        outermost = {call.module for call in run.calls if call.parent is None}
        # Others may have been made for one call, as a loss often is.
        lasting = [each for each in self._outside_compiled_code if unwrap(each) in outermost or [*each.parameters()]]
        self.roots = find_roots(lasting, self._holders)
        owned = [tensor for model in self.roots for tensor in (*model.parameters(), *model.buffers())]
        taken = {None, *map(reruns.storage_key, owned), *arguments.storages}
        self._written = [each.detach() for key, each in ops.sandbox.saved.items() if key not in arguments.storages]
        originals = {id(stand_in): tensor for tensor, stand_in in ops.sandbox.stand_ins.values()}
        self.loose_tensors = [originals.get(id(each), each) for key, each in ops.older.items() if key not in taken]

    def _call(self, recorder: CallRecorder, real_ops: RealOps | None, backward: bool) -> tuple[RunRecord, Arguments]:
        """Without `real_ops` it is inside a float32 run."""
        with reruns.without_dispatch_modes():
            arguments = Arguments(self._args, self._kwargs, in_float32=real_ops is None)
        run_backward = real_ops.sandbox.backward if real_ops else torch.autograd.backward
        with real_ops or nullcontext():
            result = self.function(*arguments.args, **arguments.kwargs)
            recorder.is_open = False  # a checkpoint will call its modules again
            outputs = output_tensors(result)
            del result
            run = self._begin_record(outputs, recorder, arguments, backward)
            if run.seeded:
                with unseen():
                    seeds = [seeded_gradient(outputs[path], at, run.is_padding) for at, path in enumerate(run.seeded)]
                with autocast_off_everywhere():
                    run_backward([outputs[path] for path in run.seeded], seeds)
        return run, arguments

    def _begin_record(
        self, outputs: dict[str, torch.Tensor], recorder: CallRecorder, arguments: Arguments, backward: bool
    ) -> RunRecord:
        seeded = tuple(path for path, tensor in outputs.items() if tensor.requires_grad and tensor.numel())
        if self._like is not None:
            check_comparable(self._like.outputs, outputs, "a later call" if self._has_run else self.label)
            seeded = self._like.seeded if set(self._like.seeded) <= set(seeded) else ()
            is_padding = self._like.is_padding
        elif not any(map(holds_numbers, outputs.values())):
            raise PrecisionValueError(
                f"{self.label} returned no floating-point tensor, so there is nothing to compare; "
                "return the values that lead to its result, such as the logits"
            )
        else:
            outermost = [call for call in recorder.calls if call.parent is None]
            is_padding = outermost[0].is_padding if outermost else None
        kept = {path: tensor.detach().clone() for path, tensor in outputs.items()}  # it may be a reused buffer
        return RunRecord(
            kept, recorder.calls, recorder.classes, is_padding, seeded if backward else (), {}, arguments.shared
        )

    def _finish_float32(self, done: Float32Run[tuple[RunRecord, Arguments]]) -> RunRecord:
        run = self._finish(*done.output, done.gradients)
        run.kernels = done.kernels
        return run

    def _finish(self, run: RunRecord, arguments: Arguments, gradients: dict[torch.Tensor, torch.Tensor]) -> RunRecord:
        if run.seeded:
            with unseen(), autocast_off_everywhere():
                for name, leaf in arguments.leaves.items():
                    gradient = gradients.pop(leaf, leaf.grad)
                    if gradient is not None and gradient.numel():
                        run.gradients[name] = sketch_grid(gradient)
                for leaf, gradient in gradients.items():
                    if gradient.numel() and not reruns.is_wrapper(gradient):
                        run.gradients |= self._sketch_gradient(leaf, gradient)
        return run

    def _sketch_gradient(self, leaf: torch.Tensor, gradient: torch.Tensor) -> dict[Leaf, Sketch]:
        if leaf not in self.parts:
            return {leaf: sketch_grid(gradient)}
        parts = self.parts[leaf]
        pieces = gradient.flatten().split([part.numel() for part in parts])
        return {part: sketch_grid(piece.view(part.shape)) for part, piece in zip(parts, pieces, strict=True)}


def _modules_on_the_stack() -> list[nn.Module]:
    """Those that the implementation's own code names, from the outermost frame."""
    found: list[Any] = []
    for frame in frames():
        if frame.f_code is Implementation._call.__code__:  # noqa: SLF001
            return [unwrap(value) for value in reversed(found) if issubclass(type(value), nn.Module)]
        if not str(frame.f_globals.get("__name__")).startswith("precision_hooks."):
            found += [*local_values(frame).values(), *map(frame.f_globals.get, frame.f_code.co_names)]
    return []
