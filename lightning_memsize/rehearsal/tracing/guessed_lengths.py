"""Follows a length that was worked out from placeholder values, such as that of a selection by scores.

The real length changes from step to step, so the ledger counts every tensor that has such a dimension as a little
larger than it is.
"""

import torch

from lightning_memsize.rehearsal.tracing.context import TraceContext
from lightning_memsize.rehearsal.tracing.deferred import Layout, RealData
from lightning_memsize.rehearsal.tracing.hollow import Slot
from lightning_memsize.rehearsal.tracing.op_info import OpInfo


def inherited_guessed_length(
    info: OpInfo, inputs: list[torch.Tensor], input_slots: list[Slot], output_shape: tuple[int, ...]
) -> int | None:
    """Return the largest length in an op's output that comes from a guessed length of an input, if there is one."""
    lengths = []
    for tensor, slot in zip(inputs, input_slots, strict=True):
        if slot.guessed_length is None:
            continue
        length = _length_in_view(tensor.shape, slot.guessed_length)
        if not length:
            continue  # The input views its storage without that dimension, or is empty.
        if info.base_name == "cat" and tensor.dim() == len(output_shape):
            length = output_shape[tensor.shape.index(length)]
        if length in output_shape:
            lengths.append(length)
    return max(lengths) if lengths else None


def _length_in_view(shape: torch.Size, guessed_length: int) -> int | None:
    """Return the size of the dimension that holds a guessed length, which a view may have merged with others."""
    if guessed_length in shape:
        return guessed_length
    for size in shape:
        if size % guessed_length == 0:
            return size
    return None


def alternate_shuffles(context: TraceContext, permutation: torch.Tensor) -> None:
    """Make successive shuffles of a selection in which every element passed start at opposite ends.

    `permutation` is the result of `randperm`. Selections that really exclude each other, as positives and negatives do,
    are the same here. Random samples of them would overlap, and their union would be too small.
    """
    length = len(permutation)
    earlier_shuffles = context.full_selection_shuffles.get(length)
    if earlier_shuffles is None:
        return
    context.full_selection_shuffles[length] = earlier_shuffles + 1
    order = torch.arange(length, dtype=permutation.dtype)
    if earlier_shuffles % 2 == 1:
        order = order.flip(0)
    context.slot(permutation).value = RealData(order, Layout.of(order))
