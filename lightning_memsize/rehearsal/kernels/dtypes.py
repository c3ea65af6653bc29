"""Facts about dtypes that several kernels share."""

import torch

from lightning_memsize.units import FP32_BYTES

HALF_DTYPES = (torch.float16, torch.bfloat16)
INT32_BYTES = 4
INT64_BYTES = 8


def accumulator_bytes(dtype: torch.dtype) -> int:
    """Return the size of a running sum of this dtype. Kernels add 16-bit numbers up in 32 bits."""
    return max(dtype.itemsize, FP32_BYTES)
