"""The second line of defence around a second run: each op is checked again as the dispatcher meets it.

The seal has ruled on the graph's nodes. What a node does can still depend on its inputs, as when a DTensor needs a
collective.
"""

import weakref
from typing import Any

import torch

from ..compat.dispatch import DispatchMode, hidden_from_modes, may_copy, place_mode, redispatch, suspend_modes
from ..compat.distributed import is_distributed_tensor
from ..compat.fx_graphs import has_own_dispatch, restore_attention_backends
from ..compat.patching import Lifetime
from ..compat.tensors import plain
from ..errors import CannotCheck
from ..util.state import RunState, random_state, restore_random_state
from .budget import NO_ROOM, OverBudget, ReplayBudget, result_bytes
from .first_rows import FirstRows, NotRowByRow
from .op import flat, tensors_in
from .op_table import STATISTICS, WAIT, Kind, OpInfo, info_of
from .seal import AT_A_COLLECTIVE, Seal

_A_WRITE = "a write to one of its inputs"


class Fence:
    """Lets an op run if it is ATen's, has room, and writes only to what was made since the fence was put up."""

    def __init__(self, budget: ReplayBudget) -> None:
        self._budget = budget
        self._own: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet()
        self._random: dict[torch.device, torch.Tensor] = {}  # each generator's state before the first draw from it

    def put_up(self, during: Lifetime, seal: Seal, tracer: Any = None) -> None:
        """Until `during` ends, when all of torch's state is as before. No mode but the given tracer sees the ops."""
        suspend_modes(during, keep=tracer)
        during.on_close(RunState.without_random().restore)
        during.on_close(_restore_unseen, self._random)
        if seal.chooses_attention:
            restore_attention_backends(during)
        torch.set_autocast_cache_enabled(False)
        torch.autocast_increment_nesting()  # so that no block in the graph empties the real run's cache
        if tracer is None:
            place_mode(_Fenced(self), on=True)  # until the modes are put back
        else:
            during.on_close(setattr, tracer, "fence", tracer.fence)
            tracer.fence = self

    def draw_from(self, states: dict[torch.device, torch.Tensor]) -> None:
        """Repeat the draws of an earlier run."""
        with hidden_from_modes():
            self._random.update({device: random_state(device) for device in states})
        _restore_unseen(states)

    @property
    def first_random_states(self) -> dict[torch.device, torch.Tensor]:
        return dict(self._random)

    def before_subclass_op(self, func: Any, types: tuple[type, ...]) -> None:
        for cls in types:
            if has_own_dispatch(cls) and cls is not FirstRows:
                raise CannotCheck(f"an op on a {cls.__name__}, whose Python must not run twice")
        info = info_of(func)
        if info is not None and (info.kind is Kind.RANDOM or info.name == "native_dropout"):
            raise NotRowByRow if FirstRows in types else CannotCheck("a random op on a DTensor, which counts its draws")

    def before_op(self, func: Any, info: OpInfo | None, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if info is None:  # it gives its argument another shape or size
            return self._check_own(args[:1])
        if info.kind is Kind.COLLECTIVE and info.name != WAIT:
            raise CannotCheck(AT_A_COLLECTIVE)
        if info.kind is Kind.FOREIGN:
            raise CannotCheck(f"{info.name}, which must not run twice")
        given = dict(zip(info.arguments, args, strict=False)) | kwargs
        if given.get("generator") is not None:
            raise CannotCheck("an op with a random generator of its own")
        self._check_own([given.get(name) for name in info.written])
        if (given.get("training") or given.get("use_input_stats")) and not info.name.endswith("functional"):
            self._check_own([given.get(name) for name in STATISTICS])
        if info.name != WAIT and (not info.is_view or may_copy(func)):
            size = result_bytes(func, info, args, kwargs)
            if not self._budget.allows(size + sum(storage.nbytes() for storage in self._own)):
                raise OverBudget(f"an op {NO_ROOM}")
        if torch.Tag.nondeterministic_seeded in func.tags and (
            info.kind is not Kind.ATTENTION or given.get("dropout_p")
        ):
            self._note_draw(given)

    def after_op(self, args: tuple[Any, ...], kwargs: dict[str, Any], result: Any) -> None:
        self._own |= _storages(flat(result)) - _storages((*args, *kwargs.values()))

    def _check_own(self, written: Any) -> None:
        if not all(storage in self._own for storage in _storages(written)):
            raise CannotCheck(_A_WRITE)

    def _note_draw(self, given: dict[str, Any]) -> None:
        devices = {tensor.device for tensor in tensors_in(given.values())}
        if "device" in given or not devices:
            devices.add(torch.empty(0, device=given.get("device") or "cpu").device)  # which gives it its index
        self._random |= {device: random_state(device) for device in devices - self._random.keys()}


class _Fenced(DispatchMode):
    """A fence for ops that no tracer sees."""

    def __init__(self, fence: Fence) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._fence = fence

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def __torch_dispatch__(self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if any(map(is_distributed_tensor, types)):
            raise CannotCheck("a DTensor")
        if types:
            self._fence.before_subclass_op(func, types)
        self._fence.before_op(func, info_of(func), args, kwargs)
        result = redispatch(func, args, kwargs)
        self._fence.after_op(args, kwargs, result)
        return result


def _restore_unseen(states: dict[torch.device, torch.Tensor]) -> None:
    with hidden_from_modes():
        restore_random_state(states)


def _storages(values: Any) -> set[torch.UntypedStorage]:
    return {dense.untyped_storage() for dense in map(plain, tensors_in(values)) if dense is not None}
