"""Modules that the code under way can name. The heap is never searched: it may hold an engine that is asleep."""

import inspect
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import islice
from types import FunctionType, MethodType, ModuleType
from typing import Any

from torch import nn

from .frames import compiled_frame, frames, local_values
from .walk import CHILDREN

_DEPTH = 3  # from a variable to a model, as in `self.models["actor"]` or `state.parts[0].model`
_MOST_ITEMS = 256  # of one container. A longer one holds data


def modules_in_scope() -> list[nn.Module]:
    """The outermost of those in the variables of this thread's calls, and in what those variables hold."""
    tables = {id(frame.f_globals): frame.f_globals for frame in frames()}
    variables = [value for frame in frames() for value in local_values(frame).values()]
    variables += [value for table in tables.values() for value in list(table.values())]
    return _outermost(_modules_in(variables))


def modules_of_compiled_call() -> list[nn.Module]:
    """No hook hears the modules that a compiled function calls. These are the ones that it is given, or names."""
    frame = compiled_frame()
    call = local_values(frame) if frame else {}
    function, given = call.get("fn"), [call.get("args"), call.get("kwargs")]
    with suppress(TypeError, ValueError):  # it is no plain function, or has an empty cell
        named = inspect.getclosurevars(inspect.unwrap(function))  # type: ignore[arg-type]
        given += [*named.nonlocals.values(), *named.globals.values()]
    return _outermost(_modules_in([function, *given]))


def _modules_in(variables: list[Any]) -> list[nn.Module]:
    """This runs none of the user's code, as a property or a proxy's `__class__` would."""
    found: dict[int, nn.Module] = {}
    seen: set[int] = set()
    for _ in range(_DEPTH + 1):
        parts: list[Any] = []
        for value in variables:
            if id(value) in seen:
                continue
            seen.add(id(value))
            if not issubclass(type(value), nn.Module):
                parts += islice(_parts_of(value), _MOST_ITEMS)
            elif CHILDREN in vars(value):  # or else it is still being built
                found[id(value)] = value
        variables = parts
    return list(found.values())


def _parts_of(value: Any) -> Iterable[Any]:
    cls = type(value)
    if issubclass(cls, dict):
        return dict.values(value)
    if issubclass(cls, list | tuple):
        return list.__iter__(value) if issubclass(cls, list) else tuple.__iter__(value)
    if cls is MethodType:
        return [value.__self__]
    if cls is FunctionType:
        return _closure_of(value)
    if issubclass(cls, type | ModuleType) or not cls.__dictoffset__:
        return ()
    try:
        return object.__getattribute__(value, "__dict__").values()  # type: ignore[no-any-return]
    except Exception:  # an extension type or a proxy has put something else there
        return ()


def _closure_of(function: FunctionType) -> Iterator[Any]:
    for cell in function.__closure__ or ():
        with suppress(ValueError):  # an empty one
            yield cell.cell_contents


def _outermost(modules: list[nn.Module]) -> list[nn.Module]:
    inner = {id(each) for module in modules for each in module.modules() if each is not module}
    return [module for module in modules if id(module) not in inner]
