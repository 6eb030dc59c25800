"""Whether the work of `fp32_modules` really runs in float32."""

import weakref
from collections.abc import Sequence
from functools import cached_property
from typing import Any

import torch
from torch import nn

from ...compat.frames import method_owners
from ...compat.tensors import base_of, is_parameter, plain, storage_id
from ...compat.walk import derives_from, places, registry
from ...facts import Key, Named, OpCall, Site
from ...facts.kept import BOUNDARY, Bypass, KeptButLowered
from ...policy.formats import is_8_bit, is_low_precision
from ...policy.fp8 import is_torchao_class, is_transformer_engine_class
from ...trace.op import Op, Phase
from ...trace.op_table import LAYERS, MOVES, NORMS, Kind, users_name
from ..reasons import Reason
from .base import Need, Probe, ProbeContext

_NO_ARITHMETIC = (Kind.CAST, Kind.COLLECTIVE, Kind.BLANK, Kind.COMPILED)
_STORES = frozenset({"index_copy", "index_put", "slice_scatter", "select_scatter", "split_with_sizes_copy", "roll"})
_HEAD_SETTING = "cast_lm_head_to_fp32"  # TRL's losses compute with the head's weight, and some trainers have this


class KeptProbe(Probe):
    facts = (KeptButLowered,)
    needs = (Need.OPS,)
    watches = (Reason.FIRST_STEPS, Reason.EVALUATION)

    def __init__(self, context: ProbeContext) -> None:
        super().__init__(context)
        self._patterns = context.run.options.fp32_modules
        self.done = not self._patterns
        self._is_kept: dict[Key, bool] = {}
        self._found: dict[tuple[str, Bypass], KeptButLowered] = {}  # by line
        self._told: set[tuple[str, Bypass]] = set()
        self._has_read_layers = False
        # By storage: whose weight it holds, or a copy of that; and what the running module has cast down.
        self._owners: weakref.WeakKeyDictionary[Any, Named | None] = weakref.WeakKeyDictionary()
        self._cast_down: weakref.WeakKeyDictionary[Any, OpCall] = weakref.WeakKeyDictionary()

    def after_op(self, op: Op) -> None:
        if op.phase is not Phase.FORWARD or op.info.is_view or not op.outputs or self.context.is_listed_op():
            return
        module = op.site.module
        if module is not None and op.site.is_guarded and self._keeps(module):
            self._look_inside(op, module)
        elif op.info.kind in (*LAYERS, Kind.CAST, Kind.COLLECTIVE) or op.name in NORMS or op.name == "clone":
            self._follow_weights(op)

    def after_module(self, module: nn.Module, result: Any) -> None:
        self._cast_down.clear()  # a result may go back to 16 bits

    def pass_ended(self, results: Sequence[torch.Tensor]) -> None:
        if not self._has_read_layers:
            self._has_read_layers = True
            self._find_fp8_layers()
        for key in [key for key in self._found if key not in self._told]:
            self._told.add(key)
            self.context.tell(self._found[key])

    def _find_fp8_layers(self) -> None:
        """In the models as they are now: a conversion replaces modules, and the casts go with the old ones."""
        for label, paths in self.context.inventory.paths.items():
            for prefix, module, classes in places(paths[0].module):
                named, casts = Named(label, (prefix[:-1],), classes), vars(module).get(BOUNDARY)
                if not self._keeps(named):
                    continue
                if is_transformer_engine_class(type(module)):
                    self.cannot("Transformer Engine's layers in fp32_modules may still run in fp8, and are not seen")
                elif is_torchao_class(type(module)) and not (casts and casts.is_plain_linear):
                    call = OpCall("matmul", Site(named, ""), torch.float8_e4m3fn)
                    self._note(named, call, Bypass.FP8_LAYER if casts else Bypass.NO_CASTS)

    def _keeps(self, module: Named) -> bool:
        if module.key not in self._is_kept:
            self._is_kept[module.key] = self._patterns.match_module(module.names, module.classes)
        return self._is_kept[module.key]

    def _look_inside(self, op: Op, module: Named) -> None:
        """A cast alone is no work: it may be for a cache, or for the result. It counts once the module reads it."""
        inputs, dtype = _dense(op.inputs), op.outputs[0].dtype
        casts = [self._cast_down[t.untyped_storage()] for t in inputs if t.untyped_storage() in self._cast_down]
        floats = [tensor for tensor in op.inputs if tensor.is_floating_point() and tensor.dim()]
        if (
            op.is_compiled and op.info.kind is Kind.CAST
        ):  # a graph does not show where one call ends and the next begins
            casts = []
        if casts and not _only_stores(op):
            self._note(module, casts[0], self._bypass_inside(module, casts[0].dtype))
        elif not floats or not is_low_precision(dtype):
            return
        elif op.info.kind is Kind.CAST and not op.info.written and not is_low_precision(floats[0].dtype):
            for output in _dense(op.outputs):
                self._cast_down[output.untyped_storage()] = OpCall("cast", op.site, dtype)
        elif op.info.kind not in _NO_ARITHMETIC and not _only_stores(op):
            dtype = min((dtype, *(tensor.dtype for tensor in floats)), key=lambda each: each.itemsize)
            self._note(module, OpCall(users_name(op.name), op.site, dtype), self._bypass_inside(module, dtype))

    def _bypass_inside(self, module: Named, dtype: torch.dtype) -> Bypass:
        if BOUNDARY not in getattr(self._kept_modules.get(module.key), "__dict__", ()):
            return Bypass.NO_CASTS
        return Bypass.FP8_LAYER if is_8_bit(dtype) else Bypass.OWN_CODE

    def _follow_weights(self, op: Op) -> None:
        """From a kept module's weight, through its copies, to a layer's op in other code."""
        owner = next(filter(None, map(self._owner_of, op.inputs)), None)
        if owner is None:
            return
        if op.info.kind not in LAYERS and op.name not in NORMS:
            for output in _dense(op.outputs):
                self._owners[output.untyped_storage()] = owner
            return
        narrowest = min((t.dtype for t in op.inputs if t.is_floating_point()), key=lambda dtype: dtype.itemsize)
        if is_low_precision(narrowest):
            self._note(owner, OpCall(users_name(op.name), op.site, narrowest), Bypass.WEIGHT_IS_READ)

    def _owner_of(self, tensor: torch.Tensor) -> Named | None:
        values = plain(tensor)
        if values is None:
            return None
        storage = values.untyped_storage()
        if storage not in self._owners and is_parameter(base_of(tensor)):
            self._owners[storage] = self._find_owner(storage_id(values))
        return self._owners.get(storage)

    def _find_owner(self, storage: int) -> Named | None:
        """The kept layer that holds this weight now, since FSDP swaps them. An embedding's only work is to look up."""

        def holds(module: nn.Module) -> bool:
            is_layer = not derives_from(type(module), "Embedding", "EmbeddingBag")
            return is_layer and storage in map(storage_id, _dense(list(registry(module, False).values())))

        owner = next((module for module in self._kept_modules.values() if holds(module)), None)
        if owner is None:
            return None
        names = self.context.inventory.modules.names
        sharers = [names[id(module)] for module in self.context.inventory.all_modules() if holds(module)]
        return sharers[0] if all(map(self._keeps, sharers)) else None

    @cached_property
    def _kept_modules(self) -> "weakref.WeakValueDictionary[Key, nn.Module]":
        names = self.context.inventory.modules.names
        named = ((names[id(module)], module) for module in self.context.inventory.all_modules())
        return weakref.WeakValueDictionary({name.key: module for name, module in named if self._keeps(name)})

    def _note(self, module: Named, call: OpCall, bypass: Bypass) -> None:
        """One fact for each line, or for all fp8 layers, with the modules of the first model that showed it."""
        key = ("" if is_8_bit(call.dtype) else call.site.line, bypass)
        if key not in self._found:
            setting = _trainers_setting() if bypass is Bypass.WEIGHT_IS_READ and module.name.endswith("lm_head") else ""
            self._found[key] = KeptButLowered((module,), call, bypass, setting)
        known = self._found[key]
        if module.model == known.modules[0].model and all(module.name != each.name for each in known.modules):
            self._found[key] = known._replace(modules=(*known.modules, module))


def _only_stores(op: Op) -> bool:
    return op.name in MOVES or op.name in _STORES or (op.info.kind is Kind.CAST and bool(op.info.written))


def _dense(tensors: list[Any]) -> list[torch.Tensor]:
    return [dense for dense in map(plain, tensors) if dense is not None]


def _trainers_setting() -> str:
    for owner in method_owners():
        settings = getattr(owner, "__dict__", {}).get("args")
        if getattr(settings, "__dict__", {}).get(_HEAD_SETTING) is False:
            return f"{_HEAD_SETTING}=True in the {type(settings).__name__}"
    return ""
