"""The config file and the op-list file, as people save them."""

import re
from contextlib import suppress
from pathlib import Path

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from precision_hooks import PrecisionError
from precision_hooks.cli.config import read_config
from precision_hooks.options import parse_option, parse_options
from precision_hooks.policy.ops import parse_ops
from precision_hooks.rules import RULES
from tests.support import ROOT

CONFIG = "precision: no\nfail_on: never\nexclude: [norm]\nseverity:\n  lost-updates: off\n"
OPS = "softmax\niadd\ncross_entropy\n"
SAVED = {
    "bom": lambda text: text.encode("utf-8-sig"),
    "utf-16": lambda text: text.encode("utf-16"),
    "utf-16 without a mark": lambda text: text.encode("utf-16-le"),
    "crlf": lambda text: text.replace("\n", "\r\n").encode(),
    "comments": lambda text: ("# größe\n\n" + text.replace("\n", "  # why\n\n")).encode(),
    "no last newline": lambda text: text.strip().encode(),
}


def saved(data):
    Path("file.txt").write_bytes(data if isinstance(data, bytes) else data.encode())
    return "file.txt"


def options(data):
    return parse_options(read_config(saved(data), lambda name, value: parse_option(name, value, RULES)), rules=RULES)


@pytest.mark.parametrize("how", SAVED)
def test_files_read_like_clean_ones(how):
    assert options(SAVED[how](CONFIG)) == options(CONFIG) != options("")
    assert parse_ops(saved(SAVED[how](OPS))) == ("softmax", "add_", "cross_entropy")


def test_loose_spellings():
    loose = "---\nprecision: 'NO'\nfail_on: Never\nexclude: norm\nkeep_fp32:\nseverity: {Lost-Updates: false}\n"
    assert options(loose) == options(CONFIG)
    assert options("# nothing\n") == options("") == parse_options(rules=RULES)
    assert options("exclude: [1.10, no, 0x1F]").exclude == ("1.10", "no", "0x1F")
    assert parse_ops(saved("  Softmax \nsoftmax\naten::cross_entropy_loss\nF.linear")) == (
        "softmax",
        "cross_entropy",
        "linear",
    )


def test_the_example_holds_with_every_line_switched_on():
    text = re.sub(r"(?m)^# (\w+: )", r"\1", (ROOT / "docs/examples/precision.yaml").read_text())
    text = text.replace("fp32_ops.txt", str(ROOT / "docs/examples/fp32_ops.txt"))
    assert all(vars(options(text)).values())


BOMB = "a: &a [x, x, x, x, x, x, x, x, x]\n" + "".join(
    f"{b}: &{b} [{f'*{a}, ' * 9}]\n" for a, b in zip("abcdefgh", "bcdefghi", strict=True)
)


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ("fail_on: never\n\nfail_on: error", "line 3: duplicate key 'fail_on'"),
        ("severity:\n\tnon-finite: off", "line 2: .*tabs"),
        ("\nwatch_steps: [3]", "line 2: watch_steps: expected a whole number"),
        ("exclude:\n- a\n- {b: c}", "line 3: exclude: a pattern is a string"),
        ("severity:\n  non-finite: off\n  non-finit: off", "line 3: .*Did you mean 'non-finite'"),
        ("presicion: bf16", "line 1: unknown option 'presicion'. Did you mean 'precision'"),
        ("exclude: !!python/object/apply:os.getcwd []", "tag .* is not allowed"),
        ("fail_on: never\nprecision:\u00a0bf16", "line 2: a no-break space"),
        ("severity:  # a\u00a0comment\n\u00a0\u00a0non-finite: off", "line 2: a no-break space"),
        ("- precision", "expected options"),
        pytest.param(BOMB, "over 100,000 values", id="aliases"),
        ("exclude: &a [*a]", "an alias contains itself"),
        pytest.param("#" * (2**20 + 1), "over 1 MB", id="large"),
        pytest.param("[" * 5000, "nested", id="deep"),
        (b"exclude: gr\xf6\xdfe", "line 1: .*save it as UTF-8"),
    ],
)
def test_a_bad_config_is_named_with_its_line(data, message):
    with pytest.raises(ValueError, match=f"file.txt.*{message}"):
        options(data)


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ("linear\n\nsoftmx", "file.txt, line 3: unknown op 'softmx'. Did you mean 'softmax'"),
        (b"\x7fELF\x02\x01\x00\x00", "binary"),
        pytest.param("add\n" * 300_000, "over 1 MB", id="large"),
    ],
)
def test_a_bad_op_file(data, message):
    with pytest.raises(ValueError, match=message):
        parse_ops(saved(data))


def test_a_missing_op_file():
    with pytest.raises(ValueError, match=r"cannot read 'lists/fp32\.txt': No such file"):
        parse_ops("lists/fp32.txt")


PIECES = [
    *"\n\t -:,[]{}&*!|>'\"%?#\\",
    "precision",
    "severity",
    "exclude",
    "fp32_ops",
    "a",
    "<<",
    "16",
    "\\U",
    "---",
    "=",
    "~",
    "\0",
]
BYTES = st.binary(max_size=40) | st.lists(st.sampled_from(PIECES), max_size=14).map(
    lambda parts: "".join(parts).encode()
)


@settings(derandomize=True, database=None, deadline=None, max_examples=1000, suppress_health_check=list(HealthCheck))
@given(BYTES)
def test_any_bytes_give_a_value_or_our_own_error(data):
    with suppress(PrecisionError):
        assert options(data).watch_steps >= 0
    with suppress(PrecisionError):
        assert all(name.isidentifier() for name in parse_ops(saved(data)))
