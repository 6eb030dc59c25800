"""Wrappers that train a model on several ranks: what each kind does, and what one is set to."""

from typing import Literal, NamedTuple

import torch


class Traits(NamedTuple):
    """What an engine does. Code asks for these, and never for an engine's name."""

    owns_weights: bool = False  # it casts and shards them
    flattens_weights: bool = False
    hides_gradients: bool = False
    has_own_scaler: bool = False
    casts_buffers: bool = False  # at the first forward pass
    has_json_config: bool = False
    splits_compiled_graphs: bool = False  # at its buckets, and has each piece compiled alone
    fsdp_version: int = 0


ENGINES = {
    "DDP": Traits(splits_compiled_graphs=True),
    "FSDP1": Traits(owns_weights=True, flattens_weights=True, casts_buffers=True, fsdp_version=1),
    "FSDP2": Traits(owns_weights=True, fsdp_version=2),
    "DeepSpeed": Traits(
        owns_weights=True, flattens_weights=True, hides_gradients=True, has_own_scaler=True, has_json_config=True
    ),
}


class Engine(NamedTuple):
    """The policy of a wrapper. A dtype of `None` follows the weights."""

    name: Literal["DDP", "FSDP1", "FSDP2", "DeepSpeed"]
    ranks: int
    computed: tuple[torch.dtype | None, ...] = (None,)  # one for each different unit, the largest first
    reduced: torch.dtype | None = None
    accumulated: torch.dtype | None = None
    master: torch.dtype | None = None
    scales_loss: bool = False
    nccl: tuple[int, ...] | None = None  # its version, if it carries the collectives

    @property
    def traits(self) -> Traits:
        return ENGINES[self.name]
