"""`validate_param_dtypes` on files."""

import json
import os
from pathlib import Path

import pytest
import torch
from safetensors.torch import save_file

from precision_hooks import PrecisionError, validate_param_dtypes
from tests.support import BF16, FP32, ROOT, Net, adamw, llama


def state():
    net = Net().to(BF16)
    net.norm.float()
    return {**net.state_dict(), "steps": torch.tensor(3)}


def in_a_dict(path):
    net = Net()
    net(torch.ones(8)).backward()
    (optimizer := adamw()(net.parameters())).step()
    torch.save({"model": state(), "optimizer": optimizer.state_dict(), "epoch": 1}, path)


FORMS = {
    "model.safetensors": lambda path: save_file(state(), path),
    "model.pt": lambda path: torch.save(state(), path),
    "old.pt": lambda path: torch.save(state(), path, _use_new_zipfile_serialization=False),
    "with optimizer.pt": in_a_dict,
    "last.ckpt": lambda path: torch.save({"state_dict": state(), "optimizer_states": [{"m": torch.ones(1)}]}, path),
}


@pytest.mark.parametrize("name", FORMS)
def test_a_file(name):
    FORMS[name](name)
    validate_param_dtypes(name, BF16, exclude="norm")
    with pytest.raises(PrecisionError, match="2 parameters are float32, expected bfloat16") as failure:
        validate_param_dtypes(Path(name), BF16)
    assert set(failure.value.report.findings[0].names) == {"norm.weight", "norm.bias"}


def test_a_sharded_folder():
    net = llama().to(BF16)
    net.lm_head.float()
    net.save_pretrained("tuned", max_shard_size="8KB")
    shards = sorted(Path("tuned").glob("*.safetensors"))
    assert len(shards) > 2
    validate_param_dtypes("tuned", BF16, exclude="lm_head")
    with pytest.raises(PrecisionError, match=r"lm_head\.weight"):
        validate_param_dtypes("tuned", BF16)
    shards[1].unlink()
    with pytest.raises(PrecisionError, match=f"cannot read .*{shards[1].name}"):
        validate_param_dtypes("tuned", BF16, exclude="lm_head")


def test_a_real_lightning_checkpoint():
    with pytest.raises(PrecisionError, match="expected float64"):
        validate_param_dtypes(ROOT / "tests/released/lightning.ckpt", torch.float64)


def test_no_tensor_data_is_read():
    """A sparse file that holds 64 GB of weights."""
    header = json.dumps({"weight": {"dtype": "F32", "shape": [2**34], "data_offsets": [0, 2**36]}}).encode()
    Path("huge.safetensors").write_bytes(len(header).to_bytes(8, "little") + header)
    os.truncate("huge.safetensors", 8 + len(header) + 2**36)
    try:
        with pytest.raises(PrecisionError, match="1 parameter is float32"):
            validate_param_dtypes("huge.safetensors", BF16)
    finally:
        Path("huge.safetensors").unlink()


@pytest.mark.parametrize("name", FORMS)
@pytest.mark.parametrize("damage", [lambda data: data[:-40], lambda data: b"", lambda data: b"<html>404</html>"])
def test_a_truncated_or_foreign_file(name, damage):
    FORMS[name](name)
    Path(name).write_bytes(damage(Path(name).read_bytes()))
    with pytest.raises(PrecisionError, match=f"{name} is truncated, or is not a"):
        validate_param_dtypes(name, BF16)


def test_what_holds_no_checkpoint():
    Path("config.json").write_text('{"dtype": "bfloat16"}')
    torch.save({"epoch": 1}, "bare.pt")
    messages = {"missing.pt": "cannot read", "config.json": "not an index", ".": "has no", "bare.pt": "holds no"}
    for path, message in messages.items():
        with pytest.raises(PrecisionError, match=message):
            validate_param_dtypes(path, FP32)
    with pytest.raises(PrecisionError, match="does not say which tensors are trainable"):
        validate_param_dtypes("bare.pt", FP32, trainable_only=True)


def test_no_file_runs_code():
    class MakesAFolder:
        def __reduce__(self):
            return os.makedirs, ("made",)

    torch.save({"state_dict": state(), "hyper_parameters": MakesAFolder()}, "last.ckpt")
    with pytest.raises(PrecisionError, match=r"only running code could load \(os.makedirs\)"):
        validate_param_dtypes("last.ckpt", BF16)
    assert not Path("made").exists()
