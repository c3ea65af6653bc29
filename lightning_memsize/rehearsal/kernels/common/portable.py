"""Rules for ops that torch spells out the same way on every device. Paths are under aten/src/ATen/native/."""

from collections.abc import Callable, Iterator
from typing import Any

import torch

from lightning_memsize._compat.torch_dispatch import call_aten
from lightning_memsize._compat.torch_tensors import has_storage
from lightning_memsize.rehearsal.kernels.registry import OpCall, ScratchStep, Temporary, composite, outputs, scratch

_MEAN = 1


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


@outputs("any", "multilabel_margin_loss_forward")
def multilabel_margin(call: OpCall) -> tuple[torch.Tensor, torch.Tensor]:
    """It has no meta kernel, and the real one takes time in the square of the classes (LossMultiLabelMargin.cpp)."""
    tensor = call["self"]
    return tensor.new_empty(() if call["reduction"] else tensor.shape[:-1]), tensor.new_empty(call["target"].shape)


@outputs("any", "multilabel_margin_loss_backward")
def multilabel_margin_backward(call: OpCall) -> torch.Tensor:
    return call["self"].new_empty(call["self"].shape)


@scratch("any", "binary_cross_entropy_with_logits")
def logistic_loss(call: OpCall) -> Iterator[ScratchStep]:
    """It holds the log-sigmoid and the unreduced loss together (Loss.cpp)."""
    yield from (Temporary(_elementwise_loss(call).nbytes) for _ in range(2 if call["reduction"] else 1))


class _WeightedLogisticLoss(torch.autograd.Function):
    """Backward works in place, which its formula does not under a dispatch mode (autograd/FunctionsManual.cpp)."""

    @staticmethod
    def forward(ctx: Any, logits: torch.Tensor, call: OpCall) -> torch.Tensor:
        ctx.save_for_backward(logits, call["target"], call["weight"], call["pos_weight"])
        return call_aten(call.name, **call.arguments)

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor, None]:
        logits, target, weight, pos_weight = ctx.saved_tensors
        positive = pos_weight * target
        result = positive.add(1).sub_(target).mul_(logits.sigmoid()).sub_(positive).mul_(gradient)
        return result if weight is None else result.mul_(weight), None


@composite("cuda", "binary_cross_entropy_with_logits")
def weighted_logistic_loss(call: OpCall, proceed: Callable[[], Any]) -> torch.Tensor:
    logits, *others = (call[name] for name in ("self", "target", "weight", "pos_weight"))
    plain = call["pos_weight"] is None or any(item is not None and item.requires_grad for item in others)
    if plain or not (torch.is_grad_enabled() and logits.requires_grad) or not has_storage(logits):
        return proceed()
    return _WeightedLogisticLoss.apply(logits, call)


@composite("any", "ctc_loss.IntList", "ctc_loss.Tensor")
def ctc_loss(call: OpCall, proceed: Callable[[], Any]) -> torch.Tensor:
    """For a mean, LossCTC.cpp writes the lengths into a tensor through a pointer, which a hollow one does not have."""
    lengths = [call[name] for name in ("input_lengths", "target_lengths")]
    if call.name == "ctc_loss.IntList" and call["reduction"] != _MEAN:
        return proceed()
    inputs, targets = [item.flatten().tolist() if isinstance(item, torch.Tensor) else item for item in lengths]
    reduction = 0 if call["reduction"] == _MEAN else call["reduction"]
    loss = torch.ctc_loss(
        call["log_probs"], call["targets"], inputs, targets, call["blank"], reduction, call["zero_infinity"]
    )
    return (loss / torch.ones_like(loss)).mean() if call["reduction"] == _MEAN else loss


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
