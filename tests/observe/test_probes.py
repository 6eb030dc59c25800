import pytest

from precision_hooks.observe.probes.base import Probe


def test_a_misspelt_event_is_an_error_at_import():
    with pytest.raises(TypeError, match=r"Typo\.gradient is no event"):

        class Typo(Probe):
            def gradient(self): ...
