"""From ops to modules: one cause for all equal layers, and the modules that a fix has to name."""

import math
import os
import re
from collections.abc import Iterable, Sequence

from ..facts import Named, Region, Site
from ..policy.formats import is_low_precision
from ..trace.op_table import DIVISIONS, LOGARITHMS, NORMS, Kind
from ..util.names import summarize
from .errors import ErrorGraph

_HIDES = 0.0125  # beyond this error in its input, an op's own jump may not stand out
_AS_LARGE = 0.25  # of the values at which an op lost its digits: from here on, its equals may too


def distinct(graph: ErrorGraph, numbers: Iterable[int]) -> dict[int, list[int]]:
    """The first op of each cause, with all its ops: those on one line in equal layers, or those that read one value."""
    causes: dict[int, list[int]] = {}
    firsts: dict[object, int] = {}
    for at in numbers:
        node = graph.nodes[at]
        keys = [(node.site.line, family(node.site.module)), node.sensitive or at]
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


def region(graph: ErrorGraph, stretch: list[int], at: int, equals: list[int]) -> Region | None:
    """For damage at one op of the stretch, and at its `equals`. None unless all ran below a guarded model's root."""
    found = [module for each in stretch if (module := graph.nodes[each].site.module) and module.name]
    if len(found) < len(stretch) or len({each.model for each in found}) > 1 or not graph.modules.is_guarded(found[0]):
        return None
    guarded = [module for module in graph.modules.names.values() if graph.modules.is_guarded(module)]
    known = {module.name for module in guarded if module.model == found[0].model}
    here, *others = (graph.nodes[each].site.module or found[0] for each in (at, *equals, *_also_at_risk(graph, at)))

    def in_each_layer(names: Iterable[str]) -> tuple[str, ...]:
        moved = (_moved(name, here.name, other.name) for other in (here, *others) for name in names)
        return tuple(name for name in dict.fromkeys(moved) if name in known and name)

    narrow = [
        module.name for module, each in zip(found, stretch, strict=True) if is_low_precision(graph.nodes[each].dtype)
    ]
    holder = ".".join(os.path.commonprefix([module.name.split(".") for module in found]))
    parts = [module.name for module in found]
    return Region(in_each_layer([holder]), in_each_layer(parts), tuple(m.name for m in guarded), in_each_layer(narrow))


def _also_at_risk(graph: ErrorGraph, at: int) -> list[int]:
    """The same op in later equal layers, where the damage that arrives may hide its own."""

    def size(each: int) -> float:
        """Of its inputs in float32, which the damage has not blown up."""
        readings = [graph.readings[parent] for parent in graph.parents(each) if graph.is_measured(parent)]
        return max((reading.size / math.sqrt(reading.values) for reading in readings), default=math.inf)

    node, modules = graph.nodes[at], set(map(id, modules_like(graph, [at])))
    later = [n.index for n in graph.nodes[at + 1 :] if id(n.site.module) in modules and n.name == node.name]
    needs_size = node.name not in DIVISIONS | LOGARITHMS  # the others lose digits only where values are large
    return [
        each
        for each in later
        if graph.nodes[each].site.line == node.site.line
        if not graph.is_finite(each)
        or (graph.error_before(each) > _HIDES and (not needs_size or size(each) >= _AS_LARGE * size(at)))
    ]


def _moved(name: str, here: str, there: str) -> str:
    """What lies to the module `there` as this one lies to `here`."""
    shared = len(os.path.commonprefix([name.split("."), here.split(".")]))
    return ".".join(there.split(".")[:shared] + name.split(".")[shared:])


def place_of(sites: Sequence[Site]) -> str:
    """For a table: their modules, or else the first one's model or line."""
    if names := [site.module.name for site in sites if site.module and site.module.name]:
        return summarize(names)
    module, line, _ = sites[0]
    return (module.model or "") if module else os.path.basename(line)


def family(module: Named | None) -> object:
    """What equal layers have in common: their classes, and their name but for the numbers."""
    return None if module is None else (module.model, re.sub(r"\d+", "#", module.name), frozenset(module.classes))


def _equals(graph: ErrorGraph, module: Named) -> list[Named]:
    others = (other for other in graph.modules.names.values() if other.classes == module.classes)
    return [other for other in others if family(other) == family(module)]


def _natural(module: Named) -> list[tuple[int, str]]:
    return [(len(part), part) if part.isdigit() else (0, part) for part in module.name.split(".")]
