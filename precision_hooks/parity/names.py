"""Which of the candidate's modules is which of the reference's."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from torch import nn

from ..compat.walk import places, unwrap

Renames = Sequence[tuple[re.Pattern[str], str]]


def find_roots(called: Sequence[nn.Module], holders: Sequence[nn.Module]) -> list[nn.Module]:
    """The outermost of the called modules. Where a function calls parts of a model one by one, that model."""
    inner = {child for module in called for child in module.modules() if child is not module}
    roots = [module for module in called if module not in inner]
    for holder in holders:
        held = set(roots) & set(holder.modules())
        if len(held) > 1:
            smallest = [each for each in holder.modules() if held <= set(each.modules())][-1]
            if isinstance(smallest, nn.ModuleList | nn.ModuleDict):
                smallest = next((each for each in holder.modules() if smallest in each.children()), smallest)
            roots = [smallest, *(root for root in roots if root not in held)]
    return roots


def rename(name: str, renames: Renames) -> str:
    for pattern, replacement in renames:
        name = pattern.sub(replacement, name)
    return name


@dataclass(frozen=True)
class ModuleNames:
    """A candidate's module that has a counterpart goes by the reference's name."""

    reference: dict[nn.Module, str]
    candidate: dict[nn.Module, str]  # of those that have a counterpart
    candidates_own: dict[nn.Module, str]
    counterparts: dict[nn.Module, nn.Module]  # of the reference's modules

    @classmethod
    def match(cls, reference: Sequence[nn.Module], candidate: Sequence[nn.Module], renames: Renames) -> "ModuleNames":
        labels = _labels(reference)
        ours = _names(reference, labels)
        theirs = _names(candidate, labels if len(candidate) == len(reference) else _labels(candidate))
        counterparts = {module: module for module in ours if module in theirs}
        wanted = {rename(name, renames): module for module, name in ours.items()}
        offered = {name: module for module, name in theirs.items()}
        taken = set(counterparts)
        for module, other in _best_match(wanted, offered):
            if module not in counterparts and other not in taken:
                counterparts[module] = other
        return cls(ours, {other: ours[module] for module, other in counterparts.items()}, theirs, counterparts)


def _by_size(roots: Sequence[nn.Module]) -> list[nn.Module]:
    """The largest is the model. The others, such as a loss, stay in the order of their calls."""
    largest = max(roots, key=lambda root: sum(each.numel() for each in root.parameters()), default=None)
    return sorted(roots, key=lambda root: root is not largest)


def _labels(roots: Sequence[nn.Module]) -> list[str]:
    kinds = [type(unwrap(root)).__name__ for root in _by_size(roots)]
    labels = [f"<{kind} {at}>" if kinds.count(kind) > 1 else f"<{kind}>" for at, kind in enumerate(kinds)]
    return ["", *labels[1:]]


def _names(roots: Sequence[nn.Module], labels: Sequence[str]) -> dict[nn.Module, str]:
    names: dict[nn.Module, str] = {}
    for root, label in zip(_by_size(roots), labels, strict=False):
        for place in places(root):
            names.setdefault(unwrap(place.module), f"{label}.{place.prefix}".strip("."))
    return names


def _best_match(ours: Mapping[str, nn.Module], theirs: Mapping[str, nn.Module]) -> list[tuple[nn.Module, nn.Module]]:
    """Either side may be inside a wrapper, such as PEFT's or a LightningModule."""
    options = [(ours, inner) for inner in _main_parts(theirs)] + [(inner, theirs) for inner in _main_parts(ours)]
    matches = [[(module, other[name]) for name, module in one.items() if name in other] for one, other in options]
    return max(matches, key=lambda pairs: (len(pairs), sum(type(one) is type(other) for one, other in pairs)))


def _main_parts(modules: Mapping[str, nn.Module]) -> list[Mapping[str, nn.Module]]:
    """The whole tree, and each subtree that has a third of it, with names from there."""
    parts = [modules]
    for name, module in modules.items():
        if name and 3 * sum(1 for _ in module.modules()) >= len(modules):
            inside = {key: each for key, each in modules.items() if f"{key}.".startswith(f"{name}.")}
            parts.append({key[len(name) + 1 :]: each for key, each in inside.items()})
    return parts
