"""What the shadow finds, and what it must leave alone."""

import pytest
import torch

from tests.shadow.cases import FAULTY, SOUND
from tests.shadow.support import found, record
from tests.support import BF16, FP16, random_states

FACTS = {"amplified-rounding": "Amplification", "hidden-overflow": "HiddenOverflow"}
LOSE_THE_SHADOW = {
    "dropouts": "rrelu_with_noise cannot be run twice",
    "written_behind_the_dispatcher": "overwritten by a kernel that shows no op",
}
# In a full comparison these make later figures lower bounds.
MASKED_ROWS = "has rows that are masked throughout"
OVERRIDE_THE_SHADOW = {
    "mask_of_the_lowest_value": MASKED_ROWS,
    "mask_of_ten_thousand": MASKED_ROWS,
    "mask_that_overflows_in_its_cast": MASKED_ROWS,
    "masked_scores_that_overflow_in_their_cast": MASKED_ROWS,
    "mask_inside_the_matmul": MASKED_ROWS,
    "fused_attention_with_a_float32_mask": MASKED_ROWS,
    "overflows_that_do_no_harm": "exp is finite only in the real run",
}
SOUND_ON_CUDA = ["dropouts", "grpo", "mask_of_the_lowest_value", "norms_and_squeezes", "gaussian_policy"]
FAULTY_ON_CUDA = ["timesteps_cast_before_their_embedding", "variance_from_two_moments", "overflow_swapped_for_zeros"]


@pytest.mark.also_on_cuda(case=SOUND_ON_CUDA)
@pytest.mark.parametrize("case", SOUND)
def test_a_sound_step_is_quiet_and_unchanged(case, device):
    for seed, dtype in enumerate((BF16, FP16)):
        torch.manual_seed(seed)
        with torch.autocast(device, dtype), torch.device(device):
            expected, states = SOUND[case](dtype), random_states()
        for full in (False, True):
            torch.manual_seed(seed)
            recording, loss = record(lambda dtype=dtype: SOUND[case](dtype), dtype, full=full, device=device)
            allowed = (LOSE_THE_SHADOW | OVERRIDE_THE_SHADOW if full else LOSE_THE_SHADOW).get(case, "nothing")
            losses = [limit for limit in recording.limits if "shadow is lost" in limit or not full]
            assert found(recording) == [] and all(allowed in limit for limit in losses)
            assert torch.equal(loss, expected) and random_states() == states


@pytest.mark.also_on_cuda(case=FAULTY_ON_CUDA)
@pytest.mark.parametrize("case", FAULTY)
def test_a_fault_is_found_once_and_at_its_op(case, device):
    step, dtype, rule, op = FAULTY[case]
    for full in (False, True):
        torch.manual_seed(1)
        recording, _ = record(lambda: step(dtype), dtype, full=full, device=device)
        assert found(recording) == [(FACTS[rule], op)]
        assert "cases.py:" in recording.faults[0].op.site.line
