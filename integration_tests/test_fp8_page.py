"""The commands of the manual's page on fp8 print what it shows."""

import re
import shlex

import pytest

from integration_tests.hub import SMOL, download
from integration_tests.test_examples import DOCS, blocks
from tests.support import python

pytest.importorskip("torchao.float8")
PAGE = DOCS / "fp8.md"


def rough(text):
    """Errors differ a little from one CPU to the next. Shares of the FLOPs do not."""
    lines = (line if "FLOPs" in line or "matmul work" in line else re.sub(r"\d[\d.,]*", "N", line) for line in text)
    return [" ".join(line.split()) for line in lines]


@pytest.mark.hub
@pytest.mark.parametrize(
    ("command", "shown"),
    list(zip(blocks(PAGE, "sh"), blocks(PAGE, "text"), strict=True)),
    ids=["untrained layers", "cured", "compared"],
)
def test_a_command_prints_what_the_page_shows(command, shown):
    download(SMOL)
    settings, _, arguments = command.partition("precision-hooks ")
    environment = {"ACCELERATE_USE_CPU": "1", **dict(setting.split("=") for setting in settings.split())}
    result = python(
        "-m", "precision_hooks", *shlex.split(arguments), cwd=DOCS / "examples", env=environment, timeout=600
    )
    printed = "\n".join(rough((result.stderr + result.stdout).splitlines()))
    assert all(line in printed for line in rough(shown.splitlines())), printed
    assert (result.returncode != 0) == ("error[" in shown) and "not checked" not in printed
