import pytest
from torch.distributed.fsdp import MixedPrecision, MixedPrecisionPolicy

from precision_hooks import fsdp_policy
from tests.support import BF16, FP16, FP32


@pytest.mark.parametrize(
    ("precision", "dtype"), [("bf16", BF16), ("16-true", FP16), (FP16, FP16), ("fp8", BF16), (32, FP32)]
)
def test_gradients_reduce_in_float32_and_buffers_stay(precision, dtype):
    assert fsdp_policy(precision) == MixedPrecisionPolicy(dtype, FP32)
    assert fsdp_policy(precision, version=1) == MixedPrecision(dtype, FP32, None)


def test_other_dtypes_on_request():
    assert fsdp_policy("bf16", version=1, reduce_dtype="bf16", buffer_dtype=FP32) == MixedPrecision(BF16, BF16, FP32)
    assert fsdp_policy({"param_dtype": "bf16", "reduce_dtype": None, "output_dtype": FP32}) == MixedPrecisionPolicy(
        BF16, None, FP32
    )


@pytest.mark.parametrize(
    ("precision", "settings", "message"),
    [
        ({"param_dtype": BF16, "reduce_dtype": FP32}, {"version": 1}, "lacks buffer_dtype"),
        ({"param_dtype": BF16, "reduce_dtype": FP32, "buffer_dtype": None}, {}, "lacks output_dtype.*'buffer_dtype'"),
        ({"param_dtype": BF16, "reduce_dtype": "int8", "output_dtype": None}, {}, "unknown reduce_dtype 'int8'"),
        ("bf16", {"version": 3}, "unknown FSDP version"),
        ("bf16", {"buffer_dtype": BF16}, "FSDP2 never casts buffers"),
    ],
)
def test_bad_input(precision, settings, message):
    with pytest.raises(ValueError, match=message):
        fsdp_policy(precision, **settings)
