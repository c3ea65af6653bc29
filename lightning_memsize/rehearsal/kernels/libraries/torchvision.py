"""torchvision's ops bring their own autocast rule (torchvision/csrc/ops/autocast): fp32 inside, and back after."""

from collections.abc import Callable
from typing import Any

import torch

from lightning_memsize._compat.torch_dispatch import aten_op
from lightning_memsize.rehearsal.kernels.cuda.autocast import autocast_off
from lightning_memsize.rehearsal.kernels.registry import OpCall, composite

_OPS = ("nms", "roi_align", "roi_pool", "ps_roi_align", "ps_roi_pool", "deform_conv2d")


def _is_float(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and value.is_floating_point() and value.dtype is not torch.float64


@composite("cuda", *(f"torchvision::{name}" for name in _OPS))
def in_float32(call: OpCall, proceed: Callable[[], Any]) -> Any:
    op = aten_op(call.name)
    if op is None or not torch.is_autocast_enabled("cuda"):
        return proceed()
    with autocast_off():
        result = op(**{name: value.float() if _is_float(value) else value for name, value in call.arguments.items()})
    if "input" not in call.arguments:
        return result
    dtype = call["input"].dtype
    return tuple(item.to(dtype) for item in result) if isinstance(result, tuple) else result.to(dtype)
