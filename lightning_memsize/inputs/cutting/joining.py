"""Working out what a step would have returned or logged for the whole batch, from what it did for each micro-batch."""

from __future__ import annotations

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
# A longer list is taken for data, and its items get no rules of their own.
_MOST_FIELDS = 16


@dataclasses.dataclass(frozen=True)
class Joiner:
    """Joins the values of one batch's micro-batches, which come in the order of their samples.

    A value is joined by its rule, if a rehearsal has found one. Otherwise dicts, dataclasses, lists and tuples are
    joined field by field, and whatever has rows for each sample is concatenated. The rest is guessed: floats are
    averaged, integers are added, and any other value is taken from the last micro-batch.

    For example, with `sizes=[2, 1]` and the rule "mean" for the key `("output", "loss")`:

        join(("output",), [{"loss": 1.0, "ids": ["a", "b"]}, {"loss": 4.0, "ids": ["c"]}])
        == {"loss": 2.0, "ids": ["a", "b", "c"]}
    """

    sizes: Sequence[int]
    """The number of samples in each micro-batch."""
    tokens: Sequence[int] | None = None
    """The number of tokens that count in each micro-batch. If there are none, a mean by tokens goes by `sizes`."""
    rules: Mapping[ValueKey, JoinRule] = dataclasses.field(default_factory=dict)
    on_unknown: Callable[[ValueKey], None] = lambda key: None
    """The function that is called with the key of each value that could only be guessed."""
    keeps_all: bool = False
    """Whether a list of every micro-batch's value takes the place of a guess, as predictions must lose nothing."""

    def join(self, key: ValueKey, values: Sequence[Any]) -> Any:
        """Return the whole batch's value, given one value from each micro-batch."""
        first = values[0]
        if len(values) == 1:
            return first
        rule = self.rules.get(key)
        if rule in ("mean", "sum", "tokens") and _can_be_added(values):
            return self._add(values, rule)

        kind = type(first)
        if any(type(value) is not kind for value in values):
            return self._guess(key, values)
        if isinstance(first, _ARRAYS):
            return self._join_arrays(key, values)
        if isinstance(first, list | tuple):
            return self._join_lists(key, values)
        names = _field_names(first)
        if names is not None and all(_field_names(value) == names for value in values):
            return self._join_fields(key, values, names)

        # Equal numbers may still be counts that must be added, so only a rule can make a number a constant.
        may_be_constant = rule == "same" or not _can_be_added(values)
        if may_be_constant and kind in PLAIN and len(set(values)) == 1:
            return first
        return self._guess(key, values)

    def restricted_to(self, positions: Sequence[int]) -> Joiner:
        """Return a Joiner for a value that only the micro-batches at these positions have."""
        sizes = [self.sizes[position] for position in positions]
        tokens = None
        if self.tokens:
            tokens = [self.tokens[position] for position in positions]
        return dataclasses.replace(self, sizes=sizes, tokens=tokens)

    def _add(self, values: Sequence[Any], rule: JoinRule) -> Any:
        """Return the sum of the values, or their mean by samples or by tokens."""
        if rule == "sum":
            return sum(values)
        counts = self.sizes
        if rule == "tokens" and self.tokens and any(self.tokens):
            counts = self.tokens
        total = sum(counts)
        # A micro-batch with a count of zero is left out, since a mean over no tokens is not a number.
        return sum(value * (count / total) for value, count in zip(values, counts, strict=True) if count)

    def _guess(self, key: ValueKey, values: Sequence[Any]) -> Any:
        self.on_unknown(key)
        if self.keeps_all:
            return list(values)
        if not _can_be_added(values):
            return values[-1]
        return self._add(values, "mean" if _is_floating_point(values[0]) else "sum")

    def _join_arrays(self, key: ValueKey, arrays: Sequence[Any]) -> Any:
        first = arrays[0]
        rule = self.rules.get(key)
        if rule == "same" and all(_are_equal(array, first) for array in arrays):
            return first
        can_be_concatenated = all(array.ndim > 0 and array.shape[1:] == first.shape[1:] for array in arrays)
        if not can_be_concatenated:
            return self._guess(key, arrays)
        if rule != "rows" and not self._have_rows(arrays):
            return self._guess(key, arrays)
        if isinstance(first, torch.Tensor):
            return torch.cat(list(arrays))
        return np.concatenate(arrays)

    def _join_lists(self, key: ValueKey, lists: Sequence[Any]) -> Any:
        """Chain lists that hold samples, and join other lists and tuples item by item."""
        first = lists[0]
        kind = type(first)
        if self._hold_samples(key, lists):
            return kind(chain(*lists))
        if any(len(items) != len(first) for items in lists):
            return self._guess(key, lists)
        fields = [self.join((*key, index), values) for index, values in enumerate(zip(*lists, strict=True))]
        if hasattr(first, "_fields"):  # A named tuple.
            return kind(*fields)
        return kind(fields)

    def _hold_samples(self, key: ValueKey, lists: Sequence[Any]) -> bool:
        """Return whether the items of these lists belong to samples, and are not fields like `[logits, targets]`."""
        if self.rules.get(key) == "rows":
            return True
        has_rule_for_first_item = (*key, 0) in self.rules
        if has_rule_for_first_item or not isinstance(lists[0], list) or not self._have_rows(lists):
            return False
        # A list may be as long as its micro-batch by chance. Its items are fields if each has a row for every sample.
        for items, size in zip(lists, self.sizes, strict=True):
            if not all(_is_array_of_length(item, size) for item in items):
                return True
        return False

    def _join_fields(self, key: ValueKey, values: Sequence[Any], names: list[Any]) -> Any:
        """Join dicts or dataclasses that all have fields of these names."""
        whole = copy.copy(values[0])
        for name in names:
            joined = self.join((*key, name), [_field(value, name) for value in values])
            if isinstance(whole, dict):
                whole[name] = joined
            else:
                object.__setattr__(whole, name, joined)  # A dataclass may be frozen.
        return whole

    def _have_rows(self, values: Sequence[Any]) -> bool:
        """Return whether all values have the same whole number of rows for each sample, as flattened tokens do."""
        rows_per_sample = len(values[0]) // max(self.sizes[0], 1)
        if rows_per_sample == 0:
            return False
        return all(len(value) == rows_per_sample * size for value, size in zip(values, self.sizes, strict=True))


def leaves_of(key: ValueKey, value: Any, samples: int) -> Iterator[tuple[ValueKey, Any]]:
    """Yield each part of a value for which `Joiner.join` would look up a rule, with its key.

    A list with the same number of items for each of the batch's `samples` is not entered, and neither is a long one.
    """
    names = _field_names(value)
    if names is not None:
        for name in names:
            yield from leaves_of((*key, name), _field(value, name), samples)
    elif _is_list_of_fields(value, samples):
        for index, item in enumerate(value):
            yield from leaves_of((*key, index), item, samples)
    else:
        yield key, value


def _is_list_of_fields(value: Any, samples: int) -> bool:
    if not isinstance(value, list | tuple):
        return False
    has_rows = len(value) % samples == 0
    return not has_rows and len(value) <= _MOST_FIELDS


def counted_tokens(batch: Any, tokens: Tokens) -> torch.Tensor:
    """Return a mask of the tokens that the loss averages over, with the samples in its first dimension."""
    tensor = tensors_in(batch)[tokens.position]
    if tokens.start > 0:
        tensor = tensor[:, tokens.start :]
    return tensor != tokens.ignored


def _field_names(value: Any) -> list[Any] | None:
    """Return the keys of a dict or the names of a dataclass's fields, and None for any other value."""
    if isinstance(value, dict):
        return list(value)
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return [field.name for field in dataclasses.fields(value)]
    return None


def _field(value: Any, name: Any) -> Any:
    return value[name] if isinstance(value, dict) else getattr(value, name)


def _can_be_added(values: Sequence[Any]) -> bool:
    """Return whether the values are all tensors or arrays of one shape, or all numbers."""
    if all(isinstance(value, _ARRAYS) for value in values):
        shapes = {tuple(value.shape) for value in values}
        return len(shapes) == 1
    return all(isinstance(value, int | float | np.number) and not isinstance(value, bool) for value in values)


def _are_equal(array: Any, other: Any) -> bool:
    return array.shape == other.shape and bool((array == other).all())


def _is_floating_point(value: Any) -> bool:
    if isinstance(value, torch.Tensor):
        return value.is_floating_point()
    return np.issubdtype(np.asarray(value).dtype, np.floating)


def _is_array_of_length(value: Any, length: int) -> bool:
    return isinstance(value, _ARRAYS) and value.shape[:1] == (length,)
