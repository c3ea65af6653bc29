"""What bitsandbytes allocates around its CUDA kernels (bitsandbytes/backends/cuda/ops.py, 0.46 to 0.51).

That code is loaded only where there is a GPU, and calls its kernels through ctypes, so it cannot be traced itself.
"""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from lightning_memsize.calibration import FEATURES_PER_INT8_OUTLIER
from lightning_memsize.rehearsal.kernels.registry import SubstituteRule, substitute

# Up to this many rows, every GPU multiplies without unpacking the weight. Some do so for more, and then need less.
_MOST_FUSED_ROWS = 4


def _bitsandbytes_op(*names: str) -> Callable[[SubstituteRule], SubstituteRule]:
    """Register a substitute for these ops of bitsandbytes."""
    return substitute("cuda", *(f"bitsandbytes::{name}" for name in names))


def _block_scales(values: Tensor, block_size: int) -> Tensor:
    """Return the `absmax` tensor, which holds one fp32 scale for each block of values."""
    return values.new_empty(math.ceil(values.numel() / block_size), dtype=torch.float32)


@_bitsandbytes_op(
    "optimizer_update_32bit",
    "optimizer_update_8bit_blockwise",
    "int8_linear_matmul.out",
    "dequantize_4bit.out",
    "dequantize_blockwise.out",
    "gemv_4bit.out",
)
def in_place(*args: Any, **kwargs: Any) -> None:
    """These ops write into their arguments, and allocate nothing."""


@_bitsandbytes_op("quantize_blockwise")
def quantize(values: Tensor, code: Tensor, block_size: int) -> tuple[Tensor, Tensor]:
    """Return one byte for each value, and the scales."""
    scales = _block_scales(values, block_size)
    packed = values.new_empty(values.shape, dtype=torch.uint8)
    return packed, scales


@_bitsandbytes_op("dequantize_blockwise")
def dequantize(packed: Tensor, scales: Tensor, code: Tensor, block_size: int, dtype: torch.dtype) -> Tensor:
    """Return one number of `dtype` for each packed byte."""
    return torch.empty_like(packed, dtype=dtype)


@_bitsandbytes_op("quantize_4bit")
def quantize_4bit(values: Tensor, block_size: int, quant_type: str, storage: torch.dtype) -> tuple[Tensor, Tensor]:
    """Return a column of the dtype `storage` that holds two values in each byte, and the scales."""
    values = values.contiguous()
    scales = _block_scales(values, block_size)
    packed_length = math.ceil(values.numel() / 2 / storage.itemsize)
    packed = values.new_empty(packed_length, 1, dtype=storage)
    return packed, scales


@_bitsandbytes_op("dequantize_4bit")
def dequantize_4bit(
    packed: Tensor, scales: Tensor, block_size: int, quant_type: str, shape: Any, dtype: torch.dtype
) -> Tensor:
    """Return the unpacked tensor, in its original shape."""
    return packed.new_empty(shape, dtype=dtype)


@_bitsandbytes_op("gemv_4bit")
def gemv_4bit(rows: Tensor, packed: Tensor, weight_shape: Any, *args: Any) -> Tensor:
    """The fused kernel reads the packed weight, and allocates only the product."""
    return rows.new_empty(*rows.shape[:-1], weight_shape[0])


@_bitsandbytes_op("gemm_4bit")
def gemm_4bit(
    rows: Tensor,
    packed: Tensor,
    weight_shape: Any,
    scales: Tensor,
    block_size: int,
    quant_type: str,
    bias: Tensor | None = None,
    packed_scales: Tensor | None = None,
    *args: Any,
) -> Tensor:
    """Beyond a few rows, the op unpacks the weight, and before that the scales if they are quantized too."""
    if rows.shape[:-1].numel() <= _MOST_FUSED_ROWS:
        return gemv_4bit(rows, packed, weight_shape)
    if packed_scales is not None:
        _unpacked_scales = [torch.empty_like(packed_scales, dtype=torch.float32) for _ in range(2)]
    return torch.nn.functional.linear(rows, rows.new_empty(weight_shape), bias)


@_bitsandbytes_op("int8_linear_matmul")
def int8_matmul(rows: Tensor, weight: Tensor) -> Tensor:
    """Return the product in int32, from contiguous operands."""
    rows = rows.contiguous()
    weight = weight.contiguous()
    return rows.new_empty(*rows.shape[:-1], len(weight), dtype=torch.int32)


@_bitsandbytes_op("int8_mm_dequant")
def int8_dequantize(sums: Tensor, row_scales: Tensor, column_scales: Tensor, dtype: Any = None, *args: Any) -> Tensor:
    """The kernel writes fp16, which is then cast to `dtype`."""
    return torch.empty_like(sums, dtype=torch.float16).to(dtype or torch.float16)


@_bitsandbytes_op("int8_vectorwise_quant")
def int8_quantize(values: Tensor, threshold: float = 0.0) -> tuple[Tensor, Tensor, Tensor | None]:
    """Return the values in int8, a scale for each row, and, given a threshold, the columns that hold outliers."""
    values = values.contiguous()
    scales = values.new_empty(values.shape[:-1].numel(), dtype=torch.float32)
    packed = torch.empty_like(values, dtype=torch.int8)
    if not threshold:
        return packed, scales, None
    _is_outlier = values.abs() >= threshold
    outlier_count = math.ceil(values.size(-1) / FEATURES_PER_INT8_OUTLIER)
    return packed, scales, torch.arange(outlier_count, device=values.device)


@_bitsandbytes_op("int8_double_quant")
def int8_quantize_twice(values: Tensor, threshold: float = 0.0) -> tuple[Tensor | None, ...]:
    """Quantize by row with the kernel, and by column with ordinary ops."""
    by_row, row_scales, outlier_columns = int8_quantize(values, threshold)
    column_scales = values.abs().flatten(0, -2).amax(0).float()
    if threshold:
        is_outlier = torch.empty_like(values, dtype=torch.bool)
        values = values.masked_fill(is_outlier, 0)
    by_column = (values * 127 / column_scales).round().to(torch.int8)
    return by_row, by_column, row_scales, column_scales, outlier_columns
