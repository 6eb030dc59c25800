"""Pairs the two implementations' weights: by name, and what is left by value."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import nn

from ..compat.walk import registered
from ..policy.formats import format_of, is_low_precision
from .names import ModuleNames, Renames, rename
from .relations import Kinship, Relation, dense, relate
from .runs import Implementation, Leaf

_HEAD = 8  # values, by which a weight is looked up among those that no name has matched
_HEAD_TOLERANCE = 0.13  # relative: the coarsest cast


@dataclass(eq=False)
class Weight:
    name: str
    tensor: torch.Tensor
    module: nn.Module | None  # None for a tensor that the function holds itself
    is_buffer: bool = False


@dataclass(frozen=True)
class WeightDifference:
    name: str
    owner: str  # the reference's name for its module, or for the nearest one around it that both sides have
    relation: Relation
    is_buffer: bool
    is_narrow: bool  # it is stored in fewer bits than the weight that it may have been made from
    is_in_shared_module: bool = True

    @property
    def predicate(self) -> str:
        words = self.relation.words
        return words if words.startswith(("is ", "has ", "cannot ")) else f"is {words}"


class Weights:
    """Making it tells each implementation which unrounded values its float32 runs are to take."""

    def __init__(
        self, reference: Implementation, candidate: Implementation, names: ModuleNames, renames: Renames
    ) -> None:
        self.differences: list[WeightDifference] = []  # casts among them
        self.alone: tuple[list[WeightDifference], list[WeightDifference]] = [], []  # only the one side has them
        self.leaf_names: tuple[dict[Leaf, str], dict[Leaf, str]] = {}, {}  # where the gradients should be equal
        self.transposed: set[str] = set()
        self.frozen_on_one_side: list[str] = []
        self.owners: dict[str, list[str]] = {}  # of each leaf: the modules that hold it
        self._sides, self._names = (reference, candidate), names
        ours, theirs = list(_weights(names.reference, reference)), list(_weights(names.candidates_own, candidate))
        self._paired: tuple[set[torch.Tensor], set[torch.Tensor]] = set(), set()
        self._paired_by_value: list[tuple[Weight, Weight]] = []
        self._pair_by_name(ours, theirs, renames)
        self._pair_by_value(ours, theirs)
        self._pair_by_place(ours, theirs)
        self._leave_out_reparametrized(ours, theirs)
        for side, weights in enumerate((ours, theirs)):
            left = (each for each in self._left(weights, side) if each.module is not None)
            self.alone[side].extend(self._alone(each, side) for each in left)
        for weight in ours:
            if weight.tensor in self.leaf_names[0] and weight.module is not None:
                self.owners.setdefault(self.leaf_names[0][weight.tensor], []).append(names.reference[weight.module])

    @property
    def rounded(self) -> list[WeightDifference]:
        return [each for each in self.differences if each.relation.kinship is Kinship.ROUNDED]

    @property
    def changed(self) -> list[WeightDifference]:
        """Those that differ by more than a cast."""
        changed = [
            each for each in self.differences if not each.relation.is_cast_at_most or each.relation.is_transposed
        ]
        return [each for each in changed if each.relation.kinship is not Kinship.UNREADABLE]

    def _pair_by_name(self, ours: Sequence[Weight], theirs: Sequence[Weight], renames: Renames) -> None:
        by_identity, by_name = {each.tensor: each for each in theirs}, {each.name: each for each in theirs}
        by_slot = {(each.module, each.name.rpartition(".")[2]): each for each in theirs if each.module is not None}
        seen = set()
        for weight in ours:
            renamed, other = rename(weight.name, renames), None
            if weight.module is not None:
                counterpart = self._names.counterparts.get(weight.module)
                other = by_slot.get((counterpart, renamed.rpartition(".")[2])) if counterpart is not None else None
                other = other or (by_name.get(renamed) if renamed != weight.name else None)
            other = other or by_identity.get(weight.tensor)
            if other is not None and (id(weight.tensor), id(other.tensor)) not in seen:
                seen.add((id(weight.tensor), id(other.tensor)))
                self._add(weight, other, relate(weight.tensor, other.tensor))

    def _pair_by_value(self, ours: Sequence[Weight], theirs: Sequence[Weight]) -> None:
        """A renamed weight, or a fused one that is several of the other side's in a row."""
        for side, (wholes, parts) in ((1, (theirs, ours)), (0, (ours, theirs))):
            pool = _Pool(self._left(parts, 1 - side), holds_the_references=side == 1)
            for whole in self._left(wholes, side):
                found = pool.parts_of(whole.tensor)
                if len(found) == 1:
                    weight, other = (found[0], whole) if side == 1 else (whole, found[0])
                    relation = relate(weight.tensor, other.tensor)
                    if relation.is_cast_at_most:
                        self._add(weight, other, relation, compares_gradients=_is_distinctive(whole.tensor))
                        self._paired_by_value.append((weight, other))
                        continue
                if found:
                    self._add_fused(whole, found, side)

    def _pair_by_place(self, ours: Sequence[Weight], theirs: Sequence[Weight]) -> None:
        """A module's only weight of some shape, under another name."""
        left: dict[tuple[nn.Module | None, torch.Size, bool], tuple[list[Weight], list[Weight]]] = {}
        for side, weights in enumerate((ours, theirs)):
            for each in self._left(weights, side):
                module = (
                    self._names.counterparts.get(each.module) if side == 0 and each.module is not None else each.module
                )
                left.setdefault((module, each.tensor.shape, each.is_buffer), ([], []))[side].append(each)
        for (module, *_), (one, other) in left.items():
            if module is not None and len(one) == len(other) == 1:
                self._add(one[0], other[0], relate(one[0].tensor, other[0].tensor))

    def _leave_out_reparametrized(self, ours: Sequence[Weight], theirs: Sequence[Weight]) -> None:
        """The direction of `weight_norm` starts with the plain weight's values, but has another gradient."""
        for side, weights in enumerate((ours, theirs)):
            has_more = {each.module for each in self._left(weights, side) if each.tensor.requires_grad} - {None}
            for weight, other in self._paired_by_value:
                if (weight, other)[side].module in has_more:
                    self.leaf_names[0].pop(weight.tensor, None)
                    self.leaf_names[1].pop(other.tensor, None)

    def _left(self, weights: Sequence[Weight], side: int) -> list[Weight]:
        return list({each.tensor: each for each in weights if each.tensor not in self._paired[side]}.values())

    def _add(self, weight: Weight, other: Weight, relation: Relation, *, compares_gradients: bool = True) -> None:
        self._paired[0].add(weight.tensor)
        self._paired[1].add(other.tensor)
        self._note(weight, other, relation)
        if relation.kinship in (Kinship.ROUNDED, Kinship.ROUNDED_IN_REFERENCE):
            side = int(relation.kinship is Kinship.ROUNDED)
            exact, rounded = (weight, other) if side else (other, weight)
            values = exact.tensor.detach()
            self._sides[side].values[rounded.tensor] = values.mT.contiguous() if relation.is_transposed else values
        if weight.tensor.requires_grad != other.tensor.requires_grad:
            self.frozen_on_one_side.append(weight.name)
        elif relation.is_cast_at_most and compares_gradients:
            if relation.is_transposed and weight.tensor.dim() > 2:
                return
            name = self.leaf_names[0].setdefault(weight.tensor, weight.name)
            self.leaf_names[1].setdefault(other.tensor, name)
            if relation.is_transposed:
                self.transposed.add(name)

    def _add_fused(self, whole: Weight, parts: list[Weight], side: int) -> None:
        pieces = whole.tensor.detach().flatten().split([part.tensor.numel() for part in parts])
        exact = []
        for part, flat in zip(parts, pieces, strict=True):
            piece = Weight(whole.name, flat.view(part.tensor.shape), whole.module)
            weight, other = (part, piece) if side == 1 else (piece, part)
            relation = relate(weight.tensor, other.tensor)
            self._note(weight, other, relation)
            self._paired[1 - side].add(part.tensor)
            rounded_side = {Kinship.ROUNDED: 1, Kinship.ROUNDED_IN_REFERENCE: 0}.get(relation.kinship)
            if rounded_side == 1 - side:
                self._sides[1 - side].values[part.tensor] = piece.tensor
            exact.append((part if rounded_side == side else piece).tensor)
            if part.tensor.requires_grad == whole.tensor.requires_grad and _is_distinctive(part.tensor):
                name = part.name if side == 1 else f"{whole.name} ({part.name})"
                self.leaf_names[0][part.tensor] = self.leaf_names[1][part.tensor] = name
                if side == 0 and whole.module is not None:
                    self.owners[name] = [self._names.reference[whole.module]]
        self._paired[side].add(whole.tensor)
        self._sides[side].parts[whole.tensor] = [part.tensor for part in parts]
        if any(each is part.tensor for each, part in zip(exact, parts, strict=True)):
            joined = torch.cat([each.detach().float().flatten().to(whole.tensor.device) for each in exact])
            self._sides[side].values[whole.tensor] = joined.view(whole.tensor.shape)

    def _note(self, weight: Weight, other: Weight, relation: Relation) -> None:
        if relation.words and (weight.module is not None or relation.is_cast_at_most):
            owner = self._names.reference[weight.module] if weight.module is not None else ""
            is_narrow = weight.tensor.dtype != other.tensor.dtype
            self.differences.append(WeightDifference(weight.name, owner, relation, weight.is_buffer, is_narrow))

    def _alone(self, weight: Weight, side: int) -> WeightDifference:
        own = self._names.candidates_own if side else self._names.reference
        shared = self._names.candidate if side else {each: own[each] for each in self._names.counterparts}
        around = [each for each in shared if weight.name.startswith(f"{own[each]}.".lstrip("."))]
        nearest = max(around, key=lambda each: len(own[each]), default=None)
        relation = Relation(Kinship.MISSING, "is only in the candidate" if side else "is missing")
        owner, is_narrow = "" if nearest is None else shared[nearest], is_low_precision(weight.tensor.dtype)
        return WeightDifference(weight.name, owner, relation, weight.is_buffer, is_narrow, nearest is weight.module)


class _Pool:
    """Weights that can be looked up by their first values. Each is handed out once."""

    def __init__(self, weights: Sequence[Weight], *, holds_the_references: bool) -> None:
        values = [(each, _readable(each.tensor)) for each in weights]
        self._weights = [(each, tensor) for each, tensor in values if tensor is not None]
        self._heads = torch.stack([_head(tensor) for _, tensor in self._weights]) if self._weights else None
        self._holds_the_references = holds_the_references
        self._taken: set[int] = set()

    def parts_of(self, whole: torch.Tensor) -> list[Weight]:
        """Those whose values, one after the other, are this tensor's. Or the one that is its transpose."""
        values = _readable(whole)
        if values is None or self._heads is None:
            return []
        found = self._tile(values.flatten())
        if not found and values.dim() == 2:
            found = self._tile(values.T.flatten())
            found = found if len(found) == 1 else []
        self._taken.update(found)
        return [self._weights[at][0] for at in found]

    def _tile(self, flat: torch.Tensor) -> list[int]:
        assert self._heads is not None
        found: list[int] = []
        while len(flat):
            is_near = torch.isclose(self._heads, _head(flat), _HEAD_TOLERANCE, 1e-3) | self._heads.isnan()
            options = [at for at in is_near.all(-1).nonzero()[:, 0].tolist() if at not in {*self._taken, *found}]
            options.sort(key=lambda at: self._weights[at][1].numel() != len(flat))
            at = next((at for at in options if self._begins(flat, self._weights[at][1].flatten())), None)
            if at is None:
                return []
            found.append(at)
            flat = flat[self._weights[at][1].numel() :]
        return found

    def _begins(self, flat: torch.Tensor, part: torch.Tensor) -> bool:
        pair = (part, flat[: len(part)]) if self._holds_the_references else (flat[: len(part)], part)
        return len(part) <= len(flat) and relate(*pair).is_cast_at_most


def _readable(tensor: torch.Tensor) -> torch.Tensor | None:
    return dense(tensor) if format_of(tensor.dtype) and tensor.numel() else None


def _head(values: torch.Tensor) -> torch.Tensor:
    """Filled up with NaN."""
    first = values.flatten()[:_HEAD].float().cpu()
    return torch.cat([first, first.new_full((_HEAD - len(first),), torch.nan)])


def _is_distinctive(tensor: torch.Tensor) -> bool:
    """A norm's initial ones equal every other norm's, so they may have been paired with the wrong one."""
    values = _readable(tensor)
    return values is not None and bool((values.float() != values.flatten()[0].float()).any())


def _weights(names: dict[nn.Module, str], implementation: Implementation) -> Iterator[Weight]:
    for module, name in names.items():
        for key, tensor, is_buffer in registered(module):
            if tensor.is_floating_point() or tensor.dim():  # a count of batches is no weight
                yield Weight(f"{name}.{key}".lstrip("."), tensor, module, is_buffer)
    for number, tensor in enumerate(implementation.loose_tensors, 1):
        yield Weight(f"<tensor {number}, of shape {tuple(tensor.shape)}>", tensor, None)
