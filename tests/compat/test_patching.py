import itertools

import pytest

from precision_hooks.compat.patching import intercept, intercept_on


class Base:
    def call(self):
        return "base"


@pytest.mark.parametrize("order", list(itertools.permutations("abc")), ids="".join)
def test_layers_come_off_in_any_order(order):
    class Child(Base):
        pass

    undo = {tag: intercept(Child, "call", lambda proceed, self, tag=tag: proceed(self) + tag) for tag in "abc"}
    for tag in order:
        assert Child().call() == "base" + "".join(undo)
        undo.pop(tag)()
    assert "call" not in vars(Child)


def test_one_object_only_and_a_strangers_later_patch_stays():
    class Child(Base):
        pass

    one, other = Child(), Child()
    undo = intercept_on(one, "call", lambda proceed: proceed().upper())
    assert (one.call(), other.call()) == ("BASE", "base")
    ours = Child.call
    Child.call = lambda self: ours(self) + "!"
    undo()
    assert one.call() == "base!"
