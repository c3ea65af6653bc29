"""Rules for ops that torch spells out the same way on every device. Paths are under aten/src/ATen/native/."""

from collections.abc import Callable, Iterator
from typing import Any

import torch

from lightning_memsize.kernels.registry import OpCall, ScratchStep, Temporary, composite, outputs, scratch


@scratch("any", "logsumexp")
def logsumexp(call: OpCall) -> Iterator[ScratchStep]:
    """Spelled out as `(x - max).exp_().sum()` (ReduceOps.cpp)."""
    yield Temporary(call["self"].numel() * call.result.element_size())


@scratch("any", "_safe_softmax")
def safe_softmax(call: OpCall) -> Iterator[ScratchStep]:
    """It looks for rows that are masked out entirely (transformers/attention.cpp)."""
    yield Temporary(call["self"].numel())


def _elementwise_loss(call: OpCall) -> torch.Tensor:
    shape = torch.broadcast_shapes(call["self"].shape, call["target"].shape)
    return call["self"].new_empty(shape, dtype=torch.result_type(call["self"], call["target"]))


@outputs("any", "mse_loss", "smooth_l1_loss", "binary_cross_entropy")
def shrunk_loss(call: OpCall) -> torch.Tensor:
    """The result is made at full size and then resized to a scalar, which keeps its storage (Loss.cpp).

    In torch 2.16, only binary cross entropy still does that.
    """
    loss = _elementwise_loss(call)
    if not call["reduction"]:
        return loss
    shrinks = call.name == "binary_cross_entropy" or call.target.torch_version < (2, 16)
    return loss.resize_(()) if shrinks else loss.new_empty(())


@scratch("any", "mse_loss", "smooth_l1_loss", "huber_loss")
def unreduced_loss(call: OpCall) -> Iterator[ScratchStep]:
    if call["reduction"]:
        yield Temporary(_elementwise_loss(call).nbytes)


@scratch("any", "binary_cross_entropy_with_logits")
def logistic_loss(call: OpCall) -> Iterator[ScratchStep]:
    """It holds the log-sigmoid and the unreduced loss together (Loss.cpp)."""
    yield from (Temporary(_elementwise_loss(call).nbytes) for _ in range(2 if call["reduction"] else 1))


@composite("any", "linear")
def linear(call: OpCall, proceed: Callable[[], Any]) -> torch.Tensor:
    """A bias that cannot be fused is added in place, except under a dispatch mode (Linear.cpp)."""
    tensor, bias = call["input"], call["bias"]
    # Autocast calls this op again once it has cast the arguments.
    if bias is None or tensor.dim() <= 2 or tensor.is_contiguous() or torch.is_autocast_enabled("cpu"):
        return proceed()
    return torch.matmul(tensor, call["weight"].t()).add_(bias)


@outputs("any", "_grouped_mm")
def grouped_matmul(call: OpCall) -> torch.Tensor:
    """The meta kernel insists on bf16, where the real op falls back to a loop of matmuls."""
    left, right, offsets = call["self"], call["mat2"], call["offs"]
    groups = (offsets.size(0),) if left.dim() == right.dim() == 2 else left.shape[:1] * (left.dim() == right.dim())
    return left.new_empty((*groups, left.size(-2), right.size(-1)), dtype=call["out_dtype"] or left.dtype)
