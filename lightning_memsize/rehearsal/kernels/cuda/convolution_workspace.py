"""The workspace of one pass of a convolution: what cuDNN says, or else a rule of thumb.

Follows cudnn/ConvShared.cpp and cudnn/Conv_v8.cpp under aten/src/ATen/native/.
"""

import os
from collections.abc import Sequence

import torch

from lightning_memsize.cudnn import client
from lightning_memsize.cudnn.convolution import Convolution, Direction
from lightning_memsize.cudnn.device import describe
from lightning_memsize.records.notes import Omission
from lightning_memsize.rehearsal.kernels.cuda.platform import is_rocm
from lightning_memsize.rehearsal.kernels.registry import OpCall, Temporary
from lightning_memsize.units import MIB

_DIRECTIONS: dict[str, Direction] = {"output": "forward", "input": "data", "weight": "filter"}
# A transposed convolution is an ordinary one with the roles of its input and output exchanged.
_TRANSPOSED_DIRECTIONS: dict[str, Direction] = {"output": "data", "input": "forward", "weight": "filter"}
# For each dtype, the first compute capability whose tensor cores multiply it.
_FIRST_TENSOR_CORES = {torch.float16: (7, 0), torch.bfloat16: (8, 0), torch.float32: (8, 0)}


def cudnn_workspace(call: OpCall, output: torch.Tensor, result: str, *, channels_last: bool) -> Temporary:
    """Return the workspace of the pass that computes the "output", or the gradient of the "input" or the "weight".

    `output` is the forward op's result, or the gradient of that.
    """
    sizes: Sequence[int] = ()
    if not is_rocm(call) and client.can_plan_for(call.gpu):
        sizes = client.workspaces_of(_convolution(call, output, result, channels_last))
    if not sizes:
        call.note(Omission("convolution_workspace"))
        sizes = (rule_of_thumb(call, output, channels_last=channels_last), 0)

    cap_mib = os.environ.get("CUDNN_CONV_WSCAP_DBG", "").strip()
    if cap_mib.isdecimal():
        sizes = [size_bytes for size_bytes in sizes if size_bytes <= int(cap_mib) * MIB] or [0]
    # A workspace with no smaller plan is its own fallback, which marks it as a workspace all the same.
    return Temporary(sizes[0], fallback_bytes=tuple(sizes[1:] or sizes))


def rule_of_thumb(call: OpCall, output: torch.Tensor, *, channels_last: bool) -> int:
    """Return the usual workspace. Tensor cores need channels last, so it holds the three operands in that format."""
    tensor = call["input"]
    first_capability = _FIRST_TENSOR_CORES.get(tensor.dtype)
    if channels_last or first_capability is None or call.gpu.capability < first_capability:
        return 0
    if tensor.dtype is torch.float32 and not _allows_tf32():
        return 0
    if call["weight"].shape[2:].numel() == 1 and set(call["stride"]) == {1}:
        return 0  # This is a matrix product as it stands.
    return int(tensor.nbytes + output.nbytes + call["weight"].nbytes)


def _convolution(call: OpCall, output: torch.Tensor, result: str, channels_last: bool) -> Convolution:
    """Return the pass as torch puts it to cuDNN."""
    input_shape = call["input"].shape
    output_shape = output.shape
    direction = _DIRECTIONS[result]
    if call["transposed"]:
        input_shape, output_shape = output_shape, input_shape
        direction = _TRANSPOSED_DIRECTIONS[result]
    dims = output.dim() - 2
    return Convolution(
        device=describe(call.gpu),
        direction=direction,
        dtype=str(output.dtype).removeprefix("torch."),
        channels_last=channels_last,
        input_shape=_as_image(input_shape),
        weight_shape=_as_image(call["weight"].shape),
        output_shape=_as_image(output_shape),
        stride=_for_each_dim(call["stride"], dims, neutral=1),
        padding=_for_each_dim(call["padding"], dims, neutral=0),
        dilation=_for_each_dim(call["dilation"], dims, neutral=1),
        deterministic=torch.backends.cudnn.deterministic or torch.are_deterministic_algorithms_enabled(),
        allow_tf32=_allows_tf32(),
        uses_slower_heuristics=os.environ.get("TORCH_CUDNN_USE_HEURISTIC_MODE_B") == "1",
    )


def _as_image(shape: Sequence[int]) -> tuple[int, ...]:
    """Return a tensor's shape, with a height of one added to that of a sequence."""
    if len(shape) == 3:
        return shape[0], shape[1], 1, shape[2]
    return tuple(shape)


def _for_each_dim(values: Sequence[int], dims: int, *, neutral: int) -> tuple[int, ...]:
    """Return an option for each spatial dimension. The height that `_as_image` adds gets the `neutral` value."""
    if dims == 1:
        return neutral, values[0]
    if len(values) == 1:
        return (values[0],) * dims
    return tuple(values)


def _allows_tf32() -> bool:
    """From torch 2.9 convolutions have a setting of their own, and reading the older one may raise."""
    if convolution_settings := getattr(torch.backends.cudnn, "conv", None):
        return bool(convolution_settings.fp32_precision == "tf32")
    return bool(torch.backends.cudnn.allow_tf32)
