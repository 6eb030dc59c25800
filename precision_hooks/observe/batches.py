"""The tensors in a batch."""

import dataclasses
from collections.abc import Iterator, Mapping

import torch

from ..compat.tensors import plain


def named_tensors(batch: object, path: str = "batch", depth: int = 0) -> Iterator[tuple[str, torch.Tensor]]:
    """A batch's tensors, each under the expression that reaches it."""
    if (tensor := plain(batch)) is not None:
        yield path, tensor
        return
    parts: list[tuple[str, object]] = []
    if isinstance(batch, Mapping):
        parts = [(f"{path}[{key!r}]", value) for key, value in batch.items()]
    elif isinstance(batch, list | tuple):
        parts = [(f"{path}[{at}]", value) for at, value in enumerate(batch[:256])]
    elif dataclasses.is_dataclass(batch):
        parts = [(f"{path}.{field.name}", getattr(batch, field.name, None)) for field in dataclasses.fields(batch)]
    for name, value in parts if depth < 8 else ():
        yield from named_tensors(value, name, depth + 1)
