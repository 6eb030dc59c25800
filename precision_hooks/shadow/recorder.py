"""Records one pass: it shadows each op, and notes the numbers from which analysis/ draws its conclusions."""

import dataclasses
import threading
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import nn

from ..compat.dispatch import hidden_from_modes
from ..compat.distributed import once_arrived
from ..compat.events import BackwardCall
from ..compat.frames import module_calls_under_way
from ..compat.patching import Lifetime
from ..compat.tensors import plain, untracked
from ..compat.walk import places, unwrap
from ..errors import CannotCheck
from ..facts import Named
from ..trace.flops import FlopCount
from ..trace.graph import walk
from ..trace.listeners import Listener, Pass
from ..trace.op import Op, Phase
from ..trace.op_table import Kind
from ..util.memory import Headroom, is_out_of_memory
from .backward import hook_graph
from .choices import ChoiceCounter
from .engine import Shadow
from .gradient_meter import GradientMeter
from .module_meter import ModuleMeter
from .output import is_outermost, logits_of, outputs_of
from .output_meter import OutputMeter
from .post_layer import PostLayerShadow
from .recording import Recording
from .results import ResultMeter
from .sampling import FULL, LIGHT, POST_LAYER, Budget
from .unwritten import UnwrittenRows

_NO_SHARES = "memory ran short, so the shares were not measured; a smaller batch gives them"
_ONLY_SAMPLED = (
    "memory ran short, so from there on large tensors were only sampled and the gradients were not compared; "
    "a smaller batch gives the full comparison"
)
_DROPPED = "memory ran short, so some shadows were dropped"


class Recorder(Listener):
    """Shadows a forward pass within the light budget. A fault of its own is kept until `finish`."""

    def __init__(self, current: Pass, budget: Budget = LIGHT) -> None:
        self.current, graph = current, current.graph
        self.shadow, self._post_layer = Shadow(graph, budget), PostLayerShadow(graph, POST_LAYER)
        self._choices = ChoiceCounter(self._post_layer, self.shadow)
        self._results = ResultMeter(self._post_layer)
        self._outputs = OutputMeter(self.shadow, with_shares=False)
        self._unwritten = UnwrittenRows(graph)
        self._lock = threading.RLock()  # each card has a thread for its backward pass
        self._failure: Exception | None = None
        self._limits: dict[str, None] = {}
        self._losses: list[int] = []
        self._model_results: list[int] = []
        self._read_back: list[int] = []
        self._replayed_outputs: dict[int, tuple[nn.Module, bool]] = {}  # by node: the model, and if they are logits
        self._awaits_backward = False
        self.device_type = "cpu"

    def expect_backward(self, loss: torch.Tensor) -> None:
        """Let the shadows go before the gradients need room."""
        self._safely(self._note_losses, [loss])
        self._safely(untracked, self._measure_outputs)
        self.shadow.store.clear()

    def finish(self, losses: Sequence[torch.Tensor] = (), *, has_failed: bool = False) -> Recording:
        """`has_failed` if an exception ended the pass. Raises what went wrong inside the shadow, if anything did."""
        self._safely(self._note_losses, losses)
        self.shadow.store.clear()
        self._safely(untracked, self._measure_outputs)
        survivors: list[int] = []
        if not (self._awaits_backward or has_failed):  # or else autograd, or a traceback, is what holds them
            nodes = self.current.graph.nodes
            survivors = [at for at in self.current.graph.survivors() if nodes[at].phase is Phase.FORWARD]
            self._safely(untracked, self._results.note_survivors)
        self._post_layer.store.clear()
        self._replayed_outputs.clear()
        self._safely(self.shadow.settle)
        if self._failure is not None:
            raise self._failure
        return Recording(
            self.current.graph,
            self.current.modules,
            self.device_type,
            tuple(self._limits),
            measured=self.shadow.measured,
            unknown_from=self.shadow.unknown_from,
            has_shadows=self.shadow.ops > 0,
            losses=self._losses,
            model_results=self._model_results,
            read_back=self._read_back,
            survivors=survivors,
            outputs=self._outputs.measured,
            choices=self._choices.notes,
            unused_picks=frozenset(self._choices.unused_picks),
            spreads=self._results.left,
            reduced_spreads=self._results.reduced,
            unwritten=self._unwritten.flags,
            has_failed=has_failed,
            ran_short_of_memory=not self._limits.keys().isdisjoint((_NO_SHARES, _ONLY_SAMPLED, _DROPPED)),
        )

    # The session's events

    def before_write(self, op: Op) -> None:
        if op.phase is Phase.FORWARD:
            self._safely(self._before_forward_write, op)
        self._safely(self.shadow.before_write, op)
        self._safely(self._outputs.before_write, op)

    def after_op(self, op: Op) -> None:
        if not op.outputs:
            return
        if not (op.outputs[0].is_cpu or op.outputs[0].is_meta):
            self.device_type = op.outputs[0].device.type
        if op.phase is not Phase.FORWARD:
            return self._safely(self.shadow.after_op, op)
        self._safely(self._after_forward_op, op)
        if op.trains and not self._awaits_backward:
            self._awaits_backward = any(tensor.requires_grad for tensor in op.inputs)

    def after_module(self, module: nn.Module, result: Any) -> None:
        self._safely(self.shadow.after_module, module)
        self._safely(self._note_module, module, result)

    def after_threaded_module(self, module: nn.Module, result: Any) -> None:
        """Its error is not known, and any op from here on may read its result."""
        self.shadow.lose_track()

    def read_back(self, tensor: torch.Tensor) -> None:
        if (dense := plain(tensor)) is not None:
            self._read_back += self.current.graph.writers([dense])
            self._safely(self._results.leaves, dense)

    def before_backward(self, call: BackwardCall, during: Lifetime) -> None:
        if call.trains:
            self._awaits_backward = False
        if call.trains and not call.is_nested:
            self._safely(self._note_losses, call.outputs if call.scaler is None else [call.loss])
            self._safely(untracked, self._measure_outputs)

    def free_memory(self) -> bool:
        """Drop the shadows that there are. All figures from here on are lower bounds."""
        with self._lock:
            had_shadows = self.shadow.store.bytes > 0
            self.shadow.store.clear()
            self._post_layer.store.clear()
            self._limits[_ONLY_SAMPLED if self.shadow.budget is FULL else _DROPPED] = None
            self._set_budget(LIGHT)
            self.shadow.lose_track()
            return had_shadows

    def _safely(self, work: Callable[..., None], *args: Any) -> None:
        with self._lock:
            try:
                if self._failure is None:
                    work(*args)
            except Exception as error:
                if is_out_of_memory(error):
                    self.free_memory()
                else:
                    self._failure = error
                    self.shadow.store.clear()

    def _set_budget(self, budget: Budget) -> None:
        self.shadow.budget, self.shadow.store.budget = budget, budget.bytes

    def _before_forward_write(self, op: Op) -> None:
        self._choices.before_write(op)
        self._post_layer.before_write(op)

    def _after_forward_op(self, op: Op) -> None:
        """Choices and results are read from the shadows of its inputs, so they come first."""
        self._choices.after_op(op)
        self._results.after_op(op)
        self._post_layer.after_op(op)
        self.shadow.after_op(op)
        self._unwritten.after_op(op)
        self._outputs.after_op(op)
        if op.info.kind is Kind.COMPILED and op.node is not None:
            for module, are_logits in filter(None, map(self._replayed_outputs.get, op.node.parents)):
                self._note_model_output(module, {"logits": op.outputs[0]} if are_logits else op.outputs[0])

    def _note_module(self, module: nn.Module, result: Any) -> None:
        """A module has returned. If it is a model, that is the output."""
        modules = self.current.modules
        named = modules.names.get(id(module))
        if named is None or not self._is_compared(named):  # as for a compiled wrapper that was made later
            named = modules.names.get(id(module := unwrap(module)))
        if named is None or not self._is_compared(named) or not is_outermost(module, modules):
            return
        with hidden_from_modes():
            if self.current.graph.replay is None:
                untracked(self._note_model_output, module, result)
            elif module_calls_under_way() <= modules.calls_around:  # or else a hook will show the real output
                untracked(self._note_replay, module, result)

    def _is_compared(self, module: Named) -> bool:
        return self.current.modules.is_guarded(module)

    def _note_model_output(self, module: nn.Module, result: Any) -> None:
        if outputs := outputs_of(result):
            self._outputs.add(module, result, outputs[0])
            self._model_results += self.current.graph.makers_of(outputs)

    def _note_replay(self, module: nn.Module, result: Any) -> None:
        """A compiled function has called the model. Its output counts if it comes out of the real graph."""
        for output in outputs_of(result)[:1]:
            for at in self.current.graph.writers([output]):
                self._replayed_outputs[at] = module, output is logits_of(result)

    def _note_losses(self, losses: Sequence[Any]) -> None:
        self._losses += self.current.graph.makers_of(_dense(losses))

    def _measure_outputs(self) -> None:
        self._outputs.measure()


class FullRecorder(Recorder):
    """Shadows every tensor, and the backward pass too. It measures modules, shares and gradients."""

    def __init__(self, current: Pass, *, many_passes: bool = False) -> None:
        """With `many_passes`, a later backward pass may add to the gradients."""
        super().__init__(current, FULL)
        self.follows_backward = True
        self.gradients = GradientMeter(self.shadow, current.modules, accumulates=many_passes)
        self._outputs = OutputMeter(self.shadow, with_shares=True)
        self._modules = ModuleMeter(self.shadow)
        self._headroom, self._flops = Headroom(), FlopCount()
        self._models: set[int] = set()  # those that have returned
        self._loss_scale: slice | None = None

    def expect_backward(self, loss: torch.Tensor) -> None:
        """The backward pass needs the shadows."""

    def finish(self, losses: Sequence[torch.Tensor] = (), *, has_failed: bool = False) -> Recording:
        self.gradients.clear()
        return dataclasses.replace(
            super().finish(losses, has_failed=has_failed),
            is_full=True,
            module_calls=self._modules.calls,
            loss=self._modules.loss,
            loss_scale=self._loss_scale,
            gradients=self.gradients.notes,
            shares=self._outputs.shares,
            flops=self._flops.shares(),
        )

    def after_op(self, op: Op) -> None:
        is_unbounded = self.shadow.budget is FULL
        if op.outputs and is_unbounded and self._headroom.is_short(op.outputs[0], op.inputs, self.shadow.store.bytes):
            self.free_memory()
        super().after_op(op)

    def after_module(self, module: nn.Module, result: Any) -> None:
        with hidden_from_modes():
            self._safely(untracked, self._measure_module, module, result)
        super().after_module(module, result)

    def before_backward(self, call: BackwardCall, during: Lifetime) -> None:
        super().before_backward(call, during)
        if call.trains and not call.is_nested:
            self._safely(self._note_loss_scale, call)
        try:
            hook_graph(call.outputs, self.current, self._on_gradient if call.trains else None, during)
        except CannotCheck as limit:
            self._limits[f"the gradients were not compared: {limit}"] = None
            self.follows_backward = False

    def free_memory(self) -> bool:
        """Give up the shares first."""
        with self._lock:
            if self._outputs.drop_tape():
                self._limits[_NO_SHARES] = None
                return True
            return super().free_memory()

    def _after_forward_op(self, op: Op) -> None:
        super()._after_forward_op(op)
        self._flops.add(op)

    def _measure_module(self, module: nn.Module, result: Any) -> None:
        modules = self.current.modules
        if id(module) not in modules.names:
            modules.site()  # which names a module that nobody told us of
        self.gradients.learn_names([module])
        named, outputs = modules.names.get(id(module)), outputs_of(result)
        self._flops.add_module(module, named, result)
        is_wrapper = unwrap(module) is not module
        hides_its_content = "_orig_mod" in dict(module.named_children())  # no hook is inside a compiled one
        if hides_its_content and modules.is_guarded(inner := modules.names.get(id(unwrap(module)))):
            named = inner
        if named is not None and outputs and (hides_its_content or not is_wrapper):
            is_replayed = self.current.graph.replay is not None
            self._modules.add_output(named, type(unwrap(module)).__name__, outputs[0], is_replayed=is_replayed)

    def _note_model_output(self, module: nn.Module, result: Any) -> None:
        super()._note_model_output(module, result)
        if id(module) not in self._models:
            self._models.add(id(module))
            self.gradients.learn_names(place.module for place in places(module))

    def _note_losses(self, losses: Sequence[Any]) -> None:
        super()._note_losses(losses)
        for loss in _dense(losses)[:1]:
            self._modules.add_loss(loss)

    def _note_loss_scale(self, call: BackwardCall) -> None:
        if call.scaler is not None and len(losses := _dense([call.outputs[0], call.loss])) == 2:
            scaled, loss = (each.detach().float().sum() for each in losses)
            self._loss_scale = self.current.graph.numbers.add(scaled / loss)

    def _on_gradient(self, parameter: torch.Tensor, gradient: torch.Tensor) -> None:
        with hidden_from_modes():
            self._safely(untracked, self.gradients.add, parameter, gradient)


class ScriptRecorder(FullRecorder):
    """Records a whole script. Loading is shadowed only lightly, and only what leads to the loss is counted."""

    def __init__(self, current: Pass) -> None:
        super().__init__(current)
        self._set_budget(LIGHT)
        self._outputs.drop_tape()
        self._has_called_a_module = self._has_trained = False

    def finish(self, losses: Sequence[torch.Tensor] = (), *, has_failed: bool = False) -> Recording:
        recording = super().finish(losses, has_failed=has_failed)
        return dataclasses.replace(recording, counts_only_the_loss=bool(recording.losses))

    def after_op(self, op: Op) -> None:
        if op.site.module and not self._has_called_a_module:
            self._has_called_a_module = True
            self._set_budget(FULL)
            self.shadow.measured = {at: each for at, each in self.shadow.measured.items() if not each.gap}
            self._outputs = OutputMeter(self.shadow, with_shares=True)
        if op.trains and op.site.module and op.site.is_guarded and not self._has_trained:
            self._has_trained = True  # so an evaluation before it can go
            self._flops = FlopCount()
            self._outputs = OutputMeter(self.shadow, with_shares=True)
        super().after_op(op)

    def _is_compared(self, module: Named) -> bool:
        return True

    def _measure_outputs(self) -> None:
        nodes = self.current.graph.nodes
        self._outputs.measure(set(walk(self._losses, lambda at: nodes[at].parents)) if self._losses else None)


def _dense(losses: Sequence[Any]) -> list[torch.Tensor]:
    return [tensor for loss in losses if (tensor := plain(once_arrived(loss))) is not None]
