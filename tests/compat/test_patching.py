import functools
import importlib
import itertools
import sys
from pathlib import Path

import pytest

from precision_hooks.compat.patching import Lifetime, Shared


def change(method, *args):
    """Returns what undoes it."""
    method(lifetime := Lifetime(), *args)
    return lifetime.close


intercept, intercept_on, listen, when_imported = (
    functools.partial(change, getattr(Lifetime, name))
    for name in ("intercept", "intercept_on", "listen", "when_imported")
)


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


def test_overlapping_patches_do_not_pile_up():
    class Child(Base):
        pass

    objects = [Child() for _ in range(2000)]
    undo = [intercept_on(one, "call", lambda proceed: proceed() + "!") for one in objects]
    assert objects[0].call() == "base!" and Child.call.__wrapped__ is Base.call
    for step in undo:
        step()
    assert "call" not in vars(Child)


def test_a_shared_hook_lasts_from_the_first_listener_to_the_last():
    log = []
    shared = Shared(lambda undo: (log.append("on"), undo.callback(log.append, "off")))
    first, second = listen(shared, "a"), listen(shared, "b")
    first()
    assert (log, shared.listeners) == (["on"], ("b",))
    second()
    assert log == ["on", "off"]


def test_an_action_waits_for_an_import(monkeypatch):
    Path("not_yet_imported.py").write_text("value = 3")
    monkeypatch.syspath_prepend(".")
    finders, seen = list(sys.meta_path), []
    for factor in (1, 2):
        when_imported("not_yet_imported", lambda module, factor=factor: seen.append(module.value * factor))
    when_imported("not_yet_imported", seen.append)()
    assert seen == []
    importlib.import_module("not_yet_imported")
    assert (seen, sys.meta_path) == ([3, 6], finders)
