"""The two worked examples on comparing implementations print what their pages show."""

import re
import runpy

import pytest

from integration_tests.hub import download
from integration_tests.test_examples import DOCS, blocks
from precision_hooks import PrecisionError
from tests.support import python

# On a CPU that emulates bfloat16, the training step would take minutes.
WITH_QUICK_MATMULS = (
    "import runpy, sys; from benchmarks.matmuls import speed_up_emulated; speed_up_emulated(); "
    "runpy.run_path(sys.argv[1], run_name='__main__')"
)


def rough(text):
    """Measured figures, and so the breaks of lines, differ a little from one CPU to the next."""
    return " ".join(re.sub(r"\d[\d.]*(e-\d+|%)?", "N", text).split())


def test_the_kernels_test_fails_at_the_width_that_shows_its_bug():
    test = runpy.run_path(str(DOCS / "examples/test_kernel.py"))["test_fused_rms_norm"]
    test(4096)
    with pytest.raises(PrecisionError) as failure:
        test(4000)
    assert rough(str(failure.value)) == rough(blocks(DOCS / "is-my-kernel-right.md", "text")[0])


@pytest.mark.hub
def test_grpo():
    pytest.importorskip("trl", minversion="1.0")  # for its `rollout_func`
    download("distilbert/distilgpt2")
    done = python("-c", WITH_QUICK_MATMULS, DOCS / "examples/grpo.py", timeout=500)
    assert done.returncode == 0, done.stderr
    shown = blocks(DOCS / "sampler-and-trainer.md", "text")
    assert len(shown) == 2 and all(rough(block) in rough(done.stdout) for block in shown), done.stdout
