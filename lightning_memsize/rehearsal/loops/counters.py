"""Reading and advancing the numbers that a module or a callback keeps, such as its own count of steps."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from lightning_memsize._compat.classes import package_name
from lightning_memsize.rehearsal.tracing.context import TraceContext
from lightning_memsize.rehearsal.tracing.deferred import TensorRef


class CounterRef(NamedTuple):
    """An attribute or a buffer of one of several owners, which holds one number."""

    owner_index: int
    attribute: str


def numbers_in(owners: Sequence[Any], context: TraceContext) -> dict[CounterRef, float]:
    """Return each number that these owners keep, as a plain one or in a tensor whose value is known.

    torch's own layers are searched only for plain numbers, which a schedule may move. Their tensors choose no branch.
    """
    numbers: dict[CounterRef, float] = {}
    for owner_index, owner in enumerate(owners):
        may_count_in_tensors = package_name(owner) != "torch"
        values = dict(vars(owner))
        if may_count_in_tensors and isinstance(owner, torch.nn.Module):
            values.update(owner.named_buffers(recurse=False))
        for attribute, value in values.items():
            if may_count_in_tensors and type(value) is torch.Tensor:
                value = _number_in(value, context)
            if type(value) is int or (type(value) is float and math.isfinite(value)):
                numbers[CounterRef(owner_index, attribute)] = value
    return numbers


def _number_in(tensor: torch.Tensor, context: TraceContext) -> Any:
    """Return the one number in a tensor, or None if it has several or that number depends on the weights."""
    with context.paused():
        if tensor.numel() != 1 or tensor.layout is not torch.strided or tensor.is_meta:
            return None
        value = context.slot(tensor).value
        if value is None:
            return None
        ref = TensorRef(tensor, value)
        try:
            contents = context.evaluator.contents(ref)
        except Exception:
            return None  # The step has not asked for this value, and so must not fail for it.
        return None if contents.guessed else ref.view_of(contents).item()


def advance(owners: Sequence[Any], counter: CounterRef, count: int) -> None:
    """Add to one of the owners' counters."""
    owner = owners[counter.owner_index]
    value = getattr(owner, counter.attribute)
    if isinstance(value, torch.Tensor):
        value.add_(count)
    else:
        vars(owner)[counter.attribute] = value + count
