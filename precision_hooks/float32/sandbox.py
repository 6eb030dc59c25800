"""Lets code run once more, in any precision, and then puts back all that it changed."""

import functools
import random
import sys
import threading
from collections import OrderedDict, defaultdict
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import nn

from ..compat import reruns
from ..compat.dispatch import redispatch
from ..compat.distributed import has_fsdp
from ..compat.patching import Lifetime
from ..compat.walk import registered, registry, weight_hooks
from ..errors import PrecisionValueError
from ..policy.matmul import SavedLevel
from ..util.state import RunState
from .trees import tensors_in

_TABLES = (dict, OrderedDict, defaultdict, list, set)
written_arguments = functools.cache(reruns.written_arguments)


def written_tensors(func: Any, args: Any, kwargs: dict[str, Any]) -> list[torch.Tensor]:
    values = [args[at] if at < len(args) else kwargs.get(name) for at, name in written_arguments(func)]
    return tensors_in(values) if values else []


def same_values(parameter: torch.Tensor) -> torch.Tensor:
    return parameter.detach()


class Sandbox:
    """Protects weights, buffers, `.grad`, modules' attributes, random state and torch's flags until `during` closes.

    An adopted module computes with stand-ins for its parameters. So no gradient reaches the user's own, and none of the
    hooks fire that wait for one, such as DDP's or those of an optimizer that steps in the backward pass.
    """

    def __init__(self, during: Lifetime, values_for: Callable[[torch.Tensor], torch.Tensor] = same_values) -> None:
        self.roots: list[nn.Module] = []  # each was adopted with all that is inside it
        self.stand_ins: dict[int, tuple[torch.Tensor, torch.Tensor]] = {}  # by `id`: the user's tensor, and ours
        self._during = during.child()  # it closes after the modes that are entered later
        self._values_for = values_for
        self._adopted: set[int] = set()
        self._registered: dict[int, torch.Tensor] = {}  # the adopted modules' parameters and buffers
        self._safe_to_write: set[int | None] = {None}  # storages that the run has made, or that are saved
        self.saved: dict[int | None, torch.Tensor] = {}  # by storage: the tensors whose values will be put back
        self._saves_as_it_goes = True
        self._leaves: dict[int, torch.Tensor] = {}  # whose `.grad` is put aside
        self._older_results: dict[int, torch.Tensor] = {}  # that lead into a graph of the user's
        self._taken: dict[torch.Tensor, torch.Tensor] = {}  # gradients that went to no `.grad`
        self._thread, self._first_node = threading.get_ident(), reruns.next_node_number()
        self._tables: list[Any] = []  # the adopted modules' attributes, and the dicts, lists and sets among them
        self._contents: list[Any] = []  # what each held; None for the many that were empty
        self._during.on_close(_refill_all, self._tables, self._contents)
        _keep_global_state(self._during)

    def __contains__(self, module: nn.Module) -> bool:
        return id(module) in self._adopted

    def is_registered(self, tensor: torch.Tensor) -> bool:
        return id(tensor) in self._registered

    def adopt(self, root: nn.Module) -> None:
        if root in self:
            return
        if has_fsdp(root.modules()):
            raise PrecisionValueError(f"{type(root).__name__} is sharded by FSDP; it is needed whole, on one rank")
        self.roots.append(root)
        with reruns.without_function_modes(), reruns.without_dispatch_modes():
            for module in root.modules():
                if module not in self:
                    self._adopted.add(id(module))
                    self._adopt_one(module)

    def _adopt_one(self, module: nn.Module) -> None:
        for owner in (module, *weight_hooks(module)):
            for table in (vars(owner), *vars(owner).values()):
                if type(table) in _TABLES:
                    self._tables.append(table)
                    self._contents.append((dict(table) if isinstance(table, dict) else list(table)) if table else None)
        if isinstance(module, nn.parallel.DistributedDataParallel):  # or it would wait for the real gradients
            module.require_backward_grad_sync = module.require_forward_param_sync = False
        for key, tensor, is_buffer in list(registered(module)):
            if nn.parameter.is_lazy(tensor):
                raise PrecisionValueError(f"{type(module).__name__}.{key} has no values yet; call the model once first")
            if tensor.is_meta:
                continue
            self._registered[id(tensor)] = tensor
            if is_buffer:
                self.save_values(tensor)  # now, since compiled code and foreign kernels write unseen
            else:
                self.replace(module, key, tensor, is_buffer)

    def replace(self, module: nn.Module, key: str, tensor: torch.Tensor, is_buffer: bool) -> None:
        table = registry(module, is_buffer)
        if type(table) not in _TABLES:  # TorchScript's
            self._during.on_close(table.__setitem__, key, tensor)
        table[key] = self.stand_in(tensor)

    def stand_in(self, tensor: torch.Tensor) -> torch.Tensor:
        """A leaf that takes this tensor's place, and its gradient."""
        if id(tensor) not in self.stand_ins:
            with torch.inference_mode(False), reruns.outside_transforms():
                self.stand_ins[id(tensor)] = tensor, _leaf_like(tensor, self._values_for(tensor))
        return self.stand_ins[id(tensor)][1]

    def save_values(self, tensor: torch.Tensor) -> None:
        key = reruns.storage_key(tensor)
        if key not in self._safe_to_write and not tensor.is_meta:
            with reruns.without_dispatch_modes(), reruns.outside_transforms():
                self._during.on_close(_write_back, tensor.untyped_storage(), tensor.untyped_storage().clone())
            self._safe_to_write.add(key)
            self.saved[key] = tensor

    def save_only(self, written: Iterable[torch.Tensor]) -> None:
        """For compiled code, which makes and writes tensors unseen. An eager run has shown what it writes to."""
        for tensor in written:
            self.save_values(tensor)
        self._saves_as_it_goes = False

    def watch_leaf(self, tensor: torch.Tensor) -> None:
        """For a tensor that the code holds itself. Its `.grad` starts empty, and is put back."""
        if not tensor.is_leaf:
            if self.has_older_graph(tensor):
                self._older_results[id(tensor)] = tensor
        elif id(tensor) not in self._leaves and self.is_older(tensor):
            self._leaves[id(tensor)] = tensor
            self._during.on_close(setattr, tensor, "grad", tensor.grad)
            tensor.grad = None

    def is_older(self, tensor: torch.Tensor) -> bool:
        """Whether its values were there before the run, and have not been written to."""
        key = reruns.storage_key(tensor)
        return key is None or key not in self._safe_to_write

    def has_older_graph(self, tensor: torch.Tensor) -> bool:
        """A backward pass must not run on into a graph of the user's, and free it."""
        if tensor.grad_fn is None or threading.get_ident() != self._thread:
            return False
        return reruns.node_number(tensor.grad_fn) < self._first_node and self.is_older(tensor)

    def backward(self, outputs: list[torch.Tensor], gradients: list[torch.Tensor]) -> None:
        """Like autograd's, but it ends at the results of earlier computations."""
        if not self._older_results:
            torch.autograd.backward(outputs, gradients)
            return
        stand_ins = (stand_in for _, stand_in in self.stand_ins.values() if stand_in.requires_grad)
        ends = list(dict.fromkeys([*stand_ins, *self._leaves.values(), *self._older_results.values()]))
        found = torch.autograd.grad(outputs, ends, gradients, retain_graph=True, allow_unused=True)
        for end, gradient in zip(ends, found, strict=True):
            if end.is_leaf:
                end.grad = gradient
            elif gradient is not None:
                self._taken[end] = gradient

    def before_op(self, func: Any, args: Any, kwargs: dict[str, Any]) -> None:
        for tensor in tensors_in(args):
            if tensor.requires_grad:
                self.watch_leaf(tensor)
        if func is torch.ops.aten.lift_fresh.default and args[0].untyped_storage().resizable():  # not NumPy's memory
            self._safe_to_write.add(reruns.storage_key(args[0]))  # `torch.tensor` has just made it
        for tensor in written_tensors(func, args, kwargs) if self._saves_as_it_goes else ():
            self.save_values(tensor)
        for value in (*args, *kwargs.values()):
            if isinstance(value, torch.Generator):  # each op is given a new wrapper; the earliest state is set last
                self._during.on_close(value.set_state, value.get_state())

    def after_op(self, args: Any, result: Any) -> None:
        made = set(map(reruns.storage_key, tensors_in(result))) - self._safe_to_write
        if made:
            self._safe_to_write |= made.difference(map(reruns.storage_key, tensors_in(args)))

    def gradients(self) -> dict[torch.Tensor, torch.Tensor]:
        """By the user's own tensors. Read them before the sandbox closes."""
        ours = {id(stand_in) for _, stand_in in self.stand_ins.values()}
        found = {leaf: leaf.grad for key, leaf in self._leaves.items() if key not in ours and leaf.grad is not None}
        for tensor, stand_in in self.stand_ins.values():
            if stand_in.is_leaf and stand_in.grad is not None:
                found[tensor] = stand_in.grad + found[tensor] if tensor in found else stand_in.grad
        found |= self._taken
        # A foreign kernel makes its result unseen, so a later write to that looks like one to an older tensor.
        return {leaf: each.clone() if reruns.storage_key(each) in self.saved else each for leaf, each in found.items()}


class SandboxMode(reruns.RerunMode):
    """Shows each op to a sandbox before it runs."""

    def __init__(self, sandbox: Sandbox) -> None:
        super().__init__()
        self.sandbox = sandbox

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if any(kind.__torch_dispatch__ is not torch.Tensor.__torch_dispatch__ for kind in types):
            return NotImplemented  # the subclass goes first, and we see the ops that it turns this one into
        with reruns.without_function_modes():
            return self.handle(func, args, kwargs or {})

    def handle(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        self.sandbox.before_op(func, args, kwargs)
        result = self.run(func, args, kwargs)
        self.sandbox.after_op(args, result)
        return result

    def run(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        return redispatch(func, args, kwargs)


def _keep_global_state(during: Lifetime) -> None:
    during.on_close(RunState.now(_cards_in_use()).restore)
    during.on_close(SavedLevel.now().restore)
    during.on_close(torch.set_default_dtype, torch.get_default_dtype())
    during.on_close(random.setstate, random.getstate())
    if numpy := sys.modules.get("numpy"):
        during.on_close(numpy.random.set_state, numpy.random.get_state())


def _cards_in_use() -> Iterable[torch.device]:
    for kind in ("cuda", "xpu"):
        backend = torch.get_device_module(kind)
        if backend.is_initialized():
            yield from (torch.device(kind, index) for index in range(backend.device_count()))
    if torch.backends.mps.is_available():
        yield torch.device("mps")


def _leaf_like(tensor: torch.Tensor, values: torch.Tensor) -> torch.Tensor:
    leaf = values.clone() if values.is_inference() and tensor.requires_grad else values.detach()
    if isinstance(tensor, nn.Parameter):
        leaf = nn.Parameter(leaf, requires_grad=False)
        if not reruns.is_wrapper(tensor):  # libraries put their own marks on parameters
            leaf.__class__ = type(tensor)
            vars(leaf).update(vars(tensor))
    if tensor.requires_grad:
        leaf.requires_grad_()
        for hook in reruns.gradient_hooks(tensor):
            leaf.register_hook(hook)
    return leaf


def _refill_all(tables: list[Any], contents: list[Any]) -> None:
    """No table is empty in between: a Ctrl-C there would leave a module without its attributes."""
    for table, content in zip(tables, contents, strict=False):
        if content is None:
            if table:
                table.clear()
        elif isinstance(table, list):
            table[:] = content
        elif isinstance(table, set):
            table.intersection_update(content)
            table.update(content)
        else:
            for key in table.keys() - content.keys():
                del table[key]
            table.update(content)


def _write_back(storage: torch.UntypedStorage, saved: torch.UntypedStorage) -> None:
    if storage.nbytes() != saved.nbytes():
        storage.resize_(saved.nbytes())
    storage.copy_(saved)
