"""The one account of where a value went on without its shadow, and of which figures rest on such a place."""

from collections.abc import Collection, Iterator, Sequence

from ..facts import Site
from ..policy.formats import is_low_precision
from ..shadow.engine import Gap, Measured
from ..shadow.recording import Recording
from ..trace.graph import UNTRACED
from ..trace.op import Node, Phase
from ..trace.op_table import COMPILED_OUTPUT, Kind, users_name
from ..util.names import summarize

PAST_A_COLLECTIVE = "past a collective, the figures are this rank's part of the error"
_MOST_KERNELS = 4
_UNSEEN = Measured(gap=Gap.KERNEL, reason="shows no op")
_MAY_ROUND = Measured(gap=Gap.FIGURES, reason="may round out of sight")
_UNTRACED = Measured(gap=Gap.FIGURES, reason="comes in")


class Gaps:
    def __init__(self, recording: Recording) -> None:
        self._nodes, self._measured = recording.graph.nodes, recording.measured
        self._unknown_from, self._is_full = recording.unknown_from, recording.is_full
        self._own = {at: each for at, each in self._measured.items() if each.gap}
        self._upstream: list[frozenset[Gap]] = []
        for node in self._nodes:
            if node.kind is Kind.UNSEEN and node.index not in self._measured and self._has_error(node):
                self._own[node.index] = _UNTRACED if node.name == UNTRACED else _UNSEEN
            elif node.kind in (Kind.UNSEEN, Kind.FOREIGN) and self._may_round_unseen(node):
                self._own[node.index] = _MAY_ROUND
            inherited = (self._upstream[at] for at in node.parents if node.kind is not Kind.BLANK)
            self._upstream.append(self._begins_at(node.index).union(*inherited))

    def is_lower_bound(self, at: int | None) -> bool:
        """Whether some of this op's error was lost on the way. The other ranks' part does not count."""
        if at is None:
            return self._unknown_from is not None
        return bool(self._upstream[at] - {Gap.RANKS})

    def is_lost(self, at: int | None) -> bool:
        """Whether a whole shadow was lost on the way, so that what is left of the error says little."""
        return at is None or not self._upstream[at].isdisjoint((Gap.KERNEL, Gap.SIZE))

    def share_shadowed(self, ops: Collection[int]) -> float | None:
        """Of these ops, less those that had nothing to round."""
        ops = [at for at in ops if at in self._measured or self._own.get(at, _MAY_ROUND) is not _MAY_ROUND]
        gaps = [self._own[at].gap if at in self._own else None for at in ops]
        gaps = [gap for gap in gaps if gap is not Gap.RANKS]
        return sum(gap in (None, Gap.FIGURES) for gap in gaps) / len(gaps) if gaps else None

    def lost_shadows(self, ops: Collection[int]) -> Iterator[str]:
        """For `not_checked`: where, among these ops, a fault could hide."""
        lost = _places(self._among(ops), (Gap.KERNEL, Gap.SIZE))
        if self._unknown_from:
            _, site, reason = self._unknown_from
            if reason:
                lost[reason] = [site]
        if lost:
            yield f"the float32 shadow is lost where {_listed(lost)}"

    def lost_errors(self, ops: Collection[int]) -> Iterator[str]:
        """For `not_checked`: where no fault can hide, but some of the error does."""
        own = self._among(ops)
        if reduced := _places(own, (Gap.FIGURES,)):
            yield f"the errors are lower bounds from where {_listed(reduced)}"
        if any(measured.gap is Gap.RANKS for _, measured in own):
            yield PAST_A_COLLECTIVE

    def _among(self, ops: Collection[int]) -> list[tuple[Node, Measured]]:
        return [(self._nodes[at], each) for at, each in sorted(self._own.items()) if at in ops]

    def _has_error(self, node: Node) -> bool:
        if node.name.startswith("CompiledFunctionBackward") and self._measured:
            return True  # it also reads what the forward pass saved, which its parents do not show
        return is_low_precision(node.dtype) or any(at in self._measured for at in node.parents)

    def _may_round_unseen(self, node: Node) -> bool:
        """Float32 goes in and comes out, but what happens between is not known."""
        is_computed = node.is_activation or node.kind is Kind.FOREIGN or node.name == COMPILED_OUTPUT.name
        is_ours_to_judge = node.phase is Phase.FORWARD and node.dtype.is_floating_point and node.name != UNTRACED
        return self._is_full and is_computed and is_ours_to_judge and node.index not in self._measured

    def _begins_at(self, at: int) -> frozenset[Gap]:
        if self._unknown_from and at >= self._unknown_from[0]:
            return frozenset([Gap.KERNEL])
        gap = self._own[at].gap if at in self._own else None
        return frozenset([gap] if gap else [])


def _places(own: Sequence[tuple[Node, Measured]], gaps: Collection[Gap]) -> dict[str, list[Site]]:
    """By what happens there."""
    places: dict[str, list[Site]] = {}
    for node, measured in own:
        if measured.gap in gaps:
            places.setdefault(f"{_name(node)} {measured.reason}", []).append(node.site)
    return places


def _listed(places: dict[str, list[Site]]) -> str:
    named = [f"{what}{in_brackets(sites)}" for what, sites in list(places.items())[:_MOST_KERNELS]]
    if len(places) > len(named):
        named.append(f"{len(places) - len(named)} more")
    return ", and where ".join(named)


def _name(node: Node) -> str:
    if node.phase is Phase.BACKWARD and "backward" not in node.name.lower():
        return f"{users_name(node.name)}, in the backward pass,"
    return users_name(node.name)


def in_brackets(sites: Sequence[Site]) -> str:
    """Their modules, or else the first one's line."""
    if names := [site.module.name or site.module.model or "" for site in sites if site.module]:
        return f" (in {summarize(names, 120)})"
    return f" (at {sites[0].line})" if sites[0].line else ""
