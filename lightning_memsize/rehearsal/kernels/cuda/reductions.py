"""The staging buffer, through which CUDA's reductions combine the results of several thread blocks.

Follows `setReduceConfig` in aten/src/ATen/native/cuda/Reduce.cuh. The input is seen as a matrix with one column for
each element of the result. The buffer is only large for sums down columns, such as a bias gradient, so reductions along
the innermost dimension are left out.

For example, to sum 16,384 rows of 3,072 floats on an H100, each thread reads 4 columns at a time, in blocks of 32 x 4
threads. 24 blocks span the columns, which would leave the GPU idle, so 88 blocks share the rows. The buffer then has
3,072 x 88 x 32 x 4 floats, or 132 MiB.
"""

import math
from collections.abc import Iterator

import torch

from lightning_memsize.gpus import threads_per_multiprocessor
from lightning_memsize.records.target import GpuSpec
from lightning_memsize.rehearsal.kernels.cuda.platform import WARP_SIZE
from lightning_memsize.rehearsal.kernels.dtypes import HALF_DTYPES, INT64_BYTES, accumulator_bytes
from lightning_memsize.rehearsal.kernels.layouts import contiguous
from lightning_memsize.rehearsal.kernels.registry import OpCall, Proceed, ScratchStep, Temporary, decomposition, scratch

_MOST_THREADS_PER_BLOCK = 512
_WIDEST_VECTOR = 4
_FEWEST_VALUES_PER_THREAD = 16
_MOST_VALUES_PER_THREAD = 256
# The kernel indexes bytes with 32 bits, so a larger input is halved until each part can be.
_LARGEST_INPUT_BYTES = 2**31


@scratch("cuda", "sum", "sum.dim_IntList", "mean", "mean.dim", "nansum", "prod", "prod.dim_int")
@scratch("cuda", "linalg_vector_norm", "norm.ScalarOpt_dim", "norm.ScalarOpt_dim_dtype")
def sums_and_products(call: OpCall) -> Iterator[ScratchStep]:
    """An input of another dtype than the result is cast first, so counting a mask copies it as int64.

    Only from 16 to 32 bits is the cast done on the fly (ReduceOpsUtils.h).
    """
    tensor = call["self"]
    dtype = call.result.dtype
    casts_on_the_fly = tensor.dtype in HALF_DTYPES and dtype is torch.float32
    if tensor.dtype is not dtype and not casts_on_the_fly and not tensor.is_complex():
        yield Temporary(tensor.numel() * dtype.itemsize)
    yield from _staging_buffer(call, accumulator_bytes(dtype))


@scratch("cuda", "var.correction", "std.correction", "var_mean.correction", "std_mean.correction")
def moments(call: OpCall) -> Iterator[ScratchStep]:
    """Welford's method carries a mean, a sum of squares and two counts (SharedReduceOps.h)."""
    return _staging_buffer(call, 4 * accumulator_bytes(call["self"].dtype))


@scratch("cuda", "max.dim", "min.dim", "argmax", "argmin")
def extreme_and_position(call: OpCall) -> Iterator[ScratchStep]:
    """The kernel carries a value and an int64, as an aligned pair. Without a dimension, the input is flattened."""
    if call["dim"] is None:
        yield contiguous(call["self"])
    yield from _staging_buffer(call, 2 * INT64_BYTES)


@scratch("cuda", "amax", "amin", "aminmax")
def extremes(call: OpCall) -> Iterator[ScratchStep]:
    """The kernel carries one value of the input's dtype for each extreme."""
    if call["dim"] is None:  # Only `aminmax` has that default, and then copies a strided input (ReduceOps.cpp).
        yield contiguous(call["self"])
    extreme_count = 2 if call.name == "aminmax" else 1
    yield from _staging_buffer(call, extreme_count * call["self"].element_size())


@scratch("cuda", "any.dim", "any.dims", "all.dim", "all.dims")
def any_and_all(call: OpCall) -> Iterator[ScratchStep]:
    """The kernel carries one truth value, and reads an input of any dtype as it is."""
    return _staging_buffer(call, torch.bool.itemsize)


@decomposition("cuda", "count_nonzero.dim_IntList")
def count_nonzero(call: OpCall, proceed: Proceed) -> torch.Tensor:
    """The count is the sum of a mask (TensorAdvancedIndexing.cpp)."""
    mask = call["self"]
    if mask.dtype is not torch.bool:
        mask = mask != 0
    return mask.sum(call["dim"])


def _staging_buffer(call: OpCall, value_bytes: int) -> Iterator[Temporary]:
    """Yield the buffer of a reduction down columns, whose running value takes `value_bytes`."""
    tensor = call["self"]
    dims = call.arguments.get("dim")
    if isinstance(dims, int):
        dims = [dims]
    if not dims or tensor.dim() == 0 or tensor.numel() == 0:
        return
    reduced_dims = {dim % tensor.dim() for dim in dims}
    innermost_first = sorted((dim for dim in range(tensor.dim()) if tensor.size(dim) > 1), key=tensor.stride)
    if not innermost_first or innermost_first[0] in reduced_dims:
        return

    columns = math.prod(tensor.size(dim) for dim in innermost_first if dim not in reduced_dims)
    rows = tensor.numel() // columns
    while rows > 1 and rows * columns * tensor.element_size() > _LARGEST_INPUT_BYTES:
        rows //= 2
    vector_size = _vector_size(tensor, innermost_first, reduced_dims)
    yield Temporary(_staged_values(call.gpu, rows, columns, vector_size) * value_bytes)


def _vector_size(tensor: torch.Tensor, innermost_first: list[int], reduced_dims: set[int]) -> int:
    """Return how many columns a thread reads at a time: 1, 2 or 4.

    The number must divide the length of the run of adjacent columns, and every stride beyond that run.
    """
    outer_dims = list(innermost_first)
    adjacent_columns = 1
    for dim in innermost_first:
        if dim in reduced_dims or tensor.stride(dim) != adjacent_columns:
            break
        adjacent_columns *= tensor.size(dim)
        outer_dims.remove(dim)
    outer_strides = [tensor.stride(dim) for dim in outer_dims]
    return math.gcd(_WIDEST_VECTOR, adjacent_columns, *outer_strides)


def _staged_values(gpu: GpuSpec, rows: int, columns: int, vector_size: int) -> int:
    """Return the number of values in the buffer, which is 0 if one thread block handles a whole column."""
    most_threads = _MOST_THREADS_PER_BLOCK // vector_size
    vectors_per_row = columns // vector_size
    least_block_width = min(_floor_power_of_two(vectors_per_row), WARP_SIZE)
    block_height = min(_floor_power_of_two(rows), most_threads // least_block_width)
    block_width = min(_floor_power_of_two(vectors_per_row), most_threads // block_height)

    values_per_thread = math.ceil(rows / block_height)
    blocks_across = math.ceil(vectors_per_row / block_width)
    blocks_per_multiprocessor = threads_per_multiprocessor(gpu) // (block_width * block_height)
    blocks_to_fill_gpu = gpu.multiprocessors * blocks_per_multiprocessor
    if values_per_thread < _MOST_VALUES_PER_THREAD or blocks_across > blocks_to_fill_gpu:
        return 0

    # Enough blocks share a column to fill the GPU, within the limits on what one thread adds up.
    blocks_down = math.ceil(blocks_to_fill_gpu / blocks_across)
    blocks_down = min(blocks_down, math.ceil(values_per_thread / _FEWEST_VALUES_PER_THREAD))
    blocks_down = max(blocks_down, math.ceil(values_per_thread / _MOST_VALUES_PER_THREAD))
    if blocks_down == 1:
        return 0
    return columns * blocks_down * block_width * vector_size


def _floor_power_of_two(number: int) -> int:
    """Return the largest power of two that does not exceed a positive number."""
    return 1 << (number.bit_length() - 1)
