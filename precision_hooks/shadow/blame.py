"""From ops to modules: one cause for all equal layers, and the modules that a fix has to name."""

import os
import re
from collections.abc import Iterable

from ..facts import Named, Region
from ..trace.op_table import NORMS, Kind
from .errors import ErrorGraph


def distinct(graph: ErrorGraph, numbers: Iterable[int]) -> dict[int, list[int]]:
    """The first op of each cause, with all its ops: those on one line in equal layers, or those that read one value."""
    causes: dict[int, list[int]] = {}
    firsts: dict[object, int] = {}
    for at in numbers:
        node = graph.nodes[at]
        keys = [(node.site.line, _family(node.site.module)), node.sensitive or at]
        first = next((firsts[key] for key in keys if key in firsts), at)
        causes.setdefault(first, []).append(at)
        firsts |= dict.fromkeys(keys, first)
    return causes


def modules_like(graph: ErrorGraph, numbers: Iterable[int]) -> tuple[Named, ...]:
    """These ops' modules, and their equals in other layers, where the error that arrives may have hidden the jump."""
    found: dict[int, Named] = {}
    for node in (graph.nodes[at] for at in numbers):
        if (module := node.site.module) is not None and id(module) not in found:
            is_stock = node.kind is Kind.MATMUL or node.name in NORMS  # the Linears of one Sequential are no equals
            equals = [module] if is_stock and module.name[-1:].isdigit() else _equals(graph, module)
            found |= {id(each): each for each in equals}
    return tuple(sorted(found.values(), key=_natural))


def region(graph: ErrorGraph, stretch: list[int], equals: list[int]) -> Region | None:
    """None unless the whole stretch of ops ran in modules of one guarded model, below its root."""
    found = [module for at in stretch if (module := graph.nodes[at].site.module) and module.name]
    if len(found) < len(stretch) or len({each.model for each in found}) > 1 or not graph.modules.is_guarded(found[0]):
        return None
    guarded = [module for module in graph.modules.names.values() if graph.modules.is_guarded(module)]
    parts = whole = modules_like(graph, [*stretch, *equals])
    if len({each.name for each in found}) > 1:
        shared = ".".join(os.path.commonprefix([module.name.split(".") for module in found]))
        holders = (each for each in guarded if shared and (each.model, each.name) == (found[0].model, shared))
        whole = tuple(other for holder in holders for other in _equals(graph, holder))
    return Region(*(tuple(module.name for module in modules) for modules in (whole, parts, guarded)))


def _family(module: Named | None) -> object:
    """What equal layers have in common: their classes, and their name but for the numbers."""
    return None if module is None else (module.model, re.sub(r"\d+", "#", module.name), frozenset(module.classes))


def _equals(graph: ErrorGraph, module: Named) -> list[Named]:
    others = (other for other in graph.modules.names.values() if other.classes == module.classes)
    return [other for other in others if _family(other) == _family(module)]


def _natural(module: Named) -> list[tuple[int, str]]:
    return [(len(part), part) if part.isdigit() else (0, part) for part in module.name.split(".")]
