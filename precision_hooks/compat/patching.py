"""Temporary changes to other libraries. They come off in any order, and never pile up."""

import functools
import sys
import weakref
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from importlib.abc import MetaPathFinder
from types import ModuleType
from typing import Any, Generic, TypeVar

Undo = Callable[[], None]
_Listener = TypeVar("_Listener")
_INHERITED = object()


@dataclass
class _Patch:
    """The one wrapper on an attribute. A layer is a function to call through, and the object that it is for."""

    replaced: object
    layers: tuple[tuple[Callable[..., Any], Any], ...] = ()


_patches: "weakref.WeakKeyDictionary[Any, _Patch]" = weakref.WeakKeyDictionary()


def intercept(owner: object, name: str, around: Callable[..., Any], *, only: object = None) -> Undo:
    """Route calls of a class's method or a module's function through `around(proceed, *args, **kwargs)`.

    If someone else wraps the attribute after us, undoing leaves our wrapper in place as a plain pass-through.
    """
    patch = _patches.get(getattr(owner, name)) if name in vars(owner) else None
    patch = patch or _wrap(owner, name)
    layer = (around, None if only is None else weakref.ref(only))
    patch.layers += (layer,)

    def undo() -> None:
        patch.layers = tuple(other for other in patch.layers if other is not layer)
        while (top := vars(owner).get(name)) in _patches and not _patches[top].layers:
            replaced = _patches[top].replaced
            delattr(owner, name) if replaced is _INHERITED else setattr(owner, name, replaced)

    return undo


def intercept_on(target: object, name: str, around: Callable[..., Any]) -> Undo:
    """Like `intercept`, for one object, with `proceed` bound. The patch is on its class, so that it still pickles."""

    def bind(proceed: Callable[..., Any], self: object, /, *args: Any, **kwargs: Any) -> Any:
        return around(functools.partial(proceed, self), *args, **kwargs)

    return intercept(type(target), name, bind, only=target)


def _wrap(owner: object, name: str) -> _Patch:
    original, patch = getattr(owner, name), _Patch(vars(owner).get(name, _INHERITED))

    @functools.wraps(original)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        call = original
        for around, target in patch.layers:
            if target is None or target() is args[0]:
                call = functools.partial(around, call)
        return call(*args, **kwargs)

    _patches[wrapper] = patch
    setattr(owner, name, wrapper)
    return patch


class Shared(Generic[_Listener]):
    """A process-wide change that any number of listeners share: made for the first, and undone after the last.

    `install` makes it, and pushes on the stack what undoes it.
    """

    def __init__(self, install: Callable[[ExitStack], object]) -> None:
        self.listeners: tuple[_Listener, ...] = ()
        self._install, self._installed = install, ExitStack()

    def add(self, listener: _Listener) -> Undo:
        if not self.listeners:
            try:
                self._install(self._installed)
            except BaseException:
                self._installed.close()
                raise
        self.listeners += (listener,)
        return functools.partial(self.remove, listener)

    def remove(self, listener: _Listener) -> None:
        self.listeners = tuple(other for other in self.listeners if other is not listener)
        if not self.listeners:
            self._installed.close()


def when_imported(name: str, action: Callable[[ModuleType], object]) -> Undo:
    """Call `action` with a module: now if the program has imported it, or else as soon as it does."""
    finder = _AfterImport(name, action)
    action(sys.modules[name]) if name in sys.modules else sys.meta_path.insert(0, finder)
    return lambda: sys.meta_path.remove(finder) if finder in sys.meta_path else None


@dataclass(eq=False)
class _AfterImport(MetaPathFinder):
    name: str
    action: Callable[[ModuleType], object]

    def find_spec(self, name: str, path: Any, target: Any = None) -> Any:
        later = sys.meta_path[sys.meta_path.index(self) + 1 :] if name == self.name else ()
        spec: Any = next(filter(None, (finder.find_spec(name, path, target) for finder in later)), None)
        if spec is not None:
            execute = spec.loader.exec_module

            def execute_and_act(module: ModuleType) -> None:
                execute(module)
                if self in sys.meta_path:
                    sys.meta_path.remove(self)
                    self.action(module)

            spec.loader.exec_module = execute_and_act
        return spec
