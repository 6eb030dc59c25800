"""What an ATen op declares about its arguments."""

from typing import Any, NamedTuple


class Argument(NamedTuple):
    name: str
    is_written: bool


def arguments_of(function: Any) -> list[Argument]:
    return [
        Argument(each.name, each.alias_info is not None and each.alias_info.is_write)
        for each in function._schema.arguments
    ]
