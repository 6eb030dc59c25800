"""Which of a run's layers computed in fp8, and why the others did not. `MatmulProbe` tells this."""

from collections.abc import Collection, Mapping
from typing import NamedTuple

from torch import nn

from ...facts import Key, LayerWork, Named
from ...policy.formats import is_8_bit
from ...policy.fp8 import Obstacle, is_torchao_class, is_transformer_engine_class, obstacle_to_conversion
from ...trace.flops import FLOAT4, FLOAT8, FlopCount
from ...util.names import count, summarize
from ..model.inventory import Inventory


class _Layer(NamedTuple):
    module: nn.Module
    stores_fp8: bool


def layer_work(flops: FlopCount, inventory: Inventory) -> list[LayerWork]:
    """Of each layer that ran, in the order of their first calls. Attention is no layer: fp8 recipes leave it alone."""
    layers = _layers(inventory)
    ran = {named.key: (named, work) for named, work in flops.by_module.items() if named and named.key in layers}
    linear = [key for key, layer in layers.items() if isinstance(layer.module, nn.Linear)]
    ends = {*list(ran)[:1], *list(ran)[-1:], *linear[:1], *linear[-1:]}  # Accelerate goes by the order of definition
    found = []
    for key, (named, work) in ran.items():
        in_fp8 = work[FLOAT8] + work[FLOAT4]
        found.append(LayerWork(named, work.total(), in_fp8, key in ends, None if in_fp8 else _obstacle(layers[key])))
    return found


def uncounted_layers(
    flops: FlopCount, inventory: Inventory, called: Collection[Named | None], kernels: Mapping[Named | None, str]
) -> str:
    """In words, the layers whose matmuls ran in a kernel that cannot be seen into, if there are any."""
    layers = _layers(inventory)
    hidden = [
        named
        for named in {*called, *kernels}
        if named and named.key in layers and named not in flops.by_module
        if named in kernels or layers[named.key].stores_fp8
    ]
    if not hidden:
        return ""
    names = summarize(sorted(named.name for named in hidden), 120)
    return f"the FLOPs leave out {count(len(hidden), 'layer')} whose kernels cannot be seen into ({names})"


def _layers(inventory: Inventory) -> dict[Key, _Layer]:
    """The modules that hold a matrix of weights, less those that only look rows up in it."""
    stores_fp8: dict[Key, bool] = {}
    for fact, _ in inventory.tensors:
        is_fp8 = is_8_bit(fact.dtype) or fact.quantized_as.startswith("float8")
        if len(fact.shape or ()) >= 2 and (is_fp8 or not fact.is_buffer):
            for name in fact.names:
                owner = fact.model, name.rpartition(".")[0]
                stores_fp8[owner] = stores_fp8.get(owner, False) or is_fp8
    layers: dict[Key, _Layer] = {}
    for label, paths in inventory.paths.items():
        for prefix, module, _ in paths:
            key = label, prefix[:-1]
            if (key in stores_fp8 or isinstance(module, nn.Linear)) and "Embedding" not in type(module).__name__:
                layers[key] = _Layer(module, stores_fp8.get(key, False))
    return layers


def _obstacle(layer: _Layer) -> Obstacle | None:
    if is_transformer_engine_class(type(layer.module)):
        reason = "it was called outside Transformer Engine's fp8 autocast"
        return Obstacle(reason, "call the model inside `with transformer_engine.pytorch.fp8_autocast():`")
    if is_torchao_class(type(layer.module)):
        reason = "its Float8LinearConfig switches a cast of the forward pass off"
        return Obstacle(reason, "leave cast_config_input and cast_config_weight at their defaults")
    if layer.stores_fp8:
        reason = "only its weights are in fp8, and they are widened for the matmul"
        return Obstacle(reason, "use a recipe that rounds the activations too")
    return obstacle_to_conversion(layer.module)
