"""The strides of a pointwise op's result. Follows aten/src/ATen/TensorIterator.cpp.

torch's meta kernels often differ from the real ones in the stride of a dimension of length one. No element moves for
that, but a convolution goes by it when it decides whether an image is in channels last, as at a batch size of one.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import torch

from lightning_memsize.rehearsal.kernels.layouts import is_dense

# These ops have no pointwise tag, and leave their result to TensorIterator all the same.
_UNTAGGED_OPS = {"complex", "polar", "mse_loss", "smooth_l1_loss", "ldexp"}
# These make their result with `empty_like`, which keeps all strides of a dense input.
_OPS_LIKE_THEIR_INPUT = {
    "hardtanh",
    "_prelu_kernel",
    "nan_to_num",
    "deg2rad",
    "rad2deg",
    "flip",
    "native_dropout",
    "huber_loss",
    "binary_cross_entropy",
    "log_sigmoid_forward",
}


def real_strides(name: str, arguments: Mapping[str, Any], result: torch.Tensor, *, is_tagged: bool) -> tuple[int, ...]:
    """Return the strides that the real kernel gives this meta result. `is_tagged` says that the op is pointwise."""
    operands = [value for value in arguments.values() if isinstance(value, torch.Tensor)]
    if result.dim() < 3 or result.numel() == 0 or not operands or "memory_format" in arguments:
        return result.stride()
    if name == "masked_fill":  # It starts from a contiguous copy.
        return torch.empty_like(result, memory_format=torch.contiguous_format).stride()
    if name in _OPS_LIKE_THEIR_INPUT:
        keeps_strides = operands[0].shape == result.shape and is_dense(operands[0])
        return operands[0].stride() if keeps_strides else result.stride()
    if not (is_tagged or name in _UNTAGGED_OPS):
        return result.stride()
    # These are the names of the arguments that the kernel makes into tensors of no dimension.
    has_number = any(isinstance(arguments.get(operand_name), int | float) for operand_name in ("self", "other"))
    return _as_the_iterator_makes_it(result, operands, has_number).stride()


def _as_the_iterator_makes_it(result: torch.Tensor, operands: Sequence[torch.Tensor], has_number: bool) -> torch.Tensor:
    have_one_shape = not has_number and all(operand.shape == result.shape for operand in operands)
    if have_one_shape:
        for memory_format in (torch.contiguous_format, torch.channels_last):
            if all(operand.is_contiguous(memory_format=memory_format) for operand in operands):
                return torch.empty_like(result, memory_format=memory_format)
        strides = operands[0].stride()
        if is_dense(operands[0]) and all(operand.stride() == strides for operand in operands):
            return result.new_empty_strided(result.shape, strides)

    dense_strides = [0] * result.dim()
    stride = 1
    for dim in _innermost_first(result.shape, [_broadcast_strides(operand, result.shape) for operand in operands]):
        dense_strides[dim] = stride
        stride *= result.size(dim)
    return result.new_empty_strided(result.shape, dense_strides)


def _broadcast_strides(operand: torch.Tensor, shape: torch.Size) -> list[int]:
    """Return an operand's stride in each of the result's dimensions, which is zero where it is broadcast."""
    added = len(shape) - operand.dim()
    sizes = zip(operand.shape, shape[added:], operand.stride(), strict=True)
    return [0] * added + [stride if own == wanted else 0 for own, wanted, stride in sizes]


def _innermost_first(shape: torch.Size, strides_by_operand: list[list[int]]) -> list[int]:
    """Return the dimensions in the order of the operands' strides, in which an earlier operand has the say."""

    def compare(first: int, second: int) -> int:
        for strides in strides_by_operand:
            if strides[first] == 0 or strides[second] == 0:
                continue
            if strides[first] != strides[second]:
                return strides[first] - strides[second]
            if shape[first] > shape[second]:
                return 1
        return 0

    # The comparison is not transitive, so only this very insertion sort gives torch's order.
    order = list(reversed(range(len(shape))))
    for start in range(1, len(order)):
        moving = start
        for earlier in reversed(range(start)):
            comparison = compare(order[earlier], order[moving])
            if comparison < 0:
                break
            if comparison > 0:
                order[earlier], order[moving] = order[moving], order[earlier]
                moving = earlier
    return order
