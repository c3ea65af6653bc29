"""What a step would have returned or logged for the whole batch, from what it did for each micro-batch."""

import copy
import dataclasses
from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import chain
from typing import Any

import numpy as np
import torch

from lightning_memsize._compat.objects import PLAIN
from lightning_memsize.inputs.batches import tensors_in
from lightning_memsize.records.additivity import JoinRule, Tokens, ValueKey

_ARRAYS = (torch.Tensor, np.ndarray)
_MOST_FIELDS = 16


@dataclasses.dataclass(frozen=True)
class Joiner:
    """Joins the values of one batch's micro-batches, which come in the order of their samples."""

    sizes: Sequence[int]
    tokens: Sequence[int] | None = None
    rules: Mapping[ValueKey, JoinRule] = dataclasses.field(default_factory=dict)
    on_unknown: Callable[[ValueKey], None] = lambda key: None
    """Is told of each value that could only be guessed."""
    keeps_all: bool = False
    """Such a value becomes a list of all of them, as predictions must lose nothing."""

    def join(self, key: ValueKey, values: Sequence[Any]) -> Any:
        first, kind = values[0], type(values[0])
        if len(values) == 1:
            return first
        rule = self.rules.get(key)
        if rule in ("mean", "sum", "tokens") and _can_be_added(values):
            return self._add(values, rule)
        if any(type(each) is not kind for each in values):
            return self._guess(key, values)
        if isinstance(first, _ARRAYS):
            return self._join_arrays(key, values)
        if isinstance(first, list | tuple):
            return self._join_lists(key, values)
        if (fields := _fields_of(first)) is not None and all(_fields_of(each) == fields for each in values):
            return self._join_fields(key, values, fields)
        may_be_same = rule == "same" or not _can_be_added(values)
        return first if may_be_same and kind in PLAIN and len(set(values)) == 1 else self._guess(key, values)

    def _add(self, values: Sequence[Any], rule: JoinRule) -> Any:
        if rule == "sum":
            return sum(values)
        counts = self.tokens if rule == "tokens" and self.tokens and any(self.tokens) else self.sizes
        # A mean over no tokens is not a number.
        return sum(value * (count / sum(counts)) for value, count in zip(values, counts, strict=True) if count)

    def _guess(self, key: ValueKey, values: Sequence[Any]) -> Any:
        self.on_unknown(key)
        if self.keeps_all:
            return list(values)
        if not _can_be_added(values):
            return values[-1]
        return self._add(values, "mean" if _is_fractional(values[0]) else "sum")

    def _join_arrays(self, key: ValueKey, values: Sequence[Any]) -> Any:
        first, rule = values[0], self.rules.get(key)
        if rule == "same" and all(each.shape == first.shape and bool((each == first).all()) for each in values):
            return first
        is_aligned = first.ndim and all(each.shape[1:] == first.shape[1:] and each.ndim for each in values)
        if not (is_aligned and (rule == "rows" or self._has_rows(values))):
            return self._guess(key, values)
        return torch.cat(list(values)) if isinstance(first, torch.Tensor) else np.concatenate(values)

    def _join_lists(self, key: ValueKey, values: Sequence[Any]) -> Any:
        first, kind = values[0], type(values[0])
        pairs = zip(values, self.sizes, strict=True)
        are_fields = all(_is_array_of(item, size) for items, size in pairs for item in items)
        has_rows = isinstance(first, list) and self._has_rows(values) and not are_fields
        if self.rules.get(key) == "rows" or (has_rows and (*key, 0) not in self.rules):
            return kind(chain(*values))
        if any(len(each) != len(first) for each in values):
            return self._guess(key, values)
        fields = [self.join((*key, index), field) for index, field in enumerate(zip(*values, strict=True))]
        return kind(*fields) if hasattr(first, "_fields") else kind(fields)

    def _join_fields(self, key: ValueKey, values: Sequence[Any], fields: list[Any]) -> Any:
        whole = copy.copy(values[0])
        for name in fields:
            value = self.join((*key, name), [_field(each, name) for each in values])
            (type(whole).__setitem__ if isinstance(whole, dict) else object.__setattr__)(whole, name, value)
        return whole

    def _has_rows(self, values: Sequence[Any]) -> bool:
        """Return whether each has the same whole number of rows for each sample, as flattened tokens do."""
        rows = len(values[0]) // max(self.sizes[0], 1)
        return rows > 0 and all(len(each) == rows * size for each, size in zip(values, self.sizes, strict=True))


def leaves_of(key: ValueKey, value: Any, samples: int) -> Iterator[tuple[ValueKey, Any]]:
    """Yield what `Joiner.join` would look up a rule for. A list with an item for each sample is not entered."""
    if (fields := _fields_of(value)) is not None:
        for name in fields:
            yield from leaves_of((*key, name), _field(value, name), samples)
    elif isinstance(value, list | tuple) and len(value) % samples and len(value) <= _MOST_FIELDS:
        for index, item in enumerate(value):
            yield from leaves_of((*key, index), item, samples)
    else:
        yield key, value


def counted_tokens(batch: Any, tokens: Tokens) -> torch.Tensor:
    """Return a mask of the tokens that count, with the samples in its first dimension."""
    tensor = tensors_in(batch)[tokens.position]
    return (tensor[:, tokens.start :] if tokens.start else tensor) != tokens.ignored


def _fields_of(value: Any) -> list[Any] | None:
    if isinstance(value, dict):
        return list(value)
    is_instance = dataclasses.is_dataclass(value) and not isinstance(value, type)
    return [field.name for field in dataclasses.fields(value)] if is_instance else None


def _field(value: Any, name: Any) -> Any:
    return value[name] if isinstance(value, dict) else getattr(value, name)


def _can_be_added(values: Sequence[Any]) -> bool:
    if all(isinstance(each, _ARRAYS) for each in values):
        return len({tuple(each.shape) for each in values}) == 1
    return all(isinstance(each, int | float | np.number) and not isinstance(each, bool) for each in values)


def _is_fractional(value: Any) -> bool:
    if isinstance(value, torch.Tensor):
        return value.is_floating_point()
    return np.issubdtype(np.asarray(value).dtype, np.floating)


def _is_array_of(value: Any, size: int) -> bool:
    return isinstance(value, _ARRAYS) and value.shape[:1] == (size,)
