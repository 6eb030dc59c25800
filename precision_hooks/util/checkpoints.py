"""The names and dtypes of a checkpoint's tensors. No tensor data is read, and no file runs code."""

import json
import re
import zipfile
from collections.abc import Iterator, Mapping
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch

from ..errors import PrecisionValueError

_FLOATS = {"F64": torch.float64, "F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}
_MODEL_KEYS = ("state_dict", "model_state_dict", "model", "module")
_IN_A_FOLDER = ("*.safetensors.index.json", "*.safetensors", "*.bin.index.json", "*model*.bin")  # the first kind counts


def read_checkpoint(path: Path) -> dict[str, torch.Tensor]:
    """Tensors that stand for the stored ones. A quantized weight's scales, stored under its name, are left out."""
    try:
        tensors = _read_folder(path) if path.is_dir() else _read_file(path)
    except OSError as error:
        raise PrecisionValueError(f"cannot read {str(error.filename or path)!r}: {error.strerror or error}") from None
    if not tensors:
        raise PrecisionValueError(f"{path} holds no model's tensors")
    return {name: tensor for name, tensor in tensors.items() if name.rpartition(".")[0] not in tensors}


def _read_folder(folder: Path) -> dict[str, torch.Tensor]:
    for pattern in _IN_A_FOLDER:
        if files := sorted(folder.glob(pattern)):
            return _read_together(files)
    raise PrecisionValueError(f"{folder} has no safetensors file, no index of shards and no model.bin; name the file")


def _read_together(files: list[Path]) -> dict[str, torch.Tensor]:
    tensors: dict[str, torch.Tensor] = {}
    for file in files:
        part = _read_file(file)
        if shared := sorted(tensors.keys() & part.keys()):
            raise PrecisionValueError(f"{file} and a file beside it both hold {shared[0]!r}; name one of the files")
        tensors |= part
    return tensors


def _read_file(path: Path) -> dict[str, torch.Tensor]:
    if path.exists() and not path.is_file():
        raise PrecisionValueError(f"{path} is not a regular file")
    path.open("rb").close()
    return {".json": _read_shards, ".safetensors": _read_safetensors}.get(path.suffix, _read_pickle)(path)


def _read_shards(index: Path) -> dict[str, torch.Tensor]:
    try:
        places = json.loads(index.read_bytes())["weight_map"]
        files = sorted({index.parent / name for name in places.values() if not name.endswith(".json")})
    except (ValueError, KeyError, TypeError, AttributeError):
        raise PrecisionValueError(f"{index} is not an index of shards: it is no JSON with a weight_map") from None
    tensors = _read_together(files)
    if missing := sorted(places.keys() - tensors.keys()):
        raise PrecisionValueError(f"{index} lists {missing[0]!r}, which is in none of its shards")
    return tensors


def _read_safetensors(path: Path) -> dict[str, torch.Tensor]:
    if not find_spec("safetensors"):
        raise PrecisionValueError(f"reading {path} needs the safetensors library: pip install 'safetensors[numpy]'")
    from safetensors import SafetensorError, safe_open

    try:
        with safe_open(path, "numpy") as file:  # for torch it would reserve memory for the whole file
            dtypes = {name: _FLOATS.get(file.get_slice(name).get_dtype(), torch.uint8) for name in list(file.keys())}
    except SafetensorError as error:
        raise PrecisionValueError(f"{path} is truncated, or is not a safetensors file ({error})") from None
    return {name: torch.empty(0, dtype=dtype, device="meta") for name, dtype in dtypes.items()}


def _read_pickle(path: Path) -> dict[str, torch.Tensor]:
    try:  # torch's format from before 1.6 cannot be mapped
        stored = torch.load(path, map_location="cpu", weights_only=True, mmap=zipfile.is_zipfile(path))
    except Exception as error:  # a foreign file can fail in any way
        if refused := re.search(r"GLOBAL (\S+)", str(error)):
            raise PrecisionValueError(
                f"{path} holds an object that only running code could load ({refused[1]}). If you trust the file, "
                "allow that with torch.serialization.add_safe_globals, or load it yourself and pass its state dict"
            ) from None
        if "unable to mmap" in str(error):
            raise PrecisionValueError(f"{path} is too large for this machine to map; save it as safetensors") from None
        raise PrecisionValueError(f"{path} is truncated, or is not a torch or Lightning checkpoint") from error
    if not isinstance(stored, Mapping):
        return {}
    return dict(_named(next((stored[key] for key in _MODEL_KEYS if isinstance(stored.get(key), Mapping)), stored)))


def _named(stored: Mapping[Any, Any], prefix: str = "") -> Iterator[tuple[str, torch.Tensor]]:
    """With the state dicts one level down, as a GAN saves them, but no optimizer's."""
    for key, value in stored.items():
        if isinstance(value, torch.Tensor):
            yield f"{prefix}{key}", value
        elif isinstance(value, Mapping) and not prefix and "param_groups" not in value:
            yield from _named(value, f"{key}.")
