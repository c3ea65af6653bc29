"""Composite ops that pick another kernel, and so save other tensors, when their input is on a GPU.

Paths are under aten/src/ATen/native/.
"""

import torch

from lightning_memsize._compat.torch_dispatch import call_aten
from lightning_memsize.rehearsal.kernels.cuda.autocast import autocast_off
from lightning_memsize.rehearsal.kernels.registry import OpCall, Proceed, composite

_SOFTMAX_KERNELS = {"softmax.int": "_softmax", "log_softmax.int": "_log_softmax"}


@composite("cuda", "dropout")
def dropout(call: OpCall, proceed: Proceed) -> torch.Tensor:
    """The fused kernel saves a one-byte mask (Dropout.cpp)."""
    if call["train"] and 0 < call["p"] < 1 and call["input"].numel() > 0:
        return torch.native_dropout(call["input"], call["p"], True)[0]
    return proceed()


@composite("cuda", *_SOFTMAX_KERNELS)
def softmax(call: OpCall, proceed: Proceed) -> torch.Tensor:
    """From fp16, and only from fp16, the cast to fp32 is fused (SoftMax.cpp)."""
    if call["self"].dtype is torch.float16 and call["dtype"] is torch.float32:
        half_to_float = True
        return call_aten(_SOFTMAX_KERNELS[call.name], call["self"], call["dim"], half_to_float)
    return proceed()


@composite("cuda", "rms_norm")
def rms_norm(call: OpCall, proceed: Proceed) -> torch.Tensor:
    """The fused kernel (pytorch/pytorch#153666) saves only its input and one number for each row.

    A CPU tensor cannot reach that kernel. Layer norm stands in for it, since it runs the same code and saves only one
    more number for each row.
    """
    tensor = call["input"]
    weight = call["weight"]
    mixes_dtypes = weight is not None and weight.dtype is not tensor.dtype
    if call.target.torch_version < (2, 9) or mixes_dtypes:
        return proceed()
    eps = 0.0 if call["eps"] is None else call["eps"]
    with autocast_off():
        return torch.native_layer_norm(tensor, call["normalized_shape"], weight, None, eps)[0]


@composite("cuda", "group_norm")
def group_norm(call: OpCall, proceed: Proceed) -> torch.Tensor:
    """Only the CPU kernel takes channels last, so on a GPU a copy is made, and before 2.14 saved (group_norm.cpp)."""
    tensor = call["input"]
    if tensor.is_contiguous():
        return proceed()
    if call.target.torch_version < (2, 14):
        return torch.group_norm(**{**call.arguments, "input": tensor.contiguous()})
    # The kernel itself makes the copy, as `dense_inputs.py` says.
    batch, channels = tensor.shape[:2]
    pixels = tensor.shape[2:].numel()
    return torch.native_group_norm(
        tensor, call["weight"], call["bias"], batch, channels, pixels, call["num_groups"], call["eps"]
    )[0]
