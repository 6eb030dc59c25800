"""What a node of autograd's graph has saved for the backward pass."""

from typing import Any

import torch

_RAW = "_raw_saved_"


def shows_hooks() -> bool:
    """Whether this torch tells which tensors were saved through hooks. If not, none is safe to unpack."""
    return hasattr(torch._C._autograd.SavedTensor, "unpack_hook")


def saved_tensors(node: Any) -> dict[str, torch.Tensor] | None:
    """By the name of the op's argument or result. None if unpacking one could call a hook.

    A tensor that has been written to since it was saved is left out.
    """
    raw = {name.removeprefix(_RAW): getattr(node, name) for name in dir(node) if name.startswith(_RAW)}
    single: dict[str, Any] = {
        name: saved for name, saved in raw.items() if isinstance(saved, torch._C._autograd.SavedTensor)
    }
    if any(not shows_hooks() or saved.unpack_hook is not None for saved in single.values()):
        return None
    found = {}
    for name in single:
        try:
            tensor = getattr(node, f"_saved_{name}")
        except RuntimeError:
            continue
        if tensor is not None:
            found[name] = tensor
    return found


def saved_exponent(node: Any) -> float | None:
    """Of a power whose exponent is a Python number."""
    return None if hasattr(node, f"{_RAW}exponent") else getattr(node, "_saved_exponent", None)


def output_count(node: Any) -> int:
    return len(getattr(node, "_input_metadata", ()))


def has_empty_output(node: Any) -> bool:
    return any(0 in output.shape for output in getattr(node, "_input_metadata", ())[:1])


def output_dtype(node: Any) -> torch.dtype | None:
    """Of the op's first result."""
    outputs = getattr(node, "_input_metadata", ())
    return outputs[0].dtype if outputs else None
