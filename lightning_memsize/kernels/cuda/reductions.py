"""The buffer through which CUDA's reductions combine the results of several thread blocks.

Follows `setReduceConfig` in aten/src/ATen/native/cuda/Reduce.cuh. The buffer is only large for sums down columns,
such as a bias gradient, so reductions along the innermost dimension are left out.
"""

import math
from collections.abc import Iterator

import torch

from lightning_memsize.kernels.cuda.scratch import accumulator_bytes
from lightning_memsize.kernels.registry import OpCall, ScratchStep, Temporary, scratch
from lightning_memsize.records.target import Card

_WARP = 32
_MOST_THREADS = 512
_FEWEST_VALUES_PER_THREAD = 16
_MOST_VALUES_PER_THREAD = 256
# The kernel indexes bytes with 32 bits, so a larger input is halved until each part can be.
_LARGEST_INPUT_BYTES = 2**31


def _threads_per_multiprocessor(card: Card) -> int:
    """From the table of compute capabilities in the CUDA programming guide."""
    if card.capability == (7, 5):
        return 1024
    return 1536 if (8, 6) <= card.capability <= (8, 9) or card.capability >= (11, 0) else 2048


def _power_of_two_below(number: int, most: int) -> int:
    return min(1 << number.bit_length() - 1, most)


def _staged_values(card: Card, rows: int, columns: int, vector: int) -> int:
    threads, lanes = _MOST_THREADS // vector, columns // vector
    height = _power_of_two_below(rows, threads // _power_of_two_below(lanes, _WARP))
    width = _power_of_two_below(lanes, threads // height)
    values_per_thread, grid = math.ceil(rows / height), math.ceil(lanes / width)
    full_grid = card.multiprocessors * (_threads_per_multiprocessor(card) // (width * height))
    if values_per_thread < _MOST_VALUES_PER_THREAD or grid > full_grid:
        return 0
    fewest, most = (math.ceil(values_per_thread / n) for n in (_MOST_VALUES_PER_THREAD, _FEWEST_VALUES_PER_THREAD))
    blocks = max(min(math.ceil(full_grid / grid), most), fewest)
    return columns * blocks * width * vector if blocks > 1 else 0


@scratch("cuda", "sum", "sum.dim_IntList", "mean", "mean.dim")
def total(call: OpCall) -> Iterator[ScratchStep]:
    tensor, result = call["self"], call.result
    # Only from 16 to 32 bits is the cast done on the fly (ReduceOpsUtils.h), so counting a mask copies it as int64.
    if tensor.dtype is not result.dtype and not (tensor.is_floating_point() and result.dtype is torch.float32):
        yield Temporary(tensor.numel() * result.element_size())
    if not tensor.numel() or result.numel() == 1:
        return
    reduced = {dim % tensor.dim() for dim in call["dim"]}
    innermost = min((dim for dim in range(tensor.dim()) if tensor.size(dim) > 1), key=tensor.stride)
    if innermost in reduced:
        return
    columns = result.numel()
    rows = tensor.numel() // columns
    while rows > 1 and rows * columns * tensor.element_size() > _LARGEST_INPUT_BYTES:
        rows //= 2
    vector = math.gcd(4, tensor.size(innermost)) if tensor.stride(innermost) == 1 else 1
    yield Temporary(_staged_values(call.card, rows, columns, vector) * accumulator_bytes(result.dtype))
