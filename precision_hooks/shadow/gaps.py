"""The one account of where a value went on without its shadow, and of which figures rest on such a place."""

from collections.abc import Collection, Iterator

from ..facts import Site
from ..policy.precision import HALF
from ..trace.graph import UNTRACED
from ..trace.op import Node, Phase
from ..trace.op_table import Kind, users_name
from ..util.names import summarize
from .engine import Gap, Measured, Shadow

PAST_A_COLLECTIVE = "past a collective, the figures are this rank's part of the error"
_MOST_KERNELS = 4


class Gaps:
    def __init__(self, shadow: Shadow, numbers: list[float]) -> None:
        self._shadow, self._nodes = shadow, shadow.graph.nodes
        self._own = {at: each for at, each in shadow.measured.items() if each.gap}
        for at, flag in shadow.overwritten:
            if numbers[flag][0]:
                self._own[at] = Measured(
                    gap=Gap.KERNEL, reason="has its result overwritten by a kernel that shows no op"
                )
        self._upstream: list[frozenset[Gap]] = []
        unknown_from = shadow.unknown_from[0] if shadow.unknown_from else len(self._nodes)
        for node in self._nodes:
            has_error = node.dtype in HALF or any(at in shadow.measured for at in node.parents)
            if node.kind is Kind.UNSEEN and has_error and node.index not in shadow.measured:
                self._own[node.index] = (
                    Measured(gap=Gap.KERNEL, reason="shows no op")
                    if node.name != UNTRACED
                    else Measured(gap=Gap.FIGURES, reason="comes in")
                )
            gap = Gap.KERNEL if node.index >= unknown_from else self._own.get(node.index, Measured()).gap
            inherited = (self._upstream[at] for at in node.parents if node.kind is not Kind.BLANK)
            self._upstream.append(frozenset([gap] if gap else ()).union(*inherited))

    def is_lower_bound(self, at: int | None) -> bool:
        """Whether some of this op's error was lost on the way. The other ranks' part does not count."""
        if at is None:
            return self._shadow.unknown_from is not None
        return bool(self._upstream[at] - {Gap.RANKS})

    def is_whole(self, at: int | None) -> bool:
        return not self.is_lower_bound(at) and (at is None or not self._upstream[at])

    def share_shadowed(self, ops: Collection[int]) -> float | None:
        """Of these ops, less those that had nothing to round."""
        gaps = [self._own.get(at, Measured()).gap for at in ops if at in self._own or at in self._shadow.measured]
        gaps = [gap for gap in gaps if gap is not Gap.RANKS]
        return sum(gap in (None, Gap.FIGURES) for gap in gaps) / len(gaps) if gaps else None

    def describe(self, ops: Collection[int], *, for_figures: bool) -> Iterator[str]:
        """For `not_checked`. A gap that hides no fault counts only where there are figures."""
        wanted = (Gap.KERNEL, Gap.FIGURES) if for_figures else (Gap.KERNEL,)
        places: dict[str, list[Site]] = {}
        own = [(self._nodes[at], each) for at, each in sorted(self._own.items()) if at in ops]
        for node, measured in own:
            if measured.gap in wanted:
                places.setdefault(f"{_name(node)} {measured.reason}", []).append(node.site)
        if (unknown := self._shadow.unknown_from) and unknown[2]:
            places[unknown[2]] = [unknown[1]]
        if places:
            named = [f"{what}{_where(sites)}" for what, sites in list(places.items())[:_MOST_KERNELS]]
            more = [f"{len(places) - len(named)} more"] * (len(places) > len(named))
            yield f"the float32 shadow is lost where {', and where '.join(named + more)}"
        if for_figures and any(measured.gap is Gap.RANKS for _, measured in own):
            yield PAST_A_COLLECTIVE


def _name(node: Node) -> str:
    is_backward = node.phase is Phase.BACKWARD and "backward" not in node.name.lower()
    return users_name(node.name) + ", in the backward pass," * is_backward


def _where(sites: list[Site]) -> str:
    names = [site.module.name or site.module.model or "" for site in sites if site.module]
    return f" (in {summarize(names, 120)})" if names else f" (at {sites[0].line})" if sites[0].line else ""
