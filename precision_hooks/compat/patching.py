"""Temporary changes to other libraries, and who owns them. They come off in any order, and never pile up."""

import functools
import os
import sys
import threading
import weakref
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from importlib.abc import MetaPathFinder
from types import FunctionType, ModuleType
from typing import Any, Generic, TypeVar

from .finalizers import Finalizer

_Listener = TypeVar("_Listener")
_INHERITED = object()
LOCK = threading.RLock()  # patches are the process's, and any thread may make or remove them
if hasattr(os, "register_at_fork"):  # a child must not inherit it in the hands of a thread that it does not have
    os.register_at_fork(before=LOCK.acquire, after_in_parent=LOCK.release, after_in_child=LOCK.release)


@dataclass
class _Patch:
    """The one wrapper on an attribute. A layer is a function to call through, and the object that it is for."""

    replaced: object
    layers: tuple[tuple[Callable[..., Any], Any], ...] = ()


_patches: "weakref.WeakKeyDictionary[Any, _Patch]" = weakref.WeakKeyDictionary()


class Lifetime(ExitStack):
    """Owns changes to the process until it is closed. Each change to another library needs its line in patch_list.py.

    Ctrl-C can strike between any two lines. So an undo is registered before its change is made, and is safe to repeat.
    """

    def on_close(self, undo: Callable[..., object], *args: Any) -> None:
        for _ in range(2):  # the first call may be the one that is interrupted
            self.callback(undo, *args)

    def child(self) -> "Lifetime":
        """One that may end earlier, and be used again."""
        child = Lifetime()
        self.on_close(child.close)
        return child

    def intercept(self, owner: object, name: str, around: Callable[..., Any], *, only: object = None) -> None:
        """Route calls of a class's method or a module's function through `around(proceed, *args, **kwargs)`.

        If someone else wraps the attribute after us, our wrapper stays in place as a plain pass-through.
        """
        with LOCK:
            wrapper = getattr(owner, name)
            if name not in vars(owner) or wrapper not in _patches:
                wrapper = _wrap(wrapper, _Patch(vars(owner).get(name, _INHERITED)))
            patch, layer = _patches[wrapper], (around, None if only is None else weakref.ref(only))
            self.on_close(_remove_layer, owner, name, patch, layer)
            patch.layers += (layer,)
            setattr(owner, name, wrapper)

    def intercept_on(self, target: object, name: str, around: Callable[..., Any]) -> None:
        """The same for one object, with `proceed` bound. The patch is on its class, so that it still pickles."""

        def bind(proceed: Callable[..., Any], self: object, /, *args: Any, **kwargs: Any) -> Any:
            return around(functools.partial(proceed, self), *args, **kwargs)

        self.intercept(type(target), name, bind, only=target)

    def insert(self, table: dict[Any, Any], key: object, value: object) -> None:
        self.on_close(table.pop, key, None)
        table[key] = value

    def listen(self, shared: "Shared[Any]", listener: object) -> None:
        self.on_close(shared.remove, listener)
        shared.add(listener)

    def when_imported(self, name: str, action: Callable[[ModuleType], object]) -> None:
        """Call `action` with a module: now if the program has imported it, or else as soon as it does."""
        if name in sys.modules:
            action(sys.modules[name])
        else:
            finder = _AfterImport(name, action)
            self.on_close(lambda: finder in sys.meta_path and sys.meta_path.remove(finder))  # type: ignore[func-returns-value]
            sys.meta_path.insert(0, finder)


PROCESS = Lifetime()  # never closed


def _wrap(original: Callable[..., Any], patch: _Patch) -> Callable[..., Any]:
    @functools.wraps(original)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        layers = patch.layers
        if len(layers) == 1 and layers[0][1] is None:  # the usual case, and some run at every step
            return layers[0][0](original, *args, **kwargs)
        call = original
        for around, target in layers:
            if target is None or target() is args[0]:
                call = functools.partial(around, call)
        return call(*args, **kwargs)

    _patches[wrapper] = patch
    return wrapper


def is_wrapper(value: object) -> bool:
    """Whether `intercept` made it, and it is still at work."""
    return isinstance(value, FunctionType) and value in _patches and bool(_patches[value].layers)


def _remove_layer(owner: object, name: str, patch: _Patch, layer: object) -> None:
    with LOCK:
        patch.layers = tuple(other for other in patch.layers if other is not layer)
        while (top := vars(owner).get(name)) in _patches and not _patches[top].layers:
            if _patches[top].replaced is _INHERITED:
                delattr(owner, name)
            else:
                setattr(owner, name, _patches[top].replaced)


class Shared(Generic[_Listener]):
    """A process-wide change that any number of listeners share: `install` makes it for the first of them."""

    def __init__(self, install: Callable[[Lifetime], object]) -> None:
        self.listeners: tuple[_Listener, ...] = ()
        self._install, self._installed = install, Lifetime()

    def add(self, listener: _Listener) -> None:
        with LOCK:
            if not self.listeners:
                try:
                    self._install(self._installed)
                except BaseException:
                    self._installed.close()
                    raise
            self.listeners += (listener,)

    def remove(self, listener: _Listener) -> None:
        with LOCK:
            self.listeners = tuple(other for other in self.listeners if other is not listener)
            if not self.listeners:
                self._installed.close()

    def keep_for(self, owner: object, listener: object = None) -> Callable[[], object]:
        """Keep the change until `owner` is freed, or the result is called."""
        lifetime = Lifetime()
        lifetime.listen(self, listener or lifetime)
        return Finalizer(owner, lifetime.close)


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
