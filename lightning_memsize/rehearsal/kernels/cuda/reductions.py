"""The buffer through which CUDA's reductions combine the results of several thread blocks.

Follows `setReduceConfig` in aten/src/ATen/native/cuda/Reduce.cuh. The buffer is only large for sums down columns,
such as a bias gradient, so reductions along the innermost dimension are left out.
"""

import math
from collections.abc import Callable, Iterator
from typing import Any

import torch

from lightning_memsize.gpus import threads_per_multiprocessor
from lightning_memsize.records.target import GpuSpec
from lightning_memsize.rehearsal.kernels.cuda.scratch import accumulator_bytes
from lightning_memsize.rehearsal.kernels.registry import OpCall, ScratchStep, Temporary, scratch, spelled

_WARP = 32
_MOST_THREADS = 512
_FEWEST_VALUES_PER_THREAD = 16
_MOST_VALUES_PER_THREAD = 256
# The kernel indexes bytes with 32 bits, so a larger input is halved until each part can be.
_LARGEST_INPUT_BYTES = 2**31


def _power_of_two_below(number: int, most: int) -> int:
    return min(1 << number.bit_length() - 1, most)


def _staged_values(gpu: GpuSpec, rows: int, columns: int, vector: int) -> int:
    threads, lanes = _MOST_THREADS // vector, columns // vector
    height = _power_of_two_below(rows, threads // _power_of_two_below(lanes, _WARP))
    width = _power_of_two_below(lanes, threads // height)
    values_per_thread, grid = math.ceil(rows / height), math.ceil(lanes / width)
    full_grid = gpu.multiprocessors * (threads_per_multiprocessor(gpu) // (width * height))
    if values_per_thread < _MOST_VALUES_PER_THREAD or grid > full_grid:
        return 0
    fewest, most = (math.ceil(values_per_thread / n) for n in (_MOST_VALUES_PER_THREAD, _FEWEST_VALUES_PER_THREAD))
    blocks = max(min(math.ceil(full_grid / grid), most), fewest)
    return columns * blocks * width * vector if blocks > 1 else 0


def _staging(call: OpCall, value_bytes: int) -> Temporary:
    tensor, dims = call["self"], call.arguments.get("dim")
    dims = [dims] if isinstance(dims, int) else dims
    if not (tensor.numel() and tensor.dim() and dims):
        return Temporary(0)
    reduced = {dim % tensor.dim() for dim in dims}
    order = sorted((dim for dim in range(tensor.dim()) if tensor.size(dim) > 1), key=tensor.stride)
    if not order or order[0] in reduced:
        return Temporary(0)
    columns = math.prod(tensor.size(dim) for dim in order if dim not in reduced)
    rows = tensor.numel() // columns
    while rows > 1 and rows * columns * tensor.element_size() > _LARGEST_INPUT_BYTES:
        rows //= 2
    # Columns are read several at a time if the run of adjacent ones, and every stride beyond it, allows.
    run = 1
    while order and order[0] not in reduced and tensor.stride(order[0]) == run:
        run *= tensor.size(order.pop(0))
    vector = math.gcd(4, run, *map(tensor.stride, order))
    return Temporary(_staged_values(call.gpu, rows, columns, vector) * value_bytes)


@scratch("cuda", "sum", "sum.dim_IntList", "mean", "mean.dim", "nansum", "prod", "prod.dim_int")
@scratch("cuda", "linalg_vector_norm", "norm.ScalarOpt_dim", "norm.ScalarOpt_dim_dtype")
def total(call: OpCall) -> Iterator[ScratchStep]:
    tensor, dtype = call["self"], call.result.dtype
    # Only from 16 to 32 bits is the cast done on the fly (ReduceOpsUtils.h), so counting a mask copies it as int64.
    widened = tensor.is_floating_point() and tensor.element_size() == 2 and dtype is torch.float32
    if tensor.dtype is not dtype and not (widened or tensor.is_complex()):
        yield Temporary(tensor.numel() * dtype.itemsize)
    yield _staging(call, accumulator_bytes(dtype))


@scratch("cuda", "var.correction", "std.correction", "var_mean.correction", "std_mean.correction")
def moments(call: OpCall) -> Iterator[ScratchStep]:
    """Welford's method carries a mean, a sum of squares and two counts (SharedReduceOps.h)."""
    yield _staging(call, 4 * accumulator_bytes(call["self"].dtype))


@scratch("cuda", "max.dim", "min.dim", "argmax", "argmin")
def extreme_and_position(call: OpCall) -> Iterator[ScratchStep]:
    """A value and an int64, as an aligned pair."""
    yield _staging(call, 16)


@scratch("cuda", "amax", "amin", "aminmax")
def extremes(call: OpCall) -> Iterator[ScratchStep]:
    yield _staging(call, call["self"].element_size() * (2 if call.name == "aminmax" else 1))


@spelled("cuda", "count_nonzero.dim_IntList")
def count_nonzero(call: OpCall, proceed: Callable[[], Any]) -> torch.Tensor:
    """TensorAdvancedIndexing.cpp."""
    tensor = call["self"]
    return (tensor if tensor.dtype is torch.bool else tensor != 0).sum(call["dim"])
