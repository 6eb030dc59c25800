import pytest
import torch

from precision_hooks.policy.formats import format_of, is_8_bit, is_16_bit, is_low_precision

EIGHT = [torch.float8_e4m3fn, torch.float8_e5m2, torch.float8_e4m3fnuz, torch.float8_e5m2fnuz]
SIXTEEN = [torch.float16, torch.bfloat16]


@pytest.mark.parametrize("dtype", EIGHT + SIXTEEN, ids=str)
def test_a_format_agrees_with_all_values_of_its_dtype(dtype):
    patterns = torch.arange(1 << (8 * dtype.itemsize - 1)).to(torch.uint8 if dtype in EIGHT else torch.int16)
    values = patterns.view(dtype).double()
    values = values[values.isfinite() & (values > 0)]
    found = format_of(dtype)
    assert (found.smallest, found.largest) == (values.min().item(), values.max().item())
    assert 1 + 2 * found.roundoff == values[values > 1].min().item()
    assert found.family == ("float8" if dtype in EIGHT else str(dtype).removeprefix("torch."))


def test_which_dtypes_count():
    dtypes = [*EIGHT, *SIXTEEN, torch.float32, torch.float64, torch.int8, torch.int16, torch.complex64, None]
    assert list(filter(is_low_precision, dtypes)) == EIGHT + SIXTEEN
    assert list(filter(is_16_bit, dtypes)) == SIXTEEN
    assert list(filter(is_8_bit, dtypes)) == EIGHT
