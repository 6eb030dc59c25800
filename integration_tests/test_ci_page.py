"""The test and the job of docs/ci.md, run as they are printed."""

import re
import shlex
import shutil
from pathlib import Path

import pytest
import yaml

from precision_hooks import PrecisionError
from tests.support import ROOT, python

PAGE = (ROOT / "docs/ci.md").read_text()


def block(language):
    return re.search(rf"^```{language}\n(.*?)^```", PAGE, re.DOTALL | re.MULTILINE)[1]


def test_the_test_passes_and_fails_once_a_bias_costs_digits():
    def run(source):
        exec(source, scope := {})
        scope["test_bfloat16_stays_close_to_float32"]()

    run(block("python"))
    with pytest.raises(PrecisionError, match=r"^the output's error is .* nats, and the tolerance is 0\.01"):
        run(block("python").replace("    inputs, labels =", "    model[3].bias.data += 20\n    inputs, labels ="))


def test_the_job_passes_and_fails_with_a_tolerance_that_16_bits_cannot_meet():
    steps = yaml.safe_load(block("yaml"))["jobs"]["precision"]["steps"]
    (command,) = [step["run"] for step in steps if step.get("run", "").startswith("precision-hooks")]
    shutil.copy(ROOT / "docs/examples/train.py", ".")

    done = python("-m", "precision_hooks", *shlex.split(command)[1:])
    assert done.returncode == 0 and "bfloat16 against float32" in done.stdout, done.stdout + done.stderr
    assert "<svg" in Path(steps[-1]["with"]["path"]).read_text()

    strict = re.sub(r"--gradient-tolerance \S+", "--gradient-tolerance 0.00001", command)
    failed = python("-m", "precision_hooks", *shlex.split(strict)[1:])
    assert failed.returncode == 1 and "failed: the gradient's error is" in failed.stderr
    assert "the output's error is" not in failed.stderr
