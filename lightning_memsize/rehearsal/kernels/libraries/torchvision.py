"""The autocast rule that torchvision brings for its own ops (torchvision/csrc/ops/autocast)."""

from typing import Any

import torch

from lightning_memsize._compat.torch_dispatch import aten_op
from lightning_memsize.rehearsal.kernels.cuda.autocast import autocast_off
from lightning_memsize.rehearsal.kernels.registry import OpCall, Proceed, composite

_OPS = ("nms", "roi_align", "roi_pool", "ps_roi_align", "ps_roi_pool", "deform_conv2d")


@composite("cuda", *(f"torchvision::{name}" for name in _OPS))
def in_float32(call: OpCall, proceed: Proceed) -> Any:
    """Under autocast, run the op in fp32, and cast its results back to the dtype of its input."""
    op = aten_op(call.name)
    if op is None or not torch.is_autocast_enabled("cuda"):
        return proceed()
    with autocast_off():
        result = op(**{name: _to_float32(value) for name, value in call.arguments.items()})
    if "input" not in call.arguments:  # `nms` returns indices.
        return result
    dtype = call["input"].dtype
    if isinstance(result, tuple):
        return tuple(tensor.to(dtype) for tensor in result)
    return result.to(dtype)


def _to_float32(value: Any) -> Any:
    """Cast a floating-point tensor to fp32, unless it is in fp64. Return any other value as it is."""
    if isinstance(value, torch.Tensor) and value.is_floating_point() and value.dtype is not torch.float64:
        return value.float()
    return value
