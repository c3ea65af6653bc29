"""Composite ops that pick another kernel, and so save other tensors, when their input is on a GPU.

Paths are under aten/src/ATen/native/.
"""

from collections.abc import Callable
from typing import Any

import torch

from lightning_memsize._compat.torch_dispatch import call_aten
from lightning_memsize.rehearsal.kernels.cuda.autocast import autocast_off
from lightning_memsize.rehearsal.kernels.registry import OpCall, composite


@composite("cuda", "dropout")
def dropout(call: OpCall, proceed: Callable[[], Any]) -> torch.Tensor:
    """The fused kernel saves a one-byte mask (Dropout.cpp)."""
    if call["train"] and 0 < call["p"] < 1 and call["input"].numel():
        return torch.native_dropout(call["input"], call["p"], True)[0]
    return proceed()


@composite("cuda", "softmax.int", "log_softmax.int")
def softmax(call: OpCall, proceed: Callable[[], Any]) -> torch.Tensor:
    """From fp16, and only from fp16, the cast to fp32 is fused (SoftMax.cpp)."""
    if call["self"].dtype is torch.float16 and call["dtype"] is torch.float32:
        return call_aten("_" + call.name.removesuffix(".int"), call["self"], call["dim"], True)
    return proceed()


@composite("cuda", "rms_norm")
def rms_norm(call: OpCall, proceed: Callable[[], Any]) -> torch.Tensor:
    """The fused kernel (pytorch/pytorch#153666) saves only its input and one number for each row.

    A CPU tensor cannot reach it. Layer norm runs the same kernel and saves one more number for each row, so it
    is used.
    """
    tensor, weight = call["input"], call["weight"]
    if call.target.torch_version < (2, 9) or (weight is not None and weight.dtype is not tensor.dtype):
        return proceed()
    with autocast_off():
        return torch.native_layer_norm(tensor, call["normalized_shape"], weight, None, call["eps"] or 0.0)[0]


@composite("cuda", "group_norm")
def group_norm(call: OpCall, proceed: Callable[[], Any]) -> torch.Tensor:
    """Only the CPU kernel takes channels last, so on a GPU a copy is made, and before 2.14 saved (group_norm.cpp)."""
    if call["input"].is_contiguous():
        return proceed()
    if call.target.torch_version >= (2, 14):
        tensor = call["input"]
        sizes = tensor.size(0), tensor.size(1), tensor.shape[2:].numel(), call["num_groups"]
        return torch.native_group_norm(tensor, call["weight"], call["bias"], *sizes, call["eps"])[0]
    return torch.group_norm(**{**call.arguments, "input": call["input"].contiguous()})
