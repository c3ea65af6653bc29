"""What bitsandbytes allocates around its CUDA kernels (bitsandbytes/backends/cuda/ops.py, 0.46 to 0.51).

That code is loaded only where there is a GPU, and calls its kernels through ctypes, so it cannot be traced itself.
"""

import math
from typing import Any

import torch
from torch import Tensor

from lightning_memsize.calibration import FEATURES_PER_INT8_OUTLIER
from lightning_memsize.rehearsal.kernels.registry import written_out

# Up to this many rows, every card multiplies without unpacking the weight. Some do so for more, and then need less.
_MOST_FUSED_ROWS = 4


def _op(*names: str) -> Any:
    return written_out("cuda", *(f"bitsandbytes::{name}" for name in names))


@_op(
    *("optimizer_update_32bit", "optimizer_update_8bit_blockwise", "int8_linear_matmul.out"),
    *("dequantize_4bit.out", "dequantize_blockwise.out", "gemv_4bit.out"),
)
def in_place(*args: Any, **kwargs: Any) -> None:
    return None


@_op("quantize_blockwise")
def quantize(values: Tensor, code: Tensor, block: int) -> tuple[Tensor, Tensor]:
    scales = values.new_empty(math.ceil(values.numel() / block), dtype=torch.float32)
    return values.new_empty(values.shape, dtype=torch.uint8), scales


@_op("dequantize_blockwise")
def dequantize(packed: Tensor, scales: Tensor, code: Tensor, block: int, dtype: torch.dtype) -> Tensor:
    return torch.empty_like(packed, dtype=dtype)


@_op("quantize_4bit")
def quantize_4bit(values: Tensor, block: int, kind: str, storage: torch.dtype) -> tuple[Tensor, Tensor]:
    values = values.contiguous()
    scales = values.new_empty(math.ceil(values.numel() / block), dtype=torch.float32)
    return values.new_empty(math.ceil(values.numel() / 2 / storage.itemsize), 1, dtype=storage), scales


@_op("dequantize_4bit")
def dequantize_4bit(packed: Tensor, scales: Tensor, block: int, kind: str, shape: Any, dtype: torch.dtype) -> Tensor:
    return packed.new_empty(shape, dtype=dtype)


@_op("gemv_4bit")
def gemv_4bit(rows: Tensor, packed: Tensor, shape: Any, *args: Any) -> Tensor:
    return rows.new_empty(*rows.shape[:-1], shape[0])


@_op("gemm_4bit")
def gemm_4bit(
    rows: Tensor,
    packed: Tensor,
    shape: Any,
    scales: Tensor,
    block: int,
    kind: str,
    bias: Tensor | None = None,
    packed_scales: Tensor | None = None,
    *args: Any,
) -> Tensor:
    if rows.shape[:-1].numel() <= _MOST_FUSED_ROWS:
        return gemv_4bit(rows, packed, shape)
    if packed_scales is not None:
        _scales = [torch.empty_like(packed_scales, dtype=torch.float32) for _ in range(2)]
    return torch.nn.functional.linear(rows, rows.new_empty(shape), bias)


@_op("int8_linear_matmul")
def int8_matmul(rows: Tensor, weight: Tensor) -> Tensor:
    rows, weight = rows.contiguous(), weight.contiguous()
    return rows.new_empty(*rows.shape[:-1], len(weight), dtype=torch.int32)


@_op("int8_mm_dequant")
def int8_dequantize(sums: Tensor, row_scales: Tensor, column_scales: Tensor, dtype: Any = None, *args: Any) -> Tensor:
    return torch.empty_like(sums, dtype=torch.float16).to(dtype or torch.float16)


@_op("int8_vectorwise_quant")
def int8_quantize(values: Tensor, threshold: float = 0.0) -> tuple[Tensor, Tensor, Tensor | None]:
    values = values.contiguous()
    scales = values.new_empty(values.shape[:-1].numel(), dtype=torch.float32)
    packed = torch.empty_like(values, dtype=torch.int8)
    if not threshold:
        return packed, scales, None
    _outliers = values.abs() >= threshold
    return packed, scales, torch.arange(math.ceil(values.size(-1) / FEATURES_PER_INT8_OUTLIER), device=values.device)


@_op("int8_double_quant")
def int8_quantize_twice(values: Tensor, threshold: float = 0.0) -> tuple[Tensor | None, ...]:
    by_row, row_scales, columns = int8_quantize(values, threshold)
    column_scales = values.abs().flatten(0, -2).amax(0).float()
    if threshold:
        outliers = torch.empty_like(values, dtype=torch.bool)
        values = values.masked_fill(outliers, 0)
    return by_row, (values * 127 / column_scales).round().to(torch.int8), row_scales, column_scales, columns
