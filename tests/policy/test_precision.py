import pickle

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from precision_hooks import PrecisionError, get_dtype, resolve_precision, set_default_dtype, supported_precisions
from precision_hooks.policy import resolve
from precision_hooks.policy.devices import Support
from precision_hooks.policy.precision import SPELLINGS
from tests.support import BF16, FP16, FP32


@pytest.mark.parametrize(
    ("spellings", "expected"),
    [
        ([None, 32, "32", "fp32", "float32", "no", False, FP32], ("32-true", FP32, FP32, "32-true", "no")),
        ([64, "64", "fp64", "float64", torch.float64], ("64-true", torch.float64, torch.float64, "64-true", None)),
        (["bf16"], ("bf16-mixed", FP32, BF16, "bf16-mixed", "bf16")),
        ([16, "16", "fp16", "fp16-mixed"], ("16-mixed", FP32, FP16, "16-mixed", "fp16")),
        ([BF16], ("bf16-true", BF16, BF16, "bf16-true", None)),
        ([FP16, "fp16-true"], ("16-true", FP16, FP16, "16-true", None)),
        (
            ["transformer-engine", "transformer-engine-float16"],
            ("fp8", BF16, torch.float8_e4m3fn, "transformer-engine", "fp8"),
        ),
    ],
)
def test_spellings(spellings, expected):
    for spelling in [*spellings, expected[0]]:
        found = resolve_precision(spelling, "cpu")
        assert (str(found), found.weight_dtype, found.compute_dtype, found.lightning, found.accelerate) == expected


@settings(derandomize=True, database=None, deadline=None)
@given(st.sampled_from(sorted(SPELLINGS)), st.randoms(), st.text(" \t\n", max_size=2))
def test_spellings_round_trip_in_any_case_and_spacing(spelling, random, space):
    found = resolve_precision(space + "".join(random.choice([c, c.upper()]) for c in spelling) + space, "cpu")
    assert found == SPELLINGS[spelling] == resolve_precision(str(found), "cpu") == pickle.loads(pickle.dumps(found))


@pytest.mark.parametrize(
    ("value", "message"),
    [
        ("bf16-mxed", "Did you mean 'bf16-mixed'.*Valid values: 32-true"),
        ("bfloat16", "'bf16-mixed'.*'bf16-true'"),
        ("float16", "'16-mixed'.*'16-true'"),
        *((value, "unknown precision") for value in (True, 8, 16.0, "", torch.int8, ["bf16"])),
    ],
)
def test_a_wrong_precision(value, message):
    with pytest.raises(ValueError, match=message) as caught:
        resolve_precision(value, "cpu")
    assert isinstance(caught.value, PrecisionError)


def pretend(monkeypatch, **levels):
    table = {name: Support(levels.get(name, "native"), "pretended") for name in ("bf16", "fp16", "fp8", "fp64")}
    monkeypatch.setattr(resolve, "device_support", lambda device: table)


@pytest.mark.parametrize(
    ("levels", "expected"),
    [({}, "bf16-mixed"), ({"bf16": "emulated"}, "16-mixed"), ({"bf16": "unknown", "fp16": "emulated"}, "32-true")],
)
def test_auto_takes_the_first_that_is_native_and_draws_no_random_number(levels, expected, monkeypatch):
    pretend(monkeypatch, **levels)
    state = torch.get_rng_state()
    assert str(resolve_precision("auto", "cpu")) == expected and torch.equal(torch.get_rng_state(), state)


def test_mixed_refuses_to_fall_back(monkeypatch):
    pretend(monkeypatch, bf16="emulated", fp16="unsupported")
    with pytest.raises(RuntimeError, match="no native mixed precision: bf16-mixed is emulated"):
        resolve_precision("mixed", "cpu")


def test_only_unsupported_moves_the_probe_on(monkeypatch):
    def matmul(a, b):
        if a.dtype == BF16:
            raise errors.pop()
        return a @ b

    errors = [torch.OutOfMemoryError("out of memory"), RuntimeError("\"addmm\" not implemented for 'BFloat16'")]
    pretend(monkeypatch)
    monkeypatch.setattr(torch, "matmul", matmul)
    assert str(resolve_precision("auto", "cpu")) == "16-mixed"
    with pytest.raises(torch.OutOfMemoryError):
        resolve_precision("auto", "cpu")


def test_what_a_device_cannot_run_is_refused_and_emulation_is_not(monkeypatch):
    pretend(monkeypatch, bf16="unsupported", fp16="emulated", fp8="unsupported")
    assert supported_precisions("cpu") == ("32-true", "64-true", "16-mixed", "16-true")
    assert [get_dtype(name, "cpu") for name in (None, "fp16", "Float64", FP32)] == [FP32, FP16, torch.float64, FP32]
    for ask in (resolve_precision, get_dtype):
        with pytest.raises(RuntimeError, match=r"cpu cannot run b.* It can run: 32-true"):
            ask("bf16", "cpu")
    with pytest.raises(ValueError, match="Did you mean 'fp16'"):
        get_dtype("fp166")


def test_the_default_dtype_comes_back_after_an_exception():
    with pytest.raises(KeyError), set_default_dtype(BF16):
        assert torch.ones(1).dtype == BF16
        raise KeyError
    assert torch.get_default_dtype() == FP32
