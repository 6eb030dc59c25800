"""Which layers torchao can convert to fp8, converting them, and patterns for a set of them."""

import functools
import re
from collections.abc import Collection, Iterable
from importlib import import_module

from torch import nn

from ...compat.walk import places
from ...policy.fp8 import is_torchao_class, why_not_convertible
from ...util.names import count

_NUMBER = re.compile(r"(?<![^.])\d+(?![^.])")  # a whole part of a name


def why_no_torchao() -> str | None:
    try:
        import_module("torchao.float8.float8_linear")
    except Exception as error:  # one that was built for another torch raises all kinds
        is_missing = isinstance(error, ModuleNotFoundError) and (error.name or "").startswith("torchao")
        cause = "is not installed" if is_missing else f"does not import ({type(error).__name__}: {error})"
        return f"it needs torchao, which {cause}: pip install torchao"
    return None


def convertible(model: nn.Module) -> list[str]:
    """The model itself cannot be replaced, and a subclass would lose its own `forward`."""

    def is_plain(cls: type[nn.Module]) -> bool:
        return cls.forward is nn.Linear.forward or is_torchao_class(cls)

    layers = (place for place in places(model) if place.prefix and is_plain(type(place.module)))
    return [place.prefix[:-1] for place in layers if not why_not_convertible(place.module)]


def why_none_converts(model: nn.Module, working: Iterable[str]) -> str:
    """`working` are the modules that have FLOPs, from the one with the most."""
    modules = {place.prefix[:-1]: place.module for place in places(model)}
    advice = "torchao takes an nn.Linear inside the model whose two sizes are multiples of 16"
    layers = [name for name in working if name in modules and next(modules[name].parameters(False), None) is not None]
    reason = why_not_convertible(modules[layers[0]]) if layers else ""
    example = f" Of its {count(len(layers), 'layer')}, the largest is {layers[0] or 'the model'}: {reason}."
    return f"no layer that it calls can be converted; {advice}.{example if reason else ''}".removesuffix(".")


def convert_only(model: nn.Module, names: Collection[str]) -> None:
    """Convert these layers in torchao's default recipe. Others that the user has converted compute as plain ones."""
    modules = {place.prefix[:-1]: place.module for place in places(model)}
    for name, module in modules.items():
        if name in names:
            parent, _, key = name.rpartition(".")
            layer = import_module("torchao.float8.float8_linear").Float8Linear.from_float(module)
            setattr(modules[parent], key, layer)
        elif is_torchao_class(type(module)):
            vars(module)["forward"] = functools.partial(nn.Linear.forward, module)  # type: ignore[arg-type]


def patterns_for(names: Collection[str], everything: Iterable[str]) -> list[str]:
    """Regexes that match these names and no others, as few as equal layers allow."""
    kinds: dict[str, list[str]] = {}
    for name in everything if names else ():
        kinds.setdefault(_NUMBER.sub("#", name), []).append(name)
    regexes = []
    for equals in kinds.values():
        chosen = [name.split(".") for name in equals if name in names]
        if len(chosen) == len(equals) > 1:
            regexes.append(r"\.".join(r"\d+" if part.isdigit() else re.escape(part) for part in chosen[0]))
        elif chosen:
            ways = [_merged(chosen, at) for at in range(len(chosen[0]))]
            fewest = min(ways, key=len)
            regexes += fewest
    return [f"re:^{regex}$" for regex in regexes]


def _merged(names: list[list[str]], at: int) -> list[str]:
    """One regex for the names that differ only in this part."""
    groups: dict[tuple[str, ...], list[str]] = {}
    for parts in (list(map(re.escape, name)) for name in names):
        groups.setdefault((*parts[:at], *parts[at + 1 :]), []).append(parts[at])
    return [
        r"\.".join((*rest[:at], f"({'|'.join(ways)})" if len(ways) > 1 else ways[0], *rest[at:]))
        for rest, ways in groups.items()
    ]
