"""Inf and NaN at any step. A step leaves flags for its loss and gradients; the rest is worked out if one trips."""

import math
from collections import deque
from collections.abc import Sequence
from contextlib import suppress
from itertools import islice
from typing import Any

import torch

from ...compat.tensors import WeakTensor, named_tensors, plain
from ...errors import CannotCheck
from ...facts import BadGradients, LossScale, NonFinite, Origin, Recurrence
from ...trace.listeners import Pass
from ...util.readback import Readback
from ..finite import all_finite, bad_buffers, bad_weights, find_damage, gradients_of, non_finite, norm_flag
from ..model.inventory import parameters_of
from ..origins import BackwardTrace, forward_origin
from ..reasons import Reason
from ..saved_values import PassLayout, saved_origin
from .base import Monitor, Need, ProbeContext

_FIRST_PARAMETERS = 2  # of which the smaller stands for all: a weight's bias, or what follows an embedding
_STEPS_TO_RECUR = 4  # that are traced after a bad one
_SUMMABLE = (torch.float32, torch.bfloat16, torch.float16, torch.float64)
_MOST_REOPENINGS = 5  # of the trace, so that a run with many bad batches does not stay slow


class NonFiniteProbe(Monitor):
    facts = (NonFinite,)
    needs = (Need.BACKWARD,)

    def __init__(self, context: ProbeContext) -> None:
        super().__init__(context)
        self._flags: deque[tuple[int, str, Readback]] = deque()  # step, and "loss" or "gradients"
        # Whether each watched step's loss was finite. None once those steps are over.
        self._watched: dict[int, bool] | None = {} if context.run.options.watch_steps else None
        # What holds inf or NaN from the start and does no harm: a quantizer's range, or packed bits.
        self._exempt = {fact.key for fact in bad_buffers(context.inventory)}
        self._saw_finite_loss = False
        self._waits_for_loss = context.run.options.stop_on_non_finite  # so that the op of that very step can be named
        self._layout = PassLayout()
        self._sentinels: dict[int, WeakTensor] = {}  # a parameter of each optimizer, by its `id`
        self._pass: Pass | None = None
        self._backward: BackwardTrace | None = None
        self._bad_gradients_from: Origin | None = None
        self._case: NonFinite | None = None  # what is being worked out
        self._told: set[str] = set()
        self._checked_all_in = 0  # the latest step in which no gradient stood for the others
        self._steps_left = self._reopenings = self._updated = 0

    def pass_started(self, current: Pass) -> None:
        self._pass = current

    def pass_ended(self, results: Sequence[torch.Tensor]) -> None:
        self._pass = None

    def fact(self, fact: object) -> None:
        if isinstance(fact, LossScale) and not self._reopenings:
            self._reopen()

    def backward(self, loss: torch.Tensor, batch: object) -> None:
        if self._is_quiet() and _is_finite_on_cpu(loss):
            return
        context, current = self.context, self._pass
        value = plain(loss)
        if value is not None and value.numel() == 1:
            flag = Readback(self._unscaled(loss, value))
            self._flags.append((context.step, "loss", flag))
            wait = self._waits_for_loss or self._watched is not None or current is not None
            self._read(wait=wait, batch=batch)
            if self._case and all_finite(flag, wait=wait) is False:
                self._found(self._forward_origin(loss, value), "forward")
        if current and loss.grad_fn is not None:
            with suppress(CannotCheck):
                if not current.has_gaps:
                    self._layout.learn(loss, current.graph)
                if not context.steps or self._steps_left:
                    is_settling = context.scaler is not None and not self._steps_left  # then sound runs overflow too
                    self._backward = BackwardTrace.of_pass(loss, current, opens_compiled=not is_settling)

    def _forward_origin(self, loss: torch.Tensor, value: torch.Tensor) -> Origin | None:
        """From the trace if this pass has one, and else from what autograd has saved."""
        inventory = self.context.inventory
        if self._pass:
            buffers = (tensor for fact, tensor in inventory.tensors if fact.is_buffer and plain(tensor) is tensor)
            return forward_origin(self._pass.graph, value, buffers)
        if (
            self._case is None
            or self._case.first in ("update", "backward or update", "weights", "batch")
            or loss.grad_fn is None
        ):
            return None
        try:
            return saved_origin(loss, float(value), self._layout, inventory)
        except Exception:  # a graph that is too deep, or a lack of memory. The finding then goes without its op
            return None

    def gradients(self) -> None:
        if self._backward is not None:
            self._bad_gradients_from, self._backward = self._backward.origin(), None
            self.context.tell(BadGradients(self._bad_gradients_from))
        self._read(wait=False)

    def unscale(self) -> None:
        """While a scale settles, gradients overflow in sound runs too. They count only if activations went bad."""
        if self._watched is not None and self._case and self._case.in_activations:
            gradients = ((None, live.tensor.grad) for live in self.context.inventory.parameters())
            self._case = self._case._replace(in_gradients=self._case.in_gradients or bool(non_finite(gradients)))

    def update(self, optimizer: Any) -> None:
        progress = self.context.progress
        if progress.scaler is None:  # one would skip the step
            gradients = self._gradients_to_check(optimizer)
            if not (self._is_quiet() and len(gradients) == 1 and _is_finite_on_cpu(gradients[0])):
                self._flags.append((self.context.step, "gradients", norm_flag(gradients)))
        if self._flags:
            self._read(wait=self._watched is not None)
        self._updated = progress.steps_before + progress.steps + 1

    def _is_quiet(self) -> bool:
        """As in nearly every step: no pass is traced, and nothing waits to be read or told."""
        return self._pass is None and self._watched is None and not self._flags and self._case is None

    def _gradients_to_check(self, optimizer: Any) -> list[torch.Tensor]:
        """All of them would cost a pass over the whole model at every step, so mostly one stands for them.

        Bad values flow back to the first layers, and clipping by the norm spreads them to all.
        """
        sentinel = self._sentinels.get(id(optimizer))
        parameter = None if sentinel is None else sentinel()
        gradient = None if parameter is None else parameter.grad
        if gradient is not None and self._watched is None and not self._steps_left:
            return [gradient]
        first = islice((each for each in parameters_of(optimizer) if plain(each.grad) is not None), _FIRST_PARAMETERS)
        smallest = min(first, key=torch.numel, default=None)
        if smallest is not None and not self._waits_for_loss:
            self._sentinels[id(optimizer)] = WeakTensor(smallest)
        self._checked_all_in = self.context.step
        return gradients_of(optimizer)

    def engine_step(self, was_skipped: bool) -> None:
        if was_skipped and self.context.scaler is None:
            self._flags.append((self.context.step, "gradients", Readback(math.nan)))

    def tick(self) -> None:
        if self._flags:
            self._read(wait=False)
        if self._steps_left:
            self._trace_for(self._steps_left - 1)
        if (
            self._case
            and self._watched is None
            and (_knows_op(self._case) or not self._steps_left or self._is_ruined())
        ):
            self._tell()

    def verdict(self, blind_spots: Sequence[str]) -> None:
        if self._watched is not None:
            if self._case:
                self._case = self._case._replace(watched=tuple(self._watched.values()))
                self._tell()
            elif self.context.steps and not self._watched:
                self.cannot("no backward pass from a loss was seen in the watched steps, so only gradients are checked")
        self._watched = None

    def check(self, final: bool) -> None:
        self._read(wait=True)
        self._sentinels.clear()
        if not self._case and self.context.steps and any(find_damage(self.context.inventory, self._exempt)):
            self._case = NonFinite(self.context.step - 1, "state")
        if self._case and (final or not self._steps_left):
            self._tell()

    def interrupted(self) -> None:
        self._read(wait=False)  # the device may be stuck in a collective
        if self._case:
            self._tell()

    def close(self) -> None:
        self._trace_for(0)

    def _unscaled(self, loss: torch.Tensor, value: torch.Tensor) -> torch.Tensor:
        """A float16 loss that is scaled by hand overflows while its scale settles. Only NaN counts there."""
        is_product = loss.dtype == torch.float16 and loss.grad_fn is not None and "Mul" in loss.grad_fn.name()
        return value.clamp(-1, 1) if is_product and self.context.scaler is None else value

    def _exempt_frozen_weights(self) -> None:
        """A loss has been finite with them, so their storage holds no numbers, or none that count."""
        trained = {live.fact.key for live in self.context.inventory.parameters() if live.fact.requires_grad}
        self._exempt |= {fact.key for fact in bad_weights(self.context.inventory, trained)}

    def _read(self, *, wait: bool, batch: object = None) -> None:
        while self._flags and (is_finite := all_finite(self._flags[0][2], wait=wait)) is not None:
            step, what, _ = self._flags.popleft()
            if what == "loss" and self._watched is not None:
                self._watched[step] = self._watched.get(step, True) and is_finite
            if not is_finite:
                self._trip(step, what, batch)
            elif what == "loss" and not self._saw_finite_loss:
                self._saw_finite_loss = True
                if self._watched is not None:  # or else it would wait
                    self._exempt_frozen_weights()

    def _trip(self, step: int, what: str, batch: object) -> None:
        if self._case is None and (what == "gradients" or self._reopenings < _MOST_REOPENINGS):
            self._case = NonFinite(step, "backward" if what == "gradients" else self._what_went_first(step, batch))
            if what == "gradients" and self._bad_gradients_from:
                self._found(self._bad_gradients_from._replace(size=1), "backward")
            self._reopen()
        if self._case and what == "gradients":
            self._case = self._case._replace(in_gradients=True)

    def _what_went_first(self, step: int, batch: object) -> Any:
        """Of a bad loss. On a GPU the flag may arrive only after the update, which has then wiped the traces."""
        context, has_updated = self.context, self._updated >= step
        if bad_weights(context.inventory, self._exempt):
            if has_updated or not context.steps:
                return "loss" if has_updated else "weights"
            were_all_checked = self._checked_all_in == step - 1 or context.scaler is not None
            return "update" if were_all_checked else "backward or update"
        if step != context.step or batch is None:
            return "batch or forward"
        if non_finite(named_tensors(batch), masks_pass=True):
            return "batch"
        return "forward" if context.run.settings.accumulation == 1 else "batch or forward"

    def _found(self, origin: Origin | None, stage: str) -> None:
        """Once the weights are ruined, every op that reads them would take the blame."""
        case = self._case
        if case is None or _knows_op(case) or origin is None:
            return
        if case.step != self.context.step and origin.site.is_guarded and self._is_ruined():
            return
        if origin.op:
            first = stage if case.first in ("batch or forward", "unwatched", "loss") else case.first
            case = case._replace(first=first, op=origin.op, site=origin.site, in_activations=origin.size > 1)
            self._case = case._replace(is_op_certain=origin.is_certain)
        elif case.first in ("batch or forward", "unwatched", "batch"):
            saw_all = self._pass is not None and self._pass.saw_start and not self._pass.has_gaps
            first = "batch" if saw_all or case.first == "batch" else "unwatched"
            self._case = case._replace(first=first, site=origin.site, in_activations=True)

    def _is_ruined(self) -> bool:
        return bool(bad_weights(self.context.inventory, self._exempt))

    def _reopen(self) -> None:
        if self._reopenings < _MOST_REOPENINGS and "op" not in self._told:
            self._trace_for(_STEPS_TO_RECUR + 1)
        self._reopenings += 1

    def _trace_for(self, steps: int) -> None:
        self._steps_left, wanted = steps, self.context.progress.wanted
        if steps:
            wanted.add(Reason.NON_FINITE)
        else:
            wanted.discard(Reason.NON_FINITE)

    def _tell(self) -> None:
        """A later case is told only for what it adds: the op, or another kind of damage."""
        assert self._case is not None
        damage = find_damage(self.context.inventory, self._exempt)
        case, self._case = self._case._replace(**damage._asdict()), None
        self._trace_for(0)
        known = {"step", *(name for name in damage._fields if getattr(case, name))}
        if _knows_op(case):
            known.add("op")
        self.context.tell(case if known - self._told else Recurrence(case))
        self._told |= known
        self.done = bool(damage.weights)


def _is_finite_on_cpu(tensor: torch.Tensor) -> bool:
    """False also where that cannot be told at once."""
    if type(tensor) is not torch.Tensor or not tensor.is_cpu or tensor.dtype not in _SUMMABLE:
        return False
    return math.isfinite(tensor.sum() if tensor.dim() else tensor)


def _knows_op(case: NonFinite) -> bool:
    return bool(case.op) and case.is_op_certain
