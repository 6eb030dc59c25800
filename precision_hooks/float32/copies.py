"""Float32 copies of the low-precision tensors that were there before the run."""

import torch

from ..compat import reruns
from ..policy.formats import is_low_precision


def is_narrow(dtype: torch.dtype) -> bool:
    return is_low_precision(dtype) or dtype == torch.complex32


def widened(dtype: torch.dtype) -> torch.dtype:
    if dtype == torch.complex32:
        return torch.complex64
    return torch.float32 if is_low_precision(dtype) else dtype


class Float32Copies:
    """One copy of each storage, so that views of it still share their values and the original is never written to."""

    def __init__(self) -> None:
        # The original is held, so that no other storage can take its key.
        self._copies: dict[tuple[int, torch.dtype], tuple[torch.Tensor, torch.Tensor]] = {}

    def __bool__(self) -> bool:
        return bool(self._copies)

    def of(self, tensor: torch.Tensor) -> torch.Tensor:
        """The same view of the float32 copy, which is made if there is none yet."""
        storage = reruns.storage_key(tensor)
        if storage is None or tensor.is_nested:
            return tensor.detach().to(widened(tensor.dtype))
        key = storage, tensor.dtype
        with reruns.without_dispatch_modes(), torch.inference_mode(False):
            if key not in self._copies:
                whole = torch.empty(0, dtype=tensor.dtype, device=tensor.device).set_(tensor.untyped_storage())
                self._copies[key] = whole, whole.to(widened(tensor.dtype))
            return self._copies[key][1].as_strided(tensor.shape, tensor.stride(), tensor.storage_offset()).data

    def to_read(self, tensor: torch.Tensor) -> torch.Tensor:
        """Like `of`, but it keeps no new copy."""
        if (reruns.storage_key(tensor), tensor.dtype) in self._copies:
            return self.of(tensor)
        return tensor.to(widened(tensor.dtype))
