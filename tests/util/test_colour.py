"""Findings are in colour on a terminal, and nowhere else."""

import os
import subprocess
import sys
from contextlib import suppress

import pytest

from tests.support import ROOT

STOPS = """
import torch, precision_hooks
model = torch.nn.Linear(2, 2).bfloat16()
try:
    precision_hooks.guard_model(model, torch.optim.SGD(model.parameters()), precision="bf16")
except precision_hooks.PrecisionError as error:
    assert "\\x1b" not in str(error)
precision_hooks.guard_model(model, torch.optim.SGD(model.parameters()), precision="bf16", fail_on="never")
precision_hooks.guard_model(model, torch.optim.SGD(model.parameters()), precision="bf16")
"""


@pytest.mark.parametrize(("terminal", "no_color", "coloured"), [(True, "", 2), (True, "1", 0), (False, "", 0)])
def test_a_warning_and_the_error_that_ends_the_program(terminal, no_color, coloured):
    ours, theirs = pytest.importorskip("pty").openpty() if terminal else os.pipe()
    env = {**os.environ, "TERM": "xterm", "NO_COLOR": no_color, "PYTHONPATH": str(ROOT)}
    subprocess.run([sys.executable, "-c", STOPS], stderr=theirs, env=env, timeout=120, check=False)
    text = ""
    os.close(theirs)
    with open(ours, "rb", buffering=0) as stream, suppress(OSError):  # a terminal ends with an error
        while chunk := stream.read(4096):
            text += chunk.decode()
    assert text.count("error[param-dtype]") == 2 and text.count("\x1b[1;31merror[param-dtype]\x1b[0m") == coloured
