"""Results of ops whose meta kernel is missing, or stricter than the real one."""

from __future__ import annotations

import torch

from lightning_memsize.kernels.registry import OpCall, outputs


@outputs("any", "_grouped_mm")
def grouped_matmul(call: OpCall) -> torch.Tensor:
    """The meta kernel insists on bf16, where the real op falls back to a loop of matmuls."""
    left, right, offsets = call["self"], call["mat2"], call["offs"]
    groups = (offsets.size(0),) if left.dim() == right.dim() == 2 else left.shape[:1] * (left.dim() == right.dim())
    return left.new_empty((*groups, left.size(-2), right.size(-1)), dtype=call["out_dtype"] or left.dtype)
