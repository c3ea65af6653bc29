"""Losses that torch writes in other ops, the same way on every device. Paths are under aten/src/ATen/native/."""

from collections.abc import Iterator
from typing import Any

import torch

from lightning_memsize._compat.torch_dispatch import call_aten
from lightning_memsize._compat.torch_tensors import has_storage
from lightning_memsize.rehearsal.kernels.registry import (
    OpCall,
    Proceed,
    ScratchStep,
    Temporary,
    composite,
    outputs,
    scratch,
)

# Values of `at::Reduction`, which an op's `reduction` argument holds.
_NO_REDUCTION = 0
_MEAN = 1


def _is_reduced(call: OpCall) -> bool:
    return call["reduction"] != _NO_REDUCTION


def _elementwise_loss(call: OpCall) -> torch.Tensor:
    """Return a tensor like the loss before it is reduced."""
    shape = torch.broadcast_shapes(call["self"].shape, call["target"].shape)
    dtype = torch.result_type(call["self"], call["target"])
    return call["self"].new_empty(shape, dtype=dtype)


@outputs("any", "mse_loss", "smooth_l1_loss", "binary_cross_entropy")
def shrunk_loss(call: OpCall) -> torch.Tensor:
    """The result is made at full size and then resized to a scalar, which keeps its storage (Loss.cpp).

    In torch 2.16, only binary cross entropy still does that.
    """
    loss = _elementwise_loss(call)
    if not _is_reduced(call):
        return loss
    if call.name == "binary_cross_entropy" or call.target.torch_version < (2, 16):
        return loss.resize_(())
    return loss.new_empty(())


@scratch("any", "mse_loss", "smooth_l1_loss", "huber_loss")
def unreduced_loss(call: OpCall) -> Iterator[ScratchStep]:
    """A loss that is reduced is first computed for every element."""
    if _is_reduced(call):
        yield Temporary(_elementwise_loss(call).nbytes)


@outputs("any", "multilabel_margin_loss_forward")
def multilabel_margin(call: OpCall) -> tuple[torch.Tensor, torch.Tensor]:
    """The op has no meta kernel, and the real one takes time in the square of the classes.

    Follows LossMultiLabelMargin.cpp.
    """
    scores = call["self"]
    loss_shape = () if _is_reduced(call) else scores.shape[:-1]
    loss = scores.new_empty(loss_shape)
    is_target = scores.new_empty(call["target"].shape)
    return loss, is_target


@outputs("any", "multilabel_margin_loss_backward")
def multilabel_margin_backward(call: OpCall) -> torch.Tensor:
    """The gradient is a contiguous tensor in the shape of the scores."""
    return call["self"].new_empty(call["self"].shape)


@scratch("any", "binary_cross_entropy_with_logits")
def logistic_loss(call: OpCall) -> Iterator[ScratchStep]:
    """The kernel holds the log-sigmoid and the unreduced loss together (Loss.cpp)."""
    size_bytes = _elementwise_loss(call).nbytes
    yield Temporary(size_bytes)
    if _is_reduced(call):  # Otherwise the unreduced loss is the output.
        yield Temporary(size_bytes)


class _WeightedLogisticLoss(torch.autograd.Function):
    """Binary cross entropy with `pos_weight`, with a backward that works in place, as the real one does.

    torch's own formula does not work in place under a dispatch mode (autograd/FunctionsManual.cpp).
    """

    @staticmethod
    def forward(ctx: Any, logits: torch.Tensor, call: OpCall) -> torch.Tensor:
        ctx.save_for_backward(logits, call["target"], call["weight"], call["pos_weight"])
        return call_aten(call.name, **call.arguments)

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor, None]:
        logits, target, weight, pos_weight = ctx.saved_tensors
        positive = pos_weight * target
        result = positive.add(1).sub_(target).mul_(logits.sigmoid()).sub_(positive).mul_(gradient)
        if weight is not None:
            result.mul_(weight)
        return result, None


@composite("cuda", "binary_cross_entropy_with_logits")
def weighted_logistic_loss(call: OpCall, proceed: Proceed) -> torch.Tensor:
    """Use `_WeightedLogisticLoss` where there is a `pos_weight`, and only the logits need a gradient."""
    if call["pos_weight"] is None:
        return proceed()
    others = (call["target"], call["weight"], call["pos_weight"])
    if any(tensor is not None and tensor.requires_grad for tensor in others):
        return proceed()
    logits = call["self"]
    needs_gradient = torch.is_grad_enabled() and logits.requires_grad
    if not needs_gradient or not has_storage(logits):
        return proceed()
    return _WeightedLogisticLoss.apply(logits, call)


@composite("any", "ctc_loss.IntList", "ctc_loss.Tensor")
def ctc_loss(call: OpCall, proceed: Proceed) -> torch.Tensor:
    """Pass the lengths as lists, and take a mean outside the op.

    To take a mean, LossCTC.cpp writes the lengths into a tensor through a pointer, which a hollow tensor does not have.
    """
    is_mean = call["reduction"] == _MEAN
    if call.name == "ctc_loss.IntList" and not is_mean:
        return proceed()
    loss = torch.ctc_loss(
        call["log_probs"],
        call["targets"],
        _as_list(call["input_lengths"]),
        _as_list(call["target_lengths"]),
        call["blank"],
        _NO_REDUCTION if is_mean else call["reduction"],
        call["zero_infinity"],
    )
    if not is_mean:
        return loss
    # The ones stand for the target lengths, by which torch divides.
    return (loss / torch.ones_like(loss)).mean()


def _as_list(lengths: torch.Tensor | list[int]) -> list[int]:
    if isinstance(lengths, torch.Tensor):
        return lengths.flatten().tolist()
    return lengths
