"""Cast a call's arguments and its result, so that what the callee writes still reaches the caller.

The callee gets the caller's own lists, dicts and dataclasses, with cast copies swapped in for the length of the call.
"""

import copy
import dataclasses
from collections import UserDict, UserList, deque
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import torch

from ..compat.tensors import is_written

CASTABLE = (torch.bfloat16, torch.float16, torch.float32)  # a boundary leaves 8 and 64 bits alone
_SCALARS = (type(None), bool, int, float, str)
_IS_OLD_DYNAMO = torch.__version__ < "2.13"
_CONTAINERS = (tuple, list, dict, deque, UserDict, UserList, SimpleNamespace)


class CastArguments:
    """One call's arguments. Tensors without dimensions are never cast down, so that a loss keeps its precision."""

    def __init__(self, args: tuple[Any, ...], kwargs: dict[str, Any], dtype: torch.dtype, *, scalars: bool) -> None:
        """With `scalars`, tensors without dimensions are cast too."""
        self.has_other_objects = False  # such as a cache, which may hold tensors that were not cast
        self._dtype, self._scalars = dtype, scalars
        self._given = _Memo()  # what the caller gave, to what the callee gets
        self._originals = _Memo()  # and the way back
        self._copies: list[tuple[torch.Tensor, torch.Tensor]] = []
        self._containers: list[Any] = []
        self.args = [self._cast(value) for value in args]
        self.kwargs = {key: self._cast(value) for key, value in kwargs.items()}

    def finish(self, result: Any, dtype: torch.dtype | None) -> Any:
        """Hand the callee's writes to the caller. New tensors, in containers and in the result, are cast to `dtype`."""
        for original, cast in self._copies:
            _write_back(original, cast)
        done = _Memo()

        def stored(value: Any) -> Any:
            original = None if isinstance(value, _SCALARS) else self._originals.get(value)
            return self._returned(value, dtype, done) if original is None else original

        for container in self._containers:
            _map(stored, container, in_place=True)
        return self._returned(result, dtype, done)

    def came_in(self) -> torch.dtype | None:
        """The dtype of the first tensor that had to be cast."""
        return self._copies[0][0].dtype if self._copies else None

    def _returned(self, value: Any, dtype: torch.dtype | None, done: "_Memo") -> Any:
        if isinstance(value, torch.Tensor):
            original = self._originals.get(value)
            if original is not None and original.dtype == dtype:
                return original
            if dtype is None or value.dtype not in CASTABLE or not value.dim():
                return value
        elif not _is_container(value) or any(_is(value, given) for given in self._containers):
            return value
        if (new := done.get(value)) is None:
            done.put(value, value)  # in case it holds itself
            if isinstance(value, torch.Tensor):
                new = value.to(dtype)
            else:
                new = _map(lambda item: self._returned(item, dtype, done), value, in_place=False)
            done.put(value, new)
        return new

    def _cast(self, value: Any) -> Any:
        is_tensor = isinstance(value, torch.Tensor)
        if not is_tensor and not _is_container(value):
            if not isinstance(value, _SCALARS) and hasattr(value, "__dict__"):
                self.has_other_objects = True
            return value
        if (known := self._given.get(value)) is not None:
            return known
        cast = value
        if not is_tensor:
            if not isinstance(value, tuple):
                self._given.put(value, value)  # in case it holds itself
                self._containers.append(value)
            cast = _map(self._cast, value, in_place=True)
        elif value.dtype in CASTABLE and value.dtype != self._dtype and (self._scalars or value.dim()):
            cast = _versioned_copy(value, self._dtype)
            self._copies.append((value, cast))
        self._given.put(value, cast)
        self._originals.put(cast, value)
        return cast


class _Memo:
    """A mapping by identity. Dynamo cannot take the `id` of most objects, so compiled code searches a list."""

    def __init__(self) -> None:
        self._pairs: dict[int, tuple[Any, Any]] = {}
        self._is_traced = torch.compiler.is_compiling()

    def put(self, key: Any, value: Any) -> None:
        self._pairs[len(self._pairs) if self._is_traced else id(key)] = (key, value)

    def get(self, key: Any) -> Any:
        if not self._is_traced:
            return self._pairs.get(id(key), (None, None))[1]
        found = [value for other, value in self._pairs.values() if type(other) is type(key) and _is(other, key)]
        return found[-1] if found else None


def _is(one: Any, other: Any) -> bool:
    """An older dynamo refuses `is` on lists, or takes it for `==`. Calling them different costs a second walk."""
    if _IS_OLD_DYNAMO and torch.compiler.is_compiling() and isinstance(one, (list, tuple, deque)):
        return False
    return one is other


def _is_container(value: Any) -> bool:
    if isinstance(value, (*_SCALARS, torch.nn.Module, type)):
        return False
    # An older dynamo cannot ask a class. Elsewhere, asking the instance could run its `__getattr__`.
    asked = value if _IS_OLD_DYNAMO and torch.compiler.is_compiling() else type(value)
    return isinstance(value, _CONTAINERS) or hasattr(asked, "__dataclass_fields__")


def _map(function: Callable[[Any], Any], container: Any, *, in_place: bool) -> Any:
    """Apply `function` to a container's items and attributes. If that changes none, the container itself comes back.

    Writing goes through the base classes, since a subclass may forbid it or may count it as the model's own.
    """
    if isinstance(container, tuple):
        values = [function(item) for item in container]
        if not any(_differs(new, old) for new, old in zip(values, container, strict=True)):
            return container
        return _tuple_like(container, values)
    changes = []
    for write, key, old in _contents(container):
        if _differs(new := function(old), old):
            changes.append((write, key, new))
    target = copy.copy(container) if changes and not in_place else container
    for write, key, new in changes:
        write(target, key, new)
    return target


def _differs(new: Any, old: Any) -> bool:
    return (isinstance(old, torch.Tensor) or _is_container(old)) and not _is(new, old)


def _contents(container: Any) -> list[tuple[Callable[..., None], Any, Any]]:
    """Each item and attribute: the function that writes it, its key and its value."""
    found: list[tuple[Callable[..., None], Any, Any]] = []
    if isinstance(container, dict):
        found += [(_set_item, key, value) for key, value in container.items()]
    elif isinstance(container, (list, deque)):
        found += [(_set_item, index, value) for index, value in enumerate(container)]
    if type(container) in (list, dict, deque):
        return found
    if hasattr(container, "__dict__"):
        names = list(container.__dict__)
    else:
        names = [field.name for field in dataclasses.fields(container)] if dataclasses.is_dataclass(container) else []
    return found + [(_set_attribute, name, getattr(container, name, None)) for name in names]


def _set_item(container: Any, key: Any, value: Any) -> None:
    if type(container) in (list, dict) or isinstance(container, deque):
        container[key] = value
    elif isinstance(container, dict):
        dict.__setitem__(container, key, value)
    else:
        list.__setitem__(container, key, value)


def _set_attribute(container: Any, name: str, value: Any) -> None:
    object.__setattr__(container, name, value)


def _tuple_like(like: tuple[Any, ...], values: list[Any]) -> tuple[Any, ...]:
    cls: Any = type(like)
    if cls is tuple or hasattr(cls, "n_fields"):  # the second is what ops such as `max` return
        return cls(values)  # type: ignore[no-any-return]
    made: tuple[Any, ...] = cls._make(values) if hasattr(cls, "_make") else tuple.__new__(cls, values)
    if getattr(like, "__dict__", None):
        vars(made).update(vars(like))
    return made


# Dynamo cannot branch on a tensor's version. It puts these two in its graph unread, and the backend runs them.


@torch.compiler.allow_in_graph  # type: ignore[untyped-decorator]
def _versioned_copy(tensor: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """A tensor that is made in inference mode would not count the writes to it."""
    if not torch.is_inference_mode_enabled():
        return tensor.to(dtype)
    with torch.inference_mode(False), torch.no_grad():
        return tensor.to(dtype)


@torch.compiler.allow_in_graph  # type: ignore[untyped-decorator]
def _write_back(original: torch.Tensor, cast: torch.Tensor) -> None:
    if is_written(cast):
        is_weight = original.is_leaf and original.requires_grad  # it can only have been written under `no_grad`
        with torch.set_grad_enabled(torch.is_grad_enabled() and not is_weight):
            original.copy_(cast)
