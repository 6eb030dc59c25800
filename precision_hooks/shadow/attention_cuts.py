"""Fused attention for some of its queries. They see all keys, a block of them at a time."""

import math
from collections.abc import Callable
from typing import Any

import torch

from ..compat.compiler import flex_attention_in_pieces
from ..compat.tensors import map_in_lists
from . import attention
from .cuts import Call, Costs, Cut, Given, Operand, along
from .picks import Index, Picks, count, everything, on_device, replaced
from .sampling import Budget, Reader

_Partial = tuple[torch.Tensor, torch.Tensor]  # the output over some keys, and its log-sum-exp


class Attention(Cut):
    def __init__(self, name: str, given: Given, shape: torch.Size) -> None:
        self._name, self._pattern = name, attention.Pattern.of(name, given)
        last = len(shape) - 1
        self._heads, self._queries = (2, 1) if attention.has_heads_last(name) else (last - 2, last - 1)
        self._query = Operand("query", given["query"], along(given["query"], shape, [last]))
        self._key, self._value = (self._for_each_head(part, given[part], shape) for part in ("key", "value"))
        super().__init__(given, shape, [self._query, self._key, self._value], [last], is_layer=True)

    def costs(self, picks: Picks, reader: Reader) -> Costs:
        yield 4 * count(picks), range(len(picks))  # the queries, and three outputs while two are merged

    def run(self, picks: Picks, reader: Reader, call: Call, budget: Budget) -> list[Any]:
        query = attention.heads_first(self._name, self.read(self._query, picks, reader))
        # For each key: itself, its borrowed error and its value, and for each query a score, a mask and their sum.
        each_key = 3 * query.shape[:-2].numel() * (max(query.size(-1), self.shape[-1]) + query.size(-2))
        step, total = max(1, int(budget.work / 2) // each_key), None
        for start in range(0, len(self._pattern.keys), step):
            keys = self._pattern.keys[start : start + step]
            key, value = self._keys_and_values(picks, keys, reader)
            part = self._attend(query, key, value, picks, keys, reader)
            total = part if total is None else attention.merge(total, part)
        assert total is not None
        return [attention.heads_first(self._name, total[0])]

    def _keys_and_values(self, picks: Picks, keys: Index, reader: Reader) -> list[torch.Tensor]:
        dims = self._key.tensor.dim()
        along_keys = self._queries - len(self.shape) + dims
        of_key, of_value = (replaced(each.part(picks), along_keys, keys) for each in (self._key, self._value))
        key = reader.read_keys(self._key.tensor, of_key, along_keys, dims - 1)
        return [attention.heads_first(self._name, each) for each in (key, reader.read(self._value.tensor, of_value))]

    def _attend(
        self, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, picks: Picks, keys: Index, reader: Reader
    ) -> _Partial:
        mask = self.given.get(attention.mask_name(self.given) or "")
        if mask is not None:
            leading = (picks[0], picks[self._heads]) if attention.has_heads_last(self._name) else picks[:-2]
            scores = (*leading, picks[self._queries], keys)[-mask.dim() :]
            varies = (size > 1 and step > 0 for size, step in zip(mask.shape, mask.stride(), strict=True))
            places = (index if does else range(1) for index, does in zip(scores, varies, strict=True))
            mask = reader.read_bias(mask, tuple(places), max(0, mask.dim() - 2))
        return attention.attend(
            query, key, value, mask, self._pattern._replace(queries=picks[self._queries], keys=keys)
        )

    def _for_each_head(self, name: str, tensor: torch.Tensor, shape: torch.Size) -> Operand:
        dims = list(along(tensor, shape, [self._queries, len(shape) - 1]))
        heads, shared = self._heads - len(shape) + tensor.dim(), {}
        if heads >= 0 and 1 < tensor.size(heads) < shape[self._heads]:
            dims[heads], shared[heads] = self._heads, shape[self._heads] // tensor.size(heads)
        return Operand(name, tensor, tuple(dims), shared=shared, leads=False)


class FlexAttention(Attention):
    """Its score and mask functions are told the true place of each picked query and key."""

    def _attend(
        self, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, picks: Picks, keys: Index, reader: Reader
    ) -> _Partial:
        places = [on_device(index, query.device) for index in (*picks[:3], keys)]

        def at_true_places(function: Callable[..., Any], first: int) -> Callable[..., Any]:
            def call(*args: Any) -> Any:
                indices = zip(places, args[first:], strict=False)
                true = [torch.ops.aten.index(table, [index]) for table, index in indices]
                return function(*args[:first], *true, *args[first + len(places) :])

            return call

        def read(value: Any) -> Any:
            return reader.read(value, everything(value.shape)) if isinstance(value, torch.Tensor) else value

        score, mask, *settings = list(self.given.values())[3:]
        functions = at_true_places(score, 1), (*mask[:-1], at_true_places(mask[-1], 0))
        output, log_sum, *_ = flex_attention_in_pieces(query, key, value, *functions, *map_in_lists(read, settings))
        return output, log_sum * math.log(2)  # it counts in bits
