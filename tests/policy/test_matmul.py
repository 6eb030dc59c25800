import itertools

import pytest
import torch

from precision_hooks import set_float32_matmul_precision
from precision_hooks.policy.matmul import LEVELS, SavedLevel, current_level, flag_clash

backends = torch.backends
HAS_NEW_FLAGS = hasattr(backends.cudnn, "conv")
WRITES = [lambda level=level: torch.set_float32_matmul_precision(level) for level in LEVELS]
WRITES += [
    lambda o=owner, v=on: setattr(o, "allow_tf32", v)
    for owner in (backends.cuda.matmul, backends.cudnn)
    for on in (True, False)
]
if HAS_NEW_FLAGS:
    owners = (backends, backends.cuda.matmul, backends.cudnn.conv)
    WRITES += [
        lambda o=owner, v=value: setattr(o, "fp32_precision", v) for owner in owners for value in ("tf32", "ieee")
    ]


@pytest.mark.parametrize("level", LEVELS)
def test_from_any_mix_of_flags_both_kinds_of_getter_work_and_the_mix_comes_back(level):
    for first, second in itertools.product(WRITES, repeat=2):
        with SavedLevel.now():
            first(), second()
            before = SavedLevel.now(), current_level(), flag_clash()
            with set_float32_matmul_precision(level):
                assert (torch.get_float32_matmul_precision(), current_level(), flag_clash()) == (level, level, None)
                assert backends.cuda.matmul.allow_tf32 == backends.cudnn.allow_tf32 == (level != "highest")
            assert (SavedLevel.now(), current_level(), flag_clash()) == before
            if HAS_NEW_FLAGS:
                backends.fp32_precision = "none"


def test_a_plain_call_lasts_and_a_wrong_level_changes_nothing():
    set_float32_matmul_precision()
    with pytest.raises(ValueError, match="Did you mean 'medium'"):
        set_float32_matmul_precision("medum")
    assert current_level() == "high"
