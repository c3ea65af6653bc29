"""Ops that torch writes in other ops, the same way on every device. Paths are under aten/src/ATen/native/.

Losses of that kind are in `losses.py`.
"""

from collections.abc import Iterator

import torch

from lightning_memsize.rehearsal.kernels.registry import (
    OpCall,
    Proceed,
    ScratchStep,
    Temporary,
    composite,
    outputs,
    scratch,
)


@scratch("any", "logsumexp")
def logsumexp(call: OpCall) -> Iterator[ScratchStep]:
    """The kernel computes `(x - max).exp_().sum()`, and so holds the difference (ReduceOps.cpp)."""
    yield Temporary(call["self"].numel() * call.result.element_size())


@scratch("any", "_safe_softmax")
def safe_softmax(call: OpCall) -> Iterator[ScratchStep]:
    """The kernel makes a boolean for each score, to find rows that are all masked out (transformers/attention.cpp)."""
    yield Temporary(call["self"].numel())


@composite("any", "linear")
def linear(call: OpCall, proceed: Proceed) -> torch.Tensor:
    """Add a bias that cannot be fused in place, as torch does except under a dispatch mode (Linear.cpp)."""
    tensor = call["input"]
    bias = call["bias"]
    if bias is None or tensor.dim() <= 2 or tensor.is_contiguous():
        return proceed()
    # Autocast calls this op again once it has cast the arguments.
    if torch.is_autocast_enabled("cpu"):
        return proceed()
    return torch.matmul(tensor, call["weight"].t()).add_(bias)


@outputs("any", "_grouped_mm")
def grouped_matmul(call: OpCall) -> torch.Tensor:
    """The meta kernel insists on bf16, where the real op falls back to a loop of matmuls."""
    left = call["self"]
    right = call["mat2"]
    shape = [left.size(-2), right.size(-1)]
    # If only one operand is a batch of matrices, the groups' products lie together in one matrix.
    if left.dim() == right.dim():
        groups = call["offs"].size(0) if left.dim() == 2 else left.size(0)
        shape.insert(0, groups)
    return left.new_empty(shape, dtype=call["out_dtype"] or left.dtype)
