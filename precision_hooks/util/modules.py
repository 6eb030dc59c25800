"""Python's modules and code objects."""

import pkgutil
from collections.abc import Iterator
from importlib import import_module
from types import CodeType, ModuleType


def import_all(package: str) -> list[ModuleType]:
    """So that nobody keeps a list of a package's parts."""
    return [import_module(f"{package}.{found.name}") for found in pkgutil.iter_modules(import_module(package).__path__)]


def names_in_code(code: CodeType) -> Iterator[str]:
    """The globals, attributes and imports that the code mentions, with those of the functions inside it."""
    yield from code.co_names
    for inner in code.co_consts:
        if isinstance(inner, CodeType):
            yield from names_in_code(inner)
