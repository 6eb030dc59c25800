"""The cuts of ops that cannot simply be called on parts of their operands."""

from typing import Any

import torch

from . import products
from .cuts import Call, Costs, Cut, Given, Operand, operands_of
from .picks import Index, Picks, as_index, count, everything, on_device, overlap, replaced, shape_of, take
from .reductions import moments
from .sampling import Budget, Reader


class Matmul(Cut):
    """Its right operand may be the keys of an attention that is written out."""

    keys: Operand | None = None

    def read(self, operand: Operand, picks: Picks, reader: Reader) -> torch.Tensor:
        if operand is not self.keys:
            return super().read(operand, picks, reader)
        dims = operand.tensor.dim()
        return reader.read_keys(operand.tensor, operand.part(picks), dims - 1, dims - 2)


class RowWise(Cut):
    """A softmax or a layer norm, whose rows may have a shadow in only some places."""

    def read(self, operand: Operand, picks: Picks, reader: Reader) -> torch.Tensor:
        if operand is not self.operands[0]:
            return super().read(operand, picks, reader)
        return reader.read_rows(operand.tensor, operand.part(picks), self.whole)


class Concatenation(Cut):
    def __init__(self, given: Given, shape: torch.Size) -> None:
        self._dim = given.get("dim", 0) % len(shape)
        tensors = [tensor for tensor in given["tensors"] if tensor.numel()]
        self._spans: list[range] = []
        for tensor in tensors:
            start = self._spans[-1].stop if self._spans else 0
            self._spans.append(range(start, start + tensor.size(self._dim)))
        given = given | {"tensors": tensors}
        super().__init__(given, shape, operands_of(given, lambda name, tensor: tuple(range(len(shape)))), is_sum=True)

    def read(self, operand: Operand, picks: Picks, reader: Reader) -> torch.Tensor:
        return reader.read(operand.tensor, self._part(operand, picks))

    def costs(self, picks: Picks, reader: Reader) -> Costs:
        yield from [(count(picks), range(len(picks)))] * 2  # the operands together, and the result

    def offer(self, operand: Operand, picks: Picks) -> dict[int, Index] | None:
        """Where it is sampled along the dimension that grows, the short operands beside it come along."""
        offer = super().offer(operand, picks)
        if offer and self._dim in offer:
            own, places = self._spans[operand.place or 0], []
            for span in self._spans:
                if span is own:
                    places += [span.start + place for place in offer[self._dim]]
                elif len(span) <= len(offer[self._dim]):
                    places += span
            offer[self._dim] = as_index(places)
        return offer

    def _part(self, operand: Operand, picks: Picks) -> Picks:
        (inside,) = overlap((picks[self._dim],), (self._spans[operand.place or 0],))[1]
        return replaced(picks, self._dim, inside)


class Convolution(Cut):
    """Each picked place gets a copy of what its kernel covers, and a convolution with that stride reads those."""

    def __init__(self, given: Given, shape: torch.Size, *, is_transposed: bool) -> None:
        source, weight = given["input"], given["weight"]
        self._kernel, self._groups, self._is_transposed = weight.shape[2:], given.get("groups", 1), is_transposed
        self._stride, self._dilation = (self._each(given.get(name) or [1]) for name in ("stride", "dilation"))
        padding = given.get("padding") or [0]
        if isinstance(padding, str):
            reaches = (step * (size - 1) for step, size in zip(self._dilation, self._kernel, strict=True))
            padding = [reach // 2 if padding == "same" else 0 for reach in reaches]
        self._padding = self._each(padding)
        channels: list[int | None] = [None] * weight.dim()
        if self._groups == 1:
            channels[1 if is_transposed else 0] = 1
        dims = {"input": (0, *[None] * (source.dim() - 1)), "weight": tuple(channels), "bias": (1,)}
        operands = operands_of(given, lambda name, tensor: dims[name])
        for operand in operands:
            operand.leads = operand.name == "input"
        super().__init__(given, shape, operands, () if self._groups == 1 else (1,), is_layer=True, features=1)

    def offer(self, operand: Operand, picks: Picks) -> dict[int, Index] | None:
        if len(picks[1]) < operand.tensor.size(1) or set(self._stride) != {1}:
            return None
        offer = {}
        for dim, index in enumerate(picks):
            inside = as_index([place for place in index if place < self.shape[dim]])
            if len(index) < operand.tensor.size(dim) and inside:
                offer[dim] = inside
        return offer

    def costs(self, picks: Picks, reader: Reader) -> Costs:
        rows = [dim for dim in range(len(picks)) if dim != 1]
        yield count(picks), range(len(picks))
        # Twice, since the kernel unfolds them again.
        yield 2 * count(picks) // len(picks[1]) * self._kernel.numel() * self.given["input"].size(1), rows
        yield count(self.operands[1].part(picks)), [1]

    def compute(self, picks: Picks, reader: Reader, call: Call) -> Any:
        source = self.given["input"]
        taps = [self._taps(dim, index) for dim, index in enumerate(picks[2:])]
        reads = (tuple(max(0, place) for place in places) for places in taps)
        covered = reader.read(source, (picks[0], range(source.size(1)), *reads))
        for dim, places in enumerate(taps, 2):
            if -1 in places:
                is_padding = on_device(places, source.device) < 0
                covered = covered.masked_fill(is_padding.view(-1, *[1] * (source.dim() - dim - 1)), 0)
        weight, *bias = (self.read(operand, picks, reader) for operand in self.operands[1:])
        if self._is_transposed:
            weight = weight.unflatten(0, (self._groups, -1)).transpose(1, 2).flatten(0, 1)
        zeros, ones = [0] * len(taps), [1] * len(taps)
        settings = list(self._kernel), zeros, ones, False, zeros, self._groups
        return torch.ops.aten.convolution(covered, weight, bias[0] if bias else None, *settings)

    def _each(self, setting: list[int]) -> list[int]:
        return list(setting) * (len(self._kernel) // len(setting))

    def _taps(self, dim: int, index: Index) -> tuple[int, ...]:
        """For each picked place, the input's place under each tap of the kernel. -1 where there is none."""
        stride, padding, size = self._stride[dim], self._padding[dim], self.given["input"].size(dim + 2)
        reaches = [tap * self._dilation[dim] for tap in range(self._kernel[dim])]
        if self._is_transposed:
            spots = (place + padding - reach for place in index for reach in reaches)
            places = [-1 if spot % stride else spot // stride for spot in spots]
        else:
            places = [place * stride - padding + reach for place in index for reach in reaches]
        return tuple(place if 0 <= place < size else -1 for place in places)


class GroupedMatmul(Cut):
    """Rows times the matrix of their group. Which group that is, only the device knows, so all are tried."""

    def __init__(self, given: Given, shape: torch.Size) -> None:
        self._left = Operand("self", given["self"], (0, None))
        super().__init__(given, shape, [self._left], is_layer=True)

    def costs(self, picks: Picks, reader: Reader) -> Costs:
        yield from super().costs(picks, reader)
        yield len(picks[1]) * self.given["mat2"].size(1), [1]

    def compute(self, picks: Picks, reader: Reader, call: Call) -> Any:
        matrices, offsets, rows = self.given["mat2"], self.given["offs"], self.read(self._left, picks, reader)
        groups = torch.searchsorted(offsets, on_device(picks[0], rows.device).to(offsets.dtype), right=True)
        is_scaled = "scale_a" in self.given
        if is_scaled:
            rows = rows * reader.read(products.listed(self.given["scale_a"])[0], picks[:1])[:, None]
        product = rows.new_zeros(shape_of(picks))
        used = set(groups.tolist()) if groups.is_cpu else range(len(matrices))
        for group in (group for group in range(len(matrices)) if group in used):
            one = range(group, group + 1)
            part = rows @ reader.read(matrices, (one, range(matrices.size(1)), picks[1]))[0]
            if is_scaled:
                part *= reader.read(products.listed(self.given["scale_b"])[0], (one, picks[1]))
            product = part.where((groups == group)[:, None], product)
        return product


class Normalization(Cut):
    """Group, instance and batch norm. The statistics are the real input's, moved by as much as the sample's move."""

    def __init__(
        self, given: Given, shape: torch.Size, groups: int, eps: float, *, over_batch: bool, saved: list[torch.Tensor]
    ) -> None:
        """`saved` are the mean and the reciprocal deviation, where the real kernel has returned them."""
        self._groups, self._eps, self._over_batch = groups, eps, over_batch
        self._saved = saved if len(saved) == 2 and all(each.dtype == torch.float32 for each in saved) else []
        dims = {"input": tuple(range(len(shape))), "weight": (1,), "bias": (1,)}
        given = {name: given.get(name) for name in dims}
        super().__init__(given, shape, operands_of(given, lambda name, tensor: dims[name]), [1], features=1)

    def run(self, picks: Picks, reader: Reader, call: Call, budget: Budget) -> list[Any]:
        given = self.arguments(picks, reader)
        exact = self._grouped(given["input"])
        real = self._grouped(take(self.given["input"].detach(), picks).to(exact.dtype))
        mixed = [dim for dim in range(exact.dim()) if dim > 1 or (dim == 0 and self._over_batch)]
        mean, variance = (
            each.view(-1, self._groups, *[1] * (exact.dim() - 2)) for each in self._statistics(picks, budget)
        )
        exact, real = exact - mean, real - mean
        exact = exact - (exact - real).mean(mixed, keepdim=True)
        growth = (exact.square().mean(mixed, keepdim=True) + self._eps) / (
            real.square().mean(mixed, keepdim=True) + self._eps
        )
        result = (exact * (variance * growth).rsqrt()).flatten(1, 2)
        for_channels = (-1, *[1] * (result.dim() - 2))
        if given["weight"] is not None:
            result = result * given["weight"].view(for_channels)
        return [result if given["bias"] is None else result + given["bias"].view(for_channels)]

    def _grouped(self, tensor: torch.Tensor) -> torch.Tensor:
        return torch.unflatten(tensor, 1, (self._groups, -1))

    def _statistics(self, picks: Picks, budget: Budget) -> tuple[torch.Tensor, torch.Tensor]:
        """Of the real input: the mean, and the variance with epsilon in it, for each picked item and each group."""
        if self._saved:
            mean, scale = (each.detach().view(-1, self._groups) for each in self._saved)
            items = everything(mean.shape) if self._over_batch else (picks[0], range(self._groups))
            return take(mean, items), take(scale, items).pow(-2)
        source = self._grouped(self.given["input"].detach())
        parts = [source] if self._over_batch else [source[item : item + 1] for item in picks[0]]
        found = [moments(part, [0, *range(2, source.dim())], budget) for part in parts]
        return torch.cat([each[0] for each in found]), torch.cat([each[1] for each in found]) + self._eps


class AffineGrid(Cut):
    """Its kernel makes the coordinates of all pixels itself."""

    def __init__(self, given: Given, shape: torch.Size) -> None:
        super().__init__(given, shape, [Operand("theta", given["theta"], (0, None, None))], [len(shape) - 1])

    def compute(self, picks: Picks, reader: Reader, call: Call) -> Any:
        theta, axes = self.arguments(picks, reader)["theta"], []
        for index, size in zip(picks[1:-1], self.shape[1:-1], strict=True):
            places = 2 * on_device(index, theta.device).to(theta.dtype) - (size - 1)
            axes.append(places / (max(1, size - 1) if self.given["align_corners"] else size))
        coordinates = torch.meshgrid(*axes, indexing="ij")
        points = torch.stack([*reversed(coordinates), torch.ones_like(coordinates[0])], -1)
        return (points.flatten(0, -2) @ theta.mT).view(shape_of(picks))


class Constant(Cut):
    """One value in all places."""

    def arguments(self, picks: Picks, reader: Reader) -> Given:
        return super().arguments(picks, reader) | {"size": list(shape_of(picks))}


class Scan(Cut):
    """A running sum or product. Where a whole row is too long, its start will do."""

    def __init__(self, given: Given, shape: torch.Size, budget: Budget) -> None:
        dim = given["dim"] % len(shape)
        if shape[dim] > budget.kept:
            shape = torch.Size(replaced(tuple(shape), dim, int(budget.kept)))  # type: ignore[arg-type]
        super().__init__(given, shape, operands_of(given, lambda name, tensor: tuple(range(len(shape)))), [dim])

    def read(self, operand: Operand, picks: Picks, reader: Reader) -> torch.Tensor:
        return reader.read_rows(operand.tensor, operand.part(picks), self.whole, only_bias=True)

    def offer(self, operand: Operand, picks: Picks) -> dict[int, Index] | None:
        offer = super().offer(operand, picks) or {}
        inside = {dim: as_index([at for at in index if at < self.shape[dim]]) for dim, index in offer.items()}
        return {dim: index for dim, index in inside.items() if index}
