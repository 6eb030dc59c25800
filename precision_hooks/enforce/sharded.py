"""Which parameters get a float32 unit, when FSDP shards a model."""

import inspect
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from ..compat.distributed import shards
from ..compat.scope import modules_in_scope
from ..compat.units import CHOOSERS, KeptParameters
from ..compat.walk import places, unwrap
from ..errors import PrecisionValueError, unknown
from ..options import Options
from ..policy.formats import is_16_bit
from ..util.patterns import Patterns, describe
from . import keep_fp32
from .boundary_casts import Casting, add_boundary_casts


class UnitChooser:
    """Picks a unit's float32 parameters. FSDP shows one block at a time, and the patterns name the whole model's."""

    def __init__(self, options: Options, on_sharded: Callable[[nn.Module], object] = lambda module: None) -> None:
        self.models: weakref.WeakSet[nn.Module] = weakref.WeakSet()
        self.settings: dict[str, Any] = {}
        self.later_dtype = torch.float32
        self.searches = True  # for a model that it was not told of
        self._options, self._on_sharded = options, on_sharded

    def choose(self, modules: tuple[nn.Module, ...]) -> KeptParameters:
        """A unit may also hold the whole of a known model."""
        roots = [root for root in self.models if _holds(root, modules[0]) or _holds(modules[0], root)]
        if not roots and self.searches:
            roots = [root for root in modules_in_scope() if _holds(root, modules[0])][:1]
            self.models.update(roots)
        inside = {id(parameter) for module in modules for parameter in module.parameters()}
        kept = [
            entry for root in roots for entry in keep_fp32.matching(root, self._options) if id(entry.tensor) in inside
        ]
        keep_fp32.widen(kept)
        keep_fp32.leave_fp8_all_gather(kept)
        is_chosen = self._options.fp32_modules.match_module
        whole = {p.module for root in roots for p in places(root) if is_chosen([p.prefix[:-1]], p.classes)}
        return KeptParameters([entry.tensor for entry in kept], whole.issuperset(modules), self.settings)  # type: ignore[misc]

    def sharded(self, module: nn.Module) -> None:
        self._on_sharded(module)

    def missed(self, module: nn.Module) -> None:
        """A guard has a finding for this. `shard_fp32_modules` has nobody to tell it."""
        if not self.searches and any(_holds(root, module) for root in self.models):
            raise PrecisionValueError(f"shard_fp32_modules needs torch 2.13 under FSDP2; this is {torch.__version__}")


def gathering(model: nn.Module) -> tuple[torch.dtype | None, Casting]:
    """The 16-bit dtype that FSDP gives the other parameters, if any, and whether it stores them in float32."""
    narrow = [shard for shard in shards(list(model.modules())) if is_16_bit(shard.gathered_as)]
    if not narrow:
        return None, Casting.STORED
    return narrow[0].gathered_as, Casting.TRUE if all(is_16_bit(shard.dtype) for shard in narrow) else Casting.MIXED


def _holds(outer: nn.Module, module: nn.Module) -> bool:
    return any(each is module for each in outer.modules())


def shard_fp32_modules(model: nn.Module, patterns: Any, **fully_shard_options: Any) -> list[str]:
    """Do what `fp32_modules` does, for a model that you shard before any guard exists. Call it before you shard.

    The modules' parameters follow their parent's mesh, resharding and offload, unless `fully_shard_options` differ.
    Their policy is always float32. Returns the names of the outermost modules that match.
    """
    from torch.distributed.fsdp import fully_shard

    if not isinstance(model, nn.Module):
        raise PrecisionValueError(f"shard_fp32_modules needs a torch.nn.Module, not {type(model).__name__}")
    known = list(inspect.signature(fully_shard).parameters)[1:]
    for name in fully_shard_options:
        if name not in known:
            raise unknown("option of fully_shard", name, known)
    options, owner = Options(fp32_modules=Patterns(patterns)), weakref.ref(model)
    for pattern in options.fp32_modules:
        if not _names(model, Patterns([pattern])):
            raise PrecisionValueError(f"{describe(pattern)} matches no module of {type(model).__name__}")
    kept = {(id(module), key) for entry in keep_fp32.matching(model, options) for module, key in entry.slots}
    if any((id(shard.module), shard.key) in kept for shard in shards(list(model.modules()))):
        raise PrecisionValueError("these modules are sharded already; call shard_fp32_modules before fully_shard")

    def add_casts(module: nn.Module) -> None:
        if (root := owner()) is not None and _holds(module, root):  # the outermost unit comes last
            finish()
            whole = module if unwrap(module) is root else root
            add_boundary_casts(whole, keep_fp32.in_force(whole, options), options.fp32_modules, *gathering(whole))

    chooser = UnitChooser(options, add_casts)
    chooser.searches, chooser.settings = False, fully_shard_options
    chooser.models.add(model)
    finish = CHOOSERS.keep_for(model, chooser)
    return _names(model, options.fp32_modules)


def _names(model: nn.Module, patterns: Patterns) -> list[str]:
    found: list[str] = []
    for prefix, _, classes in places(model):
        if patterns.match_module([prefix[:-1]], classes) and not (found and prefix.startswith(found[-1])):
            found.append(prefix)
    return [prefix[:-1] for prefix in found]
