import inspect

import pytest

from precision_hooks import PrecisionError, PrecisionGuard
from precision_hooks.options import OPTIONS, parse_options
from precision_hooks.rules import RULES
from tests.support import ROOT


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"exlude": "norm"}, "unknown option 'exlude'. Did you mean 'exclude'"),
        ({"precision": "bf61"}, "precision: unknown precision 'bf61'. Did you mean 'bf16'"),
        ({"severity": {"lost_updates": "off"}}, "Did you mean 'lost-updates'"),
        ({"severity": {"lost-updates": "warn"}}, "Did you mean 'warning'"),
        ({"severity": "off"}, "severity: expected rule names"),
        ({"fail_on": "errors"}, "Did you mean 'error'"),
        ({"weight_dtype": "int8"}, "weight_dtype: unknown dtype"),
        ({"matmul_precision": "low"}, "Valid values: highest, high, medium"),
        ({"exclude": [""]}, "exclude: a pattern is empty"),
        ({"keep_fp32": "re:("}, "no valid regex"),
        ({"keep_fp32": [3]}, "not int 3"),
        ({"watch_steps": -1}, "watch_steps: expected a whole number"),
        ({"check_every": True}, "check_every: expected a whole number"),
        ({"report_path": 3}, "report_path: expected a file's path"),
        ({"fp32_ops": "truediv", "low_precision_ops": ["div"]}, "div: listed in both"),
    ],
)
def test_a_bad_option_is_refused_at_construction(options, message):
    with pytest.raises(ValueError, match=message) as caught:
        PrecisionGuard(**options)
    assert isinstance(caught.value, PrecisionError)


def test_a_later_layer_wins_rule_by_rule():
    first = {"watch_steps": 5, "exclude": "a", "severity": {"non-finite": "off", "scaled-clip": "off"}}
    options = parse_options(
        first, {"exclude": ["b"], "watch_steps": None, "severity": {"scaled-clip": "error"}}, rules=RULES
    )
    assert (options.watch_steps, options.exclude) == (5, ("b",))
    assert options.severity == {"non-finite": "off", "scaled-clip": "error"}


def test_every_option_is_in_the_signature_the_manual_and_the_example_config():
    assert list(inspect.signature(PrecisionGuard).parameters) == list(OPTIONS)
    for name in OPTIONS:
        assert f"`{name}`" in (ROOT / "docs/options.md").read_text()
        assert f"{name}:" in (ROOT / "docs/examples/precision.yaml").read_text()
