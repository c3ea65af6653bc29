"""Composite ops that pick another kernel, and so save other tensors, when their input is on a GPU."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from lightning_memsize._compat.dispatch import call_aten
from lightning_memsize.kernels.rules import OpCall, composite


@composite("cuda", "dropout")
def dropout(call: OpCall, proceed: Callable[[], Any]) -> torch.Tensor:
    """The fused kernel saves a one-byte mask (aten/src/ATen/native/Dropout.cpp)."""
    if call["train"] and 0 < call["p"] < 1 and call["input"].numel():
        return torch.native_dropout(call["input"], call["p"], True)[0]
    return proceed()


@composite("cuda", "softmax.int", "log_softmax.int")
def softmax(call: OpCall, proceed: Callable[[], Any]) -> torch.Tensor:
    """From fp16, and only from fp16, the cast to fp32 is fused (aten/src/ATen/native/SoftMax.cpp)."""
    if call["self"].dtype is torch.float16 and call["dtype"] is torch.float32:
        return call_aten("_" + call.name.removesuffix(".int"), call["self"], call["dim"], True)
    return proceed()
