"""What an implementation returned: its tensors by name, and the gradient that is sent back into them."""

import dataclasses
import functools
import math
import sys
from collections.abc import Iterator, Mapping
from typing import Any

import torch

from ..errors import PrecisionValueError
from ..util.names import summarize
from .padding import padded_rows

_DEEPEST = 8  # levels of containers. A deeper one is taken for a cycle
_PERIOD = 65_521  # of the seeded gradient. It is a prime, so that no two rows are alike


def named_values(tree: Any, path: str = "", depth: int = 0) -> Iterator[tuple[str, Any]]:
    """The leaves of nested tuples, lists, mappings and dataclasses, each under the expression that reaches it."""
    if isinstance(tree, torch.Tensor) or depth > _DEEPEST:
        yield path, tree
        return
    if isinstance(tree, Mapping):
        items = [(f".{key}", value) for key, value in tree.items()]
    elif isinstance(tree, tuple | list):
        items = [(f"[{at}]", value) for at, value in enumerate(tree)]
    elif dataclasses.is_dataclass(tree) and not isinstance(tree, type):
        items = [(f".{each.name}", getattr(tree, each.name, None)) for each in dataclasses.fields(tree)]
    else:
        yield path, tree
        return
    for step, value in items:
        yield from named_values(value, path + step, depth + 1)


def output_tensors(result: Any) -> dict[str, torch.Tensor]:
    """An exported model's NumPy arrays count too, and so does a number from `.item()`."""
    numpy, found = sys.modules.get("numpy"), {}
    for path, value in named_values(result, "output"):
        if isinstance(value, torch.Tensor):
            found[path] = value if value.layout == torch.strided else value.to_dense()
        elif isinstance(value, float):
            found[path] = torch.tensor(value, dtype=torch.float32)
        elif numpy and isinstance(value, numpy.ndarray | numpy.generic) and value.dtype.kind in "fciub":
            found[path] = torch.from_numpy(numpy.array(value))
    return found


def holds_numbers(tensor: torch.Tensor) -> bool:
    return (tensor.is_floating_point() or tensor.is_complex()) and tensor.numel() > 0


def check_comparable(reference: Mapping[str, torch.Tensor], other: Mapping[str, torch.Tensor], label: str) -> None:
    if reference.keys() != other.keys():
        ours, theirs = (summarize(list(each), 100) or "no tensor" for each in (reference, other))
        raise PrecisionValueError(
            f"the outputs differ in structure: the reference returns {ours}, and {label} {theirs}. "
            "Wrap each in a lambda that returns what they have in common"
        )
    for path, tensor in reference.items():
        if tensor.shape != other[path].shape:
            raise PrecisionValueError(
                f"{path} has the shape {tuple(tensor.shape)} in the reference, and {tuple(other[path].shape)} in "
                f"{label}. Wrap one in a lambda that slices or reshapes its output"
            )
        if holds_numbers(tensor) != holds_numbers(other[path]):
            raise PrecisionValueError(f"{path} is {tensor.dtype} in the reference, and {other[path].dtype} in {label}")


def padding_of(output: torch.Tensor, is_padding: torch.Tensor | None) -> torch.Tensor | None:
    """For an output with a row for each token, or with one number for each, such as a log-probability."""
    if is_padding is None or output.dim() < 2:
        return None
    if output.shape == is_padding.shape:
        return is_padding
    if output.shape == is_padding[:, 1:].shape:  # each token's is computed at the token before it
        return is_padding[:, 1:] | is_padding[:, :-1]
    return padded_rows(is_padding, tuple(output.shape[:-1]))


def seeded_gradient(output: torch.Tensor, number: int, is_padding: torch.Tensor | None) -> torch.Tensor:
    """The same values in every dtype and on every device. None is near 0 or is 1, which would hide a lost factor."""
    scale = 2.0 ** -round(math.log2(output.size(-1)) / 2) if output.dim() else 1  # so that float16 does not overflow
    period = (_period().roll(-number) * scale).to(output.device, output.dtype)
    gradient = period[: output.numel()].repeat(math.ceil(output.numel() / _PERIOD))[: output.numel()].view(output.shape)
    padding = padding_of(output, is_padding)
    if padding is not None:
        gradient[padding.to(output.device)] = 0
    return gradient


@functools.cache
def _period() -> torch.Tensor:
    with torch.inference_mode(False):
        draws = torch.randint(2 * 60, (_PERIOD,), generator=torch.Generator().manual_seed(0), device="cpu")
        return ((draws // 2 + 64) * (draws % 2 * 2 - 1)).float() / 128  # seven bits, which bfloat16 holds exactly
