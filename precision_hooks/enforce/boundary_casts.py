"""Which modules get casts, so that a model with both float32 and 16-bit tensors still runs.

A module that owns a kept tensor computes in float32: its inputs are cast up, and its outputs back down. A 16-bit
module inside it gets the opposite casts. Each of `fp32_modules` gets the same casts, with autocast off.
"""

import functools
import inspect
from collections.abc import Callable, Iterable, Iterator
from enum import Enum, auto

import torch
from torch import nn
from torch.nn.utils.parametrize import ParametrizationList

from ..compat.distributed import FLAT_PARAMETER, shards
from ..compat.tensors import local
from ..compat.walk import Entry, is_quantized, places, registered, unwrap
from ..errors import PrecisionValueError
from ..policy.formats import is_16_bit
from ..policy.fp8 import is_torchao_class
from ..util.modules import names_in_code
from ..util.patterns import Patterns
from .boundary import Boundary, DtypeSource, attach, detach, is_fp32_module, wrap_forward
from .own_tensors import TensorRef


class Casting(Enum):
    """What the parameters that are not kept compute in."""

    STORED = auto()  # the dtype that they have
    TRUE = auto()  # 16 bits, whatever an engine shows
    MIXED = auto()  # the same; and as under autocast, a float32 module's results go down only for a 16-bit layer


def add_boundary_casts(
    model: nn.Module, kept: list[Entry], fp32_modules: Patterns, dtype: torch.dtype | None, casting: Casting
) -> None:
    """`dtype` is the 16-bit one of the rest of the model. Without one, only `fp32_modules` need casts."""
    root = unwrap(model)
    mapped = _BoundaryMap(model, kept, fp32_modules, dtype, casting is not Casting.STORED)
    mapped.visit(root, outside=mapped.narrow(root), in_float32=False)
    if casting is Casting.MIXED and dtype:
        mapped.leave_results_wide(root, dtype, is_top=True)
    boundaries = {module: casts for module, casts in mapped.boundaries.items() if dtype or module in mapped.chosen}
    for prefix, module, _ in places(root):
        if module in boundaries and _is_script(module):
            raise _refusal("fp32_modules" if module in mapped.chosen else "keep_fp32", prefix, module)
    for place in places(root):
        if not _is_script(place.module):
            detach(place.module)
    for module, boundary in boundaries.items():
        attach(module, boundary)


def wrap_root_early(model: nn.Module, fp32_modules: Patterns) -> None:
    """Accelerate puts its autocast around the root's `forward`, and switching it off must come inside that."""
    root = unwrap(model)
    if fp32_modules.match_module([], [type(root)]) and _has_forward(root) and not _is_script(root):
        wrap_forward(root)


def fp32_module_names(model: nn.Module) -> list[str]:
    """The outermost modules that compute in float32 with autocast off."""
    found: list[str] = []
    for prefix, module, _ in places(model):
        if is_fp32_module(module) and not (found and prefix.startswith(found[-1])):
            found.append(prefix)
    return [prefix[:-1] or "the model" for prefix in found]


def _refusal(option: str, prefix: str, module: nn.Module) -> PrecisionValueError:
    name = f"{prefix.removesuffix('.') or 'the model'} ({getattr(module, 'original_name', type(module).__name__)})"
    return PrecisionValueError(
        f"{option} needs casts around {name}, but that is a TorchScript module, which cannot take them. "
        "Leave it unscripted (torch.compile works), or change the patterns so that they match all of the "
        "module that calls it, or none of it."
    )


class _BoundaryMap:
    """Works out each module's boundary, from the root down."""

    def __init__(
        self, model: nn.Module, kept: list[Entry], fp32_modules: Patterns, dtype: torch.dtype | None, engine_casts: bool
    ) -> None:
        self.boundaries: dict[nn.Module, Boundary] = {}
        self.chosen = {p.module for p in places(model) if fp32_modules.match_module([p.prefix[:-1]], p.classes)}
        self._root, self._dtype, self._engine_dtype = unwrap(model), dtype, dtype if engine_casts else None
        self._kept = {(id(module), key) for entry in kept for module, key in entry.slots}
        self._sharded: dict[int, dict[str, tuple[int, ...]]] = {}  # FSDP1 may have taken them off their modules
        for shard in shards([place.module for place in places(model)]):
            self._sharded.setdefault(id(shard.module), {})[shard.key] = shard.shape
        self._narrow: dict[int, DtypeSource | None] = {}
        self._seen: set[int] = set()
        self._names_in_forward: Callable[[type], set[str]] = functools.cache(_names_in_forward)

    def narrow(self, module: nn.Module) -> DtypeSource | None:
        """The dtype of a 16-bit parameter in or below the module."""
        if id(module) not in self._narrow:
            self._narrow[id(module)] = None
            own = [ref for ref in self._narrow_tensors(_parts(module)) if not ref.is_buffer]
            found = (*own, *filter(None, map(self.narrow, module.children())))
            self._narrow[id(module)] = (self._engine_dtype or found[0]) if found else None
        return self._narrow[id(module)]

    def visit(self, module: nn.Module, outside: DtypeSource | None, *, in_float32: bool) -> None:
        """`outside` is what the caller computes in."""
        if id(module) in self._seen:
            return
        module = unwrap(module)
        self._seen.add(id(module))
        narrow, own_kept = self.narrow(module), self._first_kept(_parts(module))
        inside = outside if in_float32 else narrow or outside
        if module in self.chosen:
            if _has_forward(module):
                if narrow or not (in_float32 and _is_script(module)):
                    kept = self._first_kept(module.modules())
                    self._widen(module, kept or torch.float32, None if in_float32 else outside or self._dtype)
                in_float32 = True
        elif _has_forward(module):
            below = (other for other in module.modules() if other not in self.chosen)
            wide = own_kept or (None if narrow or module is self._root else self._first_kept(below))
            if in_float32 and not narrow and any(self._narrow_tensors(_parts(module))):  # it has 16-bit buffers only
                self._widen(module, wide or outside or torch.float32, None)
            elif wide:
                # Inside float32 too, since it may be called from elsewhere than its parent's `forward`.
                if not in_float32 or (own_kept and (narrow or not _is_script(module))):
                    self._widen(module, wide, None if in_float32 else outside)
                inside, in_float32 = wide, True
            elif narrow:
                reads = self._reads(module, self._kept_tensors(module.modules()))
                if in_float32 or reads:
                    self.boundaries[module] = Boundary(narrow, outside, casts_arguments=in_float32, promotes=reads)
                inside, in_float32 = narrow, False
            elif self._dtype and not in_float32 and self._reads(module, self._kept_tensors(module.modules())):
                self.boundaries[module] = Boundary(outside or self._dtype, casts_arguments=False, promotes=True)
        for key, child in module.named_children():
            if not _is_part(module, key, child):
                self.visit(child, inside, in_float32=in_float32)

    def leave_results_wide(self, module: nn.Module, dtype: torch.dtype, *, is_top: bool) -> None:
        """Within the caller of a float32 module. `is_top`: no 16-bit layer lies outside this module."""
        if module in self.chosen or getattr(self.boundaries.get(module), "casts_arguments", False):
            return
        called, holders = list(_called(module)), [ref.module for ref in self._narrow_tensors(_parts(module))]
        narrow = [child for child in called if child not in self.chosen and self.narrow(child)]
        for child in called:
            self.leave_results_wide(child, dtype, is_top=is_top and not holders and narrow in ([], [child]))
        wide = [child for child in called if child in self.chosen and child in self.boundaries]
        for child in wide:
            self.boundaries[child].outside = torch.float32
        if not wide or (is_top and wide == [getattr(module, "get_output_embeddings", lambda: None)()]):
            return
        for child in narrow:
            self.boundaries.setdefault(child, Boundary(dtype, casts_arguments=False)).lowers_input = True
        if _has_forward(module):
            own = self.boundaries.setdefault(module, Boundary(dtype, casts_arguments=False))
            own.lowers_ops, own.lowers_result = not own.promotes, not is_top

    def _widen(self, module: nn.Module, inside: DtypeSource, outside: DtypeSource | None) -> None:
        if _is_gathered_in_fp8(module):  # it cannot compute in float32, and a finding says so
            self.boundaries[module] = Boundary(inside, casts_arguments=False)
            return
        own = list(self._narrow_tensors(_parts(module)))
        promotes = bool(own) or self._reads(module, self._narrow_tensors(module.modules()))
        stand_ins = isinstance(module, nn.RNNBase) or "apply" in self._names_in_forward(type(module))
        self.boundaries[module] = Boundary(
            inside, outside, promotes=promotes, narrow=own, stand_ins=stand_ins, without_autocast=module in self.chosen
        )
        self.boundaries[module].is_plain_linear = module in self.chosen and is_torchao_class(type(module))
        for part in _parts(module)[1:]:  # anybody may read a parametrized weight, and that computes it
            if isinstance(part, ParametrizationList) and own and self._first_kept(part.modules()):
                self.boundaries[part] = Boundary(inside, casts_arguments=False, promotes=True, narrow=own)

    def _reads(self, module: nn.Module, tensors: Iterable[TensorRef]) -> bool:
        """Whether the module's code may use one of these itself, as in `F.linear(x, self.embedding.weight)`.

        A wrong yes costs only time, since `Promotion` then touches only ops that would fail without it.
        """
        names = self._names_in_forward(type(module))
        return any(ref.key in names or _computed_from(ref) in names for ref in tensors)

    def _first_kept(self, modules: Iterable[nn.Module]) -> TensorRef | None:
        return next(self._kept_tensors(modules), None)

    def _kept_tensors(self, modules: Iterable[nn.Module]) -> Iterator[TensorRef]:
        """A tensor without dimensions does not count, since it takes the dtype of whatever it meets."""
        for module in modules:
            for key, tensor, is_buffer in registered(module):
                if (id(module), key) in self._kept and (nn.parameter.is_lazy(tensor) or tensor.dim()):
                    yield TensorRef(module, key, is_buffer, tensor.dtype)
            for key, shape in self._sharded.get(id(module), {}).items():
                if (id(module), key) in self._kept and shape:
                    yield TensorRef(module, key, False, torch.float32)

    def _narrow_tensors(self, modules: Iterable[nn.Module]) -> Iterator[TensorRef]:
        for module in modules:
            for key, tensor, is_buffer in registered(module):
                is_cast = self._engine_dtype and tensor.is_floating_point() and not is_buffer
                is_cast = is_cast and (id(module), key) not in self._kept
                if (is_16_bit(tensor.dtype) or is_cast) and key != FLAT_PARAMETER and not is_quantized(tensor):
                    yield TensorRef(module, key, is_buffer, tensor.dtype)
            for key in self._sharded.get(id(module), ()):
                if self._engine_dtype and (id(module), key) not in self._kept:
                    yield TensorRef(module, key, False, self._engine_dtype)


def _computed_from(ref: TensorRef) -> str:
    """The attribute that a reparametrization makes of this tensor: `weight` for `weight_g` and `weight_orig`."""
    return "weight" if isinstance(ref.module, ParametrizationList) else ref.key.rpartition("_")[0]


def _is_gathered_in_fp8(module: nn.Module) -> bool:
    """torchao's layer holds an ordinary weight, unless it was sharded with the fp8 all-gather before we came."""
    shard = local(module.weight) if is_torchao_class(type(module)) else None
    return hasattr(shard, "fsdp_pre_all_gather") and shard is not module.weight


def _is_script(module: nn.Module) -> bool:
    return isinstance(module, torch.jit.ScriptModule)


def _has_forward(module: nn.Module) -> bool:
    return inspect.getattr_static(type(module), "forward") is not nn.Module.forward


def _called(parent: nn.Module) -> Iterator[nn.Module]:
    """The modules that its `forward` may call: its children, through lists and wrappers."""
    for key, child in parent.named_children():
        if not _is_part(parent, key, child):
            inner = unwrap(child)
            yield from [inner] if _has_forward(inner) else _called(inner)


def _is_part(parent: nn.Module, key: str, child: nn.Module) -> bool:
    """Whether the child only holds tensors for its parent, which never calls it."""
    holds_only = isinstance(child, nn.ParameterList | nn.ParameterDict) or key == "parametrizations"
    return holds_only or isinstance(parent, nn.MultiheadAttention)


def _parts(module: nn.Module) -> list[nn.Module]:
    children = (child for key, child in module.named_children() if _is_part(module, key, child))
    return [module, *(part for child in children for part in child.modules())]


def _names_in_forward(cls: type[nn.Module]) -> set[str]:
    """The attributes and globals that `forward` mentions, and those of the methods and helpers that it names."""
    names: set[str] = set()
    seen, pending = set(), [vars(base).get("forward") for base in cls.__mro__]
    while pending:
        function = pending.pop()
        function = function.fget if isinstance(function, property) else function
        if not inspect.isfunction(function) or function in seen:
            continue
        seen.add(function)
        pending.append(getattr(function, "__wrapped__", None))
        found = set(names_in_code(function.__code__))
        names |= found
        pending += [inspect.getattr_static(cls, name, None) for name in found if not hasattr(nn.Module, name)]
        nearby = filter(inspect.isfunction, map(function.__globals__.get, found))
        pending += [other for other in nearby if other.__module__ == function.__module__]
    return names
