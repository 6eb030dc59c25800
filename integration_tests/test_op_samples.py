"""A quick part of `make test-ops`: every op that the tracer has ever changed, and those that ask about modes."""

from tests.support import python

OPS = """
    pinverse linalg.pinv linalg.eigvals linalg.eigvalsh linalg.svdvals linalg.matrix_norm linalg.cond matmul cdist
    chunk unsafe_split
    nn.functional.bilinear nn.functional.linear nn.functional.cross_entropy nn.functional.max_pool1d
"""


def test_torchs_own_samples_give_the_same_under_the_tracer():
    result = python("-m", "integration_tests.op_sweep", "--samples", 4, *OPS.split())
    assert result.returncode == 0, result.stdout + result.stderr
    assert " 0 ops differ" in result.stdout and ": 0 samples" not in result.stdout
